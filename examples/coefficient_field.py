"""Recover the conductivity of a plate from its temperatures, through a sparse PDE solve in a Keras model.

The backward passes reuse the solver's LU factors. The trained model is saved, and a second process loads it
and takes a Hessian-vector product. Writes plate.h5, and coefficient_field.png: the truth and the estimate.
"""

import subprocess
import sys

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import tensorflow as tf

import tfgrad2
from tfgrad2.keras import OpLayer

tf.compat.v1.enable_eager_execution()  # Only TF 1.15 needs this line.

N = 12
step = scipy.sparse.diags([1.0, -1.0], [0, -1], (N + 1, N))  # The temperature is zero beyond the edges.
same = scipy.sparse.identity(N)
# From the cells to the faces between them: the slope across each, and the mean of its two sides.
SLOPE = N * scipy.sparse.vstack([scipy.sparse.kron(step, same), scipy.sparse.kron(same, step)]).tocsr()
MEAN = abs(SLOPE) / (2 * N)
slope = tfgrad2.linear(SLOPE, input_shape=(N, N), export_name="examples.plate.slope")
mean = tfgrad2.linear(MEAN, input_shape=(N, N), export_name="examples.plate.mean")


def solve(source, log_k):
    """The temperature `u` for which `-div(k grad u) = source`, and the factors of that system."""
    matrix = SLOPE.T @ scipy.sparse.diags(np.exp(MEAN @ log_k.ravel())) @ SLOPE
    factors = scipy.sparse.linalg.splu(matrix.tocsc())
    return factors.solve(source.ravel()).reshape(N, N), factors


def residual(u, source, log_k):
    return slope.adjoint(tf.exp(mean(log_k)) * slope(u)) - source


def reuse_factors(op, b, transposed):
    return op.saved.solve(b.ravel(), "T" if transposed else "N").reshape(N, N)


temperature = tfgrad2.implicit(
    solve,
    residual,
    saves=True,
    linear_solver=reuse_factors,
    compute_dtype="float64",
    in_axes=(0, None),  # Each example has a source of its own, and all share the plate.
    export_name="examples.plate.temperature",
)

y, x = (np.mgrid[:N, :N] + 0.5) / N
truth = np.exp(-30 * ((x - 0.3) ** 2 + (y - 0.35) ** 2)) - np.exp(-30 * ((x - 0.7) ** 2 + (y - 0.7) ** 2))
sources = np.random.RandomState(0).normal(0, 300, (3, N, N)).astype(np.float32)
measured = temperature(sources, truth.astype(np.float32)).numpy()


def train():
    source = tf.keras.Input((N, N))
    model = tf.keras.Model(source, OpLayer(temperature, weights={"log_k": np.zeros((N, N))})(source))
    model.compile(tf.keras.optimizers.Adam(0.1), "mse")
    model.fit(sources, measured, epochs=80, shuffle=False, verbose=0)
    (estimate,) = model.get_weights()
    error = np.linalg.norm(estimate - truth) / np.linalg.norm(truth)
    print(f"relative error of log k: {error:.1%}")
    assert error < 0.1

    picture = np.clip(np.hstack([truth, estimate]) / 2 + 0.5, 0, 1).repeat(16, 0).repeat(16, 1)
    png = tf.image.encode_png((255 * picture[..., None]).astype(np.uint8))
    tf.io.write_file("coefficient_field.png", png)
    model.save("plate.h5")


def load_and_differentiate_twice(path):
    model = tf.keras.models.load_model(path, compile=False)  # It finds the op by its export_name.
    (log_k,), direction = model.trainable_weights, truth.astype(np.float32)

    def loss_gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(sources) - measured) ** 2)
        return tape.gradient(loss, log_k)

    with tf.GradientTape() as outer:
        along = tf.reduce_sum(loss_gradient() * direction)
    product = outer.gradient(along, log_k).numpy()

    log_k.assign_add(0.01 * direction)
    after = loss_gradient()
    log_k.assign_sub(0.02 * direction)
    error = np.linalg.norm((after - loss_gradient()) / 0.02 - product) / np.linalg.norm(product)
    print(f"the Hessian-vector product differs from differences by {error:.0e}")
    assert error < 1e-2


if __name__ == "__main__":
    if sys.argv[1:]:
        load_and_differentiate_twice(sys.argv[1])
    else:
        train()
        subprocess.run([sys.executable, __file__, "plate.h5"], check=True)
