"""The parts of the hooks that `compat`, `keras` and the proof build on. Only `overrides` imports the rest."""

from tfgrad2.overrides._tf import layers, op_tables, state, tags
from tfgrad2.overrides._tf.eager import EagerOp, record, stand_in
from tfgrad2.overrides._tf.matching import behind_custom_gradient
from tfgrad2.overrides._tf.state import current, using

__all__ = [
    "EagerOp",
    "behind_custom_gradient",
    "current",
    "layers",
    "op_tables",
    "record",
    "stand_in",
    "state",
    "tags",
    "using",
]
