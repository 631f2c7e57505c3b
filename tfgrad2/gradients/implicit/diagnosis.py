"""Warnings for a residual whose derivative is not that of the equation that `solve` has solved.

Each rests on two pieces of evidence, since right residuals (with kinks, or with forcing that changes over
time) show either one alone. Neither changes a number, and an exception on the way counts as no evidence.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import warnings
import zlib
from typing import Any, Callable, Hashable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._tf import graph_state, walks
from tfgrad2._tf.tensors import is_differentiable
from tfgrad2.gradients.implicit.equation import (
    USE_TENSORFLOW,
    Equation,
    PullBack,
    UntraceableResidual,
    fixed_vector,
    largest,
    pack,
    packed,
    rounding_of,
    traced_fixed_vector,
    unpack,
)
from tfgrad2.gradients.numeric.layout import Array

#: How many forward calls an op remembers. A backward pass starts with the latest.
_REMEMBERED = 1024
#: How many elements of each tensor identify a call.
_KEY_ELEMENTS = 4096
#: The relative steps of the differences, as powers of the machine epsilon: 6e-6 first in float64.
_STEP_POWERS = (1 / 3, 1 / 4, 1 / 7, 1 / 2)


class _Snapshot(NamedTuple):
    """The residual's magnitudes at one point, and two numbers of the fixed product for each tensor."""

    sizes: Array
    products: dict[int, Array]


class _Observed(NamedTuple):
    """The same in a backward pass. The product is computed only if the residual is no longer zero."""

    sizes: Array
    product: Callable[[], dict[int, Array]]


class Diagnosis:
    """What one op has seen of its residual. It gives each warning once.

    The methods take eager tensors. `needed` has a bool for each tensor of `inputs`.
    """

    def __init__(self) -> None:
        self._snapshots: collections.OrderedDict[Hashable, _Snapshot] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._searched: set[int] = set()
        #: The inputs for which a graph has a gradient.
        self._traced: frozenset[int] = frozenset()
        self._warned_of_numpy = self._warned_of_state = False

    def remember(self, z: Any, inputs: Any, r: list[Any], pull_back: PullBack) -> None:
        """In a forward pass, take a snapshot from the results of `Equation.vjp`."""
        if self._warned_of_state:
            return
        with contextlib.suppress(Exception):
            key, snapshot = _key(z, inputs), _Snapshot(largest(r), _summaries(_fixed_product(r, pull_back)))
            with self._lock:
                self._snapshots[key] = snapshot
                self._snapshots.move_to_end(key)
                if len(self._snapshots) > _REMEMBERED:
                    self._snapshots.popitem(last=False)

    def remember_for_graphs(self, equation: Equation, z: Any, inputs: Any) -> list[Any] | None:
        """The same for a call under no tape, once a graph has the op's gradient. Returns the residual."""
        if not self._traced or self._warned_of_state:
            return None
        leaves = structure.flatten(inputs)
        needed = [place in self._traced and is_differentiable(x) for place, x in enumerate(leaves)]
        r, pull_back = equation.vjp(z, inputs, needed)
        self.remember(z, inputs, r, pull_back)
        return r

    def sample_trace(self, r: list[Any], pull_back: PullBack, needed: Sequence[bool]) -> tuple[Any, ...]:
        """In a graph, the packed residual, and then its fixed product for each needed input.

        A trace keeps the Python values of its time, so it may no longer be the equation that `solve` solves.
        """
        self._traced |= {place for place, wanted in enumerate(needed) if wanted}
        whole = pack(r)
        products = pull_back(unpack(traced_fixed_vector(tf.size(whole)), r))
        return tuple(map(tf.stop_gradient, [whole, *(pack([g]) for g in products if g is not None)]))

    def warn_of_changed_state(
        self, equation: Equation, z: Any, inputs: Any, needed: Sequence[bool], r: list[Any]
    ) -> None:
        """In an eager backward pass, compare the residual `r` and its Jacobians with the snapshot."""
        now = _Observed(largest(r), lambda: _fixed_product(*equation.vjp(z, inputs, needed)))
        self._compare(equation, z, inputs, r, now)

    def warn_of_changed_trace(
        self, equation: Equation, z: Any, inputs: Any, needed: Sequence[bool], sample: Sequence[Array]
    ) -> None:
        """The same in a graph, where the Jacobian for `z` is eager, and those for the inputs are traced."""
        if self._warned_of_state:
            return
        r, (traced, *products) = equation(z, inputs), sample
        places = [len(r) + place for place, wanted in enumerate(needed) if wanted]
        now = _Observed(largest(unpack(tf.constant(traced), r)), lambda: dict(zip(places, products)))
        self._compare(equation, z, inputs, r, now)
        self.warn_of_changed_state(equation, z, inputs, [False] * len(needed), r)

    def _compare(self, equation: Equation, z: Any, inputs: Any, r: list[Any], now: _Observed) -> None:
        before = None if self._warned_of_state else self._snapshots.get(_key(z, inputs))
        if before is not None and _has_changed(before, now, equation, z, inputs, r):
            self._warned_of_state = True
            warnings.warn(
                f"{equation.name}: residual has changed since the forward pass, or since it was traced: it "
                "is no longer zero at z, and its Jacobians differ, so the gradient is wrong. It reads a "
                "value that has moved on, such as a time step in an attribute or a loop variable. Pass that "
                "value to the op as an argument or a keyword; under fit(), as a tf.Variable argument.",
                stacklevel=1,
            )

    def warn_of_numpy_term(self, equation: Equation, z: Any, inputs: Any, needed: Sequence[bool]) -> None:
        """Look at `z` and at each input once, in the first backward pass that needs it."""
        count = len(structure.flatten(z))
        places = {place for place, wanted in enumerate([True] * count + list(needed)) if wanted}
        if self._warned_of_numpy or places <= self._searched:
            return
        self._searched |= places
        message = numpy_term(equation, z, inputs, needed)
        if message is not None:
            self._warned_of_numpy = True
            warnings.warn(message, stacklevel=1)


