"""`tfgrad2 migrate`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from tfgrad2.cli import sources
from tfgrad2.cli.porting import next_steps, report
from tfgrad2.cli.porting.outcome import Outcome
from tfgrad2.cli.terminal import emit, say


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = sources.add_parser(
        commands, "migrate", "Port TF1 custom gradients to tfgrad2.compat, and show the change as a diff"
    )
    parser.add_argument(
        "--write", action="store_true", help="change the files; without it, nothing is written"
    )
    parser.add_argument(
        "--tf1",
        action="store_true",
        help="also rewrite the imports of TensorFlow, tf.contrib and Keras to tfgrad2.tf1, so that the code "
        "runs on TF 1.15 and on TF2; this takes the place of tf_upgrade_v2",
    )
    return parser


def run(options: argparse.Namespace) -> int:
    def show(outcomes: list[Outcome]) -> None:
        root = report.diff_root(options.paths, outcomes)
        emit(b"".join(report.diff(outcome, root) for outcome in outcomes if outcome.is_changed))
        if root != Path.cwd() and not options.write:
            say(f"The paths in the diff start at {root}, so apply it there.")
        say(
            report.as_text(outcomes)
            + report.skipped(outcomes)
            + report.migrate_summary(outcomes, options.write)
        )
        for line in next_steps.describe(options.paths, outcomes, options.write, options.tf1):
            say(line)

    return sources.run(options, show, port=True, write=options.write)
