"""Look up TensorFlow's private names at first use, and patch its functions while any scope is open."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Dict, NamedTuple, Tuple

import tensorflow as tf

from tfgrad2._base.frames import module_of
from tfgrad2._base.user_functions import signature_of
from tfgrad2._tf import extras, patcher
from tfgrad2.errors import UnsupportedError
from tfgrad2.overrides._tf.state import Rules, current, using

KERAS_2 = ("tensorflow.python.keras", "keras", "keras.src", "tf_keras", "tf_keras.src")


class HookedCall(NamedTuple):
    """An intercepted call of a TensorFlow or Keras function."""

    original: Callable[..., Any]
    args: Tuple[Any, ...]  # noqa: UP006
    kwargs: Dict[str, Any]  # noqa: UP006
    caller: Any  # The calling frame.

    def proceed(self) -> Any:
        return self.original(*self.args, **self.kwargs)

    def proceed_under(self, rules: Rules | None) -> Any:
        with using(rules):
            return self.original(*self.args, **self.kwargs)

    def argument(self, index: int, name: str) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name)

    def with_argument(self, index: int, name: str, value: Any) -> HookedCall:
        if index < len(self.args):
            return self._replace(args=(*self.args[:index], value, *self.args[index + 1 :]))
        return self._replace(kwargs={**self.kwargs, name: value})

    @property
    def calling_module(self) -> str:
        return module_of(self.caller)


Handler = Callable[[Rules, HookedCall], Any]


def intercept(original: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    @functools.wraps(original)  # With TensorFlow's `__module__`, AutoGraph leaves the wrapper alone.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        rules = current()
        if rules is None:
            return original(*args, **kwargs)
        return handler(rules, HookedCall(original, args, kwargs, sys._getframe(1)))

    # Keras reads the parameters of a layer's `__init__` in a way that ignores `__wrapped__`.
    vars(wrapper)["__signature__"] = signature_of(original)
    return wrapper


#: The hooks of every scope.
COMMON = patcher.PatchSet()
#: Those of the scopes that look for activations, and of those with a key that is a layer class.
FOR_ACTIVATIONS, FOR_LAYERS = patcher.PatchSet(), patcher.PatchSet()
_declared: list[tuple[tuple[str, ...], Handler, bool]] = []
_needed: list[str] = []


def find(path: str) -> Any:
    """What `"module:name.name"` is under `tensorflow.python`, or None."""
    try:
        return extras.find(path)
    except (ImportError, AttributeError):
        return None


def unsupported(problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"Overriding gradients does not work on TensorFlow {tf.__version__}: {problem}. Upgrade tfgrad2, "
        "or replace the op with tfgrad2.with_gradient, which does not depend on these hooks."
    )


class PrivateModule:
    """A module under `tensorflow.python`, imported at first use. The first scope checks its `names`."""

    def __init__(self, module: str, *names: str) -> None:
        self._module = module
        _needed.extend(f"{module}:{name}" for name in names)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = find(f"{self._module}:{name}")
        if value is None:
            raise unsupported(f"it lacks {self._module}:{name}")
        vars(self)[name] = value
        return value


def hook(*paths: str, required: bool = True) -> Callable[[Handler], Handler]:
    """Declare that calls of a TensorFlow function go to the decorated handler when rules are in force.

    `paths` are the places where releases keep the function; the first that exists is used.
    """

    def declare(handler: Handler) -> Handler:
        _declared.append((paths, handler, required))
        return handler

    return declare


def add(owner: Any, name: str, handler: Handler) -> None:
    """Hook an attribute of a class or module that is at hand."""
    COMMON.add(patcher.Patch(owner, name, functools.partial(intercept, handler=handler)))


def locate() -> list[str]:
    """Find the places of the declared hooks, and return the required names that this TensorFlow lacks."""
    missing = [path for path in _needed if find(path) is None]
    for paths, handler, required in _declared:
        place = next(filter(None, map(_place, paths)), None)
        if place is not None:
            add(*place, handler)
        elif required:
            missing.append(paths[0])
    return missing


def _place(path: str) -> tuple[Any, str] | None:
    module, _, names = path.partition(":")
    parent, _, name = names.rpartition(".")
    owner = find(f"{module}:{parent}")
    return (owner, name) if owner is not None and name in vars(owner) else None
