"""TG004: a gradient is registered inside a function, or under a guard that reads the registry (TG005).

The port depends on where the name goes:
- only into maps that follow it: the maps get the function, and the name is no longer needed;
- elsewhere, and it is new at each call: `register_to_random_name`, whose entry goes with the name;
- otherwise `compat.RegisterGradient`, which replaces its own earlier entry.
"""

from __future__ import annotations

from typing import Any, Callable

import libcst as cst

from tfgrad2.cli.porting import guards, name_flow, names, sites
from tfgrad2.cli.porting.edits import lost_comments
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.sites import OverrideSite, Registration
from tfgrad2.cli.porting.tree import SourceTree, last_name

_TEXT = (
    "This registers a gradient at every call. A tape calls it at every step, so a fixed name fails with "
    '"Registering two gradient with name", and new names pile up.'
)
_PEEK = "This looks in TensorFlow's private registry to register once, so later steps keep the first closure."
_PILES_UP = "Each distinct name stays registered. If every step makes one, put the function in the map."


def run(port: Port) -> None:
    tree = port.tree
    for registration in port.sites.registrations:
        callee = registration.callee
        guard = guards.find(tree, port.sites, registration)
        peek = guard and guard.peek
        if registration.ported or not (peek or tree.function(callee)):
            continue
        if sites.is_for_compiled_op(tree, port.sites, registration):
            continue
        if peek and tree.is_ignored(peek, "TG005"):
            continue
        if callee in port.held or _gets_a_stale_closure(port, registration):
            why = "" if callee in port.held else " Move it above the scope that names it."
            if not peek:
                port.report(callee, "TG004", Status.MANUAL, _TEXT + why)
        elif not tree.is_ignored(callee, "TG004"):
            code, text = ("TG005", _PEEK) if peek else ("TG004", _TEXT)
            port.report(peek or callee, code, Status.FIXABLE, text)
            _rewrite(port, registration, guard)


def _gets_a_stale_closure(port: Port, registration: Registration) -> bool:
    """Whether a closure is registered after its scope opens, which would then get the last step's."""
    tree = port.tree
    if registration.name is None or not name_flow.comes_late(tree, port.sites, registration):
        return False
    return not sites.is_fixed(tree, registration.name) or bool(_captured(tree, registration))


def _rewrite(port: Port, registration: Registration, guard: guards.Guard | None) -> None:
    tree, edits, callee = port.tree, port.edits, registration.callee
    name: Any = registration.name
    is_computed = name is not None and not sites.is_fixed(tree, name)
    can_go = is_computed and tree.function(callee) is not None and registration.statement is not None
    can_go = can_go and not name_flow.is_spelled_again(tree, port.sites, registration)
    uses = name_flow.only_uses(tree, port.sites, registration) if can_go else []
    fresh = name_flow.fresh_assignment(tree, port.sites, name) if can_go else None
    if uses and all(_takes_the_function(port, scope, registration) for scope, _ in uses):
        _hand_to_maps(port, registration, list(dict.fromkeys(value for _, value in uses)))
    elif fresh:
        register = edits.compat("register_to_random_name", callee)
        _bind(port, registration, name, lambda gradient: cst.Call(register, [cst.Arg(gradient)]))
        if tree.block(fresh) is tree.block(name):
            edits.remove(fresh)
    else:
        edits.replace(callee, edits.compat("RegisterGradient", callee))
        if is_computed:
            port.report(callee, "TG104", Status.NOTE, _PILES_UP)
        guard = guard if guard and guard.peek else None
    _note_closure(port, registration, unguarded=guard is not None, can_collide=not fresh)
    if guard is not None:
        guards.remove(edits, guard)


def _takes_the_function(port: Port, scope: OverrideSite, registration: Registration) -> bool:
    """Whether the map can hold the function itself. None would mean the op's own gradient there, not none."""
    tree, gradient = port.tree, registration.gradient
    if scope.callee in port.held:
        return False
    if not isinstance(gradient, cst.BaseExpression) or all(k in sites.CALLBACK_OPS for k, _ in scope.entries):
        return True
    values: list[Any] = tree.sources(gradient)
    for binding in tree.bindings(gradient.value, gradient) if isinstance(gradient, cst.Name) else ():
        values += [binding.default, *tree.arguments(binding)] if isinstance(binding, cst.Param) else []
    return "None" not in map(last_name, values)


def _hand_to_maps(port: Port, registration: Registration, values: list[cst.BaseExpression]) -> None:
    tree, gradient = port.tree, registration.gradient
    variable = gradient.name if isinstance(gradient, cst.FunctionDef) else gradient
    if isinstance(variable, cst.Name) and _keeps_its_value(tree, variable, registration, values):
        _bind(port, registration, None, lambda gradient: gradient)
    else:
        variable = port.edits.variable("gradient")
        _bind(port, registration, variable, lambda gradient: gradient)
    for value in values:
        port.edits.replace(value, variable)


def _keeps_its_value(
    tree: SourceTree, variable: cst.Name, registration: Registration, values: list[cst.BaseExpression]
) -> bool:
    statement: Any = registration.statement
    bindings = tree.bindings(variable.value, statement)
    rebound = any(tree.function(b) is not None and tree.precedes(statement, b) for b in bindings)
    deleted = any(isinstance(a, cst.Del) for read in tree.reads(variable) for a in tree.ancestors(read))
    return not (rebound or deleted) and all(tree.bindings(variable.value, v) == bindings for v in values)


