"""Functions that were traced, saved or exported before the scope, or that outlive it."""

import copy

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import function as legacy_function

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
from tfgrad2._base.scopes import suspended
from tfgrad2.testing import run

SPEC = tf.TensorSpec([3], tf.float32)
RELU = {"Relu": triple}
REVERSE = {"Identity": lambda op, dy: -dy}

pytestmark = pytest.mark.usefixtures("control_flow_v2")


def save(function, path):
    module = tf.Module()
    module.f = tf.function(function, input_signature=[SPEC], autograph=False)
    options = (
        {"options": tf.saved_model.SaveOptions(experimental_custom_gradients=True)} if TF >= (2, 6) else {}
    )
    tf.saved_model.save(module, str(path), signatures=module.f, **options)
    return str(path)


def load(path):
    return tf.compat.v2.saved_model.load(path)


def as_graph_def(function):
    with tf.Graph().as_default() as graph:
        tf.multiply(function(tf.compat.v1.placeholder(tf.float32, [3], "x")), 1.0, name="out")
    return graph.as_graph_def()


def call_graph_def(graph_def, x):
    return tf.compat.v1.import_graph_def(graph_def, {"x": x}, ["out:0"])[0]


def already_called(function, path):
    result = traced(function)
    gradient(result, mode="eager" if tf.executing_eagerly() else "graph")
    return result


def concrete(function, path):
    return traced(function).get_concrete_function(SPEC)


def wrapped(function, path):
    return tf.compat.v1.wrap_function(function, [SPEC])


def loaded(function, path):
    return load(save(function, path)).f


def signature(function, path):
    serve = load(save(function, path)).signatures["serving_default"]
    return lambda x: serve(x=x)["output_0"]


def wrapped_graph_def(function, path):
    with suspended():  # The ops of a graph that is built in a scope are overridden, as in TF1.
        graph_def = as_graph_def(function)
    return wrapped(lambda x: call_graph_def(graph_def, x), path)


def in_cond(x):
    return tf.cond(x[1] > 0, lambda: traced(relu)(x), lambda: x)


def in_loop(x):
    return tf.while_loop(lambda i, y: i < 1, lambda i, y: (i + 1, traced(relu)(y)), (0, x))[1]


KINDS = [already_called, concrete, wrapped, loaded, signature, wrapped_graph_def]


@pytest.fixture(params=KINDS)
def kind(request):
    if request.param in (loaded, signature) and not tf.executing_eagerly():
        pytest.skip("tf.saved_model.save needs eager execution to save an object")
    return request.param


def test_made_before_the_scope(mode, kind, tmp_path):
    function = kind(relu, tmp_path)
    assert gradient(under(RELU, function), mode=mode) == TRIPLED
    assert gradient(function, mode=mode) == OWN


@pytest.mark.parametrize("body", [in_cond, in_loop, lambda x: traced(relu)(x)], ids=["cond", "loop", "call"])
@pytest.mark.parametrize("make", [concrete, loaded])
@pytest.mark.parametrize("how", ["eager", "tape_over_function"])
def test_calls_nested_in_a_stored_function(body, make, how, tmp_path):
    function = make(body, tmp_path)
    if make is concrete:  # Differentiating rewrites the function's graph, which must do no harm.
        assert gradient(function, mode=how) == OWN
    assert gradient(under(RELU, function), mode=how) == TRIPLED


def test_made_in_the_scope(kind, tmp_path):
    with tripling():
        function = kind(relu, tmp_path)
        assert gradient(function) == TRIPLED
    assert gradient(function) == OWN


def test_first_traced_in_the_scope(mode):
    function = traced(relu)
    assert gradient(under(RELU, function), mode=mode) == TRIPLED
    assert gradient(function, mode=mode) == OWN


def test_function_that_holds_its_own_tape(mode):
    step = traced(lambda x: tape_gradient(relu, x))

    def value(function):
        return run(lambda x: tf.stop_gradient(function(x)) + 0 * x, X, mode=mode)[0].tolist()

    assert [value(step), value(under(RELU, step)), value(step)] == [OWN, TRIPLED, OWN]


def test_scope_inside_a_stored_function_wins():
    def model(x):
        with tfgrad2.override_gradients({"Relu": None}):
            restored = relu(x)
        return restored + under({"Relu": lambda op, dy: 10 * dy}, relu)(x) + 100 * relu(x)

    assert gradient(under(RELU, concrete(model, None))) == [10.0, 311.0, 311.0]


