"""The function under test, made ready to run many times: eagerly, or in the default graph.

A `Program` works on lists of arrays, and a `Subject` wraps it to work on real vectors. Unlike `run`, they use
the caller's own graph and variables, so the function may close over either.
"""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, Callable, Iterator, List, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._tf import tensors
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.gradients.numeric.layout import Array, Layout
from tfgrad2.routes import refusal
from tfgrad2.testing.modes import (
    as_tensors,
    differentiate,
    evaluate,
    is_differentiable,
    is_floating,
    value_of,
)

# From a flat list of tensors to a structure of them.
Function = Callable[[List[Any]], Any]


class Program(NamedTuple):
    """A function of a flat list of arrays.

    Attributes:
        values: The inputs as they were given.
        outputs: `outputs(values)` is the function's result, in its structure.
        gradients: `gradients(dys, other)`, with a `dy` per floating output, has an array or None per input.
            If `other` is not None, the function runs on those values between its forward and backward pass.
        tangents: `tangents(given)`, with one per floating input, has an array per floating output. It is None
            where the function or TensorFlow has no forward mode.
    """

    values: list[Array]
    outputs: Callable[[list[Array]], Any]
    gradients: Callable[[list[Array], list[Array] | None], list[Any]]
    tangents: Callable[[list[Array]], list[Array] | None]


def flat(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Function, list[Any], list[str]]:
    """`fn` as a function of the leaves of `inputs`, those leaves, and their names."""
    leaf = structure.is_input_leaf
    # A Keras 3 variable holds a TensorFlow one.
    leaves = [
        x.value if isinstance(getattr(x, "value", None), tf.Variable) else x
        for x in structure.flatten(inputs, leaf)
    ]
    names = list(structure.paths(inputs, "inputs", leaf))
    return (lambda xs: fn(*structure.unflatten(inputs, xs, leaf))), leaves, names


def dense_arrays(gradients: list[Any]) -> list[Array]:
    """Eager gradients, sparse or not, as arrays in the widest dtype."""
    return [np.asarray(tensors.widened(tf.convert_to_tensor(g)), np.complex128) for g in gradients]


def derivative(function: Function, count: int) -> Function:
    """From `count` inputs followed by the `dys`, to the gradients of the floating inputs."""

    def gradients(given: list[Any]) -> list[Any]:
        xs, dys = given[:count], given[count:]
        found = _backward(function, xs, lambda _: dys)[1]
        return [tf.zeros_like(x) if g is None else g for x, g in zip(xs, found) if is_differentiable(x)]

    return gradients


@contextlib.contextmanager
def prepared(function: Function, leaves: list[Any]) -> Iterator[Program]:
    """Variables among `leaves` are assigned each point, and get their own values back at the end."""
    with (_eager if tf.executing_eagerly() else _in_default_graph)(function, leaves) as program:
        yield program


@contextlib.contextmanager
def _eager(function: Function, leaves: list[Any]) -> Iterator[Program]:
    values = [value_of(leaf) for leaf in leaves]

    def load(point: list[Array]) -> list[Any]:
        for leaf, value in zip(leaves, point):
            if isinstance(leaf, tf.Variable):
                leaf.assign(value)
        return [x if isinstance(x, tf.Variable) else tf.constant(value) for x, value in zip(leaves, point)]

    def gradients(dys: list[Array], other: list[Array] | None) -> list[Any]:
        def after_forward(_: Any) -> list[Any]:
            if other is not None:
                function(load(other))
                load(values)
            return [tf.constant(dy) for dy in dys]

        return evaluate(_backward(function, load(values), after_forward)[1])

    def tangents(given: list[Array]) -> list[Array] | None:
        return evaluate(_forward(function, load(values), list(map(tf.constant, given))))

    try:
        yield Program(values, lambda point: evaluate(as_tensors(function(load(point)))), gradients, tangents)
    finally:
        load(values)


@contextlib.contextmanager
def _in_default_graph(function: Function, leaves: list[Any]) -> Iterator[Program]:
    v1 = tf.compat.v1
    if getattr(v1.get_default_graph(), "building_function", False):
        raise ContractError("A checker needs values, which a tf.function does not have. Call it outside.")
    variables = {i: x for i, x in enumerate(leaves) if isinstance(x, tf.Variable)}
    given = [variables[i] if i in variables else value_of(x) for i, x in enumerate(leaves)]
    holders = [v1.placeholder(tf.as_dtype(x.dtype).base_dtype, x.shape) for x in given]
    assignments = [variable.assign(holders[i]) for i, variable in variables.items()]
    seeds: list[Any] = []

    def make_seeds(ys: list[Any]) -> list[Any]:
        seeds.extend(v1.placeholder(y.dtype.base_dtype, y.shape) for y in ys)
        return seeds

    older = {id(variable) for variable in v1.global_variables() + v1.local_variables()}
    xs = [variables.get(i, x) for i, x in enumerate(holders)]
    ys, found = _backward(function, xs, make_seeds)
    with contextlib.ExitStack() as stack:
        session = v1.get_default_session()
        if session is None:
            session, older = stack.enter_context(v1.Session()), set()
        everything = v1.global_variables() + v1.local_variables()
        session.run([variable.initializer for variable in everything if id(variable) not in older])
        values = [np.asarray(session.run(x)) if i in variables else x for i, x in enumerate(given)]

        def fetch(tree: Any, point: list[Array], dys: list[Array]) -> Any:
            feed = dict([*zip(holders, point), *zip(seeds, dys)])
            session.run(assignments, feed)
            return evaluate(tree, session, feed)

        stack.callback(fetch, [], values, [])

        def gradients(dys: list[Array], other: list[Array] | None) -> list[Any]:
            if other is None:
                return fetch(found, values, dys)
            # The paused run may read a variable at any time, so variables keep their values.
            other = [values[i] if i in variables else x for i, x in enumerate(other)]
            fetch([], values, [])
            forward, backward = (
                [t for t in structure.flatten(tree) if t is not None] for tree in (ys, found)
            )
            backward = [tf.identity(t) for t in backward]  # A partial run fetches no tensor twice.
            forward = [tf.identity(t) for t in forward]
            paused = session.partial_run_setup(forward + backward, holders + seeds)
            session.partial_run(paused, forward, dict(zip(holders, values)))
            fetch(ys, other, [])
            arrays = session.partial_run(paused, backward, dict(zip(seeds, dys)))
            return structure.combine([g is not None for g in found], map(np.asarray, arrays))

        def tangents(given: list[Array]) -> list[Array] | None:
            built = _forward(function, xs, list(map(tf.constant, given)))
            try:
                return fetch(built, values, [])
            except tf.errors.FailedPreconditionError:  # fn has made new variables.
                return None
            except tf.errors.InvalidArgumentError as error:
                if error.op is not None and error.op.type == refusal.OP_TYPE:
                    return None
                raise

        yield Program(values, lambda x: fetch(ys, x, []), gradients, tangents)


