"""Remove the variables that only the dropped code read: made-up names, and graphs fetched for an override."""

from __future__ import annotations

import re
from typing import Any

import libcst as cst

from tfgrad2.cli.porting import guards, names
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import SourceTree, last_name, literal

_SESSIONS = ("get_session", "get_default_session")
_GRAPH_GETTERS = ("get_default_graph", "get_graph", "Graph", *_SESSIONS)
_NAME_MAKER = re.compile(
    "str|repr|int|float|hex|id|hash|len|abs|round|range|format|join|replace|[lr]?strip|lower|upper|split"
    "|zfill|unique_name|time|now|strftime|timestamp|getpid|get_name_scope|token_hex|urandom|get_uid"
    "|get_variable_scope|hexlify|hexdigest|md5|sha1|encode|decode|sub|list|keys"
)
_RANDOM = re.compile(r"(numpy\.)?random\.\w+$")


def run(port: Port) -> None:
    tree = port.tree
    for dropped in port.edits.dropped:  # The list grows, as one removal frees the next.
        variables: list[Any] = [name for name in tree.find(cst.Name, dropped) if tree.is_read(name)]
        variables += [a for a in tree.find(cst.Attribute, dropped) if last_name(a.value) == "self"]
        for variable in variables:
            _remove_if_unread(port, variable)
            _stop_passing(port, variable)
    _note_graphs_in_use(port)
    for call in tree.find(cst.Call):
        if _is_random(tree, call) and port.edits.is_dropped(call):
            text = (
                "Change of behaviour: the gradient's name is no longer drawn from the global random "
                "generator, so a seeded program gets other numbers from it."
            )
            port.report(call, "TG105", Status.NOTE, text)


def _stop_passing(port: Port, variable: cst.Name | cst.Attribute) -> None:
    """Pass None in place of `x.graph`, which raises eagerly, for a parameter that is no longer read."""
    tree = port.tree
    if not isinstance(variable, cst.Name) or not all(map(port.edits.is_dropped, tree.reads(variable))):
        return
    parameters = [b for b in tree.bindings(variable.value, variable) if isinstance(b, cst.Param)]
    for value in (value for parameter in parameters for value in tree.arguments(parameter)):
        is_borrowed = any(last_name(source) in ("graph", *_SESSIONS) for source in tree.sources(value))
        is_fetched = is_borrowed and (not isinstance(value, cst.Name) or tree.values(value))
        if is_fetched and _has_no_effect(tree, value) and not port.edits.is_dropped(value):
            port.edits.replace(value, cst.Name("None"))


def _note_graphs_in_use(port: Port) -> None:
    tree = port.tree
    for source in (source for s in port.ported_scopes if s.graph for source in tree.sources(s.graph)):
        is_borrowed = isinstance(source, cst.Attribute) and last_name(source.value) != "self"
        if is_borrowed and last_name(source) == "graph" and not port.edits.is_dropped(source):
            text = (
                f"The override no longer needs `{tree.text(source)}`, but other code may. "
                "Eager code has no such graph, so port those uses too."
            )
            port.report(source, "TG108", Status.NOTE, text)


def _remove_if_unread(port: Port, variable: cst.Name | cst.Attribute) -> None:
    tree, label = port.tree, last_name(variable)
    reads: list[cst.CSTNode]
    if isinstance(variable, cst.Name):
        targets, reads = tree.bindings(label, variable), [*tree.reads(variable)]
    else:
        alike = [a for a in tree.find(cst.Attribute) if a.attr.value == label]
        targets = [a for a in alike if tree.assigned(a) is not None and last_name(a.value) == "self"]
        reads = [a for a in alike if a not in targets]
    targets = [target for target in targets if not isinstance(target, cst.Param)]
    found = [_assignment(tree, target) for target in targets]
    statements = [statement for statement in found if statement is not None]
    if not statements or len(statements) < len(found) or port.edits.is_dropped(statements[0]):
        return
    if isinstance(variable, cst.Attribute) or any(tree.function(s) is None for s in statements):
        # Code that we cannot see may read these, so only graphs and the registry go, and only if unshared.
        values = [value for target in targets for value in [tree.assigned(target)] if value]
        is_spelled = any(literal(string) == label for string in tree.find(cst.SimpleString))
        if not any(_is_graph_or_registry(tree, v) for v in values) or is_spelled or port.is_shared(label):
            return
    removals = list(dict.fromkeys(_with_its_branches(tree, s, statements) for s in statements))
    if all(port.edits.is_dropped(read) or any(tree.contains(r, read) for r in removals) for read in reads):
        for removal in removals:
            port.edits.remove(removal)


def _assignment(tree: SourceTree, target: cst.CSTNode) -> cst.CSTNode | None:
    """The statement that binds `target`, if it does nothing else."""
    parent = tree.parent(target)
    statement = tree.parent(parent) if isinstance(parent, cst.AssignTarget) else parent
    is_single = isinstance(statement, cst.Assign) and len(statement.targets) == 1
    is_assignment = is_single or isinstance(statement, (cst.AnnAssign, cst.AugAssign))
    return statement if is_assignment and _has_no_effect(tree, statement) else None


def _with_its_branches(
    tree: SourceTree, statement: cst.CSTNode, statements: list[cst.CSTNode]
) -> cst.CSTNode:
    """The `if` around `statement` if it holds only `statements`, as `if g is None: g = x.graph` does."""
    owner = tree.parent(tree.block(statement))
    while isinstance(tree.parent(owner), cst.If):
        owner = tree.parent(owner)
    if not isinstance(owner, cst.If) or not _has_no_effect(tree, owner):
        return statement
    blocks: list[Any] = [
        *tree.find(cst.IndentedBlock, owner),
        *tree.find(cst.SimpleStatementSuite, owner),
    ]
    inside = [s for block in blocks for s in guards.statements(block)]
    return owner if all(s in statements for s in inside) else statement


def _has_no_effect(tree: SourceTree, node: cst.CSTNode) -> bool:
    def is_pure(call: cst.Call) -> bool:
        is_uuid = any(name.startswith("uuid.") for name in names.resolve(tree, call.func))
        is_own = isinstance(call.func, cst.Name) and any(
            isinstance(binding, cst.FunctionDef) for binding in tree.bindings(call.func.value, call)
        )
        is_known = last_name(call) in _GRAPH_GETTERS or bool(_NAME_MAKER.fullmatch(last_name(call)))
        is_known |= last_name(call) == "Session" and last_name(tree.parent(call)) == "graph"
        return (is_known and not is_own) or is_uuid or _is_random(tree, call)

    suspends = any(tree.find(kind, node) for kind in (cst.Yield, cst.Await, cst.NamedExpr))
    return not suspends and all(map(is_pure, tree.find(cst.Call, node)))


def _is_random(tree: SourceTree, call: cst.Call) -> bool:
    return last_name(call) != "seed" and any(_RANDOM.match(name) for name in names.resolve(tree, call.func))


def _is_graph_or_registry(tree: SourceTree, value: cst.BaseExpression) -> bool:
    is_registry = any(name.startswith(guards.REGISTRY) for name in names.resolve(tree, value))
    parts: list[Any] = [*tree.find(cst.Name, value)]
    return is_registry or any(part.value in (*_GRAPH_GETTERS, "graph") for part in parts)
