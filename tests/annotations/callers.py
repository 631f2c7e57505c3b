"""A caller's programs, for type checkers; nothing runs them. Only the lines marked as slips are wrong."""

from __future__ import annotations

import functools
from typing import Any, Callable

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

import tfgrad2
from tfgrad2 import tf_fn, with_gradient

Array = NDArray[np.float64]
x = tf.constant([1.0, 2.0])


def power(x: Array, n: int = 2) -> Array:
    return x**n


def grad(op: tfgrad2.Op, dy: Array) -> Any:
    return op.kwargs["n"] * op.outputs[0] / op.inputs[0] * dy


def calls() -> None:
    op = with_gradient(power, grad)
    op(x), op([1.0, 2.0]), op(np.ones(2)), op(tf.Variable(x)), op(x, n=3), op(x, 3)
    op(x, typo=1)  # slip
    op(x, n="three")  # slip
    op(x, x, x)  # slip
    op()  # slip

    @with_gradient(grad=grad, shape="(n),(n),()->()")
    def weighted(a: Array, b: Array, w: Array, *, scale: float) -> Array:
        return np.asarray(scale * w * (a @ b))

    weighted(x, [1.0, 2.0], 0.5, scale=2.0)
    weighted(x, x, x)  # slip
    weighted(x, x, scale=2.0)  # slip
    weighted(x, x, x, scael=2.0)  # slip

    @with_gradient(grad=grad)
    @tf_fn
    def rounded(x: Any, *, digits: int = 0) -> Any:
        return x

    rounded(x, digits=1)
    rounded(x, digit=1)  # slip

    with_gradient(lambda x, n=2: x**n, grad)(x, n=3)
    with_gradient(lambda x, n=2: x**n, grad)(x, m=3)  # slip


def many_inputs() -> None:
    def total(*arrays: Array) -> Any:
        return sum(arrays)

    def five(a: Array, b: Array, c: Array, d: Array, e: Array) -> Array:
        return a

    with_gradient(total, grad)(x, x), with_gradient(total, grad)(*[x, x])
    with_gradient(five, grad)(x, x, x, x, [1.0])


def functions_of_libraries() -> None:
    with_gradient(np.square, grad)(x)
    with_gradient(np.multiply, grad)([1.0], 2.0)
    with_gradient(np.linalg.solve, grad)(x, x)
    with_gradient(np.cumsum, grad)(x, axis=0)
    with_gradient(np.linalg.norm, grad)(x, axis=-1, keepdims=True)
    with_gradient(np.linalg.svd, grad)(x, compute_uv=False)
    with_gradient(functools.partial(power, n=3), grad)(x)
    with_gradient(tf_fn(tf.round), tf_fn(lambda op, dy: dy))([0.4])
    with_gradient(np.square, grad)(x, typo=1)  # slip


class Model:
    square = with_gradient(np.square, grad)

    def __init__(self) -> None:
        self.power = with_gradient(power, grad)

    @with_gradient(grad=grad)
    def method(self, x: Array, k: int = 1) -> Array:
        return k * x

    @staticmethod
    @with_gradient(grad=grad)
    def static(x: Array) -> Array:
        return x

    @classmethod
    @with_gradient(grad=grad)
    def of_class(cls, x: Array) -> Array:
        return x


def methods(model: Model) -> None:
    model.method(x, k=2), Model.method(model, x), model.square(x), model.power(x, n=3)
    model.static(x), Model.static(x), Model.of_class(x)
    model.method(x, kk=2)  # slip


def as_a_function() -> tuple[Callable[[list[float]], Any], str]:
    op = with_gradient(power, grad)
    tf.function(op), list(map(op, [x])), functools.partial(op, n=3)(x)
    return op, op.__name__


