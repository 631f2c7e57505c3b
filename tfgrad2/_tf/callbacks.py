"""The `PyFunc` op of `tf.numpy_function`: its token, its device and the life of its function.

TensorFlow numbers the tokens (`pyfunc_0`), so a stored graph runs whatever another process holds under that
number. Some releases also keep each function for good.
"""

from __future__ import annotations

import functools
import inspect
import uuid
from typing import Any, Callable, Sequence

import tensorflow as tf

from tfgrad2._tf import graph_state, tape
from tfgrad2._tf.extras import Extra, find

OP_TYPES = ("PyFunc", "PyFuncStateless")


def stateless(function: Callable[..., Any], inputs: list[Any], dtypes: list[Any], name: str) -> list[Any]:
    """`tf.numpy_function(..., stateful=False)`, which before 2.9 only has its TF1 name."""
    takes_it = "stateful" in inspect.signature(tf.numpy_function).parameters
    call = tf.numpy_function if takes_it else tf.compat.v1.py_func
    return call(function, inputs, dtypes, stateful=False, name=name)


def _move(functions: Any, op: Any, token: str) -> Callable[..., Any]:
    """Point an op at another token, and return its function, which TensorFlow no longer holds."""
    function = functions.pop(op.get_attr("token").decode())
    for graph in graph_state.enclosing(op.graph):
        held = getattr(graph, "_py_funcs_used_in_graph", [])
        if function in held[-8:]:  # Other threads may have added theirs since.
            held.remove(function)
    graph_state.set_attribute(op, "token", s=token.encode())
    return function


def _prove(api: Any) -> bool:
    token = f"tfgrad2 trial {uuid.uuid4().hex}"
    with tf.Graph().as_default():
        op = graph_state.producer(tf.numpy_function(lambda: 7.0, [], [tf.float64])[0], *OP_TYPES)
        function = api.functions[token] = _move(api.functions, op, token)
        op._set_device("/device:CPU:0")
        return function() == api.call(op.get_attr("token").decode(), None, ()) == 7


TOKENS = Extra(
    "naming of callbacks",
    "NumPy ops cannot be saved or loaded, and an exported TF1 graph must not be run in another process",
    lambda: {
        "functions": find("ops.script_ops:_py_funcs._funcs"),
        "call": find("ops.script_ops:_py_funcs"),
    },
    _prove,
)


def register(token: str, callback: Callable[..., Any]) -> None:
    """Serve `token` for as long as something else holds `callback`."""
    TOKENS.require("A callback with a name").functions[token] = callback


def add(
    call_numpy: Callable[..., Any],
    callback: Callable[..., Any],
    inputs: Sequence[Any],
    dtypes: list[Any],
    name: str,
    label: str,
) -> Any:
    """Add a callback to the current graph by `call_numpy`, and return its op. No tape records it.

    It lives as long as the graph, under a token that tells `label` to a process that runs a stored copy.
    """
    inputs = [graph_state.local(tensor) for tensor in inputs]
    with tape.stop_recording():
        op = graph_state.producer(call_numpy(callback, inputs, dtypes, name)[0], *OP_TYPES)
    graph_state.keep_alive(callback)
    if TOKENS.api is None:
        return op
    token = f"{label} ({uuid.uuid4().hex})"
    function = _move(TOKENS.api.functions, op, token)
    # TensorFlow's wrapper only keeps AutoGraph away, which a running graph has no need of.
    function = callback if getattr(function, "__wrapped__", None) is callback else function
    graph_state.keep_alive(function)
    register(token, function)
    _place_on_host(op)
    return op


def build(token: str, inputs: Sequence[Any], dtypes: Sequence[Any], stateful: bool, name: str) -> Any:
    """Add an op for a registered token to the current graph. No tape records it."""
    inputs = [graph_state.local(tensor) for tensor in inputs]
    make = tf.raw_ops.PyFunc if stateful else tf.raw_ops.PyFuncStateless
    with tape.stop_recording():
        made = make(input=inputs, token=token, Tout=list(dtypes), name=name)
    # Without outputs, the stateful op comes back as itself, and the other as an empty list.
    op = (
        graph_state.producer(made[0], *OP_TYPES)
        if dtypes
        else made or graph_state.current().get_operations()[-1]
    )
    _place_on_host(op)
    return op


def _place_on_host(op: Any) -> None:
    given, host = op.device, graph_state.host()
    if not host and not given:
        return
    device, has_moved = _on_host(given, host)
    op._set_device(device)
    if has_moved and graph_state.attribute(op, "_class"):
        op._clear_attr("_class")  # It cannot stay colocated with an op on the device that it has left.


@functools.lru_cache(maxsize=64)
def _on_host(name: str, host: str | None) -> tuple[str, bool]:
    """The CPU for an op that was placed on a device, and whether that was of another type."""
    given = tf.DeviceSpec.from_string(name)
    device = given.make_merged_spec(tf.DeviceSpec.from_string(host or ""))
    if device.device_type != "CPU":
        device = device.replace(device_type="CPU", device_index=0)
    return device.to_string(), given.device_type not in (None, "CPU")
