"""TG103, TG106 and TG109: the keys of a map that match no op, in TF1 already or only in TF2."""

from __future__ import annotations

import difflib
from typing import Any, Iterator

import libcst as cst

from tfgrad2.cli.porting import names, sites, stock_names
from tfgrad2.cli.porting.edits import by_keyword, compat_v1
from tfgrad2.cli.porting.findings import Status
from tfgrad2.cli.porting.fixers import Port
from tfgrad2.cli.porting.sites import OverrideSite
from tfgrad2.cli.porting.tree import SourceTree, argument, last_name, literal

_STATELESS = (
    'With `stateful=False` the op is "PyFuncStateless", so TF1 ignored this override, and the port does too. '
    "Add that key to get the gradient."
)
_RENAMED = (
    'From TF 2, `{call}` makes the op "{key}V2", which this map would miss. The call now asks for "{key}". '
    "A call in another function needs the same change."
)


def run(port: Port) -> None:
    _keep_renamed_ops(port)
    for scope in port.ported_scopes:
        for node, text in unknown_keys(port.tree, scope):
            port.report(node, "TG109", Status.NOTE, f"{text} TF1 ignored it, and the port does too.")
        keys = [key for key, _ in scope.entries]
        if scope.statement is None or "PyFunc" not in keys or "PyFuncStateless" in keys:
            continue
        if any(_is_stateless(port, scope, call) for call in port.tree.find(cst.Call, scope.statement)):
            port.report(scope.callee, "TG103", Status.NOTE, _STATELESS)


def unknown_keys(tree: SourceTree, scope: OverrideSite) -> Iterator[tuple[cst.CSTNode, str]]:
    """The keys of a map that are no op type, each with a sentence that names the nearest ones."""
    if scope.call is None or not scope.call.args or sites.loads_op_library(tree):
        return
    for node in _keys(tree, scope.call.args[-1].value):
        key = literal(node) if isinstance(node, cst.SimpleString) else last_name(node)
        if key and key not in stock_names.OP_TYPES:
            nearest = ", ".join(f"`{op}`" for op in _nearest(key))
            hint = f"the nearest: {nearest}" if nearest else "unless a compiled op has that name"
            yield node, f"The key `{key}` is no op type ({hint})."


def _keys(tree: SourceTree, mapping: cst.BaseExpression) -> list[cst.CSTNode]:
    """The strings and keywords that spell a map's keys."""
    keywords, keys, lists = [], [], []
    for source in tree.sources(mapping):
        if isinstance(source, cst.Dict):
            keys += [element.key for element in source.elements if isinstance(element, cst.DictElement)]
        elif isinstance(source, cst.DictComp) and tree.text(source.key) == tree.text(source.for_in.target):
            lists.append(source.for_in.iter)
        elif isinstance(source, cst.Call) and last_name(source) == "fromkeys":
            lists += [arg.value for arg in source.args[:1]]
        elif isinstance(source, cst.Call) and last_name(source) == "dict":
            keywords += [arg.keyword for arg in source.args if arg.keyword]
    sequences: list[Any] = [source for value in lists for source in tree.sources(value)]
    keys += [e.value for s in sequences if isinstance(s, (cst.List, cst.Tuple, cst.Set)) for e in s.elements]
    return [*keywords, *(s for key in keys for s in tree.sources(key) if isinstance(s, cst.SimpleString))]


def _nearest(key: str) -> list[str]:
    """Up to three op types, compared without case or underscores. Those with a gradient come first."""
    plain = key.rpartition(".")[2].replace("_", "").lower()
    by_plain = {op.lower(): op for op in sorted(stock_names.OP_TYPES)}
    near = [by_plain[name] for name in difflib.get_close_matches(plain, by_plain, n=3, cutoff=0.65)]
    return sorted(near, key=lambda op: op.lower() != plain and op not in stock_names.GRADIENTS)


def _is_stateless(port: Port, scope: OverrideSite, call: cst.Call) -> bool:
    """Whether a `py_func` gets `stateful=False`, here or from a call of the helper that holds it."""
    tree = port.tree
    stateful = argument(call, 3, "stateful") if last_name(call) == "py_func" else None
    helper = tree.function(scope.callee)
    values = [stateful]
    if isinstance(stateful, cst.Name) and isinstance(helper, cst.FunctionDef):
        for position, parameter in enumerate(helper.params.params):
            if parameter.name.value == stateful.value:
                callers = [
                    c for c in tree.find(cst.Call) if c is not call and last_name(c) == helper.name.value
                ]
                values = [argument(c, position, stateful.value) or parameter.default for c in callers]
    return any(value is not None and last_name(value) == "False" for value in values)


def _keep_renamed_ops(port: Port) -> None:
    """Rewrite the calls that made the op of a key in TF 1.15, and make its successor in later versions."""
    tree = port.tree
    for call in tree.find(cst.Call):
        if not isinstance(call.func, cst.Attribute) or call.func.attr.value not in ("add", "where"):
            continue
        if port.edits.is_changed(call.func):
            continue
        around = [s for s in port.ported_scopes if s.statement and tree.contains(s.statement.body, call)]
        keys = {key for scope in around for key, _ in scope.entries}
        if call.func.attr.value == "add" and "tensorflow" in names.resolve(tree, _root(call)):
            key, change = "Add", _raw_add
        elif set(names.spellings(tree, call.func)) == {"tensorflow.where"}:
            key, change = "Select", _old_where
        else:
            continue
        is_missed = key in keys and f"{key}V2" not in keys and not any(arg.star for arg in call.args)
        text = _RENAMED.format(call=tree.text(call.func), key=key)
        if is_missed and port.report(call, "TG106", Status.NOTE, text):
            port.edits.change(call, change)


def _root(call: Any) -> cst.BaseExpression:
    """The `tf` of `tf.add` and of `tf.math.add`."""
    module = call.func.value
    return module.value if isinstance(module, cst.Attribute) and module.attr.value == "math" else module


def _raw_add(call: Any) -> cst.Call:
    callee = cst.Attribute(cst.Attribute(_root(call), cst.Name("raw_ops")), cst.Name("Add"))
    return call.with_changes(func=callee, args=list(map(by_keyword, call.args, ("x", "y", "name"))))


def _old_where(call: Any) -> cst.Call:
    return call.with_changes(func=call.func.with_changes(value=compat_v1(call.func.value)))
