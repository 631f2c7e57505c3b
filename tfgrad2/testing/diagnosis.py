"""The messages of `check_gradient`: where a gradient is wrong, and which slip would explain it."""

from __future__ import annotations

import numpy as np

from tfgrad2.gradients.numeric.layout import Array, Layout
from tfgrad2.testing.comparison import Comparison, Target, bisect, norm

NOT_LINEAR = (
    "Forward mode cannot be trusted: it transposes the grad of an op in fn, but that grad is not linear in "
    "dy. It gives too little for a large dy, as if it clipped.\n"
    "Hint: give the op a jvp=, or take the clip out of grad and use tfgrad2.clip_gradient."
)
_LOST_TERM = (
    "If the formula is right, a term is lost. What an op takes as plain numbers from a closure, an attribute "
    "or a keyword is a constant: pass it as a positional argument, and return its gradient. In a tf_fn, use "
    "TensorFlow ops in place of NumPy, and return every tensor that is used later."
)
_LOST_HIGHER_TERM = (
    "If the formula is right, a term is lost. What a tf_fn gradient computes with NumPy, SciPy, float() or "
    ".numpy() is a constant for the next order: use TensorFlow ops, or make that part an op of its own."
)


def wrong(whole: Comparison, place: int, single: Comparison, order: int) -> str:
    """The message for a wrong gradient. `single` is the comparison `whole` when only `place` moves."""
    subject, name = whole.target.subject, whole.target.slot.name
    ignores_dy = whole.terms.any() and np.array_equal(
        subject.gradient(2 * whole.dy) * whole.direction, whole.terms
    )
    entry = None if ignores_dy else _jacobian_entry(single, place)
    if entry is None:
        found = np.array([single.analytic, single.numeric, single.error]) / single.direction[place]
        entry = "a random weighted sum of the outputs", found
    output, (analytic, numeric, error) = entry
    digits = 9 if whole.target.epsilon < 1e-10 else 5
    lost_term = _LOST_TERM if order == 1 else _LOST_HIGHER_TERM
    hint = "it ignores dy. Multiply by it." if ignores_dy else _hint(whole, single, lost_term)
    given = None if name in subject.missing else f"{analytic + 0:.{digits}g}"
    return (
        f"The gradient of {name} is wrong. The derivative of {output} "
        f"with respect to {subject.inputs.describe(place)}, at {subject.x[place]:.{digits}g}, is\n"
        f"  by the gradient:       {given}\n"
        f"  by finite differences: {numeric + 0:.{digits}g} ± {abs(error):.1g}\nHint: {hint}"
    )


def with_roughness(complaint: str, roughness: str) -> str:
    """The complaint, with a rough function as the likely cause in the place of a lost term."""
    return f"{complaint.replace(_LOST_TERM, '').rstrip()}\nThe gradient may still be right, since {roughness}"


def overwritten(target: Target, place: int, alone: float, disturbed: float) -> str:
    return (
        f"The gradient of {target.slot.name} is wrong if fn runs again before the backward pass, as it does "
        f"in a loop or a second layer. For {target.subject.inputs.describe(place)} it is\n"
        f"  after one call:       {alone + 0:.6g}\n"
        f"  after a second call:  {disturbed + 0:.6g}\n"
        "Hint: grad reads something that the next call overwrites, such as a work array or an attribute. "
        "Return a .copy() of it from fwd, with saves=True, and read op.saved."
    )


def undecided(comparison: Comparison) -> str:
    target = comparison.target
    reach = norm(comparison.direction)
    if np.isinf(comparison.error):
        raised = "" if target.subject.refusal is None else f" It raised {target.subject.refusal!r}."
        reason = (
            f"fn has no finite value, or none of the same shape, at even the smallest steps.{raised} "
            "Check at a point inside its domain."
        )
    else:
        wider = "Check in float64" if target.epsilon > 1e-10 else "Make sure that fn computes in float64"
        reason = (
            f"along a random direction it gives {comparison.analytic / reach:.6g}, and differences give "
            f"{comparison.numeric / reach:.6g} ± {comparison.error / reach:.2g}, too rough for "
            f"rtol={target.rtol:g}. The cause is rounding, noise, or a kink at this point. {wider}, "
            "take large constants out of the outputs, move off the kink, or loosen rtol= or atol=."
        )
    return f"Cannot tell whether the gradient of {target.slot.name} is right: {reason}"


