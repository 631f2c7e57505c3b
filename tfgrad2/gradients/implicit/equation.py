"""The equation `residual(z, *inputs) = 0` of an implicit function: its check, and its products."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import Any, Callable, Iterator, List, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._tf import tape
from tfgrad2._tf.tensors import eager_mode, is_differentiable
from tfgrad2.errors import ContractError, Error
from tfgrad2.gradients.numeric.layout import Array, epsilon

Tensor = Any
PullBack = Callable[[List[Tensor]], List[Any]]

USE_TENSORFLOW = (
    "A term that goes through NumPy or SciPy has no derivative, so residual must be TensorFlow code "
    "throughout. For a SciPy matrix A, write times_a = tfgrad2.linear(A) once, and times_a(z) for A @ z; "
    "for other NumPy code, use tfgrad2.with_gradient."
)


class UntraceableResidual(ContractError):
    """`residual` raised an exception when it was given a graph's tensors."""


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    """A context in which NumPy code can run a residual and open tapes, whatever mode has called it."""
    with eager_mode(), tape.beside_forward_mode():
        yield


def to_tensors(arrays: Any) -> Any:
    """A structure of arrays as new tensors, which no open tape watches."""
    return structure.map_leaves(tf.constant, arrays)


def in_precision(tensors: Any, real: tf.DType | None) -> Any:
    """A structure with its floating tensors cast to `real`, and its complex ones to that precision."""

    def cast(x: Tensor) -> Tensor:
        if x.dtype.is_complex:
            return tf.cast(x, tf.complex128 if real == tf.float64 else tf.complex64)
        return tf.cast(x, real) if x.dtype.is_floating else x

    return tensors if real is None else structure.map_leaves(cast, tensors)


def leaves_like(template: Any, value: Any) -> list[Any]:
    """The part of `value` for each leaf of `template`, with dicts matched by key; else a `LookupError`."""
    if structure.is_leaf(template):
        return [value]
    if not structure.same_keys(template, value):
        raise LookupError
    return [leaf for key in structure.keys(template) for leaf in leaves_like(template[key], value[key])]


def rounding_of(tensors: Any) -> float:
    """The machine epsilon of the coarsest tensor in a structure."""
    return max(epsilon(np.dtype(x.dtype.as_numpy_dtype)) for x in structure.flatten(tensors))


def solver_accuracy(rounding: float) -> float:
    """The relative error that a solver may leave. SciPy's iterative solvers stop at 1e-5 by default."""
    return max(1e-4, rounding**0.5)


@functools.lru_cache(maxsize=4)
def fixed_vector(size: int, variant: int = 0) -> Array:
    """Numbers between -1 and 1 that have no pattern, and are the same at every call. Do not write to them."""
    return 2 * np.modf(np.arange(3.0, size + 3) ** 2 * (2.5 + variant) ** -0.5)[0] - 1


def traced_fixed_vector(size: Tensor) -> Tensor:
    """`fixed_vector(size)`, for a size that a graph may not know yet."""
    counts = tf.cast(tf.range(3, size + 3), tf.float64)
    return 2 * tf.math.floormod(tf.square(counts) * tf.constant(2.5**-0.5, tf.float64), 1.0) - 1


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Floating and complex tensors as one float64 vector, on which a Jacobian is a real matrix."""
    real = [tf.stack([tf.math.real(t), tf.math.imag(t)]) if t.dtype.is_complex else t for t in tensors]
    flat = [tf.reshape(tf.cast(t, tf.float64), [-1]) for t in real]
    return flat[0] if len(flat) == 1 else tf.concat(flat, 0)


def unpack(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `pack`, for tensors with the shapes and dtypes of `like`."""
    parts = [vector]
    if len(like) > 1:
        parts = tf.split(vector, [tf.size(t) * (2 if t.dtype.is_complex else 1) for t in like], num=len(like))
    tensors = []
    for part, t in zip(parts, like):
        part = tf.cast(part, t.dtype.real_dtype)
        part = tf.complex(*tf.split(part, 2)) if t.dtype.is_complex else part
        tensors.append(tf.reshape(part, t.shape if t.shape.is_fully_defined() else tf.shape(t)))
    return tensors


