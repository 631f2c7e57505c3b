"""Running a `tf_fn` in place, under the same contract as NumPy code."""

from __future__ import annotations

import contextlib
import functools
import numbers
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._base.user_functions import unmarked
from tfgrad2._op import arguments, array_habits, closures, conform, guard, lost_terms, results
from tfgrad2._op.call import Call
from tfgrad2._op.plan import Plan
from tfgrad2._op.results import fresh
from tfgrad2._tf import captures, graph_state, tape, walks
from tfgrad2._tf.purpose import in_reverse_mode
from tfgrad2._tf.tensors import is_differentiable, is_eager
from tfgrad2.errors import ContractError, Error
from tfgrad2.op import Op
from tfgrad2.routes import refusal
from tfgrad2.shapes.dims import Spec

_STATIC = (numbers.Number, str, bytes, slice, np.generic, np.dtype, tf.DType, tf.TensorShape)


class Linked(NamedTuple):
    """The tensors of a forward pass that its link takes; see `routes.attach`."""

    inputs: list[Any]
    outputs: list[Any]
    saved: list[Any]
    closed: Sequence[Any] = ()
    #: Tensors that the outputs depend on, but that the link gives no gradient.
    hidden: Sequence[Any] = ()


def forward(call: Call, inputs: list[Any]) -> tuple[Call, Linked]:
    """Run `fwd`, and return the call with its outputs, and the tensors."""
    eager = tf.executing_eagerly()
    # Tensors of its own tell what fwd received from what it closes over.
    own = [tape.detached(x) if eager else tf.identity(x) for x in inputs]
    given = [tf.stop_gradient(x) if not eager and graph_state.in_v1_loop(x) else x for x in own]
    is_older = None if eager else walks.mark()
    with _refusing_side_effects(call, inputs, given) if eager else contextlib.nullcontext():
        (call, outputs, kept), variables = tape.with_trainable_reads(
            functools.partial(_conformed, call), given
        )
    if variables:
        raise call.variable_error(variables)
    if is_older is None:
        floats = [t for t in outputs + kept if is_differentiable(t)]
        if tape.are_watched(floats):
            raise call.closure_error()
        hidden = floats if tape.RECORDING.api is None else []  # Then only a backward pass can tell.
        # An output may be a tensor that lives on elsewhere, and must not take our gradient there.
        return call, Linked(inputs, [tape.detached(y) for y in outputs], kept, hidden=hidden)
    outputs = [graph_state.local(y) for y in outputs]
    closed = walks.walk_back([y for y in outputs if is_differentiable(y)], is_older, stops=given)
    variables = walks.trainable_ref_variables(closed)
    if variables:
        raise call.variable_error(variables)
    if any(tensor.dtype == tf.variant for tensor in closed):
        raise ContractError(
            f"{call.name}: fwd closes over a TensorArray or a list, which would lose its gradient. "
            "Pass its stacked values as a positional argument."
        )
    closed = [tensor for tensor in closed if is_differentiable(tensor) or walks.holds_floats(tensor)]
    walks.show_captures(closed)
    return call, Linked(own, outputs, kept, closed)


@contextlib.contextmanager
def _refusing_side_effects(call: Call, inputs: list[Any], given: list[Any]) -> Iterator[None]:
    """An eager `fwd` runs unwatched, so a tensor that it leaves in a list or an attribute has no gradient."""
    held = closures.stores_of(call.definition.fwd, call.bound) if tape.are_watched(inputs) else None
    if held is None:
        yield
        return
    with tf.GradientTape(watch_accessed_variables=False) as inner:
        inner.watch([own for own, x in zip(given, inputs) if is_differentiable(x) and tape.are_watched([x])])
        yield
        followed = list(filter(is_eager, tape.watched_among(held())))
    problem = ContractError(
        f"{call.name}: a tensor that fwd left behind, as in a list or an attribute, has no gradient in eager "
        "code. Make it an output, or wrap it in tf.stop_gradient."
    )
    sources = list(filter(is_differentiable, inputs))
    for tensor in followed:
        if not tape.are_watched([tensor]):  # So only the inner tape did, for it comes from the inputs.
            tape.record(
                call.name, [tensor], sources, lambda dy, **_: refusal.zeros_or_error(problem, sources, [dy])
            )


def _conformed(call: Call, inputs: list[Any]) -> tuple[Call, list[Any], list[Any]]:
    """The call with its outputs and saved values, the output tensors, and the saved tensors."""
    result, saved = _run_fwd(call, structure.unflatten(call.inputs, inputs))
    call, outputs = conform.outputs(call, result, inputs)
    saved = structure.map_leaves(lambda leaf: _saved_leaf(call, leaf), saved)
    specs = structure.map_leaves(lambda leaf: arguments.spec(leaf) if tf.is_tensor(leaf) else leaf, saved)
    return (
        call.with_outputs(call.outputs, specs),
        outputs,
        list(filter(tf.is_tensor, structure.flatten(saved))),
    )


