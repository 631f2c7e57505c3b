"""The arguments of a call: positional ones become tensors, and keywords are captured as they are."""

from __future__ import annotations

import argparse
import collections
import contextlib
import numbers
import types
from typing import Any, ContextManager, Mapping

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._base.user_functions import defaults
from tfgrad2._op import arrays, results
from tfgrad2._op.definition import Definition
from tfgrad2._op.plan import input_labels
from tfgrad2._tf import autograph, tensors
from tfgrad2._tf.tensors import is_differentiable
from tfgrad2.errors import ContractError
from tfgrad2.shapes.dims import Spec
from tfgrad2.shapes.rules import numpy_dtype


def graph_of(leaves: list[Any]) -> ContextManager[Any]:
    """The TF1 graph that the inputs belong to. As with any op, it need not be the default one."""
    for leaf in leaves:
        if isinstance(leaf, tf.Tensor) and not tensors.is_eager(leaf):
            current = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
            if leaf.graph is not current and not (
                leaf.graph.building_function or getattr(current, "building_function", False)
            ):
                return leaf.graph.as_default()
    return contextlib.nullcontext()


def spec(tensor: Any) -> Spec:
    return Spec(tensors.static_shape(tensor), numpy_dtype(tensor.dtype))


def is_input(value: Any) -> bool:
    return (
        type(value) in (tuple, list, dict)
        or isinstance(value, (np.ndarray, numbers.Number))
        or _is_tensor(value)
    )


def _is_tensor(value: Any) -> bool:
    return tf.is_tensor(value) or results.is_tensor(value)


def to_tensors(name: str, args: tuple[Any, ...], leaves: list[Any]) -> tuple[list[Any], list[Any]]:
    """The leaves as tensors, and the dtypes of those that have a say in the output's dtype.

    Python floats follow the other inputs, so they have a say only if none of those is floating or complex.
    """

    def refuse(index: int, problem: str) -> ContractError:
        return ContractError(f"{name}: {input_labels(args)[index]} {problem}")

    found: list[Any] = []
    weak = []
    for index, leaf in enumerate(leaves):
        try:
            found.append(_convert(leaf))
        except (TypeError, ValueError, OverflowError) as error:
            raise refuse(index, str(error)) from None
        if isinstance(found[-1], np.ndarray):
            weak.append(index)
    dtypes = [numpy_dtype(t.dtype) for t in found if not isinstance(t, np.ndarray)]
    if weak:
        kinds = [t.dtype for t in found if not isinstance(t, np.ndarray)]
        reals = [d for d in kinds if d.is_floating] or [d.real_dtype for d in kinds if d.is_complex]
        real = reals[0].base_dtype if reals else tf.float32
        for index in weak:
            is_complex = found[index].dtype.kind == "c"
            dtype = real if not is_complex else tf.complex128 if real == tf.float64 else tf.complex64
            found[index] = tf.constant(arrays.cast(found[index], numpy_dtype(dtype)), dtype)
            if is_complex or not reals:
                dtypes.append(numpy_dtype(dtype))
    return found, dtypes


def _convert(leaf: Any) -> Any:
    """A tensor; or, for Python floats and complex numbers, an array whose precision is still open."""
    if isinstance(leaf, tf.Tensor) and is_differentiable(leaf) and leaf.dtype is leaf.dtype.base_dtype:
        return leaf
    if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
        raise TypeError(
            f"is a {type(leaf).__name__}. Pass its values, and its row splits or indices, as inputs."
        )
    if isinstance(leaf, (np.ndarray, np.generic, bytes)):
        return _from_array(arrays.as_array(leaf))
    if _is_tensor(leaf) or isinstance(leaf, tf.IndexedSlices):
        tensor = tf.convert_to_tensor(leaf)
        if not tensor.dtype.is_numpy_compatible or tensor.dtype.is_quantized:
            raise TypeError(f"has dtype {tensor.dtype.name}, which an op cannot take. Pass ordinary tensors.")
        return tensor if tensor.dtype == tensor.dtype.base_dtype else tf.identity(tensor)
    if isinstance(leaf, (numbers.Number, list)):
        return _numbers(leaf)
    what = "None" if leaf is None else f"a {type(leaf).__name__}"
    raise TypeError(f"is {what}, not a tensor, an array or a number. Pass it by keyword.")


