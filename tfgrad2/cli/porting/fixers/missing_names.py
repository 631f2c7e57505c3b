"""TG014, with `--tf1`: names of TF 1.15 and its Keras that `tfgrad2.tf1` does not have on TF2."""

from __future__ import annotations

from typing import Any, Iterable

import libcst as cst

from tfgrad2._base.tf1_names import why_missing
from tfgrad2.cli.porting import names
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import SourceTree, last_name

_FALLBACK_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError"}


def run(port: Port) -> None:
    tree = port.tree
    for statement in names.import_statements(tree):
        for node, name in names.imports(statement):
            _report(port, node, [name])
    for attribute in tree.find(cst.Attribute):
        parent = tree.parent(attribute)
        if isinstance(parent, cst.Attribute) or not names.is_loaded(tree, attribute):
            continue
        root: Any = attribute
        while isinstance(root, cst.Attribute):
            root = root.value
        # An unbound name may come from any star import. A variable is reported where it is set.
        is_unbound = isinstance(root, cst.Name) and root.value != "tf" and not tree.bindings(root.value, root)
        if not (is_unbound or _reason(names.resolve(tree, root)) or port.edits.is_changed(attribute)):
            _report(port, attribute, names.resolve(tree, attribute))


def _report(port: Port, node: cst.CSTNode, candidates: Iterable[str]) -> None:
    reason = _reason(candidates)
    if reason and not _has_fallback(port.tree, node):
        port.report(node, "TG014", Status.MANUAL, reason)


def _reason(candidates: Iterable[str]) -> str | None:
    """Why the name is missing, if all that it may stand for is."""
    reasons = [why_missing(name) for name in sorted(candidates)]
    return reasons[0] if reasons and all(reasons) else None


def _has_fallback(tree: SourceTree, node: cst.CSTNode) -> bool:
    """Whether a `try` around `node` is there to catch the error of a missing name."""
    for statement in tree.ancestors(node):
        if isinstance(statement, cst.Try) and tree.contains(statement.body, node):
            if tree.function(statement) is not tree.function(node):
                return False
            for handler in statement.handlers:
                caught = set(map(last_name, tree.find(cst.Name, handler.type))) if handler.type else set()
                catches_all = not caught or "Exception" in caught
                is_for_names = caught & _FALLBACK_ERRORS or (
                    catches_all and not tree.find(cst.Call, statement.body)
                )
                if is_for_names and not tree.find(cst.Raise, handler):
                    return True
    return False
