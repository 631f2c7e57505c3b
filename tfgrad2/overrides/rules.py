"""Run a rule, and check what it returns."""

from __future__ import annotations

import contextvars
import dataclasses
import difflib
from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf
from typing_extensions import Protocol

from tfgrad2._base import observers, structure
from tfgrad2._op import transpose
from tfgrad2._tf import graph_state, purpose, tape, vectorize
from tfgrad2._tf.tensors import dense, is_differentiable, is_eager
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.overrides._tf import op_tables
from tfgrad2.overrides._tf.eager import may_depend_on
from tfgrad2.overrides._tf.state import Gradient, using, warn
from tfgrad2.overrides.overridden_op import OverriddenOp, as_list
from tfgrad2.overrides.snapshot import Snapshot
from tfgrad2.routes import refusal

_MOST_DIMENSIONS = 32

#: Whether the code that runs now is a rule.
in_rule = contextvars.ContextVar("in_rule", default=False)


class RuleFunction(Protocol):
    """`rule(op, *dys)`, for type checkers. It takes a `dy` for each output of its op."""

    def __call__(self, __op: Any, __dy: Any, *args: Any, **kwargs: Any) -> Any: ...


class AsRegistered:
    """Treat a returned None as no gradient, as `tf.RegisterGradient` does."""

    def __init__(self, function: Gradient) -> None:
        self._function = function
        # Rules with the same two parts are equal, and share traces.
        self.__self__ = getattr(function, "__self__", None)
        self.__func__ = getattr(function, "__func__", function)
        self.__name__ = getattr(function, "__name__", repr(function))

    def __call__(self, op: Any, *dys: Any) -> Any:
        gradients = self._function(op, *dys)
        return [None] if gradients is None else gradients


