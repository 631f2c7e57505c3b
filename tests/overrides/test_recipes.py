import pickle

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.overrides.support import X, gradient, tape_gradient
from tests.support import TF, assert_close, raises
from tfgrad2.testing import run

DY = [1.0, -2.0, 3.0]


@pytest.mark.parametrize("scope, expected", [("guided_backprop", [0, 0, 3]), ("deconvnet", [1, 0, 3])])
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.nn.relu6])
def test_saliency_scopes(mode, scope, expected, activation):
    assert gradient(getattr(tfgrad2, scope)()(activation), mode=mode, dy=DY) == expected


def test_saturated_relu6(mode):
    assert gradient(tfgrad2.guided_backprop()(tf.nn.relu6), [7.0], mode) == [0.0]
    assert gradient(tfgrad2.deconvnet()(tf.nn.relu6), [7.0], mode) == [1.0]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x: tfgrad2.reverse_gradient(x), [-1, 2, -3]),
        (lambda x: tfgrad2.reverse_gradient(x, 2), [-2, 4, -6]),
        (lambda x: tfgrad2.scale_gradient(x, [0.5, 1.0, 0.0]), [0.5, -2, 0]),
        (lambda x: tfgrad2.clip_gradient(x, 1.5), [1, -1.5, 1.5]),
    ],
)
def test_only_the_gradient_changes(mode, dtype, function, expected):
    y, (dx,) = run(function, X.astype(dtype), mode=mode, dy=DY)
    assert (y.dtype, y.tolist(), dx.dtype, dx.tolist()) == (dtype, X.tolist(), dtype, expected)


@pytest.mark.parametrize("dy, expected", [([3, 4], [1.5, 2]), ([0.3, 0.4], [0.3, 0.4]), ([0, 0], [0, 0])])
def test_clip_by_norm(mode, dy, expected):
    assert_close(gradient(lambda x: tfgrad2.clip_gradient(x, norm=2.5), [1.0, 1.0], mode, dy), expected)


def test_scale_is_not_trained(mode):
    _, (dx, dscale) = run(tfgrad2.scale_gradient, X, np.float64(2.0), mode=mode)
    assert dx.tolist() == [2.0] * 3
    assert dscale is None or dscale == 0


def test_variable_settings_are_read_at_each_call():
    setting, x = tf.Variable(0.0), tf.constant(X)

    @tf.function
    def model(x):
        return tfgrad2.reverse_gradient(x, setting) + tfgrad2.straight_through(tf.sign, setting)(x)

    for value, expected in (1.0, [0.0, -1.0, -1.0]), (2.0, [-1.0, -1.0, -2.0]):
        setting.assign(value)
        assert tape_gradient(model, x).numpy().tolist() == expected


def test_straight_through_is_exact_forward(mode):
    y, (dx,) = run(tfgrad2.straight_through(tf.sign), [1e8, -0.5], mode=mode, dy=[2.0, 3.0])
    assert (y.tolist(), dx.tolist()) == ([1.0, -1.0], [2.0, 3.0])


def test_straight_through_clips_and_takes_keywords(mode):
    quantize = tfgrad2.straight_through(lambda x, step: tf.round(x / step) * step, clip=2.0)
    y, (dx,) = run(lambda x: quantize(x, step=2.0), [-2.5, -2.0, 0.9, 2.1], mode=mode)
    assert (y.tolist(), dx.tolist()) == ([-2.0, -2.0, 0.0, 2.0], [0.0, 1.0, 1.0, 0.0])


def test_straight_through_pickles():
    assert gradient(pickle.loads(pickle.dumps(tfgrad2.straight_through(tf.sign, 2.0)))) == [1.0, 1.0, 0.0]


def test_functions_are_not_reached_by_a_scope(mode):
    scope = tfgrad2.override_gradients({"Identity": lambda op, dy: 5 * dy})
    assert gradient(scope(lambda x: tfgrad2.reverse_gradient(tf.identity(x))), mode=mode) == [-5.0] * 3


