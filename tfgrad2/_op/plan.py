"""A plan: a call whose outputs are known, with its kernels. Calls that look alike share one."""

from __future__ import annotations

import dataclasses
import functools
import warnings
import weakref
from typing import Any, Callable, Hashable, Mapping, MutableMapping, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._op import arrays, closures, saved, shortcut
from tfgrad2._op.batches import Map
from tfgrad2._op.call import Call
from tfgrad2._op.numpy_code import Derivative, Example, Primal
from tfgrad2._tf import graph_state, tape
from tfgrad2._tf.tensors import FAST_PATH, is_eager, static_shape
from tfgrad2.errors import ContractError
from tfgrad2.op import DerivedGradient
from tfgrad2.shapes import dims
from tfgrad2.shapes.dims import Shape, Spec
from tfgrad2.shapes.rules import Unprobed

Axes = Optional[Tuple[Optional[int], ...]]

#: Seconds to wait for an op's lock before warning.
PATIENCE = 10.0

_KEPT = 64
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
#: What an unknown dimension is tried at.
_PROBE_SIZES = (8, 12)


class Plan:
    """All that a call needs beside its tensors.

    Attributes:
        axes: `in_axes` for each input tensor, if the kernels map over them.
        compiled: Whether the forward was traced for XLA. Its backward is traced later, without that context.
        rerun: Calls the op again on tensors, with the same keywords.
        float_inputs: For each input tensor, whether it is floating or complex. `float_outputs` likewise.
        callbacks: Those of "fwd", "grad" and "jvp" that run as kernels.
    """

    def __init__(self, call: Call, axes: Axes, compiled: bool, rerun: Callable[..., Any]) -> None:
        self.call, self.axes, self.compiled, self.rerun = call, axes, compiled, rerun
        self.float_inputs, self.float_outputs = (
            [arrays.is_differentiable(spec.dtype) for spec in structure.flatten(specs)]
            for specs in (call.inputs, call.outputs)
        )
        self.is_differentiable = any(self.float_inputs) and any(self.float_outputs)
        self.is_transposable = call.definition.is_transposable
        self.build_outputs = structure.builder(call.outputs)
        self.callbacks = frozenset(filter(call.definition.is_callback, call.definition.roles))
        self._kernels: dict[str, Kernel] = {}
        self._skipping: dict[tuple[int, ...], Plan] = {}
        self._may_close_over = True

    def skipping(self, skipped: tuple[int, ...]) -> Plan:
        if skipped not in self._skipping:
            call = dataclasses.replace(self.call, skipped=skipped)
            self._skipping[skipped] = Plan(call, self.axes, self.compiled, self.rerun)
        return self._skipping[skipped]

    def watched_by_closure(self) -> Sequence[Any]:
        """The watched tensors that NumPy's `fwd` can reach without receiving them."""
        if not self._may_close_over or not tape.could_possibly_record():
            return ()
        reached = closures.reached(self.call.definition.fwd, self.call.bound)[0]
        self._may_close_over = not closures.are_libraries(reached)
        return tape.watched_among(reached)

    def kernel(self, role: str) -> Kernel:
        if role not in self._kernels:
            self._kernels[role] = Kernel.over_axes(self.call, role, self.axes)
        return self._kernels[role]


