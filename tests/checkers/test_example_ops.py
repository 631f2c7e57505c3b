"""`check_modes` passes every op that an example calls, on the inputs that the example gives it."""

import functools
import re
import runpy

import numpy as np
import pytest
import tensorflow as tf

from tests.support import ROOT
from tfgrad2 import core
from tfgrad2._base import structure
from tfgrad2._op.kernel import Kernel
from tfgrad2.testing import check_modes

MAKES_OPS = re.compile(
    r"(with|reverse|scale|clip)_gradient|straight_?through|GradientReversal", re.IGNORECASE
)
EXAMPLES = [
    path for path in sorted((ROOT / "examples").glob("*.py")) if MAKES_OPS.search(path.read_text("utf-8"))
]


def stand_in(leaf):
    """A graph tensor has no value; this one is in the domain of most functions."""
    if not tf.is_tensor(leaf):
        return leaf
    if isinstance(leaf, tf.Variable) or not hasattr(leaf, "numpy"):
        shape = [2 if size is None else size for size in leaf.shape.as_list()]
        return np.random.RandomState(0).uniform(0.1, 0.9, shape).astype(leaf.dtype.as_numpy_dtype)
    return leaf.numpy()


def record_ops(path, patch):
    """The first call of each op, as a function and its inputs."""
    apply, run_kernel = core._apply, Kernel.__call__
    calls, operands = {}, {}

    def spy_on_call(definition, bound, keywords, cache, in_axes, *args):
        op = functools.partial(apply, definition, bound, keywords, cache, in_axes)
        if definition.identity not in calls:
            calls[definition.identity] = op, structure.map_leaves(stand_in, args, structure.is_input_leaf)
        return op(*args)

    def spy_on_kernel(kernel, *values):
        identity = kernel.plan.definition.identity
        if kernel.role == "fwd" and identity not in operands:
            operands[identity] = structure.unflatten(kernel.plan.inputs, map(np.array, values))
        return run_kernel(kernel, *values)

    patch.setattr(core, "_apply", spy_on_call)
    patch.setattr(Kernel, "__call__", spy_on_kernel)
    runpy.run_path(str(path), run_name="__main__")
    return [(op, operands.get(identity, inputs)) for identity, (op, inputs) in calls.items()]


@pytest.mark.once
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_ops_pass_check_modes(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(path)])
    with monkeypatch.context() as patch:
        ops = record_ops(path, patch)
    assert ops
    for op, inputs in ops:
        check_modes(op, *inputs)
