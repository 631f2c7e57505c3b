"""Give a graph op another gradient.

TensorFlow rebuilds control-flow bodies from protocol buffers, so the mark has to be an attribute of the
node. A tagged node names one dispatcher as its gradient and holds a token, which leads to the rule for
as long as the graph lives. The gradient registry therefore grows by one entry, once.

In a TF1 graph, a rule that was given by name is stored under that name instead, for other processes.
"""

from __future__ import annotations

import sys
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfgrad2._tf import captures, graph_state, patcher, purpose
from tfgrad2.errors import UnsupportedError
from tfgrad2.overrides._tf import op_tables, patches
from tfgrad2.overrides._tf.state import Gradient, Override, using

pfor = patches.PrivateModule("ops.parallel_for.pfor", "_fallback_converter", "_pfor_converter_registry")

# A process without tfgrad2 quotes this name when it fails to differentiate a saved node.
_DISPATCHER = "tfgrad2.override_gradients (its rules are not saved: call the function inside the scope)"
#: The name of the `IdentityN` op that carries the rule for an activation or a layer.
LINK = "tfgrad2_rule"
_GRADIENT = "_gradient_op_type"
_TOKEN = "_tfgrad2_rule"
_CALL_IN_SCOPE = "Call the loaded function inside the same scope."
_REBUILD = "A rule for an activation or a layer needs the Python code: save the model without the scope."


@dataclass(frozen=True, eq=False)
class Binding:
    """What a token stands for. With `only`, copies of that op keep their own gradient."""

    gradient: Gradient | None
    only: Any = None


_OWN = Binding(None)
_bindings: weakref.WeakValueDictionary[bytes, Binding] = weakref.WeakValueDictionary({b"own": _OWN})
_vectorized: set[str] = set()


def portable_name(rule: Override | None) -> str | None:
    """The name under which to store a rule for an op of the current graph, as TF1 did, or None."""
    if rule is None or not graph_state.in_v1_graph():
        return None
    # TensorFlow may rebuild the body of a cond or a loop, and then takes the name's latest function.
    return rule.name if isinstance(rule.rule, str) or not graph_state.current().building_function else None


def tag_op(op: Any, gradient: Gradient | None, name: str | None = None) -> None:
    """Tag an op of the graph that is being built."""
    if op.graph.building_function:
        purpose.prepare()  # A rule asks why a function's backward pass is built.
    # Up to 2.3, Keras makes layers from the nodes of its own graph, which would outlive the scope.
    binding = Binding(gradient, op if getattr(op.graph, "name", None) == "keras_graph" else None)
    graph_state.keep_alive(binding)
    redirected = graph_state.attribute(op, _GRADIENT) is not None
    for key, value in _attributes(op.type, binding, redirected, name).items():
        op._set_attr(key, tf.compat.v1.AttrValue(s=value))
    if name is not None:
        dispatch_here(op)


def tag_node(node: Any, gradient: Gradient | None, name: str | None = None) -> Binding:
    """Tag a `NodeDef`. The caller keeps the result alive."""
    purpose.prepare()
    binding = Binding(gradient)
    for key, value in _attributes(node.op, binding, _GRADIENT in node.attr, name).items():
        node.attr[key].s = value
    return binding


def _attributes(op_type: str, binding: Binding, redirected: bool, name: str | None) -> dict[str, bytes]:
    with patcher.lock:
        _register(op_type)
        if binding.gradient is None and not redirected:
            return {_TOKEN: b"own"}  # Only tells outer scopes to keep off.
        token = uuid.uuid4().hex.encode()  # Saved with the node, so it must mean nothing to another process.
        _bindings[token] = binding
    return {_GRADIENT: (name or _DISPATCHER).encode(), _TOKEN: token}


