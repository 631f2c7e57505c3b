"""See a program's backward passes: count them, stop it after some, and find the stock overrides in them."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable

import tensorflow as tf

from tfgrad2._base.frames import module_of
from tfgrad2._tf import patcher, stock
from tfgrad2.cli.proving._tf import taps
from tfgrad2.cli.proving.reach import Reach

Function = Callable[..., Any]

_TRIALS = ("tfgrad2._tf.extras", "tfgrad2.overrides.self_check")


class Stop(SystemExit):
    """The program has taken its steps. As a `SystemExit`, it passes `except Exception` and ends threads."""


class Passes:
    """Counts the outermost calls of `tape.gradient` and `tf.gradients`.

    With a `limit`, one in a graph counts each time that it runs, and `Stop` is raised in place of the next
    eager pass, or of the next run of a graph.
    """

    def __init__(
        self, limit: int | None, graph_taps: taps.Taps, reach: Reach, undo: contextlib.ExitStack
    ) -> None:
        self.any_taken = self.stopped = False
        self._limit, self._taps, self._reach = limit, graph_taps, reach
        self._counted: list[bool] = []  # For each pass, whether a graph ran it. Threads may append at once.
        self._thread = threading.local()
        places = [
            (patcher.private("eager.imperative_grad"), "imperative_grad", self._pass),
            (patcher.private("ops.gradients_util"), "_GradientsHelper", self._pass),
        ]
        if limit is not None:
            session = patcher.private("client.session:BaseSession")
            places += [
                (session, "_call_tf_sessionrun", self._run),
                (patcher.private("client.session:BaseSession._Callable"), "__call__", self._run),
                (patcher.private("eager.execute"), "execute", self._run),
            ]
        for owner, name, handler in places:
            undo.enter_context(patcher.replaced(owner, name, functools.partial(self._outermost, handler)))

    def needs(self, tensor: Any) -> bool:
        """False if this is `tf.gradients` in a TF1 graph, and none of its sources leads to the tensor."""
        sources = getattr(self._thread, "sources", None)
        if not sources or not isinstance(tensor, tf.Tensor) or tensor.graph.building_function:
            return True
        return not sources.isdisjoint(taps.ancestors([tensor.op], set()))

    def _outermost(self, handler: Function, function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_inside", False):
                return function(*args, **kwargs)
            self._thread.is_inside = True
            try:
                return handler(function, args, kwargs)
            finally:
                self._thread.is_inside = False

        return call

    def _pass(self, function: Function, args: Any, kwargs: Any) -> Any:
        # With a src_graph, this builds a function's backward graph, which is part of a later pass.
        if kwargs.get("src_graph") is not None or is_a_trial():
            return function(*args, **kwargs)
        self.any_taken = True
        is_step = self._limit is not None and not threading.current_thread().daemon
        if is_step and tf.executing_eagerly():
            self._stop_if_done()
            self._counted.append(False)
        self._thread.sources = _source_ops(args[1]) if function.__name__ == "_GradientsHelper" else None
        try:
            with self._reach.backward_pass():
                gradients = function(*args, **kwargs)
        finally:
            self._thread.sources = None
        if not is_step or tf.executing_eagerly() or not self._taps.are_possible():
            return gradients
        return self._taps.put(lambda: self._counted.append(True), [], gradients)

    def _run(self, function: Function, args: Any, kwargs: Any) -> Any:
        # Callbacks and input queues run on daemon threads, and have to finish the last step.
        if self._counted and self._counted[-1] and not threading.current_thread().daemon:
            self._stop_if_done()
        return function(*args, **kwargs)

    def _stop_if_done(self) -> None:
        if self._limit is not None and len(self._counted) >= self._limit:
            self.stopped = True
            raise Stop


def _source_ops(xs: Any) -> set[Any] | None:
    """The ops of the `xs` of a `tf.gradients` in a TF1 graph. None elsewhere, or if one has no op."""
    if tf.executing_eagerly() or tf.compat.v1.get_default_graph().building_function:
        return None
    ops = {getattr(x, "op", None) for x in tf.nest.flatten(xs)}
    return ops if all(isinstance(op, tf.Operation) for op in ops) else None


def is_a_trial() -> bool:
    """Whether this pass is none of the program's, but one with which tfgrad2 checks itself at first use."""
    return any(module_of(frame) in _TRIALS for frame in stock.stack())


def stock_overrides_seen(wrap: Callable[[Any, str, Function | None], Function | None]) -> Any:
    """A context in which a graph op that names another gradient gets `wrap(op, that name, its function)`."""

    def replacement(lookup: Function) -> Function:
        def get_gradient_function(op: Any) -> Any:
            function = lookup(op)
            try:
                name = tf.compat.as_str(op.get_attr("_gradient_op_type"))
            except ValueError:
                return function
            return function if name == op.type or not op.inputs else wrap(op, name, function)

        return get_gradient_function

    return patcher.replaced(patcher.private("framework.ops"), "get_gradient_function", replacement)
