"""Make a ported module importable: import `tfgrad2`, and stop asking TensorFlow 2 for names that it lacks."""

from __future__ import annotations

import re
from typing import Any

import libcst as cst

from tfgrad2.cli.porting import names
from tfgrad2.cli.porting.edits import compat_v1
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.notebook import MARK
from tfgrad2.cli.porting.tree import SourceTree, last_name

_TF1_ONLY = ("get_default_graph", "py_func")
_IMPORT = cst.Import([cst.ImportAlias(cst.Name("tfgrad2"))])


def run(port: Port) -> None:
    if not port.tf1:
        _keep_tf1_names(port)
    if port.edits.uses_compat and not _import_lazily(port):
        _import_at_the_top(port)


def _keep_tf1_names(port: Port) -> None:
    tree = port.tree
    for node in names.references(tree, "tensorflow.get_default_graph"):
        is_tf1_spelling = set(names.spellings(tree, node)) == {"tensorflow.get_default_graph"}
        if isinstance(node, cst.Attribute) and is_tf1_spelling and not port.edits.is_dropped(node):
            port.edits.change(node, lambda old: old.with_changes(value=compat_v1(old.value)))
    for statement in tree.find(cst.ImportFrom):
        if statement.module and not statement.relative and tree.text(statement.module) == "tensorflow":
            _move_tf1_names(port, statement)


def _move_tf1_names(port: Port, statement: Any) -> None:
    aliases = [] if isinstance(statement.names, cst.ImportStar) else statement.names
    old = [alias for alias in aliases if alias.evaluated_name in _TF1_ONLY]
    if not old:
        return

    def is_needed(alias: cst.ImportAlias) -> bool:
        variable: Any = alias.asname.name if alias.asname else alias.name
        return port.is_shared(variable.value) or not all(
            map(port.edits.is_dropped, port.tree.reads(variable))
        )

    moved = [alias.with_changes(comma=cst.MaybeSentinel.DEFAULT) for alias in old if is_needed(alias)]

    new = [cst.ImportFrom(compat_v1(cst.Name("tensorflow")), moved)] if moved else []
    line = port.tree.parent(statement)
    if new and isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
        own_line, new = cst.SimpleStatementLine(new), []
        port.edits.splice(line, lambda node: [node, own_line])

    def split(node: Any) -> list[cst.ImportFrom]:
        kept = [alias for alias in node.names if alias.evaluated_name not in _TF1_ONLY]
        if kept:
            kept[-1] = kept[-1].with_changes(comma=node.names[-1].comma)
        return [node.with_changes(names=kept), *new] if kept else new

    port.edits.splice(statement, split)


def _import_lazily(port: Port) -> bool:
    """Import tfgrad2 as late as the module imports TensorFlow. False if that cannot be done."""
    tree = port.tree
    loads = [line for line in tree.find(cst.SimpleStatementLine) if _loads_tensorflow(port, line)]
    if not any(_is_lazy(tree, line) for line in loads) and not _calls_a_loader(tree):
        return False
    if any(not _is_lazy(tree, line) and _is_import(line.body[0]) for line in loads):
        return False
    places = [_place(tree, loads, use) for use in port.edits.uses_compat if not _has_tfgrad2(tree, use)]
    if any(place is None or (place in loads and tree.block(place) is tree.module) for place in places):
        return False
    functions = [place for place in places if isinstance(place, cst.FunctionDef)]
    for place in filter(None, dict.fromkeys(places)):
        if any(function in tree.ancestors(place) for function in functions):
            continue
        if isinstance(place, cst.FunctionDef):
            port.edits.change(place, _import_first)
        else:
            port.edits.splice(place, lambda line: [line, cst.SimpleStatementLine([_IMPORT])])
    return True


