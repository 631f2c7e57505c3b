"""Nothing piles up: not in memory, not in TensorFlow's registries. `--soak` runs the full lengths."""

import gc
import mmap
import sys
import weakref

import numpy as np
import pytest
import scipy.sparse.linalg
import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import script_ops

from tests.contract.ops import X, cube, cube_fwd, cube_grad, gradient_of
from tests.contract.test_boundary import saving_op, settle
from tests.support import TF
from tfgrad2 import override_gradients, tf_fn, with_gradient
from tfgrad2.routes import v2

pytestmark = [pytest.mark.load, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

#: What the allocators may keep for themselves.
SLACK_MB = 8


def usage():
    settle()
    gc.collect()
    with open("/proc/self/statm") as file:
        megabytes = int(file.read().split()[1]) * 4096 / 2**20
    entries = len(ops._gradient_registry._registry) + script_ops._py_funcs.size()
    return np.array([megabytes, len(gc.get_objects()), entries])


def growth(step, count):
    """The growth in megabytes, Python objects and registry entries over `count` steps, after a warm-up."""
    for _ in range(max(count // 10, 12)):
        step()
    before = usage()
    for _ in range(count):
        step()
    found = usage() - before
    print(f"\n{count} steps: {found[0]:+.1f} MB, {found[1]:+.0f} objects, {found[2]:+.0f} registry entries")
    return found


def assert_flat(step, count):
    megabytes, objects, entries = growth(step, count)
    assert megabytes < SLACK_MB
    assert objects < max(count / 10, 50)
    assert entries <= 0


def test_the_measure_sees_a_leak():
    kept = []

    def leak():
        kept.append([mmap.mmap(-1, 2**19)])  # New pages: the heap may have free ones left from other tests.
        kept[-1][0].write(bytes(2**19))

    megabytes, objects, entries = growth(leak, 200)
    assert (megabytes > SLACK_MB, objects > 50, entries) == (True, True, 0)


@pytest.mark.parametrize("fast_path", [True, False], ids=["fast", "reference"])
@pytest.mark.parametrize("backward", [True, False], ids=["backward", "forward_only"])
@pytest.mark.slow
def test_eager_calls_that_save(load, backward, fast_path, monkeypatch):
    monkeypatch.setattr(v2, "fast_path", fast_path)
    alive, x = weakref.WeakSet(), tf.ones([4096])
    op = saving_op(alive)

    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(x)
        return tape.gradient(y, x) if backward else y

    assert_flat(step, load(100_000))
    assert not alive


def test_traced_calls_that_save(load):
    alive, x = weakref.WeakSet(), tf.ones([4096])
    step = gradient_of(tf.function(saving_op(alive)))
    assert_flat(lambda: step(x), load(20_000))
    assert not alive


def test_traced_calls_that_save_superlu_factors(load):
    """SciPy frees them only in the thread that made them. These take about 2 MB."""
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (50, 50))
    matrix, x = scipy.sparse.kronsum(line, line).tocsc(), tf.constant(X)
    op = with_gradient(lambda x: (x, scipy.sparse.linalg.splu(matrix)), lambda op, dy: dy, saves=True)
    step = tf.function(gradient_of(op))
    assert_flat(lambda: step(x), load(1_000))


def test_ops_that_are_defined_and_dropped(load):
    alive, x = weakref.WeakSet(), tf.constant(X)

    def step():
        op = with_gradient(lambda x: x, cube_grad, export_name=f"load.{len(alive)}.{id(object())}")
        alive.add(op)
        gradient_of(op)(x)

    assert_flat(step, load(1_000))
    assert not alive


def test_scopes(load):
    x = tf.constant(X)

    def step():
        with override_gradients({"Square": lambda op, dy: dy}):
            gradient_of(tf.square)(x)

    assert_flat(step, load(10_000))


@pytest.mark.skipif(TF < (2, 1), reason="before 2.1, TensorFlow registers a gradient for each trace for good")
def test_scopes_with_fresh_rules_over_one_function(load):
    x, slope = tf.constant(X), tf.function(gradient_of(tf.square), autograph=False)

    def step():
        with override_gradients({"Square": lambda op, dy: dy}):
            slope(x)

    megabytes, _, entries = growth(step, load(300))
    assert (megabytes < SLACK_MB, entries) == (True, 0)


@pytest.mark.parametrize("op", [cube, with_gradient(tf_fn(cube_fwd), tf_fn(cube_grad))], ids=["np", "tf"])
def test_traces_that_are_dropped_leave_no_more_than_native_ops_do(load, op):
    x, count = tf.constant(X), load(500)

    def tracing(function):
        return lambda: tf.function(gradient_of(function), autograph=False)(x)

    megabytes, objects, entries = growth(tracing(op), count) - growth(tracing(cube_fwd), count).clip(0)
    assert megabytes < SLACK_MB
    assert objects < max(count / 10, 50)
    assert entries <= 0


def test_a_dead_tf1_graph_is_not_pinned():
    with tf.Graph().as_default() as graph:
        gradient_of(cube)(tf.constant(X))
    reference = weakref.ref(graph)
    del graph
    gc.collect()
    assert reference() is None
