"""Arrays on their way in and out of user code: casts, and private memory. It imports no TensorFlow."""

from __future__ import annotations

import functools
import sys
from typing import Any, Mapping, Sequence

import numpy as np

#: TensorFlow adopts a buffer with this alignment, and copies any other.
_ALIGNMENT = 64
#: Up to this size, NumPy code gets a copy of a tensor, since some libraries ignore the read-only flag.
COPIED_BYTES = 2**20
#: Up to this size, comparing the bytes of two arrays is quicker than comparing their elements.
_COMPARED_AS_BYTES = 2**16
_KINDS = ("bool", "integer", "floating", "complex")
_KIND_CODES = {"b": "bool", "i": "integer", "u": "integer", "f": "floating", "c": "complex"}


@functools.lru_cache(maxsize=None)
def kind(dtype: Any) -> str:
    if dtype.name == "bfloat16":
        return "floating"
    return "string" if dtype.kind in "OSU" else _KIND_CODES.get(dtype.kind, dtype.name)


@functools.lru_cache(maxsize=None)
def is_differentiable(dtype: Any) -> bool:
    return kind(dtype) in ("floating", "complex")


def is_complex(value: Any) -> bool:
    return isinstance(value, complex) or getattr(getattr(value, "dtype", None), "kind", None) == "c"


def dtype_name(dtype: Any) -> str:
    return "string" if kind(dtype) == "string" else dtype.name


def can_cast(source: Any, target: Any) -> bool:
    """Whether the cast stays within a kind, or widens it."""
    a, b = kind(source), kind(target)
    return a == b or (a in _KINDS and b in _KINDS and _KINDS.index(a) < _KINDS.index(b))


