"""The `PyFunc` op of `tf.numpy_function`, under a token of our choosing.

`tf.numpy_function` numbers its tokens (`pyfunc_0`), so a stored graph runs whatever another process holds
under that number. It also lacks `stateful=` before 2.9.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.ops import script_ops

from tfgrad2._tf import graphs


def register(token: str, callback: Callable[..., Any]) -> None:
    """Serve `token` for as long as something else holds `callback`."""
    script_ops._py_funcs._funcs[token] = callback


def build(token: str, inputs: Sequence[Any], dtypes: Sequence[Any], stateful: bool, name: str) -> Any:
    """Add the op to the current graph. No tape records it."""
    attributes = {
        "token": attr_value_pb2.AttrValue(s=token.encode()),
        "Tin": graphs.type_list([tensor.dtype for tensor in inputs]),
        "Tout": graphs.type_list(dtypes),
    }
    op = graphs.create_op("PyFunc" if stateful else "PyFuncStateless", inputs, dtypes, name, attributes)
    host = graphs.host()  # The callback lives on this process's CPU.
    if host:
        op._set_device_from_string(f"{host}/device:CPU:0")
    elif op.device:
        op._set_device(tf.DeviceSpec.from_string(op.device).replace(device_type="CPU", device_index=0))
    return op
