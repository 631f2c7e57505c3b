"""What `tfgrad2.tf1` changes in TensorFlow 2: its mode, its Keras, and the private names that have moved."""

from __future__ import annotations

import importlib
import importlib.util
import operator
import types
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tfgrad2._base.tf1_names import KERAS_SOURCE
from tfgrad2._tf.version import VERSION

IS_TF1 = VERSION < (2,)

_PRIVATE_PACKAGES = ("compiler", "core", "python", "tools")

#: Under `tensorflow.python`, the names that tf-slim or TF1 programs use and that later releases dropped.
#: Each is put back from `tensorflow.compat.v1`, where it has the same name, or the one after `=`.
_RESTORED = {
    "framework.graph_util": "convert_variables_to_constants=graph_util.convert_variables_to_constants",
    "framework.ops": "IndexedSlices Tensor convert_to_tensor_or_indexed_slices "
    "register_tensor_conversion_function",
    "ops.array_ops": "stack unstack",
    "ops.control_flow_ops": "Assert case cond switch_case while_loop",
    "ops.variable_scope": "variable=Variable",
    "ops.variables": "VariableV1=Variable is_variable_initialized",
    "pywrap_tensorflow": "NewCheckpointReader=train.NewCheckpointReader",
    "util.nest": "is_sequence=nest.is_nested",
}


def set_up() -> Any:
    """Make TensorFlow behave as 1.15 did, and return `tensorflow.compat.v1`."""
    if VERSION >= (2, 16):
        _bind_keras_2()
    v1.disable_v2_behavior()
    for module_name, entries in _RESTORED.items():
        names = vars(importlib.import_module(f"tensorflow.python.{module_name}"))
        for entry in entries.split():
            name, _, public = entry.partition("=")
            names.setdefault(name, operator.attrgetter(public or name)(v1))
    # By 1.15 nothing read a shape function written in Python, but wrappers of compiled ops registered them.
    ops = importlib.import_module("tensorflow.python.framework.ops")
    vars(ops).setdefault("RegisterShape", lambda op_type: lambda function: function)
    # From 2.13 this module loads its layer lazily, by a path that Keras no longer has.
    normalization = importlib.import_module("tensorflow.python.layers.normalization")
    if "BatchNormalization" not in vars(normalization):
        vars(normalization)["normalization"] = v1.layers
    return v1


def _bind_keras_2() -> None:
    """TensorFlow's lazy loaders keep the Keras that they first gave, so replace them."""
    try:
        keras = importlib.import_module("tf_keras.api._v1.keras")
    except ImportError as error:
        # With its dependencies, pip would put `tensorflow` over `tensorflow-cpu`, or change its release.
        v1.keras = v1.layers = v1.nn.rnn_cell = _Uninstalled(
            f"tf.keras, tf.layers, the RNN cells and tf.contrib need Keras 2 ({error}). Install it with: "
            f'pip install --no-deps "tf-keras~={VERSION[0]}.{VERSION[1]}.0"'
        )
        return
    legacy = keras.__internal__.legacy
    v1.keras, v1.layers, v1.nn.rnn_cell = keras, legacy.layers, legacy.rnn_cell
    tf.keras = importlib.import_module("tf_keras.api._v2.keras")


class _Uninstalled(types.ModuleType):
    """Stands for Keras 2, so that only a program which uses it has to install it."""

    def __init__(self, message: str) -> None:
        super().__init__("tf_keras", message)

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError(name) if name.startswith("_") else ImportError(self.__doc__))


def package(name: str) -> Any:
    """One of the packages that `tf1_names.MOVED` points into."""
    if name == "tensorflow":
        return v1
    if name != KERAS_SOURCE and importlib.util.find_spec(name) is None:
        raise ImportError("This part of tf.contrib needs tf-slim. Install it with: pip install tf-slim")
    keras_source = v1.keras.layers.Layer.__module__.partition(".engine.")[0]  # tf-slim needs Keras 2 too.
    return importlib.import_module(keras_source if name == KERAS_SOURCE else name)


def submodule_name(module: Any, name: str) -> str | None:
    """The name by which a submodule would be imported, or None if `module` can have no such submodule."""
    if module is v1:  # Its `__path__` also holds folders of Keras.
        return f"tensorflow.{name}" if name in _PRIVATE_PACKAGES else None
    return f"{module.__name__}.{name}" if hasattr(module, "__path__") else None
