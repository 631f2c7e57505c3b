import copy
import gc
import pickle
import uuid

import pytest
import tensorflow as tf

from tests.compat import stock
from tests.compat.stock import assert_as_in_tf1
from tests.support import assert_close, raises
from tfgrad2 import ContractError, OverrideWarning, compat
from tfgrad2.overrides._tf import op_tables
from tfgrad2.testing import run

X = [0.3, -1.6]


def times(factor):
    return lambda op, dy: factor * dy


def test_names_functions_built_in_names_and_nesting(mode):
    def program(api, x):
        doubled = api.register_to_random_name(times(2.0))
        with api.gradient_override_map({"Round": doubled, "Sign": "Identity", "Tanh": times(3.0)}):
            with api.gradient_override_map({"Round": times(5.0)}):
                inner = tf.round(x)
            return inner + tf.round(tf.tanh(tf.sign(x)))

    assert_close(assert_as_in_tf1(program, X, mode=mode)[1][0], [11.0, 11.0])


@pytest.mark.filterwarnings("error::tfgrad2.OverrideWarning")
def test_unknown_ops_and_unused_names_are_tolerated(mode):
    def program(api, x):
        with api.gradient_override_map({"NoSuchOp": "Identity", "Relu": "Unknown", "Round": "Identity"}):
            return tf.round(x)

    assert_close(assert_as_in_tf1(program, X, mode=mode)[1][0], [1.0, 1.0])


def test_a_scope_around_the_backward_pass_alone_warns_at_the_callers_line():
    with pytest.warns(OverrideWarning, match="matched no op") as caught:
        with compat.gradient_override_map({"Relu": "Identity"}):
            tf.square(X)
    assert __file__ in [warning.filename for warning in caught]


@pytest.mark.parametrize("register", [tf.RegisterGradient, compat.RegisterGradient], ids=["stock", "compat"])
def test_a_name_is_registered_after_its_scope(mode, register):
    def program(api, x):
        name = uuid.uuid4().hex
        with api.gradient_override_map({"Round": name}):
            y = tf.round(x)
        register(name)(times(4.0))
        return y

    assert_close(assert_as_in_tf1(program, X, mode=mode)[1][0], [4.0, 4.0])


def test_a_name_that_is_never_registered_is_an_error(mode):
    def program(x):
        with compat.gradient_override_map({"Round": "Identiy"}):
            return tf.round(x)

    with raises(ContractError, "'Identiy'", "'Identity'"):
        run(program, X, mode=mode)


def test_a_fixed_name_is_registered_again_and_each_op_keeps_its_own_gradient(mode):
    @compat.gradient_override_map({"Round": "Scaled by the call"})
    def rounded(x):
        return tf.round(x)

    def scaled(x, factor):
        compat.RegisterGradient("Scaled by the call")(times(factor))
        return rounded(x)

    assert_close(run(lambda x: scaled(x, 2.0) + scaled(x, 30.0), X, mode=mode)[1][0], [32.0, 32.0])


def test_a_name_that_stock_code_registered_is_shadowed_for_compat_alone(mode):
    name = stock.register_to_random_name(times(2.0))
    compat.RegisterGradient(name)(times(3.0))
    for api, where, expected in ((compat, mode, 3.0), (stock, "graph", 2.0)):

        def program(x, api=api):
            with api.gradient_override_map({"Round": name}):
                return tf.round(x)

        assert_close(run(program, X, mode=where)[1][0], [expected] * 2)


@pytest.mark.parametrize("mode", ["graph"])
def test_a_stock_map_finds_both_kinds_of_name(mode):
    def program(x):
        compat.RegisterGradient("For a stock map")(times(2.0))
        with stock.gradient_override_map(
            {"Round": "For a stock map", "Sign": compat.register_to_random_name(times(3.0))}
        ):
            y = tf.round(tf.sign(x))
        gc.collect()
        return y

    assert_close(run(program, X, mode=mode)[1][0], [6.0, 6.0])


