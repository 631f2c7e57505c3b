"""The several Keras packages that TensorFlow has had, each known by its name.

Up to 2.5 it is `tensorflow.python.keras`, then `keras`, which is Keras 3 from 2.16. From then on Keras 2 is
`tf_keras`, and one process can hold both. Nothing here imports a Keras that is not in use.
"""

from __future__ import annotations

import collections
import importlib.util
import sys
import weakref
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from tfgrad2._tf import graph_state
from tfgrad2._tf.tensors import is_eager
from tfgrad2._tf.version import VERSION
from tfgrad2.errors import UnsupportedError

_BUILT_IN = "tensorflow.python.keras"
_PACKAGES = (_BUILT_IN,) if VERSION < (2, 6) else ("keras", "tf_keras")
_CANNOT_BE_LAYERS = frozenset(
    {"Placeholder", "PlaceholderWithDefault", "IdentityN", "Switch", "Merge", "Exit"}
)

#: Keras 3 tells weights apart by their wrappers, so layers that share a variable share its wrapper.
_wrappers: weakref.WeakValueDictionary[tuple[int, bool], Any] = weakref.WeakValueDictionary()


def _package_of_class(cls: type) -> str:
    return _BUILT_IN if cls.__module__.startswith(_BUILT_IN) else cls.__module__.split(".")[0]


def default() -> str:
    """The package behind `tf.keras`."""
    return _package_of_class(tf.keras.layers.Layer)


def imported() -> list[str]:
    if VERSION == (2, 6):  # Every other release imports its Keras along with TensorFlow.
        default()
    return [package for package in _PACKAGES if hasattr(sys.modules.get(package), "layers")]


def on_import(action: Callable[[str], None]) -> None:
    """Call `action(package)` for each Keras: now if it is imported, or else as soon as it is."""
    ready = imported()
    for package in ready:
        action(package)
    sys.meta_path[:0] = [_ImportWatcher(package, action) for package in _PACKAGES if package not in ready]


class _ImportWatcher:
    """An import hook that leaves finding one package to the others, and acts once that package has run."""

    def __init__(self, package: str, action: Callable[[str], None]) -> None:
        self._package, self._action, self._is_searching = package, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._package or self._is_searching:  # Python holds its import lock around this method.
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.origin is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if module.__name__ == name and name in imported():
                self._action(name)

        spec.loader.exec_module = exec_module
        return spec


def api(package: str) -> Any:
    """The public names of a package. Before 2.16 only `tf.keras` has them all."""
    return sys.modules[package] if package == "tf_keras" or is_keras_3(package) else tf.keras


def is_keras_3(package: str) -> bool:
    return hasattr(sys.modules[package], "Operation")


def is_symbolic(value: Any) -> bool:
    """Whether a value stands for a tensor of a functional model that is being put together.

    Before 2.4, and without eager execution, that is a graph tensor, which is an ordinary one inside a layer.
    """
    if not isinstance(value, tf.Tensor):
        return type(value).__name__ == "KerasTensor"
    if is_eager(value):
        return False
    if tf.executing_eagerly():
        return getattr(value.graph, "name", None) == "keras_graph"
    graph = value.graph
    if graph.building_function or graph is not tf.compat.v1.get_default_graph():
        return False
    package = _source(value)
    if package is None or package not in _PACKAGES:
        return False
    return not graph_state.in_v1_control_flow() and not in_call(package)


def _source(tensor: Any) -> str | None:
    """The Keras package that a graph tensor comes from, if only ops that can become layers lie between.

    The search is breadth first, so that in a graph without Keras it ends at the nearest variable, placeholder
    or earlier tfgrad2 op.
    """
    pending, seen, package = collections.deque([tensor]), set(), None
    while pending:
        tensor = pending.popleft()
        if hasattr(tensor, "_keras_history"):
            bases = type(tensor._keras_history[0]).__mro__
            package = next(_package_of_class(base) for base in bases if base.__name__ == "Layer")
        elif tensor.op not in seen:
            if tensor.op.type in _CANNOT_BE_LAYERS or tensor.op.op_def.is_stateful:
                return None
            seen.add(tensor.op)
            pending.extend(tensor.op.inputs)
    return package


