"""A layer's call and weights as the JSON text in its config. docs/reference/keras.md defines the format.

It is text because each Keras rewrites the tuples, dicts and arrays of a config in its own way.
"""

from __future__ import annotations

import json
import uuid
import weakref
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._op.export import codec
from tfgrad2.errors import ContractError, Error, UnsupportedError
from tfgrad2.keras import stored_functions
from tfgrad2.keras._tf import packages
from tfgrad2.keras.layer_call import InputSlot, LayerCall
from tfgrad2.keras.weights import Drawn


@dataclass(frozen=True, eq=False)
class Record:
    """What a layer was made from. `weights` holds the initial values."""

    plan: LayerCall
    weights: Mapping[str, Any]


class _Reference(str):
    """Text that names a record of this process, and keeps it alive."""

    record: Record

    def __deepcopy__(self, memo: Any) -> _Reference:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return str, (self[:],)


_live: weakref.WeakValueDictionary[str, Record] = weakref.WeakValueDictionary()


def dumps(record: Record, layer: str) -> str:
    """The stored form. What has none can still be cloned within this process, but is refused when saving."""
    target = packages.saving()
    try:
        fields = _encode(record)
        # A file holds the weights themselves. A clone has to draw new ones, with the user's own initialiser.
        if target is not None or None not in fields.get("initializers", {}).values():
            return json.dumps({"format": codec.FORMAT, **fields})
        reason = f"The layer {layer!r} has an initialiser that is not Keras's own."
    except ContractError as error:
        reason = f"The layer {layer!r} cannot be saved: {error}"
    if target is not None:
        # On a NotImplementedError, Keras leaves the config out of a SavedModel, and relies on the graph.
        raise (UnsupportedError if target == "SavedModel" else ContractError)(reason)
    key = next((key for key, known in list(_live.items()) if known is record), uuid.uuid4().hex)
    reference = _Reference(json.dumps({"format": codec.FORMAT, "live": key, "reason": reason}))
    reference.record = _live[key] = record
    return reference


def loads(text: Any, layer: str) -> Record:
    try:
        fields = json.loads(text)
        codec.check_format(fields["format"], f"The layer {layer!r}")
        if "live" not in fields:
            return _decode(fields, layer)
        if fields["live"] not in _live:
            raise ContractError(f"This config only serves in the process that made it. {fields['reason']}")
        return _live[fields["live"]]
    except Error:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise ContractError(f"The stored tfgrad2 layer {layer!r} is damaged: {text!r:.200}") from error


def _encode(record: Record) -> dict[str, Any]:
    layer_call, variables = record.plan, record.plan.variables
    function = stored_functions.refer(layer_call.function)
    for variable in filter(layer_call.trains, variables):
        raise ContractError(
            f"it was passed the trainable variable {variable.name!r}, which other code may share, and a file "
            "cannot record that. Let the layer own it: tfgrad2.keras.OpLayer(op, weights={...})."
        )
    holes: list[Any] = []

    def hole(leaf: Any) -> Any:
        """None in the place of what the codec does not know; `holes` says what belongs there."""
        if isinstance(leaf, InputSlot):
            holes.append(["input", leaf.index])
        elif packages.is_variable(leaf):
            holes.append(["variable", [id(v) for v in variables].index(id(leaf))])
        elif (
            stored_functions.is_recipe(layer_call.function)
            and layer_call.args
            and leaf is layer_call.args[0]
            and callable(leaf)
        ):
            holes.append(stored_functions.refer(leaf))
        elif leaf is None:
            holes.append(None)
        else:
            return leaf
        return None

    drawn = {name: v.stored() for name, v in record.weights.items() if isinstance(v, Drawn)}
    hollow = layer_call.map(hole)
    return {
        "function": function,
        "args": _encoded(hollow.args, "its arguments"),
        "keywords": {key: _encoded(value, f"the keyword {key!r}") for key, value in hollow.keywords.items()},
        "holes": holes,
        "variables": [_compact(packages.value_of(variable)) for variable in variables],
        "weights": [[name, *_stored_weight(value)] for name, value in record.weights.items()],
        **({"initializers": drawn} if drawn else {}),
    }


def _stored_weight(value: Any) -> list[Any]:
    return [list(value.shape), 0.0] if isinstance(value, Drawn) else _compact(value)


def _encoded(value: Any, part: str) -> Any:
    try:
        return codec.encode(value)
    except TypeError as error:
        raise ContractError(
            f"in {part}, {error}. Use numbers, strings, arrays, and plain tuples, lists and dicts."
        ) from None


def _compact(array: Any) -> list[Any]:
    """The shape, and a value that broadcasts to it."""
    uniform = array.size and (array == array.flat[0]).all()
    return [list(array.shape), codec.encode(array.flat[0] if uniform else array)]


def _expanded(shape: list[int], value: Any) -> Any:
    return np.array(np.broadcast_to(codec.decode(value), shape))


def _decode(fields: dict[str, Any], layer: str) -> Record:
    function = stored_functions.find(*fields["function"])
    variables = [
        tf.compat.v2.Variable(_expanded(*stored), trainable=False, name=f"{layer}_variable_{index}")
        for index, stored in enumerate(fields["variables"])
    ]
    holes = list(fields["holes"])

    def fill(leaf: Any) -> Any:
        hole = holes.pop(0) if leaf is None else None
        if hole is None:
            return leaf
        kind, key = hole
        if kind == "input":
            return InputSlot(key)
        return variables[key] if kind == "variable" else stored_functions.find(*hole)

    keywords = {key: codec.decode(value) for key, value in fields["keywords"].items()}
    layer_call = LayerCall(function, *structure.copy((codec.decode(fields["args"]), keywords), fill))
    drawn = fields.get("initializers", {})
    weights = {
        name: Drawn(tuple(shape), drawn[name]) if drawn.get(name) else _expanded(shape, value)
        for name, shape, value in fields["weights"]
    }
    return Record(layer_call, weights)