def options() -> None:
    sizes: list[int] = [2, 3]
    with_gradient(power, grad, shape=(), dtype=np.float32, in_axes=0)
    with_gradient(power, grad, shape=(None, np.int64(3)), dtype=tf.float32, in_axes=(0, None))
    with_gradient(power, grad, shape=sizes, dtype="float32", in_axes=[0, {"w": None}])
    with_gradient(power, grad, shape=tf.TensorShape([2]), dtype=float, compute_dtype=np.float64)
    with_gradient(power, grad, shape=np.array([2]), dtype=np.dtype("f4"), compute_dtype=tf.float32)
    with_gradient(power, grad, shape=[(2,), tfgrad2.shapes.like(0)], dtype=(None, tf.int32))
    with_gradient(power, grad, shape={"a": (), "b": "(n)->(n)"}, dtype={"a": None, "b": np.int64})
    with_gradient(power, grad=grad, shape=lambda x, n: (x[0], n), jvp=grad, saves=True, export_name="a.b")
    with_gradient(power, grad, shape=3.5)  # slip
    with_gradient(power, grad, shape=3)  # slip
    with_gradient(power, grad, shape=(2, 3.5))  # slip
    with_gradient(power, grad, dtype=32)  # slip
    with_gradient(power, grad, in_axes="0")  # slip
    with_gradient(power, grad, saves="yes")  # slip
    with_gradient(power, grad, shaep=())  # slip
    with_gradient(power)  # slip
    with_gradient(grad=grad, shape=3.5)  # slip
    with_gradient(grad=grad, shaep=())  # slip


def gradients() -> None:
    def as_in_jax(x: Array, dy: Array) -> Array:
        return 2 * x * dy

    with_gradient(power, lambda op, dy: 2 * op.inputs[0] * dy)
    with_gradient(power, lambda op, *dys: dys)
    with_gradient(power, lambda op, dy, dz: dy + dz)
    with_gradient(power, tfgrad2.finite_difference(method="forward"))
    with_gradient(power, tfgrad2.spsa(4))
    with_gradient(power, as_in_jax)  # slip
    tfgrad2.finite_difference(method="centarl")  # slip


def derived_gradients() -> None:
    tfgrad2.linear(np.eye(2)).adjoint(x)
    with_gradient(power, tfgrad2.from_jacobian(lambda x, n: np.diag(n * x ** (n - 1))))
    tfgrad2.implicit(np.cbrt, lambda z, x: z**3 - x, linear_solver="cg", shape=(None,), in_axes=0)(x)
    tfgrad2.implicit(np.cbrt, lambda z, x: z**3 - x, linear_solver="gmers")  # slip
    tfgrad2.implicit(np.cbrt, lambda z, x: z**3 - x, shape=3.5)  # slip


def modes(chosen: tfgrad2.testing.Mode) -> None:
    op = with_gradient(power, grad)
    for mode in (*tfgrad2.testing.MODES, chosen):
        tfgrad2.testing.run(op, [1.0], mode=mode)
    tfgrad2.testing.run(op, [1.0], mode="graph")
    tfgrad2.testing.check_modes(op, [1.0], modes=["eager", "graph"])
    tfgrad2.testing.check_gradient(op, [1.0], order=2)
    tfgrad2.testing.run(op, [1.0], mode="grpah")  # slip
    tfgrad2.testing.check_modes(op, [1.0], modes=["eager", "grpah"])  # slip
    tfgrad2.testing.check_modes(op, [1.0], modes="eager")  # slip


def rules() -> None:
    def rule(op: tfgrad2.OverriddenOp, dy: Any) -> Any:
        op.input  # slip
        return op.inputs[0] * op.outputs[0] * op.get_attr("alpha") * dy, op.type, op.name, op.layer

    with tfgrad2.override_gradients({"LeakyRelu": rule, "Round": "Identity", "Sign": None}):
        pass
    tfgrad2.override_gradients({"Relu": lambda op, dy: op.outputs[0] * dy})
    tfgrad2.override_gradients({"Relu": 1})  # slip


def names() -> None:
    tfgrad2.compat.py_func, tfgrad2.keras.OpLayer, tfgrad2.shapes.infer
    tfgrad2.with_gradeint  # slip
    tfgrad2.testing.rnu  # slip
