"""Code that closes over configs, data files, large tables, and containers that also hold tensors."""

import argparse
import collections
import configparser
import io
import threading

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.ordinary.harness import X, check
from tfgrad2 import tf_fn, with_gradient


def scaled_square(read):
    """`read() * x**2`, where both passes call `read`."""
    return with_gradient(lambda x: read() * x * x, lambda op, dy: 2 * read() * op.inputs[0] * dy)


def ini_file():
    config = configparser.ConfigParser()
    config.read_string("[model]\nk = 3\n[logging]\nformat = %(asctime)s %(message)s\n")
    return lambda: config.getfloat("model", "k")


def npz_file():
    file = io.BytesIO()
    np.savez(file, k=3.0, meta={"run": 1})  # Reading `meta` would need pickle, and raise.
    file.seek(0)
    data = np.load(file)
    return lambda: float(data["k"])


class AttributeDict(dict):
    __getattr__ = dict.__getitem__  # A missing attribute is a KeyError.


def attribute_dict():
    config = AttributeDict(k=3.0)
    return lambda: config.k


def growing_tree():
    class Tree(dict):
        def __getattr__(self, name):
            return self.setdefault(name, Tree())

    config = Tree(k=3.0)
    return lambda: config.k * len(config)  # Any other attribute that is read changes the length.


def flags_with_a_lock_and_a_cycle():
    flags = argparse.Namespace(k=3.0, lock=threading.Lock())
    flags.parent = flags
    return lambda: flags.parent.k


def unread_property():
    class Settings:
        k = 3.0

        @property
        def dataset(self):
            pytest.fail("nothing in the program reads this property")

    settings = Settings()
    return lambda: settings.k


def generator_of_batches():
    state = {"k": 3.0, "batches": iter(range(5))}
    return lambda: state["k"] * state["batches"].__length_hint__() / 5


def large_table():
    table = [3.0] * 10**6
    return lambda: table[7]


CONFIGS = [
    ini_file,
    npz_file,
    attribute_dict,
    growing_tree,
    flags_with_a_lock_and_a_cycle,
    unread_property,
    generator_of_batches,
    large_table,
]


@pytest.mark.once
@pytest.mark.parametrize("config", CONFIGS)
def test_numpy_code_reads_one_setting(config, mode):
    check(scaled_square(config()), X, mode=mode, value=3 * X**2, gradient=6 * X)


@pytest.mark.once
@pytest.mark.parametrize("config", CONFIGS)
def test_a_rule_over_a_function_reads_one_setting(config):
    read, rounded = config(), tf.function(lambda x: tf.round(x), autograph=False)

    def rule(op, dy):
        return read() * dy

    def program(x):
        with tfgrad2.override_gradients({"Round": rule}):
            return rounded(x)

    check(program, X, mode="eager", gradient=[3, 3], traces_itself=True)


def test_a_rule_reads_a_config_and_counts_its_calls(mode):
    config, calls = AttributeDict(k=3.0), collections.Counter()

    def rule(op, dy):
        calls[op.type] += 1
        return config.k * dy

    check(tfgrad2.override_gradients({"Round": rule})(lambda x: tf.round(x)), X, mode=mode, gradient=[3, 3])
    assert set(calls) == {"Round"}


def test_a_table_is_never_walked(mode):
    class Table(list):
        def __iter__(self):
            pytest.fail("the program only indexes this table")

    table = Table([3.0] * 10)
    check(scaled_square(lambda: table[7]), X, mode=mode, gradient=6 * X)


def namedtuple_field(x):
    batch = collections.namedtuple("Batch", "x weight")(x, 3.0)
    return lambda: batch.weight


def dict_entry(x):
    state = collections.OrderedDict(x=x, dt=3.0)
    return lambda: state.get("dt", 1.0)


def length_of_a_history(x):
    history = [x] * 3
    return lambda: len(history)


def shape_of_the_tensor(x):
    return lambda: int(x.shape[0]) + 1


@pytest.mark.parametrize("reader", [namedtuple_field, dict_entry, length_of_a_history, shape_of_the_tensor])
def test_a_closure_that_also_holds_the_watched_tensor(reader, mode):
    check(lambda x: scaled_square(reader(x))(x), X, mode=mode, gradient=6 * X)


def test_a_method_of_a_module_that_has_weights(mode):
    class Model(tf.Module):
        def __init__(self):
            super().__init__()
            self.w, self.k = tf.compat.v2.Variable(np.float64(2)), 3.0

        @with_gradient(grad=lambda op, dy: op.instance.k * dy)
        def simulate(self, x):
            return self.k * x

    model = Model()
    check(lambda x: model.simulate(model.w * x), X, mode=mode, value=6 * X, gradient=[6, 6])


def test_tensorflow_code_that_closes_over_a_constant(mode):
    grid = tf.constant(X)
    op = with_gradient(tf_fn(lambda x: grid * x), tf_fn(lambda op, dy: grid * dy))
    check(op, X, mode=mode, value=X**2, gradient=X)
