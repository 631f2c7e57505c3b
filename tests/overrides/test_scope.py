"""The scope object: its arguments, its warnings, and what it leaves behind."""

import concurrent.futures
import copy
import gc
import threading
import weakref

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
from tests.support import TF, raises, run_python
from tfgrad2.overrides import self_check
from tfgrad2.overrides._tf import eager, function_hooks, op_tables, origin, patches
from tfgrad2.overrides.scope import Scope, innermost_rule

RELU = {"Relu": triple}


def is_patched():
    return eager.after_op in eager.callbacks() or any(patch.is_outermost for patch in patches.COMMON.patches)


@pytest.mark.parametrize(
    "rules, fragments",
    [
        ({"relu": triple}, ["no op of type 'relu'", "Did you mean 'Relu'"]),
        ({"Matmul": triple}, ["'MatMul'"]),
        ({tf.nn.relu: triple}, ["op types such as 'Relu'"]),
        ({"Relu": 3}, ["rule for Relu must be a function", "but is 3"]),
        ({"Relu": "Identiti"}, ["No gradient is registered", "Did you mean 'Identity'"]),
        ([("Relu", triple)], ["Expected a dict"]),
    ],
)
def test_bad_mapping(rules, fragments):
    with raises(tfgrad2.ContractError, *fragments), tfgrad2.override_gradients(rules):
        pass


@pytest.mark.parametrize("key", ["While", "Switch", "PartitionedCall", "ReadVariableOp", "StopGradient"])
def test_ops_that_differ_between_modes_are_refused(key):
    with raises(tfgrad2.UnsupportedError, key, "with_gradient"), tfgrad2.override_gradients({key: triple}):
        pass


@pytest.mark.parametrize("mode", ["graph"])
def test_stop_gradient_can_be_overridden_in_a_graph(mode):
    assert gradient(under({"StopGradient": "Identity"}, tf.stop_gradient), mode=mode) == [1.0] * 3


def test_nothing_matched_warns_at_the_with_statement(mode):
    def model(x):
        with tripling():
            return tf.tanh(x)

    with pytest.warns(tfgrad2.OverrideWarning, match="Relu matched no op") as caught:
        gradient(model, mode=mode)
    assert [w.filename for w in caught if w.category is tfgrad2.OverrideWarning] == [__file__]


@pytest.mark.parametrize(
    "key, other, model", [("Add", "AddV2", lambda x: x + x), ("Relu", "Relu6", tf.nn.relu6)]
)
def test_look_alike_warns(mode, key, other, model):
    with pytest.warns(tfgrad2.OverrideWarning, match=f"{key} matched no op, but the scope saw {other}"):
        gradient(under({key: triple, "Neg": triple}, lambda x: model(-x)), mode=mode)


def test_strict_needs_every_key(mode):
    rules = {**RELU, "Round": "Identity"}
    assert gradient(under(rules, relu), mode=mode) == TRIPLED
    with raises(tfgrad2.ContractError, "Round matched no op"):
        gradient(under(rules, relu, strict=True), mode=mode)


def test_ops_match_without_a_tape_and_in_an_inner_scope():
    with tfgrad2.override_gradients({**RELU, "Pack": triple}, strict=True), tripling():
        assert tf.raw_ops.Pack(values=[relu(X), [0.0] * 3]).shape == (2, 3)


def test_empty_mapping_changes_nothing(mode):
    assert gradient(under({}, relu), mode=mode) == OWN


def test_one_scope_serves_many_times_and_copies():
    scope = tripling()
    with scope, scope, copy.deepcopy(scope):
        assert gradient(relu) == TRIPLED
    assert gradient(scope(relu)) == TRIPLED
    assert scope(relu).__name__ == "relu"
    assert not is_patched()


@pytest.mark.parametrize("mode", ["graph"])
def test_tolerant_scope_behaves_as_tf1(mode):
    name = "OverridesTestLate"

    def model(x):
        with Scope({"Round": "Identity"}, tolerant=True):
            pass
        with Scope({"NoSuchOp": name, "Relu": name}, tolerant=True):
            y = relu(x)
        tf.RegisterGradient(name)(triple)
        return y

    assert gradient(model, mode=mode) == TRIPLED


def test_innermost_rule_counts_as_a_match():
    assert innermost_rule("PyFunc") is None
    with tfgrad2.override_gradients({"PyFunc": "Identity"}, strict=True):
        with tfgrad2.override_gradients({"PyFunc": triple}, strict=True):
            assert innermost_rule("PyFunc").rule is triple


@pytest.mark.usefixtures("control_flow_v2")
@pytest.mark.parametrize("body", [relu, lambda x: tf.cond(x[1] > 0, lambda: relu(x), lambda: x)])
def test_rule_follows_a_variable_without_a_new_trace(body):
    scale, x = tf.Variable(0.0), tf.constant(X)
    scope = tfgrad2.override_gradients({"Relu": lambda op, dy: scale * op.default_gradient(dy)})
    function, step = traced(body), traced(lambda x: tape_gradient(body, x))
    for value in 3.0, 5.0:
        scale.assign(value)
        with scope:
            found = tape_gradient(body, x), tape_gradient(function, x), step(x)
        assert [dx.numpy().tolist() for dx in found] == [[0.0, value, value]] * 3


@pytest.mark.usefixtures("control_flow_v2")
@pytest.mark.parametrize("make", [tf.constant, tf.Variable])
def test_rule_reads_an_eager_value_in_a_traced_loop(make):
    scale = make(3.0)
    model = under({"Relu": lambda op, dy: scale * op.default_gradient(dy)}, lambda x: tf.map_fn(relu, x))
    try:
        assert gradient(model, mode="tape_over_function") == TRIPLED
    except tfgrad2.UnsupportedError as error:
        assert TF < (2, 5) and "cannot read a variable" in str(error)


