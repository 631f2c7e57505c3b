"""A kernel: the NumPy `fwd`, `grad` or `jvp` of one plan, as a function from arrays to arrays.

It protects the caller's tensors from the user's code, and checks each result. Whatever is the same for all
calls is worked out when it is made: a graph calls it with cold caches, where each Python call counts.
"""

from __future__ import annotations

import copy
import warnings
from typing import Any, Callable, Sequence, Tuple

import numpy as np
from numpy import ndarray

from tfgrad2._base import structure
from tfgrad2._base.user_functions import is_tf_fn, unmarked
from tfgrad2._op import arrays, batches, home_threads, results, saved
from tfgrad2._op.arrays import COPIED_BYTES
from tfgrad2._op.batches import Map
from tfgrad2._op.on_arrays import OnArrays
from tfgrad2._op.plan import Plan
from tfgrad2._tf import tape
from tfgrad2.errors import ContractError
from tfgrad2.op import DerivedGradient
from tfgrad2.shapes import dims
from tfgrad2.shapes.dims import Shape

#: Seconds to wait for an op's lock before warning.
PATIENCE = 10.0

#: Under `vectorized=True`, the dimensions that every operand and result has before those of one example.
Leading = Tuple[int, ...]


def kernel_of(plan: Plan, role: str) -> Kernel:
    if role not in plan.kernels:
        plan.kernels[role] = Kernel(plan.copy(), role, batches.maps_of(plan, role))
    return plan.kernels[role]


