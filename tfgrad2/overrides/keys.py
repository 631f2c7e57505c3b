"""Check the op types of a mapping: before the scope opens, and against the ops that it saw."""

from __future__ import annotations

import re
from typing import Collection

from tfgrad2._tf.hooks import registry
from tfgrad2._tf.hooks.state import STORED_GRADIENTS, UNSEEN
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.overrides.rules import suggest

# Which of these a program holds, if any, depends on the mode.
_PLUMBING = re.compile(
    r"(Ref)?(Switch|Merge|Enter|Exit|NextIteration)|(Stateless)?(If|While|Case)|(Stateful)?PartitionedCall"
    r"|ReadVariableOp|Tensor(Array|List)\w*"
)
# One line of Python gives one or another of these, depending on its arguments and the release.
_FAMILIES = (
    {"Add", "BiasAdd"},
    {"Conv2D", "Conv", "DepthwiseConv2dNative"},
    {"Div", "RealDiv"},
    {"Gather", "ResourceGather"},
    {"MatMul", "BatchMatMul"},
    {"PyFunc", "PyFuncStateless", "EagerPyFunc"},
    {"Relu", "Relu6"},
    {"Round", "Rint"},
)


def is_op_type(key: object) -> bool:
    return isinstance(key, str) and registry.op_def(key) is not None


def check_known(key: object) -> None:
    if not isinstance(key, str):
        raise ContractError(
            f"The keys of override_gradients are op types such as 'Relu', but one is {key!r}."
        )
    if not is_op_type(key):
        raise ContractError(f"TensorFlow has no op of type {key!r}.{suggest(key, registry.op_types())}")


def check_reachable(key: str) -> None:
    # Eager tf.stop_gradient hides its op from every tape.
    if _PLUMBING.fullmatch(key) or (key == "StopGradient" and registry.eager_is_enabled()):
        raise UnsupportedError(
            f"The gradient of {key} cannot be overridden, because tapes do not see that op in every mode. "
            "Wrap the code in tfgrad2.with_gradient instead."
        )


def _look_alike(first: str, second: str) -> bool:
    stems = {re.sub(r"V\d+$", "", first), re.sub(r"V\d+$", "", second)}
    return len(stems) == 1 or any(stems <= family for family in _FAMILIES)


def complaints(keys: Collection[str], seen: set[str], *, strict: bool, quiet: bool) -> list[str]:
    """What to say about a scope that has closed. `quiet` leaves out what a TF1 graph did the same way."""
    found = []
    unmatched = [] if UNSEEN in seen else [key for key in keys if key not in seen]
    for key in unmatched:
        others = sorted(other for other in seen if other not in keys and _look_alike(key, other))
        if others:
            found.append(f"The rule for {key} matched no op, but the scope saw {' and '.join(others)}.")
    if unmatched and not found and (strict or (len(unmatched) == len(keys) and not quiet)):
        found.append(
            f"The rule for {', '.join(unmatched)} matched no op. The scope has to enclose the forward pass: "
            "the call of a model, not its construction or the gradient."
        )
    if STORED_GRADIENTS in seen and not quiet:
        found.append(
            "The imported GraphDef holds gradient ops, which stay as they are. Take the gradient anew."
        )
    return found
