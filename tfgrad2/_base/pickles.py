"""The names that pickles hold, which must resolve in every later release.

A new class pickles as a `call` of the public function that made it, so that it is free to move.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any, Mapping, Sequence

#: For each module that pickles name and that is gone: where its names live now, as "module:name".
_FORMER: dict[str, dict[str, str]] = {
    "_base.functions": {"tf_fn": "_base.user_functions:tf_fn"},
    "_op.layers": {},
    "_op.layers.classes": {"_new": "keras.classes:_new", "_run": "keras.classes:_run"},
    "_op.layers.layer_call": {
        "InputSlot": "keras.layer_call:InputSlot",
        "LayerCall": "keras.layer_call:LayerCall",
    },
    "_op.layers.record": {"Record": "keras.record:Record"},
    "_op.layers.weights": {"Drawn": "keras.weights:Drawn"},
    "boundary": {},
    "boundary.eagerly": {"OnArrays": "_op.on_arrays:OnArrays"},
    "boundary.forward": {"Forward": "_op.results:Forward"},
    "export": {},
    "export.names": {"Named": "_op.export.names:Named"},
    "language": {
        "TensorFlowCode": "_base.user_functions:TensorFlowCode",
        "tf_fn": "_base.user_functions:tf_fn",
    },
    "layers": {},
    "layers.classes": {"_new": "keras.classes:_new", "_run": "keras.classes:_run"},
    "layers.plan": {"Plan": "keras.layer_call:LayerCall", "Slot": "keras.layer_call:InputSlot"},
    "layers.record": {"Record": "keras.record:Record"},
    "numeric": {},
    "numeric.differences": {
        "_FiniteDifference": "gradients.numeric.differences:_FiniteDifference",
        "finite_difference": "gradients.numeric.differences:finite_difference",
    },
    "numeric.options": {"Options": "gradients.numeric.options:Options"},
    "numeric.stochastic": {
        "_Spsa": "gradients.numeric.stochastic:_Spsa",
        "spsa": "gradients.numeric.stochastic:spsa",
    },
    "recipes": {
        "_call_straight_through": "gradients.recipes:_call_straight_through",
        "_deconvolved": "overrides.guided:_deconvolved",
        "_guided": "overrides.guided:_guided",
        "clip_gradient": "gradients.recipes:clip_gradient",
        "deconvnet": "overrides.guided:deconvnet",
        "guided_backprop": "overrides.guided:guided_backprop",
        "reverse_gradient": "gradients.recipes:reverse_gradient",
        "scale_gradient": "gradients.recipes:scale_gradient",
        "straight_through": "gradients.recipes:straight_through",
    },
}


def call(name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """`tfgrad2.NAME(*args, **keywords)`. Pickles name this function, so it stays here."""
    return getattr(sys.modules["tfgrad2"], name)(*args, **keywords)


def build(module: str, name: str, args: Sequence[Any]) -> Any:
    """An instance of an internal class, by the name that it had at first. Pickles name this function too."""
    return _find(_FORMER[module], name)(*args)


def add_former_modules() -> None:
    """Make the former modules importable. Each loads a name's present home when it is asked for it."""
    for former, homes in _FORMER.items():
        module = sys.modules[f"tfgrad2.{former}"] = types.ModuleType(f"tfgrad2.{former}")
        vars(module).update(__path__=[], __getattr__=functools.partial(_find, homes))


def _find(homes: Mapping[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    module, _, attribute = homes[name].partition(":")
    return getattr(importlib.import_module(f"tfgrad2.{module}"), attribute)
