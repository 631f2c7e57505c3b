"""Tell the user's ops from those that TensorFlow inserts and from those of a backward pass."""

from __future__ import annotations

import inspect
import re
import sys
import types
from typing import Any, Iterator

import tensorflow as tf

from tfgrad2._base.frames import LIBRARIES, module_of
from tfgrad2._tf import graph_state
from tfgrad2.overrides._tf.patches import PrivateModule

function_lib = PrivateModule("eager.function", "ConcreteFunction")

_GENERATED = "tensorflow.python.ops.gen_array_ops"
_FORWARDING = (
    _GENERATED,
    "tensorflow.python.autograph.",
    "tensorflow.python.ops.weak_tensor_ops",
    "tensorflow.python.util.",
    "tfgrad2.overrides._tf.",
)
_ROW_OPS = frozenset({"ConcatV2", "GatherV2", "Pack", "SplitV", "StridedSlice", "Unpack"})
_BACKWARD_NAME = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_BACKWARD_TYPE = re.compile(r"Grad(V\d)?$|^BroadcastGradientArgs$")
_PLUMBING = re.compile(r"Variable|Resource|If$|While$|Case$|Call$|Switch$|Merge$|^Identity")


def _in_library(frame: Any) -> bool:
    return module_of(frame).partition(".")[0] in LIBRARIES


def is_inserted(op_type: str) -> bool:
    """Whether the op being created is plumbing, or an `Identity` of TensorFlow's or Keras's own.

    An `Identity` is theirs if their code names `identity`, and the user's if their code only calls a function
    that it was given.
    """
    if op_type != "Identity":
        return op_type in _ROW_OPS and _moves_rows(op_type)
    frame: Any = sys._getframe(1)
    while frame is not None and module_of(frame) != _GENERATED:
        if not (_in_library(frame) or module_of(frame).startswith(_FORWARDING)):
            return False
        frame = frame.f_back
    while frame is not None and (
        module_of(frame).startswith(_FORWARDING)
        or (frame.f_code.co_name == "identity" and _in_library(frame))
    ):
        frame = frame.f_back
    return frame is not None and _in_library(frame) and "identity" in frame.f_code.co_names


def _moves_rows(op_type: str) -> bool:
    """Whether an eager `TensorArray`, or `vectorized_map`, is taking a batch apart or putting it together."""
    frame: Any = sys._getframe(2)
    while frame is not None and (_in_library(frame) or module_of(frame).startswith(_FORWARDING)):
        if module_of(frame).endswith(".tensor_array_ops"):
            return True
        if op_type == "GatherV2" and module_of(frame).endswith(".parallel_for.control_flow_ops"):
            return True
        frame = frame.f_back
    return False


def _library_frames() -> Iterator[Any]:
    """The frames of TensorFlow and Keras between the op that is being created and the user's code."""
    frame: Any = sys._getframe(1)
    while frame is not None and (_in_library(frame) or module_of(frame).startswith(_FORWARDING)):
        if not module_of(frame).startswith(_FORWARDING):
            yield frame
        frame = frame.f_back


def keras_callers() -> set[str]:
    """The names of the Keras functions that are creating an op, and the class of the innermost such layer."""
    names: set[str] = set()
    for frame in _library_frames():
        if frame.f_code.co_name == "call":
            return {*names, type(frame.f_locals.get("self")).__name__}
        if "keras" in module_of(frame):
            names.add(frame.f_code.co_name)
    return names


def called_by_user_as(name: str) -> bool:
    """Whether the op that is being created comes from the user's own call of the library function `name`."""
    frames = list(_library_frames())
    return bool(frames) and frames[-1].f_code.co_name == name


def is_backward(node: Any) -> bool:
    return bool(_BACKWARD_NAME.search(node.name) or _BACKWARD_TYPE.search(node.op))


def holds_unnamed_tape(nodes: Any, graph: Any, op_types: set[str]) -> bool:
    """Whether a tape may have built some of a function's ops. Up to 2.1 their names do not say.

    A live `graph` remembers who built each op. A loaded one shows only the tape's first cotangent: ones,
    outside every name scope, on which some op of `op_types` does not depend.
    """
    operations = graph.get_operations() if graph is not None else []
    builders = {frame[2] for op in operations for frame in op.traceback}
    if "_import_graph_def_internal" not in builders and operations:
        return "imperative_grad" in builders
    seeded = {node.name for node in nodes if re.fullmatch(r"ones(_\d+)?", node.name)}
    count = 0
    while count < len(seeded):
        count = len(seeded)
        seeded.update(node.name for node in nodes if any(source(name) in seeded for name in node.input))
    return bool(seeded) and any(node.op in op_types and node.name not in seeded for node in nodes)


def recomputes(gradient: Any, depth: int = 3) -> bool:
    """Whether a registered gradient is that of `tf.recompute_grad`, which runs the forward pass again."""
    if isinstance(gradient, function_lib.ConcreteFunction):  # As a SavedModel stores it.
        return any(_BACKWARD_NAME.search(op.name) for op in gradient.graph.get_operations())
    if not isinstance(gradient, types.FunctionType) or not depth:
        return False
    if gradient.__qualname__.startswith("recompute_grad."):
        return True
    is_tensorflows = gradient.__globals__.get("__name__", "").startswith("tensorflow.")
    cells = inspect.getclosurevars(gradient).nonlocals.values() if is_tensorflows else ()
    return any(recomputes(cell, depth - 1) for cell in cells)


def source(tensor_name: str) -> str:
    """The name of the node behind an input."""
    return tensor_name.lstrip("^").partition(":")[0]


def is_building_a_model() -> bool:
    """Whether Keras is tracing layers just to infer shapes. Calling the model runs them anew."""
    name = "" if tf.executing_eagerly() else getattr(graph_state.current(), "name", "")
    return name == "keras_graph" or "scratch_graph" in name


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
        return None if any(source(other.input[0]) == node.name for other in readers) else True
    if node.op != "Identity":
        return True
    dtype = tf.as_dtype(node.attr["T"].type)
    if returned or node.name.endswith("/read") or not (dtype.is_floating or dtype.is_complex):
        return False
    producer = nodes.get(source(node.input[0]))
    # TensorFlow's own follow a variable or a control-flow op, or lie in a name scope.
    if returned is None or "/" in node.name or (producer is not None and _PLUMBING.search(producer.op)):
        return None
    return True
