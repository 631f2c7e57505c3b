"""Keep Keras's cross-entropies from bypassing the rule for a `Sigmoid` or `Softmax`.

Given probabilities, they go back to the logits where they can, so no gradient passes through that op. The
loss may be computed after the scope has closed, so these patches stay. They act on overridden ops alone.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from tfgrad2._tf import patcher
from tfgrad2.overrides._tf import matching, op_tables, patches, tags
from tfgrad2.overrides._tf.state import using, warn

OP_TYPES = ("Sigmoid", "Softmax")
_LOSSES = {
    "binary_crossentropy": "Sigmoid",
    "categorical_crossentropy": "Softmax",
    "sparse_categorical_crossentropy": "Softmax",
}
_BACKENDS = (
    "keras.src.backend.tensorflow.ops.nn",
    "keras.src.backend.tensorflow.nn",
    "keras.src.legacy.backend",
    *(f"{package}.backend" for package in patches.KERAS_2),
)
BYPASSED = (
    "Keras's cross-entropy goes back to the logits, past that op. Give the loss tf.clip_by_value(p, 0, 1) "
    "in the place of the probabilities p"
)
_patched: set[str] = set()


def patch_losses() -> None:
    """Patch each Keras that is imported, once."""
    with patcher.lock:
        for name in _BACKENDS:
            backend: Any = sys.modules.get(name)
            if backend is None or name in _patched:
                continue
            _patched.add(name)
            if "_get_logits" in vars(backend):
                patcher.Patch(backend, "_get_logits", _get_logits).apply()
            elif getattr(vars(backend).get("binary_crossentropy"), "__module__", None) == backend.__name__:
                _patch_each_loss(backend)


def carry_over(probabilities: Any, linked: Any, op_type: str | None) -> None:
    """Let a loss find the logits behind a layer's output, and still go through the rule for that layer."""
    if op_type is not None:
        if hasattr(probabilities, "_keras_logits"):  # Without it, Keras goes by the graph op.
            linked._keras_logits = probabilities._keras_logits
        matching.mark(linked, matching.Source(op_type, False))
        patch_losses()


def _get_logits(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def get_logits(output: Any, from_logits: bool, op_type: str, *args: Any, **kwargs: Any) -> Any:
        found, are_logits = stock(output, from_logits, op_type, *args, **kwargs)
        return (found if found is output else _through_rule(found, output, op_type)), are_logits

    return get_logits


def _patch_each_loss(backend: Any) -> None:
    """Before 2.10, each function looks for the logits itself."""
    for name, op_type in _LOSSES.items():
        stock = getattr(backend, name)
        patcher.rebind(stock, _loss(stock, op_type))


def _loss(stock: Callable[..., Any], op_type: str) -> Callable[..., Any]:
    @functools.wraps(stock)
    def loss(target: Any, output: Any, from_logits: bool = False, *args: Any, **kwargs: Any) -> Any:
        producer = output
        while getattr(getattr(producer, "op", None), "type", None) == "Identity":
            producer = producer.op.inputs[0]
        if matching.source_of(producer) is not None:
            logits = getattr(output, "_keras_logits", None)
            if logits is None and not from_logits and _goes_by_op(stock, output, producer, op_type):
                logits = _unlinked(producer).op.inputs[0]
            if logits is not None:
                output, from_logits = _through_rule(logits, producer, op_type), True
        return stock(target, output, from_logits, *args, **kwargs)

    return loss


def _goes_by_op(loss: Any, output: Any, producer: Any, op_type: str) -> bool:
    """Whether this release of a loss would take the input of the graph op behind `output`."""
    code = inspect.unwrap(loss).__code__
    if "_keras_history" in code.co_consts and hasattr(output, "_keras_history"):
        return False
    source = _unlinked(producer if "_backtrack_identity" in code.co_names else output)
    return getattr(getattr(source, "op", None), "type", None) == op_type


def _unlinked(tensor: Any) -> Any:
    """A layer's own output, for the copy that carries its rule in a graph."""
    is_link = tags.LINK in getattr(getattr(tensor, "op", None), "name", "").rpartition("/")[2]
    return tensor.op.inputs[tensor.value_index] if is_link else tensor


def _through_rule(logits: Any, probabilities: Any, expected: str) -> Any:
    """A tensor with exactly the values of `logits`, whose gradient goes to `probabilities`."""
    source = matching.source_of(probabilities)
    if source is None or source.op_type not in OP_TYPES:
        return logits
    if source.tolerant or source.op_type != expected:  # TF1 bypassed it too, or the loss is for the other op.
        if not source.tolerant or op_tables.eager_is_enabled():
            warn(f"The rule for {source.op_type} cannot run: {BYPASSED}.")
        return logits
    with using(None):
        p = probabilities
        # Where the activation has saturated, its inverse has no finite slope, and its own gradient is zero.
        usable = p > (np.finfo(np.float16).tiny if p.dtype == tf.float16 else 1e-30)
        usable = usable & (p < 1) if expected == "Sigmoid" else usable
        p = tf.where(usable, p, tf.ones_like(p) / 2)
        inverse = tf.math.log(p) - tf.math.log1p(-p) if expected == "Sigmoid" else tf.math.log(p)
        return tf.cast(tf.stop_gradient(logits), p.dtype) + (inverse - tf.stop_gradient(inverse))
