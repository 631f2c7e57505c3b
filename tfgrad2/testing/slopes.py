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
# A direction moves each element by less than its scale. Beyond half of that, a solver may never return.
_LONGEST = 0.5
# The error bound of a flat output shrinks by this factor: in float32, outputs up to about 1e5 then pass.
_TRUST_IN_FLAT = 1024.0


class Slopes(NamedTuple):
    """The slope of each output is within `error` of `value`."""

    value: Array
    error: Array
    #: The outputs that no step has moved.
    still: Array
    #: The plain central differences at the two longest steps, a row each.
    long: Array


def ladder(epsilon: float) -> Array:
    """The steps for a dtype's epsilon, from the longest down, each shorter by the same ratio."""
    top, ratio = (1 / 8, 8.0) if epsilon < 1e-10 else (1 / 8, 4.0) if epsilon < 1e-5 else (_LONGEST, 2.0)
    return top / ratio ** np.arange(_RUNGS)


def measure(subject: Subject, direction: Array, epsilon: float) -> Slopes:
    steps = ladder(epsilon)[:, None]
    ratio = steps[0] / steps[1]
    above = np.array([subject.value(subject.x + step * direction) for step in steps]) - subject.y
    below = np.array([subject.value(subject.x - step * direction) for step in steps]) - subject.y
    odd, even = (above - below) / (2 * steps), (above + below) / (2 * steps)

    # `odd` is the central difference, and `even` half the change of slope across x. Richardson's
    # extrapolation removes the leading error of each. What is left of `even` is noise, or a kink, which
    # `odd` cannot see.
    values = (ratio**2 * odd[1:] - odd[:-1]) / (ratio**2 - 1)
    kinks = (ratio * even[1:] - even[:-1]) / (ratio - 1)
    values, doubts = values[:-1], np.maximum(np.abs(np.diff(values, axis=0)), np.abs(kinks[:-1]))

    # Rungs can agree by luck. Noise in the outputs is the same at every step, so noise seen at a short step
    # also counts at the longer ones. The shortest three have few steps below them, and share one estimate.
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
    return Slopes(values[best], errors[best], ~(above.any(axis=0) | below.any(axis=0)), odd[:2])


def _best_rungs(values: Array, errors: Array) -> Array:
    """For each output, the rung of least error among those that agree with the smallest step to see a slope.

    Steps far above a function's own scale agree on a slope near 0, and so do steps below its rounding.
    """
    sees_slope = errors < 0.1 * np.abs(values)
    anchor = len(values) - 1 - np.argmax(sees_slope[::-1], axis=0), np.arange(values.shape[1])
    agrees = np.abs(values - values[anchor]) <= errors + errors[anchor]
    return np.argmin(np.where(agrees, errors, np.inf), axis=0)


def with_flat_outputs(subject: Subject, direction: Array, slopes: Slopes) -> Slopes:
    """Trust the zero slope of outputs that stood still, unless they follow the longest step allowed.

    Otherwise the rounding of a large output would cast doubt on every input that it does not depend on.
    """
    if not slopes.still.any():
        return slopes
    above, below = (subject.value(subject.x + step * direction) - subject.y for step in (_LONGEST, -_LONGEST))
    is_flat = slopes.still & ~(np.sign(above) * np.sign(below) < 0)
    return slopes._replace(error=np.where(is_flat, slopes.error / _TRUST_IN_FLAT, slopes.error))
