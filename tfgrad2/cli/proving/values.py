"""From an op's tensors and attributes to a sample, and back."""

from __future__ import annotations

import contextlib
from typing import Any, Hashable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2.cli.proving.recording import Sample, Value
from tfgrad2.overrides.hooks import op_tables

_STORED_ATTRIBUTES = {
    "bool": bool,
    "float": float,
    "int": int,
    "shape": lambda proto: None if proto.unknown_rank else tf.TensorShape(proto).as_list(),
    "string": bytes.decode,
    "type": lambda dtype: tf.as_dtype(dtype).name,
}


class Template:
    """What is static about an op's samples. It holds no tensor, since a tap holds it."""

    def __init__(self, op: Any, dys: Sequence[Any], reads: Mapping[Hashable, Any]) -> None:
        self._name, self._attributes = op.name, _attributes(op)
        self._inputs, self._outputs = len(op.inputs), len(op.outputs)
        seeds = [
            y if isinstance(dy, (tf.Tensor, tf.IndexedSlices)) else None for y, dy in zip(op.outputs, dys)
        ]
        self._specs = [t if t is None else _spec(t) for t in (*op.inputs, *op.outputs, *seeds)]
        self.kind = repr((self._attributes, self._specs))
        self._reads = [(source, tensor.dtype) for source, tensor in reads.items()]

    def sample(self, arrays: Mapping[int, Any], gradients: Mapping[int, Value | None]) -> Sample:
        """`arrays` has the values that are known, by position among the inputs, outputs, `dy`s and reads."""
        start, end = self._inputs, self._inputs + self._outputs
        # An input is shaped like its gradient, an output like its dy, and most ops keep their shape.
        shapes = {index: gradient.shape for index, gradient in gradients.items() if gradient is not None}
        shapes.update(
            {
                index - self._outputs: np.shape(a)
                for index, a in arrays.items()
                if end <= index < len(self._specs)
            }
        )

        def value(index: int, dtype: Any, static: Any) -> Value:
            if index in arrays:
                return value_of(dtype, arrays[index])
            guess = (
                next(iter(shapes.values()), (2,))
                if static is None
                else [2 if n is None else n for n in static]
            )
            return Value(dtype.name, tuple(shapes.get(index, guess)), None)

        values: Any = [spec and value(index, *spec) for index, spec in enumerate(self._specs)]
        reads = {
            source: value_of(dtype, arrays[index])
            for index, (source, dtype) in enumerate(self._reads, len(self._specs))
            if index in arrays
        }
        lists = values[:start], values[start:end], values[end:]
        return Sample(
            self._name, self._attributes, *lists, gradients, reads=[*reads.values()], sources=[*reads]
        )


def _spec(tensor: Any) -> tuple[Any, Any]:
    return tensor.dtype.base_dtype, None if tensor.shape.rank is None else tensor.shape.as_list()


def _attributes(op: Any) -> dict[str, Any]:
    """Those that JSON can hold, but for a callback's token, which means nothing to another process."""
    definition = op.type and op_tables.op_def(op.type)
    found = {}
    for attribute in definition.attr if definition else ():
        is_list = attribute.type.startswith("list(")
        convert: Any = _STORED_ATTRIBUTES.get(attribute.type[5:-1] if is_list else attribute.type)
        if convert is not None and attribute.name != "token":
            with contextlib.suppress(TypeError, ValueError):  # It is not set, or is not text.
                value = op.get_attr(attribute.name)
                found[attribute.name] = [*map(convert, value)] if is_list else convert(value)
    return found


def value_of(dtype: Any, array: Any) -> Value:
    """A copy, in a dtype that NumPy stores without a pickle."""
    dtype = dtype.base_dtype
    array = np.array(array, bytes if dtype == tf.string else None)
    if array.dtype.kind not in "biufcS" or dtype == tf.bfloat16:
        array = array.astype(np.float32)
    return Value(dtype.name, array.shape, array)


def array_of(value: Value, filler: float = 0.0) -> Any:
    """The value in its own dtype, made of `filler` if the program did not compute it."""
    dtype = tf.as_dtype(value.dtype)
    if dtype == tf.string:
        return np.full(value.shape, b"", object) if value.array is None else value.array.astype(object)
    array = np.full(value.shape, 0 if dtype.is_integer else filler) if value.array is None else value.array
    return array.astype(dtype.as_numpy_dtype)


def tensor_of(value: Value, filler: float) -> Any:
    return tf.constant(array_of(value, filler))
