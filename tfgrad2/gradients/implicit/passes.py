"""The forward pass of `implicit`, which runs the solver and checks its result, and the backward pass."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from dataclasses import dataclass, field, replace
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._base.user_functions import is_tf_fn, named_after, tf_fn, unmarked
from tfgrad2._op import guard
from tfgrad2._tf import tape
from tfgrad2._tf.tensors import is_differentiable, is_eager
from tfgrad2.core import CustomOp
from tfgrad2.errors import ContractError
from tfgrad2.gradients.implicit.equation import (
    Equation,
    in_precision,
    leaves_like,
    running_eagerly,
    to_tensors,
    unpack,
    vjp,
)
from tfgrad2.gradients.implicit.linear_solve import LinearSolve, Problem
from tfgrad2.op import Op
from tfgrad2.shapes import rules


@dataclass
class _TapedCall:
    """An eager call under a tape.

    Attributes:
        watched: For each input tensor, whether a tape may watch it.
        leaks: The residuals that a tape has recorded, which shows that they use a tensor that is no input.
    """

    watched: list[bool]
    leaks: list[Any] = field(default_factory=list)


class _Running(threading.local):
    """What the parts of one thread's current call tell each other, past the ops between them."""

    taped: _TapedCall | None = None
    #: What `solve` has returned, before it was cast.
    returned: tuple[Any, Any] | None = None


