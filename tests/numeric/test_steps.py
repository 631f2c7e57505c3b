"""How `finite_difference` checks and refines its step, takes complex ones, and shares its probes."""

import math
import warnings

import numpy as np
import pytest
import scipy.integrate

from tests.numeric import cases
from tests.numeric.direct import Counted, backward, call, calls
from tests.support import assert_close, raises
from tfgrad2 import ContractError, StepWarning, finite_difference
from tfgrad2.gradients.numeric import differences

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("error::tfgrad2.StepWarning")]

X = np.array([0.3, -1.7, 4.0])
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
ways = pytest.mark.parametrize("way", [{}, {"elementwise": True}, {"vectorized": True}], ids=str)
methods = pytest.mark.parametrize("method", ["central", "forward", "complex"])


@dtypes
@pytest.mark.parametrize("seed", range(3))
def test_badly_scaled_functions_are_right_or_reported(seed, dtype):
    reported = 0
    for label, f, x, expected in cases.badly_scaled(seed, dtype):
        try:
            (found,) = backward(finite_difference(), f, x)
        except (StepWarning, ContractError):
            reported += 1
        else:
            assert cases.is_right(found, expected), (label, x, found, expected)
    assert reported <= 3


@dtypes
@pytest.mark.parametrize("size", [2, 30])
def test_well_scaled_functions_pay_seven_calls(size, dtype):
    for label, f, x in cases.well_scaled(0, size, dtype):
        assert calls(finite_difference(), f, x) == 2 * size + 7, label


@ways
@methods
@pytest.mark.parametrize(
    "f, x, expected",
    [
        (np.log, [1e-6, 0.006, 0.9], [1e6, 1 / 0.006, 1 / 0.9]),
        (lambda x: np.log(1 - x), [1 - 2**-8, 0.5], [-256, -2]),
        (np.reciprocal, [0.003, 1], [-1 / 0.003**2, -1]),
        (np.sin, [1000, 1], np.cos([1000, 1])),
    ],
    ids=["domain", "upper bound", "pole", "phase"],
)
def test_every_way_and_method_refines(way, method, f, x, expected):
    assert_close(backward(finite_difference(method=method, **way), f, np.float32(x))[0], expected, rtol=0.01)


def test_an_element_whose_step_holds_keeps_its_value():
    alone = backward(finite_difference(), np.log, np.float32([0.9, 3.0]))[0]
    assert (
        backward(finite_difference(), np.log, np.float32([1e-4, 0.9, 3.0]))[0][1:].tolist() == alone.tolist()
    )


def test_one_bad_element_among_many_is_found():
    x = np.float32(np.linspace(0.5, 1.5, 200))
    x[77] = 0.002
    assert_close(backward(finite_difference(), lambda x: np.sum(np.abs(x)), x)[0], np.ones(200), rtol=0.02)


def test_a_given_step_is_used_as_it_is_beside_a_default_one():
    dx, dy = backward(finite_difference((0.5, None)), lambda x, y: x**3 + np.log(y), 0.0, 1e-7)
    assert_close([dx, dy], [0.25, 1e7], rtol=1e-4)


@pytest.mark.parametrize("way", [{}, {"vectorized": True}], ids=str)
def test_an_exception_outside_the_domain_shrinks_the_step(way):
    (dx,) = backward(finite_difference(**way), np.vectorize(math.log), np.float32([1e-3, 1]))
    assert_close(dx, [1000, 1], rtol=1e-3)
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        backward(finite_difference(**way), np.vectorize(math.sqrt), np.float32([0, 1]))


@dtypes
@pytest.mark.parametrize(
    "f, x, expected",
    [
        (lambda x: np.maximum(x, 0), [0, 1], [0.5, 1]),
        (lambda x: np.abs(x - 1) + x, [1, 2], [1, 2]),
        (np.abs, [1e-12, 1], [1, 1]),
        (lambda x: (x - np.arange(2, dtype=x.dtype)) ** 3, [0, 1], [0, 0]),
        (lambda x: 1e9 * x + (1e9 * x) ** 3, [0, 0], [1e9, 1e9]),
        (lambda x: np.exp(-((1e7 * x) ** 2)), [0, 1], [0, 0]),
    ],
    ids=["on a kink at zero", "on a kink", "beside a kink", "inflection", "stiff spring", "narrow peak"],
)
def test_special_points_settle(dtype, f, x, expected):
    assert_close(backward(finite_difference(), f, np.array(x, dtype))[0], expected, rtol=1e-4)


