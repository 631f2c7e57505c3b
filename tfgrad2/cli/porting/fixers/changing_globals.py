"""TG012 and TG110: a gradient reads a global that other code changes, or that it changes itself."""

from __future__ import annotations

from typing import Any, Iterator

import libcst as cst

from tfgrad2.cli.porting import names, sites
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import SourceTree, last_name, literal

_MUTATORS = ("update", "append", "extend", "insert", "pop", "clear", "add", "remove")
_TEXT = (
    "The gradient reads `{}`, which `{}` changes. TF1 read it at each `tf.gradients`; a `tf.function` "
    "silently keeps its first value. Hold the value in a `tf.Variable`, or make a rule for each value."
)
_OWN_STATE = (
    "The gradient changes the global `{}`, and reads it. If its result depends on that, `compare` cannot "
    "prove it: hold the value still while you record and compare."
)


def run(port: Port) -> None:
    tree = port.tree
    reported = set()
    for name in port.in_rules(cst.Name):
        if not (tree.is_global(name) and tree.is_read(name)) or isinstance(tree.parent(name), cst.NameItem):
            continue
        if any(module.startswith("tensorflow") for module in names.resolve(tree, name)):
            continue
        for read, write in _changes(port, name):
            key = tree.function(name), tree.text(read)
            if key not in reported:
                reported.add(key)
                port.report(read, "TG012", Status.MANUAL, _TEXT.format(tree.text(read), _writer(tree, write)))


def note_own_state(port: Port) -> None:
    """Note each global that a gradient, or its NumPy callback, both sets and computes with."""
    tree = port.tree
    if not tree.find(cst.Global):
        return
    callbacks = [call.args[0].value for call in port.in_rules(cst.Call) if _is_callback(call)]
    for function in (*port.rule_bodies, *(f for value in callbacks for f in sites.definitions(tree, value))):
        variables = [name for name in tree.find(cst.Name, function.body) if tree.is_global(name)]
        used = {
            name.value
            for name in variables
            if tree.is_read(name)
            and not any(isinstance(a, (cst.Global, cst.Expr)) for a in tree.ancestors(name))
        }
        for name in variables:
            if name.value in used and _is_write(tree, name):
                used.remove(name.value)
                port.report(name, "TG110", Status.NOTE, _OWN_STATE.format(name.value))


def _is_callback(call: cst.Call) -> bool:
    return last_name(call) in ("py_func", "numpy_function") and bool(call.args)


def _changes(port: Port, name: cst.Name) -> Iterator[tuple[cst.CSTNode, cst.CSTNode]]:
    """What a rule reads through `name`, with each write to it that can come between two backward passes."""
    tree, path = port.tree, _path(port.tree, name)
    if _is_write(tree, path[-1]):  # The rule keeps a log or a count there.
        return
    bindings = tree.bindings(name.value, name)
    writes = [(name, binding) for binding in bindings if isinstance(binding, cst.Name)]
    for other in (_path(tree, read) for read in tree.reads(name)):
        target = other[:-1] if tree.call_of(other[-1]) else other
        if _is_write(tree, other[-1]) and all(map(_may_be_same, path[1:], target[1:])):
            writes.append((path[min(len(path), len(target)) - 1], other[-1]))
    for read, write in writes:
        if any(tree.contains(rule, write) for rule in port.rule_bodies):
            continue
        if _is_repeated(tree, write, name) or any(_overwrites(tree, write, b, name) for b in bindings):
            yield read, write


def _path(tree: SourceTree, name: cst.Name) -> list[Any]:
    """`a`, `a.b` and `a.b[0]`, for the `a` of `a.b[0]`."""
    path: list[Any] = [name]
    for parent in tree.ancestors(name):
        if not isinstance(parent, (cst.Attribute, cst.Subscript)) or parent.value is not path[-1]:
            break
        path.append(parent)
    return path


def _may_be_same(read: Any, written: Any) -> bool:
    """Whether two steps into one object, each an attribute or a subscript, may reach the same value."""
    if isinstance(read, cst.Attribute) and isinstance(written, cst.Attribute):
        return read.attr.value == written.attr.value
    if isinstance(read, cst.Attribute):  # `options.get(key)` reads items, and `options.size` does not.
        return read.attr.value in ("get", "items", "values", "keys")
    keys = [literal(getattr(n.slice[0].slice, "value", None)) for n in (read, written) if hasattr(n, "slice")]
    return len(keys) == 2 and (None in keys or keys[0] == keys[1])


def _is_write(tree: SourceTree, node: cst.CSTNode) -> bool:
    if tree.call_of(node):  # The result of `np.add(a, b)` is used, and that of `seen.add(a)` is not.
        return last_name(node) in _MUTATORS and isinstance(tree.parent(tree.parent(node)), cst.Expr)
    return getattr(tree.parent(node), "target", None) is node


def _is_repeated(tree: SourceTree, write: cst.CSTNode, read: cst.Name) -> bool:
    """Whether `write` is in a loop below the rule, or in a function that may run it more than once."""
    if tree.function(write) is None:
        loops = [a for a in tree.ancestors(write) if isinstance(a, (cst.For, cst.While))]
        return any(not tree.precedes(loop, read) for loop in loops)
    target, branches = tree.text(write), tree.find(cst.If, tree.function(write))
    if_unset = [b for b in branches if tree.text(b.test) in (f"{target} is None", f"not {target}")]
    if_set = [b for b in branches if tree.text(b.test) in (f"{target} is not None", target)]
    returns_if_set = any(tree.precedes(branch, write) and tree.find(cst.Return, branch) for branch in if_set)
    return not returns_if_set and not any(tree.contains(branch.body, write) for branch in if_unset)


def _overwrites(tree: SourceTree, write: cst.CSTNode, first: cst.CSTNode, read: cst.Name) -> bool:
    """Whether the top level sets the global again, below the rule, after code that may have used it."""
    if tree.function(write) or tree.function(first) or not tree.contains(tree.block(first), write):
        return False
    return any(
        tree.function(call) is None and all(tree.precedes(node, call) for node in (first, read))
        for call in tree.find(cst.Call)
        if tree.precedes(call, write)
    )


def _writer(tree: SourceTree, write: cst.CSTNode) -> str:
    function = tree.function(write)
    if isinstance(function, cst.FunctionDef):
        return f"{function.name.value}()"
    statement = next(
        a for a in tree.ancestors(write) if isinstance(a, (cst.BaseSmallStatement, cst.BaseStatement))
    )
    return (
        f"for {tree.text(write)}"
        if isinstance(statement, cst.For)
        else tree.text(statement).rstrip("; ")[:60]
    )
