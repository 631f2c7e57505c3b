"""What `tf.function` does to the Python callables that it meets."""

from __future__ import annotations

import functools
import inspect
import sys
from types import CodeType
from typing import Any, TypeVar

import tensorflow as tf

from tfgrad2._base.frames import module_of
from tfgrad2._tf.extras import Extra, code_of
from tfgrad2._tf.version import VERSION

T = TypeVar("T")


def unconverted(callable_or_class: T) -> T:
    """Keep AutoGraph from rewriting a function, or a class's instances, and all that they call.

    `do_not_convert` sets the same mark, but by way of a wrapper, which a callable object cannot have.
    """
    marked: Any = callable_or_class
    marked.autograph_info__ = None
    return callable_or_class


def _is_traced_directly(tracing: CodeType) -> bool:
    frame: Any = sys._getframe(1)
    while frame and module_of(frame).startswith(("tfgrad2.", "tensorflow")):
        if frame.f_code is tracing:
            return True
        if frame.f_code.co_filename != frame.f_globals.get("__file__"):
            break  # Code that AutoGraph has generated.
        frame = frame.f_back
    return False


def _prove(api: Any) -> bool:
    answers = []
    with tf.Graph().as_default():
        tf.function(lambda: answers.append(api.read()), autograph=False).get_concrete_function()
    return all(answers) and not api.read()


_FRAMES = Extra(
    "reading of tf.function's frames",
    "an op that takes keywords must be called inside a tf.function, not be one",
    lambda: {
        "read": functools.partial(
            _is_traced_directly, code_of("framework.func_graph:func_graph_from_py_func")
        )
    },
    _prove,
)


def called_by_tf_function() -> bool:
    """Whether the running tfgrad2 call is itself the function being traced, as in `tf.function(op)`."""
    return _FRAMES.api is not None and _FRAMES.api.read()


def _builds_function_spec(frame: Any) -> bool:
    """This has to work without the extras, so it goes by TensorFlow's module and not by a code object."""
    in_tensorflow = module_of(frame).startswith("tensorflow.python.eager.")
    return in_tensorflow and frame.f_code.co_name == "from_function_and_signature"


def signature_for_reader(signature: inspect.Signature) -> inspect.Signature:
    """What a callable object shows. From 2.5 to 2.11, `tf.function` drops its first parameter."""
    frame: Any = sys._getframe(1) if (2, 5) <= VERSION < (2, 12) else None
    while frame and not _builds_function_spec(frame):
        frame = frame.f_back
    if frame is None:
        return signature
    dropped = inspect.Parameter("tfgrad2_op", inspect.Parameter.POSITIONAL_ONLY)
    return signature.replace(parameters=[dropped, *signature.parameters.values()])
