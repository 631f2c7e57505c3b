"""Running a `tf_fn` in place, under the same contract as NumPy code."""

from __future__ import annotations

import contextlib
import functools
import numbers
import re
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrad2 import routes
from tfgrad2._base import structure
from tfgrad2._base.user_functions import unmarked
from tfgrad2._op import arguments, guard, results, tensor_results
from tfgrad2._op.plan import Plan
from tfgrad2._op.results import fresh
from tfgrad2._tf import captures, graph_state, tape, walks
from tfgrad2._tf.purpose import in_reverse_mode
from tfgrad2._tf.tensors import is_differentiable
from tfgrad2.errors import ContractError, Error
from tfgrad2.routes.link import own_gradient_error
from tfgrad2.shapes.dims import Spec

_STATIC = (numbers.Number, str, bytes, slice, np.generic, np.dtype, tf.DType, tf.TensorShape)
#: What Python, NumPy and TensorFlow say when a tensor is treated as an array.
_TREATED_AS_ARRAY = re.compile(
    r"Tensor'? object has no attribute '(?P<attribute>\w+)'"
    r"|Tensor'? object (does not support item assignment|cannot be interpreted as an integer)"
    r"|(ndarray|number), not .*Tensor|setting an array element with a sequence|__array__\(\)"
    r"|(convert|using|iterating over|well defined for)( an?)?( symbolic)? `?(tf\.)?Tensor(s|`| \()"
    r"|`?tf\.Tensor`? objects are only iterable",
    re.IGNORECASE,
)