def as_array(value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("has masked entries, which a tensor cannot hold; use its .filled()")
    # NumPy's own byte strings lose trailing zeros.
    is_text = isinstance(value, (bytes, str)) or (
        type(value) is list and isinstance(next(iter(value), 0), bytes)
    )
    return np.asarray(value, dtype=object if is_text else None)


def view(value: Any) -> Any:
    array = (value if type(value) is np.ndarray else as_array(value)).view()
    array.setflags(False)  # type: ignore[call-arg]  # As the keyword write=, it doubles the cost.
    return array


def shielded(value: Any) -> Any:
    """A read-only copy; or, above `COPIED_BYTES`, a read-only view."""
    array = value if type(value) is np.ndarray else as_array(value)
    array = array.copy("K") if array.nbytes <= COPIED_BYTES else array.view()
    array.setflags(False)  # type: ignore[call-arg]
    return array


def read_only_copy(value: Any) -> Any:
    """A read-only copy of any size. Along the axes where a large array is broadcast, so is the copy."""
    array = shielded(value)
    return array if array.base is None else np.broadcast_to(_compact(array).copy("K"), array.shape)


def _compact(array: Any) -> Any:
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def same_bits(a: Any, b: Any) -> bool:
    """Whether two arrays hold the same bits, so that NaN equals NaN, and 0.0 differs from -0.0."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.nbytes > _COMPARED_AS_BYTES and type(a) is np.ndarray and a.dtype.kind == "c":
        return same_bits(a.real, b.real) and same_bits(a.imag, b.imag)
    if (
        a.nbytes > _COMPARED_AS_BYTES
        and type(a) is np.ndarray
        and a.itemsize in (1, 2, 4, 8)
        and not a.dtype.hasobject
    ):
        return bool(np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}")))
    return a.tobytes() == b.tobytes()


class WriteRecord:
    """What an op's code has been seen to do to large arrays, which are too dear to copy at every call.

    Arrays come in groups, such as the operands of "fwd". Trust is earned for each place in the group, and for
    each dtype, rank and memory order, since LAPACK works in place for some of these only. One write loses it
    for the whole group.
    """

    def __init__(self) -> None:
        self._written: set[str] = set()
        self._left_alone: set[Any] = set()

    def trusts(self, group: str, place: int, array: Any) -> bool:
        """Whether a call has left such an array unchanged, and none has written to one."""
        return group not in self._written and (_layout(group, array), place) in self._left_alone

    def note(self, group: str, watched: Mapping[int, tuple[Any, Any]]) -> None:
        """Learn from one call. For some places, `watched` has the array as it was before, and as it is now.

        Code that works in place may well leave a constant array as it is, so that shows nothing by itself.
        But a `dy` is often all ones: it counts beside another array that varies, unless it is all zeros.
        """
        varied, constant = set(), set()
        for place, (before, after) in watched.items():
            key, before, after = _layout(group, before), _compact(before), _compact(after)
            if group in self._written or not same_bits(before, after):
                self._written.add(group)
            elif (before.flat[:64] != before.flat[0]).any() or (before != before.flat[0]).any():
                varied.add((key, place))
            elif before.flat[0]:
                constant.add((key, place))
        keys = {key for key, _ in varied}
        self._left_alone |= varied | {(key, place) for key, place in constant if key in keys}


def _layout(group: str, array: Any) -> tuple[Any, ...]:
    return group, array.dtype, array.ndim, array.flags.f_contiguous


def cast(array: Any, dtype: Any) -> Any:
    """`array` as `dtype`, or a `ValueError` that says what would be lost."""
    if array.dtype.kind == "O" or not array.size:
        return _as_bytes(array) if dtype.kind == "O" else _as_numbers(array, dtype)
    if array.dtype == dtype:
        return array
    if not can_cast(array.dtype, dtype):
        raise ValueError(f"has dtype {dtype_name(array.dtype)}, which is not cast to {dtype_name(dtype)}")
    if dtype.kind == "O":
        return _as_bytes(array)
    if "bfloat16" in (array.dtype.name, dtype.name) and kind(array.dtype) != "complex":
        array = array.astype(np.float32)  # Old versions cast bfloat16 to and from few other dtypes.
    result = array.astype(dtype)
    if kind(dtype) == "integer" and not np.array_equal(result, array):
        raise ValueError(f"has values that do not fit {dtype.name}")
    return result


def in_precision(array: Any, real: Any) -> Any:
    """A floating array as the dtype `real`, a complex one in that precision, and any other as it is."""
    if array is None or not is_differentiable(array.dtype):
        return array
    wide = np.dtype(np.complex128 if real == np.float64 else np.complex64)
    return view(cast(array, wide if array.dtype.kind == "c" else real))


def _as_numbers(array: Any, dtype: Any) -> Any:
    if not array.size:  # np.array([]) is float64, whatever it is meant to be.
        return np.empty(array.shape, dtype)
    numbers = np.array(array.tolist())
    if numbers.dtype == object or numbers.shape != array.shape:
        raise ValueError(f"holds {type(array.flat[0]).__name__} objects, not {dtype.name} numbers")
    return cast(numbers, dtype)


def _as_bytes(array: Any) -> Any:
    result = np.empty(array.shape, object)
    for index, item in enumerate(array.flat):
        if not isinstance(item, (bytes, str)):
            raise ValueError(f"holds {type(item).__name__} objects, not strings")
        result.flat[index] = item.encode() if isinstance(item, str) else bytes(item)
    return result


def take(values: list[Any], index: int) -> Any:
    """`values[index]` as an array whose memory nothing else refers to, copied only if something might."""
    if type(values[index]) is np.ndarray and sys.getrefcount(values[index]) == UNSHARED:
        flags = values[index].flags
        if flags.owndata and flags.writeable:
            return values[index]
    array = as_array(values[index])
    if array.nbytes < 4096 or array.dtype == object:
        return array.copy()
    private = aligned(array.shape, array.dtype)
    private[...] = array
    return private


def are_ready(values: list[Any], shapes: Sequence[Any], dtypes: Sequence[Any]) -> bool:
    """Whether the first values can become tensors of these shapes and dtypes just as they are."""
    index = 0
    for shape in shapes:
        if sys.getrefcount(values[index]) != UNSHARED:
            return False
        array, dtype = values[index], dtypes[index]
        if type(array) is not np.ndarray or array.dtype is not dtype or array.shape != shape:
            return False
        if dtype.hasobject or not array.flags.owndata:
            return False
        index += 1  # noqa: SIM113  # enumerate() costs as much as all the rest.
    return True


def _references(values: list[Any], index: int) -> int:
    return sys.getrefcount(values[index])


#: Measured, since what a count includes differs between Python versions.
UNSHARED = _references([np.empty(0)], 0)


def aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """An empty array that TensorFlow takes over without a copy."""
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
