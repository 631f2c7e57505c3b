"""Override ops under a tape, by recording each matching op a second time: a tape uses the later record."""

from __future__ import annotations

import contextvars
from dataclasses import dataclass
from typing import Any, Collection, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._tf import tape
from tfgrad2._tf.version import VERSION
from tfgrad2.errors import UnsupportedError
from tfgrad2.overrides._tf import logits, matching, op_tables, origin, tags
from tfgrad2.overrides._tf.patches import HookedCall, PrivateModule, hook
from tfgrad2.overrides._tf.state import Gradient, Override, Rules, current

context = PrivateModule("eager.context", "context")
ops = PrivateModule("framework.ops", "EagerTensor")

#: For each running layer that has a rule, an object that wants to `meet` the inputs of every op.
watchers: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("tfgrad2.watchers", default=())

_ATTRIBUTE_TYPES: dict[str, Any] = {
    "bool": bool,
    "float": lambda value: float(np.float32(value)),
    "int": int,
    "shape": lambda value: tf.TensorShape(value).as_proto(),
    "string": tf.compat.as_bytes,
    "type": tf.as_dtype,
}


@dataclass(frozen=True, eq=False)
class EagerOp:
    """An op that ran eagerly, as gradient functions expect to see a graph's.

    `attrs` alternates names and values, as TensorFlow passes them. `callback` is the forward function of a
    `PyFunc` or a `Defun`, which `tfgrad2 compare` checks.
    """

    type: str
    name: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    attrs: Sequence[Any] = ()
    callback: Any = None
    skip_input_indices = ()

    def get_attr(self, name: str) -> Any:
        definition = next((attr for attr in op_tables.op_def(self.type).attr if attr.name == name), None)
        if definition is None:
            raise ValueError(f"Operation {self.name!r} has no attr named {name!r}.")
        is_list = definition.type.startswith("list(")
        kind = definition.type[5:-1] if is_list else definition.type
        value = dict(zip(self.attrs[::2], self.attrs[1::2])).get(name)
        if value is None and definition.HasField("default_value"):
            default = definition.default_value.list if is_list else definition.default_value
            value = getattr(default, kind if kind in ("type", "shape", "tensor", "func") else kind[0])
        convert = _ATTRIBUTE_TYPES.get(kind, lambda value: value)
        return [convert(item) for item in value] if is_list else convert(value)  # type: ignore[union-attr]

    def _get_control_flow_context(self) -> None:
        return None


def record(op: Any, gradient: Gradient, outputs: Sequence[Any] | None = None) -> None:
    """Tell the open tapes to differentiate `op`, or the stand-ins for its outputs, with `gradient`."""
    outputs = list(op.outputs if outputs is None else outputs)
    refuse_forward_mode(outputs, [op.type])
    tape.record_operation("Override", outputs, list(op.inputs), lambda *dys: gradient(op, *dys))


