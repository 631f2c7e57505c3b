"""Code that keeps something between calls: logs, counters, caches, warm starts and running statistics."""

import collections
import functools
import io
import logging

import numpy as np
import pytest
import tensorflow as tf

from tests.ordinary.harness import STEPS, X, check, slope
from tfgrad2 import tf_fn, with_gradient

through = tf_fn(lambda op, dy: dy)


def square_grad(op, dy):
    return 2 * op.inputs[0] * dy


def test_numpy_code_that_logs(mode):
    stream, logger = io.StringIO(), logging.Logger("simulation")
    logger.addHandler(logging.StreamHandler(stream))

    def fwd(x):
        logger.info("fwd at %s", x)
        return x * x

    def grad(op, dy):
        print("grad of norm", np.linalg.norm(dy), file=stream)
        return square_grad(op, dy)

    check(with_gradient(fwd, grad), X, mode=mode, value=X**2, gradient=2 * X)
    assert [line.split()[0] for line in stream.getvalue().splitlines()] == ["fwd", "grad"] * STEPS


def test_a_method_that_counts_its_calls(mode):
    class Simulator:
        def __init__(self):
            self.calls = collections.Counter()

        def grad(op, dy):
            op.instance.calls["grad"] += 1
            return square_grad(op, dy)

        @with_gradient(grad=grad)
        def step(self, x):
            self.calls["fwd"] += 1
            return x * x

    simulator = Simulator()
    check(simulator.step, X, mode=mode, gradient=2 * X)
    assert simulator.calls == {"fwd": STEPS, "grad": STEPS}


def test_a_history_of_inputs_and_outputs(mode):
    history = []

    def fwd(x):
        history.append((x, x * x))
        return history[-1][1]

    op = with_gradient(fwd, square_grad)
    check(lambda x: op(op(x)), X, mode=mode, value=X**4, gradient=4 * X**3)
    assert [y.tolist() for _, y in history] == [[1, 4], [1, 16]] * STEPS


def test_a_cache_that_hands_out_one_array(mode):
    @functools.lru_cache(maxsize=None)
    def simulate(point):
        return np.square(point)

    op = with_gradient(lambda x: simulate(tuple(x)), square_grad)
    check(lambda x: op(x) + op(x), X, mode=mode, value=2 * X**2, gradient=4 * X)
    assert simulate.cache_info().misses == 1


class SquareRoot:
    """Newton's method, which starts from `guess`."""

    guess = 1.0

    def solve(self, x):
        z = np.array(self.guess) * np.ones_like(x)
        for _ in range(20):
            z = (z + x / z) / 2
        return z

    def op(self):
        return with_gradient(self.solve, lambda op, dy: dy / (2 * op.outputs[0]))


def test_a_warm_start_from_the_last_array(mode):
    class Warm(SquareRoot):
        def solve(self, x):
            self.guess = super().solve(x)
            return self.guess

    root = Warm().op()
    check(lambda x: root(root(x)), X, mode=mode, value=X**0.25, gradient=X**-0.75 / 4)


def test_a_warm_start_from_a_watched_tensor():
    solver = SquareRoot()
    root = solver.op()

    def program(x):
        solver.guess = root(x)
        return root(solver.guess)

    check(program, X, mode="eager", value=X**0.25, gradient=X**-0.75 / 4)


def test_a_progress_line_that_reads_a_watched_tensor():
    state, lines = {}, []

    def fwd(x):
        lines.append(f"loss so far {float(state['loss']):.1f}")
        return x * x

    op = with_gradient(fwd, square_grad)

    def program(x):
        state["loss"] = tf.reduce_sum(x)
        return op(x)

    check(program, X, mode="eager", gradient=2 * X)
    assert lines == ["loss so far 3.0"] * STEPS


def test_a_running_mean_in_numpy(mode):
    mean = np.zeros(2)

    def centre(x):
        mean[:] = (mean + x) / 2
        return x - mean

    op = with_gradient(centre, lambda op, dy: dy)
    check(op, X, mode=mode, value=lambda step: X / 2 ** (step + 1), gradient=[1, 1])


def test_a_running_range_in_a_variable(mode):
    top = tf.compat.v2.Variable(np.float64(0), trainable=False)

    def normalize(x):
        with tf.control_dependencies([top.assign(tf.stop_gradient((top + tf.reduce_max(x)) / 2))]):
            return x / top.read_value()

    op = with_gradient(tf_fn(normalize), through)
    check(op, X, mode=mode, value=lambda step: X / (2 - 0.5**step), gradient=[1, 1])


def test_a_running_range_in_an_attribute():
    class Quantizer:
        top = 2.0

        def fwd(self, x):
            self.top = 0.9 * self.top + 0.1 * tf.reduce_max(tf.abs(x))
            return tf.round(x / self.top * 8) * self.top / 8

    op = with_gradient(tf_fn(Quantizer().fwd), through)
    check(lambda x: op(op(x)), X, mode="eager", value=X, gradient=[1, 1])


def test_tensorflow_code_that_keeps_its_output(mode):
    log = []

    def quantize(x):
        log.append(tf.round(x))
        return log[-1]

    check(with_gradient(tf_fn(quantize), through), X + 0.25, mode=mode, value=X, gradient=[1, 1])
    assert len(log) == (STEPS if mode == "eager" else 1)


def test_tensorflow_code_that_caches_a_constant(mode):
    cache = {}

    def fwd(x):
        if "twos" not in cache:
            cache["twos"] = 2 * tf.ones_like(x)
        return x * cache["twos"]

    op = with_gradient(tf_fn(fwd), through)
    check(lambda x: op(op(x)), X, mode=mode, value=4 * X, gradient=[1, 1])


def cube(aside):
    """An op whose `tf_fn` gradient also hands `dy` to `aside`."""

    def grad(op, dy):
        aside(dy)
        return 3 * op.inputs[0] ** 2 * dy

    return with_gradient(lambda x: x**3, tf_fn(grad))


EAGER_ASIDES = {
    "norm": lambda dy: float(tf.norm(dy)),
    "isfinite": lambda dy: np.isfinite(dy).all(),
    "numpy": lambda dy: dy.numpy(),
}


@pytest.mark.parametrize("aside", EAGER_ASIDES)
def test_a_gradient_that_looks_at_dy_keeps_its_second_order(aside):
    op = cube(EAGER_ASIDES[aside])
    check(slope(lambda x: op(x) * x), X, mode="eager", value=4 * X**3, gradient=12 * X**2)


def test_a_gradient_that_checks_and_keeps_dy_keeps_its_second_order(mode):
    log = []
    op = cube(lambda dy: log.append(tf.debugging.check_numerics(dy, "dy")))
    check(slope(lambda x: op(x) * x), X, mode=mode, value=4 * X**3, gradient=12 * X**2)


@pytest.mark.skipif(not hasattr(tf, "autodiff"), reason="forward mode came with TensorFlow 2.1")
def test_a_gradient_that_looks_at_dy_keeps_its_forward_mode():
    x = tf.constant(X)
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        y = cube(EAGER_ASIDES["numpy"])(x)
    assert accumulator.jvp(y).numpy().tolist() == [3, 12]


def test_seeded_noise_is_drawn_once_a_step(mode):
    generator, draws = np.random.RandomState(0), np.random.RandomState(0).rand(STEPS, 2)

    def fwd(x):
        noise = generator.rand(2)
        return x * noise, noise

    op = with_gradient(fwd, lambda op, dy: dy * op.saved, saves=True)
    check(op, X, mode=mode, value=lambda step: X * draws[step], gradient=lambda step: draws[step])
