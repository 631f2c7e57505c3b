"""Guided backpropagation on whole models, against the same models with gradients written by hand."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.overrides.support import tape_gradient, traced
from tests.support import TF

pytestmark = [pytest.mark.slow, pytest.mark.skipif(TF < (2, 9), reason="Keras lacks some of these models")]

layers = tf.keras.layers


def gelu_slope(x):
    return (1 + tf.math.erf(x / 2**0.5)) / 2 + x * tf.exp(-(x**2) / 2) / (2 * np.pi) ** 0.5


SLOPES = {
    "relu": lambda x: tf.cast(x > 0, x.dtype),
    "relu6": lambda x: tf.cast((x > 0) & (x < 6), x.dtype),
    "silu": lambda x: tf.sigmoid(x) * (1 + x * (1 - tf.sigmoid(x))),
    "hard_silu": lambda x: tf.where(tf.abs(x) < 3, (2 * x + 3) / 6, tf.cast(x > 0, x.dtype)),
    "gelu": gelu_slope,
}


def by_hand(function, slope):
    return tf.custom_gradient(lambda x: (function(x), lambda dy: tf.nn.relu(dy) * slope(x)))


def guide_by_hand(model):
    for layer in model.layers:
        name = getattr(getattr(layer, "activation", None), "__name__", "").replace("swish", "silu")
        if isinstance(layer, layers.ReLU):
            layer.call = by_hand(layer.call, SLOPES["relu" if layer.max_value is None else "relu6"])
        elif name in SLOPES:
            layer.activation = by_hand(layer.activation, SLOPES[name])


def application(name):
    make = getattr(tf.keras.applications, name)
    model = make(weights=None, input_shape=(32, 32, 3), classes=3, classifier_activation=None)
    images = 255 * tf.random.uniform((16, 32, 32, 3))
    for layer in model.layers:  # With the initial statistics, the gradients of random weights vanish.
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    return model, images[:1]


def transformer():
    given = x = tf.keras.Input((5, 8))
    for _ in range(2):
        x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 4)(x, x)]))
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dense(8)(layers.Dense(16, "gelu")(x))]))
    return tf.keras.Model(given, layers.Dense(3)(layers.Flatten()(x))), tf.random.normal((1, 5, 8))


def check(model, x, ops, wraps):
    def saliency(x):
        return tape_gradient(lambda x: model(x, training=False)[:, 0], x)

    plain = saliency(x)
    found = [tfgrad2.guided_backprop(ops, strict=True)(wrap(saliency))(x) for wrap in wraps]
    guide_by_hand(model)
    expected = saliency(x).numpy()
    scale = np.abs(expected).max()
    assert 1e-6 < scale < np.inf
    assert np.abs(expected - plain).max() > scale / 10
    for gradient in found:
        np.testing.assert_allclose(gradient, expected, rtol=0, atol=1e-3 * scale)


@pytest.mark.parametrize("name", ["MobileNetV3Small", "transformer"])
def test_guided_backprop(name):
    tf.keras.utils.set_random_seed(0)
    if name == "transformer":
        check(*transformer(), ["gelu"], [lambda f: f, traced])
    else:  # Keras 2 builds its hard-swish by hand, from a ReLU layer.
        ops = ["Relu", "Relu6"] + ["hard_silu"] * hasattr(tf.keras.activations, "hard_silu")
        check(*application(name), ops, [lambda f: f])