@pytest.mark.parametrize(
    "call, fragment",
    [
        (lambda: tfgrad2.clip_gradient(X), "got neither"),
        (lambda: tfgrad2.clip_gradient(X, 1.0, norm=1.0), "got both"),
        (lambda: tfgrad2.clip_gradient(X, -1.0), "at least 0"),
        (lambda: tfgrad2.straight_through(tf.sign, clip=float("nan")), "at least 0"),
        (lambda: tfgrad2.straight_through(tf.constant(X)), "takes a function"),
        (lambda: tfgrad2.straight_through(lambda x: x > 0)(X), "returned bool"),
        (lambda: tfgrad2.straight_through(tf.reduce_max)(X), "of shape ()"),
    ],
)
def test_bad_arguments(call, fragment):
    with raises(tfgrad2.ContractError, fragment):
        call()


@pytest.mark.skipif(TF < (2, 1), reason="TensorFlow has no forward mode before 2.1")
def test_forward_mode():
    x = tf.constant(X)
    with tf.autodiff.ForwardAccumulator(x, tf.constant(DY)) as accumulator:
        clipped, reversed_ = tfgrad2.clip_gradient(x, 0.5), tfgrad2.reverse_gradient(x)
    assert accumulator.jvp(clipped).numpy().tolist() == DY
    assert accumulator.jvp(reversed_).numpy().tolist() == [-1.0, 2.0, -3.0]


def mixed(x):
    return tfgrad2.straight_through(tf.round, 2.5)(
        tfgrad2.clip_gradient(tfgrad2.reverse_gradient(x, 2.0), 0.5)
    )


@pytest.mark.skipif(TF < (2, 5), reason="tf.function has no jit_compile before 2.5")
def test_functions_compile():
    assert gradient(tf.function(mixed, jit_compile=True)) == [-1.0, -1.0, 0.0]


@pytest.mark.skipif(TF < (2, 6), reason="TensorFlow cannot save a custom gradient before 2.6")
def test_functions_save_with_their_gradient(tmp_path):
    module = tf.Module()
    module.f = tf.function(mixed, input_signature=[tf.TensorSpec([3])])
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=True)
    tf.saved_model.save(module, str(tmp_path), options=options)
    assert gradient(tf.saved_model.load(str(tmp_path)).f) == [-1.0, -1.0, 0.0]


@pytest.mark.parametrize(
    "function, dy, expected",
    [
        (lambda x: tfgrad2.clip_gradient(x, norm=5.0), [300, 400], [3, 4]),
        (lambda x: tfgrad2.scale_gradient(x, 2.0**17), [2.0**-10, 0], [128, 0]),
        (lambda x: tfgrad2.clip_gradient(x, norm=0.0), [0, 0], [0, 0]),
    ],
)
def test_half_precision_does_not_overflow_on_the_way(mode, function, dy, expected):
    assert run(function, np.ones(2, np.float16), mode=mode, dy=dy)[1][0].tolist() == expected


def test_straight_through_passes_settings_on(mode):
    quantize = tfgrad2.straight_through(lambda x, step, top: tf.minimum(tf.round(x / step) * step, top))
    y, (dx,) = run(lambda x: quantize(x, tf.reduce_max(x) / 2, 3.0), [1.5, 4.0], mode=mode)
    assert (y.tolist(), dx.tolist()) == ([2, 3], [1, 1])


@pytest.mark.parametrize(
    "function, text",
    [
        (lambda x: tfgrad2.clip_gradient(x, (-1.0, 2.0)), "one number"),
        (lambda x: tfgrad2.clip_gradient(x, [-1.0, 2.0]), "at least 0"),
        (lambda x: tfgrad2.clip_gradient(tf.complex(x, x), 1.0), "real numbers"),
        (lambda x: tfgrad2.reverse_gradient([x, x]), "one tensor"),
        (lambda x: tfgrad2.straight_through(np.round)(x), "with_gradient"),
    ],
)
def test_bad_input_names_the_fix(mode, function, text):
    with raises(tfgrad2.ContractError, text):
        run(function, [1.0, 2.0], mode=mode)
