"""TG001 and TG002: `graph.gradient_override_map(...)` becomes `compat.gradient_override_map(...)`."""

from __future__ import annotations

from typing import Any

import libcst as cst

from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port, map_keys
from tfgrad2.cli.porting.sites import OverrideSite


def run(port: Port) -> None:
    for scope in port.sites.scopes:
        if scope.graph is None:
            continue
        if scope.overrides_py_func:
            code = "TG002"
            text = (
                "This `py_func` idiom has no effect under a tape: the gradient is silently None or partial."
            )
        else:
            code = "TG001"
            text = "A tape silently ignores `gradient_override_map`, and uses the op's own gradient."
        # `check` prints no notes, and should not promise an override that never was.
        text = " ".join([text, *(hint for _, hint in map_keys.unknown_keys(port.tree, scope))])
        if scope.callee in port.held:
            port.report(scope.callee, code, Status.MANUAL, f"{text} Its gradient reads the graph (TG008).")
        elif port.report(scope.callee, code, Status.FIXABLE, text):
            _rewrite(port, scope, scope.graph)
        else:
            port.held.add(scope.callee)


def _rewrite(port: Port, scope: OverrideSite, graph: cst.BaseExpression) -> None:
    port.edits.replace(scope.callee, port.edits.compat("gradient_override_map", scope.callee))
    if scope.call is not None and scope.call.args:
        port.edits.dropped.append(graph)
        port.edits.change(scope.call, _mapping_only)


def _mapping_only(call: Any) -> cst.Call:
    """Drop `op_type_map=`, and the graph in `tf.Graph.gradient_override_map(graph, mapping)`."""
    return call.with_changes(args=[call.args[-1].with_changes(keyword=None, equal=cst.MaybeSentinel.DEFAULT)])
