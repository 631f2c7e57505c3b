"""Follow a gradient's name from its registration to the maps that use it."""

from __future__ import annotations

import re
from typing import Any

import libcst as cst

from tfgrad2.cli.porting import guards, names, sites, stock_names
from tfgrad2.cli.porting.sites import OverrideSite, Registration, Sites
from tfgrad2.cli.porting.tree import SourceTree, last_name

# The calls that give another value each time.
_RANDOM = re.compile(r"random|rand(int|range)|uuid|^(time|now)$|token_")
_COUNTING = re.compile(r"unique_|^next$|get_uid|gradient_registry")
_HARMLESS_USES = ("gradient_override_map", "RegisterGradient", "dict", "fromkeys", "append", "print")
_STEM = re.compile(r"[A-Za-z]+")


def comes_late(tree: SourceTree, found: Sites, registration: Registration) -> bool:
    """Whether a scope in the same function uses the name before anything has registered it."""
    name = registration.name
    if name is None:
        return False
    own, function = sites.labels(tree, name), tree.function(name)
    scopes = [
        scope
        for scope in found.scopes
        if tree.precedes(scope.callee, name) and tree.function(scope.callee) is function
        if any(own & sites.labels(tree, value) for _, value in scope.entries)
    ]
    return any(
        not any(
            r.name and tree.precedes(r.name, scope.callee) and own & sites.labels(tree, r.name)
            for r in found.registrations
        )
        for scope in scopes
    )


def only_uses(
    tree: SourceTree, found: Sites, registration: Registration
) -> list[tuple[OverrideSite, cst.BaseExpression]]:
    """The entries of maps that name this registration, provided that nothing else can need the name."""
    name: Any = registration.name
    variables = [n for n in tree.find(cst.Name, name) if tree.is_read(n)]

    def is_name(node: cst.CSTNode) -> bool:
        return tree.text(node) == tree.text(name) and all(
            tree.bindings(v.value, v) == tree.bindings(v.value, node) for v in variables
        )

    namesakes = [r for r in found.registrations if r.name is not None and is_name(r.name)]
    uses = [(scope, value) for scope in found.scopes for _, value in scope.entries if is_name(value)]
    owners = [_owner(tree, found, namesakes, value) if scope.private else None for scope, value in uses]
    if None in owners:
        return []
    accounted = [*(r.name for r in namesakes), *(value for _, value in uses)]
    peeks = [guard.peek for guard in (guards.find(tree, found, r) for r in namesakes) if guard and guard.peek]
    if isinstance(name, cst.Name):
        others = [read for read in tree.reads(name) if read not in accounted]
        if not all(_labels_an_op(tree, r) or any(tree.contains(p, r) for p in peeks) for r in others):
            return []
    elif isinstance(name, cst.Attribute):  # `self.name` here may be `layer.name` in another function.
        values = (value for scope in found.scopes for _, value in scope.entries if value not in accounted)
        if any(isinstance(v, cst.Attribute) and v.attr.value == name.attr.value for v in values):
            return []
    return [use for use, owner in zip(uses, owners) if owner is registration]


def is_spelled_again(tree: SourceTree, found: Sites, registration: Registration) -> bool:
    """Whether a map in another function may build the same name from its parts, as in `"Clip%d" % n`."""

    def is_explained(value: cst.BaseExpression) -> bool:
        labels = sites.labels(tree, value)
        return labels <= stock_names.GRADIENTS or any(
            labels & sites.labels(tree, r.name)
            and (sites.is_fixed(tree, r.name) or tree.contains(tree.function(r.name) or r.name, value))
            for r in found.registrations
            if r.name is not None
        )

    name: Any = registration.name
    unexplained = [value for scope in found.scopes for _, value in scope.entries if not is_explained(value)]
    unexplained = [v for v in unexplained if not set(tree.sources(v)) & set(tree.sources(name))]
    return any(_stems(tree, name) & _stems(tree, value) for value in unexplained)


def _stems(tree: SourceTree, name: cst.BaseExpression) -> set[str]:
    """The first word of each string that the name is made of, here or by a caller."""
    parts = tree.sources(name)
    for binding in tree.bindings(name.value, name) if isinstance(name, cst.Name) else ():
        parts += tree.arguments(binding) if isinstance(binding, cst.Param) else []
    texts = [string.raw_value for part in parts for string in tree.find(cst.SimpleString, part)]
    texts += [string.value for part in parts for string in tree.find(cst.FormattedStringText, part)]
    return {match[0] for match in map(_STEM.match, texts) if match}


