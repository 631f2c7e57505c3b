"""TG004: a registration that runs at every call, or that a look in the registry keeps from doing so.

The port depends on where the name goes:
- only into maps that follow it: the maps get the function, and the name is no longer needed;
- elsewhere, and it is new at each call: `register_to_random_name`, whose entry goes with the name;
- otherwise `compat.RegisterGradient`, which replaces its own earlier entry.
"""

from __future__ import annotations

from typing import Any, Callable

import libcst as cst

from tfgrad2.migrate import guards, name_flow, names, sites
from tfgrad2.migrate.edits import lost_comments
from tfgrad2.migrate.findings import Status
from tfgrad2.migrate.program import Program
from tfgrad2.migrate.rules import Port
from tfgrad2.migrate.sites import Registration

_TEXT = (
    "This registers a gradient at every call. A tape calls it at every step, so a fixed name fails with "
    '"Registering two gradient with name", and new names pile up.'
)
_PEEK = "This looks in TensorFlow's private registry to register once, so later steps keep the first closure."


def run(port: Port) -> None:
    program = port.program
    for registration in port.sites.registrations:
        callee = registration.callee
        guard = guards.find(program, port.sites, registration)
        peek = guard and guard.peek
        if registration.ported or not (peek or program.function(callee)):
            continue
        if sites.is_for_compiled_op(program, port.sites, registration):
            continue
        if peek and program.is_ignored(peek, "TG005"):
            continue
        if callee in port.held or name_flow.comes_late(program, port.sites, registration):
            # A scope reads its names as it opens, so a late one would get the previous step's closure.
            why = "" if callee in port.held else " Move it above the scope that names it."
            if not peek:
                port.report(callee, "TG004", Status.MANUAL, _TEXT + why)
        elif not program.is_ignored(callee, "TG004"):
            code, text = ("TG005", _PEEK) if peek else ("TG004", _TEXT)
            port.report(peek or callee, code, Status.FIXABLE, text)
            _rewrite(port, registration, guard)


def _rewrite(port: Port, registration: Registration, guard: guards.Guard | None) -> None:
    program, edits, name = port.program, port.edits, registration.name
    is_computed = name is not None and not name_flow.is_fixed(program, name)
    is_local = program.function(registration.callee) is not None
    can_go = is_computed and is_local and registration.statement is not None
    uses = name_flow.only_uses(program, port.sites, registration) if can_go else []
    fresh = can_go and isinstance(name, cst.Name) and name_flow.fresh_assignment(program, port.sites, name)
    if guard is not None and not fresh:
        _note_first_closure(port, registration)
    if uses and not any(scope.callee in port.held for scope, _ in uses):
        _hand_to_maps(port, registration, list(dict.fromkeys(value for _, value in uses)))
    elif fresh and isinstance(name, cst.Name):
        callee = edits.compat("register_to_random_name", registration.callee)
        _bind(port, registration, name.value, lambda gradient: cst.Call(callee, [cst.Arg(gradient)]))
        if program.block(fresh) is program.block(name):
            edits.remove(fresh)
    else:
        edits.replace(registration.callee, edits.compat("RegisterGradient", registration.callee))
        if is_computed:
            text = (
                "Each distinct name stays registered. If every step makes one, put the function in the map."
            )
            port.report(registration.callee, "TG104", Status.NOTE, text)
        if guard is not None and guard.peek is None:
            return
    if guard is not None:
        guards.remove(edits, guard)


def _hand_to_maps(port: Port, registration: Registration, values: list[cst.BaseExpression]) -> None:
    program, gradient = port.program, registration.gradient
    variable = gradient.name if isinstance(gradient, cst.FunctionDef) else gradient
    if isinstance(variable, cst.Name) and _keeps_its_value(program, variable, registration, values):
        _bind(port, registration, None, lambda gradient: gradient)
    else:
        variable = port.edits.variable("gradient")
        _bind(port, registration, variable.value, lambda gradient: gradient)
    for value in values:
        port.edits.replace(value, variable)


def _keeps_its_value(
    program: Program, variable: cst.Name, registration: Registration, values: list[cst.BaseExpression]
) -> bool:
    statement: Any = registration.statement
    bindings = program.bindings(variable.value, statement)
    rebound = any(program.function(b) is not None and program.precedes(statement, b) for b in bindings)
    deleted = any(isinstance(a, cst.Del) for read in program.reads(variable) for a in program.ancestors(read))
    return not (rebound or deleted) and all(program.bindings(variable.value, v) == bindings for v in values)


def _bind(port: Port, registration: Registration, target: str | None, wrap: Callable[[Any], Any]) -> None:
    """Take the registration away, and leave `target = wrap(gradient)` in its place."""
    edits = port.edits
    statement: Any = registration.statement
    edits.dropped.append(port.program.parent(registration.callee))

    def assignment(gradient: Any) -> list[cst.Assign]:
        return [cst.Assign([cst.AssignTarget(cst.Name(target))], wrap(gradient))] if target else []

    def undecorate(function: Any) -> cst.FunctionDef:
        first, *rest = function.decorators
        comments = lost_comments([first], [])
        if rest:
            return function.with_changes(decorators=rest, leading_lines=[*function.leading_lines, *comments])
        lines = [*function.leading_lines, *comments, *function.lines_after_decorators]
        return function.with_changes(decorators=[], leading_lines=lines, lines_after_decorators=[])

    def bare(call: cst.Call) -> cst.BaseExpression:
        value = call.args[0].value
        wraps = "\n" in port.program.module.code_for_node(value) and not value.lpar
        return value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]) if wraps else value

    if isinstance(statement, cst.FunctionDef):
        edits.change(statement, undecorate)
        after = [cst.SimpleStatementLine([line]) for line in assignment(cst.Name(statement.name.value))]
        edits.splice(statement, lambda function: [function, *after])
    else:
        edits.splice(statement, lambda old: assignment(bare(old.value)))


def _note_first_closure(port: Port, registration: Registration) -> None:
    """A guard made every call use the first closure. That matters if the name does not tell them apart."""
    program, function = port.program, port.program.function(registration.callee)
    name: Any = registration.name
    gradient: Any = registration.gradient
    if function is None:
        return
    in_name = {n.value for source in program.sources(name) for n in program.find(cst.Name, source)}
    closures = [f for f in sites.definitions(program, gradient) if program.contains(function, f)]
    captured = {
        read.value
        for node in [closure.body for closure in closures] or [gradient]
        for read in program.find(cst.Name, node)
        if program.is_read(read) and read.value not in in_name and not names.resolve(program, read)
        for binding in program.bindings(read.value, read)
        if program.contains(function, binding) and not any(program.contains(c, binding) for c in closures)
    }
    if captured:
        port.report(
            registration.callee,
            "TG102",
            Status.NOTE,
            "Change of behaviour: TF1 kept the gradient of the first call, with its "
            f"`{'`, `'.join(sorted(captured))}`. Now each call uses its own.",
        )
