"""`implicit` with the user's linear solver, "lstsq", saved values, `has_aux=` and `compute_dtype=`."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import tensorflow as tf

from tests.numeric.derivatives import gradient, jacobian, needs_forward_mode, tangent
from tests.numeric.direct import Counted
from tests.support import TF, assert_close, raises
from tfgrad2 import ContractError, from_jacobian, implicit, tf_fn, with_gradient
from tfgrad2.testing import run

X = np.array([1.0, 8.0, 2.0])
A = np.array([[4.0, 1.0, -2.0], [0.5, 3.0, 1.0], [0.0, -1.0, 5.0]])
wraps = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])


def factor(x):
    """Solve `(A + diag(x)) z = X`."""
    factors = scipy.sparse.linalg.splu(scipy.sparse.csc_matrix(A + np.diag(x)))
    return factors.solve(X), factors


def shifted(z, x):
    return tf.linalg.matvec(A, z) + x * z - X


def reuse(op, b, transposed):
    return op.saved.solve(b, "H" if transposed else "N")


def native(x):
    return tf.linalg.solve(A + tf.linalg.diag(x), X[:, None])[:, 0]


factored = implicit(factor, shifted, saves=True, linear_solver=reuse)


@pytest.mark.parametrize("order", [lambda f: f, gradient], ids=["first", "second"])
def test_the_solvers_factors_serve_the_backward_pass(mode, order):
    solve = Counted(factor)
    op = implicit(solve, shifted, saves=True, linear_solver=reuse)
    found, expected = (run(order(f), X, mode=mode) for f in (op, native))
    assert_close(found[0], expected[0])
    assert_close(found[1][0], expected[1][0])
    assert solve.calls == 1


def test_each_example_has_its_own_factors(mode):
    op, batch = implicit(factor, shifted, saves=True, linear_solver=reuse, in_axes=0), np.stack([X, 3 * X])
    assert_close(run(op, batch, mode=mode)[1][0], [run(native, x, mode="graph")[1][0] for x in batch])
    if mode != "graph" or tf.compat.v1.control_flow_v2_enabled() or TF >= (2, 3):
        expected = [run(gradient(native), x, mode="graph")[1][0] for x in batch]
        assert_close(run(gradient(op), batch, mode=mode)[1][0], expected)
    else:
        with pytest.raises(TypeError, match="Second-order gradient for while loops"):
            run(gradient(op), batch, mode=mode)


def test_each_step_of_a_loop_has_its_own_factors(mode):
    def steps(f):
        return lambda x: tf.while_loop(
            lambda i, _: i < 3, lambda i, x: (i + 1, tf.reshape(f(x), [3])), (0, x)
        )[1]

    assert_close(run(steps(factored), X, mode=mode)[1][0], run(steps(native), X, mode="graph")[1][0])


@wraps
def test_a_jacobian(wrap):
    x = tf.constant(X)
    expected = -np.linalg.inv(A + np.diag(X)) * native(x).numpy()
    assert_close(wrap(lambda x: jacobian(factored, x))(x).numpy(), expected)


@needs_forward_mode
@wraps
def test_a_hessian_product_in_forward_mode(wrap):
    x = tf.constant(X)
    expected = run(gradient(native), X, dy=A[0], mode="graph")[1][0]
    assert_close(wrap(lambda x: tangent(gradient(factored), x, A[0]))(x).numpy(), expected)


@pytest.mark.skipif(TF < (2, 7), reason="TensorFlow stores custom gradients from 2.7")
def test_a_saved_model_reuses_the_factors(tmp_path):
    op = implicit(factor, shifted, saves=True, linear_solver=reuse, export_name="tests.numeric.factored")
    module = tf.Module()
    module.f = tf.function(lambda x: op(x), [tf.TensorSpec([3], tf.float64)])
    tf.saved_model.save(module, str(tmp_path))
    x = tf.constant(X)
    assert_close(gradient(tf.saved_model.load(str(tmp_path)).f)(x).numpy(), gradient(native)(x).numpy())


@wraps
def test_the_factors_go_with_the_tape(wrap):
    class Factors:
        pass

    living = weakref.WeakSet()

    def solve(x):
        kept = Factors()
        z, lu = factor(x)
        kept.solve = lu.solve
        living.add(kept)
        return z, kept

    step = wrap(gradient(implicit(solve, shifted, saves=True, linear_solver=reuse)))
    for _ in range(3):
        step(tf.constant(X))
    gc.collect()
    assert not living


def test_what_the_linear_solver_is_given(mode):
    seen = []

    def solve(p, power=2, unused="default"):
        return (({"root": p["x"] ** (1 / power)}, 7), "kept")

    def linear_solver(op, b, transposed):
        seen.append((op.inputs[0]["x"].tolist(), int(op.outputs[1]), dict(op.kwargs), op.saved, transposed))
        return {"root": b["root"] / (3 * op.outputs[0]["root"] ** 2)}

    op = implicit(
        solve,
        lambda z, p, power: {"root": z["root"] ** power - p["x"]},
        linear_solver=linear_solver,
        saves=True,
        has_aux=True,
        shape=({"root": (3,)}, ()),
        dtype=(None, np.int32),
    )
    assert_close(run(lambda x: op({"x": x}, power=3)[0]["root"], X, mode=mode)[1][0], X ** (-2 / 3) / 3)
    assert seen == [(X.tolist(), 7, {"power": 3, "unused": "default"}, "kept", True)]


def test_transposed_means_the_conjugate_transpose(mode):
    c = A + 1j * A.T

    def linear_solver(op, b, transposed):
        return np.linalg.solve(c.conj().T if transposed else c, b)

    op = implicit(
        lambda b: np.linalg.solve(c, b),
        lambda z, b: tf.linalg.matvec(c, z) - b,
        linear_solver=linear_solver,
    )
    assert_close(run(op, X + 1j, dy=X - 2j, mode=mode)[1][0], np.linalg.solve(c.conj().T, X - 2j))


def test_a_linear_solver_that_does_not_transpose_is_refused(mode):
    op = implicit(factor, shifted, saves=True, linear_solver=lambda op, b, transposed: op.saved.solve(b))
    with raises(ContractError, "factor: linear_solver(op, b, transposed=True) did not solve", "transposes"):
        run(op, X, mode=mode)


@pytest.mark.once
@pytest.mark.parametrize(
    "spoil, fragment",
    [
        (lambda u: 1.001 * u, "relative residual of 0.001"),
        (lambda u: np.nan * u, "not finite"),
        (lambda u: (u, 0), "(u, info)"),
        (lambda u: None, "returned None"),
        (lambda u: u[:, None], "shape (3, 1)"),
        (lambda u: u + 0j, "complex128"),
    ],
)
def test_bad_answers_of_a_linear_solver(spoil, fragment):
    op = implicit(factor, shifted, saves=True, linear_solver=lambda *args: spoil(reuse(*args)))
    with raises(ContractError, "linear_solver", fragment):
        run(op, X, mode="eager")


def centred(x):
    return x - tf.reduce_mean(x)


#: Only the differences of z are fixed.
floating = implicit(lambda x: np.cbrt(x) + 5, lambda z, x: centred(z - x ** (1 / 3)), linear_solver="lstsq")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lstsq_serves_a_free_translation(mode, dtype):
    x = X.astype(dtype)
    found = run(gradient(lambda x: centred(floating(x)) ** 4), x, mode=mode)
    expected = run(gradient(lambda x: centred(x ** (1 / 3)) ** 4), x, mode="graph")
    assert_close(found[0], expected[0], rtol=1e-4)
    assert_close(found[1][0], expected[1][0], rtol=1e-4)


def test_lstsq_refuses_a_loss_that_depends_on_the_free_direction(mode):
    with raises(ContractError, "'lstsq'", "the loss depends on a direction of z that residual leaves free"):
        run(lambda x: floating(x)[0], X, mode=mode)


@pytest.mark.once
def test_lstsq_finds_a_free_rotation_at_an_inexact_root():
    op = implicit(
        lambda r: np.array([0.6, 0.8]) * r * (1 + 1e-8),
        lambda z, r: (tf.reduce_sum(z**2) - r**2) * z,
        linear_solver="lstsq",
        shape=(2,),
    )
    assert_close(run(lambda r: op(r) ** 2, np.float64(3), mode="eager")[1][0], 6)
    with raises(ContractError, "leaves free"):
        run(lambda r: op(r)[0], np.float64(3), mode="eager")


def test_aux_is_returned_and_has_no_gradient(mode):
    op = implicit(
        lambda x: (np.cbrt(x), 2 * x, {"steps": 4, "cost": x.sum()}),
        lambda z, x: (z[0] ** 3 - x, z[1] - 2 * x),
        has_aux=True,
        shape=((3,), (3,), {"steps": (), "cost": ()}),
        dtype=(None, None, {"steps": np.int32, "cost": None}),
    )
    (_, _, aux), (dx,) = run(op, X, mode=mode)
    assert (aux["steps"], aux["cost"]) == (4, 11)
    assert_close(dx, X ** (-2 / 3) / 3 + 2)


def test_compute_dtype_covers_the_residual_and_the_linear_solve(mode):
    dtypes = set()

    def linear_solver(op, b, transposed):
        dtypes.update(array.dtype.name for array in (b, *op.inputs, *op.outputs))
        return reuse(op, b, transposed)

    op = implicit(factor, shifted, saves=True, linear_solver=linear_solver, compute_dtype="float64")
    found, expected = run(op, X.astype(np.float16), mode=mode), run(native, X, mode="graph")
    assert (found[0].dtype, found[1][0].dtype, dtypes) == ("float16", "float16", {"float64"})
    assert_close(found[1][0], expected[1][0], rtol=2e-3)


def test_compute_dtype_checks_the_root_before_it_is_rounded():
    op = implicit(lambda x: 1.001 * np.cbrt(x), lambda z, x: z**3 - x, compute_dtype="float64")
    with raises(ContractError, "did not converge"):
        op(X.astype(np.float16))
    exact = implicit(np.cbrt, lambda z, x: z**3 - x, compute_dtype="float64", tolerance=1e-12)
    assert exact(X.astype(np.float16)).dtype == tf.float16


@wraps
def test_an_input_that_needs_no_gradient_is_skipped(wrap):
    grad = Counted(lambda op, dy: dy)
    data = with_gradient(np.copy, grad)
    op = implicit(lambda x, y: np.cbrt(x + y), lambda z, x, y: z**3 - x - data(y))
    assert_close(wrap(gradient(op))(tf.constant(X), tf.constant(X)).numpy(), (2 * X) ** (-2 / 3) / 3)
    assert grad.calls == 0


@wraps
def test_from_jacobian_skips_an_input_that_needs_no_gradient(wrap):
    op = with_gradient(np.add, from_jacobian(lambda x, y: (np.eye(3), "never read")))
    assert_close(wrap(gradient(op))(tf.constant(X), tf.constant(X)).numpy(), np.ones(3))


@pytest.mark.once
@pytest.mark.parametrize(
    "solve, options, fragment",
    [
        (np.cbrt, {"saves": True}, "solve must return the pair (z, saved)"),
        (np.cbrt, {"has_aux": True}, "solve must return a tuple (z, aux)"),
        (lambda x: (np.cbrt(x), 3), {"has_aux": True}, "declare aux too"),
        (lambda x: (np.cbrt(x), 3), {}, "solve must return array"),
        (np.sum, {}, "Fix solve"),
        (np.cbrt, {"saves": "yes"}, "saves= must be True or False"),
        (np.cbrt, {"compute_dtype": "int32"}, "compute_dtype="),
        (np.cbrt, {"linear_solver": np.linalg.solve}, "linear_solver(op, b, transposed)"),
        (np.cbrt, {"linear_solver": tf_fn(reuse)}, "NumPy code"),
    ],
)
def test_bad_options(solve, options, fragment):
    with raises(ContractError, fragment):
        implicit(solve, lambda z, x: z**3 - x, **options)(X)


@pytest.mark.once
def test_pickles():
    found = run(pickle.loads(pickle.dumps(factored)), X, mode="eager")[1][0]
    assert_close(found, run(native, X, mode="graph")[1][0])
