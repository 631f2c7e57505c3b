"""A SciPy linear solve that factorises once: the backward pass reuses the factors of the forward pass."""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # Only TF 1.15 needs this line.


def solve_grad(op, dx):
    db = op.saved.solve(dx, trans="T")
    return -np.outer(db, op.outputs[0]), db


@tfgrad2.with_gradient(grad=solve_grad, shape="(n,n),(n)->(n)", saves=True)
def solve(a, b):
    factors = scipy.sparse.linalg.splu(scipy.sparse.csc_matrix(a))
    return factors.solve(b), factors  # Any Python object can be saved. This one is a SuperLU solver.


def native_solve(a, b):
    return tf.linalg.solve(a, b[:, None])[:, 0]


@tf.function
def solution_and_gradients(solver, a, b):
    with tf.GradientTape() as tape:
        tape.watch([a, b])
        x = solver(a, b)
        energy = tf.reduce_sum(x**2)
    return [x, *tape.gradient(energy, [a, b])]


# Diffusion with a drift: the matrix is not symmetric, so a forgotten transpose would show.
a = tf.constant(2 * np.eye(6) - 1.3 * np.eye(6, k=-1) - 0.7 * np.eye(6, k=1))
b = tf.constant(np.ones(6))

ours, native = solution_and_gradients(solve, a, b), solution_and_gradients(native_solve, a, b)
print("x:", ours[0].numpy().round(3))
print("gradient of |x|^2 for b:", ours[2].numpy().round(3))
for found, expected in zip(ours, native):
    np.testing.assert_allclose(found, expected, rtol=1e-10)
