"""TG007: the graph of an override is cached, or borrowed from a session, a tensor or a caller."""

from __future__ import annotations

import re
from typing import Any

import libcst as cst

from tfgrad2.cli.porting import names, sites
from tfgrad2.cli.porting.edits import lost_comments
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.sites import OverrideSite
from tfgrad2.cli.porting.tree import SourceTree, last_name

DEFAULT_GRAPH = ("tensorflow.get_default_graph", f"{names.OPS}.get_default_graph")
_PLAIN_OP = re.compile(r"tensorflow\.(math\.|nn\.)?[a-z_\d]+")
_NEEDS_DEFAULT_GRAPH = re.compile(
    r"constant|convert|^(zeros|ones|fill|eye|range|linspace)$|random|normal$|variable|scope|collection|graph"
)


def run(port: Port) -> None:
    tree = port.tree
    for scope in port.ported_scopes:
        graph: Any = scope.graph
        label, entered = tree.text(graph), _entered(tree, scope.callee)
        own = [item for item in entered if label in _graph_labels(tree, item)]
        if _is_current_default(tree, graph, [item for item in entered if item not in own]):
            continue
        if not all(last_name(source) in ("Graph", "as_default") for source in tree.sources(graph)):
            text = (
                f"The graph `{label}` is cached or borrowed. Eager tensors have no graph, and each "
                "`tf.function` has its own."
            )
            port.report(graph, "TG007", Status.FIXABLE, text)
        if not own:
            text = (
                "Possible change of behaviour: TF1 ignored this override for the ops of any graph but "
                f"`{label}`. Now it applies to every op in the block."
            )
            port.report(graph, "TG101", Status.NOTE, text)
    for scope in port.sites.scopes:
        if scope.callee not in port.held:
            _leave_graph(port, scope)
            _leave_graph_entered_by_hand(port, scope)


def _leave_graph(port: Port, scope: OverrideSite) -> None:
    """Remove or report `with graph.as_default()` around an override: it switches eager execution off."""
    tree = port.tree
    entered = _entered(tree, scope.callee)
    for item in entered:
        graph = _receiver(item.item)
        if _is_current_default(tree, graph, [other for other in entered if other is not item]):
            if scope.graph is not None and _is_only_for_override(port, item):
                _remove_item(port, item)
        elif _is_borrowed(tree, graph) and not port.edits.is_dropped(item):
            if scope.graph is not None and _is_only_for_override(port, item) and _follows_inputs(port, item):
                text = f"Entering `{tree.text(graph)}` for the override switches eager execution off."
                if port.report(item.item, "TG007", Status.FIXABLE, text):
                    _remove_item(port, item)
            else:
                _report_entry(port, item.item, graph)


def _leave_graph_entered_by_hand(port: Port, scope: OverrideSite) -> None:
    """As `_leave_graph`, where the scope and `as_default()` are stored or put on an exit stack."""
    tree = port.tree
    if scope.statement is not None:
        return
    for call in _entries(tree, tree.function(scope.callee)):
        graph, user = _receiver(call), tree.parent(tree.parent(call))
        if isinstance(tree.parent(call), cst.WithItem):
            continue
        is_stacked = last_name(user) == "enter_context" and isinstance(tree.parent(user), cst.Expr)
        if is_stacked and scope.graph is not None and _is_current_default(tree, graph, []):
            if not port.edits.is_dropped(call):
                port.edits.remove(tree.parent(user))
        elif _is_borrowed(tree, graph):
            _report_entry(port, call, graph)


def _is_borrowed(tree: SourceTree, graph: cst.BaseExpression) -> bool:
    return any(
        last_name(source) in ("get_default_graph", "get_graph")
        or (not isinstance(source, cst.Call) and sites.is_named_like_a_graph(source))
        for source in tree.sources(graph)
    )


def _follows_inputs(port: Port, item: cst.WithItem) -> bool:
    """Whether the ops of the block find their graph through their inputs, as they do in TF1 too."""
    tree = port.tree
    statement: Any = tree.parent(item)
    if tree.find(cst.Yield, statement):
        return False
    read = {name.value for name in tree.find(cst.Name, statement.body) if _is_live(port, name)}
    sources = tree.sources(_receiver(item.item))
    if all(last_name(s) == "graph" and _root(s) in read - {"self"} and not _is_session(s) for s in sources):
        return True
    calls = [c for c in tree.find(cst.Call, statement.body) if not port.edits.is_dropped(c.func)]
    return bool(calls) and all(
        any(_PLAIN_OP.fullmatch(name) for name in names.resolve(tree, call.func))
        and not _NEEDS_DEFAULT_GRAPH.search(last_name(call))
        for call in calls
    )