def _loads_tensorflow(port: Port, line: cst.SimpleStatementLine) -> bool:
    statement = line.body[0]
    if _is_import(statement):
        return bool(
            re.match(r"(from|import) (.*, )?(tensorflow|keras|tfgrad2\.tf1)\b", port.tree.text(statement))
        )
    if not isinstance(statement, cst.Assign) or port.edits.is_dropped(statement):
        return False
    # The result of an unknown call is TensorFlow only by the name that it is given.
    loaded = (
        statement.targets[0].target if last_name(statement.targets[0].target) == "tf" else statement.value
    )
    is_reset = last_name(statement.value) == "None"
    return not is_reset and names.is_tensorflow(names.spellings(port.tree, loaded))


def _is_lazy(tree: SourceTree, line: cst.SimpleStatementLine) -> bool:
    """Whether the module can be imported without the TensorFlow that `line` loads."""
    if tree.function(line) is not None:
        return True
    for owner in tree.ancestors(line):
        if isinstance(owner, cst.If) and last_name(owner.test) == "TYPE_CHECKING":
            return True
        if isinstance(owner, cst.Try) and tree.contains(owner.body, line) and owner.handlers:
            keeps_requiring = (cst.Raise, cst.Import, cst.ImportFrom)
            return not any(tree.find(kind, handler) for handler in owner.handlers for kind in keeps_requiring)
    return False


def _calls_a_loader(tree: SourceTree) -> bool:
    return any(names.is_tensorflow(names.spellings(tree, call)) for call in tree.find(cst.Call))


def _has_tfgrad2(tree: SourceTree, use: cst.CSTNode) -> bool:
    bindings = tree.bindings("tfgrad2", use)
    return any(tree.precedes(b, use) and tree.contains(tree.block(b), use) for b in bindings)


def _place(tree: SourceTree, loads: list[cst.SimpleStatementLine], use: cst.CSTNode) -> cst.CSTNode | None:
    """The line that the import should follow, or else the function that it should start."""
    functions = (a for a in tree.ancestors(use) if isinstance(a, cst.FunctionDef))
    function = next((f for f in functions if tree.contains(f.body, use)), None)
    before = [line for line in loads if tree.precedes(line, use) and tree.contains(tree.block(line), use)]
    before = [line for line in before if function is None or tree.function(line) is not None]
    return [line for line in before if tree.block(line) is tree.block(before[0])][-1] if before else function


def _import_first(function: Any) -> cst.FunctionDef:
    body = list(function.body.body)
    is_one_line = isinstance(function.body, cst.SimpleStatementSuite)
    statement = _IMPORT if is_one_line else cst.SimpleStatementLine([_IMPORT])
    body.insert(int(function.get_docstring() is not None), statement)
    return function.with_changes(body=function.body.with_changes(body=body))


def _import_at_the_top(port: Port) -> None:
    """Import tfgrad2 after TensorFlow if that comes early enough, else before any code."""
    tree = port.tree
    early: list[Any] = [
        s for s in tree.module.body if all(tree.precedes(s, u) for u in port.edits.uses_compat)
    ]
    if any(binding for s in early for binding in tree.bindings("tfgrad2", s) if tree.contains(s, binding)):
        return
    line = cst.SimpleStatementLine([_IMPORT])
    imports = [s for s in early if isinstance(s, cst.SimpleStatementLine) and _is_import(s.body[0])]
    anchors = [
        s
        for s in imports
        if re.search(r"tensorflow|tfgrad2\.tf1(?!\.standalone_keras)", tree.text(s.body[0]))
    ]
    if not anchors:
        for statement in early:
            text = tree.text(statement.body[0]) if isinstance(statement, cst.SimpleStatementLine) else ""
            is_docstring = statement is early[0] and tree.module.get_docstring() is not None
            if not (statement in imports or is_docstring or text.startswith(MARK)):
                break
            anchors.append(statement)
    else:
        following = early[early.index(anchors[0]) :]
        run_length = next((i for i, s in enumerate(following) if s not in imports), len(following))
        anchors = [s for s in following[:run_length] if s in anchors]
    if anchors:
        port.edits.splice(anchors[-1], lambda node: [node, line])
    else:
        port.edits.change(tree.module, lambda module: module.with_changes(body=[line, *module.body]))


def _is_import(statement: cst.CSTNode) -> bool:
    return isinstance(statement, (cst.Import, cst.ImportFrom))