def dispatch_here(op: Any) -> None:
    """Differentiate an op that is stored under its rule's name through the rule, as in every other mode."""
    is_named = graph_state.attribute(op, _GRADIENT) not in (None, _DISPATCHER.encode())
    if not is_named or (graph_state.attribute(op, _TOKEN) or b"") not in _bindings:
        return
    if hasattr(op, "_gradient_function"):
        op._gradient_function = _dispatch
        return
    stock = op.get_attr

    def get_attr(name: str) -> Any:  # Before 2.3, an op has no gradient function of its own.
        is_lookup = name == _GRADIENT and sys._getframe(1).f_code.co_name == "get_gradient_function"
        return _DISPATCHER.encode() if is_lookup else stock(name)

    op.get_attr = get_attr


def gradient_of(op: Any) -> Gradient | None:
    """The gradient that a scope gave to a graph op, if any."""
    token = graph_state.attribute(op, _TOKEN)
    if token is None:
        return None
    binding = _bindings.get(token)
    if binding is None:
        if (
            graph_state.attribute(op, _GRADIENT) != _DISPATCHER.encode()
        ):  # Another process stored it under a name.
            return None
        raise UnsupportedError(
            f"The {op.type} op {op.name!r} was built under override_gradients and then saved, and rules "
            f"are not saved. {_REBUILD if LINK in op.name else _CALL_IN_SCOPE}"
        )
    return binding.gradient if binding.only is None or binding.only is op else None


def is_claimed(node: Any) -> bool:
    """Whether a `NodeDef` has its gradient from an inner scope or from `tf.custom_gradient`."""
    if _TOKEN in node.attr and node.attr[_TOKEN].s in _bindings:
        return True
    return _GRADIENT in node.attr and node.attr[_GRADIENT].s != _DISPATCHER.encode()


def claimed_gradient(node: Any) -> Gradient | None:
    """That gradient, if this process has it."""
    if _TOKEN in node.attr:
        return _bindings.get(node.attr[_TOKEN].s, _OWN).gradient
    return op_tables.find_gradient(node.attr[_GRADIENT].s.decode()) if _GRADIENT in node.attr else None


def has_custom_gradient(node: Any) -> bool:
    """Whether a `NodeDef` ends a function that has a custom gradient."""
    return node.op == "IdentityN" and _GRADIENT in node.attr and _TOKEN not in node.attr


def _dispatch(op: Any, *dys: Any) -> Any:
    with captures.variables_readable():
        return (gradient_of(op) or op_tables.own_gradient)(op, *dys)


class _UnsavedEntry(dict):  # type: ignore[type-arg]
    """A registry entry that `tf.saved_model.save` does not find.

    From 2.6, saving takes every redirected gradient for a `tf.custom_gradient` and traces it without an op.
    """

    def __getitem__(self, key: str) -> Any:
        if sys._getframe(2).f_code.co_name == "_trace_gradient_functions":
            raise LookupError(_DISPATCHER)
        return super().__getitem__(key)


def _register(op_type: str) -> None:
    """Make the entries that serve tagged ops. They act on no other op, and so may outlast the scope."""
    entries = op_tables.ops._gradient_registry._registry
    if _DISPATCHER not in entries:
        tf.RegisterGradient(_DISPATCHER)(_dispatch)
        entries[_DISPATCHER] = _UnsavedEntry(entries[_DISPATCHER])
    converters = pfor._pfor_converter_registry
    if op_type in converters and op_type not in _vectorized and not op_type.endswith("PartitionedCall"):
        _vectorized.add(op_type)
        converters[op_type] = _loop_if_tagged(converters[op_type])


def _loop_if_tagged(converter: Any) -> Any:
    """Run a tagged op in a loop: `tf.vectorized_map` would drop the tag, and a rule sees one example."""

    def convert(pfor_input: Any, *args: Any, **kwargs: Any) -> Any:
        if gradient_of(pfor_input.op) is None:
            # Up to 2.0, converters refuse unknown attributes.
            if graph_state.attribute(pfor_input.op, _TOKEN) == b"own":
                pfor_input.op._clear_attr(_TOKEN)
            return converter(pfor_input, *args, **kwargs)
        with using(None):
            return pfor._fallback_converter(pfor_input)

    return convert
