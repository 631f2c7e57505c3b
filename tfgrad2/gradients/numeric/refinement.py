"""Find a step for each entry of the Jacobian, where the default step has failed its check.

The step shrinks by a fixed ratio, and each estimate of a slope is compared with the one before. The search
for an entry ends in one of four ways:

- Two estimates agree, and the function looks smooth between the probes. That is the slope.
- The estimates came close, and then moved apart again because of noise. The close one is the slope.
- The output stops changing. The slope is zero, unless rounding is what holds the output still.
- The step cannot shrink any further. Unless the last estimates were close, the entry has not settled: it
  keeps the default step's estimate, and the caller warns.

A block is a part of the Jacobian, with a row per probe and a column per output element. Its entries are
searched at once, so each condition below is an array with one bool per entry. No entry's result depends on
another's.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfgrad2.gradients.numeric import step_check
from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.gradients.numeric.moves import Moves

# Each step is this many times shorter than the last. It is irrational, so that two steps in a row cannot
# both be multiples of a function's period.
_RATIO = 2 + 3**0.5
_MOST_STEPS = 80
# The search stops when the step is too short to change the input. An input of zero has no such limit, so
# there it stops at this fraction of the default step.
_SHORTEST_AT_ZERO = 1e-13
# Estimates within this relative gap are "close": good enough where noise allows nothing better.
_CLOSE = 0.01
# A slope that falls like a power of the step for this many steps in a row is zero, as for x**3 at 0.
_FALLS_TO_ZERO = 5
# A step that is longer by this factor gives a smooth output a new value, but rarely a rounded one.
_SLIGHTLY_LONGER = 1.003
_ESTIMATES_IN_MESSAGE = 4


class Estimate(NamedTuple):
    """The differences at one step."""

    slope: Array
    #: The slope above `x` less the slope below it; zero for forward differences. In a smooth function it
    #: shrinks in proportion to the step. Across a kink it stays the same, and across a jump it grows.
    slope_change: Array
    #: The error in `slope` that the rounding of the outputs can cause.
    rounding: Array
    #: The distance between the two probes.
    width: Array
    #: The output at the upper probe, less the output at `x`.
    above: Array
    #: The output at the lower probe, less the output at `x`.
    below: Array


class Refined(NamedTuple):
    """A block of slopes. One that did not settle has the default step's value, and an infinite error."""

    slopes: Array
    #: A bound on each slope's error; zero where there is no search, as with the user's own `step=`.
    errors: Array
    #: The slopes at the first few steps, for a message.
    history: list[Array]


