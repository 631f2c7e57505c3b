"""Replace the gradients of built-in ops, in every mode."""

from tfgrad2.overrides.scope import override_gradients

__all__ = ["override_gradients"]
