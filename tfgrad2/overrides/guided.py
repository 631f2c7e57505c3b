"""Guided backpropagation and deconvnet, as scopes."""

from __future__ import annotations

from typing import Any, Iterable

import tensorflow as tf

from tfgrad2._tf.autograph import unconverted
from tfgrad2.errors import ContractError
from tfgrad2.overrides._tf.state import ACTIVATIONS
from tfgrad2.overrides.overridden_op import OverriddenOp
from tfgrad2.overrides.report import RECTIFIERS
from tfgrad2.overrides.rules import RuleFunction, suggest
from tfgrad2.overrides.scope import Layers, Scope


def _guided(op: OverriddenOp, dy: Any) -> Any:
    return op.default_gradient(tf.nn.relu(dy))


def _deconvolved(op: OverriddenOp, dy: Any) -> Any:
    return tf.nn.relu(dy)


def _scope(rule: RuleFunction, ops: Iterable[str], within: Layers | None, strict: bool) -> Scope:
    chosen = [ops] if isinstance(ops, str) or not isinstance(ops, Iterable) else list(ops)
    known = [*RECTIFIERS, *ACTIVATIONS]
    for key in chosen or [""]:
        if key not in known:
            hint = suggest(key, known) if isinstance(key, str) else ""
            raise ContractError(f"ops= takes some of {', '.join(known)}, but got {ops!r}.{hint}")
    return Scope(dict.fromkeys(chosen, rule), strict=strict, within=within, rectifiers=True)


@unconverted
def guided_backprop(
    ops: Iterable[str] = ("Relu", "Relu6"), *, within: Layers | None = None, strict: bool = False
) -> Scope:
    """A scope in which activations pass back only positive gradients, times their own slope.

    >>> with tfgrad2.guided_backprop():
    ...     _, (dx,) = tfgrad2.testing.run(tf.nn.relu, [-1.0, 2.0, 3.0], dy=[1, -2, 3], mode="eager")
    >>> dx.tolist()
    [0.0, 0.0, 3.0]

    Args:
        ops: Some of `Relu`, `Relu6`, `LeakyRelu`, `Elu`, `Selu`, `gelu`, `silu` and `hard_silu`. Any other of
            these that runs gives an `OverrideWarning`.
        within: A Keras layer, a layer's name or class, or a list of these, to guide only those layers.
        strict: Raise `ContractError` on leaving the scope if it missed an activation, or if one of `ops`
            never ran. Of `Relu` and `Relu6`, one is enough.

    Returns:
        A scope, as from `override_gradients`. It has to enclose the forward pass.

    Raises:
        ContractError: `ops` holds another name.
    """
    return _scope(_guided, ops, within, strict)


@unconverted
def deconvnet(
    ops: Iterable[str] = ("Relu", "Relu6"), *, within: Layers | None = None, strict: bool = False
) -> Scope:
    """A scope in which activations pass back every positive gradient, whatever their input was.

    >>> with tfgrad2.deconvnet():
    ...     _, (dx,) = tfgrad2.testing.run(tf.nn.relu, [-1.0, 2.0, 3.0], dy=[1, -2, 3], mode="eager")
    >>> dx.tolist()
    [1.0, 0.0, 3.0]

    Args:
        ops: The activations to cover, as for `guided_backprop`.
        within: A Keras layer, a layer's name or class, or a list of these, to cover only those layers.
        strict: Raise `ContractError` for what the scope missed, as `guided_backprop` does.

    Returns:
        A scope, as from `override_gradients`. It has to enclose the forward pass.

    Raises:
        ContractError: `ops` holds another name.
    """
    return _scope(_deconvolved, ops, within, strict)
