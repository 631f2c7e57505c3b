"""NumPy code that gets round the read-only flag, and arrays that change after they were saved."""

import configparser
import ctypes
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

from tests.contract.ops import X, cube_fwd
from tests.contract.test_batches import jacobian_of
from tests.contract.test_boundary import LARGE
from tests.support import assert_close
from tfgrad2 import finite_difference, with_gradient
from tfgrad2._op import arrays
from tfgrad2.testing import run


def scribble(array, value=100.0):
    """Writes one element, as C code would."""
    kind = ctypes.c_double if array.dtype == np.float64 else ctypes.c_float
    kind.from_address(array.ctypes.data + array.itemsize * (array.size // 2)).value = value


def halved_by_lapack(b):
    return scipy.linalg.lu_solve(scipy.linalg.lu_factor(2 * np.eye(2)), b, overwrite_b=True)


@pytest.mark.parametrize("size", [2, arrays.COPIED_BYTES // 8, LARGE], ids=["small", "1MiB", "large"])
def test_code_that_always_writes_changes_no_tensor(mode, size):
    def fwd(x):
        y = 2 * x
        scribble(x)
        return y

    def grad(op, dy):
        dx = op.inputs[0] * op.outputs[0] * dy
        for array in (op.inputs[0], op.outputs[0], dy):
            scribble(array)
        return dx

    op = with_gradient(fwd, grad)
    y, (dx,) = run(lambda x: op(x) + op(x) + x, np.ones(size), mode=mode)
    assert_close([y, dx], np.full((2, size), 5))


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_lapack_does_not_overwrite_a_variable(wrap):
    w = tf.Variable(np.array([1.0, 2.0]))
    assert_close(wrap(with_gradient(halved_by_lapack, lambda op, dy: dy))(w), [0.5, 1])
    assert_close(w.numpy(), [1, 2])


VARIED = np.linspace(1, 2, LARGE)


def gets_a_view(op, seen, values):
    x = tf.constant(values)
    op(x)
    return np.shares_memory(seen[-1], np.asarray(memoryview(x)))


def test_a_large_argument_is_copied_until_a_call_has_left_a_varied_one_alone():
    seen = []
    op = with_gradient(lambda x: seen.append(x) or x + 1, lambda op, dy: dy)
    calls = [0 * VARIED, 0 * VARIED + 1, VARIED, VARIED, VARIED.astype("f"), VARIED[None], VARIED]
    assert [gets_a_view(op, seen, x) for x in calls] == [False, False, False, True, False, False, True]


def test_and_for_good_once_a_call_has_written():
    seen = []
    op = with_gradient(
        lambda x: seen.append(x) or (len(seen) == 1 and scribble(x)) or x + 1, lambda op, dy: dy
    )
    assert not any(gets_a_view(op, seen, VARIED) for _ in range(3))


def test_a_dy_of_zeros_does_not_earn_a_view():
    def grad(op, dy):
        dx = 2 * dy
        if dy.any():
            scribble(dy)
        return dx

    x, dy = tf.Variable(VARIED), tf.constant(VARIED)
    with tf.GradientTape(persistent=True) as tape:
        y = with_gradient(lambda x: 2 * x, grad)(x)
    tape.gradient(y, x, 0 * dy), tape.gradient(y, x, dy)
    assert_close(dy, VARIED, rtol=0)


@pytest.mark.once
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.complex128, np.longdouble])
@pytest.mark.parametrize("size", [3, 2**16])
def test_same_bits_tells_zeros_apart_and_nans_alike(dtype, size):
    a = np.zeros(size, dtype)
    a[0] = np.nan
    b = a.copy()
    assert arrays.same_bits(a[::2], b[::2])
    b[-1] = -0.0
    assert not arrays.same_bits(a, b)


def test_a_write_spoils_no_later_row_probe_or_run(mode):
    def grad(op, dy):
        dx = op.inputs[0] * op.kwargs["w"] * dy
        scribble(op.inputs[0]), scribble(op.kwargs["w"])
        return dx

    op = with_gradient(lambda x, w: x, grad)
    assert_close(jacobian_of(lambda x: op(x, w=np.ones(2)), mode, X), [[1, 0], [0, 2]])
    probed = with_gradient(lambda x, b: x * halved_by_lapack(b), finite_difference(wrt=0))
    assert_close(run(probed, np.ones(2), np.array([2.0, 4.0]), mode=mode)[1][0], [1, 2])


WRAPS = {
    "bare": (lambda a: a, lambda saved: saved),
    "nested": (lambda a: ({"slope": [a]}, None), lambda saved: saved[0]["slope"][0]),
    "view": (lambda a: np.broadcast_to(a[:], a.shape), lambda saved: saved),
}


@pytest.mark.parametrize("size", [1, LARGE])
@pytest.mark.parametrize("kind", WRAPS)
def test_a_saved_work_array_is_copied_in_time(mode, kind, size):
    work, (wrap, unwrap) = np.empty(size, np.float32), WRAPS[kind]
    op = with_gradient(
        lambda x: (x * x, wrap(np.multiply(2, x, out=work))), lambda op, dy: unwrap(op.saved) * dy, saves=True
    )
    assert_close(run(lambda x: op(op(x)), np.full(size, 2, np.float32), mode=mode)[1][0], np.full(size, 32))


def test_a_saved_dict_that_a_later_call_refills(mode):
    state = {}
    op = with_gradient(
        lambda x: (x * x, state.update(slope=2 * x) or state),
        lambda op, dy: op.saved["slope"] * dy,
        saves=True,
    )
    assert_close(run(lambda x: op(op(x)), [2.0], mode=mode)[1][0], [32])


def copies_held_by_forty_steps(table):
    op = with_gradient(lambda x: (x + 0, (table.T, 1)), lambda op, dy: op.saved[0][0] * dy, saves=True)
    x = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        tracemalloc.start()
        y = sum(op(x) for _ in range(40))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert_close(tape.gradient(y, x), 40)
    return round(held / table.nbytes)


def test_steps_that_save_one_array_share_one_copy_or_none_if_it_is_read_only():
    table = VARIED.copy()
    assert copies_held_by_forty_steps(table) == 1
    table.flags.writeable = False
    assert copies_held_by_forty_steps(table) == 0


def test_a_mapping_that_is_saved_or_a_keyword_is_not_read(mode):
    config = configparser.ConfigParser()
    config.read_string("[model]\nk = 3\nformat = %(asctime)s\n")
    op = with_gradient(
        lambda x, settings: (x + 0, (settings, X)),
        lambda op, dy: op.saved[0].getfloat("model", "k") * dy,
        saves=True,
    )
    assert_close(run(lambda x: op(x, settings=config), X, mode=mode)[1][0], [3, 3])


def test_a_gradient_that_works_in_a_large_saved_array_may_run_again():
    op = with_gradient(
        lambda x: (x * x, 2 * x), lambda op, dy: np.multiply(op.saved, 3 * dy, out=op.saved), saves=True
    )
    x = tf.Variable(VARIED)
    with tf.GradientTape(persistent=True) as tape:
        y = op(x)
    assert_close([tape.gradient(y, x) for _ in range(3)], [6 * VARIED] * 3)


def test_a_gradient_that_works_in_its_saved_array_may_run_again(mode):
    op = with_gradient(
        lambda x: (x**3, 3 * x * x), lambda op, dy: np.multiply(op.saved, dy, out=op.saved), saves=True
    )
    assert_close(jacobian_of(op, mode, X), [[3, 0], [0, 12]])


def test_an_unchanged_saved_value_is_the_very_object(mode):
    table, seen = {"w": np.ones(2)}, []
    run(
        with_gradient(lambda x: (cube_fwd(x), table), lambda op, dy: seen.append(op.saved) or dy, saves=True),
        X,
        mode=mode,
    )
    assert seen[0] is table
