"""Ops where Keras takes a function: as an activation, a loss or a metric.

Keras stores a function by its name, and loads its own function of that name if it has one. An object with
`get_config` is stored by its class and config instead. The config here is that of a layer that calls the op.
"""

from __future__ import annotations

from typing import Any, Mapping, NoReturn

from tfgrad2._op.definition import definition_of
from tfgrad2._op.export import names
from tfgrad2.core import KerasFunction
from tfgrad2.errors import ContractError
from tfgrad2.gradients.recipes import straight_through
from tfgrad2.keras import record, stored_functions
from tfgrad2.keras._tf import packages
from tfgrad2.keras.layer_call import LayerCall


def exported(op: Any) -> None:
    """Prepare a new op that has an `export_name`."""
    op.__name__ = packages.RESERVED_ACTIVATION_NAMES.get(op.__name__, op.__name__)


def config_of(function: Any) -> dict[str, Any]:
    """What `get_config` returns for an op, or for the result of `straight_through`."""
    call, name = LayerCall.of(function, (), {}), getattr(function, "__name__", "")
    # `custom_objects` may stand in for it by name, unless that name is already seen to mean something else.
    is_own_name = name and packages.custom_object(name) in (None, function)
    notes = {"custom_object": name} if is_own_name else {}
    subject = f"function {stored_functions.label(call.function)!r}"
    return {"tfgrad2": record.dumps(record.Record(call, {}), subject, original=function, **notes)}


class Loader:
    """What Keras finds under `KerasFunction.STORED_NAME`."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | str) -> Any:
        if isinstance(config, str):  # From 2.13, Keras 2 stores an op without a config so.
            return packages.custom_object(config) or _refuse_name(config)
        return record.loads(config.get("tfgrad2"), "function", _function_in)


def _refuse_name(name: str) -> NoReturn:
    raise ContractError(
        f"Keras stored an op only by its name, {name!r}. Load with custom_objects={{{name!r}: op}}, or give "
        "the op an export_name= before you save."
    )


def _function_in(fields: dict[str, Any]) -> Any:
    given = packages.custom_object(fields["custom_object"]) if "custom_object" in fields else None
    # Many ops share a name such as "<lambda>", so another exported op never stands in.
    given_export_name = getattr(definition_of(given), "export_name", None)
    if given is not None and given_export_name in (None, fields["function"][1]):
        return given
    call = record.decode(fields, "function").plan
    if not stored_functions.is_recipe(call.function):
        return call.function
    fn, clip = call.args
    export_name = fn.export_name if isinstance(fn, names.Named) else None
    return straight_through(names.unnamed(fn), clip, export_name=export_name)


def register(package: str) -> None:
    packages.api(package).utils.get_custom_objects()[KerasFunction.STORED_NAME] = Loader
