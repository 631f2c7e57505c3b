"""Matching what user code returns with the structure that it must have. It imports no TensorFlow."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, Mapping

import numpy as np

from tfgrad2._base import pickles, structure
from tfgrad2._base.user_functions import portable
from tfgrad2._op import arrays
from tfgrad2.errors import ContractError


class _Mismatch(Exception):
    pass


def split_saved(result: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise ContractError(
            f"{name}: with saves=True, fwd must return the pair (outputs, saved), "
            f"but it returned {structure.describe(result)}."
        )
    return result[0], result[1]


def outputs(result: Any, declared: Any, name: str) -> list[Any]:
    """The leaves of what `fwd` returned, in the order of the declared outputs."""
    try:
        return _output_leaves(result, declared)
    except _Mismatch:
        if result is None:
            fix = "Is a `return` missing?"
        elif structure.is_leaf(declared):
            fix = "Declare several outputs with a tuple or dict as dtype= or shape=, or pass saves=True."
        else:
            fix = "A tuple, list or dict as dtype= or shape= declares one output per entry."
        raise ContractError(
            f"{name}: fwd must return {structure.describe(declared)}, but it returned "
            f"{structure.describe(result)}. {fix}"
        ) from None


def _output_leaves(value: Any, declared: Any) -> list[Any]:
    if structure.is_leaf(declared):
        if value is None or not (structure.is_input_leaf(value) or _is_list_of_scalars(value)):
            raise _Mismatch
        return [value]
    if not structure.same_keys(declared, value):
        raise _Mismatch
    return [leaf for key in structure.keys(declared) for leaf in _output_leaves(value[key], declared[key])]


def _is_list_of_scalars(value: Any) -> bool:
    return isinstance(value, list) and all(getattr(item, "shape", None) == () for item in value)


def derivatives(result: Any, specs: tuple[Any, ...], name: str, role: str) -> list[Any]:
    """What `grad` or `jvp` returned for each floating or complex `Spec` in `specs`, with None for zeros."""
    if result is None:
        raise ContractError(f"{name}: {role} returned None. Is a `return` missing? For zeros, return [None].")
    for reading in (result, (result,)) if len(specs) == 1 else (result,):
        if structure.same_keys(specs, reading):
            with contextlib.suppress(_Mismatch):
                return [leaf for pair in zip(reading, specs) for leaf in _derivative_leaves(*pair)]
    each = "gradient per positional argument" if role == "grad" else "tangent per output"
    raise ContractError(
        f"{name}: {role} must return one {each}, {structure.describe(specs)}, but it returned "
        f"{structure.describe(result)}. A list is never read as an array; None stands for zeros."
    )


def _derivative_leaves(value: Any, specs: Any) -> list[Any]:
    count = sum(arrays.is_differentiable(spec.dtype) for spec in structure.flatten(specs))
    is_empty = isinstance(value, list) and not value and getattr(specs, "shape", None) == (0,)
    if value is None or is_empty or not count:
        return [None] * count
    if structure.is_leaf(specs) and structure.is_leaf(value):
        return [value]
    if not structure.same_keys(specs, value):
        raise _Mismatch
    return [leaf for key in structure.keys(specs) for leaf in _derivative_leaves(value[key], specs[key])]


def is_tensor(value: Any) -> bool:
    """Whether a value is a tensor or a variable, told without importing TensorFlow."""
    return type(value).__module__.startswith(("tensorflow", "keras", "tf_keras")) and hasattr(value, "shape")


def refuse_tensors(values: list[Any], name: str, role: str) -> None:
    for value in values:
        if type(value) is not np.ndarray and is_tensor(value):
            raise ContractError(
                f"{name}: {role} is NumPy code, but it returned a tensor. "
                f"If it is TensorFlow code, pass tfgrad2.tf_fn({role})."
            )


@dataclass(frozen=True, eq=False)
class Forward:
    """`op.forward` for NumPy code. It takes no lock, so that an executor can run it side by side."""

    name: str
    function: Callable[..., Any]
    bound: tuple[Any, ...]  # A method's `self`, or nothing.
    keywords: Mapping[str, Any]
    saves: bool
    outputs: Any  # Only its structure counts.

    def __call__(self, *inputs: Any) -> Any:
        leaves = self.leaves(self.call_fwd(*map(_copies, inputs)))
        if structure.is_leaf(self.outputs):
            return arrays.take(leaves, 0)
        return structure.unflatten(self.outputs, [arrays.take(leaves, i) for i in range(len(leaves))])

    def call_fwd(self, *inputs: Any) -> Any:
        return self.function(*self.bound, *inputs, **fresh(self.keywords))

    def leaves(self, result: Any) -> list[Any]:
        """The outputs' leaves as `fwd` returned them, and then what it saved, if it saves."""
        if type(result) is np.ndarray and not self.saves and structure.is_leaf(self.outputs):
            return [result]
        result, *saved = split_saved(result, self.name) if self.saves else (result,)
        leaves = outputs(result, self.outputs, self.name)
        refuse_tensors(leaves, self.name, "fwd")
        return leaves + saved

    def __reduce__(self) -> Any:
        outline = structure.map_leaves(lambda _: 0, self.outputs)
        fields = self.name, portable(self.function), self.bound, self.keywords, self.saves, outline
        return pickles.build, ("boundary.forward", "Forward", fields)


def _copies(tree: Any) -> Any:
    if type(tree) is np.ndarray:
        return arrays.read_only_copy(tree)
    return structure.map_leaves(arrays.read_only_copy, tree, structure.is_input_leaf)


def fresh(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """New copies of the keywords: a graph runs user code many times, and that code may change them."""
    return {key: structure.copy(value, _shielded) for key, value in keywords.items()} if keywords else {}


def _shielded(leaf: Any) -> Any:
    return arrays.shielded(leaf) if type(leaf) is np.ndarray else leaf