class Refiner:
    """Runs the probes of the search. `value` holds the outputs at `x`."""

    def __init__(self, moves: Moves, value: Array) -> None:
        self._moves, self._value = moves, value
        self._problem = problem = moves.problem
        self._lower, self._upper, self._width = problem.bounds()
        self._adjustable, self._epsilons = problem.adjustable(), problem.epsilons()
        self._used = problem.outputs.spread(problem.used)
        self._magnitudes = step_check.magnitudes(problem, value)

    def __call__(self, sources: Array) -> Refined:
        """The slopes of one block. `sources` holds, for each entry, its input's index in `problem.x`."""
        first = self._estimate(sources, 1.0)
        slopes, history = first.slope.copy(), [first.slope]
        # Search where the user gave no step, and the output's derivative is asked for or is not finite.
        pending = self._adjustable[sources] & (self._used | ~np.isfinite(slopes))
        errors = np.where(pending, np.inf, 0.0)
        abs_x, epsilon = np.abs(self._problem.x[sources]), self._epsilons[sources]
        shortest = np.where(abs_x > 0, 2 * epsilon * abs_x, _SHORTEST_AT_ZERO * first.width)
        search, longer = _Search(first, self._problem.central), first
        for count in range(1, _MOST_STEPS):
            pending &= first.width * _RATIO**-count > shortest
            if not pending.any():
                break
            shorter = self._estimate(sources, _RATIO**-count)
            history = [*history, shorter.slope][:_ESTIMATES_IN_MESSAGE]
            inner_rounding = self._inner_rounding(sources, shorter, generous=count == 1)
            pair = _Pair(longer, shorter, abs_x, epsilon, inner_rounding)
            settled, found = search.judge(pair, is_first=count == 1)

            # An output that no longer changes ends its search: it is flat, or rounding hides its slope.
            unchanged = pending & ~settled & (shorter.above == 0) & (shorter.below == 0)
            if unchanged.any():
                is_flat = unchanged & search.can_see_zero(shorter)
                if (is_flat & search.moved_at_first).any():
                    is_rounded = self._is_rounded(sources, longer, _RATIO ** (1 - count))
                    is_flat &= ~(search.moved_at_first & is_rounded)
                settled, found = settled | is_flat, np.where(is_flat, 0.0, found)

            settled &= pending
            slopes[settled], errors[settled] = found[settled], pair.error[settled]
            pending &= ~(settled | unchanged)
            # The other entries get the best answer so far, in case this step was their last.
            has_candidate = np.isfinite(search.candidate)
            np.copyto(slopes, np.where(has_candidate, search.candidate, first.slope), where=pending)
            np.copyto(errors, np.where(has_candidate, pair.error, np.inf), where=pending)
            longer = shorter
        return Refined(slopes, errors, history)

    def _estimate(self, sources: Array, fraction: float) -> Estimate:
        """The differences at a fraction of the default step."""
        problem, value = self._problem, self._value
        lower, upper, width = self._lower[sources], self._upper[sources], self._width[sources]
        x, adjustable = problem.x[sources], self._adjustable[sources]
        if fraction != 1:
            # Round the step on the side away from zero, where the dtype is coarser. Then it is exact on both.
            origin = np.abs(problem.x) if problem.central else problem.x
            step = (problem.round(origin + fraction * (self._upper - problem.x)) - origin) * self._adjustable
            upper = np.where(adjustable, problem.round(problem.x + step)[sources], x)
            lower = (
                np.where(adjustable, problem.round(problem.x - step)[sources], x) if problem.central else x
            )
            width = upper - lower
        high = self._moves.probe(sources, upper, lenient=adjustable.any())
        low = self._moves.probe(sources, lower, lenient=adjustable.any()) if problem.central else value[None]
        above, below = high - value, low - value
        slope_change = above / (upper - x) + below / (x - lower) if problem.central else np.zeros_like(above)
        rounding = 4 * self._epsilons[sources] * np.maximum(np.abs(high), np.abs(low)) / width
        return Estimate((high - low) / width, slope_change, rounding, width, above, below)

    def _inner_rounding(self, sources: Array, estimate: Estimate, generous: bool) -> Array:
        """The error in a slope from rounding inside the function, which acts like an error in the input.

        The first pair, which tests the default step, gets a `generous` allowance: the function may hold terms
        as large as the input's scale and as a typical output, even where this input and output are near zero.
        """
        epsilon, size = self._epsilons[sources], np.abs(estimate.slope)
        if not generous:
            return 4 * epsilon * np.abs(self._problem.x[sources]) * size / estimate.width
        change_over_scale = size * self._width[sources] * epsilon**-self._problem.power / 2
        return 4 * epsilon * (self._magnitudes + change_over_scale) / estimate.width

    def _is_rounded(self, sources: Array, estimate: Estimate, fraction: float) -> Array:
        """Where the output moves in stairs: a step slightly longer than `estimate`'s gives the same value."""
        again = self._estimate(sources, _SLIGHTLY_LONGER * fraction)
        same_above = (again.above == estimate.above) & (estimate.above != 0)
        return same_above | ((again.below == estimate.below) & (estimate.below != 0))


class _Pair:
    """The estimates at two steps in a row, and what they show of the function's shape.

    Attributes:
        size: The absolute slope at the shorter step.
        drift: The slope at the shorter step, less that at the longer one. `gap` is its absolute value.
        slope_change: The absolute value of `shorter.slope_change`.
        tolerance: The relative gap within which two slopes agree.
        rounding: The gap that rounding alone can cause.
        error: A bound on the error of the slope, if the search ends here.
    """

    def __init__(
        self, longer: Estimate, shorter: Estimate, abs_x: Array, epsilon: Array, inner_rounding: Array
    ) -> None:
        self.longer, self.shorter, self.abs_x = longer, shorter, abs_x
        self.size, self.drift = np.abs(shorter.slope), shorter.slope - longer.slope
        self.gap, self.slope_change = np.abs(self.drift), np.abs(shorter.slope_change)
        self.tolerance, self.rounding = step_check.tolerance(epsilon), shorter.rounding + inner_rounding
        error = 4 * (self.gap + self.rounding) + 0.1 * self.tolerance * self.size + self.slope_change
        self.error = np.nan_to_num(error)

    def straddles_zero(self) -> Array:
        """The longer step reaches past zero. A kink or a pole there would distort both estimates alike."""
        return (self.abs_x > 0) & (self.abs_x < self.longer.width)

    def is_parabola(self) -> Array:
        """The change of slope shrank as the step did, to within a quarter."""
        before = self.longer.slope_change
        return np.abs(_RATIO * self.shorter.slope_change - before) < 0.25 * np.abs(before)

    def straightens(self) -> Array:
        """The change of slope shrank about as much as the step did, or more."""
        return _RATIO * self.slope_change <= 1.25 * np.abs(self.longer.slope_change)

    def is_straight(self) -> Array:
        """The slopes on both sides agree, within the tolerance and rounding."""
        allowed = 4 * (self.tolerance * self.size + self.shorter.rounding)
        return self.slope_change <= allowed + np.minimum(2 * self.rounding, _CLOSE * self.size)

    def is_on_kink(self) -> Array:
        """`x` is exactly on a kink: both steps give the same slope, and `slope_change` within a tenth."""
        before = np.abs(self.longer.slope_change)
        same_change = (self.slope_change >= 0.9 * before) & (self.slope_change <= 1.1 * before)
        same_slope = self.gap <= self.rounding + (self.abs_x == 0) * self.tolerance * self.size
        return same_change & same_slope & ~self.straddles_zero()

    def is_close(self) -> Array:
        """The slopes are close, and no large kink lies between the probes."""
        is_smooth = self.is_parabola() | (self.slope_change <= 5 * _CLOSE * self.size)
        return (self.gap < _CLOSE * self.size) & is_smooth


