"""The object that `with_gradient` returns, and the `Op` that a gradient gets."""

import copy
import dataclasses
import inspect
import pickle
import sys

import cloudpickle
import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.contract.ops import X, cube, gradient_of
from tests.support import assert_close, run_python
from tfgrad2 import shapes, tf_fn, with_gradient
from tfgrad2.testing import run


@tf_fn
def five_times(op, dy):
    return 5 * dy


@with_gradient(grad=five_times)
def power(x, n=3):
    """x to the n."""
    return x**n


class Model:
    k = 2.0

    @with_gradient(grad=five_times)
    def scale(self, x):
        return self.k * x

    @staticmethod
    @with_gradient(grad=five_times)
    def double(x):
        return 2 * x

    @classmethod
    @with_gradient(grad=five_times)
    def of_class(cls, x):
        return cls.k * x

    square = with_gradient(np.square, five_times)


def op_of_call(fwd, *args, **keywords):
    seen = []
    op = with_gradient(
        fwd, lambda op, *dys: seen.append(op) or [None] * len(args), **keywords.pop("options", {})
    )
    run(lambda *xs: op(*xs, **keywords), *args, mode="eager")
    return seen[0]


def test_an_op_looks_like_its_forward():
    assert (power.__name__, power.__doc__, str(inspect.signature(power))) == (
        "power",
        "x to the n.",
        "(x, n=3)",
    )
    assert str(inspect.signature(Model().scale)) == "(x)"
    assert repr(cube) == "<tfgrad2 op 'cube'>"


def test_any_label_is_a_valid_name(mode):
    assert_close(run(with_gradient(np.square, five_times, name="x² / <é>"), X, mode=mode)[1][0], [5, 5])


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))], ids=["copy", "pickle"]
)
@pytest.mark.parametrize(
    "op, expected",
    [
        (power, [1, 8]),
        (with_gradient(np.square, five_times, shape=shapes.like(0)), [1, 4]),
        (with_gradient(power._function, five_times, shape="()->()"), [1, 8]),
        (Model().scale, [2, 4]),
        (Model().double, [2, 4]),
        (Model.of_class, [2, 4]),
        (Model().square, [1, 4]),
    ],
    ids=["decorated", "ufunc", "shadowed", "method", "static", "class", "attribute"],
)
def test_an_op_pickles_when_its_parts_do(clone, op, expected):
    y, (dx,) = run(clone(op), X, mode="eager")
    assert_close([y, dx], [expected, [5, 5]])


def test_the_op_is_frozen_and_complete():
    op = op_of_call(power._function, X, options={"name": "label"})
    assert isinstance(op, tfgrad2.Op)
    assert (op.name, op.kwargs, op.saved, op.instance) == ("label", {"n": 3}, None, None)
    assert_close(op.inputs + op.outputs, [[1, 2], [1, 8]])
    with pytest.raises(dataclasses.FrozenInstanceError):
        op.name = "other"


def test_a_default_that_an_input_fills_is_no_keyword():
    assert op_of_call(power._function, X, 2).kwargs == {}


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_forward_is_uncast_and_pickles_although_a_decorator_took_the_name(module):
    forward = module.loads(module.dumps(op_of_call(power._function, X, n=2).forward))
    y = forward(np.array([3.0]))
    assert (y.dtype, y.tolist()) == (np.float64, [9])


@pytest.mark.once
def test_forward_needs_no_tensorflow(tmp_path):
    forward = op_of_call(
        lambda x, n: ((x**n, x), None), X, n=2, options={"saves": True, "dtype": (None, None)}
    ).forward
    (tmp_path / "forward").write_bytes(cloudpickle.dumps(forward))
    code = """
        import pickle, sys
        square, same = pickle.load(open("forward", "rb"))([3.0])
        print(square, same, "tensorflow" in sys.modules)
    """
    assert run_python(code, cwd=tmp_path).strip() == "[9.] [3.] False"


@pytest.mark.once
def test_an_op_of_a_script_pickles_both_ways(tmp_path):
    code = """
        import pickle, cloudpickle, tensorflow as tf, tfgrad2
        tf.compat.v1.enable_eager_execution()

        def grad(op, dy):
            return dy

        @tfgrad2.with_gradient(grad=grad)
        def cube(x):
            return x**3

        print([float(pickle.loads(m.dumps(cube))(2.0)) for m in (pickle, cloudpickle)])
    """
    assert run_python(code).strip() == "[8.0, 8.0]"


@pytest.mark.parametrize("fwd", [np.square, tf_fn(lambda x: x * x)], ids=["ufunc", "tf_fn"])
def test_an_op_keeps_its_gradient_as_the_argument_of_a_tf_function_and_as_one(fwd):
    op, x = with_gradient(fwd, five_times), tf.constant(X)
    assert_close(tf.function(lambda f, x: gradient_of(f)(x))(op, x), [5, 5])
    assert_close(gradient_of(tf.function(op))(x), [5, 5])


def test_a_tensor_is_an_input_whatever_its_parameter_is_called(mode):
    op = with_gradient(lambda cls, box: cls * box, lambda op, dy: (dy * op.inputs[1], dy * op.inputs[0]))
    assert_close(run(op, X, 3 * X, mode=mode)[1], [3 * X, X])


@pytest.mark.skipif(
    sys.version_info < (3, 14), reason="earlier releases of Python evaluate annotations at once"
)
def test_annotations_may_name_what_only_a_type_checker_imports():
    def fwd(x: Array, n: Count = 2) -> Array:  # noqa: F821
        return x**n

    def grad(op: Op, dy: Array) -> Array:  # noqa: F821
        return 5 * dy

    def shape(x: Shape) -> Shape:  # noqa: F821
        return x

    ops = with_gradient(fwd, grad, shape=shape), with_gradient(tf_fn(fwd), tf_fn(grad))
    for op in (*ops, tf.function(ops[0])):
        assert_close(run(op, X, mode="eager")[1][0], [5, 5])
    assert_close(run(tfgrad2.straight_through(fwd), X, mode="eager")[1][0], [1, 1])
    assert_close(run(lambda x: ops[0](x, n=3), X, mode="graph")[0], X**3)
