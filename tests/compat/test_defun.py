import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import function

from tests.support import assert_close, raises
from tfgrad2 import ContractError, compat
from tfgrad2.testing import run

X, Z = [1.0, 2.0], [3.0, -1.0]


@pytest.fixture(scope="module", params=["compat", "patched"])
def Defun(request):
    if request.param == "compat":
        yield compat.Defun
    else:
        with compat.patch():
            yield function.Defun


@pytest.mark.parametrize("types", [(tf.float32,), ()], ids=["typed", "overloaded"])
def test_python_grad_func(Defun, types, mode):
    @Defun(*types, python_grad_func=lambda op, dy: 7 * dy * op.outputs[0])
    def square(x):
        return x * x

    y, (dx,) = run(lambda x: square(x) + x, X, mode=mode)
    assert_close(y, [2.0, 6.0])
    assert_close(dx, [8.0, 29.0])


@pytest.mark.parametrize("typed", [True, False])
def test_grad_func_gets_the_inputs_and_zeros_for_an_unused_output(Defun, typed, mode):
    @function.Defun(*[tf.float32] * 4 * typed)
    def gradient(x, z, d_product, d_sum):
        return 10 * x * d_product + d_sum, z * d_product + d_sum + 100

    @Defun(*[tf.float32] * 2 * typed, grad_func=gradient)
    def both(x, z):
        return x * z, x + z

    y, (dx, dz) = run(lambda x, z: both(x, z)[0], X, Z, mode=mode)
    assert_close(y, [3.0, -2.0])
    assert_close(dx, [10.0, 20.0])
    assert_close(dz, [103.0, 99.0])


def test_without_a_gradient_the_body_is_differentiated(Defun, mode):
    cube = Defun(tf.float32, func_name="Cube")(lambda x: x * x * x)
    assert_close(run(lambda x: cube(x) + x, X, mode=mode)[1][0], [4.0, 13.0])


def test_an_identity_that_makes_a_sparse_gradient_dense(Defun, mode):
    @Defun(
        python_grad_func=lambda op, dy: 2 * tf.convert_to_tensor(dy),
        shape_func=lambda op: [op.inputs[0].get_shape()],
    )
    def dense(x):
        return x

    def program(x):
        table = dense(x)
        assert table.shape.rank == 1
        return tf.gather(table, [1, 1])

    assert_close(run(program, X, mode=mode)[1][0], [0.0, 4.0])


def test_an_integer_input(Defun, mode):
    @Defun(tf.float32, tf.int32, python_grad_func=lambda op, dy: (dy * tf.cast(op.inputs[1], dy.dtype), None))
    def first(x, n):
        return x

    assert_close(run(lambda x: first(x, 3), X, mode=mode)[1][0], [3.0, 3.0])


def test_the_callers_map_does_not_reach_the_body(mode):
    square = compat.Defun(tf.float32, func_name="Squared")(lambda x: tf.square(x))

    def program(x):
        with compat.gradient_override_map({"Square": "Identity"}):
            return square(x) + tf.square(x)

    assert_close(run(program, X, mode=mode)[1][0], [3.0, 5.0])


def test_in_a_loop_and_in_vectorized_map(mode):
    @compat.Defun(
        tf.float32, python_grad_func=lambda op, dy: 7 * dy, shape_func=lambda op: [op.inputs[0].shape]
    )
    def square(x):
        return x * x

    def twice(x):
        return tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, square(y)), (0, x))[1]

    assert_close(run(twice, X, mode=mode)[1][0], [49.0, 49.0])
    assert_close(run(lambda x: tf.vectorized_map(square, x), X, mode=mode)[1][0], [7.0, 7.0])


def test_a_tape_in_a_tf1_graph(Defun):
    square = Defun(tf.float32, python_grad_func=lambda op, dy: 7 * dy)(lambda x: x * x)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = square(x) + x
        assert_close(session.run(tape.gradient(y, x)), [8.0, 8.0])


def test_under_autograph(Defun):
    square = Defun(tf.float32, python_grad_func=lambda op, dy: 7 * dy)(lambda x: x * x)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = square(x) + x
        return tape.gradient(y, x)

    assert_close(step(tf.constant(X)), [8.0, 8.0])


def test_a_second_derivative_differentiates_the_gradient():
    gradient = compat.Defun(tf.float32, tf.float32)(lambda x, dy: dy * x * x * x)
    rounded = compat.Defun(tf.float32, grad_func=gradient)(lambda x: tf.round(x))
    x = tf.constant(X)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = rounded(x)
        dx = inner.gradient(y, x)
    assert_close(outer.gradient(dx, x), [3.0, 12.0])


def test_in_a_tf1_graph_the_body_is_built_once_and_keeps_what_it_reads():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, weight = tf.constant(X), tf.constant(Z)

        @compat.Defun(tf.float32, python_grad_func=lambda op, dy: (dy, 5 * dy))
        def scaled(x):
            return x * weight

        gradients = tf.gradients(scaled(scaled(x)), [x, weight])
        assert_close(np.stack(session.run(gradients)), [[1.0, 1.0], [10.0, 10.0]])


def test_bad_input():
    with raises(ContractError, "takes another Defun", "python_grad_func"):
        compat.Defun(tf.float32, grad_func=lambda x, dy: dy)
    with raises(ContractError, "takes a gradient function"):
        compat.Defun(tf.float32, python_grad_func="Identity")
    with raises(ContractError, "has 1 input types, but got 2 arguments"):
        compat.Defun(tf.float32)(lambda x: x)(1.0, 2.0)
    with raises(ContractError, "one gradient per input, 1, but returned 2"):
        run(compat.Defun(tf.float32, python_grad_func=lambda op, dy: (dy, dy))(lambda x: x), X, mode="eager")
