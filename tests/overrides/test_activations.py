"""Keys that are activations of several ops, and `guided_backprop` on them."""

import math

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.overrides.support import gradient, tape_gradient, traced, triple, under
from tests.overrides.test_extent import recomputed
from tests.support import TF, raises
from tfgrad2.overrides._tf import patches
from tfgrad2.testing import list_ops, run

pytestmark = pytest.mark.usefixtures("control_flow_v2")

X = np.float32([[-2.0, -0.5, 1.0, 2.0]])
DY = np.float32([[1.0, -1.0, 2.0, -2.0]])
SIGMOID = 1 / (1 + np.exp(-X))
SLOPES = {
    "silu": SIGMOID * (1 + X * (1 - SIGMOID)),
    "gelu": (1 + np.vectorize(math.erf)(X / 2**0.5)) / 2 + X * np.exp(-(X**2) / 2) / (2 * np.pi) ** 0.5,
    "hard_silu": (2 * X + 3) / 6,
}
CURVATURE = SIGMOID * (1 - SIGMOID) * (2 + X * (1 - 2 * SIGMOID))  # Of silu.


defun_swish = pytest.mark.skipif(TF == (2, 0), reason="swish is a Defun, which fails in eager code")


def silu(x):
    return tf.compat.v2.nn.swish(x)


def activation(name):
    found = silu if name == "silu" else getattr(tf.keras.activations, name, None)
    return found or pytest.skip(f"This Keras has no {name}")


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@defun_swish
@pytest.mark.parametrize("name", SLOPES)
def test_rule_sees_one_op(overridden, mode, name):
    function, seen = activation(name), set()

    def rule(op, dy):
        seen.add((op.type, op.instance, len(op.inputs), len(op.outputs)))
        return 3 * op.default_gradient(dy) + op.inputs[0] + 10 * op.outputs[0]

    inside = dict.fromkeys(["Mul", "Sigmoid", "Relu6"], lambda op, dy: pytest.fail("it is inside"))
    y, (dx,) = overridden({name: rule, **inside}, lambda x: function(x), X, dy=DY)
    assert y.tolist() == run(lambda x: function(x), X, mode=mode)[0].tolist()
    close(dx, 3 * SLOPES[name] * DY + X + 10 * y)
    assert seen == {(name, None, 1, 1)}


@pytest.mark.parametrize("key, name", [("silu", "swish"), ("gelu", "gelu"), ("hard_swish", "hard_silu")])
def test_every_form(keras, key, name):
    if not hasattr(keras.activations, name):
        pytest.skip(f"This Keras has no {name}")
    dense = keras.layers.Dense(4, name, kernel_initializer="identity")
    forms = [keras.layers.Activation(name), dense, getattr(keras.activations, name)]
    forms += [getattr(module, name, None) for module in (tf.nn, getattr(keras, "ops", None))]
    for form in filter(None, forms):
        forms = [form]
        if TF >= (2, 4):
            given = keras.Input((4,))
            # Keras 3 takes no Input in these two.
            refusing = [getattr(tf.nn, name, None), getattr(keras.activations, "hard_silu", None)]
            forms += [] if hasattr(keras, "ops") and form in refusing else [keras.Model(given, form(given))]
        for function in forms:
            assert gradient(under({key: "Identity"}, function, strict=True), X, dy=DY) == DY.tolist()


def test_arguments_hold_and_can_be_read():
    gelu = activation("gelu")
    scoped = under({"gelu": lambda op, dy: op.default_gradient(dy) * (1 + op.get_attr("approximate"))}, gelu)
    close(gradient(scoped, X), SLOPES["gelu"])
    plain = gradient(lambda x: gelu(x, approximate=True), X)
    close(gradient(lambda x: scoped(x, approximate=True), X), 2 * np.array(plain))


