import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import tensorflow as tf

from tests.numeric.derivatives import gradient, jacobian, needs_forward_mode, tangent
from tests.numeric.direct import Counted
from tests.support import assert_close, raises
from tfgrad2 import ContractError, implicit
from tfgrad2.testing import check_gradient, run

X = np.array([1.0, 8.0, 2.0])
A = np.array([[4.0, 1.0, -2.0], [0.5, 3.0, 1.0], [0.0, -1.0, 5.0]])
INVERSE = np.linalg.inv(A)
solvers = pytest.mark.parametrize("linear_solver", ["dense", "cg", "gmres"])
wraps = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])


def cubic(z, x):
    return z**3 - x


def coupled(linear_solver):
    """`A z**3 = x`, whose Jacobian is not symmetric, and the same function in native ops."""
    op = implicit(
        lambda x: np.cbrt(INVERSE @ x),
        lambda z, x: tf.linalg.matvec(A, z**3) - x,
        linear_solver=linear_solver,
    )
    return op, lambda x: tf.linalg.matvec(INVERSE, x) ** (1 / 3)


@solvers
def test_a_root(mode, linear_solver):
    solve = Counted(np.cbrt)
    z, (dx,) = run(implicit(solve, cubic, linear_solver=linear_solver), X, mode=mode)
    assert_close(z, np.cbrt(X))
    assert_close(dx, X ** (-2 / 3) / 3, rtol=1e-10)
    assert solve.calls == 1


@pytest.mark.parametrize("linear_solver", ["dense", "gmres"])
@pytest.mark.slow
def test_the_third_derivative(mode, linear_solver):
    found, expected = (run(gradient(gradient(f)), X, mode=mode) for f in coupled(linear_solver))
    assert_close(found[0], expected[0])
    assert_close(found[1][0], expected[1][0])


@wraps
def test_the_hessian(wrap):
    op, native = coupled("dense")
    found = wrap(lambda x: jacobian(gradient(lambda x: op(x) ** 2), x))(tf.constant(X))
    assert_close(found.numpy(), jacobian(gradient(lambda x: native(x) ** 2), tf.constant(X)).numpy())


@needs_forward_mode
@wraps
@pytest.mark.parametrize("order", [lambda f: f, gradient], ids=["tangent", "hessian product"])
def test_forward_mode(wrap, order):
    (op, native), x, v = coupled("gmres"), tf.constant(X), A[0]
    assert_close(wrap(lambda x: tangent(order(op), x, v))(x).numpy(), tangent(order(native), x, v).numpy())


def test_a_fixed_point_of_scalars_in_float32(mode):
    op = implicit(
        lambda a: scipy.optimize.fixed_point(lambda z: a * np.cos(z), 0.5), lambda z, a: a * tf.cos(z) - z
    )
    z, (da,) = run(op, 1.0, mode=mode)
    assert_close(da, np.cos(z) / (1 + np.sin(z)), rtol=1e-5)


def test_a_minimum_whose_residual_opens_a_tape(mode):
    def fit(weight):
        return scipy.optimize.minimize(lambda z: np.sum(np.cosh(z - X)) + weight * z @ z, np.zeros(3)).x

    residual = gradient(lambda z, weight: tf.cosh(z - X) + weight * z**2)
    z, (found,) = run(implicit(fit, residual, linear_solver="cg", shape=(3,)), np.float64(0.5), mode=mode)
    assert_close(found, np.sum(-2 * z / (np.cosh(z - X) + 1)))


def test_structures_keywords_and_integers(mode):
    def solve(p, index, power=2, iterations=10):
        return {"root": p["x"][index] ** (1 / power), "sum": p["x"].sum() * p["a"]}

    def residual(z, p, index, power):
        return {
            "sum": z["sum"] - tf.reduce_sum(p["x"]) * p["a"],
            "root": z["root"] ** power - tf.gather(p["x"], index),
        }

    op = implicit(solve, residual, shape={"root": (1,), "sum": ()})
    _, (dp, dindex) = run(
        lambda *xs: op(*xs, power=3), {"x": X, "a": np.float64(2)}, np.array([1]), mode=mode
    )
    assert_close(dp["x"], [2, 2 + 1 / 12, 2])
    assert_close(dp["a"], X.sum())
    assert dindex is None


