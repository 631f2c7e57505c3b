"""Black boxes with kinks, plateaus, large scales and float32. No check of a step may warn about them."""

import numpy as np
import pytest
import tensorflow as tf

from tests.numeric.direct import backward
from tests.ordinary.harness import check
from tests.support import assert_close
from tfgrad2 import finite_difference, with_gradient
from tfgrad2.testing import check_gradient

pytestmark = pytest.mark.filterwarnings("error::tfgrad2.StepWarning")

MANY = np.random.RandomState(0).uniform(-3, 3, 200)
WEIGHTS = np.random.RandomState(1).normal(size=200)

#: A function, a point, and the gradient of the function's sum there.
PLATEAUS = {
    "constant": (lambda x: 1e4 + 0 * x, [0.3, 2.0], 0),
    "round": (np.round, MANY, 0),
    "round beside a jump": (np.round, [0.493, 1.507], 0),
    "sum of a few roundings": (lambda x: np.sum(np.round(x)), MANY[:20], 0),
    "sign": (np.sign, [0.007, -0.007, 2.0], 0),
    "count above a threshold": (lambda x: np.sum(x > 0, dtype=x.dtype), MANY, 0),
    "dead relu": (lambda x: np.maximum(x, 0), [-0.006, -1.0], 0),
    "dead layer": (lambda x: WEIGHTS.astype(x.dtype) @ np.maximum(x, 0), np.full(200, -0.006), 0),
    "saturated clip": (lambda x: np.clip(x, -1, 1), [1.006, -5.0], 0),
    "saturated tanh": (np.tanh, [25.0, -40.0], 0),
    "narrow dead zone": (lambda x: x - np.clip(x, -0.007, 0.007), [0.001], 0),
    "underflow": (lambda x: np.exp(-(x**2)), [30.0], 0),
}
SLOPES = {
    "abs": (np.abs, [1e-3, -2.0], [1, -1]),
    "relu": (lambda x: np.maximum(x, 0), [-0.5, 0.002, 3.0], [0, 1, 1]),
    "median": (np.median, [0.99, 1.0, 1.01, 5.0, -2.0], [0, 1, 0, 0, 0]),
    "minimum": (lambda x: np.sum((x - 1) ** 2), [1.0, 1.0], 0),
    "large inputs": (np.square, [3e8, -1e9], [6e8, -2e9]),
    "large outputs": (lambda x: 1e20 * np.sin(x), [0.0, 1.0], 1e20 * np.cos([0, 1])),
    "small inputs": (np.log, [1e-9, 4e-9], [1e9, 2.5e8]),
    "small outputs": (lambda x: 1e-20 * x, [1.0, 2.0], 1e-20),
}
CASES = {**PLATEAUS, **SLOPES}


@pytest.mark.once
@pytest.mark.parametrize("method", ["central", "forward"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CASES)
def test_a_black_box(case, dtype, method):
    f, x, expected = CASES[case]
    (found,) = backward(finite_difference(method=method), f, np.array(x, dtype))
    assert_close(found, np.broadcast_to(expected, np.shape(x)), rtol=5e-3, atol=1e-3 * (case == "minimum"))


@pytest.mark.parametrize("case", ["round beside a jump", "narrow dead zone", "relu", "large inputs"])
def test_a_black_box_in_training(mode, case):
    f, x, expected = CASES[case]
    op = with_gradient(f, finite_difference())
    check(op, np.float32(x), mode=mode, gradient=np.broadcast_to(expected, np.shape(x)), rtol=1e-3)


def test_a_gate_that_starts_at_zero(mode):
    op = with_gradient(lambda gate, x: gate * np.sin(x), finite_difference())
    check(lambda x: op(tf.zeros_like(x), x) + x, MANY[:3], mode=mode, gradient=np.ones(3))


#: Right gradients that hold only at small steps, and not because of a solver.
SHARP = {
    "fast oscillation": lambda x: tf.sin(3000 * x),
    "many kinks": lambda x: tf.reduce_sum(tf.abs(tf.sin(200 * x))),
    "many poles": lambda x: tf.tan(100 * x),
    "steep edges": lambda x: tf.tanh(50 * tf.sin(90 * x)),
    "sawtooth": lambda x: tf.math.floormod(x, 0.02),
    "stairs on a parabola": lambda x: tf.reduce_sum(tf.stop_gradient(tf.floor(20 * x)) + x * x),
    "one jump": lambda x: tf.where(x > MANY[:5].astype(x.dtype.as_numpy_dtype) + 1e-3, x + 1, -x),
}


@pytest.mark.once
@pytest.mark.parametrize("case", SHARP)
def test_check_gradient_does_not_call_it_rough(case):
    check_gradient(SHARP[case], MANY[:5])


@pytest.mark.once
def test_check_gradient_passes_a_warm_start():
    state = {"root": np.ones(2)}

    def root(a):
        z = state["root"]
        while np.abs(z * z - a).max() > 1e-12:
            z = (z + a / z) / 2
        state["root"] = z
        return z

    check_gradient(with_gradient(root, lambda op, dy: dy / (2 * op.outputs[0])), np.array([2.0, 3.0]))
