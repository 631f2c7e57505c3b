"""TG010: `tf.where` in a gradient, where a vector condition picked rows in TF1 and picks columns in TF2."""

from __future__ import annotations

import re
from typing import Any, Iterator

import libcst as cst

from tfgrad2.cli.porting import names, sites
from tfgrad2.cli.porting.edits import compat_v1
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import SourceTree, argument, last_name, parameter_position

_TEXT = (
    "With a vector as its condition, `{}` picked rows in TF1, and silently picks columns in TF2. "
    "`tf.compat.v1.where` keeps the meaning."
)
_ELEMENTWISE = re.compile(
    r"abs|sign|square|cast|(not_)?equal|(greater|less)(_equal)?|logical_\w+|is_(nan|inf|finite)"
)


def run(port: Port) -> None:
    tree = port.tree
    calls = port.in_rules(cst.Call)
    calls = [call for call in calls if set(names.spellings(tree, call.func)) == {"tensorflow.where"}]
    for call in calls:
        condition, *branches = (argument(call, i, name) for i, name in enumerate(("condition", "x", "y")))
        if not any(arg.star for arg in call.args):
            if condition is None or None in branches or _needs_broadcasting(tree, condition, branches):
                continue
            # Code that may be right under TF2 as it stands is disturbed only where the meanings can differ.
            if _may_be_tf2(port) and any(_is_full_size(tree, part) for part in _operands(tree, condition)):
                continue
        text = _TEXT.format(tree.text(call.func))
        if isinstance(call.func, cst.Attribute):
            if port.report(call, "TG010", Status.FIXABLE, text):
                port.edits.change(call.func, lambda old: old.with_changes(value=compat_v1(old.value)))
        else:
            _port_bare_name(port, call, text)


def _port_bare_name(port: Port, call: cst.Call, text: str) -> None:
    """Port the `where` of `from tensorflow import where`, if the module has a name for TensorFlow."""
    module = names.tensorflow_at(port.tree, call)
    if port.report(call, "TG010", Status.FIXABLE if module else Status.MANUAL, text) and module:
        port.edits.change(call.func, lambda _: cst.Attribute(compat_v1(module), cst.Name("where")))


def _may_be_tf2(port: Port) -> bool:
    """Whether the module is ported already, or holds nothing but the gradients of compiled ops."""
    tree, found = port.tree, port.sites
    is_compiled = [sites.is_for_compiled_op(tree, found, r) for r in found.registrations]
    is_ported = any(
        re.search(r"\btfgrad2\b", tree.text(statement)) for statement in names.import_statements(tree)
    )
    return is_ported or (bool(is_compiled) and all(is_compiled) and not found.scopes)


def _needs_broadcasting(tree: SourceTree, condition: cst.BaseExpression, branches: list[Any]) -> bool:
    """Whether the call has a number for a branch, or a condition with axes of length 1. TF1 took neither."""
    numbers = (cst.Integer, cst.Float)
    if any(all(isinstance(part, numbers) for part in _operands(tree, branch)) for branch in branches):
        return True
    for part in _operands(tree, condition):
        if isinstance(part, cst.Call):
            keeps = argument(part, None, "keepdims")
            if last_name(part) == "expand_dims" or (keeps is not None and last_name(keeps) == "True"):
                return True
        elif isinstance(part, cst.Subscript):
            indices = [element.slice.value for element in part.slice if isinstance(element.slice, cst.Index)]
            if any(last_name(index) in ("None", "newaxis") for index in indices):
                return True
    return False


def _is_full_size(tree: SourceTree, operand: cst.BaseExpression) -> bool:
    """Whether `operand` is the rule's `dy`, or the first input or output of its op."""
    function = tree.function(operand)
    if isinstance(operand, cst.Name) and function is not None:
        parameters = [b for b in tree.bindings(operand.value, operand) if isinstance(b, cst.Param)]
        return any(parameter_position(function, parameter) == 1 for parameter in parameters)
    return tree.text(operand).endswith((".inputs[0]", ".outputs[0]")) and isinstance(operand, cst.Subscript)


def _operands(tree: SourceTree, expression: cst.BaseExpression) -> Iterator[cst.BaseExpression]:
    """What an expression combines element by element, with variables followed to their values."""
    pending = [expression]
    for current in pending:  # The list grows.
        bindings = tree.bindings(current.value, current) if isinstance(current, cst.Name) else []
        if any(isinstance(tree.parent(binding), cst.AugAssign) for binding in bindings):
            yield current  # A sum that starts at 0 is no number.
            continue
        for source in tree.sources(current):
            parts: list[cst.BaseExpression] = []
            if isinstance(source, cst.Comparison):
                parts = [source.left, *(target.comparator for target in source.comparisons)]
            elif isinstance(source, cst.BinaryOperation):
                parts = [source.left, source.right]
            elif isinstance(source, cst.UnaryOperation):
                parts = [source.expression]
            elif isinstance(source, cst.Call) and _ELEMENTWISE.fullmatch(last_name(source)):
                parts = [arg.value for arg in source.args]
            pending += [part for part in parts if part not in pending]
            if not parts:
                yield source
