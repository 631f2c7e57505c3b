"""Follow a gradient's name from its registration to the maps that use it."""

from __future__ import annotations

import re
from typing import Any

import libcst as cst

from tfgrad2.migrate import guards, sites
from tfgrad2.migrate.program import Program, literal
from tfgrad2.migrate.sites import Registration, Scope, Sites

_FRESH = re.compile(r"random|rand(int|range)|uuid|unique_name|^(time|now|next)$|token_|get_uid")


def is_fixed(program: Program, name: cst.BaseExpression) -> bool:
    """Whether the name is a literal, which any file could map to."""
    bindings = program.bindings(name.value, name) if isinstance(name, cst.Name) else []
    is_extended = any(isinstance(program.parent(binding), cst.AugAssign) for binding in bindings)
    return not is_extended and all(literal(source) is not None for source in program.sources(name))


def comes_late(program: Program, found: Sites, registration: Registration) -> bool:
    """Whether a scope in the same function uses the name before anything has registered it."""
    name = registration.name
    if name is None:
        return False
    own, function = sites.labels(program, name), program.function(name)
    scopes = [
        scope
        for scope in found.scopes
        if program.precedes(scope.callee, name) and program.function(scope.callee) is function
        if any(own & sites.labels(program, value) for _, value in scope.entries)
    ]
    return any(
        not any(
            r.name and program.precedes(r.name, scope.callee) and own & sites.labels(program, r.name)
            for r in found.registrations
        )
        for scope in scopes
    )


def only_uses(
    program: Program, found: Sites, registration: Registration
) -> list[tuple[Scope, cst.BaseExpression]]:
    """The entries of maps that name this registration, provided that nothing else can need the name."""
    name: Any = registration.name
    variables = [n for n in program.find(cst.Name, name) if program.is_read(n)]

    def is_name(node: cst.CSTNode) -> bool:
        return program.text(node) == program.text(name) and all(
            program.bindings(v.value, v) == program.bindings(v.value, node) for v in variables
        )

    rivals = [r for r in found.registrations if r.name is not None and is_name(r.name)]
    uses = [(scope, value) for scope in found.scopes for _, value in scope.entries if is_name(value)]
    owners = [_owner(program, found, rivals, value) if scope.private else None for scope, value in uses]
    if None in owners:
        return []
    accounted = [*(r.name for r in rivals), *(value for _, value in uses)]
    peeks = [guard.peek for guard in (guards.find(program, found, r) for r in rivals) if guard and guard.peek]
    if isinstance(name, cst.Name):
        others = [read for read in program.reads(name) if read not in accounted]
        if not all(_labels_an_op(program, r) or any(program.contains(p, r) for p in peeks) for r in others):
            return []
    elif isinstance(name, cst.Attribute):  # `self.name` here may be `layer.name` in another function.
        values = (value for scope in found.scopes for _, value in scope.entries if value not in accounted)
        if any(isinstance(v, cst.Attribute) and v.attr.value == name.attr.value for v in values):
            return []
    return [use for use, owner in zip(uses, owners) if owner is registration]


def fresh_assignment(program: Program, found: Sites, name: cst.Name) -> cst.Assign | None:
    """The one assignment of a local variable with a random or counted value that is not yet in use."""
    bindings = program.bindings(name.value, name)
    if len(bindings) != 1 or program.function(bindings[0]) is not program.function(name):
        return None
    assignment = program.parent(program.parent(bindings[0]))
    if not isinstance(assignment, cst.Assign) or len(assignment.targets) != 1:
        return None
    registered = [registration.name for registration in found.registrations]
    if any(program.precedes(read, name) and read not in registered for read in program.reads(name)):
        return None
    counters = {program.text(a.target) for a in program.find(cst.AugAssign, program.function(name))}
    parts = [*program.find(cst.Name, assignment.value), *program.find(cst.Attribute, assignment.value)]
    return (
        assignment
        if any(_FRESH.search(text) or text in counters for text in map(program.text, parts))
        else None
    )


def _owner(
    program: Program, found: Sites, rivals: list[Registration], value: cst.CSTNode
) -> Registration | None:
    """The last registration before `value`, if every path to `value` goes through it and keeps the name."""
    earlier = [r for r in rivals if program.precedes(r.callee, value)]
    if not earlier or earlier[-1].statement is None:
        return None
    guard = guards.find(program, found, earlier[-1])
    anchor = guard.statement if guard else earlier[-1].statement
    if not (program.precedes(anchor, value) and program.contains(program.block(anchor), value)):
        return None
    targets = [
        *(
            binding
            for name in program.find(cst.Name, value)
            for binding in program.bindings(name.value, name)
        ),
        *(
            a
            for a in program.find(cst.Attribute)
            if program.assigned(a) and program.text(a) == program.text(value)
        ),
    ]
    is_rebound = any(program.precedes(anchor, t) and program.precedes(t, value) for t in targets)
    return None if is_rebound else earlier[-1]


def _labels_an_op(program: Program, read: cst.Name) -> bool:
    parent = program.parent(read)
    return isinstance(parent, cst.Arg) and parent.keyword is not None and parent.keyword.value == "name"
