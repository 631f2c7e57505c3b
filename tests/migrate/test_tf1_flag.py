"""`check --tf1` and `migrate --tf1` as commands. The forms of import are in fixers.txt."""

import json
from pathlib import Path

import pytest

from tests.migrate.samples import AFTER, BEFORE
from tests.migrate.test_command_line import SWAP, steps, write
from tests.migrate.test_files import FORMS
from tests.migrate.test_notebooks import PATH, notebook, sources

pytestmark = pytest.mark.once

ON_TF1 = AFTER.replace("import tensorflow", "import tfgrad2.tf1")


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_a_file_keeps_its_form(command, form):
    Path("a.py").write_bytes(form(BEFORE))
    assert command("migrate", "--write", "--tf1", ".").status == 0
    assert Path("a.py").read_bytes() == form(ON_TF1)


def test_files_without_an_idiom_are_ported_and_a_second_run_changes_nothing(command):
    model, plain = write("net/model.py", "from keras.layers import Dense\n"), write("b.py", "import numpy\n")
    result = command("migrate", "--write", "--tf1", ".")
    assert result.err.startswith("Changed 1 of 2 files: 1 fixed")
    assert model.read_text() == "from tfgrad2.tf1.standalone_keras.layers import Dense\n"
    assert plain.read_text() == "import numpy\n"
    for flags in (["--tf1"], []):
        again = command("migrate", *flags, ".")
        assert (again.status, again.out, steps(again)) == (0, "", [])


def test_the_flag_may_come_after_a_plain_migrate(command):
    path = write("a.py", AFTER)
    command("migrate", "--write", "--tf1", ".")
    assert path.read_text("utf-8") == ON_TF1


def test_a_notebook(command):
    before = ["import tensorflow", "!pip install tensorflow\nimport tensorflow as tf", "%time import keras"]
    PATH.write_text(json.dumps(notebook([*before, "x = 1\ntf.contrib.seq2seq.sequence_loss"])))
    result = command("migrate", "--write", "--tf1", ".")
    assert sources()[:3] == [before[0], "!pip install tensorflow\nimport tfgrad2.tf1 as tf", before[2]]
    assert result.err.startswith("saliency.ipynb:2:1: TG014 (cell 4) tf.contrib.seq2seq is gone")
    assert "Not read: saliency.ipynb: cell 3 mentions keras in a line magic." in result.err


def test_check_lists_the_names_that_are_gone_before_and_after_the_port(command):
    write("a.py", "import tensorflow as tf\nfrom tensorflow.examples.tutorials.mnist import input_data\n")
    write("b.py", "from common import *\n\nmodel = tf.estimator.Estimator(tf.layers.dense)\n")
    assert command("check", ".").status == 0
    for _ in range(2):
        result = command("check", "--tf1", ".")
        first, second = result.out.splitlines()
        assert first.startswith("a.py:2:") and "TG014 tf.examples is gone" in first
        assert "Use tf.keras.datasets." in first
        assert second.startswith("b.py:3:9: TG014 tf.estimator is gone")
        ported = command("migrate", "--write", "--tf1", ".")
        assert result.status == ported.status == 1
        assert steps(ported)[0].startswith("  1. Edit a.py, b.py by hand, at TG014 above")


@pytest.mark.parametrize(
    ("own", "user", "stays"),
    [
        ("keras/__init__.py", "examples/train.py", True),
        ("scripts/keras.py", "scripts/train.py", True),
        ("scripts/keras.py", "other/train.py", False),
        ("keras/demo.py", "train.py", False),
        ("package/keras.py", "package/train.py", False),
    ],
)
def test_an_import_of_the_projects_own_keras_stays(command, own, user, stays):
    write("package/__init__.py", ""), write(own, "")
    path = write(user, "import keras\n")
    command("migrate", "--write", "--tf1", ".")
    assert (path.read_text() == "import keras\n") == stays


def test_python_2_that_imports_tensorflow_is_told_to_convert_first(command):
    text = "import tensorflow as tf\nprint 'a'\n"
    path = write("old.py", text)
    result = command("migrate", "--write", "--tf1", ".")
    assert (result.status, path.read_text()) == (2, text)
    assert result.err.startswith("old.py:2:") and "Convert it to Python 3 first" in result.err


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("import tensorflow as tf\nx = tf.placeholder(t)\ntf.layers.dense(x)", "tf.layers, tf.placeholder"),
        ("import tensorflow.compat.v1 as v1\nv1.layers.dense(x)", "tf.layers"),
        ("import tensorflow as tf\ntf.compat.v1.placeholder(t)", "tf.placeholder"),
        ("import tensorflow.contrib.slim as slim", "tf.contrib"),
        ("from tensorflow import nn, contrib", "tf.contrib"),
        ("import tensorflow as tf\ntf.keras.layers.Dense(model.layers)  # tf.contrib", None),
    ],
)
def test_without_the_flag_migrate_names_it_where_the_code_needs_it(command, text, named):
    write("a.py", text)
    expected = f"  1. The code uses {named}. To run it on TF2 as it is, add --tf1"
    assert [step[: len(expected)] for step in steps(command("migrate", "."))] == ([expected] if named else [])


def test_what_only_a_tape_meets_is_said_to_be_able_to_wait(command):
    write("a.py", SWAP)
    assert steps(command("migrate", "--tf1", "."))[0].startswith(
        "  1. Leave TG006 until you replace sessions"
    )


def test_the_next_steps_name_the_extra_and_a_strict_proof(command):
    write("a.py"), write("requirements.txt", "tfgrad2\n")
    require, compare = steps(command("migrate", "--write", "--tf1", "."))
    assert "Add tfgrad2[tf1] to the project's requirements" in require
    assert "tfgrad2 compare --steps 5 --strict truth.npz SCRIPT" in compare