@pytest.mark.skipif(TF < (2, 5), reason="tf.function has no jit_compile before 2.5")
def test_compiled_function():
    step = tf.function(lambda x: tape_gradient(relu, x), jit_compile=True)
    assert gradient(under(RELU, tf.function(relu, jit_compile=True))) == TRIPLED
    assert under(RELU, step)(tf.constant(X)).numpy().tolist() == TRIPLED


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["scope", "rule"])
def test_exception_leaves_no_trace(mode, error, place):
    def fail(*args):
        raise error("on purpose")

    function = traced(relu)
    broken = under(RELU, lambda x: fail(function(x))) if place == "scope" else under({"Relu": fail}, function)
    with pytest.raises(error, match="on purpose"):
        gradient(broken, mode=mode)
    assert not is_patched()
    assert gradient(function, mode=mode) == OWN
    assert gradient(under(RELU, function), mode=mode) == TRIPLED


def test_scopes_closed_out_of_order_are_refused_and_leave_no_trace():
    first, second = tripling(), tripling()
    first.__enter__()
    second.__enter__()
    for scope in first, second:
        with raises(tfgrad2.ContractError, "out of order"):
            scope.__exit__(None, None, None)
    assert not is_patched()
    assert gradient(under({"Neg": triple}, lambda x: relu(tf.negative(-x)) / 9)) == pytest.approx(OWN)


def test_patches_last_as_long_as_a_scope():
    assert not is_patched()
    with tripling():
        relu(X)
        assert is_patched()
    assert not is_patched()


def test_other_thread_is_untouched(mode):
    function = traced(relu)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, tripling():
        assert gradient(function, mode=mode) == TRIPLED
        assert pool.submit(gradient, lambda x: (function(x) + relu(x)) / 2, mode=mode).result() == OWN


def test_eight_threads_trace_and_override_at_once():
    function = traced(relu)
    concrete = function.get_concrete_function(tf.constant(X))
    barrier = threading.Barrier(8)

    def work(factor):
        barrier.wait()
        for index, mode in enumerate(tfgrad2.testing.MODES):
            callee = (function, concrete)[(index + factor) % 2]
            scoped = under({"Relu": lambda op, dy: factor * dy}, lambda x: callee(x) + relu(x))  # noqa: B023
            assert gradient(scoped, mode=mode) == [2.0 * factor] * 3
            assert gradient(function) == OWN

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert not is_patched()


@pytest.mark.parametrize("kind", ["eager", "function", "nested", "concrete"])
def test_fresh_rules_are_freed_and_register_nothing(kind):
    if kind == "nested" and TF < (2, 2):
        pytest.skip("This TensorFlow registers a gradient for good at each trace of a nested function")
    inner = traced(relu)
    function = {
        "eager": relu,
        "function": inner,
        "nested": traced(lambda x: inner(x)),
        "concrete": inner.get_concrete_function(tf.constant(X)),
    }[kind]
    gradient(under(RELU, traced(relu)))
    registered, rules = set(op_tables.gradient_names()), weakref.WeakSet()
    for _ in range(3 * function_hooks.KEPT_TRACES):

        def rule(op, dy):
            return triple(op, dy)

        rules.add(rule)
        assert gradient(under({"Relu": rule}, function)) == TRIPLED
    for _ in range(3):  # A graph's finaliser releases the functions that it calls.
        gc.collect()
    assert len(rules) <= (1 if kind == "eager" else function_hooks.KEPT_TRACES)
    assert set(op_tables.gradient_names()) <= registered


class TestSelfCheck:
    @pytest.fixture(autouse=True)
    def unchecked(self):
        self_check._first_problem.cache_clear()
        yield
        self_check._first_problem.cache_clear()

    @pytest.mark.parametrize(
        "name", ["record_gradient", "_create_op_helper", "__call__", "_call_flat", "_eager_mode_decorator"]
    )
    def test_hook_without_effect_is_refused(self, name, monkeypatch):
        patches.locate()
        monkeypatch.setattr(patches, "locate", list)
        monkeypatch.setattr(patches.COMMON, "patches", [p for p in patches.COMMON.patches if p.name != name])
        with raises(tfgrad2.UnsupportedError, "does not work on TensorFlow", "a trial with"), tripling():
            pass

    def test_dead_op_callbacks_are_refused(self, monkeypatch):
        monkeypatch.setattr(eager, "callbacks", list)
        with raises(tfgrad2.UnsupportedError, "an eager tape gave the gradient -1.0"), tripling():
            pass

    def test_reaching_inserted_ops_is_refused(self, monkeypatch):
        monkeypatch.setattr(origin, "is_inserted", lambda op_type: False)
        with raises(tfgrad2.UnsupportedError, "a tf.function gave the gradient 49.0"), tripling():
            pass

    def test_missing_hook_is_refused(self, monkeypatch):
        monkeypatch.setattr(patches, "_declared", [(("eager.backprop:Renamed.method",), None, True)])
        with raises(tfgrad2.UnsupportedError, "lacks eager.backprop:Renamed.method"), tripling():
            pass

    def test_first_use_may_be_anywhere(self, mode):
        assert gradient(under(RELU, relu), mode=mode) == TRIPLED


@pytest.mark.once
def test_import_patches_nothing():
    run_python(
        """
        import tensorflow as tf
        from tensorflow.python.framework import ops
        before = dict(vars(tf.Graph)), ops._gradient_registry.list()
        before = before[0], list(before[1])
        import tfgrad2
        tfgrad2.guided_backprop()
        assert before == (dict(vars(tf.Graph)), list(ops._gradient_registry.list()))
        """
    )
