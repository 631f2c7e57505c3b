import pickle
import types

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import tensorflow as tf

from tests.numeric.derivatives import gradient, jacobian, needs_forward_mode, tangent
from tests.numeric.direct import Counted
from tests.support import assert_close, raises, run_python
from tfgrad2 import ContractError, linear
from tfgrad2.testing import check_gradient, run

RANDOM = np.random.RandomState(0)
A, X, DY = RANDOM.normal(size=(3, 4)), RANDOM.normal(size=(2, 5, 4)), RANDOM.normal(size=(2, 5, 3))
C = A + 1j * RANDOM.normal(size=(3, 4))


def methods_of(a, **more):
    """An operator object that writes into arrays of its own dtype, as PyLops's do."""

    def times(matrix):
        return lambda x: (matrix @ x).astype(a.dtype)

    given = {"shape": a.shape, "dtype": a.dtype, "matvec": times(a), "rmatvec": times(a.conj().T), **more}
    return types.SimpleNamespace(**given)


FORMS = {
    "dense": linear,
    "sparse": lambda a: linear(scipy.sparse.csr_matrix(a)),
    "scipy": lambda a: linear(scipy.sparse.linalg.aslinearoperator(a)),
    "object": lambda a: linear(methods_of(a)),
    "function": lambda a: linear(a.dot, adjoint=a.conj().T.dot, input_shape=4, output_shape=(3,)),
}
forms = pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)


@forms
def test_values_and_gradients(mode, make):
    y, (dx,) = run(make(A), X, dy=DY, mode=mode)
    assert_close(y, X @ A.T)
    assert_close(dx, DY @ A)


@forms
@pytest.mark.parametrize(
    "a, x", [(C, X + 1j), (C, X), (A, X + 1j)], ids=["complex", "real input", "real map"]
)
def test_complex_values(make, a, x):
    dy = DY + 2j
    y, (dx,) = run(make(a), x, dy=dy, mode="graph")
    assert_close(y, x @ a.T)
    assert_close(dx, dy @ a.conj() if np.iscomplexobj(x) else (dy @ a.conj()).real)


@forms
def test_the_adjoint_is_an_op(make):
    op = make(C)
    assert op.adjoint.adjoint is op
    y, (dx,) = run(op.adjoint, DY[0, 0] + 0j, dy=X[0, 0] + 0j, mode="eager")
    assert_close(y, DY[0, 0] @ C.conj())
    assert_close(dx, C @ X[0, 0])


@pytest.mark.parametrize("a, dtype, expected", [(A, "float32", "float32"), (C, "float32", "complex64")])
def test_the_output_has_the_precision_of_the_input(mode, a, dtype, expected):
    y, (dx,) = run(FORMS["sparse"](a), X.astype(dtype), mode=mode)
    assert (y.dtype, dx.dtype) == (expected, dtype)
    assert_close(y, X @ a.T, rtol=1e-4)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)
def test_half_precision(dtype):
    op = FORMS["sparse"](np.array([[1.0, 2.0]]))
    y, (dx,) = run(lambda x: tf.cast(op(tf.cast(x, dtype)), tf.float32), [3.0, 4.0], mode="graph")
    assert (y.tolist(), dx.tolist()) == ([11], [1, 2])


def test_images(mode):
    op = linear(scipy.sparse.coo_matrix(A), input_shape=(2, 2), output_shape=(3, 1))
    y, (dx,) = run(op, X.reshape(10, 2, 2), dy=DY.reshape(10, 3, 1), mode=mode)
    assert_close(y, (X @ A.T).reshape(10, 3, 1))
    assert_close(dx, (DY @ A).reshape(10, 2, 2))


@forms
def test_unknown_and_empty_batches(make):
    op = make(A)
    f = tf.function(lambda x: op(x), [tf.TensorSpec([None, 4], tf.float64)])
    assert f.get_concrete_function().output_shapes.as_list() == [None, 3]
    assert f(X[0, :0]).shape == (0, 3)
    assert_close(tf.function(gradient(op), [tf.TensorSpec(None, tf.float64)])(X), np.ones((2, 5, 3)) @ A)


def test_a_batch_is_one_matmat(mode):
    counted = {"matmat": Counted(A.dot), "rmatmat": Counted(A.T.dot), "matvec": Counted(A.dot)}
    run(linear(methods_of(A, **counted)), X, mode=mode)
    assert [each.calls for each in counted.values()] == [1, 1, 0]


def test_higher_orders(mode):
    op, x = FORMS["sparse"](A), X[0, 0]
    _, (third,) = run(gradient(gradient(lambda x: op(x) ** 4)), x, mode=mode)
    assert_close(third, (24 * (A @ x) * A.sum(axis=1) ** 2) @ A)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_jacobian(wrap):
    op = FORMS["scipy"](A)
    assert_close(wrap(lambda x: jacobian(op, x))(tf.constant(X[0, 0])).numpy(), A)


