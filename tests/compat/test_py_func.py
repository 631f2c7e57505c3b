import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import tensorflow as tf

from tests.compat import stock
from tests.compat.stock import assert_as_in_tf1
from tests.contract.ops import gradient_of
from tests.support import TF, assert_close, raises
from tfgrad2 import ContractError, OverrideWarning, UnsupportedError, compat
from tfgrad2.overrides._tf import op_tables
from tfgrad2.testing import run

X = [3.0, 4.0]


def seven(op, dy):
    """Wrong on purpose for a square, so that it shows."""
    return 7 * op.inputs[0] * dy


@pytest.mark.parametrize("stateful", [True, False])
@pytest.mark.parametrize(
    "Tout", [tf.float32, np.float32, [tf.float32], (tf.float32,)], ids=["dtype", "numpy", "list", "tuple"]
)
def test_tout_decides_between_a_tensor_and_a_list(mode, Tout, stateful):
    def program(api, x):
        return api.py_func(np.square, [x], Tout, stateful, grad=seven)

    y, (dx,) = assert_as_in_tf1(program, X, mode=mode)
    assert isinstance(y, list) == isinstance(Tout, (list, tuple))
    assert_close(dx, [21.0, 28.0])


@pytest.mark.parametrize("Tout", [[], ()])
def test_an_empty_tout_gives_something_to_depend_on(mode, Tout):
    seen = []

    def program(api, x):
        done = api.py_func(seen.append, [x], Tout)
        assert done == [] if tf.executing_eagerly() else isinstance(done, tf.Operation)
        with tf.control_dependencies([done]):
            return 2 * x

    assert_as_in_tf1(program, X, mode=mode)
    assert [value.tolist() for value in seen] == [X, X]


def test_a_gradient_reads_an_extra_output(mode):
    def norm(x):
        length = np.linalg.norm(x)
        return length, x / length, np.argmax(x)

    def gradient(op, dy, unused, index):
        return [dy * op.outputs[1] + unused]

    def program(api, x):
        return api.py_func(norm, (x,), [tf.float32, tf.float32, tf.int64], grad=gradient)[0]

    assert_close(assert_as_in_tf1(program, X, mode=mode)[1][0], [0.6, 0.8])


def test_py_func_inside_the_gradient_and_a_junk_gradient_for_an_integer(mode):
    def program(api, x, n):
        def gradient(op, dy):
            slope = api.py_func(lambda x, n: np.float32(n * x ** (n - 1)), list(op.inputs), [tf.float32])[0]
            return dy * slope, tf.zeros_like(op.inputs[1])

        return api.py_func(lambda x, n: np.float32(x**n), [x, n], tf.float32, grad=gradient)

    y, (dx, dn) = assert_as_in_tf1(program, X, 3, mode=mode, dy=[1.0, -1.0])
    assert_close(y, [27.0, 64.0])
    assert_close(dx, [27.0, -48.0])
    assert dn is None


def test_strings_scalars_and_python_values_arrive_and_return_as_in_tf1(mode):
    def describe(*values):
        return [repr([(type(v).__name__, str(np.asarray(v).dtype)) for v in values]), b"\0a\0", ["é", "bc"]]

    def program(api, x, words):
        inputs = [x, x[0], words, words[0], "literal", 2, 0.5, [1.0, 2.0], np.float64(1)]
        return api.py_func(describe, inputs, [tf.string] * 3)

    y, _ = assert_as_in_tf1(program, X, ["a", "bc"], mode=mode)
    assert y[1].item() == b"\0a\0"


def test_a_string_input_beside_a_differentiable_one(mode):
    def program(api, x, how):
        scale = lambda x, how: x * np.float32(len(how))  # noqa: E731
        return api.py_func(scale, [x, how], tf.float32, grad=lambda op, dy: (5 * dy, None))

    assert_close(assert_as_in_tf1(program, X, "abc", mode=mode)[0], [9.0, 12.0])


def test_set_shape_and_a_name_from_a_name_scope(mode):
    def program(api, x):
        with tf.compat.v1.name_scope(None, "square", [x]) as name:
            y = api.py_func(np.square, [x], [tf.float32], name=name, grad=seven)[0]
        if not tf.executing_eagerly():
            assert y.op.name == "square"
        y.set_shape(x.get_shape())
        return tf.unstack(y)

    assert_as_in_tf1(program, X, mode=mode)


def test_a_callback_edits_its_input_and_harms_no_other_tensor(mode):
    def floor_at_zero(x):
        x[x < 0] = 0
        return x

    def program(x):
        doubled = 2 * x
        y = compat.py_func(floor_at_zero, [doubled], tf.float32, grad=seven)
        with tf.control_dependencies([y]):
            return y, doubled + 1

    (y, other), (dx,) = run(program, [-1.0, 2.0], mode=mode, dy=([1.0, 1.0], None))
    assert_close(y, [0.0, 4.0])
    assert_close(other, [-1.0, 5.0])
    assert_close(dx, [-28.0, 56.0])


