"""Recording on gradient tapes and forward accumulators, and asking what they watch."""

from __future__ import annotations

import contextlib
import uuid
from typing import Any, Callable, ContextManager, Sequence

import tensorflow as tf

from tfgrad2._tf.autograph import unconverted
from tfgrad2._tf.extras import Extra, find
from tfgrad2._tf.version import VERSION


def _recording(*names: str) -> Any:
    """Before 2.13 these functions live beside the tape."""
    return find(*(f"eager.{module}:{name}" for module in ("record", "tape") for name in names))


def _look_up_recording() -> dict[str, Any]:
    return {
        "record": _recording("record_operation"),
        "could_record": _recording("could_possibly_record"),
        "stop": _recording("stop_recording"),
        "should_record": _recording("should_record_backprop", "should_record"),  # Renamed in 2.1.
    }


def _prove_recording(api: Any) -> bool:
    with tf.Graph().as_default():
        x, y, seven = (tf.constant(value) for value in (1.0, 2.0, 7.0))
        was_idle = not api.could_record()
        with tf.GradientTape() as tape:
            tape.watch(x)
            with api.stop():
                unseen = tf.negative(x)
            api.record("trial", [y], [x], lambda dy: [seven])
            answers = [api.could_record(), api.should_record([y]), not api.should_record([unseen])]
        return was_idle and all(answers) and tf.get_static_value(tape.gradient(y, x)) == 7


RECORDING = Extra(
    "recording on tapes",
    "ops are slower, refuse forward mode, and miss an untrainable watched variable in NumPy code",
    _look_up_recording,
    _prove_recording,
)


def _look_up_forward_mode() -> dict[str, Any] | None:
    if VERSION < (2, 1):
        return None
    return {
        "pack_tangents": find("eager.forwardprop_util:pack_tangents"),
        "push_state": find("eager.forwardprop_util:push_forwardprop_state"),
        "for_tapes": _recording("record_operation_backprop_only"),
        "for_accumulators": _recording("record_operation_forwardprop_only"),
    }


def _prove_forward_mode(api: Any) -> bool:
    def gradient(dy: Any) -> list[Any]:
        with api.push_state(), tf.GradientTape() as inner:  # Without the first, it would record nothing.
            inner.watch(u)
            api.for_tapes("trial", [v], [u], lambda dy: [seven])
        answers.append(inner.gradient(v, u) is seven)
        return [dy]

    with tf.Graph().as_default():
        x, y, u, v, seven = (tf.constant(value) for value in (1.0, 2.0, 3.0, 4.0, 7.0))
        with tf.autodiff.ForwardAccumulator(x, seven) as accumulator:
            answers = [api.pack_tangents([x])[1], not api.pack_tangents([y])[1]]
            api.for_accumulators("trial", [y], [x], gradient, None)
        return all(answers) and accumulator.jvp(y) is seven


FORWARD_MODE = Extra(
    "recording on accumulators", "ops refuse forward mode", _look_up_forward_mode, _prove_forward_mode
)


#: The op type under which `record_with_skipped` records. The op's one attribute is its gradient.
_SKIPPING_OP = f"tfgrad2-{uuid.uuid4().hex}"


def _look_up_skipped_inputs() -> dict[str, Any]:
    record_gradient = find("eager.backprop:record_gradient", "eager.backprop:_record_gradient")
    name = [None] * (record_gradient.__code__.co_argcount - 4)  # The oldest releases also take the op's name.

    def record(outputs: list[Any], inputs: list[Any], gradient: Callable[..., Any]) -> None:
        record_gradient(_SKIPPING_OP, tuple(inputs), ("gradient", gradient), tuple(outputs), *name)

    return {"record": record}


@unconverted
def _skipping_gradient(op: Any, *dys: Any) -> Any:
    return op.attrs[1](*dys, skipped=tuple(op.skip_input_indices or ()))


def _prove_skipped_inputs(api: Any) -> bool:
    with contextlib.suppress(KeyError):  # Another thread has registered it.
        tf.RegisterGradient(_SKIPPING_OP)(_skipping_gradient)
    seen = []

    def gradient(dy: Any, skipped: tuple[int, ...]) -> list[Any]:
        seen.append(skipped)
        return [dy, None, dy]

    with tf.Graph().as_default():
        early, never, late, y = (tf.constant(value) for value in (1.0, 2.0, 3.0, 4.0))
        with tf.GradientTape() as tape:
            tape.watch(early)
            api.record([y], [early, never, late], gradient)
            tape.watch(late)
        return tape.gradient(y, early) is not None and seen == [(1,)]


_SKIPPED_INPUTS = Extra(
    "reading of the inputs that a tape skips",
    "op.needs_gradient is True for every floating input",
    _look_up_skipped_inputs,
    _prove_skipped_inputs,
)


