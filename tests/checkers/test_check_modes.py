import warnings

import numpy as np
import pytest
import tensorflow as tf

from tfgrad2 import ContractError, UnsupportedError
from tfgrad2.testing import MODES, check_modes

X = np.array([0.25, 1.75], np.float32)


def failure(fn, *inputs, **options):
    """The headline and the rest of the message, then each mode's row."""
    with pytest.raises(AssertionError) as caught:
        check_modes(fn, *inputs, **options)
    message = str(caught.value)
    rows = [line.split(None, 1) for line in message.splitlines()]
    return message, {row[0]: row[1] for row in rows if row[0] in MODES}


def test_passes_nested_inputs_of_every_kind():
    def fn(p, z, index, text, unused, variable):
        return (
            {"y": tf.gather(p["w"], index) * variable, "z": z * z, "text": text},
            index,
            tf.math.log(-p["w"]),
        )

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "check_modes")
        check_modes(fn, {"w": X}, np.array([1 + 2j]), [1, 1], "text", 1.0, tf.Variable(2.0))


def test_passes_a_gradient_that_is_wrong_on_purpose_and_a_size_that_depends_on_data():
    @tf.custom_gradient
    def rounded(x):
        return tf.round(x), lambda dy: dy

    check_modes(lambda x: tf.boolean_mask(rounded(x), x > 1), X)


def test_exposes_stock_gradient_override_map():
    def fn(x):
        with tf.compat.v1.get_default_graph().gradient_override_map({"Floor": "Identity"}):
            return tf.floor(x)

    message, rows = failure(fn, X)
    assert "gradient of inputs[0]" in message
    assert list(rows) == list(MODES)
    assert rows["eager"] == "None"
    assert rows["graph"] != "None"


def test_exposes_numpy_called_directly():
    @tf.custom_gradient
    def square(x):
        return np.square(x), lambda dy: 2 * x * dy

    message, rows = failure(square, X)
    assert message.startswith("fn fails in tape_in_function, tape_over_function, graph.")
    assert rows["eager"] == "ran"
    assert rows["graph"].startswith("raised")


def test_shows_the_element_that_differs():
    message, rows = failure(lambda x: x + [0.0, float(tf.executing_eagerly())], X)
    assert "outputs[1]" in message
    assert (rows["eager"], rows["graph"]) == ("2.75", "1.75")


def test_sees_gradients_that_differ_only_for_an_uneven_dy():
    @tf.custom_gradient
    def fn(x):
        eager = tf.executing_eagerly()
        return x + 0, lambda dy: dy if eager else dy[::-1]

    assert "gradient of inputs[0][" in failure(fn, X)[0]


@pytest.mark.parametrize(
    "fn, fragment",
    [
        (lambda x: tf.numpy_function(lambda a: a, [x], tf.float32), "unknown rank"),
        (lambda x: x if tf.executing_eagerly() else x[None], "of shape (1, 2)"),
        (lambda x: x if tf.executing_eagerly() else tf.cast(x, tf.float64), "float64"),
        (lambda x: x if tf.executing_eagerly() else (x, x), "structure of the outputs"),
        (lambda x: x * (1.0 if tf.executing_eagerly() else np.nan), "nan"),
        (lambda x: tf.constant(tf.executing_eagerly()), "False"),
        (lambda x: x * tf.random.uniform([2]), "between two runs"),
    ],
)
def test_exposes_other_differences(fn, fragment):
    assert fragment in failure(fn, X)[0]


def test_modes_limits_the_comparison():
    check_modes(lambda x: x + float(tf.executing_eagerly()), X, modes=MODES[1:])


def test_leaves_out_the_graph_for_a_closure_over_a_layer():
    layer = tf.keras.layers.Dense(2)
    with pytest.warns(UserWarning, match="left out the mode 'graph'"):
        check_modes(layer, X[None])
    with pytest.warns(UserWarning, match="left out the mode 'graph'"):
        assert list(failure(lambda x: layer(x) + float(tf.executing_eagerly()), X[None])[1]) == list(
            MODES[:3]
        )


def test_compares_the_gradients_of_closed_over_variables():
    w = tf.Variable(2.0, name="gain")
    message, _ = failure(lambda x: x + (w if tf.executing_eagerly() else 2 * w - 2), X, modes=MODES[:3])
    assert "gradient of closed-over variable 0 (gain:0)" in message


def test_a_closure_over_an_eager_tensor_does_not_fail():
    weights = tf.constant(X)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "check_modes left out")  # Some versions' graphs can read it.
        check_modes(lambda x: x * weights, X)


def test_explains_a_closure_when_the_graph_is_asked_for():
    w = tf.Variable(2.0)
    message, _ = failure(lambda x: w * x, X, modes=MODES)
    assert message.startswith("fn fails in graph.")
    assert "Pass them as inputs" in message


@pytest.mark.parametrize("mode", ["graph"], indirect=True)
def test_without_eager_execution_it_runs_the_graph_and_says_so(mode):
    w = tf.Variable(2.0)
    with pytest.warns(UserWarning, match="compared nothing"):
        check_modes(lambda x: w * x, X)
    assert "raised InvalidArgumentError" in failure(lambda x: tf.debugging.check_numerics(x / 0, ""), X)[0]
    with pytest.raises(UnsupportedError, match="enable_eager_execution"):
        check_modes(tf.square, X, modes=MODES)


def test_a_ragged_input_is_the_callers_error():
    with pytest.raises(ContractError, match="Pass its values"):
        check_modes(tf.square, tf.ragged.constant([[1.0], [2.0, 3.0]]))


@pytest.mark.parametrize("modes", [[], ["eager", "lazy"]])
def test_bad_modes(modes):
    with pytest.raises(ContractError, match="modes="):
        check_modes(tf.square, X, modes=modes)
