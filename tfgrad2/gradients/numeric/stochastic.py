"""`spsa`: differences along random directions, at a cost that does not grow with the input."""

from __future__ import annotations

import contextlib
import functools
import threading
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import numpy as np

from tfgrad2._base import pickles
from tfgrad2.errors import ContractError
from tfgrad2.gradients.numeric import dispatch
from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.gradients.numeric.options import (
    Integer,
    NumericGradient,
    Options,
    Positions,
    Step,
    is_integer,
    parse,
)
from tfgrad2.gradients.numeric.problem import Problem, fit_small_inputs, with_output_precision
from tfgrad2.op import Op

# Shared by all streams, since a lock of its own would keep a gradient from pickling.
_lock = threading.Lock()
_holds: list[None] = []


def spsa(
    samples: Integer = 1,
    step: Step = None,
    *,
    seed: Integer | None = None,
    wrt: Positions = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    """A `grad` for `with_gradient` that moves all input elements at once, each up or down at random.

    This is simultaneous perturbation stochastic approximation. The result is noisy, and its mean is the
    gradient, up to the error of a central difference: it suits training, not a line search.

    >>> total = tfgrad2.with_gradient(np.sum, tfgrad2.spsa(samples=500, seed=0), shape=())
    >>> _, (dx,) = tfgrad2.testing.run(total, np.zeros(3), mode="graph")
    >>> dx.round().tolist()
    [1.0, 1.0, 1.0]

    Args:
        samples: How many directions to average, at two calls of `fwd` each.
        step: As for `finite_difference`, except that the default is not checked element by element.
        seed: Starts a stream of directions, which advances with each backward pass, and with each example
            under `in_axes`. A graph may reorder independent calls of one op, so give each its own `spsa`
            if a run must repeat exactly. Random by default.
        wrt: The positions of the arguments to differentiate; the others get zeros. All by default.
            Every element that moves adds noise to the gradient of the others.
        executor: A `concurrent.futures.Executor` for the samples. The result is the same to the last bit.
        progress: Show a progress bar during each backward pass. It needs `tqdm`.

    Returns:
        A `grad` to pass to `with_gradient`. It has no forward mode.

    Raises:
        ContractError: An option is not valid. In a backward pass: a probe gives a value that is not finite
            or has another shape.
        ImportError: `progress=True`, and `tqdm` is not installed.
    """
    if isinstance(samples, Op):
        raise ContractError(f"{samples.name}: spsa makes a gradient. Pass spsa(), with the parentheses.")
    options = parse("spsa", step, wrt, None, executor, progress)
    if not is_integer(samples) or samples < 1:
        raise ContractError(f"spsa: samples= must be a positive integer, but is {samples!r}.")
    if seed is not None and (not is_integer(seed) or seed < 0):
        raise ContractError(f"spsa: seed= must be None or an integer from 0 up, but is {seed!r}.")
    return _Spsa(options, int(samples), np.random.SeedSequence(seed).entropy)


@contextlib.contextmanager
def streams_held() -> Iterator[None]:
    """Make every `spsa` repeat its directions in this scope, on any thread, for comparisons."""
    _holds.append(None)
    try:
        yield
    finally:
        _holds.pop()


@dataclass(eq=False)
class _Spsa(NumericGradient):
    """Released pickles hold this class with these fields."""

    options: Options
    samples: int
    entropy: Any
    passes: int = 0

    def __call__(self, op: Op, *dys: Any) -> tuple[Any, ...]:
        with _lock:
            key = (self.entropy, self.passes)
            if not _holds:
                self.passes += 1
        # Unneeded inputs move too. Their noise is part of the result, which must not depend on the mode.
        problem = Problem(op, self.options, central=True)
        dy = problem.read_cotangent(dys)
        if not problem.inputs.size or not dy.any():
            return problem.gradients(np.zeros(problem.inputs.size))
        return problem.gradients(with_output_precision(problem, lambda: self._estimate(problem, dy, key)))

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.options
        call = "spsa", (self.samples, options.step), {"seed": self.entropy, "wrt": options.wrt}
        return pickles.call, call, {"passes": self.passes, "progress": options.progress}

    def _estimate(self, problem: Problem, dy: Array, key: tuple[int, int]) -> Array:
        fit_small_inputs(problem, dy)
        width = problem.bounds()[2]
        total = np.zeros(problem.inputs.size)
        task = functools.partial(_changes, problem, dy, key)
        (changes,) = dispatch.total(task, self.samples, problem.name, self.options)
        for sample, change in enumerate(changes):
            total += np.where(_rises(key, sample, total.size), change, -change)
        return total / (self.samples * width)


def _rises(key: tuple[int, int], sample: int, size: int) -> Array:
    """Which places move up first. Workers draw this for themselves, so that no direction travels."""
    entropy, backward_pass = key
    seed = np.random.SeedSequence(entropy, spawn_key=(backward_pass, sample))
    # The raw bits of a generator, unlike its distributions, stay the same as NumPy changes.
    words = np.random.PCG64(seed).random_raw(-(-size // 64))
    return np.unpackbits(words.astype("<u8").view(np.uint8))[:size].astype(bool)


def _changes(problem: Problem, dy: Array, key: tuple[int, int], samples: range) -> Iterator[dispatch.Part]:
    lower, upper, _ = problem.bounds()
    for sample in samples:
        rises = _rises(key, sample, problem.inputs.size)
        change = problem.probe(np.where(rises, upper, lower)) - problem.probe(np.where(rises, lower, upper))
        yield dispatch.Part(1, [[float((change * dy).sum())]])
