"""Users' functions: the `tf_fn` mark, and wrappers that take a function's name and still let it pickle."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import Any, Callable, Mapping, TypeVar

import numpy as np

from tfgrad2._base import pickles
from tfgrad2.errors import ContractError

F = TypeVar("F", bound=Callable[..., Any])

#: From Python 3.14, reading a signature evaluates its annotations, which may name what is not imported.
_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    import annotationlib

    _UNEVALUATED["annotation_format"] = annotationlib.Format.FORWARDREF


def named_after(function: Callable[..., Any], wrapper: F) -> F:
    """Give `wrapper` the name, docstring and signature of `function`.

    Unlike `functools.wraps`, this sets no `__wrapped__`: a `tf.function` that gets such an argument swaps in
    what it wraps.
    """
    functools.update_wrapper(wrapper, function, updated=())
    del vars(wrapper)["__wrapped__"]
    vars(wrapper)["__signature__"] = signature_of(function) or inspect.signature(lambda *args, **kwargs: None)
    return wrapper


class Wrapper:
    """A callable object that stands in for a function."""

    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        named_after(function, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Wrapper:
        return self  # As for any function.

    @property
    def _undecorated(self) -> Callable[..., Any]:
        """A copy of the function, named so that pickle finds it here although a decorator took its name."""
        if "_copy" not in vars(self):
            f: Any = self._function
            copy = types.FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, f.__closure__)
            vars(named_after(f, copy)).update(vars(f))
            copy.__kwdefaults__ = f.__kwdefaults__
            copy.__qualname__ = f"{f.__qualname__}._undecorated"
            vars(self).setdefault("_copy", copy)
        return vars(self)["_copy"]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name where another process can import it, else by the subclass's `__reduce__`."""
        # Before protocol 4, which cloudpickle always has, `_undecorated` is found by way of this object.
        if _found_under_name(self) is self and (self.__module__ != "__main__" or protocol < 4):
            return vars(self)["__qualname__"]
        return self.__reduce__()


class TensorFlowCode(Wrapper):
    """A function that gets and returns tensors."""

    def __get__(self, instance: Any, owner: Any = None) -> TensorFlowCode:
        bind = getattr(self._function, "__get__", None)
        return self if instance is None or bind is None else TensorFlowCode(bind(instance, owner))

    def __reduce__(self) -> Any:
        return pickles.call, ("tf_fn", (portable(self._function),), {})


def tf_fn(f: F) -> F:
    """Mark a `fwd`, `grad` or `jvp` as TensorFlow code, which gets and returns tensors.

    An op made of `tf_fn`s alone puts no Python in the graph, and a `tf_fn` gradient can be
    differentiated again.

    >>> rounded = tfgrad2.with_gradient(tfgrad2.tf_fn(tf.round), tfgrad2.tf_fn(lambda op, dy: dy))
    >>> rounded([0.4, 1.6]).numpy().tolist()
    [0.0, 2.0]

    Args:
        f: The function. AutoGraph does not rewrite it, so use `tf.cond` and `tf.while_loop` for control flow.

    Returns:
        A callable that does what `f` does, and carries the mark.

    Raises:
        ContractError: `f` is not callable.
    """
    if not callable(f):
        raise ContractError(f"tf_fn takes a function, but got {f!r}. Write tf_fn(f), not tf_fn(f(x)).")
    return f if isinstance(f, TensorFlowCode) else TensorFlowCode(f)  # type: ignore[return-value]


def is_tf_fn(function: Any) -> bool:
    return isinstance(function, TensorFlowCode)


def unmarked(function: Callable[..., Any]) -> Callable[..., Any]:
    return function._function if isinstance(function, TensorFlowCode) else function


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """None where Python cannot tell. So too for ufuncs, which have one on some NumPy versions only."""
    try:
        return None if isinstance(function, np.ufunc) else inspect.signature(function, **_UNEVALUATED)
    except (TypeError, ValueError):
        return None


def accepted_by(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that `function` has a parameter for. A solver's tolerance need not be among them."""
    signature = signature_of(function) if keywords else None
    parameters: Mapping[str, inspect.Parameter] = {} if signature is None else signature.parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in keywords.items() if takes_all or key in parameters}


def defaults(signature: inspect.Signature | None, positional: int) -> dict[str, Any]:
    """The defaults that stay in force after `positional` arguments."""
    if signature is None:
        return {}
    return {
        p.name: p.default
        for index, p in enumerate(signature.parameters.values())
        if p.default is not p.empty and (index >= positional or p.kind is p.KEYWORD_ONLY)
    }


def portable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` in a form that both pickle and cloudpickle accept, even where a `Wrapper` has its name."""
    holder = _found_under_name(function) if isinstance(function, types.FunctionType) else None
    return holder._undecorated if isinstance(holder, Wrapper) and holder._function is function else function


def _found_under_name(function: Any) -> Any:
    found: Any = sys.modules.get(function.__module__)
    for part in getattr(function, "__qualname__", "<none>").split("."):
        found = getattr(found, part, None)
    return found