def test_a_tuple_of_one():
    op = implicit(lambda x: (np.cbrt(x),), lambda z, x: (cubic(z[0], x),), shape=((3,),))
    assert_close(run(op, X, mode="eager")[1][0], X ** (-2 / 3) / 3)


def test_one_tensor_in_two_places(mode):
    op = implicit(np.divide, lambda z, a, b: z * b - a)
    assert_close(run(lambda x: op(x, x), X, mode=mode)[1][0], np.zeros(3), atol=1e-12)


def test_complex_values_and_a_residual_that_is_not_holomorphic(mode):
    op, x = implicit(lambda x: np.sqrt(x).conj(), lambda z, x: tf.math.conj(z) ** 2 - x), X + 1j
    expected = run(lambda x: tf.math.conj(tf.sqrt(x)), x, dy=X - 2j, mode=mode)[1][0]
    assert_close(run(op, x, dy=X - 2j, mode=mode)[1][0], expected)


def test_in_axes(mode):
    op = implicit(
        lambda x, a: scipy.optimize.brentq(lambda z: a * z**3 - x, 0, 9),
        lambda z, x, a: a * z**3 - x,
        in_axes=(0, None),
    )
    _, (dx, da) = run(op, X, np.float64(1), mode=mode)
    assert_close(dx, X ** (-2 / 3) / 3)
    assert_close(da, -np.cbrt(X).sum() / 3)


def test_unknown_shapes():
    slope = tf.function(gradient(implicit(np.cbrt, cubic)), [tf.TensorSpec([None, None], tf.float64)])
    assert_close(slope(X[None]).numpy(), X[None] ** (-2 / 3) / 3)


@pytest.mark.once
@pytest.mark.parametrize("linear_solver", ["cg", "gmres"])
def test_a_large_system_forms_no_matrix(linear_solver):
    size = 100_000

    def solve(b):
        return scipy.linalg.solveh_banded(np.outer([-1.0, 3.0], np.ones(size)), b)

    def residual(z, b):
        padded = tf.pad(z, [[1, 1]])
        return 3 * z - padded[2:] - padded[:-2] - b

    op, dy = implicit(solve, residual, linear_solver=linear_solver), np.sin(np.arange(size))
    tracemalloc.start()
    try:
        _, (db,) = run(op, np.ones(size), dy=dy, mode="eager")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_close(db, solve(dy), atol=1e-9)
    assert peak < 100 * 8 * size


@pytest.mark.once
@solvers
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_the_residual_does_not_matter(linear_solver, scale):
    def scaled(z, x):
        return scale * cubic(z, x)

    check_gradient(implicit(np.cbrt, scaled, linear_solver=linear_solver), X)
    with raises(ContractError, "did not converge to a root"):
        implicit(lambda x: 1.001 * np.cbrt(x), scaled)(X)


@pytest.mark.parametrize("wrong", [lambda x: np.cbrt(x) + 0.01, np.zeros_like, lambda x: np.nan * x])
def test_a_result_that_is_no_root_is_refused(mode, wrong):
    with raises(ContractError, "cube root", "did not converge to a root of residual", "tolerance="):
        run(implicit(wrong, cubic, name="cube root"), X, mode=mode)


def test_tolerance_bounds_the_residual():
    def rough(x):
        return np.cbrt(x + 0.01)

    assert_close(implicit(rough, cubic, tolerance=0.011)(X).numpy(), rough(X))
    with raises(ContractError, "reaches 0.01", "tolerance is 0.009"):
        implicit(rough, cubic, tolerance=0.009)(X)


