"""`check_gradient` over an adaptive solver, whose result jumps whenever it chooses other steps."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from tfgrad2 import StepWarning, finite_difference, from_jacobian, with_gradient
from tfgrad2.testing import check_gradient, run

pytestmark = [pytest.mark.once, pytest.mark.slow, pytest.mark.filterwarnings("error::tfgrad2.StepWarning")]

RATES = np.array([1.5, 1, 3, 1]) * np.exp(0.2 * np.random.RandomState(0).randn(2, 4))
TIGHT = {"rtol": 1e-10, "atol": 1e-12, "method": "DOP853"}


def prey(rates, **options):
    a, b, c, d = rates

    def change(t, y):
        return [a * y[0] - b * y[0] * y[1], d * y[0] * y[1] - c * y[1]]

    return solve_ivp(change, (0, 10), [1.0, 1.0], t_eval=np.linspace(0, 10, 8), **options).y[0]


def true_jacobian(rates):
    moves = 1e-5 * np.eye(4)
    return np.transpose([prey(rates + h, **TIGHT) - prey(rates - h, **TIGHT) for h in moves]) / 2e-5


@pytest.mark.parametrize("rates, rtol", [(RATES[0], None), (RATES[1], 1e-3)])
def test_a_gradient_of_the_step_control_passes_with_a_warning(rates, rtol):
    op = with_gradient(prey, finite_difference(), shape=(8,))
    truth = true_jacobian(rates).sum(axis=0)
    assert np.linalg.norm(run(op, rates, mode="eager")[1][0] - truth) > 0.1 * np.linalg.norm(truth)
    with pytest.warns(StepWarning, match=r"fn is rough: outputs\[\d\] jumps.*rtol=") as caught:
        check_gradient(op, rates, rtol=rtol)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_true_gradient_that_fails_points_to_the_solver():
    jacobian = true_jacobian(RATES[0])
    with pytest.raises(AssertionError, match="may still be right, since fn is rough"):
        check_gradient(with_gradient(prey, from_jacobian(lambda rates: jacobian), shape=(8,)), RATES[0])


def test_the_advice_cures_it():
    jacobian = true_jacobian(RATES[0])
    op = with_gradient(lambda rates: prey(rates, **TIGHT), from_jacobian(lambda rates: jacobian), shape=(8,))
    check_gradient(op, RATES[0])
