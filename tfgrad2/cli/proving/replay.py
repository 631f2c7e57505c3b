"""Feed a sample to a rule, after the program has ended, and judge the result."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2.cli.proving._tf import backward_passes
from tfgrad2.cli.proving.observer import Use
from tfgrad2.cli.proving.recording import Sample, Value
from tfgrad2.cli.proving.values import tensor_of, value_of
from tfgrad2.cli.proving.watched import one_line
from tfgrad2.overrides.hooks import EagerOp

NO_SAMPLES = "it ran only where no values can be read: under XLA, in a Jacobian or in vectorized_map"
_FILLERS = (0.75, -7.5)
#: The relative error that an element may have, and the rounding error of the dtype.
_TOLERANCES = {"bfloat16": (5e-2, 8e-3), "float16": (1e-2, 1e-3), "float32": (1e-4, 1.2e-7)}
_TOLERANCES.update(complex64=_TOLERANCES["float32"], float64=(1e-8, 2.3e-16), complex128=(1e-8, 2.3e-16))


@dataclass(frozen=True)
class Replayed:
    """What a replay gave. Only a `with_gradient` op computes its `outputs` anew."""

    gradients: Sequence[Value | None] = ()
    outputs: Sequence[Value] = ()
    error: str | None = None


def replay(use: Use, sample: Sample) -> Replayed:
    """Run the rule as the program did: eagerly, or in a graph.

    The old rule did not read the values that a sample lacks, so a result has to hold whatever they are.
    """
    result = _replay(use, sample, _FILLERS[0])
    is_whole = all(value.array is not None for value in sample.values())
    return result if is_whole or not agrees(sample, result) else _replay(use, sample, _FILLERS[1])


def agrees(sample: Sample, result: Replayed) -> bool:
    return result.error is None and difference(sample, result) is None


def reads_unknown_outputs(use: Use, sample: Sample) -> bool:
    """Whether the rule reads outputs that the sample lacks, where the old rule may have read the inputs."""
    if any(x.array is None for x in sample.inputs) or all(y.array is not None for y in sample.outputs):
        return False
    first, second = (_replay(use, sample, filler).gradients for filler in _FILLERS)
    return any(a and b and a.array.tobytes() != b.array.tobytes() for a, b in zip(first, second))


def _replay(use: Use, sample: Sample, filler: float) -> Replayed:
    build = functools.partial(_compute, use, sample, filler)
    try:
        outputs, gradients = _eagerly(build) if use.is_eager else _in_a_graph(build)
    except Exception as error:
        return Replayed(error=one_line(error))
    return Replayed(gradients, outputs)


def _eagerly(build: Callable[[], Any]) -> Any:
    return [[t if t is None else value_of(t.dtype, t.numpy()) for t in tensors] for tensors in build()]


def _in_a_graph(build: Callable[[], Any]) -> Any:
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        lists = build()
        arrays = session.run([{i: t for i, t in enumerate(ts) if t is not None} for ts in lists])
    return [
        [value_of(t.dtype, found[i]) if i in found else None for i, t in enumerate(tensors)]
        for tensors, found in zip(lists, arrays)
    ]


def _compute(use: Use, sample: Sample, filler: float) -> tuple[list[Any], list[Any]]:
    """The outputs, if they are computed, and the gradients."""
    dys = [None if dy is None else tensor_of(dy, filler) for dy in sample.dys]
    if use.op_type is None:
        outputs, gradients = _differentiate(use, sample, dys, filler)
    else:
        xs, ys = (
            [tensor_of(value, filler) for value in values] for values in (sample.inputs, sample.outputs)
        )
        attributes = [part for item in sample.attributes.items() for part in item]
        result = use.run(EagerOp(use.op_type, sample.op_name, xs, ys, attributes), *dys)
        outputs, gradients = [], list(result) if isinstance(result, (list, tuple)) else [result]
    # The others may be junk that the program never computed.
    used = [g if index in sample.gradients else None for index, g in enumerate(gradients)]
    return outputs, [g if g is None else tf.convert_to_tensor(g) for g in used]


def _differentiate(use: Use, sample: Sample, dys: list[Any], filler: float) -> tuple[list[Any], list[Any]]:
    """A port's op may take fewer inputs than the old op, or more, as the scale of `reverse_gradient`."""
    own = use.samples[0].inputs if use.samples else sample.inputs
    xs = [tensor_of(value, filler) for value in [*sample.inputs, *own[len(sample.inputs) :]][: len(own)]]
    floats = {index: x for index, x in enumerate(xs) if x.dtype.is_floating or x.dtype.is_complex}
    with tf.GradientTape() as tape:
        tape.watch(list(floats.values()))
        outputs = tf.nest.flatten(use.run(*xs))
    ys, seeds = map(list, zip(*((y, dy) for y, dy in zip(outputs, dys) if dy is not None)))
    differentiate = tape.gradient if tf.executing_eagerly() else tf.gradients
    found = dict(zip(floats, differentiate(ys, list(floats.values()), seeds)))
    return outputs, [found.get(index) for index in range(len(xs))]


