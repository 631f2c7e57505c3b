"""What `check` and `migrate` share: their arguments, and the walk over the files."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import signal
import sys
from concurrent import futures
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

from tfgrad2.cli.porting import files, report
from tfgrad2.cli.porting.outcome import Examiner, Outcome, save
from tfgrad2.cli.terminal import say

_EPILOG = (
    "It imports no TensorFlow and runs none of the code. "
    "Exit status: 0 clean, 1 findings are left, 2 a file could not be read, parsed or written."
)
_FILES_PER_WORKER = 8
_MAX_WORKERS = 8  # Each imports LibCST, which takes as long as a few files.

_examiner: Examiner


def add_parser(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=purpose, description=f"{purpose}.", epilog=_EPILOG)
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a script, a notebook, or a folder to search for .py and .ipynb files",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="GLOB",
        help="skip the files and folders that match, such as vendor or `*_test.py`; may be repeated",
    )
    return parser


def run(
    options: argparse.Namespace, show: Callable[[list[Outcome]], None], *, port: bool, write: bool
) -> int:
    """Examine the files, `show` the outcomes, and return the exit status."""
    if importlib.util.find_spec("libcst") is None:
        say(f"`tfgrad2 {options.command}` needs LibCST. Install it with: pip install libcst")
        return 2
    try:
        found = files.find(options.paths, options.exclude)
        examiner = Examiner(
            files.Codebase(found), frozenset(options.paths), port, for_writing=write, tf1=options.tf1
        )
        outcomes = list(_progress(_examine(examiner, found), len(found)))
        if write:  # Only now, so that no file's port depends on which others were written before it.
            outcomes = [save(outcome) for outcome in outcomes]
        show(outcomes)
    except KeyboardInterrupt:
        say("Interrupted. Each file is either fully ported or untouched.")
        return 130
    return report.exit_status(outcomes)


def _examine(examiner: Examiner, paths: list[Path]) -> Iterator[Outcome]:
    """The outcomes in the order of `paths`, from several processes if there are enough files."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, len(paths) // _FILES_PER_WORKER, _MAX_WORKERS)
    if "tensorflow" in sys.modules:  # A program has called `main`. A fork of it would wait for lost threads.
        workers = 1
    done = 0
    # A sandbox may allow no processes or semaphores. What the workers leave undone is done here.
    with contextlib.suppress(OSError, NotImplementedError, futures.BrokenExecutor):
        if workers > 1:
            with futures.ProcessPoolExecutor(
                workers, initializer=_start_worker, initargs=(examiner,)
            ) as pool:
                for outcome in pool.map(_examine_in_worker, paths, chunksize=min(1 + len(paths) // 100, 16)):
                    done += 1
                    yield outcome
    yield from map(examiner, paths[done:])


def _start_worker(examiner: Examiner) -> None:
    global _examiner
    _examiner = examiner  # It caches what it reads of the codebase, so it is not sent with each file.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.


def _examine_in_worker(path: Path) -> Outcome:
    return _examiner(path)


def _progress(outcomes: Iterable[Outcome], total: int) -> Iterable[Outcome]:
    if not sys.stderr.isatty() or importlib.util.find_spec("tqdm") is None:
        return outcomes
    from tqdm import tqdm

    return tqdm(outcomes, total=total, unit="file", leave=False)
