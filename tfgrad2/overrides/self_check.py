"""Prove, once per process, that the private hooks work on this TensorFlow."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

import tensorflow as tf

from tfgrad2._tf import extras
from tfgrad2.overrides._tf import (
    extent,  # noqa: F401 (they declare hooks)
    function_hooks,  # noqa: F401 (they declare hooks)
    graph_hooks,  # noqa: F401 (they declare hooks)
    op_tables,
    patches,
)
from tfgrad2.overrides._tf.entering import carry
from tfgrad2.overrides._tf.state import Lifetime, Notes, Rules, Table
from tfgrad2.overrides.rules import Rule


def require_working_hooks() -> None:
    problem = _first_problem(op_tables.eager_is_enabled())
    if problem is not None:
        raise patches.unsupported(problem)


@functools.lru_cache(maxsize=None)
def _first_problem(eager: bool) -> str | None:
    missing = patches.locate()
    if missing:
        return f"it lacks {', '.join(missing)}"
    return extras.in_isolation(lambda: _probe(eager), untried=None)


def _probe(eager: bool) -> str | None:
    # A TF1 program must not have the eager runtime started, which would claim its GPUs.
    cases = _eager_cases() if eager and tf.executing_eagerly() else ()
    for what, expected, measure in (*cases, ("a graph", 7.0, _in_graph)):
        try:
            found = measure()
        except Exception as error:
            return f"a trial with {what} raised {error!r}"
        if found != expected:
            return f"a trial with {what} gave the gradient {found}, not {expected}"
    return None


def _sevenfold(op: Any, dy: Any) -> list[Any]:
    return [7.0 * dy]


def _negate(x: Any) -> Any:
    return tf.negative(x)


def _scoped(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # Each trial would also show a rule that reaches an Identity of TensorFlow's own.
    table = Table(dict.fromkeys(["Neg", "Identity"], Rule(_sevenfold)))
    return carry(Rules((table,), (), Notes(), {}, Lifetime()), function)


def _gradient(function: Callable[[Any], Any], x: Any) -> Any:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def _eager_cases() -> Iterator[tuple[str, float, Callable[[], float]]]:
    def measure(function: Callable[[Any], Any]) -> Callable[[], float]:
        return lambda: float(_gradient(function, tf.constant(1.0)))

    traced = tf.function(_negate, autograph=False)
    taped = tf.function(lambda x: _gradient(_negate, x), autograph=False)
    yield "an eager tape", 7.0, measure(_scoped(_negate))
    yield "tf.identity", 7.0, measure(_scoped(lambda x: tf.identity(x)))
    yield "a tf.function", 7.0, measure(_scoped(traced))
    yield "a tf.function after the scope", -1.0, measure(traced)
    yield "a concrete function", 7.0, measure(_scoped(lambda x: traced.get_concrete_function(x)(x)))
    yield "a tape in a tf.function", 7.0, lambda: float(_scoped(taped)(tf.constant(1.0)))
    yield "tf.recompute_grad", 7.0, measure(_scoped(tf.recompute_grad(_negate)))


def _in_graph() -> float:
    """Without a session: the rule's gradient is a product with a constant, and the op's own is not."""
    with tf.Graph().as_default():
        x = tf.constant(1.0)
        (gradient,) = tf.gradients(_scoped(_negate)(x), x)
        return float(tf.get_static_value(gradient.op.inputs[0])) if gradient.op.type == "Mul" else -1.0
