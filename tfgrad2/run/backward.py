"""The backward pass of one call, and how that pass is differentiated in turn."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

import tensorflow as tf

from tfgrad2 import structure
from tfgrad2._tf import graphs
from tfgrad2.boundary.batches import Map
from tfgrad2.boundary.kernel import Kernel
from tfgrad2.call import Call
from tfgrad2.routes import refusal
from tfgrad2.routes.link import is_differentiable
from tfgrad2.run import callback, guard, tensor_code


@dataclass(frozen=True, eq=False)
class Pullback:
    """The `backward` of a call's link, whose inputs are the op's, and then the saved tensors.

    Attributes:
        axes: `in_axes` for each input tensor, if a kernel maps over them.
        boxes: The saved object of an eager call, which is no tensor.
        compiled: Whether the forward was traced for XLA. Its backward is traced later, without that context.
        rerun: Calls the op again on tensors, with the same keywords.
    """

    call: Call
    axes: tuple[int | None, ...] | None
    boxes: Sequence[Any]
    compiled: bool
    rerun: Callable[..., Any]

    def __call__(self, linked: list[Any], outputs: list[Any], dys: list[Any]) -> list[Any]:
        count = len(structure.flatten(self.call.inputs))
        inputs = linked[:count]
        values = [*inputs, *outputs, *linked[count:], *self.boxes]
        seeds = [_dense(dy, y) for dy, y in zip(dys, outputs) if is_differentiable(y)]
        if self.call.definition.jvp is None or not guard.is_needed() or graphs.in_stored_gradient():
            gradients = self._refusing("grad", values, seeds)
        else:
            gradients = self._with_transpose(values, seeds)
        found = iter(gradients)
        return [next(found) if is_differentiable(x) else None for x in inputs] + [None] * (
            len(linked) - count
        )

    def _refusing(self, role: str, values: list[Any], seeds: list[Any]) -> list[Any]:
        found = self._run(role, values + seeds)
        if self.call.definition.is_callback(role):
            return guard.refuse(self.call.name, role, found, values + seeds)
        return found

    def _with_transpose(self, values: list[Any], seeds: list[Any]) -> list[Any]:
        """The gradients, with `jvp` as their derivative for the seeds: TensorFlow's forward mode asks for that."""
        name, boxes = self.call.name, list(self.boxes)
        gradients = self._run("grad", values + [tf.stop_gradient(seed) for seed in seeds])
        # A NumPy gradient's derivative for the other values is refused behind a gate. The gate's gradient
        # only runs when those values are asked for, which in forward mode they are not.
        is_callback = self.call.definition.is_callback("grad")
        passed = guard.refuse(name, "grad", [tf.zeros([])], values) if is_callback else gradients
        tensors = values[: len(values) - len(boxes)]
        start, end = len(passed), len(passed) + len(tensors)

        def backward(linked: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
            tangents = [_dense(v, g) for v, g in zip(cotangents, outputs)]
            onward = [refusal.signal(tangents)] if is_callback else tangents
            return [
                *onward,
                *[None] * (end - start),
                *self._refusing("jvp", linked[start:end] + boxes, tangents),
            ]

        return guard.attach(name, gradients, passed + tensors + seeds, backward)

    def _run(self, role: str, operands: list[Any]) -> list[Any]:
        if not self.call.definition.is_callback(role):
            return tensor_code.derivative(self.call, role, operands, self.rerun)
        if self.compiled:
            raise callback.xla_error(self.call.name, role)
        return callback.run(kernel(self.call, role, self.axes), operands)


def kernel(call: Call, role: str, axes: tuple[int | None, ...] | None) -> Kernel:
    """The kernel for a role, mapped over the inputs' `axes` if there are any."""
    plain = Kernel(call, role)
    if axes is None:
        return plain
    stacked = (0,) * (len(structure.flatten(call.outputs)) + call.definition.saves)
    if role == "fwd":
        return Kernel(call, role, (Map(axes, stacked),))
    of_inputs = tuple(axes[index] for index in Kernel(call, "grad").owed())
    of_outputs = (0,) * len(Kernel(call, "jvp").owed())
    seeds, results = (of_outputs, of_inputs) if role == "grad" else (of_inputs, of_outputs)
    return Kernel(call, role, (Map(axes + stacked + seeds, results),))


def _dense(seed: Any, like: Any) -> Any:
    if seed is None:
        return tf.zeros_like(like)
    if isinstance(seed, tf.IndexedSlices) or not tf.is_tensor(seed):
        seed = tf.convert_to_tensor(seed)
    return seed if seed.dtype == like.dtype else tf.cast(seed, like.dtype)
