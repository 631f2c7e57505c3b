"""Each form of import that `tfgrad2 migrate --tf1` writes runs, and binds the names that it did."""

import importlib.util

import pytest

from tests.support import TF, run_python
from tfgrad2.cli.porting import engine

IMPORTS = """
import importlib, sys
import tensorflow as tf
import tensorflow.compat.v1 as v1
import tensorflow.contrib.slim
import tensorflow.contrib.layers as contrib_layers
from tensorflow import *
from tensorflow.compat import v1 as also_v1
from tensorflow.contrib.rnn import *
from tensorflow.keras.layers import Dense
from tensorflow.python.framework import ops

def late():
    import tensorflow.contrib.rnn
    return tensorflow

by_string = importlib.import_module("tensorflow"), __import__("tensorflow")
for module in (v1, also_v1, tensorflow, late(), *by_string):
    assert module.placeholder is placeholder is tf.placeholder
assert tensorflow.contrib.slim.conv2d is contrib_layers.conv2d
assert LSTMCell is tf.nn.rnn_cell.LSTMCell and Dense is tf.keras.layers.Dense
x = placeholder(float32, [2])
assert isinstance(x, ops.Tensor)
sys.stdout.write(str(Session().run(2 * x, {x: [1, 2]})))
"""


@pytest.mark.slow
def test_the_rewritten_imports_run():
    if TF >= (2, 0) and importlib.util.find_spec("tf_slim") is None:
        pytest.skip("on TF2, tf.contrib needs the extra tfgrad2[tf1]")
    ported, _ = engine.port(IMPORTS, lambda name: False, tf1=True)
    assert "import tensorflow" not in ported and "from tensorflow" not in ported
    assert run_python(ported).splitlines()[-1] == "[2. 4.]"