def test_a_callback_reuses_its_result_buffer(mode):
    raw = np.zeros(32, np.float32)
    start = -raw.ctypes.data % 64 // 4  # TensorFlow adopts an aligned buffer without a copy.
    buffer = raw[start : start + 2]

    def add_one(x):
        return np.add(x, 1, out=buffer)

    def program(x):
        first = compat.py_func(add_one, [x], tf.float32)
        return first + compat.py_func(add_one, [first], tf.float32)

    assert_close(run(program, X, mode=mode)[0], [9.0, 11.0])


def test_without_a_gradient_there_is_none(mode):
    _, (dx, dz) = assert_as_in_tf1(
        lambda api, x, z: api.py_func(np.add, [x, z], tf.float32) + x, X, X, mode=mode
    )
    assert_close(dx, [1.0, 1.0])
    assert dz is None


def test_a_gradient_that_returns_none(mode):
    def program(api, x):
        return api.py_func(np.square, [x], tf.float32, grad=lambda op, dy: None) + x

    assert_close(assert_as_in_tf1(program, X, mode=mode)[1][0], [1.0, 1.0])


@pytest.mark.filterwarnings("ignore::tfgrad2.OverrideWarning")
@pytest.mark.parametrize("key", ["PyFunc", "PyFuncStateless"])
@pytest.mark.parametrize("stateful", [True, False])
def test_the_rule_of_an_enclosing_scope_applies_to_its_own_op_type(mode, key, stateful):
    def program(api, x):
        with api.gradient_override_map({key: seven}):
            return api.py_func(np.square, [x], [tf.float32], stateful)[0] + x

    _, (dx,) = assert_as_in_tf1(program, X, mode=mode)
    assert_close(dx, [22.0, 29.0] if stateful == (key == "PyFunc") else [1.0, 1.0])


def test_grad_wins_over_a_scope(mode):
    def program(x):
        with compat.gradient_override_map({"PyFunc": lambda op, dy: dy}):
            return compat.py_func(np.square, [x], tf.float32, grad_func=seven)

    assert_close(run(program, X, mode=mode)[1][0], [21.0, 28.0])


@pytest.mark.parametrize("mode", ["graph"])
def test_a_stock_map_in_an_unported_file_still_reaches_it(mode):
    def program(x):
        with stock.gradient_override_map({"PyFunc": seven}):
            return compat.py_func(np.square, [x], tf.float32)

    assert_close(run(program, X, mode=mode)[1][0], [21.0, 28.0])


def test_in_a_loop_and_a_branch(mode):
    def program(api, x):
        def square(x):
            return tf.reshape(api.py_func(np.square, [x], tf.float32, grad=seven), [2])

        _, y = tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, square(y) / 10), (0, x))
        return tf.cond(y[0] > 0, lambda: square(y), lambda: y)

    assert_as_in_tf1(program, X, mode=mode)


def test_a_variable_as_input(mode):
    value = X if mode == "graph" else tf.Variable(X)
    _, (dx,) = run(lambda x: compat.py_func(np.square, [x], tf.float32, grad=seven), value, mode=mode)
    assert_close(dx, [21.0, 28.0])


@pytest.mark.parametrize(
    ("func", "Tout", "fragment"),
    [
        (np.float64, tf.float32, "but expects float"),
        (lambda x: 1.0, tf.float32, "0-th value returned by"),
        (lambda x: (x, np.int64(1)), [tf.float32, tf.int32], "1-th value returned by"),
        (lambda x: x, tf.string, "but expects string"),
        (lambda x: list(x), tf.float32, "returns 2 values, but expects to see 1 values"),
        (lambda x: None, tf.float32, "returns 0 values"),
    ],
)
def test_a_result_that_differs_from_tout_fails_as_in_tf1(mode, func, Tout, fragment):
    for api, where in ((stock, "graph"), (compat, mode)):
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            run(lambda x: api.py_func(func, [x], Tout), X, mode=where)  # noqa: B023
        assert fragment in caught.value.message


@pytest.mark.parametrize(
    "error, status",
    [
        (TypeError, tf.errors.InvalidArgumentError),
        (UnicodeError, tf.errors.InvalidArgumentError),
        (StopIteration, tf.errors.OutOfRangeError),
        (MemoryError, tf.errors.ResourceExhaustedError),
        (NotImplementedError, tf.errors.UnimplementedError),
        (KeyError, tf.errors.UnknownError),
    ],
)
def test_an_exception_in_the_callback_becomes_the_error_of_tf1(mode, error, status):
    def fail(x):
        raise error("no such table")

    for api, where in ((stock, "graph"), (compat, mode)):
        with pytest.raises(status) as caught:
            run(lambda x: api.py_func(fail, [x], tf.float32), X, mode=where)  # noqa: B023
        assert "no such table" in caught.value.message


@pytest.mark.parametrize(
    "result, fragment",
    [(np.zeros(1, [("a", np.float32)]), "Unsupported numpy data type"), ({}, "Unsupported object type")],
    ids=["record", "dict"],
)
def test_a_result_that_no_tensor_can_hold_fails_as_in_tf1(mode, result, fragment):
    for api, where in ((stock, "graph"), (compat, mode)):
        with pytest.raises(tf.errors.InternalError) as caught:
            run(lambda x: api.py_func(lambda x: result, [x], tf.float32), X, mode=where)  # noqa: B023
        assert fragment in caught.value.message


