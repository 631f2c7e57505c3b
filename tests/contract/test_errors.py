"""Bad input and broken promises are errors that name the op and the fix, in every mode."""

import dataclasses
import functools
import math
import types

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import tfgrad2
from tests.contract.ops import (
    X,
    cube,
    cube_fwd,
    cube_grad,
    each_language,
    gradient_of,
    hide_shape,
    numpy_code,
)
from tests.support import TF, assert_close, raises
from tfgrad2 import ContractError, UnsupportedError, shapes, tf_fn, with_gradient
from tfgrad2.testing import run

named = functools.partial(with_gradient, name="my op")


def test_the_hierarchy():
    assert ContractError.__bases__ == (tfgrad2.Error, ValueError)
    assert UnsupportedError.__bases__ == (tfgrad2.Error, NotImplementedError)


@pytest.mark.parametrize(
    "options, text",
    [
        ({"fwd": 3}, "fwd must be a function"),
        ({"grad": "Identity"}, "grad must be a function"),
        ({"grad": lambda dy: dy}, "grad(op, *dys)"),
        ({"jvp": tf_fn(lambda t: t)}, "jvp(op, *tangents)"),
        ({"shape": 3}, "such as (3,)"),
        ({"shape": (-1, 2)}, "None for an unknown"),
        ({"shape": "n->n"}, "not a signature"),
        ({"shape": shapes.broadcast}, "shapes.broadcast(...)"),
        ({"dtype": "float33"}, "not a dtype"),
        ({"dtype": tf.resource}, "not a dtype"),
        ({"dtype": ()}, "no output"),
        ({"saves": "yes"}, "True or False"),
        ({"in_axes": (None, None)}, "at least one integer"),
        ({"in_axes": "0"}, "in_axes="),
        ({"export_name": ""}, "export_name="),
    ],
)
def test_a_bad_definition_fails_at_once(options, text):
    with raises(ContractError, "my op", text):
        named(**{"fwd": cube_fwd, "grad": cube_grad, **options})


def test_grad_is_required_and_tf_fn_takes_a_function():
    with raises(ContractError, "@with_gradient(grad=grad)"):
        with_gradient(cube_fwd)
    with raises(ContractError, "tf_fn(f)"):
        tf_fn(X)


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: np.sin, "by keyword"),
        (lambda: scipy.sparse.eye(2), "by keyword"),
        (lambda: None, "by keyword"),
        (lambda: "mean", "by keyword"),
        (lambda: ["mean"], "by keyword"),
        (lambda: np.array([print]), "by keyword"),
        (lambda: 10**30, "by keyword"),
        (lambda: [[1.0], [2.0, 3.0]], "different lengths"),
        (lambda: tf.ragged.constant([[1.0], []]), "Pass its values"),
        (lambda: tf.SparseTensor([[0]], [1.0], [2]), "Pass its values"),
    ],
)
def test_an_input_must_be_a_tensor(mode, make, text):
    with raises(ContractError, "my op", "input 1['k']", text):
        run(lambda x: named(lambda x, d: x, cube_grad)(x, {"k": make()}), X, mode=mode)


@dataclasses.dataclass
class Settings:
    scale: object


@pytest.mark.parametrize(
    "nest",
    [lambda w: w, lambda w: {"a": [1, (w,)]}, Settings, lambda w: types.SimpleNamespace(w=w)],
    ids=["bare", "nested", "class", "namespace"],
)
def test_a_keyword_cannot_hold_a_tensor(mode, nest):
    op = named(lambda x, w: x, cube_grad)
    with raises(ContractError, "my op", "'w'", "positional"):
        run(lambda x, w: op(x, w=nest(w)), X, 3.0, mode=mode)


def test_a_keyword_or_a_default_cannot_hold_a_variable():
    w = tf.Variable(3.0)
    for call in (
        lambda: named(lambda x, w: x, cube_grad)(X, w=w),
        lambda: named(lambda x, w=w: x, cube_grad)(X),
        lambda: named(functools.partial(lambda x, w: x, w=w), cube_grad)(X),
    ):
        with raises(ContractError, "my op", "'w'", "positional"):
            call()


def test_arguments_that_fwd_does_not_take_fail_at_the_call(mode):
    with pytest.raises(ContractError, match=r"cube.*'power'"):
        run(lambda x: cube(x, power=3), X, mode=mode)


@pytest.mark.parametrize("resource", [True, False], ids=["resource", "ref"])
def test_a_tf_fn_cannot_close_over_a_tf1_variable(resource):
    with tf.Graph().as_default(), raises(ContractError, "my op", "'w:0'", "positional"):
        w = tf.compat.v1.get_variable("w", initializer=3.0, use_resource=resource)
        named(tf_fn(lambda x: w * x), cube_grad)(X)


