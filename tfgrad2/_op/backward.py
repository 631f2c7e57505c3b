"""The backward pass of one call.

Usually it just runs `grad`. The rest of this file is for when something may differentiate the gradients in
turn. They depend on two kinds of operand:

- the *values*, which are the op's inputs, outputs and saved tensors. A second derivative needs these.
- the *dys*. A second derivative may need these too. And TensorFlow gets forward mode from them: a backward
  pass maps `dy` to `dy J`, so differentiating it for `dy`, with a tangent `t` as the cotangent, gives `J t`.
  That is called transposing it.

Each such derivative has to be right or an error:

=========  ========  ====================  =================================================================
grad       jvp       for the values        for the dys
=========  ========  ====================  =================================================================
NumPy      none      an error              an error
NumPy      given     an error              `jvp`
`tf_fn`    none      TensorFlow's own      TensorFlow's own; in forward mode, tested for being linear
`tf_fn`    given     TensorFlow's own      TensorFlow's own in reverse mode; `jvp` in forward mode
=========  ========  ====================  =================================================================

The cached backward pass of a nested function serves both modes, so it cannot switch to `jvp`. Its transpose
is tested against `jvp` instead.

In eager code, the object that NumPy code saves is not a tensor. The list `boxes` holds it, in a 0-d array.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import tensorflow as tf

from tfgrad2 import routes
from tfgrad2._base import observers, structure
from tfgrad2._op import guard, numpy_call, tensor_call, transpose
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
    purpose: Purpose,
    skipped: tuple[int, ...] = (),
) -> list[Any]:
    """A gradient or None for each of `linked`, which is the op's inputs and then its saved tensors.

    `purpose` is why TensorFlow builds this pass. `skipped` holds the indices of the unwatched inputs.
    """
    # A pass that may be transposed, or that `tfgrad2 record` or `compare` observes, needs all its gradients.
    if skipped and purpose is Purpose.REVERSE and observers.of_ops is None:
        plan = plan.skipping(skipped)
    count, definition = len(plan.float_inputs), plan.definition
    inputs, saved = linked[:count], linked[count:]
    if saved and definition.saves_object and not is_eager(saved[0]):
        # In a graph the saved object is a handle. Keep the object alive until the backward pass runs.
        saved = [numpy_call.pinned(plan.name, saved[0])]
    values = [*inputs, *outputs, *saved]
    if observers.of_ops is None or purpose is Purpose.DUMMY:
        gradients = _gradients(plan, values, boxes, dys, purpose)
    else:
        again = functools.partial(_call_again, plan)
        compute = functools.partial(_gradients, plan, values, boxes, dys, purpose)
        gradients = observers.of_ops(again, definition.fwd, definition.grad, inputs, outputs, dys, compute)
    return gradients + [None] * len(saved)


def _call_again(plan: Plan, *inputs: Any) -> Any:
    """Apply the op to other flat inputs, for an observer."""
    in_axes = None if plan.axes is None else plan.definition.in_axes
    return plan.apply(in_axes, *structure.unflatten(plan.inputs, inputs))


def _gradients(plan: Plan, values: list[Any], boxes: list[Any], dys: list[Any], purpose: Purpose) -> Any:
    """One gradient per input, with None for those that are not floating or complex."""
    outputs = values[len(plan.float_inputs) :]
    dys = [dense(dy, y) for dy, y, is_float in zip(dys, outputs, plan.float_outputs) if is_float]
    if not tape.could_differentiate():
        found = _run(plan, "grad", values + boxes + dys)
    elif graph_state.in_stored_gradient():
        found = _gradients_for_a_saved_model(plan, values, dys)
    elif purpose is Purpose.DUMMY:  # Forward mode uses only the transpose, so zeros stand in for grad.
        zeros = [tf.zeros_like(x) for x, is_float in zip(values, plan.float_inputs) if is_float]
        found = _with_tangents_for_dys(plan, zeros, values, boxes, dys)
    elif "grad" in plan.definition.callbacks:
        found = _numpy_gradients(plan, values, boxes, dys)
    else:
        found = _tf_fn_gradients(plan, values, dys, purpose)
    return found if len(found) == len(plan.float_inputs) else structure.combine(plan.float_inputs, found)


def _run(plan: Plan, role: str, operands: list[Any]) -> list[Any]:
    """Run "grad" or "jvp". The operands are the values, the boxes, and then the dys or the tangents."""
    module = numpy_call if role in plan.definition.callbacks else tensor_call
    return module.derivative(plan, role, operands)


def _run_guarded(plan: Plan, role: str, operands: list[Any]) -> list[Any]:
    """`_run`, such that differentiating the results of NumPy code is an error."""
    if role not in plan.definition.callbacks:
        return _run(plan, role, operands)
    problem = guard.error(plan.name, role)
    # Make the error the gradient of the callback's op, which adds no op. A SavedModel would lose that
    # gradient, so an exported op gets a separate guard.
    if plan.definition.export_name is None and guard.can_refuse_on_op():
        return numpy_call.derivative(plan, role, operands, problem)
    return guard.refuse(plan.name, problem, _run(plan, role, operands), operands)


def _gradients_for_a_saved_model(plan: Plan, values: list[Any], dys: list[Any]) -> list[Any]:
    """Run `grad` in a SavedModel's gradient. That cannot hold `jvp`, so with one, transposing is an error."""
    if plan.definition.jvp is not None:
        dys = guard.refuse(plan.name, guard.error(plan.name, "stored"), dys, dys)
    return _run_guarded(plan, "grad", values + dys)


