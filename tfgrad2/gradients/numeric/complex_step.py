"""Complex steps: the slope is `imag(f(x + ih)) / h`, with no difference to lose digits in.

That holds only if `fwd` is analytic and carries the imaginary part through, which real steps verify.
"""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np

from tfgrad2.errors import ContractError, Error
from tfgrad2.gradients.numeric import dispatch, lost_step, step_check
from tfgrad2.gradients.numeric.jacobian import Result, Sweep
from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.gradients.numeric.moves import Moves
from tfgrad2.gradients.numeric.options import Options
from tfgrad2.gradients.numeric.problem import CoarseOutput, Problem
from tfgrad2.gradients.numeric.refinement import Refiner

_TINY = 1e-20
_FIX = "Make fwd analytic, without abs, real, conj, norms or casts to float, or use method='central'."


def check_real(problem: Problem) -> None:
    for slot in (*problem.inputs.slots, *problem.outputs.slots):
        if slot.parts == 2:
            raise ContractError(
                f"{problem.name}: method='complex' needs real inputs and outputs, but {slot.name} is "
                "complex. Use method='central'."
            )


def estimate(sweep: Sweep, options: Options, given: list[Any]) -> Result:
    """`given` has the user's step, or None, for each input. The problem itself has the default steps."""
    problem = sweep.moves.problem
    steps = _tiny_steps(problem)
    for slot, step in zip(problem.inputs.slots, given):
        if step is not None:
            steps[slot.span] = problem.given_step(step, slot)
    with np.errstate(all="ignore"):
        agrees = _agrees_along_directions(sweep.moves, sweep.value)
    if not agrees:  # The real steps may be at fault, so refine them.
        sweep.total(_verified, options)
    return sweep.result(*sweep.total(_blocks, options, steps))


def _tiny_steps(problem: Problem) -> Array:
    size = np.abs(problem.x)
    return _TINY * np.where(np.isfinite(size) & (size > 0), np.maximum(size, 1e-100), 1.0)


def _slopes(moves: Moves, sources: Array, steps: Array) -> Array:
    problem = moves.problem
    slopes = moves.probe(sources, problem.x[sources] + 1j * steps[sources]) / steps[sources]
    if not np.isfinite(slopes).all():
        place = np.broadcast_to(sources, slopes.shape)[~np.isfinite(slopes)][0]
        raise ContractError(
            f"{problem.name}: the complex step from {problem.inputs.describe(place)} = {problem.x[place]:g} "
            "gives a slope that is not finite. Keep the input away from poles, or leave it out of wrt=."
        )
    return slopes


def _blocks(sweep: Sweep, steps: Array, pieces: range) -> Iterator[dispatch.Part]:
    for count, sources in sweep.moves.blocks(pieces, sweep.gather):
        slopes = _slopes(sweep.moves, sources, steps)
        effects = lost_step.effects(sweep.moves, sources, slopes != 0)
        yield dispatch.Part(count, [sweep.use(sources, slopes), effects])


def _agrees_along_directions(moves: Moves, value: Array) -> bool:
    """Whether complex and real steps agree along two random directions, in six calls."""
    problem = moves.problem
    shifts = step_check.directions(moves, 2)
    try:
        claimed = moves.evaluate([problem.x + 1j * _TINY * shift for shift in shifts]) / _TINY
    except (Error, CoarseOutput):
        raise
    except (TypeError, ValueError, RuntimeError, RuntimeWarning) as error:
        raise ContractError(
            f"{problem.name}: method='complex' calls fwd on complex inputs, where it fails with {error!r}. "
            + _FIX
        ) from error
    try:
        above, below = np.split(moves.evaluate([problem.x + shift for shift in (*shifts, *-shifts)]), 2)
    except (ValueError, ArithmeticError):
        return False
    epsilon = problem.epsilons().max()
    allowed = 1e-6 * np.abs(claimed) + 8 * epsilon * step_check.magnitudes(problem, value)
    holds = np.abs((above - below) / 2 - claimed) <= allowed + 1e-6 * np.abs(above + below - 2 * value)
    return bool(holds[:, problem.outputs.spread(problem.used)].all())


def _verified(sweep: Sweep, pieces: range) -> Iterator[dispatch.Part]:
    """Compare every complex slope with a refined real one."""
    moves, problem = sweep.moves, sweep.moves.problem
    refine, steps = Refiner(moves, sweep.value), _tiny_steps(problem)
    for count, sources in moves.blocks(pieces, gather=False):
        with np.errstate(all="ignore"):
            claimed, real = _slopes(moves, sources, steps), refine(sources)
            wrong = np.abs(claimed - real.slopes) > real.errors
        # Real slopes that do not settle prove little, but they do show that the output is not constant.
        wrong |= np.isinf(real.errors) & (claimed == 0) & (np.abs(real.slopes) > 0)
        wrong &= problem.adjustable()[sources] & problem.outputs.spread(problem.used)
        for entry in map(tuple, np.argwhere(wrong)[:1]):
            place = np.broadcast_to(sources, wrong.shape)[entry]
            raise ContractError(
                f"{problem.name}: fwd drops the imaginary part that method='complex' needs. The slope of "
                f"{problem.outputs.describe(entry[1])} for {problem.inputs.describe(place)} is "
                f"{claimed[entry]:.6g} by a complex step, but {real.slopes[entry]:.6g} by real ones. {_FIX}"
            )
        yield dispatch.Part(count, [])
