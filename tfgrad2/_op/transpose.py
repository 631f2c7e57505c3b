"""Transposing a gradient, which turns it into a Jacobian-vector product if it is linear in `dy`."""

from __future__ import annotations

import contextlib
from contextvars import ContextVar
from typing import Any, Callable, Iterator, List

import tensorflow as tf

from tfgrad2._tf.purpose import in_reverse_mode
from tfgrad2._tf.tensors import dense, widened

Linear = Callable[[List[Any]], List[Any]]

#: Rounding and iterative solvers stay far below this relative error, and a wrong transpose far above.
_TOLERANCE = 0.05

_observer: ContextVar[Callable[[Linear, list[Any]], None] | None] = ContextVar("observer", default=None)


@contextlib.contextmanager
def observed(observer: Callable[[Linear, list[Any]], None]) -> Iterator[None]:
    """Call `observer(gradient, dys)` for each gradient that eager code transposes, for a stricter test."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def of(
    gradient: Linear, like: list[Any], tangents: list[Any] | None, claimed: Linear | None = None
) -> tuple[list[Any], Any]:
    """The transpose of `gradient` applied to `tangents`; and 1.0 if that is not to be trusted, else 0.0.

    If G is linear and differentiable, with transpose T, then G(-u) is -G(u), and <u, T(v)> is <G(u), v>.

    Args:
        gradient: From seeds that are shaped as `like` to gradients.
        like: The outputs.
        tangents: One per gradient, or None to run only the test.
        claimed: A function to test in the place of T.
    """
    seeds = list(map(_probe, like))
    observer = _observer.get()
    if observer is not None and tf.executing_eagerly():
        observer(gradient, seeds)
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as inner:
        inner.watch(seeds)
        found = [tf.convert_to_tensor(g) for g in gradient(seeds)]

    def transposed(vectors: list[Any]) -> list[Any]:
        return list(map(dense, in_reverse_mode(inner.gradient, found, seeds, vectors), seeds))

    result = [] if tangents is None else transposed(tangents)
    values = [tf.stop_gradient(g) for g in found]
    noise = [_total(tf.ones_like(g)) * (1e-2 if g.dtype.size < 4 else 1e-10) + 1e-30 for g in values]
    norms = [_dot(g, g) for g in values]
    # Each input counts alike, however small its gradient. Half precision has no room for that.
    weights = [1.0 if g.dtype.size < 4 else 1 / (n + e) for g, n, e in zip(values, norms, noise)]
    back = (claimed or transposed)([g * tf.cast(w, g.dtype) for g, w in zip(values, weights)])
    terms = [tf.math.real(tf.math.conj(widened(u)) * widened(t)) for u, t in zip(seeds, back)]
    gap = sum(map(_total, terms)) - sum(w * n for w, n in zip(weights, norms))
    slack = sum(w * e if g.dtype.size < 4 else w * e * _TOLERANCE for g, w, e in zip(values, weights, noise))
    wrong = [tf.abs(gap) > _TOLERANCE * sum(_total(tf.abs(term)) for term in terms) + slack]
    for g, opposite, norm, floor in zip(values, gradient([-u for u in seeds]), norms, noise):
        rest = g + tf.convert_to_tensor(opposite)
        wrong.append(_dot(rest, rest) > _TOLERANCE**2 * norm + floor)
    return result, tf.cast(tf.reduce_any(wrong), tf.float32)


def _probe(like: Any) -> Any:
    """Uneven numbers from 0.5 to 1: the gradient of a softmax or a normalisation maps even ones to zero."""
    numbers = 0.75 + 0.25 * tf.cos(tf.cast(tf.range(tf.size(like)), tf.float32))
    probe = tf.cast(tf.reshape(numbers, tf.shape(like)), like.dtype)
    probe.set_shape(like.shape)
    return probe


def _dot(a: Any, b: Any) -> Any:
    return _total(tf.math.real(tf.math.conj(widened(a)) * widened(b)))


def _total(tensor: Any) -> Any:
    return tf.reduce_sum(tf.cast(tf.math.real(widened(tensor)), tf.float64))