@ways
@pytest.mark.parametrize(
    "f", [np.floor, lambda x: (x + 1e4) - 1e4, lambda x: np.sin(1e7 * x)], ids=["jump", "rounded", "too fast"]
)
def test_what_does_not_settle_keeps_the_first_estimate_and_warns(way, f):
    x = np.float32([1.0])
    with pytest.warns(StepWarning, match=r"box: .*inputs\[0\]\[0\] = 1 .* give \S+, \S+.*step=") as caught:
        (dx,) = backward(finite_difference(**way), f, x)
    assert len(caught) == 1
    assert dx.tolist() == backward(finite_difference(2 ** (-23 / 3)), f, x)[0].tolist()


@pytest.mark.parametrize(
    "f, x, expected",
    [(lambda x: 1e4 + np.sin(x), [1, 2], np.cos([1, 2])), (lambda x: np.sum(x**2), [3e4, 1], [6e4, 2])],
    ids=["offset", "dominant element"],
)
def test_rounding_that_swamps_the_gradient_warns(f, x, expected):
    with pytest.warns(StepWarning, match="rounding swamps.*step="):
        backward(finite_difference(), f, np.float32(x))
    assert_close(
        backward(finite_difference(probe_dtype=np.float64), f, np.float32(x))[0], expected, rtol=0.01
    )


def as_text(form):
    return np.vectorize(lambda value: float(form % value), otypes=[float])


ROUNDED_AWAY = {
    "output as text": lambda x: as_text("%g")(300 + np.sin(x)),
    "input as text": lambda x: np.sin(as_text("%.4f")(x)),
    "input as float16": lambda x: np.float64(np.float16(x)) ** 2,
    "fails further away": lambda x: np.round(x, 3) if np.abs(x - [0.5, 1.2]).max() < 0.015 else 1 / 0,
}


@ways
@pytest.mark.parametrize("method", ["central", "forward"])
@pytest.mark.parametrize("case", ROUNDED_AWAY)
def test_a_step_that_is_lost_in_rounding_warns(way, method, case):
    with pytest.warns(StepWarning, match=r"box: the step is lost in rounding.* inputs\[0\] is zero.*step="):
        (dx,) = backward(finite_difference(method=method, **way), ROUNDED_AWAY[case], np.array([0.5, 1.2]))
    assert dx.tolist() == [0, 0]


@pytest.mark.parametrize("size", [1, 2, 10, 100])
@pytest.mark.parametrize("seed", range(5))
def test_so_it_does_for_a_sum_wherever_the_roundings_lie(size, seed):
    x = np.random.RandomState(seed).uniform(0.2, 1.2, size)
    with pytest.warns(StepWarning):
        backward(finite_difference(), lambda x: np.sum(np.sin(np.round(x, 4))), x)


def test_so_it_does_for_one_argument_of_two_and_for_tangents_and_complex_steps():
    with pytest.warns(StepWarning, match=r"gradient of inputs\[1\] is zero"):
        dx, _ = backward(finite_difference(), lambda x, rate: x * np.round(rate, 3), X, 0.5)
    assert_close(dx, [0.5] * 3)
    with pytest.warns(StepWarning, match="lost in rounding"):
        finite_difference().jvp(call(lambda x: np.round(x, 3), X), np.ones(3))
    with pytest.warns(StepWarning, match="lost in rounding"):
        backward(finite_difference(method="complex"), lambda x: np.round(x, 3), X)


def test_a_step_that_spans_the_roundings_is_the_cure():
    assert_close(backward(finite_difference(0.05), ROUNDED_AWAY["input as text"], X)[0], np.cos(X), rtol=1e-3)
    assert calls(finite_difference(1e-6), ROUNDED_AWAY["input as text"], X) == 2 * 3


@pytest.mark.parametrize("outside", [np.nan, np.inf, None], ids=["nan", "inf", "raises"])
def test_a_flat_function_pays_two_more_calls_which_may_fail(outside):
    def fwd(x):
        return 1.0 if np.abs(x - X).max() < 1e-3 else outside * (x[0] - X[0])

    assert backward(finite_difference(), fwd, X)[0].tolist() == [0, 0, 0]
    assert calls(finite_difference(), fwd, X) == 2 * 3 + 7 + (1 if outside is None else 2)


@methods
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "f", [np.sin, np.zeros_like, lambda x: np.round(x, 3)], ids=["sin", "flat", "rounded"]
)
def test_no_probe_goes_further_than_half_the_scale(method, dtype, f):
    x, seen = np.array([0.3, -1.7, 40.0], dtype), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        backward(finite_difference(method=method), lambda x: seen.append(x.real) or f(x), x)
    assert (np.abs(seen - x) <= 0.5 * np.maximum(np.abs(x), 1)).all()
    assert method != "forward" or (seen >= x).all()