def packed(arrays: Sequence[Any]) -> Array:
    """`pack` for eager tensors or arrays, as an array. NumPy is the quicker."""
    parts = [np.asarray(x.numpy() if tf.is_tensor(x) else x) for x in arrays]
    real = [np.stack([x.real, x.imag]) if x.dtype.kind == "c" else x for x in parts]
    flat = [x.astype(np.float64, copy=False).ravel() for x in real]
    return flat[0] if len(flat) == 1 else np.concatenate(flat)


def vjp(
    function: Callable[[Any], list[Tensor]], point: Any, needed: Any = None, persistent: bool = False
) -> tuple[list[Tensor], PullBack]:
    """Run `function` at a structure of tensors: its results, and the map from cotangents to flat gradients.

    `needed` has a bool for each tensor. The gradient is None where it is False, and by default for integers.
    """
    leaves = [tf.identity(x) for x in structure.flatten(point)]  # One tensor may stand in two places.
    mask = list(map(is_differentiable, leaves)) if needed is None else structure.flatten(needed)
    sources = structure.partition(leaves, mask)[0]
    with tf.GradientTape(persistent=persistent, watch_accessed_variables=False) as inner:
        inner.watch(sources)
        results = [tf.identity(y) for y in function(structure.unflatten(point, leaves))]

    def pull_back(cotangents: list[Tensor]) -> list[Any]:
        found = inner.gradient(results, sources, cotangents)
        dense = [tf.zeros_like(x) if g is None else tf.convert_to_tensor(g) for g, x in zip(found, sources)]
        return structure.combine(mask, dense)

    return results, pull_back


