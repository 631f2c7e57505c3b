"""Second derivatives and forward mode are right, or refused: no term is dropped."""

import numpy as np
import pytest
import tensorflow as tf

from tests.contract.ops import X, cube, cube_fwd, cube_grad, each_language, gradient_of, numpy_code
from tests.contract.test_control_flow import in_cond, in_loop
from tests.support import TF, assert_close, raises
from tfgrad2 import UnsupportedError, tf_fn, with_gradient
from tfgrad2.testing import run

six_x = with_gradient(lambda x: 6 * x, lambda op, dy: 6 * dy)
slope = with_gradient(lambda x: 3 * x**2, tf_fn(lambda op, dy: dy * six_x(op.inputs[0])))
composed = with_gradient(cube_fwd, tf_fn(lambda op, dy: dy * slope(op.inputs[0])))


def plus_square(op):
    return lambda x: op(x) + x**2


@pytest.mark.parametrize("jvp", [None, cube_grad], ids=["plain", "jvp"])
def test_a_numpy_gradient_is_not_differentiated_again(mode, jvp):
    op = with_gradient(cube_fwd, cube_grad, jvp=jvp, name="cube")
    with raises(UnsupportedError, "cube", "tf_fn(lambda op, dy: dy * slope(op.inputs[0]))"):
        run(gradient_of(plus_square(op)), X, mode=mode)


def test_nor_is_it_differentiated_for_dy(mode):
    with raises(UnsupportedError, "cube"):
        run(lambda x, w: gradient_of(lambda t: w * cube(t))(tf.constant(X)), X, 2.0, mode=mode)


def test_the_composed_recipe_gives_any_order(mode):
    assert_close(run(gradient_of(plus_square(composed)), X, mode=mode)[1][0], [8, 14])
    assert_close(run(gradient_of(gradient_of(plus_square(composed))), X, mode=mode)[1][0], [6, 6])


@each_language
@pytest.mark.parametrize("jvp", [False, True], ids=["plain", "jvp"])
def test_a_tf_fn_gradient_is_differentiated_through_outputs_and_dy(mode, code, jvp):
    grad = tf_fn(lambda op, dy: op.outputs[0] * dy)
    exp = with_gradient(tf_fn(tf.exp) if code is tf_fn else np.exp, grad, jvp=grad if jvp else None)
    assert_close(run(gradient_of(lambda x: exp(x) ** 2), X, mode=mode)[1][0], 4 * np.exp(2 * X))


@each_language
def test_a_saved_value_is_not_taken_for_a_constant(mode, code):
    op = with_gradient(
        code(lambda x: (x**3, 3 * x**2)), tf_fn(lambda op, dy: op.saved * dy), saves=True, name="kept"
    )
    with raises(UnsupportedError, "kept", "higher order"):
        run(gradient_of(plus_square(op)), X, mode=mode)


def test_numpy_inside_an_eager_tf_fn_gradient_is_not_differentiated_again():
    op = with_gradient(
        cube_fwd, tf_fn(lambda op, dy: 3 * np.square(op.inputs[0]) * np.asarray(dy)), name="cube"
    )
    with raises(UnsupportedError, "cube"):
        run(gradient_of(plus_square(op)), X, mode="eager")


