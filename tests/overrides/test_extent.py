"""Which ops a scope reaches, and which it leaves alone."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.overrides.support import (
    OWN,
    TRIPLED,
    X,
    gradient,
    relu,
    tape_gradient,
    traced,
    triple,
    tripling,
    under,
)
from tests.support import TF, raises
from tfgrad2._base.scopes import suspended
from tfgrad2.testing import run

REVERSE = {"Identity": lambda op, dy: -dy}
RELU = {"Relu": triple}


def loop(body, x):
    return tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, body(y)), (0, x))[1]


def branch(body, x):
    return tf.cond(tf.reduce_sum(x) > -100, lambda: body(x), lambda: x)


def recomputed(body, x):
    with tf.compat.v1.variable_scope("", use_resource=True):  # Up to 2.0, tf.recompute_grad insists.
        return tf.recompute_grad(body)(x)


#: Ways to call a function, and how many times each applies it.
CALLS = {
    "inline": (lambda f, x: f(x), 1),
    "function": (lambda f, x: traced(f)(x), 1),
    "nested_functions": (lambda f, x: traced(lambda x: traced(f)(x))(x), 1),
    "cond": (branch, 1),
    "while_loop": (loop, 2),
    "map_fn": (tf.map_fn, 1),
    "function_in_cond": (lambda f, x: branch(traced(f), x), 1),
    "recompute_grad": (lambda f, x: recomputed(f, x), 1),
    "py_function": (lambda f, x: tf.reshape(tf.py_function(f, [x], x.dtype), [3]), 1),
}


@pytest.fixture(params=CALLS)
def call(request, mode):
    if mode != "graph":
        request.getfixturevalue("control_flow_v2")
    if (request.param, mode) == ("py_function", "tape_over_function") and TF < (2, 10):
        try:
            gradient(lambda x: CALLS["py_function"][0](relu, x), mode=mode)
        except TypeError:
            pytest.skip("This TensorFlow cannot differentiate tf.py_function under a tape over a function")
    return CALLS[request.param]


def test_bodies_are_overridden(overridden, call):
    apply, times = call
    assert overridden(RELU, lambda x: apply(relu, x), X)[1][0].tolist() == [0.0, 3.0**times, 3.0**times]


def test_scope_opened_in_a_body(mode, call):
    apply, times = call
    assert gradient(lambda x: apply(under(RELU, relu), x), mode=mode) == [0.0, 3.0**times, 3.0**times]


def test_only_the_users_identity_is_reversed(mode, call):
    apply, times = call
    model = under(REVERSE, lambda x: apply(lambda x: tf.identity(x) * 3, x))
    assert gradient(model, mode=mode) == [(-3.0) ** times] * 3


def test_identity_passed_as_a_function_is_the_users(overridden):
    assert overridden(REVERSE, lambda x: traced(tf.identity)(x), X)[1][0].tolist() == [-1.0] * 3


def test_identity_of_a_variable_read_or_a_custom_gradient_is_not_the_users(mode):
    @tf.custom_gradient
    def doubled(x):
        return x + 0, lambda dy: 2 * dy

    def model(v):
        return tf.identity(doubled(v.read_value() if hasattr(v, "read_value") else v))

    variable = tf.Variable(X) if tf.executing_eagerly() else X
    assert gradient(under(REVERSE, model), variable, mode) == [-2.0] * 3


def test_custom_gradient_keeps_its_identity_n(mode):
    @tf.custom_gradient
    def doubled(x):
        return x + 0, lambda dy: 2 * dy

    model = under({"IdentityN": lambda op, dy: 5 * dy}, lambda x: tf.identity_n([doubled(x)])[0])
    assert gradient(model, mode=mode) == [10.0] * 3


def test_recompute_grad_adds_no_overridden_op(overridden):
    rules = {"AddV2": lambda op, dy: (5 * dy, None)}

    def model(x):
        return recomputed(lambda x: tf.raw_ops.AddV2(x=x, y=1.0), x)

    assert overridden(rules, model, X)[1][0].tolist() == [5.0] * 3


def test_inner_scope_wins_and_none_restores(mode):
    def model(x):
        with tripling():
            outer = relu(x)
            with tfgrad2.override_gradients({"Relu": lambda op, dy: 10 * dy}):
                inner = relu(x)
            with tfgrad2.override_gradients({"Relu": None}):
                restored = relu(x)
            again = relu(x)
        return outer, inner, restored, again, relu(x)

    for index, expected in enumerate([TRIPLED, [10.0] * 3, OWN, TRIPLED, OWN]):
        assert gradient(lambda x: model(x)[index], mode=mode) == expected  # noqa: B023


def test_outer_rules_for_other_ops_stay(mode):
    model = under({"Round": "Identity"}, under(RELU, lambda x: relu(tf.round(x))))
    assert gradient(model, mode=mode) == TRIPLED


@pytest.mark.parametrize("mode", ["graph"])
def test_stock_map_nests_with_a_scope(mode):
    def stock():
        return tf.compat.v1.get_default_graph().gradient_override_map({"Relu": "Identity"})

    def stock_inside(x):
        with tfgrad2.override_gradients(RELU):
            relu(x)
            with stock():
                return relu(x)

    def stock_outside(x):
        with stock(), tripling():
            return relu(x)

    assert gradient(stock_inside, mode=mode) == [1.0] * 3
    assert gradient(stock_outside, mode=mode) == TRIPLED


def test_suspended_hides_every_scope(mode):
    def model(x):
        with suspended():
            hidden = relu(x)
        return hidden + 10 * relu(x)

    assert gradient(under(RELU, model), mode=mode) == [0.0, 31.0, 31.0]


def test_forward_pass_before_the_scope_is_not_overridden():
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.recompute_grad(relu)(x) + traced(relu)(x) + relu(x)
    with pytest.warns(tfgrad2.OverrideWarning, match="enclose the forward pass"), tripling():
        assert tape.gradient(y, x).numpy().tolist() == [0.0, 3.0, 3.0]


def test_forward_values_and_result_types_do_not_change(mode):
    def model(x):
        parts = tf.split(tf.tanh(relu(x) * 1.1), 3)
        assert isinstance(parts, list)
        return tf.concat(parts, 0)

    assert run(under(RELU, model), X, mode=mode)[0].tobytes() == run(model, X, mode=mode)[0].tobytes()


def test_persistent_tape_and_jacobian():
    x = tf.constant(X)
    reshape_is_untouched = {**RELU, "Reshape": lambda op, dy: (None, None)}
    with tfgrad2.override_gradients(reshape_is_untouched):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = relu(x)
        assert tape.jacobian(y, x).numpy().tolist() == np.diag(TRIPLED).tolist()
    assert tape.gradient(y, x).numpy().tolist() == TRIPLED


@pytest.mark.usefixtures("control_flow_v2")
class TestVectorizedMap:
    ROWS = np.array([[3.0, 4.0], [-1.0, 12.0]], np.float32)
    RULES = {"Relu": lambda op, dy: dy * tf.reduce_sum(op.inputs[0])}  # noqa: RUF012
    EXPECTED = [[7.0, 7.0], [11.0, 11.0]]  # noqa: RUF012

    def test_rule_sees_one_example(self, overridden):
        assert (
            overridden(self.RULES, lambda x: tf.vectorized_map(relu, x), self.ROWS)[1][0].tolist()
            == self.EXPECTED
        )

    def test_scope_in_the_mapped_function(self, mode):
        assert (
            gradient(lambda x: tf.vectorized_map(under(self.RULES, relu), x), self.ROWS, mode)
            == self.EXPECTED
        )

    def test_per_example_gradients(self, mode):
        model = under(self.RULES, lambda x: tf.vectorized_map(lambda row: tape_gradient(relu, row), x))
        assert (
            run(lambda x: tf.stop_gradient(model(x)) + 0 * x, self.ROWS, mode=mode)[0].tolist()
            == self.EXPECTED
        )


def test_tape_in_a_dataset_takes_the_rules_at_map():
    def dataset():
        return tf.data.Dataset.from_tensors(X).map(lambda x: tape_gradient(relu, x))

    with tripling():
        inside = dataset()
    assert [next(iter(d)).numpy().tolist() for d in (inside, dataset())] == [TRIPLED, OWN]


@pytest.mark.parametrize("wrap", [lambda f: f, traced], ids=["eager", "function"])
def test_mirrored_strategy_replicas(wrap):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    replicate = getattr(strategy, "run", None) or strategy.experimental_run_v2

    @wrap
    def step():
        return strategy.experimental_local_results(replicate(lambda: tape_gradient(relu, tf.constant(X))))

    with tripling():
        assert [g.numpy().tolist() for g in step()] == [TRIPLED] * 2
    assert [g.numpy().tolist() for g in step()] == [OWN] * 2


@pytest.mark.parametrize("py_func", [tf.numpy_function, tf.compat.v1.py_func])
def test_stock_py_func_takes_its_rule(overridden, py_func):
    rules = {"PyFunc": lambda op, dy: 2 * op.inputs[0] * dy}
    y, (dx,) = overridden(rules, lambda x: py_func(lambda a: a * a, [x], tf.float32), X)
    assert (y.tolist(), dx.tolist()) == ([1.0, 4.0, 9.0], [-2.0, 4.0, 6.0])


def test_stateless_py_func_takes_its_rule(overridden):
    def model(x):
        return tf.compat.v1.py_func(lambda a: a * a, [x], tf.float32, stateful=False)

    assert overridden({"PyFuncStateless": lambda op, dy: 5 * dy}, model, X)[1][0].tolist() == [5.0] * 3


@pytest.mark.parametrize("declared", [[tf.float32], tf.float64])
def test_eager_py_func_that_differs_from_the_op_is_refused(declared):
    model = under({"PyFunc": "Identity"}, lambda x: tf.numpy_function(lambda a: a * a, [x], declared))
    with raises(tfgrad2.UnsupportedError, "Tout", "tfgrad2.compat.py_func"):
        gradient(model)


@pytest.mark.skipif(TF < (2, 1), reason="TensorFlow has no forward mode before 2.1")
@pytest.mark.parametrize("function", [relu, traced(relu)], ids=["eager", "function"])
def test_forward_mode_is_refused(function):
    x = tf.constant(X)
    with raises(tfgrad2.UnsupportedError, "Relu", "forward mode"):
        with tf.autodiff.ForwardAccumulator(x, tf.ones(3)), tripling():
            function(x)


@pytest.mark.parametrize("over_rows", [tf.map_fn, tf.vectorized_map])
def test_ops_that_take_a_batch_apart_are_not_overridden(mode, over_rows):
    def double(op, *dys):
        return op.default_gradient(*[2 * dy for dy in dys])

    scope = tfgrad2.override_gradients(dict.fromkeys(["Pack", "Unpack", "StridedSlice", "GatherV2"], double))
    function = scope(lambda x: over_rows(lambda row: 3 * row, x) + tf.gather(x, [0, 1]))
    assert gradient(function, [1.0, 2.0], mode) == [5, 5]


@pytest.mark.skipif(TF < (2, 1), reason="TensorFlow has no forward mode before 2.1")
def test_forward_mode_around_a_function_that_holds_the_scope_is_right_or_refused():
    def tangent(scope):
        x = tf.constant(X)
        with tf.autodiff.ForwardAccumulator(x, tf.ones(3)) as accumulator:
            y = traced(scope(relu))(x)
        return accumulator.jvp(y).numpy().tolist()

    assert tangent(tripling()) == TRIPLED
    with raises(tfgrad2.UnsupportedError, "The rule for Relu", "linear"):
        tangent(tfgrad2.guided_backprop())
