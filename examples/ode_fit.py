"""Fit a predator-prey model through `solve_ivp`. Its sensitivity equations give the exact Jacobian."""

import numpy as np
import tensorflow as tf
from scipy.integrate import solve_ivp

import tfgrad2

tf.compat.v1.enable_eager_execution()  # Only TF 1.15 needs this line.

TIMES, START = np.linspace(0, 4, 9), [1.0, 1.0]


def integrate(change, start, rates):
    # At the default tolerances, the solution jumps whenever the solver chooses other steps.
    solution = solve_ivp(
        lambda t, y: change(y, rates), TIMES[[0, -1]], start, "DOP853", TIMES, rtol=1e-10, atol=1e-12
    )
    if not solution.success:
        raise ArithmeticError(solution.message)
    return solution.y.T


def change(y, rates):
    (prey, predators), (birth, loss, death, gain) = y, rates
    return [prey * (birth - loss * predators), predators * (gain * prey - death)]


def change_with_sensitivities(state, rates):
    """The sensitivities S = dy/drates obey dS/dt = df/dy S + df/drates, and start at zero."""
    y, s = state[:2], state[2:].reshape(2, 4)
    (prey, predators), (birth, loss, death, gain) = y, rates
    df_dy = [[birth - loss * predators, -loss * prey], [gain * predators, gain * prey - death]]
    df_drates = [[prey, -prey * predators, 0, 0], [0, 0, -predators, prey * predators]]
    return np.append(change(y, rates), df_dy @ s + df_drates)


def jacobian(rates):
    return integrate(change_with_sensitivities, START + [0.0] * 8, rates)[:, 2:].reshape(-1, 2, 4)


@tfgrad2.with_gradient(grad=tfgrad2.from_jacobian(jacobian), shape=(len(TIMES), 2))
def populations(rates):
    return integrate(change, START, rates)


truth, guess = np.array([1.5, 1.0, 3.0, 1.0]), np.array([1.3, 1.2, 2.7, 0.8])
observed = integrate(change, START, truth)
tfgrad2.testing.check_gradient(populations, guess)


@tf.function
def gauss_newton(rates):
    with tf.GradientTape() as tape:
        tape.watch(rates)
        misfit = tf.reshape(populations(rates) - observed, [-1])
    slopes = tape.jacobian(misfit, rates)  # All 18 rows share one call of `jacobian`.
    damping = tf.reduce_sum(misfit**2)  # Short steps while the fit is poor.
    return rates - tf.linalg.lstsq(slopes, misfit[:, None], damping)[:, 0]


rates = tf.constant(guess)
for _ in range(12):
    rates = gauss_newton(rates)
print("fitted rates:", rates.numpy().round(6))
np.testing.assert_allclose(rates, truth, rtol=1e-6)
