"""What a rule reads from outside its op: the tensors and variables of its closure.

`watch` finds them while the program runs the rule. `Trace` builds it again, with a placeholder for each.
Both know a read by its *source*, a key for the original tensor or for the variable's handle.
"""

from __future__ import annotations

import threading
from typing import Any, Callable, Dict, Hashable, Sequence

import tensorflow as tf

from tfgrad2._tf import patcher
from tfgrad2._tf.tensors import is_eager

#: For each source, a tensor with the value that the rule read.
Reads = Dict[Hashable, Any]

_ENTRIES = (
    "Enter",
    "RefEnter",
    "Switch",
    "RefSwitch",
)  # They bring their first input into a TF1 loop or cond.


def watch(compute: Callable[[], Any], own: Sequence[Any]) -> tuple[Any, Reads]:
    """What `compute` returns, and the older tensors and the variables that it read, other than `own`."""
    result, reads = (_watch_eagerly if tf.executing_eagerly() else _watch_graph)(compute)
    if reads:
        parts = [p for t in own for p in ((t.values, t.indices, t.dense_shape) if _is_sparse(t) else [t])]
        for tensor in parts:
            if isinstance(tensor, tf.Tensor):
                reads.pop(_source(tensor), None)
    return result, {key: t for key, t in reads.items() if t.dtype.base_dtype not in (tf.resource, tf.variant)}


def _is_sparse(tensor: Any) -> bool:
    return isinstance(tensor, tf.IndexedSlices)


def _source(tensor: Any) -> Hashable:
    """The same key for a tensor and for each copy of it that a function or a loop has captured."""
    while not is_eager(tensor):
        if tensor.op.type in _ENTRIES:
            tensor = tensor.op.inputs[0]
            continue
        outer = [outside for outside, inside in getattr(tensor.graph, "captures", ()) if inside is tensor]
        if not outer:
            return id(tensor.graph), tensor.name
        tensor = outer[0]
    return tensor._id


def _watch_eagerly(compute: Callable[[], Any]) -> tuple[Any, Reads]:
    """Every eager op is offered to the fast path first. An op callback would miss its variables."""
    reads: Reads = {}
    thread, first_id = threading.get_ident(), patcher.private("framework.ops:uid")()

    def watching(execute: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            if threading.get_ident() != thread:
                return execute(*args)
            operands = [x for arg in args for x in (arg if isinstance(arg, (list, tuple)) else [arg])]
            if any(isinstance(name, str) and name == "ReadVariableOp" for name in args[1:3]):
                value = execute(*args)
                reads.setdefault(next(filter(is_eager, operands))._id, value)
                return value
            for operand in operands:
                if isinstance(operand, tf.Variable):
                    operand.read_value()  # It comes back here as a ReadVariableOp.
                elif is_eager(operand) and operand._id < first_id and operand.dtype != tf.resource:
                    reads.setdefault(operand._id, operand)
            return execute(*args)

        return watched

    # TF 1.15 and 2.0 load this module twice, so take the copy that the ops use.
    ops = patcher.private("ops.gen_math_ops")
    module = getattr(ops, "pywrap_tfe", None) or patcher.private("ops.gen_math_ops:_pywrap_tensorflow")
    with patcher.replaced(module, "TFE_Py_FastPathExecute", watching):
        return compute(), reads


def _watch_graph(compute: Callable[[], Any]) -> tuple[Any, Reads]:
    graph = tf.compat.v1.get_default_graph()
    start, context = len(graph.get_operations()), graph._get_control_flow_context()
    result = compute()
    ops = graph.get_operations()[start:]
    made = set(ops) - {inside.op for _, inside in getattr(graph, "captures", ())}
    reads: Reads = {}
    for op in ops:
        if op.type == "ReadVariableOp":
            if op._get_control_flow_context() is context:  # In a cond of the rule's own, it may never run.
                reads.setdefault(_source(op.inputs[0]), op.outputs[0])
        elif not op.type.startswith("Stack"):  # These keep the forward values of a TF1 loop.
            for tensor in list(op.inputs)[: 1 if op.type in _ENTRIES else None]:
                if tensor.op not in made and tensor.dtype != tf.resource:
                    reads.setdefault(_source(tensor), tensor)
    return result, reads


class Trace:
    """`build`, which returns lists of tensors or None, in a scratch graph that can capture any tensor.

    Attributes:
        results: What `build` returned.
        op_types: The types of its ops that have outputs.
        is_random: Whether it has an op that draws random numbers.
        captures: For each source that it reads, the tensor outside and its placeholder.
    """

    def __init__(self, build: Callable[[], Sequence[Sequence[Any]]]) -> None:
        graph = self._graph = patcher.private("framework.func_graph:FuncGraph")("replay")

        # The stock method turns a small eager tensor into a constant, and refuses one of a finished function.
        def capture(tensor: Any, name: Any = None, shape: Any = None) -> Any:
            is_inside = not is_eager(tensor) and tensor.graph is graph
            return tensor if is_inside else graph._capture_helper(tensor, "read")

        graph.capture = capture
        with graph.as_default():  # A rule may return an outside tensor as it is.
            self.results = [[t if t is None else tf.identity(t) for t in tensors] for tensors in build()]
        self.captures = {_source(outside): (outside, inside) for outside, inside in graph.captures}
        ops = graph.get_operations()
        self.op_types = {op.type for op in ops if op.outputs}
        self.is_random = any(op.op_def.is_stateful and "seed" in op.node_def.attr for op in ops)

    def tensors_to_feed(self, source: Hashable) -> list[Any]:
        """The placeholder, or for a variable each read of it. Empty if the variable has other uses."""
        placeholder = self.captures[source][1]
        if placeholder.dtype != tf.resource:
            return [placeholder]
        users = placeholder.consumers()
        return [op.outputs[0] for op in users] if all(op.type == "ReadVariableOp" for op in users) else []

    def run(self, feeds: dict[Hashable, Any]) -> list[dict[int, Any]]:
        """For each list of results, the arrays by index, given an array for each source."""
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            tf.import_graph_def(self._graph.as_graph_def(), name="")
            return session.run(
                [{i: t.name for i, t in enumerate(tensors) if t is not None} for tensors in self.results],
                {t.name: array for source, array in feeds.items() for t in self.tensors_to_feed(source)},
            )