def numpy_term(equation: Equation, z: Any, inputs: Any, needed: Sequence[bool]) -> str | None:
    """The message for a residual that takes `z` or a needed input through NumPy, or None."""
    places: list[int] = []
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        suspects = _unlike_differences(equation, z, inputs, needed)
        places = _untraceable(equation, z, inputs, suspects) if suspects else []
    if not places:
        return None
    labels = [*structure.paths(z, "z"), *structure.paths(inputs, "inputs")]
    return (
        f"{equation.name}: residual takes {' and '.join(labels[place] for place in places)} through NumPy or "
        f"a callback, so the gradient lacks that term. {USE_TENSORFLOW}"
    )


def _key(z: Any, inputs: Any) -> Hashable:
    numeric = [x for x in structure.flatten((z, inputs)) if x.dtype != tf.string]
    return tuple(zlib.crc32(np.asarray(x.numpy()).flat[:_KEY_ELEMENTS].tobytes()) for x in numeric)


def _fixed_product(r: list[Any], pull_back: PullBack) -> dict[int, Array]:
    """The residual's packed vjp with `fixed_vector`, by position in the flat `(z, inputs)`."""
    gradients = pull_back(unpack(tf.constant(fixed_vector(packed(r).size)), r))
    return {place: packed([g]) for place, g in enumerate(gradients) if g is not None}


def _summaries(gradients: dict[int, Array]) -> dict[int, Array]:
    return {
        place: np.array([np.abs(g).sum(), np.sum(g * fixed_vector(g.size, 1))])
        for place, g in gradients.items()
    }


def _has_changed(
    before: _Snapshot, now: _Observed, equation: Equation, z: Any, inputs: Any, r: list[Any]
) -> bool:
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        if (now.sizes <= before.sizes).all() or equation.excess(now.sizes, r, z, inputs) is None:
            return False
        products = _summaries(now.product())
        pairs = [(products[place], then) for place, then in before.products.items() if place in products]
        return any(np.abs(a - b).max() > rounding_of(z) ** 0.5 * b[0] for a, b in pairs)
    return False


def _unlike_differences(equation: Equation, z: Any, inputs: Any, needed: Sequence[bool]) -> list[int]:
    """The positions of the tensors whose derivative disagrees with central differences at every step."""
    leaves = structure.flatten((z, inputs))
    gradients = _fixed_product(*equation.vjp(z, inputs, needed))
    values = {place: packed([leaves[place]]) for place in gradients}
    weights = fixed_vector(packed(structure.flatten(z)).size)
    # The terms of a residual cancel, so its rounding goes by their size and not by its own.
    terms = sum(np.abs(gradients[place] * values[place]).sum() for place in gradients)

    def moved(place: int, shift: Array) -> tuple[Array, Array]:
        """The tensor at `place` after a shift and rounding, and the residual there, both packed."""
        (x,) = unpack(tf.constant(values[place] + shift), [leaves[place]])
        point = structure.unflatten((z, inputs), [*leaves[:place], x, *leaves[place + 1 :]])
        return packed([x]), packed(equation(*point))

    def disagrees(place: int, power: float) -> bool:
        rounding, sizes = rounding_of((z, leaves[place])), np.abs(values[place])
        sizes = np.where(sizes > 0, sizes, sizes.max(initial=0.0) or 1.0)
        shift = rounding**power * sizes * fixed_vector(sizes.size, 1)
        (x_after, r_after), (x_before, r_before) = moved(place, shift), moved(place, -shift)
        observed = weights * (r_after - r_before)
        gap = abs(observed.sum() - gradients[place] @ (x_after - x_before))
        return bool(gap > 4 * rounding**0.5 * np.linalg.norm(observed) + rounding * terms)  # False for NaN.

    return [place for place in gradients if all(disagrees(place, power) for power in _STEP_POWERS)]


def _untraceable(equation: Equation, z: Any, inputs: Any, suspects: list[int]) -> list[int]:
    """All suspects if the residual cannot be traced, else those that enter a callback with no gradient."""

    def build() -> list[int]:
        holders = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in structure.flatten((z, inputs))]
        is_older = walks.mark()
        try:
            r = equation(*structure.unflatten((z, inputs), holders))
        except UntraceableResidual:
            return suspects
        lost = walks.behind_bare_callbacks(r, holders, is_older)
        return [place for place in suspects if any(holders[place] is x for x in lost)]

    return graph_state.trace(build)[0]
