"""Put rules in force on this thread."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

from tfgrad2._tf.hooks import eager, patches
from tfgrad2._tf.hooks.state import Rules, thread
from tfgrad2.errors import ContractError

# Threads may share a list of callbacks: all of them on 2.0, and later those of a MirroredStrategy.
_listeners: dict[object, list[Any]] = {}


@contextlib.contextmanager
def in_force(rules: Rules) -> Iterator[None]:
    outer, holder, callbacks = thread.rules, object(), eager.callbacks()
    try:
        with patches.lock:
            patches.acquire(holder)
            _listeners[holder] = callbacks
            if eager.after_op not in callbacks:
                callbacks.append(eager.after_op)
        thread.rules = rules
        yield
        if thread.rules is not rules:
            outer = None  # It may be closed already, and must not come back.
            raise ContractError(
                "Scopes of override_gradients closed out of order. Do not yield or await inside one."
            )
    finally:
        thread.rules = outer
        with patches.lock:
            _listeners.pop(holder, None)
            if eager.after_op in callbacks and not any(other is callbacks for other in _listeners.values()):
                callbacks.remove(eager.after_op)
            patches.release(holder)


def carry(rules: Rules, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under `rules`, for forward code that TensorFlow calls later or on another thread."""

    def carried(*args: Any, **kwargs: Any) -> Any:
        with in_force(rules):
            return function(*args, **kwargs)

    return functools.update_wrapper(carried, function, ("__name__",), ())
