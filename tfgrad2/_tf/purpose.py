"""Why TensorFlow is building a backward pass. Forward mode builds one only to transpose it.

For an op in a function, a `cond` or a loop, only TensorFlow's stack frames tell.
"""

from __future__ import annotations

import enum
import functools
import sys
from types import CodeType
from typing import Any, Callable

import tensorflow as tf

from tfgrad2._tf import gradient_entries, graph_state
from tfgrad2._tf.extras import Extra, code_of
from tfgrad2._tf.version import VERSION


class Purpose(enum.Enum):
    #: For its gradients.
    REVERSE = enum.auto()
    #: Only to be transposed by an accumulator, which never uses its gradients.
    DUMMY = enum.auto()
    #: For a function under an accumulator, which transposes it. A tape may also run it.
    FORWARD = enum.auto()
    #: For a nested function. TensorFlow caches it, and may later transpose or differentiate it.
    SHARED = enum.auto()
    #: For a function, on a release whose frames cannot be read.
    UNKNOWN = enum.auto()


def in_reverse_mode(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function. Backward passes that it builds count as `REVERSE`: the search of frames ends here."""
    return function(*args)


def _read_frames(transposing: set[CodeType], for_a_tape: CodeType, shared: CodeType) -> Purpose:
    frame: Any = sys._getframe(1)
    found = Purpose.REVERSE
    while frame and frame.f_code is not in_reverse_mode.__code__:
        if frame.f_code in transposing or (
            frame.f_code is for_a_tape and frame.f_locals.get("input_tangents")
        ):
            return Purpose.FORWARD
        if frame.f_code is shared:
            found = Purpose.SHARED
        frame = frame.f_back
    return found


def _purpose_seen(api: Any, differentiate: Callable[[Any], Any]) -> Purpose:
    """The purpose that an op finds when `differentiate(op)` first asks for its gradient."""
    seen: list[Purpose] = []

    def gradient(dy: Any) -> Any:
        seen.append(api.read())
        return tf.identity(dy)

    def op(x: Any) -> Any:
        y = tf.custom_gradient(lambda x: (tf.identity(x), gradient))(x)
        gradient_entries.release(y)
        return y

    differentiate(op)
    return seen[0]


def _forward(x: Any, function: Callable[[Any], Any]) -> None:
    with tf.autodiff.ForwardAccumulator(x, x):
        function(x)


def _prove(in_eager_program: bool, api: Any) -> bool:
    def in_graph() -> list[Purpose]:
        x = tf.constant(1.0)
        return [
            _purpose_seen(api, lambda op: tf.gradients(tf.function(op, autograph=False)(x), x)),
            _purpose_seen(api, lambda op: _forward(x, tf.function(op, autograph=False))),
            _purpose_seen(api, lambda op: _forward(x, lambda x: tf.cond(x > 0, lambda: op(x), lambda: x))),
        ]

    with tf.Graph().as_default():
        holds = graph_state.trace(in_graph)[0] == [Purpose.SHARED, Purpose.FORWARD, Purpose.FORWARD]
    if not in_eager_program:
        return holds
    found = _purpose_seen(api, lambda op: _forward(tf.constant(1.0), tf.function(op, autograph=False)))
    return holds and found is Purpose.FORWARD


def _look_up() -> dict[str, Any] | None:
    if VERSION < (2, 1):
        return None

    def of_functions(name: str) -> CodeType:
        modules = (
            "polymorphic_function.concrete_function",
            "polymorphic_function.monomorphic_function",
            "function",
        )
        return code_of(*(f"eager.{module}:{name}" for module in modules))

    # A gradient that runs while an op is being recorded runs for an accumulator.
    transposing = {
        code_of("eager.forwardprop:_jvp_helper"),
        code_of("eager.backprop:record_gradient", "eager.backprop:_record_gradient"),
        *(
            code_of(f"eager.record:{name}", f"eager.tape:{name}")
            for name in ("record_operation", "record_operation_forwardprop_only")
        ),
    }
    for_a_tape = of_functions("_TapeGradientFunctions._build_functions_for_outputs")
    shared = of_functions("_DelayedRewriteGradientFunctions._construct_forward_backward")
    return {"read": functools.partial(_read_frames, transposing, for_a_tape, shared)}


_LOSS = "in a function, a gradient that is not the transpose of its jvp has no derivative for dy"
#: By whether the program is eager. Only then may the trial run ops, and only then does that case matter.
_FRAMES = {
    eager: Extra(
        f"reading of forward mode's frames in {where}", _LOSS, _look_up, functools.partial(_prove, eager)
    )
    for eager, where in [(True, "eager programs"), (False, "TF1 graphs")]
}


def prepare() -> None:
    """Run the trial in the forward pass. In a backward pass, TensorFlow may hold a lock that it needs."""
    _FRAMES[graph_state.in_eager_program()].api  # noqa: B018


def of_function() -> Purpose:
    """The purpose of the backward pass that is being built for a function, a `cond` or a loop."""
    if VERSION < (2, 1):  # These have no forward mode.
        return Purpose.REVERSE
    api = _FRAMES[graph_state.in_eager_program()].api
    return Purpose.UNKNOWN if api is None else api.read()
