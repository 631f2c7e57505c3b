"""Tell the user's ops from those that TensorFlow inserts and from those of a backward pass."""

from __future__ import annotations

import re
import sys
from typing import Any

import tensorflow as tf

_LIBRARIES = ("tensorflow", "tensorflow_core", "keras", "tf_keras")
_GENERATED = "tensorflow.python.ops.gen_array_ops"
_FORWARDING = (
    _GENERATED,
    "tensorflow.python.autograph.",
    "tensorflow.python.ops.weak_tensor_ops",
    "tensorflow.python.util.",
    "tfgrad2._tf.hooks.",
)
_BACKWARD_NAME = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_BACKWARD_TYPE = re.compile(r"Grad(V\d)?$|^BroadcastGradientArgs$")
_PLUMBING = re.compile(r"Variable|Resource|If$|While$|Case$|Call$|Switch$|Merge$|^Identity")


def _module(frame: Any) -> str:
    return frame.f_globals.get("__name__") or ""


def _in_library(frame: Any) -> bool:
    return _module(frame).partition(".")[0] in _LIBRARIES


def is_inserted(op_type: str) -> bool:
    """Whether the op that this thread is creating is an `Identity` of TensorFlow's or Keras's own.

    It is when their code names `identity`, but not when it only calls a function that it was given.
    """
    if op_type != "Identity":
        return False
    frame: Any = sys._getframe(1)
    while frame is not None and _module(frame) != _GENERATED:
        if not (_in_library(frame) or _module(frame).startswith(_FORWARDING)):
            return False
        frame = frame.f_back
    while frame is not None and (
        _module(frame).startswith(_FORWARDING) or (frame.f_code.co_name == "identity" and _in_library(frame))
    ):
        frame = frame.f_back
    return frame is not None and _in_library(frame) and "identity" in frame.f_code.co_names


def is_backward(node: Any) -> bool:
    return bool(_BACKWARD_NAME.search(node.name) or _BACKWARD_TYPE.search(node.op))


def traced_a_tape(graph: Any) -> bool:
    """Whether a tape built ops in `graph`, for releases up to 2.1, whose tapes do not name them."""
    return any(frame[2] == "imperative_grad" for op in graph.get_operations() for frame in op.traceback)


def stored_op_is_users(node: Any, nodes: dict[str, Any], returned: bool | None) -> bool | None:
    """Whether a rule is meant for a stored node; None if there is no telling.

    Args:
        node: The `NodeDef`.
        nodes: Those of the same function or graph, by name.
        returned: True if a `tf.function` returns it, None if another kind of function or graph does.
    """
    if node.op == "Tanh" and node.attr["T"].type == tf.float64.as_datatype_enum:
        # From 2.22, float64 tf.tanh is a custom gradient around this op.
        readers = [other for other in nodes.values() if other.op == "IdentityN"]
        return None if any(other.input[0].partition(":")[0] == node.name for other in readers) else True
    if node.op != "Identity":
        return True
    dtype = tf.as_dtype(node.attr["T"].type)
    if returned or node.name.endswith("/read") or not (dtype.is_floating or dtype.is_complex):
        return False
    source = nodes.get(node.input[0].partition(":")[0])
    # TensorFlow's own follow a variable or a control-flow op, or lie in a name scope.
    if returned is None or "/" in node.name or (source is not None and _PLUMBING.search(source.op)):
        return None
    return True
