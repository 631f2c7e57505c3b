"""Whether a replay gave what a sample recorded, within the rounding of its dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import numpy as np

from tfgrad2.cli.proving.recording import Sample, Value

#: The relative error that an element may have, and the rounding error of the dtype.
_TOLERANCES = {"bfloat16": (5e-2, 8e-3), "float16": (1e-2, 1e-3), "float32": (1e-4, 1.2e-7)}
_TOLERANCES.update(complex64=_TOLERANCES["float32"], float64=(1e-8, 2.3e-16), complex128=(1e-8, 2.3e-16))


@dataclass(frozen=True)
class Replayed:
    """What a replay gave.

    Attributes:
        outputs: Empty for the replay of a rule, which gets the recorded ones.
        reads: The values that were given for the tensors and variables which it takes from outside.
        extra_inputs: Those that a `with_gradient` op takes beyond the inputs of the sample.
    """

    gradients: Sequence[Value | None] = ()
    outputs: Sequence[Value] = ()
    error: str | None = None
    reads: Sequence[Value] = ()
    extra_inputs: Sequence[Value] = ()


class Difference(NamedTuple):
    """Two arrays for one tensor, and the index of their worst element, which is None if the shapes differ."""

    tensor: str
    recorded: Any
    found: Any
    worst: Any


def has_gradients(sample: Sample, result: Replayed) -> bool:
    return result.error is None and gradient_difference(sample, result) is None


def gradient_difference(sample: Sample, result: Replayed) -> Difference | None:
    """The first gradient that is not as recorded. No gradient equals zeros."""
    dys = [dy.array for dy in sample.dys if dy is not None and dy.array is not None]
    for index, recorded in sorted(sample.gradients.items()):
        if index >= len(result.gradients):  # A hand-written op has made a keyword of that input.
            continue
        found = result.gradients[index]
        like = recorded or found
        if like is not None and like.dtype in _TOLERANCES:
            old, new = (np.zeros(like.shape) if value is None else value.array for value in (recorded, found))
            scale = max(map(_largest, dys), default=0.0)
            difference = _difference(f"the gradient of input {index}", old, new, like.dtype, scale)
            if difference is not None:
                return difference
    return None


def has_outputs(sample: Sample, result: Replayed) -> bool:
    """Whether a forward has computed what the old op did, as far as the sample shows."""
    return has_as_many_outputs(sample, result) and output_difference(sample, result) is None


def has_as_many_outputs(sample: Sample, result: Replayed) -> bool:
    """A port may leave out last outputs that got no gradient, such as those that `saves=True` now keeps."""
    left_out = sample.dys[len(result.outputs) :]
    is_unused = not any(dy is not None and (dy.array is None or dy.array.any()) for dy in left_out)
    return result.error is None and 0 < len(result.outputs) <= len(sample.outputs) and is_unused


def output_difference(sample: Sample, result: Replayed) -> Difference | None:
    """The first output of floats that is not as recorded. Integers, such as the order of ties, may vary."""
    if sample.forward is None and (sample.cropped or not sample.has_inputs):
        return None
    differences = (
        _difference(f"output {index}", old.array, new.array, old.dtype, 0.0)
        for index, (old, new) in enumerate(zip(sample.outputs, result.outputs))
        if old.array is not None and old.dtype in _TOLERANCES
    )
    return next(filter(None, differences), None)


def are_equal(first: Sequence[Value], second: Sequence[Value]) -> bool:
    """Whether each value of either list is exactly in the other, in whatever dtype."""

    def covers(some: Sequence[Value], others: Sequence[Value]) -> bool:
        return all(any(np.array_equal(a.array, b.array) for a in some) for b in others)

    return covers(first, second) and covers(second, first)


def _difference(tensor: str, recorded: Any, found: Any, dtype: str, scale: float) -> Difference | None:
    if recorded.shape != found.shape:
        return Difference(tensor, recorded, found, None)
    excess = _excess(recorded, found, dtype, scale)
    if not np.any(excess > 0):
        return None
    return Difference(tensor, recorded, found, np.unravel_index(np.argmax(excess), excess.shape))


def _largest(array: Any) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _excess(recorded: Any, found: Any, dtype: str, scale: float) -> Any:
    """By how much each element is out of tolerance. A sum of terms of size `scale` may cancel to noise."""
    relative, rounding = _TOLERANCES[dtype]
    a, b = (array.astype(np.result_type(array, np.float64)) for array in (recorded, found))
    with np.errstate(invalid="ignore", over="ignore"):
        excess = np.abs(a - b) - relative * (np.abs(a) + _largest(a) / 100) - 2 * rounding * scale
    is_equal = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_equal, -1.0, np.where(np.isnan(excess), np.inf, excess))
