"""Reach: how many distinct ops a rule ran for, in each kind of backward pass.

Two passes are of one kind if the same lines of the program took them, and the rule ran for equally many ops.
What the same lines build in one graph is one pass, so that towers with a gradient each add up.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import weakref
from typing import Any, Callable, Collection, Hashable, Iterator, Sequence

import tensorflow as tf

from tfgrad2._base.frames import module_of
from tfgrad2._tf import graph_state, stock
from tfgrad2._tf.tensors import is_eager

#: `count(owner, index)` notes that the gradient of input `index` ran for one op, under the rule `owner`.
Count = Callable[[Hashable, int], None]


class _Pass:
    """One eager `tape.gradient`, or what `tf.gradients` or `tape.gradient` built in a graph at one place."""

    def __init__(self, place: Hashable) -> None:
        self.place = place
        self._runs: dict[tuple[Hashable, object], collections.Counter[int]] = {}

    def add(self, op: object, owner: Hashable, index: int) -> None:
        self._runs.setdefault((owner, op), collections.Counter())[index] += 1

    def summary(self, each_op_once: bool) -> tuple[Hashable, frozenset[tuple[Hashable, int]]]:
        """Its place, and the number of ops for each owner."""
        counts: collections.Counter[Hashable] = collections.Counter()
        for (owner, _), runs in list(self._runs.items()):
            counts[owner] += 1 if each_op_once else max(runs.values(), default=0)
        return self.place, frozenset(counts.items())


class Reach:
    """Counts ops by their *owner*, which is any key for the rule that ran for them."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._built: list[_Pass] = []
        self._by_graph: weakref.WeakKeyDictionary[Any, dict[Hashable, _Pass]] = weakref.WeakKeyDictionary()
        self._running: list[_Pass] = []
        self._finished: set[tuple[Hashable, frozenset[tuple[Hashable, int]]]] = set()
        self._uncounted: set[Hashable] = set()

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        frames = (frame for frame in stock.stack() if not stock.is_library(module_of(frame)))
        place = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        graph, this = None if tf.executing_eagerly() else graph_state.current(), _Pass(place)
        if graph is None:
            self._running.append(this)
        else:
            this = self._by_graph.setdefault(graph, {}).setdefault(place, this)
            self._built += [] if this in self._built else [this]
        self._thread.current = this, graph
        try:
            yield
        finally:
            self._thread.current = None, None
            if graph is None:
                self._running.remove(this)
                self._finished.add(this.summary(each_op_once=False))

    def counter(self, outputs: Sequence[Any]) -> Count:
        """For the op whose gradient is being computed or built. Call the result whenever that runs."""
        op: object = object()
        this, graph = getattr(self._thread, "current", (None, None))
        if this is not None and graph is _graph_around_bodies(graph):
            names = [
                y.name for y in outputs if isinstance(y, tf.Tensor) and not is_eager(y) and y.graph is graph
            ]
            op = tuple(names) or op  # Two gradients of one op in a graph count once.
            return lambda owner, index: this.add(op, owner, index)

        # All calls of a tf.function share one backward graph, so only its runs tell how many there were.
        # The runs of a loop body do not, since it has to count once.
        is_in_loop = any("While" in type(graph).__name__ for graph in _enclosing_graphs())

        def count(owner: Hashable, index: int) -> None:
            running = list(self._running)
            if len(running) == 1 and not is_in_loop:
                running[0].add(op, owner, index)
            else:
                self.cannot_count(owner)

        return count

    def cannot_count(self, owner: Hashable) -> None:
        self._uncounted.add(owner)

    def of(self, owners: Collection[Hashable]) -> list[int] | None:
        """The ops of these owners together, for each kind of pass, largest first. None if that is unknown."""
        if not self._uncounted.isdisjoint(owners):
            return None
        passes = [*self._finished, *(built.summary(each_op_once=True) for built in self._built)]
        kinds = {(place, sum(n for owner, n in counts if owner in owners)) for place, counts in passes}
        return sorted((count for _, count in kinds if count), reverse=True) or None


def _graph_around_bodies(outermost: Any) -> Any:
    """The current graph, or that whose cond or while_loop it is part of. None in eager code."""
    return next((g for g in _enclosing_graphs() if g is outermost or not graph_state.is_body(g)), None)


def _enclosing_graphs() -> Iterator[Any]:
    return graph_state.enclosing(None if tf.executing_eagerly() else graph_state.current())


def is_lower(found: Sequence[int], recorded: Sequence[int]) -> bool:
    return any(new < old for new, old in itertools.zip_longest(found, recorded, fillvalue=0))
