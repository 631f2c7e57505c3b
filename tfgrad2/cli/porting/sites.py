"""Find a module's override scopes and gradient registrations, which the fixers share."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Iterator

import libcst as cst

from tfgrad2.cli.porting import names, stock_names
from tfgrad2.cli.porting.index import FUNCTIONS
from tfgrad2.cli.porting.tree import SourceTree, argument, last_name, literal

CALLBACK_OPS = ("PyFunc", "PyFuncStateless")
REGISTER = ("tensorflow.RegisterGradient", f"{names.OPS}.RegisterGradient")
_NATIVE_SCOPE = "tfgrad2.override_gradients"
_PORTED_SCOPES = ("tfgrad2.compat.gradient_override_map", _NATIVE_SCOPE)
_GRAPH_GETTERS = ("get_default_graph", "get_graph", "Graph", "graph", "as_default")
_GRAPH_NAME = re.compile(r"(?i)gra?ph|(^|_)gr?\d*(_|$)")
_LOADERS = re.compile(r"load_op_library$|^tensorflow\..*load_library$")


@dataclass(frozen=True)
class OverrideSite:
    """A mention of `gradient_override_map`.

    Attributes:
        graph: The expression whose method it is, or None if it is ported already.
        entries: The keys and values of the map that can be seen. A key is None if it is computed.
        private: Whether `entries` is all of the map, and no other code sees the map.
        statement: The `with` statement that it is an item of.
        is_tf1: Whether it is a graph's method or its twin in `compat`, and not `override_gradients`.
    """

    callee: cst.BaseExpression
    call: cst.Call | None
    graph: cst.BaseExpression | None
    entries: list[tuple[str | None, cst.BaseExpression]]
    private: bool
    statement: cst.With | None
    is_tf1: bool

    @property
    def overrides_py_func(self) -> bool:
        return any(key in CALLBACK_OPS for key, _ in self.entries)


@dataclass(frozen=True)
class Registration:
    """A mention of `RegisterGradient`.

    Attributes:
        name: The name that it registers, if it is called.
        gradient: The definition that it decorates, or the expression that it is applied to.
        statement: The definition or statement, if that does nothing but register.
    """

    callee: cst.BaseExpression
    ported: bool
    name: cst.BaseExpression | None
    gradient: cst.FunctionDef | cst.BaseExpression | None
    statement: cst.FunctionDef | cst.Expr | None


@dataclass(frozen=True)
class Sites:
    scopes: list[OverrideSite]
    registrations: list[Registration]


def find(tree: SourceTree) -> Sites:
    stock, ported = (names.references(tree, *n) for n in (REGISTER, ["tfgrad2.compat.RegisterGradient"]))
    stock += _registrars_of_unknown_origin(tree)
    registrations = [_registration(tree, callee, callee in ported) for callee in (*stock, *ported)]
    registrations.sort(key=lambda registration: tree.order(registration.callee))
    return Sites(list(_scopes(tree)), registrations)


def _registrars_of_unknown_origin(tree: SourceTree) -> list[cst.BaseExpression]:
    """`backend.RegisterGradient`, for a `backend` that is no import. Only TensorFlow has such a name."""
    definitions: list[Any] = [*tree.find(cst.FunctionDef), *tree.find(cst.ClassDef)]
    if any(definition.name.value == "RegisterGradient" for definition in definitions):
        return []
    found = (a for a in tree.find(cst.Attribute) if a.attr.value == "RegisterGradient" and tree.call_of(a))
    return [node for node in found if not names.resolve(tree, node)]


def labels(tree: SourceTree, name: cst.BaseExpression) -> set[str]:
    """The strings, or else the source texts, that a gradient name may be. Equal names share one."""
    return {literal(source) or tree.text(source) for source in tree.sources(name)}


def is_fixed(tree: SourceTree, name: cst.BaseExpression) -> bool:
    """Whether the name is a literal, which any file could map to."""
    bindings = tree.bindings(name.value, name) if isinstance(name, cst.Name) else []
    is_open = any(tree.assigned(binding) is None for binding in bindings)  # A parameter, or `+=`.
    return not is_open and all(literal(source) is not None for source in tree.sources(name))


def definitions(tree: SourceTree, gradient: cst.CSTNode | None) -> list[cst.FunctionDef | cst.Lambda]:
    """The functions of this module that an expression may stand for."""
    if not isinstance(gradient, cst.BaseExpression):
        return [gradient] if isinstance(gradient, cst.FunctionDef) else []
    found: list[cst.CSTNode] = []
    for source in tree.sources(gradient):
        if isinstance(source, cst.Name):
            found += tree.bindings(source.value, source)
        elif isinstance(source, cst.Attribute):
            found += [f for f in tree.find(cst.FunctionDef) if f.name.value == source.attr.value]
        else:
            found.append(source)
    return [node for node in found if isinstance(node, FUNCTIONS)]


def is_for_compiled_op(tree: SourceTree, sites: Sites, registration: Registration) -> bool:
    """Whether the name is one of TensorFlow's own, or the module loads an op library and no map names it."""
    if registration.name is None:
        return False
    own = labels(tree, registration.name)
    if own <= stock_names.GRADIENTS and is_fixed(tree, registration.name):
        return True
    if not loads_op_library(tree):
        return False
    values = [value for scope in sites.scopes for _, value in scope.entries]
    parameters = [b for v in values if isinstance(v, cst.Name) for b in tree.bindings(v.value, v)]
    values += [value for p in parameters if isinstance(p, cst.Param) for value in tree.arguments(p)]
    return not any(own & labels(tree, value) for value in values)


