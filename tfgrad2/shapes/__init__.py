"""Helpers for `with_gradient(shape=...)`, and `infer`, which shows what a declaration gives."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2.errors import ContractError
from tfgrad2.shapes import rules
from tfgrad2.shapes.dims import Spec

__all__ = ["broadcast", "infer", "like", "probe", "reduce", "unknown"]


def like(i: int) -> rules.ShapeRule:
    """The shape of positional argument `i`.

    >>> tfgrad2.shapes.infer(tfgrad2.shapes.like(1), (5,), (None, 2)).as_list()
    [None, 2]

    Args:
        i: The argument's position, which may count from the end. That argument must be one tensor.

    Returns:
        A value for `shape=`.

    Raises:
        ContractError: `i` is not an integer.
    """
    if not rules.is_integer(i):
        raise ContractError(f"like() takes the position of an argument, such as 0, but got {i!r}.")
    return rules.Like(i)


def broadcast() -> rules.ShapeRule:
    """The broadcast shape of all inputs. This is the default.

    >>> tfgrad2.shapes.infer(tfgrad2.shapes.broadcast(), (None, 1), (3,)).as_list()
    [None, 3]

    Returns:
        A value for `shape=`.
    """
    return rules.Broadcast()


def reduce(axis: int | Sequence[int] | None, keepdims: bool = False) -> rules.ShapeRule:
    """The broadcast shape of all inputs, reduced as by `np.sum(..., axis, keepdims=keepdims)`.

    >>> tfgrad2.shapes.infer(tfgrad2.shapes.reduce(-1), (None, 3)).as_list()
    [None]

    Args:
        axis: The axis or axes to remove, or None for all.
        keepdims: Whether those axes stay, with size 1.

    Returns:
        A value for `shape=`.

    Raises:
        ContractError: An axis is not an integer.
    """
    if axis is None:
        return rules.Reduce(None, keepdims)
    axes: tuple[Any, ...] = tuple(axis) if isinstance(axis, (tuple, list)) else (axis,)
    if not all(map(rules.is_integer, axes)):
        raise ContractError(f"reduce() takes an axis, a tuple of axes or None, but got {axis!r}.")
    return rules.Reduce(axes, keepdims)


def unknown() -> rules.ShapeRule:
    """Any shape, of any rank.

    >>> tfgrad2.shapes.infer(tfgrad2.shapes.unknown(), (3,)).rank is None
    True

    Returns:
        A value for `shape=`.
    """
    return rules.Literal(None)


def probe() -> rules.ShapeRule:
    """The shape that `fwd` gives on dummy inputs, which it is run on while a graph is built.

    Each unknown dimension is tried at two small sizes, and the output dimensions that change stay unknown.

    >>> pad = tfgrad2.with_gradient(
    ...     lambda x: np.append(x, 0.0), lambda op, dy: dy[:-1], shape=tfgrad2.shapes.probe()
    ... )
    >>> tf.function(pad).get_concrete_function(tf.TensorSpec([2])).output_shapes.as_list()
    [3]

    Returns:
        A value for `shape=`.
    """
    return rules.Probe()


def infer(shape: Any, *input_shapes: Any, **keywords: Any) -> Any:
    """The static result of a `shape=` declaration: a `TensorShape`, or a tuple or dict of them.

    >>> tfgrad2.shapes.infer("(m,k),(k,n)->(m,n)", (None, 2, 3), (3, 4)).as_list()
    [None, 2, 4]

    Args:
        shape: A value for `shape=`, other than `probe()`.
        *input_shapes: The shape of each positional argument, with None for what is unknown.
        **keywords: The op's keywords, for a function that takes them.

    Returns:
        The shapes that a graph would give the outputs.

    Raises:
        ContractError: The input shapes do not fit the declaration.
    """

    def static(spec: Spec) -> Any:
        if isinstance(spec, rules.Unprobed):
            raise ContractError("probe() runs an op's fwd, so infer() cannot answer for it. Trace the op.")
        return tf.TensorShape(spec.shape)

    inputs = tuple(map(rules.as_specs, input_shapes))
    return structure.map_leaves(
        static, structure.lists_as_tuples(rules.parse(shape).infer(inputs, keywords, ()))
    )