@needs_forward_mode
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_forward_mode(wrap):
    op, complex_op, (x, v) = FORMS["sparse"](A), linear(C), X[0, :2]
    assert_close(wrap(lambda x: tangent(complex_op, x, v))(tf.constant(x)).numpy(), C @ v)
    product = wrap(lambda x: tangent(gradient(lambda x: op(x) ** 3), x, v))(tf.constant(x))
    assert_close(product.numpy(), (6 * (A @ x) * (A @ v)) @ A)


def test_a_large_sparse_matrix_stays_sparse():
    x = np.arange(11 * 200_000.0).reshape(11, -1)  # More rows than go in one product.
    y, (dx,) = run(linear(2 * scipy.sparse.eye(200_000)), x, dy=x, mode="eager")
    assert (y == 2 * x).all() and (dx == 2 * x).all()


@pytest.mark.once
def test_scipy_is_not_imported():
    code = """
        import sys
        sys.modules["scipy"] = None
        import numpy as np, tfgrad2.testing
        print(tfgrad2.testing.run(tfgrad2.linear(2 * np.eye(1)), np.ones(1), mode="graph")[1][0])
    """
    assert run_python(code).strip() == "[2.]"


def test_pickles():
    op = linear(scipy.sparse.csr_matrix(A), input_shape=(2, 2))
    adjoint = pickle.loads(pickle.dumps(op.adjoint))
    assert_close(adjoint(DY).numpy(), (DY @ A).reshape(2, 5, 2, 2))
    assert_close(adjoint.adjoint(np.eye(2)).numpy(), A @ np.eye(2).ravel())


@pytest.mark.parametrize(
    "make",
    [
        lambda pylops: pylops.FirstDerivative((4, 3), axis=0),
        lambda pylops: pylops.Restriction((4, 3), [0, 2], axis=1) @ pylops.Laplacian((4, 3)),
        lambda pylops: pylops.signalprocessing.Convolve2D((4, 3), np.array([[1.0, 2], [3, 5]]), (0, 1)),
        lambda pylops: pylops.signalprocessing.FFT((4, 3), axis=0),
        lambda pylops: pylops.signalprocessing.FFT((4, 3), axis=0, real=True),
    ],
    ids=["derivative", "product", "convolution", "fft", "real fft"],
)
def test_pylops(make):
    operator = make(pytest.importorskip("pylops", reason="only the newest row installs PyLops"))
    op, x = linear(operator), X[0, :2, :, None] * A[:, 0]
    assert_close(op(x).numpy(), np.stack([operator @ image for image in x]), atol=1e-12)
    check_gradient(lambda x: tf.abs(op(x) + 1) ** 2, x, order=2)


WEIGHTS = np.array([1, 2, 1]) / 4
Z = X[0, :2] + 1j * X[1, :2]
#: The shape, the map, its adjoint, and the map in TensorFlow.
REAL_LINEAR = {
    "conj": ((4, 4), np.conj, np.conj, tf.math.conj),
    "real": ((4, 4), np.real, np.real, tf.math.real),
    "real, with the identity as adjoint": ((4, 4), np.real, np.copy, tf.math.real),
    "imag": ((4, 4), np.imag, lambda y: 1j * y, tf.math.imag),
    "irfft": (
        (4, 3),
        np.fft.irfft,
        lambda y: WEIGHTS * np.fft.rfft(y),
        lambda x: sum(
            f(x) @ np.fft.irfft(unit * np.eye(3)) for f, unit in [(tf.math.real, 1), (tf.math.imag, 1j)]
        ),
    ),
    "from the reals": ((3, 4), C.dot, lambda y: (C.conj().T @ y).real, lambda x: x @ C.T),
}


def as_complex(y):
    return y if y.dtype.is_complex else tf.complex(y, tf.zeros_like(y))


@pytest.mark.parametrize("case", REAL_LINEAR)
@pytest.mark.parametrize("dtype", ["function", None, "float64", "complex128"])
@pytest.mark.once
def test_a_map_that_is_linear_only_over_the_reals(case, dtype):
    shape, forward, adjoint, native = REAL_LINEAR[case]
    if dtype == "function":
        op = linear(forward, adjoint=adjoint, input_shape=shape[1], output_shape=shape[0])
    else:
        op = linear(types.SimpleNamespace(shape=shape, dtype=dtype, matvec=forward, rmatvec=adjoint))

    def derivatives(f):
        def loss(x):
            return tf.abs(as_complex(f(x)) + (1 + 2j)) ** 3

        first, (second,) = run(gradient(loss), Z[:, : shape[1]], dy=Z[::-1, : shape[1]], mode="eager")
        return as_complex(f(tf.constant(Z[:, : shape[1]]))).numpy(), first, second

    for found, expected in zip(derivatives(op), derivatives(native)):
        assert_close(found, expected, atol=1e-12)


def test_irfft_in_every_mode(mode):
    op = linear(np.fft.irfft, adjoint=REAL_LINEAR["irfft"][2], input_shape=3, output_shape=4)
    assert_close(run(op, Z[0, :3], dy=np.full(4, 1 + 5j), mode=mode)[1][0], [1, 0, 0], atol=1e-12)


