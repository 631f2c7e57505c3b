"""The arithmetic of `finite_difference`, which no TensorFlow version can change."""

import dataclasses
import functools
import tracemalloc

import numpy as np
import pytest
import scipy.signal
import scipy.special

from tests.numeric.direct import Counted, backward, call, calls
from tests.support import assert_close, raises
from tfgrad2 import ContractError, finite_difference, spsa

pytestmark = pytest.mark.once

X = np.array([0.3, -1.7, 4.0, 25.0, 0.9])
WAYS = [{}, {"elementwise": True}, {"vectorized": True}]
ways = pytest.mark.parametrize("way", WAYS, ids=["single", "elementwise", "vectorized"])
methods = pytest.mark.parametrize("method", ["central", "forward"])


@ways
@pytest.mark.parametrize(
    "f, derivative",
    [
        (np.sin, np.cos),
        (np.exp, np.exp),
        (np.arctan, lambda x: 1 / (1 + x**2)),
        (np.reciprocal, lambda x: -(x**-2)),
    ],
)
def test_float64_is_within_1e_7(way, f, derivative):
    dy = np.arange(1.0, 6.0)
    (dx,) = backward(finite_difference(**way), f, X, dy=dy)
    assert_close(dx, derivative(X) * dy, rtol=1e-7)


@ways
@methods
def test_divides_by_the_step_that_rounding_left(way, method):
    (dx,) = backward(finite_difference(1e-4, method=method, **way), lambda x: 2 * x, np.float32([1000.0]))
    assert dx.tolist() == [2.0]


@ways
@methods
def test_the_step_suits_a_function_that_answers_in_float32(way, method):
    (dx,) = backward(finite_difference(method=method, **way), lambda x: np.float32(x**2), X, dtype=float)
    assert_close(dx, 2 * X, rtol=1e-3)


@ways
@methods
def test_probe_dtype_sees_through_a_float32_cast(way, method):
    seen = set()

    def fwd(x):
        seen.add(x.dtype.name)
        return x**2 + 100

    grad = finite_difference(method=method, probe_dtype=np.float64, **way)
    assert_close(backward(grad, fwd, np.float32(X))[0], 2 * X, rtol=1e-5)
    seen.clear()
    backward(finite_difference(method=method, **way), fwd, np.float32(X))
    assert seen == {"float32"}


@ways
def test_forward_differences_do_not_mix_a_cast_value_with_uncast_probes(way):
    (dx,) = backward(finite_difference(method="forward", **way), np.sin, X, dtype=np.float32)
    assert_close(dx, np.cos(X), rtol=1e-5)


@ways
@methods
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "f, derivative",
    [
        (np.reciprocal, lambda x: -(x**-2)),
        (np.log, np.reciprocal),
        (lambda x: np.exp(-((1e9 * x) ** 2)), lambda x: -2e18 * x * np.exp(-((1e9 * x) ** 2))),
        (lambda x: (x - 3) ** 2, lambda x: 2 * (x - 3)),
        (lambda x: np.log(1 + x), np.ones_like),
    ],
    ids=["pole", "domain", "peak", "near zero", "rounded inside"],
)
def test_the_step_suits_an_input_that_is_small_throughout(way, method, dtype, f, derivative):
    x = np.array([1e-9, 2e-9])
    (dx,) = backward(finite_difference(method=method, **way), f, x.astype(dtype))
    assert_close(dx, derivative(x), rtol=5e-3)


@pytest.mark.parametrize("step, central, forward", [(1e-6, 0, 0), (None, 7, 5)], ids=["given", "checked"])
def test_costs(step, central, forward):
    assert calls(finite_difference(step), np.dot, X, X) == 2 * 10 + central
    assert calls(finite_difference(step, method="forward"), np.dot, X, X) == 10 + forward
    assert calls(finite_difference(step, wrt=[1]), np.dot, X, X) == 2 * 5 + central
    assert calls(finite_difference(step), np.abs, X + 1j) == 2 * 10 + central
    assert calls(finite_difference(step), np.sin, X, dy=0 * X) == 0
    assert calls(finite_difference(step, vectorized=True), np.sin, np.ones(1000)) < 40


