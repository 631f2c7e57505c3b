"""Code that saves shared objects, reuses work arrays, or gets large arguments."""

import tracemalloc
import types

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import tensorflow as tf

from tests.ordinary.harness import X, check
from tfgrad2 import with_gradient


def solve_with(factors):
    return with_gradient(
        lambda b: (scipy.linalg.lu_solve(factors, b), factors),
        lambda op, dy: scipy.linalg.lu_solve(op.saved, dy, trans=1),
        saves=True,
    )


def test_every_step_saves_one_cached_factor(mode):
    solve = solve_with(scipy.linalg.lu_factor([[2.0, 1.0], [0.0, 1.0]]))
    check(lambda x: solve(solve(x)), X, mode=mode, value=[-1.25, 2], gradient=[0.25, 0.25])


def test_a_cached_factor_is_held_once():
    factors = scipy.linalg.lu_factor(np.eye(400))
    solve, y = solve_with(factors), tf.ones(400, tf.float64)
    with tf.GradientTape() as tape:
        tape.watch(y)
        tracemalloc.start()
        try:
            for _ in range(40):
                y = solve(y)
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert held < 2 * factors[0].nbytes


def test_a_saved_solver_with_a_work_array(mode):
    solver = types.SimpleNamespace(k=np.ones(2), work=np.zeros(2))

    def fwd(x):
        return np.multiply(x, x, out=solver.work) * solver.k, solver

    op = with_gradient(fwd, lambda op, dy: 2 * op.saved.k * op.inputs[0] * dy, saves=True)
    check(lambda x: op(x) + op(2 * x), X, mode=mode, value=5 * X**2, gradient=10 * X)


def test_a_work_array_that_is_returned_and_saved(mode):
    work = np.zeros(2)

    def fwd(x):
        return np.exp(x, out=work), work

    op = with_gradient(fwd, lambda op, dy: op.saved * dy, saves=True)
    check(lambda x: op(x) + op(-x), X, mode=mode, value=2 * np.cosh(X), gradient=2 * np.sinh(X))


def test_a_saved_sparse_matrix_that_scipy_sorts(mode):
    a, solve = scipy.sparse.csr_matrix(([1.0, 2.0, 3.0], [1, 0, 1], [0, 2, 3])), scipy.sparse.linalg.spsolve
    times = with_gradient(lambda x: (a @ x, a), lambda op, dy: op.saved.T @ dy, saves=True)
    divide = with_gradient(lambda x: solve(a, x), lambda op, dy: solve(a.T.tocsr(), dy))
    check(lambda x: divide(times(x)), X, mode=mode, value=X, gradient=[1, 1])


def test_a_gradient_that_accumulates_in_a_closure(mode):
    total = np.zeros(2)

    def grad(op, dy):
        np.add(total, dy, out=total)
        return 2 * dy

    check(with_gradient(lambda x: 2 * x, grad), X, mode=mode, gradient=[2, 2])
    assert total.tolist() == [3, 3]


LARGE = np.linspace(1, 2, 2**17 + 1)  # Just over 1 MiB.


def test_lapack_may_overwrite_a_large_argument(mode):
    bands = np.full((1, LARGE.size), 2.0)

    def halve(b):
        return scipy.linalg.lapack.dpbsv(bands, b, overwrite_b=True)[1]

    op = with_gradient(halve, lambda op, dy: halve(dy))
    check(lambda x: op(x) * x, LARGE, mode=mode, value=LARGE**2 / 2, gradient=LARGE)


def test_a_large_argument_that_is_kept_for_a_plot(mode):
    frames = []

    def fwd(x):
        frames.append(x)
        return x * x

    op = with_gradient(fwd, lambda op, dy: 2 * op.inputs[0] * dy)
    check(lambda x: op(x + 1), LARGE, mode=mode, gradient=2 * (LARGE + 1))
    assert all(np.array_equal(frame, LARGE + 1) for frame in frames)
