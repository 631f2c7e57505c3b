"""Questions about the graph that is being built, and notes left on it."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import tensorflow as tf

from tfgrad2._tf.extras import Extra, find
from tfgrad2._tf.tensors import is_eager
from tfgrad2._tf.version import VERSION

_BODIES = frozenset({"CondBranchFuncGraph", "WhileBodyFuncGraph", "WhileCondFuncGraph"})

current = tf.compat.v1.get_default_graph


def _look_up() -> dict[str, Any]:
    return {
        "in_xla": find("ops.control_flow_util:GraphOrParentsInXlaContext"),
        "in_v1_loop": find("ops.control_flow_util:IsInWhileLoop"),
        "gradients": find("ops.gradients_util:_GradientsHelper"),
        "handle_data": find(
            "ops.handle_data_util:get_resource_handle_data",
            "ops.resource_variable_ops:get_resource_handle_data",
        ),
        "context": find("eager.context:context"),
        # Before 2.4, saving does not trace functions anew.
        "in_save_context": find("saved_model.save_context:in_save_context") if VERSION >= (2, 4) else None,
    }


def _prove(api: Any) -> bool:
    with tf.Graph().as_default() as graph:
        x, seven = tf.constant(1.0), tf.constant(7.0)
        y = tf.identity(x)
        (gradient,) = api.gradients([y], [x], [seven], stop_gradients=[], src_graph=graph)
        contexts = api.in_xla(graph), api.in_v1_loop(y.op), graph._get_control_flow_context()
        is_saving = api.in_save_context is not None and api.in_save_context()
        holds = x.op._id < y.op._id and graph._get_function("none") is None
        (entry,) = api.handle_data(tf.compat.v1.Variable(1.0, use_resource=True).handle).shape_and_type
        holds &= tf.as_dtype(entry.dtype) == tf.float32
        return holds and not any(contexts) and not is_saving and producer(gradient, "Const") is seven.op


GRAPHS = Extra(
    "inspection of graphs",
    "tracing is slower, and a tf_fn forward cannot close over a tensor in a function or a loop",
    _look_up,
    _prove,
)


def enclosing(graph: Any) -> Iterator[Any]:
    """A graph, and then each graph around it."""
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def is_function(graph: Any) -> bool:
    """Whether a graph is that of a `tf.function`, or of a body."""
    return hasattr(graph, "structured_outputs")


def is_body(graph: Any) -> bool:
    """Whether a graph is a part of a `cond` or a `while_loop` that is built from functions."""
    return not _BODIES.isdisjoint(kind.__name__ for kind in type(graph).__mro__)


def in_v1_graph() -> bool:
    """Whether ops go to a plain graph, or to a `cond` or `while_loop` body of one."""
    if tf.executing_eagerly():
        return False
    return not is_function(next(graph for graph in enclosing(current()) if not is_body(graph)))


def in_defun() -> bool:
    """Whether this is the body of a TF1 `function.Defun`, which C++ differentiates by op type alone."""
    return any(graph.building_function and not is_function(graph) for graph in enclosing(current()))


def in_v1_loop(tensor: Any) -> bool:
    """Whether a graph tensor is part of a TF1 `while_loop`, which is a cycle in the graph, not a function."""
    return GRAPHS.api is not None and GRAPHS.api.in_v1_loop(tensor.op)


def in_v1_control_flow() -> bool:
    return GRAPHS.api is not None and current()._get_control_flow_context() is not None


def in_xla() -> bool:
    return not tf.executing_eagerly() and GRAPHS.api is not None and GRAPHS.api.in_xla(current())


def copies_bodies() -> bool:
    """Whether TensorFlow differentiates a copy of this graph, which no closure can serve (up to 2.0)."""
    return VERSION < (2, 1) and any(map(is_body, enclosing(current())))


def traced_for_saving() -> bool | None:
    """Whether this trace is for a SavedModel alone; None where ordinary traces may be saved."""
    return None if GRAPHS.api is None or GRAPHS.api.in_save_context is None else GRAPHS.api.in_save_context()


def stores_float_links_only() -> bool:
    """Whether this trace is for a loader that fails on a link with an integer operand (up to 2.12)."""
    return VERSION < (2, 13) and bool(traced_for_saving())


def stores_prevent_gradient() -> bool:
    """Whether this trace is for a SavedModel that may hold that op. Older TFLite converters refuse it."""
    return VERSION >= (2, 15) and bool(traced_for_saving())


def refuse_saving(reason: str) -> None:
    # A function passes the mark on to its callers, but a cond or while_loop body does not.
    for graph in enclosing(current()):
        if hasattr(graph, "mark_as_unsaveable"):
            graph.mark_as_unsaveable(reason)
        if not is_body(graph):
            return


def keep_alive(value: Any) -> None:
    """Hold `value` for as long as the ops that are being built can run."""
    _notes(current()).alive.append(value)


def host() -> str | None:
    """This process as a device name; None before 2.1, and in TF1, where the user places ops."""
    return _notes(current()).host


def in_eager_program() -> bool:
    """Whether this graph is traced for a caller that runs eagerly."""
    return _notes(current()).is_eager_program


def may_leave_host(tensor: Any) -> bool:
    """Whether the program may move a tensor to a device that does not share the host's memory."""
    devices = tf.config.experimental
    if not in_eager_program():  # Listing logical devices would start the eager runtime.
        return bool(devices.list_physical_devices("GPU")) or "job:" in tensor.device
    found = [tf.DeviceSpec.from_string(device.name) for device in devices.list_logical_devices()]
    return len({(d.job, d.task) for d in found}) > 1 or any("CPU" not in d.device_type for d in found)