def _jacobian_entry(single: Comparison, place: int) -> tuple[str, Array] | None:
    """The output to blame and its derivative both ways, unless no output is wrong on its own."""
    subject, length = single.target.subject, single.direction[place]
    column = single.slopes.value / length

    def gap_of(outputs: Array) -> float:
        dy = np.zeros_like(single.dy)
        dy[outputs] = single.dy[outputs]
        return float(subject.gradient(dy)[place] - (dy * column).sum())

    output = bisect(np.arange(column.size), single.gap / length, gap_of)
    analytic = subject.gradient(1.0 * (np.arange(column.size) == output))[place]
    numeric, error = column[output], single.slopes.error[output] / abs(length)
    if abs(analytic - numeric) <= error + single.target.rtol * abs(numeric):
        return None
    return subject.outputs.describe(output), np.array([analytic, numeric, error])


def _hint(whole: Comparison, single: Comparison, lost_term: str) -> str:
    """The first slip whose correction cures the gradient; also `lost_term`, where that would look alike."""
    subject, slot = whole.target.subject, whole.target.slot

    def explains(analytic: float) -> bool:
        return abs(analytic - whole.numeric) <= min(whole.error + 0.01 * abs(whole.gap), 0.2 * abs(whole.gap))

    def cures(gradient: Array) -> bool:
        return explains(float((gradient * whole.direction).sum()))

    if slot.name in subject.missing:
        cause = "something on the way returns None, stops it, or leaves TensorFlow"
        return f"the gradient is None, so {cause}.\n{lost_term}"
    if not whole.terms.any():
        return f"the gradient is zero everywhere.\n{lost_term}"
    if cures(-whole.gradient):
        return "the sign is wrong."
    if abs(single.numeric) > single.error and single.analytic:
        ratio = single.analytic / single.numeric
        if cures(whole.gradient / ratio):
            return f"it is the right gradient times a factor of {ratio:.4g}.\n{lost_term}"
    if any(each.parts == 2 for each in subject.inputs.slots + subject.outputs.slots):
        for gradient in (whole.gradient, subject.gradient(_conjugate(subject.outputs, whole.dy))):
            if cures(_conjugate(subject.inputs, gradient)):
                return "a conjugate is missing. For y = f(z), TensorFlow expects conj(f'(z)) * dy."
    if cures(_transposed(subject.inputs, whole.gradient)):
        return "the gradient is transposed."
    if _applies_the_jacobian_itself(whole):
        return "a transpose is missing: dy is multiplied by the Jacobian, not by the transposed Jacobian."
    if _is_random(whole):
        return "the gradient differs from one backward pass to the next, as that of spsa() does by design."
    if not single.slopes.value.any():
        return "fn is flat there, or rounds the step away. Test a surrogate gradient with check_modes."
    return f"none of the usual slips explains it.\n{lost_term}"


def _is_random(whole: Comparison) -> bool:
    again = whole.target.subject.gradient(whole.dy) * whole.direction
    return norm(again - whole.terms) > whole.target.rtol * norm(whole.terms)


def _applies_the_jacobian_itself(whole: Comparison) -> bool:
    """Whether the gradient, given a direction as its `dy`, returns the slopes along that direction."""
    subject, span = whole.target.subject, whole.target.slot.span
    if whole.direction[span].size != subject.outputs.size:
        return False
    slopes = whole.slopes.value
    return norm(subject.gradient(whole.direction[span])[span] - slopes) < 1e-3 * norm(slopes)


def _conjugate(layout: Layout, vector: Array) -> Array:
    return layout.pack([np.conj(slot.read(vector)) for slot in layout.slots])


def _transposed(layout: Layout, vector: Array) -> Array:
    arrays = [slot.read(vector) for slot in layout.slots]
    return layout.pack(
        [a.swapaxes(-1, -2) if a.ndim > 1 and a.shape[-1] == a.shape[-2] else a for a in arrays]
    )
