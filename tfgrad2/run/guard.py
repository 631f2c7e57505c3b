"""Refusing derivatives that nobody has supplied, where TensorFlow would drop their terms.

Persistent and nested tapes trace higher-order gradients that nobody asks for, and feed them zeros. So a
refusal fires at run time, and only when a cotangent that is not zero arrives.
"""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from tfgrad2 import routes
from tfgrad2._tf import graphs, tape
from tfgrad2.errors import UnsupportedError
from tfgrad2.routes.link import Backward, Link, is_differentiable, tag

_RECIPE = (
    "For a higher order, make the derivative an op of its own and call it from a tf_fn gradient: "
    "slope = with_gradient(df, df_grad); f = with_gradient(fwd, tf_fn(lambda op, dy: dy * slope(op.inputs[0])))."
)
_REASONS = {
    "grad": f"a NumPy gradient cannot be differentiated again. {_RECIPE} For forward mode, pass jvp=.",
    "jvp": "a NumPy jvp cannot be differentiated again. Write it in TensorFlow and mark it with tf_fn.",
    "saved": "op.saved cannot be differentiated. For a higher order, compute that value from op.inputs or "
    "op.outputs in the tf_fn gradient. For forward mode, pass jvp=.",
}


def is_needed() -> bool:
    """Whether anything could differentiate the ops that are made now."""
    return not tf.executing_eagerly() or tape.could_possibly_record()


def attach(name: str, outputs: list[Any], inputs: list[Any], backward: Backward) -> list[Any]:
    """A link within a backward pass. In a graph, `tf.custom_gradient` would only add tracing time."""
    if tf.executing_eagerly():
        return routes.attach(name, [tape.detached(t) for t in outputs], inputs, backward)
    return tag(Link(name, backward, len(outputs), len(inputs)), outputs + inputs)


def refuse(name: str, what: str, values: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
    """`values`, such that differentiating them for `sources` is an error. `what` is a key of `_REASONS`."""
    if not values or not is_needed():
        return list(values)
    guarded = [value for value in values if is_differentiable(value)]
    sources = [t for t in sources if tf.is_tensor(t) and is_differentiable(t)]
    if not guarded or not sources:
        return list(values)
    message, compiled = f"{name}: {_REASONS[what]}", graphs.in_xla()

    def backward(inputs: list[Any], _: list[Any], cotangents: list[Any]) -> list[Any]:
        cotangents = [tf.convert_to_tensor(t) for t in cotangents if t is not None]
        arrived = _is_nonzero(cotangents)
        if tf.executing_eagerly():
            if arrived:
                raise UnsupportedError(message)
            return [tf.zeros_like(x) for x in inputs]
        if compiled:  # XLA has no way to raise.
            zero = tf.where(arrived, float("nan"), 0.0)
        else:
            # Unlike an assertion, this op is dropped where its result is not needed, and it needs no Python.
            zero = tf.strings.to_number(
                tf.gather(["0", f"UnsupportedError: {message}"], tf.cast(arrived, tf.int32))
            )
        zero *= signal(cotangents)
        return [tf.zeros_like(x) + tf.cast(zero, x.dtype) for x in inputs]

    if not tf.executing_eagerly() and graphs.in_stored_gradient():
        linked = iter([tf.raw_ops.PreventGradient(input=value, message=message) for value in guarded])
    else:
        linked = iter(attach(name, guarded, sources, backward))
    return [next(linked) if is_differentiable(value) else value for value in values]


def signal(cotangents: Sequence[Any]) -> Any:
    """A scalar that is zero only if all cotangents are. It is differentiable, since forward mode transposes it."""
    total = tf.add_n([tf.reduce_sum(tf.cast(tf.math.real(t), tf.float32)) for t in cotangents])
    return tf.cast(_is_nonzero(cotangents), tf.float32) + (total - tf.stop_gradient(total))


def _is_nonzero(cotangents: Sequence[Any]) -> Any:
    # Old versions lack these kernels for half precision.
    wide = [tf.cast(t, tf.float32) if t.dtype.size < 4 else t for t in cotangents]
    return tf.reduce_any([tf.reduce_any(tf.not_equal(t, tf.zeros_like(t))) for t in wide])
