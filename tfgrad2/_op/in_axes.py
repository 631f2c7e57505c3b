"""`in_axes=`: its meaning for each input tensor, and the mapping of ops that hold a `tf_fn`."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._op.batches import Map
from tfgrad2._tf import graph_state, vectorize
from tfgrad2._tf.tensors import static_shape
from tfgrad2.errors import ContractError
from tfgrad2.shapes.dims import Spec


def axes_of(name: str, in_axes: Any, inputs: tuple[Any, ...]) -> tuple[int | None, ...]:
    """One axis per input tensor. An entry of `in_axes` stands for all tensors below its place."""

    def spread(axis: Any, tree: Any) -> list[int | None]:
        if structure.is_leaf(axis):
            return [axis] * len(structure.flatten(tree))
        if not structure.same_keys(axis, tree):
            raise ContractError(
                f"{name}: in_axes={in_axes!r} does not fit the positional arguments, "
                f"{structure.describe(inputs)}. Give one axis, or None, for each."
            )
        return [found for key in structure.keys(tree) for found in spread(axis[key], tree[key])]

    axes = tuple(spread(in_axes, inputs))
    if all(axis is None for axis in axes):
        raise ContractError(f"{name}: in_axes={in_axes!r} maps over no input of this call.")
    return axes


def one_of(name: str, inputs: tuple[Any, ...], axes: tuple[int | None, ...]) -> tuple[Any, ...]:
    """The `Spec`s of one example."""
    specs = structure.flatten(inputs)
    shapes = Map(axes, ()).example_shapes([spec.shape for spec in specs], name)[1]
    return structure.unflatten(inputs, (Spec(shape, spec.dtype) for shape, spec in zip(shapes, specs)))


def map_over(
    name: str, example: Callable[[list[Any]], Any], xs: list[Any], axes: Sequence[int | None]
) -> Any:
    """Apply an op to each example, and stack its outputs. TensorFlow differentiates the mapping."""
    size = Map(tuple(axes), ()).example_shapes([static_shape(x) for x in xs], name)[0]
    rows = [x if axis is None else _to_front(x, axis) for x, axis in zip(xs, axes)]
    stacked = [axis is not None for axis in axes]
    if not tf.executing_eagerly():
        rows = _same_size(name, rows, stacked)
        if not vectorize.is_reliable():
            return _looped(example, rows, stacked)
        return vectorize.map_stacked(example, rows, stacked)
    if not size:  # Only a trace can tell what the outputs look like.
        batched = vectorize.map_stacked if vectorize.is_on() else _looped
        return tf.function(lambda rows: batched(example, rows, stacked), autograph=False)(rows)
    columns = [tf.unstack(row) if is_stacked else [row] * size for row, is_stacked in zip(rows, stacked)]
    found = [example(list(values)) for values in zip(*columns)]
    return structure.unflatten(found[0], [tf.stack(parts) for parts in zip(*map(structure.flatten, found))])


def _looped(example: Callable[[list[Any]], Any], rows: list[Any], stacked: list[bool]) -> Any:
    mapped, shared = structure.partition(rows, stacked)

    def on(picked: Sequence[Any]) -> Any:
        return example(structure.combine(stacked, picked, shared))

    # The loop needs the outputs' dtypes in advance.
    like, _ = graph_state.trace(
        lambda: on([tf.gather(x, tf.compat.v1.placeholder(tf.int32, ())) for x in mapped])
    )
    dtypes = [tensor.dtype for tensor in structure.flatten(like)]
    return structure.unflatten(like, tf.map_fn(lambda picked: structure.flatten(on(picked)), mapped, dtypes))


def _to_front(x: Any, axis: int) -> Any:
    if axis == 0:
        return x
    rank = tf.rank(x) if x.shape.rank is None else x.shape.rank
    axis %= rank
    return tf.transpose(x, tf.concat([[axis], tf.range(axis), tf.range(axis + 1, rank)], 0))


def _same_size(name: str, rows: list[Any], stacked: list[bool]) -> list[Any]:
    """The rows, once a run has checked their sizes: pfor would broadcast a size of 1."""
    mapped = [row for row, is_stacked in zip(rows, stacked) if is_stacked]
    if len(mapped) == 1 or all(row.shape[:1].is_fully_defined() for row in mapped):
        return rows
    sizes = tf.stack([tf.shape(row)[0] for row in mapped])
    message = f"ContractError: {name}: the axes that in_axes= maps over must have one size, but have "
    with tf.control_dependencies(
        [tf.debugging.Assert(tf.reduce_all(tf.equal(sizes, sizes[0])), [message, sizes])]
    ):
        return [tf.identity(row) for row in rows]
