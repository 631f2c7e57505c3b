"""Recipes: functions that pass a tensor on and change its gradient."""

from __future__ import annotations

import copy
import functools
import inspect
import numbers
from typing import Any, Callable, cast

import numpy as np
import tensorflow as tf

from tfgrad2._base import pickles, structure
from tfgrad2._base.user_functions import F, named_after, tf_fn
from tfgrad2._op.export import names
from tfgrad2._tf.autograph import unconverted
from tfgrad2._tf.tensors import is_differentiable, widened
from tfgrad2.core import KerasFunction, keras_layers, with_gradient
from tfgrad2.errors import ContractError
from tfgrad2.op import Op


def _unchanged(x: Any, setting: Any) -> Any:
    return tf.identity(x)


def _backward_only(name: str, change: Callable[[Any, Any], Any], jvp: Any = None) -> Callable[..., Any]:
    """An op that passes `x` on, and `change(dy, setting)` back."""

    def grad(op: Op, dy: Any) -> tuple[Any, None]:
        dy = widened(dy)  # Scaled losses overflow half precision on the way.
        return change(dy, tf.cast(op.inputs[1], dy.dtype)), None

    op = with_gradient(tf_fn(_unchanged), tf_fn(grad), jvp=jvp, name=name)
    return lambda x, setting: op(_one_tensor(name, x), _constant(setting, x))


def _one_tensor(name: str, x: Any) -> Any:
    if not structure.is_input_leaf(x):
        raise ContractError(
            f"{name} takes one tensor, but got {structure.describe(x)}. Use tf.nest.map_structure."
        )
    return x


def _constant(setting: Any, x: Any) -> Any:
    """A scale or a limit as an input of the op: a variable is read in the forward pass, and not trained."""
    if tf.is_tensor(setting):
        return tf.stop_gradient(setting)
    is_half = tf.is_tensor(x) and x.dtype in (tf.float16, tf.bfloat16)
    return np.asarray(setting, np.float32) if is_half else setting  # A Python float would follow x.


def _check_limit(name: str, limit: Any) -> None:
    if isinstance(limit, tuple):
        raise ContractError(f"{name}= bounds a magnitude, so it is one number, not the range {limit}.")
    if isinstance(limit, (numbers.Real, list, np.ndarray)) and not np.all(np.asarray(limit) >= 0):
        raise ContractError(f"{name}= bounds a magnitude, so it must be at least 0, but is {limit}.")


def _real(dy: Any) -> Any:
    if dy.dtype.is_complex:
        raise ContractError("clip_gradient needs real numbers. Clip the real and imaginary parts apart.")
    return dy


def _within_value(dy: Any, value: Any) -> Any:
    return tf.maximum(tf.minimum(_real(dy), value), -value)


def _within_norm(dy: Any, norm: Any) -> Any:
    is_zero = tf.cast(tf.equal(norm, 0), dy.dtype)  # TensorFlow would divide 0 by 0.
    return tf.clip_by_norm(_real(dy), norm + is_zero) * (1 - is_zero)


_reverse = _backward_only("reverse_gradient", lambda dy, scale: -scale * dy)
_scale = _backward_only("scale_gradient", lambda dy, scale: scale * dy)
# Clipping is not linear, so forward mode cannot transpose it; tangents pass unchanged.
_same_tangent = tf_fn(lambda op, tangent, _: tangent)
_clip_by_value = _backward_only("clip_gradient", _within_value, _same_tangent)
_clip_by_norm = _backward_only("clip_gradient", _within_norm, _same_tangent)


