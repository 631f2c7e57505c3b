"""Feed a sample to a rule or a forward, after the program has ended, and tell whether that can be trusted."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, Callable, Hashable, Sequence

import tensorflow as tf

from tfgrad2.cli.proving import equality, inspection
from tfgrad2.cli.proving._tf.reads import Trace
from tfgrad2.cli.proving.equality import Replayed
from tfgrad2.cli.proving.observer import Use
from tfgrad2.cli.proving.recording import Sample, Value
from tfgrad2.cli.proving.values import array_of, tensor_of, value_of
from tfgrad2.cli.proving.watched import one_line
from tfgrad2.overrides.hooks import EagerOp

NO_SAMPLES = "it ran only where no values can be read: under XLA, in a Jacobian or in vectorized_map"
_UNSEEN_READS = "it reads tensors of the program whose values could not be observed"
#: Stand-ins for the values that a sample lacks.
_FILLERS = (0.75, -7.5)

#: Returns the outputs and the gradients, as two lists of tensors.
Build = Callable[[], Any]


def replay(use: Use, sample: Sample, own: Sample) -> Replayed:
    """The gradients that `use` gives for `sample`, with the reads and extra inputs of one of its `own` runs.

    The old rule did not read the values that a sample lacks, so a result has to hold whatever they are.
    """
    result = _replay(use, sample, own, _FILLERS[0])
    if all(value.array is not None for value in sample.values()) or not equality.has_gradients(
        sample, result
    ):
        return result
    return _replay(use, sample, own, _FILLERS[1])


def forward(use: Use, sample: Sample, own: Sample) -> Replayed:
    """The outputs that the forward of a callback, a Defun or a `with_gradient` op gives for `sample`."""
    if use.op_type is None:
        return _replay(use, sample, own, _FILLERS[0])
    return _run(use, functools.partial(_forward, use, sample, own))


def reads_unknown_outputs(use: Use, sample: Sample, own: Sample) -> bool:
    """Whether the rule reads outputs that the sample lacks, where the old rule may have read the inputs."""
    if not sample.has_inputs or sample.has_outputs:
        return False
    first, second = (_replay(use, sample, own, filler).gradients for filler in _FILLERS)
    return any(a and b and a.array.tobytes() != b.array.tobytes() for a, b in zip(first, second))


def _replay(use: Use, sample: Sample, own: Sample, filler: float) -> Replayed:
    build = functools.partial(_compute, use, sample, own, filler)
    trace = _trace(build) if own.reads else None
    if trace is None:  # Eager code that cannot be traced reads the present values. `obstacle` tests that.
        result = replace(_run(use, build), reads=own.reads)
    else:
        result = _run_with_reads(trace, own) if trace.captures else _run(use, build)
    return replace(result, extra_inputs=own.inputs[len(sample.inputs) :] if use.op_type is None else ())


def _trace(build: Build) -> Trace | None:
    try:
        return Trace(build)
    except Exception:  # Eager code need not be traceable. Any other error shows again when it is run.
        return None


def _run(use: Use, build: Build) -> Replayed:
    """Run the code as the program did: eagerly, or in a graph."""
    try:
        if use.is_eager:
            lists = build()
            return _replayed(
                lists, [{i: t.numpy() for i, t in enumerate(ts) if t is not None} for ts in lists]
            )
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            lists = build()
            fetches = [{i: t for i, t in enumerate(ts) if t is not None} for ts in lists]
            return _replayed(lists, session.run(fetches))
    except Exception as error:
        return Replayed(error=one_line(error))


def _run_with_reads(trace: Trace, own: Sample) -> Replayed:
    values = _values_of_captures(trace, own)
    if values is None:
        return Replayed(error=_UNSEEN_READS)
    try:
        arrays = trace.run({source: array_of(value) for source, value in values.items()})
    except Exception as error:
        return Replayed(error=one_line(error))
    return replace(_replayed(trace.results, arrays), reads=[*values.values()])


def _values_of_captures(trace: Trace, own: Sample) -> dict[Hashable, Value] | None:
    """The value that each capture had in the run `own`. None if one is unknown.

    A name may since have been bound to a new tensor. That takes the place of a read which is left over.
    """
    seen = dict(zip(own.sources, own.reads))
    left = [value for source, value in seen.items() if source not in trace.captures]
    values = {}
    for source in trace.captures:
        fed = trace.tensors_to_feed(source)
        if not fed:
            return None
        if source not in seen:
            dtype, shape = fed[0].dtype.name, fed[0].shape
            alike = [
                value for value in left if value.dtype == dtype and shape.is_compatible_with(value.shape)
            ]
            if not alike:
                return None
            left.remove(alike[0])
            seen[source] = alike[0]
        values[source] = seen[source]
    return values


def _replayed(lists: Sequence[Sequence[Any]], arrays: Sequence[dict[int, Any]]) -> Replayed:
    outputs, gradients = (
        [value_of(t.dtype, found[i]) if i in found else None for i, t in enumerate(tensors)]
        for tensors, found in zip(lists, arrays)
    )
    return Replayed(gradients, [*filter(None, outputs)])


def _compute(use: Use, sample: Sample, own: Sample, filler: float) -> tuple[list[Any], list[Any]]:
    """The outputs, if they are computed, and the gradients."""
    dys = [None if dy is None else tensor_of(dy, filler) for dy in sample.dys]
    xs = _inputs(use, sample, own, filler)
    if use.op_type is None:
        outputs, gradients = _differentiate(use, xs, dys)
    else:
        ys = [tensor_of(value, filler) for value in sample.outputs]
        attributes = [part for item in sample.attributes.items() for part in item]
        result = use.run(EagerOp(use.op_type, sample.op_name, xs, ys, attributes), *dys)
        outputs, gradients = [], list(result) if isinstance(result, (list, tuple)) else [result]
    # The others may be junk that the program never computed.
    used = [g if index in sample.gradients else None for index, g in enumerate(gradients)]
    return outputs, [g if g is None else tf.convert_to_tensor(g) for g in used]


def _inputs(use: Use, sample: Sample, own: Sample, filler: float) -> list[Any]:
    """A port's op may take fewer inputs than the old op, or more, as the scale of `reverse_gradient`."""
    values = sample.inputs
    if use.op_type is None:
        values = [*values, *own.inputs[len(values) :]][: len(own.inputs)]
    return [tensor_of(value, filler) for value in values]


