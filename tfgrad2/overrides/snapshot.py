"""Record what a rule can read, to tell when a function that uses it has to be traced again.

A `lambda` in a training loop is a new object at each step, but needs no new trace. A `def` that reads a
changing number is the same object, and needs one.
"""

from __future__ import annotations

import types
from typing import Any, Collection, Hashable, Sequence

import numpy as np

from tfgrad2.overrides.reachable import ARRAYS, SCALARS, Path, is_a, is_compared_by_identity, reachable

# A snapshot is taken at each call of a function in a scope, so these bound its cost.
_MOST_VALUES = 500
_MOST_BYTES = 1 << 20


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


class Snapshot:
    """The code of some callables and the values that they can read, at one moment."""

    def __init__(self, roots: Sequence[Any]) -> None:
        values, self._is_complete = reachable(roots, _MOST_VALUES)
        self._is_cut_short = len(values) >= _MOST_VALUES
        first: dict[int, Path] = {}
        self._entries = {
            path: self._describe(value, first.setdefault(id(value), path)) for path, value in values
        }
        self.can_change = len(values) > len(roots)

    def _describe(self, value: Any, first_path: Path) -> Hashable:
        """One object, without its parts, which have entries of their own under its `first_path`."""
        kind = type(value)
        if kind in SCALARS:
            return _Same(kind), repr(value) if kind in (float, complex) else value
        if is_a(value, ARRAYS):
            array = np.asarray(value)
            if not array.dtype.hasobject and array.nbytes <= _MOST_BYTES:
                return _Same(kind), array.dtype, array.shape, array.tobytes()
            self._is_complete = False
            return _Same(value)
        if is_compared_by_identity(value):
            return _Same(value)
        if kind is types.FunctionType:
            return value.__code__, first_path
        container = next((base for base in (dict, list, tuple, set) if is_a(value, base)), None)
        return _Same(kind), container and container.__len__(value), first_path

    def fingerprint(self) -> Hashable:
        """Equal for callables that compute the same. None if that cannot be known."""
        return tuple(self._entries.items()) if self._is_complete else None

    def changes(self, earlier: Snapshot, ignored: Collection[Path] = ()) -> set[Path]:
        """The paths that now lead to another value, except those that start with one of `ignored`."""
        new, old = self._entries, earlier._entries
        if new == old:
            return set()
        is_partial = self._is_cut_short or earlier._is_cut_short
        paths = new.keys() & old.keys() if is_partial else new.keys() | old.keys()
        changed = {path for path in paths if new.get(path) != old.get(path)}
        return {path for path in changed if not any(path[:n] in ignored for n in range(1, len(path) + 1))}
