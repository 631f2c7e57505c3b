"""Tell whose code a frame on the stack runs."""

from __future__ import annotations

from typing import Any

#: The top-level packages of TensorFlow and Keras.
LIBRARIES = ("tensorflow", "tensorflow_core", "keras", "tf_keras")


def module_of(frame: Any) -> str:
    return frame.f_globals.get("__name__") or ""