@pytest.mark.parametrize("wrap", [numpy_code, tf.function], ids=["inline", "function"])
@pytest.mark.parametrize("code", [numpy_code, tf_fn], ids=["np", "tf"])
def test_first_order_use_under_persistent_and_nested_tapes(mode, wrap, code):
    op = with_gradient(code(lambda x: (x**3, 3 * x**2)), code(lambda op, dy: op.saved * dy), saves=True)

    def fn(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = wrap(lambda x: op(x))(x)
        return y, tape.gradient(y, x), tape.gradient(y, x)

    (_, first, again), (dx,) = run(fn, X, mode=mode, dy=(1, None, None))
    assert_close([first, again, dx], [[3, 12]] * 3)


def test_a_zero_cotangent_is_no_second_derivative(mode):
    assert_close(run(lambda x: 0 * gradient_of(cube)(x) + x, X, mode=mode)[1][0], [1, 1])


forward_mode = pytest.mark.skipif(TF < (2, 1), reason="tf.autodiff.ForwardAccumulator is new in 2.1")


def tangent_of(fn, mode, *inputs):
    """The directional derivative along ones, with the accumulator where `mode` has the tape."""

    def accumulate(fn, *xs):
        with tf.autodiff.ForwardAccumulator(list(xs), [tf.ones_like(x) for x in xs]) as accumulator:
            y = fn(*xs)
        return accumulator.jvp(y)

    if mode == "tape_over_function":
        return accumulate(tf.function(fn, autograph=False), *map(tf.convert_to_tensor, inputs))
    if mode == "graph":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return session.run(accumulate(fn, *map(tf.convert_to_tensor, inputs)))
    wrap = numpy_code if mode == "eager" else tf.function
    return wrap(lambda *xs: accumulate(fn, *xs))(*map(tf.convert_to_tensor, inputs))


@forward_mode
@pytest.mark.parametrize("grad_is", [numpy_code, tf_fn], ids=["np_grad", "tf_grad"])
@each_language
def test_jvp_serves_forward_mode(mode, code, grad_is):
    op = with_gradient(cube_fwd, grad_is(lambda op, dy: 5 * dy), jvp=code(cube_grad))
    assert_close(tangent_of(lambda x: op(x), mode, X), [3, 12])


@forward_mode
@each_language
def test_jvp_with_several_inputs_and_outputs_and_a_saved_value(mode, code):
    def jvp(op, tx, tn, tw):
        assert tn is None
        return tx * op.inputs[2] + op.inputs[0] * tw, op.saved * tx, None

    op = with_gradient(
        code(lambda x, n, w: ((x * w, x * x, x > 0), 2 * x)),
        code(lambda op, a, b, _: (a * op.inputs[2] + b * op.saved, None, a * op.inputs[0])),
        jvp=code(jvp),
        saves=True,
        dtype=(None, None, bool),
    )
    assert_close(tangent_of(lambda x, w: op(x, 1, w)[:2], mode, X, 3.0), [[4, 5], [2, 4]])


@forward_mode
def test_forward_mode_without_jvp_is_right_or_refused(mode):
    assert_close(tangent_of(lambda x: composed(x), mode, X), [3, 12])
    with raises(UnsupportedError, "cube", "jvp="):
        tangent_of(lambda x: cube(x), mode, X)


@forward_mode
@pytest.mark.parametrize(
    "grad",
    [
        lambda op, dy: (20 * op.inputs[0], None),
        lambda op, dy: (tf.clip_by_value(dy, -0.5, 0.5), None),
        lambda op, dy: (dy, tf.stop_gradient(dy)),
    ],
    ids=["ignores_dy", "not_linear", "cut_off"],
)
def test_a_gradient_that_cannot_be_transposed_gives_no_tangent(mode, grad):
    op = with_gradient(np.add, tf_fn(grad), name="odd")
    with raises(UnsupportedError, "odd", "jvp="):
        tangent_of(lambda x: op(x, x), mode, X)


@forward_mode
def test_a_gradient_that_maps_ones_to_rounding_errors_is_transposed(mode):
    def grad(op, dy):
        return op.outputs[0] * (dy - tf.reduce_sum(op.outputs[0] * dy))

    softmax, scale = with_gradient(tf_fn(tf.nn.softmax), tf_fn(grad)), np.float32([0.3, 1.7])
    expected = tangent_of(lambda x: tf.nn.softmax(x * scale), mode, X)
    assert_close(tangent_of(lambda x: softmax(x * scale), mode, X), expected, rtol=1e-5)


@forward_mode
def test_forward_over_reverse_is_right_or_refused(mode):
    assert_close(tangent_of(gradient_of(plus_square(composed)), mode, X), [8, 14])
    with raises(UnsupportedError, "cube"):
        tangent_of(gradient_of(plus_square(with_gradient(cube_fwd, cube_grad, jvp=cube_grad))), mode, X)


@forward_mode
def test_reverse_over_forward_is_right_or_refused():
    def second(op):
        return run(lambda x: tangent_of(plus_square(op), "eager", x), X, mode="eager")[1][0]

    assert_close(second(with_gradient(cube_fwd, cube_grad, jvp=tf_fn(cube_grad))), [8, 14])
    with raises(UnsupportedError, "NumPy jvp"):
        second(with_gradient(cube_fwd, cube_grad, jvp=cube_grad))


@forward_mode
@pytest.mark.parametrize("outer", ["tape", "accumulator"])
def test_forward_mode_is_differentiated_through_the_outputs(mode, outer):
    exp = with_gradient(np.exp, tf_fn(lambda op, dy: op.outputs[0] * dy))

    def first(x):
        return tangent_of(exp, "eager", x) + x

    second = run(first, X, mode=mode)[1][0] if outer == "tape" else tangent_of(first, mode, X)
    assert_close(second, np.exp(X) + 1)


def test_jvp_does_not_change_a_reverse_derivative(mode):
    op = with_gradient(tf_fn(lambda x: x + 0), tf_fn(lambda op, dy: 5 * dy), jvp=tf_fn(lambda op, t: t))
    assert_close(run(gradient_of(lambda x: op(x) ** 2), X, mode=mode)[1][0], [50, 50])


@forward_mode
@pytest.mark.parametrize(
    "construct", [in_cond, in_loop, lambda op, x: tf.function(op)(x)], ids=["cond", "loop", "function"]
)
def test_jvp_serves_forward_mode_within_control_flow(mode, construct):
    op = with_gradient(lambda x: x + 0, tf_fn(lambda op, dy: 5 * dy), jvp=lambda op, t: t)
    assert_close(tangent_of(lambda x: construct(op, x), mode, X), [1, 1])


def taped_gradient(op, dy):
    with tf.GradientTape() as tape:
        tape.watch(op.inputs)
        y = 5 * tf.sin(op.inputs[0])
    return tape.gradient(y, op.inputs[0], dy)


each_nesting = pytest.mark.parametrize(
    "construct",
    [lambda op, x: op(x), in_cond, lambda op, x: tf.function(op)(x)],
    ids=["bare", "cond", "function"],
)


@forward_mode
@each_nesting
def test_a_gradient_that_opens_a_tape_is_transposed(mode, construct):
    op = with_gradient(np.sin, tf_fn(taped_gradient))
    assert_close(tangent_of(lambda x: construct(op, x), mode, X), 5 * np.cos(X))


@forward_mode
def test_and_gives_a_hessian_vector_product(mode):
    op = with_gradient(np.sin, tf_fn(taped_gradient))
    expected = 50 * np.cos(X) ** 2 - 10 * np.sin(X) ** 2
    assert_close(tangent_of(gradient_of(lambda x: op(x) ** 2), mode, X), expected, rtol=1e-5)


@forward_mode
@each_nesting
def test_two_ops_that_are_each_others_gradient(mode, construct):
    matrix = np.float32([[1, 2], [3, 4]])
    product = with_gradient(lambda x: matrix @ x, tf_fn(lambda op, dy: adjoint(dy)))
    adjoint = with_gradient(lambda y: matrix.T @ y, tf_fn(lambda op, dy: product(dy)))
    assert_close(tangent_of(lambda x: construct(product, x), mode, X), [3, 7])


@forward_mode
@each_nesting
@pytest.mark.parametrize(
    "grad",
    [lambda op, dy: (tf.nn.relu(dy), None), lambda op, dy: (1e3 * dy, 1e-3 * tf.stop_gradient(dy))],
    ids=["rectified", "small_and_cut_off"],
)
def test_a_gradient_that_only_looks_linear_gives_no_tangent(mode, construct, grad):
    op = with_gradient(np.add, tf_fn(grad), name="odd")
    with raises(UnsupportedError, "odd", "jvp="):
        tangent_of(lambda x: construct(lambda t: op(t, t), x), mode, X)


@forward_mode
@pytest.mark.parametrize("jvp", [None, tf_fn(lambda op, t: t)], ids=["plain", "jvp"])
def test_a_backward_pass_that_was_traced_for_reverse_mode_is_not_transposed_unchecked(jvp):
    op = with_gradient(
        tf_fn(tf.identity), tf_fn(lambda op, dy: tf.clip_by_value(dy, -0.5, 0.5)), jvp=jvp, name="clip"
    )
    inner = tf.function(lambda x: op(x))
    assert_close(run(inner, X, mode="tape_in_function")[1][0], [0.5, 0.5])
    with raises(UnsupportedError, "clip", "forward mode"):
        tangent_of(inner, "tape_in_function", X)


@forward_mode
def test_an_op_in_a_stock_gradient_under_two_accumulators():
    @tf.custom_gradient
    def fn(x):
        return x**3, lambda dy: product(3 * x * x, dy)

    product = with_gradient(np.multiply, tf_fn(lambda op, dy: (op.inputs[1] * dy, op.inputs[0] * dy)))
    assert_close(tangent_of(lambda x: tangent_of(fn, "eager", x), "eager", X), [6, 12])


def test_a_gradient_that_runs_in_a_callback_may_open_a_tape(mode):
    op = with_gradient(lambda x: (np.sin(x), ()), tf_fn(taped_gradient), saves=True)
    assert_close(run(op, X, mode=mode)[1][0], 5 * np.cos(X))


def test_the_name_of_the_calling_function_changes_nothing():
    clipped = tf_fn(lambda op, dy: tf.clip_by_value(dy, -1, 1) * 2 * op.inputs[0])
    op = with_gradient(tf_fn(tf.square), clipped, jvp=tf_fn(lambda op, t: 2 * op.inputs[0] * t))
    traced = tf.function(lambda x: op(x))

    def record_gradients(x):  # TensorFlow has a function of almost this name, which means forward mode.
        return gradient_of(gradient_of(lambda x: traced(x) ** 2))(x)

    assert_close(record_gradients(tf.constant(X)), [2, 2])


@forward_mode
def test_forward_mode_around_a_traced_loop_does_not_ask_for_the_jvp_that_was_given():
    op = with_gradient(cube_fwd, cube_grad, jvp=cube_grad, name="cube")
    with raises(UnsupportedError, "cube", "use in_axes=") as caught:
        tangent_of(lambda x: tf.map_fn(op, x), "tape_over_function", X)
    assert "pass jvp=" not in caught.value.message
    mapped = with_gradient(cube_fwd, cube_grad, jvp=cube_grad, in_axes=0)
    assert_close(tangent_of(lambda x: mapped(x), "tape_over_function", X), [3, 12])
