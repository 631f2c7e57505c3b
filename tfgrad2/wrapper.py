"""Callable objects that stand in for a function, under its name, and still let that function pickle."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import Any, Callable

import numpy as np


class Wrapper:
    """Has no `__wrapped__`: a `tf.function` that gets such an argument swaps in what it wraps."""

    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function: Callable[..., Any] = vars(self).pop("__wrapped__")
        self.__signature__ = signature_of(function) or inspect.signature(lambda *args, **kwargs: None)

    def __deepcopy__(self, memo: Any) -> Wrapper:
        return self  # As for any function.

    @property
    def _undecorated(self) -> Callable[..., Any]:
        """A copy of the function, named so that pickle finds it here although a decorator took its name."""
        if "_copy" not in vars(self):
            f: Any = self._function
            copy = types.FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, f.__closure__)
            functools.update_wrapper(copy, f)
            vars(copy).pop("__wrapped__")
            vars(copy).update(vars(f))
            copy.__kwdefaults__ = f.__kwdefaults__
            copy.__qualname__ = f"{f.__qualname__}._undecorated"
            vars(self).setdefault("_copy", copy)
        return vars(self)["_copy"]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name where another process can import it, else by the subclass's `__reduce__`."""
        # Before protocol 4, which cloudpickle always has, `_undecorated` is found by way of this object.
        if _found_under_name(self) is self and (self.__module__ != "__main__" or protocol < 4):
            return vars(self)["__qualname__"]
        return self.__reduce__()


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """None where Python cannot tell. So too for ufuncs, which have one on some NumPy versions only."""
    try:
        return None if isinstance(function, np.ufunc) else inspect.signature(function)
    except (TypeError, ValueError):
        return None


def portable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` in a form that both pickle and cloudpickle accept, even where a `Wrapper` has its name."""
    holder = _found_under_name(function) if isinstance(function, types.FunctionType) else None
    return holder._undecorated if isinstance(holder, Wrapper) and holder._function is function else function


def _found_under_name(function: Any) -> Any:
    found: Any = sys.modules.get(function.__module__)
    for part in getattr(function, "__qualname__", "<none>").split("."):
        found = getattr(found, part, None)
    return found