def _numpy_gradients(plan: Plan, values: list[Any], boxes: list[Any], dys: list[Any]) -> list[Any]:
    """The gradients from a NumPy `grad`: the first two rows of the module's table."""
    if plan.definition.jvp is None:
        return _run_guarded(plan, "grad", values + boxes + dys)
    # A second derivative for the values passes through the scalar `gate`, which raises unless the cotangents
    # are all zero. Forward mode differentiates only for the dys, so it never reaches the gate.
    (gate,) = guard.refuse(plan.name, guard.error(plan.name, "grad beside jvp"), [tf.zeros([])], values)
    gradients = _run(plan, "grad", values + boxes + dys)
    return _with_tangents_for_dys(
        plan, gradients, values, boxes, dys, [gate], lambda cotangents: [refusal.signal(cotangents)]
    )


def _tf_fn_gradients(plan: Plan, values: list[Any], dys: list[Any], purpose: Purpose) -> list[Any]:
    """The gradients from a `tf_fn`: the last two rows of the module's table."""
    if purpose is Purpose.REVERSE:
        return _run(plan, "grad", values + dys)
    # This is the backward pass of a `tf.function`, a `cond` or a loop, which TensorFlow may transpose.
    with tape.beside_forward_mode():
        if purpose is Purpose.FORWARD and plan.definition.jvp is not None:
            found = _run(plan, "grad", values + [tf.stop_gradient(dy) for dy in dys])
            found = [tf.convert_to_tensor(gradient) for gradient in found]
            return _with_tangents_for_dys(plan, found, values, [], dys, found, lambda cotangents: cotangents)
        found = _run(plan, "grad", values + dys)
    return guard.on_floats(lambda floats: _with_tested_transpose(plan, floats, values, dys, purpose), found)