def fresh_assignment(tree: SourceTree, found: Sites, name: cst.BaseExpression) -> cst.Assign | None:
    """The one assignment that gives a variable or attribute a random or counted value, not yet in use."""
    function = tree.function(name)
    targets: list[Any]
    mentions: list[Any]
    if isinstance(name, cst.Name):
        targets, mentions = tree.bindings(name.value, name), tree.reads(name)
    elif isinstance(name, cst.Attribute):
        alike = [a for a in tree.find(cst.Attribute, function) if tree.text(a) == tree.text(name)]
        targets = [a for a in alike if isinstance(tree.parent(a), (cst.AssignTarget, cst.AugAssign))]
        mentions = [a for a in alike if targets and tree.precedes(targets[0], a)]
    else:
        return None
    if len(targets) != 1 or tree.function(targets[0]) is not function:
        return None
    assignment = tree.parent(tree.parent(targets[0]))
    if not isinstance(assignment, cst.Assign) or len(assignment.targets) != 1:
        return None
    registered = [registration.name for registration in found.registrations]
    is_used = any(tree.precedes(read, name) and read not in registered for read in mentions)
    if is_used or not tree.precedes(assignment, name):
        return None
    parts = _contributors(tree, assignment.value)
    callees = [call.func for part in parts for call in tree.find(cst.Call, part)]
    called = {n for callee in callees for n in (last_name(callee), *names.resolve(tree, callee))}
    is_counted = any(map(_COUNTING.search, called)) or any(_reads_counter(tree, part) for part in parts)
    is_new = any(map(_RANDOM.search, called)) or (is_counted and not _has_other_use(tree, name))
    return assignment if is_new else None


def _contributors(tree: SourceTree, value: cst.BaseExpression) -> list[cst.BaseExpression]:
    """`value`, and what its local variables hold and its helpers return."""
    parts = [value]
    for part in parts:
        variables = [read for read in tree.find(cst.Name, part) if tree.is_read(read)]
        more = [v for read in variables for v in tree.values(read)]
        more = [v for v in more if tree.function(v) is tree.function(part)]
        helpers = [f for call in tree.find(cst.Call, part) for f in sites.definitions(tree, call.func)]
        more += [r.value for helper in helpers for r in tree.find(cst.Return, helper) if r.value]
        parts += [new for new in more if new not in parts]
    return parts


def _reads_counter(tree: SourceTree, part: cst.BaseExpression) -> bool:
    counters = {tree.text(a.target) for a in tree.find(cst.AugAssign, tree.function(part))}
    reads: list[Any] = [*tree.find(cst.Name, part), *tree.find(cst.Attribute, part)]
    return not counters.isdisjoint(map(tree.text, reads))


def _has_other_use(tree: SourceTree, name: cst.Name | cst.Attribute) -> bool:
    """Whether the name also goes to other calls, where it may name a variable that checkpoints store."""
    reads: list[Any] = tree.reads(name) if isinstance(name, cst.Name) else []
    if isinstance(name, cst.Attribute):
        reads = [a for a in tree.find(cst.Attribute) if a.attr.value == name.attr.value]
    calls = [tree.parent(a) for read in reads for a in tree.ancestors(read) if isinstance(a, cst.Arg)]
    return any(last_name(call) not in _HARMLESS_USES for call in calls)


def _owner(
    tree: SourceTree, found: Sites, namesakes: list[Registration], value: cst.CSTNode
) -> Registration | None:
    """The last registration before `value`, if every path to `value` goes through it and keeps the name."""
    earlier = [r for r in namesakes if tree.precedes(r.callee, value)]
    if not earlier or earlier[-1].statement is None:
        return None
    guard = guards.find(tree, found, earlier[-1])
    anchor = guard.statement if guard else earlier[-1].statement
    if not (tree.precedes(anchor, value) and tree.contains(tree.block(anchor), value)):
        return None
    targets = [
        *(binding for name in tree.find(cst.Name, value) for binding in tree.bindings(name.value, name)),
        *(a for a in tree.find(cst.Attribute) if tree.assigned(a) and tree.text(a) == tree.text(value)),
    ]
    is_rebound = any(tree.precedes(anchor, t) and tree.precedes(t, value) for t in targets)
    return None if is_rebound else earlier[-1]


def _labels_an_op(tree: SourceTree, read: cst.Name) -> bool:
    parent = tree.parent(read)
    if not isinstance(parent, cst.Arg) or parent.keyword is None or parent.keyword.value != "name":
        return False
    call: Any = tree.parent(parent)
    return any(name.startswith(("tensorflow.", "tfgrad2.")) for name in names.resolve(tree, call.func))