def _recipe(name: str) -> Callable[[F], F]:
    """Mark a function of `x` that Keras files store as `name`. It trains no variable that it is given."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        index = list(signature.parameters).index("x")

        def call(*args: Any, **keywords: Any) -> Any:
            layers = keras_layers()
            if layers.has_symbolic(args[index : index + 1] or (keywords.get("x"),)):
                return layers.call_as_layer(call, args, keywords)
            return function(*args, **keywords)

        names.recipes[name] = named_after(function, call)
        if not function.__name__.startswith("_"):
            call.__module__ = "tfgrad2"  # Where pickles find it, wherever it is defined.
        return cast(F, unconverted(call))

    return decorate


@_recipe("reverse_gradient")
def reverse_gradient(x: Any, scale: Any = 1.0) -> Any:
    """Pass `x` on, and multiply its gradient by `-scale`.

    >>> tfgrad2.testing.run(lambda x: 3 * tfgrad2.reverse_gradient(x), [1.0], mode="eager")[1][0].tolist()
    [-3.0]

    Args:
        x: A floating or complex tensor.
        scale: A number, tensor or variable that broadcasts to `x`. It gets no gradient.

    Returns:
        A tensor with the values of `x`.

    Raises:
        ContractError: If `x` is a tuple, list or dict of tensors.
    """
    return _reverse(x, scale)


@_recipe("scale_gradient")
def scale_gradient(x: Any, scale: Any) -> Any:
    """Pass `x` on, and multiply its gradient by `scale`.

    >>> tfgrad2.testing.run(lambda x: tfgrad2.scale_gradient(x, 0.5), [1.0], mode="eager")[1][0].tolist()
    [0.5]

    Args:
        x: A floating or complex tensor.
        scale: A number, tensor or variable that broadcasts to `x`. It gets no gradient.

    Returns:
        A tensor with the values of `x`.

    Raises:
        ContractError: If `x` is a tuple, list or dict of tensors.
    """
    return _scale(x, scale)


@_recipe("clip_gradient")
def clip_gradient(x: Any, value: Any = None, *, norm: Any = None) -> Any:
    """Pass `x` on, and clip its gradient by value or by norm.

    >>> clipped = lambda x: tfgrad2.clip_gradient(x, 2.0)
    >>> tfgrad2.testing.run(clipped, [0.0, 0.0], dy=[1.0, -5.0], mode="eager")[1][0].tolist()
    [1.0, -2.0]

    Args:
        x: A real tensor.
        value: The largest magnitude of each element of the gradient: a number, tensor or variable.
        norm: The largest L2 norm of the whole gradient, likewise. Give exactly one of the two.

    Returns:
        A tensor with the values of `x`. In forward mode, tangents pass unchanged.

    Raises:
        ContractError: If both limits or neither are given, if one is negative, or if the gradient is complex.
    """
    if (value is None) == (norm is None):
        given = "neither" if value is None else "both"
        raise ContractError(f"clip_gradient needs exactly one of value= and norm=, but got {given}.")
    _check_limit("value", value)
    _check_limit("norm", norm)
    return _clip_by_value(x, value) if norm is None else _clip_by_norm(x, norm)


@unconverted
def straight_through(
    fn: Callable[..., Any], clip: Any = None, *, export_name: str | None = None
) -> Callable[..., Any]:
    """Make a function with exactly `fn`'s values and the gradient of the identity.

    >>> binarize = tfgrad2.straight_through(tf.sign, clip=1.0)
    >>> y, (dx,) = tfgrad2.testing.run(binarize, [-0.5, 1e8], mode="eager")
    >>> y.tolist(), dx.tolist()
    ([-1.0, 1.0], [1.0, 0.0])

    Args:
        fn: TensorFlow code `fn(x, *settings, **keywords)` that returns floats in the shape of `x`. Pass it
            the tensors and variables that it needs as `settings`, which get no gradient.
        clip: The gradient is zero where `abs(x) > clip`; or, for a pair `(low, high)`, where `x` is outside
            that range. Each is a number or a variable, and None leaves a side open.
        export_name: The name under which Keras files store `fn`.

    Returns:
        A function with the arguments of `fn`.

    Raises:
        ContractError: If `fn` is not TensorFlow code, or `clip` is negative or no range.
    """
    if not callable(fn):
        raise ContractError(
            f"straight_through takes a function, as in straight_through(tf.sign)(x), but got {fn!r}."
        )
    if isinstance(fn, np.ufunc) or (getattr(fn, "__module__", None) or "").startswith("numpy"):
        raise ContractError(
            "straight_through takes TensorFlow code. For NumPy, use with_gradient(fn, lambda op, dy: dy)."
        )
    if isinstance(clip, tuple):
        _check_range(clip)
    else:
        _check_limit("clip", clip)
    # AutoGraph on 1.15 and 2.0 looks for the mark before it unwraps a partial.
    return unconverted(_StraightThrough(_call_straight_through, _exported(fn, export_name), clip))


class _StraightThrough(functools.partial, KerasFunction):  # type: ignore[type-arg]
    """What `straight_through` returns. As a partial, it shows its arguments to a Keras layer."""

    def __reduce__(self) -> Any:
        fn, clip = self.args
        keywords = {"export_name": fn.export_name} if isinstance(fn, names.Named) else {}
        return pickles.call, ("straight_through", (names.unnamed(fn), clip), keywords)

    def __deepcopy__(self, memo: Any) -> _StraightThrough:
        return unconverted(_StraightThrough(self.func, *copy.deepcopy(self.args, memo)))


def _exported(fn: Callable[..., Any], export_name: Any) -> Callable[..., Any]:
    if export_name is None:
        return fn
    if not (isinstance(export_name, str) and export_name):
        raise ContractError(f"export_name= must be a string that is not empty, but got {export_name!r}.")
    keras_layers()  # Importing it lets Keras load a model that holds `fn`.
    return names.Named(fn, export_name)


def _check_range(clip: tuple[Any, ...]) -> None:
    is_pair = len(clip) == 2 and not any(isinstance(end, (str, tuple)) for end in clip)
    is_static = is_pair and all(isinstance(end, (numbers.Real, list, np.ndarray)) for end in clip)
    if not is_pair or (is_static and not np.all(np.less_equal(*clip))):
        raise ContractError(f"A tuple as clip= is a range (low, high) with low <= high, but got {clip}.")


@_recipe("straight_through")
def _call_straight_through(_fn: Callable[..., Any], _clip: Any, x: Any, *rest: Any, **keywords: Any) -> Any:
    if isinstance(_clip, tuple):
        limits = [side * np.inf if end is None else end for side, end in zip((-1, 1), _clip)]
    else:
        limits = [] if _clip is None else [_clip]
    clip = tuple(_constant(limit, x) for limit in limits)
    settings = tuple(tf.stop_gradient(value) if tf.is_tensor(value) else value for value in rest)
    return _straight_through(_one_tensor("straight_through", x), clip, settings, _fn=_fn, **keywords)


def _apply(x: Any, clip: Any, settings: Any, *, _fn: Callable[..., Any], **keywords: Any) -> Any:
    y = tf.convert_to_tensor(_fn(x, *settings, **keywords))
    if not is_differentiable(y) or not y.shape.is_compatible_with(x.shape):
        raise ContractError(
            f"To pass a gradient straight through, {getattr(_fn, '__name__', _fn)} must return floats of "
            f"shape {x.shape}, but returned {y.dtype.name} of shape {y.shape}. Cast or reshape inside it."
        )
    return y


def _pass_through(op: Op, dy: Any) -> tuple[Any, ...]:
    x, clip, _ = op.inputs
    if not clip:
        return dy, None, None
    if len(clip) == 1:
        magnitude = tf.abs(x)
        is_outside = magnitude > tf.cast(clip[0], magnitude.dtype)
    elif x.dtype.is_complex:
        raise ContractError("A range as clip= needs real numbers. For complex ones, bound the magnitude.")
    else:
        is_outside = (x < tf.cast(clip[0], x.dtype)) | (x > tf.cast(clip[1], x.dtype))
    return tf.compat.v2.where(is_outside, tf.zeros_like(dy), dy), None, None


_straight_through = with_gradient(tf_fn(_apply), tf_fn(_pass_through), name="straight_through")
