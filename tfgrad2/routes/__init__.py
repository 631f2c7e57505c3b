"""The two ways to call NumPy code and to give tensors a gradient. One is chosen at each call."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf
from typing_extensions import Literal

from tfgrad2._base import structure
from tfgrad2._base.scopes import suspended
from tfgrad2._tf import graph_state, purpose, tape, vectorize
from tfgrad2._tf.purpose import Purpose
from tfgrad2._tf.tensors import is_differentiable, node_name
from tfgrad2.errors import UnsupportedError
from tfgrad2.routes import v1, v2, vectorized
from tfgrad2.routes.link import Backward, Link, forward_mode_error


def current_route() -> Literal["v1", "v2"]:
    """The route that an op called here would take: "v1" in a `tf.compat.v1` graph, else "v2".

    >>> with tf.Graph().as_default():
    ...     tfgrad2.current_route()
    'v1'

    Returns:
        `"v1"` where gradients are attached by `gradient_override_map`, or `"v2"` for `tf.custom_gradient`.
    """
    return "v1" if graph_state.in_v1_graph() else "v2"


def current() -> Any:
    """That route's module."""
    return v1 if graph_state.in_v1_graph() else v2


def attach(
    label: str,
    outputs: list[Any],
    inputs: list[Any],
    backward: Backward,
    closed: Sequence[Any] = (),
    asks_purpose: bool = False,
    takes_skipped: bool = False,
) -> list[Any]:
    """Return `outputs` as tensors whose gradient for `inputs` is `backward`.

    Eager outputs must be new tensors that no tape has recorded. `closed` lists the other graph tensors that
    the outputs depend on, which keep TensorFlow's own gradient. For the last two, see `Link`.
    """
    if tf.executing_eagerly():
        return _attach_eagerly(label, outputs, inputs, backward, takes_skipped)
    if graph_state.in_defun():
        raise UnsupportedError(f"{label}: function.Defun ignores custom gradients. Use tf.function instead.")
    if asks_purpose and graph_state.is_function(graph_state.current()):
        purpose.prepare()
    vectorized.watch()

    def build(ys: list[Any], xs: list[Any], backward: Backward, takes_skipped: bool = False) -> list[Any]:
        link = Link(label, backward, len(ys), len(xs), asks_purpose, takes_skipped)
        return link.build(current(), [*ys, *xs, *closed])

    if not graph_state.stores_float_links_only() or vectorize.in_pattern():
        return build(outputs, inputs, backward, takes_skipped)

    y_mask, x_mask = list(map(is_differentiable, outputs)), list(map(is_differentiable, inputs))
    (ys, other_ys), (xs, other_xs) = structure.partition(outputs, y_mask), structure.partition(inputs, x_mask)

    def of_floats(xs: list[Any], ys: list[Any], dys: list[Any], why: Purpose) -> list[Any]:
        xs, ys = structure.combine(x_mask, xs, other_xs), structure.combine(y_mask, ys, other_ys)
        return structure.partition(backward(xs, ys, structure.combine(y_mask, dys), why), x_mask)[0]

    return structure.combine(y_mask, build(ys, xs, of_floats), other_ys)


def attach_within_backward(
    label: str, outputs: list[Any], inputs: list[Any], backward: Backward, **options: bool
) -> list[Any]:
    """`attach` for the results of a backward pass, which a tape may have recorded. `options` are `Link`'s.

    In a graph these take the v1 route, which is quicker to trace.
    """
    if tf.executing_eagerly():
        return _attach_eagerly(label, [tape.detached(y) for y in outputs], inputs, backward)
    vectorized.watch()
    link = Link(label, backward, len(outputs), len(inputs), **options)
    return link.build(v1, outputs + inputs)


def _attach_eagerly(
    label: str, outputs: list[Any], inputs: list[Any], backward: Backward, takes_skipped: bool = False
) -> list[Any]:
    recording = tape.RECORDING.api
    if recording is not None and not recording.could_record():
        return outputs
    results = None

    def gradient(*dys: Any, transposed: bool = False, **skipped: Any) -> list[Any]:
        if results is None:
            raise forward_mode_error(label)
        why = Purpose.DUMMY if transposed else Purpose.REVERSE
        with suspended():
            return backward(inputs, results, list(dys), why, **skipped)

    if tape.have_tangents(inputs):
        results = outputs
        tape.record_with_tangents(label, outputs, inputs, gradient)
    elif recording is not None and v2.fast_path:
        (tape.record_with_skipped if takes_skipped else recording.record)(label, outputs, inputs, gradient)
        results = outputs
    else:
        results = v2.attach(node_name(label), outputs, inputs, gradient)
    return results
