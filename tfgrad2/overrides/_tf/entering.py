"""Enter and leave scopes, as `with` blocks and as decorators, however the code in them ends."""

from __future__ import annotations

import functools
import inspect
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any, Callable, Generator, Iterator, TypeVar, cast

from tfgrad2._base.scopes import innermost
from tfgrad2._base.user_functions import named_after
from tfgrad2._tf import patcher
from tfgrad2.errors import ContractError
from tfgrad2.overrides._tf import eager, patches
from tfgrad2.overrides._tf.state import Lifetime, Rules, current, current_task

F = TypeVar("F", bound=Callable[..., Any])

# Threads may share a list of callbacks: all of them on 2.0, and later those of a MirroredStrategy.
_listeners: dict[object, list[Any]] = {}


class Entry(Lifetime):
    """One use of a scope. `leave` is safe to repeat, and undoes an `enter` that was interrupted."""

    guard: Any = None

    def rules_inside(self, outer: Rules | None) -> Rules:
        raise NotImplementedError

    def finish(self) -> None:
        """Called once the code under the rules has ended without an exception."""

    def enter(self) -> None:
        self.outer, self.thread, self.task = current(), threading.get_ident(), current_task()
        rules, callbacks = self.rules_inside(self.outer), eager.callbacks()
        with patcher.lock:
            patches.COMMON.acquire(self)
            if rules.sees_activations:
                patches.FOR_ACTIVATIONS.acquire(self)
            if any(table.layer_keys for table in rules.tables):
                patches.FOR_LAYERS.acquire(self)
            _listeners[self] = callbacks
            if eager.after_op not in callbacks:
                callbacks.append(eager.after_op)
        self.is_open = True
        innermost.set(rules)

    def leave(self) -> None:
        self.is_open = False
        rules = innermost.get()
        if rules is not None and rules.lifetime is self:
            innermost.set(self.outer)
        with patcher.lock:
            callbacks = _listeners.get(self, [])
            is_shared = any(other is callbacks and key is not self for key, other in list(_listeners.items()))
            if eager.after_op in callbacks and not is_shared:
                callbacks.remove(eager.after_op)
            _listeners.pop(self, None)
            for hooks in patches.FOR_LAYERS, patches.FOR_ACTIVATIONS, patches.COMMON:
                hooks.release(self)

    def leave_with_inner(self) -> list[Entry]:
        """Leave the scopes that are open inside this one, then this one. Return them, outermost first."""
        chain: list[Any] = []
        rules = current()
        while rules is not None and rules.lifetime is not self:
            chain.append(rules.lifetime)
            rules = rules.lifetime.outer
        chain = [self] if rules is None else [*chain, self]
        for entry in chain:
            entry.leave()
        return chain[::-1]


class _Carried(Entry):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def rules_inside(self, outer: Rules | None) -> Rules:
        return Rules(self._rules.tables, self._rules.path, self._rules.notes, self._rules.stock, self)


