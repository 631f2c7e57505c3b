"""The `tfgrad2` command."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path
from typing import Iterable, Sequence

import tfgrad2
from tfgrad2.migrate import files, report
from tfgrad2.migrate.outcome import examine

_STATUS = "Exit status: 0 clean, 1 findings, 2 a file could not be read."


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    options = _parser().parse_args(argv)
    if importlib.util.find_spec("libcst") is None:
        _say(f"`tfgrad2 {options.command}` needs LibCST. Install it with: pip install 'tfgrad2[migrate]'")
        return 2
    try:
        return _run(options)
    except KeyboardInterrupt:
        _say("Interrupted. Each file is either fully ported or untouched.")
        return 130
    except BrokenPipeError:  # As in `tfgrad2 check . | head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tfgrad2", description="Find and port TF1 custom gradients.")
    parser.add_argument("--version", action="version", version=f"tfgrad2 {tfgrad2.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=f"{purpose}.", epilog=_STATUS)
        sub.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a script, notebook or folder")
        sub.add_argument(
            "--exclude",
            action="append",
            default=[],
            metavar="GLOB",
            help="skip the files and folders that match, such as vendor or '*_test.py'; may be repeated",
        )
        return sub

    check = command("check", "Report the custom gradients that go wrong under TF2")
    check.add_argument("--format", choices=list(report.FORMATS), default="text", help="default: text")
    check.set_defaults(write=False)
    migrate = command("migrate", "Port them to tfgrad2.compat, and show the change as a diff")
    migrate.add_argument("--write", action="store_true", help="change the files")
    return parser


def _run(options: argparse.Namespace) -> int:
    found = files.find(options.paths, options.exclude)
    named, port = set(options.paths), options.command == "migrate"
    outcomes = [
        examine(path, found, named=path in named, port=port, write=options.write) for path in _progress(found)
    ]
    if port:
        root = report.diff_root(options.paths, outcomes)
        _emit(b"".join(report.diff(outcome, root) for outcome in outcomes if outcome.before != outcome.after))
        if root != Path.cwd() and not options.write:
            _say(f"The paths in the diff start at {root}, so apply it there.")
        _say(report.as_text(outcomes) + report.migrate_summary(outcomes, options.write))
    else:
        _emit(report.FORMATS[options.format](outcomes).encode(sys.stdout.encoding, "backslashreplace"))
        _say(report.check_summary(outcomes))
    return report.exit_status(outcomes)


def _progress(paths: list[Path]) -> Iterable[Path]:
    if not sys.stderr.isatty() or importlib.util.find_spec("tqdm") is None:
        return paths
    from tqdm import tqdm

    return tqdm(paths, unit="file", leave=False)


def _emit(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _say(text: str) -> None:
    print(text, file=sys.stderr)
