"""Unmodified Keras models, with every Keras that is installed."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.overrides.support import OWN, TRIPLED, X, gradient, tripling
from tests.support import assert_close
from tfgrad2.testing import run


def guided(x, ceiling=None):
    """The activation that people write by hand."""

    @tf.custom_gradient
    def activation(x):
        active = (x > 0) & (x < (ceiling or np.inf))
        y = tf.clip_by_value(x, 0.0, ceiling or np.inf)
        return y, lambda dy: dy * tf.cast(active & (dy > 0), dy.dtype)

    with tf.compat.v1.variable_scope("", use_resource=True):
        return activation(x)


def replaced_by_hand(keras, model, x):
    """A chain of layers, with `guided` for each ReLU."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.ReLU):
            x = guided(x, layer.max_value and float(layer.max_value))
        elif getattr(layer, "activation", None) is keras.activations.relu:
            layer.activation = None
            x = guided(layer(x))
            layer.activation = keras.activations.relu
        elif not isinstance(layer, keras.layers.InputLayer):
            x = layer(x)
    return x


def small(keras):
    layers, wide = keras.layers, {"kernel_initializer": keras.initializers.RandomNormal(stddev=1.0, seed=0)}
    first = layers.Dense(8, activation="relu", **wide)
    return keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            first,
            layers.Dense(8, **wide),
            layers.ReLU(),
            layers.Dense(8, **wide),
            layers.ReLU(6.0),
        ]
    )


def vgg16(keras):
    return keras.applications.VGG16(weights=None, include_top=False, input_shape=(32, 32, 3))


def mobilenet(keras):
    return keras.applications.MobileNet(weights=None, include_top=False, input_shape=(32, 32, 3), alpha=0.25)


def compare(keras, build, mode):
    model = None if mode == "graph" else build(keras)

    def three_ways(a, b, c):
        built = model or build(keras)
        with tfgrad2.guided_backprop():
            overridden = built(a)
        return overridden, replaced_by_hand(keras, built, b), built(c)

    image = np.random.RandomState(0).randn(1, 32, 32, 3).astype(np.float32)
    (y, _, plain_y), (found, expected, plain) = run(three_ways, image, image, image, mode=mode)
    size = np.abs(expected).max()
    assert_close(found, expected, rtol=0, atol=1e-4 * size)
    assert np.abs(plain - expected).max() > 0.1 * size > 0
    assert y.tobytes() == plain_y.tobytes()


def test_activation_argument_and_relu_layers(keras, mode):
    compare(keras, small, mode)


@pytest.mark.parametrize("build, how", [(vgg16, "tape_over_function"), (mobilenet, "eager")])
def test_applications(keras, build, how):
    def seeded(keras):
        """With its own initial weights, the gradient of a deep model can underflow."""
        model, random = build(keras), np.random.RandomState(0)
        model.set_weights(
            [
                w if w.ndim == 1 else random.normal(0, (2 / w[..., 0].size) ** 0.5, w.shape)
                for w in model.get_weights()
            ]
        )
        return model

    compare(keras, seeded, how)


def test_fit_is_overridden_in_the_scope_only(keras):
    """The unit is dead, so only a rule can move its weight."""
    dense = keras.layers.Dense(1, activation="relu", use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(0.125), "mse")

    def fit():
        model.fit(np.array([[-1.0]], np.float32), np.array([[1.0]], np.float32), verbose=0)
        return dense.get_weights()[0].item()

    assert fit() == 1.0
    with tfgrad2.override_gradients({"Relu": "Identity"}):
        assert fit() == 0.75
    assert fit() == 0.75


def test_model_built_in_a_scope_warns_and_is_not_overridden(keras):
    with pytest.warns(tfgrad2.OverrideWarning, match="not its construction"), tripling():
        x = keras.Input(())
        is_keras_3 = hasattr(keras, "ops")
        model = keras.Model(x, keras.layers.Lambda(tf.nn.relu)(x) if is_keras_3 else tf.nn.relu(x))
    for mode in "eager", "tape_in_function", "tape_over_function":
        assert gradient(tripling()(model), mode=mode) == TRIPLED
        assert gradient(model, mode=mode) == OWN


def test_scope_decorates_the_call_of_a_layer(keras):
    class Layer(keras.layers.Layer):
        @tripling()
        def call(self, x):
            return tf.nn.relu(x)

    model = keras.Sequential([keras.Input(()), Layer()])
    assert gradient(lambda x: model(x, training=True), X) == TRIPLED


def test_recurrent_layer(keras):
    """With the cell state cut off from the output, nothing reaches the weights of the candidate."""
    lstm = keras.layers.LSTM(1)
    x = tf.ones([1, 3, 1])
    lstm(x)
    with tf.GradientTape() as tape, tfgrad2.override_gradients({"Tanh": lambda op, dy: 0 * dy}):
        y = lstm(x)
    _, _, candidate, output_gate = tape.gradient(y, lstm.trainable_weights[0]).numpy()[0]
    assert candidate == 0 != output_gate
