"""The harness fails on each thing that it is there to notice."""

import warnings

import pytest
import tensorflow as tf

from tests.ordinary.harness import X, check

pytestmark = pytest.mark.once


def test_a_wrong_gradient(mode):
    with pytest.raises(AssertionError, match="Not equal"):
        check(tf.square, X, mode=mode, gradient=lambda step: (2.001 if step == 2 else 2) * X)


def test_a_wrong_value():
    with pytest.raises(AssertionError, match="Not equal"):
        check(tf.square, X, mode="eager", gradient=2 * X, value=X)


@pytest.mark.parametrize("warn", [warnings.warn, tf.get_logger().warning], ids=["warnings", "log"])
def test_a_warning(warn):
    def program(x):
        warn("Look out.")
        return x * x

    with pytest.raises(AssertionError, match="Look out"):
        check(program, X, mode="eager", gradient=2 * X)


def test_a_trace_at_every_step():
    with pytest.raises(AssertionError, match="steps after the first traced"):
        check(lambda x: tf.function(tf.square)(x), X, mode="eager", gradient=2 * X, traces_itself=True)


def test_a_trace_in_the_first_eager_step():
    def square(x):
        return x * x

    with pytest.raises(AssertionError, match=r"an eager step traced .*square"):
        check(tf.function(square, autograph=False), X, mode="eager", gradient=2 * X)
