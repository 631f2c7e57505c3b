"""Declaring an op's outputs: `shape=` as a rule from the inputs' shapes to the outputs', and `dtype=`."""

from __future__ import annotations

import contextlib
import functools
import numbers
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence, Tuple

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._base.user_functions import signature_of
from tfgrad2.errors import ContractError
from tfgrad2.shapes import dims, signature
from tfgrad2.shapes.dims import Shape, Spec
from tfgrad2.shapes.signature import Signature

#: A method's `self`, or nothing.
Bound = Tuple[Any, ...]


class ShapeRule:
    #: Whether equal shapes and keywords are sure to give equal results.
    is_pure = True

    def infer(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any], bound: Bound) -> Any:
        """A `Spec`, or a structure of them, from the arguments as structures of `Spec`s."""
        raise NotImplementedError

    def core_ranks(self, count: int) -> Sequence[int] | None:
        """For each input tensor, how many last dimensions stay out of broadcasting; None if it has none."""
        return None

    def check_results(self, shapes: Sequence[Shape]) -> None:
        """Check what the inferred shapes cannot express."""


@dataclass(frozen=True)
class Literal(ShapeRule):
    shape: Shape

    def infer(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any], bound: Bound) -> Spec:
        return Spec(self.shape)


@dataclass(frozen=True)
class Like(ShapeRule):
    index: int

    def infer(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any], bound: Bound) -> Spec:
        if not -len(inputs) <= self.index < len(inputs):
            raise ContractError(f"like({self.index}) names an argument beyond the {len(inputs)} of this call")
        if not isinstance(inputs[self.index], Spec):
            raise ContractError(
                f"like({self.index}) needs one tensor, but that argument is "
                f"{structure.describe(inputs[self.index])}; a function as shape= can pick from it"
            )
        return Spec(inputs[self.index].shape)


@dataclass(frozen=True)
class Broadcast(ShapeRule):
    def infer(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any], bound: Bound) -> Spec:
        return Spec(dims.broadcast(_shapes(inputs)))

    def core_ranks(self, count: int) -> Sequence[int]:
        return (0,) * count


@dataclass(frozen=True)
class Reduce(Broadcast):
    axes: tuple[int, ...] | None
    keepdims: bool

    def infer(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any], bound: Bound) -> Spec:
        shape = super().infer(inputs, keywords, bound).shape
        if shape is None:
            return Spec(() if self.axes is None and not self.keepdims else None)
        every = range(len(shape))
        axes = (
            every if self.axes is None else [dims.checked_axis(a, len(shape), "reduce()") for a in self.axes]
        )
        if self.keepdims:
            return Spec(tuple(1 if axis in axes else shape[axis] for axis in every))
        return Spec(tuple(shape[axis] for axis in every if axis not in axes))


class Unprobed(Spec):
    """An unknown shape that running `fwd` on dummy inputs may refine."""


@dataclass(frozen=True)
class Probe(ShapeRule):
    def infer(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any], bound: Bound) -> Spec:
        return Unprobed(None)


@dataclass(frozen=True)
class Gufunc(ShapeRule):
    signature: Signature

    def infer(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any], bound: Bound) -> Any:
        specs = tuple(map(Spec, self.signature.infer(_shapes(inputs))))
        return specs[0] if len(specs) == 1 else specs

    def core_ranks(self, count: int) -> Sequence[int]:
        return [len(core) for core in self.signature.inputs]

    def check_results(self, shapes: Sequence[Shape]) -> None:
        self.signature.bind(self.signature.outputs, shapes, "output")


@dataclass(frozen=True)
class Function(ShapeRule):
    function: Callable[..., Any]
    accepted: frozenset[str] | None  # None if it takes any keyword.
    takes_self: bool = False
    is_pure = False

    def infer(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any], bound: Bound) -> Any:
        shapes = structure.map_leaves(lambda spec: tf.TensorShape(spec.shape), inputs)
        wanted = {k: v for k, v in keywords.items() if self.accepted is None or k in self.accepted}
        try:
            result = self.function(*(bound if self.takes_self else ()), *shapes, **wanted)
        except (TypeError, ValueError, IndexError) as error:
            raise ContractError(
                f"the shape= function raised {type(error).__name__}: {error} (it gets one TensorShape per "
                "input, in which dimensions may be None, and then the keywords)"
            ) from error
        return as_specs(result)


@dataclass(frozen=True)
class Several(ShapeRule):
    rules: Any

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        return all(rule.is_pure for rule in structure.flatten(self.rules))

    def infer(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any], bound: Bound) -> Any:
        return structure.map_leaves(lambda rule: rule.infer(inputs, keywords, bound), self.rules)

    def core_ranks(self, count: int) -> Sequence[int] | None:
        found = (rule.core_ranks(count) for rule in structure.flatten(self.rules))
        return next((ranks for ranks in found if ranks is not None), None)


