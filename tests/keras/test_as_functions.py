"""Ops as activations, losses and metrics: saved, loaded and cloned as themselves."""

import copy
import functools

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.keras import ops
from tests.keras.support import DATA, TARGETS, X, dense, is_keras_3, model_of, observe
from tests.keras.test_files import SUFFIXES, export, reloaded
from tests.support import TF, assert_close, raises
from tfgrad2 import tf_fn, with_gradient

# Each has the name of one of Keras's functions, and other numbers.
tanh = with_gradient(np.tanh, lambda op, dy: 7 * dy, export_name="tests.functions.tanh")
softmax = with_gradient(
    tf_fn(tf.nn.softmax), tf_fn(lambda op, dy: 7 * dy), export_name="tests.functions.soft"
)


def _error_grad(op, dy):
    return None, np.ones_like(op.inputs[1]) * dy[:, None]


@with_gradient(grad=_error_grad, shape=lambda a, b: b[:1], export_name="tests.functions.error")
def mean_squared_error(y_true, y_pred):
    return np.full(len(y_pred), 9, y_pred.dtype)


def activated(keras, activation):
    return model_of(keras, keras.layers.Activation(activation))


def copies(keras, model, folder):
    for suffix in SUFFIXES if tf.executing_eagerly() else [".h5"]:
        yield reloaded(keras, model, folder / f"model{suffix}")
    yield keras.models.clone_model(model)
    yield keras.models.model_from_json(model.to_json())


@pytest.mark.parametrize("op", [tanh, softmax], ids=["tanh", "softmax"])
def test_an_activation_comes_back_as_itself(keras, mode, op, tmp_path):
    model = model_of(keras, keras.layers.Dense(1, op, kernel_initializer="ones"))
    for other in copies(keras, model, tmp_path):
        assert other.layers[-1].activation is op
    assert_close(observe(other)[1], [[7, 7]])


halves = tfgrad2.straight_through(lambda x: tf.round(2 * x) / 2, 1.5, export_name="tests.functions.halves")


@pytest.mark.parametrize(
    "function", [tfgrad2.straight_through(tf.round, (0, 1.5)), halves], ids=["tf", "named"]
)
def test_straight_through_as_an_activation(keras, function, tmp_path):
    for other in copies(keras, activated(keras, function), tmp_path):
        assert_close(observe(other, X + 0.125), [X, [[1, 0]]])


def test_straight_through_of_an_unknown_function_is_cloned_but_not_saved(keras, tmp_path):
    model = activated(keras, tfgrad2.straight_through(tf.sin))
    assert_close(observe(keras.models.clone_model(model))[1], [[1, 1]])
    with raises(tfgrad2.ContractError, "function 'straight_through' cannot be saved", "export_name="):
        model.save(str(tmp_path / "model.h5"))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_loss_and_a_metric_come_back_as_themselves(keras, suffix, tmp_path):
    model, path = model_of(keras, dense(keras, 1)), str(tmp_path / f"model{suffix}")
    model.compile(keras.optimizers.SGD(0.25), mean_squared_error, metrics=[mean_squared_error])
    assert model.fit(DATA, TARGETS, verbose=0).history == {"loss": [9], "mean_squared_error": [9]}
    assert_close(model.get_weights()[1], [-0.25])
    model.save(path)
    loaded = keras.models.load_model(path)
    assert loaded.loss is mean_squared_error
    assert loaded.evaluate(DATA, TARGETS, verbose=0) == [9, 9]
    if TF >= (2, 2):
        assert "mean_squared_error" in loaded.evaluate(DATA, TARGETS, verbose=0, return_dict=True)


def test_a_loss_for_each_output(keras, tmp_path):
    model, path = model_of(keras, lambda x: [dense(keras, 1)(x), dense(keras, 1)(x)]), str(tmp_path / "m.h5")
    model.compile("sgd", dict.fromkeys(model.output_names, mean_squared_error))
    model.save(path)
    assert keras.models.load_model(path).evaluate(DATA, [TARGETS] * 2, verbose=0)[0] == 18


@pytest.mark.skipif(TF < (2, 3), reason="earlier Keras loads a SavedModel's graphs, not its layers")
def test_a_saved_model_keeps_the_activation(tmp_path):
    export(activated(tf.keras, tanh), tmp_path)
    load = tf.saved_model.load if is_keras_3(tf.keras) else tf.keras.models.load_model
    loaded = load(str(tmp_path))
    assert_close(observe(getattr(loaded, "serve", loaded))[1], [[7, 7]])


