"""Entries in TensorFlow's global gradient registry that last no longer than the ops that name them."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import ops

from tfgrad2._tf import graphs
from tfgrad2._tf.autograph import unconverted

_ATTRIBUTE = "_gradient_op_type"
_LINK = "_tfgrad2_outputs"
_entries = ops._gradient_registry._registry


def register(name: str, gradient: Callable[..., Any]) -> None:
    """Register `gradient(op, *dys)` while the current graph lives, without keeping that graph alive."""
    graphs.keep_alive(gradient)
    reference = weakref.ref(gradient, lambda _: _entries.pop(name, None))

    @unconverted
    def entry(op: Any, *dys: Any) -> Any:
        return reference()(op, *dys)  # type: ignore[misc]

    entry.reference = reference  # type: ignore[attr-defined]
    _entries[name] = {"type": entry, "location": ("tfgrad2", 0, name, None)}


def gradient_name(op: Any) -> str | None:
    try:
        return op.get_attr(_ATTRIBUTE).decode()
    except ValueError:
        return None


def registered(op: Any) -> Any:
    """What `register` was given for the name that an op carries, or None."""
    entry = _entries.get(gradient_name(op), {}).get("type")
    return entry.reference() if hasattr(entry, "reference") else None


def mark_link(op: Any, outputs: int) -> None:
    """Note on a link how many outputs it has. Unlike its gradient's name, this survives saving."""
    op._set_attr(_LINK, attr_value_pb2.AttrValue(i=outputs))


def link_outputs(op: Any) -> int | None:
    try:
        return op.get_attr(_LINK)
    except ValueError:
        return None


def rename(op: Any, name: str) -> None:
    """Point an op of `tf.custom_gradient` at another entry, and drop the one that was made for it."""
    del _entries[gradient_name(op)]
    op._set_attr(_ATTRIBUTE, attr_value_pb2.AttrValue(s=name.encode()))