@pytest.mark.skipif(TF < (2, 9), reason="swish has no beta")
def test_beta_keeps_its_gradient(overridden):
    plain = run(tf.nn.silu, X, 2.0, mode="graph")[1]
    dx, dbeta = overridden({"silu": triple}, lambda x, beta: tf.nn.silu(x, beta), X, 2.0)[1]
    close(dx, 3 * plain[0])
    if plain[1] is None:  # As in TensorFlow 2.10, whose swish gives beta no gradient.
        assert dbeta is None
    else:
        close(dbeta, plain[1])


def test_second_derivative(mode):
    def slope(x):
        return tape_gradient(under({"silu": triple}, silu), x)

    close(gradient(slope, X, mode), 3 * CURVATURE)


BODIES = {
    "cond": lambda x: tf.cond(x[0, 0] < 0, lambda: silu(x), lambda: x),
    "loop": lambda x: tf.while_loop(lambda i, y: i < 1, lambda i, y: (i + 1, silu(y)), (0, x))[1],
    "function": traced(silu),
    "vectorized": lambda x: tf.transpose(tf.vectorized_map(silu, tf.transpose(x))),
    "recomputed": lambda x: recomputed(silu, x),
}


@pytest.mark.parametrize("body", BODIES)
def test_inside_control_flow(mode, body):
    close(gradient(under({"silu": triple}, BODIES[body]), X, mode), 3 * SLOPES["silu"])


def test_jacobian_and_a_variable_as_the_input():
    x = tf.Variable(X[0])
    with tf.GradientTape() as tape, tfgrad2.override_gradients({"silu": triple}):
        y = silu(x)
    close(tape.jacobian(y, x), np.diag(3 * SLOPES["silu"][0]))


def test_function_is_untouched_afterwards_and_none_exempts():
    function = traced(silu)
    close(gradient(under({"swish": triple}, function), X), 3 * SLOPES["silu"])
    close(gradient(under({"silu": triple}, under({"silu": None}, function)), X), SLOPES["silu"])
    close(gradient(function, X), SLOPES["silu"])


@pytest.mark.skipif(TF < (2, 1), reason="TensorFlow has no forward mode")
def test_forward_mode_is_refused():
    x = tf.constant(X)
    with raises(tfgrad2.UnsupportedError, "silu", "forward mode"), tf.autodiff.ForwardAccumulator(x, x):
        under({"silu": triple}, silu)(x)


@defun_swish
def test_stored_function_is_reported():
    stored = traced(lambda x: tf.nn.relu(silu(x))).get_concrete_function(tf.constant(X))
    with pytest.warns(tfgrad2.OverrideWarning, match="silu matched no op: a concrete function"):
        under({"silu": triple, "Relu": triple}, stored)(tf.constant(X))
    with raises(tfgrad2.ContractError, "silu matched no op"):
        under({"silu": triple}, stored, strict=True)(tf.constant(X))


@pytest.mark.once
@pytest.mark.parametrize(
    "make, fragment",
    [
        (lambda: tfgrad2.override_gradients({"sillu": triple}), "Did you mean 'silu'"),
        (lambda: tfgrad2.override_gradients({"Gelu": triple}), "Did you mean 'gelu'"),
        (lambda: tfgrad2.override_gradients({"Dense": triple}), "its class, tf.keras.layers.Dense"),
        (lambda: tfgrad2.override_gradients({"relu": triple}), "Did you mean 'Relu'"),
        (lambda: tfgrad2.override_gradients({"silu": triple, "swish": None}), "two names"),
        (lambda: tfgrad2.guided_backprop(["hardswish"]), "Did you mean 'hard_swish'"),
        (lambda: under({"silu": triple}, lambda x: x * tf.sigmoid(x), strict=True)(X), "builds by hand"),
        (lambda: tfgrad2.compat.gradient_override_map({tf.keras.layers.Dense: "Identity"}), "are op types"),
    ],
)
def test_bad_keys(make, fragment):
    with raises(tfgrad2.ContractError, fragment):
        make()


