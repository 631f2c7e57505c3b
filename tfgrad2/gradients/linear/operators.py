"""Matrices, operator objects and functions, each as a pair of products on a batch of flat vectors.

SciPy is never imported: its sparse matrices and operators are known by their methods.
"""

from __future__ import annotations

import functools
import numbers
import threading
from typing import Any, Callable, Tuple

import numpy as np

from tfgrad2.errors import ContractError
from tfgrad2.gradients.jacobians import is_sparse
from tfgrad2.gradients.linear.complex_values import ComplexBehaviour

Array = Any
Shape = Tuple[int, ...]

# A sparse product jumps about in its vectors, so a batch goes in groups that fit in the processor's cache.
_CACHED_BYTES = 2**22


def size_of(shape: Shape) -> int:
    return int(np.prod(shape, dtype=np.int64))


class Operator:
    """A linear map. Each method's `adjoint` says which of its two directions is meant.

    Attributes:
        shapes: The shape of one input and of one output.
        on_complex: What the user's code does with complex numbers; None for a matrix.
    """

    on_complex: ComplexBehaviour | None = None

    def __init__(self, name: str, shapes: tuple[Shape, Shape]) -> None:
        self.name, self.shapes = name, shapes

    def is_complex(self, adjoint: bool) -> bool:
        """Whether a real input gives a complex output."""
        raise NotImplementedError

    def apply(self, rows: Array, adjoint: bool) -> Array:
        """The product with each row of a matrix that is not empty."""
        raise NotImplementedError


class Dense(Operator):
    def __init__(self, name: str, shapes: tuple[Shape, Shape], matrix: Any) -> None:
        super().__init__(name, shapes)
        self.matrix = matrix

    def is_complex(self, adjoint: bool) -> bool:
        return self.matrix.dtype.kind == "c"

    def apply(self, rows: Array, adjoint: bool) -> Array:
        if adjoint and self.is_complex(adjoint):  # Conjugating the matrix would copy it.
            return self._times(self.matrix.T, rows.conj()).conj()
        return self._times(self.matrix.T if adjoint else self.matrix, rows)

    def _times(self, matrix: Any, rows: Array) -> Array:
        return rows @ matrix.T


