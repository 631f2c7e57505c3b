"""TG005 and TG006: every use of TensorFlow's private gradient tables that is not a removable guard."""

from __future__ import annotations

import libcst as cst

from tfgrad2.cli.porting import guards, names, sites
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import SourceTree, last_name, literal

_WRITERS = ("register", "pop", "popitem", "update", "clear", "setdefault", "__setitem__", "__delitem__")
_PEEK = (
    "This reads TensorFlow's private gradient registry, which does not hold tfgrad2's overrides. "
    "In a rule, `op.default_gradient(*dys)` gives the op's own gradient."
)
_SWAP = (
    "This changes TensorFlow's private gradient tables. Under TF2 the change misses functions that are "
    "already traced, and sticks to those traced meanwhile. Use `tfgrad2.override_gradients`."
)


def run(port: Port) -> None:
    tree = port.tree
    compiled = [r for r in port.sites.registrations if sites.is_for_compiled_op(tree, port.sites, r)]
    allowed_peeks = [guard.peek for guard in (guards.find(tree, port.sites, r) for r in compiled) if guard]
    for reference in names.references(tree, *guards.REGISTRY):
        if not names.is_alias(tree, reference):
            for use in _uses(tree, reference, []):
                if port.edits.is_dropped(use) or any(
                    peek and tree.contains(peek, use) for peek in allowed_peeks
                ):
                    continue
                swaps = _is_written(tree, use)
                port.report(use, "TG006" if swaps else "TG005", Status.MANUAL, _SWAP if swaps else _PEEK)
    for node in tree.find(cst.Attribute):
        is_private_map = node.attr.value == "_gradient_override_map" and last_name(node.value) != "self"
        if is_private_map and not tree.call_of(node) and _is_written(tree, _whole(tree, node)):
            port.report(node, "TG006", Status.MANUAL, _SWAP)
    for string in tree.find(cst.SimpleString):
        user = tree.parent(tree.parent(string))
        is_set = last_name(user) == "_set_attr" or isinstance(user, cst.SubscriptElement)
        if literal(string) == "_gradient_op_type" and is_set:
            port.report(string, "TG006", Status.MANUAL, _SWAP)


def _uses(tree: SourceTree, node: cst.CSTNode, seen: list[cst.CSTNode]) -> list[cst.CSTNode]:
    """The expressions that use the registry through `node`, with variables that alias a table followed."""
    whole = _whole(tree, node)
    parent = tree.parent(whole)
    is_table = isinstance(whole, (cst.Name, cst.Attribute)) or last_name(whole) in guards.LISTINGS
    if isinstance(parent, cst.Assign) and is_table and whole not in seen:
        target = parent.targets[0].target
        if isinstance(target, cst.Name):
            return [use for read in tree.reads(target) for use in _uses(tree, read, [*seen, whole])]
    return [whole]


def _whole(tree: SourceTree, node: cst.CSTNode) -> cst.CSTNode:
    """The longest chain of attributes, subscripts and calls that starts with `node`."""
    while True:
        parent = tree.parent(node)
        if not (isinstance(parent, (cst.Attribute, cst.Subscript)) or tree.call_of(node)):
            return node
        node = parent


def _is_written(tree: SourceTree, use: cst.CSTNode) -> bool:
    is_target = isinstance(tree.parent(use), (cst.AssignTarget, cst.Del))
    return is_target or (isinstance(use, cst.Call) and last_name(use) in _WRITERS)
