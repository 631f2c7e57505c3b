"""Let a gradient function read tensors that TensorFlow's backward graphs do not expect."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import tensorflow as tf

from tfgrad2._tf import graph_state
from tfgrad2._tf.tensors import is_eager
from tfgrad2.errors import UnsupportedError

Gradient = Callable[..., Any]


@contextlib.contextmanager
def _capturing(graph: Any, replacement: Callable[[Any, Callable[[Any], Any]], Any]) -> Iterator[None]:
    """Let `replacement(tensor, capture)` stand in for the graph's `capture(tensor)`."""
    stock = graph.capture
    graph.capture = lambda tensor, *args, **kwargs: replacement(tensor, lambda t: stock(t, *args, **kwargs))
    try:
        yield
    finally:
        graph.capture = stock


@contextlib.contextmanager
def variables_readable() -> Iterator[None]:
    """A gradient may read a variable that the forward pass did not."""
    with contextlib.ExitStack() as stack:
        for graph in graph_state.enclosing(graph_state.current()):
            if hasattr(graph, "_forward_func_graph"):  # On 1.15 this adds inputs to the finished forward.
                del graph._forward_func_graph
            if hasattr(graph, "_forward_graph") and graph.outer_graph.building_function:
                stack.enter_context(_capturing(graph, functools.partial(_by_way_of_outer, graph)))
        yield


def _by_way_of_outer(graph: Any, tensor: Any, capture: Callable[[Any], Any]) -> Any:
    """The gradient of a cond or a loop fails on an eager tensor, unless the graph around it captures that."""
    if not is_eager(tensor):
        return capture(tensor)
    with graph.outer_graph.as_default():
        captured = graph.outer_graph.capture(tensor)
    count = len(graph._forward_graph.inputs)
    with contextlib.suppress(ValueError):  # Old releases refuse in a loop, or damage its forward body.
        captured = capture(captured)
        if len(graph._forward_graph.inputs) == count:
            return captured
    raise UnsupportedError(
        f"On TensorFlow {tf.__version__}, the gradient of an op in a traced loop cannot read a variable "
        "or an eager tensor. Pass it as an input, to tfgrad2.scale_gradient or a with_gradient op."
    )


def for_a_copy(gradient: Gradient, original: Any) -> Gradient:
    """A gradient that closes over tensors of the graph `original`, made to serve an op in a copy of it."""

    def copied(op: Any, *dys: Any) -> Any:
        inputs = {id(old): new for old, new in zip(original.inputs, op.graph.inputs)}

        def from_the_copy(tensor: Any, capture: Callable[[Any], Any]) -> Any:
            if getattr(tensor, "graph", None) is original:
                tensor = (
                    inputs[id(tensor)] if id(tensor) in inputs else op.graph.get_tensor_by_name(tensor.name)
                )
            return capture(tensor)

        with _capturing(graph_state.current(), from_the_copy):
            return gradient(op, *dys)

    return copied
