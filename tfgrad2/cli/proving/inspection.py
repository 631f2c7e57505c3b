"""What a rule's function is called, where it is defined, and which data it reads besides its arguments."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import types
from typing import Any, Hashable, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._base.user_functions import unmarked
from tfgrad2._tf import stock
from tfgrad2._tf.tensors import is_eager
from tfgrad2.cli.proving.recording import digest
from tfgrad2.compat import named_gradients
from tfgrad2.overrides.hooks import op_tables
from tfgrad2.overrides.reachable import SCALARS, Path, is_a, reachable
from tfgrad2.overrides.rules import AsRegistered

_OBJECTS = 5000  # The most that a search for data looks at.
_WHOLE = ("scipy", "tfgrad2")  # All attributes of their objects count, whatever the code names.


def function_of(rule: Any) -> Any:
    """The user's function behind a rule, which may be a registered name."""
    if isinstance(rule, str):
        return named_gradients.registered_function(rule) or op_tables.find_gradient(rule)
    if isinstance(rule, AsRegistered):
        return rule.__func__ if rule.__self__ is None else types.MethodType(rule.__func__, rule.__self__)
    return unmarked(rule)


def forward_of(callback: Any) -> Any:
    """The user's function in a callback of `compat.py_func`, `compat.Defun` or a stock Defun."""
    owner: Any = getattr(callback, "__self__", None)
    if type(owner).__module__.startswith("tfgrad2."):
        return owner.func
    if isinstance(callback, functools.partial) and stock.is_library(module_of(callback)):
        return getattr(callback, "__wrapped__", callback)
    return unmarked(callback)


def identity(function: Any) -> Hashable:
    """A key for a function. `id` would not do, since a bound method is a new object at each access."""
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
    found = reachable(functions, _OBJECTS, _WHOLE).values
    arrays = map(_as_data, {id(value): value for _, value in found}.values())
    return frozenset(digest(array) for array in arrays if array is not None)


def state_of(functions: Sequence[Any]) -> dict[Path, object]:
    """A snapshot of what the functions can reach, for `changed_names`."""

    def key(value: Any) -> object:
        if type(value) in SCALARS or is_a(value, np.number):
            return repr(value)
        return id(value) if is_a(value, (np.ndarray, type, types.FunctionType)) else type(value)

    return {path: key(value) for path, value in reachable(functions, _OBJECTS, _WHOLE).values}


def changed_names(before: dict[Path, object], functions: Sequence[Any]) -> list[str]:
    """The globals, closure variables and attributes that have other values than in the snapshot `before`."""
    now = state_of(functions)
    changed = {path for path in before.keys() & now.keys() if before[path] != now[path]}
    names = []
    for path in (path for path in before if path in changed and path[:-1] not in changed):
        steps = [step[-1] if isinstance(step, tuple) else step for step in path]
        names += [step for step in steps if isinstance(step, str) and not step.startswith("__")][-1:]
    return list(dict.fromkeys(names))


def _as_data(value: Any) -> Any:
    if is_a(value, tf.Variable) or (is_a(value, tf.Tensor) and is_eager(value)):
        with contextlib.suppress(Exception):  # A handle has no value, nor has a graph's variable.
            value = np.asarray(value)
    if is_a(value, (float, np.floating)):
        return None if type(value)(f"{value:.5g}") == value or np.isnan(value) else np.float64(value)
    return value if is_a(value, np.ndarray) and value.dtype != object else None
