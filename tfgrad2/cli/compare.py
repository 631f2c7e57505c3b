"""`tfgrad2 compare`."""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import os
import sys
from typing import Any, Iterator

from tfgrad2.cli import launch
from tfgrad2.cli.launch import CommandError
from tfgrad2.cli.proving import watched
from tfgrad2.cli.terminal import counted, emit, say

_STATUS = (
    "Exit status: 0 the port passes; 1 a rule differs or never ran, or with --strict is anything but "
    "'same'; 2 the program or the file failed; 130 interrupted."
)


def add_parser(commands: Any) -> argparse.ArgumentParser:
    def add_options(parser: Any) -> None:
        watched.add_steps(parser)
        parser.add_argument(
            "--strict",
            action="store_true",
            help="exit with status 1 unless every verdict is a plain 'same': also for a rule that runs in "
            "fewer places, or is not comparable",
        )
        parser.add_argument("--patch", action="store_true", help="run the program as `tfgrad2 run` does")
        parser.add_argument(
            "--format",
            choices=["text", "json"],
            default="text",
            help="json prints a list of objects with op_type, rule, scopes, verdict, detail, "
            "recorded_reach and reach, and sends the program's output to standard error (default: text)",
        )

    purpose = "Run a port, and compare its gradient rules with those that were recorded"
    return launch.add_parser(
        commands, "compare", purpose, _STATUS, add_options, "the .npz file that `tfgrad2 record` wrote"
    )


def run(options: argparse.Namespace) -> int:
    return watched.command(options, lambda undo: _compare(options, undo))


def _compare(options: argparse.Namespace, undo: contextlib.ExitStack) -> int:
    from tfgrad2.cli.proving import recording

    rules = recording.read(options.file)
    with _output_of_the_program(options.format == "json"):
        observer = watched.observe(options, undo, is_port=True)
        if observer is None:
            raise CommandError(f"{options.program[0]} took no gradient: it did not import TensorFlow.")

        from tfgrad2.cli.proving import verdicts

        with watched.replaying(options):
            found = verdicts.judge(rules, observer)
    if options.format == "json":
        text = json.dumps([_as_json(verdict) for verdict in found], indent=2) + "\n"
    else:
        text = "".join(f"{verdict.word}: {verdict.rule.title}: {verdict.detail}\n" for verdict in found)
    emit(text.encode(sys.stdout.encoding, "backslashreplace"))
    counts = collections.Counter(verdict.word for verdict in found)
    tally = "; ".join(f"{counts[word]} {word}" for word in verdicts.WORDS if word in counts)
    say(f"{counted(len(found), 'rule')}: {tally}.")
    failures = verdicts.STRICT_FAILURES if options.strict else verdicts.FAILURES
    return int(any(word in failures for word in counts))


def _as_json(verdict: Any) -> dict[str, Any]:
    rule = verdict.rule
    named = {"op_type": rule.op_type, "rule": rule.name, "scopes": rule.scopes}
    reach = {"recorded_reach": rule.reach, "reach": verdict.reach}
    return {**named, "verdict": verdict.word, "detail": verdict.detail, **reach}


@contextlib.contextmanager
def _output_of_the_program(to_stderr: bool) -> Iterator[None]:
    """Keep what the program prints, from C and child processes too, before the report or out of it."""
    stdout, descriptor = sys.stdout, os.dup(1)
    if to_stderr:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
    try:
        yield
    finally:
        sys.stdout.flush()
        stdout.flush()
        sys.stdout = stdout  # A program that logs to a file may have replaced it.
        os.dup2(descriptor, 1)
        os.close(descriptor)
