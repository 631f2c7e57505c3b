"""Resolve an expression to the dotted name that it was imported under."""

from __future__ import annotations

import re
from typing import Any, Iterable, Iterator

import libcst as cst
from libcst.helpers import get_full_name_for_node

from tfgrad2.cli.porting.tree import SourceTree, last_name, literal

OPS = "tensorflow.python.framework.ops"
# Codebases pass these on through `from common import *`, and notebooks through other notebooks.
_CONVENTIONS = {"tf": "tensorflow", "tf1": "tensorflow", "tfv1": "tensorflow", "ops": OPS}
# The second form is another module's import, as in `keras.backend.tf`.
_SPELLING = re.compile(r"^(tensorflow(_core)?|tfgrad2\.tf1|.*\.tf)(\._api\.v\d)?(\.compat\.v[12])*(?=\.|$)")
_IMPORTER = re.compile(r"(?i)import|lazy|require|(load|get)_?(module|lib)")
_TENSORFLOW_GETTER = re.compile(r"_?((\w+_)?(import|get|load|require|lazy)_?)?(tf|tensorflow)(_?v?\d)?")


def resolve(tree: SourceTree, node: cst.CSTNode) -> set[str]:
    """The names that `node` may have, such as `tensorflow.py_func`, with `compat.v1` left out."""
    return set(map(_plain, spellings(tree, node)))


def import_statements(tree: SourceTree) -> list[cst.Import | cst.ImportFrom]:
    return [*tree.find(cst.Import), *tree.find(cst.ImportFrom)]


def imports(statement: cst.Import | cst.ImportFrom) -> list[tuple[cst.CSTNode, str]]:
    """Each part of an import statement, with the name of what it loads, as `resolve` gives names."""
    if isinstance(statement.names, cst.ImportStar):
        return [(statement, _plain(_module(statement)))]
    prefix = f"{_module(statement)}." if isinstance(statement, cst.ImportFrom) else ""
    return [(alias, _plain(prefix + alias.evaluated_name)) for alias in statement.names]


def _plain(name: str) -> str:
    return _SPELLING.sub("tensorflow", name).replace("tensorflow.standalone_keras", "keras")


def references(tree: SourceTree, *targets: str) -> list[cst.BaseExpression]:
    """The expressions that read one of `targets`, under whatever name."""
    lasts = {target.rpartition(".")[2] for target in targets}
    aliases = {a.evaluated_alias for a in tree.find(cst.ImportAlias) if last_name(a.name) in lasts}
    for assignment in tree.find(cst.Assign):
        if last_name(assignment.value) in lasts:
            aliases |= {last_name(target.target) for target in assignment.targets}
    found: list[cst.BaseExpression] = [
        *(a for a in tree.find(cst.Attribute) if a.attr.value in lasts and is_loaded(tree, a)),
        *(n for n in tree.find(cst.Name) if n.value in lasts | aliases and tree.is_read(n)),
    ]
    return [node for node in found if resolve(tree, node) & set(targets)]


def is_alias(tree: SourceTree, node: cst.CSTNode) -> bool:
    """Whether `node` is an assigned variable. The value that it was given is reported, so it need not be."""
    return isinstance(node, cst.Name) and bool(tree.values(node))


def spellings(tree: SourceTree, node: cst.CSTNode, seen: tuple[cst.CSTNode, ...] = ()) -> Iterator[str]:
    """The names that `node` may have, as they were spelled."""
    if isinstance(node, cst.Attribute):
        yield from _attribute(tree, node, seen)
    elif isinstance(node, cst.Call):
        yield from _loaded_by(tree, node, seen)
    elif isinstance(node, cst.IfExp):
        yield from (name for side in (node.body, node.orelse) for name in spellings(tree, side, seen))
    elif isinstance(node, cst.Name):
        yield from _variable(tree, node, seen)


def tensorflow_at(tree: SourceTree, node: cst.CSTNode) -> cst.Name | None:
    """A name that an `import` statement gives to TensorFlow, and that `node` can see."""
    for alias in tree.find(cst.ImportAlias):
        name = alias.evaluated_alias or alias.evaluated_name.partition(".")[0]
        statement: Any = tree.parent(alias)
        if is_tensorflow(_imported(statement, name)) and statement in tree.bindings(name, node):
            return cst.Name(name)
    return None


def is_tensorflow(spelled: Iterable[str]) -> bool:
    """Whether one of the names is that of TensorFlow's top module, or of `compat.v1` or `compat.v2`."""
    return any(_SPELLING.fullmatch(name) for name in spelled)


def _modules(tree: SourceTree, values: Iterable[cst.CSTNode], seen: tuple[cst.CSTNode, ...]) -> Iterator[str]:
    """The spellings of those values that are TensorFlow or its `ops` module."""
    found = (name for value in values if value not in seen for name in spellings(tree, value, (*seen, value)))
    return (name for name in found if name == OPS or is_tensorflow([name]))


