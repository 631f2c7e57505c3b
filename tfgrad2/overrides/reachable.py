"""Find the values that functions can read, without running any of the user's code.

The walk follows closures, defaults, containers, and the globals and attributes whose names occur in the
code. It reads namespaces directly, so no property, `__getattr__` or `__hash__` of the user's runs.
"""

from __future__ import annotations

import dis
import functools
import os
import types
from typing import Any, Hashable, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import numpy as np
import tensorflow as tf

from tfgrad2._base.frames import LIBRARIES

#: The names, keys and positions that lead from a function to a value.
Path = Tuple[Hashable, ...]
Parts = Iterable[Tuple[Hashable, Any]]

SCALARS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range})
ARRAYS = (np.ndarray, np.generic)

_TENSORS = (tf.Tensor, tf.Variable, tf.DType, np.dtype, np.ufunc)
#: What their code reads is in the graph, not in Python.
_FRAMEWORKS = (*LIBRARIES, "tfgrad2")
#: Their functions and classes read nothing of the user's but their arguments.
_STATELESS = (*_FRAMEWORKS, "builtins", "math", "numpy", "scipy", "_operator")
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_REFLECTION = frozenset(
    {"eval", "exec", "getattr", "globals", "hasattr", "input", "open", "vars", "__dict__"}
)
_NEVER_CALLED_BY_A_RULE = frozenset({"__init__", "__new__", "__repr__", "__eq__", "__annotate_func__"})
_READING_METHODS = frozenset({"__call__", "__getattr__", "__getitem__", "__iter__", "__next__"})
_ITERABLES: tuple[Any, ...] = (list, tuple, set, frozenset)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
}


class Reach(NamedTuple):
    """What some functions can read.

    Attributes:
        values: Every object on the way, nearest first, with its path. One that is met twice is listed twice.
        is_complete: False if they may also read state that cannot be seen, such as an iterator's.
    """

    values: list[tuple[Path, Any]]
    is_complete: bool


