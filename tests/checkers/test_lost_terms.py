"""Mistakes that no call can observe, and `check_gradient` finds: lost terms and overwritten buffers."""

import copy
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


class Scaler:
    def __init__(self, h):
        self.h = h

    def __call__(self, a):
        return a * np.asarray(self.h)


#: Ways for NumPy code to multiply by a tensor `h` that is not its argument.
CLOSURES = {
    "cell": lambda h: lambda a: np.multiply(a, h),
    "numpy": lambda h: lambda a: a * h.numpy(),
    "default": lambda h: lambda a: (lambda b=h: a * np.array(b))(),
    "dict": lambda h: (lambda d: lambda a: a * np.asarray(d["h"]))({"h": h}),
    "attribute": lambda h: (lambda o: lambda a: a * np.asarray(o.h))(types.SimpleNamespace(h=h)),
    "partial": lambda h: functools.partial(np.multiply, h),
    "method": lambda h: Scaler(h).__call__,
    "object": Scaler,
}


def scaled(kind, h, x):
    scale = CLOSURES[kind](h)
    return with_gradient(scale, lambda op, dy: scale(dy))(x)


@pytest.mark.parametrize("kind", CLOSURES)
@pytest.mark.once
def test_a_term_lost_through_a_closure(kind):
    message = rejection(lambda x: scaled(kind, 3 + x, x), X)
    assert message.startswith("The gradient of inputs[0] is wrong")
    assert "a term is lost" in message and "pass it as a positional argument" in message


def test_a_closure_that_holds_a_constant_loses_nothing():
    check_gradient(lambda x: scaled("cell", tf.constant(X), x), X)


@pytest.mark.parametrize(
    "make", [tf.constant, lambda x: tf.Variable(x, trainable=False)], ids=["tensor", "variable"]
)
def test_an_input_that_reaches_the_op_only_through_a_closure(make):
    message = rejection(lambda x, h: scaled("numpy", h, x), X, make(X))
    assert "The gradient of inputs[1] is wrong" in message and "a term is lost" in message


def test_a_term_lost_through_a_keyword():
    op = with_gradient(lambda x, gain: gain * x, lambda op, dy: op.kwargs["gain"] * dy)
    assert "or a keyword is a constant" in rejection(lambda x: op(x, gain=float(x[0])), X)


def test_a_term_lost_through_numpy_in_a_tf_fn_forward():
    def fn(x):
        return with_gradient(tf_fn(lambda a: a * x.numpy()), tf_fn(lambda op, dy: dy * x))(x)

    assert "TensorFlow ops in place of NumPy" in rejection(fn, X)


def test_a_tensor_that_an_eager_tf_fn_leaves_behind():
    def fn(x):
        left = []
        op = with_gradient(tf_fn(lambda a: left.append(a * a) or a), tf_fn(lambda op, dy: dy))
        return op(x) + left[0]

    assert "return every tensor that is used later" in rejection(fn, X)


SQUARES = {
    "numpy": lambda x: x.numpy() ** 2,
    "ufunc": np.square,
    "asarray": lambda x: np.asarray(2 * x) * x / 2,
    "scipy": lambda x: scipy.special.xlogy(x * x, np.e),
    "float": lambda x: math.pow(float(x), 2),
}


@pytest.mark.parametrize("kind", SQUARES)
def test_numpy_in_a_tf_fn_gradient_loses_a_term_of_the_second_order(kind):
    cube = with_gradient(lambda x: x**3, tf_fn(lambda op, dy: dy * 3 * SQUARES[kind](op.inputs[0])))
    message = rejection(lambda x: cube(x) + x * x, np.float64(2), order=2)
    assert message.startswith("At order 2: The gradient of inputs[0] is wrong")
    assert "a constant for the next order" in message


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1, 1000])
def test_a_buffer_in_a_saved_object_that_the_next_call_overwrites(mode, size, dtype):
    solver, x = types.SimpleNamespace(work=np.empty(size, dtype)), np.linspace(1, 2, size, dtype=dtype)

    def square(keep):
        def fwd(x):
            solver.work[:] = 2 * x
            return x * x, keep(solver)

        return with_gradient(fwd, lambda op, dy: op.saved.work * dy, saves=True)

    assert "Return a .copy() of it" in rejection(square(lambda solver: solver), x)
    check_gradient(square(copy.deepcopy), x)


def test_a_reused_buffer_behind_a_variable():
    work, w = np.empty(2), tf.Variable(X)
    op = with_gradient(lambda x: np.multiply(2, x, out=work) * x / 2, lambda op, dy: work * dy)
    assert "if fn runs again" in rejection(lambda _: op(w), w)
    assert w.numpy().tolist() == X.tolist()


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
