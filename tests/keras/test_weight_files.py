"""The weights of a model and of its `with_overrides` load into each other."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.keras.fixtures import make_wrapped
from tests.keras.fixtures.make_wrapped import KINDS, WEIGHTS, build, load, save, suffixes, wrap
from tests.keras.support import is_keras_3
from tests.support import TF


def weights_of(model):
    return [weight.tolist() for weight in model.get_weights()]


def trained(keras, kind):
    model = build(keras, kind)
    model.set_weights([np.array(value) for value in WEIGHTS])
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_each_loads_what_the_other_saved(keras, kind, tmp_path):
    model = trained(keras, kind)
    for suffix in suffixes(keras):
        for depth, source in enumerate([model, wrap(model), wrap(wrap(model))]):
            path = tmp_path / f"{depth}{suffix}"
            save(source, path)
            for target in build(keras, kind), wrap(build(keras, kind)):
                load(target, path)
                assert weights_of(target) == WEIGHTS, path.name


@pytest.fixture
def earlier(keras, tmp_path):
    """The folder of the files that an earlier release saved from `with_overrides`."""
    if TF < (2, 15):
        pytest.skip("Keras does not read its later versions' files")
    archive = Path(make_wrapped.__file__).with_name(f"wrapped_keras{3 if is_keras_3(keras) else 2}.tar.xz")
    shutil.unpack_archive(str(archive), str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("kind", KINDS)
def test_earlier_files_load(keras, kind, earlier):
    for suffix in suffixes(keras):
        wrapper = wrap(build(keras, kind))
        load(wrapper, earlier / f"{kind}{suffix}")
        assert weights_of(wrapper) == WEIGHTS, suffix


def test_an_earlier_file_of_a_subclass_with_one_layer(keras, tmp_path):
    class OneLayer(keras.Model):
        def __init__(self, value):
            super().__init__()
            self.unit = keras.layers.Dense(
                1, use_bias=False, kernel_initializer=keras.initializers.Constant(value)
            )

        def call(self, x):
            return self.unit(x)

    source, target = (wrap(OneLayer(value)) for value in (2, 0))
    for wrapper in source, target:
        wrapper(tf.ones((1, 1)))
    path = str(tmp_path / "model.weights.h5")
    keras.Model.save_weights(source, path)  # Keras's own method, which is what earlier releases ran.
    target.load_weights(path)
    assert weights_of(target) == [[[2]]]


def test_loading_that_skips_mismatches_reads_both_layouts(keras, earlier):
    suffix, options = (".weights.h5", {}) if is_keras_3(keras) else (".h5", {"by_name": True})
    save(trained(keras, "functional"), earlier / f"plain{suffix}")
    for name in "functional", "plain":
        wrapper = wrap(build(keras, "functional"))
        wrapper.load_weights(str(earlier / f"{name}{suffix}"), skip_mismatch=True, **options)
        assert weights_of(wrapper) == WEIGHTS, name


def test_a_checkpoint_waits_for_a_model_that_is_not_built(keras, tmp_path):
    save(trained(keras, "sequential"), tmp_path / "model.ckpt")
    wrapper = wrap(build(keras, "sequential", built=False))
    load(wrapper, tmp_path / "model.ckpt")
    wrapper(tf.ones((1, 1)))
    assert weights_of(wrapper) == WEIGHTS


def test_a_layer_that_is_no_model(keras, tmp_path):
    source, target = (wrap(build(keras, "functional").layers[1]) for _ in range(2))
    source.set_weights([np.array(value) for value in WEIGHTS[:2]])
    save(source, tmp_path / "layer.weights.h5")
    load(target, tmp_path / "layer.weights.h5")
    assert weights_of(target) == WEIGHTS[:2]


@pytest.mark.slow
def test_training_resumes_with_the_wrappers_optimizer(keras, tmp_path):
    def fitted(epochs, *callbacks):
        model = build(keras, "functional")
        model.compile("sgd", "mse")
        wrapper = wrap(model)
        wrapper.compile("adam", "mse")
        wrapper.fit(np.ones((2, 1)), np.ones((2, 1)), epochs=epochs, callbacks=list(callbacks), verbose=0)
        return model, wrapper

    path = str(tmp_path / ("best.weights.h5" if is_keras_3(keras) else "best"))
    model, wrapper = fitted(3, keras.callbacks.ModelCheckpoint(path, save_weights_only=True))
    assert type(model.optimizer).__name__ == "SGD"
    _, resumed = fitted(1)
    resumed.load_weights(path)
    assert (resumed.optimizer.iterations.numpy(), weights_of(resumed)) == (3, weights_of(wrapper))
    plain = build(keras, "functional")
    plain.load_weights(path)
    assert weights_of(plain) == weights_of(model) != weights_of(build(keras, "functional"))
