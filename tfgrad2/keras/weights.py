"""The weights of an `OpLayer`: initial values, or a shape and an initialiser."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np
import tensorflow as tf

from tfgrad2._tf.tensors import node_name
from tfgrad2.errors import ContractError
from tfgrad2.keras._tf import packages
from tfgrad2.shapes import dims, rules


@dataclass(frozen=True, eq=False)
class Drawn:
    """A weight whose initial value an initialiser makes."""

    shape: tuple[int, ...]
    initializer: Any  # A name, a callable, or the class name and config of one of Keras's.

    def initializer_for(self, api: Any) -> Any:
        if not isinstance(self.initializer, list):
            return api.initializers.get(self.initializer)
        name, config = self.initializer
        kind = getattr(api.initializers, name, None)
        if not isinstance(kind, type):
            raise ContractError(f"A stored tfgrad2 layer names the initialiser {name!r}, which Keras lacks.")
        return kind.from_config(config)  # type: ignore[attr-defined]

    def stored(self) -> Any:
        """The initialiser as JSON, or None if it is not Keras's own. Keras stores the weight itself."""
        if isinstance(self.initializer, (str, list)):
            return self.initializer
        kind = type(self.initializer)
        apis = map(packages.api, packages.imported())
        if not any(getattr(api.initializers, kind.__name__, None) is kind for api in apis):
            return None
        try:
            return json.loads(json.dumps([kind.__name__, self.initializer.get_config()]))
        except TypeError:
            return None


def parse(weights: Any) -> dict[str, Any]:
    """An array or a `Drawn` for each name."""
    if weights is not None and not isinstance(weights, Mapping):
        raise ContractError(
            f'weights= maps names to initial values, as in {{"w": 1.0}}, but got {weights!r:.80}.'
        )
    for name in weights or ():
        if not (isinstance(name, str) and name and node_name(name) == name):
            raise ContractError(
                f"A weight's name is made of letters, digits and inner underscores, but got {name!r}."
            )
    return {name: _parse_one(name, value) for name, value in (weights or {}).items()}


def _parse_one(name: str, value: Any) -> Any:
    if (
        isinstance(value, (tuple, list))
        and len(value) == 2
        and (isinstance(value[1], str) or callable(value[1]))
    ):
        shape: Any = rules.as_shape([value[0]] if rules.is_integer(value[0]) else value[0])
        if not dims.is_known(shape):
            raise ContractError(f"The weight {name!r} needs a shape whose sizes are known, but got {shape}.")
        return Drawn(shape, value[1]() if isinstance(value[1], type) else value[1])
    array = (
        packages.value_of(value) if tf.is_tensor(value) or packages.is_variable(value) else np.array(value)
    )
    if array.dtype.kind in "OSU":
        raise ContractError(
            f"The weight {name!r} needs numbers as its initial value, or (shape, initializer), "
            f"but got {value!r:.80}."
        )
    return array


def add(layer: Any, api: Any, name: str, value: Any) -> Any:
    """Create one weight of a layer, in the layer's dtype."""
    dtype = tf.as_dtype(layer.dtype or api.backend.floatx())
    if isinstance(value, Drawn):
        try:
            initializer = value.initializer_for(api)
        except (TypeError, ValueError) as error:
            raise ContractError(f"The weight {name!r} has no usable initialiser: {error}") from None
    else:
        if value.dtype.kind == "c":
            dtype = tf.complex128 if dtype == tf.float64 else tf.complex64
        initial = value.astype(dtype.as_numpy_dtype)

        def initializer(*_: Any, **__: Any) -> Any:
            return tf.constant(initial)

    weight = layer.add_weight(name=name, shape=value.shape, dtype=dtype.name, initializer=initializer)
    packages.checkpoint(layer, weight, name)
    return weight
