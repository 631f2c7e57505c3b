"""The three ways to probe the Jacobian: by element, in stacks of elements, and by whole inputs.

Each probes a block of the Jacobian at a time. A block has one row per probe and one column per place of
the outputs. Its `sources` broadcast to that shape, and give the input place that each entry belongs to.

The last two ways rest on a claim of the user's, `vectorized=True` or `elementwise=True`, which is verified.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Iterator, NoReturn, Sequence

import numpy as np

from tfgrad2.errors import ContractError
from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.gradients.numeric.problem import STACKS, Problem, fits, fractions

# A stack of this many elements, 1 MB, stays in the processor's cache.
_STACK_ELEMENTS = 2**17
# Single calls are gathered into blocks up to this size, to share the cost of the arithmetic.
_BLOCK_ELEMENTS = 2**13
# How often a random probe that has left the function's domain is tried again, at a shorter step.
_RETRIES = 7
_CLAIM = "elementwise=True says that each output element depends only on the matching element of each input"


class Moves:
    """Probes that move one place at a time, in a call each.

    Attributes:
        places: The input places to move.
        probes: The number of rows in all blocks.
        pieces: The number of pieces of work, which an executor may run apart.
    """

    def __init__(self, problem: Problem, active: Array) -> None:
        self.problem, self.places = problem, np.flatnonzero(active)
        self.probes = self.pieces = self.places.size

    def blocks(self, pieces: range, gather: bool) -> Iterator[tuple[int, Array]]:
        """For each block, the number of pieces in it and its sources. `gather` allows more than one."""
        rows = max(1, _BLOCK_ELEMENTS // self.problem.outputs.size) if gather else 1
        for start in pieces[::rows]:
            sources = self.places[start : min(start + rows, pieces.stop), None]
            yield len(sources), sources

    def probe(self, sources: Array, values: Array, lenient: bool = False) -> Array:
        """The outputs when `sources` move to `values`. If `lenient`, a domain error gives a row of NaN."""
        x = self.problem.x.astype(values.dtype, copy=False)
        found = np.full((len(sources), self.problem.outputs.size), np.nan)
        for row, place in enumerate(sources[:, 0].tolist()):
            point = x.copy()  # A new array each time: `fwd` may keep its input, as the key of a cache.
            point[place] = values[row, 0]
            try:
                found[row] = self.problem.evaluate(point)
            except (ValueError, ArithmeticError):
                if not lenient:
                    raise
        return found

    def evaluate(self, points: Sequence[Array]) -> Array:
        """The outputs at each of some points."""
        return np.array([self.problem.evaluate(point) for point in points])

    def raise_for(self, sources: Array, slopes: Array) -> NoReturn:
        """Repeat the probes behind the first slope that is not finite, so that they raise their error."""
        problem = self.problem
        place = np.broadcast_to(sources, slopes.shape)[~np.isfinite(slopes)][0]
        lower, upper, _ = problem.bounds()
        problem.probe_moving(place, upper)
        problem.probe_moving(place, lower)
        raise ContractError(
            f"{problem.name}: the slope for {problem.inputs.describe(place)} is not finite. Either it "
            "overflows, or fwd does not give the same outputs for the same inputs."
        )


class Stacks(Moves):
    """Probes that move one place at a time, many in a call, for `vectorized=True`."""

    def __init__(self, problem: Problem, active: Array) -> None:
        super().__init__(problem, active)
        footprint = problem.outputs.size + sum(int(np.prod(shape)) for shape in problem.shapes())
        self._rows = max(1, _STACK_ELEMENTS // footprint)
        self.pieces = -(-self.probes // self._rows)

    def blocks(self, pieces: range, gather: bool) -> Iterator[tuple[int, Array]]:
        for piece in pieces:
            yield 1, self.places[piece * self._rows : (piece + 1) * self._rows, None]

    def probe(self, sources: Array, values: Array, lenient: bool = False) -> Array:
        points = np.repeat(self.problem.x[None].astype(values.dtype), len(sources), axis=0)
        np.put_along_axis(points, sources, values, axis=1)
        try:
            return self.problem.evaluate(points)
        except (ValueError, ArithmeticError):
            if not lenient:
                raise
        return super().probe(sources, values, lenient)  # Single calls tell which rows are at fault.

    def evaluate(self, points: Sequence[Array]) -> Array:
        stacks = (np.array(points[i : i + self._rows]) for i in range(0, len(points), self._rows))
        return np.concatenate([self.problem.evaluate(stack) for stack in stacks])


class WholeInputs(Moves):
    """Probes that move a real input, or one part of a complex one, all at once, for `elementwise=True`."""

    def __init__(self, problem: Problem, active: Array) -> None:
        self.problem = problem
        self._groups = [
            (slice(slot.span.start + part, slot.span.stop, slot.parts), slot.shape)
            for slot in problem.inputs.slots
            for part in range(slot.parts)
        ]
        self.probes = self.pieces = len(self._groups)
        self.places = np.arange(problem.inputs.size)

    def blocks(self, pieces: range, gather: bool) -> Iterator[tuple[int, Array]]:
        for piece in pieces:
            places, shape = self._groups[piece]
            grid = np.arange(places.start, places.stop, places.step).reshape(shape)
            matches = [np.repeat(np.broadcast_to(grid, y.shape), y.parts) for y in self.problem.outputs.slots]
            yield 1, np.concatenate(matches)[None]

    def probe(self, sources: Array, values: Array, lenient: bool = False) -> Array:
        # An exception does not tell which element left the domain, so it is always passed on.
        point = self.problem.x.astype(values.dtype)
        point[sources] = values
        return self.problem.evaluate(point)[None]


def check_elementwise_shapes(problem: Problem) -> None:
    for x in problem.inputs.slots:
        for y in problem.outputs.slots:
            if not fits(x.shape, y.shape):
                raise ContractError(
                    f"{problem.name}: {_CLAIM}, but {x.name} has shape {x.shape}, which does not broadcast "
                    f"to {y.shape}, the shape of {y.name}. Drop elementwise=True, or leave it out of wrt=."
                )


def verify_elementwise(problem: Problem, value: Array, blocks: list[tuple[Array, Array]]) -> None:
    """Move everything to a random point, and examine the output that the slopes predict worst.

    A kink or a jump also spoils a prediction. So the proof is a second call, which moves only that
    output's own inputs: an elementwise function gives it the same value again, however rough it is.
    """
    point, together = _random_probe(problem)
    shift = np.subtract(point, problem.x, out=np.zeros_like(point), where=np.isfinite(point))
    predicted = sum(slopes[0] * shift[sources[0]] for sources, slopes in blocks)
    change = together - value
    miss = np.abs(change - predicted)
    for slot in problem.outputs.slots:  # Outputs may differ in scale.
        miss[slot.span] /= (np.abs(change) + np.abs(predicted))[slot.span].max(initial=0.0) or 1.0
    suspect = int(np.argmax(miss))
    alone = problem.probe_moving([sources[0, suspect] for sources, _ in blocks], point)[suspect]
    if _differs(problem, alone, together[suspect], abs(change[suspect])):
        raise ContractError(
            f"{problem.name}: {_CLAIM}, but {problem.outputs.describe(suspect)} went from {alone:.12g} to "
            f"{together[suspect]:.12g} when only other elements moved. Drop elementwise=True. "
            "If fwd is random, fix its seed."
        )


def verified_rank(problem: Problem, value: Array) -> int:
    """The `padded_rank` at which `fwd` handles a stack rightly.

    Code such as `a * x` broadcasts its inputs against each other, and needs their ranks to match.
    """
    ranks = [len(shape) for shape in problem.shapes()]
    point, single = _random_probe(problem)
    problem.padded_rank = 0
    try:
        _verify_stacks(problem, value, point, single)
    except ContractError as unpadded:
        if min(ranks) == max(ranks):
            raise
        problem.padded_rank = max(ranks)
        try:
            _verify_stacks(problem, value, point, single)
        except ContractError:
            raise unpadded from unpadded.__cause__
    return problem.padded_rank


def _verify_stacks(problem: Problem, value: Array, point: Array, single: Array) -> None:
    """Check that a stack gives what single calls gave: `single` at `point`, and `value` at `x`."""
    # No input has a dimension of this size, so the rows cannot broadcast against one by accident.
    rows = next(size for size in itertools.count(2) if all(size not in shape for shape in problem.shapes()))
    try:
        stacked = problem.probe(np.stack([point] + [problem.x] * (rows - 1)))
    except ContractError:
        raise
    except (ValueError, TypeError, IndexError) as error:
        raise ContractError(
            f"{problem.name}: fwd fails on a stack of probes, with {error!r}. {STACKS}"
        ) from error
    for slot in problem.outputs.slots:
        alone = np.stack([single[slot.span]] + [value[slot.span]] * (rows - 1))
        change = np.abs(alone[0] - alone[1]).max(initial=0.0)
        wrong = np.argwhere(_differs(problem, stacked[:, slot.span], alone, change))
        for row, place in wrong[:1]:
            raise ContractError(
                f"{problem.name}: {problem.outputs.describe(slot.span.start + place)} is "
                f"{alone[row, place]:.12g} in a call of its own, but {stacked[row, slot.span][place]:.12g} "
                f"in a stack of probes. {STACKS}"
            )


def _random_probe(problem: Problem) -> tuple[Array, Array]:
    """A point between `x` and its upper probes that lies in the function's domain, and the outputs there."""
    width = problem.bounds()[2]
    shift = fractions(width.size) * width / (2 if problem.central else 1)
    for _ in range(_RETRIES):
        point = problem.round(problem.x + shift)
        with contextlib.suppress(ValueError, ArithmeticError), np.errstate(all="ignore"):
            return point, problem.probe(point)
        shift[problem.adjustable()] /= 8
    point = problem.round(problem.x + shift)
    return point, problem.probe(point)


def _differs(problem: Problem, a: Array, b: Array, change: Array) -> Array:
    """Where two outputs that should be equal differ by enough to matter beside a probe's `change`."""
    rounding = max(map(problem.epsilon, problem.inputs.slots))
    return np.abs(a - b) > 1e-3 * change + 16 * rounding * np.abs(b).max(initial=0.0)
