"""Layers for `tf.keras`. Importing this module also lets `load_model` find them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfgrad2 import layers as _layers
from tfgrad2._tf import keras as _keras

__all__ = ["GradientReversal", "OpLayer", "StraightThrough"]

if TYPE_CHECKING:
    from tfgrad2.layers.classes import GradientReversal, OpLayer, StraightThrough
else:
    globals().update(_layers.classes.of(_keras.default()))

_layers.register()
