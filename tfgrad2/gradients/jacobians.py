"""`from_jacobian`: gradients and tangents as products with Jacobians that the user computes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from tfgrad2._base import pickles, structure
from tfgrad2._base.user_functions import accepted_by, is_tf_fn, signature_of
from tfgrad2.errors import ContractError
from tfgrad2.gradients.numeric.layout import Array, epsilon
from tfgrad2.op import DerivedGradient, Op


def from_jacobian(jacobian: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    """Make a `grad` for `with_gradient` that multiplies by a Jacobian. It also serves forward mode.

    >>> square = tfgrad2.with_gradient(np.square, tfgrad2.from_jacobian(lambda x: np.diag(2 * x)))
    >>> _, (dx,) = tfgrad2.testing.run(square, np.array([1.0, 2.0]), mode="graph")
    >>> dx.tolist()
    [2.0, 4.0]

    Args:
        jacobian: NumPy code `jacobian(*inputs, **keywords)`, which gets those of the op's keywords that it
            names. It returns an array, a SciPy sparse matrix or None per input, of shape
            `output.shape + input.shape` or `(output.size, input.size)`. For several outputs, it returns
            all that once per output, in their structure.

    Returns:
        A `grad` for `with_gradient`. It multiplies only by the Jacobians of inputs that need a gradient.

    Raises:
        ContractError: If `jacobian` is not a NumPy function; in the backward pass, if what it returns does
            not fit the inputs and outputs.
    """
    if not callable(jacobian) or is_tf_fn(jacobian):
        raise ContractError(
            f"from_jacobian takes a NumPy function jacobian(*inputs), but got {jacobian!r}. For a constant "
            "matrix, use tfgrad2.linear."
        )
    return _FromJacobian(jacobian)


def is_sparse(value: Any) -> bool:
    """Whether a value is a SciPy sparse matrix or array, told without importing SciPy."""
    return hasattr(value, "tocsr") and hasattr(value, "format")


class JacobianBlock(NamedTuple):
    """The Jacobian of one output array for one input array, with their positions among the leaves."""

    output: int
    input: int
    matrix: Any


@dataclass(frozen=True, eq=False)
class _FromJacobian(DerivedGradient):
    jacobian: Callable[..., Any]

    def __call__(self, op: Op, *dys: Any) -> tuple[Any, ...]:
        return _gradients(self._blocks, op, *dys)

    def for_rows(self) -> Callable[..., Any]:
        kept: list[list[JacobianBlock]] = []

        def blocks(op: Op) -> list[JacobianBlock]:
            if not kept:  # Copies, since the function may fill the same arrays for another example.
                kept.append([block._replace(matrix=block.matrix.copy()) for block in self._blocks(op)])
            return kept[0]

        return functools.partial(_gradients, blocks)

    def jvp(self, op: Op, *tangents: Any) -> tuple[Any, ...]:
        vectors = _vectors(tangents)
        blocks = self._blocks(op) if vectors else []
        terms = [(b.output, b.matrix @ vectors[b.input]) for b in blocks if b.input in vectors]
        return _sums(op.outputs, terms)

    def _blocks(self, op: Op) -> list[JacobianBlock]:
        first = next(iter(getattr(signature_of(self.jacobian), "parameters", ())), None)
        bound = (op.instance,) if op.instance is not None and first in ("self", "cls") else ()
        returned = self.jacobian(*bound, *op.inputs, **accepted_by(self.jacobian, op.kwargs))
        return list(_read(op, returned))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.call, ("from_jacobian", (self.jacobian,), {})


def _gradients(blocks_of: Callable[[Op], list[JacobianBlock]], op: Op, *dys: Any) -> tuple[Any, ...]:
    vectors = {index: vector.conj() for index, vector in _vectors(dys).items()}
    blocks = blocks_of(op) if vectors else []
    terms = [(b.input, (b.matrix.T @ vectors[b.output]).conj()) for b in blocks if b.output in vectors]
    return _sums(op.inputs, terms)


def _vectors(seeds: Any) -> dict[int, Array]:
    """The cotangents or tangents that are not zero, flat, by position."""
    leaves = enumerate(structure.flatten(seeds))
    wide = {i: x.astype(np.float32) if x.itemsize < 4 else x for i, x in leaves if x is not None}
    return {index: x.ravel() for index, x in wide.items() if x.any()}


def _sums(like: tuple[Any, ...], terms: list[tuple[int, Array]]) -> tuple[Any, ...]:
    """The sum of the terms for each array of `like`, in its shape; None where there is no term."""
    arrays = structure.flatten(like)
    sums: list[Any] = [None] * len(arrays)
    for index, term in terms:
        term = (term if arrays[index].dtype.kind == "c" else term.real).reshape(arrays[index].shape)
        sums[index] = term if sums[index] is None else sums[index] + term
    return structure.unflatten(like, sums)


def _read(op: Op, returned: Any) -> Iterator[JacobianBlock]:
    """The blocks of what the user's function returned, checked, for the inputs that need a gradient."""
    if returned is None:
        raise ContractError(f"{op.name}: jacobian returned None. Is a return missing?")
    outputs = op.outputs[0] if len(op.outputs) == 1 else op.outputs
    ys = zip(structure.flatten(outputs), structure.paths(outputs, "output"))
    xs = list(zip(structure.flatten(op.inputs), structure.paths(op.inputs, "inputs")))
    needed = structure.flatten(op.needs_gradient)
    for row, ((y, y_name), per_input) in enumerate(zip(ys, _split(op, returned, outputs, "output"))):
        if len(op.inputs) == 1 and not _is_wrapped(per_input, op.inputs[0]):
            per_input = (per_input,)
        for column, ((x, x_name), given) in enumerate(zip(xs, _split(op, per_input, op.inputs, "input"))):
            if given is not None and needed[column] and epsilon(y.dtype):
                what = f"{op.name}: the Jacobian of {y_name} for {x_name}"
                yield JacobianBlock(row, column, _matrix(what, given, y, x))


