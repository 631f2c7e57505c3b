"""The backward pass of one call, and its derivative for `dy`, which is how TensorFlow gets forward mode."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tfgrad2 import routes
from tfgrad2._base import observers, structure
from tfgrad2._op import callback, guard, tensor_code, transpose
from tfgrad2._op.plan import Plan
from tfgrad2._tf import graph_state, tape
from tfgrad2._tf.purpose import Purpose
from tfgrad2._tf.tensors import dense, is_eager
from tfgrad2.routes import refusal


def backward(
    plan: Plan,
    boxes: list[Any],
    linked: list[Any],
    outputs: list[Any],
    dys: list[Any],
    why: Purpose,
    skipped: tuple[int, ...] = (),
) -> list[Any]:
    """The gradients for a link's inputs, which are the op's and then the saved tensors.

    `boxes` holds the saved object of an eager call, which is no tensor.
    """
    if skipped and why is Purpose.REVERSE and observers.of_ops is None:
        plan = plan.skipping(skipped)
    count, definition = len(plan.float_inputs), plan.call.definition
    inputs, kept = linked[:count], linked[count:]
    if kept and definition.saves_object and not is_eager(kept[0]):
        kept = [callback.pinned(plan.call.name, kept[0])]
    values = [*inputs, *outputs, *kept]
    seeds = [dense(dy, y) for dy, y, is_float in zip(dys, outputs, plan.float_outputs) if is_float]
    if observers.of_ops is None or why is Purpose.DUMMY:
        gradients = _gradients(plan, values, boxes, seeds, why)
    else:
        again = functools.partial(_call_again, plan)
        compute = functools.partial(_gradients, plan, values, boxes, seeds, why)
        gradients = observers.of_ops(again, definition.fwd, definition.grad, inputs, outputs, dys, compute)
    return gradients + [None] * len(kept)


def _gradients(plan: Plan, values: list[Any], boxes: list[Any], seeds: list[Any], why: Purpose) -> list[Any]:
    if tape.could_differentiate():
        found = _differentiable_gradients(plan, values, boxes, seeds, why)
    else:
        found = _run(plan, "grad", values + boxes + seeds)
    return found if len(found) == len(plan.float_inputs) else structure.combine(plan.float_inputs, found)


def _call_again(plan: Plan, *inputs: Any) -> Any:
    return plan.rerun(*structure.unflatten(plan.call.inputs, inputs))


def _run(plan: Plan, role: str, operands: list[Any], problem: Exception | None = None) -> list[Any]:
    """Run "grad" or "jvp" on a kernel's operands, and return a kernel's results."""
    if role not in plan.callbacks:
        return tensor_code.derivative(plan, role, operands)
    if plan.compiled:
        raise callback.xla_error(plan.call.name, role)
    return callback.run(plan.kernel(role), operands, problem)


def _guarded(plan: Plan, role: str, operands: list[Any]) -> list[Any]:
    """`_run`. Nothing can differentiate a callback, so that is refused."""
    if role not in plan.callbacks:
        return _run(plan, role, operands)
    problem = guard.error(plan.call.name, role)
    # A SavedModel can hold the gradient of a link only.
    if plan.call.definition.export_name is None and guard.can_refuse_on_op():
        return _run(plan, role, operands, problem)
    return guard.refuse(plan.call.name, problem, _run(plan, role, operands), operands)


def _differentiable_gradients(
    plan: Plan, values: list[Any], boxes: list[Any], seeds: list[Any], why: Purpose
) -> list[Any]:
    """The gradients, such that each derivative of them is right or an error."""
    name, has_jvp = plan.call.name, plan.call.definition.jvp is not None
    if graph_state.in_stored_gradient():
        # Forward mode would transpose grad, instead of using jvp.
        seeds = guard.refuse(name, guard.error(name, "stored"), seeds, seeds) if has_jvp else seeds
        return _guarded(plan, "grad", values + seeds)
    if why is Purpose.DUMMY:
        zeros = [tf.zeros_like(x) for x, is_float in zip(values, plan.float_inputs) if is_float]
        return _with_tangents(plan, zeros, None, values, boxes, seeds)
    if "grad" in plan.callbacks and has_jvp:
        # The gate's gradient runs only when the values' is asked for, which in forward mode it is not.
        (gate,) = guard.refuse(name, guard.error(name, "grad"), [tf.zeros([])], values)
        return _with_tangents(plan, _run(plan, "grad", values + boxes + seeds), [gate], values, boxes, seeds)
    if "grad" in plan.callbacks or why is Purpose.REVERSE:
        return _guarded(plan, "grad", values + boxes + seeds)
    with tape.beside_forward_mode():
        if why is Purpose.FORWARD and has_jvp:
            found = _run(plan, "grad", values + [tf.stop_gradient(seed) for seed in seeds])
            found = [tf.convert_to_tensor(gradient) for gradient in found]
            return _with_tangents(plan, found, found, values, boxes, seeds)
        found = _run(plan, "grad", values + seeds)
    return guard.on_floats(lambda floats: _with_check(plan, floats, values, seeds, why), found)


def _with_tangents(
    plan: Plan,
    gradients: list[Any],
    onward: list[Any] | None,
    values: list[Any],
    boxes: list[Any],
    seeds: list[Any],
) -> list[Any]:
    """The gradients, with the op's tangents as their derivative for the seeds.

    Their derivative for the values goes `onward`: to the gradients as they were, to a gate, or for a dummy
    pass nowhere.
    """
    start = len(onward or ())

    def derivative(linked: list[Any], outputs: list[Any], cotangents: list[Any], why: Purpose) -> list[Any]:
        if onward is None and why is Purpose.DUMMY:  # An outer accumulator has met the dummy's zeros.
            return [None] * len(values) + [tf.zeros_like(seed) for seed in linked[len(values) :]]
        tangents = list(map(dense, cotangents, outputs))
        passed = [] if onward is None else tangents if onward is gradients else [refusal.signal(tangents)]
        own, like = linked[start : start + len(values)], linked[start + len(values) :]
        return [*passed, *[None] * len(values), *_tangents(plan, own, boxes, tangents, like)]

    return routes.attach_within_backward(
        plan.call.name, gradients, (onward or []) + values + seeds, derivative
    )


def _tangents(plan: Plan, values: list[Any], boxes: list[Any], tangents: list[Any], like: list[Any]) -> Any:
    """The outputs' tangents, shaped as `like`, from the inputs': by `jvp`, or by transposing `grad`."""
    name = plan.call.name
    if not plan.is_transposable:
        return refusal.zeros_or_error(guard.error(name, "grad"), like, tangents, plan.compiled)
    if "jvp" in plan.callbacks:
        return _guarded(plan, "jvp", values + boxes + tangents)
    # The accumulator at work does not see these copies, so it will not follow the user's code in a circle.
    values, tangents = ([tf.identity(tensor) for tensor in tensors] for tensors in (values, tangents))
    with tape.beside_forward_mode():
        if plan.call.definition.jvp is not None:
            return _run(plan, "jvp", values + tangents)
        found, is_wrong = transpose.of(lambda seeds: _run(plan, "grad", values + seeds), like, tangents)
        alarm = [is_wrong * tf.stop_gradient(refusal.signal(tangents))]
        zeros = refusal.zeros_or_error(guard.error(name, "nonlinear"), like, alarm, plan.compiled)
        return [tangent + zero for tangent, zero in zip(found, zeros)]


def _with_check(
    plan: Plan, gradients: list[Any], values: list[Any], seeds: list[Any], first: Purpose
) -> list[Any]:
    """A `tf_fn`'s gradients in a function. If TensorFlow transposes them, it must get the tangents."""
    count, has_jvp = len(gradients), plan.call.definition.jvp is not None
    problem = guard.error(plan.call.name, "shared" if has_jvp else "nonlinear")

    def derivative(linked: list[Any], outputs: list[Any], cotangents: list[Any], why: Purpose) -> list[Any]:
        cotangents = list(map(dense, cotangents, outputs))
        if first is Purpose.SHARED and why in (Purpose.REVERSE, Purpose.SHARED):
            return cotangents + [None] * (len(linked) - count)
        own, like = [tf.stop_gradient(v) for v in linked[count : count + len(values)]], linked[-len(seeds) :]
        jvp = (lambda tangents: _run(plan, "jvp", own + tangents)) if has_jvp else None
        with tape.beside_forward_mode():
            is_wrong = transpose.of(lambda seeds: _run(plan, "grad", own + seeds), like, None, jvp)[1]
        zeros = refusal.zeros_or_error(problem, like, [is_wrong * refusal.signal(cotangents)], plan.compiled)
        return cotangents + [None] * len(values) + zeros

    inputs = gradients + values + seeds
    return routes.attach_within_backward(plan.call.name, gradients, inputs, derivative, asks_purpose=True)