def test_registering_at_every_step_does_not_grow_the_registry():
    x = tf.constant(X)

    def step(factor):
        def gradient(op, dy):
            assert name  # A closure over its own name must not keep the entry alive.
            return factor * dy

        compat.RegisterGradient("Every step")(times(factor))
        name = compat.register_to_random_name(gradient)
        with tf.GradientTape() as tape, compat.gradient_override_map({"Round": name, "Sign": "Every step"}):
            tape.watch(x)
            y = tf.round(tf.sign(x))
        assert_close(tape.gradient(y, x).numpy(), [factor**2] * 2)

    def names_after(count):
        for factor in range(count):
            step(float(factor))
        gc.collect()
        return len(op_tables.gradient_names())

    assert names_after(1) == names_after(30)


def test_registering_none_means_no_gradient(mode):
    def program(x):
        with compat.gradient_override_map({"Square": compat.register_to_random_name(None)}):
            return tf.square(x) + x

    assert_close(run(program, X, mode=mode)[1][0], [1.0, 1.0])


def test_a_random_name_is_a_string_that_copies_and_pickles():
    name = compat.register_to_random_name(times(2.0))
    assert name == pickle.loads(pickle.dumps(name)) == copy.deepcopy(name)
    assert name != compat.register_to_random_name(times(2.0))


def test_a_function_is_traced_once_for_one_gradient():
    traces, gradient = [], times(2.0)
    rounded = tf.function(lambda x: traces.append(1) or tf.round(x), autograph=False)
    for _ in range(3):
        with compat.gradient_override_map({"Round": gradient}):
            rounded(tf.constant(X))
    assert len(traces) == 1


def test_bad_arguments():
    with raises(ContractError, "Relu has a gradient already", "gradient_override_map"):
        compat.RegisterGradient("Relu")(times(2.0))
    with raises(ContractError, "takes a name"):
        compat.RegisterGradient(times(2.0))
    with raises(ContractError, "grad(op, *dys)"):
        compat.register_to_random_name("Name")
    with raises(ContractError, "Expected a dict"):
        compat.gradient_override_map("Relu")


@pytest.mark.parametrize("mode", ["graph"])
@pytest.mark.parametrize("place", ["top", "cond", "import"])
def test_a_graph_stores_the_name_and_trains_without_tfgrad2(mode, place):
    v1, name = tf.compat.v1, stock.register_to_random_name(times(2.0))
    with tf.Graph().as_default() as source:
        tf.round(tf.sign(v1.placeholder(tf.float32, [2], "x")), name="y")
    with tf.Graph().as_default() as graph:
        x = tf.constant(X, name="x")
        with compat.gradient_override_map({"Sign": "Identity", "Round": name}):
            if place == "import":
                (y,) = v1.import_graph_def(source.as_graph_def(), {"x": x}, ["y:0"])
            else:
                y = (
                    tf.cond(x[0] > 0, lambda: tf.round(tf.sign(x)), lambda: x)
                    if place == "cond"
                    else tf.round(tf.sign(x))
                )
        tf.identity(y, name="out")
    stored = graph.as_graph_def()
    for node in [*stored.node, *(node for function in stored.library.function for node in function.node_def)]:
        if "_tfgrad2_rule" in node.attr:  # As for another process, where the token means nothing.
            node.attr["_tfgrad2_rule"].s = b"unknown"
    _, (dx,) = run(lambda x: v1.import_graph_def(stored, {"x": x}, ["out:0"])[0], X, mode=mode)
    assert_close(dx, [2.0, 2.0])


@pytest.mark.parametrize("mode", ["graph"])
def test_a_stored_name_is_still_checked_in_this_process(mode):
    name = stock.register_to_random_name(lambda op, dy: tf.reduce_sum(dy))

    def program(x):
        with compat.gradient_override_map({"Round": name}):
            y = tf.round(x)
        assert y.op.get_attr("_gradient_op_type") == name.encode()
        return y

    with raises(ContractError, "returned shape ()"):
        run(program, X, mode=mode)
