"""What NumPy code may count on: views, private outputs, call counts, the lock, and saved objects."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from tests.contract.ops import X, cube, cube_fwd, cube_grad, gradient_of
from tests.support import assert_close, raises
from tfgrad2 import ContractError, with_gradient
from tfgrad2._op import arrays, kernel
from tfgrad2.testing import run

#: Elements of float32 that take more than 1 MiB.
LARGE = 300_000


@pytest.mark.parametrize(
    "pick", [lambda op, dy: op.inputs[0], lambda op, dy: op.outputs[0], lambda op, dy: dy]
)
def test_grad_gets_read_only_arrays(mode, pick):
    with raises(ValueError, "read-only"):
        run(with_gradient(cube_fwd, lambda op, dy: pick(op, dy).fill(0)), X, mode=mode)


def test_fwd_gets_read_only_arrays(mode):
    with raises(ValueError, "read-only"):
        run(with_gradient(lambda x: x.fill(0), cube_grad), X, mode=mode)


def test_a_large_input_is_not_copied_at_every_call():
    x, seen = tf.range(LARGE, dtype=tf.float32), []
    op = with_gradient(lambda x: seen.append(x) or x, cube_grad)
    op(x), op(x)
    assert np.shares_memory(seen[1], np.asarray(memoryview(x)))


@pytest.mark.parametrize("size", [2, 4096])
@pytest.mark.parametrize("hand_out", [lambda b: b, lambda b: b[:]], ids=["itself", "view"])
def test_a_buffer_that_user_code_reuses_corrupts_nothing(mode, size, hand_out):
    buffer = arrays.aligned((size,), np.dtype(np.float32))

    def into_buffer(value):
        buffer[:] = value
        return hand_out(buffer)

    op = with_gradient(lambda x: into_buffer(2 * x), lambda op, dy: into_buffer(2 * dy))

    def fn(x):
        first = op(x)
        return first + op(op(first))

    y, (dx,) = run(fn, np.ones(size, np.float32), mode=mode)
    assert_close([y, dx], np.full((2, size), 10))


def test_only_an_array_that_nothing_else_holds_escapes_the_copy():
    held = np.ones(3)
    found = [np.ones(3), held, np.ones(6)[:3]]
    addresses = [array.ctypes.data for array in found]
    assert [arrays.take(found, i).ctypes.data == addresses[i] for i in range(3)] == [True, False, False]


def test_an_array_input_may_change_after_the_call():
    x = arrays.aligned((2,), np.dtype(np.float32))
    x[:] = X
    w = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = with_gradient(np.multiply, lambda op, dy: (None, op.inputs[0] * dy))(x, w)
    x[:] = 0
    assert_close(tape.gradient(y, w), 3)


def test_a_variable_may_change_between_the_passes():
    w = tf.Variable(X)
    with tf.GradientTape() as tape:
        y = cube(w)
    w.assign_add(X)
    assert_close(tape.gradient(y, w), [3, 12])


def test_keywords_are_captured_at_the_call(mode):
    def fwd(x, table):
        table["sizes"].append(None)
        return x * table["scale"] * len(table["sizes"])

    op = with_gradient(
        fwd, lambda op, dy: op.kwargs["table"]["scale"] * len(op.kwargs["table"]["sizes"]) * dy
    )

    def fn(x):
        table = {"scale": np.array([10.0, 20.0]), "sizes": [None]}
        y = op(x, table=table)
        table["scale"][:], table["sizes"][:] = 0, []
        return y

    y, (dx,) = run(fn, X, mode=mode)
    assert_close([y, dx], [[20, 80], [10, 20]])


def test_each_function_runs_once_and_leaves_the_random_state_alone(mode):
    calls, before = [], np.random.get_state()
    op = with_gradient(lambda x: calls.append("fwd") or x, lambda op, dy: calls.append("grad") or dy)
    run(op, X, mode=mode)
    assert calls == ["fwd", "grad"]
    np.testing.assert_equal(np.random.get_state(), before)


def overlap_detector(**options):
    active, peak = [], [0]

    def fwd(x):
        active.append(None)
        peak[0] = max(peak[0], len(active))
        time.sleep(0.005)
        active.pop()
        return x

    return with_gradient(fwd, lambda op, dy: fwd(dy), **options), peak


def test_calls_of_a_stateful_op_never_overlap(mode):
    op, peak = overlap_detector()
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda _: run(lambda x: op(x) + op(x) + op(x), X, mode=mode)[1][0], range(3))
        assert_close(list(found), np.full((3, 2), 3))
    assert peak == [1]


def test_calls_of_a_stateless_op_may_overlap():
    barrier = threading.Barrier(2, timeout=60)
    op = with_gradient(lambda x: x + barrier.wait(), cube_grad, stateful=False)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(float(y) for y in pool.map(op, [0.0, 0.0])) == [0, 1]


def test_an_op_may_call_itself_eagerly():
    @with_gradient(grad=cube_grad)
    def power(x, n):
        return x if n == 1 else x * power(x, n=n - 1).numpy()

    assert_close(power(X, n=3), [1, 8])


def test_a_long_wait_warns(monkeypatch):
    entered, warned = threading.Event(), threading.Event()
    messages = []
    monkeypatch.setattr(kernel, "PATIENCE", 0.01)

    def warn(text, *_, **__):
        if str(text).startswith("slow:"):  # Any thread's warnings come here.
            messages.append(text)
            warned.set()

    monkeypatch.setattr(kernel.warnings, "warn", warn)
    op = with_gradient(lambda x: entered.set() or x * warned.wait(60), cube_grad, name="slow")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(op, X)
        entered.wait(60)
        assert_close([op(X), first.result()], [X, X])
    assert messages[0].startswith("slow:")
    assert "stateful=False" in messages[0]


class Solver:
    def __init__(self, x):
        self.slope = 3 * x**2


def saving_op(alive):
    def fwd(x):
        solver = Solver(x)
        alive.add(solver)
        return x**3, solver

    return with_gradient(fwd, lambda op, dy: op.saved.slope * dy, saves=True)


def settle():
    """TensorFlow lets go of an array at the next callback or conversion, not at once."""
    gc.collect()
    tf.compat.v1.Session(graph=tf.Graph()).close()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(cube(X))


def test_a_saved_object_is_freed_after_the_gradient(mode):
    alive = weakref.WeakSet()
    assert_close(run(saving_op(alive), X, mode=mode)[1][0], [3, 12])
    settle()
    assert not alive


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_a_saved_object_lives_as_long_as_its_tape(wrap):
    alive, x = weakref.WeakSet(), tf.constant(X)
    op = wrap(saving_op(alive))
    op(x)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = op(x)
    for _ in range(2):
        settle()
        assert len(alive) == 1
        assert_close(tape.gradient(y, x), [3, 12])
    del tape
    settle()
    assert not alive


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_threads_do_not_share_saved_objects(wrap):
    slope = wrap(gradient_of(saving_op(weakref.WeakSet())))
    values = np.arange(40, dtype=np.float32)
    slope(tf.constant(values[0]))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda v: slope(tf.constant(v)).numpy(), values)), 3 * values**2)


def test_output_gradients_of_another_shape_are_broadcast_or_refused():
    x = tf.Variable(X)
    with tf.GradientTape(persistent=True) as tape:
        y = with_gradient(cube_fwd, lambda op, dy: dy[::-1])(x)
    assert_close(tape.gradient(y, x, tf.constant(2.0)), [2, 2])
    with raises(ContractError, "cube_fwd", "output_gradients"):
        tape.gradient(y, x, tf.ones([3]))


def test_an_array_default_is_captured_at_the_call():
    weights, x = np.full(2, 2.0), tf.Variable(X)
    op = with_gradient(lambda x, w=weights: x * w, lambda op, dy: dy * op.kwargs["w"])
    with tf.GradientTape() as tape:
        y = op(x)
    weights[:] = 7
    assert_close(tape.gradient(y, x), [2, 2])
