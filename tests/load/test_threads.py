"""Threads and interrupts leave every result right."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from tests.contract.ops import X, cube, cube_fwd, cube_grad, gradient_of
from tests.support import assert_close, run_python
from tfgrad2 import override_gradients, with_gradient

pytestmark = pytest.mark.load


def hammer(rounds):
    """Eight threads call, trace and override at once, the even ones each under a rule of its own."""
    slope = gradient_of(lambda x: cube(x) + tf.square(x))
    shared = tf.function(slope, autograph=False)
    shared(tf.constant(X))

    def work(number):
        x = tf.constant(X * number)

        def rule(op, dy):
            return number * dy

        for turn in range(rounds):
            function = [slope, shared, tf.function(slope, autograph=False)][(number + turn) % 3]
            if number % 2:
                assert_close(function(x), 3 * x**2 + 2 * x)
            else:
                with override_gradients({"Square": rule}):
                    found = function(x)
                assert_close(found, 3 * x**2 + number)
        return number

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(work, range(8)))


def test_eight_threads(load):
    assert hammer(load(300)) == list(range(8))


@pytest.mark.once
def test_eight_threads_with_one_inter_op_thread(load):
    code = """
        import sys
        import tensorflow as tf
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.compat.v1.enable_eager_execution()
        from tests.load.test_threads import hammer
        print(len(hammer(int(sys.argv[1]))))
    """
    assert run_python(code, load(300)).strip() == "8"


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("role", ["fwd", "grad"])
@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_an_exception_or_ctrl_c_leaves_the_op_the_tape_and_the_scope_usable(kind, role, wrap):
    armed, parts = [], {"fwd": cube_fwd, "grad": cube_grad}

    def fragile(*args):
        if armed and armed.pop():
            if kind is KeyboardInterrupt:
                signal.default_int_handler(signal.SIGINT, None)
            raise kind
        return parts[role](*args)

    op, x = wrap(with_gradient(**{**parts, role: fragile})), tf.constant(X)
    with override_gradients({"Square": "Identity"}), tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        armed.append(True)
        with pytest.raises((kind, tf.errors.OpError)):
            tape.gradient(op(x), x)
        y = op(x) + tf.square(x)
    assert_close(tape.gradient(y, x), [4, 13])
    assert_close(gradient_of(tf.square)(x), [2, 4])
    with ThreadPoolExecutor(1) as pool:  # The lock is free, for other threads too.
        assert_close(np.asarray(pool.submit(op, x).result(60)), [1, 8])