def test_equal_rules_share_one_trace():
    traces = []

    class Model:
        @tf.function
        def __call__(self, x):
            traces.append(None)
            return relu(x)

        def rule(self, op, dy):
            return triple(op, dy)

    model = Model()
    for _ in range(3):
        assert gradient(under({"Relu": model.rule}, model, strict=True)) == TRIPLED
    assert len(traces) == 1


def test_function_keeps_its_signature_keywords_and_variables():
    class Model(tf.Module):
        weight = None

        @tf.function(input_signature=[SPEC])
        def __call__(self, x):
            if self.weight is None:
                self.weight = tf.Variable(2.0)
            return relu(self.weight * x)

    model = Model()
    with tf.GradientTape() as tape, tripling():
        y = model(x=[-1.0, 2.0, 3.0])
    assert float(tape.gradient(y, model.weight)) == 15.0
    assert model(X).numpy().tolist() == [0.0, 4.0, 6.0]


def test_function_can_still_be_copied():
    function = traced(relu)
    assert gradient(under(RELU, function)) == TRIPLED
    assert not copy.deepcopy(function._tfgrad2_copies)


def test_loaded_variables_and_structures(tmp_path):
    weight = tf.Variable(2.0)
    module = tf.Module()
    module.weight = weight
    inner = traced(lambda x: relu(weight * x))
    module.f = traced(lambda x, flag=True: {"y": inner(x), "n": tf.size(x), "none": None})
    module.f(tf.constant(X))
    tf.saved_model.save(module, str(tmp_path))
    module = load(str(tmp_path))
    with tf.GradientTape() as tape, tripling():
        result = module.f(tf.constant(X))
    assert (int(result["n"]), result["none"]) == (3, None)
    assert float(tape.gradient(result["y"], module.weight)) == 15.0


@tf.custom_gradient
def times_output(x):
    """Its gradient closes over the input and over a tensor in between."""
    y = x + 1
    return y + 0, lambda dy: dy * y + 0 * x


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x: relu(times_output(x)), [0.0, 9.0, 12.0]),
        (lambda x: relu(traced(times_output)(x)), [0.0, 9.0, 12.0]),
        (lambda x: relu(tfgrad2.reverse_gradient(x, 2.0)), [0.0, -6.0, -6.0]),
        (
            lambda x: relu(tfgrad2.with_gradient(np.square, lambda op, dy: op.inputs[0] * dy)(x)),
            [-3.0, 6.0, 9.0],
        ),
    ],
)
def test_custom_gradient_in_a_concrete_function_stays(mode, function, expected):
    function = concrete(function, None)
    assert gradient(under(RELU, function), mode=mode) == expected


@pytest.mark.skipif(TF < (2, 6), reason="TensorFlow cannot save a custom gradient before 2.6")
def test_saved_custom_gradient_stays(tmp_path):
    assert gradient(under(RELU, loaded(lambda x: relu(times_output(x)), tmp_path))) == [0.0, 9.0, 12.0]


@pytest.mark.parametrize("make", [concrete] + [loaded] * (TF >= (2, 6)))
def test_stored_recompute_grad_is_refused(make, tmp_path):
    function = make(lambda x: tf.recompute_grad(relu)(x), tmp_path)
    with raises(tfgrad2.UnsupportedError, "tf.recompute_grad"):
        gradient(under(RELU, function))


