"""TensorFlow's tables of op types and gradient functions."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry, ops

from tfgrad2._tf.hooks.state import Gradient
from tfgrad2.errors import UnsupportedError

gradients = ops._gradient_registry


def op_def(op_type: str) -> Any:
    """The definition of an op type, or None."""
    if hasattr(op_def_registry, "get"):
        return op_def_registry.get(op_type)
    return op_def_registry.get_registered_ops().get(op_type)  # Up to 2.0.


def op_types() -> list[str]:
    return [name for name in dir(tf.raw_ops) if name[0].isupper()]


def gradient_names() -> list[str]:
    return list(gradients.list())


def find_gradient(name: str) -> Gradient | None:
    """The gradient function registered under `name`, or None if there is no such entry."""
    try:
        return gradients.lookup(name) or _no_gradient
    except LookupError:
        return None


def _no_gradient(op: Any, *dys: Any) -> list[None]:
    return [None] * len(op.inputs)


def own_gradient(op: Any, *dys: Any) -> Any:
    """What TensorFlow computes for `op` when nothing is overridden."""
    gradient = find_gradient(op.type)
    if gradient is None:
        raise UnsupportedError(
            f"TensorFlow has no gradient for {op.type}, so there is no default to use. "
            "Compute the whole gradient in the rule."
        )
    return gradient(op, *dys)


def stock_overrides() -> dict[str, str]:
    """The `Graph.gradient_override_map` that is in force."""
    return {} if tf.executing_eagerly() else dict(ops.get_default_graph()._gradient_override_map)


def eager_is_enabled() -> bool:
    """Whether this code runs eagerly, or is traced for a caller that does."""
    return ops.executing_eagerly_outside_functions()
