"""Numeric gradients behind `with_gradient`, in every mode."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

from tests.numeric.boxes import mix
from tests.numeric.derivatives import jacobian, needs_forward_mode, tangent
from tests.numeric.direct import Counted
from tests.support import TF, assert_close, raises
from tfgrad2 import ContractError, StepWarning, finite_difference, spsa, tf_fn, with_gradient
from tfgrad2.testing import check_gradient, check_modes, run

X = np.array([[1.0, 2.0, 3.0], [0.5, -1.0, 4.0]])


@pytest.mark.parametrize(
    "options", [{"step": 0.01}, {}, {"elementwise": True}, {"vectorized": True}], ids=str
)
def test_broadcast_inputs(mode, options):
    op = with_gradient(lambda x, y: x**2 * y, finite_difference(**options))
    x, y = np.full((3, 1), 2, np.float32), np.full((1, 1), 3, np.float32)
    _, (dx, dy) = run(lambda x, y: op(x, y) ** 2, x, y, mode=mode)
    assert_close(dx, np.full((3, 1), 288), rtol=1e-4)
    assert_close(dy, [[288]], rtol=1e-4)


def test_the_default_step_scales_with_value_and_dtype(mode):
    square = with_gradient(np.square, finite_difference())
    assert_close(run(square, np.float32(1000), mode=mode)[1][0], 2000, rtol=1e-3)
    assert_close(run(square, X, mode=mode)[1][0], 2 * X, rtol=1e-7)


@pytest.mark.parametrize(
    "grad, probes",
    [
        (finite_difference(1e-6), 12),
        (finite_difference(), 12 + 7),
        (finite_difference(method="forward"), 6 + 5),
        (finite_difference(method="complex"), 6 + 7),
        (spsa(samples=2), 4),
    ],
)
def test_calls(mode, grad, probes):
    fwd = Counted(np.square)
    run(with_gradient(fwd, grad, name="square"), X, mode=mode)
    assert fwd.calls == 1 + probes


def fit_line():
    """The op, its counted `fwd`, and 200 constant values."""
    fwd = Counted(lambda data, slope: data * slope**2)
    data = np.linspace(1, 2, 200, dtype=np.float32).reshape(4, 50)
    return with_gradient(fwd, finite_difference(), name="line"), fwd, data


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_data_that_the_tape_does_not_watch_costs_no_calls(wrap):
    (op, fwd, data), slope = fit_line(), tf.Variable(3.0)

    def gradient(data):
        with tf.GradientTape() as tape:
            y = op(data, slope)
        return tape.gradient(y, slope)

    assert_close(wrap(gradient)(tf.constant(data)), 6 * data.sum(), rtol=1e-4)
    assert fwd.calls == 1 + 2 + 7


@pytest.mark.skipif(TF < (2, 2), reason="before 2.2, fit() uses tf.gradients, which asks for every input")
def test_nor_does_it_under_fit():
    op, fwd, data = fit_line()

    class Line(tf.keras.layers.Layer):
        def build(self, shape):
            self.slope = self.add_weight(name="slope", shape=(), initializer="ones")

        def call(self, data):
            return op(data, self.slope)

    model = tf.keras.Sequential([tf.keras.Input((50,)), Line()])
    model.compile(tf.keras.optimizers.SGD(0.1), lambda _, y: tf.reduce_mean(y))
    model.fit(data, data, verbose=0)
    assert_close(model.get_weights()[0], 1 - 0.1 * 2 * data.mean(), rtol=1e-4)
    assert fwd.calls == 1 + 2 + 7


def test_nested_inputs_several_outputs_keywords_and_wrt(mode):
    def fwd(p, label, fixed, power=1):
        return {"y": p["w"] ** power * p["n"] * fixed, "count": np.int32(len(label.item()))}, p["w"].sum()

    op = with_gradient(
        fwd,
        finite_difference(wrt=[0, 1]),
        shape=({"y": (2, 3), "count": ()}, ()),
        dtype=({"y": np.float64, "count": np.int32}, np.float64),
    )
    _, (dp, _, dfixed) = run(lambda *xs: op(*xs, power=2), {"w": X, "n": 3}, "abc", np.float64(2), mode=mode)
    assert_close(dp["w"], 12 * X + 1)
    assert dp["n"] is None
    assert dfixed == 0


@pytest.mark.parametrize("options", [{}, {"elementwise": True}, {"vectorized": True}], ids=str)
def test_complex_gradients_follow_tensorflow(mode, options):
    op = with_gradient(lambda z: np.exp(z) * np.conj(z), finite_difference(**options))
    z, dy = np.array([1 + 2j, -0.5j]), np.array([2 - 1j, 1 + 3j])
    expected = run(lambda z: tf.exp(z) * tf.math.conj(z), z, mode=mode, dy=dy)[1][0]
    assert_close(run(op, z, mode=mode, dy=dy)[1][0], expected)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("probe_dtype", [None, tf.float64], ids=["own", "float64"])
def test_half_precision(mode, dtype, probe_dtype):
    op = with_gradient(lambda x: x * x, finite_difference(probe_dtype=probe_dtype))
    _, (dx,) = run(lambda x: tf.cast(op(tf.cast(x, dtype)), tf.float32), [1.0, 3.0], mode=mode)
    assert_close(dx, [2, 6], rtol=0.02 if probe_dtype is None else 0)


def test_a_function_that_reuses_its_buffer(mode):
    buffer = np.empty_like(X)
    op = with_gradient(lambda x: np.square(x, out=buffer), finite_difference())
    assert_close(run(op, X, mode=mode)[1][0], 2 * X)


@pytest.mark.parametrize("grad", [finite_difference(), spsa(wrt=[1])], ids=["finite_difference", "spsa"])
def test_in_axes_probes_one_example_at_a_time(mode, grad):
    def fwd(row, gain):
        assert row.shape == (3,)
        return gain * row.sum()

    op = with_gradient(fwd, grad, shape=(), in_axes=(0, None))
    _, (dx, dgain) = run(op, X, np.float64(2), mode=mode, dy=[1.0, 10.0])
    assert_close(dgain, 6 + 35)
    assert_close(dx, [[2] * 3, [20] * 3] if grad.options.wrt is None else np.zeros((2, 3)))


def test_spsa_draws_afresh_for_each_example(mode):
    op = with_gradient(np.sum, spsa(seed=0), shape=(), in_axes=(0,))
    _, (dx,) = run(op, np.zeros((2, 99)), mode=mode)
    assert not np.allclose(dx[0], dx[1])


def test_spsa_is_the_same_in_every_mode_and_fresh_on_every_step(mode):
    def steps(mode):
        op = with_gradient(mix, spsa(seed=3))
        return [run(op, np.linspace(0, 1, 40), mode=mode)[1][0].tolist() for _ in range(2)]

    first, second = steps(mode)
    assert first != second
    assert [first, second] == steps("graph")


def test_spsa_is_fresh_on_every_call_of_one_trace():
    op, x = with_gradient(mix, spsa(seed=3)), tf.linspace(0.0, 1.0, 40)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(x)
        return tape.gradient(y, x)

    assert not np.allclose(step(), step())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_errors_name_the_op(mode):
    with raises(ContractError, "cumsum", "Drop elementwise=True"):
        run(with_gradient(np.cumsum, finite_difference(elementwise=True)), X[0], mode=mode)
    with raises(ContractError, "sqrt", "inputs[0][1]"):
        run(with_gradient(np.sqrt, finite_difference()), [1.0, 0.0], mode=mode)


def test_forgotten_parentheses(mode):
    with raises(ContractError, "Pass spsa()"):
        run(with_gradient(np.sin, spsa), X, mode=mode)


def test_a_tensorflow_forward(mode):
    op = with_gradient(tf_fn(tf.sin), finite_difference())
    assert_close(run(op, X, mode=mode)[1][0], np.cos(X))


@pytest.mark.parametrize("options", [{}, {"elementwise": True}, {"vectorized": True}], ids=str)
def test_a_vectorized_op_over_a_batch(mode, options):
    op = with_gradient(
        lambda x, a: a * x**2, finite_difference(**options), in_axes=(0, None), vectorized=True
    )
    _, (dx, da) = run(op, X, np.float64(3), mode=mode)
    assert_close(dx, 6 * X)
    assert_close(da, np.sum(X**2))


def test_a_gradient_shared_by_two_lambdas_verifies_both(mode):
    grad = finite_difference(elementwise=True)
    run(with_gradient(lambda x: x * x, grad), X, mode=mode)
    with raises(ContractError, "Drop elementwise=True"):
        run(with_gradient(lambda x: x[::-1], grad), X, mode=mode)


@pytest.mark.parametrize("vectorized", [False, True])
def test_jacobian(vectorized):
    op = with_gradient(lambda x: np.cumsum(x**2, axis=-1), finite_difference(), vectorized=vectorized)
    x = tf.constant(X[0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = op(x)
    assert_close(tape.jacobian(y, x).numpy(), np.tril(np.tile(2 * X[0], (3, 1))), atol=1e-9)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("vectorized", [False, True])
def test_the_rows_of_a_jacobian_share_their_probes(wrap, vectorized):
    a, x = np.random.RandomState(0).normal(size=(4, 12)), np.linspace(0.1, 0.4, 4)
    fwd = Counted(lambda x: np.sin(x @ a))
    op = with_gradient(fwd, finite_difference(), shape="(4)->(12)", vectorized=vectorized)
    assert_close(wrap(lambda x: jacobian(op, x))(tf.constant(x)).numpy(), (np.cos(x @ a) * a).T)
    assert fwd.calls == 1 + 2 * 4 + 7


@needs_forward_mode
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("jvp", [None, finite_difference()], ids=["implied", "given"])
def test_forward_mode(wrap, jvp):
    a = np.array([[1.0, 2.0], [0.0, 1.0], [3.0, -1.0]])
    op = with_gradient(lambda x: a @ x**2, finite_difference(), shape=(3,), jvp=jvp)
    x, v = np.array([1.0, 3.0]), np.array([1.0, -2.0])
    assert_close(wrap(lambda x: tangent(op, x, v))(tf.constant(x)).numpy(), a @ (2 * x * v))


def test_the_step_is_refined(mode):
    _, (dx,) = run(with_gradient(np.reciprocal, finite_difference()), [0.003, 1.0], mode=mode)
    assert_close(dx, [-111111, -1], rtol=1e-3)


def test_a_step_that_does_not_settle_warns(mode):
    with pytest.warns(StepWarning, match=r"floor: .*inputs\[0\]\[1\] = 2 "):
        run(with_gradient(np.floor, finite_difference()), [0.5, 2.0], mode=mode)


def test_complex_steps(mode):
    op = with_gradient(lambda x: 1e6 + np.exp(x), finite_difference(method="complex"))
    assert_close(run(op, np.float32(X), mode=mode)[1][0], np.exp(X), rtol=1e-7)
    with raises(ContractError, "drops the imaginary part"):
        run(with_gradient(np.abs, finite_difference(method="complex")), X, mode=mode)


def test_the_checkers_pass_finite_differences():
    op = with_gradient(mix, finite_difference())
    check_gradient(op, X)
    check_gradient(op, np.float32(X))
    check_modes(op, X)


def test_check_modes_holds_spsas_stream():
    checked, fresh = (with_gradient(mix, spsa(seed=3)) for _ in range(2))
    check_modes(lambda x: checked(x) * checked(2 * x), X)
    for _ in range(2):
        assert_close(run(checked, X, mode="eager")[1][0], run(fresh, X, mode="eager")[1][0], rtol=0)


def test_check_gradient_explains_spsa():
    with pytest.raises(AssertionError, match="spsa"):
        check_gradient(with_gradient(mix, spsa(seed=0)), X)


def test_an_op_with_a_numeric_gradient_pickles():
    op = pickle.loads(pickle.dumps(with_gradient(np.square, finite_difference(0.1, elementwise=True))))
    assert_close(run(op, X, mode="eager")[1][0], 2 * X)
