"""Tools for testing gradients, in one mode or in all of them."""

from tfgrad2.testing.gradient_check import check_gradient
from tfgrad2.testing.mode_check import check_modes
from tfgrad2.testing.modes import MODES, run
from tfgrad2.testing.modes import Mode as Mode  # For annotations.
from tfgrad2.testing.op_list import list_ops

__all__ = ["MODES", "check_gradient", "check_modes", "list_ops", "run"]
