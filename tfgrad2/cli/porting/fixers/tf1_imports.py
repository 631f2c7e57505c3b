"""TG015, with `--tf1`: the imports of TensorFlow, `tf.contrib` and Keras go to `tfgrad2.tf1`."""

from __future__ import annotations

import functools
import re
from typing import Any, Collection

import libcst as cst

from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.tree import last_name, literal

# On TF 1.15 the package `keras` is not `tf.keras`, so it has a name of its own.
_HOMES = {
    "tensorflow": "tfgrad2.tf1",
    "tensorflow_core": "tfgrad2.tf1",
    "keras": "tfgrad2.tf1.standalone_keras",
}
_IMPORT_FUNCTIONS = ("import_module", "importorskip", "LazyLoader", "__import__")
_TEXT = "This import gives the installed version of `{}`, and not the one that TF1 code expects."


def run(port: Port, own_modules: Collection[str]) -> None:
    """Rewrite the imports, except those of `own_modules`: the project's modules that hide a package."""
    tree, edits = port.tree, port.edits

    def moves(node: cst.CSTNode, module: str) -> bool:
        is_foreign = new_name(module) is not None and module.partition(".")[0] not in own_modules
        return is_foreign and port.report(node, "TG015", Status.FIXABLE, _TEXT.format(module))

    for statement in tree.find(cst.Import):
        moved = [alias.evaluated_name for alias in statement.names if moves(alias, alias.evaluated_name)]
        if moved:
            edits.change(
                statement, functools.partial(_move_import, moved, tree.function(statement) is not None)
            )
    for source in tree.find(cst.ImportFrom):
        if source.module and not source.relative:
            module = tree.text(source.module).replace(" ", "")
            wanted = {f"{module}.{alias.evaluated_name}" for alias in tree.find(cst.ImportAlias, source)}
            if wanted != {"tensorflow.compat.v2"} and moves(source, module):
                edits.change(source.module, functools.partial(_expression, new_name(module)))
    for call in tree.find(cst.Call):
        if last_name(call) in _IMPORT_FUNCTIONS and call.args:
            string = call.args[-1 if last_name(call) == "LazyLoader" else 0].value
            module = literal(string) or ""
            if moves(call, module):
                edits.change(string, functools.partial(_move_string, module))
                if last_name(call) == "__import__" and len(call.args) == 1:
                    edits.change(call, functools.partial(_descend, module))


def new_name(module: str) -> str | None:
    """The name of a module under `tfgrad2.tf1`. None for other packages, and for the TF2 API."""
    package, dot, rest = re.sub(r"^tensorflow\.compat\.v1\b", "tensorflow", module).partition(".")
    if package not in _HOMES or re.match(r"compat\.v2\b", rest):
        return None
    return _HOMES[package] + dot + rest


def _expression(dotted: Any, _: object = None) -> Any:
    return cst.parse_expression(dotted)


def _move_import(modules: list[str], is_local: bool, statement: Any) -> cst.Import:
    aliases = []
    for alias in statement.names:
        module = alias.evaluated_name
        if module in modules:
            alias = alias.with_changes(name=_expression(new_name(module)))
            if not alias.asname:  # `import a.b` loads `b`, and binds `a`.
                package = module.partition(".")[0]
                as_package = cst.AsName(cst.Name(package))
                if new_name(module) != _HOMES[package]:
                    # In a function, a bare import would make `tfgrad2` a local, unbound on the lines above.
                    aliases.append(cst.ImportAlias(alias.name, as_package.deep_clone() if is_local else None))
                alias = alias.with_changes(name=_expression(_HOMES[package]), asname=as_package)
        aliases.append(alias)
    return statement.with_changes(names=aliases)


def _move_string(module: str, string: Any) -> cst.SimpleString:
    return string.with_changes(value=string.value.replace(module, new_name(module)))


def _descend(module: str, call: cst.BaseExpression) -> cst.BaseExpression:
    """`__import__` returns the top package, which is now `tfgrad2`."""
    for name in _HOMES[module.partition(".")[0]].split(".")[1:]:
        call = cst.Attribute(call, cst.Name(name))
    return call
