"""Override ops that were traced before the scope, by tagging a copy of their protocol buffers."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping

import tensorflow as tf
from tensorflow.python.eager import function as function_lib
from tensorflow.python.eager import wrap_function
from tensorflow.python.framework import function_def_to_graph

from tfgrad2._tf import graphs
from tfgrad2._tf.hooks import captures, origin, tags
from tfgrad2._tf.hooks.patches import find
from tfgrad2._tf.hooks.state import STORED_GRADIENTS, Rules
from tfgrad2._tf.version import VERSION
from tfgrad2.errors import UnsupportedError

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_copy_handle_data = find("ops.handle_data_util:copy_handle_data") or find(
    "ops.custom_gradient:copy_handle_data"
)
_RETRACE = "Call the tf.function or the Python code that it came from inside the scope instead."


def override_function(concrete: Any, rules: Rules) -> Any:
    """A copy of a concrete function that follows `rules`, or the function itself if none of them applies."""
    graph = tf.Graph()
    concrete.add_to_graph(graph)
    library = _Library(rules, graph.as_graph_def(add_shapes=True).library, graph)
    name = tf.compat.as_str(concrete.name)
    is_traced = not isinstance(concrete, wrap_function.WrappedFunction)
    matched = library.tag_function(name, is_traced)
    if not matched:
        return concrete
    if library.holds_backward_pass(matched):
        raise UnsupportedError(
            f"The concrete or loaded function {concrete.graph.name!r} computes gradients itself, or uses "
            f"tf.recompute_grad. The rule for {', '.join(sorted(matched))} cannot change a backward pass "
            f"that is already traced. {_RETRACE}"
        )
    clone = library.build(name, like=concrete)
    clone.graph._tfgrad2_needs = library.kept, concrete.graph  # The latter holds callbacks and gradients.
    return clone


def override_graph_def(graph_def: Any, rules: Rules) -> Any:
    """A copy of `graph_def` that follows `rules` once it is imported into the current graph."""
    if not isinstance(graph_def, tf.compat.v1.GraphDef):
        return graph_def  # TensorFlow reports it.
    graph_def = copy.deepcopy(graph_def)
    library = _Library(rules, copy.deepcopy(graph_def.library))
    used = {origin.source(name) for node in graph_def.node for name in node.input}
    ends = dict.fromkeys(node.name for node in graph_def.node if node.name not in used)
    matched = library.tag_nodes("the imported GraphDef", graph_def.node, ends)
    for node in graph_def.node:
        if library.tag_callees(node):
            matched.add(node.op)
            for callee in library.link(node):
                callee.add_to_graph(graphs.current())
    if matched and any(origin.is_backward(node) for node in graph_def.node):
        rules.seen.add(STORED_GRADIENTS)
    graphs.keep_alive(library.kept)
    return graph_def


def check_defun(definition: Any, rules: Rules) -> None:
    for node in definition.node_def:
        if rules.gradients.get(node.op) is not None and node.op != "Identity":
            raise defun_error(definition.signature.name, node.op)


def defun_error(name: str, op_type: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name!r} is a function.Defun, which TensorFlow differentiates in C++, where the rule for "
        f"{op_type} cannot reach. Use tf.function."
    )


def _callees(node: Any) -> Iterator[Any]:
    """The attributes of a node that name a function."""
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func
        yield from value.list.func


@dataclass(eq=False)
class _Library:
    """A private copy of a function library, which is first tagged and then built again."""

    rules: Rules
    proto: Any
    source: Any = None  # A graph that holds the live functions.
    kept: list[Any] = field(default_factory=list)
    matched: dict[str, set[str]] = field(default_factory=dict)
    built: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.definitions = {definition.signature.name: definition for definition in self.proto.function}

    def tag_function(self, name: str, is_traced: bool) -> set[str]:
        """Tag a function and all that it calls, and return the op types that matched."""
        if name not in self.matched:
            definition = self.definitions[name]
            returned = {origin.source(tensor): is_traced or None for tensor in definition.ret.values()}
            matched = self.matched[name] = self.tag_nodes(repr(name), definition.node_def, returned)
            for node in definition.node_def:
                matched |= self.tag_callees(node)
        return self.matched[name]

    def tag_callees(self, node: Any) -> set[str]:
        if node.op in self.definitions:
            check_defun(self.definitions[node.op], self.rules)
        names = [callee.name for callee in _callees(node)]
        traced = [
            node.op in _CALLS and "pruned" not in name and "wrapped_function" not in name for name in names
        ]
        return {op_type for pair in zip(names, traced) for op_type in self.tag_function(*pair)}

    def tag_nodes(self, where: str, nodes: Any, returned: Mapping[str, bool | None]) -> set[str]:
        by_name = {node.name: node for node in nodes}
        matched = set()
        for node in nodes:
            if node.op == "EagerPyFunc" and not origin.is_backward(node):
                raise UnsupportedError(
                    f"override_gradients cannot reach the body of the tf.py_function in {where}. {_RETRACE}"
                )
            if origin.is_backward(node):
                continue
            if node.op in self.rules.gradients:
                verdict = origin.stored_op_is_users(node, by_name, returned.get(node.name, False))
                if verdict is None:
                    raise UnsupportedError(
                        f"override_gradients cannot tell whether the {node.op} op {node.name!r} in {where} "
                        f"is the user's or is managed by TensorFlow. {_RETRACE}"
                    )
                if not verdict:
                    continue
                if self.rules.gradients[node.op] is not None and not tags.is_claimed(node):
                    self.kept.append(tags.tag_node(node, self.rules.gradients[node.op]))
                    matched.add(node.op)
            self.rules.seen.add(node.op)
        return matched

    def holds_backward_pass(self, op_types: set[str]) -> bool:
        for name in self.matched:
            nodes = self.definitions[name].node_def
            if any(
                origin.is_backward(node) or origin.recomputes(tags.claimed_gradient(node)) for node in nodes
            ):
                return True
            if VERSION < (2, 2) and origin.holds_unnamed_tape(nodes, self._live_graph(name), op_types):
                return True
        return False

    def _live_graph(self, name: str) -> Any:
        return getattr(self.source and self.source._get_function(name), "graph", None)

    def link(self, node: Any) -> list[Any]:
        """Point a node at rebuilt copies of the functions that it calls, and return those."""
        if node.op in self.definitions:
            raise defun_error(node.op, ", ".join(sorted(self.rules.gradients)))
        functions = []
        for callee in _callees(node):
            functions.append(self.build(callee.name))
            callee.name = functions[-1].name
        if node.op in _CALLS:
            # Without this, a call in a body that TensorFlow rebuilds is differentiated in C++, tags unread.
            backward = functions[0]._delayed_rewrite_functions._rewrite_forward_and_call_backward
            self.kept.append(tags.tag_node(node, backward))
        return functions

    def build(self, name: str, like: Any = None) -> Any:
        """A concrete function from a tagged definition, which is called as `like` is."""
        if name in self.built:
            return self.built[name]
        definition, live = self.definitions[name], self._live_graph(name)
        for node in definition.node_def:
            gradient = tags.claimed_gradient(node)
            if gradient is not None and live is not None and node.op not in _CALLS:
                self.kept.append(tags.tag_node(node, captures.for_a_copy(gradient, live)))
        callees = [callee for node in definition.node_def for callee in self.link(node)]
        with tf.Graph().as_default() as outer:
            for callee in callees:
                callee.add_to_graph(outer)
            graph = function_def_to_graph.function_def_to_graph(definition)
        for callee in callees:
            callee.add_to_graph(graph)
        if live is not None:
            for old, new in zip(live.inputs + live.outputs, graph.inputs + graph.outputs):
                _copy_handle_data(old, new)
        if like is not None:
            graph.structured_outputs = like.graph.structured_outputs
            graph.variables = like.graph.variables
            if not like.graph.saveable:
                graph.mark_as_unsaveable(like.graph.saving_errors)
        attrs = {key: value for key, value in definition.attr.items() if key != "_input_shapes"}
        self.built[name] = _concrete_function(graph, attrs, like)
        self.kept.append(self.built[name])
        return self.built[name]


def _concrete_function(graph: Any, attrs: dict[str, Any], like: Any) -> Any:
    kind = function_lib.ConcreteFunction
    if not hasattr(kind, "from_func_graph"):
        return kind(graph, attrs=attrs)
    if like is not None:  # From 2.14 the function's type packs its results.
        return kind.from_func_graph(graph, like.function_type, attrs)
    from tensorflow.core.function.polymorphism.function_type import from_structured_signature

    signature = (
        graph.structured_input_signature,
        graph.structured_outputs,
        graph.function_captures.capture_types,
    )
    return kind.from_func_graph(graph, from_structured_signature(*signature), attrs)
