"""`check_gradient` also looks at forward mode."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import TF
from tfgrad2 import clip_gradient, tf_fn, with_gradient
from tfgrad2.testing import check_gradient

pytestmark = pytest.mark.skipif(TF < (2, 1), reason="tf.autodiff.ForwardAccumulator is new in 2.1")


def exp(jvp):
    return with_gradient(np.exp, lambda op, dy: op.outputs[0] * dy, jvp=jvp)


@pytest.mark.parametrize(
    "dtype, factor", [(np.float64, 1.001), (np.float32, 1.1), (np.float64, 0), (np.float64, np.nan)]
)
def test_a_wrong_jvp_is_rejected(mode, dtype, factor):
    x = np.linspace(-1, 1, 1000, dtype=dtype)
    check_gradient(exp(lambda op, t: op.outputs[0] * t), x)
    with pytest.raises(AssertionError, match=r"Forward mode is wrong for inputs\[0\]"):
        check_gradient(exp(lambda op, t: factor * op.outputs[0] * t), x)


def test_one_wrong_element_is_named(mode):
    op = exp(tf_fn(lambda op, t: op.outputs[0] * t * np.where(np.arange(50) == 7, 2.0, 1.0)))
    with pytest.raises(AssertionError, match=r"tangent of outputs\[7\]"):
        check_gradient(op, np.linspace(-1, 1, 50))


def test_a_jvp_that_raises_is_not_passed_over(mode):
    with pytest.raises(Exception, match="tangent of the output has shape"):
        check_gradient(exp(lambda op, t: t[:1]), np.ones(3))


CLIPS = {
    "value": lambda dy: tf.clip_by_value(dy, -5, 5),
    "large value": lambda dy: tf.clip_by_value(dy, -1e4, 1e4),
    "norm": lambda dy: tf.clip_by_norm(dy, 5),
    "one term": lambda dy: (dy + tf.clip_by_value(dy, -5, 5)) / 2,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", CLIPS)
def test_a_transposed_grad_that_clips_only_a_large_dy_is_rejected(kind, dtype):
    op = with_gradient(tf_fn(tf.identity), tf_fn(lambda op, dy: CLIPS[kind](dy)))
    with pytest.raises(AssertionError, match=r"not linear in dy(.|\n)*jvp="):
        check_gradient(lambda x: tf.sin(op(x)), np.array([0.5, 2.0], dtype))


def test_a_clip_that_forward_mode_does_not_transpose_passes():
    x, same = np.array([0.5, 2.0]), with_gradient(tf_fn(tf.identity), tf_fn(lambda op, dy: dy))
    check_gradient(lambda x: same(clip_gradient(x, 5.0)), x)
    grad = tf_fn(lambda op, dy: CLIPS["value"](dy))
    check_gradient(with_gradient(tf_fn(tf.identity), grad, jvp=tf_fn(lambda op, t: t)), x)
