"""A network whose weights are all -1 or 1 learns to tell a disc from the ring around it.

`tf.sign` has a zero gradient. One rule lets the gradient through to the real-valued weights behind it,
with no change to the model.
"""

import contextlib

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # For TF 1.15.

rng = np.random.RandomState(0)
points = rng.uniform(-1, 1, (1024, 2)).astype(np.float32)
signs = np.where(np.hypot(*points.T) < 0.8, 1, -1).astype(np.float32)[:, None]
inputs = np.hstack([points, np.full((1024, 2), (0.2, 0.5), np.float32)])  # Two constants act as biases.


def network(weights, x):
    for weight in weights[:-1]:
        x = tf.nn.relu(x @ tf.sign(weight)) / weight.shape.as_list()[0] ** 0.5
    return x @ tf.sign(weights[-1])


def clipped_identity(op, dy):
    return dy * tf.cast(tf.abs(op.inputs[0]) <= 1, dy.dtype)


def train(scope):
    """The accuracy on points that training never saw."""
    initial = np.random.RandomState(1)
    shapes = (4, 64), (64, 64), (64, 1)
    weights = [tf.Variable(initial.uniform(-0.5, 0.5, shape), dtype=tf.float32) for shape in shapes]

    @tf.function
    def step(rate):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softplus(-signs[:768] * network(weights, inputs[:768])))
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(rate * gradient)

    with scope:
        for rate in np.linspace(1.0, 0.0, 300, dtype=np.float32):
            step(tf.constant(rate))
    return np.mean(np.sign(network(weights, inputs[768:])) == signs[768:])


stuck = train(contextlib.nullcontext())
learned = train(tfgrad2.override_gradients({"Sign": clipped_identity}))
print(f"accuracy: {stuck:.0%} with the true gradient, {learned:.0%} with the override")
assert stuck < 0.7
assert learned > 0.9
