"""All that is static about one call of an op, and the errors that name its parts."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from tfgrad2._base import structure
from tfgrad2._op import arrays
from tfgrad2._op.definition import Definition
from tfgrad2.errors import ContractError
from tfgrad2.shapes import dims, rules
from tfgrad2.shapes.dims import Shape, Spec
from tfgrad2.shapes.rules import Broadcast


@dataclass(frozen=True, eq=False)
class Call:
    """One call, without its values. Under `in_axes=` it describes one example.

    Attributes:
        bound: A method's `self`, or nothing.
        keywords: Those that the caller gave.
        inputs: The positional arguments, with a `Spec` for each tensor.
        outputs: The outputs likewise; None until they are known.
        saved: What a `tf_fn` forward saved, with a `Spec` for each tensor.
    """

    definition: Definition
    bound: tuple[Any, ...]
    keywords: Mapping[str, Any]
    inputs: tuple[Any, ...]
    outputs: Any = None
    saved: Any = None
    skipped: tuple[int, ...] = ()

    def needs_gradient(self) -> tuple[Any, ...]:
        specs = enumerate(structure.flatten(self.inputs))
        needs = [arrays.is_differentiable(spec.dtype) and index not in self.skipped for index, spec in specs]
        return structure.unflatten(self.inputs, needs)

    @property
    def name(self) -> str:
        return self.definition.name

    def with_inputs(self, inputs: tuple[Any, ...]) -> Call:
        return Call(self.definition, self.bound, self.keywords, inputs)

    def with_outputs(self, outputs: Any, saved: Any = None) -> Call:
        return Call(self.definition, self.bound, self.keywords, self.inputs, outputs, saved)

    def all_keywords(self) -> dict[str, Any]:
        """The keywords, and the defaults of the parameters that no argument fills."""
        return {**defaults(self.definition.signature, len(self.bound) + len(self.inputs)), **self.keywords}

    def output_tuple(self, outputs: Any) -> tuple[Any, ...]:
        """Something in the structure of the outputs, with one entry per output."""
        return tuple(outputs) if isinstance(self.outputs, (tuple, list)) else (outputs,)

    def declare(self, shapes: Sequence[Shape] | None = None) -> Any:
        """The outputs as `shape=` and `dtype=` declare them, for this call's input shapes or for others."""
        inputs = self.inputs if shapes is None else structure.unflatten(self.inputs, map(Spec, shapes))
        rule = self.definition.rule
        try:
            specs = Spec(None) if rule is None else rule.infer(inputs, self.all_keywords(), self.bound)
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

    def check_results(self, shapes: Sequence[Shape]) -> None:
        """Check what ties the outputs' dimensions to each other."""
        try:
            if self.definition.rule is not None:
                self.definition.rule.check_results(shapes)
        except ContractError as error:
            raise ContractError(f"{self.name}: {error}. Fix fwd or shape=.") from None

    def core_ranks(self) -> Sequence[int] | None:
        """How the inputs broadcast; see `ShapeRule.core_ranks`."""
        shapes = [spec.shape for spec in structure.flatten(self.inputs)]
        if self.definition.rule is not None:
            return self.definition.rule.core_ranks(len(shapes))
        try:  # Nothing is declared, so assume broadcasting if an output has the broadcast shape.
            whole = dims.broadcast(shapes)
        except ContractError:
            return None
        has_it = any(dims.compatible(spec.shape, whole) for spec in structure.flatten(self.outputs))
        return (0,) * len(shapes) if has_it else None

    def owed(self, role: str) -> tuple[Any, ...]:
        """The `Spec`s that the result of "grad" or "jvp" is shaped like."""
        return self.inputs if role == "grad" else self.output_tuple(self.outputs)

    def seeds(self, role: str) -> tuple[Any, ...]:
        """The `Spec`s that the arguments of "grad" or "jvp", after `op`, are shaped like."""
        return self.owed("jvp" if role == "grad" else "grad")

    def fill_saved(self, values: Sequence[Any]) -> Any:
        """What a `tf_fn` forward saved, with `values` in the places of its tensors."""
        leaves = structure.flatten(self.saved)
        mask = [isinstance(leaf, Spec) for leaf in leaves]
        filled = structure.combine(mask, values, structure.partition(leaves, mask)[1])
        return structure.unflatten(self.saved, filled)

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
            if type(self.definition.rule) is Broadcast:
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


def input_labels(args: tuple[Any, ...]) -> list[str]:
    """How a message names each input tensor."""
    leaf = structure.is_input_leaf
    return [path for i, arg in enumerate(args) for path in structure.paths(arg, f"input {i}", leaf)]


def defaults(signature: inspect.Signature | None, positional: int) -> dict[str, Any]:
    """The defaults that stay in force after `positional` arguments."""
    if signature is None:
        return {}
    return {
        p.name: p.default
        for index, p in enumerate(signature.parameters.values())
        if p.default is not p.empty and (index >= positional or p.kind is p.KEYWORD_ONLY)
    }
