"""Redirect the user's calls of stock TensorFlow functions, and leave TensorFlow's own calls alone."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any, Callable, Iterator

from tfgrad2._base.frames import module_of
from tfgrad2._base.user_functions import named_after
from tfgrad2._tf.autograph import unconverted
from tfgrad2._tf.patcher import missing, private, rebind, replaced

Function = Callable[..., Any]

_LIBRARIES = ("keras", "tensorflow", "tensorflow_core", "tensorflow_estimator", "tf_keras", "tfgrad2")
# These call what they are given. Under AutoGraph, every call of the user's comes from one of them.
_GO_BETWEENS = ("tensorflow.python.autograph.", "tensorflow.python.util.")


def is_library(module: str | None) -> bool:
    """Whether a module belongs to TensorFlow, Keras or tfgrad2."""
    return (module or "").partition(".")[0] in _LIBRARIES


def stack(frame: Any = None) -> Iterator[Any]:
    """A frame, by default the caller's, and then each frame that led to it."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def source_line(frame: Any) -> int:
    """The line that a frame is at in the user's file, also if AutoGraph has rewritten its function."""
    place = (frame.f_code.co_filename, frame.f_lineno)
    for caller in stack(frame):
        if module_of(caller) == "tensorflow.python.autograph.impl.api":
            origin = getattr(caller.f_locals.get("converted_f"), "ag_source_map", {}).get(place)
            if origin is not None:
                return origin.loc.lineno
    return frame.f_lineno


def _is_users(frame: Any) -> bool:
    """Code from a string, such as a docstring's example, may borrow a library's globals."""
    return not is_library(module_of(frame)) or frame.f_code.co_filename.startswith("<")


def _for_users(stock: Function, replacement: Function, ended: threading.Event) -> Function:
    """Calls `replacement(stock, the calling frame, ...)` for the user's code, and `stock` for libraries."""

    def call(*args: Any, **kwargs: Any) -> Any:
        frames = stack(sys._getframe(1))
        caller = next((frame for frame in frames if not module_of(frame).startswith(_GO_BETWEENS)), None)
        if caller is None or not _is_users(caller) or ended.is_set():
            return stock(*args, **kwargs)
        return replacement(stock, caller, *args, **kwargs)

    return unconverted(named_after(stock, call))


@contextlib.contextmanager
def method_replaced(owner: type, name: str, replacement: Function) -> Iterator[None]:
    """Send the user's calls of a method to `replacement(stock, caller, self, ...)`."""
    ended = threading.Event()
    with replaced(owner, name, lambda stock: _for_users(stock, replacement, ended)):
        try:
            yield
        finally:
            ended.set()


@contextlib.contextmanager
def function_replaced(stock: Function, replacement: Function) -> Iterator[None]:
    """Send the user's calls of a function to `replacement(stock, caller, ...)`, under any module's name."""
    ended = threading.Event()
    function = _for_users(stock, replacement, ended)
    rebind(stock, function)
    try:
        yield
    finally:
        ended.set()
        rebind(function, stock)


def eager_graph_replaced(replacement: Function) -> Any:
    """Send the user's reads of an eager tensor's `graph` to `replacement(stock, caller, tensor)`."""
    tensor, never = private("framework.ops:EagerTensor"), threading.Event()
    return replaced(tensor, "graph", lambda stock: property(_for_users(stock.fget, replacement, never)))


def name_to_register(registration: Any) -> str:
    """The name that a `tf.RegisterGradient` was made with."""
    if not hasattr(registration, "_op_type"):
        raise missing("RegisterGradient._op_type")
    return registration._op_type
