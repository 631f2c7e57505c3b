"""Declare every hook. They take effect only inside `in_force`."""

from tfgrad2._tf.hooks import eager, extent, functions, graphs  # noqa: F401
from tfgrad2._tf.hooks.activation import in_force
from tfgrad2._tf.hooks.patches import missing

__all__ = ["in_force", "missing"]