def record_with_skipped(
    label: str, outputs: list[Any], inputs: list[Any], gradient: Callable[..., Any]
) -> None:
    """Record an op whose inputs have no tangents, and whose `gradient` takes `skipped=`.

    In each backward pass, that keyword holds the indices of the inputs that the tape does not watch.
    """
    # An accumulator would trace the gradient of such a record, so `have_tangents` must be able to tell.
    if _SKIPPED_INPUTS.api is None or (FORWARD_MODE.api is None and VERSION >= (2, 1)):
        record_operation(label, outputs, inputs, gradient)
    else:
        _SKIPPED_INPUTS.api.record(outputs, inputs, gradient)


def could_possibly_record() -> bool:
    """False only if no tape or accumulator is open."""
    api = RECORDING.api
    return api is None or api.could_record()


def could_differentiate() -> bool:
    """Whether anything could differentiate the ops that are made now."""
    api = RECORDING.api
    return api is None or api.could_record() or not tf.executing_eagerly()


def stop_recording() -> ContextManager[Any]:
    """A context that no tape sees. Without the extra, that holds in eager code only."""
    if RECORDING.api is not None:
        return RECORDING.api.stop()
    return tf.init_scope() if tf.executing_eagerly() else contextlib.nullcontext()


def have_tangents(tensors: Sequence[Any]) -> bool:
    """Whether a forward accumulator is known to hold a tangent for any of the tensors."""
    if RECORDING.api is None or not RECORDING.api.could_record() or FORWARD_MODE.api is None:
        return False
    return bool(FORWARD_MODE.api.pack_tangents(list(tensors))[1])


def are_watched(tensors: Sequence[Any]) -> bool:
    """Whether a tape or a forward accumulator is known to record ops on the tensors."""
    api = RECORDING.api
    return api is not None and (bool(api.should_record(list(tensors))) or have_tangents(tensors))


def beside_forward_mode() -> ContextManager[Any]:
    """A context in which new tapes record although an accumulator is computing a tangent."""
    return contextlib.nullcontext() if FORWARD_MODE.api is None else FORWARD_MODE.api.push_state()


def record_operation(label: str, outputs: list[Any], inputs: list[Any], gradient: Callable[..., Any]) -> None:
    RECORDING.require(label).record(label, outputs, inputs, gradient)


def record(label: str, outputs: list[Any], inputs: list[Any], gradient: Callable[..., Any]) -> None:
    """Record an op whose `gradient` also takes `transposed=`, on whatever is open."""
    (record_with_tangents if have_tangents(inputs) else record_operation)(label, outputs, inputs, gradient)


def record_with_tangents(
    label: str, outputs: list[Any], inputs: list[Any], gradient: Callable[..., Any]
) -> None:
    """Record an op whose inputs `have_tangents`. Accumulators call `gradient(..., transposed=True)` at once.

    In TensorFlow's own order they come first, and a tape would miss what that call does with the outputs.
    """
    api, is_recording = FORWARD_MODE.api, True
    api.for_tapes(label, outputs, inputs, gradient)
    # An accumulator that is in the middle of a dummy pass keeps the function, and later needs its values.
    api.for_accumulators(label, outputs, inputs, lambda *dys: gradient(*dys, transposed=is_recording), None)
    is_recording = False


def detached(tensor: Any) -> Any:
    """A new eager tensor of the same value that nothing watches. Old versions record `tf.stop_gradient`."""
    with stop_recording():
        return tf.raw_ops.Identity(input=tensor)  # On 2.0, tf.identity returns its argument.


def _look_up_bare_tapes() -> dict[str, Any]:
    names = {"push": "SetNew", "variables": "WatchedVariables", "pop": "SetRemove"}
    return {
        ours: find(f"pywrap_tfe:TFE_Py_Tape{theirs}", f"pywrap_tensorflow:TFE_Py_Tape{theirs}")
        for ours, theirs in names.items()
    }


def _prove_bare_tapes(api: Any) -> bool:
    with tf.Graph().as_default():
        variable = tf.compat.v1.Variable(1.0, use_resource=True)
        tape = api.push(False, True)
        try:
            tf.convert_to_tensor(variable)
            found = api.variables(tape)
        finally:
            api.pop(tape)
        return len(found) == 1 and found[0] is variable


# A `GradientTape` is slow to open.
_BARE_TAPES = Extra("watch on variables", "ops are slower", _look_up_bare_tapes, _prove_bare_tapes)


def with_trainable_reads(function: Callable[..., Any], *args: Any) -> tuple[Any, Sequence[Any]]:
    """`function(*args)`, and the trainable resource variables that it read.

    This takes a tape, since a `VariableWatcher` misses the reads of a `tf.function` when no tape is open.
    """
    api = _BARE_TAPES.api
    if api is None:
        with tf.GradientTape() as public:
            return function(*args), public.watched_variables()
    tape = api.push(False, True)  # Not persistent; watches the variables that are read.
    try:
        return function(*args), api.variables(tape)
    finally:
        api.pop(tape)
