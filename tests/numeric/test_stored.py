"""The derived gradients in Keras models and in SavedModels."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

from tests.numeric import exported
from tests.numeric.derivatives import gradient
from tests.numeric.exported import GRADIENT, VALUE, X, chain
from tests.support import TF, assert_close, raises, run_python
from tfgrad2 import implicit, linear


def test_a_keras_model_trains_saves_and_loads(tmp_path):
    x = tf.keras.Input((3,))
    dense = tf.keras.layers.Dense(3, use_bias=False, kernel_initializer="identity")
    model = tf.keras.Model(x, chain(dense(x)))
    model.save(str(tmp_path / "model.h5"))
    loaded = tf.keras.models.load_model(str(tmp_path / "model.h5"), compile=False)
    assert_close(loaded.predict(X, verbose=0), VALUE, rtol=1e-5)
    loaded.compile(tf.keras.optimizers.SGD(0.01), lambda _, y: tf.reduce_sum(y, axis=-1))
    loaded.train_on_batch(X, X)
    assert_close((np.eye(3) - loaded.get_weights()[0]) / 0.01, X.T @ GRADIENT / 2, rtol=1e-3)


@pytest.mark.slow
def test_a_saved_model_in_another_process(tmp_path):
    module = tf.Module()
    module.f = tf.function(chain, [tf.TensorSpec([2, 3])])
    tf.compat.v2.saved_model.save(module, str(tmp_path))
    code = """
        import sys, numpy as np, tensorflow as tf
        tf.compat.v1.enable_eager_execution()
        from tests.numeric.derivatives import gradient
        from tests.numeric.exported import GRADIENT, VALUE, X
        loaded = tf.compat.v2.saved_model.load(sys.argv[1])
        np.testing.assert_allclose(loaded.f(X), VALUE, rtol=1e-5)
        if sys.argv[2] == "True":
            np.testing.assert_allclose(gradient(loaded.f)(tf.constant(X)), GRADIENT, rtol=1e-3)
    """
    run_python(code, tmp_path, TF >= (2, 7))  # Earlier releases store no custom gradient.


@pytest.mark.skipif(TF < (2, 15), reason="older TFLite converters refuse the op that takes the link's place")
def test_loading_does_not_log_that_the_gradient_will_fail(tmp_path, caplog):
    root = implicit(
        np.cbrt, lambda z, x: exported.matrix(z**3 - x), in_axes=0, export_name="tests.numeric.rows"
    )
    module, x = tf.Module(), tf.constant(X)
    module.f = tf.function(lambda x: root(x), [tf.TensorSpec([None, 3])])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert "likely fail" not in caplog.text
    assert_close(gradient(loaded.f)(x).numpy(), X ** (-2 / 3) / 3, rtol=1e-4)
    with raises(LookupError, "first derivatives only"):
        gradient(gradient(loaded.f))(x)


@pytest.mark.skipif(TF < (2, 7), reason="TensorFlow stores custom gradients from 2.7")
def test_an_unpickled_copy_may_share_the_export_name(tmp_path):
    op = linear(exported.A, export_name="tests.numeric.copied")
    copy = pickle.loads(pickle.dumps(op))
    module = tf.Module()
    module.f = tf.function(lambda x: copy(op(x)), [tf.TensorSpec([2, 3])])
    tf.saved_model.save(module, str(tmp_path))
    found = gradient(tf.saved_model.load(str(tmp_path)).f)(tf.constant(X))
    assert_close(found, np.ones((2, 3)) @ exported.A @ exported.A)
