"""x³ in each mix of languages, and ways to run it that `testing.run` does not cover."""

import numpy as np
import pytest
import tensorflow as tf

from tfgrad2 import tf_fn, with_gradient

X = np.array([1.0, 2.0], np.float32)


def cube_fwd(x):
    return x * x * x


def cube_grad(op, dy):
    return 3 * op.inputs[0] * op.inputs[0] * dy


def numpy_code(function):
    return function


cube = with_gradient(cube_fwd, cube_grad, name="cube")

#: Parametrises `fwd_is` and `grad_is` with the mark of each language. Operators work in both.
languages = pytest.mark.parametrize(
    "fwd_is, grad_is",
    [(numpy_code, numpy_code), (numpy_code, tf_fn), (tf_fn, numpy_code), (tf_fn, tf_fn)],
    ids=["np-np", "np-tf", "tf-np", "tf-tf"],
)
each_language = pytest.mark.parametrize("code", [numpy_code, tf_fn], ids=["np", "tf"])


def hide_shape(x, shape=None):
    """`x` with less of a static shape, in the modes that have one."""
    if tf.executing_eagerly():
        return x
    hidden = tf.reshape(x, tf.compat.v1.placeholder_with_default(tf.shape(x), None))
    hidden.set_shape(shape)
    return hidden


def gradient_of(fn):
    """The gradient of `sum(fn(x))` as a function, by the means of the current mode."""

    def gradient(x):
        if not (tf.executing_eagerly() or tf.compat.v1.get_default_graph().building_function):
            return tf.compat.v1.gradients(fn(x), x)[0]
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
        return tape.gradient(y, x)

    return gradient
