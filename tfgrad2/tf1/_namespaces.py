"""The modules of `tfgrad2.tf1`, as attributes and as imports.

A module that has not changed since TF 1.15 is TensorFlow's own. One that has is a `Namespace`, which looks
its names up in today's modules. Names here are spelt as the old program did: `tensorflow...` or `keras...`.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import sys
import types
from typing import Any, Iterable, Sequence

from tfgrad2._base import tf1_names, v1_imports
from tfgrad2.tf1 import _tf

_ABSENT: Any = object()


def install(package: types.ModuleType) -> types.ModuleType:
    """Set the process up for TF1, and return the module that takes the place of `package`."""
    sys.meta_path.insert(0, _Importer())
    if _tf.IS_TF1:
        return sys.modules["tensorflow"]
    root = Namespace("tensorflow", [_tf.set_up()])
    root.__doc__, root.__spec__ = package.__doc__, package.__spec__
    return root


class Namespace(types.ModuleType):
    """A module of TF 1.15, whose names come from the first of `sources` that has them.

    Only submodules are cached, so that `compat.patch` and mocks show through.
    """

    def __init__(self, old_name: str, sources: Sequence[Any]) -> None:
        super().__init__(v1_imports.tf1_name(old_name))
        self.__path__ = []
        self.__old_name, self.__sources = old_name, sources

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            exported = [name for source in self.__sources[:1] for name in _exported(source)]
            return exported + self.__children(tf1_names.MOVED)
        is_root = self.__old_name == "tensorflow"
        old_name = "keras" if is_root and name == v1_imports.STANDALONE_KERAS else f"{self.__old_name}.{name}"
        value = _look_up(old_name, self.__sources)
        if value is _ABSENT:
            reason = None if name.startswith("__") else tf1_names.why_missing(old_name)
            raise AttributeError(reason or f"module {self.__name__!r} has no attribute {name!r}")
        if isinstance(value, types.ModuleType):
            setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return sorted(set(self.__children(tf1_names.HOLD_MOVED_NAMES)).union(*map(dir, self.__sources)))

    def __children(self, old_names: Iterable[str]) -> list[str]:
        paths = (name.rpartition(".") for name in old_names)
        return [name for parent, _, name in paths if parent == self.__old_name]


def _exported(module: Any) -> Sequence[str]:
    return getattr(module, "__all__", None) or [name for name in dir(module) if not name.startswith("_")]


def _look_up(old_name: str, parents: Sequence[Any]) -> Any:
    """What a name is today, given the modules that make up its parent."""
    if tf1_names.MOVED.get(old_name) == "tensorflow":
        return sys.modules[v1_imports.TF1]
    if old_name in tf1_names.MOVED:
        found = [_load(name) for name in tf1_names.MOVED[old_name].split()]
    else:
        found = [_member(parent, old_name.rpartition(".")[2]) for parent in parents]
    found = [value for value in found if value is not _ABSENT]
    if not found:
        return Namespace(old_name, []) if old_name in tf1_names.HOLD_MOVED_NAMES else _ABSENT
    modules = [value for value in found if isinstance(value, types.ModuleType)]
    has_changed = old_name in tf1_names.MOVED or old_name in tf1_names.CHANGED_MODULES or len(modules) > 1
    return (
        Namespace(old_name, modules) if has_changed and isinstance(found[0], types.ModuleType) else found[0]
    )


def _load(name: str) -> Any:
    """The object that the right side of `tf1_names.MOVED` names."""
    package, *path = name.split(".")
    value = _tf.package(package)
    for part in path:
        # A submodule comes first: the attribute `tf_slim.layers` is not the package of that name.
        submodule = sys.modules.get(f"{value.__name__}.{part}") if package != "tensorflow" else None
        value = submodule or _member(value, part)
        if value is _ABSENT:
            break
    return value


def _member(module: Any, name: str) -> Any:
    """An attribute of a module, or else a submodule that has not been imported yet."""
    value = getattr(module, name, _ABSENT)
    submodule = _tf.submodule_name(module, name) if value is _ABSENT and not name.startswith("__") else None
    if submodule is None:
        return value
    try:
        return importlib.import_module(submodule)
    except ModuleNotFoundError as error:
        if error.name != submodule:
            raise
        return _ABSENT


def _submodule(name: str, old_name: str) -> Any:
    """What importing `name` gives on TensorFlow 2, once its parent is imported."""
    is_moved = any(prefix in tf1_names.MOVED for prefix in tf1_names.prefixes(old_name))
    if old_name.startswith("tensorflow.python.") and old_name in sys.modules and not is_moved:
        return sys.modules[old_name]  # On 2.0, the attribute `tensorflow.python.ops` is another module.
    parent_name, _, last = name.rpartition(".")
    parent = sys.modules[parent_name]
    return getattr(parent, last, None) if isinstance(parent, Namespace) else _member(parent, last)


class _Importer:
    """Makes `import tfgrad2.tf1.a.b` give the attribute `a.b`, and on TF 1.15 the module `tensorflow.a.b`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not name.startswith(f"{v1_imports.TF1}."):
            return None
        old_name = v1_imports.old_name(name)
        module = importlib.import_module(old_name) if _tf.IS_TF1 else _submodule(name, old_name)
        if isinstance(module, types.ModuleType):
            spec = importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]
            spec.loader_state = module
            return spec
        reason = tf1_names.why_missing(old_name)
        if reason:  # Not ModuleNotFoundError, whose message `from a import b` would replace.
            raise ImportError(reason, name=name)
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        """Python takes the result from `sys.modules`, and so leaves the real module's attributes alone."""
        sys.modules[placeholder.__name__] = placeholder.__spec__.loader_state
