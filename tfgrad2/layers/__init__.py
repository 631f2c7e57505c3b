"""Ops on the symbolic tensors of a functional Keras model."""

from __future__ import annotations

from typing import Any

from tfgrad2 import structure
from tfgrad2.errors import UnsupportedError


def has_symbolic(args: tuple[Any, ...]) -> bool:
    return any(
        type(leaf).__name__ == "KerasTensor" for leaf in structure.flatten(args, structure.is_input_leaf)
    )


def call_as_layer(op: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    raise UnsupportedError(f"{op.__name__}: call the op inside a Keras layer, not on a symbolic tensor.")