def parse(shape: Any) -> ShapeRule:
    """The rule for a value of `shape=`."""
    if shape is None:
        return Broadcast()
    if isinstance(shape, ShapeRule):
        return shape
    if isinstance(shape, str):
        return Gufunc(signature.parse(shape))
    if callable(shape):
        if getattr(shape, "__module__", None) == "tfgrad2.shapes":
            raise ContractError(f"shape= needs the helper called: write shapes.{shape.__name__}(...)")
        return _function_rule(shape)
    if _is_one_shape(shape):
        return Literal(as_shape(shape))
    return Several(structure.map_leaves(parse, shape, _is_one_shape))


def as_specs(shapes: Any) -> Any:
    """A `Spec` for a shape as users write it, or a structure of them for several."""
    return structure.map_leaves(lambda shape: Spec(as_shape(shape)), shapes, _is_one_shape)


def as_shape(value: Any) -> Shape:
    if value is None:
        return None
    if isinstance(value, tf.TensorShape):
        return None if value.rank is None else tuple(value.as_list())
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, (tuple, list)):
        sizes = tuple(map(tf.compat.dimension_value, value))
        if all(size is None or (is_integer(size) and size >= 0) for size in sizes):
            return tuple(None if size is None else int(size) for size in sizes)
    raise ContractError(
        f"{value!r} is not a shape. A shape is a tuple of sizes, such as (3,), with None for an unknown one"
    )


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_one_shape(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(v is None or isinstance(v, (numbers.Number, tf.compat.v1.Dimension)) for v in value)
    return structure.is_leaf(value)


def _shapes(inputs: tuple[Any, ...]) -> list[Shape]:
    return [spec.shape for spec in structure.flatten(inputs)]


def _function_rule(function: Callable[..., Any]) -> Function:
    found = signature_of(function)
    if found is None:
        return Function(function, frozenset())
    parameters = found.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return Function(function, None if takes_any else frozenset(parameters), list(parameters)[:1] == ["self"])


def parse_dtypes(dtype: Any) -> Any:
    """A value of `dtype=` as NumPy dtypes. None, at any level, asks for the default.

    tfgrad2's own ops may give a function from the inputs' dtypes to such a value, which stays as it is.
    """
    if callable(dtype) and not isinstance(dtype, type):
        return dtype
    if structure.is_container(dtype) and not structure.flatten(dtype):
        raise ContractError(f"dtype={dtype!r} declares no output. An op needs at least one")
    return structure.map_leaves(_parse_dtype, dtype)


def _parse_dtype(dtype: Any) -> Any:
    if dtype is None:
        return None
    # Python's own types mean what they mean to NumPy: old TensorFlows read `float` as float32.
    attempts = [np.dtype] if any(dtype is kind for kind in (float, int, complex)) else [tf.as_dtype, np.dtype]
    for convert in attempts:
        with contextlib.suppress(TypeError, ValueError, KeyError):
            return numpy_dtype(tf.as_dtype(convert(dtype)))
    raise ContractError(
        f"dtype={dtype!r} is not a dtype that both NumPy and TensorFlow have, such as np.float32"
    )


@functools.lru_cache(maxsize=None)
def numpy_dtype(dtype: Any) -> Any:
    """A tensor's dtype as NumPy's; strings are objects."""
    if not dtype.is_numpy_compatible or dtype.is_quantized:
        raise TypeError(f"NumPy has no {dtype.name}")
    return np.dtype(dtype.as_numpy_dtype)


def with_dtypes(specs: Any, dtypes: Any) -> Any:
    """Give each `Spec` its dtype. The side that declares several outputs decides the structure."""
    if structure.is_leaf(specs) and structure.is_leaf(dtypes):
        return type(specs)(specs.shape, dtypes)
    if structure.is_leaf(specs):
        return structure.lists_as_tuples(
            structure.map_leaves(lambda dtype: with_dtypes(specs, dtype), dtypes)
        )
    if structure.is_leaf(dtypes):
        return structure.lists_as_tuples(structure.map_leaves(lambda spec: with_dtypes(spec, dtypes), specs))
    if not structure.same_keys(specs, dtypes):
        raise ContractError(
            f"shape= declares {structure.describe(specs)}, but dtype= {structure.describe(dtypes)}"
        )
    items = [with_dtypes(specs[key], dtypes[key]) for key in structure.keys(specs)]
    return structure.lists_as_tuples(structure.rebuild(specs, items))
