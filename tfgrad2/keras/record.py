"""A layer's call and weights as the JSON text in its config. docs/reference/saving.md defines the format.

It is text because each Keras rewrites the tuples, dicts and arrays of a config in its own way.
"""

from __future__ import annotations

import json
import uuid
import weakref
from dataclasses import dataclass
from typing import Any, Callable, Mapping

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._op.export import codec, names
from tfgrad2.errors import ContractError, Error, UnsupportedError
from tfgrad2.keras import stored_functions
from tfgrad2.keras._tf import packages
from tfgrad2.keras.layer_call import InputSlot, LayerCall
from tfgrad2.keras.weights import Drawn


@dataclass(frozen=True, eq=False)
class Record:
    """What a layer was made from: its call, and the initial values of its weights. Pickles hold the names."""

    plan: LayerCall
    weights: Mapping[str, Any]


class _Reference(str):
    """Text that names an object of this process, and keeps it alive."""

    original: Any

    def __deepcopy__(self, memo: Any) -> _Reference:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return str, (self[:],)


#: The objects that configs of this process refer to, by the key "live" of those configs.
_live: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def dumps(record: Record, subject: str, original: Any, **notes: Any) -> str:
    """A record as JSON text. One that cannot be stored is an error when Keras saves, but can be cloned.

    Args:
        record: What to store.
        subject: What messages call it, such as "layer 'flip'".
        original: What `loads` returns in this process, if the stored form would not give it back.
        **notes: More entries for the stored form.
    """
    target = packages.saving()
    try:
        fields = {"format": codec.FORMAT, **_encode(record), **notes}
    except ContractError as error:
        reason = f"The {subject} cannot be saved: {error}"
        if target is None:
            return _reference(original, {"format": codec.FORMAT, "reason": reason})
        # On a NotImplementedError, Keras leaves the config out of a SavedModel, and relies on the graph.
        raise (UnsupportedError if target == "SavedModel" else ContractError)(reason) from None
    if target is not None:
        return json.dumps(fields)
    # A file holds the weights themselves. A clone has to draw new ones, with the user's own initialiser.
    if None in fields.get("initializers", {}).values():
        reason = f"The {subject} has an initialiser that is not Keras's own."
        return _reference(original, {"format": codec.FORMAT, "reason": reason})
    functions = [fields["function"], *filter(None, fields["holes"])]
    if any(kind == "op" and names.is_shared(name) for kind, name in functions):
        return _reference(original, fields)
    return json.dumps(fields)


def _reference(original: Any, fields: dict[str, Any]) -> _Reference:
    key = next((key for key, known in list(_live.items()) if known is original), uuid.uuid4().hex)
    reference = _Reference(json.dumps({**fields, "live": key}))
    reference.original = _live[key] = original
    return reference


def loads(text: Any, subject: str, build: Callable[[dict[str, Any]], Any]) -> Any:
    """The `original` that `dumps` was given, if the text refers to it, or else `build(fields)`."""
    try:
        fields = json.loads(text)
        codec.check_format(fields["format"], f"The {subject}")
        if fields.get("live") in _live:
            return _live[fields["live"]]
        if "reason" in fields:
            raise ContractError(f"This config only serves in the process that made it. {fields['reason']}")
        return build(fields)
    except Error:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise ContractError(f"The stored tfgrad2 {subject} is damaged: {text!r:.200}") from error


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
        """Replace an input, a variable or a function by None, and note in `holes` what stood there."""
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
    with_holes = layer_call.map(hole)
    return {
        "function": function,
        "args": _encoded(with_holes.args, "its arguments"),
        "keywords": {
            key: _encoded(value, f"the keyword {key!r}") for key, value in with_holes.keywords.items()
        },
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


def decode(fields: dict[str, Any], owner: str) -> Record:
    """The record in a stored form. `owner` goes into the names of its variables."""
    function = stored_functions.find(*fields["function"])
    variables = [
        tf.compat.v2.Variable(_expanded(*stored), trainable=False, name=f"{owner}_variable_{index}")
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
