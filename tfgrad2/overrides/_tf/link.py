"""The gradient link, which makes a whole activation or layer look like one op to a rule.

The code runs as it is. The link then returns copies of its outputs, whose gradient goes to the inputs by the
rule, and to the weights and whatever else the code has read by their own gradient. The ops in between get no
`dy`, but stay connected, so a second derivative finds all of its terms.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from typing import Any, Callable, Collection, Mapping, Sequence

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._tf import graph_state, patcher, tape, walks
from tfgrad2._tf.tensors import is_differentiable, is_eager
from tfgrad2.errors import UnsupportedError
from tfgrad2.overrides._tf import eager, logits, patches, tags
from tfgrad2.overrides._tf.patches import PrivateModule
from tfgrad2.overrides._tf.state import Override, using

tapes = PrivateModule("eager.tape")
backprop = PrivateModule("eager.imperative_grad")
ops = PrivateModule("framework.ops")

#: The functions that record an op on the tapes, with the position of its inputs among their arguments.
_RECORDERS = {
    "TFE_Py_RecordGradient": 1,
    "TFE_Py_TapeSetRecordOperation": 2,
    "TFE_Py_TapeSetRecordOperationBackprop": 2,
}

#: `vjp(outputs, sources, dys, wanted)`: the code's own gradient for `sources[wanted]`. The sources are its
#: inputs, and then the other tensors that it has read.
Vjp = Callable[[Sequence[Any], Sequence[Any], Sequence[Any], slice], Sequence[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class WholeOp:
    """One call of an activation or a layer, as a rule sees it."""

    type: str
    name: str
    instance: Any = None
    arguments: Callable[[], Mapping[str, Any]] = dict
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    gradient: Any = None

    def get_attr(self, name: str) -> Any:
        arguments = self.arguments()
        if name not in arguments:
            raise ValueError(f"Operation {self.name!r} has no attr named {name!r}.")
        return arguments[name]

    def own_gradient(self, *dys: Any) -> list[Any]:
        return [
            (tf.zeros_like(x) if dx is None else tf.convert_to_tensor(dx)) if is_differentiable(x) else None
            for x, dx in zip(self.inputs, self.gradient(dys))
        ]


def around_function(rule: Override, op: WholeOp, function: Callable[..., Any], x: Any, *others: Any) -> Any:
    """`function(x, *others)` under a rule for `x`. It has no state, so its own gradient runs it again."""

    def vjp(outputs: Sequence[Any], sources: Sequence[Any], dys: Sequence[Any], wanted: slice) -> Any:
        sources = [tf.raw_ops.Identity(input=source) for source in sources]
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(sources[wanted])
            y = function(*sources, *others[len(sources) - 1 :])
        return inner.gradient(y, sources[wanted], dys[0])

    with using(None):
        eager.refuse_forward_mode([x, *others], [op.type])
        if not tf.executing_eagerly():
            x, *closed = map(graph_state.local, (x, *others))
            return _attach(rule, op, [function(x, *closed)], [x], closed, vjp)[0]
        if not tape.are_watched([x]):
            return function(x, *others)
        with tape.stop_recording():
            y = function(x, *others)
        return _attach(rule, op, [y], [x], list(others) if tape.are_watched(others) else [], vjp)[0]


def around_layer(rule: Override, op: WholeOp, call: patches.HookedCall, run: Callable[..., Any]) -> Any:
    """`run(call)` for a layer, under a rule for its inputs. It runs once, since it may have state."""
    with using(None):
        call, inputs = _with_distinct_inputs(call)
    floats = list(filter(is_differentiable, inputs))
    if not floats or (tf.executing_eagerly() and not tape.are_watched(floats)):
        return run(call)
    eager.refuse_forward_mode(floats, [op.type])
    watcher: _EagerWatcher | _GraphWatcher = (_EagerWatcher if tf.executing_eagerly() else _GraphWatcher)(op)
    result = watcher.run(lambda: run(call), floats)
    with using(None):
        outputs: list[Any] = []
        _map_tensors(lambda y: outputs.append(y) or y, result)  # type: ignore[func-returns-value]
        if not any(map(is_differentiable, outputs)):
            return result
        eager.refuse_forward_mode(outputs, [op.type])
        closed, raw = watcher.finish(outputs, inputs)
        linked = _attach(rule, op, raw, inputs, closed, watcher.vjp)
        for old, new in zip(outputs, linked):
            _copy_mask(old, new)
            _take_place_in_model(op.instance, old, new)
            if hasattr(old, "_keras_logits") or (_is_local(old) and old.op.type in logits.OP_TYPES):
                logits.carry_over(old, new, watcher.probabilities(old))
        remaining = iter(linked)
        return _map_tensors(lambda _: next(remaining), result)


def _attach(
    rule: Override, op: WholeOp, raw: list[Any], inputs: list[Any], closed: list[Any], vjp: Vjp
) -> list[Any]:
    """Copies of the outputs `raw`, which follow the rule."""
    count, is_float = len(inputs), list(map(is_differentiable, raw))

    def gradients(raw: Any, sources: Any, outputs: Any, dys: Sequence[Any]) -> list[Any]:
        if all(dy is None for dy in dys):
            return [None] * len(sources)

        def own(dys: Sequence[Any]) -> Sequence[Any]:
            return vjp(raw, sources, dys, slice(count))

        whole = dataclasses.replace(op, inputs=sources[:count], outputs=outputs, gradient=own)
        found = rule(whole, *dys)
        with using(None):
            return [*found, *(vjp(raw, sources, dys, slice(count, None)) if closed else ())]

    def of_node(node: Any, *dys: Any) -> list[Any]:
        """Its tensors come from the node, which may belong to a copy of the graph."""
        operands, end = list(node.inputs), len(raw)
        return [None] * end + gradients(operands[:end], operands[end:], node.outputs[:end], dys[:end])

    sources = [*inputs, *closed]
    if tf.executing_eagerly():
        outputs = [tape.detached(y) for y in raw]
    else:
        with tape.stop_recording():
            outputs = tf.identity_n([*raw, *sources], name=tags.LINK)[: len(raw)]
        tags.tag_op(graph_state.producer(outputs[0], "IdentityN"), of_node)

    def of_tape(*dys: Any) -> list[Any]:
        return gradients(raw, sources, outputs, structure.combine(is_float, list(dys)))

    if tape.could_possibly_record():
        tape.record_operation("Override", structure.partition(outputs, is_float)[0], sources, of_tape)
    return [new if is_linked else old for old, new, is_linked in zip(raw, outputs, is_float)]


def _map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to the tensors in a structure, also to those inside ragged and sparse ones."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
            return tf.nest.map_structure(change, leaf, expand_composites=True)
        return change(leaf) if isinstance(leaf, tf.Tensor) else leaf

    return tf.nest.map_structure(of_leaf, value)


def is_variable(value: Any) -> bool:
    """Keras 3 has variables of its own."""
    return isinstance(value, tf.Variable) or isinstance(getattr(value, "_value", None), tf.Variable)


def _with_distinct_inputs(call: patches.HookedCall) -> tuple[patches.HookedCall, list[Any]]:
    """The layer's inputs: its positional tensors, and the floating ones among its keywords.

    A tensor that is passed twice, as to `attention(x, x)`, is copied, so that each place has a gradient.
    """
    inputs: list[Any] = []
    copies: list[Any] = []

    def take(x: Any, is_keyword: bool) -> Any:
        if is_keyword and not is_differentiable(x):
            return x
        if any(x is other for other in inputs) or (not tf.executing_eagerly() and not _is_local(x)):
            copies.append(_copy_mask(x, tf.raw_ops.Identity(input=x)))
            x = copies[-1]
        inputs.append(x)
        return x

    def as_tensor(leaf: Any) -> Any:
        if not (is_variable(leaf) or getattr(getattr(leaf, "dtype", None), "kind", None) == "f"):
            return leaf
        copies.append(tf.convert_to_tensor(leaf))
        return copies[-1]

    def of_argument(value: Any, is_keyword: bool) -> Any:
        before = len(copies)
        new = _map_tensors(lambda x: take(x, is_keyword), tf.nest.map_structure(as_tensor, value))
        return new if len(copies) > before else value  # The layer may write to a list or a dict.

    args = [of_argument(value, False) for value in call.args[1:]]
    kwargs = dict(call.kwargs)
    for name in _in_signature_order(call.args[0], kwargs.keys() - {"mask"}):
        kwargs[name] = of_argument(kwargs[name], True)
    return call._replace(args=(call.args[0], *args), kwargs=kwargs), inputs


def _in_signature_order(layer: Any, names: Collection[str]) -> list[str]:
    """So that `op.inputs[1]` is one argument, in whatever order a caller writes its keywords."""
    declared = list(inspect.signature(type(layer).call).parameters) if len(names) > 1 else []
    return [name for name in declared if name in names] + sorted(set(names).difference(declared))


def _is_local(x: Any) -> bool:
    return not is_eager(x) and x.graph is graph_state.current()


def _copy_mask(old: Any, new: Any) -> Any:
    if getattr(old, "_keras_mask", None) is not None:
        new._keras_mask = old._keras_mask
    return new


def _take_place_in_model(layer: Any, old: Any, new: Any) -> None:
    """In a TF1 graph, Keras 2 builds models from real tensors, and would make a layer of the link."""
    history = getattr(old, "_keras_history", None)
    if history is None or history[0] is not layer:
        return
    new._keras_history, node = history, layer._inbound_nodes[history[1]]
    name = "outputs" if "outputs" in vars(node) else "output_tensors"  # Renamed in 2.3.
    setattr(node, name, _map_tensors(lambda y: new if y is old else y, getattr(node, name)))
    if hasattr(node, "flat_output_ids"):
        node.flat_output_ids = [str(id(y)) for y in tf.nest.flatten(node.outputs)]


def _seeded(outputs: Sequence[Any], dys: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    pairs = [(y, dy) for y, dy in zip(outputs, dys) if dy is not None and is_differentiable(y)]
    return [y for y, _ in pairs], [tf.convert_to_tensor(dy) for _, dy in pairs]


class _GraphWatcher:
    """Finds what a layer has read, and its own gradient, from the edges of the graph."""

    def __init__(self, op: WholeOp) -> None:
        self._label = f"The rule for {op.type} in layer {op.name!r}"
        self._raw: list[Any] = []
        self._reached: list[int] = []

    def run(self, function: Callable[[], Any], inputs: list[Any]) -> Any:
        with using(None):
            self._is_older = walks.mark()
        return function()

    def finish(self, outputs: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        """The other tensors that the layer has read, and its outputs as the link takes them."""
        self._raw = list(map(graph_state.local, outputs))
        met = walks.walk_back(list(filter(is_differentiable, self._raw)), self._is_older, stops=())
        others = [t for t in met if not any(t is x for x in inputs)]
        if graph_state.in_v1_loop(self._raw[0]) or any(t.dtype == tf.variant for t in others):
            raise UnsupportedError(
                f"{self._label} cannot run in a TF1 while_loop, or for a layer that reads a TensorArray from "
                "outside. Give rules for op types, with within=."
            )
        closed = [t for t in others if is_differentiable(t) or walks.holds_floats(t)]
        walks.show_captures(closed)
        self._reached = [index for index, x in enumerate(inputs) if any(x is t for t in met)]
        return closed, self._raw

    def probabilities(self, output: Any) -> str | None:
        producers = [output.op]
        for producer in producers:  # The list grows.
            if producer.type in logits.OP_TYPES:
                return producer.type
            producers += [x.op for x in producer.inputs if not self._is_older(x.op) and x.op not in producers]
        return None

    def vjp(self, outputs: Sequence[Any], sources: Sequence[Any], dys: Sequence[Any], wanted: slice) -> Any:
        if outputs[0] is not self._raw[0]:
            self._check_copy(outputs, sources)
        ys, seeds = _seeded(outputs, dys)
        return walks.gradients(ys, sources[wanted], seeds, stops=sources)

    def _check_copy(self, outputs: Sequence[Any], sources: Sequence[Any]) -> None:
        """`tf.vectorized_map` copies the link into a loop, away from the layer's ops."""
        inputs = [sources[index] for index in self._reached]
        met = walks.walk_back(outputs, {x.op for x in inputs}.__contains__, stops=())
        if not all(any(x is t for t in met) for x in inputs):
            raise UnsupportedError(f"{self._label} cannot run inside tf.vectorized_map. Use tf.map_fn.")


