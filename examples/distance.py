"""An op with three inputs and two outputs. Adagrad learns the offset of a range finder, which is 23."""

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # Only TF 1.15 needs this line.


def measure_grad(op, d_reading, d_direction):
    """One dy per output comes in, zeros for an unused one. One gradient per input goes out."""
    start, end, _ = op.inputs
    direction = op.outputs[1]
    length = np.linalg.norm(end - start, axis=-1, keepdims=True)
    sideways = d_direction - direction * np.sum(d_direction * direction, axis=-1, keepdims=True)
    d_end = d_reading[..., None] * direction + sideways / length
    # The signature broadcasts the offset over the batch, so tfgrad2 sums its gradient.
    return -d_end, d_end, d_reading


@tfgrad2.with_gradient(grad=measure_grad, shape="(d),(d),()->(),(d)")
def measure(start, end, offset):
    """The distance from start to end plus an offset, and the direction."""
    length = np.linalg.norm(end - start, axis=-1)
    return length + offset, (end - start) / length[..., None]


starts, ends = np.random.RandomState(0).uniform(-10, 10, (2, 32, 3))
readings = np.linalg.norm(ends - starts, axis=1) + 23
tfgrad2.testing.check_gradient(measure, starts[:2], ends[:2], np.float64(1.0))

offset = tf.Variable(0.0, dtype=tf.float64)
optimizer = tf.compat.v1.train.AdagradOptimizer(10.0)
for _ in range(50):
    with tf.GradientTape() as tape:
        predicted, _ = measure(starts, ends, offset)
        loss = tf.reduce_mean((predicted - readings) ** 2)
    optimizer.apply_gradients([(tape.gradient(loss, offset), offset)])

print(f"learned offset: {offset.numpy():.4f}")
assert abs(offset.numpy() - 23) < 1e-3