class Forwarder:
    """An entry of TensorFlow's gradient registry, for a name that may be registered again."""

    def __init__(self, latest: Callable[[], Any]) -> None:
        self.latest = latest

    def __call__(self, op: Any, *dys: Any) -> Any:
        return self.latest()(op, *dys)


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A user's function or gradient name, as the gradient function of a graph op or an `EagerOp`.

    Attributes:
        rule: The function, or a name that is looked up when the gradient is taken.
        name: The name under which a TF1 graph stores it.
        tolerant: Whether it comes from `compat`.
        layer: The `op.layer` of the op that it serves.
    """

    rule: RuleFunction | str
    name: str | None = None
    tolerant: bool = False
    layer: str | None = None

    def bound(self, tolerant: bool) -> Rule:
        """The rule for a scope that opens now, which a later registration of its name does not change."""
        if not isinstance(self.rule, str):
            return Rule(self.rule, None, tolerant)
        entry = op_tables.find_gradient(self.rule) if tolerant else resolve(self.rule)
        return Rule(
            AsRegistered(entry.latest()) if isinstance(entry, Forwarder) else self.rule, self.rule, tolerant
        )

    def in_layer(self, layer: str | None) -> Rule:
        return self if layer is None else Rule(self.rule, self.name, self.tolerant, layer)

    def __call__(self, op: Any, *dys: Any) -> list[Any]:
        with using(None):
            if _will_transpose(op):
                return _checked_for_forward_mode(self._run, op, dys)
            if observers.of_rules is not None:
                return observers.of_rules(self, op, dys, lambda: self._run(op, *dys))
            return self._run(op, *dys)

    def _run(self, op: Any, *dys: Any) -> list[Any]:
        view = OverriddenOp(op, self.layer)
        function = resolve(self.rule) if isinstance(self.rule, str) else self.rule
        cotangents = list(map(_cotangent, dys, view.outputs))
        token = in_rule.set(True)
        try:
            result = self._call(function, view, op, cotangents)
        except Exception as error:
            _add_context(
                error, f"This happened in the rule {self._label!r} for {view.type}{_in_layer(view)}."
            )
            raise
        finally:
            in_rule.reset(token)
        if result is None and not isinstance(self.rule, str):
            raise self._error(view, "returned None. Is `return` missing? For no gradient, return [None]")
        gradients = as_list(result)
        if len(gradients) != len(view.inputs):
            raise self._error(
                view,
                f"must return one gradient per input, {len(view.inputs)}, but returned {len(gradients)}",
            )
        return [self._checked(view, index, gradient) for index, gradient in enumerate(gradients)]

    def _call(self, function: RuleFunction, view: OverriddenOp, op: Any, dys: list[Any]) -> Any:
        try:
            return function(view, *dys)
        except RuntimeError as error:
            if not (tf.executing_eagerly() and op_tables.is_refusal_of_tf_gradients(error)):
                raise
        return self._traced(function, op, dys)

    def _traced(self, function: RuleFunction, op: Any, dys: list[Any]) -> list[Any]:
        """Run a rule that calls `tf.gradients` for an eager op. That needs a graph, so trace the rule."""

        def call(inputs: list[Any], outputs: list[Any], dys: list[Any]) -> list[Any]:
            twin = dataclasses.replace(op, inputs=inputs, outputs=outputs)
            return [_dense(gradient) for gradient in as_list(function(OverriddenOp(twin, self.layer), *dys))]

        arguments = [tf.convert_to_tensor(x) for x in op.inputs], list(op.outputs), dys
        concrete = tf.function(call, autograph=False).get_concrete_function(*arguments)
        gradients = concrete(*[t for t in tf.nest.flatten(arguments) if t is not None])
        if all(gradient is None for gradient in gradients):
            raise UnsupportedError(
                f"The rule {self._label!r} for {op.type} got no gradient from tf.gradients. Under an eager "
                "tape, that only sees what the rule itself computes from op.inputs, op.outputs and dy."
            )
        if may_depend_on(concrete.graph.external_captures, op.inputs):
            warn(
                f"The rule {self._label!r} for {op.type} calls tf.gradients and reads another tensor of the "
                "forward pass, which under an eager tape is a constant to it. Compute that tensor in the "
                "rule, from op.inputs."
            )
        return gradients

    def _checked(self, op: OverriddenOp, index: int, gradient: Any) -> Any:
        """Check one gradient. Tapes check nothing, and would pass a wrong shape on to be broadcast."""
        x = op.inputs[index]
        if gradient is None:
            return None
        if not (is_differentiable(x) or _is_opaque(x)):
            if not (self.tolerant or self.name) and _is_meant(gradient):
                warn(
                    f"The rule {self._label!r} for {op.type} returned a gradient for input {index}, a "
                    f"tensor of {x.dtype.name}, which takes none. Return None there, or wrap the steps from "
                    "float to float in tfgrad2.with_gradient."
                )
            return None
        if isinstance(gradient, tf.IndexedSlices):
            return self._checked_slices(op, index, gradient)
        if _is_opaque(x):
            return _own_tensor(gradient, op)
        if x.shape.num_elements() == 0:  # A stand-in for no input, for which FusedBatchNorm returns a scalar.
            return tf.zeros_like(x)
        dtype = x.dtype.base_dtype
        if not isinstance(gradient, tf.Tensor):
            gradient = tf.convert_to_tensor(gradient, dtype_hint=dtype)
        if not gradient.shape.is_compatible_with(x.shape):
            raise self._error(op, f"returned shape {gradient.shape} for input {index}, of shape {x.shape}")
        if gradient.dtype.is_complex and not x.dtype.is_complex:
            raise self._error(op, f"returned a complex gradient for input {index}, which is real")
        is_known = gradient.shape.is_fully_defined() and x.shape.is_fully_defined()
        if not is_known and (not self.tolerant or op_tables.eager_is_enabled()):  # A TF1 graph broadcasts.
            problem = self._error(op, f"returned another shape for input {index} than that input has")
            gradient = _checked_at_run_time(gradient, x, f"ContractError: {problem}")
        return _own_tensor(gradient, op) if gradient.dtype == dtype else tf.cast(gradient, dtype)

    def _checked_slices(self, op: OverriddenOp, index: int, slices: Any) -> Any:
        x, values = op.inputs[index], tf.convert_to_tensor(slices.values)
        indices, shape = tf.convert_to_tensor(slices.indices), slices.dense_shape
        if not _is_opaque(x):
            if not values.shape.is_compatible_with(indices.shape.concatenate(x.shape[1:])):
                raise self._error(
                    op,
                    f"returned slices of shape {values.shape} at indices of shape {indices.shape} for input "
                    f"{index}, of shape {x.shape}",
                )
            values, shape = tf.cast(values, x.dtype.base_dtype), tf.shape(x) if shape is None else shape
        parts = [None if part is None else tf.identity(part) for part in (values, indices, shape)]
        return tf.IndexedSlices(*parts)

    @property
    def _label(self) -> Any:
        return getattr(self.rule, "__name__", self.rule)

    def _error(self, op: OverriddenOp, problem: str) -> ContractError:
        return ContractError(f"The rule {self._label!r} for {op.type} {problem}{_in_layer(op)}.")

    def snapshot(self) -> Snapshot:
        """The rule's code, and the values that it can read now."""
        function = self.rule._function if isinstance(self.rule, AsRegistered) else self.rule
        return Snapshot((function, function is self.rule, self.name, self.tolerant))

    # Equal rules share traces. A bound method is a new object at each access, so compare its parts.
    def _identity(self) -> object:
        if isinstance(self.rule, str):
            return self.rule, self.tolerant
        owner, function = getattr(self.rule, "__self__", None), getattr(self.rule, "__func__", self.rule)
        return id(owner), id(function), self.name, self.tolerant

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


