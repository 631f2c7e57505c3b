"""Values that reach an op, or leave its gradient, by a way that TensorFlow does not see."""

import numpy as np
import pytest
import tensorflow as tf

from tests.contract.ops import X, cube, cube_fwd, gradient_of
from tests.contract.test_control_flow import in_cond
from tests.support import TF, assert_close, raises
from tfgrad2 import ContractError, UnsupportedError, tf_fn, with_gradient
from tfgrad2.testing import run

GRAPH_MODES = ["tape_in_function", "tape_over_function", "graph"]


def fivefold(op, dy):
    return 5 * dy


def test_a_tensor_that_numpy_code_closes_over_is_a_constant():
    def fn(x):
        h = 3 * x
        return with_gradient(lambda a: a * h.numpy(), fivefold)(x)

    assert_close(run(fn, X, mode="eager")[1][0], [5, 5])


@pytest.mark.parametrize("nest", [lambda f: f, tf.function], ids=["inline", "function"])
def test_a_watched_untrainable_variable_keeps_its_gradient_or_is_refused(mode, nest):
    def variable():
        return tf.compat.v1.Variable([1.0, 2.0, 3.0], trainable=False, use_resource=True)

    made = None if mode == "graph" else variable()

    def fn(x):
        w = variable() if made is None else made
        op = with_gradient(tf_fn(nest(lambda x: x * tf.gather(w, [0, 2]))), tf_fn(fivefold))
        if mode == "graph":
            return tf.gradients(op(x), w)[0]
        with tf.GradientTape() as tape:
            tape.watch(w)
            y = (tf.function(op) if mode == "tape_over_function" else op)(x)
        return tape.gradient(y, w)

    if mode == "eager":
        with raises(ContractError, "closes over"):
            run(fn, X, mode=mode)
    elif mode == "tape_over_function":
        assert_close(tf.convert_to_tensor(fn(tf.constant(X))), [1, 0, 2])
    else:
        assert_close(run(lambda x: tf.stop_gradient(tf.convert_to_tensor(fn(x))), X, mode=mode)[0], [1, 0, 2])


def stock_square(x):
    return tf.reshape(tf.numpy_function(lambda a: a * a, [x], x.dtype), tf.shape(x))


def cube_by(square):
    return with_gradient(cube_fwd, tf_fn(lambda op, dy: dy * 3 * square(op.inputs[0])), name="cube")


@pytest.mark.parametrize("nest", [lambda f: f, tf.function], ids=["inline", "function"])
@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_graph_refuses_a_second_derivative_through_a_stock_callback(mode, nest):
    assert_close(run(cube_by(nest(stock_square)), X, mode=mode)[1][0], [3, 12])
    op, expected = cube_by(nest(stock_square)), (UnsupportedError, "cube", "through NumPy")
    if nest is tf.function and mode in ("tape_over_function", "graph") and TF < (2, 1):
        expected = ValueError, "Num gradients 0"  # These fail on any function that has no gradient.
    with raises(*expected):
        run(gradient_of(lambda x: op(x) + x * x), X, mode=mode)


def test_the_derivative_for_dy_does_not_pass_that_callback(mode):
    op = cube_by(stock_square)
    _, (dw,) = run(lambda w: gradient_of(lambda t: w * op(t))(tf.constant(X)), 2.0, mode=mode)
    assert_close(dw, 15)


@tf.custom_gradient
def square_with_its_gradient(x):
    return stock_square(x), lambda dy: 2 * x * dy


@pytest.mark.parametrize(
    "square, expected",
    [(square_with_its_gradient, [6, 12]), (lambda x: x * stock_square(tf.stop_gradient(tf.sqrt(x))), [3, 6])],
    ids=["custom_gradient", "stop_gradient"],
)
def test_a_callback_that_loses_nothing_is_no_obstacle(mode, square, expected):
    assert_close(run(gradient_of(cube_by(square)), X, mode=mode)[1][0], expected)