def outside_reads(use: Use, sample: Sample) -> str | None:
    """Why the rule's ops, as they are traced, do not depend on the sample alone."""
    try:
        captures, ops = backward_passes.trace(functools.partial(_compute, use, sample, 1.0))
    except Exception:  # Eager code need not be traceable. Any other error shows again in the replay.
        return None
    if captures:
        return "it reads other tensors of the program"
    is_random = any(op.op_def.is_stateful and "seed" in op.node_def.attr for op in ops)
    return "it draws random numbers" if is_random else None


def obstacle(use: Use, samples: Sequence[Sample]) -> str | None:
    """Why a rule cannot be compared. For its own samples, it has to repeat what it gave in the program."""
    if not samples:
        return NO_SAMPLES
    reason = outside_reads(use, samples[0])
    for sample in samples if reason is None else ():
        result = replay(use, sample)
        if result.error is not None:
            return f"it needs more than its op and dy ({result.error})"
        if difference(sample, result) is not None:
            return "it is random, or reads state that changes as the program runs"
    return reason


def difference(sample: Sample, result: Replayed) -> tuple[int, Any, Any, Any] | None:
    """The first gradient that is not as recorded: its input, both arrays, and the index of the worst element.

    No gradient equals zeros. The index is None if the shapes differ.
    """
    dys = [dy.array for dy in sample.dys if dy is not None and dy.array is not None]
    for index, recorded in sorted(sample.gradients.items()):
        if index >= len(result.gradients):  # A hand-written op has made a keyword of that input.
            continue
        found = result.gradients[index]
        like = recorded or found
        if like is not None and like.dtype in _TOLERANCES:
            arrays = [np.zeros(like.shape) if value is None else value.array for value in (recorded, found)]
            if arrays[0].shape != arrays[1].shape:
                return index, arrays[0], arrays[1], None
            excess = _excess(arrays[0], arrays[1], like.dtype, max(map(_largest, dys), default=0.0))
            if np.any(excess > 0):
                return index, arrays[0], arrays[1], np.unravel_index(np.argmax(excess), excess.shape)
    return None


def has_recorded_outputs(sample: Sample, result: Replayed) -> bool:
    """Whether a `with_gradient` op has computed what the old op did, as far as the sample shows."""
    if len(result.outputs) != len(sample.outputs):
        return False
    is_whole = not sample.cropped and all(value.array is not None for value in sample.inputs)
    return all(
        old.shape == new.shape and not np.any(_excess(old.array, new.array, old.dtype, 0.0) > 0)
        for old, new in zip(sample.outputs, result.outputs)
        if is_whole and old.array is not None and old.dtype in _TOLERANCES
    )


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
