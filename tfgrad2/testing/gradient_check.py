"""`check_gradient`: is a gradient the derivative of its function?"""

from __future__ import annotations

import numbers
import warnings
from dataclasses import replace
from typing import Any, Callable

import numpy as np

from tfgrad2._op import transpose
from tfgrad2.errors import ContractError, StepWarning
from tfgrad2.gradients.numeric.layout import Array, epsilon
from tfgrad2.gradients.numeric.options import is_integer
from tfgrad2.gradients.numeric.stochastic import streams_held
from tfgrad2.testing import diagnosis, programs, roughness
from tfgrad2.testing.comparison import Comparison, Target, norm
from tfgrad2.testing.programs import Subject
from tfgrad2.testing.slopes import ladder, measure, with_flat_outputs


def check_gradient(
    fn: Callable[..., Any], *inputs: Any, order: int = 1, rtol: float | None = None, atol: float | None = None
) -> None:
    """Compare the gradient of `fn` with finite differences along random directions.

    Pass the function around an op, and it also finds terms that the op loses through a closure or a keyword.
    It checks forward mode too, and that the gradient survives a second call before the backward pass.

    It calls `fn` about 60 times per input array, whatever the size, and more only to locate a fault.
    No element moves further than half of `max(abs(x), 1)`, and the directions are the same in every run.

    >>> tfgrad2.testing.check_gradient(tf.sin, np.array([0.5, 2.0]), order=2)
    >>> tfgrad2.testing.check_gradient(lambda x: x * tf.stop_gradient(x), np.array([3.0]))
    Traceback (most recent call last):
    AssertionError: The gradient of inputs[0] is wrong. ...
    Hint: it is the right gradient times a factor of 0.5.
    ...

    Args:
        fn: Any repeatable function of tensors. It runs eagerly, or else in the default graph.
        *inputs: Arrays, numbers, eager tensors or variables, or structures of them. A variable is moved
            in place and then restored, so a layer's weights can be checked.
        order: Also check the gradient's own gradient, for the inputs and for `dy`, up to this order.
        rtol: The relative error allowed in an element of the gradient: by default 1e-5 in float64,
            1e-2 in float32 and 0.1 in half precision, by the coarsest dtype of the input and the outputs.
        atol: The absolute error allowed on top. By default, a tenth of `rtol` times a typical element.

    Raises:
        AssertionError: The gradient is wrong, or rounding makes it impossible to tell.
        ContractError: An input or an option is not valid, or the call is inside a `tf.function`.

    Warns:
        StepWarning: `fn` is rough, as over an adaptive solver, so the gradient holds only at tiny steps.
    """
    __tracebackhide__ = True
    if not is_integer(order) or order < 1:
        raise ContractError(f"check_gradient: order= must be an integer from 1 up, but is {order!r}.")
    for keyword, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < np.inf):
            raise ContractError(f"check_gradient: {keyword}= must be a number from 0 up, but is {value!r}.")

    function, leaves, names = programs.flat(fn, inputs)
    output_names = None
    random = np.random.RandomState(0)
    for level in range(1, order + 1):
        # Steps leave the domain on purpose, and what comes back is then NaN.
        with programs.prepared(function, leaves) as program, np.errstate(all="ignore"):
            subject = Subject(program, names, output_names)
            trials: list[Comparison] = []
            complaint = _examine(subject, random, rtol, atol, level, trials)
            rough = roughness.complaint(trials) if trials and level == 1 else None
        if not complaint and level == 1 and len(subject.missing) == len(subject.inputs.slots):
            complaint = "Every gradient is None, so there is nothing to check. Does fn use its arguments?"
        if complaint:
            complaint = diagnosis.with_roughness(complaint, rough) if rough else complaint
            raise AssertionError(complaint if level == 1 else f"At order {level}: {complaint}")
        if rough:
            warnings.warn(f"check_gradient: the gradient holds, but {rough}", StepWarning, stacklevel=2)
        # The next order checks the gradient as a function of the inputs and of dy.
        function = programs.derivative(function, len(leaves))
        leaves = leaves + subject.outputs.unpack(_draw(random, subject.outputs.size))
        names = names + [f"dy({slot.name})" for slot in subject.outputs.slots]
        output_names = [f"gradient({slot.name})" for slot in subject.inputs.slots]