def _bind(port: Port, registration: Registration, target: Any, wrap: Callable[[Any], Any]) -> None:
    """Take the registration away, and leave `target = wrap(gradient)` in its place."""
    edits = port.edits
    statement: Any = registration.statement
    edits.dropped.append(port.tree.parent(registration.callee))

    def assignment(gradient: Any) -> list[cst.Assign]:
        return [cst.Assign([cst.AssignTarget(target.deep_clone())], wrap(gradient))] if target else []

    def undecorate(function: Any) -> cst.FunctionDef:
        first, *rest = function.decorators
        comments = lost_comments([first], [])
        if rest:
            return function.with_changes(decorators=rest, leading_lines=[*function.leading_lines, *comments])
        lines = [*function.leading_lines, *comments, *function.lines_after_decorators]
        return function.with_changes(decorators=[], leading_lines=lines, lines_after_decorators=[])

    def bare(call: cst.Call) -> cst.BaseExpression:
        value = call.args[0].value
        wraps = "\n" in port.tree.module.code_for_node(value) and not value.lpar
        return value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]) if wraps else value

    if isinstance(statement, cst.FunctionDef):
        edits.change(statement, undecorate)
        after = [cst.SimpleStatementLine([line]) for line in assignment(cst.Name(statement.name.value))]
        edits.splice(statement, lambda function: [function, *after])
    else:
        edits.splice(statement, lambda old: assignment(bare(old.value)))


def _note_closure(port: Port, registration: Registration, unguarded: bool, can_collide: bool) -> None:
    """Where only the first call registered, say whether later calls now use their own values."""
    tree, callee = port.tree, registration.callee
    variables = "`, `".join(_captured(tree, registration))
    if not variables:
        return
    if not unguarded and _runs_once(tree, callee):
        text = (
            f"Only the first call registers, so every later step uses that call's `{variables}`. "
            "If that changes from step to step, remove the condition."
        )
        port.report(callee, "TG107", Status.NOTE, text)
    elif can_collide and (unguarded or _is_caught(tree, callee)):
        text = (
            f"Change of behaviour: TF1 kept the gradient of the first call, with its `{variables}`. "
            "Now each call replaces it, and a scope gets the latest."
        )
        port.report(callee, "TG102", Status.NOTE, text)


def _captured(tree: SourceTree, registration: Registration) -> list[str]:
    """The local variables that the gradient closes over, except those that are part of its name."""
    function = tree.function(registration.callee)
    if function is None or registration.name is None or registration.gradient is None:
        return []
    in_name = {n.value for part in tree.sources(registration.name) for n in tree.find(cst.Name, part)}
    closures = [f for f in sites.definitions(tree, registration.gradient) if tree.function(f)]
    parts: list[cst.CSTNode] = [part for closure in closures for part in (closure.params, closure.body)]
    variables = {
        read.value
        for node in parts or [registration.gradient]
        for read in tree.find(cst.Name, node)
        if tree.is_read(read) and read.value not in in_name and not names.resolve(tree, read)
        for binding in tree.bindings(read.value, read)
        if _is_per_call(tree, binding) and not any(tree.contains(c, binding) for c in closures)
    }
    return sorted(variables)


def _is_per_call(tree: SourceTree, binding: cst.CSTNode) -> bool:
    return isinstance(binding, cst.Param) or tree.function(binding) is not None


def _is_caught(tree: SourceTree, node: cst.CSTNode) -> bool:
    """Whether a `try` in the same function swallows the error of registering a name twice."""
    return any(
        tree.contains(statement.body, node)
        and tree.function(statement) is tree.function(node)
        and any(not tree.find(cst.Raise, handler) for handler in statement.handlers)
        for statement in tree.ancestors(node)
        if isinstance(statement, cst.Try)
    )


def _runs_once(tree: SourceTree, node: cst.CSTNode) -> bool:
    """Whether `node` is guarded by a test of the registry, or of a flag that its function then sets."""
    function = tree.function(node)
    declared = {item.name.value for item in tree.find(cst.NameItem, function)}  # global, nonlocal
    targets = [target.target for target in tree.find(cst.AssignTarget, function)]
    changed: list[Any] = [t for t in targets if not isinstance(t, cst.Name) or t.value in declared]
    changed += [c.func for c in tree.find(cst.Call, function) if last_name(c) in ("add", "append")]
    for branch in tree.find(cst.If, function):
        returns = tree.precedes(branch, node) and tree.find(cst.Return, branch)
        if returns or tree.contains(branch, node):
            later = [target for target in changed if tree.precedes(branch.test, target)]
            flags = {tree.text(n) for target in later for n in (target, _container(tree, target))}
            tested = [*tree.find(cst.Name, branch.test), *tree.find(cst.Attribute, branch.test)]
            if any(text in flags or "regist" in text.lower() for text in map(tree.text, tested)):
                return True
    return False


def _container(tree: SourceTree, target: Any) -> Any:
    """The `seen` of `seen[name] = ...` and of `seen.add(name)`."""
    return target.value if isinstance(target, cst.Subscript) or tree.call_of(target) else target