def test_an_unused_output_neither_costs_nor_warns():
    fwd, x = Counted(lambda x: (np.sin(x), np.floor(x))), np.array([1.0, 2.5])
    assert_close(finite_difference()(call(fwd, x), np.ones(2), np.zeros(2))[0], np.cos(x))
    assert fwd.calls == 2 * 2 + 7
    assert backward(finite_difference(), np.floor, x, dy=[0.0, 1.0])[0].tolist() == [0, 0]


def test_an_adaptive_solver_is_well_scaled():
    def cool(p):
        return scipy.integrate.odeint(lambda y, t: p[0] * (p[1] - y), 90.0, np.linspace(0, 5, 6))

    assert calls(finite_difference(), cool, np.array([0.5, 20.0])) == 2 * 2 + 7


@ways
@pytest.mark.parametrize("step", [None, 1e-30])
def test_complex_steps_are_exact(way, step):
    grad = finite_difference(step, method="complex", **way)
    dx, da = backward(grad, lambda x, a: 1e12 + np.sin(a * x), X, 2.0)
    assert_close(dx, 2 * np.cos(2 * X), rtol=1e-14)
    assert_close(da, X @ np.cos(2 * X), rtol=1e-14)


def test_a_given_complex_step_is_used_as_it_is():
    assert_close(backward(finite_difference(0.5, method="complex"), lambda x: x**3, 1.0)[0], 3 - 0.25)


def through_a_real_array(x):
    y = np.zeros(3)
    y[:] = x
    return y * x


@pytest.mark.parametrize(
    "fwd",
    [
        np.abs,
        np.real,
        np.conj,
        np.floor,
        through_a_real_array,
        lambda x: np.round(x.real, 6),
        lambda x: np.sum(x**2) + 1e-3 * np.linalg.norm(x),
        lambda x: np.log(x[0] - 0.3 + 1e-7) + abs(x[1]),
    ],
)
@pytest.mark.parametrize("action", ["ignore", "error"])
def test_complex_steps_refuse_a_function_that_drops_the_imaginary_part(fwd, action):
    with warnings.catch_warnings(), raises(ContractError, "box", "method='complex'", "method='central'"):
        warnings.simplefilter(action)
        backward(finite_difference(method="complex"), fwd, X)


def test_complex_steps_refuse_complex_values():
    with raises(ContractError, "inputs[0] is complex"):
        backward(finite_difference(method="complex"), np.exp, X + 1j)
    with raises(ContractError, "outputs[0] is complex"):
        backward(finite_difference(method="complex"), np.fft.fft, X)


@ways
@methods
def test_tangents(way, method):
    op = call(lambda x, n, a: (a * x**n, n), X, 2, 3.0)
    dy, dn = finite_difference(method=method, **way).jvp(op, np.array([1.0, 0.0, -2.0]), None, np.array(0.5))
    assert_close(dy, 6 * X * [1, 0, -2] + 0.5 * X**2)
    assert dn is None


def test_tangents_of_complex_values():
    z, v = X + 1j, np.array([1j, 2, 1 - 1j])
    (dy,) = finite_difference().jvp(call(lambda z: z**2 * z.conj(), z), v)
    assert_close(dy, 2 * z * z.conj() * v + z**2 * v.conj())


def test_a_tangent_probes_only_where_it_is_not_zero():
    fwd = Counted(np.sqrt)
    assert_close(finite_difference().jvp(call(fwd, np.arange(9.0)), np.eye(9)[4])[0], np.eye(9)[4] / 4)
    assert fwd.calls == 2 + 7


@ways
@methods
def test_shared_rows_equal_separate_ones(way, method):
    op, grad = call(Counted(np.log), np.float32([1e-4, 0.5, 2])), finite_difference(method=method, **way)
    dys = [*np.eye(3), X]
    expected = [grad(op, dy)[0].tolist() for dy in dys]
    rows = grad.for_rows()
    found, spent = [rows(op, dys[0])[0].tolist()], op.forward.calls
    assert found + [rows(op, dy)[0].tolist() for dy in dys[1:]] == expected
    assert op.forward.calls == spent


def test_a_jacobian_above_the_bound_is_not_held(monkeypatch):
    monkeypatch.setattr(differences, "_SHARED_ENTRIES", 8)
    op, rows = call(Counted(np.sin), X), finite_difference(1e-6).for_rows()
    assert_close([rows(op, dy)[0] for dy in np.eye(3)], np.diag(np.cos(X)))
    assert op.forward.calls == 3 * 6
