"""Tell a flat function from one that rounds the default step away, as by writing its input to a text file.

Both give a gradient of zero. So where an input had no effect at all, a much longer probe asks again.
"""

from __future__ import annotations

import numpy as np

from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.gradients.numeric.moves import Moves

# The length of that probe, as a fraction of each element's scale.
_REACH = 0.01
# A second probe goes this many times as far. Rounding may halve the growth of the change that it sees.
_FURTHER = 3.0


def effects(moves: Moves, sources: Array, changed: Array) -> Array:
    """For each input array, how many probes of a block `changed` an output that is used."""
    problem = moves.problem
    if not all(problem.used):
        changed = changed[:, problem.outputs.spread(problem.used)]
    arrays = np.searchsorted([slot.span.stop for slot in problem.inputs.slots], sources[:, 0], "right")
    return np.bincount(arrays, changed.any(axis=1), len(problem.inputs.slots))


def complaint(moves: Moves, value: Array, counts: Array, wanted: Array) -> str | None:
    """The text of a warning, if a `wanted` output follows inputs whose `effects` add up to zero."""
    if counts.all():
        return None
    problem = moves.problem
    places = moves.places[(problem.inputs.spread(counts == 0) & problem.adjustable())[moves.places]]
    if not places.size:
        return None
    random = np.random.RandomState(0)
    scale = np.maximum(np.abs(problem.x), problem.inputs.spread(problem.units))[places]
    lengths = random.uniform(0.6, 1.0, places.size)
    shift = np.zeros(problem.inputs.size)
    shift[places] = _REACH * scale * lengths / lengths.max()
    # With random signs, the jumps of many thresholds do not add up to a trend. Forward probes only go up.
    shift[places] *= random.choice([-1.0, 1.0], places.size) if problem.central else 1.0
    sides = np.array([[1.0], [-1.0]] if problem.central else [[1.0]])

    def rises(multiple: float) -> Array:
        """A row for each side. An output with a slope has the same sign in both."""
        try:
            return sides * (moves.evaluate(list(problem.x + multiple * sides * shift)) - value)
        except Exception:  # So far away, the function need not work.
            return np.full((len(sides), value.size), np.nan)

    with np.errstate(all="ignore"):
        near = rises(1.0)
        follows = ((near > 0).all(axis=0) | (near < 0).all(axis=0)) & np.isfinite(near).all(axis=0)
        follows &= wanted & problem.outputs.spread(problem.used)
        if not follows.any():
            return None
        # Beyond a single jump, the output goes no further.
        follows &= ~(rises(_FURTHER).sum(axis=0) / near.sum(axis=0) < _FURTHER / 2)
        # Beyond a dead zone, it follows even a tiny step. A rounded output is flat there too.
        nudged = rises(1 + problem.epsilons()[places].max() ** (2 / 3) / _REACH)
        follows &= ~(np.abs(nudged - near) > 0).all(axis=0)
    if not follows.any():
        return None
    output = int(np.argmax(follows))
    names = " and ".join(slot.name for slot in problem.inputs.slots if shift[slot.span].any())
    return (
        f"the step is lost in rounding, so the gradient of {names} is zero. "
        f"{problem.outputs.describe(output)} stays at {value[output]:.9g} for the default step, but changes "
        f"by {abs(near[0, output]):.2g} for a step of {_REACH:.0%}. If fwd passes numbers as text or in a "
        "narrower dtype, keep more digits, or pass a step= that spans many roundings. If the stairs are "
        "meant, any step= turns this check off."
    )
