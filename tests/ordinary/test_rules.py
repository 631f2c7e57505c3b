"""Ordinary models under rules for activations and layers."""

import logging

import pytest
import tensorflow as tf

import tfgrad2
from tests.ordinary.harness import X, check


class Square(tf.keras.layers.Layer):
    def call(self, inputs):
        return inputs * inputs


def test_a_rule_for_a_layer_logs_and_counts(mode):
    layer, seen = Square(autocast=False), []

    def rule(op, dy):
        logging.getLogger(__name__).debug("%s", op.name)
        seen.append(op.instance)
        return 3 * op.default_gradient(dy)

    check(tfgrad2.override_gradients({Square: rule})(lambda x: layer(x)), X, mode=mode, gradient=6 * X)


@pytest.mark.parametrize("scope", [tfgrad2.guided_backprop, tfgrad2.deconvnet])
def test_guiding_a_gated_model_that_has_only_relus(scope, mode):
    def program(x):
        return tf.nn.relu(x) * tf.stop_gradient(tf.sigmoid(0 * x))

    check(scope(strict=True)(program), abs(X), mode=mode, gradient=0 * X + 0.5)
