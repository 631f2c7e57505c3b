"""`tf_fn`, the mark that tells TensorFlow code from NumPy code."""

from __future__ import annotations

from typing import Any, Callable

from tfgrad2.errors import ContractError
from tfgrad2.wrapper import Wrapper, portable


class TensorFlowCode(Wrapper):
    """A function that gets and returns tensors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> TensorFlowCode:
        bind = getattr(self._function, "__get__", None)
        return self if instance is None or bind is None else TensorFlowCode(bind(instance, owner))

    def __reduce__(self) -> Any:
        return TensorFlowCode, (portable(self._function),)


def tf_fn(f: Callable[..., Any]) -> TensorFlowCode:
    """Mark a `fwd`, `grad` or `jvp` as TensorFlow code, which gets and returns tensors.

    An op made of `tf_fn`s alone puts no Python in the graph, and a `tf_fn` gradient can be
    differentiated again.

    >>> rounded = tfgrad2.with_gradient(tfgrad2.tf_fn(tf.round), tfgrad2.tf_fn(lambda op, dy: dy))
    >>> rounded([0.4, 1.6]).numpy().tolist()
    [0.0, 2.0]
    """
    if not callable(f):
        raise ContractError(f"tf_fn takes a function, but got {f!r}. Write tf_fn(f), not tf_fn(f(x)).")
    return f if isinstance(f, TensorFlowCode) else TensorFlowCode(f)


def is_tf_fn(function: Any) -> bool:
    return isinstance(function, TensorFlowCode)


def unmarked(function: Callable[..., Any]) -> Callable[..., Any]:
    return function._function if isinstance(function, TensorFlowCode) else function