def _examine(
    subject: Subject,
    random: Any,
    rtol: float | None,
    atol: float | None,
    order: int,
    trials: list[Comparison],
) -> str | None:
    """What is wrong, if anything. A definite fault in one input comes before a doubt about another.

    Each comparison that is made is appended to `trials`.
    """
    for place in np.flatnonzero(~np.isfinite(subject.y))[:1]:
        return f"Cannot tell: {subject.outputs.describe(place)} is {subject.y[place]}, which has no slope."
    coarsest = max(epsilon(slot.dtype) for slot in subject.outputs.slots)
    if norm(subject.value(subject.x) - subject.y) > np.sqrt(coarsest) * norm(subject.y):
        return "Cannot tell: fn gives other outputs each time. Fix its seeds, and build layers outside it."

    # Each output gets both signs, since a gradient may be right for only one.
    dy = _draw(random, subject.outputs.size)
    dys = [subject.round(each) for each in (dy, -dy * random.uniform(0.6, 1.0, dy.size))]
    gradients = [subject.gradient(each) for each in dys]
    for gradient in gradients:
        for place in np.flatnonzero(~np.isfinite(gradient))[:1]:
            return (
                f"The gradient of {subject.inputs.describe(place)}, at {subject.x[place]:g}, is "
                f"{'NaN' if np.isnan(gradient[place]) else gradient[place]}, though the outputs are finite."
            )

    doubts, checked = [], []
    for slot in subject.inputs.slots:
        eps = max(epsilon(slot.dtype), coarsest)
        default = 1e-5 if eps < 1e-10 else 1e-2 if eps < 1e-5 else 1e-1
        target = Target(subject, slot, eps, default if rtol is None else rtol, atol)
        if slot.span.start == slot.span.stop:
            continue
        for turn, direction in enumerate(_directions(target, gradients[0], random)):
            slopes = measure(subject, direction, eps)
            trials.append(Comparison(target, dys[turn % 2], gradients[turn % 2], direction, slopes))
            fault = _fault(trials[-1], order) or _fault(_balanced(trials[-1]), order)
            if fault:
                return fault
        climbing, plain, proportional = trials[-3:]
        checked.append(plain)
        if not any(trial.is_conclusive() for trial in (climbing, plain, proportional)):
            # Trusting flat outputs can pass a gradient of zero. It is no ground to call another one wrong.
            last = replace(climbing, slopes=with_flat_outputs(subject, climbing.direction, climbing.slopes))
            if not last.is_conclusive() or _fault(last, order):
                doubts.append(diagnosis.undecided(climbing))
    fault = _overwritten_fault(checked) or next(filter(None, map(_forward_fault, checked)), None)
    return fault or next(iter(doubts), None)


def _overwritten_fault(trials: list[Comparison]) -> str | None:
    """Check that a call at another point, before the backward pass, leaves each input's gradient as it is."""
    subject, dy = trials[0].target.subject, trials[0].dy
    direction = sum(trial.direction for trial in trials)
    points = (subject.x + step * direction for step in ladder(max(t.target.epsilon for t in trials)))
    other = next((point for point in points if np.isfinite(subject.value(point)).all()), None)
    if other is None:
        return None
    with streams_held():
        alone, disturbed = subject.gradient(dy), subject.gradient(dy, other)
    for trial in trials:
        target, gaps = (
            trial.target,
            np.where(trial.direction == 0, 0.0, (disturbed - alone) * trial.direction),
        )
        allowed = target.rtol * norm(trial.terms) + (target.atol or 0.0) * norm(trial.direction)
        if not norm(gaps) <= allowed + trial.error + trial.rounding:
            place = int(np.argmax(np.abs(gaps)))
            return diagnosis.overwritten(target, place, alone[place], disturbed[place])
    return None


def _forward_fault(trial: Comparison) -> str | None:
    """Check forward mode, where there is one. The slopes show where to look, and the gradient confirms."""
    target, slopes = trial.target, trial.slopes
    linear: list[bool] = []
    with transpose.observed(lambda gradient, dys: linear.append(_scales_with_dy(gradient, dys))):
        tangent = target.subject.tangent(trial.direction)
    if tangent is None:
        return None
    if not all(linear):
        return diagnosis.NOT_LINEAR
    gap = np.where(np.isfinite(tangent), tangent - slopes.value, np.inf)
    gap[np.abs(gap) <= slopes.error + target.rtol * np.abs(slopes.value)] = 0.0
    place = int(np.argmax(np.abs(gap)))
    if not gap[place]:
        return None
    if np.isfinite(gap[place]):
        dy = target.subject.round(gap / abs(gap[place]))
        forward, reverse = dy * tangent, target.subject.gradient(dy) * trial.direction
        allowed = target.rtol * np.abs(reverse) + (target.atol or 0.0) * np.abs(trial.direction)
        if abs(forward.sum() - reverse.sum()) <= allowed.sum():
            return None
    return (
        f"Forward mode is wrong for {target.slot.name}, although its gradient is right. Along a random "
        f"direction, the tangent of {target.subject.outputs.describe(place)} is {tangent[place]:.6g}, but "
        f"finite differences give {slopes.value[place]:.6g}.\n"
        "Hint: check jvp=. Without one, grad must be linear in dy."
    )


