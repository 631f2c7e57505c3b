"""What `tfgrad2 migrate` assumes of TensorFlow, and the numbers of the rules whose bodies it rewrites."""

import inspect

import pytest
import tensorflow as tf

from tests.support import TF, assert_close
from tfgrad2.cli.porting import engine, stock_names
from tfgrad2.cli.porting.fixers import kernels
from tfgrad2.testing import run

MODULE = """
import tensorflow as tf
from tensorflow.python.ops import gen_math_ops, gen_nn_ops

def f(x):
    @tf.RegisterGradient("Migrated")
    def rule(op, dy):
        return {}

    with tf.get_default_graph().gradient_override_map({{"Relu": "Migrated"}}):
        return tf.nn.relu(x)
"""
# For x = [[3, -1], [-2, 1]] and dy = [[1, 2], [3, 4]]. Only the first row of x has a positive sum.
RULES = {
    "tf.where(tf.reduce_sum(op.inputs[0], 1) > 0, dy, tf.zeros_like(dy))": [[1, 2], [0, 0]],
    "2 * gen_nn_ops._relu_grad(dy, op.outputs[0])": [[2, 0], [0, 8]],
    "gen_math_ops._tanh_grad(op.outputs[0], dy)": [[-8, 2], [3, 0]],
    "gen_nn_ops._relu6_grad(*[dy, 3 * op.inputs[0]])": [[0, 0], [0, 4]],
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rewritten_rule_gives_its_tf1_numbers(rule, mode):
    module = {}
    exec(engine.port(MODULE.format(rule), lambda name: False)[0], module)
    _, (gradient,) = run(module["f"], [[3.0, -1.0], [-2.0, 1.0]], mode=mode, dy=[[1.0, 2.0], [3.0, 4.0]])
    assert_close(gradient, RULES[rule])


CELL = """
import tensorflow as tf

class Snap(tf.keras.layers.Layer):
    def __init__(self):
        pass

    def __call__(self, x):
        with tf.get_default_graph().gradient_override_map({"Round": "Identity"}):
            return tf.round(x)
"""


def test_a_ported_cell_that_never_calls_its_parents_init_still_runs(mode):
    module = {}
    exec(engine.port(CELL, lambda name: False)[0], module)
    _, (gradient,) = run(lambda x: module["Snap"]()(3 * x), [0.3, 1.6], mode=mode)
    assert_close(gradient, [3, 3])


def test_the_kernels_take_the_listed_keywords():
    for op, keywords in kernels.PARAMETERS.items():
        kernel = getattr(tf.raw_ops, op)
        # TF2 put `explicit_paddings` among them, which is why the port names each argument.
        taken = [name for name in inspect.signature(kernel).parameters if name != "explicit_paddings"]
        assert taken == [*keywords, "name"]


@pytest.mark.once
def test_tensorflows_names_are_known():
    from tensorflow.python.framework import ops

    entries = ops._gradient_registry._registry.items()
    own = {name for name, entry in entries if getattr(entry["type"], "__module__", "").endswith("_grad")}
    assert "Relu" in own
    assert own <= stock_names.GRADIENTS
    assert {name for name in dir(tf.raw_ops) if name[0].isupper()} <= stock_names.OP_TYPES
    top_level = {name for name in stock_names.TF1_ONLY if "." not in name}
    assert top_level & set(dir(tf)) == (top_level if TF < (2, 0) else set())
