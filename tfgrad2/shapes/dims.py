"""Shapes as plain tuples, in which None stands for an unknown dimension or an unknown rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Optional, Sequence, Tuple

from tfgrad2.errors import ContractError

Shape = Optional[Tuple[Optional[int], ...]]


@dataclass(frozen=True)
class Spec:
    """What is known of one tensor. Unlike a bare shape, it is a leaf of a structure."""

    shape: Shape
    dtype: Any = None


def show(shape: Shape) -> str:
    return "<unknown rank>" if shape is None else str(shape)


def show_all(shapes: Sequence[Shape]) -> str:
    return ", ".join(map(show, shapes))


def is_known(shape: Shape) -> bool:
    return shape is not None and None not in shape


def compatible(a: Shape, b: Shape) -> bool:
    if a is None or b is None or a == b:
        return True
    return len(a) == len(b) and all(m is None or n is None or m == n for m, n in zip(a, b))


def merge(a: Shape, b: Shape) -> Shape:
    """All that two compatible shapes tell."""
    if a is None or b is None:
        return b if a is None else a
    return tuple(n if m is None else m for m, n in zip(a, b))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """NumPy's broadcasting. An unknown size that meets a known one above 1 can only be that, or 1."""
    if len(shapes) == 1:
        return shapes[0]
    ranked = [shape for shape in shapes if shape is not None]
    result: list[int | None] = []
    for axis in range(-max(map(len, ranked), default=0), 0):
        sizes = {shape[axis] for shape in ranked if len(shape) >= -axis} - {1}
        known = sizes - {None}
        if len(known) > 1:
            raise ContractError(f"the shapes {show_all(shapes)} do not broadcast")
        result.append(known.pop() if known else None if sizes else 1)
    return tuple(result) if len(ranked) == len(shapes) else None


def spread(shapes: Sequence[Shape], core_ranks: Sequence[int] | None) -> list[Shape]:
    """Each shape as broadcasting stretches it, with its last `core_ranks[i]` dimensions left alone."""
    if core_ranks is None:
        return list(shapes)
    parts = [split(shape, rank) for shape, rank in zip(shapes, core_ranks)]
    loop = broadcast([leading for leading, _ in parts])
    return [None if loop is None else loop + core for _, core in parts]


def split(shape: Shape, core_rank: int) -> tuple[Shape, tuple[int | None, ...]]:
    """A shape's leading dimensions, and its last `core_rank` ones."""
    if shape is None:
        return None, (None,) * core_rank
    return shape[: len(shape) - core_rank], shape[len(shape) - core_rank :]


def summed_axes(got: Any, own: Any, stretched: Any) -> tuple[int, ...] | None:
    """The axes over which a gradient of shape `got` sums to `own`, if broadcasting explains it."""
    if not len(own) <= len(got) <= len(stretched):
        return None
    padded = (1,) * (len(got) - len(own)) + own
    limits = stretched[len(stretched) - len(got) :]
    axes = tuple(axis for axis, size in enumerate(got) if size != padded[axis])
    return axes if all(padded[axis] == 1 and got[axis] == limits[axis] for axis in axes) else None


def checked_axis(axis: int, rank: int, what: str) -> int:
    if not -rank <= axis < rank:
        raise ContractError(f"{what} names axis {axis} of a shape with {rank} dimensions")
    return axis % rank