class Passes:
    """The `fwd` and `grad` of one implicit op.

    Args:
        problem: The user's functions.
        declared: The op's `shape=`, `dtype=` and `compute_dtype=`.
        linear_solve: The op that the backward pass calls.
    """

    def __init__(self, problem: Problem, declared: dict[str, Any], linear_solve: LinearSolve) -> None:
        self._problem, self._linear_solve, self._running = problem, linear_solve, _Running()
        # This op checks and casts what solve returns, so that the residual can be checked on the result.
        run_solve = named_after(unmarked(problem.solve), functools.partial(self._run_solve))
        self._cast_solve = CustomOp(
            tf_fn(run_solve) if is_tf_fn(problem.solve) else run_solve,
            tf_fn(self.grad),
            {**declared, "name": problem.name, "stateful": False},
        )
        precision = rules.parse_dtypes(declared["compute_dtype"])
        self._precision = None if precision is None else tf.as_dtype(precision)
        # `op.outputs` looks the same for one array and for a tuple of one.
        self._is_tuple = isinstance(declared["dtype"], (tuple, list)) or (
            isinstance(declared["shape"], (tuple, list))
            and isinstance(rules.parse(declared["shape"]), rules.Several)
        )

    def call(self, op: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Call the op, and refuse the gradient for any watched tensor that the residual closes over."""
        taped = None
        if tf.executing_eagerly() and tape.could_possibly_record():
            taped = _TapedCall(list(map(_may_be_watched, structure.flatten(args, structure.is_input_leaf))))
        outer, self._running.taped = self._running.taped, taped
        try:
            outputs = op(*args, **keywords)
        finally:
            self._running.taped = outer
        if taped is None or not taped.leaks:
            return outputs
        name = self._problem.name
        error = ContractError(
            f"{name}: residual closes over a tensor that a tape watches, which would lose its gradient. "
            "Pass it as an input; or, if it is a constant, close over tf.stop_gradient of it."
        )
        return structure.unflatten(
            outputs, guard.refuse_terms(name, error, structure.flatten(outputs), taped.leaks)
        )

    def _run_solve(self, *inputs: Any, **keywords: Any) -> Any:
        problem = self._problem
        result = problem.solve(*inputs, **keywords)
        if problem.saves and not (isinstance(result, tuple) and len(result) == 2):
            raise ContractError(
                f"{problem.name}: with saves=True, solve must return the pair "
                f"({'(z, aux)' if problem.has_aux else 'z'}, saved), but it returned "
                f"{structure.describe(result)}."
            )
        self._running.returned = outputs, _ = result if problem.saves else (result, None)
        return outputs

    def _solved(self, inputs: Any, keywords: Any) -> tuple[Any, Any, Any]:
        """The outputs as the op declares them, the same as `solve` returned them, and what it saved."""
        try:
            outputs = self._cast_solve(*inputs, **keywords)
        except ContractError as error:
            if self._running.returned is None:
                raise
            hint = " With has_aux=True, declare aux too, as in shape=((n,), ()), dtype=(None, np.int32)."
            message = re.sub(r"\bfwd\b", "solve", str(error)) + (hint if self._problem.has_aux else "")
            raise ContractError(message) from None
        finally:
            returned, self._running.returned = self._running.returned, None
        assert returned is not None
        if self._problem.has_aux and not (isinstance(outputs, tuple) and len(outputs) > 1):
            raise ContractError(
                f"{self._problem.name}: with has_aux=True, solve must return a tuple (z, aux), but it "
                f"returned {structure.describe(outputs)}."
            )
        return (outputs, *returned)

    def fwd(self, *arrays: Any, **keywords: Any) -> Any:
        problem, taped = self._problem, self._running.taped
        # Under a tape the call is eager already, and a forward accumulator has to see the residual.
        with running_eagerly() if taped is None else contextlib.nullcontext():
            inputs = to_tensors(arrays)
            outputs, uncast, saved = self._solved(inputs, keywords)
            z, inputs = in_precision((self._without_aux(outputs), inputs), self._precision)
            if not all(map(is_differentiable, structure.flatten(z))):
                raise ContractError(
                    f"{problem.name}: z must be floating or complex. Pass dtype=; or, if solve also returns "
                    "a count or a flag, has_aux=True."
                )
            equation = problem.equation(inputs, keywords)
            if taped is None:
                r = problem.diagnosis.remember_for_graphs(equation, z, inputs)
            else:
                r = self._observe(taped, equation, z, inputs)
            if self._precision is not None:  # The outputs may have been rounded too coarsely to be a root.
                z, r = _as_tensors_like(z, self._without_aux(uncast)), None
            equation.check_root(r or equation.checked_call(z, inputs), z, inputs)
            outputs = structure.map_leaves(lambda y: y.numpy(), outputs)
        return (outputs, saved) if problem.saves else outputs

    def _observe(self, taped: _TapedCall, equation: Equation, z: Any, inputs: Any) -> list[Any]:
        """The residual of a call under a tape, after noting what its backward pass has to know."""
        needed = [is_differentiable(x) and seen for x, seen in zip(structure.flatten(inputs), taped.watched)]
        r, pull_back = equation.vjp(z, inputs, needed)
        taped.leaks += r if tape.RECORDING.api is None or tape.are_watched(r) else []
        self._problem.diagnosis.remember(z, inputs, r, pull_back)
        return r

    def _without_aux(self, outputs: Any) -> Any:
        """`z`, from something that is shaped like the outputs."""
        if not self._problem.has_aux:
            return outputs
        return outputs[0] if len(outputs) == 2 else outputs[:-1]

    def grad(self, op: Op, *dys: Any) -> Any:
        inputs, outputs = in_precision((op.inputs, op.outputs), self._precision)
        is_tuple = len(outputs) > 1 or self._is_tuple
        z, dz = (self._without_aux(values if is_tuple else values[0]) for values in (outputs, dys))
        equation = self._problem.equation(inputs, op.kwargs)
        needed = structure.flatten(op.needs_gradient)
        eager, sample = tf.executing_eagerly(), None
        r, pull_back = vjp(functools.partial(equation, z), inputs, needed, persistent=not eager)
        if eager:
            at_z, at_inputs, r = structure.map_leaves(tape.detached, (z, inputs, r))
            with running_eagerly():
                self._problem.diagnosis.warn_of_changed_state(equation, at_z, at_inputs, needed, r)
        else:
            sample = self._problem.diagnosis.sample_trace(r, pull_back, needed)
        u = self._linear_solve.adjoint(replace(op, inputs=inputs, outputs=outputs), dz, z, sample)
        return structure.unflatten(inputs, pull_back(unpack(-u, structure.flatten(z))))


def _may_be_watched(argument: Any) -> bool:
    if is_eager(argument):
        return tape.RECORDING.api is None or tape.are_watched([argument])
    return bool(getattr(argument, "trainable", False))


def _as_tensors_like(tensors: Any, arrays: Any) -> Any:
    pairs = zip(leaves_like(tensors, arrays), structure.flatten(tensors))
    cast = [tf.constant(np.asarray(array).astype(x.dtype.as_numpy_dtype)) for array, x in pairs]
    return structure.unflatten(tensors, cast)