def reachable(functions: Sequence[Any], limit: int, whole: Sequence[str] = ()) -> Reach:
    """Walk from some callables.

    Args:
        functions: Where to start.
        limit: The most values to list.
        whole: Packages whose objects are used as a whole, so that all of their attributes count.
    """
    names: set[str] = set()
    while True:  # Any code may read an attribute of any object, so go on until no new name turns up.
        count, walk = len(names), _Walk(names, whole)
        values = walk.run(functions, limit)
        if len(names) == count:
            return Reach(values, walk.is_complete and names.isdisjoint(_REFLECTION))


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance`, which would ask the value for its `__class__`."""
    return issubclass(type(value), kinds)


def _of_class(cls: type, attribute: str) -> Any:
    """An attribute that every class has, read past its metaclass."""
    return vars(type)[attribute].__get__(cls)


def _package(module: object) -> str:
    if type(module) is not str or module.startswith("numpy.random"):  # That one has state.
        return ""
    return module.partition(".")[0]


def _package_of(cls: type) -> str:
    return _package(_of_class(cls, "__module__"))


def _is_stateless(value: Any) -> bool:
    """Whether a function is a library's, whose code is not followed."""
    return _package(value.__globals__.get("__name__")) in _STATELESS


def is_compared_by_identity(value: Any) -> bool:
    """Whether the parts that the walk finds do not tell this object from another of its class."""
    if is_a(value, types.FunctionType):
        return _is_stateless(value)
    if type(value) in (dict, *_ITERABLES, *_WRAPPERS):
        return False
    return is_a(value, (type, types.ModuleType)) or _package_of(type(value)) in _STATELESS


def _is_standard(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_STANDARD_LIBRARY) and "-packages" not in code.co_filename


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    names = set(code.co_names)
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:  # What it imports is in no namespace yet.
        names.add("globals")
    return frozenset(names.union(*(_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))))


def _namespace(value: Any) -> Mapping[str, Any] | None:
    """The `__dict__` of an instance, if it has a plain one."""
    for base in _of_class(type(value), "__mro__"):
        descriptor = _of_class(base, "__dict__").get("__dict__")
        if is_a(descriptor, (types.GetSetDescriptorType, types.MemberDescriptorType)):
            found = descriptor.__get__(value)
            return found if type(found) is dict else None
    return None


class _Walk:
    """One pass. It follows the attributes in `names`, and adds those that it finds in code."""

    def __init__(self, names: set[str], whole: Sequence[str]) -> None:
        self._names, self._whole = names, whole
        self.is_complete = True

    def run(self, functions: Sequence[Any], limit: int) -> list[tuple[Path, Any]]:
        values: list[tuple[Path, Any]] = [((index,), function) for index, function in enumerate(functions)]
        seen = set()
        for path, value in values:  # The list grows.
            if type(value) in SCALARS or id(value) in seen:
                continue
            seen.add(id(value))
            for step, part in self._parts(value):
                if len(values) >= limit:
                    self.is_complete = False
                    return values
                values.append(((*path, step), part))
        return values

    def _parts(self, value: Any) -> Parts:
        if is_a(value, ARRAYS) or is_a(value, _TENSORS):
            return ()
        if is_a(value, types.FunctionType):
            return self._of_function(value)
        if is_a(value, types.ModuleType):
            namespace = _namespace(value) or {}
            return () if _package(namespace.get("__name__")) in _FRAMEWORKS else self._named(namespace)
        if is_a(value, type):
            return self._of_class(value)
        for kind, attributes in _WRAPPERS.items():
            if type(value) is kind:
                return [(name, getattr(value, name)) for name in attributes]
        if is_a(value, types.BuiltinFunctionType):
            if value.__self__ is not None and not is_a(value.__self__, types.ModuleType):
                self.is_complete = False
                return [("__self__", value.__self__)]
            self.is_complete &= _package(value.__module__) in _STATELESS
            return ()
        return self._of_instance(value)

    def _named(self, namespace: Mapping[str, Any], names: Iterable[str] | None = None) -> Parts:
        chosen = sorted(name for name in (self._names if names is None else names) if name in namespace)
        return [(name, namespace.get(name)) for name in chosen]

    def _of_function(self, function: Any) -> Iterator[tuple[Hashable, Any]]:
        code = function.__code__
        if _is_stateless(function):
            package = _package(function.__module__)
            if package in _STATELESS and package not in self._whole:  # Else it wraps one of the user's.
                return
        elif _is_standard(code):
            self.is_complete = False
        else:
            self._names.update(_names_in(code))
            yield from self._named(function.__globals__, _names_in(code))
            yield from ((("attribute", name), value) for name, value in self._named(vars(function)))
        yield "__defaults__", function.__defaults__
        yield "__kwdefaults__", function.__kwdefaults__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            try:
                yield ("cell", name), cell.cell_contents
            except ValueError:  # It is not filled yet.
                self.is_complete = False

    def _of_class(self, cls: type) -> Iterator[tuple[Hashable, Any]]:
        if _package_of(cls) in _STATELESS:
            return
        for index, base in enumerate(_of_class(cls, "__mro__")[:-1]):
            members = _of_class(base, "__dict__")
            if _package_of(base) in _STATELESS:
                self.is_complete &= base in (*_ITERABLES, dict) or self._names.isdisjoint(members)
                continue
            special = {
                name
                for name, member in members.items()
                if name in _READING_METHODS or (name.startswith("__") and is_a(member, types.FunctionType))
            }
            for name, member in self._named(members, self._names | (special - _NEVER_CALLED_BY_A_RULE)):
                if not is_a(member, types.MemberDescriptorType):
                    yield (index, name), member

    def _of_instance(self, value: Any) -> Iterator[tuple[Hashable, Any]]:
        kind, package = type(value), _package_of(type(value))
        if package in LIBRARIES and _of_class(kind, "__name__") in ("ListWrapper", "_DictWrapper"):
            yield "contents", dict(value) if hasattr(value, "keys") else list(value)  # A layer's attribute.
            return
        if package in LIBRARIES and _of_class(kind, "__name__") == "Variable":  # Keras 3 has its own.
            return
        container = next((base for base in (dict, *_ITERABLES) if is_a(value, base)), None)
        if container is dict:
            for index, (key, item) in enumerate(list(dict.items(value))):
                if type(key) not in SCALARS:
                    yield ("key", index), key
                yield ("item", key) if type(key) in SCALARS else index, item
        elif container is not None:
            yield from enumerate(list(container.__iter__(value)))
        if kind is container:
            return
        namespace = _namespace(value)
        if package in _STATELESS:
            self.is_complete &= kind is type(np.sum)  # From NumPy 1.25, its functions are objects.
        elif callable(value):
            self._names.add("call")  # A Keras layer's `__call__` runs it.
        yield "__class__", kind
        yield from self._named(namespace or {}, list(namespace or ()) if package in self._whole else None)
        has_slots = False
        for base in _of_class(kind, "__mro__"):
            members = _of_class(base, "__dict__")
            has_slots |= "__slots__" in members
            for name, slot in self._named(members) if "__slots__" in members else ():
                if is_a(slot, types.MemberDescriptorType):
                    try:
                        yield name, slot.__get__(value)
                    except AttributeError:  # It is not set.
                        continue
        # An object that is written in C has state of its own.
        self.is_complete &= namespace is not None or has_slots or package == "numpy"
