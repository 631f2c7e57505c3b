"""Collect samples of the rules that a program runs, in any mode."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import types
from dataclasses import dataclass, field
from typing import Any, Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._base import observers
from tfgrad2._base.scopes import suspended
from tfgrad2._base.user_functions import is_tf_fn
from tfgrad2._tf import patcher, stock
from tfgrad2.cli.proving import inspection
from tfgrad2.cli.proving._tf import backward_passes, callbacks, reads, taps
from tfgrad2.cli.proving.reach import Reach
from tfgrad2.cli.proving.recording import Sample, Value, digest
from tfgrad2.cli.proving.values import Template, value_of
from tfgrad2.compat import py_func
from tfgrad2.overrides.hooks import op_tables
from tfgrad2.overrides.rules import Forwarder

Function = Callable[..., Any]

_USES = 128  # For each definition. An eager program may make a new closure at every step.
_KINDS = 8  # Of shapes and attributes, for each use.
_USE_BYTES = 4 * 2**20
_TOTAL_BYTES = 512 * 2**20
_SETTINGS = 32  # For each use.
_SETTING_SIZE = 64  # The most elements in a value of one.


@dataclass(eq=False)
class Use:
    """One function object as the rule for one op type, or one call of a `with_gradient` op.

    Attributes:
        op_type: None for a `with_gradient` op.
        functions: The user's code, the gradient first.
        run: `run(op, *dys)` is the rule as the program ran it; or `run(*inputs)` calls the op.
        forward: For a callback or a Defun, `forward(inputs, output dtypes)` computes the op's outputs.
        forward_function: The user's code in `forward`.
        first_state: The functions of the first use of its definition, and what they could reach at that time.
        kept: Samples, by their kind (shapes and attributes) and their place in it, from 1 to 3.
        settings: Samples of further runs, with only the small values that steer the rule: what it read, and
            the inputs of a `with_gradient` op after the first, such as the scale of `reverse_gradient`.
    """

    op_type: str | None
    name: str
    functions: Sequence[Any]
    run: Function
    is_eager: bool = field(default_factory=tf.executing_eagerly)
    scopes: list[str] = field(default_factory=list)
    forward: Function | None = None
    forward_function: Any = None
    first_state: Any = None
    settings: dict[Hashable, Sample] = field(default_factory=dict)
    kept: dict[tuple[Hashable, int], Sample] = field(default_factory=dict)
    runs: collections.Counter[Hashable] = field(default_factory=collections.Counter)

    @property
    def samples(self) -> list[Sample]:
        """Those whose `dy` is all zeros prove little, and count only if there are no others."""
        return [sample for sample in self.kept.values() if _has_dy(sample)] or list(self.kept.values())

    @property
    def location(self) -> str:
        return inspection.location(self.functions[0])

    @property
    def definition(self) -> Hashable:
        """The same for all uses of one piece of code for one op type."""
        return self.op_type, self.name, self.location


class Observer:
    """Observes until `undo` is closed.

    Attributes:
        stock_maps: For each op type and gradient name, where a stock map of the user's had that entry.
        stock_maps_run: Those entries through which a gradient has run.
        reach: Counts ops by their use, or by its definition if that has too many uses to keep.
    """

    def __init__(self, steps: int | None, undo: contextlib.ExitStack, with_ops: bool) -> None:
        self.stock_maps: dict[tuple[str, str], list[str]] = {}
        self.stock_maps_run: set[tuple[str, str]] = set()
        self._uses: dict[Hashable, dict[Hashable, Use]] = {}
        self._states: dict[Hashable, Any] = {}
        self._bytes = 0
        self._lock = threading.RLock()
        self._taps = taps.Taps(undo)
        self.reach = Reach()
        self.passes = backward_passes.Passes(steps, self._taps, self.reach, undo)
        undo.enter_context(callbacks.defun_gradients_seen(self._stock_defun))
        undo.enter_context(stock.method_replaced(tf.Graph, "gradient_override_map", self._stock_map))
        undo.enter_context(backward_passes.stock_overrides_seen(self._stock_override))
        undo.enter_context(patcher.replaced(observers, "of_rules", lambda _: self._rule))
        if with_ops:
            undo.enter_context(patcher.replaced(observers, "of_ops", lambda _: self._op))

    def definitions(self) -> list[list[Use]]:
        """The uses that ran, grouped by op type and by the code of their function."""
        with self._lock:
            return [list(uses.values()) for uses in self._uses.values()]

    def reach_of(self, uses: Sequence[Use]) -> list[int] | None:
        return self.reach.of({*uses, *(use.definition for use in uses)})

    def _stock_map(self, original: Function, caller: Any, graph: Any, op_type_map: Any) -> Any:
        place = inspection.place(
            caller.f_globals.get("__file__") or caller.f_code.co_filename, stock.source_line(caller)
        )
        for op_type, label in op_type_map.items() if isinstance(op_type_map, dict) else ():
            places = self.stock_maps.setdefault((op_type, label), []) if isinstance(label, str) else []
            places += [] if place in places else [place]
        return original(graph, op_type_map)

    def _stock_override(self, op: Any, label: str, registered: Function | None) -> Function | None:
        entry, is_builtin = (op.type, label), op_tables.is_op_type(label)
        scopes = self.stock_maps.get(entry, [])
        if registered is None:
            if is_builtin:  # As in {"Floor": "StopGradient"}.
                use = Use(op.type, label, [None], lambda op, *_: [None] * len(op.inputs), scopes=scopes)
                self._observe(use, label, op, op.outputs, lambda: [None] * len(op.inputs), entry)
            return None
        function = inspection.function_of(label) if isinstance(registered, Forwarder) else registered
        is_librarys = stock.is_library(inspection.module_of(function)) and not (is_builtin or scopes)
        if is_librarys or registered is not op_tables.find_gradient(label):  # The latter leads to a Rule.
            return registered

        def gradient(op: Any, *dys: Any) -> Any:
            use = Use(op.type, inspection.name_of(function, label), [function], function, scopes=scopes)
            return self._observe_rule(use, op, dys, lambda: registered(op, *dys), entry)

        return gradient

    def _stock_defun(
        self, function: Any, rule: Function, forward: Function, op: Any, dys: Any, compute: Function
    ) -> Any:
        use = Use("Defun", inspection.name_of(function), [function], rule)
        view = types.SimpleNamespace(type="Defun", name=op.name, inputs=op.inputs, outputs=op.outputs)
        view.callback = forward
        return self._observe_rule(use, view, dys, compute)

    def _rule(self, rule: Any, op: Any, dys: Sequence[Any], compute: Function) -> list[Any]:
        function = inspection.function_of(rule.rule)
        name = inspection.name_of(function, rule.rule if isinstance(rule.rule, str) else None)
        return self._observe_rule(Use(op.type, name, [function], rule), op, dys, compute)

    def _op(
        self, call: Function, fwd: Any, grad: Any, inputs: Any, outputs: Any, dys: Any, compute: Function
    ) -> Any:
        functions = [inspection.function_of(grad), inspection.function_of(fwd), call]
        use = Use(None, inspection.name_of(functions[0]), functions, call, forward_function=call)
        op = types.SimpleNamespace(type=None, name=use.name, inputs=inputs, outputs=outputs)
        return self._observe(use, use, op, dys, compute)

    def _observe_rule(self, use: Use, op: Any, dys: Any, compute: Function, entry: Any = None) -> list[Any]:
        """Callbacks may share one gradient function, so a use is a pair of the two."""
        callback = getattr(op, "callback", None)
        if isinstance(op, tf.Operation) and op.type in ("PyFunc", "PyFuncStateless"):
            callback = callbacks.function_of_token(op)
        if callback is not None:
            use.forward_function = inspection.forward_of(callback)
            if op.type == "Defun" or is_tf_fn(callback):
                use.forward = lambda inputs, dtypes: tf.nest.flatten(callback(*inputs))
            else:
                use.forward = functools.partial(py_func, callback)
        key = inspection.identity(use.functions[0]), inspection.identity(use.forward_function)
        return self._observe(use, key, op, dys, compute, entry)

    def _observe(
        self, use: Use, key: Hashable, op: Any, dys: Sequence[Any], compute: Function, entry: Any = None
    ) -> Any:
        """Sample a run of `use`, now or whenever its graph runs, and return the gradients to go on with."""
        if backward_passes.is_a_trial():
            return compute()
        if use.definition not in self._states:
            self._states[use.definition] = use.functions, inspection.state_of(use.functions)
        use.first_state = self._states[use.definition]
        result, outside = reads.watch(compute, [*op.inputs, *op.outputs, *dys])
        gradients = list(result) if isinstance(result, (list, tuple)) else [result]
        if len(gradients) != len(op.inputs):
            return result  # TensorFlow reports it.
        tensors = [*op.inputs, *op.outputs, *dys, *outside.values()]
        known = [index for index, tensor in enumerate(tensors) if taps.is_readable(tensor)]
        readable = {index: g for index, g in enumerate(gradients) if taps.is_readable(g)}
        if len(readable) > 1:  # An optimizer's gate has the graph compute the unused ones too.
            readable = {index: g for index, g in readable.items() if self.passes.needs(op.inputs[index])}
        blocked: dict[int, Any] = {index: None for index, g in enumerate(gradients) if g is None}
        template, count = Template(op, dys, outside), self.reach.counter(op.outputs)
        steering = [*range(len(tensors) - len(outside), len(tensors))]
        steering += range(1, len(op.inputs)) if use.op_type is None else ()

        def ran(
            index: int | None, kind: Hashable, array: Function | None, read: Any, found: Function
        ) -> None:
            """`array(position)` gives each of the values `read`, and `found()` the gradients."""
            with self._lock:
                kept = self._register(use, key, entry)
                if index is None:
                    self.reach.cannot_count(kept or use.definition)
                else:
                    count(kept or use.definition, index)
                if kept is None or array is None:
                    return

                def sample() -> Sample:
                    return template.sample({i: array(i) for i in read}, {**blocked, **found()})

                if self._bytes < _TOTAL_BYTES or len(self._uses[use.definition]) == 1:
                    self._bytes += _keep(kept, (template.kind, kind), sample)
                if steering and len(kept.settings) < _SETTINGS:
                    _keep_setting(kept, template, {i: array(i) for i in steering if i in read})

        def tapped(index: int, dtype: Any, read: list[int], gradient: Any, *arrays: Any) -> None:
            kind, array = (index, *map(np.shape, arrays)), dict(zip(read, arrays)).get
            ran(index, kind, array, read, lambda: {index: value_of(dtype, gradient)})

        if tf.executing_eagerly():
            self._eagerly(ran, tensors, known, readable)
        elif not readable:  # There is nothing to put a tap on.
            ran(None, None, {}.get, [], dict)
        elif not self._taps.are_possible():
            ran(None, None, None, [], dict)
        else:
            for index, gradient in readable.items():
                free = taps.computed_anyway([tensors[i] for i in known], gradient)
                read = [i for i, is_free in zip(known, free) if is_free]
                callback = functools.partial(tapped, index, gradient.dtype, read)
                (gradients[index],) = self._taps.put(
                    callback, [gradient, *(tensors[i] for i in read)], [gradient]
                )
        return gradients

    @staticmethod
    def _eagerly(ran: Function, tensors: list[Any], known: list[int], gradients: dict[int, Any]) -> None:
        def found() -> dict[int, Value]:
            return {i: value_of(g.dtype, tf.convert_to_tensor(g).numpy()) for i, g in gradients.items()}

        with suspended():
            ran(0, None, lambda index: tf.convert_to_tensor(tensors[index]).numpy(), known, found)

    def _register(self, use: Use, key: Hashable, entry: Any) -> Use | None:
        """The first use with this key, which holds the samples of all; None if there are too many keys."""
        self.stock_maps_run.add(entry)
        uses = self._uses.setdefault(use.definition, {})
        first = uses.setdefault(key, use) if len(uses) < _USES else uses.get(key)
        if first is not None:
            first.scopes = list(dict.fromkeys(first.scopes + use.scopes))
        return first


def _keep_setting(use: Use, template: Template, arrays: dict[int, Any]) -> None:
    if all(np.size(array) <= _SETTING_SIZE for array in arrays.values()):
        sample = template.sample(arrays, {})
        use.settings.setdefault(setting_of(use, sample), sample)


def setting_of(use: Use, sample: Sample, shared_inputs: int = 1) -> Hashable:
    """A key that is equal for two runs with the same reads and, for an op, the same further inputs."""
    values = [*sample.reads, *(sample.inputs[shared_inputs:] if use.op_type is None else ())]
    return tuple(None if value.array is None else digest(value.array) for value in values)


def _keep(use: Use, kind: Hashable, make: Callable[[], Sample]) -> int:
    """Of each kind, keep two runs and a later one, renewed ever more rarely. Returns the growth in bytes."""
    if kind not in use.runs and len(use.runs) >= _KINDS and _size(use.kept) <= _USE_BYTES:
        return 0
    count = use.runs[kind] = use.runs[kind] + 1
    if count > 3 and count & (count - 1):
        return 0
    slot, sample, before = (kind, min(count, 3)), make(), _size(use.kept)
    others = {key: other for key, other in use.kept.items() if key != slot}
    if not others or _size(others) + sample.nbytes <= _USE_BYTES:
        use.kept = {**others, slot: sample}
    elif _rank(sample) < min(map(_rank, others.values())):  # Large samples give way to a smaller one.
        use.kept = {slot: sample}
    return _size(use.kept) - before


def _size(samples: dict[Any, Sample]) -> int:
    return sum(sample.nbytes for sample in samples.values())


def _has_dy(sample: Sample) -> bool:
    return any(dy is not None and (dy.array is None or np.count_nonzero(dy.array)) for dy in sample.dys)


def _rank(sample: Sample) -> tuple[bool, int]:
    return not _has_dy(sample), sample.nbytes
