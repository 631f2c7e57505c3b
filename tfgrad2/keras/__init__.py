"""Layers for `tf.keras`. Importing this module also lets `load_model` find them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import tfgrad2.keras.recipe_layers  # noqa: F401
from tfgrad2.keras import classes as _classes
from tfgrad2.keras._tf import packages as _packages
from tfgrad2.keras.overrides import with_overrides

__all__ = ["GradientReversal", "OpLayer", "StraightThrough", "with_overrides"]

if TYPE_CHECKING:
    from tfgrad2.keras.classes import OpLayer
    from tfgrad2.keras.recipe_layers import GradientReversal, StraightThrough
else:

    def __getattr__(name: str) -> Any:
        """A layer class. It is made at first use, when it is settled which Keras `tf.keras` is."""
        if name not in __all__:
            raise AttributeError(f"module 'tfgrad2.keras' has no attribute {name!r}")
        return _classes.of(_packages.default())[name]


def __dir__() -> list[str]:
    return __all__