def _with_tangents_for_dys(
    plan: Plan,
    gradients: list[Any],
    values: list[Any],
    boxes: list[Any],
    dys: list[Any],
    toward_values: Sequence[Any] = (),
    send: Callable[[list[Any]], list[Any]] = lambda cotangents: [],
) -> list[Any]:
    """The same gradients, whose derivative for the dys is now computed by `_tangents`.

    Their derivative for the values passes through the tensors `toward_values`, whose cotangents are
    `send(cotangents)`. A `DUMMY` pass has no such tensors: its gradients are constant zeros.
    """
    start, end = len(toward_values), len(toward_values) + len(values)

    def derivative(linked: list[Any], outputs: list[Any], cotangents: list[Any], purpose: Purpose) -> Any:
        values, dys = linked[start:end], linked[end:]
        if start == 0 and purpose is Purpose.DUMMY:  # An outer accumulator wants the tangent of those zeros.
            return [None] * len(values) + [tf.zeros_like(dy) for dy in dys]
        cotangents = list(map(dense, cotangents, outputs))
        return [*send(cotangents), *[None] * len(values), *_tangents(plan, values, boxes, cotangents, dys)]

    return routes.attach_within_backward(plan.name, gradients, [*toward_values, *values, *dys], derivative)


def _tangents(plan: Plan, values: list[Any], boxes: list[Any], tangents: list[Any], like: list[Any]) -> Any:
    """The outputs' tangents, shaped as `like`, from the inputs': by `jvp`, or by transposing `grad`."""
    definition = plan.definition
    if not definition.has_forward_mode:
        return refusal.zeros_or_error(guard.error(plan.name, "grad"), like, tangents, plan.compiled)
    if "jvp" in definition.callbacks:
        return _run_guarded(plan, "jvp", values + boxes + tangents)
    # The running accumulator has no tangents for these copies, so it does not recurse into the user's code.
    values, tangents = ([tf.identity(tensor) for tensor in tensors] for tensors in (values, tangents))
    with tape.beside_forward_mode():
        if definition.jvp is not None:
            return _run(plan, "jvp", values + tangents)
        found, is_wrong = transpose.of(lambda dys: _run(plan, "grad", values + dys), like, tangents)
        # Adding `zeros` raises if the transpose has failed its test and any tangent is not zero.
        alarm = [is_wrong * tf.stop_gradient(refusal.signal(tangents))]
        zeros = refusal.zeros_or_error(guard.error(plan.name, "nonlinear"), like, alarm, plan.compiled)
        return [tangent + zero for tangent, zero in zip(found, zeros)]


def _with_tested_transpose(
    plan: Plan, gradients: list[Any], values: list[Any], dys: list[Any], built_for: Purpose
) -> list[Any]:
    """The same gradients, with TensorFlow's own derivatives, and a test for when it transposes them.

    The test raises if the transpose is not the op's forward mode: if `grad` is not linear in `dy`, or does
    not agree with `jvp`. `built_for` is the purpose of the pass that made the gradients.
    """
    start, end, has_jvp = len(gradients), len(gradients) + len(values), plan.definition.jvp is not None
    problem = guard.error(plan.name, "shared" if has_jvp else "nonlinear")

    def derivative(linked: list[Any], outputs: list[Any], cotangents: list[Any], purpose: Purpose) -> Any:
        cotangents = list(map(dense, cotangents, outputs))  # They pass on to the gradients unchanged.
        # A second derivative in reverse mode is not a transposition, so it needs no test.
        if built_for is Purpose.SHARED and purpose in (Purpose.REVERSE, Purpose.SHARED):
            return cotangents + [None] * (len(linked) - start)
        values, like = [tf.stop_gradient(value) for value in linked[start:end]], linked[end:]
        jvp = (lambda tangents: _run(plan, "jvp", values + tangents)) if has_jvp else None
        with tape.beside_forward_mode():
            is_wrong = transpose.of(lambda dys: _run(plan, "grad", values + dys), like, None, jvp)[1]
        zeros = refusal.zeros_or_error(problem, like, [is_wrong * refusal.signal(cotangents)], plan.compiled)
        return cotangents + [None] * len(values) + zeros

    linked = gradients + values + dys
    return routes.attach_within_backward(plan.name, gradients, linked, derivative, asks_purpose=True)
