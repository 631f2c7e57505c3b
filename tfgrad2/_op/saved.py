"""What NumPy code saves for its gradient: keeping it as it was, and carrying it through a graph.

In a graph it travels as a handle, a tensor of numbers. TensorFlow adopts an aligned array as a tensor's
memory, and lets go of it with the last tensor that uses it. The saved objects are dropped then: they live
exactly as long as the gradient can still be asked for.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import secrets
import sys
import threading
import weakref
from typing import Any, ContextManager, Iterator, Sequence

import numpy as np

from tfgrad2._base import structure
from tfgrad2._op import arrays, home_threads
from tfgrad2.errors import UnsupportedError

HANDLE = np.dtype(np.int64)

#: How many objects that no backward pass has come for stay pinned.
_MOST_STALE = 1024
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_objects: weakref.WeakValueDictionary[int, Saved] = weakref.WeakValueDictionary()
_numbers = itertools.count(secrets.randbits(62))  # Another process's handle must find nothing here.


#: The copy of each shared array, by its place in memory, for as long as a `Saved` holds that copy.
_copies: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class Saved:
    """One call's saved value. Each backward pass sees the arrays in its containers as `fwd` returned them.

    Args:
        holder: A list whose one item is the value, to which the caller keeps no other reference.
        inputs: The arrays that `fwd` was given, which nothing changes.
        writes: The op's record; None if no backward pass can follow, so that nothing needs a copy.
    """

    def __init__(self, holder: list[Any], inputs: Sequence[Any], writes: arrays.WriteRecord | None) -> None:
        self._home = home_threads.current()
        self.passes, self._writes = 0, writes
        #: By id, each array that has changed or that other code can reach, with a copy of it.
        self._copies: dict[int, tuple[Any, Any]] = {}
        #: The arrays that only the gradient can change.
        self._private: list[Any] = []
        constant = {id(_owner(array)) for array in inputs}
        for array, is_shared in list(_arrays(holder, False, set())) if writes else ():
            if id(_owner(array)) in constant or _is_read_only(_owner(array)):
                continue
            if is_shared or array.base is not None:
                self._copies[id(array)] = array, _copy_of(array)
            else:
                self._private.append(array)
        self._value = holder[0]
        # Its containers as they are now, in case a later call puts another array in one.
        self._outline = structure.copy(self._value) if self._copies else self._value

    def __del__(self) -> None:
        if self._home is not None:
            self._home.release(vars(self).clear)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """The value for one backward pass. If that pass writes to it, the next one is not affected."""
        self.passes += 1
        writes = self._writes or arrays.WriteRecord()
        watched = {
            place: (array.copy("K"), array)
            for place, array in enumerate(self._private)
            if id(array) not in self._copies
            and not (_is_large(array) and writes.trusts("saved", place, array))
        }
        try:
            yield self._restored()
        finally:
            for before, array in watched.values():
                if not arrays.same_bits(before, array):
                    self._copies[id(array)] = array, before
        writes.note("saved", {place: pair for place, pair in watched.items() if _is_large(pair[0])})

    def _restored(self) -> Any:
        """The value itself if its arrays are unchanged, and else one that holds their copies."""
        if not self._copies:
            return self._value
        present = {id(array) for array, _ in _arrays([self._value], True, set())}
        changed = {
            key: copy
            for key, (array, copy) in self._copies.items()
            if key not in present or not arrays.same_bits(array, copy)
        }
        if not changed:
            return self._value
        return structure.copy(self._outline, lambda v: changed[id(v)].copy("K") if id(v) in changed else v)


def _copy_of(array: Any) -> Any:
    """A copy that nobody writes to. Calls that save the same unchanged array share one."""
    key = type(array), array.__array_interface__["data"][0], array.shape, array.strides
    copy = _copies.get(key)
    if copy is None or not arrays.same_bits(array, copy):
        copy = _copies[key] = array.copy("K")
    return copy


def _arrays(parent: Any, is_shared: bool, seen: set[int]) -> Iterator[tuple[Any, bool]]:
    """Each array in nested tuples, lists and dicts, and whether something else can reach it."""
    children = structure.children(parent)
    if _SCALARS.issuperset(map(type, children)):  # A long table of numbers needs no closer look.
        return
    for index in range(len(children)):
        shared = is_shared or _references(children, index) > _UNSHARED
        child = children[index]
        if isinstance(child, np.ndarray):
            yield child, shared
        elif id(child) not in seen and isinstance(child, (tuple, list, dict)):
            seen.add(id(child))
            yield from _arrays(child, shared, seen)


def _is_large(array: Any) -> bool:
    return type(array) is np.ndarray and array.nbytes > arrays.COPIED_BYTES and not array.dtype.hasobject


def _is_read_only(owner: Any) -> bool:
    """A read-only array with another kind of base, as from `as_strided`, may lie in a writable one."""
    return not owner.flags.writeable and (owner.flags.owndata or isinstance(owner.base, (bytes, mmap.mmap)))


def _references(children: list[Any], index: int) -> int:
    return sys.getrefcount(children[index])


#: What is counted for the child of one parent. Measured, since it differs between Python versions.
_UNSHARED = _references([np.empty(0)] * 2, 0)


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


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
    return redeem(np.asarray(handle), name)[()].opened()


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
