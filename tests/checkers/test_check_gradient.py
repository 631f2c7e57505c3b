import contextlib
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.support import assert_close
from tfgrad2 import ContractError
from tfgrad2.testing import check_gradient

pytestmark = pytest.mark.filterwarnings("error::tfgrad2.StepWarning")

FLOATS = [np.float32, np.float64]
W = np.random.RandomState(1).normal(size=(3, 3))


def normal(*shape, dtype=np.float64, seed=0):
    real, imaginary = np.random.RandomState(seed).normal(size=(2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def custom(forward, backward):
    @tf.custom_gradient
    def fn(x):
        return forward(x), lambda dy: backward(x, dy)

    return fn


def square(factor):
    return custom(tf.square, lambda x, dy: 2 * x * dy * factor)


def rejection(fn, *inputs, **options):
    with pytest.raises(AssertionError) as caught:
        check_gradient(fn, *inputs, **options)
    return str(caught.value)


def both_values(message):
    return [
        float(value) for value in re.findall(r"(?:by the gradient|by finite differences): +(\S+)", message)
    ]


RIGHT = {
    "softmax": (tf.nn.softmax, normal(4, 5)),
    "matmul": (lambda x: tf.tanh(tf.matmul(x, x)), normal(4, 4)),
    "mean of many": (lambda x: tf.reduce_mean(tf.square(x)), normal(10_000)),
    "kinks nearby": (tf.nn.relu, normal(1000)),
    "flat": (tf.nn.relu, -1 - np.arange(3.0)),
    "stationary": (tf.square, np.zeros(3)),
    "constant but for rounding": (lambda x: tf.reduce_sum(tf.nn.softmax(x)), normal(5)),
    "tiny inputs": (lambda x: 1 / x, np.array([1e-9, 3e-7])),
    "edge of the domain nearby": (tf.math.log, np.array([1e-6, 1.0, 1e6])),
    "tiny outputs": (lambda x: 1e-20 * tf.sin(x), normal(3)),
    "fast oscillation": (lambda x: tf.sin(300 * x), normal(3)),
    "wide range": (tf.exp, np.linspace(-20, 20, 41)),
    "cancellation inside": (lambda x: (tf.sin(x) + 30) - 30, normal(20)),
    "small inputs rounded inside": (lambda x: tf.math.log(1 + x), np.array([1e-20, 1e-9, 1e-4])),
    "dead zone": (lambda x: tf.sign(x) * tf.nn.relu(tf.abs(x) - 0.05), np.array([0.01, -0.03, 1.0])),
    "sparse gradient": (lambda x: tf.gather(x, [0, 2, 2]) ** 2, normal(4, 2)),
    "raises at large steps": (lambda x: tf.linalg.cholesky(tf.linalg.diag(x)), np.array([0.01, 2.0])),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", RIGHT)
@pytest.mark.slow
@pytest.mark.once
def test_passes_right_gradients(case, dtype):
    fn, x = RIGHT[case]
    check_gradient(fn, x.astype(dtype))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_passes_complex_gradients(dtype):
    check_gradient(lambda z: (tf.exp(z), tf.abs(z), z * tf.math.conj(z)), normal(3, dtype=dtype))


def test_passes_half_precision_and_rejects_its_wrong_sign():
    x = np.array([1.0, -2.0], np.float16)
    check_gradient(tf.square, x)
    assert "sign" in rejection(square(-1), x)


def test_passes_several_and_nested_inputs(mode):
    def fn(p, index, label, x):
        return {"y": tf.gather(p["w"], index) * p["b"][0] * x, "n": index, "label": label}, p["b"][1] ** 2

    check_gradient(fn, {"w": normal(3), "b": (normal(2), 3.0)}, np.array([0, 2]), "text", np.float64(1.5))


def test_an_unused_or_empty_input_passes_beside_a_large_output():
    check_gradient(lambda x, unused, empty: 1e3 * x, normal(3, dtype=np.float32), 1.0, np.zeros((0, 2)))


@pytest.mark.parametrize("dtype", [np.float16, *FLOATS])
@pytest.mark.parametrize(
    "fn",
    [lambda x: 0 * x + 100, square(2), lambda x: tf.stack([x[0], 1e3 + 0 * x[1]]), tf.math.log],
    ids=["flat", "wrong", "partly flat", "small input"],
)
@pytest.mark.once
def test_stays_within_half_the_scale_of_its_point(fn, dtype):
    x, seen = np.array([1e-3, 0.7, 40.0], dtype), []
    with contextlib.suppress(AssertionError):
        check_gradient(lambda x: seen.append(x.numpy()) or fn(x), x)
    assert len(seen) > 20
    assert (np.abs(seen - x) <= 0.5 * np.maximum(x, 1)).all()


@pytest.mark.once
def test_a_large_flat_output_passes_but_a_slope_under_its_rounding_is_not_judged():
    x = np.float32([0.3])
    check_gradient(lambda x: 1e5 + 0 * x, x)
    check_gradient(lambda x: 1e5 + tf.nn.relu(x - 0.5), x)
    assert rejection(lambda x: 1e5 + 1e-3 * x, x).startswith("Cannot tell")
    hidden = custom(lambda x: 1e5 + 0.03 * x, lambda x, dy: 0 * dy)
    assert rejection(hidden, x).startswith("Cannot tell")


def test_a_large_offset_in_float64():
    def offset(factor):
        return lambda x: square(factor)(x) + 1e5

    check_gradient(offset(1), np.float64(1))
    assert "factor of 1.001" in rejection(offset(1.001), np.float64(1))


@pytest.mark.parametrize("dtype, factor", [(np.float64, 1.001), (np.float32, 1.05), (np.float32, 0.5)])
def test_rejects_a_factor(mode, dtype, factor):
    message = rejection(square(factor), np.array([[0.0, 3.0]], dtype))
    assert "outputs[0, 1] with respect to inputs[0][0, 1], at 3," in message
    assert_close(both_values(message), [6 * factor, 6], rtol=1e-4)
    assert f"factor of {factor}." in message


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "fn, x, fragment",
    [
        (square(-1), normal(3), "sign"),
        (square(0), normal(3), "zero everywhere"),
        (square(np.nan), normal(3), "NaN"),
        (custom(tf.square, lambda x, dy: 2 * x), normal(3), "ignores dy"),
        (custom(tf.square, lambda x, dy: 2 * x), normal(), "ignores dy"),
        (custom(tf.square, lambda x, dy: 2 * x * tf.abs(dy)), normal(), "is wrong"),
        (custom(tf.square, lambda x, dy: 2 * x * tf.reduce_mean(dy)), normal(3), "is wrong"),
        (custom(tf.square, lambda x, dy: None), normal(3), "is None"),
        (lambda x: tf.stop_gradient(x), normal(3), "is None"),
        (custom(tf.square, lambda x, dy: tf.transpose(2 * x * dy)), normal(3, 3), "transposed"),
        (
            custom(lambda x: x @ tf.cast(W, x.dtype), lambda x, dy: dy @ tf.cast(W, x.dtype)),
            W[:2],
            "transpose",
        ),
        (custom(tf.round, lambda x, dy: dy), np.array([0.2, 1.1]), "check_modes"),
        (custom(lambda x: 1 / x, lambda x, dy: -2 * dy / x**2), np.array([1e-9]), "is wrong"),
        (lambda x: 1e-20 * square(2)(x), normal(3), "factor of 2."),
    ],
)
@pytest.mark.once
def test_rejects_the_usual_slips(fn, x, fragment, dtype):
    assert fragment in rejection(fn, x.astype(dtype))


def test_rejects_a_gradient_of_another_shape():
    fn = custom(tf.square, lambda x, dy: tf.transpose(2 * x * dy))
    assert "has shape (3, 2), not (2, 3). It looks transposed" in rejection(fn, normal(2, 3))


def test_rejects_a_missing_conjugate():
    check_gradient(custom(tf.exp, lambda z, dy: tf.math.conj(tf.exp(z)) * dy), normal(3, dtype=complex))
    assert "conjugate" in rejection(custom(tf.exp, lambda z, dy: tf.exp(z) * dy), normal(3, dtype=complex))


@pytest.mark.parametrize("dtype, factor", [(np.float64, 1.001), (np.float32, 1.05)])
@pytest.mark.parametrize("reduce", [tf.identity, tf.reduce_sum])
@pytest.mark.once
def test_locates_one_wrong_element_in_a_thousand(dtype, factor, reduce):
    factors = np.ones((10, 100), dtype)
    factors[6, 17] = factor
    x = np.random.RandomState(0).uniform(0.5, 1.5, factors.shape).astype(dtype)
    message = rejection(lambda x: reduce(square(factors)(x)), x)
    assert "inputs[0][6, 17]" in message
    assert_close(both_values(message), [2 * x[6, 17] * factor, 2 * x[6, 17]], rtol=5e-3)
    assert "factor" not in message


def test_names_the_nested_input_that_is_wrong(mode):
    message = rejection(lambda x, p: x * p["a"] + square(2)(p["b"]), 1.0, {"a": 2.0, "b": [3.0, 0.0]})
    assert "inputs[1]['b'][0]" in message


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.once
def test_a_large_output_does_not_drown_a_small_one(dtype):
    assert "outputs[1]" in rejection(lambda x: (1e8 * x, square(1.5)(x)), normal(3, dtype=dtype))


@pytest.mark.parametrize("factor", [1, 2, 0])
@pytest.mark.parametrize("offset", [1e6, 1e12])
@pytest.mark.once
def test_says_when_rounding_leaves_it_unable_to_tell(factor, offset):
    message = rejection(lambda x: square(factor)(x) + offset, np.float32(1))
    assert message.startswith("Cannot tell")
    assert "float64" in message


@pytest.mark.parametrize(
    "fn, x, fragment",
    [
        (tf.abs, 0.0, "kink"),
        (lambda x: (x + 1e5) - 1e5, 0.9, "rounding"),
        (lambda x: x**1.5, 0.0, "domain"),
        (tf.math.log, [1.0, -1.0], "outputs[1] is nan"),
        (lambda x: x * tf.random.uniform([5]), 1.0, "seeds"),
        (lambda x: tf.cast(tf.sin(tf.cast(x, tf.float32)), tf.float64), np.float64(1), "computes in float64"),
    ],
)
@pytest.mark.once
def test_says_why_else_it_cannot_tell(fn, x, fragment):
    message = rejection(fn, x)
    assert message.startswith("Cannot tell")
    assert fragment in message


@pytest.mark.once
def test_tolerances_decide():
    x = np.array([1.0, 2.0, 3.0])
    check_gradient(square(1.01), x, rtol=0.02)
    assert "wrong" in rejection(square(1.01), x, rtol=0.005)
    shifted = custom(tf.square, lambda x, dy: (2 * x + 0.01) * dy)
    check_gradient(shifted, x, atol=0.02)
    assert "wrong" in rejection(shifted, x, atol=0.001)


@pytest.mark.parametrize("dtype", FLOATS)
def test_second_order(mode, dtype):
    x = normal(3, dtype=dtype)
    check_gradient(lambda x, y: tf.sin(x) * y + x, x, x + 2, order=2)
    frozen = custom(tf.sin, lambda x, dy: tf.stop_gradient(tf.cos(x)) * dy)
    check_gradient(frozen, x)
    assert rejection(frozen, x, order=2).startswith("At order 2: The gradient of inputs[0] is wrong")


def test_second_order_goes_through_dy():
    frozen = custom(tf.sin, lambda x, dy: tf.cos(x) * tf.stop_gradient(dy))
    assert "dy(outputs)" in rejection(frozen, normal(3), order=2)


@pytest.mark.once
def test_cost_does_not_grow_with_the_input():
    def count(size):
        calls = []
        check_gradient(lambda x: calls.append(1) or tf.sin(x), normal(size))
        return len(calls)

    assert count(10) == count(20_000) < 80


def test_closes_over_variables(mode):
    w = tf.Variable(W)
    check_gradient(lambda x: tf.tanh(tf.matmul(x, w)), normal(2, 3))
    assert "factor of 2" in rejection(lambda x: square(2)(tf.matmul(x, w)), normal(2, 3))


def test_checks_a_variable_in_place_and_restores_it(mode):
    w = tf.Variable(W)
    with contextlib.ExitStack() as stack:
        read = stack.enter_context(tf.compat.v1.Session()).run if mode == "graph" else lambda v: v.numpy()
        read(w.assign(np.full((3, 3), 5.0)))
        check_gradient(lambda _: tf.square(w), w)
        assert both_values(rejection(lambda _: square(-1)(w * 1), w)) == [-10, 10]
        assert_close(read(w), np.full((3, 3), 5.0), rtol=0)


def test_closes_over_a_keras_layer(mode):
    layer = tf.keras.layers.Dense(2, "tanh")
    x = normal(4, 3, dtype=np.float32)
    check_gradient(layer, x)
    assert "sign" in rejection(lambda _: square(-1)(layer(tf.constant(x))), layer.kernel)


def test_a_function_that_ignores_its_inputs_does_not_pass(mode):
    assert "nothing to check" in rejection(lambda x: tf.constant(2.0), 1.0)


@pytest.mark.parametrize(
    "inputs, options, fragment",
    [
        ((2,), {}, "floating or complex input"),
        ((2.0, None), {}, "one is a NoneType"),
        ((2.0,), {"order": 0}, "order="),
        ((2.0,), {"rtol": -1}, "rtol="),
        ((2.0,), {"atol": "small"}, "atol="),
    ],
)
def test_bad_arguments(inputs, options, fragment):
    with pytest.raises(ContractError, match=fragment):
        check_gradient(tf.square, *inputs, **options)


def test_refuses_to_run_in_a_trace():
    with pytest.raises(ContractError, match="Call it outside"):
        tf.function(lambda: check_gradient(tf.square, 1.0), autograph=False)()