def loads_op_library(tree: SourceTree) -> bool:
    return any(
        _LOADERS.search(name)
        for call in tree.find(cst.Call)
        if "load_" in last_name(call)
        for name in (last_name(call), *names.resolve(tree, call.func))
    )


def is_named_like_a_graph(node: cst.CSTNode) -> bool:
    return bool(_GRAPH_NAME.search(last_name(node)))


def _scopes(tree: SourceTree) -> Iterator[OverrideSite]:
    for callee in names.references(tree, *_PORTED_SCOPES):
        yield _scope(tree, callee, None)
    for node in tree.find(cst.Attribute):
        is_read = node.attr.value == "gradient_override_map" and tree.assigned(node) is None
        if is_read and _is_graph(tree, node.value):
            yield _scope(tree, node, node.value)


def _is_graph(tree: SourceTree, node: cst.BaseExpression) -> bool:
    """Whether `node` may be a `tf.Graph`. It may, unless the module shows that it is something else."""
    if any(last_name(source) in _GRAPH_GETTERS for source in tree.sources(node)):
        return True
    named_like_one = is_named_like_a_graph(node)
    defines_method = any(
        function.name.value == "gradient_override_map"
        and isinstance(tree.parent(tree.block(function)), cst.ClassDef)
        for function in tree.find(cst.FunctionDef)
    )
    if defines_method:
        is_instance = any(isinstance(source, cst.Call) for source in tree.sources(node))
        return named_like_one and not is_instance
    return named_like_one or not names.resolve(tree, node)


def _scope(tree: SourceTree, callee: cst.BaseExpression, graph: cst.BaseExpression | None) -> OverrideSite:
    call = tree.call_of(callee)
    is_tf1 = _NATIVE_SCOPE not in names.resolve(tree, callee)
    if call is None:
        return OverrideSite(callee, None, graph, [], False, None, is_tf1)
    unbound = graph is not None and last_name(graph) == "Graph" and len(call.args) == 2
    mapping = call.args[-1].value if call.args else None
    entries, private = _entries(tree, mapping) if mapping else ([], False)
    statement = tree.parent(tree.parent(call))
    return OverrideSite(
        callee,
        call,
        call.args[0].value if unbound else graph,
        entries,
        private,
        statement if isinstance(statement, cst.With) else None,
        is_tf1,
    )


def _entries(
    tree: SourceTree, mapping: cst.BaseExpression
) -> tuple[list[tuple[str | None, cst.BaseExpression]], bool]:
    entries: list[tuple[str | None, cst.BaseExpression]] = []
    private = not isinstance(mapping, cst.Attribute)
    for source in tree.sources(mapping):
        if isinstance(source, cst.Dict):
            elements = [e for e in source.elements if isinstance(e, cst.DictElement)]
            entries += [(literal(element.key), element.value) for element in elements]
            private &= len(elements) == len(source.elements)
        elif isinstance(source, cst.DictComp):
            entries.append((None, source.value))
        elif isinstance(source, cst.Call) and last_name(source) == "fromkeys" and len(source.args) == 2:
            entries.append((None, source.args[1].value))
        elif isinstance(source, cst.Call) and last_name(source) == "dict":
            entries += [(arg.keyword.value, arg.value) for arg in source.args if arg.keyword]
            private &= all(arg.keyword for arg in source.args)
        else:
            private = False
    if isinstance(mapping, cst.Name):
        calls = [tree.parent(tree.parent(read)) for read in tree.reads(mapping)]
        private &= tree.function(mapping) is not None
        private &= all(last_name(call) == "gradient_override_map" for call in calls)
    return entries, private


def _registration(tree: SourceTree, callee: cst.BaseExpression, ported: bool) -> Registration:
    call = tree.call_of(callee)
    if call is None:
        return Registration(callee, ported, None, None, None)
    name, user = argument(call, 0, "op_type"), tree.parent(call)
    owner = tree.parent(user)
    if isinstance(user, cst.Decorator) and isinstance(owner, cst.FunctionDef):
        return Registration(callee, ported, name, owner, owner if owner.decorators[0] is user else None)
    applied = tree.call_of(call)
    gradient = argument(applied, 0, "f") if applied else None
    return Registration(
        callee, ported, name, gradient, owner if gradient and isinstance(owner, cst.Expr) else None
    )
