"""Run numbered pieces of work, here or in chunks on an executor, and add up their results."""

from __future__ import annotations

import builtins
import contextlib
import functools
import pickle
import traceback
import uuid
from concurrent.futures import Executor
from typing import Any, Callable, Generator, Iterator, NamedTuple

from tfgrad2.errors import ContractError
from tfgrad2.gradients.numeric.options import Options


class Part(NamedTuple):
    """The results of `pieces` consecutive pieces. Parts are joined in order, with `+=` on each term."""

    pieces: int
    terms: list[Any]


#: Does the pieces with the given numbers.
Task = Callable[[range], Iterator[Part]]

# Enough that workers finish together though some probes are slow; few enough that inputs travel rarely.
_CHUNKS_PER_WORKER = 4
_ASSUMED_WORKERS = 8
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # New in Python 3.11.


def total(task: Task, count: int, name: str, options: Options) -> list[Any]:
    """The terms of `count` pieces, at least one, added up."""
    parts = task(range(count)) if options.executor is None else _spread(task, count, name, options.executor)
    return functools.reduce(_join, _with_bar(parts, count, name) if options.progress else parts).terms


def _join(first: Part, second: Part) -> Part:
    for index, term in enumerate(second.terms):
        first.terms[index] += term
    return Part(first.pieces + second.pieces, first.terms)


def _with_bar(parts: Iterator[Part], count: int, name: str) -> Iterator[Part]:
    from tqdm.auto import tqdm

    with tqdm(total=count, desc=name, leave=False) as bar:
        for part in parts:
            bar.update(part.pieces)
            yield part


def _spread(task: Task, count: int, name: str, executor: Executor) -> Generator[Part, None, None]:
    chunks = min(count, _CHUNKS_PER_WORKER * _workers(executor))
    parcel = _Parcel(name, task)
    # Dask takes equal arguments for the same work, and could answer from an earlier backward pass.
    pass_id = uuid.uuid4().hex
    with contextlib.ExitStack() as cleanup:
        futures = []
        for i in range(chunks):
            futures.append(
                executor.submit(_work, parcel, i * count // chunks, (i + 1) * count // chunks, pass_id)
            )
            cleanup.callback(futures[-1].cancel)
        # Wait in order, to raise the error that a serial run would. `as_completed` can miss a cancellation.
        for future in futures:
            result = future.result()
            if isinstance(result, _Failure):
                raise result.error
            yield result


def _workers(executor: Any) -> int:
    """The number of workers. `Executor` has no interface for it, and a wrong guess costs only speed."""
    for attribute in ("_max_workers", "num_workers"):  # The standard library and loky; mpi4py.
        if getattr(executor, attribute, None):
            return int(getattr(executor, attribute))
    threads = getattr(getattr(executor, "_client", None), "nthreads", dict)  # Dask.
    return sum(threads().values()) or _ASSUMED_WORKERS


def _work(parcel: _Parcel, start: int, stop: int, pass_id: str) -> Part | _Failure:
    try:
        return functools.reduce(_join, parcel.open()(range(start, stop)))
    except Exception as error:
        return _Failure(error)


class _Parcel:
    """A task that is pickled once for all its chunks, and only if it leaves the process.

    Trouble with pickling, at either end, comes back as the task's own error. An executor that meets it
    itself may break its pool, or hang.
    """

    def __init__(self, name: str, task: Task | None, packed: bytes | str | None = None) -> None:
        self._name, self._task, self._packed = name, task, packed

    def __reduce__(self) -> tuple[Any, ...]:
        if self._packed is None:
            try:
                self._packed = _dumps(self._task)
            except Exception as error:
                self._packed = f"{type(error).__name__}: {error}"
        return _Parcel, (self._name, None, self._packed)

    def open(self) -> Task:
        if self._task is not None:
            return self._task
        if not isinstance(self._packed, bytes):
            raise ContractError(
                f"{self._name}: executor= must send fwd and its keywords to other processes, but they do not "
                f"pickle ({self._packed}). Create such objects inside fwd, or use a ThreadPoolExecutor. "
                "Lambdas and closures need cloudpickle: pip install cloudpickle"
            )
        return pickle.loads(self._packed)


class WorkerTraceback(Exception):
    """The `__cause__` of an exception from another process, with the text of its traceback."""


class _Failure:
    """A worker returns this instead of raising: an exception that fails to unpickle would break the pool.

    A pickled copy holds the nearest exception that the other process can rebuild.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error, kind = self.error, type(self.error)
        # A group's constructor takes its members, each of which needs the same care.
        group = (error.message, list(map(_Failure, error.exceptions))) if isinstance(error, _GROUP) else None
        attributes = {name: _try_dumps(value) for name, value in vars(error).items()}
        whole, args = (b"", b"") if group else (_try_dumps(error), _try_dumps(error.args))
        builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        trace = "".join(traceback.format_exception(kind, error, error.__traceback__))
        pickled = whole, _try_dumps(kind), args
        return _rebuild, (pickled, attributes, group, builtin, kind.__name__, str(error), trace)


def _rebuild(
    pickled: tuple[bytes, bytes, bytes],
    attributes: dict[str, bytes],
    group: tuple[str, list[_Failure]] | None,
    builtin: Any,
    name: str,
    message: str,
    trace: str,
) -> _Failure:
    """Try the exception itself, then its class without what does not unpickle, then a built-in class."""
    whole, kind, args = pickled
    members = () if group is None else ([member.error for member in group[1]],)
    text = message if group is None else group[0]

    def without_init(args: tuple[Any, ...]) -> Exception:
        # The parameters of `__init__` and `__new__` need not match `args`.
        error = builtin.__new__(pickle.loads(kind), *args)
        error.args = args
        for key, value in attributes.items():
            with contextlib.suppress(Exception):
                vars(error)[key] = pickle.loads(value)
        return error

    attempts: list[tuple[Callable[[], Exception], Callable[[str], bool]]] = [
        (lambda: pickle.loads(whole), message.__eq__),
        (lambda: without_init(pickle.loads(args)), message.__eq__),
        (lambda: without_init((text, *members)), message.__eq__),
        (lambda: builtin(f"{name}: {text}", *members), lambda found: name in found),
    ]
    error: Exception = RuntimeError(f"{name}: {message}")
    for attempt, is_faithful in attempts:
        with contextlib.suppress(Exception):
            rebuilt = attempt()
            if is_faithful(str(rebuilt)):
                error = rebuilt
                break
    error.__cause__ = WorkerTraceback(f"\n{trace}")
    return _Failure(error)


def _try_dumps(value: Any) -> bytes:
    try:
        return _dumps(value)
    except Exception:
        return b""


def _dumps(value: Any) -> bytes:
    """Pickle with cloudpickle, which takes lambdas and local classes, if it is installed."""
    try:
        import cloudpickle
    except ImportError:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return cloudpickle.dumps(value)
