"""The slope of every output along one direction, with a bound on its error.

No one step suits every function: a large one meets curvature, kinks and the edge of the domain, and a
small one meets rounding. So a ladder of steps is tried, and each output takes the rung that serves it best.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.testing.programs import Subject

_RUNGS = 10
_FAR = 1024.0


class Slopes(NamedTuple):
    """`value` is within `error` of the truth. `still` marks outputs that no step has moved."""

    value: Array
    error: Array
    still: Array


def measure(subject: Subject, direction: Array, epsilon: float) -> Slopes:
    top, ratio = (1 / 8, 8.0) if epsilon < 1e-10 else (1 / 8, 4.0) if epsilon < 1e-5 else (1 / 2, 2.0)
    steps = (top / ratio ** np.arange(_RUNGS))[:, None]
    above = np.array([subject.value(subject.x + step * direction) for step in steps]) - subject.y
    below = np.array([subject.value(subject.x - step * direction) for step in steps]) - subject.y
    odd, even = (above - below) / (2 * steps), (above + below) / (2 * steps)

    # Richardson's extrapolation removes the leading term of each. Of the even part, only noise is left,
    # or the jump in slope at a kink, which the odd part cannot see.
    values = (ratio**2 * odd[1:] - odd[:-1]) / (ratio**2 - 1)
    kinks = (ratio * even[1:] - even[:-1]) / (ratio - 1)
    values, doubts = values[:-1], np.maximum(np.abs(np.diff(values, axis=0)), np.abs(kinks[:-1]))

    # Rungs can agree by luck. Noise in the outputs is the same at every step, so what shows at a smaller
    # step also counts at a larger one; the smallest three, with too few below them, pool theirs.
    noise = np.maximum.accumulate((doubts * steps[:-2])[::-1], axis=0)[::-1]
    noise[-2:] = noise[-3]
    # An output that stands still for small steps, but follows large ones both ways, is rounded inside fn.
    coarse = (above[-1] == 0) & (below[-1] == 0) & (np.sign(above[0]) * np.sign(below[0]) < 0)
    quantum = np.where(above == 0, np.inf, np.abs(above)).min(axis=0)
    noise = np.maximum(noise, np.where(coarse, quantum * ratio / 4, 0.0))
    rounding = subject.outputs.epsilons() * (np.abs(subject.y) + np.abs(above[:-2]))
    errors = 2 * noise / steps[:-2] + (rounding + epsilon * np.abs(values)) / steps[1:-1]
    usable = np.isfinite(values) & np.isfinite(errors)
    values, errors = np.where(usable, values, 0.0), np.where(usable, errors, np.inf)

    best = _best_rungs(values, errors), np.arange(subject.outputs.size)
    return Slopes(values[best], errors[best], ~(above.any(axis=0) | below.any(axis=0)))


def _best_rungs(values: Array, errors: Array) -> Array:
    """For each output, the rung of least error among those that agree with the smallest step to see a slope.

    Steps far above a function's own scale agree on a slope near 0, and so do steps below its rounding.
    """
    sees_slope = errors < 0.1 * np.abs(values)
    anchor = len(values) - 1 - np.argmax(sees_slope[::-1], axis=0), np.arange(values.shape[1])
    agrees = np.abs(values - values[anchor]) <= errors + errors[anchor]
    return np.argmin(np.where(agrees, errors, np.inf), axis=0)


def sharpen(subject: Subject, direction: Array, slopes: Slopes) -> Slopes:
    """Outputs that even a very long step leaves as they are cannot hide much slope under their rounding."""
    if not slopes.still.any():
        return slopes
    far = [subject.value(subject.x + step * direction) == subject.y for step in (_FAR, -_FAR)]
    return slopes._replace(error=np.where(slopes.still & far[0] & far[1], slopes.error / _FAR, slopes.error))
