"""Custom gradients for TensorFlow that give the same numbers in every mode, or a clear error.

Names load on first use, so that the command line and worker processes never import TensorFlow.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any, List

from tfgrad2._base import pickles as _pickles

__version__ = "0.1.0"

_pickles.add_former_modules()

if TYPE_CHECKING:
    from tfgrad2 import compat as compat
    from tfgrad2 import keras as keras
    from tfgrad2 import shapes as shapes
    from tfgrad2 import testing as testing
    from tfgrad2._base.user_functions import tf_fn
    from tfgrad2.core import with_gradient
    from tfgrad2.errors import ContractError, Error, OverrideWarning, StepWarning, UnsupportedError
    from tfgrad2.gradients.implicit import implicit
    from tfgrad2.gradients.jacobians import from_jacobian
    from tfgrad2.gradients.linear import linear
    from tfgrad2.gradients.numeric import finite_difference, spsa
    from tfgrad2.gradients.recipes import (
        clip_gradient,
        reverse_gradient,
        scale_gradient,
        straight_through,
    )
    from tfgrad2.op import Op
    from tfgrad2.overrides import OverriddenOp, deconvnet, guided_backprop, override_gradients
    from tfgrad2.routes import current_route

__all__ = [
    "ContractError",
    "Error",
    "Op",
    "OverriddenOp",
    "OverrideWarning",
    "StepWarning",
    "UnsupportedError",
    "clip_gradient",
    "current_route",
    "deconvnet",
    "finite_difference",
    "from_jacobian",
    "guided_backprop",
    "implicit",
    "linear",
    "override_gradients",
    "reverse_gradient",
    "scale_gradient",
    "spsa",
    "straight_through",
    "tf_fn",
    "with_gradient",
]

_SUBMODULES = ("compat", "keras", "shapes", "testing")
_NAMES = {
    "core": "with_gradient",
    "errors": "ContractError Error OverrideWarning StepWarning UnsupportedError",
    "_base.user_functions": "tf_fn",
    "gradients.implicit": "implicit",
    "gradients.jacobians": "from_jacobian",
    "gradients.linear": "linear",
    "gradients.numeric": "finite_difference spsa",
    "op": "Op",
    "overrides": "OverriddenOp deconvnet guided_backprop override_gradients",
    "gradients.recipes": "clip_gradient reverse_gradient scale_gradient straight_through",
    "routes": "current_route",
}
_HOME = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:  # A visible __getattr__ would make type checkers accept every misspelt name.

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"tfgrad2.{name}")
        if name not in _HOME:
            raise AttributeError(f"module 'tfgrad2' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"tfgrad2.{_HOME[name]}"), name)
        if "tfgrad2.core" in sys.modules:  # Whoever has ops can also load a Keras file that holds recipes.
            importlib.import_module("tfgrad2.keras")
        return value


def __dir__() -> List[str]:
    return sorted([*__all__, *_SUBMODULES, "__version__"])