def mark_stored_gradient() -> None:
    _notes(current()).is_stored_gradient = True


def in_stored_gradient() -> bool:
    """Whether this is a gradient function for a SavedModel, inside which no custom gradient is stored."""
    return not tf.executing_eagerly() and any(_notes(g).is_stored_gradient for g in enclosing(current()))


class _Notes:
    """What tfgrad2 keeps on a graph.

    An outer graph can outlive an inner one's Python object, so it holds the inner one's notes too. The graph
    around an eager program is left out, since it never dies, except for `tf.data`, whose iterators outlive
    their functions.
    """

    def __init__(self, graph: Any) -> None:
        self.alive: list[Any] = []
        self.is_stored_gradient = False
        with tf.init_scope():
            self.is_eager_program = tf.executing_eagerly()
        address = GRAPHS.api and getattr(GRAPHS.api.context(), "host_address_space", None)
        self.host = address() if address and self.is_eager_program else None
        graphs = list(enclosing(graph))
        if self.is_eager_program and not any(getattr(g, "name", "").startswith("Dataset_") for g in graphs):
            graphs.pop()
        for outer in graphs[1:]:
            _notes(outer).alive.append(self)


def _notes(graph: Any) -> _Notes:
    if not hasattr(graph, "_tfgrad2_notes"):
        graph._tfgrad2_notes = _Notes(graph)
    return graph._tfgrad2_notes


def attribute(op: Any, name: str) -> Any:
    """An op's attribute, or None."""
    try:
        return op.get_attr(name)
    except ValueError:
        return None


def set_attribute(op: Any, name: str, **value: Any) -> None:
    """For extras that have proved this on their own attributes."""
    op._set_attr(name, tf.compat.v1.AttrValue(**value))


def producer(tensor: Any, *op_types: str) -> Any:
    """The op that has just made a tensor. `enable_check_numerics` puts a checker behind it."""
    op = tensor.op
    while op.type not in op_types:
        op = op.inputs[0].op
    return op


def local(tensor: Any) -> Any:
    """The tensor as one of the current graph, which captures it if need be."""
    return tensor if not is_eager(tensor) and tensor.graph is current() else tf.identity(tensor)


def trace(build: Callable[[], Any]) -> tuple[Any, Any]:
    """What `build` returns when it is traced, and its graph. Its ops are only to be looked at."""
    found: list[Any] = []
    graph = tf.function(lambda: found.append(build()), autograph=False).get_concrete_function().graph
    return found[-1], graph


def next_gradients_scope() -> str:
    """A name that changes whenever `tf.gradients` is called in the current name scope."""
    return current().unique_name("gradients", mark_as_used=False)


def reads_from_body(build: Callable[[], Any], graph: Any) -> bool:
    """Whether `graph` is a cond or while_loop body, and `build` makes ops that use its tensors."""
    captures = trace(build)[1].external_captures if is_body(graph) else []
    return any(not is_eager(tensor) and tensor.graph is graph for tensor in captures)
