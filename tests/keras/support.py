import numpy as np
import tensorflow as tf

X = np.array([[1.0, 2.0]], np.float32)
DATA = np.linspace(-1, 1, 16, dtype=np.float32).reshape(8, 2)
TARGETS = DATA.sum(1, keepdims=True)


def is_keras_3(keras):
    return hasattr(keras, "Operation")


def dense(keras, units):
    """A layer with fixed initial weights."""
    kernel = keras.initializers.Constant(0.5)
    return keras.layers.Dense(units, kernel_initializer=kernel, bias_initializer="zeros")


def model_of(keras, function, shape=(2,)):
    x = keras.Input(shape)
    return keras.Model(x, function(x))


def trained(keras, middle, **options):
    """The weights of Dense, `middle`, Dense after two epochs."""
    widen = keras.layers.Activation("linear", dtype="float32")  # For the loss, under mixed precision.
    model = model_of(keras, lambda x: widen(dense(keras, 1)(middle(dense(keras, 2)(x)))))
    model.compile("sgd", "mse", **options)
    model.fit(DATA, TARGETS, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return np.concatenate([w.ravel() for w in model.get_weights()])


def observe(model, x=X):
    """The output of a model or a layer, and the gradient of its sum, with or without eager execution."""
    x = tf.constant(x)
    if not tf.executing_eagerly():
        y = model(x)
        return tf.compat.v1.keras.backend.get_session().run([y, tf.gradients(y, x)[0]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    return y.numpy(), tape.gradient(y, x).numpy()
