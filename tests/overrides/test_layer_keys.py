"""Keys that are layer classes, `within=` by class, `list_ops`, and what a rule's exception says."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.overrides.support import gradient, tape_gradient, traced, triple, under
from tests.support import raises
from tfgrad2._tf.autograph import unconverted
from tfgrad2.testing import list_ops, run

pytestmark = pytest.mark.usefixtures("control_flow_v2")

X = np.float32([[1.0, 2.0]])
Layer, Dense = tf.keras.layers.Layer, tf.keras.layers.Dense


class Apply(Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    @unconverted
    def call(self, inputs):
        return self.function(inputs)


class Subclass(Apply):
    pass


def ones(keras, activation=None, name=None, units=2):
    layer = keras.layers.Dense(units, activation, use_bias=False, kernel_initializer="ones", name=name)
    layer.build((None, 2))
    return layer


def variable(weight):
    return weight if isinstance(weight, tf.Variable) else weight.value


def test_rule_sees_the_layer(overridden):
    layer, seen = Subclass(tf.square), set()

    def rule(op, dy):
        seen.add((op.type, op.name, op.layer, op.instance is layer))
        return op.default_gradient(dy) + 10 * op.inputs[0] + 100 * op.outputs[0]

    y, (dx,) = overridden({Apply: rule}, lambda x: layer(x), X)
    assert (y.tolist(), dx.tolist()) == ([[1, 4]], [[112, 424]])
    assert seen == {("Subclass", layer.name, layer.name, True)}


@pytest.mark.parametrize("how", ["eager", "tape_in_function", "tape_over_function"])
def test_weights_keep_their_gradient(keras, how):
    first, second = ones(keras), ones(keras)
    weights = [variable(first.kernel), variable(second.kernel)]
    forward = under({keras.layers.Dense: triple}, lambda x: second(first(x)))
    forward = traced(forward) if how == "tape_over_function" else forward

    def step(x):
        with tf.GradientTape() as tape:
            y = forward(x)
        return tape.gradient(y, weights)

    found = (traced(step) if how == "tape_in_function" else step)(tf.constant(X))
    assert [g.numpy().tolist() for g in found] == [[[6, 6], [12, 12]], [[3, 3], [3, 3]]]


@pytest.mark.parametrize("resource", [False, True])
def test_weights_in_a_tf1_graph(resource):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, weight = tf.constant(X), tf.compat.v1.Variable(2.0, use_resource=resource)
        y = under({Apply: triple}, Apply(lambda x: weight * x))(x)
        session.run(weight.initializer)
        dx, dweight = session.run(tf.gradients(y, [x, weight]))
    assert (dx.tolist(), dweight) == ([[6, 6]], 3)


def test_model_that_is_built_in_a_tf1_graph_does_not_take_the_rule_for_a_layer():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        layers = [Apply(tf.square), Apply(tf.negative)]  # Keras 2 gives a layer its TF1 form as it is made.
        x = tf.constant(X)
        with tfgrad2.override_gradients({Apply: triple}):
            given = tf.keras.Input((2,))
            model = tf.keras.Model(given, layers[1](layers[0](given)))
            y = model(x)
        assert model.layers[1:] == layers
        assert session.run(tf.gradients(y, x))[0].tolist() == [[-18, -36]]


USES = {
    "op": lambda x, w: x * w,
    "function": traced(lambda x, w: x * w),
    "custom_gradient": lambda x, w: x * tfgrad2.scale_gradient(w, 1.0),
    "nested": lambda x, w: under({Apply: None}, Apply(lambda x: x * w))(x),
}


@pytest.mark.parametrize("use", USES)
def test_tensor_that_the_layer_closes_over_keeps_its_gradient(mode, use):
    def program(x, w):
        w = w * x  # What the layer reads from outside may come from its input.
        return under({Apply: triple}, Apply(lambda x: USES[use](x, w)))(x)

    dx, dw = run(program, X, 5.0, mode=mode)[1]
    assert (dx.tolist(), dw) == ((20 * X).tolist(), 5)


def test_watched_weight_that_is_not_trainable():
    layer = Apply(lambda x: tf.raw_ops.Mul(x=x, y=weight))
    weight = variable(layer.add_weight(name="w", shape=(), initializer="ones", trainable=False))
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch([x, weight])
        y = under({Apply: triple}, layer)(x)
    assert tape.gradient(y, weight).numpy() == 3


def test_loss_that_the_layer_leaves_behind_keeps_its_gradient(mode):
    def program(x):
        left = []
        return under({Apply: triple}, Apply(lambda x: left.append(10 * x) or 2 * x))(x) + left[-1]

    assert gradient(program, X, mode) == [[16, 16]]


def test_several_inputs_and_outputs(mode):
    layer = Apply(lambda xs: [xs[0] + 10 * xs[1], tf.argmax(xs[0], 1), 7 * xs[0]])

    def rule(op, dy, of_index, unused):
        assert of_index is None
        first, second = op.default_gradient(dy, None, unused)
        return 2 * first, 3 * second

    assert gradient(under({Apply: rule}, lambda x: layer([x, x])[0]), X, mode) == [[32, 32]]


def test_keywords_are_inputs_in_the_order_of_the_signature(mode):
    class Weighted(Layer):
        @unconverted
        def call(self, inputs, value=None, key=None):
            return inputs + 10 * value + 100 * key

    layer, only_value = Weighted(), lambda op, dy: (None, op.default_gradient(dy)[1], None)
    scoped = under({Weighted: only_value}, lambda x: layer(x, key=2 * x, value=3 * x))
    assert gradient(scoped, X, mode) == [[30, 30]]


def test_layer_runs_once_so_its_gradient_has_the_same_dropout(mode):
    layer = Apply(lambda x: tf.nn.dropout(x, rate=0.5))
    y, (dx,) = run(under({Apply: triple}, layer), np.ones((1, 64), np.float32), mode=mode)
    assert dx.tolist() == (3 * y).tolist()


def test_second_derivative(mode):
    def slope(x, w):
        return tape_gradient(under({Apply: triple}, Apply(lambda x: w * x**3)), x)

    dx, dw = run(slope, X, 2.0, mode=mode)[1]
    assert (dx.tolist(), dw) == ([[36, 72]], 45)


@pytest.mark.parametrize("body", ["cond", "loop", "function"])
def test_inside_control_flow(mode, body):
    layer = Apply(tf.square)
    function = {
        "cond": lambda x: tf.cond(x[0, 0] > 0, lambda: layer(x), lambda: x),
        "loop": lambda x: tf.while_loop(lambda i, y: i < 1, lambda i, y: (i + 1, layer(y)), (0, x))[1],
        "function": traced(lambda x: layer(x)),
    }[body]
    assert gradient(under({Apply: triple}, function), X, mode) == [[6, 12]]


def test_vectorized_map_is_refused(mode):
    layer = Apply(tf.square)
    with raises(tfgrad2.UnsupportedError, "tf.vectorized_map"):
        gradient(under({Apply: triple}, lambda x: tf.vectorized_map(lambda row: layer(row), x)), X.T, mode)


def test_nearest_class_and_inner_scope_win_and_rules_inside_still_run():
    layer, ten = Subclass(tf.nn.relu), lambda op, dy: 10 * op.default_gradient(dy)
    assert gradient(under({Subclass: ten, Apply: triple}, layer, strict=True), X) == [[10, 10]]
    assert gradient(under({Subclass: ten}, under({Apply: triple}, layer), strict=True), X) == [[3, 3]]
    assert gradient(under({Apply: ten, "Relu": triple}, layer, strict=True), X) == [[30, 30]]


def test_class_is_not_taken_for_the_op_type_of_its_name():
    layer = tf.keras.layers.Softmax()
    scope = pickle.loads(pickle.dumps(tfgrad2.override_gradients({type(layer): "Identity"}, strict=True)))
    assert gradient(scope(lambda x: layer(x) + 0 * tf.nn.softmax(x)), X) == [[1, 1]]
    with raises(tfgrad2.ContractError, "the layer class Softmax matched no op"):
        scope(tf.nn.softmax)(X)


def test_mask_passes_through(keras):
    layers = [keras.layers.Masking(), ones(keras), keras.layers.GlobalAveragePooling1D()]
    model, x = keras.Sequential([keras.Input((2, 2)), *layers]), np.float32([[[1, 2], [0, 0]]])
    y, (dx,) = run(under({keras.layers.Dense: triple}, model), x, mode="eager")
    assert (y.tolist(), dx.tolist()) == ([[3, 3]], [[[6, 6], [0, 0]]])


@pytest.mark.slow
def test_fit_through_a_cross_entropy(keras):
    def steps(rules):
        first, head = ones(keras, tf.compat.v2.nn.swish), ones(keras, "softmax")
        head.set_weights([np.float32([[9, 0], [0, 1]])])  # A loss of 23, past the clip of probabilities.
        model = keras.Sequential([keras.Input((2,)), first, head])
        model.compile(keras.optimizers.SGD(0.01), "categorical_crossentropy")
        before = model.get_weights()
        history = under(rules, model.fit)(X, np.float32([[0, 1]]), verbose=0).history
        return [history["loss"][0], *(old - new for old, new in zip(before, model.get_weights()))]

    loss, first, head = steps({"silu": None})
    for found, expected in zip(steps({keras.layers.Dense: triple, "silu": triple}), (loss, 9 * first, head)):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_within_a_class(mode):
    plain, chosen = Apply(tf.nn.relu), Subclass(tf.nn.relu)
    scoped = under({"Relu": triple}, lambda x: 10 * plain(x) + chosen(x), within=Subclass)
    assert gradient(scoped, X, mode) == [[13, 13]]


def test_class_key_within_one_layer():
    plain, chosen = Apply(tf.nn.relu), Apply(tf.nn.relu)
    assert gradient(under({Apply: triple}, lambda x: 10 * plain(x) + chosen(x), within=chosen), X) == [
        [13, 13]
    ]


def test_classes_that_cannot_act_are_reported():
    layer = Apply(tf.nn.relu)
    stored = traced(lambda x: layer(x)).get_concrete_function(tf.constant(X))
    with pytest.warns(tfgrad2.OverrideWarning, match="layer class Apply matched no op.*no layers"):
        under({Apply: triple, "Relu": triple}, stored)(tf.constant(X))
    with raises(tfgrad2.ContractError, "within=Apply matched no op", "no layers"):
        under({"Relu": triple}, stored, within=Apply, strict=True)(tf.constant(X))
    with raises(tfgrad2.ContractError, "different class of that name"):
        under({type("Apply", (Layer,), {}): triple}, layer, strict=True)(tf.constant(X))
    with raises(tfgrad2.ContractError, "give its class, and the layer as within="):
        tfgrad2.override_gradients({layer: triple})


@pytest.mark.parametrize("wrap", [lambda f: f, traced], ids=["eager", "traced"])
def test_list_ops(keras, wrap):
    first, second = ones(keras, "relu", "first"), ones(keras, tf.compat.v2.nn.swish, "second")
    found = list_ops(wrap(lambda x: tf.exp(second(first(x)))), X)
    assert list(found) == ["first", "second", None]
    assert found["first"] == ("MatMul", "Relu")
    assert set(found["second"]) - {"Cast"} == {"MatMul", "silu", "Sigmoid", "Mul"}
    assert str(found).splitlines()[:2] == ["layer   class  op types", "first   Dense  MatMul, Relu"]


@pytest.mark.parametrize(
    "kind, fail",
    [
        (ZeroDivisionError, lambda: 1 / 0),
        (KeyError, lambda: {}["key"]),
        ((ValueError, tf.errors.InvalidArgumentError), lambda: tf.ones(2) + tf.ones(3)),
    ],
)
def test_exception_keeps_its_type_and_names_the_place(mode, kind, fail):
    layer = Apply(tf.nn.relu)

    def broken(op, dy):
        return fail()

    with pytest.raises(kind) as caught:
        gradient(under({"Relu": broken}, lambda x: layer(x)), X, mode)
    text = " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert f"rule 'broken' for Relu (in layer {layer.name!r})" in text
