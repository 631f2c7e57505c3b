"""Notice a function that is smooth only between many small jumps, as the result of an adaptive solver is.

Its slope at the smallest steps is then that of the solver's error, and can be far from the trend. Kinks,
poles, fast oscillations and sawteeth also have another slope at small steps, and rightly so. What sets a
solver apart is an output that jumps again and again, each time onto a piece with another slope.
"""

from __future__ import annotations

from typing import Callable

import numpy as np

from tfgrad2.testing.comparison import Comparison

# The search starts only if long steps miss the slope by this fraction of the steepest output's.
_MISMATCH = 0.1
# It samples one output this far to each side, in units of the direction, and in this many intervals. The
# number is odd, so that a narrow peak at the point itself lies in one interval, and does not count twice.
_REACH, _INTERVALS = 1 / 16, 31
# It looks into this many intervals, and a rough function has jumps in this many of them.
_SUSPECTS, _JUMPS = 10, 2
# A jump counts from this fraction of the output's range. A tight solver's jumps are far smaller.
_LEAST_JUMP = 0.005
# Slopes on the two sides of a jump that differ by this fraction belong to different pieces.
_OTHER_SLOPE = 0.05


def complaint(trials: list[Comparison]) -> str | None:
    """What to tell the user, if the function is rough along the most suspect of some trials."""
    mismatch, output, trial = max((_worst_output(trial) for trial in trials), key=lambda found: found[0])
    if mismatch < _MISMATCH:
        return None
    subject = trial.target.subject
    # The shortest interval that the dtype still resolves well.
    finest = max(32 * trial.target.epsilon, 1e-10)
    jumps = _jumps(lambda step: subject.value(subject.x + step * trial.direction)[output], finest)
    if len(jumps) < _JUMPS:
        return None
    return (
        f"fn is rough: {subject.outputs.describe(output)} jumps by as much as {max(jumps):.2g} at several "
        f"points close to {trial.target.slot.name}, so its slope at the smallest steps need not be its "
        "trend. An adaptive solver does this whenever it chooses other steps. Tighten its tolerances "
        "(for solve_ivp, rtol=1e-10 and atol=1e-12) or fix its steps, and check again."
    )


def _worst_output(trial: Comparison) -> tuple[float, int, Comparison]:
    """The output whose slope is the most in doubt at long steps, and that doubt as a fraction."""
    slopes = trial.slopes
    doubts = np.maximum(np.abs(slopes.long - slopes.value).min(axis=0), slopes.error)
    doubts[~np.isfinite(doubts) | slopes.still] = 0.0
    output = int(np.argmax(doubts))
    return float(doubts[output] / (np.abs(slopes.value).max() or np.inf)), output, trial


def _jumps(f: Callable[[float], float], finest: float) -> list[float]:
    """The sizes of up to `_JUMPS` jumps of `f` near zero, at each of which its slope changes too."""
    steps = np.linspace(-_REACH, _REACH, _INTERVALS + 1)
    if steps[1] - steps[0] < 64 * finest:  # Half precision cannot tell a jump from a steep slope.
        return []
    values = np.array([f(step) for step in steps])
    if not np.isfinite(values).all():
        return []
    slopes, extent = np.diff(values) / np.diff(steps), float(np.ptp(values))
    padded = np.pad(slopes, 2, "reflect")
    trends = np.median([padded[i : i + _INTERVALS] for i in range(5)], axis=0)
    found = []
    for i in np.argsort(-np.abs(slopes - trends))[:_SUSPECTS]:
        ends = [(steps[i], values[i]), (steps[i + 1], values[i + 1])]
        size = _jump_between(f, ends, trends[i], extent, finest)
        found += [size] if size else []
        if len(found) == _JUMPS:
            break
    return found


def _jump_between(
    f: Callable[[float], float], ends: list[tuple[float, float]], trend: float, extent: float, finest: float
) -> float:
    """Bisect towards the largest change beyond the trend. If it is a jump to another slope, its size."""
    (left, low), (right, high) = ends
    sizes = []
    while True:
        sizes.append(abs(high - low - trend * (right - left)))
        if sizes[-1] <= _LEAST_JUMP * extent:
            return 0.0
        if right - left < finest:
            break
        middle = (left + right) / 2
        value, expected = f(middle), trend * (middle - left)
        if abs(value - low - expected) > abs(high - value - expected):
            right, high = middle, value
        else:
            left, low = middle, value
    # Over the last halvings a jump keeps its size. A steep slope would fade, and a pole would grow.
    if not 0.8 < sizes[-1] / sizes[-5] < 1.25:
        return 0.0
    step = max(32 * finest, 1e-7)
    before, after = (low - f(left - step)) / step, (f(right + step) - high) / step
    differs = abs(after - before) > _OTHER_SLOPE * max(abs(before), abs(after))
    rounding = finest / 8 * max(abs(low), abs(high)) / step
    return sizes[-1] if differs and abs(after - before) > rounding else 0.0
