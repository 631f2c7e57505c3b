"""Finding the operands that a `tf_fn` derivative takes through NumPy, which a higher order would lose."""

from __future__ import annotations

import functools
import traceback
from typing import Any, Callable, Iterator, List, Sequence

import tensorflow as tf

from tfgrad2._op import array_habits, closures
from tfgrad2._op.definition import definition_of
from tfgrad2._op.plan import Plan
from tfgrad2._tf import callbacks, gradient_entries, graph_state, walks
from tfgrad2._tf.tensors import is_differentiable, is_eager, missing_attributes_traced

Derivative = Callable[[List[Any]], List[Any]]

#: The ways in which code that calls only TensorFlow can reach NumPy.
_EXITS = frozenset(
    {"forward", "get_static_value", "instance", "kwargs", "numpy", "numpy_function", "py_func"}
)
_REMEMBERED = 64


def is_possible(function: Any) -> bool:
    """False if the code can be seen to use nothing but TensorFlow and other ops."""

    def is_allowed(value: Any) -> bool:
        return isinstance(value, (tf.Tensor, tf.Variable, tf.DType)) or definition_of(value) is not None

    return not closures.is_confined(function, ("tensorflow", "tensorflow_core"), is_allowed, _EXITS)


def in_graph(results: Sequence[Any], operands: Sequence[Any], is_older: Callable[[Any], bool]) -> list[Any]:
    """The operands, and older tensors, that reach `results` through a callback without a gradient."""
    tensors = [result.values if isinstance(result, tf.IndexedSlices) else result for result in results]
    entering = [x for op in _ops_behind(tensors, operands, is_older) if _is_opaque(op) for x in op.inputs]
    return _sources(entering, operands, is_older)


def eagerly(plan: Plan, role: str, derivative: Derivative, operands: list[Any]) -> Callable[[Any], bool]:
    """A test of whether an operand is lost. A tape does not show that, so the first test traces the code."""
    findings = plan.call.definition.findings

    @functools.lru_cache(maxsize=None)
    def lost() -> list[bool]:
        keywords = [(k, v if isinstance(v, (bool, str)) else type(v)) for k, v in plan.call.keywords.items()]
        key = "lost", role, *keywords, *((t.dtype, t.shape.rank) for t in operands)
        if key not in findings and len(findings) >= _REMEMBERED:
            findings.clear()
        if key not in findings:
            findings[key] = _traced(derivative, operands)
        return findings[key]

    return lambda source: any(is_lost for operand, is_lost in zip(operands, lost()) if operand is source)


def _traced(derivative: Derivative, operands: list[Any]) -> list[bool]:
    def build() -> list[bool]:
        holders = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in operands]
        is_older = walks.mark()
        try:
            with missing_attributes_traced():
                found = in_graph(derivative(holders), holders, is_older)
        except Exception as error:
            found = _converted(error, holders, is_older)
        return [any(holder is tensor for tensor in found) for holder in holders]

    return graph_state.trace(build)[0]


def _converted(error: BaseException, operands: list[Any], is_older: Callable[[Any], bool]) -> list[Any]:
    """The operands behind the tensor whose value a trace has failed to get. Other failures show nothing."""
    cause = error.__cause__ or error
    if any(frame.f_code.co_name == "numpy_function" for frame, _ in traceback.walk_tb(cause.__traceback__)):
        return operands  # Old releases take a ufunc eagerly, but not in a trace.
    habit = array_habits.behind(cause)
    if habit is None or not habit.reads:
        return []
    return operands if habit.tensor is None else _sources([habit.tensor], operands, is_older)


def _sources(tensors: list[Any], operands: Sequence[Any], is_older: Callable[[Any], bool]) -> list[Any]:
    """The operands and older tensors on which `tensors` depend differentiably."""
    inputs = [x for op in _ops_behind(tensors, operands, is_older) for x in _differentiated_inputs(op, None)]
    given = {id(operand) for operand in operands}
    ends = [t for t in tensors + inputs if is_differentiable(t) and (id(t) in given or is_older(t.op))]
    return list({id(tensor): tensor for tensor in ends}.values())


def _ops_behind(
    tensors: Sequence[Any], operands: Sequence[Any], is_older: Callable[[Any], bool]
) -> Iterator[Any]:
    """The new ops that a gradient of `tensors` would pass."""
    pending, seen = list(tensors), {id(operand) for operand in operands}
    while pending:
        tensor = pending.pop()
        if id(tensor) not in seen and not is_eager(tensor) and is_differentiable(tensor):
            seen.add(id(tensor))
            if not is_older(tensor.op):
                yield tensor.op
                pending += _differentiated_inputs(tensor.op, tensor)


def _differentiated_inputs(op: Any, output: Any) -> list[Any]:
    if op.type in ("PreventGradient", "StopGradient", "ZerosLike", "OnesLike"):
        return []
    if op.type != "IdentityN":
        return list(op.inputs)
    if gradient_entries.gradient_name(op) is None:
        return list(op.inputs) if output is None else [op.inputs[output.value_index]]
    # A custom gradient: its first inputs are the raw outputs, which it bypasses.
    used = [y.value_index + 1 for y in op.outputs if y.consumers() or y is output]
    return list(op.inputs)[gradient_entries.link_outputs(op) or max(used, default=1) :]


def _is_opaque(op: Any) -> bool:
    """Whether an op is a callback without a gradient, or runs a function whose results come from one."""
    if op.type in callbacks.OP_TYPES:
        return gradient_entries.gradient_name(op) is None
    return any(in_graph(graph.outputs, graph.inputs, lambda _: False) for graph in walks.callees(op))
