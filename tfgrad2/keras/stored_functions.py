"""The functions that a Keras file can name: exported ops, the recipes, and a fixed list of TensorFlow's."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import tensorflow as tf

from tfgrad2._base.user_functions import unmarked
from tfgrad2._op.definition import definition_of
from tfgrad2._op.export import names
from tfgrad2.errors import ContractError
from tfgrad2.keras._tf import packages

_TENSORFLOW = {
    "round": tf.round,
    "rint": tf.math.rint,
    "sign": tf.sign,
    "floor": tf.floor,
    "ceil": tf.math.ceil,
    "abs": tf.abs,
    "identity": tf.identity,
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "clip_by_value": tf.clip_by_value,
}


def is_recipe(function: Any) -> bool:
    return any(function is known for known in names.recipes.values())


def label(function: Any) -> str:
    found = definition_of(function)
    if found is not None:
        return found.name
    known = [name for name, candidate in names.recipes.items() if candidate is function]
    return known[0] if known else getattr(function, "__name__", type(function).__name__)


def refer(function: Any) -> list[str]:
    """The kind and the name that a file stores, or a `ContractError` with the reason why there is none."""
    op = definition_of(function)
    if op is not None:
        if inspect.ismethod(function):
            raise ContractError(
                "it is a method, and its `self` cannot be stored. Use a function, with keywords for its "
                "settings."
            )
        if op.export_name is None:
            raise ContractError(
                f"a file cannot hold the code of the op {op.name!r}. Give it an export_name=, and define it "
                "under that name in the process that loads the model."
            )
        names.check_newest(op.export_name, op.identity)
        return ["op", op.export_name]
    if isinstance(function, names.Named):
        names.check_newest(function.export_name, function.identity)
        return ["op", function.export_name]
    if is_recipe(function):
        return ["recipe", label(function)]
    keras_ops = [getattr(api, "ops", api.backend) for api in map(packages.api, packages.imported())]
    for name, candidate in _TENSORFLOW.items():
        if any(
            unmarked(function) is f for f in [candidate, *(getattr(ops, name, None) for ops in keras_ops)]
        ):
            return ["tf", name]
    raise ContractError(
        f"a file cannot hold the function {label(function)!r}. It can name an op that has an export_name=, "
        f"or one of TensorFlow's {', '.join(_TENSORFLOW)}. Give straight_through an export_name=, or "
        "wrap the function in tfgrad2.with_gradient with one."
    )


def find(kind: str, name: str) -> Callable[..., Any]:
    if kind == "op":
        return names.find(name)
    try:
        return {"recipe": names.recipes, "tf": _TENSORFLOW}[kind][name]
    except KeyError:
        raise ContractError(
            f"A stored tfgrad2 layer names the {kind} function {name!r}, which this release does not know. "
            "Upgrade tfgrad2."
        ) from None
