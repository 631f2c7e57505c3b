"""`tfgrad2 check`."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from tfgrad2.cli import sources
from tfgrad2.cli.porting import report
from tfgrad2.cli.porting.outcome import Outcome
from tfgrad2.cli.terminal import emit, say


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = sources.add_parser(
        commands, "check", "List the TF1 custom gradients that go wrong under TF2, with file and line"
    )
    parser.add_argument(
        "--format",
        choices=list(report.FORMATS),
        default="text",
        help="print lines of text (the default), a JSON list, or annotations for GitHub Actions",
    )
    parser.add_argument(
        "--tf1",
        action="store_true",
        help="also list the TF1 names and the old Keras code that tfgrad2.tf1 cannot run on TF2",
    )
    return parser


def run(options: argparse.Namespace) -> int:
    def show(outcomes: list[Outcome]) -> None:
        emit(report.FORMATS[options.format](outcomes).encode(sys.stdout.encoding, "backslashreplace"))
        say(report.skipped(outcomes) + report.check_summary(outcomes))

    return sources.run(options, show, port=False, write=False)
