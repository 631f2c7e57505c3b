"""One call of an op, restated as a function from a real vector to a real vector, with its default step."""

from __future__ import annotations

import itertools
from typing import Any, Callable, TypeVar

import numpy as np

from tfgrad2._base import structure
from tfgrad2.errors import ContractError
from tfgrad2.gradients.numeric.layout import Array, Layout, Segment, epsilon
from tfgrad2.gradients.numeric.options import Options
from tfgrad2.op import Op

# Slopes at a step and at a quarter of it that agree this well show that the step fits.
_AGREEMENT = 0.01

T = TypeVar("T")


class CoarseOutput(Exception):
    """`fwd` returned a dtype that is too coarse for the default step. The argument is its epsilon."""


class Problem:
    """The function and the point to differentiate it at. It pickles, so that workers can run probes.

    Args:
        needed: A bool for each input array, in the structure of `op.inputs`. Those with False are held
            fixed, as are those that `wrt=` leaves out. By default all are needed.

    Attributes:
        inputs: The layout of the inputs that are differentiated, in the dtypes of the probes.
        outputs: The layout of the floating and complex outputs.
        x: The point, as a vector.
        used: For each of `outputs`, whether its derivative is asked for.
        positions: For each of `inputs`, the position of the argument that holds it.
        steps: The user's step for each of `inputs`, or None.
        units: For each of `inputs`, the size below which its default step stops shrinking with the value.
        central: Whether probes lie on both sides of `x`, or at `x` and above it.
        output_epsilon: The epsilon of what `fwd` returns, where that has proved coarser than the probes.
        padded_rank: In a stack, inputs of a lower rank get axes of size 1 after the leading one.
    """

    def __init__(self, op: Op, options: Options, central: bool, needed: Any = None) -> None:
        self.name, self.central = op.name, central
        self.output_epsilon, self.padded_rank = 0.0, 0
        self._forward = op.forward
        self._template = structure.map_leaves(lambda _: None, op.inputs)
        self._read_inputs(op, options, needed)
        self._read_outputs(op)

    def _read_inputs(self, op: Op, options: Options, needed: Any) -> None:
        steps = options.steps(op)
        self._listed: list[bool] = []  # For each input array: floating, and in `wrt=`.
        self._varies: list[bool] = []  # Also needed.
        self._fixed: list[Array] = []
        self.steps, self.positions = [], []
        named = []
        for position, argument in enumerate(op.inputs):
            names = structure.paths(argument, f"inputs[{position}]")
            needs = itertools.repeat(True) if needed is None else structure.flatten(needed[position])
            for name, leaf, is_needed in zip(names, structure.flatten(argument), needs):
                # One memory order everywhere: sums depend on it, and pickling does not keep it.
                leaf = np.asarray(leaf, _probe_dtype(leaf.dtype, options.probe_dtype), order="C")
                self._listed.append(position in steps and bool(epsilon(leaf.dtype)))
                self._varies.append(self._listed[-1] and is_needed)
                if self._varies[-1]:
                    named.append((name, leaf))
                    self.steps.append(steps[position])
                    self.positions.append(position)
                else:
                    self._fixed.append(leaf)
        self.inputs = Layout(named)
        self.units = [1.0] * len(named)
        self.x = self.inputs.pack([leaf for _, leaf in named])
        defaults = [epsilon(leaf.dtype) for (_, leaf), step in zip(named, self.steps) if step is None]
        self._finest = min(defaults, default=1.0)

    def _read_outputs(self, op: Op) -> None:
        self._floating = [bool(epsilon(y.dtype)) for y in structure.flatten(op.outputs)]
        ys = self._floats(op.outputs)
        self.outputs = Layout(zip(self._floats(list(structure.paths(op.outputs, "outputs"))), ys))
        self.used = [True] * len(ys)
        # A value that is not finite has no slope. It counts as 0, and spoils the gradient only if used.
        self._undefined = np.flatnonzero(~np.isfinite(self.outputs.pack(ys)))

    def _floats(self, outputs: Any) -> list[Any]:
        return structure.partition(structure.flatten(outputs), self._floating)[0]

    def read_cotangent(self, dys: tuple[Any, ...]) -> Array:
        """`dys` as a vector. This also sets `used`."""
        dy = self.outputs.pack(self._floats(dys))
        self.used = [bool(dy[slot.span].any()) for slot in self.outputs.slots]
        dy[self._undefined] = np.where(dy[self._undefined] == 0, 0.0, np.nan)
        return dy

    def read_tangent(self, tangents: tuple[Any, ...]) -> Array:
        """The tangents of the differentiated inputs, as a vector."""
        return self.inputs.pack(structure.partition(structure.flatten(tangents), self._varies)[0])

    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of all inputs, differentiated or not."""
        return [x.shape for x in (*self.inputs.slots, *self._fixed)]

    def epsilon(self, slot: Segment) -> float:
        """The precision of a probe of one input."""
        return max(epsilon(slot.dtype), self.output_epsilon)

    def epsilons(self) -> Array:
        """The precision of a probe of each place."""
        return np.maximum(self.inputs.epsilons(), self.output_epsilon)

    @property
    def power(self) -> float:
        """The default step is epsilon to this power, which balances truncation against rounding."""
        return 1 / 3 if self.central else 1 / 2

    def adjustable(self) -> Array:
        """Which places have the default step, which may be checked and changed."""
        return self.inputs.spread([step is None for step in self.steps]) & np.isfinite(self.x)

    def round(self, point: Array) -> Array:
        """`point` as the probes' dtypes hold it."""
        return self.inputs.pack(self.inputs.unpack(point))

    def bounds(self) -> tuple[Array, Array, Array]:
        """For each place of `x`: its lower probe, its upper probe, and their distance after rounding."""
        finite = np.isfinite(self.x)
        step = np.abs(np.where(finite, self.x, 0.0))
        for slot, given, unit in zip(self.inputs.slots, self.steps, self.units):
            if given is None:
                step[slot.span] = np.maximum(step[slot.span], unit) * self.epsilon(slot) ** self.power
            else:
                step[slot.span] = self.given_step(given, slot)
        upper = self.round(self.x + step)
        lower = self.round(self.x - step) if self.central else self.x
        width = np.subtract(upper, lower, out=step.copy(), where=finite)
        lost = np.flatnonzero((width == 0) | np.isinf(width))
        if lost.size:
            place = lost[0]
            raise ContractError(
                f"{self.name}: {self.inputs.slot_at(place).dtype} cannot take a step of {step[place]:g} from "
                f"{self.inputs.describe(place)} = {self.x[place]:g}. Change step=, or use a wider dtype."
            )
        return lower, upper, width

    def given_step(self, given: Array, slot: Segment) -> Array:
        """The user's step for each place of one input."""
        if not fits(given.shape, slot.shape):
            raise ContractError(
                f"{self.name}: step= has shape {given.shape}, which does not broadcast to the shape of "
                f"{slot.name}, {slot.shape}. For one step per positional argument, pass a tuple."
            )
        return np.repeat(np.broadcast_to(given, slot.shape), slot.parts)

    def value(self, op: Op) -> Array:
        """The outputs at `x`. Those of the forward pass serve, unless they were cast."""
        finest = min(map(self.epsilon, self.inputs.slots))
        recast = [x.dtype for x in self._leaves(self.x)] != [x.dtype for x in structure.flatten(op.inputs)]
        if recast or any(epsilon(slot.dtype) > finest for slot in self.outputs.slots):
            return self.probe(self.x)
        y = self.outputs.pack(self._floats(op.outputs))
        y[self._undefined] = 0.0
        return y

    def probe(self, point: Array) -> Array:
        """`evaluate`, with an error if an output is not finite."""
        y = self.evaluate(point)
        if not np.isfinite(y).all():
            row = np.argmin(np.isfinite(y).all(axis=-1))
            raise self._not_finite(np.atleast_2d(point)[row], np.atleast_2d(y)[row])
        return y

    def probe_moving(self, places: Any, target: Array) -> Array:
        """The outputs when only `places` move to `target`."""
        point = self.x.copy()  # A new array each time: `fwd` may keep its input, as the key of a cache.
        point[places] = target[places]
        return self.probe(point)

    def _leaves(self, point: Array) -> list[Array]:
        """The input arrays for `point`. A complex point makes those in `wrt=` complex."""
        is_complex = point.dtype.kind == "c"
        moved = [slot.read(point) for slot in self.inputs.slots] if is_complex else self.inputs.unpack(point)
        fixed = self._fixed
        if is_complex:  # Needed or not: `fwd` may take the dtype of its work arrays from any of them.
            listed = structure.partition(self._listed, self._varies)[1]
            fixed = [x.astype(np.complex128) if is_listed else x for x, is_listed in zip(fixed, listed)]
        if point.ndim == 1:
            return structure.combine(self._varies, moved, fixed)
        fixed = [np.broadcast_to(x, (len(point), *x.shape)) for x in fixed]
        leaves = structure.combine(self._varies, moved, fixed)
        return [x[(slice(None), *[None] * (self.padded_rank + 1 - x.ndim))] for x in leaves]

    def evaluate(self, point: Array) -> Array:
        """The outputs at `point`, or at a stack of points in one call; for a complex one, their `imag`."""
        leading = point.shape[:-1]
        returned = self._forward(*structure.unflatten(self._template, self._leaves(point)))
        ys = [np.asarray(y) for y in self._floats(returned)]
        if point.dtype.kind == "c":
            ys = [y.imag for y in ys]
        for slot, y, used in zip(self.outputs.slots, ys, self.used):
            if y.shape != leading + slot.shape or (y.dtype.kind == "c" and slot.parts == 1):
                raise ContractError(
                    f"{self.name}: a probe must give {slot.name} as {slot.dtype} of shape "
                    f"{leading + slot.shape}, but gave {y.dtype} of shape {y.shape}. "
                    + (STACKS if leading else "If the input lies near such a change, pass a smaller step=.")
                )
            if used and epsilon(y.dtype) > max(self._finest, self.output_epsilon):
                raise CoarseOutput(epsilon(y.dtype))
        vector = self.outputs.pack(ys, leading)
        if self._undefined.size:
            vector[..., self._undefined] = 0.0
        return vector

    def _not_finite(self, point: Array, y: Array) -> ContractError:
        """The error for outputs that are not finite. Bisection finds the moved place that causes them."""
        moved = np.flatnonzero((point != self.x) & np.isfinite(self.x))
        start = self.x
        while moved.size > 1:
            first, rest = np.array_split(moved, 2)
            trial = start.copy()
            trial[first] = point[first]
            found = self.evaluate(trial)
            if np.isfinite(found).all():
                start, moved = trial, rest
            else:
                y, moved = found, first
        where = "at the inputs themselves"
        for place in moved.tolist():
            where = f"that moved {self.inputs.describe(place)} from {self.x[place]:.9g} to {point[place]:.9g}"
        output = int(np.argmin(np.isfinite(y)))
        return ContractError(
            f"{self.name}: {self.outputs.describe(output)} is finite, but is {y[output]} in the probe "
            f"{where}. Pass a smaller step=, keep the input away from the edge of the function's domain, or "
            "leave it out of wrt=. With finite_difference(method='forward'), probes only move upwards."
        )

    def gradients(self, vector: Array) -> tuple[Any, ...]:
        """A gradient in the structure of the positional arguments, with None for what was held fixed."""
        leaves = [slot.read(vector) for slot in self.inputs.slots]
        return structure.unflatten(self._template, structure.combine(self._varies, leaves))

    def tangents(self, op: Op, vector: Array) -> tuple[Any, ...]:
        """A tangent in the structure of `op.outputs`, with None for those that are not floating."""
        vector[self._undefined] = np.nan
        leaves = [slot.read(vector) for slot in self.outputs.slots]
        return structure.unflatten(op.outputs, structure.combine(self._floating, leaves))