@pytest.mark.parametrize(
    "square",
    [
        lambda x: x * x * (x > 0).numpy(),
        lambda x: x * x if x[0] > 0 else x,
        lambda x: x * x * np.ones(2, "f"),
    ],
    ids=["mask", "python_if", "constant"],
)
def test_nor_is_numpy_on_what_has_no_derivative(square):
    assert_close(run(gradient_of(cube_by(square)), X, mode="eager")[1][0], [6, 12])


@pytest.mark.skipif(TF < (2, 1), reason="tf.autodiff.ForwardAccumulator is new in 2.1")
def test_forward_mode_needs_only_dy_to_stay_in_tensorflow():
    from tests.contract.test_higher_order import tangent_of

    op = cube_by(np.square)
    assert_close(tangent_of(op, "eager", X), [3, 12])


def test_an_eager_hessian_of_a_numpy_gradient_names_its_cause():
    op, x = with_gradient(np.sin, lambda op, dy: dy * np.cos(op.inputs[0]), name="sine"), tf.Variable(X)
    w = tf.Variable(2.0)
    with tf.GradientTape(persistent=True) as outer:
        g = gradient_of(op)(x)
        scaled, unused, weighted = g * x, 0 * g + x, g * w
    with pytest.raises(UnsupportedError, match="sine: a NumPy gradient"):
        outer.jacobian(g, x)
    with raises(UnsupportedError, "sine: a NumPy gradient") as caught:
        outer.jacobian(scaled, x)
    assert "Raised by tfgrad2" not in str(caught.value)
    assert_close(outer.jacobian(unused, x), np.eye(2))
    assert_close(outer.jacobian(weighted, w), np.cos(X))


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_tensor_that_a_traced_forward_leaves_behind_keeps_its_gradient(mode):
    def fn(x):
        log = []
        return with_gradient(tf_fn(lambda x: log.append(x * x) or x), tf_fn(fivefold))(x) + log[0]

    assert_close(run(fn, X, mode=mode)[1][0], [7, 9])


@pytest.mark.parametrize("save", [lambda x, k: k, lambda x, k: k * x], ids=["alone", "with_the_input"])
def test_the_term_of_a_closed_over_tensor_that_is_only_saved_is_not_lost(mode, save):
    def op(x, k):
        fwd = tf_fn(lambda x: (tf.sign(x), save(x, k)))
        return with_gradient(fwd, tf_fn(lambda op, dy: dy * op.saved), saves=True, name="kept")(x)

    assert_close(run(lambda x: op(x, tf.constant(3.0)), 1.0, mode=mode)[1][0], 3)
    with raises(ContractError if mode == "eager" else UnsupportedError, "kept"):
        run(lambda k: gradient_of(lambda x: op(x, k))(tf.constant(1.0)) + k, 3.0, mode=mode)


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("construct", [lambda op, x: op(x), in_cond], ids=["bare", "cond"])
def test_a_gradient_that_asks_tf_gradients_for_itself_is_refused(mode, construct):
    def grad(op, dy):
        return tf.gradients(op.outputs[0], op.inputs[0], dy)[0], dy

    op = with_gradient(tf_fn(lambda x, b: tf.sin(x) + b), tf_fn(grad), name="circular")
    with raises(ContractError, "circular", "op.forward(*op.inputs)"):
        run(lambda x: construct(lambda t: op(t, t), x), X, mode=mode)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_tf_gradients_of_op_forward_may_give_none(mode):
    grad = tf_fn(lambda op, dy: tf.gradients(op.forward(*op.inputs), list(op.inputs), dy))
    op = with_gradient(tf_fn(lambda x, unused: x * x), grad)
    assert_close(run(op, X, X, mode=mode)[1], [2 * X, [0, 0]])


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_the_refusal_of_a_graph_begins_with_its_reason(mode):
    with pytest.raises(tf.errors.OpError, match="Name: UnsupportedError: cube: a NumPy gradient"):
        run(gradient_of(cube), X, mode=mode)
