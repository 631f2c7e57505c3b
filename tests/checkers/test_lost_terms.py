"""Mistakes that no call can observe, and `check_gradient` finds: lost terms and overwritten buffers."""

import functools
import math
import types

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tfgrad2 import tf_fn, with_gradient
from tfgrad2.testing import check_gradient

X = np.array([1.0, 2.0])


def rejection(fn, *inputs, **options):
    with pytest.raises(AssertionError) as caught:
        check_gradient(fn, *inputs, **options)
    return str(caught.value)


def square_grad(op, dy):
    return 2 * op.inputs[0] * dy


def test_an_attribute_that_the_next_call_overwrites(mode):
    class Square:
        def __call__(self, x):
            self.slope = 2 * x
            return x * x

    square = Square()
    op = with_gradient(square, lambda op, dy: square.slope * dy)
    message = rejection(lambda a, x: a + op(x), X, X)
    assert "gradient of inputs[1] is wrong if fn runs again before the backward pass" in message
    assert "saves=True" in message


def test_a_second_call_leaves_loops_and_variables_alone(mode):
    op, w = with_gradient(np.square, square_grad), tf.compat.v1.Variable(X, use_resource=True)

    def fn(x, _, n):
        y = tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, tf.sin(op(y) * w)), [0, x])[1]
        return tf.cond(n > 0, lambda: y, lambda: -y), x, n

    check_gradient(fn, X / 2, w, 2)
