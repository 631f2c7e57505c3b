"""A kernel: the `fwd`, `grad` or `jvp` of one call, as a checked function from arrays to arrays."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Sequence

import numpy as np

from tfgrad2 import structure
from tfgrad2._tf import tape
from tfgrad2.boundary import arrays, batches, handles, results
from tfgrad2.boundary.batches import Map
from tfgrad2.boundary.eagerly import OnArrays
from tfgrad2.boundary.forward import Forward, fresh
from tfgrad2.call import Call
from tfgrad2.errors import ContractError
from tfgrad2.language import is_tf_fn, unmarked
from tfgrad2.op import Op
from tfgrad2.shapes import dims
from tfgrad2.shapes.dims import Shape, Spec


class Kernel:
    """Flat lists go in and come out. Seeds and derivatives exist for floating and complex values only.

    ========  ======================================  ======================
    role      operands                                results
    ========  ======================================  ======================
    "fwd"     inputs                                  outputs, saved object
    "grad"    inputs, outputs, saved values, dys      gradients
    "jvp"     inputs, outputs, saved values, seeds    tangents
    ========  ======================================  ======================

    `maps` lists the batch axes around one example, outermost first.
    """

    def __init__(self, call: Call, role: str, maps: tuple[Map, ...] = ()) -> None:
        self.call, self.role, self.maps = call, role, maps
        self._definition = call.definition
        self._inputs: list[Spec] = structure.flatten(call.inputs)
        self._outputs: list[Spec] = structure.flatten(call.outputs)
        self._saved_at = len(self._inputs) + len(self._outputs)
        #: Where a saved object stands among the results, or among the operands.
        self.object_result = len(self._outputs) if role == "fwd" and call.definition.saves else None
        self.object_operand = self._saved_at if role != "fwd" and call.definition.saves_object else None

    def mapped(self, stacked: Sequence[bool]) -> Kernel:
        """This kernel for operands that have a further first axis, where `stacked` says so."""
        outer = Map(tuple(0 if s else None for s in stacked), (0,) * len(self.result_dtypes()))
        return Kernel(self.call, self.role, (outer, *self.maps))

    def __call__(self, operands: Sequence[Any]) -> list[Any]:
        with self._definition.lock:
            return self._run(0, [arrays.view(operand) for operand in operands], ())

    def in_graph(self, *operands: Any) -> list[Any]:
        """The kernel as a graph calls it, with handles for saved objects."""
        values = list(operands)
        if self.object_operand is not None:
            values[self.object_operand] = handles.redeem(
                np.asarray(values[self.object_operand]), self.call.name
            )
        found = self(values)
        if self.object_result is not None:
            found[self.object_result] = handles.issue(found[self.object_result])
        return found

    def result_dtypes(self) -> list[Any]:
        if self.role == "fwd":
            return [spec.dtype for spec in self._outputs] + [np.dtype(object)] * self._definition.saves
        return [(self._inputs + self._outputs)[index].dtype for index in self.owed()]

    def result_shapes(self, shapes: Sequence[Shape], level: int = 0) -> list[Shape]:
        if level < len(self.maps):
            size, examples = self.maps[level].example_shapes(shapes, self.call.name)
            return self.maps[level].batch_shapes(size, self.result_shapes(examples, level + 1))
        if self.role == "fwd":
            return [*self._output_shapes(shapes), *[()] * self._definition.saves]
        return [shapes[index] for index in self.owed()]

    def owed(self) -> list[int]:
        """The positions of the operands that get a derivative."""
        start, specs = (0, self._inputs) if self.role == "grad" else (len(self._inputs), self._outputs)
        return [start + i for i, spec in enumerate(specs) if arrays.is_differentiable(spec.dtype)]

    def _output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        static = [spec.shape for spec in self._outputs]
        if all(shape == spec.shape for shape, spec in zip(shapes, self._inputs)):
            return static
        declared = [spec.shape for spec in structure.flatten(self.call.declare(shapes))]
        # The graph was built on the static shapes, so they hold too.
        for index, (now, then) in enumerate(zip(declared, static)):
            if not dims.compatible(now, then):
                raise self.call.result_error(
                    "fwd",
                    index,
                    f"is declared as {now} now, but was as {then} when the graph was built. Fix shape=.",
                )
        return [then if now is None else now for now, then in zip(declared, static)]

    def _run(self, level: int, operands: list[Any], lead: tuple[int, ...]) -> list[Any]:
        if level == len(self.maps):
            if self.role == "fwd":
                return self._forward(operands[: len(self._inputs)], lead)
            return self._derivative(operands, lead)
        axes, inner = self.maps[level], functools.partial(self._run, level + 1)
        shapes = [array.shape[len(lead) :] for array in operands]
        size = axes.example_shapes(shapes, self.call.name)[0]
        if not size:
            empty = zip(self.result_shapes(shapes, level), self.result_dtypes())
            return [np.zeros((*lead, *(d or 0 for d in shape or ())), dtype) for shape, dtype in empty]
        if self._is_vectorized(level):
            return axes.at_once(inner, operands, size, lead)
        return axes.loop(inner, operands, size, self.call.name)

    def _is_vectorized(self, level: int) -> bool:
        """Whether one call serves this level and those within. It cannot where each example has a saved object."""
        if not self._definition.vectorized or self.object_result is not None:
            return False
        at = self.object_operand
        return at is None or all(axes.operands[at] is None for axes in self.maps[level:])

    def _rerun(self) -> Forward:
        call, fwd = self.call, self._definition.fwd
        function = OnArrays(fwd) if is_tf_fn(fwd) else fwd
        return Forward(call.name, function, call.bound, call.keywords, self._definition.saves, call.outputs)

    def _forward(self, inputs: list[Any], lead: tuple[int, ...]) -> list[Any]:
        expected = self._output_shapes([array.shape[len(lead) :] for array in inputs])
        with tape.TrainableReads() as reads:
            found, saved = self._rerun().run(
                structure.unflatten(self.call.inputs, self._aligned(inputs, lead))
            )
        self.call.refuse_variables(reads.variables)
        for index, (spec, shape) in enumerate(zip(self._outputs, expected)):
            array = found[index] = self._result(found, index, index, spec.dtype)
            if array.shape[: len(lead)] != lead or not dims.compatible(array.shape[len(lead) :], shape):
                raise self._shape_error(index, array.shape, lead, shape)
        self.call.check_results([array.shape for array in found])
        return [*found, handles.box(saved)] if self._definition.saves else found

    def _derivative(self, operands: list[Any], lead: tuple[int, ...]) -> list[Any]:
        call, role, count = self.call, self.role, len(self._inputs)
        inputs, outputs = self._aligned(operands[:count], lead), operands[count : self._saved_at]
        rest = iter(operands[self._saved_at :])
        saved = next(rest).flat[0] if self._definition.saves_object else call.fill_saved(rest)
        seeded = outputs if role == "grad" else operands[:count]
        seeds = [
            self._seed(next(rest), like) if arrays.is_differentiable(like.dtype) else None for like in seeded
        ]
        if role == "jvp":
            seeds = [seed if seed is None else seed.reshape(like.shape) for seed, like in zip(seeds, inputs)]
        op = Op(
            inputs=structure.unflatten(call.inputs, inputs),
            outputs=call.output_tuple(structure.unflatten(call.outputs, outputs)),
            kwargs=fresh(call.all_keywords()),
            saved=saved,
            name=call.name,
            instance=next(iter(call.bound), None),
            forward=self._rerun(),
        )
        function = getattr(self._definition, role)
        function = OnArrays(unmarked(function)) if is_tf_fn(function) else function
        found = results.derivatives(
            function(op, *structure.unflatten(call.seeds(role), seeds)), call.owed(role), call.name, role
        )
        results.refuse_tensors(found, call.name, role)
        for place, index in enumerate(self.owed()):
            like, leaf = operands[index], index if role == "grad" else index - count
            if found[place] is None:
                found[place] = np.zeros(like.shape, like.dtype)
                continue
            array = found[place] = self._result(found, place, leaf, like.dtype)
            if array.shape != like.shape:
                found[place] = self._summed(array, leaf, like, inputs, lead)
        return found

    def _seed(self, seed: Any, like: Any) -> Any:
        if seed.shape == like.shape:
            return seed
        try:  # Tapes hand on whatever they were given as output_gradients.
            return np.broadcast_to(seed, like.shape)
        except ValueError:
            raise self.call.seed_error(self.role, seed.shape, like.shape) from None

    def _result(self, found: list[Any], place: int, leaf: int, dtype: Any) -> Any:
        """`found[place]` in private memory, as `dtype`."""
        try:
            if isinstance(found[place], np.ndarray) and found[place].dtype != dtype:
                return arrays.cast(np.asarray(found[place]), dtype)
            return arrays.cast(arrays.take(found, place), dtype)
        except ValueError as error:
            raise self.call.dtype_error(self.role, leaf, str(error)) from None

    def _summed(self, array: Any, leaf: int, like: Any, inputs: list[Any], lead: tuple[int, ...]) -> Any:
        """A gradient that has the output's size along broadcast axes, as that of its input."""
        depth, axes = len(lead), None
        if self.role == "grad" and array.shape[:depth] == lead:
            shapes = [x.shape[depth:] for x in inputs]
            stretched = dims.spread(shapes, self.call.core_ranks())[leaf]
            axes = dims.summed_axes(array.shape[depth:], like.shape[depth:], stretched)
        if axes is None:
            raise self._shape_error(leaf, array.shape, lead, like.shape[depth:])
        return batches.total(array, tuple(depth + axis for axis in axes)).reshape(like.shape)

    def _aligned(self, inputs: list[Any], lead: tuple[int, ...]) -> list[Any]:
        """The inputs with axes of size 1 after `lead`, so that they broadcast as their examples do."""
        core_ranks = self.call.core_ranks() if lead and len(inputs) > 1 else None
        if core_ranks is None:
            return inputs
        ranks = [array.ndim - rank for array, rank in zip(inputs, core_ranks)]
        skip = (slice(None),) * len(lead)
        return [
            array[(*skip, *itertools.repeat(None, max(ranks) - rank))] for array, rank in zip(inputs, ranks)
        ]

    def _shape_error(self, leaf: int, got: Any, lead: tuple[int, ...], shape: Shape) -> ContractError:
        if not lead:
            return self.call.shape_error(self.role, leaf, got, dims.show(shape))
        expected = f"{dims.show(shape)} after the leading dimensions {lead}, as vectorized=True promises"
        return self.call.shape_error(self.role, leaf, got, expected)
