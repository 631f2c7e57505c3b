"""Check the default step of all elements at once, in a few calls.

The differences along the coordinates predict how the outputs change along a random direction. If shorter
probes along that direction agree, the step holds. A chance agreement must happen in two directions.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.gradients.numeric.moves import Moves, WholeInputs
from tfgrad2.gradients.numeric.problem import CoarseOutput, Problem

# Changes of fewer roundings than this give a gradient with an error of several percent.
_VISIBLE = 16


def tolerance(epsilon: Array) -> Array:
    """The relative gap within which two estimates agree: 1e-3 in float32, and 1e-4 in float64."""
    return np.maximum(0.2 * np.cbrt(epsilon), 1e-4)


def leeway(x: Array) -> Array:
    """The weight of a slope's change over the step, beside the slope itself, in a relative tolerance.

    At a minimum the slope is zero, so a tolerance relative to the slope alone could never be met. The weight
    falls for a large `x`, whose step is long: the slope of any curved function changes a lot over it.
    """
    return 60 / np.fmax(np.abs(x), 3)


def magnitudes(problem: Problem, value: Array) -> Array:
    """The size that sets each output's rounding: its own, or the median of its array if that is larger.

    An output near zero is usually the difference of larger terms, and has their rounding.
    """
    sizes = np.abs(value)
    parts = [sizes[slot.span] for slot in problem.outputs.slots]
    medians = [np.partition(p, (p.size - 1) // 2)[(p.size - 1) // 2] if p.size else 0.0 for p in parts]
    return np.maximum(sizes, problem.outputs.spread(medians))


def directions(moves: Moves, count: int) -> Array:
    """`count` shifts of `x` that the probes' dtypes can hold, each a random fraction of the default step."""
    problem = moves.problem
    random, shape = np.random.RandomState(0), (count, moves.places.size)
    # A shift of many elements is long, so each moves less.
    fractions = random.uniform(0.5, 1.0, shape) * min(1.0, 2 * moves.probes**-0.25) / _ratio(problem)
    if problem.central:
        fractions *= random.choice([-0.5, 0.5], shape)
    shifts = np.zeros((count, problem.inputs.size))
    shifts[:, moves.places] = fractions * problem.bounds()[2][moves.places]
    moved = np.array([problem.round(problem.x + shift) for shift in shifts])
    return np.subtract(moved, problem.x, out=np.zeros_like(moved), where=problem.adjustable())


def _ratio(problem: Problem) -> int:
    """How many times longer the far probes are than the near ones."""
    return 4 if problem.central else 2


def block_sums(
    x: Array, shifts: Array, width: Array, sources: Array, slopes: Array, bends: Array, changed: Array
) -> Array:
    """One block's part of the `Sums`, as an array that adds to those of the other blocks.

    `bends` are the second differences, and `changed` marks the entries in which a probe changed the output.
    """
    moving = shifts.any(axis=0)
    checked, shortest = moving[sources], width[moving].min(initial=width.max())
    weights = np.where(checked, width[sources], 0.0)

    def over_rows(*factors: Array) -> Array:  # Without temporary arrays the size of the block.
        subscripts = ",".join(["ij"] * len(factors)) + "->j"
        return np.einsum(subscripts, *[np.broadcast_to(factor, slopes.shape) for factor in factors])

    return np.array(
        [
            over_rows(slopes, slopes, weights**2),
            over_rows(slopes, slopes, checked * shortest**2)
            + over_rows(bends, bends, checked * (shortest / width[sources]) ** 4),
            over_rows(bends, bends, checked * leeway(x[sources]) ** 2),
            np.count_nonzero(changed & checked, axis=0),
            *[over_rows(slopes, shift[sources]) for shift in shifts],
        ]
    )


class Sums(NamedTuple):
    """Sums over the input places, for each place of the outputs."""

    #: The norm of the first differences.
    change: Array
    #: The norm that the first and second differences would have if every element took the shortest step.
    least_change: Array
    #: The norm of the second differences times their `leeway`.
    slack: Array
    #: The number of input places that affect the output.
    inputs: Array
    #: The change along each direction that the slopes predict.
    predicted: Array

    @classmethod
    def of(cls, total: Array) -> Sums:
        return cls(np.sqrt(total[0]), np.sqrt(total[1]), np.sqrt(total[2]), total[3], total[4:])


