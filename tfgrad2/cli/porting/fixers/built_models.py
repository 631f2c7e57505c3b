"""TG009: a Keras model is built inside a scope that it does not keep. Its ops run at each later call.

A model keeps the rules of `compat.gradient_override_map`, so a scope that is ported needs no report.
"""

from __future__ import annotations

import re

import libcst as cst

from tfgrad2.cli.porting import names
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import SourceTree, last_name

_KERAS_BUILDER = re.compile(
    r"keras.*\.(Model|Sequential|load_model|clone_model|model_from_\w+|applications\.(\w+\.)?[A-Z]\w+)$"
)
_OWN_BUILDER = re.compile(r"(?i)(build|create|load|make|get|init|clone)_?\w*(model|network)$")


def run(port: Port) -> None:
    tree = port.tree
    uses_keras = any("keras" in tree.text(i) for i in names.import_statements(tree))
    for scope in port.sites.scopes:
        is_kept = scope.is_tf1 and (scope.graph is None or scope.callee not in port.held)
        if scope.statement is None or is_kept:
            continue
        calls = tree.find(cst.Call, scope.statement.body)
        for call in calls:
            builds = any(_KERAS_BUILDER.search(name) for name in names.resolve(tree, call.func))
            if (builds or (uses_keras and _OWN_BUILDER.search(last_name(call)))) and not _is_run(
                tree, call, calls
            ):
                text = (
                    f"`{last_name(call)}` only builds a model in the scope. Under TF2 its ops run when it is "
                    "called, with their own gradients. Put the scope around the call of the model, or use "
                    "`tfgrad2.keras.with_overrides`."
                )
                port.report(call, "TG009", Status.MANUAL, text)


def _is_run(tree: SourceTree, build: cst.Call, calls: list[cst.Call]) -> bool:
    """Whether the scope also calls what `build` returns, or another model that is made of it."""

    def is_made_of(node: cst.BaseExpression, depth: int = 0) -> bool:
        parts = [
            name
            for source in tree.sources(node)
            if isinstance(source, cst.Call) and last_name(source) in ("Model", "Sequential") and depth < 3
            for name in tree.find(cst.Name, source)
            if tree.is_read(name)
        ]
        return build in tree.sources(node) or any(is_made_of(part, depth + 1) for part in parts)

    return any(is_made_of(call.func) for call in calls)
