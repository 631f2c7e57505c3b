"""Checking, casting and summing the tensors that go into a `tf_fn` and come out of it."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2 import structure
from tfgrad2._tf import tensors
from tfgrad2._tf.tensors import static_shape
from tfgrad2.boundary import arrays, results
from tfgrad2.call import Call
from tfgrad2.shapes import dims
from tfgrad2.shapes.dims import Spec
from tfgrad2.shapes.outputs import numpy_dtype


def spec(tensor: Any) -> Spec:
    return Spec(static_shape(tensor), numpy_dtype(tensor.dtype))


def outputs(call: Call, result: Any) -> tuple[Call, list[Any]]:
    """The call with its outputs, and those outputs, checked against whatever is declared."""
    declared = call.declare()
    if call.definition.rule is None and structure.is_leaf(declared) and result is not None:
        declared = structure.map_leaves(lambda _: declared, result, structure.is_input_leaf)
    call = call.with_outputs(declared)
    found = []
    for index, (value, owed) in enumerate(
        zip(results.outputs(result, declared, call.name), structure.flatten(declared))
    ):
        tensor = _cast(call, "fwd", index, value, owed.dtype)
        if not dims.compatible(static_shape(tensor), owed.shape):
            raise call.shape_error("fwd", index, static_shape(tensor), owed.shape)
        if owed.shape is not None and not dims.is_known(static_shape(tensor)):
            tensor = tf.ensure_shape(tensor, owed.shape)
        found.append(tensor)
    call.check_results([static_shape(tensor) for tensor in found])
    return call.with_outputs(structure.unflatten(declared, map(spec, found))), found


def seed(call: Call, role: str, value: Any, like: Any) -> Any:
    """A `dy` or a tangent, in the shape of the tensor that it belongs to."""
    got, expected = static_shape(value), static_shape(like)
    if got == expected:
        return value
    if dims.compatible(got, expected):
        value = tf.identity(value)
        value.set_shape(expected)
        return value
    try:  # Tapes hand on whatever they were given as output_gradients.
        return tf.broadcast_to(value, tf.shape(like))
    except (ValueError, tf.errors.InvalidArgumentError):
        raise call.seed_error(role, got, expected) from None


def derivative(call: Call, role: str, index: int, value: Any, like: Any, inputs: Sequence[Any]) -> Any:
    """What `grad` or `jvp` returned for one tensor, in that tensor's dtype and shape."""
    if value is None:
        return tf.zeros_like(like)
    tensor = _cast(call, role, index, value, numpy_dtype(like.dtype))
    got, own = static_shape(tensor), static_shape(like)
    if got == own and dims.is_known(own):
        # The backward function of a tape over a function crashes if it returns a forward tensor bare.
        return tensor if tf.executing_eagerly() else tf.identity(tensor)
    core_ranks = call.core_ranks() if role == "grad" and len(inputs) > 1 else None
    stretched = (
        own if core_ranks is None else dims.spread([static_shape(x) for x in inputs], core_ranks)[index]
    )
    if all(map(dims.is_known, (got, own, stretched))):
        axes = dims.summed_axes(got, own, stretched)
        if axes is not None:
            return tf.reshape(tf.reduce_sum(tensor, axes), own)
    elif core_ranks is not None or dims.compatible(got, own):
        return _fit_at_run_time(call, role, index, tensor, like, inputs, core_ranks)
    raise call.shape_error(role, index, got, own)


def _fit_at_run_time(
    call: Call,
    role: str,
    index: int,
    tensor: Any,
    like: Any,
    inputs: Sequence[Any],
    core_ranks: Sequence[int] | None,
) -> Any:
    """`dims.summed_axes` and the sum, as ops, for shapes that only a run will show."""
    got, own = tf.shape(tensor), tf.shape(like)
    stretched = own
    if core_ranks is not None:
        loops = [tf.shape(x)[: tf.rank(x) - rank] for x, rank in zip(inputs, core_ranks)]
        rank = tf.reduce_max([tf.size(loop) for loop in loops])
        # A size of 1 yields to any other, 0 included.
        sizes = tf.stack([_padded(loop, rank) for loop in loops])
        loop = tf.abs(tf.reduce_max(sizes - 2 * tf.cast(tf.equal(sizes, 1), tf.int32), 0))
        stretched = tf.concat([loop, own[tf.size(own) - core_ranks[index] :]], 0)
    rank = tf.maximum(tf.size(got), tf.size(stretched))
    a, b, c = (_padded(shape, rank) for shape in (got, own, stretched))
    fits = tf.reduce_all(tf.equal(a, b) | (tf.equal(b, 1) & tf.equal(a, c)))
    fits &= (tf.size(own) <= tf.size(got)) & (tf.size(got) <= tf.size(stretched))
    before, between, after = f"ContractError: {call.shape_error(role, index, '|', '|')}".rsplit("|", 2)
    with tf.control_dependencies(
        [tf.debugging.Assert(fits, [before, got, between, own, after], summarize=32)]
    ):
        tensor = tf.identity(tensor)
    if core_ranks is not None:
        tensor = tf.reduce_sum(tensor, tf.raw_ops.BroadcastGradientArgs(s0=own, s1=got)[0])
    tensor = tf.reshape(tensor, own)  # XLA skips assertions, but not this.
    tensor.set_shape(like.shape)
    return tensor


def _padded(shape: Any, rank: Any) -> Any:
    return tf.concat([tf.ones([rank - tf.size(shape)], tf.int32), shape], 0)


def _cast(call: Call, role: str, index: int, value: Any, dtype: Any) -> Any:
    if isinstance(value, tensors.CompositeTensor) and not isinstance(value, (tf.IndexedSlices, tf.Variable)):
        raise call.result_error(role, index, f"is a {type(value).__name__}. Return dense tensors.")
    try:
        if dtype is not None and not tf.is_tensor(value) and not isinstance(value, tf.IndexedSlices):
            value = arrays.cast(arrays.as_array(value), dtype)
        tensor = tf.convert_to_tensor(value)
        found = numpy_dtype(tensor.dtype)
    except (TypeError, ValueError) as error:
        raise call.dtype_error(role, index, f"is no tensor of the right dtype ({error})") from None
    if dtype is None or found == dtype:
        return tensor
    if not arrays.can_cast(found, dtype):
        raise call.dtype_error(
            role, index, f"has dtype {tensor.dtype.name}, which is not cast to {np.dtype(dtype).name}"
        )
    return tf.cast(tensor, dtype)