def may_depend_on(tensors: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Whether an eager tensor of floats was made after one of `inputs`. Their ids count up."""
    first = min(
        (x._id for x in inputs if isinstance(x, ops.EagerTensor) and x.dtype.is_floating), default=None
    )
    return first is not None and any(t.dtype.is_floating and t._id >= first for t in tensors)


def refuse_forward_mode(results: Any, op_types: Collection[str]) -> None:
    """An accumulator keeps the tangent of an op's first record, so it would ignore the rule."""
    if op_types and tape.have_tangents([t for t in tf.nest.flatten(results) if isinstance(t, tf.Tensor)]):
        raise UnsupportedError(
            f"override_gradients cannot apply its rule for {', '.join(sorted(op_types))} in forward mode. "
            "Use a tape, or replace the op with tfgrad2.with_gradient(..., jvp=...)."
        )


def callbacks() -> list[Any]:
    """The list of functions that TensorFlow calls after each op of this thread."""
    ctx = context.context()
    return ctx.op_callbacks if hasattr(ctx, "op_callbacks") else ctx.post_execution_callbacks


def after_op(
    op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
) -> Any:
    """The entry in `callbacks()`, which serves ops on the eager fast path."""
    if graph is not None:  # The result replaces the op's outputs, which have to stay a list.
        return None if outputs is None else list(outputs)
    if watchers.get() and inputs and outputs:
        is_new = [watcher.meet(inputs, tf.compat.as_str(op_type)) for watcher in watchers.get()]
        if any(is_new) and isinstance(op_type, str):  # A watcher's tape has missed the first record.
            op = EagerOp(op_type, op_type, tuple(inputs), tuple(outputs), attrs or ())
            record(op, _own_gradients)
    rules = current()
    if rules is not None and isinstance(op_type, str):  # The slow path, with bytes, records later.
        _ran(rules, op_type, op_name, inputs, outputs, attrs)
    return None


def _own_gradients(op: EagerOp, *dys: Any) -> list[Any]:
    gradients = op_tables.own_gradient(op, *dys)
    return list(gradients) if isinstance(gradients, (list, tuple)) else [gradients]


def _match(rules: Rules, op_type: str, inputs: Any, outputs: Any) -> Override | None:
    if origin.is_inserted(op_type):
        return None
    rule = matching.match(rules, op_type, inputs or (), outputs or ())
    if rule is not None and op_type in logits.OP_TYPES:
        logits.patch_losses()
    return rule


def _ran(rules: Rules, op_type: str, name: str | None, inputs: Any, outputs: Any, attrs: Any) -> None:
    rule = _match(rules, op_type, inputs, outputs)
    if rule is not None and inputs and outputs and tape.could_possibly_record():
        record(EagerOp(op_type, name or op_type, tuple(inputs), tuple(outputs), attrs or ()), rule)


@hook("eager.execute:record_gradient")
def _record_gradient(rules: Rules, call: HookedCall) -> None:
    """Serves the eager slow path, and tapes inside a graph."""
    call.proceed()
    op_type, inputs, attrs, outputs = call.args[:4]
    if not outputs or isinstance(outputs[0], ops.EagerTensor):
        _ran(rules, op_type, None, inputs, outputs, attrs)
    elif op_type in rules.gradients:
        op = _producer(outputs, op_type)
        gradient = None if op is None else tags.gradient_of(op)
        if gradient is not None:
            record(op, gradient, outputs)


def _producer(outputs: Sequence[Any], op_type: str) -> Any:
    """The op of some graph tensors. `enable_check_numerics` and the debugger put ops of theirs after it."""
    op = outputs[0].op
    while op.type != op_type and op.inputs:
        op = op.inputs[0].op
    return op if op.type == op_type else None


@hook("eager.execute:execute")
def _execute(rules: Rules, call: HookedCall) -> Any:
    """Without a tape the slow path records nothing, but its op still counts as matched."""
    outputs = call.proceed()
    _match(rules, tf.compat.as_str(call.args[0]), call.argument(2, "inputs"), outputs)
    return outputs


def stand_in(rules: Rules, op_type: str) -> Override | None:
    """The rule for eager code that stands in for an op of this type, which then counts as matched."""
    rules.note(op_type, op_type in rules.gradients)
    rule = rules.gradients.get(op_type)
    return rule and rule.in_layer(rules.layer)


@hook("ops.script_ops:py_func_common")
def _py_func(rules: Rules, call: HookedCall) -> Any:
    """Eagerly, `tf.numpy_function` and `tf.compat.v1.py_func` just call the function and run no op."""
    if not tf.executing_eagerly():
        return call.proceed()
    op_type = "PyFuncStateless" if call.argument(3, "stateful") is False else "PyFunc"
    gradient = stand_in(rules, op_type)
    if gradient is None or not tape.could_possibly_record():
        return call.proceed_under(None)
    inputs = tuple(tf.convert_to_tensor(x) for x in call.argument(1, "inp"))
    result = call.with_argument(1, "inp", inputs).proceed_under(None)
    outputs = tuple(t for t in tf.nest.flatten(result) if t is not None)
    declared = call.argument(2, "Tout")
    dtypes = [tf.as_dtype(dtype) for dtype in tf.nest.flatten(declared)]
    if dtypes != [t.dtype for t in outputs] or (isinstance(declared, (list, tuple)) and len(dtypes) == 1):
        raise UnsupportedError(
            f"Eager tf.numpy_function ignores Tout={declared!r} and unwraps a list of one result, so this "
            f"call differs from the {op_type} op that the rule is for. Use tfgrad2.compat.py_func."
        )
    attrs = ("Tin", [x.dtype for x in inputs], "Tout", dtypes, "token", "")
    name = call.argument(4, "name") or op_type
    record(EagerOp(op_type, name, inputs, outputs, attrs, call.argument(0, "func")), gradient)
    return result


if VERSION == (2, 0):

    @hook("framework.ops:convert_to_tensor")
    def _run_identity(rules: Rules, call: HookedCall) -> Any:
        """On 2.0, eager `tf.identity` converts its argument and returns that, without running an op."""
        tensor = call.proceed()
        is_identity = call.caller.f_code.co_name == "identity" and call.calling_module.endswith(".array_ops")
        if is_identity and "Identity" in rules.gradients and tensor.dtype != tf.resource:
            return tf.raw_ops.Identity(input=tensor)
        return tensor
