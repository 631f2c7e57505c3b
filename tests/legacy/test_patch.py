"""`compat.patch` and `tfgrad2 run`: TF1 code gives its TF 1.15 numbers without an edit."""

import builtins
import importlib
import sys

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.legacy.conftest import forgetting
from tests.legacy.test_programs import EXPECTED, PROGRAMS, assert_right
from tests.support import TF, assert_close, raises
from tfgrad2.compat import patch
from tfgrad2.testing import run

v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore::tfgrad2.OverrideWarning")
on_tf2 = pytest.mark.skipif(TF < (2, 0), reason="TF1 has one set of names")


@pytest.fixture
def load(write, tmp_path):
    with forgetting(tmp_path, PROGRAMS):
        sys.path[:0] = [str(tmp_path), str(PROGRAMS)]
        importlib.invalidate_caches()
        yield importlib.import_module


def quantize(x):
    with v1.get_default_graph().gradient_override_map(op_type_map={"Round": "Identity"}):
        return tf.round(x) + x


def slope(function, mode="eager"):
    return run(function, 0.5, mode=mode)[1][0].item()


@pytest.mark.slow
def test_unedited_programs_are_right_at_every_step(load, mode):
    with patch(v1=list(EXPECTED)):
        for name in [*EXPECTED, *EXPECTED]:
            assert_right(load(name), mode)


@pytest.mark.slow
def test_unedited_programs_are_right_under_autograph(load):
    with patch(v1=list(EXPECTED)):
        for name in EXPECTED:
            assert_right(load(name), "tape_in_function", tf.function(load(name).f))


def test_a_tape_in_converted_code():
    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = quantize(x)
        return tape.gradient(y, x)

    with patch():
        assert gradient(tf.constant(0.5)).numpy() == 2


def test_the_last_block_undoes_it():
    def state():
        methods = tf.Graph.gradient_override_map, tf.RegisterGradient.__call__, type(tf.constant(1)).graph
        return (*methods, v1.py_func, tf.numpy_function, builtins.__import__)

    before = state()
    with pytest.raises(ZeroDivisionError), patch(v1=["some_library"]):
        with patch():
            kept = v1.py_func
        assert slope(quantize) == 2
        raise ZeroDivisionError
    assert state() == before
    assert slope(quantize) == 1
    assert kept(lambda x: x, [tf.ones(2)], [tf.float32])[0].shape == ()  # As the stock function does.


def test_names_that_were_imported_before(write, load):
    imports = "from tensorflow.compat.v1 import RegisterGradient, py_func"
    early = load(write("early.py", imports, header="")[:-3])
    with patch():
        for _ in range(2):
            early.RegisterGradient("Early")(lambda op, dy: dy)
        assert early.py_func(np.square, [[3.0, 4.0]], [tf.float32])[0].numpy().tolist() == [9, 16]


def test_the_libraries_keep_the_stock_functions(mode):
    @tf.custom_gradient
    def doubled(x):
        return tf.identity(x), lambda dy: 2 * dy

    tripled = tfgrad2.with_gradient(np.negative, lambda op, dy: 3 * dy)
    with patch():
        assert slope(tf.function(lambda x: quantize(tripled(doubled(x)))), mode) == 12


def test_numpy_function_in_the_idiom(mode):
    def rule(op, dy):
        return dy * tf.numpy_function(lambda x: 2 * x, [op.inputs[0]], [tf.float32])[0]

    def square(x):
        tf.RegisterGradient("PatchedSquare")(rule)
        with v1.get_default_graph().gradient_override_map({"PyFunc": "PatchedSquare"}):
            return tf.numpy_function(np.square, [x], [tf.float32], name="square")[0]

    with patch():
        y, (dx,) = run(square, [3.0, 4.0], mode=mode)
    assert_close([y, dx], [[9, 16], [6, 8]])


def test_other_code_sees_tf2():
    x = tf.constant(1.0)
    with patch():
        assert not hasattr(x, "graph")
        assert tf.numpy_function(lambda x: np.float64(x), [x], tf.float32).dtype == tf.float64


@on_tf2
@pytest.mark.parametrize(
    ("statement", "expression", "expected"),
    [
        ("import tensorflow as tf", "tf", "tf.compat.v1"),
        ("from tensorflow import where", "where", "v1.where"),
        ("from tensorflow import *", "log", "v1.log"),
        ("from tensorflow.train import AdamOptimizer", "AdamOptimizer", "v1.train.AdamOptimizer"),
        ("import tensorflow.nn as nn", "nn.dropout", "v1.nn.dropout"),
        ("import tensorflow.compat.v2 as tf", "tf.where", "tf.where"),
        ("from tensorflow.compat import v2", "v2.where", "tf.where"),
        ("import tensorflow.python.framework.ops as ops", "ops.Graph", "tf.Graph"),
        ("import tensorflow.python.framework.ops", "tensorflow.where", "v1.where"),
        ("from tensorflow.python.framework import ops", "ops.Graph", "tf.Graph"),
        ("def late():\n    import tensorflow\n    return tensorflow", "late()", "tf.compat.v1"),
    ],
)
def test_imports_in_a_v1_package(write, load, statement, expression, expected):
    write("old/__init__.py", "", header="")
    write("old/inner.py", statement, header="")
    write("older.py", "import tensorflow as tf", header="")
    with patch(v1=["old"]):
        assert eval(expression, vars(load("old.inner"))) is eval(expected)
        assert load("older").tf is tf


@on_tf2
def test_a_module_that_is_imported_already(write, load):
    load(write("early.py", "")[:-3])
    with pytest.warns(UserWarning, match="early has imported TensorFlow already"), patch(v1="early"):
        pass


@pytest.mark.once
@pytest.mark.parametrize("names", [[np], ["src/model.py"], [""], None])
def test_v1_takes_module_names(names):
    with raises(tfgrad2.ContractError, "module names"):
        patch(v1=names)
    assert slope(quantize) == 1


@pytest.mark.once
def test_a_missing_private_name_patches_nothing(monkeypatch):
    owner = next(base for base in type(tf.constant(1)).__mro__ if "graph" in vars(base))
    for base in type(tf.constant(1)).__mro__[::-1]:
        if "graph" in vars(base) and base is not owner:
            monkeypatch.delattr(base, "graph")
    monkeypatch.delattr(owner, "graph")
    with raises(tfgrad2.UnsupportedError, "lacks EagerTensor.graph"):
        patch()
    monkeypatch.undo()
    assert slope(quantize) == 1