def resolve(name: str) -> Gradient:
    """The gradient function that `tf.RegisterGradient` or a built-in op has under `name`."""
    gradient = op_tables.find_gradient(name)
    if gradient is None:
        raise ContractError(
            f"No gradient is registered under the name {name!r}.{suggest(name, op_tables.gradient_names())} "
            "Register it with tf.RegisterGradient, or pass the function itself."
        )
    return gradient


def suggest(name: str, known: Iterable[str]) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = [repr(by_lower_case[match]) for match in difflib.get_close_matches(name.lower(), by_lower_case)]
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def _in_layer(op: OverriddenOp) -> str:
    return "" if op.layer is None else f" (in layer {op.layer!r})"


def _add_context(error: Any, context: str) -> None:
    """Add a sentence to an exception's message where it has a plain one. AutoGraph and Keras drop notes."""
    if isinstance(error, tf.errors.OpError):
        op_tables.set_message(error, f"{error.message}\n{context}")
    elif not error.args or error.args == (str(error),):
        error.args = ("\n".join([*error.args, context]),)
    if context not in str(error):
        if hasattr(error, "add_note"):
            error.add_note(context)
        else:  # Before Python 3.11.
            error.args = (*error.args, context)


def _is_opaque(tensor: Any) -> bool:
    return tensor.dtype in (tf.resource, tf.variant)


def _dense(gradient: Any) -> Any:
    return None if gradient is None else tf.convert_to_tensor(gradient)


def _is_meant(gradient: Any) -> bool:
    """Whether a gradient for a discrete input is more than a filler such as 0 or `tf.zeros_like(x)`."""
    if not (isinstance(gradient, tf.Tensor) and is_differentiable(gradient)):
        return False
    value = tf.get_static_value(gradient)
    return gradient.op.type not in ("ZerosLike", "Fill") if value is None else bool(value.any())


def _own_tensor(gradient: Any, op: OverriddenOp) -> Any:
    """A tape over a function crashes on a gradient that is a bare tensor of the forward pass."""
    return tf.identity(gradient) if any(gradient is tensor for tensor in op.inputs + op.outputs) else gradient


def _checked_at_run_time(gradient: Any, x: Any, message: str) -> Any:
    found, expected = tf.shape(gradient), tf.shape(x)
    if vectorize.in_pattern():  # Up to 2.0, a function would run the assertion of this pattern too, and fail.
        return tf.reshape(gradient, expected)
    shapes = [found, expected]
    if gradient.shape.rank is None or x.shape.rank is None:
        shapes = [tf.concat([shape, [-1] * _MOST_DIMENSIONS], 0)[:_MOST_DIMENSIONS] for shape in shapes]
    is_right = tf.reduce_all(tf.equal(*shapes))
    check = tf.raw_ops.Assert(condition=is_right, data=[message, found, expected], summarize=_MOST_DIMENSIONS)
    with tf.control_dependencies([check]):
        return tf.reshape(gradient, expected)  # XLA drops the assertion, but refuses this.


def _cotangent(dy: Any, y: Any) -> Any:
    """The same in every mode: dense, zeros for an unused output, None for a discrete one."""
    if _is_opaque(y):
        return dy
    if not is_differentiable(y):
        return None
    return tf.zeros_like(y) if dy is None else tf.convert_to_tensor(dy)


def _will_transpose(op: Any) -> bool:
    """Whether this is the backward pass of a function, built for an accumulator.

    A scope refuses the accumulators that it sees. One around a function that holds the scope comes later.
    """
    if tf.executing_eagerly() or not op.outputs or is_eager(op.outputs[0]):
        return False
    return (
        op.outputs[0].graph is not graph_state.current() and purpose.of_function() is purpose.Purpose.FORWARD
    )


def _checked_for_forward_mode(rule: Callable[..., list[Any]], op: Any, dys: Sequence[Any]) -> list[Any]:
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