def derivative(plan: Plan, role: str, operands: list[Any]) -> list[Any]:
    """Run "grad" or "jvp" on a kernel's operands, and return a kernel's results.

    A higher order may differentiate them, except for what the code has taken through NumPy.
    """
    run, name = functools.partial(_derivative, plan, role), plan.call.name
    if not tf.executing_eagerly():
        # A tape that the code opens would not see a loop bring in a tensor of its forward pass.
        operands = list(map(tf.identity if graph_state.in_v1_control_flow() else graph_state.local, operands))
    if not tape.could_differentiate() or not lost_terms.is_possible(getattr(plan.call.definition, role)):
        return run(operands)
    problem = guard.error(name, "numpy")
    if tf.executing_eagerly():
        is_lost = lost_terms.eagerly(plan, role, run, operands)
        return guard.refuse_terms(name, problem, run(operands), operands, is_lost)
    is_older = walks.mark()
    found = run(operands)
    return guard.refuse_terms(name, problem, found, lost_terms.in_graph(found, operands, is_older))


def _derivative(plan: Plan, role: str, operands: list[Any]) -> list[Any]:
    call, count = plan.call, len(plan.float_inputs)
    specs = structure.flatten((call.inputs, call.outputs))
    values = [conform.shaped(tensor, spec.shape) for tensor, spec in zip(operands, specs)]
    inputs, outputs = values[:count], values[count:]
    seeds_at = len(values) + sum(isinstance(leaf, Spec) for leaf in structure.flatten(call.saved))
    seeds_at += call.definition.saves_handle
    saved = operands[len(values) : seeds_at]
    saved = guard.refuse(call.name, guard.error(call.name, "saved"), saved, values) if saved else []
    seeded, owed = (outputs, inputs) if role == "grad" else (inputs, outputs)
    has_seed = list(map(is_differentiable, seeded))
    pairs = zip(operands[seeds_at:], structure.partition(seeded, has_seed)[0])
    seeds = structure.combine(has_seed, [conform.seed(call, role, seed, like) for seed, like in pairs])
    op = Op(
        inputs=structure.unflatten(call.inputs, inputs),
        outputs=call.output_tuple(structure.unflatten(call.outputs, outputs)),
        kwargs=fresh(call.all_keywords()),
        saved=saved[0] if call.definition.saves_handle else call.fill_saved(saved),
        name=call.name,
        instance=next(iter(call.bound), None),
        forward=plan.rerun if "fwd" in plan.callbacks else lambda *args: _run_fwd(call, args)[0],
        needs_gradient=call.needs_gradient(),
    )
    with contextlib.nullcontext() if tf.executing_eagerly() else captures.variables_readable():
        result = in_reverse_mode(_run, call, role, (op, *structure.unflatten(call.seeds(role), seeds)), {})
    places = [index for index, like in enumerate(owed) if is_differentiable(like)]
    derivatives = []
    for index, value in zip(places, results.derivatives(result, call.owed(role), call.name, role)):
        tensor = conform.derivative(plan, role, index, value, inputs, outputs)
        if isinstance(value, (np.ndarray, np.generic)) and value.any() and tf.executing_eagerly():
            # The tape has seen nothing of how an array came about.
            (tensor,) = guard.refuse(call.name, guard.error(call.name, role), [tensor], operands)
        derivatives.append(tensor)
    return derivatives


def _run_fwd(call: Call, args: tuple[Any, ...]) -> tuple[Any, Any]:
    result = _run(call, "fwd", (*call.bound, *args), fresh(call.keywords))
    return results.split_saved(result, call.name) if call.definition.saves else (result, None)


def _run(call: Call, role: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    try:
        return unmarked(getattr(call.definition, role))(*args, **keywords)
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        if isinstance(error, Error) or array_habits.behind(error) is None:
            raise
        raise ContractError(
            f"{call.name}: {role} is marked with tf_fn, so it gets tensors, but it treats them as arrays "
            f"({type(error).__name__}: {error}). Remove tf_fn if it is NumPy code; otherwise use TensorFlow "
            "ops, with tf.cond and tf.while_loop for control flow."
        ) from error


def _saved_leaf(call: Call, value: Any) -> Any:
    if tf.is_tensor(value) or isinstance(value, np.ndarray):
        return tf.convert_to_tensor(value)
    if value is None or isinstance(value, _STATIC):
        return value
    raise ContractError(
        f"{call.name}: a tf_fn saved a {type(value).__name__}, which could hide tensors from the gradient. "
        "Save tensors and plain values, in tuples, lists and dicts."
    )