@pytest.mark.parametrize("size", [1, 3, 10_000])
@pytest.mark.parametrize(
    "step, method, cost",
    [(1e-6, "central", 4), (1e-6, "forward", 2), (None, "central", 9), (None, "forward", 5)],
)
def test_elementwise_costs_a_constant_and_is_verified_once(size, step, method, cost):
    grad = finite_difference(step, method=method, elementwise=True)
    assert [calls(grad, np.multiply, np.ones(size), 2.0) for _ in range(2)] == [cost + 2, cost]


@pytest.mark.parametrize("grad", [*(finite_difference(**way) for way in WAYS), spsa(samples=500)])
def test_memory_is_far_below_that_of_the_jacobian(grad):
    x = np.ones(2000)
    tracemalloc.start()
    try:
        backward(grad, np.square, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * x.size**2 / 6


def needing(needs, fwd, *inputs):
    return dataclasses.replace(call(fwd, *inputs), needs_gradient=needs)


@ways
@pytest.mark.parametrize("method", ["central", "forward", "complex"])
def test_an_input_that_is_not_needed_costs_what_one_outside_wrt_does(way, method):
    fwd, data = Counted(lambda data, p: data["x"] * p**2), {"x": 1e-9 * X}
    op = needing(({"x": False}, True), fwd, data, 3.0)
    ddata, dp = finite_difference(method=method, **way)(op, np.ones(5))
    assert ddata == {"x": None}
    assert_close(dp, 6e-9 * X.sum())
    assert fwd.calls == calls(finite_difference(method=method, wrt=1, **way), fwd.fwd, data, 3.0)


def test_an_input_that_is_not_needed_is_still_complex_in_a_complex_step():
    def fwd(data, p):
        y = np.empty_like(data)
        y[:] = data * p
        return y

    op = needing((False, True), fwd, X, 3.0)
    assert_close(finite_difference((0.1, 1e-30), method="complex")(op, np.ones(5))[1], X.sum())


def test_a_claim_is_verified_again_when_another_input_is_needed():
    grad, fwd = finite_difference(elementwise=True), lambda x, w: x * np.cumsum(w)
    assert_close(grad(needing((True, False), fwd, X, X), np.ones(5))[0], np.cumsum(X))
    with raises(ContractError, "Drop elementwise=True"):
        grad(needing((False, True), fwd, X, X), np.ones(5))


def test_spsa_gives_the_same_numbers_whatever_is_needed():
    found = [spsa(seed=0)(needing((True, need), np.dot, X, X), np.ones(()))[0] for need in (True, False)]
    assert found[0].tolist() == found[1].tolist()


def test_steps_per_argument_and_per_element():
    grad = finite_difference((np.array([1e-14, 1e-3]), None))
    dx, dy = backward(grad, lambda x, y: y / x, np.array([1e-9, 100.0]), 2.0)
    assert_close(dx, [-2e18, -2e-4])
    assert_close(dy, 1e9 + 0.01)


def test_a_function_may_keep_its_input():
    last = []

    def cached(x):
        if not last or not np.array_equal(last[0], x):
            last[:] = x, x**2
        return last[1]

    assert_close(backward(finite_difference(), cached, X)[0], 2 * X)


@ways
def test_values_that_are_not_finite_spoil_only_what_uses_them(way):
    x = np.array([1.0, -np.inf, 2.0])
    assert_close(backward(finite_difference(**way), np.exp, x)[0], np.exp(x))
    assert_close(backward(finite_difference(**way), lambda x: 3 * x, x, dy=[1.0, 0.0, 2.0])[0], [3, 0, 6])
    assert np.isnan(backward(finite_difference(**way), lambda x: 3 * x, x)[0][1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("grad", [*(finite_difference(**way) for way in WAYS), spsa()])
def test_a_probe_that_is_not_finite_names_the_input_and_index(grad):
    w = np.ones((2, 3))
    w[1, 2] = 0
    with raises(ContractError, "box", "inputs[1]['w'][1, 2] from 0 to -", "nan", "step="):
        backward(grad, lambda x, p: x + np.sqrt(p["w"]), np.ones((2, 3)), {"w": w})


def test_forward_differences_stay_inside_a_lower_bound():
    assert_close(backward(finite_difference(method="forward"), lambda x: np.sqrt(x) ** 2, 0.0)[0], 1.0)


def lowpass(x):
    return scipy.signal.lfilter([0.5], [1, -0.5], x)


def one_link(x):
    y = np.sin(x)
    y[0] += 0.1 * x[-1]
    return y


@methods
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [2, 4, 1000])
@pytest.mark.parametrize(
    "fwd", [lowpass, np.flip, np.cumsum, one_link, scipy.special.softmax, lambda x: x - x.mean()]
)
def test_a_false_elementwise_claim_is_refused_every_time(method, dtype, size, fwd):
    grad = finite_difference(method=method, elementwise=True)
    backward(grad, fwd, np.ones(1, dtype))  # True for one element, which must not count.
    for _ in range(2):
        with raises(ContractError, "box", "Drop elementwise=True"):
            backward(grad, fwd, np.linspace(-1, 1, size, dtype=dtype))


def test_elementwise_refuses_shapes_that_do_not_match():
    with raises(ContractError, "inputs[0] has shape (5,)", "()", "elementwise=True"):
        backward(finite_difference(elementwise=True), np.sum, X)


@methods
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "fwd", [np.abs, np.floor, lambda x: np.sin(500 * x), lambda x: x + 1e4, np.zeros_like]
)
def test_a_true_elementwise_claim_is_accepted_however_rough_the_function(method, dtype, fwd):
    x = np.linspace(-1, 1, 201, dtype=dtype)
    (dx,) = backward(finite_difference(method=method, elementwise=True), fwd, x)
    assert_close(dx, backward(finite_difference(method=method), fwd, x)[0], rtol=0)


@pytest.mark.parametrize(
    "fwd",
    [
        lambda x, a: np.sum(x),
        lambda x, a: x - x.mean(),
        lambda x, a: x[::-1],
        lambda x, a: np.cumsum(x, axis=0),
        lambda x, a: x * float(a),
    ],
)
def test_a_false_vectorized_claim_is_refused(fwd):
    with raises(ContractError, "box", "drop vectorized=True"):
        backward(finite_difference(vectorized=True), fwd, np.array([1.0, 2.0]), 3.0)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("fwd", [lambda x, a: x * a, lambda x, a: x * a[..., None]])
def test_stacks_suit_inputs_of_different_ranks(fwd, size):
    grad = finite_difference(vectorized=True)
    for _ in range(2):
        dx, da = backward(grad, fwd, X[:size], 3.0, dy=X[:size])
        assert_close(dx, 3 * X[:size])
        assert_close(da, X[:size] @ X[:size])


def test_stacks_hold_every_input():
    fwd = Counted(lambda x, n, a: np.sum(x**n, axis=-1) * a)
    x = np.linspace(1, 2, 700)
    dx, dn, da = backward(finite_difference(vectorized=True, wrt=0), fwd, x, np.full(700, 2), 3.0)
    assert_close(dx, 6 * x)
    assert dn is None and da is None
    assert 4 < fwd.calls < 40


@pytest.mark.parametrize(
    "grad, fwd, x, fragment",
    [
        (
            finite_difference(),
            lambda x: x[x > 0],
            np.array([0.0, 1.0]),
            "shape (1,), but gave float64 of shape (2,)",
        ),
        (finite_difference(), np.emath.sqrt, 0.0, "but gave complex128"),
        (
            finite_difference(1e-9),
            np.sin,
            np.float32([0, 1]),
            "float32 cannot take a step of 1e-09 from inputs[0][1]",
        ),
        (finite_difference(wrt=[1]), np.sin, X, "from 0 to 0"),
        (finite_difference((0.1, 0.1)), np.sin, X, "one entry per positional argument"),
        (finite_difference([0.1, 0.1]), np.sin, X, "does not broadcast"),
    ],
)
def test_bad_calls(grad, fwd, x, fragment):
    with raises(ContractError, "box", fragment):
        backward(grad, fwd, x)


@pytest.mark.parametrize(
    "make, option",
    [
        *((finite_difference, {"step": step}) for step in (0, -1.0, np.nan, "big", True, (0.1, 0))),
        *((finite_difference, {"wrt": wrt}) for wrt in ([], "x", [0.5], [True])),
        *((finite_difference, {"probe_dtype": dtype}) for dtype in (int, "wide")),
        (finite_difference, {"method": "backward"}),
        (functools.partial(finite_difference, method="complex"), {"probe_dtype": np.float32}),
        (finite_difference, {"executor": 4}),
        (spsa, {"samples": 0}),
        (spsa, {"samples": 0.01}),
        (spsa, {"seed": -1}),
    ],
)
def test_bad_options_fail_where_they_are_given(make, option):
    with raises(ContractError, getattr(make, "func", make).__name__, f"{next(iter(option))}="):
        make(**option)
