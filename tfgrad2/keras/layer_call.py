"""What a layer does: one call of a function, with gaps for the layer's inputs."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._op.definition import definition_of
from tfgrad2._op.export import names
from tfgrad2._tf.tensors import is_eager
from tfgrad2.keras import stored_functions
from tfgrad2.keras._tf import packages


@dataclass(frozen=True)
class InputSlot:
    """The place of one of the layer's inputs."""

    index: int


@dataclass(frozen=True, eq=False)
class LayerCall:
    """A function and its arguments. If none of them is an `InputSlot`, the layer's inputs follow `args`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: Mapping[str, Any]

    @staticmethod
    def of(function: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> LayerCall:
        """The arguments are captured as they are now. A `functools.partial` adds its own."""
        while isinstance(function, functools.partial):
            args, keywords = function.args + args, {**function.keywords, **keywords}
            function = function.func
        if stored_functions.is_recipe(function):
            keywords = structure.copy(dict(keywords), _as_constant)
        return LayerCall(
            function, structure.copy(args, _as_constant), structure.copy(dict(keywords), _copied)
        )

    def leaves(self) -> list[Any]:
        return structure.flatten((self.args, self.keywords))

    def map(self, change: Callable[[Any], Any]) -> LayerCall:
        return LayerCall(self.function, *structure.copy((self.args, self.keywords), change))

    @property
    def has_slots(self) -> bool:
        return any(isinstance(leaf, InputSlot) for leaf in self.leaves())

    @property
    def variables(self) -> list[Any]:
        return list({id(leaf): leaf for leaf in self.leaves() if packages.is_variable(leaf)}.values())

    def trains(self, variable: Any) -> bool:
        return variable.trainable and not stored_functions.is_recipe(self.function)

    @property
    def compiles(self) -> bool:
        """Whether the call is known to put no Python in the graph, so that XLA can compile it."""
        parts = map(names.unnamed, [self.function, *self.leaves()])
        ops = [op for op in map(definition_of, parts) if op is not None]
        known = stored_functions.is_recipe(self.function) or definition_of(self.function) is not None
        return known and not any(op.has_callback for op in ops)

    def run(self, inputs: Sequence[Any], weights: Sequence[Any]) -> Any:
        def fill(leaf: Any) -> Any:
            if packages.is_variable(leaf):
                return tf.convert_to_tensor(leaf)
            return inputs[leaf.index] if isinstance(leaf, InputSlot) else leaf

        filled = self.map(fill)
        return self.function(*filled.args, *(() if self.has_slots else inputs), *weights, **filled.keywords)


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _as_constant(leaf: Any) -> Any:
    """Turn a constant tensor into an array, which any graph can use and a file can store."""
    if is_eager(leaf):
        return np.array(leaf.numpy(), leaf.dtype.as_numpy_dtype)
    if isinstance(leaf, tf.Tensor) and leaf.op.type == "Const" and not packages.is_symbolic(leaf):
        return np.array(tf.get_static_value(leaf), leaf.dtype.as_numpy_dtype)
    return _copied(leaf)