@dataclass(frozen=True)
class Equation:
    """A residual with the keywords of one call. `z` and `inputs` are structures of tensors."""

    name: str
    residual: Callable[..., Any]
    keywords: Mapping[str, Any]
    tolerance: float | None

    def __call__(self, z: Any, inputs: tuple[Any, ...]) -> list[Tensor]:
        """The residual, with one tensor per tensor of `z`."""
        try:
            returned = self.residual(z, *inputs, **self.keywords)
        except Exception as error:
            if isinstance(error, Error) or tf.executing_eagerly():
                raise
            raise UntraceableResidual(
                f"{self.name}: residual cannot be traced ({type(error).__name__}: {error!s:.200}). "
                f"{USE_TENSORFLOW} For a branch on a tensor, use tf.where or tf.cond."
            ) from error
        try:
            parts = leaves_like(z, returned)
        except LookupError:
            raise ContractError(
                f"{self.name}: residual must return {structure.describe(z)}, like z, but returned "
                f"{structure.describe(returned)}."
            ) from None
        return list(map(self._checked, parts, structure.flatten(z)))

    def _checked(self, r: Any, z: Tensor) -> Tensor:
        if not all(map(tf.is_tensor, structure.flatten(r))):
            raise ContractError(f"{self.name}: residual returned a {type(r).__name__}. {USE_TENSORFLOW}")
        r = tf.convert_to_tensor(r)
        if not r.shape.is_compatible_with(z.shape) or r.dtype.is_complex != z.dtype.is_complex:
            raise ContractError(
                f"{self.name}: residual must be shaped like z, {z.dtype.name} of shape {z.shape}, but is "
                f"{r.dtype.name} of shape {r.shape}. For a minimum, return the objective's gradient."
            )
        return tf.cast(r, z.dtype)

    def vjp(self, z: Any, inputs: Any, needed: Sequence[bool]) -> tuple[list[Tensor], PullBack]:
        """The eager `vjp` for `z` and for those tensors of `inputs` that are `needed`."""
        mask = [True] * len(structure.flatten(z)) + list(needed)
        return vjp(lambda point: self.checked_call(*point), (z, inputs), mask)

    def transposed_product(self, z: Any, inputs: Any, persistent: bool = False) -> Callable[[Tensor], Tensor]:
        """The product of a packed vector with the transpose of the Jacobian for `z`."""
        _, pull_back = vjp(lambda moved: self(moved, inputs), z, persistent=persistent)
        return lambda vector: pack(pull_back(unpack(vector, structure.flatten(z))))

    def product(self, z: Any, inputs: Any) -> Callable[[Tensor], Tensor]:
        """The product with the Jacobian itself, which is the gradient of `transposed_product`."""
        transposed = self.transposed_product(z, inputs)
        origin = tf.zeros_like(pack(structure.flatten(z)))
        _, pull_back = vjp(lambda vector: [transposed(vector)], origin, persistent=True)
        return lambda vector: pull_back([vector])[0]

    def check_root(self, r: list[Tensor], z: Any, inputs: tuple[Any, ...]) -> None:
        """Raise unless `z`, whose eager residual is `r`, solves the equation."""
        excess = self.excess(largest(r), r, z, inputs)
        if excess is not None:
            raise ContractError(
                f"{self.name}: solve did not converge to a root of residual, so the gradient would be wrong: "
                f"the residual reaches {excess[0]:.3g}, and the tolerance is {excess[1]:.3g}. Tighten the "
                "solver, check that both state the same equation, or pass a larger tolerance=."
            )

    def excess(self, sizes: Array, r: list[Tensor], z: Any, inputs: Any) -> tuple[float, float] | None:
        """One of a residual's `sizes` that is too large, and its bound; None at a root.

        The bounds come from how the eager residual `r` changes nearby.
        """
        allowed = np.full(len(r), self.tolerance or 0.0)
        for nearby in () if self.tolerance is not None else _nearby(z, inputs):
            if (sizes <= allowed).all():
                break
            changes = largest([moved - part for moved, part in zip(self(*nearby), r)])
            allowed += np.where(np.isfinite(changes), changes, 0.0)
        return next(((size, bound) for size, bound in zip(sizes, allowed) if not size <= bound), None)

    def checked_call(self, z: Any, inputs: tuple[Any, ...]) -> list[Tensor]:
        """The eager residual, with errors for what it may not close over."""
        try:
            r, variables = tape.with_trainable_reads(lambda z: self(z, inputs), z)
        except ContractError:
            raise
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise ContractError(
                f"{self.name}: residual(z, *inputs) raised {type(error).__name__}: {error}\nIt runs eagerly, "
                "also in a graph, so it cannot close over a graph's tensors. Pass those as inputs."
            ) from error
        if variables:
            raise ContractError(
                f"{self.name}: residual reads the trainable variable {variables[0].name!r} itself, so that "
                "variable would get no gradient. Pass it as an input, or create it with trainable=False."
            )
        return r


def largest(tensors: list[Tensor]) -> Array:
    """The largest magnitude in each tensor."""
    return np.array([np.abs(packed([t])).max(initial=0.0) for t in tensors])


def _nearby(z: Any, inputs: tuple[Any, ...]) -> Iterator[Any]:
    """Values of `(z, inputs)` that differ from these by what a solver may be off by.

    Each tensor is scaled in turn. Random signs would allow far more in an ill-conditioned system, so
    only the rounding of `z` has them.
    """
    leaves, count = structure.flatten((z, inputs)), len(structure.flatten(z))
    for index, x in enumerate(leaves):
        if is_differentiable(x):
            share = solver_accuracy(rounding_of(x))
            moved = x * (1 + share) if index < count or largest([x])[0] else x + share
            yield structure.unflatten((z, inputs), [*leaves[:index], moved, *leaves[index + 1 :]])
    random = np.random.RandomState(0)
    signs = [random.choice([-4.0, 4.0], x.shape) for x in leaves[:count]]
    rounded = [x * tf.cast(tf.constant(1 + sign * rounding_of(x)), x.dtype) for x, sign in zip(leaves, signs)]
    yield structure.unflatten(z, rounded), inputs
