"""Judge each recorded rule by the rules that its port ran."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from tfgrad2.cli.proving import inspection, reach, replay
from tfgrad2.cli.proving.observer import Observer, Use
from tfgrad2.cli.proving.recording import RecordedRule, Sample, reach_text
from tfgrad2.cli.proving.trials import DIFFERS, FEWER, NEVER_RAN, NOT_COMPARABLE, SAME, Trials

WORDS = (SAME, FEWER, NOT_COMPARABLE, DIFFERS, NEVER_RAN)
FAILURES = {DIFFERS, NEVER_RAN}
STRICT_FAILURES = set(WORDS) - {SAME}

#: The uses of one piece of the port's code for one op type.
Definition = Sequence[Use]


@dataclass(frozen=True)
class Verdict:
    """`reach` is the port's, where its rule was found to be the same."""

    rule: RecordedRule
    word: str
    detail: str
    reach: Sequence[int] | None = None


def judge(rules: Sequence[RecordedRule], observer: Observer) -> list[Verdict]:
    return _Comparison(rules, observer).verdicts()


def _family(op_type: str | None) -> str:
    """One line of Python makes `Add` or `AddV2`, depending on the release."""
    return re.sub(r"V\d+$|Stateless$", "", op_type or "")


def _is_callback(rule: RecordedRule) -> bool:
    """Whether the op's forward is the user's own code."""
    return _family(rule.op_type) in ("PyFunc", "Defun")


def _has_reads(rule: RecordedRule) -> bool:
    return any(sample.reads for sample in rule.samples)


def _comparable(rule: RecordedRule) -> list[Sample]:
    return [sample for sample in rule.samples if sample.obstacle is None]


