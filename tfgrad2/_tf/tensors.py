"""Eager tensors to and from arrays, without the copies that the public functions make."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import composite_tensor, ops

EagerTensor = ops.EagerTensor
CompositeTensor = composite_tensor.CompositeTensor

#: Eager execution for a while, also in a process that has never enabled it.
eager_mode = context.eager_mode


def buffer(tensor: Any) -> Any:
    """A tensor's own memory as an array, or as a scalar. It must not be written to."""
    return tensor._numpy()


def adopt(array: Any) -> Any:
    """A tensor that may share the array's memory, so nothing else may hold the array."""
    current = context.context()
    current.ensure_initialized()
    return EagerTensor(
        array, current.device_name, tf.string.as_datatype_enum if array.dtype == object else None
    )


def static_shape(tensor: Any) -> tuple[int | None, ...] | None:
    return tensor._shape_tuple()


def layout(tensor: Any) -> tuple[Any, ...]:
    """An eager tensor's dtype and shape, as something to hash."""
    return tensor._datatype_enum(), tensor._shape_tuple()
