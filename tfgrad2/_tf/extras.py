"""Extras: abilities that rest on private TensorFlow names, and that `with_gradient` can do without.

An extra looks its names up at first use, and then proves itself on a known answer. If either fails, it is
switched off alone, with a warning.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import threading
import warnings
from types import CodeType, SimpleNamespace
from typing import Any, Callable

import tensorflow as tf

from tfgrad2.errors import UnsupportedError

#: Seconds after which a trial is taken to wait for a lock that its caller holds.
_PATIENCE = 120

#: Every extra, by name.
EXTRAS: dict[str, Extra] = {}


class Extra:
    """One such ability.

    Args:
        name: What messages call it.
        loss: What users lose without it.
        look_up: Returns its private objects by our names for them, or None if this release needs none.
        prove: Takes those, and returns whether they work. It runs outside every graph and tape, and must
            not start the eager runtime in a program that may never use it.
    """

    #: The private objects as attributes, or None if the extra is off.
    api: Any

    def __init__(
        self, name: str, loss: str, look_up: Callable[[], dict[str, Any] | None], prove: Callable[[Any], Any]
    ) -> None:
        self.name, self.loss, self.look_up, self.prove = name, loss, look_up, prove
        EXTRAS[name] = self

    def __getattr__(self, name: str) -> Any:
        """Settle `api`. From then on it is a plain attribute, and costs nothing to read."""
        if name != "api":
            raise AttributeError(name)
        try:
            names = self.look_up()
            api = None if names is None else SimpleNamespace(**names)
            if api is not None and not in_isolation(functools.partial(self.prove, api), untried=True):
                raise RuntimeError("a trial gave a wrong answer")
        except Exception as error:
            _switch_off(self, error)
            return None
        return vars(self).setdefault("api", api)

    def require(self, what: str) -> Any:
        """`api`, for something that cannot be right without it."""
        if self.api is None:
            raise self.error(what)
        return self.api

    def error(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{what} needs tfgrad2's {self.name}, which does not work on TensorFlow {tf.__version__}. "
            "Upgrade tfgrad2."
        )


_switching = threading.RLock()


def _switch_off(failed: Extra, error: Exception) -> None:
    """Switch an extra off, and with it those whose names are missing too, so that one warning tells all."""
    with _switching:
        if "api" in vars(failed):  # Another thread was first.
            return
        lost = {failed: error}
        for extra in EXTRAS.values():
            if extra is not failed and "api" not in vars(extra):
                try:
                    extra.look_up()
                except Exception as other:
                    lost[extra] = other
        for extra in lost:
            extra.api = None
    lines = [f"\n- {extra.name}: {extra.loss} ({cause!r:.200})" for extra, cause in lost.items()]
    warnings.warn(
        f"On TensorFlow {tf.__version__}, tfgrad2 has switched off what relies on private TensorFlow code "
        f"that has changed. Ops go on through the public calls; upgrade tfgrad2 to get back:{''.join(lines)}",
        RuntimeWarning,
        stacklevel=1,
    )


def find(*paths: str) -> Any:
    """The first that exists of several `"module:name.name"` under `tensorflow.python`."""
    for path in paths[:-1]:
        with contextlib.suppress(ImportError, AttributeError):
            return find(path)
    module, _, names = paths[-1].partition(":")
    found = importlib.import_module(f"tensorflow.python.{module}")
    return functools.reduce(getattr, filter(None, names.split(".")), found)


def code_of(*paths: str) -> CodeType:
    """The code object of a function that `find` finds, by which its frames are known."""
    return inspect.unwrap(find(*paths)).__code__


def in_isolation(function: Callable[[], Any], untried: Any) -> Any:
    """Call a function on a new thread, which is outside the caller's graphs, tapes, devices and scopes.

    Python 3.12.1 starts no thread once the main one has returned. The result is then `untried`: on
    this thread the caller's tapes would spoil the trial, and pausing them pauses the trial's tapes too.
    """
    results: list[Any] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(function())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="tfgrad2 trial", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return untried
    thread.join(_PATIENCE)
    if thread.is_alive():
        raise TimeoutError("a trial did not end")
    if errors:
        raise errors.pop()
    return results[0]
