"""Tell when two functions are one rule: the same code, and the same values in everything that it can read.

A `lambda` in a training loop is a new object at each step, but needs no new trace. Where the values cannot
be compared for certain, there is no fingerprint, and the function only equals itself.
"""

from __future__ import annotations

import dis
import functools
import types
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from tfgrad2._base.frames import LIBRARIES

_MOST_VALUES = 500
_MOST_BYTES = 1 << 20
_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_TRUSTED = (*LIBRARIES, "tfgrad2")  # What their functions read is in the graph, not in Python.
_PURE = ("builtins", "math", "_operator", "numpy")
_REFLECTION = frozenset(
    {"eval", "exec", "getattr", "globals", "hasattr", "input", "open", "vars", "__dict__"}
)


class _Incomparable(Exception):
    pass


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def fingerprint(function: Callable[..., Any]) -> object:
    """A hashable value that is equal for functions that compute the same, or None."""
    names: set[str] = set()
    try:
        while True:  # Any code may read an attribute of any object, so go on until no new name turns up.
            count, found = len(names), _Walk(names).describe(function)
            if len(names) == count:
                return found if names.isdisjoint(_REFLECTION) else None
    except (_Incomparable, RecursionError):
        return None


def _names_in(code: types.CodeType) -> Iterator[str]:
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:  # What it imports is in no namespace yet.
        raise _Incomparable
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _belongs_to(module: str | None, packages: tuple[str, ...]) -> bool:
    return (module or "").partition(".")[0] in packages and not (module or "").startswith("numpy.random")


class _Walk:
    """Describes the values that a function can reach. `names` collects the names that it reads."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._visited: dict[int, tuple[int, object]] = {}
        self._budget = _MOST_VALUES

    def describe(self, value: Any) -> object:
        self._budget -= 1
        if self._budget < 0:
            raise _Incomparable
        kind = type(value)
        if kind in _SCALARS:
            return kind, repr(value)
        if isinstance(value, (np.ndarray, np.generic)):
            if value.dtype.hasobject or value.nbytes > _MOST_BYTES:
                raise _Incomparable
            return kind, value.dtype, value.shape, value.tobytes()
        if tf.is_tensor(value) or isinstance(value, (tf.DType, np.dtype, np.ufunc)) or _is_variable(value):
            return _Same(value)
        if id(value) in self._visited:
            return "again", self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        if isinstance(value, tuple) or kind in (list, set, frozenset):
            return kind, tuple(map(self.describe, value))
        if kind is dict:
            return kind, tuple((self.describe(key), self.describe(item)) for key, item in value.items())
        return self._callable(value) or self._namespace(value)

    def _callable(self, value: Any) -> object:
        if isinstance(value, (types.MethodType, staticmethod, classmethod)):
            return type(value), self.describe((value.__func__, getattr(value, "__self__", None)))
        if isinstance(value, property):
            return property, self.describe(value.fget)
        if isinstance(value, functools.partial):
            return functools.partial, self.describe((value.func, value.args, value.keywords))
        if isinstance(value, types.FunctionType):
            if _belongs_to(value.__globals__.get("__name__"), (*_TRUSTED, "numpy")):
                wraps_users = not _belongs_to(value.__module__, (*_TRUSTED, "numpy"))
                return _Same(value), self._closure(value) if wraps_users else None
            read = set(_names_in(value.__code__))
            self._names.update(read)
            captured = self.describe((value.__defaults__, value.__kwdefaults__)), self._closure(value)
            return (
                value.__code__,
                captured,
                self._entries(value.__globals__, read),
                self._entries(vars(value)),
            )
        is_method = not isinstance(getattr(value, "__self__", None), (types.ModuleType, type(None)))
        if callable(value) and not is_method and not isinstance(value, type):
            return _Same(value) if _belongs_to(getattr(value, "__module__", None), _PURE) else None
        return None

    def _closure(self, function: types.FunctionType) -> object:
        try:
            return tuple(self.describe(cell.cell_contents) for cell in function.__closure__ or ())
        except ValueError:  # A cell that is not filled yet.
            raise _Incomparable from None

    def _namespace(self, value: Any) -> object:
        """A module, a class or an instance, by the attributes that the code names."""
        if isinstance(value, types.ModuleType):
            return _Same(value), None if _belongs_to(value.__name__, _TRUSTED) else self._entries(vars(value))
        if isinstance(value, type):
            if _belongs_to(value.__module__, (*_TRUSTED, *_PURE)):
                return _Same(value)
            return _Same(value), tuple(map(self._members, value.__mro__[:-1]))
        if not hasattr(value, "__dict__") or _belongs_to(type(value).__module__, (*_TRUSTED, *_PURE)):
            raise _Incomparable
        self._names.update(["call"] if callable(value) else [])  # A Keras layer's `__call__` runs it.
        return self.describe(type(value)), self._entries(vars(value))

    def _members(self, base: type) -> object:
        if _belongs_to(base.__module__, (*_TRUSTED, *_PURE, "types")):
            if base.__module__ == "builtins" or not self._names.isdisjoint(vars(base)):
                raise _Incomparable
            return None
        special = {name for name, member in vars(base).items() if name.startswith("__") and callable(member)}
        return self._entries(vars(base), self._names | (special - {"__init__", "__repr__", "__eq__"}))

    def _entries(self, namespace: Mapping[str, Any], names: set[str] | None = None) -> object:
        chosen = sorted((self._names if names is None else names).intersection(namespace))
        return tuple((name, self.describe(namespace[name])) for name in chosen)


def _is_variable(value: Any) -> bool:
    """Keras 3 has variables of its own."""
    return type(value).__name__ == "Variable" and _belongs_to(type(value).__module__, _TRUSTED)
