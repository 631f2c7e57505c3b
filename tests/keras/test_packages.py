"""Keras 3 and tf_keras in one process."""

import pytest
import tensorflow as tf

import tfgrad2
from tests.keras import ops
from tests.keras.support import X, model_of
from tests.support import raises, run_python
from tfgrad2.keras import OpLayer

tf_keras = pytest.importorskip("tf_keras", reason="tf_keras goes with TensorFlow 2.16 and later")


def test_a_layer_stays_with_the_keras_that_first_called_it():
    layer = OpLayer(ops.cube)
    model_of(tf_keras, layer)
    with raises(tfgrad2.UnsupportedError, "a layer of tf_keras", "TF_USE_LEGACY_KERAS=1"):
        model_of(tf.keras, layer)


def test_sequential_of_the_other_keras_says_what_to_do():
    with raises(TypeError, "TF_USE_LEGACY_KERAS=1"):
        tf_keras.Sequential([OpLayer(ops.cube)])


def test_weights_that_the_other_keras_would_not_train_are_refused():
    class Outer(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = OpLayer(ops.affine, {"w": 1})

        def call(self, x):
            return self.inner(x)

    with raises(tfgrad2.UnsupportedError, "would not train its weights", "TF_USE_LEGACY_KERAS=1"):
        Outer()(X)


@pytest.mark.slow
def test_legacy_keras_as_tf_keras(tmp_path):
    code = """
        import sys, tensorflow as tf, tf_keras, tfgrad2
        from tests.keras import ops
        from tests.keras.support import X, model_of, observe
        model = tf_keras.Sequential([tf_keras.Input((2,)), tfgrad2.keras.OpLayer(ops.affine, {"w": [2, 3]})])
        model.save(sys.argv[1])
        assert observe(tf_keras.models.load_model(sys.argv[1]))[1].tolist() == [[2, 3]]
        assert "keras" not in sys.modules
        import keras
        assert observe(model_of(keras, tfgrad2.keras.OpLayer(ops.affine, {"w": 4})))[1].tolist() == [[4, 4]]
    """
    run_python(code, tmp_path / "model.keras", env={"TF_USE_LEGACY_KERAS": "1"})


@pytest.mark.slow
def test_a_keras_that_is_imported_after_the_ops_loads_them(tmp_path):
    model = model_of(tf_keras, lambda x: tf_keras.layers.Activation(ops.cube)(ops.fivefold(x)))
    model.save(tmp_path / "model.keras")
    code = """
        import sys
        from tests.keras import ops
        from tests.keras.support import observe
        assert not {"tf_keras", "tfgrad2.overrides"} & set(sys.modules)
        import tf_keras
        assert observe(tf_keras.models.load_model(sys.argv[1]))[1].tolist() == [[15, 240]]
    """
    run_python(code, tmp_path / "model.keras")
