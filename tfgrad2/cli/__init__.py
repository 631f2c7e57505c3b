"""The `tfgrad2` command. Each subcommand is a module with `add_parser(commands)` and `run(options)`."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Sequence

import tfgrad2
from tfgrad2.cli import check, compare, matrix, migrate, record, run

_COMMANDS = (check, migrate, run, record, compare, matrix)


def _parser() -> argparse.ArgumentParser:
    """The parser of all commands. The manual's command reference is made from it."""
    parser = argparse.ArgumentParser(
        prog="tfgrad2", description="Port TF1 custom gradients, prove the port, and test across versions."
    )
    parser.add_argument("--version", action="version", version=f"tfgrad2 {tfgrad2.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        command.add_parser(commands).set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    options = _parser().parse_args(argv)
    try:
        return options.run(options)
    except BrokenPipeError:  # As in `tfgrad2 check . | head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
