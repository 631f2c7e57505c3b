"""Tools for testing gradients, in one mode or in all of them."""

from tfgrad2.testing.modes import MODES, run

__all__ = ["MODES", "run"]