class Plans:
    """An op's latest plans, for calls on bare tensors and scalar keywords: eager ones, and each trace's."""

    def __init__(self) -> None:
        self._eager: dict[Hashable, Plan] = {}
        self._traced: MutableMapping[Any, dict[Hashable, Plan]] = weakref.WeakKeyDictionary()

    def find(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Plan | None:
        if tf.executing_eagerly():
            return self._eager.get(_key(_eager_layouts(args), keywords)) if self._eager else None
        plans = self._traced.get(graph_state.current())
        return plans.get(_key(_traced_layouts(args), keywords)) if plans else None

    def keep(self, args: Sequence[Any], plan: Plan) -> None:
        eager, rule = tf.executing_eagerly(), plan.call.definition.rule
        key = _key(_eager_layouts(args) if eager else _traced_layouts(args), plan.call.keywords)
        if key is not None and rule is not None and rule.is_pure and not plan.call.bound:
            plans = self._eager if eager else self._traced.setdefault(graph_state.current(), {})
            if len(plans) >= _KEPT:
                plans.clear()
            plans[key] = plan


def _key(layouts: list[Hashable] | None, keywords: Mapping[str, Any]) -> Hashable | None:
    if layouts is None:
        return None
    for name, value in keywords.items():
        if type(value) not in _SCALARS:
            return None
        layouts.append((name, repr(value)))  # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    return tuple(layouts)


def _eager_layouts(args: Sequence[Any]) -> list[Hashable] | None:
    api = FAST_PATH.api
    if api is None:
        return None
    layouts = []
    for arg in args:
        if type(arg) is not api.kind:
            return None
        layouts.append(api.layout(arg))
    return layouts


def _traced_layouts(args: Sequence[Any]) -> list[Hashable] | None:
    """Only for a function's own tensors. Those of a plain graph may be Keras inputs, or have a ref dtype."""
    graph = graph_state.current()
    are_own = all(isinstance(arg, tf.Tensor) and not is_eager(arg) and arg.graph is graph for arg in args)
    return (
        [(arg.dtype, static_shape(arg)) for arg in args]
        if are_own and graph_state.is_function(graph)
        else None
    )


class Kernel:
    """The `fwd`, `grad` or `jvp` of one call, as a function from arrays to arrays, batches included.

    Flat lists go in and come out. Seeds and derivatives exist for floating and complex values only.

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
        self._lock = call.definition.lock
        self._example: Example = Primal(call) if role == "fwd" else Derivative(call, role)
        self.result_dtypes = self._example.dtypes
        inputs, outputs = len(self._example.inputs), len(self._example.outputs)
        #: Where a saved object stands among the results, or among the operands.
        self.object_result = outputs if role == "fwd" and call.definition.saves else None
        self.object_operand = inputs + outputs if role != "fwd" and call.definition.saves_object else None

    @classmethod
    def over_axes(cls, call: Call, role: str, axes: tuple[int | None, ...] | None) -> Kernel:
        """The kernel that maps over one axis of each input, if `axes` is not None, and stacks the outputs."""
        if axes is None:
            return cls(call, role)
        outputs = structure.flatten(call.outputs)
        stacked = (0,) * (len(outputs) + call.definition.saves)
        if role == "fwd":
            return cls(call, role, (Map(axes, stacked),))
        inputs = zip(axes, structure.flatten(call.inputs))
        of_inputs = tuple(axis for axis, spec in inputs if arrays.is_differentiable(spec.dtype))
        of_outputs = tuple(0 for spec in outputs if arrays.is_differentiable(spec.dtype))
        seeds, results = (of_outputs, of_inputs) if role == "grad" else (of_inputs, of_outputs)
        return cls(call, role, (Map(axes + stacked + seeds, results),))

    def mapped(self, stacked: Sequence[bool]) -> Kernel:
        """This kernel for operands that have a further first axis, where `stacked` says so."""
        outer = Map(tuple(0 if s else None for s in stacked), (0,) * len(self.result_dtypes))
        return Kernel(self.call, self.role, (outer, *self.maps))

    def __call__(self, *operands: Any) -> list[Any]:
        lock = self._lock
        if lock is not None and not lock.acquire(False):
            self._wait(lock)
        try:
            if self.maps:
                found = self._run(self._levels(), self._example, list(map(arrays.as_array, operands)), ())
            else:
                found = self._example(operands, ())
        finally:
            if lock is not None:
                lock.release()
        return found

    def _wait(self, lock: Any) -> None:
        if not lock.acquire(timeout=PATIENCE):
            warnings.warn(
                f"{self.call.name}: a call has waited {PATIENCE:g} s for another call of this op to end. If "
                "that one runs a graph or waits for another thread, this may be a deadlock. Pass "
                "stateful=False to let calls overlap.",
                RuntimeWarning,
                stacklevel=1,
            )
            lock.acquire()

    def for_graph(self) -> Callable[..., Any]:
        """The kernel as a graph calls it, with handles for saved objects."""
        if self.object_operand is not None or self.object_result is not None:
            return self.with_handles
        return self.__call__ if self.maps else shortcut.around(self.__call__, self._example, self._lock)

    def with_handles(self, *operands: Any) -> Any:
        at = self.object_operand
        if at is not None:
            boxes = saved.redeem(np.asarray(operands[at]), self.call.name)
            operands = (*operands[:at], boxes, *operands[at + 1 :])
        found = self(*operands)
        return found if self.object_result is None else [*found[:-1], saved.issue(found[-1])]

    def result_shapes(self, shapes: Sequence[Shape], maps: tuple[Map, ...]) -> list[Shape]:
        if not maps:
            return self._example.shapes(shapes)
        size, examples = maps[0].example_shapes(shapes, self.call.name)
        return maps[0].batch_shapes(size, self.result_shapes(examples, maps[1:]))

    def _levels(self) -> tuple[Map, ...]:
        """`maps`, with the rows of a Jacobian innermost where they can share work."""
        if not self._shares_work(self.maps[0]):
            return self.maps
        return (*(level.around(self.maps[0]) for level in self.maps[1:]), self.maps[0])

    def _shares_work(self, level: Map) -> bool:
        """Whether only the seeds differ along a level, and the gradient can make use of that."""
        example = self._example
        if not isinstance(example, Derivative) or not isinstance(example.function, DerivedGradient):
            return False
        return all(axis is None for axis in level.operands[: example.seeds_at])

    def _run(self, maps: tuple[Map, ...], example: Any, operands: list[Any], lead: tuple[int, ...]) -> Any:
        if not maps:
            return example(operands, lead)
        shapes = [array.shape[len(lead) :] for array in operands]
        size = maps[0].example_shapes(shapes, self.call.name)[0]
        if not size:
            empty = zip(self.result_shapes(shapes, maps), self.result_dtypes)
            return [np.zeros((*lead, *(d or 0 for d in shape or ())), dtype) for shape, dtype in empty]
        if len(maps) == 1 and self._shares_work(maps[0]):
            example = example.for_rows()
        elif self._is_vectorized(maps):
            return maps[0].at_once(functools.partial(self._run, maps[1:], example), operands, size, lead)
        return maps[0].loop(
            functools.partial(self._run, maps[1:], example), operands, size, self.call.name, lead
        )

    def _is_vectorized(self, maps: tuple[Map, ...]) -> bool:
        """Whether one call serves these levels. It cannot if each example saves an object."""
        if not self.call.definition.vectorized or self.object_result is not None:
            return False
        at = self.object_operand
        return at is None or all(level.operands[at] is None for level in maps)


def declare(call: Call, dtypes: list[Any]) -> Call:
    """A call of NumPy code with its outputs. `dtypes` are those that have a say in the default dtype."""
    declared = call.declare()
    specs = [
        s if s.dtype is not None else type(s)(s.shape, _default_dtype(call, dtypes))
        for s in structure.flatten(declared)
    ]
    call = call.with_outputs(structure.unflatten(declared, specs))
    if tf.executing_eagerly() or not any(isinstance(spec, Unprobed) for spec in specs):
        return call
    specs = [Spec(shape, s.dtype) if isinstance(s, Unprobed) else s for s, shape in zip(specs, _probe(call))]
    return call.with_outputs(structure.unflatten(declared, specs))


def _default_dtype(call: Call, dtypes: list[Any]) -> Any:
    found = list(dict.fromkeys(filter(arrays.is_differentiable, dtypes))) or dtypes[:1]
    if len(found) != 1:
        reason = f"the inputs mix {' and '.join(d.name for d in found)}" if found else "there are no inputs"
        raise ContractError(f"{call.name}: {reason}, so the output's dtype is open. Pass dtype=.")
    return found[0]


def _probe(call: Call) -> list[Shape]:
    inputs = structure.flatten(call.inputs)
    if any(spec.shape is None for spec in inputs):
        return [None] * len(structure.flatten(call.outputs))
    trials = []
    for size in _PROBE_SIZES[: 1 if all(dims.is_known(spec.shape) for spec in inputs) else None]:
        dummies = [_dummy(tuple(size if d is None else d for d in spec.shape), spec.dtype) for spec in inputs]
        try:
            with np.errstate(all="ignore"):
                trials.append([array.shape for array in Kernel(call, "fwd")(*dummies)])
        except Exception as error:
            raise ContractError(
                f"{call.name}: shapes.probe() ran fwd on dummy inputs of the shapes "
                f"{dims.show_all([d.shape for d in dummies])}, and it raised {error!r}. "
                "Declare shape= another way."
            ) from error
    return [
        tuple(m if m == n else None for m, n in zip(a, b)) if len(a) == len(b) else None
        for a, b in zip(trials[0], trials[-1])
    ]


def _dummy(shape: tuple[int, ...], dtype: Any) -> Any:
    if arrays.is_differentiable(dtype):  # Positive, and not singular as a matrix.
        return arrays.cast(np.asarray(np.random.RandomState(0).uniform(0.1, 0.9, shape)), dtype)
    return np.full(shape, b"", object) if dtype.kind == "O" else np.zeros(shape, dtype)
