"""Ops for the Keras tests. Fresh processes import this module to define them."""

import numpy as np
import tensorflow as tf

import tfgrad2


def _cube_grad(op, dy):
    return 3 * op.inputs[0] ** 2 * dy


def _affine(x, w, b=0.0, *, powers=(1,)):
    assert isinstance(powers, tuple)
    return sum(x**n for n in powers) * w + b


def _affine_grad(op, dy):
    x, w, *b = op.inputs
    powers = op.kwargs["powers"]
    return (dy * w * sum(n * x ** (n - 1) for n in powers), dy * sum(x**n for n in powers), *[dy for _ in b])


cube = tfgrad2.with_gradient(lambda x: x**3, _cube_grad, name="cube", export_name="tests.keras.cube")
unexported = tfgrad2.with_gradient(lambda x: x**3, _cube_grad, name="unexported")
affine = tfgrad2.with_gradient(_affine, _affine_grad, name="affine", export_name="tests.keras.affine")

#: Its gradient is wrong on purpose, so that TensorFlow's own cannot pass for it.
fivefold = tfgrad2.with_gradient(
    tfgrad2.tf_fn(tf.square), tfgrad2.tf_fn(lambda op, dy: 5 * dy), export_name="tests.keras.fivefold"
)

#: Nested inputs, and outputs of two shapes and dtypes.
total = tfgrad2.with_gradient(
    lambda d, c: (np.sum(d["a"] * d["b"][0] * d["b"][1] * c, -1), np.argmax(d["a"], -1)),
    lambda op, dy, _: (
        {
            "a": dy[:, None] * op.inputs[0]["b"][0] * op.inputs[0]["b"][1] * op.inputs[1],
            "b": (dy[:, None] * op.inputs[0]["a"] * op.inputs[0]["b"][1] * op.inputs[1], None),
        },
        None,
    ),
    shape=lambda d, c: (d["a"][:1], d["a"][:1]),
    dtype=(np.float32, np.int64),
    name="total",
    export_name="tests.keras.total",
)