def carry(rules: Rules, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under `rules`, for forward code that TensorFlow calls later or on another thread."""

    def carried(*args: Any, **kwargs: Any) -> Any:
        return Steps(_Carried(rules)).run(function, *args, **kwargs)

    return functools.update_wrapper(carried, function, ("__name__",), ())


class Steps:
    """Runs code under an entry a step at a time. Scopes that the code holds open pause along with it."""

    def __init__(self, entry: Entry | None) -> None:
        self.entry = entry
        self._paused = [entry]

    def finish(self) -> None:
        if self.entry is not None:
            self.entry.finish()

    def run(*args: Any, **kwargs: Any) -> Any:
        """`run(function, *args, **kwargs)`; the function may have keywords of any name."""
        self, function, *rest = args
        if self.entry is None:
            return function(*rest, **kwargs)
        try:
            try:
                for entry in self._paused:
                    entry.enter()
                return function(*rest, **kwargs)
            finally:
                self._paused = self.entry.leave_with_inner()
        except KeyboardInterrupt:  # It may have hit the line above.
            self.entry.leave_with_inner()
            raise

    def drive(self, iterator: Any) -> Generator[Any, Any, Any]:
        """Like `yield from iterator`, with the rules in force only while the iterator runs."""
        resume, value = iterator.send, None
        while True:
            try:
                item = self.run(resume, value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = iterator.send, (yield item)
            except GeneratorExit:
                self.run(iterator.close)
                raise
            except BaseException as error:
                resume, value = iterator.throw, error


class _Entered(threading.local):
    def __init__(self) -> None:
        self.latest_exit: Callable[[], Any] = lambda: None
        self.by_hand: list[tuple[Block, Entry | None]] = []


_entered = _Entered()


class _Exit:
    """The `__exit__` of a `Block`: a new callable for each `with` statement, which alone holds it.

    Ctrl-C can strike after `__enter__` has done its work, or before the first line of `__exit__`, where no
    `try` can catch it. The statement drops its callable even then, and that ends the entry.
    """

    def __get__(self, block: Block | None, owner: Any = None) -> Callable[..., None]:
        if block is None:
            return lambda block, *exception: _exit(block, [], *exception)
        bound = functools.partial(_exit, block, [])
        _entered.latest_exit = weakref.ref(bound)
        return bound


class Block:
    """A context manager for entries. It may be entered many times, nested, and from several threads."""

    def _entry(self) -> Entry | None:
        """A new entry, or None if there is nothing to put in force."""
        raise NotImplementedError

    def __enter__(self) -> None:
        bound = _entered.latest_exit()
        entry = self._entry()
        if bound is not None and bound.args[0] is self and not bound.args[1]:
            bound.args[1].append(entry)
            if entry is not None:
                entry.guard = weakref.ref(bound, lambda _: entry.leave())
        else:
            _entered.by_hand.append((self, entry))
        del bound  # A traceback would keep it alive.
        if entry is not None:
            try:
                entry.enter()
            except BaseException:
                entry.leave()
                raise

    if TYPE_CHECKING:

        def __exit__(self, *exception: object) -> None: ...

    else:
        __exit__ = _Exit()


def _exit(block: Block, slot: list[Entry | None], kind: Any = None, *rest: object) -> None:
    entry = slot[0] if slot else _entered_by_hand(block)
    if entry is None:
        return
    in_order = entry.holds_here()
    in_order &= len(entry.leave_with_inner()) == 1
    entry.guard = None
    if kind is None and not in_order:
        raise ContractError(
            "Scopes of override_gradients closed out of order, or in another thread or task. To use one in "
            "a generator, decorate the generator with it."
        )
    if kind is None:
        entry.finish()


def _entered_by_hand(block: Block) -> Entry | None:
    """Take the latest entry that no `with` statement holds, such as that of an `ExitStack`."""

    def entries(task: Any) -> Iterator[int]:
        for index, (entered, entry) in enumerate(_entered.by_hand):
            if entered is block and (task is None or entry is None or entry.task is task):
                yield index

    index = max(entries(current_task()), default=max(entries(None), default=None))
    if index is None:
        raise ContractError("This scope is not open in this thread.")
    return _entered.by_hand.pop(index)[1]


def decorated(scope: Block, function: F) -> F:
    """`function` in the scope. A generator or coroutine leaves the scope whenever it pauses."""
    if not callable(function):
        raise ContractError(f"A scope decorates a function, but got {function!r}.")

    # Not shielded from AutoGraph, which has to get through to `function`.
    def scoped(*args, **kwargs):  # type: ignore[no-untyped-def]
        with scope:
            return function(*args, **kwargs)

    for is_kind, wrap in (
        (inspect.isgeneratorfunction, _generator),
        (inspect.iscoroutinefunction, _coroutine),
        (inspect.isasyncgenfunction, _async_generator),
    ):
        if is_kind(function):
            return cast(F, named_after(function, wrap(scope, function)))
    named_after(function, scoped)
    if scoped.__name__ == "<lambda>":  # AutoGraph would look for a lambda in the lines above.
        scoped.__name__ = "scoped_lambda"
    return cast(F, scoped)


def _generator(scope: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    def scoped(*args: Any, **kwargs: Any) -> Any:
        steps = Steps(scope._entry())
        result = yield from steps.drive(function(*args, **kwargs))
        steps.finish()
        return result

    return scoped


@types.coroutine
def _in_steps(steps: Steps, awaitable: Any) -> Any:
    return (yield from steps.drive(awaitable.__await__()))


def _coroutine(scope: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    async def scoped(*args: Any, **kwargs: Any) -> Any:
        steps = Steps(scope._entry())
        result = await _in_steps(steps, function(*args, **kwargs))
        steps.finish()
        return result

    return scoped


def _async_generator(scope: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    async def scoped(*args: Any, **kwargs: Any) -> Any:
        steps, generator = Steps(scope._entry()), function(*args, **kwargs)
        request = generator.asend(None)
        while True:
            try:
                item = await _in_steps(steps, request)
            except StopAsyncIteration:
                break
            try:
                request = generator.asend((yield item))
            except GeneratorExit:
                await _in_steps(steps, generator.aclose())
                raise
            except BaseException as error:
                request = generator.athrow(error)
        steps.finish()

    return scoped
