"""The functions behind `PyFunc` and `Defun` ops."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

from tfgrad2._tf import patcher

Function = Callable[..., Any]


def function_of_token(op: Any) -> Function | None:
    """What a `PyFunc` op of a graph calls, without TensorFlow's wrappers. None if another process made it."""
    function = patcher.private("ops.script_ops:_py_funcs._funcs").get(op.get_attr("token").decode())
    while getattr(function, "__globals__", {}).get("__name__", "").startswith("tensorflow."):
        if not hasattr(function, "__wrapped__"):
            break
        function = function.__wrapped__
    return function


@contextlib.contextmanager
def defun_gradients_seen(observe: Callable[..., Any]) -> Iterator[None]:
    """A context in which `observe` computes the gradient of each stock `Defun` that was given one.

    It is called as `observe(the user's function, rule, forward, op, dys, compute)`, where `rule(op, *dys)`
    and `forward(*inputs)` work in any graph.
    """

    def python_grad_func(stock_property: Any) -> Any:
        def get(defun: Any) -> Function | None:
            rule = stock_property.fget(defun)
            if rule is None:
                return None
            return lambda op, *dys: observe(rule, rule, _forward(defun), op, dys, lambda: rule(op, *dys))

        return property(get)

    def symbolic_gradient(stock_function: Function) -> Function:
        def differentiate(op: Any, dys: Any) -> Any:
            defun = getattr(op, "__defun", None)
            gradient = getattr(defun, "_grad_func", None)
            if gradient is None:
                return stock_function(op, dys)

            def rule(op: Any, *dys: Any) -> Any:
                return _call(gradient, *op.inputs, *dys)

            return observe(gradient._func, rule, _forward(defun), op, dys, lambda: stock_function(op, dys))

        return differentiate

    defined = patcher.private("framework.function:_DefinedFunction")
    with patcher.replaced(defined, "python_grad_func", python_grad_func):
        with patcher.replaced(patcher.private("ops.gradients_util"), "_SymGrad", symbolic_gradient):
            yield


def _forward(defun: Any) -> Function:
    return functools.update_wrapper(functools.partial(_call, defun), defun._func)


def _call(defun: Any, *inputs: Any) -> list[Any]:
    """Unlike a call of `defun`, this takes the tensors that its body captured as further inputs."""
    defun.add_to_graph(inputs[0].graph)
    return list(patcher.private("framework.function:_call")(defun._signature, *inputs)[1].outputs)