def _is_live(port: Port, name: cst.Name) -> bool:
    return port.tree.is_read(name) and not port.edits.is_dropped(name)


def _root(node: Any) -> str:
    """The `x` of `x.op.graph`."""
    while isinstance(node, (cst.Attribute, cst.Subscript)):
        node = node.value
    return node.value if isinstance(node, cst.Name) else ""


def _is_session(graph: Any) -> bool:
    return not isinstance(graph, cst.Attribute) or "sess" in last_name(graph.value).lower()


def _report_entry(port: Port, entry: cst.CSTNode, graph: cst.BaseExpression) -> None:
    text = (
        f"The override runs inside the borrowed graph `{port.tree.text(graph)}`, where eager execution "
        "is off. Unless this code keeps its `Session`, remove `as_default()`."
    )
    port.report(entry, "TG007", Status.MANUAL, text)


def _entries(tree: SourceTree, within: cst.CSTNode | None) -> list[cst.Call]:
    """The calls of `as_default()`."""
    calls = tree.find(cst.Call, within)
    return [
        call for call in calls if isinstance(call.func, cst.Attribute) and last_name(call) == "as_default"
    ]


def _entered(tree: SourceTree, node: cst.CSTNode) -> list[cst.WithItem]:
    """The `as_default()` items around `node`, within its function."""
    statements = [a for a in tree.ancestors(node) if isinstance(a, cst.With)]
    own = [statement for statement in statements if tree.function(statement) is tree.function(node)]
    return [item for statement in own for item in statement.items if item.item in _entries(tree, item)]


def _receiver(call: Any) -> cst.BaseExpression:
    return call.func.value


def _graph_labels(tree: SourceTree, item: cst.WithItem) -> list[str]:
    return [tree.text(node) for node in (_receiver(item.item), item.asname and item.asname.name) if node]


def _is_current_default(tree: SourceTree, graph: cst.BaseExpression, others: list[cst.WithItem]) -> bool:
    """Whether `graph` comes from `get_default_graph()` in this function, with no switch of graph since."""
    resets = [
        call for call in tree.find(cst.Call) if last_name(call) in ("reset_default_graph", "clear_session")
    ]

    def is_current(source: Any) -> bool:
        if last_name(source) == "as_default" and isinstance(getattr(source, "func", None), cst.Attribute):
            return isinstance(source.func.value, cst.Call) and is_current(source.func.value)
        return (
            isinstance(source, cst.Call)
            and bool(names.resolve(tree, source.func) & set(DEFAULT_GRAPH))
            and tree.function(source) is tree.function(graph)
            and all(tree.contains(tree.parent(item), source) for item in others)
            and not any(tree.precedes(source, r) and tree.precedes(r, graph) for r in resets)
        )

    bindings = tree.bindings(graph.value, graph) if isinstance(graph, cst.Name) else []
    sources = tree.sources(graph)
    return (
        not any(isinstance(b, cst.Param) for b in bindings)
        and bool(sources)
        and all(map(is_current, sources))
    )


def _is_only_for_override(port: Port, item: cst.WithItem) -> bool:
    """Whether the block has no placeholder, session or other use for the graph that it enters."""
    tree = port.tree
    calls = {last_name(call) for call in tree.find(cst.Call, tree.parent(item))}
    target = item.asname and item.asname.name
    unused = target is None or (
        isinstance(target, cst.Name) and all(map(port.edits.is_dropped, tree.reads(target)))
    )
    return unused and not calls & {"placeholder", "Session", "InteractiveSession", "import_graph_def"}


def _remove_item(port: Port, item: cst.WithItem) -> None:
    statement: Any = port.tree.parent(item)
    if port.edits.is_dropped(item):
        return
    index = [other for other in statement.items if not port.edits.is_dropped(other)].index(item)
    port.edits.dropped.append(item)
    if all(map(port.edits.is_dropped, statement.items)):
        port.edits.unwrap(statement, lambda node: node.body)
        return

    def without_item(node: Any) -> cst.With:
        items = [*node.items[:index], *node.items[index + 1 :]]
        items[-1] = items[-1].with_changes(comma=node.items[-1].comma)
        return node.with_changes(
            items=items, leading_lines=[*node.leading_lines, *lost_comments(node.items, items)]
        )

    port.edits.change(statement, without_item)
