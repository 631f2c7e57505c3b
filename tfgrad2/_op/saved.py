"""What NumPy code saves for its gradient: keeping it as it was, and carrying it through a graph.

In a graph it travels as a handle, a tensor of numbers. TensorFlow adopts an aligned array as a tensor's
memory, and lets go of it with the last tensor that uses it. The saved objects are dropped then: they live
exactly as long as the gradient can still be asked for.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import sys
import threading
import types
import weakref
from typing import Any, ContextManager, Iterator, Sequence

import numpy as np

from tfgrad2._base import structure
from tfgrad2._op import arrays
from tfgrad2.errors import ContractError, UnsupportedError

HANDLE = np.dtype(np.int64)

#: How many objects deep arrays are looked for.
_DEPTH = 3
#: How many objects that no backward pass has come for stay pinned.
_MOST_STALE = 1024

_objects: weakref.WeakValueDictionary[int, Saved] = weakref.WeakValueDictionary()
_numbers = itertools.count(secrets.randbits(62))  # Another process's handle must find nothing here.


class Saved:
    """One call's saved value, with the means to undo or notice later changes to its arrays.

    An array in a tuple, list or dict is copied if anything else could write to it. An array in another
    object cannot be replaced, so its checksum is kept.

    Args:
        holder: A list whose one item is the value, to which the caller keeps no other reference.
        inputs: The arrays that `fwd` was given, which nothing changes.
    """

    def __init__(self, holder: list[Any], inputs: Sequence[Any]) -> None:
        self.passes = 0
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._checksums: dict[int, tuple[Any, bytes]] = {}
        self._private: list[Any] = []
        constant = {id(_owner(array)) for array in inputs}
        for array, is_shared, depth in list(_arrays(holder, False, 0, set())):
            owner = _owner(array)
            if id(owner) in constant or (owner.flags.owndata and not owner.flags.writeable):
                continue
            if not is_shared and array.base is None:
                self._private += [] if depth else [array]
            elif depth:
                self._checksums[id(array)] = array, arrays.checksum(array)
            else:
                self._copies[id(array)] = array, array.copy("K")
        self._value = holder[0]
        # Its containers as they are now, in case a later call puts another array in one.
        self._outline = structure.copy(self._value) if self._copies else self._value

    @contextlib.contextmanager
    def opened(self, name: str) -> Iterator[Any]:
        """The value as `fwd` returned it, for one backward pass."""
        if any(arrays.checksum(array) != before for array, before in self._checksums.values()):
            raise ContractError(
                f"{name}: an array in what fwd saved has changed since, so the gradient would be wrong. "
                "Save a .copy() of a buffer that is reused, and do not write to op.saved."
            )
        self.passes += 1
        in_objects, value = list(self._checksums.values()), self._restored()
        for array in self._private:  # Only the gradient can change these, and it may run again.
            if array.nbytes <= arrays.COPIED_BYTES:
                self._copies[id(array)] = array, array.copy("K")
            else:
                self._checksums[id(array)] = array, arrays.checksum(array)
        self._private = []
        yield value
        for array, _ in in_objects:  # What the gradient does to an object's arrays is that object's business.
            self._checksums[id(array)] = array, arrays.checksum(array)

    def _restored(self) -> Any:
        """The value itself if its arrays are unchanged, and else one that holds their copies."""
        if not self._copies:
            return self._value
        present = set(map(id, structure.flatten(self._value)))
        pairs = self._copies.items()
        changed = {key: kept for key, (array, kept) in pairs if key not in present or _differ(array, kept)}
        if not changed:
            return self._value
        return structure.copy(self._outline, lambda v: changed[id(v)].copy("K") if id(v) in changed else v)


def _arrays(parent: Any, is_shared: bool, depth: int, seen: set[int]) -> Iterator[tuple[Any, bool, int]]:
    """Each array below a container: whether something else can reach it, and how many objects it is in."""
    children = structure.children(parent)
    for index in range(len(children)):
        shared = is_shared or _references(children, index) > _UNSHARED
        child = children[index]
        if isinstance(child, np.ndarray):
            yield child, shared, depth
        elif id(child) not in seen and structure.is_container(child):
            seen.add(id(child))
            yield from _arrays(child, shared, depth, seen)
        elif id(child) not in seen and depth < _DEPTH and _has_attributes(child):
            seen.add(id(child))
            yield from _arrays(vars(child), shared, depth + 1, seen)


def _has_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, (type, types.ModuleType, types.FunctionType))


def _references(children: list[Any], index: int) -> int:
    return sys.getrefcount(children[index])


#: What is counted for the child of one parent. Measured, since it differs between Python versions.
_UNSHARED = _references([np.empty(0)] * 2, 0)


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _differ(array: Any, copy: Any) -> bool:
    return array.shape != copy.shape or array.tobytes() != copy.tobytes()


def box(value: Saved) -> Any:
    """One object as an array with no dimensions, which can be stacked and indexed like any other."""
    boxed = np.empty((), object)
    boxed[()] = value
    return boxed


def issue(boxes: Any) -> Any:
    """An array of handles, for an array of objects."""
    numbers, held = [next(_numbers) for _ in range(boxes.size)], list(boxes.flat)
    _objects.update(zip(numbers, held))
    handles = arrays.aligned(boxes.shape, HANDLE)
    handles.flat = numbers
    weakref.finalize(handles.base, held.clear).atexit = False
    return handles


def redeem(handles: Any, name: str) -> Any:
    boxes = np.empty(handles.shape, object)
    for index in np.ndindex(handles.shape):
        try:
            boxes[index] = _objects[int(handles[index])]
        except KeyError:
            raise UnsupportedError(
                f"{name}: what fwd saved is gone, because TensorFlow moved its handle to another device or "
                "process. Keep the op on one CPU, or recompute the value in grad instead of using saves=True."
            ) from None
    return boxes


def opened(handle: Any, name: str) -> ContextManager[Any]:
    """The value behind one handle that an op has received as an input."""
    return redeem(np.asarray(handle), name)[()].opened(name)


class Pins:
    """A callback that passes handles on, and holds their objects, for handles that move to another device.

    The move frees the array that the objects live by. These stay until a later forward pass finds them used.
    """

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._held: list[Saved] = []

    def __call__(self, handles: Any) -> Any:
        handles = np.array(handles)
        with self._lock:
            if self._held and self._held[-1].passes:  # A backward pass starts with the latest.
                self._held = [value for value in self._held if not value.passes][-_MOST_STALE:]
            self._held += list(redeem(handles, self._name).flat)
        return handles
