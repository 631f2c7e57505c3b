"""A tf_fn gradient can hand a saved Python object to another op, as that of `implicit` does."""

import gc
import weakref

import numpy as np
import tensorflow as tf

from tests.support import assert_close
from tfgrad2 import shapes, tf_fn, with_gradient
from tfgrad2._op import saved
from tfgrad2.core import CustomOp
from tfgrad2.testing import run

X = np.array([1.0, 2.0])
living = weakref.WeakSet()


class Factor:
    def __init__(self, value):
        self.value = value
        living.add(self)


def times(x, handle):
    with saved.opened(handle, "times") as factor:
        return factor.value * x


scale = with_gradient(times, tf_fn(lambda op, dy: (scale(dy, op.inputs[1]), None)), shape=shapes.like(0))
triple = CustomOp(
    lambda x: (3 * x, Factor(3)),
    tf_fn(lambda op, dy: scale(dy, op.saved)),
    {"saves": True, "saves_handle": True},
)


def slope(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = triple(x) ** 2
    return tape.gradient(y, x)


def test_the_second_derivative_reads_the_object(mode):
    first, (second,) = run(slope, X, mode=mode)
    assert_close(first, 18 * X)
    assert_close(second, [18, 18])


def test_the_object_goes_with_the_tape():
    gc.collect()
    x, before = tf.constant(X), len(living)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = triple(x)
    assert len(living) == before + 1
    tape.gradient(y, x)
    del tape, y
    gc.collect()
    assert len(living) == before
