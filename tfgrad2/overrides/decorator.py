"""A scope as a decorator. A generator or coroutine leaves the scope whenever it pauses."""

from __future__ import annotations

import inspect
import types
from typing import Any, Callable, TypeVar, cast

from tfgrad2._base.user_functions import named_after
from tfgrad2.errors import ContractError
from tfgrad2.overrides._tf.entering import Block, Steps

F = TypeVar("F", bound=Callable[..., Any])


def decorated(scope: Block, function: F) -> F:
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
