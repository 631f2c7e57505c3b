"""An op costs the same whatever its code closes over or calls, and steps share what they save.

Each time is that of a forward and a backward pass, as a ratio to the op written by hand around the same code.
"""

import logging
import tracemalloc

import numpy as np
import scipy.linalg
import scipy.special
import tensorflow as tf
from ops import by_hand, chain_gradient, signs
from timing import compare

import tfgrad2

LOG = logging.getLogger("benchmark")
TABLE = [1.0] * 1_000_000


def indexes_a_table(x):
    return np.square(x) if TABLE[0] else x


def calls_scipy(x):
    return np.square(x) if scipy.special.expit(x[0]) > 0 else x


def logs(x):
    LOG.debug("forward on %d elements", x.size)
    return np.square(x)


def ratio(fwd, size, length=1, traced=False):
    def slope(x, dy):
        fwd(x[:1])  # The gradient is the same kind of code.
        return 2 * x * dy

    ops = {
        "by hand": by_hand(tf.numpy_function, fwd, slope),
        "tfgrad2": tfgrad2.with_gradient(fwd, lambda op, dy: slope(op.inputs[0], dy)),
    }
    x, wrap = tf.constant(signs(size)), tf.function if traced else lambda step: step
    steps = {
        name: (lambda step: lambda: step(x))(wrap(chain_gradient(op, length))) for name, op in ops.items()
    }
    for step in steps.values():
        np.testing.assert_array_equal(step(), 2.0**length * x)
    found = compare(steps, rounds=41 if size < 1000 else 15)
    return found["tfgrad2"] / found["by hand"]


def copies_held(read_only):
    """How many copies of one cached LU factor a tape holds after forty steps that save it."""
    factors = scipy.linalg.lu_factor(np.eye(1000))
    factors[0].flags.writeable = not read_only
    solve = tfgrad2.with_gradient(
        lambda b: (scipy.linalg.lu_solve(factors, b), factors),
        lambda op, dy: scipy.linalg.lu_solve(op.saved, dy, trans=1),
        saves=True,
    )
    y = solve(tf.ones(1000, tf.float64))
    with tf.GradientTape() as tape:
        tape.watch(y)
        tracemalloc.start()
        for _ in range(40):
            y = solve(y)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return held / factors[0].nbytes


def main():
    print("| `fwd` | eager, 16 elements | eager, 4M elements | `tf.function`, 20 chained small ops |")
    print("|---|---|---|---|")
    for fwd in (np.square, indexes_a_table, calls_scipy, logs):
        ratios = ratio(fwd, 16), ratio(fwd, 4_000_000), ratio(fwd, 16, 20, traced=True)
        print(
            f"| {fwd.__name__.replace('_', ' ')} | " + " | ".join(f"{r:.2f}" for r in ratios) + " |",
            flush=True,
        )
    print(f"\nForty steps hold {copies_held(False):.2f} times one factor's memory, their tensors included.")
    print(f"If the factor is read-only, they hold {copies_held(True):.2f}.")


if __name__ == "__main__":
    main()
