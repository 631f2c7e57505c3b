"""Questions about the graph that is being built, and notes left on it."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import control_flow_util, gradients_util
from tensorflow.python.ops import control_flow_v2_func_graphs as bodies

from tfgrad2._tf.version import VERSION

try:
    from tensorflow.python.saved_model.save_context import in_save_context as _in_save_context
except ImportError:  # Before 2.3, saving does not trace functions anew.
    _in_save_context = None

_BODIES = (bodies.CondBranchFuncGraph, bodies.WhileBodyFuncGraph, bodies.WhileCondFuncGraph)
_SOURCES = frozenset({"Placeholder", "ReadVariableOp", "VariableV2"})

current = tf.compat.v1.get_default_graph


def enclosing(graph: Any) -> Iterator[Any]:
    """A graph, and then each graph around it."""
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def in_v1_graph() -> bool:
    """Whether ops go to a plain graph, or to a `cond` or `while_loop` body of one."""
    if tf.executing_eagerly():
        return False
    graph = next(graph for graph in enclosing(current()) if not isinstance(graph, _BODIES))
    return not isinstance(graph, func_graph.FuncGraph)


def in_defun() -> bool:
    """Whether this is the body of a TF1 `function.Defun`, which C++ differentiates by op type alone."""
    return any(g.building_function and not isinstance(g, func_graph.FuncGraph) for g in enclosing(current()))


def in_v1_loop(tensor: Any) -> bool:
    """Whether a graph tensor is part of a TF1 `while_loop`, which is a cycle in the graph, not a function."""
    return control_flow_util.IsInWhileLoop(tensor.op)


def in_xla() -> bool:
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(current())


def traced_for_saving() -> bool | None:
    """Whether this trace is for a SavedModel alone; None on versions that save ordinary traces."""
    return None if _in_save_context is None else _in_save_context()


def stores_float_links_only() -> bool:
    """Whether this trace is for a loader that fails on a link with an integer operand (up to 2.12)."""
    return VERSION < (2, 13) and bool(traced_for_saving())


def refuse_saving(reason: str) -> None:
    # A function passes the mark on to its callers, but a cond or while_loop body does not.
    for graph in enclosing(current()):
        if isinstance(graph, func_graph.FuncGraph):
            graph.mark_as_unsaveable(reason)
        if not isinstance(graph, _BODIES):
            return


def keep_alive(value: Any) -> None:
    """Hold `value` for as long as the ops that are being built can run."""
    _notes(current()).alive.append(value)


def host() -> str | None:
    """This process as a device name; None before 2.1, and in TF1, where the user places ops."""
    return _notes(current()).host


class _Notes:
    """What tfgrad2 keeps on a graph.

    An outer graph can outlive an inner one's Python object, so it holds the inner one's notes too. The graph
    around an eager program is left out, since it never dies, except for `tf.data`, whose iterators outlive
    their functions.
    """

    def __init__(self, graph: Any) -> None:
        self.alive: list[Any] = []
        self.is_stored_gradient = False
        is_eager_program = ops.executing_eagerly_outside_functions()
        address = getattr(context.context(), "host_address_space", None)
        self.host = address() if address and is_eager_program else None
        graphs = list(enclosing(graph))
        if is_eager_program and not any(getattr(g, "name", "").startswith("Dataset_") for g in graphs):
            graphs.pop()
        for outer in graphs[1:]:
            _notes(outer).alive.append(self)


def _notes(graph: Any) -> _Notes:
    if not hasattr(graph, "_tfgrad2_notes"):
        graph._tfgrad2_notes = _Notes(graph)
    return graph._tfgrad2_notes


def create_op(
    kind: str, inputs: Sequence[Any], dtypes: Sequence[Any], name: str, attributes: dict[str, Any]
) -> Any:
    """Add an op to the current graph. This costs a third of a generated wrapper, and no tape records it."""
    graph = current()
    # Up to 2.0 the graphs of functions override the public method, later the private one.
    create = graph.create_op if "create_op" in vars(func_graph.FuncGraph) else graph._create_op_internal
    return create(kind, list(inputs), list(dtypes), name=name, attrs=attributes)


def type_list(dtypes: Sequence[Any]) -> Any:
    types = [tf.as_dtype(dtype).base_dtype.as_datatype_enum for dtype in dtypes]
    return attr_value_pb2.AttrValue(list=attr_value_pb2.AttrValue.ListValue(type=types))


def mark() -> int:
    """A point in the building of the current graph. `Graph.version` lags behind the ids of ops from 2.13."""
    return create_op("NoOp", [], [], "mark", {})._id


def walk_back(tensors: Sequence[Any], since: int, stops: Sequence[Any], every_op: bool = False) -> list[Any]:
    """Where the ops built after the `mark` `since` meet the rest, on the way back from `tensors`.

    That is at older tensors, at what the graph has captured, and at reads of variables. The way ends at
    `stops`, and at `tf.stop_gradient` unless `every_op` is set.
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
        if op._id <= since or op.type in _SOURCES or id(tensor) in (captures or ()):
            found.append(tensor)
        elif every_op or op.type != "StopGradient":
            pending.extend(op.inputs)
    return found


def trainable_ref_variables(tensors: Sequence[Any]) -> list[Any]:
    """The TF1 reference variables, which no tape notices, that the tensors are the values of."""
    sources = [t.op.inputs[0].op if t.op.type == "Identity" else t.op for t in tensors]
    names = {op.outputs[0].name for op in sources if op.type == "VariableV2"}
    return [v for v in tf.compat.v1.trainable_variables() if v.name in names] if names else []


def gradients(ys: Sequence[Any], xs: Sequence[Any], dys: Sequence[Any], stops: Sequence[Any]) -> list[Any]:
    """`tf.gradients`, also from within the backward function of the graph that holds `ys`."""
    return gradients_util._GradientsHelper(
        list(ys), list(xs), list(dys), stop_gradients=list(stops), src_graph=ys[0].graph
    )


def mark_stored_gradient() -> None:
    _notes(current()).is_stored_gradient = True


def in_stored_gradient() -> bool:
    """Whether this is a gradient function for a SavedModel, inside which no custom gradient is stored."""
    return any(_notes(graph).is_stored_gradient for graph in enclosing(current()))


def scratch() -> Any:
    """A context for ops that are built only to be looked at."""
    return func_graph.FuncGraph("trial").as_default()


def reads_from_body(build: Callable[[], Any], graph: Any) -> bool:
    """Whether `graph` is a cond or while_loop body, and `build` makes ops that use its tensors."""
    if not isinstance(graph, _BODIES):
        return False
    with scratch() as trial:
        build()
    return any(not isinstance(t, ops.EagerTensor) and t.graph is graph for t in trial.external_captures)


def local(tensor: Any) -> Any:
    """The tensor as one of the current graph, which captures it if need be."""
    graph = current()
    if not isinstance(tensor, ops.EagerTensor) and tensor.graph is graph:
        return tensor
    return tf.identity(tensor)