def _is_wrapped(value: Any, argument: Any) -> bool:
    """Whether `value` is `(entry,)` or `[entry]` for a single argument, rather than the entry itself."""
    if structure.is_input_leaf(value) or not structure.same_keys(value, (argument,)):
        return False
    return not structure.same_keys(value, argument) or not structure.is_input_leaf(value[0])


def _split(op: Op, value: Any, template: Any, what: str) -> list[Any]:
    """The part of `value` for each leaf of `template`. None stands for all leaves below it."""
    if structure.is_leaf(template) or value is None:
        return [value] * len(structure.flatten(template))
    if not structure.same_keys(template, value):
        raise ContractError(
            f"{op.name}: jacobian must return one entry per {what}, as in {structure.describe(template)}, "
            f"but returned {structure.describe(value)}."
        )
    return [part for key in structure.keys(template) for part in _split(op, value[key], template[key], what)]


def _matrix(what: str, given: Any, y: Array, x: Array) -> Any:
    if isinstance(given, (tuple, dict)) and not is_sparse(given):
        raise ContractError(f"{what} must be one array, but is {structure.describe(given)}.")
    matrix = given if is_sparse(given) else np.asarray(given)
    full, flat = y.shape + x.shape, (y.size, x.size)
    if matrix.dtype.kind not in "biufc" and not epsilon(matrix.dtype):
        raise ContractError(f"{what} must be an array or a sparse matrix, but is a {type(given).__name__}.")
    if matrix.shape not in (full, flat):
        shapes = f"{full}" if full == flat else f"{full} or {flat}"
        raise ContractError(f"{what} must have shape {shapes}, outputs first, but has shape {matrix.shape}.")
    if y.dtype.kind != "c" and "c" in (x.dtype.kind, matrix.dtype.kind):
        raise ContractError(
            f"{what} cannot be complex or have a complex input, since the output is real. Pass real and "
            "imaginary parts as two inputs, or write the gradient by hand."
        )
    matrix = matrix.astype(np.float32) if epsilon(matrix.dtype) > 1e-4 else matrix
    return matrix if matrix.shape == flat else matrix.reshape(flat)
