"""`tfgrad2.tf1` changes its whole process, so each program here runs in one of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, TF, assert_close, run_python

PROGRAMS = Path(__file__).parent / "programs"
#: What `programs/models.py` prints on TF 1.15, without tfgrad2.
LOSSES = {
    "own_cell": [2.294258, 2.281809, 2.269364],
    "stock_cells": [0.9733, 0.959796, 0.946501],
    "core_layers": [10.616095, 6.76907, 1.615842],
    "slim_layers": [13.334013, 2.011042, 1.419112],
    "keras_layers": [2.338602, 2.29547, 2.250698],
    "callback": [2.895262, 2.136797, 1.60588],
    "embedding": [1.9178, 1.872876, 1.829064],
}
pytestmark = pytest.mark.slow
on_tf2 = pytest.mark.skipif(
    TF < (2,), reason="On TF 1.15 the module is TensorFlow itself, and lacks nothing."
)


def printed(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_unedited_models_train_as_on_tf_1_15():
    found = printed("-m", "tfgrad2", "run", "--tf1", PROGRAMS / "models.py")
    assert list(found) == list(LOSSES)
    assert_close(list(found.values()), list(LOSSES.values()), rtol=2e-5)


@pytest.fixture(scope="module")
def names():
    return printed("-m", "tests.tf1.programs.names")


@pytest.mark.parametrize(
    "case",
    [
        "starts_in_graph_mode",
        "imports_are_attributes",
        "private_modules_are_tensorflows_own",
        "star_imports_and_dir",
        "unknown_names_are_absent",
        "moves_to_tapes",
        pytest.param("standalone_keras", marks=on_tf2),
    ],
)
def test_names(names, case):
    assert names[case] is True


def test_it_is_tensorflow_itself_on_1_15_only(names):
    assert names["is_tensorflow"] is (TF < (2,))


@on_tf2
def test_a_name_that_is_gone_says_so_with_its_successor(names):
    sentence = "tf.contrib.cudnn_rnn is gone from TensorFlow, and tfgrad2.tf1 lacks it. Use tf.keras."
    assert names["gone_attribute"].startswith(f"AttributeError: {sentence}")
    assert names["gone_module"].startswith(f"ImportError: {sentence}")
    assert names["gone_from_import"].startswith("ImportError: tf.contrib.layers.embed_sequence is gone")
    assert names["unknown_module"] == "ModuleNotFoundError: No module named 'tfgrad2.tf1.no_such_thing'"


@on_tf2
def test_the_tables_are_true(names):
    moved_but_absent, gone_but_present = names["table_entries_that_are_wrong"]
    assert moved_but_absent == []
    assert gone_but_present == [] or TF < (2, 16)  # Earlier releases still have some, such as tf.estimator.


@on_tf2
@pytest.mark.once
def test_a_missing_package_gives_the_install_command_when_it_is_first_needed():
    code = """
        import sys
        sys.modules.update(tf_keras=None, tf_slim=None)
        import tfgrad2.tf1 as tf

        def error(expression):
            try:
                eval(expression)
            except ImportError as error:
                return error

        print(tf.Session().run(tf.log(1.0)), error("tf.layers.dense"), error("tf.contrib.rnn.GRUCell"))
        print(error("tf.contrib.slim"))
    """
    keras, slim = run_python(code).splitlines()
    commands = 2 * (TF >= (2, 16))
    assert keras.startswith("0.0 ")
    assert keras.count(f'pip install --no-deps "tf-keras~={TF[0]}.{TF[1]}.0"') == commands
    assert slim.endswith("pip install tf-slim")
