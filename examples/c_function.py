"""A C function, called through ctypes, becomes a differentiable op. It is erf, from the C maths library."""

import ctypes
import ctypes.util
import sys

import numpy as np
import tensorflow as tf

import tfgrad2

tf.compat.v1.enable_eager_execution()  # Only TF 1.15 needs this line.

library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else ctypes.util.find_library("m"))
library.erf.argtypes = [ctypes.c_double]
library.erf.restype = ctypes.c_double


def erf_grad(op, dy):
    return 2 / np.sqrt(np.pi) * np.exp(-(op.inputs[0] ** 2)) * dy


# C takes one double at a time, so NumPy loops. tfgrad2 casts the doubles back to the input's dtype.
erf = tfgrad2.with_gradient(np.vectorize(library.erf, otypes=[float]), erf_grad, name="erf")


def gelu_and_slope(erf, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = x * (1 + erf(x / 2**0.5)) / 2
    return y, tape.gradient(y, x)


x = tf.constant([[-2.0, -0.5, 0.0], [0.5, 1.0, 2.0]])
y, slope = gelu_and_slope(erf, x)
print("GELU through C:", y.numpy().round(4).ravel())
print("its slope:     ", slope.numpy().round(4).ravel())
np.testing.assert_allclose([y, slope], gelu_and_slope(tf.math.erf, x), atol=1e-6)
