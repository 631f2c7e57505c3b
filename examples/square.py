"""A NumPy square whose gradient is 20x, where the true one is 2x, so you can see whose gradient is used."""

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # Only TF 1.15 needs this line.

square = tfgrad2.with_gradient(np.square, lambda op, dy: 20 * op.inputs[0] * dy)


def gradient(function):
    x = tf.constant([1.0, 2.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


results = {
    "eager tape": gradient(square).numpy(),
    "tape in tf.function": tf.function(gradient)(square).numpy(),
    "tape over tf.function": gradient(tf.function(square)).numpy(),
}

with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    x = tf.constant([1.0, 2.0])
    results["TF1 graph"] = session.run(tf.gradients(square(x), x)[0])

for mode, dx in results.items():
    print(f"{mode:22} gradient at [1, 2]: {dx}")
    assert dx.tolist() == [20.0, 40.0]
