"""Checking, casting and summing the tensors that go into a `tf_fn` and come out of it."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._op import arrays, results
from tfgrad2._op.plan import Plan
from tfgrad2._tf import graph_state
from tfgrad2._tf.tensors import static_shape
from tfgrad2.errors import ContractError
from tfgrad2.shapes import dims
from tfgrad2.shapes.dims import Shape
from tfgrad2.shapes.rules import numpy_dtype

#: A size that shows where a declaration takes an input's dimension.
_MARK = 1_000_003


def outputs(plan: Plan, result: Any, inputs: Sequence[Any]) -> list[Any]:
    """The output tensors, checked against whatever is declared. The plan gets their structure."""
    declared = plan.declared_outputs()
    if plan.definition.shape is None and structure.is_leaf(declared) and result is not None:
        declared = structure.map_leaves(lambda _: declared, result, structure.is_input_leaf)
    plan.set_outputs(declared)
    found = []
    for index, (value, spec) in enumerate(
        zip(results.outputs(result, declared, plan.name), structure.flatten(declared))
    ):
        tensor = _cast(plan, "fwd", index, value, spec.dtype)
        if not dims.compatible(static_shape(tensor), spec.shape):
            raise plan.shape_error("fwd", index, static_shape(tensor), spec.shape)
        if spec.shape is not None and not dims.is_known(static_shape(tensor)):
            tensor = tf.ensure_shape(tensor, spec.shape)
        found.append(tensor)
    plan.check_shared_dimensions([static_shape(tensor) for tensor in found])
    if plan.definition.shape is not None and not tf.executing_eagerly() and not graph_state.in_xla():
        found = _tied_to_inputs(plan, found, inputs)
    return found


def _tied_to_inputs(plan: Plan, found: list[Any], inputs: Sequence[Any]) -> list[Any]:
    """The outputs, checked at run time along unknown dimensions that are declared as an input's."""
    shapes = [leaf.shape for leaf in structure.flatten(plan.inputs)]
    ties: dict[tuple[int, int], list[Any]] = {}
    for index, shape in enumerate(shapes):
        for axis in (axis for axis, size in enumerate(shape or ()) if size is None):
            marked = [*shapes[:index], (*shape[:axis], _MARK, *shape[axis + 1 :]), *shapes[index + 1 :]]
            with contextlib.suppress(ContractError):  # Then a known dimension fixes this one.
                for place, declared in enumerate(structure.flatten(plan.declared_outputs(marked))):
                    for tied in (a for a, size in enumerate(declared.shape or ()) if size == _MARK):
                        ties.setdefault((place, tied), []).append(tf.shape(inputs[index])[axis])
    for (place, axis), sizes in ties.items():
        got, expected = tf.shape(found[place])[axis], _broadcast_sizes(tf.stack(sizes))
        error = plan.shape_error("fwd", place, f"another size along axis {axis}", "an input's")
        with _asserted(tf.equal(got, expected), error, got, expected):
            found[place] = tf.identity(found[place])
    return found


def _asserted(condition: Any, error: ContractError, got: Any, expected: Any) -> Any:
    """A context whose ops wait for a check, which shows the two tensors after the error's text."""
    text = f"ContractError: {error} Got, and expected: "
    check = tf.debugging.Assert(condition, [text, got, expected], summarize=32)
    return tf.control_dependencies([check])


def _broadcast_sizes(sizes: Any) -> Any:
    """Along the first axis. A size of 1 yields to any other, 0 included."""
    return tf.abs(tf.reduce_max(sizes - 2 * tf.cast(tf.equal(sizes, 1), tf.int32), 0))


def shaped(tensor: Any, shape: Shape) -> Any:
    """The tensor with a static shape that it is known to have. The backward pass of a loop can lose it."""
    if dims.merge(static_shape(tensor), shape) != static_shape(tensor):
        tensor = tf.identity(tensor)
        tensor.set_shape(shape)
    return tensor


def seed(plan: Plan, role: str, value: Any, like: Any) -> Any:
    """A `dy` or a tangent, in the shape of the tensor that it belongs to."""
    got, expected = static_shape(value), static_shape(like)
    if dims.compatible(got, expected):
        return shaped(value, expected)
    try:  # Tapes hand on whatever they were given as output_gradients.
        return tf.broadcast_to(value, tf.shape(like))
    except (ValueError, tf.errors.InvalidArgumentError):
        raise plan.seed_error(role, got, expected) from None