STACKS = (
    "With vectorized=True every positional input gains one leading dimension, a row per probe, and every "
    "output must keep it and treat the rows apart. Use negative axes and x[..., i], or drop vectorized=True."
)


def fractions(size: int) -> Array:
    """Distinct fractions of a step. All are positive, so that a dependence on a mean does not cancel."""
    return np.random.RandomState(0).permutation(np.linspace(1.0, 0.25, size))


def fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target`."""
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1]))


def _probe_dtype(dtype: Any, asked: Any) -> Any:
    if asked is None or not epsilon(dtype):
        return dtype
    if dtype.kind == "c":
        return np.complex128 if asked == np.float64 else np.complex64
    return asked


def with_output_precision(problem: Problem, estimate: Callable[[], T]) -> T:
    """Run `estimate`, and again with a larger default step if `fwd` returns a coarser dtype than it gets."""
    while True:
        try:
            return estimate()
        except CoarseOutput as coarse:
            # Only a probe shows the dtype in which fwd answers, since `op.outputs` is already cast.
            problem.output_epsilon = coarse.args[0]


def fit_small_inputs(problem: Problem, weights: Array) -> bool:
    """Choose the unit of each input whose elements are all small, and return whether any unit changed.

    Such an input may be a weight near zero: a step in proportion to it would be lost in rounding. Or it may
    be a capacitance in farads: the usual step would be enormous. Probes tell which it is, with `weights` on
    the outputs.
    """
    before = list(problem.units)
    for number, slot in enumerate(problem.inputs.slots):
        size = float(np.abs(problem.x[slot.span]).max(initial=0.0))
        small = min(10 * problem.epsilon(slot) ** (1 / 3), 0.05)
        if problem.steps[number] is not None or not 0 < size < small:
            continue
        usual = _disagreement(problem, weights, number, 1.0)
        in_proportion = usual > _AGREEMENT and _disagreement(problem, weights, number, size) < _AGREEMENT
        problem.units[number] = size if in_proportion else 1.0
    return problem.units != before


def _disagreement(problem: Problem, weights: Array, number: int, unit: float) -> float:
    """The relative gap between slopes at two steps; infinite if there is no slope to be seen."""
    problem.units[number] = unit
    span = problem.inputs.slots[number].span
    direction = fractions(problem.inputs.size)

    def slope(fraction: float) -> Array:
        lower, upper = (problem.x + fraction * direction * (end - problem.x) for end in problem.bounds()[:2])
        return weights * (problem.probe_moving(span, upper) - problem.probe_moving(span, lower)) / fraction

    with np.errstate(all="ignore"):
        try:
            far, near = slope(1.0), slope(0.25)
        except (ValueError, ArithmeticError):  # The step leaves the domain, or the dtype cannot hold it.
            return np.inf
        return float(np.abs(far - near).max() / np.abs(near).max()) if near.any() else np.inf
