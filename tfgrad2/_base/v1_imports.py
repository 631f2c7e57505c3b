"""Give chosen modules another TensorFlow when they import it. This imports no TensorFlow.

`--v1` and `compat.patch(v1=...)` give `tensorflow.compat.v1`, and `--tf1` gives `tfgrad2.tf1`.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import types
from pathlib import PurePath
from typing import Any, Iterator, Mapping, Sequence

from tfgrad2._base.frames import LIBRARIES

TF1 = "tfgrad2.tf1"
#: The submodule of `tfgrad2.tf1` that stands for the package `keras`.
STANDALONE_KERAS = "standalone_keras"

_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})

#: For each redirection in force: the names that it chooses, and whether it is that of `--tf1`.
_choices: list[tuple[Sequence[str], bool]] = []


def tf1_name(old: str) -> str:
    """`tfgrad2.tf1.nn` for `tensorflow.nn`, and `tfgrad2.tf1.standalone_keras.layers` for `keras.layers`."""
    package, dot, rest = old.partition(".")
    return f"{TF1}{dot}{rest}" if package == "tensorflow" else f"{TF1}.{STANDALONE_KERAS}{dot}{rest}"


def old_name(name: str) -> str:
    """The inverse of `tf1_name`."""
    return name.replace(tf1_name("keras"), "keras", 1).replace(TF1, "tensorflow", 1)


def ask_for_keras_2() -> None:
    """Have TensorFlow load `tf_keras`, if that is installed, in the place of Keras 3."""
    if importlib.util.find_spec("tf_keras"):
        os.environ["TF_USE_LEGACY_KERAS"] = "1"


def is_chosen(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a chosen module."""
    return any(_is_named(namespace, names) or (tf1 and _is_own_code(namespace)) for names, tf1 in _choices)


def _is_named(namespace: Mapping[str, Any], chosen: Sequence[str]) -> bool:
    """A module that runs by `-m` has two names."""
    names = (namespace.get("__name__"), getattr(namespace.get("__spec__"), "name", None))
    return any(f"{name}.".startswith(f"{each}.") for name in names for each in chosen)


def _is_own_code(namespace: Mapping[str, Any]) -> bool:
    """Whether a module is no part of an installed package. tfgrad2 and TensorFlow may run from source.

    The wrappers that `tf.load_op_library` generates have no file.
    """
    path = namespace.get("__file__")
    if not path or _is_named(namespace, ["tfgrad2", "tf_slim", *LIBRARIES]):
        return False
    return _INSTALL_FOLDERS.isdisjoint(PurePath(path).parts)


def is_module_name(name: object) -> bool:
    return isinstance(name, str) and all(part.isidentifier() for part in name.split("."))


@contextlib.contextmanager
def redirected(names: Sequence[str], tf1: bool = False) -> Iterator[None]:
    """Choose the modules and packages `names`, and with `tf1` also every module that is not installed.

    This wraps `__import__`, to reach imports in functions too.
    """
    if not (names or tf1):
        yield
        return
    stock, choice = builtins.__import__, (list(names), tf1)

    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package = name.partition(".")[0]
        is_statement = fromlist != []  # C code, such as pickle's, passes a list and then reads sys.modules.
        if not level and package in ("tensorflow", "keras") and is_statement and is_chosen(globals or {}):
            if any(is_tf1 for _, is_tf1 in _choices):
                module = stock(tf1_name(name), globals, locals, fromlist, level)
                return module if fromlist else sys.modules[tf1_name(package)]
            if package == "tensorflow":
                return _import_v1(name, fromlist) or stock(name, globals, locals, fromlist, level)
        return stock(name, globals, locals, fromlist, level)

    _choices.append(choice)
    builtins.__import__ = import_
    try:
        yield
    finally:
        _choices.remove(choice)
        if builtins.__import__ is import_:  # Under another wrapper it has to stay.
            builtins.__import__ = stock


def _import_v1(name: str, fromlist: Sequence[str] | None) -> Any:
    """What `__import__` returns for a chosen module, or None where that is what it returns for any other."""
    if hasattr(importlib.import_module("tensorflow"), "placeholder"):
        return None  # This is TF1, whose `tf.contrib` is not in `compat.v1`.
    v1, path = sys.modules["tensorflow"].compat.v1, name.split(".")[1:]
    found: Any = None
    if path[:1] != ["compat"]:
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), path, v1)
    if isinstance(found, types.ModuleType) and all(n == "*" or hasattr(found, n) for n in fromlist or ()):
        return found if fromlist else v1
    if path and fromlist:
        return None
    # As in `import tensorflow.python.ops.nn as nn`. Python finds a missing submodule by its parent's name.
    importlib.import_module(name)
    parent = types.ModuleType("tensorflow")
    vars(parent).update(__getattr__=functools.partial(getattr, v1), compat=sys.modules["tensorflow"].compat)
    return parent
