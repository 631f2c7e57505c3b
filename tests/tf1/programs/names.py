"""Uses the names of tfgrad2.tf1, and prints what each case gave, as JSON. TensorFlow is imported first."""

import json

import numpy as np
import tensorflow

tensorflow.keras.layers, hasattr(tensorflow.compat.v1.layers, "dense")  # These lazy modules now hold Keras 3.

import tfgrad2.tf1 as tf

found = {}


def case(function):
    try:
        found[function.__name__] = function()
    except Exception as error:
        found[function.__name__] = "%s: %s" % (type(error).__name__, error)


@case
def is_tensorflow():
    return tf is tensorflow


@case
def starts_in_graph_mode():
    return not tf.executing_eagerly() and tf.TensorShape([2])[0].value == 2


@case
def imports_are_attributes():
    import tfgrad2.tf1.compat.v1 as v1
    import tfgrad2.tf1.contrib.slim as slim
    from tfgrad2.tf1.contrib import framework
    from tfgrad2.tf1.contrib.framework.python.ops import add_arg_scope
    from tfgrad2.tf1.contrib.layers.python.layers import initializers, utils
    from tfgrad2.tf1.keras.layers import Dense
    from tfgrad2.tf1.train import AdamOptimizer

    return [
        slim is tf.contrib.slim,
        v1.layers.dense is tf.layers.dense,
        framework.arg_scope is slim.arg_scope and add_arg_scope is slim.add_arg_scope,
        initializers.xavier_initializer is slim.xavier_initializer and callable(utils.smart_cond),
        Dense is tf.keras.layers.Dense and AdamOptimizer is tf.train.AdamOptimizer,
    ] == [True] * 5


@case
def private_modules_are_tensorflows_own():
    from tensorflow.python.framework import ops as stock
    from tfgrad2.tf1.core.framework import graph_pb2
    from tfgrad2.tf1.python.framework import ops
    from tfgrad2.tf1.python.ops.control_flow_ops import cond

    return ops is stock and ops.Tensor is tf.Tensor and cond is tf.cond and graph_pb2.GraphDef is tf.GraphDef


@case
def star_imports_and_dir():
    names = {}
    for module in ("contrib.rnn", "contrib.framework", "keras.layers"):
        exec("from tfgrad2.tf1.%s import *" % module, names)
    return {"GRUCell", "static_rnn", "arg_scope", "nest", "Dense"} <= set(names) and {"contrib", "Session"} <= set(dir(tf))


@case
def unknown_names_are_absent():
    return not hasattr(tf, "models") and not hasattr(tf.contrib, "no_such_thing")


@case
def standalone_keras():
    import tfgrad2.tf1.standalone_keras as keras
    import tfgrad2.tf1.standalone_keras.backend as K
    from tfgrad2.tf1.standalone_keras.engine import InputSpec, Layer
    from tfgrad2.tf1.standalone_keras.engine.topology import Layer as Same
    from tfgrad2.tf1.standalone_keras.layers.core import Dense
    from tfgrad2.tf1.standalone_keras.layers.normalization import BatchNormalization
    from tfgrad2.tf1.standalone_keras.utils import np_utils

    with tf.Graph().as_default():
        model = keras.models.Sequential([Dense(1, input_shape=(1,), use_bias=False, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(lr=0.25), "mse")
        model.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
        slope = K.function([model.input], K.gradients(model.output, model.input))([np.ones((1, 1))])
    assert Layer is Same is tf.keras.layers.Layer and BatchNormalization and InputSpec
    return slope[0].tolist() == [[0.5]] and np_utils.to_categorical([1], 2).tolist() == [[0, 1]]


@case
def gone_attribute():
    tf.contrib.cudnn_rnn.CudnnLSTM


@case
def gone_module():
    import tfgrad2.tf1.contrib.cudnn_rnn.python


@case
def gone_from_import():
    from tfgrad2.tf1.contrib.layers import embed_sequence


@case
def unknown_module():
    import tfgrad2.tf1.no_such_thing


@case
def table_entries_that_are_wrong():
    import functools

    from tfgrad2._base import tf1_names, v1_imports

    def has(name):
        path = v1_imports.tf1_name(name).split(".")[2:]
        return functools.reduce(lambda owner, part: getattr(owner, part, None), path, tf) is not None

    gone = [name for name in tf1_names.GONE if tf1_names.why_missing(name)]
    return [[name for name in tf1_names.MOVED if not has(name)], list(filter(has, gone))]


@case
def moves_to_tapes():
    tf.enable_eager_execution()
    dense = tf.make_template("dense", lambda x: tf.layers.dense(x, 1), create_scope_now_=True)
    x = tf.ones([1, 2])
    with tf.GradientTape() as tape:
        y = dense(x) + dense(x)
    gradients = tape.gradient(y, sorted(dense.trainable_variables, key=lambda variable: variable.name))
    slim = tf.make_template("slim", lambda: tf.contrib.slim.linear(x, 3))
    assert np.array_equal(slim(), slim()) and len(slim.trainable_variables) == 2
    assert not np.array_equal(tf.contrib.slim.linear(x, 3, scope="a"), tf.contrib.slim.linear(x, 3, scope="a"))
    return [gradient.numpy().tolist() for gradient in gradients] == [[2.0], [[2.0], [2.0]]]


print(json.dumps(found))
