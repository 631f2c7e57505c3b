"""The plan of a call: all that is known of it beside the values of its tensors. Like calls share one."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Hashable, Mapping, MutableMapping, Sequence

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._base.user_functions import defaults
from tfgrad2._op import arrays
from tfgrad2._op.definition import Definition
from tfgrad2._op.results import fresh
from tfgrad2._tf import graph_state
from tfgrad2._tf.tensors import FAST_PATH, is_eager, static_shape
from tfgrad2.errors import ContractError
from tfgrad2.op import Op
from tfgrad2.shapes import dims, rules
from tfgrad2.shapes.dims import Shape, Spec

#: How many plans an op keeps for eager code, and for each trace.
_KEPT = 64
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Plan:
    """One signature of an op. Under `in_axes=`, its shapes are those of one example.

    It is complete once `set_outputs` has been called: before NumPy code runs, or after a `tf_fn` has.

    Attributes:
        bound: A method's `self`, or nothing.
        keywords: Those that the caller gave. `kwargs` also has the defaults.
        inputs: The positional arguments, with a `Spec` for each tensor. `outputs` and `saved`, which is what
            a `tf_fn` forward saved, are alike.
        axes: `in_axes` for each input tensor, if the kernels loop over them.
        apply: `apply(in_axes, *args)` calls the op again, with the same keywords.
        compiled: Whether the forward was traced for XLA. Its backward is traced later, without that context.
        float_inputs: For each input tensor, whether it is floating or complex. `float_outputs` likewise.
        skipped: The indices of the input tensors whose gradient is not wanted; see `skipping`.
        kernels: Those made so far, by role.
    """

    def __init__(
        self,
        definition: Definition,
        bound: tuple[Any, ...],
        keywords: Mapping[str, Any],
        inputs: tuple[Any, ...],
        axes: tuple[int | None, ...] | None = None,
        apply: Any = None,
    ) -> None:
        self.definition, self.name = definition, definition.name
        self.bound, self.keywords, self.inputs, self.axes, self.apply = bound, keywords, inputs, axes, apply
        self.kwargs = {**defaults(definition.signature, len(bound) + len(inputs)), **keywords}
        self.compiled = graph_state.in_xla()
        self.float_inputs = _are_floats(inputs)
        self.needs_gradient = structure.unflatten(inputs, self.float_inputs)
        self.skipped: tuple[int, ...] = ()
        self.kernels: dict[str, Any] = {}
        self._skipping: dict[tuple[int, ...], Plan] = {}

    def set_outputs(self, outputs: Any, saved: Any = None) -> None:
        self.outputs, self.saved = outputs, saved
        self.float_outputs = _are_floats(outputs)
        self.is_differentiable = any(self.float_inputs) and any(self.float_outputs)
        self.build_outputs = structure.builder(outputs)

    def copy(self) -> Plan:
        """This plan without its kernels. A kernel holds such a copy, since a cycle would be freed late."""
        plan = Plan.__new__(Plan)
        vars(plan).update(vars(self), kernels={}, _skipping={})
        return plan

    def skipping(self, skipped: tuple[int, ...]) -> Plan:
        """This plan for a backward pass that wants no gradient for the input tensors at these indices."""
        if skipped not in self._skipping:
            plan = self.copy()
            needs = [is_float and index not in skipped for index, is_float in enumerate(self.float_inputs)]
            plan.skipped, plan.needs_gradient = skipped, structure.unflatten(self.inputs, needs)
            self._skipping[skipped] = plan
        return self._skipping[skipped]

    def make_op(self, inputs: Any, outputs: Any, saved: Any, forward: Callable[..., Any]) -> Op:
        """The first argument of `grad` or `jvp`."""
        op = Op.__new__(Op)  # The constructor of a frozen dataclass takes four times as long.
        fields = {
            "inputs": inputs,
            "outputs": outputs,
            "kwargs": fresh(self.kwargs) if self.kwargs else {},
            "saved": saved,
            "name": self.name,
            "instance": self.bound[0] if self.bound else None,
            "forward": forward,
            "needs_gradient": self.needs_gradient,
        }
        object.__setattr__(op, "__dict__", fields)
        return op

    def output_tuple(self, outputs: Any) -> tuple[Any, ...]:
        """Something in the structure of the outputs, with one entry per output."""
        return tuple(outputs) if isinstance(self.outputs, (tuple, list)) else (outputs,)

    def result_specs(self, role: str) -> tuple[Any, ...]:
        """The `Spec`s that the result of "grad" or "jvp" is shaped like."""
        return self.inputs if role == "grad" else self.output_tuple(self.outputs)

    def seed_specs(self, role: str) -> tuple[Any, ...]:
        """The `Spec`s that the `dys` of "grad", or the tangents of "jvp", are shaped like."""
        return self.result_specs("jvp" if role == "grad" else "grad")

    def fill_saved(self, values: Sequence[Any]) -> Any:
        """What a `tf_fn` forward saved, with `values` in the places of its tensors."""
        leaves = structure.flatten(self.saved)
        mask = [isinstance(leaf, Spec) for leaf in leaves]
        filled = structure.combine(mask, values, structure.partition(leaves, mask)[1])
        return structure.unflatten(self.saved, filled)

    def declared_outputs(self, shapes: Sequence[Shape] | None = None) -> Any:
        """The outputs as `shape=` and `dtype=` declare them, for this plan's input shapes or for others."""
        inputs = self.inputs if shapes is None else structure.unflatten(self.inputs, map(Spec, shapes))
        rule = self.definition.shape
        try:
            specs = Spec(None) if rule is None else rule.infer(inputs, self.kwargs, self.bound)
            dtypes = self.definition.dtypes
            if callable(dtypes):
                dtypes = rules.parse_dtypes(dtypes(*(spec.dtype for spec in structure.flatten(self.inputs))))
            return rules.with_dtypes(specs, dtypes)
        except ContractError as error:
            given = dims.show_all([spec.shape for spec in structure.flatten(inputs)])
            raise ContractError(
                f"{self.name}: {error}. The inputs have the shapes {given or 'of no tensor'}; "
                "shape= says how the outputs follow from them."
            ) from error.__cause__

    def check_shared_dimensions(self, shapes: Sequence[Shape]) -> None:
        """Check that a dimension which `shape=` names in several outputs has one size."""
        try:
            if self.definition.shape is not None:
                self.definition.shape.check_results(shapes)
        except ContractError as error:
            raise ContractError(f"{self.name}: {error}. Fix fwd or shape=.") from None

    def core_ranks(self) -> Sequence[int] | None:
        """How the inputs broadcast; see `ShapeRule.core_ranks`."""
        shapes = [spec.shape for spec in structure.flatten(self.inputs)]
        if self.definition.shape is not None:
            return self.definition.shape.core_ranks(len(shapes))
        try:  # Nothing is declared, so assume broadcasting if an output has the broadcast shape.
            whole = dims.broadcast(shapes)
        except ContractError:
            return None
        has_it = any(dims.compatible(spec.shape, whole) for spec in structure.flatten(self.outputs))
        return (0,) * len(shapes) if has_it else None

    def variable_error(self, variables: Sequence[Any]) -> ContractError:
        return ContractError(
            f"{self.name}: fwd reads the trainable variable {variables[0].name!r} itself, so it would get no "
            "gradient. The op needs it among its positional arguments, and fwd must use the value that it "
            "receives. A layer reads its own weights, even if they are passed too: call "
            "layer.stateless_call(weights, [], x) in Keras 3, or write out the layer's arithmetic. If the "
            "variable needs no gradient, create it with trainable=False."
        )

    def closure_error(self) -> ContractError:
        return ContractError(
            f"{self.name}: fwd closes over a tensor that a tape watches, which would lose its gradient. "
            "Pass it as a positional argument; or, if it is a constant, close over tf.stop_gradient of it."
        )

    def explain_setting_by_position(self, error: Exception) -> None:
        """Raise a clearer error if `grad` or `jvp` has failed on a setting that was passed by position."""
        signature = self.definition.signature
        parameters = list(signature.parameters.values()) if signature else []
        for parameter in parameters[len(self.bound) : len(self.bound) + len(self.inputs)]:
            if isinstance(error, KeyError):
                is_cause = str(error) == repr(parameter.name) and parameter.name not in self.kwargs
            else:
                is_miscount = any(text in str(error) for text in ("too many values", "per positional"))
                is_cause = is_miscount and parameter.default is not parameter.empty
            if is_cause:
                raise ContractError(
                    f"{self.name}: {parameter.name} was passed by position, so it is a tensor in op.inputs, "
                    f"and is not in op.kwargs. If it is a setting, pass it by keyword: {parameter.name}=... "
                    f"({type(error).__name__}: {error})"
                ) from error

    def seed_error(self, role: str, got: Any, expected: Any) -> ContractError:
        what = "output_gradients" if role == "grad" else "tangents"
        return ContractError(f"{self.name}: {role} was sent shape {got} for {expected}. Check the {what}.")

    def result_error(self, role: str, index: int, problem: str) -> ContractError:
        """The error for leaf `index` of what "fwd", "grad" or "jvp" returned."""
        if role == "grad":
            paths = input_labels(self.inputs)
        else:
            prefix = "the output" if structure.is_leaf(self.outputs) else "output"
            paths = list(structure.paths(self.outputs, prefix))
        subject = {"fwd": "{}", "grad": "the gradient for {}", "jvp": "the tangent of {}"}[role]
        return ContractError(f"{self.name}: {subject.format(paths[index])} {problem}")

    def shape_error(self, role: str, index: int, got: Any, expected: Any) -> ContractError:
        if role == "fwd":
            problem = f"has shape {got}, but is declared as {expected}. Fix fwd, or pass the right shape=."
            if type(self.definition.shape) is rules.Broadcast:
                problem += " The default is the broadcast shape of the inputs."
        else:
            problem = f"has shape {got}, but must have shape {expected}. Fix {role}."
        if role == "grad":
            problem += " It is only summed along axes where shape= broadcasts that input."
        return self.result_error(role, index, problem)

    def dtype_error(self, role: str, index: int, problem: str, is_complex: bool) -> ContractError:
        fix = f"Fix {role}{'; a real value needs np.real' if is_complex else ''}."
        if role == "fwd":
            fix = "Fix fwd, or pass the right dtype=. The default is the dtype of the inputs."
        return self.result_error(role, index, f"{problem}. {fix}")


