"""TensorFlow's tables of op types and gradient functions."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

import tensorflow as tf

from tfgrad2.errors import UnsupportedError
from tfgrad2.overrides._tf.patches import PrivateModule, find, unsupported
from tfgrad2.overrides._tf.state import Gradient

ops = PrivateModule("framework.ops", "_gradient_registry._registry", "executing_eagerly_outside_functions")


@functools.lru_cache(maxsize=None)
def _op_lookup() -> Callable[[str], Any]:
    lookup = find("framework.op_def_registry:get")
    table = find("framework.op_def_registry:get_registered_ops")  # Up to 2.0.
    if lookup is None and table is None:
        raise unsupported("it lacks framework.op_def_registry:get")
    return lookup or (lambda op_type: table().get(op_type))


def op_def(op_type: str) -> Any:
    """The definition of an op type, or None."""
    return _op_lookup()(op_type)


def is_op_type(key: object) -> bool:
    """Whether `key` names a built-in op, or one from a loaded library."""
    if not isinstance(key, str):
        return False
    return (key[:1].isupper() and hasattr(tf.raw_ops, key)) or op_def(key) is not None


def has_inputs(op_type: str) -> bool:
    return bool(op_def(op_type).input_arg)


def op_types() -> list[str]:
    return [name for name in dir(tf.raw_ops) if name[0].isupper()]


def gradient_names() -> list[str]:
    return list(ops._gradient_registry.list())


def find_gradient(name: str) -> Gradient | None:
    """The gradient function registered under `name`, or None if there is no such entry."""
    try:
        return ops._gradient_registry.lookup(name) or _no_gradient
    except LookupError:
        return None


def unregister_gradient(name: str) -> None:
    """Take a name out of the registry. Where that is out of reach the entry stays, and costs memory."""
    with contextlib.suppress(UnsupportedError, AttributeError):
        ops._gradient_registry._registry.pop(name, None)


def _no_gradient(op: Any, *dys: Any) -> list[None]:
    return [None] * len(op.inputs)


def own_gradient(op: Any, *dys: Any) -> Any:
    """What TensorFlow computes for `op` when nothing is overridden."""
    if hasattr(type(op), "own_gradient"):  # An activation or a layer.
        return op.own_gradient(*dys)
    gradient = find_gradient(op.type)
    if gradient is None:
        raise UnsupportedError(
            f"TensorFlow has no gradient for {op.type}, so there is no default to use. "
            "Compute the whole gradient in the rule."
        )
    return gradient(op, *dys)


def stock_overrides() -> dict[str, str]:
    """The `Graph.gradient_override_map` that is in force."""
    return {} if tf.executing_eagerly() else dict(tf.compat.v1.get_default_graph()._gradient_override_map)


def eager_is_enabled() -> bool:
    """Whether this code runs eagerly, or is traced for a caller that does."""
    return ops.executing_eagerly_outside_functions()


def set_message(error: Any, message: str) -> None:
    """Change what a `tf.errors.OpError` says."""
    error._message = message


def is_refusal_of_tf_gradients(error: BaseException) -> bool:
    """Whether `tf.gradients` raised this because it was called eagerly."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return (
        type(error) is RuntimeError
        and last is not None
        and last.tb_frame.f_code.co_name == "_GradientsHelper"
    )
