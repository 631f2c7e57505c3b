"""Replace attributes of TensorFlow and Keras, and put them back. All of tfgrad2's patches go through here.

Several patches of one attribute nest, and can be undone in any order. If another library has wrapped ours
in the meantime, both stay, so a replacement has to be harmless once its patch is undone.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from typing import Any, Callable, Iterator

import tensorflow as tf

from tfgrad2._tf import extras
from tfgrad2.errors import UnsupportedError

Function = Callable[..., Any]

lock = threading.RLock()

#: For each attribute, the patches that are applied to it, innermost first.
_applied: dict[tuple[int, str], list[Patch]] = {}
_UNSET = object()


def private(path: str) -> Any:
    """What `"module:name.name"` is under `tensorflow.python`."""
    try:
        return extras.find(path)
    except (ImportError, AttributeError):
        raise missing(path) from None


def missing(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"TensorFlow {tf.__version__} lacks {name}, so tfgrad2 cannot patch it or observe its gradients. "
        "Upgrade tfgrad2, or port the code with `tfgrad2 migrate`."
    )


class Patch:
    """Sets an attribute of a class or module to `wrap(its value)`. Both methods are safe to repeat."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self.owner = next((base for base in getattr(owner, "__mro__", ()) if name in vars(base)), owner)
        self.name, self._wrap = name, wrap
        self.original: Any = _UNSET
        self.replacement: Any = _UNSET
        try:
            self._read()
        except KeyError:
            raise missing(f"{owner.__name__}.{name}") from None

    def _read(self) -> Any:
        return vars(self.owner)[self.name]

    def _write(self, value: Any) -> None:
        setattr(self.owner, self.name, value)

    @property
    def is_outermost(self) -> bool:
        return self._read() is self.replacement

    def apply(self) -> None:
        with lock:
            stack = _applied.setdefault((id(self.owner), self.name), [])
            if self not in stack:
                stack.append(self)
                self._install()

    def _install(self) -> None:
        present = self._read()
        if present is not self.replacement:
            if present is not self.original:  # Else the replacement of last time still serves.
                self.replacement, self.original = self._wrap(present), present
            self._write(self.replacement)

    def revert(self) -> None:
        with lock:
            stack = _applied.get((id(self.owner), self.name), [])
            if self not in stack:
                return
            lifted = []
            for patch in reversed(stack[stack.index(self) :]):
                if not patch.is_outermost:
                    break
                patch._write(patch.original)
                lifted.append(patch)
            stack.remove(self)
            for patch in reversed(lifted):
                if patch is not self:
                    patch._install()


class BodyPatch(Patch):
    """Makes a function run `wrap(a copy of it)`, which also reaches those who hold a reference to it.

    The function must have no closure.
    """

    def __init__(self, function: Any, wrap: Callable[[Function], Function]) -> None:
        def forwarding(code: types.CodeType) -> types.CodeType:
            copy = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
            copy.__kwdefaults__ = function.__kwdefaults__
            # The code keeps the function's globals, so its target is a default, unused by the old code.
            function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "tfgrad2_target": wrap(copy)}
            return _forward.__code__

        super().__init__(function, "__code__", forwarding)

    def _read(self) -> Any:
        return self.owner.__code__


def _forward(*args: Any, tfgrad2_target: Function, **kwargs: Any) -> Any:
    return tfgrad2_target(*args, **kwargs)


class PatchSet:
    """Patches that are applied for as long as anybody holds the set."""

    def __init__(self) -> None:
        self.patches: list[Patch] = []
        self._holders: set[object] = set()

    def add(self, patch: Patch) -> None:
        """Add a patch, unless the set has one for that attribute."""
        with lock:
            if not any(other.owner is patch.owner and other.name == patch.name for other in self.patches):
                self.patches.append(patch)
                if self._holders:
                    patch.apply()

    def acquire(self, holder: object) -> None:
        with lock:
            is_first = not self._holders
            self._holders.add(holder)
            for patch in self.patches if is_first else ():
                patch.apply()

    def release(self, holder: object) -> None:
        """Undo `acquire`, even one that was interrupted."""
        with lock:
            if self._holders == {holder}:
                for patch in self.patches:
                    patch.revert()
            self._holders.discard(holder)


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """A context in which an attribute of a class or module is `wrap(its value)`."""
    patch = Patch(owner, name, wrap)
    try:
        patch.apply()
        yield
    finally:
        patch.revert()


def rebind(old: Function, new: Function) -> None:
    """Replace a function under every name that an imported module has for it."""
    for module in [tf, tf.compat.v1, *list(sys.modules.values())]:
        if issubclass(type(module), types.ModuleType):
            # Not vars(), which would load a lazy module.
            for name, value in list(object.__getattribute__(module, "__dict__").items()):
                if value is old:
                    setattr(module, name, new)
