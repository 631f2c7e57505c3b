"""TG013: a `function.Defun` with a gradient becomes `compat.Defun`, which keeps it in every mode."""

from __future__ import annotations

import libcst as cst

from tfgrad2.cli.porting import names
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import SourceTree, last_name

_DEFUN = "tensorflow.python.framework.function.Defun"
_GRADIENT_KEYWORDS = ("grad_func", "python_grad_func")
_TEXT = (
    "A tape inside `tf.function` silently drops the gradient of this `Defun`, and differentiates its body."
)


def run(port: Port) -> None:
    tree = port.tree
    for callee in names.references(tree, _DEFUN):
        if _gets_a_gradient(tree, callee) and port.report(callee, "TG013", Status.FIXABLE, _TEXT):
            port.edits.replace(callee, port.edits.compat("Defun", callee))


def _gets_a_gradient(tree: SourceTree, callee: cst.BaseExpression) -> bool:
    """Whether the call of `callee`, or a `partial` of it, passes a gradient, or may do so by `**`."""
    call = tree.call_of(callee) or tree.parent(tree.parent(callee))
    return isinstance(call, cst.Call) and any(
        arg.star == "**"
        or (arg.keyword and arg.keyword.value in _GRADIENT_KEYWORDS and last_name(arg.value) != "None")
        for arg in call.args
    )