def test_a_root_at_zero_need_not_be_exact():
    assert (
        implicit(lambda x: x + 1e-7, lambda z, x: tf.sinh(z - x))(np.zeros(2)).numpy().tolist() == [1e-7] * 2
    )


@solvers
def test_a_singular_system_is_refused(mode, linear_solver):
    with raises(ContractError, "cbrt", "singular"):
        run(implicit(np.cbrt, cubic, linear_solver=linear_solver), np.array([1.0, 0.0]), mode=mode)


@solvers
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.once
def test_a_singular_system_is_refused_though_dy_lies_in_its_range(linear_solver, dtype):
    op = implicit(lambda x: x / 2, lambda z, x: tf.reduce_sum(z) - x, linear_solver=linear_solver)
    with raises(ContractError, "singular"):
        run(op, np.ones(2, dtype), mode="eager")


@pytest.mark.once
def test_mixed_units_are_not_singular():
    units = np.array([1e-12, 1.0, 1e12])
    op = implicit(lambda b: INVERSE @ b / units, lambda z, b: tf.linalg.matvec(A, z * units) - b)
    assert_close(run(op, X, dy=units, mode="eager")[1][0], INVERSE.sum(axis=0))


def test_an_iteration_that_does_not_converge_is_refused(mode):
    turn = np.array([[0.1, 1.0], [-1.0, 0.1]])
    op = implicit(
        lambda b: np.linalg.solve(turn, b), lambda z, b: tf.linalg.matvec(turn, z) - b, linear_solver="cg"
    )
    with raises(ContractError, "'cg' did not converge", "symmetric", "'gmres'"):
        run(op, X[:2], mode=mode)


def test_an_overflowed_dy_gives_nan():
    assert np.isnan(run(implicit(np.cbrt, cubic), X, dy=[1, np.inf, 1], mode="eager")[1][0]).all()


@pytest.mark.parametrize(
    "residual, fragment",
    [
        (lambda z, x: tf.reduce_sum(cubic(z, x) ** 2), "shaped like z"),
        (lambda z, x: np.power(z.numpy(), 3) - x.numpy(), "TensorFlow code"),
        (lambda z: z, "residual(z, *inputs) raised TypeError"),
    ],
)
@wraps
def test_bad_residuals(wrap, residual, fragment):
    op = implicit(np.cbrt, residual)
    with raises(ContractError, "cbrt", fragment):
        wrap(lambda x: op(x))(X)


@wraps
def test_a_residual_may_not_read_a_trainable_variable(wrap):
    weight = tf.Variable(np.float64(1))
    op = implicit(np.cbrt, lambda z, x: weight * z**3 - x)
    with raises(ContractError, "trainable variable"):
        wrap(lambda x: op(x))(tf.constant(X))


def test_a_residual_may_not_close_over_a_watched_tensor():
    weight = tf.constant(np.float64(1))
    op = implicit(np.cbrt, lambda z, x: weight * z**3 - x)
    assert_close(run(op, X, mode="eager")[1][0], X ** (-2 / 3) / 3)
    with tf.GradientTape() as tape:
        tape.watch(weight)
        z = op(X)
    with raises(ContractError, "closes over"):
        tape.gradient(z, weight)


def test_a_residual_may_not_close_over_a_graphs_tensor(mode):
    def f(x):
        one = x / x
        return implicit(np.cbrt, lambda z, x: one * z**3 - x)(x)

    with raises(ContractError, "close"):
        run(f, X, mode=mode)


@pytest.mark.parametrize(
    "option", [{"linear_solver": "lu"}, {"tolerance": -1}, {"tolerance": "small"}, {"name": ""}]
)
@pytest.mark.once
def test_bad_options(option):
    with raises(ContractError, "implicit", f"{next(iter(option))}="):
        implicit(np.cbrt, cubic, **option)


def test_pickles():
    op = pickle.loads(pickle.dumps(implicit(np.cbrt, cubic, linear_solver="cg")))
    assert_close(run(op, X, mode="eager")[1][0], X ** (-2 / 3) / 3)