class _Comparison:
    def __init__(self, rules: Sequence[RecordedRule], observer: Observer) -> None:
        self._rules, self._observer = rules, observer
        self._definitions = [tuple(uses) for uses in observer.definitions()]
        self._trials = Trials()

    def verdicts(self) -> list[Verdict]:
        """Lambdas and copies share a name, so first each rule claims the definition that agrees with it."""
        free: list[Definition] = list(self._definitions)
        claims: dict[RecordedRule, list[Definition]] = {}
        for rule in self._rules:
            samples = _comparable(rule)
            agreeing = (
                d for d in self._namesakes(rule, free) if any(self._trials.gives(d, s) for s in samples)
            )
            claims[rule] = [next(agreeing, ())]
            free = [definition for definition in free if definition not in claims[rule]]
        for rule in self._rules:
            if not _comparable(rule):
                namesakes = sorted(self._namesakes(rule, free), key=lambda d: not self._trials.obstacle(d[0]))
                claims[rule] = (namesakes or self._namesakes(rule, self._definitions))[:1]
                free = [definition for definition in free if definition not in claims[rule]]
        return [self._verdict(rule, [*filter(None, claims[rule])], free) for rule in self._rules]

    def _namesakes(self, rule: RecordedRule, definitions: Sequence[Definition]) -> list[Definition]:
        """The definitions with the rule's name: first those in its file, and then those of its reach."""
        # A with_gradient op has no op type. It stands for a callback of the same name.
        family = _family(rule.op_type)
        families = (family, "") if _is_callback(rule) and rule.name != "<lambda>" else (family,)
        found = [d for d in definitions if d[0].name == rule.name and _family(d[0].op_type) in families]
        files = {_file(scope) for scope in rule.scopes}
        return sorted(
            found, key=lambda d: (_file(d[0].location) not in files, self._observer.reach_of(d) != rule.reach)
        )

    def _verdict(self, rule: RecordedRule, claimed: list[Definition], free: list[Definition]) -> Verdict:
        trials, samples, ignored = self._trials, _comparable(rule), self._ignored_maps(rule)
        ops = [use for definition in free for use in definition if use.op_type is None]
        witnesses, suspects = self._candidates(rule, claimed, free, ops)
        failed = (sample for sample in samples if not trials.gives(witnesses, sample))
        first = next(failed, None)
        if first is not None or not (samples or suspects):
            if not ignored and self._merges(rule, suspects or ops):
                return Verdict(rule, NOT_COMPARABLE, "an op of the port replaces it together with other ops")
            if not suspects:
                return Verdict(rule, NEVER_RAN, self._why_never(rule, ignored))
        if first is not None:
            word, detail = trials.blame(suspects, first)
            if word != DIFFERS and first.reads:  # The port may have read the value of another sample.
                later = (trials.blame(suspects, sample) for sample in failed)
                word, detail = next((found for found in later if found[0] == DIFFERS), (word, detail))
            return Verdict(rule, word, detail)
        if ignored and len(rule.scopes) > 1:
            return Verdict(rule, NEVER_RAN, self._why_never(rule, ignored))
        if len(samples) < len(rule.samples) or not samples:
            reasons = (sample.obstacle for sample in rule.samples if sample.obstacle)
            return Verdict(rule, NOT_COMPARABLE, next(reasons, replay.NO_SAMPLES))
        for sample in samples:
            blame = None if sample.forward is None else trials.blame_forward(witnesses, sample)
            if blame is not None:
                return Verdict(rule, *blame)
        if claimed:  # A copy that another rule has claimed does not add to the reach of this one.
            available = {use for definition in [*claimed, *free] for use in definition}
            witnesses = [use for use in witnesses if use in available]
        return self._agreement(rule, [use for definition in claimed for use in definition], witnesses)

    def _candidates(
        self, rule: RecordedRule, claimed: list[Definition], free: list[Definition], ops: list[Use]
    ) -> tuple[list[Use], list[Use]]:
        """The uses that may vouch for the rule, and those that are to blame if none does."""
        namesakes = [use for definition in self._namesakes(rule, free) for use in definition]
        if namesakes and not claimed:  # Another definition of that name must not vouch for this one.
            return namesakes, namesakes
        # A port by hand may use a rule of another name, or a with_gradient op with the same outputs.
        names = {other.name for other in self._rules} - {rule.name}
        kin = [d for d in self._definitions if _family(d[0].op_type) == _family(rule.op_type)]
        own = [use for definition in claimed for use in definition]
        witnesses = own + [use for d in kin if d[0].name not in names for use in d] + ops
        # A callback's forward can be ported wrongly. A built-in op with other outputs is another op.
        shown = rule.samples[:1] if _is_callback(rule) else rule.samples
        suspects = own or [
            use for use in ops if shown and all(self._trials.stands_for(use, s) for s in shown)
        ]
        return list(dict.fromkeys(witnesses)), suspects

    def _merges(self, rule: RecordedRule, uses: Sequence[Use]) -> bool:
        """Whether a `with_gradient` op that stands for no other rule runs this op type among others."""
        others = [sample for other in self._rules if other is not rule for sample in _comparable(other)]
        return not _is_callback(rule) and any(
            self._op_types(use) > {_family(rule.op_type)}
            and not any(self._trials.gives([use], sample) for sample in others)
            for use in uses
            if use.op_type is None
        )

    def _agreement(self, rule: RecordedRule, own: list[Use], witnesses: list[Use]) -> Verdict:
        """The verdict for a rule of which the port gives every sample. It may still be wrong elsewhere."""
        uses = self._successors(rule, own, witnesses)
        doubt = self._doubt(rule, uses)
        if doubt is not None:
            return Verdict(rule, NOT_COMPARABLE, doubt)
        found = self._observer.reach_of(uses)
        if found and rule.reach and reach.is_lower(found, rule.reach):
            old, new = reach_text(rule.reach), reach_text(found)
            detail = f"it ran for {old} in a backward pass, and in the port for {new}"
            return Verdict(rule, FEWER, detail, found)
        lacks_forward = _is_callback(rule) and not any(sample.forward for sample in rule.samples)
        note = "; its forward was not recorded" if lacks_forward else ""
        return Verdict(rule, SAME, rule.summary + note, found)

    def _successors(self, rule: RecordedRule, own: list[Use], witnesses: list[Use]) -> list[Use]:
        """The uses that have taken the rule's place, and so make up its reach."""
        gives, samples = self._trials.gives, rule.samples
        if _has_reads(rule):  # An eager program may make a new use for each value of a schedule.
            return [use for use in witnesses if any(gives([use], sample) for sample in samples)]
        # Another rule may give a sample by chance, so it counts if it gives all, or one that the others miss.
        uses = [use for use in witnesses if use in own or all(gives([use], sample) for sample in samples)]
        missed = [sample for sample in samples if not gives(uses, sample)]
        return uses + [use for use in witnesses if use not in uses and any(gives([use], s) for s in missed)]

    def _doubt(self, rule: RecordedRule, uses: list[Use]) -> str | None:
        """Why it proves too little that these uses give every sample."""
        trials, samples = self._trials, rule.samples
        if all(map(_is_switched_off, samples)):
            return "in every sample it read a zero and gave zeros, as any rule might. Record more steps"
        if not _is_callback(rule) and not any(sample.shows_forward for sample in samples):
            old_types = {_family(rule.op_type)} - {"Identity"}
            if any(use.op_type is None and self._op_types(use) != old_types for use in uses):
                return (
                    "a with_gradient op gives its gradients, but no recorded output shows that it is this op"
                )
        if _has_reads(rule):  # A schedule has more values than were sampled.
            return None
        runs = [(use, run) for use in uses for run in trials.settings(use, samples[0])]
        for use, run in runs:
            if not any(trials.agrees(use, s, run) and trials.has_forward(use, s, run) for s in samples):
                return "the port also runs it with other values or another forward, which no sample shows"
        return None

    def _op_types(self, use: Use) -> set[str]:
        return {_family(op_type) for op_type in self._trials.forward_op_types(use)}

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
        has_ops = any(definition[0].op_type is None for definition in self._definitions)
        ops = "; no with_gradient op gives its outputs" if has_ops else ""
        return f"the rules that ran for this op type: {', '.join(sorted(others)) or 'none'}{ops}"


def _is_switched_off(sample: Sample) -> bool:
    """As at the start of a schedule, where a wrong sign would not show."""
    gives_zeros = not any(gradient and gradient.array.any() for gradient in sample.gradients.values())
    return gives_zeros and any(not np.count_nonzero(value.array) for value in sample.reads)


def _file(place: str) -> str:
    return re.split(r"[/\\]", place.rpartition(":")[0])[-1]