def _from_array(array: Any) -> Any:
    dtype = np.dtype(object) if arrays.kind(array.dtype) == "string" else array.dtype
    try:
        dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        # A copy, since old versions share an aligned array's memory, which its owner may change.
        return tf.constant(np.array(arrays.cast(array, dtype)), tf.as_dtype(dtype))
    except (TypeError, ValueError):
        raise TypeError(f"is an array of {array.dtype}, which no tensor holds. Pass it by keyword.") from None


def _numbers(value: Any) -> Any:
    if any(isinstance(item, str) for item in structure.flatten(value)):
        raise TypeError("is a list of str. Pass it by keyword, or as a tf.constant.")
    try:
        shape, array = np.shape(np.array(value, object)), np.array(structure.flatten(value), None)
        array = array.reshape(shape)
    except ValueError:
        raise ValueError(
            "is a list with rows of different lengths. Pass a tuple for several tensors."
        ) from None
    if array.dtype.kind in "fc":
        return array
    if array.dtype.kind == "O":
        raise TypeError(f"holds {value!r:.50}, which no tensor does. Pass it by keyword.")
    return tf.constant(value)


def capture_keywords(definition: Definition, positional: int, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords, and the defaults that are arrays, as they are now, whatever happens to them later."""
    _check_binding(definition, positional, keywords)
    in_force = {**defaults(definition.signature, positional), **keywords}
    for key, value in in_force.items():
        if _holds_tensor(value):
            raise ContractError(
                f"{definition.name}: the keyword {key!r} holds a tensor or a variable, whose gradient would "
                "be lost. Keywords are static values; pass tensors as positional arguments."
            )
    captured = (key for key, value in in_force.items() if key in keywords or isinstance(value, np.ndarray))
    return {key: structure.copy(in_force[key], _frozen) for key in captured}


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(map(_holds_tensor, value.flat))
    if isinstance(value, (tuple, list, dict, types.MappingProxyType)):
        return any(map(_holds_tensor, structure.children(value)))
    if structure.is_container(value):  # Another mapping may compute or load each value that is read.
        stores = getattr(value, "__dict__", {}).values()
        return any(_holds_tensor(store) for store in stores if isinstance(store, (dict, list)))
    if isinstance(value, (set, frozenset, collections.deque)):
        return any(map(_holds_tensor, value))
    if isinstance(value, (types.SimpleNamespace, argparse.Namespace)):
        return _holds_tensor(vars(value))
    if hasattr(type(value), "__dataclass_fields__"):
        return any(_holds_tensor(getattr(value, field, None)) for field in type(value).__dataclass_fields__)
    return _is_tensor(value)


def _frozen(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    copy = value.copy()
    copy.flags.writeable = False
    return copy


def _check_binding(definition: Definition, positional: int, keywords: Mapping[str, Any]) -> None:
    """Fail at the call, not when a graph runs, if `fwd` does not take these arguments."""
    if definition.signature is None:
        return
    try:
        definition.signature.bind(*range(positional), **keywords)
    except TypeError as error:
        raise ContractError(
            f"{definition.name}: the arguments do not fit fwd{definition.signature}: {error}."
        ) from None


def restore_keywords(
    definition: Definition, bound: int, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Undo what `tf.function(op)` does to a call: it passes keywords and defaults by position."""
    if definition.signature is None or tf.executing_eagerly():
        return args, keywords
    parameters = list(definition.signature.parameters.values())[bound:]
    keep = len(args)
    while 0 < keep <= len(parameters) and not _holds_tensor(args[keep - 1]):
        parameter = parameters[keep - 1]
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or parameter.default is parameter.empty:
            break
        keep -= 1
    if keep == len(args) or not autograph.called_by_tf_function():
        return args, keywords
    moved = {p.name: value for p, value in zip(parameters[keep:], args[keep:]) if value is not p.default}
    return args[:keep], {**moved, **keywords}
