"""What `core` and the recipes ask of Keras: a layer for a call on symbolic tensors, and an op's config."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._tf.tensors import is_eager
from tfgrad2.keras import classes
from tfgrad2.keras._tf import packages
from tfgrad2.keras.as_functions import config_of, exported
from tfgrad2.keras.layer_call import InputSlot, LayerCall

__all__ = ["call_as_layer", "config_of", "exported", "has_symbolic"]


def has_symbolic(args: tuple[Any, ...]) -> bool:
    """Whether a call has to become a layer."""
    leaves = structure.flatten(args, structure.is_input_leaf)
    # Beside another graph tensor, which a layer could not hold, a TF1 Keras tensor is an ordinary one.
    return any(map(packages.is_symbolic, leaves)) and not any(map(_is_plain_graph_tensor, leaves))


def _is_plain_graph_tensor(leaf: Any) -> bool:
    if tf.executing_eagerly() or not isinstance(leaf, tf.Tensor) or is_eager(leaf):
        return False
    return not packages.is_symbolic(leaf) and leaf.op.type != "Const"


def call_as_layer(op: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call a layer that takes the symbolic tensors among the arguments, and holds the rest."""
    inputs: list[Any] = []

    def slot(leaf: Any) -> Any:
        if not packages.is_symbolic(leaf):
            return leaf
        inputs.append(leaf)
        return InputSlot(len(inputs) - 1)

    layer_call = LayerCall.of(op, args, keywords).map(slot)
    layer = classes.of(packages.package_of(inputs[0]))["OpLayer"](layer_call)
    return layer(inputs if len(inputs) > 1 else inputs[0])
