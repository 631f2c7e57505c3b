"""Judge each recorded rule by the rules that its port ran."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from tfgrad2.cli.proving import inspection, replay
from tfgrad2.cli.proving.observer import Observer, Use
from tfgrad2.cli.proving.recording import RecordedRule, Sample
from tfgrad2.cli.terminal import counted

SAME, DIFFERS, NEVER_RAN, NOT_COMPARABLE = "same", "differs", "never ran", "ran, not comparable"
WORDS = (SAME, NOT_COMPARABLE, DIFFERS, NEVER_RAN)
FAILURES = {DIFFERS, NEVER_RAN}  # Without --strict.
_SHOWN = 9  # Of a larger array, the worst element is shown.

#: The uses of one piece of the port's code for one op type.
Definition = Sequence[Use]


@dataclass(frozen=True)
class Verdict:
    rule: RecordedRule
    word: str
    detail: str


def judge(rules: Sequence[RecordedRule], observer: Observer) -> list[Verdict]:
    return _Comparison(rules, observer).verdicts()


def _family(op_type: str | None) -> str:
    """One line of Python makes `Add` or `AddV2`, depending on the release."""
    return re.sub(r"V\d+$|Stateless$", "", op_type or "")


def _comparable(rule: RecordedRule) -> list[Sample]:
    return [sample for sample in rule.samples if sample.obstacle is None]


class _Comparison:
    def __init__(self, rules: Sequence[RecordedRule], observer: Observer) -> None:
        self._rules, self._observer = rules, observer
        self._definitions = [tuple(uses) for uses in observer.definitions()]
        cached = functools.lru_cache(maxsize=None)
        self._replay, self._outside_reads = cached(replay.replay), cached(replay.outside_reads)
        self._obstacle = cached(lambda use: replay.obstacle(use, use.samples[:2]))

    def verdicts(self) -> list[Verdict]:
        """Lambdas and copies share a name, so first each rule claims the definition that agrees with it."""
        free: list[Definition] = list(self._definitions)
        claims: dict[RecordedRule, list[Definition]] = {}
        for rule in self._rules:
            samples = _comparable(rule)
            agreeing = (d for d in self._namesakes(rule, free) if any(self._gives(d, s) for s in samples))
            claims[rule] = [next(agreeing, ())]
            free = [definition for definition in free if definition not in claims[rule]]
        for rule in self._rules:
            if not _comparable(rule):
                namesakes = sorted(self._namesakes(rule, free), key=lambda d: not self._obstacle(d[0]))
                claims[rule] = (namesakes or self._namesakes(rule, self._definitions))[:1]
                free = [definition for definition in free if definition not in claims[rule]]
        return [self._verdict(rule, [*filter(None, claims[rule])], free) for rule in self._rules]

    def _namesakes(self, rule: RecordedRule, definitions: Sequence[Definition]) -> list[Definition]:
        """Those in the file of the rule's scope come first."""
        # A with_gradient op has no op type. It stands for a callback of the same name.
        family = _family(rule.op_type)
        families = (family, "") if family == "PyFunc" and rule.name != "<lambda>" else (family,)
        found = [d for d in definitions if d[0].name == rule.name and _family(d[0].op_type) in families]
        files = {_file(scope) for scope in rule.scopes}
        return sorted(found, key=lambda definition: _file(definition[0].location) not in files)

    def _gives(self, uses: Sequence[Use], sample: Sample) -> bool:
        """Whether one of the uses gives the recorded gradients, from the sample alone."""
        for use in uses:
            result = self._replay(use, sample)
            if replay.agrees(sample, result):
                is_that_op = use.op_type is not None or replay.has_recorded_outputs(sample, result)
                if is_that_op and self._obstacle_of(use, sample) is None:
                    return True
        return False

    def _obstacle_of(self, use: Use, sample: Sample) -> str | None:
        """A use that ran where no values can be read has only the recorded sample to be tried on."""
        return self._obstacle(use) if use.samples else self._outside_reads(use, sample)

    def _verdict(self, rule: RecordedRule, claimed: list[Definition], free: list[Definition]) -> Verdict:
        namesakes = self._namesakes(rule, free)
        ops = [use for definition in free for use in definition if use.op_type is None]
        if not claimed and namesakes:  # Another definition of that name must not vouch for this one.
            suspects = witnesses = [use for definition in namesakes for use in definition]
        else:  # A port by hand may use a rule of another name, or a with_gradient op with the same outputs.
            names = {other.name for other in self._rules} - {rule.name}
            kin = [d for d in self._definitions if _family(d[0].op_type) == _family(rule.op_type)]
            own = [use for definition in claimed for use in definition]
            witnesses = own + [use for d in kin if d[0].name not in names for use in d] + ops
            first = rule.samples[:1]
            suspects = own or [
                u for u in ops for s in first if replay.has_recorded_outputs(s, self._replay(u, s))
            ]
        samples = _comparable(rule)
        failed = next((sample for sample in samples if not self._gives(witnesses, sample)), None)
        ignored = self._ignored_maps(rule)
        if not suspects and (failed is not None or not samples):
            return Verdict(rule, NEVER_RAN, self._why_never(rule, ignored))
        if failed is not None:
            return Verdict(rule, *self._blame(suspects, failed))
        if ignored and len(rule.scopes) > 1:  # It runs, but in fewer places.
            return Verdict(rule, NEVER_RAN, self._why_never(rule, ignored))
        if len(samples) < len(rule.samples) or not samples:
            reasons = (sample.obstacle for sample in rule.samples if sample.obstacle)
            return Verdict(rule, NOT_COMPARABLE, next(reasons, replay.NO_SAMPLES))
        for use in (use for definition in claimed for use in definition if use.op_type is not None):
            if not any(replay.agrees(sample, self._replay(use, sample)) for sample in samples):
                return Verdict(rule, NOT_COMPARABLE, "the port also runs it with other values in its closure")
        return Verdict(rule, SAME, counted(len(samples), "sample"))

    def _blame(self, suspects: list[Use], sample: Sample) -> tuple[str, str]:
        """The word and the detail for a sample that no use gives. A right port must not be said to differ."""
        for use in suspects:
            reason = self._obstacle_of(use, sample)
            if reason is not None:
                return NOT_COMPARABLE, f"in the port, {reason}"
        data = [inspection.data_of(use.functions) for use in suspects] if sample.data else []
        if any(data) and not any(sample.data <= own for own in data):
            return NOT_COMPARABLE, "it reads arrays or computed numbers that have other values in the port"
        use = min(suspects, key=lambda use: _distance(sample, self._replay(use, sample)))
        result, where = self._replay(use, sample), use.location or use.name
        if use.op_type is None and sample.cropped:
            return NOT_COMPARABLE, "its tensors were too large to store whole"
        if replay.reads_unknown_outputs(use, sample):
            return NOT_COMPARABLE, "the port reads the op's outputs, which the old program did not compute"
        found = None if result.error else replay.difference(sample, result)
        if found is not None:
            return DIFFERS, _describe(sample, where, *found)
        if result.error is None:
            return DIFFERS, f"for {_values(sample, None)}, the op of {where} gives other outputs"
        if use.samples and _shapes(sample) not in map(_shapes, use.samples):
            return NOT_COMPARABLE, f"the port has other shapes, and for the old ones raises {result.error}"
        return DIFFERS, f"for {_values(sample, None)}, {where} raises {result.error}"

    def _ignored_maps(self, rule: RecordedRule) -> list[str]:
        """Where the port names this rule in a stock map, through which no gradient ran."""
        places = [
            place
            for (op_type, label), places in self._observer.stock_maps.items()
            if op_type == rule.op_type
            and inspection.name_of(inspection.function_of(label), label) == rule.name
            for place in places
        ]
        run = {p for entry in self._observer.stock_maps_run for p in self._observer.stock_maps.get(entry, ())}
        return [place for place in dict.fromkeys(places) if place not in run]

    def _why_never(self, rule: RecordedRule, ignored: list[str]) -> str:
        if not self._observer.passes.any_taken:
            return "the program took no gradient"
        if ignored:
            return f"no gradient used the gradient_override_map at {ignored[0]}. A tape ignores that map"
        others = {d[0].name for d in self._definitions if _family(d[0].op_type) == _family(rule.op_type)}
        return f"the rules that ran for this op type: {', '.join(sorted(others)) or 'none'}"


