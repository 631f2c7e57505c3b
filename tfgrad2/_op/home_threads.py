"""Threads that outlive a graph's callback, so that a saved object is freed by the thread that made it.

SciPy's SuperLU (`splu`, `spilu`, `factorized`) frees its factors only in the Python thread that allocated
them. TensorFlow gives each callback a new Python thread state, so every training step would leak them.
"""

from __future__ import annotations

import queue
import sys
import threading
from concurrent.futures import Future, wait
from typing import Any, Callable

#: Seconds that a destructor waits for a release, in case the released object needs a lock that it holds.
_PATIENCE = 1.0

_idle: list[HomeThread] = []
_local = threading.local()


class HomeThread(threading.Thread):
    """Runs one job after another, for as long as the process lives."""

    def __init__(self) -> None:
        super().__init__(name="tfgrad2-saved-values", daemon=True)
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Its put() is safe in a destructor.
        self.start()

    def run(self) -> None:
        _local.home = self
        while True:
            _complete(*self._jobs.get())

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return future

    def release(self, drop: Callable[[], Any]) -> None:
        """Run `drop` on this thread: at once if it is idle, else after its present job."""
        if threading.get_ident() != self.ident and not sys.is_finalizing():
            wait([self.submit(drop)], _PATIENCE if self in _idle else 0)


def _complete(job: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


def run(job: Callable[[], list[Any]]) -> list[Any]:
    """`job()`, on a home thread if the process can have SuperLU objects."""
    if "scipy.sparse.linalg" not in sys.modules:
        return job()
    try:
        home = _idle.pop()
    except IndexError:  # One for each call that runs at the same time, so that none waits for another.
        home = HomeThread()
    results: list[Any] = []  # The thread lets go of the future only after this call has moved on.
    try:
        home.submit(lambda: results.extend(job())).result()
        return results.copy()
    finally:
        results.clear()
        _idle.append(home)


def current() -> HomeThread | None:
    """The home thread that runs this code, if one does."""
    return getattr(_local, "home", None)
