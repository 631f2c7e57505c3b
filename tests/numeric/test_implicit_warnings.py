"""The warnings and errors for a residual that holds a NumPy term, or that changes between the passes."""

import functools
import warnings

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

from tests.numeric.derivatives import gradient
from tests.support import assert_close, raises
from tfgrad2 import ContractError, implicit
from tfgrad2.testing import run

X = np.array([1.0, 2.0])
A = scipy.sparse.csr_matrix([[0.2, 0.3], [0.1, 0.4]])
INVERSE = np.linalg.inv(np.eye(2) - A.toarray())


def callback(x):
    return tf.reshape(tf.numpy_function(lambda x: A @ x, [x], x.dtype), [2])


def warned(program):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program()
    return [str(warning.message) for warning in caught if "residual" in str(warning.message)]


@pytest.mark.parametrize(
    "solve, residual, culprit",
    [
        (INVERSE.dot, lambda z, b: z - A @ z.numpy() - b, "z"),
        (INVERSE.dot, lambda z, b: z - callback(z) - b, "z"),
        (np.exp, lambda z, x: z - np.exp(x), "inputs[0]"),
        (lambda x: x + 1e-4 * np.sin(x), lambda z, x: z - x - 1e-4 * np.sin(x), "inputs[0]"),
    ],
    ids=["scipy", "callback", "ufunc", "small term"],
)
def test_a_numpy_term_warns_once(solve, residual, culprit):
    op = implicit(solve, residual, name="box")
    (message,) = warned(lambda: [run(op, X, mode="eager") for _ in range(2)])
    assert message.startswith(f"box: residual takes {culprit} through NumPy")
    assert "tfgrad2.linear" in message


def test_a_bare_callback_warns_in_every_mode(mode):
    op = implicit(INVERSE.dot, lambda z, b: z - callback(z) - b)
    assert len(warned(lambda: run(op, X, mode=mode))) == 1


def test_an_input_is_looked_at_when_it_is_first_needed():
    op, x = implicit(lambda x, t: x + np.sin(t), lambda z, x, t: z - x - np.sin(t)), tf.constant(X)
    assert not warned(lambda: gradient(op)(x, 2 * x))
    assert "inputs[1]" in warned(lambda: gradient(lambda t: op(2 * X, t))(x))[0]


@pytest.mark.filterwarnings("ignore:.*residual takes z")
def test_a_numpy_term_is_not_called_singular(mode):
    op = implicit(lambda f: np.linalg.solve(A.toarray(), f), lambda u, f: -f + A @ np.asarray(u))
    with raises(ContractError, "residual", "tfgrad2.linear") as caught:
        run(op, X, mode=mode)
    message = getattr(caught.value, "message", str(caught.value))
    assert "Remove tf_fn" not in message and "singular in this dtype" not in message


class Euler:
    def solve(self, y):
        return y / (1 + self.dt)

    def residual(self, z, y):
        return z - y + self.dt * z


@pytest.mark.parametrize("options", [{}, {"in_axes": 0}, {"compute_dtype": "float64"}], ids=str)
def test_a_changed_time_step_warns_once(options):
    euler = Euler()
    step = implicit(euler.solve, euler.residual, **options)

    def program(y):
        for euler.dt in (0.1, 0.5, 1.0):
            y = step(y)
        return y

    (message,) = warned(lambda: run(program, X.astype(np.float32), mode="eager"))
    assert message.startswith("solve: residual has changed since the forward pass")
    assert "argument or a keyword" in message


def traced_gradient(solve, residual):
    """A function that runs one graph again and again, and returns its gradient for its input."""
    step = implicit(solve, residual)
    with tf.Graph().as_default():
        x, session = tf.constant(X), tf.compat.v1.Session()
        (found,) = tf.gradients(step(x), x)
    return lambda: session.run(found)


@pytest.mark.parametrize("how", ["graph", "function"])
def test_a_time_step_that_changes_after_the_trace_warns(how):
    now = {"dt": 0.1}
    parts = (lambda k: 1 / (1 + now["dt"] * k), lambda z, k: z - 1 + now["dt"] * k * z)
    if how == "graph":
        slope = traced_gradient(*parts)
    else:
        slope = functools.partial(tf.function(gradient(implicit(*parts))), tf.constant(X))
    assert not warned(lambda: assert_close(slope(), -0.1 / (1 + 0.1 * X) ** 2))
    now["dt"] = 0.5
    (message,) = warned(lambda: [slope(), slope()])
    assert "or since it was traced" in message


def test_a_time_step_that_changes_before_a_traced_backward_pass_warns():
    euler, y = Euler(), tf.constant(X)
    euler.dt = 0.1
    step = implicit(euler.solve, euler.residual)
    with tf.GradientTape() as tape:
        tape.watch(y)
        z = tf.function(lambda y: step(y))(y)
    euler.dt = 0.5
    assert len(warned(lambda: tape.gradient(z, y))) == 1


@pytest.mark.parametrize("changes", ["forcing", "dt"])
def test_a_stale_trace_whose_gradient_is_still_right_does_not_warn(changes):
    now = {"forcing": 1.0, "dt": 0.1}
    slope = traced_gradient(
        lambda y: (y + now["forcing"]) / (1 + now["dt"]), lambda z, y: z - y + now["dt"] * z - now["forcing"]
    )
    for now[changes] in (0.3, 0.7):
        assert not warned(lambda: assert_close(slope(), np.full(2, 1 / (1 + now["dt"]))))


def test_a_time_step_as_a_keyword_is_right(mode):
    step = implicit(lambda y, dt: y / (1 + dt), lambda z, y, dt: z - y + dt * z)
    assert_close(run(lambda y: step(step(y, dt=0.1), dt=1.0), X, mode=mode)[1][0], np.full(2, 1 / 2.2))
