"""Try the port's rules on recorded samples, and explain a mismatch.

A right port must not be said to differ, so every other explanation is ruled out first.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Iterator, Sequence

import numpy as np

from tfgrad2.cli.proving import equality, inspection, replay, wording
from tfgrad2.cli.proving.equality import Replayed
from tfgrad2.cli.proving.observer import Use, setting_of
from tfgrad2.cli.proving.recording import Sample, Value

SAME, FEWER, NOT_COMPARABLE = "same", "same, in fewer places", "ran, not comparable"
DIFFERS, NEVER_RAN = "differs", "never ran"

#: Ops that tfgrad2 puts around the forward of any `with_gradient` op.
_PLUMBING = {"Const", "EnsureShape", "Identity", "IdentityN", "Placeholder", "ReadVariableOp", "StopGradient"}


class Trials:
    """Each replay is made once."""

    def __init__(self) -> None:
        cached = functools.lru_cache(maxsize=None)
        self.replay, self._forward = cached(replay.replay), cached(replay.forward)
        self.settings, self._traced_obstacle = cached(_settings), cached(replay.traced_obstacle)
        self.obstacle = cached(lambda use: replay.obstacle(use, use.samples[:2]))
        self.forward_op_types = cached(_forward_op_types)

    def gives(self, uses: Sequence[Use], sample: Sample) -> bool:
        """Whether one of the uses gives the recorded gradients, with values that it really had."""
        return next(self._agreeing(uses, sample), None) is not None

    def _agreeing(self, uses: Sequence[Use], sample: Sample) -> Iterator[tuple[Use, Sample]]:
        for use in uses:
            for own in self.settings(use, sample):
                if self.agrees(use, sample, own) and self._obstacle_of(use, sample) is None:
                    yield use, own

    def agrees(self, use: Use, sample: Sample, own: Sample) -> bool:
        result = self.replay(use, sample, own)
        return equality.has_gradients(sample, result) and (bool(use.op_type) or _is_that_op(sample, result))

    def stands_for(self, use: Use, sample: Sample) -> bool:
        """Whether a `with_gradient` op computes what the old op did, whatever its gradient."""
        return _is_that_op(sample, self.replay(use, sample, self.settings(use, sample)[0]))

    def has_forward(self, use: Use, sample: Sample, own: Sample) -> bool:
        """Whether the use gives the recorded outputs, or there is nothing to compare."""
        if sample.forward is None or use.forward_function is None:
            return True
        return sample.has_outputs and equality.has_outputs(sample, self._outputs(use, sample, own))

    def _outputs(self, use: Use, sample: Sample, own: Sample) -> Replayed:
        return self._forward(use, sample, sample) if use.op_type else self.replay(use, sample, own)

    def _obstacle_of(self, use: Use, sample: Sample) -> str | None:
        """A use that ran where no values can be read has only the recorded sample to be tried on."""
        if use.samples:
            return self.obstacle(use)
        return self._traced_obstacle(use, sample, self.settings(use, sample)[0])

    def blame(self, suspects: Sequence[Use], sample: Sample) -> tuple[str, str]:
        """The verdict and its detail for a sample whose gradients no use gives."""
        for use in suspects:
            reason = self._obstacle_of(use, sample)
            if reason is not None:
                return NOT_COMPARABLE, f"in the port, {reason}"
        data = [inspection.data_of(use.functions) for use in suspects] if sample.data else []
        if any(data) and not any(sample.data <= own for own in data):
            return NOT_COMPARABLE, "it reads arrays or computed numbers that have other values in the port"
        runs = [(use, own) for use in suspects for own in self.settings(use, sample)]
        runs = [(use, own) for use, own in runs if _read_the_same(sample, self.replay(use, sample, own))]
        if not runs:
            return NOT_COMPARABLE, _other_reads(sample)
        use, own = min(runs, key=lambda run: _distance(sample, self.replay(run[0], sample, run[1])))
        result = self.replay(use, sample, own)
        if use.op_type is None and sample.cropped and sample.forward is None:
            return NOT_COMPARABLE, "its tensors were too large to store whole"
        if replay.reads_unknown_outputs(use, sample, own):
            return NOT_COMPARABLE, "the port reads the op's outputs, which the old program did not compute"
        if equality.has_gradients(sample, result):
            return self._blame_forward(use, sample, own)
        found = None if result.error else equality.gradient_difference(sample, result)
        return _differs(use, use.location or use.name, sample, result, found)

    def blame_forward(self, uses: Sequence[Use], sample: Sample) -> tuple[str, str] | None:
        """None if one of the uses that give the sample's gradients also gives its outputs."""
        first = None
        for use, own in self._agreeing(uses, sample):
            if self.has_forward(use, sample, own):
                return None
            first = first or (use, sample, own)
        return first and self._blame_forward(*first)

    def _blame_forward(self, use: Use, sample: Sample, own: Sample) -> tuple[str, str]:
        if sample.forward is not None and sample.forward.obstacle is not None:
            return NOT_COMPARABLE, sample.forward.obstacle
        data = inspection.data_of([use.forward_function])
        if sample.forward is not None and not sample.forward.data <= data:
            return (
                NOT_COMPARABLE,
                "its forward reads arrays or computed numbers that the port's does not have",
            )
        reason = replay.forward_obstacle(use, use.samples[:2] or [replace(sample, outputs=_unknown(sample))])
        if reason is not None:
            return NOT_COMPARABLE, f"in the port, {reason}"
        result = self._outputs(use, sample, own)
        place = inspection.location(use.forward_function if use.op_type else use.functions[1])
        where = f"the forward at {place}" if place else "the port's forward"
        return _differs(use, where, sample, result, equality.output_difference(sample, result))


