"""TF1 programs give, after `tfgrad2 migrate --write`, the numbers that they gave on TF 1.15.

Each has `INPUT` and `f(x)`. `expected.json` holds the results of the originals on TF 1.15.5: `f(x)`, and the
gradient of the sum of `f(x)` weighted by `WEIGHTS` in turn.
"""

import contextlib
import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support import TF, assert_close
from tfgrad2.cli import main
from tfgrad2.overrides._tf import op_tables
from tfgrad2.testing import run

PROGRAMS = Path(__file__).with_name("programs")
EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
WEIGHTS = [1.0, -2.0, 3.0, -4.0, 5.0]

pytestmark = pytest.mark.filterwarnings("ignore::tfgrad2.OverrideWarning")


@contextlib.contextmanager
def importable(folder):
    """Import programs from `folder`, and afterwards forget them and the names that they registered."""
    known = set(op_tables.gradient_names())
    sys.path.insert(0, str(folder))
    try:
        yield importlib.import_module
    finally:
        sys.path.remove(str(folder))
        for path in folder.glob("*.py"):
            sys.modules.pop(path.stem, None)
        text = "".join(path.read_text() for path in folder.glob("*.py"))
        for name in set(op_tables.gradient_names()) - known:
            if f'"{name}"' in text:
                op_tables.unregister_gradient(name)


def assert_right(program, mode, function=None):
    expected = EXPECTED[program.__name__]
    dy = np.resize(WEIGHTS, np.shape(expected["y"]))
    y, (gradient,) = run(function or program.f, program.INPUT, mode=mode, dy=dy)
    assert_close(y, expected["y"], rtol=1e-5)
    assert_close(gradient, expected["gradient"], rtol=1e-5)


def upgrade(folder):
    from tensorflow.tools.compatibility import ast_edits, tf_upgrade_v2

    for path in folder.glob("*.py"):
        ast_edits.ASTCodeUpgrader(tf_upgrade_v2.TFAPIChangeSpec()).process_file(str(path), str(path))


def migrate(folder):
    assert main(["migrate", "--write", str(folder)]) == 0


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    """The folder of the programs after some steps. Each is made once."""
    folders = {}

    def port(*steps):
        if steps not in folders:
            folders[steps] = tmp_path_factory.mktemp("ported") / "programs"
            shutil.copytree(PROGRAMS, folders[steps])
            for step in steps:
                step(folders[steps])
        return folders[steps]

    return port


@pytest.mark.parametrize("name", EXPECTED)
def test_a_port_is_right_at_every_step(ports, name, mode):
    with importable(ports(migrate)) as load:
        assert_right(load(name), mode)
        known = set(op_tables.gradient_names())
        assert_right(load(name), mode)
        assert set(op_tables.gradient_names()) <= known or mode != "eager"


@pytest.mark.once
@pytest.mark.parametrize("name", EXPECTED)
def test_a_port_is_right_under_autograph(ports, name):
    with importable(ports(migrate)) as load:
        assert_right(load(name), "eager", tf.function(load(name).f))


@pytest.mark.once
@pytest.mark.parametrize("steps", [(upgrade, migrate), (migrate, upgrade)], ids=["before", "after"])
def test_a_port_is_right_beside_tf_upgrade_v2(ports, steps, mode):
    with importable(ports(*steps)) as load:
        for name in EXPECTED:
            assert_right(load(name), mode)


@pytest.mark.skipif(TF >= (2, 0), reason="the originals need tf.get_default_graph and tf.py_func")
@pytest.mark.parametrize("mode", ["graph"])
@pytest.mark.parametrize("name", EXPECTED)
def test_the_expected_numbers_are_those_of_tf1(name, mode):
    with importable(PROGRAMS) as load, tf.Graph().as_default():
        program = load(name)  # Inside the graph, which a program may cache as it is imported.
        x = tf.constant(program.INPUT)
        y = program.f(x)
        dy = np.resize(np.float32(WEIGHTS), np.shape(EXPECTED[name]["y"]))
        with tf.Session() as session:
            y, (gradient,) = session.run((y, tf.gradients(y, x, dy)))
    assert_close(y, EXPECTED[name]["y"])
    assert_close(gradient, EXPECTED[name]["gradient"], rtol=1e-5)