def forward(plan: Plan, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
    """Run `fwd`, and complete the plan with what it returns.

    Returns:
        The inputs, the outputs and the saved tensors for the link; and the tensors through which the outputs
        may depend on something that `fwd` closes over.
    """
    if not tf.executing_eagerly():
        return _forward_in_graph(plan, inputs)
    # No tape watches these copies. So a result that is watched comes from a tensor that fwd closes over.
    outputs, saved = _checked_forward(plan, [tape.detached(x) for x in inputs])
    floats = [tensor for tensor in outputs + saved if is_differentiable(tensor)]
    if tape.are_watched(floats):
        raise plan.closure_error()
    unchecked = floats if tape.RECORDING.api is None else []  # Then only a backward pass can tell.
    # An output may be a tensor that lives on elsewhere, and must not take our gradient there.
    return inputs, [tape.detached(y) for y in outputs], saved, unchecked


def _forward_in_graph(plan: Plan, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
    copies = [tf.identity(x) for x in inputs]  # To tell the inputs from the tensors that fwd closes over.
    given = [tf.stop_gradient(x) if graph_state.in_v1_loop(x) else x for x in copies]
    is_older = walks.mark()
    outputs, saved = _checked_forward(plan, given)
    outputs, saved = ([graph_state.local(tensor) for tensor in tensors] for tensors in (outputs, saved))

    def closed_over(tensors: list[Any]) -> list[Any]:
        return walks.walk_back(list(filter(is_differentiable, tensors)), is_older, stops=given)

    closed = closed_over(outputs)
    variables = walks.trainable_ref_variables(closed)
    if variables:
        raise plan.variable_error(variables)
    if any(tensor.dtype == tf.variant for tensor in closed):
        raise ContractError(
            f"{plan.name}: fwd closes over a TensorArray or a list, which would lose its gradient. "
            "Pass its stacked values as a positional argument."
        )
    closed = [tensor for tensor in closed if is_differentiable(tensor) or walks.holds_floats(tensor)]
    # What a saved tensor closes over goes with it, so that the guard on op.saved can refuse that term too.
    has_guard = "grad" not in plan.definition.callbacks
    behind_saved = list(filter(is_differentiable, closed_over(saved))) if has_guard else []
    walks.show_captures(closed + behind_saved)
    return copies, outputs, saved + behind_saved, closed


def _checked_forward(plan: Plan, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """The output tensors and the saved tensors."""

    def run(inputs: list[Any]) -> tuple[list[Any], Any]:
        result, saved = _run_fwd(plan, structure.unflatten(plan.inputs, inputs))
        outputs = tensor_results.outputs(plan, result, inputs)
        return outputs, structure.map_leaves(functools.partial(_saved_leaf, plan), saved)

    (outputs, saved), variables = tape.with_trainable_reads(run, inputs)
    if variables:
        raise plan.variable_error(variables)
    plan.set_outputs(
        structure.unflatten(plan.outputs, map(arguments.spec, outputs)),
        structure.map_leaves(lambda leaf: arguments.spec(leaf) if tf.is_tensor(leaf) else leaf, saved),
    )
    return outputs, list(filter(tf.is_tensor, structure.flatten(saved)))


def _saved_leaf(plan: Plan, value: Any) -> Any:
    if tf.is_tensor(value) or isinstance(value, np.ndarray):
        return tf.convert_to_tensor(value)
    if value is None or isinstance(value, _STATIC):
        return value
    raise ContractError(
        f"{plan.name}: a tf_fn saved a {type(value).__name__}, which could hide tensors from the gradient. "
        "Save tensors and plain values, in tuples, lists and dicts."
    )


def derivative(plan: Plan, role: str, operands: list[Any]) -> list[Any]:
    """Run "grad" or "jvp". The operands and the results are those of a `Kernel`.

    A higher order may differentiate the results. In a graph, a term that a bare callback would lose raises.
    """
    if tf.executing_eagerly():
        return _checked_derivatives(plan, role, operands, _returned(plan, role, operands))
    # A tape that the code opens would not see a loop bring in a tensor of its forward pass.
    given, local = operands, tf.identity if graph_state.in_v1_control_flow() else graph_state.local
    operands = list(map(local, given))
    is_older, next_scope = walks.mark(), graph_state.next_gradients_scope()
    returned = _returned(plan, role, operands)
    has_gaps, are_copies = any(value is None for value in returned), operands[0] is not given[0]
    if has_gaps and are_copies and graph_state.next_gradients_scope() != next_scope:
        _refuse_own_gradient(plan, role, operands, returned)
    found = _checked_derivatives(plan, role, operands, returned)
    lost = walks.behind_bare_callbacks(found, operands, is_older)
    return guard.refuse_terms(plan.name, guard.error(plan.name, "numpy"), found, lost)


def _values(plan: Plan, operands: list[Any]) -> tuple[list[Any], list[Any]]:
    """The inputs and the outputs among the operands, with the static shapes that the plan knows."""
    specs, count = structure.flatten((plan.inputs, plan.outputs)), len(plan.float_inputs)
    values = [tensor_results.shaped(tensor, spec.shape) for tensor, spec in zip(operands, specs)]
    return values[:count], values[count:]


def _returned(plan: Plan, role: str, operands: list[Any]) -> list[Any]:
    """What the user's code returns for each floating or complex tensor, not yet checked."""
    inputs, outputs = _values(plan, operands)
    values, seeded = inputs + outputs, outputs if role == "grad" else inputs
    has_seed = list(map(is_differentiable, seeded))
    saved, seeds = operands[len(values) : -sum(has_seed)], operands[-sum(has_seed) :]
    pairs = zip(seeds, structure.partition(seeded, has_seed)[0])
    seeds = structure.combine(has_seed, [tensor_results.seed(plan, role, seed, like) for seed, like in pairs])
    count = sum(isinstance(leaf, Spec) for leaf in structure.flatten(plan.saved))
    saved, behind_saved = saved[: count + plan.definition.saves_handle], saved[count:]
    if saved:
        saved = guard.refuse(plan.name, guard.error(plan.name, "saved"), saved, values + behind_saved)
    op = plan.make_op(
        structure.unflatten(plan.inputs, inputs),
        plan.output_tuple(plan.build_outputs(outputs)),
        saved[0] if plan.definition.saves_handle else plan.fill_saved(saved),
        functools.partial(_forward_again, plan),
    )
    args = (op, *structure.unflatten(plan.seed_specs(role), seeds))
    try:
        with contextlib.nullcontext() if tf.executing_eagerly() else captures.variables_readable():
            result = in_reverse_mode(_run, plan, role, args, {})
        return results.derivatives(result, plan.result_specs(role), plan.name, role)
    except (KeyError, ValueError) as error:
        plan.explain_setting_by_position(error)
        raise


def _checked_derivatives(plan: Plan, role: str, operands: list[Any], returned: list[Any]) -> list[Any]:
    inputs, outputs = _values(plan, operands)
    floats = plan.float_inputs if role == "grad" else plan.float_outputs
    derivatives = []
    for index, value in zip(structure.partition(range(len(floats)), floats)[0], returned):
        tensor = tensor_results.derivative(plan, role, index, value, inputs, outputs)
        if isinstance(value, (np.ndarray, np.generic)) and value.any() and tf.executing_eagerly():
            # The tape has seen nothing of how an array came about.
            (tensor,) = guard.refuse(plan.name, guard.error(plan.name, role), [tensor], operands)
        derivatives.append(tensor)
    return derivatives


def _refuse_own_gradient(plan: Plan, role: str, operands: list[Any], returned: list[Any]) -> None:
    """Raise if a None in `returned` is what `tf.gradients` gives for `op.outputs` and `op.inputs`.

    In the backward pass of a function nothing connects the two. So trace the code aside, with a connection.
    """
    start, end = len(plan.float_inputs), len(plan.float_inputs) + len(plan.float_outputs)

    def some_gradient(inputs: list[Any], *_: Any) -> list[Any]:
        return [tf.ones_like(x) if is_differentiable(x) else None for x in inputs]

    def connected() -> list[Any]:
        given = [tf.compat.v1.placeholder(tensor.dtype, tensor.shape) for tensor in operands]
        given[:start], outputs = _values(plan, given)
        given[start:end] = routes.attach_within_backward(plan.name, outputs, given[:start], some_gradient)
        return _returned(plan, role, given)

    try:
        again = graph_state.trace(connected)[0]
    except Exception:  # Code that cannot be traced aside shows nothing.
        return
    if any(old is None and new is not None for old, new in zip(returned, again)):
        raise own_gradient_error(plan.name)


def _forward_again(plan: Plan, *args: Any) -> Any:
    """`op.forward` for a `tf_fn`."""
    return plan.apply(None, *args) if "fwd" in plan.definition.callbacks else _run_fwd(plan, args)[0]


def _run_fwd(plan: Plan, args: tuple[Any, ...]) -> tuple[Any, Any]:
    result = _run(plan, "fwd", (*plan.bound, *args), fresh(plan.keywords))
    return results.split_saved(result, plan.name) if plan.definition.saves else (result, None)


def _run(plan: Plan, role: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    try:
        return unmarked(getattr(plan.definition, role))(*args, **keywords)
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        if isinstance(error, Error) or not _treats_a_tensor_as_an_array(str(error)):
            raise
        raise ContractError(
            f"{plan.name}: {role} is marked with tf_fn, so it gets tensors, but it treats them as arrays "
            f"({type(error).__name__}: {error}). Remove tf_fn if it is NumPy code; otherwise use TensorFlow "
            "ops, with tf.cond and tf.while_loop for control flow."
        ) from error


def _treats_a_tensor_as_an_array(message: str) -> bool:
    match = _TREATED_AS_ARRAY.search(message)
    return match is not None and match["attribute"] in (None, "numpy", *dir(np.ndarray))