@pytest.mark.parametrize("wrap", [numpy_code, tf.function], ids=["inline", "function"])
def test_a_tf_fn_cannot_close_over_a_trainable_variable(mode, wrap):
    def fn(x):
        with tf.init_scope():
            w = tf.compat.v1.Variable(3.0, name="w", use_resource=True)
        return named(tf_fn(wrap(lambda x: w * x)), cube_grad)(x)

    with raises(ContractError, "my op", "variable 'w", "positional"):
        run(fn, X, mode=mode)


def test_numpy_code_cannot_read_a_trainable_variable():
    w, frozen = tf.Variable(3.0, name="w"), tf.Variable(3.0, trainable=False)
    op = named(lambda x, v: v().numpy() * x, cube_grad)
    for call in (op, tf.function(lambda x, v: op(x, v=v))):
        with raises(ContractError, "my op", "'w:0'"):
            call(X, v=lambda: w)
        assert_close(call(X, v=lambda: frozen), [3, 6])


def test_a_closed_over_constant_is_no_obstacle(mode):
    def fn(x):
        with tf.init_scope():
            outer = tf.constant(3.0)
        inner = tf.constant(2.0)
        return named(tf_fn(lambda x: outer * inner * x), tf_fn(lambda op, dy: 5 * dy))(x)

    y, (dx,) = run(fn, X, mode=mode)
    assert_close(y, [6, 12])
    assert_close(dx, [5, 5])


@pytest.mark.parametrize("closed", [lambda x, c: c, lambda x, c: x], ids=["another", "the_input"])
def test_a_closed_over_tensor_keeps_its_gradient_or_is_refused(mode, closed):
    def fn(x, c):
        return named(tf_fn(lambda t: closed(x, c) * t), tf_fn(lambda op, dy: 5 * dy))(x)

    if mode == "eager":
        with raises(ContractError, "my op", "closes over", "positional"):
            run(fn, X, 3 * X, mode=mode)
    else:
        dx, dc = run(fn, X, 3 * X, mode=mode)[1]
        assert_close(dx if closed(False, True) else dx - X, [5, 5])
        assert_close(dc if closed(False, True) else X, X)


def test_a_captured_eager_tensor_keeps_its_gradient():
    c = tf.constant(3.0)
    fn = tf.function(named(tf_fn(lambda x: c * x), tf_fn(lambda op, dy: 5 * dy)))
    fn(tf.constant(X))
    with tf.GradientTape() as tape:
        tape.watch(c)
        y = fn(tf.constant(X))
    assert_close(tape.gradient(y, c), 3)


def test_a_closed_over_tensor_before_an_op_without_gradient_is_refused(mode):
    def fn(a, c):
        return named(tf_fn(lambda a: tf.linalg.lu(c * a)[0]), tf_fn(lambda op, dy: dy))(a)

    with raises(ContractError, "my op", "closes over"):
        run(fn, np.eye(2, dtype=np.float32), 3.0, mode=mode)


@each_language
@pytest.mark.parametrize(
    "fwd, options, text",
    [
        (lambda x: x[:1], {"shape": shapes.like(0)}, "has shape (1,), but is declared as (2,)"),
        (lambda x: x, {"dtype": np.int32}, "float32, which is not cast to int32"),
        (lambda x: np.array([1j, 2]), {"dtype": np.float32}, "complex128, which is not cast to float32"),
        (lambda x: np.array([2**40, 0]), {"dtype": np.int32}, "do not fit int32"),
        (lambda x: (x, x), {"shape": (2,)}, "must return array, but it returned (array, array)"),
        (lambda x: x, {"dtype": (np.float32,) * 2}, "must return (array, array)"),
        (lambda x: {"b": x}, {"dtype": {"a": np.float32}}, "{'b': array}"),
        (lambda x: None, {}, "`return` missing"),
        (lambda x: x, {"saves": True}, "(outputs, saved)"),
        (lambda x: (x, x[:1]), {"shape": "(n)->(k),(k)"}, "dimension 'k'"),
        (lambda x: x, {"shape": "(m,n)->()"}, "at least 2 dimensions"),
        (lambda x: x, {"shape": ((), ()), "dtype": (float,) * 3}, "but dtype= (array, array, array)"),
    ],
)
def test_results_are_checked_against_the_declaration(mode, code, fwd, options, text):
    with raises(ContractError, "my op", text):
        run(named(code(fwd), lambda op, *dys: dys[0], **options), X, mode=mode)


def test_results_are_checked_where_the_graph_knew_no_shape(mode):
    with raises(ContractError, "my op", "has shape (1,), but is declared as (2,)"):
        run(lambda x: named(lambda x: x[:1], cube_grad)(hide_shape(x)), X, mode=mode)


