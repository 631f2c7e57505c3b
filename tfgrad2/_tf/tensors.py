"""Small questions about tensors, and the eager fast path: tensors to and from arrays without a copy."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from typing import Any, ContextManager

import numpy as np
import tensorflow as tf

from tfgrad2._tf.extras import Extra, find


def is_eager(value: Any) -> bool:
    """Whether a value is a tensor that holds its numbers."""
    return isinstance(value, tf.Tensor) and hasattr(type(value), "numpy")


def static_shape(tensor: Any) -> tuple[int | None, ...] | None:
    shape = tensor.shape
    return None if shape.rank is None else tuple(shape.as_list())


def is_differentiable(tensor: Any) -> bool:
    return _is_differentiable(tensor.dtype)


@functools.lru_cache(maxsize=None)
def _is_differentiable(dtype: Any) -> bool:
    return dtype.is_floating or dtype.is_complex


def dense(seed: Any, like: Any) -> Any:
    """A cotangent or a tangent of `like` as a tensor of its dtype; zeros for None."""
    if seed is None:
        return tf.zeros_like(like)
    if not isinstance(seed, tf.Tensor):
        seed = tf.convert_to_tensor(seed)
    return seed if seed.dtype is like.dtype or seed.dtype == like.dtype else tf.cast(seed, like.dtype)


def widened(tensor: Any) -> Any:
    """Half precision as float32: old versions lack kernels for it, and sums overflow it."""
    return tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tensor


@functools.lru_cache(maxsize=1024)
def node_name(label: str) -> str:
    """A label in the characters that the name of an op may have."""
    return re.sub(r"[^A-Za-z0-9_.]+", "_", label).strip("_.") or "op"


def _look_up_fast_path() -> dict[str, Any]:
    kind, context = find("framework.ops:EagerTensor"), find("eager.context:context")
    string = tf.string.as_datatype_enum

    def adopt(array: Any) -> Any:
        # Looking up the empty name, which means the host too, takes longer than all the rest.
        return kind(array, context().device_name or None, string if array.dtype.kind == "O" else None)

    def layout(tensor: Any) -> tuple[Any, ...]:
        return tensor._datatype_enum(), tensor._shape_tuple()

    return {
        "kind": kind,  # The class of eager tensors.
        "buffer": operator.methodcaller("_numpy"),  # A tensor's own memory, which must not be written to.
        "adopt": adopt,  # A tensor that may share an array's memory, so nothing else may hold the array.
        "layout": layout,  # A tensor's dtype and shape, as something to hash.
    }


def _prove_fast_path(api: Any) -> bool:
    with tf.device("/device:CPU:0"):
        known = tf.constant([2.0, 3.0])
        made = api.adopt(np.array([2.0, 3.0], np.float32))
        others = tf.constant([2, 3]), tf.constant([2.0])
    return (
        type(known) is api.kind
        and api.buffer(made).tolist() == made.numpy().tolist() == [2, 3]
        and api.layout(made) == api.layout(known)
        and len({api.layout(tensor) for tensor in (known, *others)}) == 3
    )


#: Read it only in eager code.
FAST_PATH = Extra("eager fast path", "eager ops are slower", _look_up_fast_path, _prove_fast_path)


def _prove_eager_mode(api: Any) -> bool:
    with tf.Graph().as_default(), api.eager_mode():
        return tf.executing_eagerly()


_EAGER_MODE = Extra(
    "eager mode for callbacks",
    "without eager execution, TensorFlow code cannot run beside NumPy code in one callback",
    lambda: {"eager_mode": find("eager.context:eager_mode")},
    _prove_eager_mode,
)


def eager_mode() -> ContextManager[Any]:
    """Eager execution for a while, also in a process that has never enabled it."""
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    return _EAGER_MODE.require("TensorFlow code inside a callback of a TF1 program").eager_mode()
