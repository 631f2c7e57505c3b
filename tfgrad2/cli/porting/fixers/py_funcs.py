"""TG003: `tf.py_func` becomes `compat.py_func`, which behaves in every mode as it did in a graph."""

from __future__ import annotations

from typing import Any

import libcst as cst

from tfgrad2.cli.porting import names
from tfgrad2.cli.porting.edits import by_keyword
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import argument, last_name

PY_FUNC = ("tensorflow.py_func", "tensorflow.python.ops.script_ops.py_func")
_NUMPY_FUNCTION = ("tensorflow.numpy_function", "tensorflow.python.ops.script_ops.numpy_function")
_TEXT = (
    "`py_func` has no gradient of its own. Under eager execution it also ignores `Tout` and unwraps a "
    "one-element list, so that `[0]` silently takes the first element."
)


def run(port: Port) -> None:
    tree = port.tree
    for callee in names.references(tree, *PY_FUNC):
        if not names.is_alias(tree, callee):
            _port(port, callee)
    # `tf.numpy_function` is fine on its own, but eagerly it runs no op for a "PyFunc" rule to match.
    if any(scope.overrides_py_func for scope in port.sites.scopes):
        for callee in names.references(tree, *_NUMPY_FUNCTION):
            call = tree.call_of(callee)
            if call is not None and argument(call, 1, "inp") and _port(port, callee):
                port.edits.change(call, _name_by_keyword)


def _port(port: Port, callee: cst.BaseExpression) -> bool:
    tree = port.tree
    around = [s for s in port.sites.scopes if s.statement and tree.contains(s.statement.body, callee)]
    if any(scope.callee in port.held for scope in around) or tree.is_ignored(callee, "TG003"):
        return False
    # The map and its `py_func` are one finding, not two.
    if not any(scope.overrides_py_func and scope.graph for scope in around):
        port.report(callee, "TG003", Status.FIXABLE, _TEXT)
    port.edits.replace(callee, port.edits.compat("py_func", callee))
    return True


def _name_by_keyword(call: Any) -> cst.Call:
    """Name the fourth argument of `tf.numpy_function`: it is `name` in TF1, and `stateful` later."""
    if len(call.args) != 4 or call.args[3].star:
        return call
    if last_name(call.args[3].value) in ("True", "False", "stateful"):
        return call
    return call.with_changes(args=[*call.args[:3], by_keyword(call.args[3], "name")])