class StepCheck:
    """The probes along random directions: six for central differences, and four for forward ones.

    Attributes:
        shifts: The directions, at the length of the near probes.
    """

    def __init__(self, moves: Moves, value: Array) -> None:
        self._problem = problem = moves.problem
        self._used = problem.outputs.spread(problem.used)
        self._magnitudes = magnitudes(problem, value)
        # An output of an elementwise function has too few terms for their errors to cancel.
        count = 1 if isinstance(moves, WholeInputs) else 2
        self.shifts = near = directions(moves, count)
        moving = near.any(axis=0)
        self._epsilon = problem.epsilons()[moving].max(initial=0.0)
        self._fraction = np.abs(near[:, moving] / problem.bounds()[2][moving]).max(initial=0.0)
        self._ratio = _ratio(problem)
        offsets = np.concatenate([near, self._ratio * (near[:1] if problem.central else near)])
        if problem.central:
            offsets = np.concatenate([offsets, -offsets])
        try:
            found = moves.evaluate([problem.x + offset for offset in offsets]) - value
        except CoarseOutput:
            raise
        except Exception:  # If this is more than a step out of the domain, single probes raise it again.
            found = np.full((len(offsets), value.size), np.nan)
        bends = np.zeros_like(found)
        if problem.central:
            above, below = np.split(found, 2)
            found, bends = (above - below) / 2, above + below
        self._near, self._far = found[:count], found[count:]
        self._near_bend, self._far_bend = bends[0], bends[count]

    def is_promising(self) -> bool:
        """False if the near and far probes differ so much that the default step cannot hold."""
        near, far = self._ratio * self._near[0], self._far[0]
        gap = np.abs(far - near) + np.abs(self._far_bend / self._ratio - self._ratio * self._near_bend)
        allowed = 0.25 * (np.abs(far) + np.abs(self._far_bend)) + 64 * self._epsilon * self._magnitudes
        return bool(gap[self._used].max() <= allowed[self._used].max())

    def confirms(self, sums: Sums) -> bool:
        """Whether the probes changed every output that is used as the slopes predict."""
        problem, ratio, fraction = self._problem, self._ratio, self._fraction
        # Rounding inside the function acts like a relative error in each input.
        rounding = self._epsilon * self._magnitudes + sums.change * self._epsilon ** (1 - problem.power)
        truncation = tolerance(self._epsilon) * fraction * (sums.change + 2 * sums.slack)
        allowed = truncation + 2 * rounding * np.sqrt(
            (1 if problem.central else 6) + 3 * fraction**2 * sums.inputs
        )
        # Forward probes have an error of second order, which extrapolation removes.
        actual = self._near if problem.central else 2 * self._near - self._far / 2
        # A second difference falls with the square of the step, but only linearly across a kink.
        kink = np.abs(ratio**2 * self._near_bend - self._far_bend) / (ratio - 1)
        holds = (np.abs(actual - sums.predicted) <= allowed).all(axis=0)
        holds &= kink <= 0.4 * np.abs(self._far_bend) + 4 * ratio * rounding + 4 * ratio * truncation
        return bool(
            holds[self._used].all() and np.isfinite(allowed).all() and np.isfinite(sums.predicted).all()
        )

    def rounding_complaint(self, sums: Sums, value: Array) -> str | None:
        """The text of a warning, if rounding swamps the changes of all the outputs that change."""
        changed = np.flatnonzero(self._used & (sums.inputs > 0))
        change = sums.least_change[changed] / np.sqrt(sums.inputs[changed])
        roundings = change / (self._epsilon * np.abs(value[changed]))
        # In half precision, even the best step changes an output by few roundings.
        if not changed.size or roundings.max() > min(
            _VISIBLE, 0.1 * self._epsilon ** (self._problem.power - 1)
        ):
            return None
        best = np.argmax(roundings)
        return (
            f"{self._problem.outputs.describe(changed[best])} is {value[changed[best]]:.3g}, and the "
            f"shortest step changes it by only {change[best]:.1g}, so rounding swamps the gradient. Pass a "
            "larger step=, or probe_dtype=np.float64."
        )
