"""Read from stored nodes what the hooks see directly in live code: layers, dtypes and custom gradients."""

from __future__ import annotations

import collections
import re
from typing import Any, Collection, Iterator, Mapping, Sequence

import tensorflow as tf

from tfgrad2.overrides._tf import op_tables, origin, tags

#: For each resource argument of a function, the name of its variable, split at the slashes.
Variables = Mapping[str, Sequence[str]]

_GATES = {"Sigmoid": "silu", "Erf": "gelu", "Erfc": "gelu", "Relu6": "hard_silu"}
_ARITHMETIC = {"Add", "AddV2", "Cast", "Identity", "Mul", "Neg", "RealDiv", "Sqrt"}
_LAYER_FUNCTION = re.compile(r"__inference_(.+)_layer_call_(fn|and_return_(all_)?conditional_losses)_\d+.*")
_TENSORFLOWS = re.compile(r"(while|cond|map|Gelu|Tensordot|clip_by_value|batchnorm|moments)(_\d+)?")


def dtypes(node: Any, side: str) -> Iterator[Any]:
    """The dtypes of a node's `"input_arg"` or `"output_arg"`."""
    definition = op_tables.op_def(node.op)
    defaults = {attr.name: attr.default_value for attr in getattr(definition, "attr", ())}
    for argument in getattr(definition, side, ()):
        name = argument.type_attr or argument.type_list_attr
        value = node.attr[name] if name in node.attr else defaults.get(name, argument)
        yield from map(
            tf.as_dtype, filter(None, value.list.type if argument.type_list_attr else [value.type])
        )


def behind_custom_gradients(nodes: Mapping[str, Any]) -> set[str]:
    """The nodes between the arguments and the first result of a function with a custom gradient."""
    hidden: set[str] = set()
    for end in filter(tags.has_custom_gradient, nodes.values()):
        result, *arguments = _sources(end)
        readers, pending, visited = collections.defaultdict(list), [result], set(arguments)
        while pending:
            name = pending.pop()
            if name not in visited and name in nodes:
                visited.add(name)
                for source in _sources(nodes[name]):
                    readers[source].append(name)
                    pending.append(source)
        while arguments:
            found = readers.pop(arguments.pop(), [])
            hidden.update(found)
            arguments += found
    return hidden


def is_thresholded_relu(node: Any, nodes: Mapping[str, Any]) -> bool:
    """Whether a node is `where(x > t, x, ...)` or `x * cast(x > t)`, as Keras writes such a ReLU."""
    if node.op not in ("Select", "SelectV2", "Mul"):
        return False
    test, x = _sources(node)[1::-1] if node.op == "Mul" else _sources(node)[:2]
    if node.op == "Mul" and test in nodes and nodes[test].op == "Cast":
        test = _sources(nodes[test])[0]
    return test in nodes and nodes[test].op == "Greater" and _sources(nodes[test])[0] == x


def activation_of(node: Any, nodes: Mapping[str, Any]) -> str | None:
    """The activation of which a node is the product `x * gate(x)`, apart from arithmetic with constants."""
    factors = [_variable_part(name, nodes) for name in node.input[:2]] if node.op == "Mul" else []
    for gated, x in zip(factors, factors[::-1]):
        gate = gated and nodes.get(origin.source(gated))
        if gate and x and gate.op in _GATES and _variable_part(gate.input[0], nodes) == x:
            return _GATES[gate.op]
    return None


def _variable_part(tensor: str, nodes: Mapping[str, Any], depth: int = 4) -> str | None:
    """The one tensor from which a few steps of arithmetic make this one, or itself. None for a constant."""
    node = nodes.get(origin.source(tensor))
    if node is not None and node.op == "Const":
        return None
    if node is None or node.op not in _ARITHMETIC or not depth:
        return tensor
    parts = [_variable_part(name, nodes, depth - 1) for name in node.input if not name.startswith("^")]
    variable = list(filter(None, parts))
    return tensor if len(variable) > 1 else next(iter(variable), None)


def _sources(node: Any) -> list[str]:
    return [origin.source(name) for name in node.input if not name.startswith("^")]


def variables_of(concrete: Any, definition: Any) -> Variables:
    names = {id(getattr(v, "_handle", None)): v.name.split("/") for v in concrete.graph.variables}
    pairs = zip(reversed(definition.signature.input_arg), reversed(concrete.captured_inputs))
    return {argument.name: names[id(handle)] for argument, handle in pairs if id(handle) in names}


def passed_on(variables: Variables, node: Any, callee: Any) -> Variables:
    pairs = zip(reversed(callee.signature.input_arg), reversed(_sources(node)))
    return {argument.name: variables[source] for argument, source in pairs if source in variables}


def layer_of_function(name: str) -> str | None:
    """The layer of which Keras 2 has saved this function."""
    found = _LAYER_FUNCTION.fullmatch(name)
    return found and found.group(1)


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


class NameScopes:
    """The layers behind the name scopes of one function or graph.

    TensorFlow numbers a scope that is opened again, so `dense_1` may be a layer, or `dense` called again.
    The names of the variables that the scope reads tell, and so do those of the functions that it calls.
    """

    def __init__(self, nodes: Sequence[Any], variables: Variables, wanted: Collection[str]) -> None:
        self._wanted = wanted
        self._known: dict[tuple[str, ...], str] = {}
        self._owners: set[tuple[str, ...]] = set()
        self._scopes: set[tuple[str, ...]] = set()
        for node in nodes:
            prefixes = _prefixes(node)
            self._scopes.update(prefixes)
            for *folders, _ in (variables[source] for source in _sources(node) if source in variables):
                stems = list(map(_stem, folders))  # Up to 2.3 these can have a number of their own.
                for prefix in prefixes:
                    name = next((n for n in (prefix[-1], _stem(prefix[-1])) if n in folders + stems), None)
                    if name is not None:
                        self._known.setdefault(prefix, name)
                        self._owners.update([prefix] if name in (folders[-1], stems[-1]) else [])
            called = layer_of_function(node.attr["f"].func.name) if "f" in node.attr else None
            if called is not None and prefixes:
                self._known[prefixes[-1]] = called
        # Earlier releases of Keras 3 open each layer's scope twice, so that every name has a number.
        self._all_numbered = (
            bool(self._known)
            and all(_stem(prefix[0]) != prefix[0] for prefix in self._known)
            and any((*prefix[:-1], name) not in self._scopes for prefix, name in self._known.items())
        )

    def _name(self, prefix: tuple[str, ...]) -> str:
        return self._known.get(prefix) or (_stem(prefix[-1]) if self._all_numbered else prefix[-1])

    def layers(self, node: Any) -> tuple[str, ...]:
        """The names of the layers around a node, outermost first."""
        names, in_owner = [], False
        for prefix in _prefixes(node):
            name = self._name(prefix)
            if (
                prefix in self._known
                or name in self._wanted
                or not (in_owner or _TENSORFLOWS.fullmatch(name))
            ):
                names.append(name)
            in_owner |= prefix in self._owners
        return tuple(names)

    def unclear(self) -> Iterator[tuple[str, str]]:
        """Each scope that is taken for a layer of its own, with the wanted layer that it may be a call of."""
        for prefix in () if self._all_numbered else self._scopes.difference(self._known):
            name, stem = prefix[-1], _stem(prefix[-1])
            if stem in self._wanted and name not in self._wanted and (*prefix[:-1], stem) in self._scopes:
                yield name, stem


def _prefixes(node: Any) -> list[tuple[str, ...]]:
    parts = tuple(node.name.split("/"))
    return [parts[:count] for count in range(1, len(parts))]
