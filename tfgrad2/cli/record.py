"""`tfgrad2 record`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from tfgrad2.cli import launch
from tfgrad2.cli.launch import CommandError
from tfgrad2.cli.proving import watched
from tfgrad2.cli.terminal import counted, say

_STATUS = (
    "Exit status: 0 recorded; 2 the program or the file failed, or nothing was recorded; 130 interrupted. "
    "Only with 0 is FILE changed."
)


def add_parser(commands: Any) -> argparse.ArgumentParser:
    purpose = "Run a TF1 program, and store samples of its custom gradients for `compare`"
    return launch.add_parser(
        commands,
        "record",
        purpose,
        _STATUS,
        watched.add_steps,
        "the .npz file to write; it will hold samples of your data and weights",
    )


def run(options: argparse.Namespace) -> int:
    return watched.command(options, lambda undo: _record(options, undo))


def _record(options: argparse.Namespace, undo: contextlib.ExitStack) -> int:
    path, name = _writable(options.file), options.program[0]
    observer = watched.observe(options, undo, is_port=False)
    if observer is None or not observer.passes.any_taken:
        raise CommandError(f"Nothing was recorded: {name} took no gradient.")
    if not observer.definitions():
        why = " A tape ignores gradient_override_map: record in a TF1 graph." if observer.stock_maps else ""
        raise CommandError(f"Nothing was recorded: no overridden gradient ran in {name}.{why}")

    from tfgrad2.cli.proving import recording, selection

    with watched.replaying(options):
        rules = selection.recorded_rules(observer)
    recording.write(path, rules, sys.modules["tensorflow"].__version__)
    for rule in rules:
        obstacles = [f"; not comparable: {sample.obstacle}" for sample in rule.samples if sample.obstacle]
        say(f"{rule.title}: {rule.summary}{''.join(obstacles[:1])}")
    say(f"Recorded {counted(len(rules), 'rule')} in {options.file}.")
    return 0


def _writable(file: Path) -> Path:
    """The file's absolute path, as the program may change folder. Better to fail before it runs."""
    path = Path(os.path.realpath(file))
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise CommandError(
            f"Cannot write {file}: it has to be a file in a folder that exists and is writable."
        )
    if path.exists() and file.suffix != ".npz":
        raise CommandError(f"Will not overwrite {file}. The first argument is the .npz file to write.")
    return path