def test_tf1_saved_model_with_variables_and_training_ops(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = v1.placeholder(tf.float32, [3]), v1.Variable(2.0, use_resource=True)
        y = relu(weight * x)
        v1.train.GradientDescentOptimizer(0.1).minimize(y)
        session.run(weight.initializer)
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
    with tripling():
        model = load(str(tmp_path / "model"))
        assert gradient(lambda x: model.signatures["serving_default"](x)["y"]) == [0.0, 6.0, 6.0]
    assert gradient(lambda x: model.signatures["serving_default"](x)["y"]) == [0.0, 2.0, 2.0]


@pytest.mark.parametrize("mode", ["graph", "tape_over_function"])
@pytest.mark.parametrize("body", [relu, in_cond, in_loop])
def test_graph_def_imported_in_the_scope(mode, body):
    graph_def = as_graph_def(body)
    before = graph_def.SerializeToString(deterministic=True)
    assert gradient(under(RELU, lambda x: call_graph_def(graph_def, x)), mode=mode) == TRIPLED
    assert graph_def.SerializeToString(deterministic=True) == before


@pytest.mark.parametrize("mode", ["graph"])
def test_graph_def_with_stored_gradients_warns(mode):
    def trained(x):
        y = relu(x)
        tf.gradients(y, x)
        return y

    graph_def = as_graph_def(trained)
    with pytest.warns(tfgrad2.OverrideWarning, match="holds gradient ops"):
        assert gradient(under(RELU, lambda x: call_graph_def(graph_def, x)), mode=mode) == TRIPLED


@pytest.mark.parametrize("make", [concrete, loaded, signature])
def test_identity_in_a_stored_function(make, tmp_path):
    assert gradient(under(REVERSE, make(lambda x: tf.identity(x) * 3, tmp_path))) == [-3.0] * 3


def test_ambiguous_identity_is_refused():
    weight = tf.Variable(2.0)
    function = concrete(lambda x: x * weight.read_value(), None)
    with raises(tfgrad2.UnsupportedError, "cannot tell whether the Identity op"):
        gradient(under(REVERSE, function))


@pytest.mark.parametrize("make", [concrete, wrapped, loaded])
@pytest.mark.parametrize("op_type, body", [("Relu", relu), ("Exp", tf.exp)])
def test_stored_backward_pass_is_refused(make, op_type, body, tmp_path):
    function = make(lambda x: tape_gradient(body, x), tmp_path)
    with raises(tfgrad2.UnsupportedError, "computes gradients itself", op_type):
        under({op_type: triple}, function)(tf.constant(X))


def test_ones_in_a_loaded_function_are_no_backward_pass(tmp_path):
    assert gradient(under(RELU, loaded(lambda x: relu(x * tf.ones(3)), tmp_path))) == TRIPLED


def test_stored_py_function_is_refused():
    function = concrete(lambda x: tf.py_function(relu, [x], tf.float32), None)
    with raises(tfgrad2.UnsupportedError, "tf.py_function"):
        gradient(under(RELU, function))


def test_stored_float64_tanh_is_right_or_refused():
    function = traced(tf.tanh).get_concrete_function(tf.TensorSpec([3], tf.float64))
    model = under({"Tanh": "Identity"}, function)
    if any(op.type == "IdentityN" for op in function.graph.get_operations()):
        with raises(tfgrad2.UnsupportedError, "Tanh"):
            gradient(model, X.astype(np.float64))
    else:
        assert gradient(model, X.astype(np.float64)) == [1.0] * 3


@pytest.mark.parametrize("mode", ["graph"])
@pytest.mark.parametrize("built_before", [False, True])
def test_defun_is_refused(mode, built_before):
    function = legacy_function.Defun(tf.float32)(relu)
    if built_before:
        gradient(function, mode=mode)
    with raises(tfgrad2.UnsupportedError, "function.Defun", "Relu"):
        gradient(under(RELU, function), mode=mode)


def test_function_that_opens_a_scope_saves_without_its_rule(tmp_path):
    path = save(under({"Mul": "Add"}, lambda x: relu(x) * 2), tmp_path)
    printed = run_python(
        """
        import sys
        import tensorflow as tf, tfgrad2
        tf.compat.v1.enable_eager_execution()
        f = tf.compat.v2.saved_model.load(sys.argv[1]).f
        x = tf.constant([-1.0, 2.0, 3.0])
        print(f(x).numpy().tolist())
        for function in f, tfgrad2.override_gradients({"Mul": "Add"})(f), f:
            try:
                print(tfgrad2.testing.run(function, x, mode="eager")[1][0].tolist())
            except (LookupError, tfgrad2.UnsupportedError) as error:
                print("not saved" in str(error) or "No gradient defined" in str(error))
        """,
        path,
    )
    assert printed.splitlines() == ["[0.0, 4.0, 6.0]", "True", "[0.0, 1.0, 1.0]", "True"]


@pytest.mark.parametrize(
    "function, expected", [(under(RELU, relu), TRIPLED), (tfgrad2.straight_through(relu), [1.0] * 3)]
)
def test_decorated_function_as_the_argument_of_a_tf_function(function, expected):
    assert tf.function(tape_gradient)(function, tf.constant(X)).numpy().tolist() == expected


def test_autograph_converts_a_decorated_function():
    @tf.function
    @tripling()
    def decorated(x):
        if x[1] > 0:
            x = tf.nn.relu(x)
        return x

    @tf.function
    def opens_a_scope(x):
        with tf.GradientTape() as tape, tfgrad2.override_gradients({"Relu": triple}):
            tape.watch(x)
            y = decorated(x) + tf.nn.relu(x)
            return tape.gradient(y, x)

    assert gradient(decorated) == TRIPLED
    assert opens_a_scope(tf.constant(X)).numpy().tolist() == [0.0, 6.0, 6.0]