def package_of(symbolic: Any) -> str:
    in_graph = isinstance(symbolic, tf.Tensor)
    package = (_source(symbolic) or default()) if in_graph else _package_of_class(type(symbolic))
    if package not in _PACKAGES:
        raise UnsupportedError(
            f"tfgrad2 needs the Keras that goes with TensorFlow {tf.__version__}, but got a tensor of "
            f"{package}. Build the model with tf.keras."
        )
    return package


def _module(package: str, path: str) -> Any:
    return sys.modules.get(f"{package}.src.{path}") or sys.modules[f"{package}.{path}"]


def in_call(package: str) -> bool:
    """Whether a layer of that package is running on this thread."""
    if is_keras_3(package):
        state = _module(package, "backend.common.global_state")
        return state.get_global_attribute("current_call_ctx") is not None
    return _module(package, "engine.base_layer_utils").call_context().in_call


def saving() -> str | None:
    """What Keras is writing, if anything: "SavedModel" or "file". Only the stack tells.

    Keras 3 writes the same archive for a pickle and for a deep copy, but the copy stays in this process.
    """
    frame: Any = sys._getframe(1)
    found = None
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("keras.", "tf_keras.", "tensorflow.")):
            if "saved_model" in module:
                return "SavedModel"
            if frame.f_code.co_name in ("save_model", "save_model_to_hdf5"):
                found = "file"
            elif frame.f_code.co_name == "__reduce__":
                found = found if frame.f_back.f_globals.get("__name__") == "copy" else "file"
        frame = frame.f_back
    return found


def register(package: str, cls: type) -> None:
    """Let Keras store a class as `tfgrad2>Name`, and find it again."""
    utils = api(package).utils
    if hasattr(utils, "register_keras_serializable"):
        utils.register_keras_serializable("tfgrad2")(cls)
    else:  # Before 2.1 the stored name is the class's own.
        cls.__name__ = f"tfgrad2>{cls.__name__}"
        utils.get_custom_objects()[cls.__name__] = cls


def custom_object(name: str) -> Any:
    """What the user has given any Keras under that name, by `custom_objects=` or for good, or None."""
    for package in imported():
        utils = api(package).utils
        found = getattr(utils, "get_registered_object", utils.get_custom_objects().get)(name)  # From 2.2.
        if found is not None:
            return found
    return None


#: Keras 2 stores an activation with one of these names as its own function, whatever the object is.
RESERVED_ACTIVATION_NAMES = {"softmax_v2": "softmax"}


def is_variable(value: Any) -> bool:
    kinds = [sys.modules[package].Variable for package in imported() if is_keras_3(package)]
    return isinstance(value, (tf.compat.v2.Variable, *kinds))


def track(package: str, layer: Any, variable: Any, name: str, trainable: bool) -> None:
    """Make an existing variable a weight of a layer. Assigning it would follow the variable's own flag."""
    if not is_keras_3(package):
        checkpoint(layer, variable, name)
        (layer._trainable_weights if trainable else layer._non_trainable_weights).append(variable)
        _module(package, "backend").track_variable(variable)  # So that a TF1 session initialises it.
        return
    if isinstance(variable, tf.Variable) or variable.trainable != trainable:
        inner = variable if isinstance(variable, tf.Variable) else variable._value
        variable = _wrappers.get((id(inner), trainable))
        if variable is None:
            variable = _wrappers[id(inner), trainable] = api(package).Variable(
                tf.zeros_like(inner), dtype=inner.dtype.name, trainable=trainable, name=name
            )
            variable._value = inner
    layer._track_variable(variable)
    checkpoint(layer, variable, name)


def checkpoint(layer: Any, variable: Any, name: str) -> None:
    """Show a weight to `tf.train.Checkpoint`, which in Keras 3 only finds those that are attributes."""
    layer._track_trackable(variable, name)


def value_of(variable: Any) -> Any:
    with tf.init_scope():
        return np.asarray(
            variable.numpy() if tf.executing_eagerly() else tf.keras.backend.get_value(variable)
        )