def test_open_defaults_must_be_declared(mode):
    with raises(ContractError, "my op", "float32 and float64", "dtype="):
        run(named(np.add, cube_grad), X, X.astype(np.float64), mode=mode)
    with raises(ContractError, "my op", "(2,), (3,) do not broadcast", "shape="):
        run(named(np.convolve, cube_grad), X, np.ones(3, np.float32), mode=mode)


@each_language
@pytest.mark.parametrize(
    "grad, text",
    [
        (lambda op, dy: None, "`return` missing"),
        (lambda x, dy: 2 * x * dy, "Use op.inputs[0]"),
        (
            lambda op, dy: dy,
            "one gradient per positional argument, (array, {'k': array}), but it returned array",
        ),
        (lambda op, dy: (dy, dy, dy), "returned (array, array, array)"),
        (lambda op, dy: (dy, dy), "returned (array, array)"),
        (lambda op, dy: ([1.0, 2.0], None), "never read as an array"),
        (lambda op, dy: (dy[:, None] * dy, None), "input 0 has shape (2, 2), but must have shape (2,)"),
        (lambda op, dy: (None, {"k": dy[0]}), "input 1['k'] has shape (), but must have shape (2,)"),
        (lambda op, dy: (np.array([1j, 2]), None), "complex128, which is not cast to float32"),
    ],
)
def test_gradients_are_checked(mode, code, grad, text):
    with raises(ContractError, "my op", text):
        run(named(lambda x, d: x + d["k"], code(grad)), X, {"k": X}, mode=mode)


@each_language
@pytest.mark.parametrize(
    "shape, grad",
    [
        (None, lambda op, dy: (dy[:, None] * dy, None)),
        (None, lambda op, dy: (dy[:1], None)),
        (shapes.like(0), lambda op, dy: (dy, dy)),
    ],
    ids=["outer", "short", "not_broadcast"],
)
def test_gradient_shapes_are_checked_where_the_graph_knew_none(mode, code, shape, grad):
    op = named(np.add, code(grad), shape=shape)
    with raises(ContractError, "my op", "must have shape"):
        run(lambda x, y: op(hide_shape(x), hide_shape(y)), X, 1.0, mode=mode)


@pytest.mark.parametrize("role", ["fwd", "grad"])
def test_a_tensor_from_numpy_code_names_tf_fn(mode, role):
    parts = {"fwd": cube_fwd, "grad": cube_grad, role: lambda *args: tf.square(args[-1])}
    with raises(ContractError, "my op", f"tfgrad2.tf_fn({role})"):
        run(named(**parts), X, mode=mode)


@pytest.mark.parametrize(
    "habit", [lambda x: x.astype(np.float32), lambda x: np.put(x, 0, 1)], ids=["method", "numpy"]
)
def test_numpy_code_in_a_tf_fn_names_the_fix(mode, habit):
    with raises(ContractError, "my op", "Remove tf_fn"):
        run(named(cube_fwd, tf_fn(lambda op, dy: habit(dy))), X, mode=mode)


@pytest.mark.parametrize(
    "habit",
    [float, np.square, lambda x: x.numpy(), lambda x: x if x else 0, lambda x: math.sin(x), lambda x: [*x]],
    ids=["float", "ufunc", "numpy", "if", "math", "iteration"],
)
def test_so_does_code_that_needs_the_values_of_a_graph_tensor(habit):
    op = named(cube_fwd, tf_fn(lambda op, dy: habit(hide_shape(dy))))
    with raises(ContractError, "my op", "Remove tf_fn"):
        run(op, 1.0, mode="tape_in_function")


@pytest.mark.parametrize("slip", [lambda x: x.shpae, lambda x: tf.reshape(x, [7])], ids=["typo", "shape"])
def test_another_error_in_a_tf_fn_stays_as_it_is(slip):
    with pytest.raises((AttributeError, ValueError)) as caught:
        run(named(cube_fwd, tf_fn(lambda op, dy: slip(dy))), X, mode="tape_in_function")
    assert "Remove tf_fn" not in str(caught.value)


def unpacks_one_input(op, dy):
    (x,) = op.inputs
    return x * dy


@each_language
@pytest.mark.parametrize(
    "grad",
    [lambda op, dy: op.kwargs["n"] * dy, unpacks_one_input, lambda op, dy: op.kwargs.get("n", 2) * dy],
    ids=["kwargs", "unpacking", "one_gradient"],
)
def test_a_setting_that_was_passed_by_position_is_named(mode, code, grad):
    op = named(lambda x, n=2: x**n, code(grad))
    with raises(ContractError, "my op", "n was passed by position", "n=..."):
        run(lambda x: op(x, 3), X, mode=mode)


