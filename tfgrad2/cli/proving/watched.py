"""Run the program of `record` or `compare` under an observer, and turn each failure into one line."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import os
import sys
import sysconfig
import threading
import time
import traceback
import warnings
from typing import TYPE_CHECKING, Any, Callable, Iterator

from tfgrad2.cli import launch
from tfgrad2.cli.launch import CommandError
from tfgrad2.cli.terminal import say
from tfgrad2.errors import UnsupportedError

if TYPE_CHECKING:
    from tfgrad2.cli.proving.observer import Observer

_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


def add_steps(parser: Any) -> None:
    parser.add_argument(
        "--steps",
        type=_positive,
        metavar="N",
        help="stop the program after N backward passes; give record and compare the same N",
    )


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number above 0")
    return int(text)


def command(options: argparse.Namespace, work: Callable[[contextlib.ExitStack], int]) -> int:
    """The exit status of `work`, which runs with the process set up for the program."""
    threads = set(threading.enumerate())
    try:
        with contextlib.ExitStack() as undo:
            launch.set_up(options, undo)
            status = work(undo)
    except (CommandError, UnsupportedError) as error:
        say(f"tfgrad2 {options.command}: {error}")
        status = 2
    except KeyboardInterrupt:
        say(f"tfgrad2 {options.command}: Interrupted. {options.file} is as it was.")
        status = 130
    left = [thread for thread in threading.enumerate() if not thread.daemon and thread not in threads]
    if left:
        threading.Thread(target=_exit_despite, args=(left, status), daemon=True).start()
    return status


def _exit_despite(threads: list[threading.Thread], status: int) -> None:
    """A program that was cut short may leave threads that wait for ever, and Python would wait for them."""
    threading.main_thread().join()
    time.sleep(2)
    if any(thread.is_alive() for thread in threads):
        sys.stdout.flush()
        os._exit(status)


def observe(options: argparse.Namespace, undo: contextlib.ExitStack, *, is_port: bool) -> Observer | None:
    """Run the program, and return what observed it; None if it did not import TensorFlow."""
    found: list[Observer] = []
    name, process = options.program[0], os.getpid()

    def start() -> None:
        from tfgrad2.cli.proving.observer import Observer

        found.append(Observer(options.steps, hooks, with_ops=is_port))

    try:
        with contextlib.ExitStack() as hooks, contextlib.ExitStack() as patched:
            launch.with_tensorflow(start, undo)
            if _is_patched(options):
                launch.patch(patched)
            launch.execute(options)
    except (Exception, SystemExit) as error:
        if os.getpid() != process:  # A child that the program forked.
            raise
        if not (found and found[0].passes.stopped):
            _raise_if_failed(name, error, launch.advice(error, options))
    if found and found[0].passes.stopped:
        sys.stdout.flush()
        say("")  # The program may have been stopped within a line, as that of a progress bar.
    return found[0] if found else None


def _is_patched(options: argparse.Namespace) -> bool:
    return options.tf1 or getattr(options, "patch", False)


def _raise_if_failed(name: str, error: BaseException, advice: str | None) -> None:
    if isinstance(error, CommandError):
        raise error
    if isinstance(error, SystemExit):
        if error.code not in (0, None):
            said = f"status {error.code}" if isinstance(error.code, int) else repr(str(error.code))
            raise CommandError(f"{name} exited with {said}.")
        return
    places = [
        f" (at {frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(_INSTALLED)
        and not str(frame.f_globals.get("__name__")).startswith("tfgrad2.")
    ]
    raise CommandError(f"{name} raised {one_line(error)}{''.join(places[-1:])} {advice or ''}".rstrip())


def one_line(error: BaseException) -> str:
    text = " ".join(str(getattr(error, "message", error)).split())
    return f"{type(error).__name__}: {text if len(text) <= 400 else f'{text[:150]} ... {text[-245:]}'}"


@contextlib.contextmanager
def replaying(options: argparse.Namespace) -> Iterator[None]:
    """Rules run again in this context: patched if the program was, and without their printing."""
    from tfgrad2 import compat

    with contextlib.ExitStack() as undo:
        if _is_patched(options):
            undo.enter_context(compat.patch())
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        undo.callback(logging.disable, logging.NOTSET)
        yield
