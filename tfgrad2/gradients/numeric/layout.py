"""Floating and complex arrays laid end to end as one float64 vector.

A complex element takes two places, its real and its imaginary part. TensorFlow's gradient of a complex
array is exactly the gradient of that real vector, so no code that works on vectors needs a conjugate.
"""

from __future__ import annotations

import bisect
import functools
from dataclasses import dataclass
from typing import Any, Iterable, Sequence, Union

import numpy as np

Array = Any  # NumPy 1.18 has no `numpy.typing`.
Place = Union[int, np.integer]


@functools.lru_cache(maxsize=None)
def epsilon(dtype: Any) -> float:
    """The gap between 1 and the next number of `dtype`; 0 if it is neither floating nor complex."""
    if dtype.name == "bfloat16":
        return 2.0**-7
    return float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0.0


def subscript(index: Iterable[Any]) -> str:
    """How a message names an element of an array: `[1, 2]`, or nothing for a scalar."""
    positions = [int(position) for position in index]
    return str(positions) if positions else ""


@dataclass(frozen=True)
class Segment:
    """Where one array lies in the vector."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    span: slice
    parts: int

    def read(self, vector: Array) -> Array:
        """The array in full precision, with the leading dimensions of `vector`."""
        values = vector[..., self.span]
        if self.parts == 2:
            values = np.ascontiguousarray(values).view(np.complex128)
        return values.reshape(vector.shape[:-1] + self.shape)


class Layout:
    """Where each of some named arrays lies in the vector; `slots` has one `Segment` per array."""

    def __init__(self, named: Iterable[tuple[str, Array]]) -> None:
        self.slots: list[Segment] = []
        self.size = 0
        for name, array in named:
            parts = 2 if array.dtype.kind == "c" else 1
            span = slice(self.size, self.size + parts * array.size)
            self.slots.append(Segment(name, array.shape, array.dtype, span, parts))
            self.size = span.stop

    def pack(self, arrays: Sequence[Array], leading: tuple[int, ...] = ()) -> Array:
        """A new vector of `arrays`, or a stack of vectors if they have `leading` dimensions."""
        vector = np.empty((*leading, self.size))
        for slot, array in zip(self.slots, arrays):
            if slot.parts == 2:
                array = np.ascontiguousarray(array, np.complex128).view(np.float64)
            vector[..., slot.span] = array.reshape((*leading, slot.span.stop - slot.span.start))
        return vector

    def unpack(self, vector: Array) -> list[Array]:
        """The arrays in their own dtypes. They may be views of `vector`."""
        return [np.asarray(slot.read(vector), slot.dtype, order="C") for slot in self.slots]

    def epsilons(self) -> Array:
        """The `epsilon` of each place's dtype."""
        return self.spread([epsilon(slot.dtype) for slot in self.slots])

    def spread(self, values: Sequence[Any]) -> Array:
        """A vector that repeats one value per array over that array's places."""
        return np.repeat(values, np.array([slot.span.stop - slot.span.start for slot in self.slots], int))

    def slot_at(self, place: Place) -> Segment:
        return self.slots[bisect.bisect_right([slot.span.stop for slot in self.slots], place)]

    def describe(self, place: Place) -> str:
        """How a message names a place, such as `inputs[0]['w'][1, 2].imag`."""
        slot = self.slot_at(place)
        element, part = divmod(place - slot.span.start, slot.parts)
        index = np.unravel_index(element, slot.shape) if slot.shape else ()
        return slot.name + subscript(index) + (("", ".real", ".imag")[slot.parts - 1 + part])
