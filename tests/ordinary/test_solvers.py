"""Right uses of `implicit` and `linear` that resemble the wrong ones: none may get a warning or an error."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import tensorflow as tf

from tests.ordinary.harness import X, check
from tfgrad2 import implicit, linear

ONES = np.ones(2)
A = scipy.sparse.csr_matrix([[2.0, 0.3], [0.1, 4.0]])
times_a = linear(A)


def branching(z, x):
    return z - 2 * x if float(tf.reduce_sum(x)) > 0 else z


#: `solve`, `residual`, the input and the gradient.
SMOOTH = {
    "large scale": (np.cbrt, lambda z, x: z**3 - x, 1e24 * ONES, 1e-16 / 3 * ONES),
    "small scale": (np.cbrt, lambda z, x: z**3 - x, 1e-24 * ONES, 1e16 / 3 * ONES),
    "large offset": (lambda x: x + 1e4, lambda z, x: (z - 1e4) - x, X, ONES),
    "root at zero": (np.arcsinh, lambda z, x: tf.sinh(z) - x, 0 * X, ONES),
    "domain edge": (np.square, lambda z, x: tf.sqrt(z) - x, 1e-6 * X, 2e-6 * X),
    "near a kink": (np.abs, lambda z, x: z - tf.abs(x), 1e-9 * np.array([-1.0, 1.0]), [-1, 1]),
}
#: Differences disagree with these, so the first backward pass traces them.
KINKED = {
    "relu at zero": (lambda x: np.maximum(x, 0), lambda z, x: z - tf.nn.relu(x), X - 1, [0, 1]),
    "clip at its bound": (lambda x: np.minimum(x, 2), lambda z, x: z - tf.minimum(x, 2), X, ONES),
    "stop_gradient": (np.square, lambda z, x: z - x * tf.stop_gradient(x), X, X),
    "stopped callback": (
        np.square,
        lambda z, x: z - x * tf.stop_gradient(tf.numpy_function(lambda x: x, [x], x.dtype)),
        X,
        X,
    ),
}


@pytest.mark.parametrize("case", [*SMOOTH, *KINKED])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", ["eager", pytest.param("tape_in_function", marks=pytest.mark.once)])
def test_a_residual(mode, dtype, case):
    solve, residual, x, gradient = {**SMOOTH, **KINKED}[case]
    op = implicit(solve, residual)
    check(op, x.astype(dtype), mode=mode, gradient=gradient, rtol=1e-5, traces_itself=case in KINKED)


def test_a_sparse_matrix_through_linear(mode):
    op = implicit(lambda b: scipy.sparse.linalg.spsolve(A, b), lambda z, b: times_a(z) - b)
    check(op, X, mode=mode, gradient=np.linalg.solve(A.toarray().T, ONES))


def test_a_python_branch_in_eager_code():
    check(implicit(lambda x: 2 * x, branching), X, mode="eager", gradient=2 * ONES)


def test_numpy_on_constant_data():
    op = implicit(lambda x, t: x * np.exp(t), lambda z, x, t: z - x * np.exp(t))
    check(lambda x: op(x, X), X, mode="eager", gradient=np.exp(X))


def test_a_residual_that_logs():
    log = []

    def residual(z, x):
        log.append(z.numpy().max())
        return z**3 - x

    check(implicit(np.cbrt, residual), X, mode="eager", gradient=X ** (-2 / 3) / 3)


@pytest.mark.parametrize("dtype, compute_dtype", [(np.float64, None), (np.float16, "float64")])
def test_forcing_that_changes_over_time(dtype, compute_dtype):
    clock = {}
    step = implicit(
        lambda y: (y + clock["t"]) / 3, lambda z, y: 3 * z - y - clock["t"], compute_dtype=compute_dtype
    )

    def program(y):
        for clock["t"] in (0.0, 1.0, 2.0):
            y = step(y)
        return y

    check(program, X.astype(dtype), mode="eager", gradient=ONES / 27, rtol=1e-3)


def poisson(size, dtype, solve_with, linear_solver):
    """`-u'' = f` on a grid, and the exact gradient of the sum of `u`."""
    matrix = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (size, size), "csc", dtype) * (size + 1) ** 2
    matrix, grid = matrix.astype(dtype), np.arange(1, size + 1) / (size + 1)

    def residual(u, f):
        padded = tf.pad(u, [[1, 1]])
        return (2 * u - padded[2:] - padded[:-2]) * (size + 1) ** 2 - f

    op = implicit(lambda f: solve_with(matrix, f), residual, saves=True, linear_solver=linear_solver)
    return op, matrix, grid * (1 - grid) / 2


def lu(matrix, f):
    factors = scipy.sparse.linalg.splu(matrix)
    return factors.solve(f), factors


@pytest.mark.parametrize("weight", [1.0, 1e-30, 1e20])
def test_an_ill_conditioned_lu_in_float32(weight):
    op, _, gradient = poisson(1000, np.float32, lu, lambda op, b, transposed: op.saved.solve(b))
    f = np.ones(1000, np.float32)
    check(lambda f: weight * op(f), f, mode="eager", gradient=weight * gradient, rtol=1e-2)


def test_scipys_default_cg_on_a_point_source():
    def cg(op, b, transposed):
        return scipy.sparse.linalg.cg(op.saved, b, atol=0.0)[0]

    op, matrix, _ = poisson(200, np.float64, lambda matrix, f: (lu(matrix, f)[0], matrix), cg)
    source = np.eye(200)[60]
    check(lambda f: op(f)[60], source, mode="eager", gradient=lu(matrix, source)[0], rtol=1e-4)