class _Search:
    """Judges each pair of estimates, in the light of the earlier pairs.

    Attributes:
        candidate: The slope to use if shorter steps do no better, or NaN.
        moved_at_first: Where the default step changed the output at every probe. Such an output may stand
            still at a shorter step only because the function rounds it.
    """

    def __init__(self, first: Estimate, central: bool) -> None:
        shape, self._central = first.slope.shape, central
        self.candidate = np.full(shape, np.nan)
        self.moved_at_first = (first.above != 0) & ((first.below != 0) | (not central))
        self._last_drift = np.full(shape, np.inf)
        self._steepest = np.zeros(shape)  # The largest slope that any probe has shown.
        self._falls = np.zeros(shape, int)  # How many steps in a row have made the slope smaller.

    def judge(self, pair: _Pair, is_first: bool) -> tuple[Array, Array]:
        """Where the slope has settled, and its value there. Call once per step: this updates the state."""
        longer, shorter = pair.longer, pair.shorter
        changes = np.fmax(np.abs(longer.above), np.abs(longer.below))
        self._steepest = np.fmax(self._steepest, np.where(np.isfinite(changes), changes / longer.width, 0.0))
        if is_first:
            settled, is_close, slopes = self._default_step_holds(pair), pair.is_close(), longer.slope
        else:
            credible = self._is_credible(pair)
            settled = (credible & self._agrees(pair)) | self._is_zero(pair)
            is_close = credible & pair.is_close()
            # Where only rounding parts them, the longer step has less of it.
            slopes = np.where(pair.gap <= shorter.rounding, longer.slope, shorter.slope)

        # Estimates move apart for two reasons. With a jump between the probes, the drift grows by just the
        # ratio of the steps, and a shorter step will get clear of it. With noise, shorter steps do worse.
        has_jump = np.abs(pair.drift - _RATIO * self._last_drift) < 0.05 * pair.gap
        converges = pair.gap < np.abs(self._last_drift)
        is_noisy = np.isfinite(self.candidate) & ~converges & ~has_jump
        slopes = np.where(is_noisy, self.candidate, slopes)

        self.candidate = np.where(is_close & ~has_jump, longer.slope if is_first else shorter.slope, np.nan)
        self.candidate[self._keeps_falling(pair)] = 0.0
        self._last_drift = pair.drift
        return (settled | is_noisy) & np.isfinite(slopes), slopes

    def can_see_zero(self, estimate: Estimate) -> Array:
        """Where rounding is small beside the slopes seen so far, so that a slope of zero means something."""
        return (self._steepest == 0) | (estimate.rounding <= 0.1 * self._steepest)

    def _default_step_holds(self, pair: _Pair) -> Array:
        """The test of the first pair. It is lenient: the default step stands unless it is shown wrong."""
        scale = pair.size + step_check.leeway(pair.abs_x) * pair.slope_change
        agrees = pair.gap <= pair.tolerance * scale + pair.rounding
        only_rounding = pair.slope_change <= 4 * pair.rounding
        return agrees & (pair.straightens() | pair.is_straight() | pair.is_on_kink() | only_rounding)

    def _agrees(self, pair: _Pair) -> Array:
        """The test of later pairs, in which rounding excuses only a small gap."""
        allowed = pair.tolerance * pair.size + np.minimum(pair.rounding, 2 * _CLOSE * pair.size)
        return (pair.gap <= allowed) & (pair.is_parabola() | pair.is_straight() | pair.is_on_kink())

    def _is_credible(self, pair: _Pair) -> Array:
        """Where an agreement would not be chance: the slope stands well above rounding.

        Forward differences show no change of slope, and two of them may agree across a crest. So for them
        the pair before must have been fairly close too.
        """
        above_rounding = (pair.size > 0) & (pair.longer.rounding <= 4 * _CLOSE * pair.size)
        return above_rounding & (self._central | (np.abs(self._last_drift) <= 5 * _CLOSE * pair.size))

    def _is_zero(self, pair: _Pair) -> Array:
        """Where `x` is a minimum or a maximum: the output moves, but equally on both sides."""
        rounding = pair.shorter.rounding
        no_slope = (pair.size <= rounding) & (pair.gap <= 2 * rounding) & self.can_see_zero(pair.shorter)
        return no_slope & (pair.slope_change > 0) & (pair.straightens() | pair.is_on_kink())

    def _keeps_falling(self, pair: _Pair) -> Array:
        """Count this step. Return where the slope keeps falling like `step**p`, for a power p below 7."""
        factor = pair.shorter.slope / pair.longer.slope
        self._falls = np.where((factor > _RATIO**-7) & (factor < 0.9), self._falls + 1, 0)
        return (self._falls >= _FALLS_TO_ZERO) & ~pair.straddles_zero()
