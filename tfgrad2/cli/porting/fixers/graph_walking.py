"""TG008: a gradient or a map depends on the graph's structure, which eager execution does not have."""

from __future__ import annotations

from typing import Any, Hashable, Iterator, Sequence

import libcst as cst

from tfgrad2.cli.porting import names, sites
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.index import Node
from tfgrad2.cli.porting.tree import SourceTree, argument, last_name, parameter_position

_WALKS = ("get_operations", "consumers")
_NEIGHBOURS = (*_WALKS, "graph", "op", "control_inputs", "get_operation_by_name", "get_tensor_by_name")
_STORES = ("append", "add", "extend", "insert", "update", "setdefault")
# A rule reads these from its op, whatever else in the module has an attribute of the same name.
_OF_AN_OP = ("inputs", "outputs", "type", "name", "shape", "dtype")


def run(port: Port) -> None:
    tree = port.tree
    for registration in port.sites.registrations:
        if sites.is_for_compiled_op(tree, port.sites, registration):
            continue
        # The gradient still works in the graph that it was written for, so its scopes stay as they are.
        if _report_gradient(port, registration.gradient) and registration.name is not None:
            port.held.add(registration.callee)
            labels = sites.labels(tree, registration.name)
            for scope in port.sites.scopes:
                if any(labels & sites.labels(tree, value) for _, value in scope.entries):
                    port.held.add(scope.callee)
    if not port.sites.scopes:
        return
    for gradient in _other_gradients(port):
        _report_gradient(port, gradient)
    # Listing the ops for a log is harmless. It matters only where a map or a gradient reads the result.
    walks = [a for a in tree.find(cst.Attribute) if a.attr.value in _WALKS and tree.call_of(a)]
    readers = [*(rule.body for rule in port.rule_bodies), *(s.call for s in port.sites.scopes if s.call)]
    for walk in _reaching(tree, walks, readers):
        _report(port, walk)


def _other_gradients(port: Port) -> Iterator[cst.BaseExpression]:
    yield from (value for scope in port.sites.scopes for _, value in scope.entries)
    yield from (arg.value for arg in port.tree.find(cst.Arg) if arg.keyword and "grad" in arg.keyword.value)


def _report_gradient(port: Port, gradient: cst.CSTNode | None) -> bool:
    walks = [
        node
        for function, op in _readers(port.tree, gradient)
        for node in port.tree.find(cst.Attribute, function.body)
        if _is_walk(port.tree, node, op)
    ]
    for node in walks:
        _report(port, node)
    return bool(walks)


def _readers(tree: SourceTree, gradient: cst.CSTNode | None) -> list[tuple[Any, str]]:
    """The gradient and the functions of this module that it hands its op to, each with its name for it."""
    readers = [
        (function, parameter.name.value)
        for function in sites.definitions(tree, gradient)
        for parameter in function.params.params
        if parameter_position(function, parameter) == 0
    ]
    for function, op in readers:
        for call in tree.find(cst.Call, function.body):
            for callee in sites.definitions(tree, call.func):
                for parameter in callee.params.params:
                    value = argument(call, parameter_position(callee, parameter), parameter.name.value)
                    reader = callee, parameter.name.value
                    if isinstance(value, cst.Name) and value.value == op and reader not in readers:
                        readers.append(reader)
    return readers


def _carries_data(tree: SourceTree, name: cst.Attribute) -> bool:
    """Whether an op's name is taken apart or looked up, and not just logged or used as a label."""
    parent = tree.parent(name)
    if isinstance(parent, cst.Arg) and not parent.keyword:
        call: Any = tree.parent(parent)
        is_used = not isinstance(tree.parent(call), (cst.Expr, cst.Raise, cst.WithItem))
        return is_used and (last_name(call) == "get" or bool(sites.definitions(tree, call.func)))
    if any(isinstance(a, cst.Arg) and last_name(a.keyword or a) == "name" for a in tree.ancestors(name)):
        return False
    return isinstance(parent, (cst.Attribute, cst.Subscript, cst.Index, cst.Comparison, cst.ComparisonTarget))


