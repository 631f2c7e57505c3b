"""What a function can reach beside its arguments: its closure, its globals and its `self`.

NumPy reads a tensor's memory without any call that Python could see, so the code has to be read instead.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import numbers
import types
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from tfgrad2._base import structure
from tfgrad2._base.user_functions import unmarked

#: Their functions are not read.
_LIBRARIES = frozenset({"keras", "math", "numpy", "scipy", "tensorflow", "tensorflow_core", "tf_keras"})
#: Attributes and functions that take no values from a tensor.
_BLIND = frozenset(
    {"device", "dtype", "empty_like", "get_shape", "len", "name", "ndim", "ones_like", "shape", "size"}
    | {"stop_gradient", "zeros_like"}
)
_HARMLESS = (abs, enumerate, isinstance, len, list, map, max, min, range, reversed, sum, tuple, zip)
#: Instructions and methods by which code leaves a value behind.
_STORES = frozenset({"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR"})
_STORING = frozenset({"add_loss", "append", "extend", "insert", "setdefault", "update"})
_MOST_VALUES = 256
_UNKNOWN = object()


class _Key(NamedTuple):
    """A constant subscript, as a step of a `_Path`."""

    value: Any


class _Path(NamedTuple):
    """An expression such as `self.table["w"]`: a variable, and attributes and subscripts of it."""

    scope: str
    name: str
    steps: list[Any]
    is_blind: bool  # It is the argument of a function in `_BLIND`.


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> tuple[list[_Path], frozenset[str]]:
    """The paths in some code and in the code inside it, and all the names in it."""
    paths: list[_Path] = []
    steps: list[Any] | None = None
    names, previous = set(code.co_names), None
    instructions = [i for i in dis.get_instructions(code) if i.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for instruction, following in zip(instructions, instructions[1:]):
        kind, value = instruction.opname, instruction.argval
        if kind in ("LOAD_GLOBAL", "LOAD_DEREF", "IMPORT_NAME") or "LOAD_FAST" in kind:
            steps, name = [], value[-1] if isinstance(value, tuple) else value
            paths.append(_Path(kind, name, steps, previous in _BLIND))
        elif steps is not None and kind in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(value)
        elif steps is not None and kind in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_subscript(following):
            steps.append(_Key(value))
        elif not (steps and isinstance(steps[-1], _Key) and _is_subscript(instruction)):
            steps = None
        previous = value if isinstance(value, str) and kind != "LOAD_CONST" else None
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_paths, inner_names = _read(inner)
            paths += [path for path in inner_paths if "LOAD_FAST" not in path.scope]
            names |= inner_names
    first = code.co_varnames[:1]
    return [p for p in paths if "LOAD_FAST" not in p.scope or p.name in first], frozenset(names)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _package(value: Any) -> str:
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    package = "numpy" if isinstance(value, np.ufunc) and not module else str(module).partition(".")[0]
    if isinstance(value, types.FunctionType) and package in _LIBRARIES:
        # A wrapper may have taken the `__module__` of a library's function.
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return package


def _follow(value: Any, steps: list[Any]) -> Any:
    """The value at the end of a path, or where it can only be followed by running code."""
    for step in steps:
        if isinstance(step, _Key):
            if type(value) not in (dict, list, tuple) or step.value not in structure.keys(value):
                return value
            value = value[step.value]
        elif step in _BLIND and hasattr(type(value), "dtype"):
            return None
        elif isinstance(value, types.ModuleType) and _package(value) in _LIBRARIES:
            return value
        elif step in getattr(value, "__dict__", ()):
            value = vars(value)[step]
        elif isinstance(getattr(type(value), step, None), types.FunctionType):
            return value if hasattr(type(value), "dtype") else getattr(value, step)
        else:
            return _UNKNOWN if step in ("append", "extend", "add", "clear") else value
    return value


def _used_by(function: Any, bound: tuple[Any, ...]) -> Iterator[Any]:
    code = function.__code__
    for scope, name, steps, is_blind in _read(code)[0]:
        if scope == "LOAD_GLOBAL":
            value = function.__globals__.get(name, getattr(builtins, name, _UNKNOWN))
        elif scope == "IMPORT_NAME":
            value = _UNKNOWN
        elif name in code.co_freevars:
            try:
                value = function.__closure__[code.co_freevars.index(name)].cell_contents
            except ValueError:  # It is not assigned yet.
                value = _UNKNOWN
        elif bound and code.co_varnames[:1] == (name,):
            value = bound[0]
        else:
            continue
        value = _follow(value, steps)
        if not (is_blind and hasattr(type(value), "dtype")):
            yield value
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()


def reached(function: Any, bound: tuple[Any, ...] = ()) -> tuple[list[Any], set[str]]:
    """The values that a function and the functions that it calls refer to, and the names in their code."""
    pending: list[tuple[Any, tuple[Any, ...]]] = [(unmarked(function), bound)]
    seen = set()
    leaves: list[Any] = []
    names: set[str] = set()
    while pending:
        value, bound = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if len(seen) > _MOST_VALUES:
            return [*leaves, _UNKNOWN], names
        inner: Any = ()
        if isinstance(value, types.FunctionType) and _package(value) not in _LIBRARIES:
            inner = _used_by(value, bound)
            names |= _read(value.__code__)[1]
        elif isinstance(value, types.MethodType):
            pending.append((value.__func__, (value.__self__,)))
        elif isinstance(value, functools.partial):
            inner = (value.func, *value.args, *value.keywords.values())
        elif structure.is_container(value) and len(value) <= _MOST_VALUES:
            inner = structure.children(value) or [None]  # It may be filled later.
        else:
            leaves.append(value)
            if isinstance(type(value).__call__, types.FunctionType) and _package(value) != "tfgrad2":
                pending.append((type(value).__call__, (value,)))
        pending += [(item, ()) for item in inner]
    return leaves, names


def are_libraries(values: list[Any]) -> bool:
    """Whether values are only libraries and their functions, which no tensor will take the place of."""
    is_code = [callable(value) or isinstance(value, types.ModuleType) for value in values]
    return all(is_code) and all(_package(value) in ("builtins", "math", "numpy", "scipy") for value in values)


@functools.lru_cache(maxsize=1024)
def _stores(code: types.CodeType) -> bool:
    steps = [step for step in dis.get_instructions(code) if step.argval not in code.co_cellvars]
    return not _STORING.isdisjoint(code.co_names) or any(step.opname in _STORES for step in steps)


def stores_of(function: Any, bound: tuple[Any, ...]) -> Callable[[], list[Any]] | None:
    """If a function's own code may leave values behind, a function that lists what its stores hold."""
    function = unmarked(function)
    if isinstance(function, types.MethodType):
        function, bound = function.__func__, (function.__self__,)
    if not isinstance(function, types.FunctionType) or _package(function) in _LIBRARIES:
        return None
    if not _stores(function.__code__):
        return None

    def held() -> list[Any]:
        found = [*bound, *(function.__globals__.get(name) for name in function.__code__.co_names)]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                found.append(cell.cell_contents)
        for value in found:  # Breadth first, since the list grows.
            if len(found) > 4 * _MOST_VALUES:
                break
            if structure.is_container(value):
                found += structure.children(value)[-_MOST_VALUES:]
            elif not isinstance(value, (type, types.ModuleType, types.FunctionType)):
                found += getattr(value, "__dict__", {}).values()
        return found

    return held


def is_confined(
    function: Any, packages: tuple[str, ...], is_allowed: Callable[[Any], bool], forbidden: frozenset[str]
) -> bool:
    """Whether a function can run nothing but the code of `packages`, and none of it by a `forbidden` name.

    Beside that code, it may refer to plain constants and to the values that `is_allowed` accepts.
    """

    def is_known(value: Any) -> bool:
        if value is None or isinstance(value, (numbers.Number, str)) or is_allowed(value):
            return True
        if isinstance(value, type) and issubclass(value, Exception):
            return True
        is_code = callable(value) or isinstance(value, types.ModuleType)
        if is_code and _package(value) in packages:
            return forbidden.isdisjoint(getattr(value, "__name__", "").split("."))
        return any(value is harmless for harmless in _HARMLESS)

    leaves, names = reached(function)
    return forbidden.isdisjoint(names) and all(map(is_known, leaves))
