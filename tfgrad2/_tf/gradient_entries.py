"""Entries in TensorFlow's global gradient registry that last no longer than the ops that name them.

A stock entry pins its graph for good, and a numbered one is found by number in other processes.
"""

from __future__ import annotations

import uuid
import weakref
from typing import Any, Callable

import tensorflow as tf

from tfgrad2._tf import graph_state
from tfgrad2._tf.autograph import unconverted
from tfgrad2._tf.extras import Extra, find
from tfgrad2._tf.tensors import is_differentiable, node_name

_GRADIENT = "_gradient_op_type"
_OUTPUTS = "_tfgrad2_outputs"


def _look_up() -> dict[str, Any]:
    return {"entries": find("framework.ops:_gradient_registry._registry")}


def _prove(api: Any) -> bool:
    name = f"tfgrad2-trial-{uuid.uuid4().hex}"
    with tf.Graph().as_default() as graph:
        x, seven = tf.constant(1.0), tf.constant(7.0)
        tf.RegisterGradient(name)(lambda op, dy: [seven])
        with graph.gradient_override_map({"IdentityN": name}):
            (y,) = tf.identity_n([x])
        op = graph_state.producer(y, "IdentityN")
        api.entries[f"{name}-2"] = {"type": api.entries.pop(gradient_name(op))["type"], "location": None}
        graph_state.set_attribute(op, _GRADIENT, s=f"{name}-2".encode())
        try:
            return tf.get_static_value(tf.gradients(y, x)[0]) == 7
        finally:
            del api.entries[f"{name}-2"]


REGISTRY = Extra(
    "ownership of gradient entries",
    "a graph that holds an op is never freed, and tf.vectorized_map refuses ops",
    _look_up,
    _prove,
)


def new_name(label: str) -> str:
    """A name that is unique across processes, so that a stored graph never finds another op's gradient."""
    return f"CustomGradient-tfgrad2-{node_name(label)}-{uuid.uuid4().hex}"


def take_entry(op: Any) -> Callable[..., Any]:
    """Remove the entry that an op names, and return its function."""
    return REGISTRY.api.entries.pop(gradient_name(op))["type"]


def assign(op: Any, name: str, gradient: Callable[..., Any], outputs: int | None = None) -> None:
    """Make `gradient(op, *dys)` the op's gradient under `name`, for as long as the current graph lives.

    `outputs` marks the op as a link with that many. Unlike its gradient's name, the mark survives saving.
    """
    entries = REGISTRY.api.entries
    graph_state.keep_alive(gradient)
    reference = weakref.ref(gradient, lambda _: entries.pop(name, None))

    @unconverted
    def entry(op: Any, *dys: Any) -> Any:
        return reference()(op, *dys)  # type: ignore[misc]

    entry.reference = reference  # type: ignore[attr-defined]
    entries[name] = {"type": entry, "location": ("tfgrad2", 0, name, None)}
    graph_state.set_attribute(op, _GRADIENT, s=name.encode())
    if outputs is not None:
        graph_state.set_attribute(op, _OUTPUTS, i=outputs)


def release(result: Any) -> None:
    """Let the entry behind a result of `tf.custom_gradient` go with the current graph."""
    if REGISTRY.api is not None:
        op = graph_state.producer(result, "IdentityN")
        assign(op, new_name("trial"), take_entry(op))


def unlink_shielded(graph: Any) -> None:
    """Make plain identities of a graph's links whose outputs pass `PreventGradient`, which then refuses.

    A SavedModel stores no custom gradient inside a gradient function. Loading would log for each such link
    that a gradient "will likely fail", although the first derivative works.
    """
    for op in graph.get_operations():
        raw = list(op.inputs)[: link_outputs(op) or 0] if op.type == "IdentityN" else []
        if raw and all(x.op.type == "PreventGradient" for x in raw if is_differentiable(x)):
            op._clear_attr(_GRADIENT)
            op._clear_attr(_OUTPUTS)


def assigned(op: Any) -> Any:
    """What `assign` was given for the name that an op carries, or None."""
    entry = REGISTRY.api.entries.get(gradient_name(op), {}).get("type")
    return entry.reference() if hasattr(entry, "reference") else None


def gradient_name(op: Any) -> str | None:
    """The name of the gradient that replaces the op's own, if any."""
    name = graph_state.attribute(op, _GRADIENT)
    return None if name is None else name.decode()


def link_outputs(op: Any) -> int | None:
    return graph_state.attribute(op, _OUTPUTS)
