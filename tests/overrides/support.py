import numpy as np
import tensorflow as tf

import tfgrad2
from tfgrad2.testing import run

X = np.array([-1.0, 2.0, 3.0], np.float32)
OWN = [0.0, 1.0, 1.0]  # The gradient of relu at X.
TRIPLED = [0.0, 3.0, 3.0]


def triple(op, dy):
    return 3 * op.default_gradient(dy)


def tripling():
    return tfgrad2.override_gradients({"Relu": triple})


def under(rules, function, **options):
    return tfgrad2.override_gradients(rules, **options)(function)


def gradient(function, x=X, mode="eager", dy=None):
    (dx,) = run(function, x, mode=mode, dy=dy)[1]
    return None if dx is None else dx.tolist()


def tape_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def traced(function):
    return tf.function(function, autograph=False)


def relu(x):
    return tf.nn.relu(x)
