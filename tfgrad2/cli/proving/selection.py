"""Choose the samples that `record` stores, within the size of the file."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, Sequence

import numpy as np

from tfgrad2.cli.proving import inspection, replay
from tfgrad2.cli.proving.observer import Observer, Use
from tfgrad2.cli.proving.recording import SAMPLE_BYTES, Forward, RecordedRule, Sample, Value

_USES = 16  # For each rule.
_SAMPLES = 24
_RULE_BYTES = 4 * 2**20
_MADE_UP = (
    "the old gradient did not need its inputs, and for made-up ones the port's forward gives other outputs"
)


def recorded_rules(observer: Observer) -> list[RecordedRule]:
    definitions = observer.definitions()
    allowance = min(_RULE_BYTES, SAMPLE_BYTES // len(definitions))
    return [replace(_rule(uses, allowance), reach=observer.reach_of(uses)) for uses in definitions]


def _rule(uses: Sequence[Use], allowance: int) -> RecordedRule:
    scopes = list(dict.fromkeys(scope for use in uses for scope in use.scopes))
    chosen = [use for use in uses if use.samples][:_USES]
    samples = [
        sample
        for use in chosen
        for sample in _samples(use, _SAMPLES // len(chosen), allowance // len(chosen))
    ]
    return RecordedRule(
        str(uses[0].op_type), uses[0].name, scopes or [*filter(None, [uses[0].location])], samples
    )


def _samples(use: Use, count: int, allowance: int) -> list[Sample]:
    # The first run of every kind comes before the second of any.
    order = {id(sample): slot[1] for slot, sample in use.kept.items()}
    samples = sorted(use.samples, key=lambda sample: order[id(sample)])[:count]
    sizes = itertools.accumulate(sample.nbytes for sample in samples)
    fitting = [sample for sample, size in zip(samples, sizes) if size <= allowance]
    # Before any replay, since a forward may change what the rule reads.
    data, forward_data = inspection.data_of(use.functions), inspection.data_of([use.forward_function])
    tried = fitting or samples[:1]
    obstacle = replay.obstacle(use, tried)
    forward = None
    if obstacle is None and use.forward is not None:
        forward = Forward(replay.forward_obstacle(use, tried), forward_data)
    if fitting:
        stored = [_with_forward(use, sample, forward) for sample in tried]
        if forward is not None and not any(sample.has_inputs for sample in stored):
            stored[-1] = _with_made_up_inputs(use, stored[-1], forward, allowance // len(stored))
    else:
        corner = None if obstacle else _cropped(use, tried[0], forward, allowance)
        obstacle = obstacle or (None if corner else "its tensors are too large for the file")
        stored = [corner or _mapped(tried[0], lambda value: replace(value, array=None))]
    return [
        replace(sample, reads=() if obstacle else _needed_reads(use, sample), obstacle=obstacle, data=data)
        for sample in stored
    ]


def _needed_reads(use: Use, sample: Sample) -> Sequence[Value]:
    """Of the tensors that were used while the rule ran, those that a replay needs."""
    return replay.replay(use, sample, sample).reads if sample.reads else ()


def _with_forward(use: Use, sample: Sample, forward: Forward | None) -> Sample:
    """The sample with outputs that follow from its inputs, if those are known or can be computed now."""
    if forward is None or not sample.has_inputs:
        return sample
    if (sample.has_outputs or forward.obstacle) and not sample.cropped:
        return replace(sample, forward=forward)
    if forward.obstacle:
        return sample
    outputs = replay.forward(use, sample, sample).outputs
    has_other_shapes = any(dy and dy.shape != y.shape for dy, y in zip(sample.dys, outputs))
    if len(outputs) != len(sample.dys) or has_other_shapes:
        return sample
    return replace(sample, outputs=outputs, forward=forward)


def _with_made_up_inputs(use: Use, sample: Sample, forward: Forward, allowance: int) -> Sample:
    """The gradient did not need the missing inputs, so any values give a sample that shows the forward.

    They may lie outside the function's domain, so they can prove a port right but not wrong.
    """
    if not all(x.array is not None or x.dtype.startswith("float") for x in sample.inputs):
        return sample
    random = np.random.RandomState(0)
    inputs = [
        x if x.array is not None else replace(x, array=random.normal(0, 2, x.shape).astype(x.dtype))
        for x in sample.inputs
    ]
    made = _with_forward(use, replace(sample, inputs=inputs), forward)
    if made.forward is None or made.nbytes > allowance:
        return sample
    return replace(made, forward=replace(forward, obstacle=replay.forward_obstacle(use, [made]) or _MADE_UP))


def _cropped(use: Use, sample: Sample, forward: Forward | None, allowance: int) -> Sample | None:
    """A corner of a large sample, with the gradients that the rule gives for it.

    Dimensions of one size are cut alike, those of the batch's size first.
    """
    batch = {dy.shape[0] for dy in sample.dys if dy is not None and dy.shape}
    every = {size for value in sample.values() for size in value.shape}
    for sizes, limit in itertools.product((batch, every), (256, 64, 16, 4)):

        def crop(value: Value, sizes: Any = sizes, limit: int = limit) -> Value:
            shape = tuple(min(size, limit) if size in sizes else size for size in value.shape)
            return Value(
                value.dtype, shape, None if value.array is None else value.array[(*map(slice, shape), ...)]
            )

        corner = replace(_mapped(sample, crop), cropped=True)
        if corner.nbytes > allowance:
            continue
        corner = _with_forward(use, corner, forward)
        result = replay.replay(use, corner, corner)
        if result.error is None:
            gradients = {index: result.gradients[index] for index in corner.gradients}
            if all(g is None or g.shape == corner.inputs[index].shape for index, g in gradients.items()):
                return replace(corner, gradients=gradients)
    return None


def _mapped(sample: Sample, change: Any) -> Sample:
    lists: Any = {f: [v and change(v) for v in getattr(sample, f)] for f in ("inputs", "outputs", "dys")}
    return replace(sample, gradients={i: g and change(g) for i, g in sample.gradients.items()}, **lists)