class Sparse(Dense):
    def _times(self, matrix: Any, rows: Array) -> Array:
        group = 8 * max(1, _CACHED_BYTES // (8 * max(matrix.shape) * rows.itemsize))
        if len(rows) <= group:
            return (matrix @ rows.T).T
        result = np.empty((len(rows), matrix.shape[0]), np.result_type(matrix.dtype, rows.dtype))
        for start in range(0, len(rows), group):
            result[start : start + group] = (matrix @ rows[start : start + group].T).T
        return result


class UserCode(Operator):
    """An operator that is code, which need not treat complex numbers as a matrix would."""

    on_complex: ComplexBehaviour

    def __init__(self, name: str, shapes: tuple[Shape, Shape], dtype: Any) -> None:
        super().__init__(name, shapes)
        self._dtype = None if dtype is None else np.dtype(dtype)
        self._lock = threading.RLock()  # The two directions are two ops, and may share a work array.
        self._is_complex: dict[bool, bool] = {}
        sizes = size_of(shapes[0]), size_of(shapes[1])
        self.on_complex = ComplexBehaviour(name, self._locked_products, sizes, self._dtype)

    def apply(self, rows: Array, adjoint: bool) -> Array:
        if self._dtype is not None and self._dtype.kind == "c":
            rows = rows.astype(np.result_type(rows, np.complex64), copy=False)
        return (self.on_complex.apply if rows.dtype.kind == "c" else self._locked_products)(rows, adjoint)

    def _gives_complex(self, adjoint: bool) -> bool:
        """`is_complex` where only a call can tell."""
        if adjoint not in self._is_complex:
            zeros = np.zeros((1, size_of(self.shapes[adjoint])), self._dtype)
            self._is_complex[adjoint] = self.apply(zeros, adjoint).dtype.kind == "c"
        return self._is_complex[adjoint]

    def _locked_products(self, rows: Array, adjoint: bool) -> Array:
        with self._lock:
            return self._products(rows, adjoint)

    def _products(self, rows: Array, adjoint: bool) -> Array:
        raise NotImplementedError


class Methods(UserCode):
    """An object with `matvec` and `rmatvec`, and perhaps `matmat` and `rmatmat`."""

    def __init__(self, name: str, shapes: tuple[Shape, Shape], operator: Any) -> None:
        super().__init__(name, shapes, getattr(operator, "dtype", None))
        self._operator = operator

    def is_complex(self, adjoint: bool) -> bool:
        if self._dtype is not None and self._dtype.kind == "c":
            return True
        # PyLops gives a real dtype to toreal(), even if one of its directions stays complex.
        return hasattr(self._operator, "clinear") and self._gives_complex(adjoint)

    def _products(self, rows: Array, adjoint: bool) -> Array:
        size = size_of(self.shapes[not adjoint])
        single, many = ("rmatvec", "rmatmat") if adjoint else ("matvec", "matmat")
        try:
            if len(rows) > 1 and _takes_batches(self._operator, many):
                return np.array(
                    self._call(many, np.ascontiguousarray(rows.T), (size, len(rows))).T, order="C"
                )
            return np.array([self._call(single, row, (size,), (size, 1)).flatten() for row in rows])
        except (NotImplementedError, TypeError, RecursionError):
            if adjoint:
                self._check_adjoint(rows[0])
            raise

    def _check_adjoint(self, vector: Array) -> None:
        """SciPy and PyLops give every operator an `rmatvec`, which fails if the author wrote none."""
        try:
            self._operator.rmatvec(vector)
        except (NotImplementedError, RecursionError) as error:
            raise missing_adjoint(self.name) from error

    def _call(self, method: str, argument: Array, *shapes: Shape) -> Array:
        result = np.asarray(getattr(self._operator, method)(argument))
        if result.shape not in shapes:
            raise ContractError(
                f"{self.name}: the operator has shape {tuple(self._operator.shape)}, so {method} must turn "
                f"shape {argument.shape} into {shapes[0]}, but it returned {result.shape}."
            )
        return result


def _takes_batches(operator: Any, method: str) -> bool:
    """Whether "matmat" or "rmatmat" is the operator's own, and not the loop that SciPy puts in its place.

    Before SciPy 1.18, that loop hands `matvec` a column, on which a function of vectors silently goes wrong.
    """
    kind = type(operator)
    base: Any = next((c for c in kind.__mro__[::-1] if c.__module__.startswith("scipy.")), None)
    if base is None or getattr(kind, method, None) is not getattr(base, method, None):
        return callable(getattr(operator, method, None))
    given = [value for key, value in vars(operator).items() if key.endswith(f"__{method}_impl")]
    if given:  # Made by LinearOperator(shape, matvec=...).
        return given[0] is not None
    parts = [part for part in getattr(operator, "args", ()) if hasattr(part, "matvec")]
    if parts:  # A sum, a product or a transpose.
        return all(_takes_batches(part, each) for part in parts for each in ("matmat", "rmatmat"))
    if method == "rmatmat" and getattr(kind, "_rmatmat", None) is getattr(base, "_rmatmat", None):
        # The default uses the matmat of an adjoint that the subclass defines.
        kind, method = type(operator.H), "matmat"
        if kind.__module__.startswith("scipy.") and not type(operator).__module__.startswith("scipy."):
            return False
    return getattr(kind, f"_{method}", None) is not getattr(base, f"_{method}", None)


class Functions(UserCode):
    """A function and its adjoint, which each get one example in its own shape."""

    def __init__(self, name: str, shapes: tuple[Shape, Shape], *functions: Callable[[Array], Array]) -> None:
        super().__init__(name, shapes, None)
        self._functions = functions

    def is_complex(self, adjoint: bool) -> bool:
        return self._gives_complex(adjoint)

    def _products(self, rows: Array, adjoint: bool) -> Array:
        return np.array([self._call(row, adjoint).flatten() for row in rows])

    def _call(self, row: Array, adjoint: bool) -> Array:
        result = np.asarray(self._functions[adjoint](row.reshape(self.shapes[adjoint])))
        if result.shape != self.shapes[not adjoint]:
            what, keyword = ("adjoint=", "input_shape") if adjoint else ("the function", "output_shape")
            raise ContractError(
                f"{self.name}: {what} returned shape {result.shape}, but {keyword}= is "
                f"{self.shapes[not adjoint]}. Fix one of them."
            )
        return result


def missing_adjoint(name: str) -> ContractError:
    return ContractError(
        f"{name}: the gradient is the operator's adjoint, but it has none. Give it an rmatvec, or pass a "
        "function with adjoint=, input_shape= and output_shape=."
    )


def parse(name: str, operator: Any, adjoint: Any, input_shape: Any, output_shape: Any) -> Operator:
    """The arguments of `linear`, checked."""
    given = _shape(name, "input_shape", input_shape), _shape(name, "output_shape", output_shape)
    if hasattr(operator, "numpy"):
        raise ContractError(
            f"{name}: the operator is a tensor or a variable, but would get no gradient. Pass its .numpy(), "
            "or use tf.linalg.matvec."
        )
    if callable(operator) and not hasattr(operator, "matvec"):
        if not callable(adjoint):
            raise ContractError(
                f"{name}: a function needs adjoint=, a function for its conjugate transpose, which is its "
                f"gradient; but got {adjoint!r}."
            )
        if given[0] is None or given[1] is None:
            raise ContractError(f"{name}: a function needs input_shape= and output_shape=.")
        return Functions(name, (given[0], given[1]), operator, adjoint)
    if adjoint is not None:
        raise ContractError(
            f"{name}: adjoint= goes with a function, and a matrix or an object brings its own. Drop it, or "
            "pass a function such as operator.matvec."
        )
    kind, operator = _kind_of(name, operator)
    shape: Any = getattr(operator, "shape", None)
    if np.shape(shape) != (2,):
        raise ContractError(f"{name}: the operator must have a shape of (rows, columns), but has {shape}.")
    fit = functools.partial(_fitted, name, operator)
    return kind(
        name, (fit("input_shape", given[0], "dims", 1), fit("output_shape", given[1], "dimsd", 0)), operator
    )


def _kind_of(name: str, operator: Any) -> tuple[Callable[..., Operator], Any]:
    if is_sparse(operator):  # The other formats are converted for each product, or copied to transpose.
        return Sparse, operator if operator.format in ("csr", "csc") else operator.tocsr()
    if hasattr(operator, "matvec"):
        if not callable(getattr(operator, "rmatvec", None)):
            raise missing_adjoint(name)
        return Methods, operator
    if isinstance(operator, (list, tuple)) or hasattr(operator, "__array__"):
        matrix = np.asarray(operator)
        if matrix.dtype.kind in "biufc":
            return Dense, matrix
    raise ContractError(
        f"{name}: the operator must be an array of numbers, a SciPy sparse matrix, an object with matvec, "
        f"rmatvec and shape, or a function, but is a {type(operator).__name__}."
    )


def _shape(name: str, keyword: str, shape: Any) -> Shape | None:
    if shape is None:
        return None
    sizes = [getattr(size, "value", size) for size in shape] if np.iterable(shape) else [shape]
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sizes):
        raise ContractError(
            f"{name}: {keyword}= must be the shape of one example, such as (28, 28), but is {shape!r}."
        )
    return tuple(map(int, sizes))


def _fitted(name: str, operator: Any, keyword: str, given: Shape | None, attribute: str, axis: int) -> Shape:
    """The given shape, else the one that a PyLops operator has in `attribute`, else that of a vector."""
    size = int(operator.shape[axis])
    if given is None:
        own: Any = getattr(operator, attribute, None)
        is_shape = isinstance(own, (tuple, list)) and all(isinstance(n, numbers.Integral) for n in own)
        return tuple(map(int, own)) if is_shape and size_of(own) == size else (size,)
    if size_of(given) != size:
        raise ContractError(
            f"{name}: {keyword}={given} holds {size_of(given)} elements, but the operator has shape "
            f"{tuple(operator.shape)}, so it must hold {size}."
        )
    return given