def _are_floats(specs: Any) -> list[bool]:
    return [s.dtype is not None and arrays.is_differentiable(s.dtype) for s in structure.flatten(specs)]


def input_labels(args: tuple[Any, ...]) -> list[str]:
    """How a message names each input tensor."""
    leaf = structure.is_input_leaf
    return [path for i, arg in enumerate(args) for path in structure.paths(arg, f"input {i}", leaf)]


class PlanCache:
    """An op's latest plans, for calls on bare tensors and scalar keywords: eager ones, and each trace's."""

    def __init__(self) -> None:
        self._eager: dict[Hashable, Plan] = {}
        self._traced: MutableMapping[Any, dict[Hashable, Plan]] = weakref.WeakKeyDictionary()

    def find(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Plan | None:
        if tf.executing_eagerly():
            return self._eager.get(_key(_eager_layouts(args), keywords)) if self._eager else None
        plans = self._traced.get(graph_state.current())
        return plans.get(_key(_traced_layouts(args), keywords)) if plans else None

    def keep(self, args: Sequence[Any], plan: Plan) -> None:
        eager, shape = tf.executing_eagerly(), plan.definition.shape
        key = _key(_eager_layouts(args) if eager else _traced_layouts(args), plan.keywords)
        if key is not None and shape is not None and shape.is_pure and not plan.bound:
            plans = self._eager if eager else self._traced.setdefault(graph_state.current(), {})
            if len(plans) >= _KEPT:
                plans.clear()
            plans[key] = plan


def _key(layouts: list[Hashable] | None, keywords: Mapping[str, Any]) -> Hashable | None:
    if layouts is None:
        return None
    for name, value in keywords.items():
        if type(value) not in _SCALARS:
            return None
        layouts.append((name, repr(value)))  # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    return tuple(layouts)


def _eager_layouts(args: Sequence[Any]) -> list[Hashable] | None:
    api = FAST_PATH.api
    if api is None:
        return None
    layouts = []
    for arg in args:
        if type(arg) is not api.kind:
            return None
        layouts.append(api.layout(arg))
    return layouts


def _traced_layouts(args: Sequence[Any]) -> list[Hashable] | None:
    """Only for a function's own tensors. Those of a plain graph may be Keras inputs, or have a ref dtype."""
    graph = graph_state.current()
    are_own = all(isinstance(arg, tf.Tensor) and not is_eager(arg) and arg.graph is graph for arg in args)
    return (
        [(arg.dtype, static_shape(arg)) for arg in args]
        if are_own and graph_state.is_function(graph)
        else None
    )
