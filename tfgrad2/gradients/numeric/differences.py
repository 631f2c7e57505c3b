"""`finite_difference`: choose how to probe, and turn the slopes into gradients, tangents or a Jacobian."""

from __future__ import annotations

import functools
import operator
import warnings
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, Callable

import numpy as np
from typing_extensions import Literal

from tfgrad2._base import pickles, structure
from tfgrad2.errors import ContractError, StepWarning
from tfgrad2.gradients.numeric import complex_step, jacobian
from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.gradients.numeric.moves import (
    Moves,
    Stacks,
    WholeInputs,
    check_elementwise_shapes,
    verified_rank,
    verify_elementwise,
)
from tfgrad2.gradients.numeric.options import NumericGradient, Options, Positions, Step, parse
from tfgrad2.gradients.numeric.problem import Problem, with_output_precision
from tfgrad2.op import Op

_REMEMBERED = 1024
# The rows of a Jacobian share it if it has at most this many entries, 64 MiB.
_SHARED_ENTRIES = 2**23


def finite_difference(
    step: Step = None,
    *,
    method: Literal["central", "forward", "complex"] = "central",
    wrt: Positions = None,
    elementwise: bool = False,
    vectorized: bool = False,
    probe_dtype: Any = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    """A `grad` for `with_gradient` that moves each input element in turn and reruns `fwd`.

    It also serves forward mode, and the rows of a `tape.jacobian` share its probes. An input that the tape
    does not watch costs no calls.

    >>> cube = tfgrad2.with_gradient(lambda x: x**3, tfgrad2.finite_difference())
    >>> _, (dx,) = tfgrad2.testing.run(cube, np.array([1.0, 2.0]), mode="graph")
    >>> dx.round(6).tolist()
    [3.0, 12.0]

    Args:
        step: How far a probe moves: a number, an array that broadcasts to each input, or a tuple with
            one of these (or None) per positional argument. It is used as it is. The default,
            `max(abs(x), 1)` times a root of the dtype's epsilon, is checked in a few more calls and
            shrunk where it is too long; a `StepWarning` says where no step can be trusted.
        method: "central" costs two calls per input element. "forward" costs one, is less accurate,
            and never probes below the input. "complex" costs one and is exact to rounding, for a real
            function that is analytic and accepts complex inputs.
        wrt: The positions of the arguments to differentiate; the others get zeros. All by default.
        elementwise: Each output element depends only on the matching element of each broadcast input,
            so that a whole input moves at once. The first backward pass verifies this.
        vectorized: `fwd` accepts one more leading dimension on all its inputs and keeps it on its outputs,
            so that probes go in stacks. The first backward pass verifies this.
        probe_dtype: The dtype in which probes pass floating inputs to `fwd`; their own by default.
            `np.float64` gives a float32 model an accurate gradient, if `fwd` computes in its input's dtype.
        executor: A `concurrent.futures.Executor` for the probes, which go in up to four chunks per worker,
            or 32 if its size is unknown. If `fwd` gives the same bits on every worker, so does the gradient.
            In forward mode the last bits may depend on the number of workers.
        progress: Show a progress bar during each backward pass. It needs `tqdm`.

    Returns:
        A `grad` to pass to `with_gradient`.

    Raises:
        ContractError: An option is not valid. In a backward pass: a probe gives a value that is not finite
            or has another shape, or `fwd` is not what `elementwise=`, `vectorized=` or `method=` says.
        ImportError: `progress=True`, and `tqdm` is not installed.
    """
    if method not in ("central", "forward", "complex"):
        raise ContractError(
            f"finite_difference: method= must be 'central', 'forward' or 'complex', but is {method!r}."
        )
    options = parse("finite_difference", step, wrt, probe_dtype, executor, progress)
    if method == "complex" and options.probe_dtype is not None and options.probe_dtype != np.float64:
        raise ContractError("finite_difference: method='complex' probes in complex128. Drop probe_dtype=.")
    return _FiniteDifference(options, method, elementwise, vectorized)


@dataclass(eq=False)
class _FiniteDifference(NumericGradient):
    options: Options
    method: str
    elementwise: bool
    vectorized: bool
    #: The cases whose claim holds, each with the rank to which a stack's inputs are padded.
    verified: dict[Any, int] = field(default_factory=dict, repr=False)

    def __call__(self, op: Op, *dys: Any) -> tuple[Any, ...]:
        return self._gradients(None, op, *dys)

    def for_rows(self) -> Callable[..., Any]:
        return functools.partial(self._gradients, {})

    def jvp(self, op: Op, *tangents: Any) -> tuple[Any, ...]:
        problem = self._problem(op, structure.map_leaves(lambda t: t is not None and bool(t.any()), tangents))
        tangent = problem.read_tangent(tangents)
        if not problem.outputs.size or not tangent.any():
            return structure.map_leaves(lambda _: None, op.outputs)
        use = functools.partial(jacobian.push_forward, tangent)
        return problem.tangents(op, self._estimate(op, self._moves(problem, tangent != 0), use, True))

    def _gradients(self, shared: dict[Any, Any] | None, op: Op, *dys: Any) -> tuple[Any, ...]:
        """For the rows of one Jacobian, `shared` keeps its blocks, keyed by the outputs checked so far."""
        problem = self._problem(op, op.needs_gradient)
        dy, size = problem.read_cotangent(dys), problem.inputs.size
        if not size or not dy.any():
            return problem.gradients(np.zeros(size))
        moves = self._moves(problem, np.ones(size, bool))
        use = functools.partial(jacobian.pull_back, dy, size)
        if shared is None or (not self.elementwise and size * dy.size > _SHARED_ENTRIES):
            return problem.gradients(self._estimate(op, moves, use, dy != 0))
        used = tuple(problem.used) if problem.adjustable().any() else ()
        if used not in shared:
            shared.clear()
            blocks = self._estimate(op, moves, jacobian.keep, True)
            shared[used] = blocks if self.elementwise else [tuple(map(np.concatenate, zip(*blocks)))]
        return problem.gradients(_total(use, shared[used]))

    def _problem(self, op: Op, needed: Any) -> Problem:
        if self.method != "complex":
            return Problem(op, self.options, self.method == "central", needed)
        # This is the problem of the real steps that verify the complex ones.
        options = replace(self.options, step=None, probe_dtype=np.dtype(np.float64))
        problem = Problem(op, options, central=True, needed=needed)
        complex_step.check_real(problem)
        return problem

    def _moves(self, problem: Problem, active: Array) -> Moves:
        if self.elementwise:
            check_elementwise_shapes(problem)
        return (WholeInputs if self.elementwise else Stacks if self.vectorized else Moves)(problem, active)

    def _estimate(self, op: Op, moves: Moves, use: jacobian.Use, wanted: Array) -> Any:
        """The total of `use` over the Jacobian's blocks. Slopes of `wanted` outputs may cause a warning."""
        total, complaint = with_output_precision(moves.problem, lambda: self._sweep(op, moves, use, wanted))
        if complaint is not None:
            warnings.warn(f"{op.name}: {complaint}", StepWarning, stacklevel=2)
        return total

    def _sweep(self, op: Op, moves: Moves, use: jacobian.Use, wanted: Array) -> jacobian.Result:
        problem, case = moves.problem, _case(op, moves.problem)
        rank = self.verified.get(case)
        verify = (self.elementwise or self.vectorized) and rank is None
        if problem.adjustable().any():
            value = problem.probe(problem.x.copy())
        else:
            value = problem.value(op) if verify or not problem.central else None
        if isinstance(moves, Stacks):
            problem.padded_rank = verified_rank(problem, value) if rank is None else rank
        keeps = verify and self.elementwise  # The verification needs the blocks themselves.
        sweep = jacobian.Sweep(
            moves, value, jacobian.keep if keeps else use, wanted, not self.options.progress
        )
        if self.method == "complex":
            steps = self.options.steps(op)
            result = complex_step.estimate(sweep, self.options, [steps[i] for i in problem.positions])
        else:
            result = jacobian.estimate(sweep, self.options)
        if keeps:
            verify_elementwise(problem, value, result.total)
            result = result._replace(total=_total(use, result.total))
        if verify:
            if len(self.verified) >= _REMEMBERED:
                self.verified.clear()
            self.verified[case] = problem.padded_rank
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.options
        keywords = {"method": self.method, "elementwise": self.elementwise, "vectorized": self.vectorized}
        keywords.update(wrt=options.wrt, probe_dtype=options.probe_dtype)
        return pickles.call, ("finite_difference", (options.step,), keywords), {"progress": options.progress}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "central" in state:  # Older pickles have this in the place of `method`.
            state.update(method="central" if state.pop("central") else "forward", verified={})
        super().__setstate__(state)


def _total(use: jacobian.Use, blocks: list[tuple[Array, Array]]) -> Any:
    return functools.reduce(operator.iadd, (use(*block) for block in blocks))


def _case(op: Op, problem: Problem) -> tuple[Any, ...]:
    """The key under which a claim counts as verified: the function, its switches and its inputs."""
    code = getattr(getattr(op.forward, "function", None), "__code__", None)
    switches = [item for item in op.kwargs.items() if isinstance(item[1], (str, int))]
    shapes = [x.shape for x in structure.flatten(op.inputs)]
    return (op.name, id(code), *switches, *shapes, *(slot.name for slot in problem.inputs.slots))
