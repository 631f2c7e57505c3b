"""A Cholesky that survives a singular matrix, as Gaussian processes need.

TensorFlow cannot catch a failed factorisation inside a graph, but NumPy can. The op adds jitter to the
diagonal until the matrix factorises. The jitter counts as a constant, so the op's gradient is the identity.
"""

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # Only TF 1.15 needs this line.


@tfgrad2.with_gradient(grad=lambda op, dy: dy)
def add_jitter(matrix, *, tries=(0.0, 1e-6, 1e-4, 1e-2)):
    for jitter in tries:
        candidate = matrix + jitter * np.eye(len(matrix))
        try:
            np.linalg.cholesky(candidate)
        except np.linalg.LinAlgError:
            continue
        return candidate
    raise np.linalg.LinAlgError(f"The matrix is not positive definite, even with a jitter of {tries[-1]}.")


@tf.function
def log_determinant_and_gradient(matrix):
    with tf.GradientTape() as tape:
        tape.watch(matrix)
        factor = tf.linalg.cholesky(add_jitter(matrix))
        value = 2 * tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))
    return value, tape.gradient(value, matrix)


# The first matrix needs no jitter. The second has an eigenvalue of -1e-5, so it needs the third try.
for correlation, jitter in [(0.5, 0.0), (1.00001, 1e-4)]:
    covariance = np.array([[1.0, correlation], [correlation, 1.0]])
    value, gradient = log_determinant_and_gradient(tf.constant(covariance))
    print(f"correlation {correlation}: log determinant {value.numpy():.4f}")

    repaired = covariance + jitter * np.eye(2)
    np.testing.assert_allclose(value, np.log(np.linalg.det(repaired)))
    np.testing.assert_allclose(gradient, np.linalg.inv(repaired))
