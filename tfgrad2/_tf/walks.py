"""Walking a graph back from some tensors, to find what their code closed over, or took through NumPy."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf

from tfgrad2._tf import callbacks, gradient_entries
from tfgrad2._tf.graph_state import GRAPHS, current
from tfgrad2._tf.tensors import is_differentiable, is_eager

_SOURCES = frozenset({"Placeholder", "ReadVariableOp", "VarHandleOp", "VariableV2"})


def mark() -> Callable[[Any], bool]:
    """A test of whether an op was built before now. `Graph.version` lags behind the ids of ops from 2.13."""
    if GRAPHS.api is None:
        return set(current().get_operations()).__contains__
    latest = tf.no_op("mark")._id
    return lambda op: op._id <= latest


def walk_back(
    tensors: Sequence[Any], is_older: Callable[[Any], bool], stops: Sequence[Any], every_op: bool = False
) -> list[Any]:
    """Where the ops built since a `mark` meet the rest, on the way back from `tensors`.

    That is at older tensors, at what the graph has captured, and at variables. The way ends at `stops`, and
    at `tf.stop_gradient` unless `every_op` is set.
    """
    seen = {id(tensor) for tensor in stops}
    pending, found, captures = list(tensors), [], None
    while pending:
        tensor = pending.pop()
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        op = tensor.op
        if op.type == "Const" and captures is None:
            captures = {id(t) for t in getattr(op.graph, "internal_captures", ())}
        if is_older(op) or op.type in _SOURCES or id(tensor) in (captures or ()):
            found.append(tensor)
        elif every_op or op.type != "StopGradient":
            pending.extend(op.inputs)
    return found


def show_captures(tensors: Sequence[Any]) -> None:
    """Tell the open tapes where these tensors were captured from, which a function call does not."""
    wanted = set(map(id, tensors))
    for outer, inner in list(getattr(current(), "captures", ())) if wanted else ():
        if id(inner) in wanted:
            current().capture(outer)


def callees(op: Any) -> list[Any]:
    """The graphs of the functions that a call, a `cond` or a loop runs, as far as they can be found."""
    if GRAPHS.api is None or not op.type.endswith(("PartitionedCall", "If", "While", "Case")):
        return []
    named = [f for value in op.node_def.attr.values() for f in (value.func, *value.list.func) if f.name]
    found = (getattr(op.graph._get_function(function.name), "graph", None) for function in named)
    return [graph for graph in found if graph is not None]


def holds_floats(tensor: Any) -> bool:
    """Whether a tensor is the handle of a floating or complex variable."""
    if tensor.dtype != tf.resource:
        return False
    if GRAPHS.api is None:
        gathers = [op for op in tensor.consumers() if op.type.startswith("ResourceGather")]
        dtypes = [op.outputs[0].dtype for op in gathers[:1]]
    else:
        dtypes = [tf.as_dtype(entry.dtype) for entry in GRAPHS.api.handle_data(tensor).shape_and_type]
    return len(dtypes) == 1 and (dtypes[0].is_floating or dtypes[0].is_complex)


def trainable_ref_variables(tensors: Sequence[Any]) -> list[Any]:
    """The TF1 reference variables, which no tape notices, that the tensors are the values of."""
    sources = [t.op.inputs[0].op if t.op.type == "Identity" else t.op for t in tensors]
    names = {op.outputs[0].name for op in sources if op.type == "VariableV2"}
    return [v for v in tf.compat.v1.trainable_variables() if v.name in names] if names else []


def gradients(ys: Sequence[Any], xs: Sequence[Any], dys: Sequence[Any], stops: Sequence[Any]) -> list[Any]:
    """`tf.gradients`, also from within the backward function of the graph that holds `ys`."""
    differentiate = tf.gradients
    if ys[0].graph is not current():
        api = GRAPHS.require("The gradient of a tensor that fwd closes over")
        differentiate = functools.partial(api.gradients, src_graph=ys[0].graph)
    return differentiate(list(ys), list(xs), list(dys), stop_gradients=list(stops))


def behind_bare_callbacks(
    results: Sequence[Any], operands: Sequence[Any], is_older: Callable[[Any], bool]
) -> list[Any]:
    """The operands, and older tensors, that reach `results` through a callback without a gradient."""
    tensors = [result.values if isinstance(result, tf.IndexedSlices) else result for result in results]
    entering = [
        x for op in _ops_behind(tensors, operands, is_older) if _is_bare_callback(op) for x in op.inputs
    ]
    return _sources(entering, operands, is_older)


def _sources(tensors: list[Any], operands: Sequence[Any], is_older: Callable[[Any], bool]) -> list[Any]:
    """The operands and older tensors on which `tensors` depend differentiably."""
    inputs = [x for op in _ops_behind(tensors, operands, is_older) for x in _differentiated_inputs(op, None)]
    given = {id(operand) for operand in operands}
    ends = [t for t in tensors + inputs if is_differentiable(t) and (id(t) in given or is_older(t.op))]
    return list({id(tensor): tensor for tensor in ends}.values())


def _ops_behind(
    tensors: Sequence[Any], operands: Sequence[Any], is_older: Callable[[Any], bool]
) -> Iterator[Any]:
    """The new ops that a gradient of `tensors` would pass."""
    pending, seen = list(tensors), {id(operand) for operand in operands}
    while pending:
        tensor = pending.pop()
        if id(tensor) not in seen and not is_eager(tensor) and is_differentiable(tensor):
            seen.add(id(tensor))
            if not is_older(tensor.op):
                yield tensor.op
                pending += _differentiated_inputs(tensor.op, tensor)


def _differentiated_inputs(op: Any, output: Any) -> list[Any]:
    if op.type in ("PreventGradient", "StopGradient", "ZerosLike", "OnesLike"):
        return []
    if op.type != "IdentityN":
        return list(op.inputs)
    if gradient_entries.gradient_name(op) is None:
        return list(op.inputs) if output is None else [op.inputs[output.value_index]]
    # A custom gradient: its first inputs are the raw outputs, which it bypasses.
    used = [y.value_index + 1 for y in op.outputs if y.consumers() or y is output]
    return list(op.inputs)[gradient_entries.link_outputs(op) or max(used, default=1) :]


def _is_bare_callback(op: Any) -> bool:
    """Whether an op is a callback without a gradient, or runs a function whose results come from one."""
    if op.type in callbacks.OP_TYPES:
        return gradient_entries.gradient_name(op) is None
    return any(behind_bare_callbacks(graph.outputs, graph.inputs, lambda _: False) for graph in callees(op))