@pytest.mark.parametrize("role", ["fwd", "grad"])
def test_an_exception_keeps_its_message_and_traceback_and_the_op_survives(mode, role):
    armed = [True]

    def fragile_part(*args):
        if armed:
            raise RuntimeError("the solver diverged")
        return {"fwd": cube_fwd, "grad": cube_grad}[role](*args)

    op = named(**{"fwd": cube_fwd, "grad": cube_grad, role: fragile_part})
    with raises(RuntimeError, "the solver diverged") as caught:
        run(op, X, mode=mode)
    assert "fragile_part" in (caught.traceback[-1].name if mode == "eager" else caught.value.message)
    armed.clear()
    assert_close(run(op, X, mode=mode)[1][0], [3, 12])


def compiled(fn):
    if TF >= (2, 1):
        return tf.function(fn, **{"jit_compile" if TF >= (2, 5) else "experimental_compile": True})
    return tf.function(lambda x: tf.xla.experimental.compile(fn, [x])[0])


def test_numpy_code_under_xla_is_refused():
    with raises(UnsupportedError, "cube", "jit_compile"):
        compiled(lambda x: cube(x))(tf.constant(X))


@pytest.mark.skipif(TF < (2, 1), reason="before 2.1, a function compiled by XLA has no gradient")
def test_a_numpy_gradient_of_a_compiled_forward_is_refused():
    op, x = named(tf_fn(cube_fwd), cube_grad), tf.Variable(X)
    with raises(UnsupportedError, "my op", "jit_compile"), tf.GradientTape() as tape:
        tape.gradient(compiled(lambda x: op(x))(x.read_value()), x)


@pytest.mark.parametrize("static", [True, False], ids=["static", "dynamic"])
def test_an_op_of_tf_fns_compiles(static):
    op = with_gradient(tf_fn(lambda x, w: x * w), tf_fn(lambda op, dy: (5 * dy, 7 * dy)))

    def step(x):
        x, w = x if static else hide_shape(x, [None]), tf.constant(2.0)
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = op(x, w)
        dx, dw = tape.gradient(y, [x, w])
        return dx + dw

    assert_close(compiled(step)(tf.constant(X)), [19, 19])


def test_a_defun_is_refused():
    from tensorflow.python.framework.function import Defun

    with tf.Graph().as_default(), raises(UnsupportedError, "cube", "tf.function"):
        Defun(tf.float32)(lambda x: cube(x))(tf.constant(X))


def test_xla_checks_the_shape_of_a_gradient_too():
    op = with_gradient(tf_fn(lambda x: x), tf_fn(lambda op, dy: tf.transpose(dy)))
    with pytest.raises((ValueError, tf.errors.OpError), match=r"-2|non-negative"):
        compiled(lambda x: gradient_of(op)(hide_shape(x, [None, None])))(tf.ones([2, 3]))


def test_a_tf_fn_is_checked_along_dimensions_that_the_graph_did_not_know(mode):
    short = named(tf_fn(lambda x: x[:1]), tf_fn(cube_grad), shape=shapes.like(0))
    with raises(ContractError, "my op", "is declared as"):
        run(lambda x: tf.stop_gradient(short(hide_shape(x, [None]))), X, mode=mode)
    outer = named(tf_fn(lambda a, b: a + 0), tf_fn(lambda op, dy: (dy * op.inputs[1], None)))
    with raises(ContractError, "my op", "must have shape"):
        run(
            lambda *xs: outer(*(hide_shape(x, [None, None]) for x in xs)),
            X[:, None],
            np.eye(2, dtype="f"),
            mode=mode,
        )


def test_a_tf_fn_cannot_hide_tensors_in_what_it_saves(mode):
    op = named(tf_fn(lambda x: (x, lambda dy: x * dy)), tf_fn(lambda op, dy: op.saved(dy)), saves=True)
    with raises(ContractError, "my op", "saved a function"):
        run(op, X, mode=mode)


def test_a_mask_is_not_dropped(mode):
    with raises(ContractError, "my op", ".filled()"):
        run(named(np.ma.log, cube_grad), X - 1, mode=mode)


def test_a_closed_over_tensor_array_is_refused_or_keeps_its_gradient(mode):
    def fn(x, w):
        array = tf.TensorArray(tf.float32, 1, clear_after_read=False).write(0, w)
        return named(tf_fn(lambda a: a * array.read(0)), tf_fn(lambda op, dy: 5 * dy))(x)

    if mode == "graph" and not tf.compat.v1.control_flow_v2_enabled():  # Then it is no variant.
        assert_close(run(fn, X, X, mode=mode)[1][1], X)
    else:
        with raises(ContractError, "my op", "closes over"):
            run(fn, X, X, mode=mode)
