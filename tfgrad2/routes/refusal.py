"""A gradient that is an error, but only if a cotangent other than zero arrives.

Persistent and nested tapes trace higher-order gradients that nobody asks for, and feed them zeros. So in a
graph the refusal has to wait for the run.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._tf import callbacks, vectorize
from tfgrad2._tf.tensors import is_eager, widened

#: The op that raises a refusal when a graph runs.
OP_TYPE = "ParseExample"
_FEATURE = "a derivative"
_HOLDS_A_ZERO = tf.train.Example()  # The protobuf of TF 1.15 takes no dict for the value of a map.
_HOLDS_A_ZERO.features.feature[_FEATURE].float_list.value.append(0.0)

#: Ops that only move the elements of their first input.
_MOVES = frozenset({"BroadcastTo", "Identity", "Reshape", "UnsortedSegmentSum"})


def zeros_or_error(
    error: Exception, like: Sequence[Any], cotangents: Sequence[Any], compiled: bool = False
) -> list[Any]:
    """Zeros like each of `like`, whose computation raises `error` unless the cotangents are all zero."""
    cotangents = [tf.convert_to_tensor(t) for t in cotangents if t is not None]
    arrived, text = _is_nonzero(cotangents), f"{type(error).__name__}: {error}"
    if tf.executing_eagerly():
        if arrived:
            raise type(error)(*error.args)
        return [tf.zeros_like(x) for x in like]
    if compiled:  # XLA has no way to raise.
        zero = tf.where(arrived, float("nan"), 0.0)
    elif all(map(is_eager, like)) and vectorize.is_on():  # An eager Jacobian, which may run Python.
        if any(map(_is_known_nonzero, cotangents)):
            raise type(error)(*error.args)
        zero = _zero_or_raise(error, arrived)
    else:
        zero = _zero_or_fail(text, arrived)
    zero *= signal(cotangents)
    return [tf.zeros_like(x) + tf.cast(zero, x.dtype) for x in like]


def _zero_or_fail(text: str, arrived: Any) -> Any:
    """Zero, or a failure whose message is `text`.

    An assertion would not do: it is stateful, so a function runs it even where the zero is not needed. And a
    loaded model may have no Python for a callback. This op has neither fault, and its message for an example
    that lacks a feature starts with the example's name.
    """
    example = tf.gather([[_HOLDS_A_ZERO.SerializeToString()], [b""]], tf.cast(arrived, tf.int32))
    parsed = tf.raw_ops.ParseExample(
        serialized=example,
        names=[f"{text}\nRaised by tfgrad2"],
        sparse_keys=[],
        sparse_types=[],
        dense_keys=[_FEATURE],
        dense_defaults=[tf.zeros([0])],
        dense_shapes=[()],
        name="tfgrad2_refusal",
    )
    return tf.reshape(parsed.dense_values[0], ())


def _zero_or_raise(error: Exception, arrived: Any) -> Any:
    def check(flag: Any) -> Any:
        if flag:
            raise type(error)(*error.args)
        return np.float32(0)

    op = callbacks.add(callbacks.stateless, check, [arrived], [tf.float32], "refusal", "a refusal")
    vectorize.convert_op(op, lambda batch: ([_zero_or_raise(error, tf.reduce_any(batch.tensors[0]))], False))
    op.outputs[0].set_shape(())
    return op.outputs[0]


def signal(cotangents: Sequence[Any]) -> Any:
    """A scalar that is zero only if all cotangents are. Forward mode needs it to be differentiable."""
    total = tf.add_n([tf.reduce_sum(tf.cast(tf.math.real(t), tf.float32)) for t in cotangents])
    return tf.cast(_is_nonzero(cotangents), tf.float32) + (total - tf.stop_gradient(total))


def _is_nonzero(cotangents: Sequence[Any]) -> Any:
    return tf.reduce_any([tf.reduce_any(tf.not_equal(t, tf.zeros_like(t))) for t in map(widened, cotangents)])


def _is_known_nonzero(cotangent: Any) -> bool:
    """Whether a cotangent is a constant other than zero, moved about, as the row of a plain Hessian is."""
    while not is_eager(cotangent) and cotangent.op.type in _MOVES:
        cotangent = cotangent.op.inputs[0]
    value = tf.get_static_value(cotangent)
    return value is not None and value.size > 0 and bool((value != 0).all())