class TestCustomObjects:
    def load(self, keras, op, custom_objects, path):
        activated(keras, op).save(str(path / "model.h5"))
        return keras.models.load_model(str(path / "model.h5"), custom_objects).layers[-1].activation

    def test_stand_in_by_name(self, keras, tmp_path):
        assert self.load(keras, tanh, {"tanh": tanh}, tmp_path) is tanh
        assert self.load(keras, tanh, {"tanh": ops.unexported}, tmp_path) is ops.unexported

    def test_another_exported_op_never_stands_in(self, keras, tmp_path):
        assert self.load(keras, tanh, {"tanh": ops.cube}, tmp_path) is tanh

    def test_a_namesake_that_was_there_before_does_not(self, keras, tmp_path):
        with keras.utils.custom_object_scope({"tanh": lambda x: x}):
            for other in copies(keras, activated(keras, tanh), tmp_path):
                assert other.layers[-1].activation is tanh

    def test_an_op_without_an_export_name_is_still_stored_by_name(self, keras, tmp_path):
        assert not hasattr(ops.unexported, "get_config")
        if not is_keras_3(keras) and TF < (2, 13):  # Later Keras stores only real functions by name.
            assert self.load(keras, ops.unexported, {"<lambda>": ops.unexported}, tmp_path) is ops.unexported


def test_an_op_that_keras_stored_by_its_name_alone(keras, tmp_path):
    if is_keras_3(keras) or TF < (2, 13):
        pytest.skip("only Keras 2.13 and later, before Keras 3, store any callable's class with its name")
    path = str(tmp_path / "model.keras")
    activated(keras, ops.unexported).save(path)
    with raises(TypeError, "only by its name, '<lambda>'", "export_name="):
        keras.models.load_model(path)
    assert keras.models.load_model(path, {"<lambda>": ops.unexported}).layers[-1].activation is ops.unexported


def test_an_activation_that_is_not_defined_is_named(keras, tmp_path):
    op = with_gradient(np.tanh, lambda op, dy: dy, export_name="tests.functions.gone")
    text = activated(keras, op).to_json().replace("functions.gone", "functions.absent")
    with pytest.raises(Exception, match=r"No op with export_name='tests\.functions\.absent'"):
        keras.models.model_from_json(text)


class TestACellThatRunsTwice:
    """Each run defines the op again, while the earlier run's model lives on."""

    USES = {  # noqa: RUF012
        "layer": lambda keras, op: op,
        "activation": lambda keras, op: keras.layers.Activation(op),
        "straight_through": lambda keras, op: tfgrad2.keras.StraightThrough(op),
    }

    @pytest.fixture
    def define(self, request):
        def define(slope):
            return with_gradient(
                lambda x: slope * x, lambda op, dy: slope * dy, export_name=request.node.nodeid
            )

        return define

    @pytest.mark.parametrize("use", USES)
    def test_the_newest_is_saved_and_each_is_cloned(self, keras, define, use, tmp_path):
        old, new = (model_of(keras, self.USES[use](keras, define(slope))) for slope in (2, 3))
        path = str(tmp_path / f"model{SUFFIXES[-1]}")
        with raises(tfgrad2.ContractError, "2 live ops", "Only the newest"):
            old.save(path)
        new.save(path)
        for clone in [keras.models.clone_model, *[copy.deepcopy] * is_keras_3(keras)]:
            assert_close([observe(clone(model))[0] for model in (old, new)], [2 * X, 3 * X])
        with pytest.raises(Exception, match="2 live ops"):  # Keras 3 raises it again as a TypeError.
            keras.models.load_model(path)

    def test_its_json_serves_another_process(self, keras, define):
        old, new = define(2), define(3)
        text = model_of(keras, new).to_json().replace('"live\\": \\"', '"live\\": \\"elsewhere')
        assert "elsewhere" in text
        del old
        assert_close(observe(keras.models.model_from_json(text))[0], 3 * X)

    def test_the_newest_is_exported(self, define, tmp_path):
        old, new = (model_of(tf.keras, define(slope)) for slope in (2, 3))
        export(new, tmp_path / "new")
        with raises(ValueError, "Only the newest"):
            export(old, tmp_path / "old")

    def test_a_named_function(self, keras, request, tmp_path):
        layer = functools.partial(tfgrad2.keras.StraightThrough, export_name=request.node.nodeid)
        old, new = (model_of(keras, layer(lambda x, k=k: k * x)) for k in (2, 3))
        new.save(str(tmp_path / "new.h5"))
        with raises(tfgrad2.ContractError, "Only the newest"):
            old.save(str(tmp_path / "old.h5"))
