"""A tiny library serves TF1 and TF2 callers from one definition, with no version check.

Its one function is isotonic regression: the non-decreasing sequence that is nearest to a given one.
"""

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # For the TF2 caller below, on TF 1.15. The library does not need it.

# The library. Importing it builds no graph and registers no gradient.


def _block_means(values, sizes):
    return np.repeat(np.add.reduceat(values, np.cumsum(sizes) - sizes) / sizes, sizes)


@tfgrad2.with_gradient(grad=lambda op, dy: _block_means(dy, op.saved), saves=True, in_axes=(0,))
def isotonic(row):
    """Make each row of a matrix non-decreasing, by averaging the neighbours that are out of order."""
    sums, sizes = [], []
    for total in row:
        size = 1
        while sums and sums[-1] / sizes[-1] > total / size:
            total, size = total + sums.pop(), size + sizes.pop()
        sums.append(total)
        sizes.append(size)
    return _block_means(row, sizes), sizes


# Its callers.

ROWS = [[1.0, 4.0, 2.0, 5.0], [3.0, 2.0, 1.0, 4.0]]
WEIGHTS = [1.0, 2.0, 6.0, 8.0]


def tf1_caller():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4])
        y = isotonic(x)
        assert y.shape.as_list() == [None, 4]
        return session.run([y, tf.gradients(y * WEIGHTS, x)[0]], {x: ROWS})


def tf2_caller():
    x = tf.Variable(ROWS)
    with tf.GradientTape() as tape:
        y = isotonic(x)
        score = y * WEIGHTS
    return y.numpy(), tape.gradient(score, x).numpy()


for caller in (tf1_caller, tf2_caller):
    y, dx = caller()
    print(f"{caller.__name__}: {y.tolist()}, gradient {dx.tolist()}")
    assert y.tolist() == [[1, 3, 3, 5], [2, 2, 2, 4]]
    assert dx.tolist() == [[1, 4, 4, 8], [3, 3, 3, 8]]
