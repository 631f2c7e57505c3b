"""Override ops that were traced before the scope, by tagging a copy of their protocol buffers."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping

import tensorflow as tf

from tfgrad2._tf import captures, graph_state
from tfgrad2._tf.version import VERSION
from tfgrad2.errors import UnsupportedError
from tfgrad2.overrides._tf import logits, matching, nodes, origin, tags
from tfgrad2.overrides._tf.patches import PrivateModule
from tfgrad2.overrides._tf.state import (
    LAYER,
    RECTIFIER,
    STORED,
    STORED_GRADIENTS,
    UNCLEAR_NAME,
    LayerId,
    Override,
    Rules,
)

function_lib = PrivateModule("eager.function", "ConcreteFunction")
wrap_function = PrivateModule("eager.wrap_function", "WrappedFunction")
function_def_to_graph = PrivateModule("framework.function_def_to_graph", "function_def_to_graph")
handle_data = PrivateModule(
    "ops.custom_gradient" if VERSION < (2, 5) else "ops.handle_data_util", "copy_handle_data"
)
concrete_functions = PrivateModule("eager.polymorphic_function.concrete_function")  # From 2.14.

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_RETRACE = "Call the tf.function or the Python code that it came from inside the scope instead."


def override_function(concrete: Any, rules: Rules) -> Any:
    """A copy of a concrete function that follows `rules`, or the function itself if none of them applies."""
    graph = tf.Graph()
    concrete.add_to_graph(graph)
    library = _Library(graph.as_graph_def(add_shapes=True).library, graph)
    original = library.originals[tf.compat.as_str(concrete.name)]
    is_traced = not isinstance(concrete, wrap_function.WrappedFunction)
    name = library.tag_function(original, rules, is_traced, nodes.variables_of(concrete, original))
    matched = library.matched[name]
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
    library = _Library(copy.deepcopy(graph_def.library))
    used = {origin.source(name) for node in graph_def.node for name in node.input}
    ends = dict.fromkeys(node.name for node in graph_def.node if node.name not in used)
    matched = library.tag_nodes(None, graph_def.node, rules, ends, {})
    for node in graph_def.node:
        if any(callee.name in library.matched for callee in _callees(node)):
            for callee in library.link(node):
                callee.add_to_graph(graph_state.current())
    if matched and any(origin.is_backward(node) for node in graph_def.node):
        rules.note(STORED_GRADIENTS)
    graph_state.keep_alive(library.kept)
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


def _inside(rules: Rules, layers: tuple[str, ...]) -> Rules:
    if layers:
        rules = rules.entering(*(LayerId(name, None) for name in layers))
        rules.note(LAYER)
    return rules


def _is_users(
    node: Any, by_name: dict[str, Any], rules: Rules, returned: Mapping[str, bool | None], where: str
) -> bool:
    """Whether a forward node is the user's, not TensorFlow's. Raises if a rule cannot be applied soundly."""
    if node.op == "EagerPyFunc":
        raise UnsupportedError(
            f"override_gradients cannot reach the body of the tf.py_function in {where}. {_RETRACE}"
        )
    if node.op not in rules.gradients:
        return True
    verdict = origin.stored_op_is_users(node, by_name, returned.get(node.name, False))
    if verdict is None:
        raise UnsupportedError(
            f"override_gradients cannot tell whether the {node.op} op {node.name!r} in {where} "
            f"is the user's or is managed by TensorFlow. {_RETRACE}"
        )
    return verdict


def _note(node: Any, rules: Rules, rule: Override | None, is_hidden: bool, is_used: bool) -> None:
    if is_hidden:
        if rule is not None:
            rules.note(node.op, True, matching.IN_CUSTOM_GRADIENT.format("a stored function, such as swish"))
    elif rule is not None and node.op in logits.OP_TYPES and not is_used:
        rules.note(node.op, True, logits.BYPASSED)
    else:
        matching.note_op(rules, node.op, nodes.dtypes(node, "input_arg"), nodes.dtypes(node, "output_arg"))


def _note_activation(name: str | None, rules: Rules) -> None:
    if name is None:
        return
    cause = f"a stored function computes {name} from several ops. Call the Keras model or the tf.function"
    rules.note(name if name in rules.gradients else RECTIFIER, True, cause)


@dataclass(eq=False)
class _Library:
    """A private copy of a function library, which is first tagged and then built again."""

    proto: Any
    source: Any = None  # A graph that holds the live functions.
    kept: list[Any] = field(default_factory=list)
    matched: dict[str, set[str]] = field(default_factory=dict)
    built: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.originals = {definition.signature.name: definition for definition in self.proto.function}
        self.definitions = dict(self.originals)

    def tag_function(self, original: Any, rules: Rules, is_traced: bool, variables: nodes.Variables) -> str:
        """Tag the calling layer's own copy of a function and of all that it calls, and return its key."""
        name = original.signature.name
        layer = nodes.layer_of_function(name)
        if layer is not None and layer != rules.layer:
            rules = _inside(rules, (layer,))
        key = "/".join([*(layer.name for layer in rules.path), "", name])
        if key not in self.matched:
            definition = self.definitions[key] = copy.deepcopy(original)
            returned = {origin.source(tensor): is_traced or None for tensor in definition.ret.values()}
            self.matched[key] = set()
            self.matched[key] = self.tag_nodes(name, definition.node_def, rules, returned, variables)
        return key

    def _tag_callees(self, node: Any, rules: Rules, variables: nodes.Variables) -> set[str]:
        """Point a node at tagged copies of the functions that it calls, if a rule matches in any of them."""
        if node.op in self.originals:
            check_defun(self.originals[node.op], rules)
        keys = []
        for callee in _callees(node):
            original = self.originals[callee.name]
            is_traced = (
                node.op in _CALLS and "pruned" not in callee.name and "wrapped_function" not in callee.name
            )
            keys.append(
                self.tag_function(original, rules, is_traced, nodes.passed_on(variables, node, original))
            )
        matched = {op_type for key in keys for op_type in self.matched[key]}
        for callee, key in zip(_callees(node), keys if matched else ()):
            callee.name = key
        return matched

    def tag_nodes(
        self,
        function: str | None,
        node_defs: Any,
        outer: Rules,
        returned: Mapping[str, bool | None],
        variables: nodes.Variables,
    ) -> set[str]:
        """Tag the nodes of a function, or of a graph, and return the op types that matched."""
        where = "the imported GraphDef" if function is None else repr(function)
        outer.note(STORED)
        by_name = {node.name: node for node in node_defs}
        used = {origin.source(name) for node in node_defs for name in node.input}.union(returned)
        hidden = nodes.behind_custom_gradients(by_name)
        wanted = {name for table in outer.tables if table.within for name in table.within.stored_names}
        scopes = nodes.NameScopes(node_defs, variables, wanted)
        for name, stem in scopes.unclear():
            _inside(outer, (stem,)).note(UNCLEAR_NAME, obstacle=name)
        matched = set()
        for node in node_defs:
            rules = _inside(outer, scopes.layers(node))
            matched |= self._tag_callees(node, rules, variables)
            if origin.is_backward(node) or not _is_users(node, by_name, rules, returned, where):
                continue
            rule = rules.gradients.get(node.op)
            _note(node, rules, rule, node.name in hidden, node.name in used)
            if rules.gradients.get("Relu") is not None and nodes.is_thresholded_relu(node, by_name):
                rules.note(RECTIFIER, True, matching.THRESHOLD)
            _note_activation(nodes.activation_of(node, by_name) if rules.sees_activations else None, rules)
            if rule is not None and not tags.is_claimed(node):
                stored_as = tags.portable_name(rule) if function is None else None
                self.kept.append(tags.tag_node(node, rule.in_layer(rules.layer), stored_as))
                matched.add(node.op)
        return matched

    def holds_backward_pass(self, op_types: set[str]) -> bool:
        for name in self.matched:
            body = self.definitions[name].node_def
            if any(
                origin.is_backward(node) or origin.recomputes(tags.claimed_gradient(node)) for node in body
            ):
                return True
            if VERSION < (2, 2) and origin.holds_unnamed_tape(body, self._live_graph(name), op_types):
                return True
        return False

    def _live_graph(self, key: str) -> Any:
        name = self.definitions[key].signature.name
        return getattr(self.source and self.source._get_function(name), "graph", None)

    def link(self, node: Any) -> list[Any]:
        """Point a node at rebuilt copies of the functions that it calls, and return those."""
        if node.op in self.originals:
            raise defun_error(node.op, ", ".join(sorted(set().union(*self.matched.values()))))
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
                handle_data.copy_handle_data(old, new)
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
    signature = (
        graph.structured_input_signature,
        graph.structured_outputs,
        graph.function_captures.capture_types,
    )
    return kind.from_func_graph(
        graph, concrete_functions.function_type_lib.from_structured_signature(*signature), attrs
    )