def _settings(use: Use, sample: Sample) -> list[Sample]:
    """One run of the use for each set of values that steered it, first those that the old rule read too."""
    runs = {setting_of(use, own, len(sample.inputs)): own for own in [*use.settings.values(), *use.samples]}

    def is_unlike(own: Sample) -> bool:
        return not equality.are_equal(sample.reads, own.reads or own.inputs[len(sample.inputs) :])

    return sorted(runs.values(), key=is_unlike) or [replace(sample, reads=())]


def _forward_op_types(use: Use) -> set[str]:
    return replay.forward_op_types(use, use.samples[0]) - _PLUMBING if use.samples else set()


def _is_that_op(sample: Sample, result: Replayed) -> bool:
    """Outputs tell which old op a `with_gradient` op stands for, unless they vary from run to run."""
    if sample.forward is not None and (sample.forward.obstacle or sample.forward.data):
        pairs = zip(sample.outputs, result.outputs)
        return equality.has_as_many_outputs(sample, result) and all(a.shape == b.shape for a, b in pairs)
    return equality.has_outputs(sample, result)


def _read_the_same(sample: Sample, result: Replayed) -> bool:
    """An extra input stands for a tensor that the old rule read, or else for a number in its code."""
    return equality.are_equal(sample.reads, [*result.reads, *(result.extra_inputs if sample.reads else ())])


def _other_reads(sample: Sample) -> str:
    if not sample.reads:
        return "in the port it reads other tensors, with values that do not give the recorded gradients"
    values = " and ".join(wording.text(value.array) for value in sample.reads[:3])
    return f"it read {values} from outside its op, and no value that it had in the port gives those gradients"


def _differs(
    use: Use, where: str, sample: Sample, result: Replayed, found: equality.Difference | None
) -> tuple[str, str]:
    if found is not None:
        return DIFFERS, wording.difference(sample, where, found)
    if result.error is None:
        return DIFFERS, f"the op had {len(sample.outputs)} outputs, and {where} gives {len(result.outputs)}"
    if use.samples and _shapes(sample) not in map(_shapes, use.samples):
        return NOT_COMPARABLE, f"the port has other shapes, and for the old ones raises {result.error}"
    return DIFFERS, f"for {wording.values(sample)}, {where} raises {result.error}"


def _unknown(sample: Sample) -> list[Value]:
    return [replace(value, array=None) for value in sample.outputs]


def _shapes(sample: Sample) -> list[tuple[str, tuple[int, ...]]]:
    return [(value.dtype, value.shape) for value in sample.inputs]


def _distance(sample: Sample, result: Replayed) -> float:
    found = None if result.error else equality.gradient_difference(sample, result)
    if found is None or found.worst is None:
        return float("inf")
    return float(np.nan_to_num(np.abs(found.recorded - found.found)).sum())
