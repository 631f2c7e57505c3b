"""Check or port one file. Whatever goes wrong with it becomes a finding, so that the others go on."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Sequence, Union

from tfgrad2.cli.porting import files, mentions, source_text, syntax
from tfgrad2.cli.porting.findings import Finding, Python2Refusal, Refusal, Status
from tfgrad2.cli.porting.notebook import Notebook
from tfgrad2.cli.porting.source_text import Script

REFUSED = "TG000"

Document = Union[Script, Notebook]


@dataclass(frozen=True)
class Outcome:
    """What came of one file.

    Attributes:
        findings: What `check` says of the file; after a port, of the result, and the port's notes.
        fixed: The codes of the findings that the port removed.
        skipped: What was not read, and does not count against the file.
        is_tf1: Whether the file has names that only `tf_upgrade_v2` ports. Only a port looks.
        graph_api: Which of `tf.placeholder`, `tf.layers` and `tf.contrib` it uses. Only a port looks.
    """

    path: Path
    findings: Sequence[Finding] = ()
    fixed: Sequence[str] = ()
    before: bytes = b""
    after: bytes = b""
    skipped: Sequence[str] = ()
    is_tf1: bool = False
    graph_api: frozenset[str] = frozenset()

    @property
    def is_changed(self) -> bool:
        return self.before != self.after


@dataclass(frozen=True)
class Examiner:
    """Examines the files of one run of a command. It writes nothing; `save` does.

    Attributes:
        named: The files that the user named, and not only their folder. These must have valid syntax.
        for_writing: Whether positions should refer to the ported file, which is about to be saved.
        tf1: Whether the code is to run on `tfgrad2.tf1`.
    """

    codebase: files.Codebase
    named: frozenset[Path]
    port: bool
    for_writing: bool
    tf1: bool

    def __call__(self, path: Path) -> Outcome:
        data = b""
        try:
            data = files.read(path)
            if not (
                path in self.named or mentions.is_worth_opening(data, self.tf1) or self._has_rule(path, data)
            ):
                return Outcome(path)
            document = self._open(path, data)
            try:
                outcome = self._examine(path, data, document)
            except Refusal as refusal:
                refusal.cell, refusal.line = document.locate(refusal.line)
                raise
        except Refusal as refusal:
            return _refused(path, refusal, data)
        if not self.port or self.tf1:
            return outcome
        code = document.code
        return dataclasses.replace(
            outcome, is_tf1=mentions.uses_tf1_names(code), graph_api=mentions.graph_api(code)
        )

    @property
    def _wanted(self) -> re.Pattern[str]:
        """What code must mention for the fixers to run on it."""
        return mentions.IDIOM_OR_TENSORFLOW if self.tf1 else mentions.IDIOM

    def _open(self, path: Path, data: bytes) -> Document:
        return Notebook(data, self._wanted) if files.is_notebook(path) else Script(data)

    def _examine(self, path: Path, data: bytes, document: Document) -> Outcome:
        if isinstance(document, Notebook):
            is_read = self._wanted.search(document.code)
            outcome = self._analyse(path, data, document) if is_read else Outcome(path)
            refused = [_finding(refusal, mentions.IDIOM.findall(text)) for refusal, text in document.refused]
            findings = sorted([*outcome.findings, *refused], key=lambda finding: finding.cell or 0)
            return dataclasses.replace(outcome, findings=findings, skipped=document.skipped)
        if self._wanted.search(document.code):
            return self._analyse(path, data, document)
        try:
            syntax.require_valid(document.code)
        except Python2Refusal:
            if path in self.named:
                raise
            return Outcome(
                path, skipped=["it is Python 2, and mentions no idiom. Convert it to Python 3 to run it"]
            )
        return self._analyse(path, data, document) if self._has_rule(path, data) else Outcome(path)

    def _has_rule(self, path: Path, data: bytes) -> bool:
        """Whether the file defines a function that another file may use as a gradient."""
        if files.is_notebook(path):
            return False
        return any(self.codebase.is_rule(name, path) for name in mentions.rules(data))

    def _analyse(self, path: Path, data: bytes, document: Document) -> Outcome:
        from tfgrad2.cli.porting import engine  # LibCST takes longer to import than a clean tree to check.

        def is_shared(name: str) -> bool:
            return bool(re.search(rf"\b{name}\b", document.opaque)) or self.codebase.is_shared(name, path)

        def is_rule(name: str) -> bool:
            return self.codebase.is_rule(name, path)

        old = document.code
        if not self.port:
            return Outcome(path, _place(engine.check(old, is_rule, self.tf1), document))
        own_modules = [
            name for name in ("tensorflow", "keras") if self.tf1 and files.hides_package(name, path)
        ]
        new, findings = engine.port(old, is_shared, is_rule, self.tf1, own_modules)
        notes = [finding for finding in findings if finding.status is Status.NOTE]
        if new == old:
            return Outcome(path, _place([f for f in findings if f not in notes], document))
        after, left = document.encode(new), engine.check(new, is_rule, self.tf1)
        # Positions refer to the file as it is on disk when the command ends.
        if self.for_writing:
            remarks = _place([*left, *_follow(notes, old, new)], self._open(path, after))
        else:
            remarks = _place([*_follow(left, new, old), *notes], document)
        return Outcome(path, remarks, [f.code for f in findings if f.status is Status.FIXABLE], data, after)


def save(outcome: Outcome) -> Outcome:
    """Write the port of a file. If that fails, the outcome that says so."""
    try:
        if outcome.is_changed:
            files.write(outcome.path, outcome.after)
    except Refusal as refusal:
        return _refused(outcome.path, refusal, outcome.before)
    return outcome


def _refused(path: Path, refusal: Refusal, data: bytes) -> Outcome:
    return Outcome(path, [_finding(refusal, mentions.idioms(data))])


def _finding(refusal: Refusal, idioms: Sequence[str]) -> Finding:
    text = refusal.cause
    if idioms:
        text += f" Warning: it mentions {', '.join(sorted(set(idioms)))}, so it may hold gradients to port."
    return Finding(refusal.line, refusal.column, REFUSED, text, Status.NOTE, refusal.cell)


def _follow(findings: Sequence[Finding], before: str, after: str) -> list[Finding]:
    lines = source_text.follow([finding.line for finding in findings], before, after)
    return [dataclasses.replace(finding, line=line) for finding, line in zip(findings, lines)]


def _place(findings: Iterable[Finding], document: Document) -> list[Finding]:
    placed = []
    for finding in sorted(findings, key=lambda f: (f.line, f.column, f.code)):
        cell, line = document.locate(finding.line)
        placed.append(dataclasses.replace(finding, cell=cell, line=line))
    return placed
