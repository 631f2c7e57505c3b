"""Ops on `keras.Input`, directly and as layers."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.keras import ops
from tests.keras.support import X, is_keras_3, model_of, observe
from tests.support import TF, assert_close, raises
from tfgrad2.keras import GradientReversal, OpLayer, StraightThrough


class Power:
    def __init__(self, n):
        self.n = n

    @tfgrad2.with_gradient(grad=lambda op, dy: op.instance.n * op.inputs[0] ** (op.instance.n - 1) * dy)
    def apply(self, x):
        return x**self.n


CASES = {
    "direct": (lambda x: ops.cube(x), [1, 8], [3, 12]),
    "layer": (lambda x: OpLayer(ops.cube)(x), [1, 8], [3, 12]),
    "after a raw op": (lambda x: ops.cube(x * 2), [8, 64], [24, 96]),
    "tf_fn": (lambda x: ops.fivefold(x), [1, 4], [5, 5]),
    "method": (lambda x: Power(3).apply(x), [1, 8], [3, 12]),
    "one tensor twice": (lambda x: ops.affine(x, x), [1, 4], [2, 4]),
    "beside a raw op": (lambda x: ops.affine(x, x * 2), [2, 8], [4, 8]),
    "constants": (lambda x: ops.affine(2.0, x, [1.0, 2.0]), [3, 6], [2, 2]),
    "constant tensor": (lambda x: ops.affine(x, tf.constant([2.0, 3.0])), [2, 6], [2, 3]),
    "keyword": (lambda x: ops.affine(x, 1.0, powers=(1, 2)), [2, 6], [3, 5]),
    "list of inputs": (lambda x: OpLayer(ops.affine)([x, x]), [1, 4], [2, 4]),
    "several inputs": (lambda x: OpLayer(ops.affine)(x, x), [1, 4], [2, 4]),
    "partial": (lambda x: OpLayer(functools.partial(ops.affine, powers=(2,)), {"w": 2})(x), [2, 8], [4, 8]),
    "plain function": (lambda x: OpLayer(lambda v: ops.cube(v) + 1)(x), [2, 9], [3, 12]),
    "reversal": (lambda x: GradientReversal(0.5)(x), [1, 2], [-0.5, -0.5]),
    "straight through": (lambda x: StraightThrough(tf.sign, clip=1.5)(x), [1, 1], [1, 0]),
    "reverse_gradient": (lambda x: tfgrad2.reverse_gradient(x), [1, 2], [-1, -1]),
    "scale_gradient": (lambda x: tfgrad2.scale_gradient(x=x, scale=[2.0, 3.0]), [1, 2], [2, 3]),
    "clip_gradient": (lambda x: tfgrad2.clip_gradient(x, 0.25), [1, 2], [0.25, 0.25]),
    "straight_through": (lambda x: tfgrad2.straight_through(tf.sign)(x), [1, 1], [1, 1]),
}


@pytest.mark.parametrize("case", CASES)
def test_model_has_the_shape_value_and_gradient_of_the_op(keras, mode, case):
    function, value, gradient = CASES[case]
    model = model_of(keras, function)
    assert model.output_shape == (None, 2)
    y, dx = observe(model)
    assert_close(y, [value])
    assert_close(dx, [gradient])


def test_nested_inputs_and_several_outputs(keras, mode):
    a, b = keras.Input((2,)), keras.Input((2,))
    total, index = ops.total({"b": (b, np.float32([1, 10])), "a": a}, 2.0)
    assert [tf.as_dtype(t.dtype) for t in (total, index)] == [tf.float32, tf.int64]
    model = keras.Model([a, b], [total, index])
    assert [np.ravel(v).tolist() for v in model.predict_on_batch([X, X + 1])] == [[124], [1]]
    assert_close(observe(lambda x: model([x, x + 1])[0])[1], [[6, 100]])


def test_dict_of_outputs(keras):
    both = tfgrad2.with_gradient(
        lambda x: {"same": x, "twice": 2 * x},
        lambda op, dy: dy["same"] + 2 * dy["twice"],
        dtype={"same": np.float32, "twice": np.float32},
    )
    y, dx = observe(model_of(keras, lambda x: both(x)["twice"]))
    assert_close(y, [[2, 4]])
    assert_close(dx, [[2, 2]])


def test_direct_call_keeps_float64(keras, mode):
    x = keras.Input((2,), dtype="float64")
    model = keras.Model(x, ops.cube(x))
    assert_close(observe(model, np.array([[1 + 1e-12, 2]]))[0], [[1 + 3e-12, 8]], rtol=1e-14)


def test_arguments_are_captured_at_the_call(keras):
    w = np.float32([2, 3])
    model = model_of(keras, lambda x: ops.affine(x, w))
    w[:] = 0
    assert_close(observe(model)[0], [[2, 6]])


@pytest.mark.parametrize("make", [GradientReversal, lambda s: lambda x: tfgrad2.reverse_gradient(x, s)])
def test_variable_scale_is_followed_and_not_trained(keras, mode, make):
    scale = keras.Variable(1.0) if is_keras_3(keras) else tf.compat.v2.Variable(1.0)
    model = model_of(keras, make(scale))
    assert not model.trainable_weights
    model.set_weights([np.array(2.0)])
    assert_close(observe(model)[1], [[-2, -2]])
    if mode == "eager":
        scale.assign(3.0)
        assert_close(observe(model)[1], [[-3, -3]])


def test_op_in_a_lambda_is_an_ordinary_call(keras, mode):
    model = model_of(keras, keras.layers.Lambda(lambda x: ops.cube(x)))
    assert len(model.layers) == 2
    assert_close(observe(model)[1], [[3, 12]])


@pytest.mark.skipif(is_keras_3(tf.keras), reason="Keras 3 has no TF1 mode")
def test_tf1_call_with_a_tensor_from_outside_the_model_stays_a_plain_op():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, outside = tf.keras.Input((2,)), tf.compat.v1.placeholder_with_default([2.0, 3.0], (2,))
        y = ops.affine(x, outside)
        found = session.run(tf.gradients(y, [x, outside]), {x: X})
        assert [gradient.tolist() for gradient in found] == [[[2, 3]], [1, 2]]
        if TF < (2, 2):  # Keras cannot copy an op that takes a list of tensors.
            with raises(ValueError, "affine"):
                observe(tf.keras.Model(x, y))
        else:
            assert_close(observe(tf.keras.Model(x, y))[1], [[2, 3]])


def test_names_keep_clear_of_the_layers_of_keras(keras):
    keras.backend.clear_session()
    add = tfgrad2.with_gradient(np.add, lambda op, dy: (dy, dy))
    model = model_of(keras, lambda x: add(add(keras.layers.Add()([x, x]), x), x))
    assert [layer.name for layer in model.layers[1:]] == ["add", "op_add", "op_add_1"]


def test_sequential_and_time_distributed():
    layer = tf.keras.layers.TimeDistributed(OpLayer(ops.affine, {"w": [2, 3]}))
    model = tf.keras.Sequential([tf.keras.layers.InputLayer((1, 2)), layer, OpLayer(ops.cube)])
    assert model.output_shape == (None, 1, 2)
    assert_close(observe(model, X[None])[0], [[[8, 216]]])


def test_masks_pass_through_the_ready_made_layers(keras):
    def masked(x):
        x = StraightThrough(tf.round)(GradientReversal()(keras.layers.Masking()(x)))
        return keras.layers.GlobalAveragePooling1D()(x)

    assert_close(observe(model_of(keras, masked, (2, 1)), np.float32([[[4], [0]]]))[0], [[4]])


@pytest.mark.parametrize("layer", ["weights", "reversal"])
@pytest.mark.parametrize("run_mode", tfgrad2.testing.MODES)
def test_layers_in_every_mode(layer, run_mode):
    made = {"weights": lambda: OpLayer(ops.affine, {"w": -2}), "reversal": lambda: GradientReversal(2)}[layer]
    if run_mode == "graph":
        with tf.Graph().as_default():
            x = tf.constant(X)
            (dx,) = tf.gradients(made()(x), x)
            with tf.compat.v1.Session() as session:
                session.run(tf.compat.v1.global_variables_initializer())
                dx = session.run(dx)
    else:
        (dx,) = tfgrad2.testing.run(made(), X, mode=run_mode)[1]
    assert_close(dx, [[-2, -2]])


def test_unknown_rank(keras):
    op = tfgrad2.with_gradient(lambda x: x, lambda op, dy: dy, shape=tfgrad2.shapes.unknown(), name="vague")
    if is_keras_3(keras):
        with raises(tfgrad2.ContractError, "vague", "rank", "shape="):
            op(keras.Input((2,)))
    else:
        assert_close(observe(model_of(keras, op))[0], X)


@pytest.mark.parametrize(
    ("make", "fragment"),
    [
        (lambda: OpLayer(3), "OpLayer takes an op"),
        (lambda: OpLayer(ops.affine, [1.0]), "maps names to initial values"),
        (lambda: OpLayer(ops.affine, {"a/b": 1.0}), "'a/b'"),
        (lambda: OpLayer(ops.affine, {"w": "zeros"}), "needs numbers"),
        (lambda: OpLayer(ops.affine)(X, powers=(2,)), "functools.partial(op, powers=...)"),
        (lambda: GradientReversal("much"), "a number or a variable"),
        (lambda: StraightThrough(1.0), "takes a function"),
        (lambda: ops.affine(tf.keras.Input((2,)), 1.0, powers=tf.constant(1)), "holds a tensor"),
        (lambda: ops.affine(tf.keras.Input((2,)), 1.0, powers=tf.keras.Input(())), "holds a tensor"),
        (lambda: ops.affine(tf.keras.Input((2,)), np.ones(3, np.float32)), "affine"),
    ],
)
def test_bad_arguments(make, fragment):
    with raises(tfgrad2.ContractError, fragment):
        make()


@pytest.mark.skipif(not is_keras_3(tf.keras), reason="stateless_call is new in Keras 3")
def test_the_advice_for_a_forward_that_calls_a_layer_works():
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    layer.build((None, 2))
    grad = tfgrad2.tf_fn(lambda op, dy: (None, [5 * tf.ones_like(op.inputs[1][0])]))
    with raises(tfgrad2.ContractError, "even if they are passed too", "stateless_call"):
        tfgrad2.with_gradient(tfgrad2.tf_fn(lambda x, weights: layer(x)), grad)(X, layer.weights)
    op = tfgrad2.with_gradient(
        tfgrad2.tf_fn(lambda x, weights: layer.stateless_call(weights, [], x)[0]), grad
    )
    with tf.GradientTape() as tape:
        y = op(X, layer.weights)
    assert_close(y, [[3]])
    assert_close(tape.gradient(y, layer.kernel), [[5], [5]])


def test_a_layer_class_shows_its_constructors_arguments():
    assert list(OpLayer.__signature__.parameters) == ["op", "weights", "kwargs"]
    assert list(GradientReversal.__signature__.parameters) == ["scale", "kwargs"]
    assert not hasattr(GradientReversal(), "__signature__")
