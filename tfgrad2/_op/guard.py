"""Guards: gradients that raise, for derivatives that TensorFlow would otherwise take for zero."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2 import routes
from tfgrad2._base import structure
from tfgrad2._tf import gradient_entries, graph_state, tape, vectorize
from tfgrad2._tf.tensors import dense, is_differentiable
from tfgrad2.errors import UnsupportedError
from tfgrad2.routes import refusal

_HIGHER_ORDER = (
    "For a higher order, make the derivative an op of its own and call it from a tf_fn gradient: "
    "slope = with_gradient(df, df_grad); "
    "f = with_gradient(fwd, tf_fn(lambda op, dy: dy * slope(op.inputs[0])))."
)
_REASONS = {
    "grad": f"a NumPy gradient cannot be differentiated again. {_HIGHER_ORDER} For forward mode, pass jvp=.",
    "grad beside jvp": f"a NumPy gradient cannot be differentiated again. {_HIGHER_ORDER} Forward mode "
    "around a traced loop, such as that of tf.map_fn, asks for this too: use in_axes= in place of the loop, "
    "or run it eagerly.",
    "jvp": "a NumPy jvp cannot be differentiated again. Write it in TensorFlow and mark it with tf_fn.",
    "numpy": "its tf_fn takes a tensor through NumPy, by tf.numpy_function, which cannot be differentiated "
    f"again. Use TensorFlow ops, or tf.stop_gradient. {_HIGHER_ORDER}",
    "saved": "op.saved cannot be differentiated. For a higher order, compute that value from op.inputs or "
    "op.outputs in the tf_fn gradient. For forward mode, pass jvp=.",
    "stored": "a SavedModel does not hold jvp=, so the loaded gradient has no derivative for dy.",
    "nonlinear": "forward mode needs a grad that is linear and differentiable in dy. Pass jvp=.",
    "shared": "TensorFlow has traced this function's backward pass for reverse mode, and reuses it for "
    "forward mode, where it is not the transpose of jvp. Call the op outside the nested tf.function.",
}


def error(name: str, reason: str) -> UnsupportedError:
    """`reason` is a key of `_REASONS`."""
    return UnsupportedError(f"{name}: {_REASONS[reason]}")


def refuse(name: str, problem: Exception, values: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
    """`values`, such that differentiating them for `sources` is an error."""
    compiled = graph_state.in_xla()

    def backward(inputs: list[Any], _: list[Any], cotangents: list[Any], why: Any) -> list[Any]:
        return refusal.zeros_or_error(problem, inputs, cotangents, compiled)

    def guarded(floats: list[Any]) -> list[Any]:
        if graph_state.in_stored_gradient():
            return [tf.raw_ops.PreventGradient(input=value, message=str(problem)) for value in floats]
        return routes.attach_within_backward(name, floats, _floats(sources), backward, any_shape=True)

    return on_floats(guarded, values) if tape.could_differentiate() and _floats(sources) else list(values)


def can_refuse_on_op() -> bool:
    return not tf.executing_eagerly() and tape.RECORDING.api is not None and vectorize.is_on()


def refuse_on_op(name: str, problem: Exception, op: Any) -> None:
    """Make `problem` the gradient of a callback's op. Unlike `refuse`, this adds no op to the graph."""

    def gradient(inputs: list[Any], *cotangents: Any, transposed: bool = False) -> list[Any]:
        mask = list(map(is_differentiable, inputs))
        if all(cotangent is None for cotangent in cotangents):
            return [None] * len(inputs)
        return structure.combine(mask, refusal.zeros_or_error(problem, _floats(inputs), cotangents))

    gradient_entries.assign(
        op, gradient_entries.new_name(name), lambda op, *dys: gradient(list(op.inputs), *dys)
    )
    if tape.could_possibly_record():
        inputs = list(op.inputs)
        tape.record(name, list(op.outputs), inputs, functools.partial(gradient, inputs))


def refuse_terms(
    name: str,
    problem: Exception,
    values: Sequence[Any],
    sources: Sequence[Any],
) -> list[Any]:
    """`values`, with their own derivative, except that a derivative for any of `sources` is an error.

    Each source gets a gate: a scalar between it and the values, whose gradient is the error. That runs only
    if a tape watches the source, or `tf.gradients` asks for it.
    """
    sources, compiled = _floats(sources), graph_state.in_xla()
    if not sources or graph_state.in_stored_gradient():
        return refuse(name, problem, values, sources)

    def gate(source: Any) -> Any:
        def backward(inputs: list[Any], _: list[Any], signals: list[Any], why: Any) -> list[Any]:
            return refusal.zeros_or_error(problem, inputs, signals, compiled)

        return routes.attach_within_backward(name, [tf.zeros([])], [source], backward, any_shape=True)[0]

    def backward(linked: list[Any], outputs: list[Any], cotangents: list[Any], why: Any) -> list[Any]:
        cotangents, gates = list(map(dense, cotangents, outputs)), linked[len(outputs) :]
        signal = refusal.signal(cotangents)
        return cotangents + [signal + tf.zeros_like(gate) for gate in gates]

    def guarded(floats: list[Any]) -> list[Any]:
        inputs = floats + list(map(gate, sources))
        return routes.attach_within_backward(name, floats, inputs, backward, any_shape=True)

    return on_floats(guarded, values)


def on_floats(change: Callable[[list[Any]], list[Any]], values: Sequence[Any]) -> list[Any]:
    """Apply `change` to the floating and complex tensors among `values`. Sparse ones stay sparse."""
    mask = list(map(is_differentiable, values))
    floats, others = structure.partition(values, mask)
    if not floats:
        return others
    changed = change([v.values if isinstance(v, tf.IndexedSlices) else v for v in floats])
    rebuilt = [
        tf.IndexedSlices(new, old.indices, old.dense_shape) if isinstance(old, tf.IndexedSlices) else new
        for new, old in zip(changed, floats)
    ]
    return structure.combine(mask, rebuilt, others)


def _floats(operands: Sequence[Any]) -> list[Any]:
    return [t for t in operands if not isinstance(t, np.ndarray) and is_differentiable(t)]
