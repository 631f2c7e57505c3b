"""The truth: TF1's own idioms, run in a graph."""

import contextlib
import uuid

import numpy as np
import tensorflow as tf

import tfgrad2
from tfgrad2.testing import run

v1 = tf.compat.v1


def register_to_random_name(grad_f):
    name = uuid.uuid4().hex
    tf.RegisterGradient(name)(grad_f)
    return name


def gradient_override_map(mapping):
    names = {
        op: rule if isinstance(rule, str) else register_to_random_name(rule) for op, rule in mapping.items()
    }
    return v1.get_default_graph().gradient_override_map(names)


def py_func(func, inp, Tout, stateful=True, name=None, grad=None):
    rules = {"PyFunc": grad, "PyFuncStateless": grad}
    with gradient_override_map(rules) if grad else contextlib.nullcontext():
        return v1.py_func(lambda *xs: func(*xs), inp, Tout, stateful=stateful, name=name)


class _Stock:
    py_func = staticmethod(py_func)
    gradient_override_map = staticmethod(gradient_override_map)
    register_to_random_name = staticmethod(register_to_random_name)


def assert_same(actual, expected):
    """Equal in structure, container types, dtypes, shapes and values."""
    tf.nest.assert_same_structure(actual, expected, check_types=True)
    for got, wanted in zip(tf.nest.flatten(actual), tf.nest.flatten(expected)):
        assert (got is None) == (wanted is None)
        if wanted is not None:
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            if got.dtype.kind in "fc":
                np.testing.assert_allclose(got, wanted, rtol=1e-6)
            else:
                assert got.tolist() == wanted.tolist()


def assert_as_in_tf1(program, *inputs, mode, dy=None):
    """`program(api, *inputs)` gives with `compat`, in `mode`, what it gives with stock TF1 in a graph."""
    expected = run(lambda *xs: program(_Stock, *xs), *inputs, mode="graph", dy=dy)
    assert_same(run(lambda *xs: program(tfgrad2.compat, *xs), *inputs, mode=mode, dy=dy), expected)
    return expected
