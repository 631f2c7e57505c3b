"""Recording on gradient tapes and forward accumulators."""

from __future__ import annotations

import sys
from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.python.eager import tape as _tape

try:
    from tensorflow.python.eager import record as _record
except ImportError:  # Before 2.13 these live beside the tape.
    _record = _tape

try:
    from tensorflow.python.eager import forwardprop_util as _forward
except ImportError:  # Forward mode is public from 2.1.
    _forward = None

record_operation = _record.record_operation
could_possibly_record = _record.could_possibly_record
stop_recording = _record.stop_recording

_should_record = getattr(_record, "should_record_backprop", None) or _record.should_record  # Renamed in 2.1.


def have_tangents(tensors: Sequence[Any]) -> bool:
    """Whether a forward accumulator holds a tangent for any of the tensors."""
    return _forward is not None and could_possibly_record() and bool(_forward.pack_tangents(list(tensors))[1])


def in_forward_mode() -> bool:
    """Whether the running backward pass is a dummy, which forward mode builds only to transpose it."""
    frame: Any = sys._getframe(1)
    while frame:
        name = frame.f_code.co_name
        if name.lstrip("_").startswith(("record_operation", "record_gradient", "jvp_helper")):
            return True
        if name == "_build_functions_for_outputs" and frame.f_locals.get("input_tangents"):
            return True
        frame = frame.f_back
    return False


def beside_forward_mode() -> Any:
    """A context in which new tapes record although an accumulator is at work, and which that does not see."""
    return _forward.push_forwardprop_state()


def are_watched(tensors: Sequence[Any]) -> bool:
    """Whether a tape or a forward accumulator would record an op on the tensors."""
    return could_possibly_record() and (bool(_should_record(list(tensors))) or have_tangents(tensors))


def record(label: str, outputs: list[Any], inputs: list[Any], gradient: Callable[..., Any]) -> None:
    """Record an op on tapes, and then on forward accumulators.

    Those call `gradient` at once. In TensorFlow's own order, a tape would miss what it does with the outputs.
    """
    if have_tangents(inputs):
        _record.record_operation_backprop_only(label, outputs, inputs, gradient)
        _record.record_operation_forwardprop_only(label, outputs, inputs, gradient, None)
    else:
        record_operation(label, outputs, inputs, gradient)


def detached(tensor: Any) -> Any:
    """A new tensor of the same value that nothing watches. Old versions record `tf.stop_gradient`."""
    with stop_recording():
        return tf.raw_ops.Identity(input=tensor)  # On 2.0, tf.identity returns its argument.


class TrainableReads:
    """A context that notes the trainable resource variables that are read in it.

    It is a bare tape, since a `VariableWatcher` misses the reads of a `tf.function` when no tape is open.
    """

    __slots__ = ("_tape", "variables")

    def __enter__(self) -> TrainableReads:
        self._tape = _tape.push_new_tape(persistent=False, watch_accessed_variables=True)
        return self

    def __exit__(self, *exception: object) -> None:
        _tape.pop_tape(self._tape)
        self.variables = self._tape.watched_variables()