def _differentiate(use: Use, xs: list[Any], dys: list[Any]) -> tuple[list[Any], list[Any]]:
    floats = {index: x for index, x in enumerate(xs) if x.dtype.is_floating or x.dtype.is_complex}
    with tf.GradientTape() as tape:
        tape.watch(list(floats.values()))
        outputs = tf.nest.flatten(use.run(*xs))
    ys, seeds = map(list, zip(*((y, dy) for y, dy in zip(outputs, dys) if dy is not None)))
    differentiate = tape.gradient if tf.executing_eagerly() else tf.gradients
    found = dict(zip(floats, differentiate(ys, list(floats.values()), seeds)))
    return outputs, [found.get(index) for index in range(len(xs))]


def _forward(use: Use, sample: Sample, own: Sample) -> tuple[list[Any], list[Any]]:
    xs = _inputs(use, sample, own, _FILLERS[0])
    if use.forward is None:
        return tf.nest.flatten(use.run(*xs)), []
    return use.forward(xs, [tf.as_dtype(y.dtype) for y in sample.outputs]), []


def forward_op_types(use: Use, own: Sample) -> set[str]:
    """The types of the ops that make up the forward of a `with_gradient` op."""
    trace = _trace(functools.partial(_forward, use, own, own))
    return set() if trace is None else trace.op_types


def traced_obstacle(use: Use, sample: Sample, own: Sample) -> str | None:
    """Why the rule's ops, as they are traced, do not depend on `sample` and the reads of `own` alone."""
    trace = _trace(functools.partial(_compute, use, sample, own, _FILLERS[0]))
    if trace is not None and _values_of_captures(trace, own) is None:
        return _UNSEEN_READS
    return "it draws random numbers" if trace is not None and trace.is_random else None


def obstacle(use: Use, samples: Sequence[Sample]) -> str | None:
    """Why a rule cannot be compared. For its own samples, it has to repeat what it gave in the program."""
    if not samples:
        return NO_SAMPLES
    reason = traced_obstacle(use, samples[0], samples[0])
    for sample in samples if reason is None else ():
        result = replay(use, sample, sample)
        if result.error is not None:
            return _changed_state(use) or f"it needs more than its op and dy ({result.error})"
        if not equality.has_gradients(sample, result):
            return (
                _changed_state(use) or "it is random, or reads Python state that changes as the program runs"
            )
    return reason


def _changed_state(use: Use) -> str | None:
    functions, before = use.first_state
    names = inspection.changed_names(before, functions)
    if not names:
        return None
    listed = ", ".join(f"`{name}`" for name in names[:3])
    return f"it reads {listed}, which changed as the program ran. Hold that still, or make it a tf.Variable"


def forward_obstacle(use: Use, samples: Sequence[Sample]) -> str | None:
    """As `obstacle`, for the forward. Where a sample lacks the outputs, two replays have to agree."""
    samples = [sample for sample in samples if sample.has_inputs]
    trace = _trace(functools.partial(_forward, use, samples[0], samples[0])) if samples else None
    if trace is not None and (trace.captures or trace.is_random):
        return f"its forward {'draws random numbers' if trace.is_random else 'reads tensors of the program'}"
    for sample in samples:
        result = forward(use, sample, sample)
        if result.error is not None:
            return f"its forward needs more than its inputs ({result.error})"
        if not sample.has_outputs:
            sample, result = replace(sample, outputs=result.outputs), forward(use, sample, sample)
        if not equality.has_outputs(sample, result):
            return "its forward is random, or reads state that changes as the program runs"
    return None
