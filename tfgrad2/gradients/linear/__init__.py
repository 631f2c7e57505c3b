"""`linear`: a linear map and its adjoint as two ops, each the gradient of the other."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Union

import numpy as np
import tensorflow as tf
from typing_extensions import Protocol

from tfgrad2._base.user_functions import tf_fn
from tfgrad2._tf.autograph import unconverted
from tfgrad2.core import CustomOp
from tfgrad2.errors import ContractError
from tfgrad2.gradients.derived_op import DerivedOp, helper_names
from tfgrad2.gradients.linear import operators
from tfgrad2.op import Op

ShapeLike = Union[int, np.integer, Iterable[Union[int, np.integer]], None]


class HasShape(Protocol):
    """An array or an operator object."""

    @property
    def shape(self) -> Any: ...


class HasToCsr(Protocol):
    """A sparse matrix, whose `shape` type checkers cannot follow."""

    def tocsr(self) -> Any: ...


def linear(
    operator: HasShape | HasToCsr | Callable[[Any], Any] | list[Any] | tuple[Any, ...],
    *,
    adjoint: Callable[[Any], Any] | None = None,
    input_shape: ShapeLike = None,
    output_shape: ShapeLike = None,
    name: str | None = None,
    export_name: str | None = None,
) -> LinearOp:
    """Make an op that applies a fixed linear map. Its derivatives of every order come from the adjoint.

    >>> total = tfgrad2.linear(np.array([[1.0, 2.0, 3.0]]))
    >>> y, (dx,) = tfgrad2.testing.run(total, np.ones(3), mode="graph")
    >>> y.tolist(), dx.tolist()
    ([6.0], [1.0, 2.0, 3.0])

    Args:
        operator: An array, a SciPy sparse matrix, an object with `matvec`, `rmatvec` and `shape`, or a
            NumPy function of one example.
        adjoint: For a function, its conjugate transpose. For one that is linear only over the reals, such as
            `np.conj`, the adjoint under the inner product `real(vdot(x, y))`.
        input_shape: The shape of one input. A function needs it. By default that of a vector, or a
            PyLops operator's `dims`.
        output_shape: The shape of one output, likewise; PyLops calls it `dimsd`.
        name: A label for graphs and messages.
        export_name: The name under which SavedModels and Keras files store the op. The adjoint's is this
            with ".adjoint" appended.

    Returns:
        An op of one floating or complex tensor, whose shape ends in `input_shape`. Leading dimensions are a
        batch. Its attribute `adjoint` is the op of the conjugate transpose.

    Raises:
        ContractError: If the operator has no adjoint, is a tensor or a variable, or does not fit the shapes.
    """
    shapes = {"input_shape": input_shape, "output_shape": output_shape}
    return _ForwardOp("linear", operator, adjoint=adjoint, name=name, export_name=export_name, **shapes)


@unconverted
class LinearOp(CustomOp):
    """One direction of a linear map.

    Attributes:
        adjoint: The other direction.
    """

    adjoint: LinearOp

    def _bind(self, operator: operators.Operator, is_adjoint: bool, identity: str, **names: Any) -> None:
        product = _Product(operator, is_adjoint, names["name"])

        def grad(op: Op, dy: Any) -> Any:
            behaviour = operator.on_complex
            if behaviour is not None and dy.dtype.is_complex and behaviour.has_real_values(is_adjoint):
                dy = (dy + tf.math.conj(dy)) / 2  # Its real part. The gradient of a cast would log a warning.
            dx = self.adjoint(dy)
            if not op.inputs[0].dtype.is_complex:
                return tf.math.real(dx)
            if behaviour is not None and behaviour.gradient_lacks_imaginary_part(is_adjoint):
                return tf.complex(tf.math.real(dx), tf.math.real(self.adjoint(-1j * dy)))
            return dx

        given = {"shape": product.shape, "dtype": product.dtype, "vectorized": True, **names}
        CustomOp.__init__(self, product, tf_fn(grad), given, identity)


@unconverted
class _ForwardOp(DerivedOp, LinearOp):
    def _define(self, identity: str, *args: Any, **keywords: Any) -> None:
        name, export_name = keywords.pop("name") or "linear", keywords.pop("export_name")
        operator = operators.parse(name, *args, **keywords)
        self._bind(operator, False, identity, name=name, export_name=export_name)
        self.adjoint = _AdjointOp(self, operator, identity, **helper_names(name, export_name, "adjoint"))


@unconverted
class _AdjointOp(LinearOp):
    def __init__(self, forward: LinearOp, operator: operators.Operator, identity: str, **names: Any) -> None:
        self.adjoint = forward
        self._bind(operator, True, f"{identity}.adjoint", **names)

    def __reduce__(self) -> Any:
        return getattr, (self.adjoint, "adjoint")


class _Product:
    """Apply a linear map to the last dimensions of `x`. The leading ones are a batch."""

    def __init__(self, operator: operators.Operator, adjoint: bool, name: str) -> None:
        self._operator, self._adjoint, self._name = operator, adjoint, name
        self._input, self._output = operator.shapes[adjoint], operator.shapes[not adjoint]

    def __call__(self, x: Any) -> Any:
        batch = x.shape[: x.ndim - len(self._input)]
        if not x.size or 0 in self._output:
            return np.zeros(batch + self._output, x.dtype)
        rows = x.reshape(-1, operators.size_of(self._input))
        y = self._operator.apply(rows.astype(np.float32) if x.itemsize < 4 else rows, self._adjoint)
        if y.dtype.kind == "c" and self.dtype(x.dtype).kind != "c":
            raise ContractError(
                f"{self._name}: the operator gave complex values for a real input, but has no complex dtype. "
                "Set its dtype attribute to a complex one."
            )
        shape = batch + self._output
        return y if y.shape == shape else y.reshape(shape)  # A view would be copied once more.

    def shape(self, x: Any) -> Any:
        if x.rank is None:
            return tf.TensorShape(None)
        split = x.rank - len(self._input)
        if split < 0 or not x[split:].is_compatible_with(self._input):
            raise ContractError(
                f"the input's shape must end in {self._input}, after any batch dimensions, but is "
                f"{tuple(x.as_list())}"
            )
        return (*x.as_list()[:split], *self._output)

    def dtype(self, x: Any) -> Any:
        if x.kind not in "fc" and x.name != "bfloat16":
            raise ContractError(f"the input must be floating or complex, but is {x.name}. Cast it")
        if x.kind == "c" or not self._operator.is_complex(self._adjoint):
            return x
        return np.dtype(np.complex128 if x.itemsize == 8 else np.complex64)