def _file(place: str) -> str:
    return re.split(r"[/\\]", place.rpartition(":")[0])[-1]


def _shapes(sample: Sample) -> list[Any]:
    return [(value.dtype, value.shape) for value in sample.inputs]


def _distance(sample: Sample, result: replay.Replayed) -> float:
    found = None if result.error else replay.difference(sample, result)
    if found is None or found[3] is None:
        return float("inf")
    return float(np.nan_to_num(np.abs(found[1] - found[2])).sum())


def _describe(sample: Sample, where: str, index: int, recorded: Any, found: Any, worst: Any) -> str:
    if worst is None:
        change = f"had shape {recorded.shape}, and {where} gives shape {found.shape}"
        return f"for {_values(sample, None)}, the gradient of input {index} {change}"
    at = None if recorded.size <= _SHOWN else (recorded.shape, worst)
    change = f"was {_text(recorded, at)}, and {where} gives {_text(found, at)}"
    return f"for {_values(sample, at)}, the gradient of input {index} {change}"


def _values(sample: Sample, at: Any) -> str:
    named = [(f"input {index}", value) for index, value in enumerate(sample.inputs)]
    named += [
        (f"dy {index}" if len(sample.dys) > 1 else "dy", dy) for index, dy in enumerate(sample.dys) if dy
    ]
    return ", ".join(f"{name} = {_text(value.array, at)}" for name, value in named if value.array is not None)


def _text(array: Any, at: Any) -> str:
    if at is not None and array.shape == at[0]:
        return f"{_text(array[(*at[1], ...)], None)} at {[*map(int, at[1])]}"
    if array.size > _SHOWN:
        return f"an array of shape {array.shape}"
    formats: Any = {"float_kind": "{:.7g}".format}
    return " ".join(np.array2string(array, separator=", ", formatter=formats).split())