class _EagerWatcher:
    """Finds what a layer has read, and its own gradient, with a tape of its own."""

    def __init__(self, op: WholeOp) -> None:
        self._layer = op.instance
        self._closed: dict[int, Any] = {}
        self._known: set[int] = set()
        self._probabilities: list[str] = []

    def run(self, function: Callable[[], Any], inputs: list[Any]) -> Any:
        self._first_id = ops.uid()  # The ids of eager tensors count up.
        self._known.update(x._id for x in inputs)
        self._tape = tapes.push_new_tape(True, True)  # Persistent; watches the trainable variables.
        token = eager.watchers.set((*eager.watchers.get(), self))
        try:
            for x in inputs:
                tapes.watch(self._tape, x)
            # An op can read a variable in C++, where no callback sees the handle.
            with contextlib.suppress(ValueError):  # A Keras 2 model that is not built has no weights yet.
                weights = self._layer.non_trainable_weights
                self.meet([getattr(getattr(w, "_value", w), "_handle", None) for w in weights])
            return function()
        finally:
            eager.watchers.reset(token)
            tapes.pop_tape(self._tape)

    def meet(self, tensors: Sequence[Any], op_type: str = "") -> bool:
        """Watch the tensors from before the call that an outer tape watches. Say if there was a new one."""
        if op_type in logits.OP_TYPES:
            self._probabilities.append(op_type)
        count = len(self._closed)
        for tensor in tensors if tape.could_possibly_record() else ():  # A paused tape ignores `watch`.
            is_outside = is_eager(tensor) and tensor._id < self._first_id and tensor._id not in self._known
            if is_outside and tape.are_watched([tensor]):
                self._known.add(tensor._id)
                self._closed[tensor._id] = tensor
                tapes.watch(self._tape, tensor)
        return len(self._closed) > count

    def finish(self, outputs: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        self.meet(outputs)
        for variable in self._tape.watched_variables():
            for part in getattr(variable, "_values", [variable]):  # One for each replica.
                self._closed[part.handle._id] = part.handle
        return [t for t in self._closed.values() if tape.are_watched([t])], outputs

    def probabilities(self, output: Any) -> str | None:
        return self._probabilities[-1] if self._probabilities else None

    def vjp(self, outputs: Sequence[Any], sources: Sequence[Any], dys: Sequence[Any], wanted: slice) -> Any:
        ys, seeds = _seeded(outputs, dys)
        return backprop.imperative_grad(self._tape, ys, list(sources[wanted]), seeds)


def hook_records() -> None:
    """Show the watchers what is recorded by hand: calls of functions, and custom gradients."""
    module = patches.find("eager.tape:pywrap_tfe") or patcher.private("eager.tape:pywrap_tensorflow")
    for name, position in _RECORDERS.items():
        if hasattr(module, name):
            patches.FOR_LAYERS.add(patcher.Patch(module, name, functools.partial(_showing_inputs, position)))


def _showing_inputs(position: int, record: Callable[..., Any]) -> Callable[..., Any]:
    def shown(*args: Any) -> Any:
        for watcher in eager.watchers.get():
            watcher.meet(args[position])
        return record(*args)

    return shown