class Kernel:
    """Flat lists go in and come out. Seeds and derivatives exist for floating and complex values only.

    ========  =======================================  ======================
    role      operands                                 results
    ========  =======================================  ======================
    "fwd"     inputs                                   outputs, saved object
    "grad"    inputs, outputs, saved values, dys       gradients
    "jvp"     inputs, outputs, saved values, tangents  tangents
    ========  =======================================  ======================

    Attributes:
        maps: The batch axes around one example, outermost first.
        object_result: Where a saved object stands among the results, or None. `object_operand` likewise.
        seeds_at: Where the seeds start, counted from the end of the operands.
    """

    def __init__(self, plan: Plan, role: str, maps: tuple[Map, ...] = ()) -> None:
        self.plan, self.role, self.maps = plan, role, maps
        definition = plan.definition
        inputs, outputs = structure.flatten(plan.inputs), structure.flatten(plan.outputs)
        self._inputs_end, self._outputs_end = len(inputs), len(inputs) + len(outputs)
        self._lock, self._build_inputs = definition.lock, structure.builder(plan.inputs)
        self.function = _on_arrays(getattr(definition, role))
        self._compute_dtype = None if isinstance(self.function, OnArrays) else definition.compute_dtype
        self._forward = results.Forward(
            plan.name, _on_arrays(definition.fwd), plan.bound, plan.keywords, definition.saves, plan.outputs
        )
        self.object_result = len(outputs) if role == "fwd" and definition.saves else None
        self.object_operand = self._outputs_end if role != "fwd" and definition.saves_object else None
        # Not a bound method, which would be a reference cycle.
        self._run = Kernel._run_fwd if role == "fwd" else Kernel._run_derivative
        #: The operand shapes of the latest call, and the result shapes that follow from them.
        self._known_shapes: tuple[Any, Any] = (None, None)
        if role == "fwd":
            self._call_fwd = self._forward.call_fwd if plan.bound or plan.keywords else self.function
            self.result_dtypes = [spec.dtype for spec in outputs] + [np.dtype(object)] * definition.saves
            self._known_shapes = [spec.shape for spec in inputs], [spec.shape for spec in outputs]
            self._returns_one = structure.is_leaf(plan.outputs) and not definition.saves
            return
        places, floats = range(self._outputs_end), plan.float_inputs + plan.float_outputs
        sides = places[: len(inputs)], places[len(inputs) :]
        self._result_side, seed_side = sides if role == "grad" else sides[::-1]
        #: The places of the operands that get a derivative, and of those that have a seed.
        self._differentiated = [place for place in self._result_side if floats[place]]
        self._seeded = [place for place in seed_side if floats[place]]
        self.seeds_at = -len(self._seeded)
        self.result_dtypes = [(inputs + outputs)[place].dtype for place in self._differentiated]
        self._build_outputs = structure.builder(plan.output_tuple(plan.outputs))
        self._build_seeds = _builder_with_gaps(plan.seed_specs(role), [floats[place] for place in seed_side])
        self._returns_one = len(self._result_side) == 1 and all(
            map(structure.is_leaf, plan.result_specs(role))
        )

    def __call__(self, *operands: Any) -> list[Any]:
        lock = self._lock
        if lock is not None and not lock.acquire(False):
            self._wait_for(lock)
        try:
            return batches.run(self, operands) if self.maps else self.on_example(operands, ())
        finally:
            if lock is not None:
                lock.release()

    def with_handles(self, *operands: Any) -> list[Any]:
        """The kernel as a graph calls it: a saved object comes and goes as its handle."""
        at = self.object_operand
        if at is not None:
            boxes = saved.redeem(np.asarray(operands[at]), self.plan.name)
            operands = (*operands[:at], boxes, *operands[at + 1 :])
        if self.object_result is None:
            return self(*operands)
        *outputs, boxes = home_threads.run(lambda: self(*operands))
        return [*outputs, saved.issue(boxes)]

    def mapped(self, stacked: Sequence[bool]) -> Kernel:
        """This kernel for operands that have a further first axis, where `stacked` says so."""
        outer = Map(tuple(0 if s else None for s in stacked), (0,) * len(self.result_dtypes))
        return Kernel(self.plan, self.role, (outer, *self.maps))

    def for_rows(self) -> Kernel:
        """This kernel of a `DerivedGradient`, for calls that differ only in their seeds."""
        kernel = copy.copy(self)
        kernel.function = self.function.for_rows()
        return kernel

    def example_shapes(self, operands: Sequence[Shape]) -> list[Shape]:
        """The shapes of one example's results, from those of its operands."""
        if self.role != "fwd":
            return [operands[place] for place in self._differentiated]
        return [*self._output_shapes(list(operands[: self._inputs_end])), *[()] * self.plan.definition.saves]

    def on_example(self, operands: Sequence[Any], leading: Leading) -> list[Any]:
        given, shapes, has_views = [], [], False
        for operand in operands:
            if type(operand) is ndarray and operand.nbytes <= COPIED_BYTES:  # `shielded`, without the call.
                operand = operand.copy("K")
                operand.setflags(False)  # type: ignore[call-arg]
            else:
                operand = arrays.shielded(operand)
                has_views = has_views or operand.base is not None
            given.append(operand)
            shapes.append(operand.shape)
        if has_views:
            return self._on_views(given, shapes, leading)
        return self._run(self, given, shapes, leading)

    def _on_views(self, views: list[Any], shapes: list[Any], leading: Leading) -> list[Any]:
        """LAPACK, ctypes and `ufunc.at` ignore the read-only flag, so only trusted code gets a view."""
        writes = self.plan.definition.writes
        copies = {
            place: arrays.read_only_copy(view)
            for place, view in enumerate(views)
            if view.base is not None and not writes.trusts(self.role, place, view)
        }
        found = self._run(
            self, [copies.get(place, view) for place, view in enumerate(views)], shapes, leading
        )
        writes.note(self.role, {place: (views[place], copy) for place, copy in copies.items()})
        return found

    def _run_fwd(self, inputs: list[Any], shapes: list[Any], leading: Leading) -> list[Any]:
        known, expected = self._known_shapes
        if shapes != known or leading or self._compute_dtype is not None:
            inputs = inputs[: self._inputs_end]
            expected = self._output_shapes([shape[len(leading) :] for shape in shapes[: len(inputs)]])
            inputs = self._in_compute_dtype(self._lined_up(inputs, leading))
        result, variables = tape.with_trainable_reads(self._call_fwd, *self._build_inputs(inputs))
        if variables:
            raise self.plan.variable_error(variables)
        found = [result] if self._returns_one and type(result) is ndarray else self._forward.leaves(result)
        del result  # An array that nothing else holds needs no copy.
        if leading or not arrays.are_ready(found, expected, self.result_dtypes):
            self._check_outputs(found, expected, leading)
        if self.object_result is not None:
            writes = self.plan.definition.writes if any(structure.flatten(self.plan.needs_gradient)) else None
            found.append(saved.box(saved.Saved([found.pop()], inputs, writes)))
        return found

    def _run_derivative(self, operands: list[Any], shapes: list[Any], leading: Leading) -> list[Any]:
        known, expected = self._known_shapes
        given = operands
        if shapes != known or leading:
            expected, given = self.example_shapes(shapes), self._fitted(operands, leading)
        if self.object_operand is None:
            found = self._call_derivative(given, None)
        else:
            with operands[self.object_operand].flat[0].opened() as value:
                found = self._call_derivative(given, value)
        if not arrays.are_ready(found, expected, self.result_dtypes):
            for index, place in enumerate(self._differentiated):
                self._check_derivative(found, index, operands[place], given[: self._inputs_end], leading)
        return found

    def _fitted(self, operands: list[Any], leading: Leading) -> list[Any]:
        """The operands with the inputs lined up, and each seed in the shape of its value."""
        given = self._lined_up(operands[: self._inputs_end], leading) + operands[self._inputs_end :]
        is_as_given = not leading
        for at, place in enumerate(self._seeded, self.seeds_at):
            if given[at].shape != given[place].shape:
                given[at] = self._broadcast(given[at], operands[place]).reshape(given[place].shape)
                is_as_given = False
        if is_as_given:  # Later calls with these shapes have nothing to fit.
            shapes = [array.shape for array in operands]
            self._known_shapes = shapes, self.example_shapes(shapes)
        return given

    def _call_derivative(self, given: list[Any], saved_value: Any) -> list[Any]:
        plan, split, end = self.plan, self._inputs_end, self._outputs_end
        if self._compute_dtype is not None:
            # A derived gradient has to know how coarsely the outputs were rounded.
            is_derived = isinstance(getattr(self.function, "__self__", self.function), DerivedGradient)
            outputs, given = given[split:end], self._in_compute_dtype(given)
            given[split:end] = outputs if is_derived else given[split:end]
        if plan.saved is not None:
            saved_value = plan.fill_saved(given[end : self.seeds_at])
        inputs, outputs = self._build_inputs(given[:split]), self._build_outputs(given[split:end])
        op = plan.make_op(inputs, outputs, saved_value, self._forward)
        try:
            result = self.function(op, *self._build_seeds(given[self.seeds_at :]))
            if self._returns_one and type(result) is ndarray:
                return [result]
            found = results.derivatives(result, plan.result_specs(self.role), plan.name, self.role)
        except (KeyError, ValueError) as error:
            plan.explain_setting_by_position(error)
            raise
        results.refuse_tensors(found, plan.name, self.role)
        return found

    def _check_outputs(self, found: list[Any], expected: list[Shape], leading: Leading) -> None:
        """Make each output a private array of the declared dtype, and check its shape."""
        for index, shape in enumerate(expected):
            found[index] = self._private(found, index, index, self.result_dtypes[index])
            got, depth = found[index].shape, len(leading)
            if got[:depth] != leading or not dims.compatible(got[depth:], shape):
                raise self._shape_error(index, got, shape, leading)
        self.plan.check_shared_dimensions([array.shape for array in found[: len(expected)]])

    def _check_derivative(
        self, found: list[Any], index: int, like: Any, inputs: list[Any], leading: Leading
    ) -> None:
        """Make `found[index]` a private array such as `like`. A gradient is summed over broadcast axes."""
        if found[index] is None:
            found[index] = np.zeros(like.shape, like.dtype)
            return
        leaf, depth = self._differentiated[index] - self._result_side.start, len(leading)
        array = found[index] = self._private(found, index, leaf, like.dtype)
        if array.shape == like.shape:
            return
        axes = None
        if self.role == "grad" and array.shape[:depth] == leading:
            stretched = dims.spread([x.shape[depth:] for x in inputs], self.plan.core_ranks())[leaf]
            axes = dims.summed_axes(array.shape[depth:], like.shape[depth:], stretched)
        if axes is None:
            raise self._shape_error(leaf, array.shape, like.shape[depth:], leading)
        found[index] = batches.total(array, tuple(depth + axis for axis in axes)).reshape(like.shape)

    def _private(self, found: list[Any], index: int, leaf: int, dtype: Any) -> Any:
        """`found[index]` as `dtype`, in memory that the user's code cannot reach."""
        try:
            if type(found[index]) is np.ndarray and found[index].dtype != dtype:
                return arrays.cast(found[index], dtype)
            return arrays.cast(arrays.take(found, index), dtype)
        except ValueError as error:
            is_complex = arrays.is_complex(found[index])
            raise self.plan.dtype_error(self.role, leaf, str(error), is_complex) from None

    def _output_shapes(self, inputs: list[Shape]) -> list[Shape]:
        known, shapes = self._known_shapes
        if inputs != known:
            shapes = [spec.shape for spec in structure.flatten(self.plan.declared_outputs(inputs))]
            # The graph was built on the static shapes, so they hold too.
            for index, (now, then) in enumerate(zip(shapes, structure.flatten(self.plan.outputs))):
                if not dims.compatible(now, then.shape):
                    problem = (
                        f"is declared as {now} now, but as {then.shape} when the graph was built. Fix shape=."
                    )
                    raise self.plan.result_error("fwd", index, problem)
                shapes[index] = dims.merge(now, then.shape)
            self._known_shapes = inputs, shapes
        return shapes

    def _in_compute_dtype(self, values: list[Any]) -> list[Any]:
        dtype = self._compute_dtype
        return values if dtype is None else [arrays.in_precision(value, dtype) for value in values]

    def _lined_up(self, inputs: list[Any], leading: Leading) -> list[Any]:
        """The inputs with axes of size 1 after `leading`, so that they broadcast as their examples do."""
        core_ranks = self.plan.core_ranks() if leading and len(inputs) > 1 else None
        if core_ranks is None:
            return inputs
        ranks = [array.ndim - rank for array, rank in zip(inputs, core_ranks)]
        skip = (slice(None),) * len(leading)
        return [array[skip + (None,) * (max(ranks) - rank)] for array, rank in zip(inputs, ranks)]

    def _broadcast(self, seed: Any, like: Any) -> Any:
        try:  # Tapes hand on whatever they were given as output_gradients.
            return np.broadcast_to(seed, like.shape)
        except ValueError:
            raise self.plan.seed_error(self.role, seed.shape, like.shape) from None

    def _shape_error(self, leaf: int, got: Any, shape: Shape, leading: Leading) -> ContractError:
        promise = f" after the leading dimensions {leading}, as vectorized=True promises" if leading else ""
        return self.plan.shape_error(self.role, leaf, got, dims.show(shape) + promise)

    def _wait_for(self, lock: Any) -> None:
        if not lock.acquire(timeout=PATIENCE):
            warnings.warn(
                f"{self.plan.name}: a call has waited {PATIENCE:g} s for another call of this op to end. If "
                "that one runs a graph or waits for another thread, this may be a deadlock. Pass "
                "stateful=False to let calls overlap.",
                RuntimeWarning,
                stacklevel=1,
            )
            lock.acquire()


def _builder_with_gaps(template: Any, has_value: list[bool]) -> Callable[[list[Any]], Any]:
    """`structure.builder`, with None for the leaves that have no value."""
    build = structure.builder(template)
    return build if all(has_value) else lambda values: build(structure.combine(has_value, values))


def _on_arrays(function: Any) -> Any:
    return OnArrays(unmarked(function)) if is_tf_fn(function) else function
