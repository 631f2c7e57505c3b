"""Estimate the Jacobian block by block with real steps, and hand each block to a function that uses it.

A backward pass multiplies each block by `dy` at once, so it holds no Jacobian. Its sums avoid BLAS, whose
rounding depends on a process's number of threads.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from tfgrad2.gradients.numeric import dispatch, lost_step, step_check
from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.gradients.numeric.moves import Moves
from tfgrad2.gradients.numeric.options import Options
from tfgrad2.gradients.numeric.problem import fit_small_inputs
from tfgrad2.gradients.numeric.refinement import Refined, Refiner

#: `use(sources, slopes)` turns a block into something that `+=` joins with the others.
Use = Callable[[Array, Array], Any]


def pull_back(dy: Array, size: int, sources: Array, slopes: Array) -> Array:
    """A block's share of the gradient."""
    if sources.shape[1] > 1:
        return np.bincount(sources[0], slopes[0] * dy, size)
    columns = np.flatnonzero(dy)
    if columns.size < dy.size:  # A row of a Jacobian needs one column.
        slopes, dy = slopes.take(columns, axis=1), dy[columns]
    return np.bincount(sources[:, 0], (slopes * dy).sum(axis=1), size)


def push_forward(tangent: Array, sources: Array, slopes: Array) -> Array:
    """A block's share of the outputs' tangent."""
    return (slopes * tangent[sources]).sum(axis=0)


def keep(sources: Array, slopes: Array) -> list[tuple[Array, Array]]:
    return [(sources, slopes)]


class Result(NamedTuple):
    total: Any
    #: The text of a `StepWarning`.
    complaint: str | None = None


@dataclass(frozen=True, eq=False)
class Sweep:
    """One pass over all blocks of the Jacobian.

    Attributes:
        value: The outputs at `x`.
        use: What to make of each block.
        wanted: The outputs to warn about.
        gather: Whether a block may hold several pieces of work. A progress bar wants them one by one.
    """

    moves: Moves
    value: Array
    use: Use
    wanted: Array
    gather: bool

    def total(self, task: Callable[..., Iterator[dispatch.Part]], options: Options, *args: Any) -> list[Any]:
        bound = functools.partial(task, self, *args)
        return dispatch.total(bound, self.moves.pieces, self.moves.problem.name, options)

    def result(self, total: Any, effects: Array) -> Result:
        """`total`, with a warning if an input had no effect because its step was lost in rounding."""
        return Result(total, lost_step.complaint(self.moves, self.value, effects, self.wanted))


def estimate(sweep: Sweep, options: Options) -> Result:
    """Use a given step as it is. Use the default step if a check confirms it, and refine it if not."""
    problem = sweep.moves.problem
    if not problem.adjustable()[sweep.moves.places].any():
        return Result(*sweep.total(_differences, options, None))
    with np.errstate(all="ignore"):
        result = _checked(sweep, options)
        if result is None and fit_small_inputs(problem, problem.outputs.spread(problem.used)):
            result = _checked(sweep, options)
    if result is not None:
        return result
    total, effects, count, doubts = sweep.total(_refined, options)
    if not count:
        return sweep.result(total, effects)
    others = f" Nor do {count - 1} more entries of the Jacobian." if count > 1 else ""
    return Result(
        total,
        f"{doubts[0]}{others} The gradient uses the first estimate. If fwd is noisy, or has jumps that a "
        "step should span, pass a step= that suits it. If it is random, fix its seed.",
    )


def _checked(sweep: Sweep, options: Options) -> Result | None:
    """The result at the default step, or None if that step fails its check."""
    check = step_check.StepCheck(sweep.moves, sweep.value)
    if not check.is_promising():
        return None
    total, effects, raw = sweep.total(_differences, options, check.shifts)
    sums = step_check.Sums.of(raw)
    if not check.confirms(sums):
        return None
    complaint = check.rounding_complaint(sums, sweep.value)
    return sweep.result(total, effects) if complaint is None else Result(total, complaint)


def _differences(sweep: Sweep, shifts: Array | None, pieces: range) -> Iterator[dispatch.Part]:
    """Blocks at the given or default step. With the `shifts` of a check, each comes with what that needs."""
    moves, value, checked = sweep.moves, sweep.value, shifts is not None
    lower, upper, width = moves.problem.bounds()

    def terms(sources: Array) -> list[Any]:
        high = moves.probe(sources, upper[sources], lenient=checked)
        low = moves.probe(sources, lower[sources], lenient=checked) if moves.problem.central else value
        slopes = high - low
        slopes /= width[sources]
        if not checked:
            if not np.isfinite(slopes).all():
                moves.raise_for(sources, slopes)
            return [sweep.use(sources, slopes)]
        bends = 0.0
        if moves.problem.central:
            bends = np.add(high, low, out=high)
            bends -= 2 * value
        changed = (slopes != 0) | (bends != 0)
        return [
            sweep.use(sources, slopes),
            lost_step.effects(moves, sources, changed),
            step_check.block_sums(moves.problem.x, shifts, width, sources, slopes, bends, changed),
        ]

    for count, sources in moves.blocks(pieces, sweep.gather):
        with np.errstate(all="ignore"):
            part = dispatch.Part(count, terms(sources))
        yield part


def _refined(sweep: Sweep, pieces: range) -> Iterator[dispatch.Part]:
    """Refined blocks, each with its effects, the count of its unsettled entries, and a text for one."""
    moves = sweep.moves
    refine = Refiner(moves, sweep.value)
    for count, sources in moves.blocks(pieces, gather=False):
        with np.errstate(all="ignore"):
            block = refine(sources)
            if not np.isfinite(block.slopes).all():
                moves.raise_for(sources, block.slopes)
        entries = np.argwhere(np.isinf(block.errors) & sweep.wanted)
        doubts = [_describe(moves, sources, block, tuple(entry)) for entry in entries[:1]]
        effects = lost_step.effects(moves, sources, block.slopes != 0)
        yield dispatch.Part(count, [sweep.use(sources, block.slopes), effects, len(entries), doubts])


def _describe(moves: Moves, sources: Array, block: Refined, entry: tuple[int, ...]) -> str:
    problem = moves.problem
    place = np.broadcast_to(sources, block.slopes.shape)[entry]
    step = problem.bounds()[1][place] - problem.x[place]
    estimates = ", ".join(f"{slopes[entry]:.4g}" for slopes in block.history)
    return (
        f"the slope of {problem.outputs.describe(entry[1])} for {problem.inputs.describe(place)} = "
        f"{problem.x[place]:.6g} does not settle: steps from {step:.2g} down give {estimates}."
    )
