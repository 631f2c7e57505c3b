"""The `PyFunc` op of `tf.numpy_function`, under a token of our choosing.

`tf.numpy_function` numbers its tokens (`pyfunc_0`), so a stored graph runs whatever another process holds
under that number. It also lacks `stateful=` before 2.9.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import script_ops

from tfgrad2._tf import graphs

_AttrValue = attr_value_pb2.AttrValue


def register(token: str, callback: Callable[..., Any]) -> None:
    """Serve `token` for as long as something else holds `callback`."""
    script_ops._py_funcs._funcs[token] = callback


def build(token: str, inputs: Sequence[Any], dtypes: Sequence[Any], stateful: bool, name: str) -> Any:
    """Add the op to the current graph. No tape records it."""
    attributes = {
        "token": _AttrValue(s=token.encode()),
        "Tin": _types([tensor.dtype for tensor in inputs]),
        "Tout": _types(dtypes),
    }
    graph = graphs.current()
    with graph.device(_host() + "/device:CPU:0"):
        kind = "PyFunc" if stateful else "PyFuncStateless"
        return _create_op(graph)(kind, list(inputs), list(dtypes), name=name, attrs=attributes)


def _create_op(graph: Any) -> Any:
    # Up to 2.0 the graphs of functions override the public method, later the private one.
    return graph.create_op if "create_op" in vars(func_graph.FuncGraph) else graph._create_op_internal


def _types(dtypes: Sequence[Any]) -> Any:
    return _AttrValue(
        list=_AttrValue.ListValue(type=[tf.as_dtype(d).base_dtype.as_datatype_enum for d in dtypes])
    )


def _host() -> str:
    """The process that holds the callback. A TF1 cluster places ops as the user's code says."""
    address = getattr(context.context(), "host_address_space", None)  # From 2.1.
    return address() if address and ops.executing_eagerly_outside_functions() else ""
