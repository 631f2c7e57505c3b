"""Batches, for `in_axes=`, Jacobians and `tf.vectorized_map`.

NumPy code is mapped inside one callback, by `run`. An op that holds a `tf_fn` is mapped by TensorFlow, in
`map_op`.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, List, NamedTuple, Sequence, Tuple

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._op import arrays, taped_loop
from tfgrad2._tf import graph_state, vectorize
from tfgrad2._tf.tensors import static_shape
from tfgrad2.errors import ContractError
from tfgrad2.op import DerivedGradient
from tfgrad2.shapes import dims
from tfgrad2.shapes.dims import Shape, Spec

if TYPE_CHECKING:
    from tfgrad2._op.kernel import Kernel
    from tfgrad2._op.plan import Plan

#: `run(operands, leading)`: every operand and every result starts with the extra dimensions `leading`.
Run = Callable[[List[Any], Tuple[int, ...]], List[Any]]


class Map(NamedTuple):
    """Where the examples lie. An operand without an axis is shared; a result without one is summed."""

    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]

    def example_shapes(self, shapes: Sequence[Shape], name: str) -> tuple[int | None, list[Shape]]:
        """The number of examples, and the operands' shapes for one of them."""
        sizes, examples = [], list(shapes)
        for index, (shape, axis) in enumerate(zip(shapes, self.operands)):
            if axis is not None and shape is not None:
                axis = dims.checked_axis(axis, len(shape), f"{name}: in_axes=, for input {index},")
                sizes.append(shape[axis])
                examples[index] = shape[:axis] + shape[axis + 1 :]
        known = set(sizes) - {None}
        if len(known) > 1:
            raise ContractError(
                f"{name}: the axes that in_axes= maps over must have one size, but have {sizes}."
            )
        return next(iter(known), None), examples

    def batch_shapes(self, size: int | None, examples: Sequence[Shape]) -> list[Shape]:
        """The results' shapes, from those of one example."""
        shapes = list(examples)
        for index, (shape, axis) in enumerate(zip(examples, self.results)):
            if axis is not None and shape is not None:
                axis %= len(shape) + 1
                shapes[index] = (*shape[:axis], size, *shape[axis:])
        return shapes

    def around(self, rows: Map) -> Map:
        """This level for operands and results that still have the first axis of `rows`, an outer level."""

        def shifted(axes: Any, outer: Any) -> tuple[int | None, ...]:
            return tuple(a if a is None or a < 0 or o is None else a + 1 for a, o in zip(axes, outer))

        return Map(shifted(self.operands, rows.operands), shifted(self.results, rows.results))

    def loop(
        self, run: Run, operands: list[Any], size: int, name: str, leading: tuple[int, ...]
    ) -> list[Any]:
        """One call per example."""
        pairs = zip(operands, self.operands)
        rows = [a if axis is None else np.moveaxis(a, _after(leading, axis), 0) for a, axis in pairs]
        totals: list[Any] = []
        for i in range(size):
            found = run([a if axis is None else a[i, ...] for a, axis in zip(rows, self.operands)], leading)
            totals = totals or [
                np.zeros(r.shape, _accumulator(r.dtype))
                if axis is None
                else np.empty((size, *r.shape), r.dtype)
                for r, axis in zip(found, self.results)
            ]
            for total, result, axis in zip(totals, found, self.results):
                if axis is None:
                    total += result.astype(total.dtype, copy=False)
                elif result.shape == total.shape[1:]:
                    total[i, ...] = result
                else:
                    raise ContractError(
                        f"{name}: the results of a batch must have one shape, but example 0 gave "
                        f"{total.shape[1:]} and example {i} gave {result.shape}. Pad them to one size."
                    )
        return [
            total.astype(result.dtype, copy=False)
            if axis is None
            else np.moveaxis(total, 0, _after(leading, axis))
            for total, result, axis in zip(totals, found, self.results)
        ]

    def at_once(self, run: Run, operands: list[Any], size: int, leading: tuple[int, ...]) -> list[Any]:
        """One call, with the examples as a further leading dimension of every operand."""
        depth = len(leading)

        def in_front(array: Any, axis: int | None) -> Any:
            if axis is not None:
                return np.moveaxis(array, _after(leading, axis), depth)
            return np.broadcast_to(np.expand_dims(array, depth), (*leading, size, *array.shape[depth:]))

        found = run([in_front(array, axis) for array, axis in zip(operands, self.operands)], (*leading, size))
        return [
            total(result, (depth,)) if axis is None else np.moveaxis(result, depth, _after(leading, axis))
            for result, axis in zip(found, self.results)
        ]


def _after(leading: tuple[int, ...], axis: int) -> int:
    return axis if axis < 0 else len(leading) + axis


