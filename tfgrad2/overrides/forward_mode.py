"""Check a rule that forward mode is about to transpose.

A scope refuses the accumulators that it can see. One around a `tf.function` that holds the scope comes later.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._op import transpose
from tfgrad2._tf import graph_state, purpose, tape
from tfgrad2._tf.tensors import dense, is_differentiable, is_eager
from tfgrad2.errors import UnsupportedError
from tfgrad2.routes import refusal


def will_transpose(op: Any) -> bool:
    """Whether this is the backward pass of a function, built for an accumulator."""
    if tf.executing_eagerly() or not op.outputs or is_eager(op.outputs[0]):
        return False
    return (
        op.outputs[0].graph is not graph_state.current() and purpose.of_function() is purpose.Purpose.FORWARD
    )


def checked(rule: Callable[..., list[Any]], op: Any, dys: Sequence[Any]) -> list[Any]:
    """A rule's gradients, whose transpose is an error unless they are linear in `dy`."""
    is_float = list(map(is_differentiable, op.outputs))
    like = structure.partition(op.outputs, is_float)[0]
    seeds = list(map(dense, structure.partition(dys, is_float)[0], like))

    def gradients(seeds: list[Any]) -> list[Any]:
        return rule(op, *structure.combine(is_float, seeds))

    def present(seeds: list[Any]) -> list[Any]:
        return [tf.zeros([]), *(gradient for gradient in gradients(seeds) if gradient is not None)]

    with tape.beside_forward_mode():  # So that the rule may open a tape.
        alarm = [tf.stop_gradient(transpose.of(present, like, None)[1])]
        problem = UnsupportedError(
            f"The rule for {op.type} is not linear and differentiable in dy, so forward mode cannot use it. "
            "Replace the op with tfgrad2.with_gradient(..., jvp=...)."
        )
        zeros = refusal.zeros_or_error(problem, like, alarm, graph_state.in_xla())
        return gradients([seed * (1 + tf.stop_gradient(zero)) for seed, zero in zip(seeds, zeros)])
