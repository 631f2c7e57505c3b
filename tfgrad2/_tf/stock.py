"""Replace functions of stock TensorFlow for a while, and tell the user's calls of them from its own."""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any, Callable, Iterator

import tensorflow as tf

from tfgrad2._base.frames import module_of
from tfgrad2._base.user_functions import named_after
from tfgrad2._tf import extras
from tfgrad2._tf.autograph import unconverted
from tfgrad2.errors import UnsupportedError

Function = Callable[..., Any]

_LIBRARIES = ("keras", "tensorflow", "tensorflow_core", "tensorflow_estimator", "tf_keras", "tfgrad2")
# These call what they are given. Under AutoGraph, every call of the user's comes from one of them.
_GO_BETWEENS = ("tensorflow.python.autograph.", "tensorflow.python.util.")


def private(path: str) -> Any:
    """What `"module:name.name"` is under `tensorflow.python`."""
    try:
        return extras.find(path)
    except (ImportError, AttributeError):
        raise _missing(path) from None


def _missing(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"TensorFlow {tf.__version__} lacks {name}, so tfgrad2 cannot patch it or observe its gradients. "
        "Upgrade tfgrad2, or port the code with `tfgrad2 migrate`."
    )


def is_library(module: str | None) -> bool:
    """Whether a module belongs to TensorFlow, Keras or tfgrad2."""
    return (module or "").partition(".")[0] in _LIBRARIES


def stack(frame: Any = None) -> Iterator[Any]:
    """A frame, by default the caller's, and then each frame that led to it."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_users(frame: Any) -> bool:
    """Code from a string, such as a docstring's example, may borrow a library's globals."""
    return not is_library(module_of(frame)) or frame.f_code.co_filename.startswith("<")


def _for_users(stock: Function, replacement: Function) -> Function:
    """Calls `replacement(stock, the calling frame, ...)` for the user's code, and `stock` for libraries."""

    def call(*args: Any, **kwargs: Any) -> Any:
        frames = stack(sys._getframe(1))
        caller = next((frame for frame in frames if not module_of(frame).startswith(_GO_BETWEENS)), None)
        if caller is None or not _is_users(caller) or not vars(call)["in_force"]:
            return stock(*args, **kwargs)
        return replacement(stock, caller, *args, **kwargs)

    vars(call)["in_force"] = True
    return unconverted(named_after(stock, call))


@contextlib.contextmanager
def replaced(owner: Any, name: str, make: Callable[[Any], Any]) -> Iterator[Any]:
    """Set an attribute of a class or module to `make(its value)`."""
    owner = next((base for base in getattr(owner, "__mro__", ()) if name in vars(base)), owner)
    if name not in vars(owner):
        raise _missing(f"{owner.__name__}.{name}")
    stock = vars(owner)[name]
    replacement = make(stock)
    setattr(owner, name, replacement)
    try:
        yield replacement
    finally:
        if vars(owner)[name] is replacement:  # Under another library's wrapper it has to stay.
            setattr(owner, name, stock)


@contextlib.contextmanager
def method_replaced(owner: type, name: str, replacement: Function) -> Iterator[None]:
    """Send the user's calls of a method to `replacement(stock, caller, self, ...)`."""
    with replaced(owner, name, lambda stock: _for_users(stock, replacement)) as method:
        try:
            yield
        finally:
            method.in_force = False


@contextlib.contextmanager
def function_replaced(stock: Function, replacement: Function) -> Iterator[None]:
    """Send the user's calls of a function to `replacement(stock, caller, ...)`, under any module's name."""
    function = _for_users(stock, replacement)
    _rebind(stock, function)
    try:
        yield
    finally:
        vars(function)["in_force"] = False
        _rebind(function, stock)


def _rebind(old: Function, new: Function) -> None:
    for module in [tf, tf.compat.v1, *list(sys.modules.values())]:
        if issubclass(type(module), types.ModuleType):
            # Not vars(), which would load a lazy module.
            for name, value in list(object.__getattribute__(module, "__dict__").items()):
                if value is old:
                    setattr(module, name, new)


def eager_graph_replaced(replacement: Function) -> Any:
    """Send the user's reads of an eager tensor's `graph` to `replacement(stock, caller, tensor)`."""
    tensor = private("framework.ops:EagerTensor")
    return replaced(tensor, "graph", lambda stock: property(_for_users(stock.fget, replacement)))


def name_to_register(registration: Any) -> str:
    """The name that a `tf.RegisterGradient` was made with."""
    if not hasattr(registration, "_op_type"):
        raise _missing("RegisterGradient._op_type")
    return registration._op_type