def total(array: Any, axes: tuple[int, ...]) -> Any:
    """A sum that keeps the dtype, but does not add in half precision."""
    return np.asarray(array.astype(_accumulator(array.dtype), copy=False).sum(axes)).astype(
        array.dtype, copy=False
    )


def _accumulator(dtype: Any) -> Any:
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def maps_of(plan: Plan, role: str) -> tuple[Map, ...]:
    """The level that `in_axes=` gives a kernel, if any. Outputs and saved objects are stacked on axis 0."""
    if plan.axes is None:
        return ()
    stacked = (0,) * (len(plan.float_outputs) + plan.definition.saves)
    if role == "fwd":
        return (Map(plan.axes, stacked),)
    of_inputs = tuple(structure.partition(plan.axes, plan.float_inputs)[0])
    of_outputs = (0,) * sum(plan.float_outputs)
    seeds, results = (of_outputs, of_inputs) if role == "grad" else (of_inputs, of_outputs)
    return (Map(plan.axes + stacked + seeds, results),)


def result_shapes(kernel: Kernel, shapes: Sequence[Shape], maps: tuple[Map, ...]) -> list[Shape]:
    """The shapes of a kernel's results, from those of its operands."""
    if not maps:
        return kernel.example_shapes(shapes)
    size, examples = maps[0].example_shapes(shapes, kernel.plan.name)
    return maps[0].batch_shapes(size, result_shapes(kernel, examples, maps[1:]))


def run(kernel: Kernel, operands: Sequence[Any]) -> list[Any]:
    """Run a kernel over all its levels. The rows of a Jacobian go innermost if they can share work."""
    maps = kernel.maps
    if _shares_work(kernel, maps[0]):
        maps = (*(level.around(maps[0]) for level in maps[1:]), maps[0])
    return _run_levels(kernel, maps, list(map(arrays.as_array, operands)), ())


def _run_levels(kernel: Kernel, maps: tuple[Map, ...], operands: list[Any], leading: tuple[int, ...]) -> Any:
    if not maps:
        return kernel.on_example(operands, leading)
    name, shapes = kernel.plan.name, [array.shape[len(leading) :] for array in operands]
    size = maps[0].example_shapes(shapes, name)[0]
    if not size:
        empty = zip(result_shapes(kernel, shapes, maps), kernel.result_dtypes)
        return [np.zeros((*leading, *(d or 0 for d in shape or ())), dtype) for shape, dtype in empty]
    if len(maps) == 1 and _shares_work(kernel, maps[0]):
        kernel = kernel.for_rows()
    elif _is_vectorized(kernel, maps):
        return maps[0].at_once(functools.partial(_run_levels, kernel, maps[1:]), operands, size, leading)
    return maps[0].loop(functools.partial(_run_levels, kernel, maps[1:]), operands, size, name, leading)


def _shares_work(kernel: Kernel, level: Map) -> bool:
    """Whether only the seeds differ along a level, and the gradient can make use of that."""
    if kernel.role == "fwd" or not isinstance(kernel.function, DerivedGradient):
        return False
    return all(axis is None for axis in level.operands[: kernel.seeds_at])


def _is_vectorized(kernel: Kernel, maps: tuple[Map, ...]) -> bool:
    """Whether one call serves these levels. It cannot if each example saves an object."""
    if not kernel.plan.definition.vectorized or kernel.object_result is not None:
        return False
    at = kernel.object_operand
    return at is None or all(level.operands[at] is None for level in maps)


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


def one_example(name: str, inputs: tuple[Any, ...], axes: tuple[int | None, ...]) -> tuple[Any, ...]:
    """The `Spec`s of one example."""
    specs = structure.flatten(inputs)
    shapes = Map(axes, ()).example_shapes([spec.shape for spec in specs], name)[1]
    return structure.unflatten(inputs, (Spec(shape, spec.dtype) for shape, spec in zip(shapes, specs)))


def map_op(name: str, example: Callable[[list[Any]], Any], xs: list[Any], axes: Sequence[int | None]) -> Any:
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
    def any_example() -> Any:
        index = tf.compat.v1.placeholder(tf.int32, ())
        return example([tf.gather(x, index) if is_stacked else x for x, is_stacked in zip(rows, stacked)])

    like, _ = graph_state.trace(any_example)  # The loop needs the outputs' dtypes in advance.
    dtypes = [tensor.dtype for tensor in structure.flatten(like)]

    def loop(rows: list[Any]) -> list[Any]:
        mapped, shared = structure.partition(rows, stacked)
        return tf.map_fn(
            lambda picked: structure.flatten(example(structure.combine(stacked, picked, shared))),
            mapped,
            dtypes,
        )

    return structure.unflatten(like, taped_loop.run(loop, rows))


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
