"""A link: the `IdentityN` op, over a forward's outputs and inputs, that carries its gradient in a graph."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, List, Sequence

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._base.scopes import suspended
from tfgrad2._tf import gradient_entries, graph_state, purpose, tape, vectorize, walks
from tfgrad2._tf.purpose import Purpose
from tfgrad2._tf.tensors import is_differentiable, node_name
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.routes import refusal, v1, v2

#: `backward(inputs, outputs, dys, purpose)` gives one gradient, or None, per input. It takes its tensors from
#: its arguments, since they may belong to a copy of the graph. A `dy` may be None or `tf.IndexedSlices`.
Backward = Callable[..., List[Any]]

#: How often a link's gradient may be entered from within itself.
_DEEPEST = 3


def forward_mode_error(label: str) -> UnsupportedError:
    """For a gradient that is asked for before its op is complete, as only an accumulator does."""
    return tape.FORWARD_MODE.error(f"{label}: forward mode")


def own_gradient_error(label: str) -> ContractError:
    return ContractError(
        f"{label}: grad differentiates op.outputs, whose gradient is grad itself. For the slope of a tf_fn "
        "forward, run it again under a tape: watch op.inputs, and differentiate op.forward(*op.inputs)."
    )


@dataclass(eq=False)
class Link:
    """The gradient of one link, as `tf.RegisterGradient` takes it.

    The op's operands are the raw outputs, the inputs, and the tensors that the forward closed over. Those
    last keep TensorFlow's own gradient through the forward.

    Attributes:
        outputs: How many operands are outputs.
        inputs: How many are inputs.
        asks_purpose: Whether `backward` needs to know why the backward pass of a function is built.
        takes_skipped: Whether `backward` takes `skipped=`, the indices of the inputs that a tape does not
            watch. It gets that keyword only from a tape that tells.
        any_shape: Whether `backward` serves a whole batch as it serves one example.
    """

    label: str
    backward: Backward
    outputs: int
    inputs: int
    asks_purpose: bool = False
    takes_skipped: bool = False
    any_shape: bool = False
    _operands: list[Any] = field(init=False, default_factory=list)
    _results: list[Any] = field(init=False, default_factory=list)
    #: The thread of each call of `backward` that is under way.
    _running: list[int] = field(init=False, default_factory=list)
    #: The op that the route made, and the function that it registered for it.
    _stock: tuple[Any, Any] = field(init=False, default=(None, None))

    def build(self, route: Any, operands: list[Any]) -> list[Any]:
        """Add the op to the current graph by a route, and return its outputs."""
        operands, count = [graph_state.local(tensor) for tensor in operands], self.outputs
        if len(operands) == count + self.inputs and (
            graph_state.stores_prevent_gradient() or not vectorize.is_on()
        ):
            operands[:count] = map(self._shielded, operands[:count])
        # Without the extras, tapes ignore a v1 link, and a copied body cannot use a v2 link. One of each can
        # serve both, since whatever ignores the outer one passes through it to the inner one.
        if (route is v1 and tape.RECORDING.api is None) or (
            route is v2 and gradient_entries.REGISTRY.api is None and graph_state.copies_bodies()
        ):
            operands[:count], route = copy.copy(self)._add(v2, list(operands)), v1
        return self._add(route, operands)

    def _shielded(self, raw: Any) -> Any:
        """Where `tf.vectorized_map` can drop the link, it must not find the forward's gradient instead."""
        if not is_differentiable(raw):
            return raw
        text = f"UnsupportedError: {self.label}: tf.vectorized_map has dropped its gradient. Use tf.map_fn."
        if graph_state.in_stored_gradient():
            text = (
                f"UnsupportedError: {self.label}: a SavedModel holds first derivatives only. For a higher "
                "order, load a Keras file, or rebuild the model from its code and restore a checkpoint."
            )
        try:
            with tape.stop_recording():
                shielded = tf.raw_ops.PreventGradient(input=raw, message=text)
        except Exception:  # An accumulator has asked for that gradient. AutoGraph may wrap its LookupError.
            raise forward_mode_error(self.label) from None
        if not vectorize.is_on():  # pfor meets this op before the link.
            vectorize.refuse(graph_state.producer(shielded, "PreventGradient"), self.label)
        return shielded

    def _add(self, route: Any, operands: list[Any]) -> list[Any]:
        name, raw, rest = node_name(self.label), operands[: self.outputs], operands[self.outputs :]
        gradient_name = gradient_entries.new_name(self.label)
        has_tangents = tape.have_tangents(operands)
        by_hand = has_tangents or ((route is v1 or self.takes_skipped) and tape.RECORDING.api is not None)
        self._operands = operands
        with tape.stop_recording() if by_hand else contextlib.nullcontext():
            if route is v1:
                results = v1.attach(name, raw, rest, gradient_name, self._of_op)
            else:
                results = v2.attach(name, raw, rest, lambda *dys: self.taped(*dys)[self.outputs :])
        self._adopt(graph_state.producer(results[0], "IdentityN"), gradient_name)
        if has_tangents:
            self._results = results
            tape.record_with_tangents(self.label, results, operands, self.taped)
        elif by_hand:
            record = tape.record_with_skipped if self.takes_skipped else tape.record_operation
            record(self.label, results, operands, self.taped)
        self._results = results
        return list(results)

    def _adopt(self, op: Any, gradient_name: str) -> None:
        """Apply the extras to the op that a route has made."""
        if gradient_entries.REGISTRY.api is not None:
            self._stock = op, gradient_entries.take_entry(op)
            gradient_entries.assign(op, gradient_name, self, self.outputs)
        if not vectorize.is_on():
            vectorize.refuse(op, self.label)

    def __call__(self, op: Any, *dys: Any) -> list[Any]:
        """The entry that takes the place of the route's, and also serves copies of the op and saving."""
        return (self._stock[1] if op is self._stock[0] else self._of_op)(op, *dys)

    def _of_op(self, op: Any, *dys: Any) -> list[Any]:
        if op is None:
            return self._stored(dys)
        return self._gradients(list(op.inputs), list(op.outputs[: self.outputs]), dys)

    def taped(self, *dys: Any, transposed: bool = False, skipped: Sequence[int] = ()) -> list[Any]:
        """The gradient as a tape takes it: without an op."""
        if not self._results:
            raise forward_mode_error(self.label)
        inputs = tuple(index for index in range(self.inputs) if self.outputs + index in skipped)
        return self._gradients(self._operands, self._results, dys, transposed, inputs)

    def _stored(self, dys: Any) -> list[Any]:
        """The gradient as a SavedModel traces it: without an op, but with a `dy` for every operand."""
        graph_state.mark_stored_gradient()

        def gradients() -> list[Any]:
            # Once loaded, it gets zeros of size 1 along the unknown dimensions of an unused output.
            pairs = zip(self._results, dys)
            return self.taped(
                *(tf.broadcast_to(dy, tf.shape(y)) if is_differentiable(y) else None for y, dy in pairs)
            )

        if not graph_state.reads_from_body(gradients, self._results[0].graph):
            found = gradients()
            gradient_entries.unlink_shielded(graph_state.current())
            return found
        error = UnsupportedError(
            f"{self.label}: TensorFlow cannot load the gradient of an op that was saved inside cond or "
            "while_loop. Rebuild the model from its code, and restore its weights from a checkpoint."
        )
        mask = list(map(is_differentiable, dys))
        floats = structure.partition(dys, mask)[0]
        found = structure.combine(mask, refusal.zeros_or_error(error, floats, floats))
        return [None] * self.outputs + found[self.outputs :]

    def _gradients(
        self,
        operands: list[Any],
        outputs: list[Any],
        dys: Any,
        transposed: bool = False,
        skipped: tuple[int, ...] = (),
    ) -> Any:
        dys, end = list(dys[: self.outputs]), self.outputs + self.inputs
        if all(dy is None for dy in dys):
            return [None] * len(operands)
        why = Purpose.DUMMY if transposed else Purpose.REVERSE
        if self.asks_purpose and not transposed and outputs[0].graph is not graph_state.current():
            why = purpose.of_function()
        backward = functools.partial(self.backward, skipped=skipped) if skipped else self.backward
        with suspended(), self._not_endless():
            gradients = list(backward(operands[self.outputs : end], outputs, dys, why))
            if len(operands) > end and graph_state.in_v1_loop(outputs[0]):
                # tf.gradients cannot start inside a cycle, so this pass goes on through the forward, whose
                # inputs are stopped. That would spoil a second derivative, but such loops have none.
                return dys + gradients + [None] * (len(operands) - end)
            if len(operands) > end:
                gradients += self._closed_over(operands[: self.outputs], operands[end:], dys, operands)
        return [None] * self.outputs + gradients

    @contextlib.contextmanager
    def _not_endless(self) -> Iterator[None]:
        """Refuse a gradient that keeps asking for itself, as `tf.gradients(op.outputs, op.inputs)` does."""
        thread = threading.get_ident()
        if self._running.count(thread) >= _DEEPEST:
            raise own_gradient_error(self.label)
        self._running.append(thread)
        try:
            yield
        finally:
            self._running.remove(thread)

    def _closed_over(
        self, raw: list[Any], closed: list[Any], dys: list[Any], operands: list[Any]
    ) -> list[Any]:
        ys, seeds = zip(*((y, dy) for y, dy in zip(raw, dys) if dy is not None and is_differentiable(y)))
        try:
            return walks.gradients(ys, closed, seeds, stops=operands[self.outputs :])
        except LookupError as error:
            if all(tensor.dtype == tf.resource for tensor in closed):
                return [None] * len(closed)  # These are not trainable, and have no gradient to lose.
            raise ContractError(
                f"{self.label}: fwd closes over a tensor, whose gradient meets an op that has none. "
                "Pass that tensor as a positional argument, or wrap it in tf.stop_gradient inside fwd."
            ) from error
