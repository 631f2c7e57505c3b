"""`tfgrad2 run`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
from typing import Any

from tfgrad2._base.frames import module_of
from tfgrad2.cli import launch
from tfgrad2.cli.terminal import say

_never_undone = contextlib.ExitStack()  # The program's threads and exit handlers outlive `run`.


def add_parser(commands: Any) -> argparse.ArgumentParser:
    purpose = "Run a TF1 program without edits, under tfgrad2.compat.patch"
    return launch.add_parser(commands, "run", purpose, "Exit status: the program's own.", lambda _: None)


def run(options: argparse.Namespace) -> int:
    try:
        launch.set_up(options, _never_undone)
        launch.patch(_never_undone)
        launch.execute(options)
    except launch.CommandError as error:
        say(f"tfgrad2 run: {error}")
        return 2
    except Exception as error:
        _report(sys.excepthook, type(error), error, error.__traceback__)
        advice = launch.advice(error, options)
        if advice:
            say(f"tfgrad2 run: {advice}")
        return 1
    except BaseException:  # Python has to see a KeyboardInterrupt, to end by the signal.
        sys.excepthook = functools.partial(_report, sys.excepthook)
        raise
    return 0


def _report(excepthook: Any, kind: type, error: BaseException, entry: Any) -> None:
    """Call `excepthook` with the traceback from the program's first frame on."""
    while entry is not None and entry.tb_frame.f_code is not run.__code__:
        entry = entry.tb_next
    while entry is not None and module_of(entry.tb_frame).startswith(("tfgrad2.cli.", "importlib")):
        entry = entry.tb_next
    excepthook(kind, error.with_traceback(entry), entry)