def _backward(
    function: Function, xs: list[Any], dys: Callable[[list[Any]], list[Any]]
) -> tuple[Any, list[Any]]:
    """The outputs, and a gradient or None per input, for the cotangents `dys(floating outputs)`."""

    def cotangents(ys: Any) -> tuple[list[Any], list[Any]]:
        targets = list(filter(is_differentiable, structure.flatten(ys)))
        return targets, dys(targets)

    return differentiate(lambda: function(xs), xs, cotangents, taped=tf.executing_eagerly())


def _forward(function: Function, xs: list[Any], tangents: list[Any]) -> list[Any] | None:
    """The tangent of each floating output, for one per floating input; None without forward mode."""
    if not hasattr(getattr(tf, "autodiff", None), "ForwardAccumulator"):
        return None
    try:
        with tf.autodiff.ForwardAccumulator(list(filter(is_differentiable, xs)), tangents) as accumulator:
            ys = list(filter(is_differentiable, structure.flatten(as_tensors(function(xs)))))
        return [tensors.dense(accumulator.jvp(y), y) for y in ys]
    except UnsupportedError:
        return None
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(("tensorflow", "keras", "tf_keras")):
            return None  # Not all of TensorFlow's own ops have it.
        raise


class Subject:
    """A program's floating inputs and outputs.

    Attributes:
        x: The point, laid out by `inputs`.
        y: The outputs there, laid out by `outputs`.
        missing: The names of the inputs whose gradient is None.
        refusal: The last exception that the function raised away from `x`.
    """

    def __init__(self, program: Program, names: list[str], output_names: list[str] | None = None) -> None:
        self._program = program
        self._varies = [is_floating(x) for x in program.values]
        xs = self._floating_inputs(program.values)
        self.inputs = Layout(zip(self._floating_inputs(names), xs))
        self.x = self.inputs.pack(xs)
        result = program.outputs(program.values)
        named = zip(output_names or structure.paths(result, "outputs"), structure.flatten(result))
        ys = [(name, y) for name, y in named if is_floating(y)]
        self.outputs = Layout(ys)
        self.y = self.outputs.pack([y for _, y in ys])
        self.missing: set[str] = set()
        self.refusal: Exception | None = None
        for side, layout in (("input", self.inputs), ("output", self.outputs)):
            if not layout.size:
                raise ContractError(
                    f"check_gradient needs at least one floating or complex {side} element, but fn has none. "
                    "Write 2.0, not 2, and pass the inputs after fn."
                )

    def _floating_inputs(self, items: list[Any]) -> list[Any]:
        return structure.partition(items, self._varies)[0]

    def _values(self, point: Array) -> list[Array]:
        fixed = structure.partition(self._program.values, self._varies)[1]
        return structure.combine(self._varies, self.inputs.unpack(point), fixed)

    def value(self, point: Array) -> Array:
        """The outputs at `point`; NaN if a step has left the function's domain."""
        values = self._values(point)
        try:
            ys = [y for y in structure.flatten(self._program.outputs(values)) if is_floating(y)]
            return self.outputs.pack(ys)
        except Exception as error:
            self.refusal = error
            return np.full(self.outputs.size, np.nan)

    def round(self, dy: Array) -> Array:
        """`dy` as the outputs' dtypes hold it."""
        return self.outputs.pack(self.outputs.unpack(dy))

    def tangent(self, direction: Array) -> Array | None:
        """TensorFlow's forward-mode derivative at `x`, or None if there is none."""
        found = self._program.tangents(self.inputs.unpack(direction))
        return None if found is None else self.outputs.pack(found)

    def gradient(self, dy: Array, other: Array | None = None) -> Array:
        """TensorFlow's gradient at `x`, with zeros for None. The function runs at `other` in between."""
        between = None if other is None else self._values(other)
        found = self._floating_inputs(self._program.gradients(self.outputs.unpack(dy), between))
        for i, slot in enumerate(self.inputs.slots):
            if found[i] is None:
                self.missing.add(slot.name)
                found[i] = np.zeros(slot.shape)
            elif found[i].shape != slot.shape:
                hint = " It looks transposed." if found[i].shape == slot.shape[::-1] else ""
                raise AssertionError(
                    f"The gradient of {slot.name} has shape {found[i].shape}, not {slot.shape}.{hint}"
                )
            elif found[i].dtype.kind == "c" and slot.parts == 1:
                raise AssertionError(f"The gradient of {slot.name} is complex, but the input is real.")
        return self.inputs.pack(found)
