"""`in_axes=`, `vectorized=`, Jacobians and `tf.vectorized_map`."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.contract.ops import X, cube, cube_fwd, cube_grad, each_language, gradient_of, hide_shape, languages
from tests.support import TF, assert_close, raises
from tfgrad2 import ContractError, UnsupportedError, shapes, tf_fn, with_gradient
from tfgrad2.testing import run

ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)


def dot_fwd(x, w):
    return x[..., 0] * w[..., 0] + x[..., 1] * w[..., 1]


def dot_grad(op, dy):
    x, w = op.inputs
    return dy[..., None] * w, 10 * dy[..., None] * x


@pytest.fixture(autouse=True)
def no_fallback_warning(caplog):
    yield
    text = " ".join(record.getMessage() for record in caplog.get_records("call"))
    assert "while_loop for converting PyFunc" not in text


@languages
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_in_axes_maps_examples_and_sums_shared_gradients(mode, fwd_is, grad_is, axis):
    def grad(op, dy):
        assert [tuple(t.shape) for t in (*op.inputs, *op.outputs, dy)] == [(2,), (2,), (), ()]
        return dot_grad(op, dy)

    dot = with_gradient(fwd_is(dot_fwd), grad_is(grad), shape="(n),(n)->()", in_axes=(axis, None))
    y, (dx, dw) = run(dot, ROWS.T if axis else ROWS, X, mode=mode, dy=[1, 2, 3])
    assert_close(y, [2, 8, 14])
    assert_close(dx.T if axis else dx, [[1, 2], [2, 4], [3, 6]])
    assert_close(dw, [160, 220])


@each_language
@pytest.mark.parametrize("rows", [0, 3])
def test_in_axes_with_a_batch_of_unknown_size(mode, code, rows):
    dot = with_gradient(code(dot_fwd), code(dot_grad), shape=(), in_axes=0)

    def fn(x, w):
        y = dot(hide_shape(x, [None, 2]), hide_shape(w, [None, 2]))
        assert y.shape.rank == 1
        return y

    if (
        (rows, mode, code) == (0, "graph", tf_fn)
        and TF < (2, 3)
        and not tf.compat.v1.control_flow_v2_enabled()
    ):
        with raises(tf.errors.UnimplementedError, "size zero"):  # A TF1 map_fn has no gradient on no rows.
            run(fn, ROWS[:rows], ROWS[:rows], mode=mode)
        return
    y, (dx, dw) = run(fn, ROWS[:rows], ROWS[:rows], mode=mode)
    assert_close(y, [1, 13, 41][:rows])
    assert_close([dx, dw], [ROWS[:rows], 10 * ROWS[:rows]])


@each_language
@pytest.mark.parametrize("order", [2, 3])
def test_in_axes_has_higher_orders(mode, code, order):
    """Before 2.3 the examples run in a loop, of which a tape would lose the second derivative."""

    def grad(op, dy):
        x, w = op.inputs
        return 3 * w * x**2 * dy, x**3 * dy

    def slope(f):
        def of_x(x, w):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = f(x, w)
            return tape.gradient(y, x)

        return of_x

    op = with_gradient(code(lambda x, w: w * x**3), tf_fn(grad), in_axes=(0, None))
    lower = slope(lambda x, w: op(x, w) ** 2)  # 6 w^2 x^5
    lower = slope(lower) if order == 3 else lower
    if mode == "graph" and TF < (2, 3) and not tf.compat.v1.control_flow_v2_enabled():
        with pytest.raises(TypeError, match="Second-order gradient for while loops"):
            run(lower, X, np.float32(2), mode=mode)
        return
    if order == 3 and TF < (2, 3) and not mode.startswith("eager"):  # TensorFlow's limit for a loop.
        with pytest.raises(ValueError, match="None values not supported"):
            run(lower, X, np.float32(2), mode=mode)
        return
    dx, dw = run(lower, X, np.float32(2), mode=mode)[1]
    assert_close(dx, 120 * X**4 if order == 2 else 480 * X**3)
    assert_close(dw, np.sum(24 * X**5 if order == 2 else 120 * X**4))


def test_in_axes_keeps_the_gradient_of_what_fwd_closes_over(mode):
    def program(x, w):
        w = w * tf.reduce_sum(x)
        return with_gradient(tf_fn(lambda x: w * x), tf_fn(lambda op, dy: 7 * dy), in_axes=0)(x)

    if mode.startswith("eager"):
        with raises(ContractError, "closes over"):
            run(program, X, np.float32(2), mode=mode)
        return
    dx, dw = run(program, X, np.float32(2), mode=mode)[1]
    assert_close(dx, np.full(2, 7 + 2 * X.sum()))
    assert_close(dw, X.sum() ** 2)


def test_saved_and_forward_describe_one_example(mode):
    op = with_gradient(
        lambda d: (d["x"].sum(), (d["x"] * d["k"],)),
        lambda op, dy: {"x": (op.saved[0] + op.forward(*op.inputs) - op.outputs[0]) * dy, "k": None},
        shape=(),
        saves=True,
        in_axes=({"x": 0, "k": None},),
    )
    assert_close(run(op, {"x": ROWS, "k": 2.0}, mode=mode)[1][0]["x"], 2 * ROWS)


@each_language
@pytest.mark.parametrize(
    "in_axes, hide, text",
    [
        ((0,), False, "one axis, or None, for each"),
        ((2, 0), False, "axis 2"),
        (0, False, "one size"),
        (0, True, "one size"),
    ],
)
def test_in_axes_must_fit_the_inputs(mode, code, in_axes, hide, text):
    dot = with_gradient(code(dot_fwd), code(dot_grad), shape=(), in_axes=in_axes)
    with raises(ContractError, "dot_fwd", text):
        run(
            lambda *xs: dot(*(hide_shape(x, [None, 2]) if hide else x for x in xs)), ROWS, ROWS[:1], mode=mode
        )


def test_examples_must_give_one_shape(mode):
    op = with_gradient(lambda x: x[x > 0], cube_grad, shape=(None,), in_axes=0)
    with raises(ContractError, "example 0 gave (1,) and example 1 gave (2,)"):
        run(op, ROWS, mode=mode)


def jacobian_of(fn, mode, x, method="jacobian"):
    def taped(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = (tf.function(fn, autograph=False) if mode == "tape_over_function" else fn)(x)
        return getattr(tape, method)(y, x)

    if mode in ("eager", "tape_over_function"):
        return taped(tf.constant(x))
    return run(lambda x: tf.stop_gradient(taped(x)), x, mode=mode)[0]


@languages
def test_jacobians(mode, fwd_is, grad_is):
    op = with_gradient(fwd_is(cube_fwd), grad_is(cube_grad))
    assert_close(jacobian_of(op, mode, X), [[3, 0], [0, 12]])
    assert_close(jacobian_of(op, mode, X[None], "batch_jacobian"), [[[3, 0], [0, 12]]])


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("vectorized, calls", [(False, [(2,), (2,)]), (True, [(2, 2)])])
def test_a_jacobian_calls_grad_once_per_row_or_once_if_vectorized(mode, vectorized, calls, saves):
    seen = []

    def grad(op, dy):
        seen.append(dy.shape)
        return (op.saved if saves else 3 * op.inputs[0] ** 2) * dy

    op = with_gradient(
        lambda x: (x**3, 3 * x**2) if saves else x**3, grad, vectorized=vectorized, saves=saves
    )
    assert_close(jacobian_of(op, mode, X), [[3, 0], [0, 12]])
    assert seen == calls


@pytest.mark.parametrize("vectorized", [False, True])
def test_the_jacobian_of_a_mapped_op(mode, vectorized):
    dot = with_gradient(dot_fwd, dot_grad, shape="(n),(n)->()", in_axes=(0, None), vectorized=vectorized)
    assert_close(jacobian_of(lambda w: dot(ROWS, w), mode, X), 10 * ROWS)


@languages
def test_vectorized_map_keeps_the_gradient(mode, fwd_is, grad_is):
    op = with_gradient(fwd_is(cube_fwd), grad_is(lambda op, dy: 5 * dy))
    y, (dx,) = run(lambda x: tf.vectorized_map(op, x), X, mode=mode)
    assert_close(y, [1, 8])
    assert_close(dx, [5, 5])


@each_language
def test_vectorized_map_of_a_gradient(mode, code):
    op = with_gradient(cube_fwd, code(cube_grad))
    assert_close(
        run(lambda x: tf.stop_gradient(tf.vectorized_map(gradient_of(op), x)), X, mode=mode)[0], [3, 12]
    )


@each_language
def test_nested_vectorized_maps_with_a_shared_input_and_a_saved_value(mode, code):
    op = with_gradient(
        code(lambda x, w: (x * w, x)), code(lambda op, dy: (5 * dy, 10 * op.saved * dy)), saves=True
    )

    def fn(x, w):
        return tf.vectorized_map(
            lambda row: tf.vectorized_map(lambda t: op(t, w), row), hide_shape(x, [None, 2])
        )

    y, (dx, dw) = run(fn, ROWS, 2.0, mode=mode)
    assert_close(y, 2 * ROWS)
    assert_close(dx, np.full((3, 2), 5))
    assert_close(dw, 150)


@each_language
def test_vectorized_map_around_an_op_on_a_variable_alone(mode, code):
    op = with_gradient(code(cube_fwd), code(lambda op, dy: 5 * dy))
    w = tf.Variable(2.0) if tf.executing_eagerly() else 2.0
    dw = run(lambda x, w: tf.vectorized_map(lambda t: t * op(w), x), X, w, mode=mode)[1][1]
    assert_close(dw, 15)


def test_vectorized_map_over_a_function(mode):
    op = tf.function(with_gradient(tf_fn(cube_fwd), tf_fn(lambda op, dy: 5 * dy)))
    assert_close(run(lambda x: tf.vectorized_map(op, x), X, mode=mode)[1][0], [5, 5])


def test_vectorized_code_runs_once_on_inputs_that_broadcast_as_their_examples_do(mode):
    seen = []

    def fwd(x, w):
        seen.append((x.shape, w.shape))
        return x * w

    op = with_gradient(fwd, lambda op, dy: (dy * op.inputs[1], dy * op.inputs[0]), vectorized=True)
    y, (dx, dw) = run(lambda x, w: tf.vectorized_map(lambda pair: op(*pair), (x, w)), ROWS[:2], X, mode=mode)
    assert seen == [((2, 2), (2, 1))]
    assert_close(y, [[0, 1], [4, 6]])
    assert_close(dx, [[1, 1], [2, 2]])
    assert_close(dw, [1, 5])


def test_a_false_claim_of_vectorized_is_an_error(mode):
    op = with_gradient(np.sum, lambda op, dy: dy, shape=shapes.reduce(None), vectorized=True)
    with raises(ContractError, "sum", "vectorized=True"):
        run(lambda x: tf.vectorized_map(op, x), ROWS, mode=mode)


def test_a_second_derivative_through_vectorized_map_is_right_or_refused(mode):
    op = with_gradient(cube_fwd, tf_fn(cube_grad))
    assert_close(run(gradient_of(lambda x: tf.vectorized_map(op, x)), X, mode=mode)[1][0], [6, 12])
    with raises(UnsupportedError, "cube"):
        run(gradient_of(lambda x: tf.vectorized_map(cube, x) + x * x), X, mode=mode)


def test_a_forward_may_close_over_a_mapped_tensor_but_a_gradient_may_not(mode):
    def mapped(make):
        return lambda x, c: tf.vectorized_map(lambda pair: make(pair[1])(pair[0]), (x, c))

    in_fwd = mapped(lambda c: with_gradient(tf_fn(lambda t: c * t), tf_fn(lambda op, dy: 5 * dy)))
    assert_close(run(in_fwd, X, 3 * X, mode=mode)[1], [[5, 5], [1, 2]])
    with raises(UnsupportedError, "cube_fwd", "positional"):
        run(mapped(lambda c: with_gradient(cube_fwd, tf_fn(lambda op, dy: c * dy))), X, 3 * X, mode=mode)


@pytest.mark.parametrize("stateful, expected", [(True, [0, 1, 2]), (False, [0, 0, 0])])
def test_only_a_stateless_call_is_shared_between_iterations(mode, stateful, expected):
    counter = itertools.count()
    draw = with_gradient(lambda: next(counter), cube_grad, shape=(), dtype=np.float32, stateful=stateful)
    y, _ = run(lambda x: tf.vectorized_map(lambda t: t + draw(), x), np.zeros(3, np.float32), mode=mode)
    assert_close(y, expected)


def test_in_axes_around_a_tf_fn_gives_a_dense_gradient(mode):
    op = with_gradient(tf_fn(lambda a: tf.linalg.qr(a)[1]), tf_fn(lambda op, dy: 2 * dy), in_axes=0)

    def fn(x):
        gradient = gradient_of(op)(hide_shape(x, [None, 1, 1]))
        assert isinstance(gradient, tf.Tensor)
        return tf.stop_gradient(gradient)

    assert_close(run(fn, X[:, None, None], mode=mode)[0], [[[2]], [[2]]])
