import contextlib
import sys

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.keras import ops
from tests.keras.support import trained
from tests.support import TF, assert_close
from tfgrad2.keras import GradientReversal, OpLayer, StraightThrough

EPSILON = {"float16": 2**-10, "bfloat16": 2**-7}


@contextlib.contextmanager
def policy(name):
    precision = tf.keras.mixed_precision
    choose = getattr(precision, "set_global_policy", None) or precision.experimental.set_policy
    choose(name)
    try:
        yield
    finally:
        choose("float32")


@pytest.mark.parametrize("dtype", EPSILON)
def test_training_follows_float32(dtype, monkeypatch):
    if TF < (2, 0):  # What tf.enable_v2_behavior() does for Keras; policies need it.
        monkeypatch.setattr(
            sys.modules["tensorflow.python.keras.engine.base_layer_utils"], "V2_DTYPE_BEHAVIOR", True
        )
    seen = set()

    def fwd(x, w):
        seen.add((x.dtype.name, w.dtype.name))
        return x * w

    scale = tfgrad2.with_gradient(fwd, lambda op, dy: (dy * op.inputs[1], dy * op.inputs[0]))

    def middle(x):
        x = OpLayer(scale, {"w": [1, 2]})(ops.cube(x))
        return StraightThrough(tf.identity)(GradientReversal(-1.0)(x))

    expected = trained(tf.keras, middle)
    seen.clear()
    with policy(f"mixed_{dtype}"):
        found = trained(tf.keras, middle)
    assert seen == {(dtype, dtype)}
    assert found.dtype == np.float32
    # The first kernel's gradient passes every op. It starts at 0.5, and moves with a few roundings' error.
    assert_close(found[:4] - 0.5, expected[:4] - 0.5, rtol=4 * EPSILON[dtype])
    assert_close(found[6:8] - [1, 2], expected[6:8] - [1, 2], rtol=4 * EPSILON[dtype])
