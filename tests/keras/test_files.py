"""Saving, loading and cloning models that hold ops."""

import copy
import functools
import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.keras import ops
from tests.keras.fixtures import make, pickled_layers
from tests.keras.support import X, is_keras_3, model_of, observe
from tests.keras.test_calls import Power
from tests.support import TF, assert_close, raises, run_python
from tfgrad2.keras import GradientReversal, OpLayer, StraightThrough

SUFFIXES = [".h5", ".keras"] if TF >= (2, 13) else [".h5"]
FIXTURES = sorted(Path(make.__file__).parent.glob("format*"))


def reloaded(keras, model, path):
    model.save(str(path))
    return keras.models.load_model(str(path), compile=False)


def assert_is_the_fixture(model):
    y, dx = observe(model)
    assert_close(y, make.VALUE)
    assert_close(dx, make.GRADIENT)
    assert (len(model.trainable_weights), len(model.non_trainable_weights)) == (2, 1)


def test_round_trip(keras, mode, tmp_path):
    for suffix in SUFFIXES if mode == "eager" else [".h5"]:
        loaded = reloaded(keras, make.build(keras), tmp_path / f"model{suffix}")
        assert_is_the_fixture(loaded)
        assert_is_the_fixture(reloaded(keras, loaded, tmp_path / f"again{suffix}"))


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_files_of_earlier_releases_open(keras, path, tmp_path):
    _, major, minor, suffix, _ = path.name.replace("_tf", ".").split(".")
    written_by = (int(major), int(minor))
    if written_by > TF or (suffix == "keras" and is_keras_3(keras) != (written_by >= (2, 16))):
        pytest.skip("Keras reads neither its later versions' files nor another major version's .keras")
    (tmp_path / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    assert_is_the_fixture(keras.models.load_model(str(tmp_path / path.stem), compile=False))


@pytest.mark.skipif(
    TF != (2, 15), reason="Keras 2 pickles a layer's private attributes, which vary by release"
)
@pytest.mark.parametrize("release", ["cd0db17", "ba5dc85"])
def test_pickled_layers_of_earlier_releases_open(release):
    pickles = pickle.loads(Path(make.__file__).with_name(f"layers_{release}_tf2.15.pkl").read_bytes())
    assert len(pickles) >= 4
    for name, data in pickles.items():
        layer = pickle.loads(data)
        for copied in layer, type(layer).from_config(layer.get_config()):
            assert_close(observe(copied)[1], [pickled_layers.LAYERS[name][1]])


def test_loaded_scale_is_a_variable_to_assign(keras, tmp_path):
    model = model_of(keras, GradientReversal(tf.Variable(1.0), name="flip"))
    loaded = reloaded(keras, model, tmp_path / "model.h5")
    loaded.get_layer("flip").scale.assign(4.0)
    assert_close(observe(loaded)[1], [[-4, -4]])


def test_nested_arguments_and_nested_models(keras, tmp_path):
    def weighted(x):
        return OpLayer(ops.affine, {"w": 1})(OpLayer(ops.affine, {"w": 1})(x))

    def layers(x):
        return ops.total({"b": (x, [1.0, 10.0]), "a": model_of(keras, weighted)(x)}, tf.constant(2.0))[0]

    y, dx = observe(reloaded(keras, model_of(keras, layers), tmp_path / f"model{SUFFIXES[-1]}"))
    assert_close(np.ravel(y), [82])
    assert_close(dx, [[4, 80]])


@pytest.mark.parametrize(
    ("function", "value", "gradient"),
    [
        (lambda x: StraightThrough(tf.round)(x), [1, 2], [1, 1]),
        (lambda x: StraightThrough(getattr(tf.keras, "ops", tf.keras.backend).sign)(x), [1, 1], [1, 1]),
        (lambda x: StraightThrough(ops.cube, clip=1.5)(x), [1, 8], [1, 0]),
        (lambda x: ops.fivefold(x), [1, 4], [5, 5]),
        (lambda x: tfgrad2.reverse_gradient(x), [1, 2], [-1, -1]),
        (lambda x: tfgrad2.clip_gradient(x, None, norm=0.5**0.5), [1, 2], [0.5, 0.5]),
        (lambda x: OpLayer(tfgrad2.straight_through(tf.sign))(x), [1, 1], [1, 1]),
        (
            lambda x: tfgrad2.straight_through(tf.clip_by_value)(x, clip_value_min=0, clip_value_max=1.5),
            [1, 1.5],
            [1, 1],
        ),
    ],
)
def test_recipes_and_tensorflow_code_round_trip(function, value, gradient, tmp_path):
    y, dx = observe(reloaded(tf.keras, model_of(tf.keras, function), tmp_path / f"model{SUFFIXES[-1]}"))
    assert_close(y, [value])
    assert_close(dx, [gradient])


OPAQUE = tfgrad2.with_gradient(lambda x, how: x**3, ops._cube_grad, export_name="tests.keras.opaque")
UNSTORABLE = {
    "no export_name": (lambda x: ops.unexported(x), ["unexported", "Give it an export_name="]),
    "keyword": (lambda x: OPAQUE(x, how=object()), ["the keyword 'how'", "object cannot be stored"]),
    "method": (lambda x: Power(3).apply(x), ["method"]),
    "function": (lambda x: OpLayer(lambda v: ops.cube(v))(x), ["<lambda>", "export_name="]),
    "variable": (lambda x: ops.affine(ops.cube(x), tf.Variable(1.0)), ["trainable variable", "weights="]),
}


@pytest.mark.parametrize("case", UNSTORABLE)
def test_what_cannot_be_stored_is_cloned_but_not_saved(keras, case, tmp_path):
    function, fragments = UNSTORABLE[case]
    model = model_of(keras, function)
    assert_close(observe(keras.models.clone_model(model))[1], [[3, 12]])
    assert_close(observe(keras.Model.from_config(copy.deepcopy(model.get_config())))[1], [[3, 12]])
    model.save_weights(str(tmp_path / "only.weights.h5"))
    for suffix in SUFFIXES:
        with raises(tfgrad2.ContractError, "cannot be saved", *fragments):
            model.save(str(tmp_path / f"model{suffix}"))


def test_unknown_straight_through_function_is_refused_with_the_list(tmp_path):
    with raises(tfgrad2.ContractError, "'sin'", "round", "export_name="):
        model_of(tf.keras, StraightThrough(tf.sin)).save(str(tmp_path / "model.h5"))


def test_clone_starts_from_the_initial_values(keras):
    model = model_of(keras, OpLayer(ops.affine, {"w": [2, 3], "b": np.ones(2)}))
    model.set_weights([np.zeros(2)] * 2)
    assert_close(observe(keras.models.clone_model(model))[0], [[3, 7]])


def test_checkpoint_holds_the_weights(keras, tmp_path):
    path = tf.train.Checkpoint(model=make.build(keras)).save(str(tmp_path / "checkpoint"))
    model = make.build(keras)
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    tf.train.Checkpoint(model=model).restore(path)
    assert_is_the_fixture(model)


def test_subclass_is_stored_as_any_custom_layer(tmp_path):
    class Shifted(OpLayer):
        def __init__(self, shift, **kwargs):
            super().__init__(ops.unexported, **kwargs)
            self.shift = shift

        def call(self, x):
            return super().call(x) + self.shift

        def get_config(self):
            return {**super().get_config(), "shift": self.shift}

    path = str(tmp_path / f"model{SUFFIXES[-1]}")
    model_of(tf.keras, Shifted(1.0)).save(path)
    assert_close(observe(tf.keras.models.load_model(path, {"Shifted": Shifted}))[0], [[2, 9]])


def test_two_live_ops_of_one_name(tmp_path):
    define = functools.partial(
        tfgrad2.with_gradient, np.abs, lambda op, dy: dy, export_name="tests.keras.twice"
    )
    model, path = model_of(tf.keras, define()), str(tmp_path / "model.h5")
    model.save(path)
    rival = define()
    with raises(tfgrad2.ContractError, "2 live ops", "tests.keras.twice", "Only the newest"):
        model.save(str(tmp_path / "other.h5"))
    with pytest.raises(Exception, match="2 live ops"):  # Keras 3 raises it again as a TypeError.
        tf.keras.models.load_model(path)
    assert_close(observe(tf.keras.models.clone_model(model))[0], X)
    del rival
    assert_close(observe(tf.keras.models.load_model(path))[0], X)


@pytest.mark.parametrize(
    ("change", "kind", "fragment"),
    [
        ({"format": 2}, tfgrad2.UnsupportedError, "Upgrade tfgrad2"),
        ({"function": ["tf", "sin"]}, tfgrad2.ContractError, "'sin', which this release does not know"),
        ({"function": ["op", "numpy.sin"]}, tfgrad2.ContractError, "No op with export_name='numpy.sin'"),
        ({"weights": None}, tfgrad2.ContractError, "damaged"),
        ({"live": "gone", "reason": "Why."}, tfgrad2.ContractError, "the process that made it. Why."),
    ],
)
def test_configs_that_cannot_be_read(change, kind, fragment):
    config = OpLayer(ops.cube).get_config()
    config["tfgrad2"] = json.dumps({**json.loads(config["tfgrad2"]), **change})
    with raises(kind, fragment):
        OpLayer.from_config(config)


def export(model, path):
    (model.export if is_keras_3(tf.keras) else functools.partial(model.save, save_format="tf"))(str(path))


def test_saved_model_needs_an_export_name_for_numpy_code_only(tmp_path):
    with raises(ValueError, "unexported", "export_name="):
        export(model_of(tf.keras, ops.unexported), tmp_path / "numpy")
    export(model_of(tf.keras, StraightThrough(tf.square)), tmp_path / "tensorflow")
    loaded = tf.compat.v2.saved_model.load(str(tmp_path / "tensorflow"))
    served = loaded.signatures["serving_default"]
    assert_close(*served(tf.constant(X)).values(), [[1, 4]])


LOAD = """
    import json, sys, numpy as np, pytest, tensorflow as tf, tfgrad2
    tf.compat.v1.enable_eager_execution()
    decoy = tfgrad2.with_gradient(np.negative, lambda op, dy: -dy, export_name="decoy")
    tf.function(decoy)(tf.ones(2))
    *files, folder = sys.argv[1:]

    def load_folder():
        if hasattr(tf.keras, "Operation"):
            return (lambda loaded: lambda x: loaded.serve(x))(tf.saved_model.load(folder))
        return tf.keras.models.load_model(folder)

    with pytest.raises(Exception, match="tests.keras.cube"):
        load_folder()(tf.ones((1, 2)))
    for path in files:
        with pytest.raises(Exception, match="No op with export_name='tests.keras.cube'"):
            tf.keras.models.load_model(path)

    from tests.keras import ops
    from tests.keras.support import X, observe
    models = [tf.keras.models.load_model(path) for path in files]
    found = []
    for model in [*models, load_folder()]:
        try:
            found.append([value.tolist() for value in observe(model)])
        except LookupError:
            found.append([model(tf.constant(X)).numpy().tolist(), "LookupError"])
    print(json.dumps(found))
"""


@pytest.mark.slow
def test_fresh_process_loads_without_custom_objects(tmp_path):
    model = make.build(tf.keras)
    paths = [tmp_path / f"model{suffix}" for suffix in SUFFIXES]
    for path in paths:
        model.save(str(path))
    export(model, tmp_path / "saved")
    found = json.loads(run_python(LOAD, *paths, tmp_path / "saved").splitlines()[-1])
    if TF < (2, 3):  # Keras loads a SavedModel's graphs, not its layers, and those hold no custom gradient.
        assert found.pop() == [make.VALUE, "LookupError"]
    assert_close(found, [[make.VALUE, make.GRADIENT]] * (len(paths) + (TF >= (2, 3))))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_named_straight_through_is_saved_whatever_its_function(keras, suffix, tmp_path):
    halves = tfgrad2.straight_through(
        lambda x: tf.round(2 * x) / 2, (0, 1.5), export_name=f"tests.halves.{tmp_path.name}"
    )
    y, dx = observe(reloaded(keras, model_of(keras, halves), tmp_path / f"model{suffix}"), [[0.7, 1.9]])
    assert_close([y, dx], [[[0.5, 2]], [[1, 0]]])


def test_layers_may_share_a_function_and_its_name(keras, tmp_path):
    def halves(x):
        return tf.round(2 * x) / 2

    first, second = (StraightThrough(halves, export_name=f"tests.shared.{tmp_path.name}") for _ in range(2))
    model = model_of(keras, lambda x: second(first(x)))
    assert_close(observe(reloaded(keras, model, tmp_path / "model.h5"), [[0.7, 1.9]])[0], [[0.5, 2]])


gain = tfgrad2.with_gradient(
    np.multiply, lambda op, dy: (dy * op.inputs[1], dy * op.inputs[0]), export_name="tests.files.gain"
)


@pytest.mark.parametrize("kind", ["name", "object", "function"])
def test_a_weight_from_an_initialiser_is_saved_and_drawn_anew_in_a_clone(keras, kind, tmp_path):
    initializer = {
        "name": "ones",
        "object": tf.keras.initializers.Constant(1.0) if keras is tf.keras else "ones",
        "function": lambda shape, dtype=None, **_: tf.ones(shape, dtype),
    }[kind]
    model = model_of(keras, OpLayer(gain, weights={"w": ((2,), initializer)}))
    assert_close(observe(model), [X, [[1, 1]]])
    model.set_weights([np.array([2.0, 3.0])])
    assert_close(observe(reloaded(keras, model, tmp_path / "model.h5"))[0], [[2, 6]])
    assert_close(keras.models.clone_model(model).get_weights(), [[1, 1]])


@pytest.mark.parametrize("value, text", [(((None,), "ones"), "known"), (((2,), "noes"), "initialiser")])
def test_a_bad_shape_or_initialiser(value, text):
    with raises(tfgrad2.ContractError, "'w'", text):
        OpLayer(gain, weights={"w": value})


@pytest.mark.skipif(
    not is_keras_3(tf.keras), reason="only Keras 3 pickles a model without going through save"
)
def test_a_pickle_is_refused_as_a_file_is_but_a_deep_copy_is_not():
    model = model_of(tf.keras, tfgrad2.with_gradient(np.square, lambda op, dy: dy))
    with raises(tfgrad2.ContractError, "export_name="):
        pickle.dumps(model)
    assert_close(observe(copy.deepcopy(model))[0], X**2)
