"""Gradients by name, for code that registers a name and opens a scope at every training step.

TensorFlow's registry refuses a second registration. So for each name it gets one forwarder, which calls the
name's latest function. A scope looks the function up when it opens, so a later registration does not change
the gradient of an op that has already run.
"""

from __future__ import annotations

import functools
import uuid
import weakref
from typing import Any, Callable, Mapping, TypeVar

import tensorflow as tf

from tfgrad2._tf import graph_state
from tfgrad2._tf.autograph import unconverted
from tfgrad2.errors import ContractError
from tfgrad2.overrides.hooks import op_tables
from tfgrad2.overrides.rules import AsRegistered, Forwarder, Rule, RuleFunction
from tfgrad2.overrides.scope import Scope

Gradient = RuleFunction
G = TypeVar("G", bound=Gradient)


class _RandomName(str):
    """A name that holds its function, so that both are freed with the last reference to the name."""

    gradient: Gradient

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> _RandomName:
        return self


_latest: dict[str, Gradient] = {}
_random: weakref.WeakValueDictionary[str, _RandomName] = weakref.WeakValueDictionary()


def registered_function(name: str) -> Gradient | None:
    owner = _random.get(name)
    return _latest.get(name) if owner is None else owner.gradient


def _register_forwarder(name: str) -> None:
    tf.RegisterGradient(name)(Forwarder(functools.partial(registered_function, name)))


def as_rule(function: Gradient) -> Rule:
    """A TF1 gradient function as a rule."""
    return Rule(AsRegistered(function), tolerant=True)


def require_gradient(function: Any, where: str) -> None:
    if not callable(function):
        raise ContractError(f"{where} takes a gradient function grad(op, *dys), but got {function!r}.")


@unconverted
def RegisterGradient(op_type: str) -> Callable[[G], G]:
    """`tf.RegisterGradient` for code that runs at every step: a name may be registered again.

    >>> for scale in (2.0, 3.0):
    ...     _ = tfgrad2.compat.RegisterGradient("Scaled")(lambda op, dy: scale * dy)
    >>> with tfgrad2.compat.gradient_override_map({"Round": "Scaled"}):
    ...     tfgrad2.testing.run(tf.round, 0.5, mode="eager")[1][0].item()
    3.0

    Args:
        op_type: The name for the gradient, as an override map will give it.

    Returns:
        A decorator that registers `grad(op, *dys)` and returns it. None registers "no gradient".

    Raises:
        ContractError: The name is that of an op which has a gradient.
    """
    if not isinstance(op_type, str):
        raise ContractError(f"RegisterGradient takes a name, such as 'GuidedRelu', but got {op_type!r}.")
    name = str(op_type)

    @unconverted
    def register(function: G) -> G:
        gradient = _gradient_or_none(function, "RegisterGradient(name)")
        try:
            _register_forwarder(name)
        except KeyError:  # TensorFlow's registry has the name: from an earlier call, or from stock code.
            if name not in _latest and op_tables.is_op_type(name):
                raise ContractError(
                    f"The op {name} has a gradient already. To replace it, use "
                    f"tfgrad2.compat.gradient_override_map({{{name!r}: function}})."
                ) from None
        _latest[name] = gradient
        return function

    return register


def _gradient_or_none(function: Gradient | None, where: str) -> Gradient:
    """The py_func idiom registers its default, `grad=None`, to mean no gradient."""
    if function is None:
        return lambda op, *dys: [None] * len(op.inputs)
    require_gradient(function, where)
    return function


@unconverted
def register_to_random_name(grad_f: Gradient) -> str:
    """Register a gradient under a new name, and return the name.

    The entry lasts as long as the returned string, or as the graph that was being built.

    >>> name = tfgrad2.compat.register_to_random_name(lambda op, dy: 2 * dy)
    >>> with tfgrad2.compat.gradient_override_map({"Round": name}):
    ...     tfgrad2.testing.run(tf.round, 0.5, mode="eager")[1][0].item()
    2.0

    Args:
        grad_f: TensorFlow code `grad_f(op, *dys)`, or None for no gradient.

    Returns:
        The name, to use in an override map.

    Raises:
        ContractError: `grad_f` is no function.
    """
    gradient = _gradient_or_none(grad_f, "register_to_random_name")
    label = getattr(grad_f, "__name__", "")
    text = f"{label if label.isidentifier() else 'gradient'}_{uuid.uuid4().hex}"
    name = _random[text] = _RandomName(text)
    name.gradient = gradient
    _register_forwarder(text)
    weakref.finalize(name, op_tables.unregister_gradient, text)
    if not tf.executing_eagerly():
        graph_state.keep_alive(name)
    return name


class _Map(Scope):
    """A scope that looks up its names each time that it opens."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        super().__init__(mapping, tolerant=True)

    def _bind(self, rule: Rule) -> Rule:
        if not isinstance(rule.rule, str):
            return as_rule(rule.rule)
        function = registered_function(rule.rule)
        if function is None:
            return super()._bind(rule)
        return Rule(AsRegistered(function), None if rule.rule in _random else rule.rule, tolerant=True)


@unconverted
def gradient_override_map(mapping: Mapping[str, Gradient | str | None]) -> Scope:
    """`Graph.gradient_override_map` for every mode: `override_gradients` with TF1's looser checks.

    Unknown op types are ignored, and a name need not be registered until the gradient is taken. A Keras model
    that is built or loaded in the scope keeps the rules.

    >>> with tfgrad2.compat.gradient_override_map({"Round": "Identity", "NoSuchOp": "Identity"}):
    ...     tfgrad2.testing.run(tf.round, 0.5, mode="eager")[1][0].item()
    1.0

    Args:
        mapping: For each op type, the name of a gradient or the function itself.

    Returns:
        A context manager. The rules apply to the forward ops that run in its block.
    """
    return _Map(mapping)