@pytest.mark.once
def test_a_real_filter_takes_complex_inputs_as_a_matrix_would():
    def smooth(x):
        return np.fft.ifft(np.fft.fft(x) * (2 + np.cos(2 * np.pi * np.arange(7) / 7))).real

    op, x = linear(methods_of(np.eye(7), matvec=smooth, rmatvec=smooth)), np.exp(1j * np.arange(7))
    assert_close(op(x).numpy(), smooth(x.real) + 1j * smooth(x.imag))


def test_an_imaginary_part_that_the_adjoint_cannot_give_is_refused(mode):
    op = linear(lambda x: x.real + x.imag, adjoint=np.real, input_shape=4, output_shape=4, name="fold")
    with raises(ContractError, "fold", "the operator uses the imaginary part"):
        run(op, Z, mode=mode)


@pytest.mark.once
@pytest.mark.parametrize(
    "method, forw, adj",
    [("toreal", True, True), ("toreal", False, True), ("toreal", True, False), ("toimag", True, True)],
)
@pytest.mark.parametrize("x", [X[0, :2], Z], ids=["real", "complex"])
def test_pylops_toreal(method, forw, adj, x):
    pylops = pytest.importorskip("pylops", reason="only the newest row installs PyLops")
    operator = getattr(pylops.MatrixMult(C, dtype=complex), method)(forw=forw, adj=adj)
    op = linear(operator)
    assert_close(op(x).numpy(), np.stack([operator.matvec(row) for row in x]))
    check_gradient(lambda x: tf.abs(op(x) + 1) ** 2, x, order=2)


class Reversal(scipy.sparse.linalg.LinearOperator):
    def _matvec(self, x):
        return np.flip(x, -1)

    _rmatvec = _matvec


@pytest.mark.parametrize(
    "wrap", [lambda a: a, lambda a: a.T, lambda a: scipy.sparse.linalg.aslinearoperator(np.eye(4)) @ a]
)
@pytest.mark.parametrize("made_by", ["functions", "subclass"])
def test_scipy_gives_matvec_no_column(wrap, made_by):
    operator = Reversal(float, (4, 4))
    if made_by == "functions":
        operator = scipy.sparse.linalg.LinearOperator((4, 4), operator._matvec, operator._matvec)
    y, (dx,) = run(linear(wrap(operator)), X, dy=X, mode="eager")
    assert_close(y, X[..., ::-1])
    assert_close(dx, X[..., ::-1])


def test_scipy_keeps_a_matmat_of_its_own():
    matmat, rmatmat = Counted(A.dot), Counted(A.T.dot)
    operator = scipy.sparse.linalg.LinearOperator((3, 4), A.dot, A.T.dot, matmat, float, rmatmat)
    assert_close(run(linear(2 * operator), X, mode="eager")[0], 2 * X @ A.T)
    assert (matmat.calls, rmatmat.calls) == (1, 1)


def test_a_wrong_input_shape(mode):
    with raises(ContractError, "linear", "must end in (4,)", "(2, 5, 3)"):
        run(linear(A), DY, mode=mode)


@pytest.mark.parametrize("x", [X, X[0, 0]], ids=["batch", "vector"])
def test_an_operator_without_an_adjoint(mode, x):
    with raises(ContractError, "linear", "adjoint", "rmatvec"):
        run(linear(scipy.sparse.linalg.LinearOperator((3, 4), A.dot)), x, mode=mode)


@pytest.mark.parametrize(
    "op, x, fragment",
    [
        (linear(A), np.ones(4, int), "floating or complex"),
        (linear(methods_of(A, matvec=A.T.dot, shape=(3, 3))), np.ones(3), "returned (4,)"),
        (linear(methods_of(A, matvec=C.dot)), np.ones(4), "no complex dtype"),
        (
            linear(np.sin, adjoint=np.sum, input_shape=4, output_shape=4),
            np.ones(4),
            "adjoint= returned shape ()",
        ),
        (linear(A.dot, adjoint=A.T.dot, input_shape=4, output_shape=4), np.ones(4), "output_shape= is (4,)"),
    ],
)
def test_bad_calls(op, x, fragment):
    with raises(ContractError, "linear", fragment):
        run(op, x, mode="graph")


@pytest.mark.parametrize(
    "operator, options, fragment",
    [
        (np.sin, {"input_shape": 2, "output_shape": 2}, "needs adjoint="),
        (np.sin, {"adjoint": np.sin, "input_shape": 2}, "output_shape="),
        (types.SimpleNamespace(matvec=A.dot, shape=(3, 4)), {}, "rmatvec"),
        (A, {"adjoint": A.T.dot}, "adjoint= goes with a function"),
        (A, {"input_shape": (2, 3)}, "must hold 4"),
        (A, {"input_shape": (None, 4)}, "shape of one example"),
        (A, {"export_name": 3}, "export_name="),
        (X, {}, "(rows, columns)"),
        ("matrix.npy", {}, "is a str"),
    ],
)
@pytest.mark.once
def test_bad_definitions(operator, options, fragment):
    with raises(ContractError, "linear", fragment):
        linear(operator, **options)


def test_a_variable_is_no_operator():
    with raises(ContractError, "would get no gradient"):
        linear(tf.Variable(A))
