"""Layers for `tf.keras`. Importing this module also lets `load_model` find them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import tfgrad2.keras.recipe_layers  # noqa: F401
from tfgrad2.keras import as_functions as _as_functions
from tfgrad2.keras import classes as _classes
from tfgrad2.keras._tf import packages as _packages

__all__ = ["GradientReversal", "OpLayer", "StraightThrough", "with_overrides"]

if TYPE_CHECKING:
    from tfgrad2.keras.classes import OpLayer
    from tfgrad2.keras.overrides import with_overrides
    from tfgrad2.keras.recipe_layers import GradientReversal, StraightThrough
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'tfgrad2.keras' has no attribute {name!r}")
        if name == "with_overrides":  # Programs that only have ops do not load the overrides.
            return importlib.import_module("tfgrad2.keras.overrides").with_overrides
        return _classes.of(_packages.default())[name]  # By now it is settled which Keras `tf.keras` is.


def __dir__() -> list[str]:
    return __all__


def _register(package: str) -> None:
    """Let one Keras load tfgrad2's layers and ops."""
    _classes.of(package)
    _as_functions.register(package)


_packages.on_import(_register)