def test_compat_takes_no_activation():
    with pytest.warns(tfgrad2.OverrideWarning, match="no op type"):
        scoped = tfgrad2.compat.gradient_override_map({"silu": "Identity"})(silu)
        close(gradient(scoped, X), SLOPES["silu"])


def test_rule_for_an_op_of_gelu_names_its_look_alike():
    gelu = activation("gelu")
    (absent,) = {"Erf", "Erfc"} - set(list_ops(gelu, X)[None])
    with pytest.warns(
        tfgrad2.OverrideWarning, match=f"{absent} matched no op, but the scope saw Erf.*'gelu'"
    ):
        under({absent: triple, "Mul": None}, gelu)(X)


def test_keys_by_op_type_patch_nothing_more():
    def extra():
        return [p for p in patches.FOR_ACTIVATIONS.patches + patches.FOR_LAYERS.patches if p.is_outermost]

    with tfgrad2.override_gradients({"silu": triple, tf.keras.layers.Dense: triple}):
        silu(X)
        assert extra()
    with tfgrad2.override_gradients({"Relu": triple}):
        tf.nn.relu(X)
        assert not extra()


@pytest.mark.parametrize("name", SLOPES)
class TestGuided:
    def test_covered(self, name):
        function = activation(name)
        guided, deconvolved = tfgrad2.guided_backprop([name], strict=True), tfgrad2.deconvnet(name)
        close(gradient(guided(function), X, dy=DY), SLOPES[name] * np.maximum(DY, 0))
        close(gradient(deconvolved(function), X, dy=DY), np.maximum(DY, 0))

    @pytest.mark.parametrize("wrap", [lambda f: f, traced], ids=["eager", "traced"])
    @defun_swish
    def test_missed_is_named(self, name, wrap):
        inner = activation(name)
        function = wrap(lambda x: inner(tf.nn.relu(x)))
        extent = "covers only in part, at the Relu6" if name == "hard_silu" else "does not cover"
        with pytest.warns(tfgrad2.OverrideWarning, match=f"saw {name}.*{extent}.*Add '{name}' to ops="):
            tfgrad2.guided_backprop()(function)(tf.constant(X))
        with raises(tfgrad2.ContractError, f"saw {name}"):
            tfgrad2.deconvnet(strict=True)(function)(tf.constant(X))


@pytest.mark.skipif(TF < (2, 1), reason="swish is a Defun, which a stored function refuses")
@pytest.mark.parametrize("name", SLOPES)
def test_activation_in_a_stored_function_is_named(name):
    live, x = activation(name), tf.constant(X)
    stored = traced(lambda x: live(tf.nn.relu(x))).get_concrete_function(x)
    with raises(tfgrad2.ContractError, f"a stored function computes {name}"):
        tfgrad2.guided_backprop(strict=True)(stored)(x)
    with pytest.warns(tfgrad2.OverrideWarning, match=f"{name} cannot run for some ops: a stored function"):
        under({name: triple}, lambda x: live(x) + stored(x))(x)


def test_gate_of_another_tensor_in_a_stored_function_is_no_activation():
    def gated(x):
        left, right = tf.split(tf.nn.relu(x), 2, 1)
        return left * tf.sigmoid(right) + left * tf.sigmoid(tf.reduce_mean(left))

    stored = traced(gated).get_concrete_function(tf.constant(X))
    assert tfgrad2.guided_backprop(strict=True)(stored)(tf.constant(X)).shape == (1, 2)


def test_strict_default_needs_one_of_the_two_relus():
    assert gradient(tfgrad2.guided_backprop(strict=True)(tf.nn.relu), X, dy=DY) == [[0, 0, 2, 0]]
    with raises(tfgrad2.ContractError, "silu matched no op"):
        tfgrad2.guided_backprop(["Relu", "silu"], strict=True)(tf.nn.relu)(X)