def derivative(plan: Plan, role: str, index: int, value: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """What `grad` or `jvp` returned for one tensor, in that tensor's dtype and shape."""
    like = (inputs if role == "grad" else outputs)[index]
    if value is None:
        return tf.zeros_like(like)
    if role == "grad" and isinstance(value, tf.IndexedSlices) and _has_rows_of(value, like):
        return _sparse(plan, index, value, like)
    tensor = _cast(plan, role, index, value, numpy_dtype(like.dtype))
    got, own = static_shape(tensor), static_shape(like)
    if got == own and dims.is_known(own):
        # The backward function of a tape over a function crashes if it returns a forward tensor bare.
        return tensor if tf.executing_eagerly() else tf.identity(tensor)
    core_ranks = plan.core_ranks() if role == "grad" and len(inputs) > 1 else None
    stretched = own
    if core_ranks is not None:
        stretched = dims.spread([static_shape(x) for x in inputs], core_ranks)[index]
    if all(map(dims.is_known, (got, own, stretched))):
        axes = dims.summed_axes(got, own, stretched)
        if axes is not None:
            return tf.reshape(tf.reduce_sum(tensor, axes), own)
    elif core_ranks is not None or dims.compatible(got, own):
        limit = None if core_ranks is None else _spread(inputs, core_ranks, index)
        if limit is not None and plan.definition.shape is None:
            limit = _if_an_output_has_it(limit, tf.shape(like), outputs)
        error = None if plan.compiled else plan.shape_error(role, index, "A", "B")
        return _fit_at_run_time(tensor, like, limit, error)
    raise plan.shape_error(role, index, got, own)


def _has_rows_of(slices: Any, like: Any) -> bool:
    """Whether sparse rows can be those of `like`. Others are made dense, to be summed or refused."""
    shape = (
        None if slices.dense_shape is None else tf.get_static_value(tf.convert_to_tensor(slices.dense_shape))
    )
    rows = tf.convert_to_tensor(slices.values).shape
    fits = shape is None or like.shape.is_compatible_with(shape.tolist())
    return fits and 0 not in (rows.rank, like.shape.rank) and like.shape[1:].is_compatible_with(rows[1:])


def _sparse(plan: Plan, index: int, slices: Any, like: Any) -> Any:
    values = _cast(plan, "grad", index, slices.values, numpy_dtype(like.dtype))
    # New tensors, since a tape over a function crashes on a bare forward tensor.
    values, indices, shape = tf.identity(values), tf.identity(slices.indices), tf.shape(like)
    if not (tf.executing_eagerly() or graph_state.in_xla() or values.shape[1:].is_fully_defined()):
        got, error = tf.shape(values)[1:], plan.shape_error("grad", index, "rows of A", "rows of B")
        with _asserted(tf.reduce_all(tf.equal(got, shape[1:])), error, got, shape[1:]):
            values = tf.identity(values)
    return tf.IndexedSlices(
        values, indices, shape if slices.dense_shape is None else tf.identity(slices.dense_shape)
    )


def _spread(inputs: Sequence[Any], core_ranks: Sequence[int], index: int) -> Any:
    """`dims.spread` as ops."""
    loops = [tf.shape(x)[: tf.rank(x) - rank] for x, rank in zip(inputs, core_ranks)]
    rank = tf.reduce_max([tf.size(loop) for loop in loops])
    loop = _broadcast_sizes(tf.stack([_padded(loop, rank) for loop in loops]))
    return tf.concat([loop, tf.shape(inputs[index])[tf.size(loops[index]) :]], 0)


def _if_an_output_has_it(shape: Any, otherwise: Any, outputs: Sequence[Any]) -> Any:
    """`Plan.core_ranks` as ops: with nothing declared, `shape` holds only if an output has it."""
    rank = tf.reduce_max([tf.size(shape), *map(tf.rank, outputs)])
    same = [tf.reduce_all(tf.equal(_padded(tf.shape(y), rank), _padded(shape, rank))) for y in outputs]
    otherwise = _padded(otherwise, tf.size(shape))
    return otherwise + (shape - otherwise) * tf.cast(tf.reduce_any(same), tf.int32)


def _fit_at_run_time(tensor: Any, like: Any, stretched: Any, error: ContractError | None) -> Any:
    """`dims.summed_axes` and the sum as ops, for shapes that only a run will show.

    `error` is None under XLA, which has no strings or assertions.
    """
    got, own = tf.shape(tensor), tf.shape(like)
    limit = own if stretched is None else stretched
    rank = tf.maximum(tf.size(got), tf.size(limit))
    a, b, c = (_padded(shape, rank) for shape in (got, own, limit))
    fits = tf.reduce_all(tf.equal(a, b) | (tf.equal(b, 1) & tf.equal(a, c)))
    fits &= (tf.size(own) <= tf.size(got)) & (tf.size(got) <= tf.size(limit))
    target = own
    if error is None:
        target = own - (own + 2) * tf.cast(~fits, tf.int32)  # Sizes of -2 make the reshape fail.
    else:
        with _asserted(fits, error, got, own):
            tensor, got = tf.identity(tensor), tf.identity(got)
    if stretched is not None:
        tensor = tf.reduce_sum(tensor, tf.raw_ops.BroadcastGradientArgs(s0=own, s1=got)[0])
    tensor = tf.reshape(tensor, target)
    tensor.set_shape(like.shape)
    return tensor


def _padded(shape: Any, rank: Any) -> Any:
    return tf.concat([tf.ones([rank - tf.size(shape)], tf.int32), shape], 0)


def _cast(plan: Plan, role: str, index: int, value: Any, dtype: Any) -> Any:
    if isinstance(value, (tf.RaggedTensor, tf.SparseTensor)):
        raise plan.result_error(role, index, f"is a {type(value).__name__}. Return dense tensors.")
    try:
        if dtype is not None and not tf.is_tensor(value) and not isinstance(value, tf.IndexedSlices):
            value = arrays.cast(arrays.as_array(value), dtype)
        tensor = tf.convert_to_tensor(value)
        found = numpy_dtype(tensor.dtype)
    except (TypeError, ValueError) as error:
        problem = f"is no tensor of the right dtype ({error})"
        raise plan.dtype_error(role, index, problem, arrays.is_complex(value)) from None
    if dtype is None or found == dtype:
        return tensor
    if not arrays.can_cast(found, dtype):
        problem = f"has dtype {tensor.dtype.name}, which is not cast to {np.dtype(dtype).name}"
        raise plan.dtype_error(role, index, problem, tensor.dtype.is_complex)
    return tf.cast(tensor, dtype)
