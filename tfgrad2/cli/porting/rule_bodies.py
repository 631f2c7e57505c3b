"""Find the code that runs in a backward pass: a module's gradient rules, and the functions that they call."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import libcst as cst

from tfgrad2.cli.porting import mentions, names, sites
from tfgrad2.cli.porting.sites import Sites
from tfgrad2.cli.porting.tree import SourceTree, last_name

# These take rules that were written for TF2.
_NATIVE = {"tfgrad2.override_gradients", "tfgrad2.with_gradient", "tfgrad2.tf_fn"}


def find(tree: SourceTree, found: Sites, is_rule_elsewhere: Callable[[str], bool]) -> list[Any]:
    """The functions and lambdas that a TF1 idiom may run as a gradient, directly or through calls."""
    expressions: list[Any] = [registration.gradient for registration in found.registrations]
    expressions += [value for scope in found.scopes if scope.is_tf1 for _, value in scope.entries]
    expressions += _handed_to_helpers(tree)
    rules = [function for expression in expressions for function in _functions(tree, expression)]
    has_idiom = bool(found.registrations) or any(scope.is_tf1 for scope in found.scopes)
    rules += [
        function
        for function in tree.find(cst.FunctionDef)
        if _has_a_rules_signature(function) and not _is_native(tree, function)
        if has_idiom or is_rule_elsewhere(function.name.value)
    ]
    rules = list(dict.fromkeys(rules))
    for rule in rules:  # The list grows.
        called = (f for call in tree.find(cst.Call, rule.body) for f in _functions(tree, call.func))
        rules += [function for function in dict.fromkeys(called) if function not in rules]
    return rules


def _handed_to_helpers(tree: SourceTree) -> Iterator[cst.BaseExpression]:
    """What a helper gets as its gradient, such as the last argument of `py_func(f, [x], dtype, grad=g)`."""
    for call in tree.find(cst.Call):
        if last_name(call) in ("use_gradient", "register_to_random_name"):
            yield from (arg.value for arg in call.args)
        elif "py_func" in last_name(call) or last_name(call) in ("make_tf_fun", "Defun"):
            yield from (arg.value for arg in call.args if arg.keyword and "grad" in arg.keyword.value)


def _functions(tree: SourceTree, node: cst.CSTNode | None, seen: tuple[cst.CSTNode, ...] = ()) -> list[Any]:
    """The functions that `node` may be: also through a parameter, a `partial` or a factory."""
    if node is None or node in seen or (isinstance(node, cst.Attribute) and names.resolve(tree, node)):
        return []
    leads: list[Any] = []
    for source in tree.sources(node) if isinstance(node, cst.BaseExpression) else ():
        if isinstance(source, cst.Name):
            parameters = [b for b in tree.bindings(source.value, source) if isinstance(b, cst.Param)]
            leads += [value for p in parameters for value in (p.default, *tree.arguments(p))]
        elif isinstance(source, cst.Call) and last_name(source) == "partial":
            leads += [arg.value for arg in source.args[:1]]
        elif isinstance(source, cst.Call) and isinstance(source.func, cst.Name):
            leads += [value for f in sites.definitions(tree, source.func) for value in tree.results(f)]
    return [*sites.definitions(tree, node), *(f for n in leads for f in _functions(tree, n, (*seen, node)))]


def _has_a_rules_signature(function: cst.FunctionDef) -> bool:
    parameters = [parameter.name.value for parameter in function.params.params]
    if isinstance(function.params.star_arg, cst.Param):
        parameters.append(f"*{function.params.star_arg.name.value}")
    return bool(mentions.RULE.match(f"def {function.name.value}({', '.join(parameters)})"))


def _is_native(tree: SourceTree, function: cst.FunctionDef) -> bool:
    """Whether the function goes to one of tfgrad2's own APIs, and so is no TF1 code."""
    uses = (*tree.reads(function.name), *function.decorators)
    callees = [call.func for use in uses for call in tree.ancestors(use) if isinstance(call, cst.Call)]
    callees += [decorator.decorator for decorator in function.decorators]
    return any(names.resolve(tree, callee) & _NATIVE for callee in callees)
