"""Functions that workers import. This module must not import TensorFlow."""

import numpy as np


def mix(x):
    return np.sin(np.cumsum(x, axis=-1))
