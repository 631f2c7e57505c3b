"""Taps: callbacks in a graph that see the values of a backward pass, and leave its numbers alone.

A tap runs only when the gradient that it is put on does, and reads only what that run computes anyway. It
changes no op's random seed, and is a `NoOp` in a graph that is saved.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf

from tfgrad2._base.frames import module_of
from tfgrad2._base.scopes import suspended
from tfgrad2._tf import patcher, stock

_NAME = "tfgrad2_tap"
_READS = ("ReadVariableOp", "ResourceGather", "VarHandleOp", "Variable", "VariableV2")
_NO_CALLBACKS = ("ops.parallel_for.control_flow_ops", "saved_model.save")


class Taps:
    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._added: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._in_xla = patcher.private("ops.control_flow_util:GraphOrParentsInXlaContext")
        undo.enter_context(patcher.replaced(tf.Graph, "_as_graph_def", _without_taps))
        self._last_id: Callable[[Any], int] = lambda graph: 0
        if "_last_id" in vars(tf.Graph):  # Up to 2.1, an op's random seed is its position in the graph.
            self._last_id = vars(tf.Graph)["_last_id"].fget
            position = property(lambda graph: self._last_id(graph) - self._added.get(graph, 0))
            undo.enter_context(patcher.replaced(tf.Graph, "_last_id", lambda _: position))

    def are_possible(self) -> bool:
        """False for XLA, a `Defun`, `tf.vectorized_map`, a Jacobian, and a gradient that is being saved."""
        graph = tf.compat.v1.get_default_graph()
        if self._in_xla(graph) or (graph.building_function and not hasattr(graph, "outer_graph")):
            return False
        return not any(
            module_of(frame).endswith(_NO_CALLBACKS) or _builds_for_xla(frame) for frame in stock.stack()
        )

    def put(
        self, callback: Callable[..., None], tensors: Sequence[Any], gradients: Sequence[Any]
    ) -> list[Any]:
        """Copies of `gradients` that wait for `callback`, which gets the dense values of `tensors`."""
        graph = tf.compat.v1.get_default_graph()

        def tap(*values: Any) -> list[Any]:
            callback(*values)
            return []

        with self._uncounted(graph), suspended(), graph.gradient_override_map({"Identity": "Identity"}):
            with graph.colocate_with(None, ignore_existing=True), tf.device("/device:CPU:0"):
                dense = [tf.convert_to_tensor(tensor) for tensor in tensors]
                op = tf.numpy_function(tap, dense, [], name=_NAME)
            with tf.control_dependencies([op]):
                return [_copy(gradient) for gradient in gradients]

    @contextlib.contextmanager
    def _uncounted(self, graph: Any) -> Iterator[None]:
        before = self._last_id(graph)
        yield
        self._added[graph] = self._added.get(graph, 0) + self._last_id(graph) - before


def _copy(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_copy(gradient.values), gradient.indices, gradient.dense_shape)
    return tf.identity(gradient, name=f"{_NAME}_passed") if is_readable(gradient) else gradient


def is_readable(tensor: Any) -> bool:
    """Whether a callback can be given this as an array."""
    if isinstance(tensor, tf.IndexedSlices):
        return tensor.dense_shape is not None
    return isinstance(tensor, tf.Tensor) and tensor.dtype.base_dtype not in (tf.resource, tf.variant)


def _builds_for_xla(frame: Any) -> bool:
    """The backward pass of a compiled function is traced outside XLA's context, and gets its attributes."""
    if not module_of(frame).startswith("tensorflow.python.eager.") or "self" not in frame.f_code.co_varnames:
        return False
    attributes = getattr(frame.f_locals.get("self"), "__dict__", {}).get("_attrs") or {}
    return any(
        getattr(attributes.get(key), "b", attributes.get(key)) for key in ("_XlaMustCompile", "_XlaCompile")
    )


def computed_anyway(tensors: Sequence[Any], gradient: Any) -> list[bool]:
    """For each tensor, whether reading it beside `gradient` needs no other feed and runs no stateful op."""
    if tf.compat.v1.get_default_graph().building_function:  # It gets all its inputs and runs all such ops.
        return [True] * len(tensors)
    needed: set[Any] = set()
    wanted = {tensor.op for tensor in tensors}
    for op in ancestors([gradient.op], set()):
        needed.add(op)
        wanted.discard(op)
        if not wanted:
            return [True] * len(tensors)
    return [not any(map(_has_effect, ancestors([tensor.op], set(needed)))) for tensor in tensors]


def ancestors(ops: list[Any], seen: set[Any]) -> Iterator[Any]:
    """The ops and all that they depend on, nearest first, short of `seen`."""
    for op in ops:  # The list grows.
        if op not in seen:
            seen.add(op)
            yield op
            ops += [tensor.op for tensor in op.inputs] + op.control_inputs


def _has_effect(op: Any) -> bool:
    return op.type == "Placeholder" or (op.op_def.is_stateful and op.type not in _READS)


def _without_taps(as_graph_def: Callable[..., Any]) -> Callable[..., Any]:
    def cleaned(*args: Any, **kwargs: Any) -> Any:
        graph_def, version = as_graph_def(*args, **kwargs)
        if isinstance(graph_def, tf.compat.v1.GraphDef):
            for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
                for node in nodes:
                    if node.op == "PyFunc" and node.name.rpartition("/")[2].startswith(_NAME):
                        node.op = "NoOp"
                        node.input[:] = sorted(
                            {f"^{name.lstrip('^').partition(':')[0]}" for name in node.input}
                        )
                        node.attr.clear()
        return graph_def, version

    return cleaned
