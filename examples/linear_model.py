"""Adam trains a linear model through NumPy, and takes the same steps as with TensorFlow's own ops."""

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # Only TF 1.15 needs this line.


def linear_grad(op, dy):
    x, w, _ = op.inputs
    return np.outer(dy, w), x.T @ dy, dy.sum()


# The weights are inputs of the op: that is how they get a gradient.
@tfgrad2.with_gradient(grad=linear_grad, shape="(n,k),(k),()->(n)")
def numpy_linear(x, w, b):
    return x @ w + b


def native_linear(x, w, b):
    return tf.linalg.matvec(x, w) + b


features = np.random.RandomState(0).normal(size=(64, 2)).astype(np.float32)
targets = 2 * features[:, 0] - 3 * features[:, 1] + 0.5


def train(linear):
    """The parameters after each step."""
    w, b = tf.Variable([0.0, 0.0]), tf.Variable(0.0)
    optimizer = tf.keras.optimizers.Adam(0.1)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((linear(features, w, b) - targets) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, [w, b]), [w, b]))

    history = []
    for _ in range(200):
        step()
        history.append([*w.numpy(), b.numpy()])
    return np.array(history)


through_numpy, native = train(numpy_linear), train(native_linear)
print("w and b:", through_numpy[-1].round(3))
print("largest difference from the native model at any step:", abs(through_numpy - native).max())
np.testing.assert_allclose(through_numpy, native, atol=1e-5)
np.testing.assert_allclose(through_numpy[-1], [2.0, -3.0, 0.5], atol=1e-3)