def test_a_stateless_call_without_outputs_is_an_empty_list(mode):
    def program(api, x):
        assert api.py_func(lambda x: None, [x], [], stateful=False) == []
        return x + 0

    assert_as_in_tf1(program, X, mode=mode)


def test_bad_arguments():
    x = tf.constant(X)
    with raises(ContractError, "Pass [x]"):
        compat.py_func(np.square, x, tf.float32)
    with raises(ContractError, "grad= and grad_func="):
        compat.py_func(np.square, [x], tf.float32, grad=seven, grad_func=seven)
    with raises(ContractError, "grad(op, *dys)", "'Seven'"):
        compat.py_func(np.square, [x], tf.float32, grad="Seven")
    with raises(ContractError, "NumPy function first"):
        compat.py_func([x], np.square, tf.float32)


@pytest.mark.skipif(TF < (2, 5), reason="tf.function has no jit_compile= before 2.5")
def test_xla_is_refused():
    def square(x):
        return compat.py_func(np.square, [x], tf.float32)

    with raises(UnsupportedError, "square", "jit_compile=False"):
        tf.function(square, jit_compile=True)(tf.constant(X))


def test_under_autograph():
    @tf.function
    def step(x):
        with tf.GradientTape() as tape, compat.gradient_override_map({"PyFunc": seven}):
            tape.watch(x)
            y = compat.py_func(np.square, [x], [tf.float32])[0]
        return tape.gradient(y, x)

    assert_close(step(tf.constant(X)).numpy(), [21.0, 28.0])


def test_in_an_input_pipeline_after_its_function_is_gone(mode):
    def program(x):
        rows = tf.data.Dataset.from_tensors(x).map(lambda x: compat.py_func(lambda x: -x, [x], tf.float32))
        gc.collect()
        return tf.stop_gradient(tf.data.experimental.get_single_element(rows))

    assert_close(run(lambda: program(tf.constant(X)), mode=mode)[0], [-3.0, -4.0])


def test_a_jacobian_uses_the_gradient():
    x = tf.constant(X)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = compat.py_func(np.square, [x], tf.float32, grad=seven)
    assert_close(tape.jacobian(y, x).numpy(), np.diag([21.0, 28.0]))


def test_a_graph_lets_go_of_its_callback_and_gradient():
    def build():
        func, grad = (lambda x: x), (lambda op, dy: dy)
        run(lambda x: compat.py_func(func, [x], tf.float32, grad=grad), X, mode="graph")
        return weakref.ref(func), weakref.ref(grad)

    references = build()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_ten_thousand_eager_calls_leave_nothing_behind():
    x = tf.constant(X)

    def call(step):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = compat.py_func(lambda x: x, [x], tf.float32, grad=lambda op, dy: step * dy)
        if step % 100 == 0:
            tape.gradient(y, x)

    def native(step):
        tf.convert_to_tensor(x.numpy())
        if step % 100 == 0:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = step * x
            tape.gradient(y, x)

    def growth(function, count):
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        for step in range(count):
            function(step)
        gc.collect()
        return tracemalloc.get_traced_memory()[0] - before

    call(0)
    native(0)
    names = op_tables.gradient_names()
    tracemalloc.start()
    try:
        # Some releases keep 16 to 340 bytes for each tensor that they make.
        own = growth(native, 10_000)
        ours = growth(call, 10_000)
    finally:
        tracemalloc.stop()
    assert set(op_tables.gradient_names()) <= set(names)
    assert ours - own < 50_000  # Five bytes a call, where the smallest object takes sixteen.


def test_inputs_and_outputs_join_lists_as_in_tf1(mode):
    def grad(op, dy):
        return tf.add_n([dy] + op.inputs[:] + op.outputs + [dy])

    def square(x):
        return compat.py_func(np.square, [x], tf.float32, grad=grad)

    assert run(square, [1.0, 2.0], mode=mode)[1][0].tolist() == [4, 8]


def test_an_eager_exception_can_still_be_caught_by_its_own_class():
    with pytest.raises(KeyError, match="no such table") as caught:
        compat.py_func(lambda: {}["no such table"], [], tf.float32)
    assert isinstance(caught.value, tf.errors.UnknownError)


def test_a_second_derivative_that_loses_a_term_as_in_tf1_says_so(mode, recwarn):
    def grad(op, dy):
        return dy * tf.reshape(compat.py_func(lambda x: 3 * x * x, op.inputs, tf.float32), [2])

    def fn(x):
        return tf.reshape(compat.py_func(lambda x: x**3, [x], tf.float32, grad=grad), [2]) + x * x

    assert_close(run(fn, X, mode=mode)[1][0], [33, 56])
    assert not [w for w in recwarn if w.category is OverrideWarning]
    assert_close(run(gradient_of(fn), X, mode=mode)[1][0], [2, 2])
    assert "lost a term" in str(recwarn.pop(OverrideWarning).message)