def _attribute(tree: SourceTree, node: cst.Attribute, seen: tuple[cst.CSTNode, ...]) -> Iterator[str]:
    bases = list(spellings(tree, node.value, seen))
    yield from (f"{base}.{node.attr.value}" for base in bases)
    if bases or isinstance(tree.parent(node), cst.AssignTarget):
        return
    if (last_name(node.value), node.attr.value) == ("compat", "v1"):
        yield "tensorflow.compat.v1"
    elif node.attr.value.lstrip("_") in ("tf", "tensorflow"):
        yield from list(_modules(tree, tree.values(node), seen)) or ["tensorflow"]
    elif last_name(node.value) in ("self", "cls"):
        yield from _modules(tree, tree.values(node), seen)


def _loaded_by(tree: SourceTree, call: cst.Call, seen: tuple[cst.CSTNode, ...]) -> Iterator[str]:
    """The module that a call imports late: `import_module("tensorflow")`, or a function that returns it."""
    name = last_name(call)
    strings = (literal(arg.value) or "" for arg in call.args)
    paths = [path for path in strings if path.startswith(("tensorflow", "tfgrad2.tf1"))]
    bindings = tree.bindings(name, call) if isinstance(call.func, cst.Name) else []
    own = [binding for binding in bindings if isinstance(binding, cst.FunctionDef)]
    if paths and _IMPORTER.search(name):
        yield paths[-1].partition(".")[0] if name == "__import__" else paths[-1]
    elif own:
        yield from _modules(tree, [value for function in own for value in tree.results(function)], seen)
    elif not call.args and _TENSORFLOW_GETTER.fullmatch(name):
        yield "tensorflow"


def _variable(tree: SourceTree, node: cst.Name, seen: tuple[cst.CSTNode, ...]) -> Iterator[str]:
    bindings = tree.bindings(node.value, node)
    if any(isinstance(binding, (cst.FunctionDef, cst.ClassDef, cst.Param)) for binding in bindings):
        if node.value in _CONVENTIONS:
            parameters = [binding for binding in bindings if isinstance(binding, cst.Param)]
            yield from _modules(tree, [value for p in parameters for value in tree.arguments(p)], seen)
        return
    if not bindings:
        stars = [i for i in tree.find(cst.ImportFrom) if isinstance(i.names, cst.ImportStar)]
        yield from (f"{_module(star)}.{node.value}" for star in stars)
        if node.value in _CONVENTIONS:
            yield _CONVENTIONS[node.value]
    for binding in bindings:
        value = tree.assigned(binding)
        if isinstance(binding, (cst.Import, cst.ImportFrom)):
            yield from _imported(binding, node.value)
        elif value is not None and binding not in seen:
            yield from spellings(tree, value, (*seen, binding))
        if _CONVENTIONS.get(node.value) == "tensorflow" and _is_handed_on(tree, binding, node.value, seen):
            yield "tensorflow"


def _is_handed_on(tree: SourceTree, binding: cst.CSTNode, name: str, seen: tuple[cst.CSTNode, ...]) -> bool:
    """Whether other code supplies the name, as in `from backend import tf` and `tf1, tf = load()`."""
    if isinstance(binding, cst.ImportFrom) and not isinstance(binding.names, cst.ImportStar):
        return any(alias.evaluated_name == name and not alias.asname for alias in binding.names)
    value = tree.assigned(binding)
    if isinstance(value, cst.Call):
        return not any(_loaded_by(tree, value, (*seen, binding)))  # Else the exact module is known.
    return isinstance(tree.assigned(tree.parent(tree.parent(binding))), cst.Call)


def _imported(statement: cst.Import | cst.ImportFrom, name: str) -> Iterator[str]:
    if isinstance(statement.names, cst.ImportStar):
        return
    for alias in statement.names:
        path = alias.evaluated_name
        if isinstance(statement, cst.Import) and not alias.asname:
            path = path.partition(".")[0]
        if (alias.evaluated_alias or path) == name:
            yield f"{_module(statement)}.{path}" if isinstance(statement, cst.ImportFrom) else path


def _module(statement: Any) -> str:
    name = get_full_name_for_node(statement.module) if statement.module else ""
    return "." * len(statement.relative) + (name or "")


def is_loaded(tree: SourceTree, node: cst.Attribute) -> bool:
    """Whether an attribute is read, and is neither assigned nor part of an import."""
    statements = (cst.Import, cst.ImportFrom)
    in_import = any(isinstance(ancestor, statements) for ancestor in tree.ancestors(node))
    return not in_import and not isinstance(tree.parent(node), cst.AssignTarget)
