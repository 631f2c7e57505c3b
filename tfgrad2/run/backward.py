"""The backward pass of one call, and how that pass is differentiated in turn."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tfgrad2._tf import graphs
from tfgrad2.routes import refusal
from tfgrad2.routes.link import is_differentiable
from tfgrad2.run import callback, guard, tensor_code
from tfgrad2.run.plan import Plan


def backward(
    plan: Plan, boxes: list[Any], linked: list[Any], outputs: list[Any], dys: list[Any]
) -> list[Any]:
    """The gradients for a link's inputs, which are the op's and then the saved tensors.

    `boxes` holds the saved object of an eager call, which is no tensor.
    """
    inputs = linked[: plan.count]
    values = [*inputs, *outputs, *linked[plan.count :]]
    seeds = [_dense(dy, y) for dy, y in zip(dys, outputs) if is_differentiable(y)]
    if plan.call.definition.jvp is None or not guard.is_needed() or graphs.in_stored_gradient():
        found = iter(_derivative(plan, "grad", values + boxes + seeds))
    else:
        found = iter(_with_transpose(plan, values, boxes, seeds))
    gradients = [next(found) if is_differentiable(x) else None for x in inputs]
    return gradients + [None] * (len(linked) - plan.count)


def _derivative(plan: Plan, role: str, operands: list[Any]) -> list[Any]:
    """Run "grad" or "jvp". Nothing can differentiate a callback, so that is refused."""
    found = _run(plan, role, operands)
    return guard.refuse(plan.call.name, role, found, operands) if role in plan.callbacks else found


def _with_transpose(plan: Plan, values: list[Any], boxes: list[Any], seeds: list[Any]) -> list[Any]:
    """The gradients, with `jvp` as their derivative for the seeds, which is what forward mode asks for."""
    name, is_callback = plan.call.name, "grad" in plan.callbacks
    gradients = _run(plan, "grad", values + boxes + [tf.stop_gradient(seed) for seed in seeds])
    # A NumPy gradient's derivative for the other values is refused behind a gate. The gate's gradient only
    # runs when those values are asked for, which in forward mode they are not.
    passed = guard.refuse(name, "grad", [tf.zeros([])], values) if is_callback else gradients
    start, count = len(passed), len(values)

    def transpose(linked: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        tangents = [_dense(cotangent, g) for cotangent, g in zip(cotangents, outputs)]
        onward = [refusal.signal(tangents)] if is_callback else tangents
        for_seeds = _derivative(plan, "jvp", linked[start : start + count] + boxes + tangents)
        return [*onward, *[None] * count, *for_seeds]

    return guard.attach(name, gradients, passed + values + seeds, transpose)


def _run(plan: Plan, role: str, operands: list[Any]) -> list[Any]:
    if role not in plan.callbacks:
        return tensor_code.derivative(plan.call, role, operands, plan.rerun)
    if plan.compiled:
        raise callback.xla_error(plan.call.name, role)
    return callback.run(plan.kernel(role), operands)


def _dense(seed: Any, like: Any) -> Any:
    if seed is None:
        return tf.zeros_like(like)
    if not isinstance(seed, tf.Tensor):
        seed = tf.convert_to_tensor(seed)
    return seed if seed.dtype is like.dtype or seed.dtype == like.dtype else tf.cast(seed, like.dtype)
