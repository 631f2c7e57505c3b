"""What the guide says in words, beside its tables."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.guide.pages import blocks, read, running
from tests.support import TF, assert_close, raises
from tfgrad2 import compat, tf_fn, with_gradient
from tfgrad2.testing import check_gradient, check_modes, run


def symptom(message):
    assert f"| `{message}` |" in read("README").text
    return message


def test_check_modes_fails_on_an_override_that_a_tape_ignores():
    with running(*read("quantisation").before) as names, pytest.raises(AssertionError, match="eager"):
        check_modes(names["quantize"], [0.3, 1.6])


def test_the_stop_gradient_trick_rounds_a_large_value_away():
    x = np.float32([1e8])
    assert run(lambda x: x + tf.stop_gradient(tf.sign(x) - x), x, mode="eager")[0] == 0
    assert run(tfgrad2.straight_through(tf.sign), x, mode="eager")[0] == 1


def test_a_fixed_name_fails_at_the_second_step():
    with running(*read("registration").before) as names:
        names["model"](tf.constant(1.0))
        with pytest.raises(KeyError, match=symptom("Registering two gradient with name")):
            names["model"](tf.constant(1.0))


def test_each_ported_call_keeps_its_own_factor(mode):
    page = read("registration")
    for port in page.drop_ins + page.idiomatic:
        with running(*page.before, port) as names:
            _, (dx,) = run(lambda x, damp=names["damp"]: damp(x, 0.5) + damp(x, 4.0), [1.0], mode=mode)
        assert_close(dx, [4.5])


def test_only_with_gradient_knows_its_shape():
    page = read("py_func")
    for port, shape in [("", None), (page.drop_ins[0], None), (page.idiomatic[0], [None, 2])]:
        with running(*page.before, port) as names, tf.Graph().as_default():
            y = names["cube"](tf.compat.v1.placeholder(tf.float32, [None, 2]))
            assert (None if y.shape.rank is None else y.shape.as_list()) == shape


def test_both_ports_take_a_ufunc(mode):
    def grad(op, dy):
        return 2 * op.inputs[0] * dy

    if TF == (1, 15):
        with tf.Graph().as_default(), pytest.raises(TypeError, match=symptom("cannot create weak reference")):
            tf.compat.v1.py_func(np.square, [1.0], tf.float32)
    for square in (
        with_gradient(np.square, grad),
        lambda x: compat.py_func(np.square, [x], x.dtype, grad=grad),
    ):
        assert_close(run(square, [3.0], mode=mode)[1][0], [6.0])


def test_only_with_gradient_refuses_to_drop_a_second_derivative():
    page = read("numpy_gradient")

    def slope_of(names):
        return lambda x: tf.gradients(names["cumprod"](x) + x**2, x)[0]

    for port in ("", *page.drop_ins):
        with running(*page.before, port) as names:
            assert_close(run(slope_of(names), [1.0, 2.0], mode="graph")[1][0], [2.0, 2.0])  # Truly [3, 3].
    with running(*page.before, *page.idiomatic) as names, raises(tfgrad2.UnsupportedError, "tf_fn"):
        run(slope_of(names), [1.0, 2.0], mode="graph")


def test_the_ports_of_custom_gradient_refuse_a_second_derivative():
    page = read("custom_gradient")
    for port in page.drop_ins + page.idiomatic:
        with running(*blocks(page.text), port) as names, raises(tfgrad2.UnsupportedError, "cube"):
            names["second_derivative"](names["cube"])


def test_the_broadened_svd_gradient_is_the_true_one_for_distant_singular_values():
    page = read("replaced_gradient")
    with running(*page.before, *page.drop_ins) as names:

        def mixed(a):
            s, u, v = names["svd"](a)
            return s[0] * u[:, :1] * v[:, 0]

        check_gradient(mixed, np.array([[30.0, 5.0], [-8.0, 10.0]]))


def test_a_variable_that_is_not_an_argument():
    weight = tf.Variable(2.0)

    def scaled(x):
        return weight * x

    with tf.GradientTape() as tape:
        y = compat.use_gradient(lambda op, dy: dy)(scaled)(tf.constant(1.0))
    assert tape.gradient(y, weight) is None
    with raises(tfgrad2.ContractError, "variable"):
        with_gradient(tf_fn(scaled), tf_fn(lambda op, dy: dy))(tf.constant(1.0))


def test_a_hand_written_numpy_function_has_no_static_shape():
    with running(*blocks(read("custom_gradient").text)) as names:
        traced = tf.function(lambda x: names["by_hand"](x), autograph=False)
        assert traced.get_concrete_function(tf.TensorSpec([2])).output_shapes.rank is None
