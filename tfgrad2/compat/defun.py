"""`Defun`: TF1's `function.Defun`, with a gradient that tapes see too.

The stock one is right for `tf.gradients` in a TF1 graph, and there it is used as it is. No tape records it,
so everywhere else the body runs as plain TensorFlow code, and the gradient is attached to its results.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow as tf

from tfgrad2._base.scopes import suspended
from tfgrad2._tf import graph_state, tape, vectorize
from tfgrad2._tf.autograph import unconverted
from tfgrad2.compat import _tf
from tfgrad2.compat.named_gradients import Gradient, as_rule, require_gradient
from tfgrad2.compat.wrappers import op_name, with_rule
from tfgrad2.errors import ContractError
from tfgrad2.overrides.hooks import EagerOp

Function = Callable[..., Any]


@unconverted
def Defun(*input_types: Any, **kwargs: Any) -> Callable[[Function], Function]:
    """TF1's `function.Defun`, whose gradient also holds under a tape, eagerly and in a `tf.function`.

    >>> @tfgrad2.compat.Defun(tf.float32, python_grad_func=lambda op, dy: 7 * dy)
    ... def square(x):
    ...     return x * x
    >>> tfgrad2.testing.run(square, [3.0], mode="tape_in_function")[1][0].tolist()
    [7.0]

    Args:
        *input_types: The dtype of each argument. Without them, each call decides.
        **kwargs: As for the stock decorator. `python_grad_func(op, *dys)` is TensorFlow code that returns one
            gradient per input. `grad_func(*inputs, *dys)` does the same, and is itself a Defun.

    Returns:
        A decorator. The decorated function returns a tensor, or a tuple of several.

    Raises:
        ContractError: `grad_func` is no Defun, or `python_grad_func` is no function.
    """
    grad_func, python_grad_func = kwargs.get("grad_func"), kwargs.get("python_grad_func")
    if grad_func is not None and not isinstance(grad_func, tuple(_tf.defun_classes())):
        raise ContractError(
            f"Defun(grad_func=...) takes another Defun, but got {grad_func!r}. Decorate it with Defun, or "
            "pass a function grad(op, *dys) as python_grad_func."
        )
    if python_grad_func is not None:
        require_gradient(python_grad_func, "Defun(python_grad_func=...)")

    @unconverted
    def decorate(func: Function) -> Function:
        defun = _tf.stock_defun(*input_types, **kwargs)(func)
        defun.__class__ = _for_every_mode(defun.__class__)
        return defun

    return decorate


@functools.lru_cache(maxsize=None)
def _for_every_mode(stock_class: Any) -> Any:
    """A subclass, so that TensorFlow still takes the result wherever it takes a Defun."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call(stock_class.__call__, self, *args, **kwargs)

    return unconverted(type("Defun", (stock_class,), {"__call__": unconverted(__call__)}))


def call(stock_call: Function, defun: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a Defun so that it keeps its gradient in the current mode."""
    if not tf.executing_eagerly() and (graph_state.in_defun() or _stock_is_right()):
        with suspended():
            return stock_call(defun, *args, **kwargs)
    parts = _tf.parts_of(defun)
    name = op_name(parts.func)
    inputs = _inputs(parts, args)
    outputs = _body(parts, *inputs)
    op = EagerOp("Defun", name, inputs, outputs)
    if parts.shape_func is not None and not tf.executing_eagerly():
        for output, shape in zip(outputs, parts.shape_func(op)):
            output.set_shape(shape)
    gradient = parts.python_grad_func or (parts.grad_func and _as_gradient(parts.grad_func))
    if gradient:
        forward = functools.wraps(parts.func)(functools.partial(_body, parts))
        outputs = with_rule(as_rule(gradient), "Defun", name, inputs, outputs, forward)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _stock_is_right() -> bool:
    """Whether this call goes straight into a TF1 graph, where only `tf.gradients` can differentiate it.

    On 2.0 the body of a `while_loop` drops `python_grad_func`, and `tf.vectorized_map` fails on any Defun.
    """
    recording = tape.RECORDING.api
    if recording is None or recording.could_record():
        return False
    return not graph_state.current().building_function and not vectorize.in_pattern()


def _inputs(parts: _tf.DefunParts, args: tuple[Any, ...]) -> list[Any]:
    dtypes = [None] * len(args) if parts.input_types is None else parts.input_types
    if len(args) != len(dtypes):
        raise ContractError(
            f"The Defun {op_name(parts.func)} has {len(dtypes)} input types, but got {len(args)} arguments."
        )
    return [tf.convert_to_tensor(x, dtype) for x, dtype in zip(args, dtypes)]


def _body(parts: _tf.DefunParts, *inputs: Any) -> list[Any]:
    with suspended():  # In TF1 the body was a graph of its own, which the caller's maps did not reach.
        result = parts.func(*inputs)
    results = () if result is None else result if isinstance(result, (list, tuple)) else [result]
    return [tf.convert_to_tensor(y) for y in results]


def _as_gradient(grad_func: Any) -> Gradient:
    """`grad_func` as `grad(op, *dys)`. It is one object for all calls, which `compare` counts as one rule."""

    @functools.wraps(_tf.parts_of(grad_func).func)
    def gradient(op: Any, *dys: Any) -> Any:
        seeds = [tf.zeros_like(y) if dy is None else dy for dy, y in zip(dys, op.outputs)]
        return call(type(grad_func).__call__, grad_func, *op.inputs, *seeds)

    return vars(grad_func).setdefault("_tfgrad2_gradient", gradient)
