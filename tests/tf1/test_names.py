import pytest

from tfgrad2._base.tf1_names import why_missing

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    "name",
    [
        "tensorflow.placeholder",
        "tensorflow.contrib",
        "tensorflow.contrib.rnn",
        "tensorflow.contrib.rnn.GRUCell.zero_state",
        "tensorflow.contrib.slim.nets.vgg",
        "keras.layers.core.Dense",
    ],
)
def test_what_the_module_has(name):
    assert why_missing(name) is None


@pytest.mark.parametrize(
    "name, lost, ending",
    [
        ("tensorflow.contrib.foo.bar", "tf.contrib.foo", "It has no direct successor."),
        ("tensorflow.contrib.rnn.NASCell.call", "tf.contrib.rnn.NASCell", "It has no direct successor."),
        ("tensorflow.contrib.training.HParams", "tf.contrib.training.HParams", "Use types.SimpleNamespace."),
        ("tensorflow.compat.v1.estimator.Estimator", "tf.estimator", "Use Keras, or a training loop."),
        ("keras.utils.multi_gpu_model", "keras.utils.multi_gpu_model", "Use tf.distribute.MirroredStrategy."),
    ],
)
def test_what_is_gone(name, lost, ending):
    assert why_missing(name) == f"{lost} is gone from TensorFlow, and tfgrad2.tf1 lacks it. {ending}"
