"""What a rule's function is called, where it is defined, and which data it reads besides its arguments."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import types
from typing import Any, Hashable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._base.user_functions import unmarked
from tfgrad2._tf import stock
from tfgrad2.cli.proving.recording import digest
from tfgrad2.compat import named_gradients
from tfgrad2.overrides.hooks import op_tables
from tfgrad2.overrides.rules import AsRegistered

_OBJECTS = 5000  # The most that a search for data looks at.
_NO_DATA = ("builtins", "numpy", "scipy", "math")  # Their functions and classes hold none of the user's.


def function_of(rule: Any) -> Any:
    """The user's function behind a rule, which may be a registered name."""
    if isinstance(rule, str):
        return named_gradients.registered_function(rule) or op_tables.find_gradient(rule)
    if isinstance(rule, AsRegistered):
        return rule.__func__ if rule.__self__ is None else types.MethodType(rule.__func__, rule.__self__)
    return unmarked(rule)


def identity(function: Any) -> Hashable:
    """A bound method is a new object at each access."""
    return id(getattr(function, "__self__", None)), id(getattr(function, "__func__", function))


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function if hasattr(function, "__name__") else type(function)


def module_of(function: Any) -> str:
    return getattr(_innermost(function), "__module__", None) or ""


def name_of(function: Any, label: str | None = None) -> str:
    """The function's name, or that of the built-in gradient `label`. A label of the user's may be random."""
    is_builtin = op_tables.is_op_type(label)
    if is_builtin and (function is None or stock.is_library(module_of(function))):
        return str(label)
    return _innermost(function).__name__


def location(function: Any) -> str:
    """Where the user defined a function or callable object. Empty for a library's."""
    inner = inspect.unwrap(_innermost(function))
    code = getattr(inner.__call__ if isinstance(inner, type) else inner, "__code__", None)
    return (
        ""
        if code is None or stock.is_library(module_of(inner))
        else place(code.co_filename, code.co_firstlineno)
    )


def place(path: str, line: int, start: str = os.getcwd()) -> str:
    """`path:line`, from the folder in which the command started if the file is in it."""
    return f"{path[len(start) + 1 :] if path.startswith(start + os.sep) else path}:{line}"


def data_of(functions: Sequence[Any]) -> frozenset[str]:
    """Digests of the arrays and computed numbers that the functions can reach by the names in their code.

    These may be random in each run of a program. A number of a few digits counts as part of the code.
    """
    names = {"__call__"}
    while True:  # An object may be met before the method that names its attributes.
        count, pending = len(names), list(functions)
        seen: dict[int, Any] = {}
        for item in pending:  # The list grows.
            if id(item) not in seen and len(seen) < _OBJECTS:
                seen[id(item)] = item
                with contextlib.suppress(Exception):  # An empty cell, or a proxy that refuses.
                    pending += _parts(item, names)
        if len(names) == count:
            return frozenset(digest(array) for array in map(_as_data, seen.values()) if array is not None)


def _parts(item: Any, names: set[str]) -> Iterator[Any]:
    """What `item` leads to. A function adds the names in its code to `names`."""
    if isinstance(item, (list, tuple, set, frozenset)):
        yield from item
    elif isinstance(item, dict):
        yield from item.values()
    elif isinstance(item, functools.partial):
        yield from (item.func, item.args, item.keywords)
    elif isinstance(item, (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property)):
        yield from (getattr(item, name, None) for name in ("__self__", "__func__", "fget"))
    elif isinstance(item, types.FunctionType):
        if _is_users(item.__globals__.get("__name__")):
            used = set(_names_in(item.__code__))
            names |= used
            yield from (item.__globals__[name] for name in used if name in item.__globals__)
        yield from (item.__defaults__, item.__kwdefaults__)
        if not item.__globals__.get("__name__", "").startswith("tensorflow"):
            yield from (cell.cell_contents for cell in item.__closure__ or ())
    elif isinstance(item, (types.ModuleType, type)):
        if _is_users(item.__module__ if isinstance(item, type) else item.__name__):
            yield from (value for name, value in list(vars(item).items()) if name in names)
    elif not tf.is_tensor(item):
        is_opaque = type(item).__module__.startswith(("scipy", "tfgrad2"))  # It is used as a whole.
        attributes = list(getattr(item, "__dict__", {}).items())
        yield from (value for name, value in attributes if is_opaque or name in names)
        yield from type(item).__mro__


def _is_users(module: str | None) -> bool:
    return not stock.is_library(module) and (module or "").partition(".")[0] not in _NO_DATA


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _as_data(item: Any) -> Any:
    if tf.is_tensor(item) and tf.executing_eagerly():
        with contextlib.suppress(Exception):  # A graph's tensor has no value.
            item = np.asarray(item)
    if isinstance(item, (float, np.floating)):
        return None if type(item)(f"{item:.5g}") == item or np.isnan(item) else np.float64(item)
    return item if isinstance(item, np.ndarray) and item.dtype != object else None
