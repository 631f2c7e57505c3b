"""Small models as TF1 repositories write them. This prints each one's loss over three steps, as JSON."""

import json
import zlib

import numpy as np
import tensorflow as tf
import tensorflow.contrib.layers as layers
import tensorflow.contrib.slim as slim
from tensorflow.contrib import rnn
from tensorflow.contrib.slim.nets import resnet_v2
from tensorflow.python.framework import function, ops
from tensorflow.python.util import nest


def rounded(x):
    with ops.name_scope("Rounded") as name:
        with tf.get_default_graph().gradient_override_map({"Round": "Identity"}):
            return tf.round(x, name=name)


def data(*shape):
    values = np.random.RandomState(0).normal(size=shape).astype(np.float32)
    return tf.placeholder_with_default(values, shape)


class GatedCell(tf.contrib.rnn.RNNCell):
    state_size = output_size = 3

    def __init__(self):  # Real cells leave out super().__init__().
        pass

    def __call__(self, x, state, scope=None):
        assert not nest.is_sequence(x) and x.get_shape()[1].value == 2
        with tf.variable_scope("gated"):
            new = tf.tanh(layers.linear(tf.concat([x, state], 1), 3))
            gate = rounded(layers.fully_connected(new, 1, tf.sigmoid))
        state = gate * new + (1 - gate) * state
        return state, state


def own_cell():
    return tf.nn.dynamic_rnn(GatedCell(), data(2, 4, 2), initial_state=data(2, 3))[0]


def stock_cells():
    cell = rnn.MultiRNNCell([rnn.BasicLSTMCell(3), rnn.DropoutWrapper(tf.nn.rnn_cell.GRUCell(2))])
    outputs, state = rnn.static_rnn(cell, tf.unstack(data(3, 2, 2)), dtype=tf.float32)
    assert isinstance(state[0], rnn.LSTMStateTuple)
    return outputs[-1]


def core_layers():
    def tower(x, reuse):
        with tf.variable_scope("tower", reuse=reuse):
            x = tf.layers.conv2d(x, 2, 3, kernel_regularizer=layers.l2_regularizer(0.1))
            x = tf.layers.batch_normalization(x, training=True)
            return tf.layers.dense(tf.layers.flatten(rounded(x)), 2, kernel_initializer=layers.xavier_initializer())

    return tower(data(2, 4, 4, 1), False) + tower(2 * data(2, 4, 4, 1), True)


def slim_layers():
    training = tf.placeholder_with_default(True, [])
    with slim.arg_scope([slim.conv2d], normalizer_fn=slim.batch_norm, weights_regularizer=slim.l2_regularizer(0.1)):
        with slim.arg_scope([slim.batch_norm], is_training=training):
            x = slim.repeat(data(2, 4, 4, 1), 2, slim.conv2d, 2, [3, 3])
            x = slim.batch_norm(x, updates_collections=None, fused=False)
    x = resnet_v2.bottleneck(x, 4, 2, 1)
    x = layers.layer_norm(slim.dropout(slim.flatten(slim.max_pool2d(x, 2)), is_training=False))
    return slim.fully_connected(x, 2, activation_fn=None)


def keras_layers():
    from tensorflow.keras.layers import Dense
    from tensorflow.python.keras import backend as K
    from tensorflow.python.keras.layers.core import Lambda

    model = tf.keras.Sequential([Dense(3, input_shape=(2,)), Lambda(rounded), Dense(1)])
    return K.tanh(model(data(4, 2)))


def margin(scores):
    return scores - np.float32(0.25)


def callback():
    tf.RegisterGradient("Margin")(lambda op, dy: tf.py_func(lambda dy: 3 * dy, [dy], tf.float32))
    scores = tf.matmul(data(2, 3), tf.get_variable("centers", [3, 2]))
    with tf.get_default_graph().gradient_override_map({"PyFunc": "Margin"}):
        return tf.py_func(margin, [scores], tf.float32)


@function.Defun(
    python_grad_func=lambda op, dy: 2 * tf.convert_to_tensor(dy), shape_func=lambda op: [op.inputs[0].shape]
)
def dense_gradient(x):
    return x


def embedding():
    return tf.gather(dense_gradient(tf.get_variable("table", [5, 2])), [1, 1, 3])


def losses(model):
    with tf.Graph().as_default(), tf.Session() as session:
        loss = tf.reduce_mean(tf.square(model() - 1)) + tf.losses.get_regularization_loss()
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            step = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
        session.run(tf.global_variables_initializer())
        for variable in tf.trainable_variables():  # By name, so that the names are tested too.
            values = np.random.RandomState(zlib.crc32(variable.name.encode())).normal(size=variable.shape.as_list())
            variable.load(values / 2)
        found = []
        for _ in range(3):
            found.append(float(session.run(loss)))
            session.run(step)
        return found


MODELS = [own_cell, stock_cells, core_layers, slim_layers, keras_layers, callback, embedding]
print(json.dumps({model.__name__: losses(model) for model in MODELS}))