def _scales_with_dy(gradient: transpose.Linear, dys: list[Any]) -> bool:
    """Whether a `grad` that forward mode transposes grows with `dy`, up to sizes that any clip would cut."""
    factor = 64.0 if any(dy.dtype.name == "float16" for dy in dys) else 2.0**20
    try:
        usual, large = (programs.dense_arrays(gradient([dy * k for dy in dys])) for k in (1.0, factor))
    except Exception:  # A grad may refuse so large a dy, and that gives no wrong number.
        return True
    # Be lenient: an iterative solver with an absolute tolerance is only roughly linear.
    sizes = [norm(np.abs(a).ravel()) for a in usual]
    gaps = [norm(np.abs(a - b / factor).ravel()) for a, b in zip(usual, large)]
    return not any(0.1 * size + 1e-3 * sum(sizes) < gap < np.inf for size, gap in zip(sizes, gaps))


def _draw(random: Any, size: int) -> Array:
    """Random signs, and sizes that are neither 1 nor near 0, either of which would hide a fault."""
    return random.choice([-1.0, 1.0], size) * random.uniform(0.5, 0.95, size)


def _directions(target: Target, gradient: Array, random: Any) -> Array:
    """Three directions for one input array. Each moves an element by less than `max(abs(x), 1)`."""
    span = target.slot.span
    size = np.abs(target.subject.x[span])
    size[~np.isfinite(size)] = 1.0
    directions = np.zeros((3, gradient.size))
    directions[:, span] = [_draw(random, size.size) * np.maximum(size, 1.0) for _ in directions]
    # The first climbs in every element, so that an error which they share adds up.
    directions[0] = np.where(gradient == 0, directions[0], np.copysign(directions[0], gradient))
    # The last is in proportion to the input, whose own scale may be far below 1.
    directions[2, span] *= np.where(size > 0, np.minimum(size, 1.0), 1.0)
    return directions


def _balanced(trial: Comparison) -> Comparison:
    """The same trial with steep and noisy outputs weighed down, so that they cannot drown the others."""
    subject = trial.target.subject
    sizes = np.abs(trial.slopes.value) + trial.slopes.error / max(trial.target.rtol, trial.target.epsilon)
    groups = [sizes[slot.span] for slot in subject.outputs.slots]
    groups = [np.sort(group[(group > 0) & np.isfinite(group)]) for group in groups]
    level = min((group[group.size // 4] for group in groups if group.size), default=1.0)
    dy = subject.round(trial.dy * level / np.maximum(sizes, level))
    return trial if np.array_equal(dy, trial.dy) else replace(trial, dy=dy, gradient=subject.gradient(dy))


def _fault(trial: Comparison, order: int) -> str | None:
    if not trial.is_suspect():
        return None
    place = trial.worst_place()
    single = trial.along([place])
    if (trial.is_wrong_at(place, single) or trial.is_wrong()) and not _misled(single, place):
        return diagnosis.wrong(trial, place, single, order)
    return None


def _misled(single: Comparison, place: int) -> bool:
    """Whether the steps were of the wrong scale for a small input, and the other scale clears the gradient.

    At x = 1e-9, every step of scale 1 jumps over the pole of `1 / x`, and every step in proportion to x is
    rounded away by `log(1 + x)` in float32.
    """
    size, length = abs(single.target.subject.x[place]), abs(single.direction[place])
    if not 0 < size < 0.25:
        return False
    scale = (size if length > size else 1.0) / length
    other = single.along([place], scale)
    contradicts = abs(other.numeric - scale * single.numeric) > other.error + scale * single.error
    return contradicts and other.error < 0.1 * abs(other.numeric) and not other.is_wrong()