def _is_walk(tree: SourceTree, node: cst.Attribute, op: str) -> bool:
    parent = tree.parent(node)
    if node.attr.value == "name":
        if last_name(node.value) == op:
            return _carries_data(tree, node)
        tensors = (f"{op}.inputs[", f"{op}.outputs[")
        sources = (source for source in tree.sources(node.value) if isinstance(source, cst.Subscript))
        return any(tree.text(source).startswith(tensors) for source in sources)
    if node.attr.value not in _NEIGHBOURS or last_name(node.value) == "self":
        return False
    only_for_override = isinstance(parent, cst.Attribute) and last_name(parent) == "gradient_override_map"
    inner = [a for a in tree.find(cst.Attribute, node.value) if a.attr.value in _NEIGHBOURS]
    return not only_for_override and not inner


def _report(port: Port, node: cst.Attribute) -> None:
    port.report(
        node,
        "TG008",
        Status.MANUAL,
        f"`{port.tree.text(node)}` reads the graph, and under an eager tape ops have no graph, neighbours "
        "or names. Hand the gradient what it needs through its inputs or a closure.",
    )


# How a value gets from a walk to a gradient: through variables, attributes, parameters and results.


def _reaching(tree: SourceTree, sources: Sequence[Node], readers: Sequence[cst.CSTNode]) -> Iterator[Node]:
    """The `sources` from which something is computed that the code in `readers` may read.

    The order of statements is ignored, and attributes are told apart only by name.
    """
    if not sources:
        return
    flows = list(_flows(tree))
    feeders = list(readers)
    read: set[Hashable] = set()
    while True:
        new = {holder for feeder in feeders for holder in _read_in(tree, feeder)} - read
        yield from (s for s in sources if any(tree.contains(feeder, s) for feeder in feeders))
        if not new:
            return
        read |= new
        feeders = [value for value, targets in flows if targets & new]


def _flows(tree: SourceTree) -> Iterator[tuple[cst.CSTNode, set[Hashable]]]:
    """Each expression whose value is stored or handed on, with what receives it."""
    node: Any
    # With the targets, since the key of `seen[op.name] = 1` is stored too.
    for node in tree.find(cst.Assign):
        yield node, {holder for target in node.targets for holder in _written(tree, target.target)}
    for node in (*tree.find(cst.AugAssign), *tree.find(cst.AnnAssign), *tree.find(cst.NamedExpr)):
        yield node, _written(tree, node.target)
    for node in (*tree.find(cst.For), *tree.find(cst.CompFor)):
        yield node.iter, _written(tree, node.target)
    for node in (*tree.find(cst.Return), *tree.find(cst.Yield)):
        function = tree.function(node)
        if isinstance(function, cst.FunctionDef):
            yield node, {_variable(tree, function.name), function.name.value}
    for node in tree.find(cst.Call):
        if isinstance(node.func, cst.Attribute) and last_name(node) in _STORES:
            yield node, _written(tree, node.func.value)
        for callee in sites.definitions(tree, node.func):
            for parameter in callee.params.params:
                value = argument(node, parameter_position(callee, parameter), parameter.name.value)
                if value is not None:
                    yield value, {_variable(tree, parameter.name)}


def _written(tree: SourceTree, target: cst.CSTNode) -> set[Hashable]:
    while isinstance(target, cst.Subscript):
        target = target.value
    if isinstance(target, (cst.Tuple, cst.List)):
        return {holder for element in target.elements for holder in _written(tree, element.value)}
    if isinstance(target, cst.Attribute):
        return {target.attr.value}
    return (
        {_variable(tree, target)}
        if isinstance(target, cst.Name) and not names.resolve(tree, target)
        else set()
    )


def _read_in(tree: SourceTree, node: cst.CSTNode) -> set[Hashable]:
    attributes = [
        a.attr.value
        for a in tree.find(cst.Attribute, node)
        if a.attr.value not in _OF_AN_OP or last_name(a.value) in ("self", "cls")
    ]
    return {*attributes, *(_variable(tree, name) for name in tree.find(cst.Name, node) if tree.is_read(name))}


def _variable(tree: SourceTree, name: cst.Name) -> Hashable:
    return (name.value, *tree.bindings(name.value, name))
