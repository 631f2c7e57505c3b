"""A gradient beside measured slopes, and the search for the element at which they part."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import numpy as np

from tfgrad2.gradients.numeric.layout import Array, Segment
from tfgrad2.testing.programs import Subject
from tfgrad2.testing.slopes import Slopes, measure


def norm(vector: Array) -> float:
    """The Euclidean length, without overflow."""
    return float(np.hypot.reduce(vector, initial=0.0))


@dataclass(frozen=True)
class Target:
    """One input of the subject, and how closely it is checked."""

    subject: Subject
    slot: Segment
    epsilon: float
    rtol: float
    atol: float | None


@dataclass(frozen=True)
class Comparison:
    """The derivative of `dy · outputs` along `direction`, found both ways."""

    target: Target
    dy: Array
    gradient: Array
    direction: Array
    slopes: Slopes

    @property
    def terms(self) -> Array:
        return self.gradient * self.direction

    @property
    def analytic(self) -> float:
        return float(self.terms.sum())

    @property
    def numeric(self) -> float:
        return float((self.dy * self.slopes.value).sum())

    @property
    def gap(self) -> float:
        return self.analytic - self.numeric

    @property
    def error(self) -> float:
        """How far `numeric` may be from the truth."""
        return norm(np.where(self.dy == 0, 0.0, self.dy * self.slopes.error))

    @property
    def typical(self) -> float:
        """The size of a typical term."""
        sizes = np.abs(self.terms)
        return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0

    @property
    def rounding(self) -> float:
        """The gradient's own rounding, which its large elements can spread to its small ones."""
        return min(8 * self.target.epsilon, self.target.rtol) * norm(self.terms)

    def is_suspect(self) -> bool:
        """Whether even one typical element could be out of tolerance."""
        return abs(self.gap) > self.error + self.rounding + self.target.rtol * self.typical

    def is_wrong(self) -> bool:
        """Whether the gap is more than all elements together are allowed."""
        allowed = self.target.rtol * np.abs(self.terms) + (self.target.atol or 0.0) * np.abs(self.direction)
        return abs(self.gap) > self.error + self.rounding + float(allowed.sum())

    def is_conclusive(self) -> bool:
        """Whether both agree, and the differences are exact enough to have shown a fault."""
        target, size, reach = self.target, norm(self.terms), norm(self.direction)
        if self.is_wrong():
            return False
        count = np.count_nonzero(self.direction)
        # Enough to see an error of rtol in all elements, and a gross one in a single element.
        enough = min(target.rtol * np.abs(self.terms).sum(), max(target.rtol, 0.5 / np.sqrt(count)) * size)
        if self.error <= enough + (target.atol or 0.0) * reach:
            return True
        # A gradient of zero has no scale to be relative to. It must be zero down to rounding.
        unit = min(reach, np.sqrt(count))
        return target.atol is None and size <= 0.02 * self.error and self.error <= 0.1 * target.rtol * unit

    def along(self, places: Array, scale: float = 1.0) -> Comparison:
        """The same comparison when only `places` move, `scale` times as far."""
        direction = np.zeros_like(self.direction)
        direction[places] = self.direction[places] * scale
        slopes = measure(self.target.subject, direction, self.target.epsilon)
        return Comparison(self.target, self.dy, self.gradient, direction, slopes)

    def worst_place(self) -> int:
        return bisect(np.flatnonzero(self.direction), self.gap, lambda places: self.along(places).gap)

    def is_wrong_at(self, place: int, single: Comparison) -> bool:
        """Whether `single`, this comparison along one place, is out of tolerance."""
        rtol, atol = self.target.rtol, self.target.atol
        floor = 0.1 * rtol * self.typical if atol is None else atol * abs(self.direction[place])
        allowed = rtol * norm(self.dy * single.slopes.value) + floor
        return abs(single.gap) > single.error + self.rounding + allowed


def bisect(places: Array, gap: float, gap_of: Callable[[Array], float]) -> int:
    """Follow the larger share of a gap, which is a sum over `places`, down to one place."""
    while len(places) > 1:
        first, rest = np.array_split(places, 2)
        share = gap_of(first)
        places, gap = (first, share) if abs(share) >= abs(gap - share) else (rest, gap - share)
    return int(places[0])
