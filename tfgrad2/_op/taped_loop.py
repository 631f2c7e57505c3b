"""A traced loop under a tape in the same graph.

A tape differentiates such a loop once. The backward loop reads the forward values from lists that no tape has
seen, so a second derivative lacks its terms through them. `tf.gradients` follows those edges, so the tapes
are given the loop as one op with that gradient, and so on for each order.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._tf import graph_state, tape, walks
from tfgrad2._tf.tensors import is_differentiable


def run(loop: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> list[Any]:
    """`loop(inputs)`, with right higher derivatives on the open tapes."""
    if not tape.are_watched(inputs) or tape.have_tangents(inputs):
        return loop(inputs)
    inputs = [tf.identity(x) for x in inputs]  # One tensor may stand in two places.
    is_older = walks.mark()
    return _recorded(loop(inputs), is_older, [])


def _recorded(outputs: list[Any], is_older: Callable[[Any], bool], seeds: Sequence[Any]) -> list[Any]:
    """Record `outputs` as a function of the tensors from before the loop, and of the `dy`s on their way."""
    mask = [y is not None and is_differentiable(y) for y in outputs]
    raw, others = structure.partition(outputs, mask)
    met = walks.walk_back(raw, is_older, seeds)
    sources = [*(x for x in met if is_differentiable(x) or walks.holds_floats(x)), *seeds]
    graph = graph_state.current()

    def gradient(*dys: Any) -> list[Any]:
        ys = [y for y, dy in zip(raw, dys) if dy is not None]
        given = [tf.identity(tf.convert_to_tensor(dy)) for dy in dys if dy is not None]
        found = walks.gradients(ys, sources, given, sources)
        if graph_state.current() is not graph or not tape.could_possibly_record():
            return found
        dense = [g if g is None else tf.convert_to_tensor(g) for g in found]
        return _recorded(dense, is_older, [*seeds, *given])

    with tape.stop_recording():
        copies = [tf.identity(y) for y in raw]  # The tapes know these only by the record below.
    walks.show_captures(sources)
    tape.record_operation("Loop", copies, sources, gradient)
    return structure.combine(mask, copies, others)
