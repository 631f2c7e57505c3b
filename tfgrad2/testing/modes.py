"""Run a function and take its gradient in one named mode."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from typing_extensions import Literal

from tfgrad2._base import structure
from tfgrad2._tf import tensors
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.gradients.numeric.layout import epsilon

Mode = Literal["eager", "tape_in_function", "tape_over_function", "graph"]
MODES: tuple[Mode, ...] = ("eager", "tape_in_function", "tape_over_function", "graph")


class Observation(NamedTuple):
    """What one mode gave. Static shapes are listed leaf by leaf, with None for a missing gradient."""

    outputs: Any
    gradients: tuple[Any, ...]
    output_shapes: list[Any]
    gradient_shapes: list[Any]


def run(fn: Callable[..., Any], *inputs: Any, mode: Mode, dy: Any = None) -> tuple[Any, tuple[Any, ...]]:
    """Call `fn(*inputs)` in one mode, and return `(outputs, gradients)` as NumPy.

    >>> y, (dx,) = tfgrad2.testing.run(tf.square, [1.0, 2.0], mode="graph")
    >>> y.tolist(), dx.tolist()
    ([1.0, 4.0], [2.0, 4.0])

    Args:
        fn: A function of tensors. Every mode runs the same code: AutoGraph does not rewrite it.
        *inputs: Arrays, numbers, eager tensors or variables, or structures of them. `fn` gets each as a
            tensor of the mode, and a variable as a new variable with the same value.
        mode: One of `MODES`.
        dy: The cotangents, in the structure of the outputs. Ones by default; None leaves an output out.

    Returns:
        The outputs in the structure that `fn` gave them, and a tuple with one gradient per input in
        that input's structure. A gradient is dense, or None where TensorFlow gives none.

    Raises:
        ContractError: An input, `mode` or `dy` is not valid.
        UnsupportedError: The mode needs eager execution, which is off.
    """
    return observe(fn, inputs, mode, dy)[:2]


def available_modes() -> tuple[str, ...]:
    """The modes that this process can run: tapes need eager execution."""
    with tf.init_scope():
        return MODES if tf.executing_eagerly() else ("graph",)


def observe(
    fn: Callable[..., Any], inputs: tuple[Any, ...], mode: str, dy: Any = None, watch: Sequence[Any] = ()
) -> Observation:
    """`run`, with static shapes. The gradients of the variables in `watch` follow those of the inputs."""
    if mode not in MODES:
        raise ContractError(f"mode={mode!r} is not a mode. Choose one of {', '.join(MODES)}.")
    if mode not in available_modes():
        raise UnsupportedError(
            f"Mode {mode!r} needs eager execution. "
            "Call tf.compat.v1.enable_eager_execution() at start-up, or use mode='graph'."
        )
    leaves = structure.flatten(inputs, structure.is_input_leaf)
    shapes: dict[str, list[Any]] = {}

    def call(xs: list[Any]) -> Any:
        ys = fn(*structure.unflatten(inputs, xs, structure.is_input_leaf))
        ys = as_tensors(ys)
        shapes["outputs"] = _static_shapes(ys)
        return ys

    def both(forward: Callable[[list[Any]], Any], xs: list[Any]) -> tuple[Any, list[Any]]:
        ys, gradients = differentiate(
            lambda: forward(xs), [*xs, *watch], lambda ys: _cotangents(ys, dy), taped=mode != "graph"
        )
        shapes["gradients"] = _static_shapes(gradients)
        return ys, gradients

    if mode == "graph":
        ys, gradients = _in_session(lambda xs: both(call, xs), leaves)
    else:
        xs = [(tf.Variable if isinstance(x, tf.Variable) else tf.constant)(value_of(x)) for x in leaves]
        if mode == "eager":
            result = both(call, xs)
        elif mode == "tape_in_function":
            result = _traced(lambda xs: both(call, xs))(xs)
        else:
            result = both(_traced(call), xs)
        ys, gradients = evaluate(result)
    gradients = structure.unflatten((*inputs, *watch), gradients, structure.is_input_leaf)
    return Observation(ys, gradients, shapes["outputs"], shapes["gradients"])


def differentiate(
    forward: Callable[[], Any], xs: list[Any], cotangents: Callable[[Any], Any], taped: bool
) -> tuple[Any, list[Any]]:
    """The outputs of `forward()`, and a gradient or None for each of `xs`, by a tape or by `tf.gradients`.

    `cotangents(outputs)` returns the outputs to differentiate, and a `dy` for each.
    """
    mask = list(map(is_differentiable, xs))
    sources = structure.partition(xs, mask)[0]
    tape = tf.GradientTape()
    with tape if taped else contextlib.nullcontext():
        if taped:
            tape.watch(sources)
        ys = as_tensors(forward())
    targets, seeds = cotangents(ys)
    if not targets or not sources:
        return ys, [None] * len(xs)
    found = (tape.gradient if taped else tf.gradients)(targets, sources, seeds)
    return ys, as_tensors(structure.combine(mask, found))


def evaluate(tree: Any, session: Any = None, feed: Any = None) -> Any:
    """The arrays of a structure of eager tensors, or of graph tensors in a session. None stays None."""
    leaves = structure.flatten(tree)
    mask = [leaf is not None for leaf in leaves]
    tensors = structure.partition(leaves, mask)[0]
    values = [t.numpy() for t in tensors] if session is None else session.run(tensors, feed)
    return structure.unflatten(tree, structure.combine(mask, map(_array, values)))


def _traced(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`tf.function`, with variables captured as they are in users' code, not passed as arguments."""

    def call(xs: list[Any]) -> Any:
        variables = {i: x for i, x in enumerate(xs) if isinstance(x, tf.Variable)}

        def body(tensors: list[Any]) -> Any:
            return function([variables.get(i, t) for i, t in enumerate(tensors)])

        return tf.function(body, autograph=False)([None if i in variables else x for i, x in enumerate(xs)])

    return call


def _in_session(build: Callable[[list[Any]], Any], leaves: list[Any]) -> Any:
    v1 = tf.compat.v1
    values = [value_of(leaf) for leaf in leaves]
    with tf.Graph().as_default():
        xs, feed = [], {}
        for leaf, value in zip(leaves, values):
            if isinstance(leaf, tf.Variable):
                xs.append(v1.Variable(value, use_resource=True))
            else:  # Fed, so that constant folding cannot stand in for the run.
                xs.append(v1.placeholder(tf.as_dtype(value.dtype), value.shape))
                feed[xs[-1]] = value
        result = build(xs)
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            return evaluate(result, session, feed)


def value_of(leaf: Any) -> Any:
    """An input as an array."""
    if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
        raise ContractError(f"An input is a {type(leaf).__name__}. Pass its values, and rebuild it in fn.")
    if hasattr(leaf, "numpy"):
        return _array(leaf.numpy())
    if tf.is_tensor(leaf):
        raise ContractError("An input is a graph tensor, which has no value. Pass an array or a number.")
    value = np.asarray(leaf)
    if value.dtype == object and not all(isinstance(item, (str, bytes)) for item in value.flat):
        raise ContractError(
            f"An input must be an array, a number or a tensor, but one is a {type(leaf).__name__}. "
            "Bind other arguments with a lambda."
        )
    if value.dtype.kind in "SU":
        return value.astype(object)
    if isinstance(leaf, (np.ndarray, np.generic)):
        return value
    # Python numbers get the dtypes that TensorFlow gives them.
    return value.astype({"f": np.float32, "i": np.int32}.get(value.dtype.kind, value.dtype))


def _array(value: Any) -> Any:
    return np.array(value, dtype=object if isinstance(value, bytes) else None)


def as_tensors(tree: Any) -> Any:
    return structure.map_leaves(lambda value: None if value is None else tf.convert_to_tensor(value), tree)


def is_differentiable(tensor: Any) -> bool:
    return tensor is not None and tensors.is_differentiable(tensor)


def is_floating(array: Any) -> bool:
    return array is not None and bool(epsilon(array.dtype))


def _static_shapes(tree: Any) -> list[Any]:
    return [None if t is None else t.shape for t in structure.flatten(tree)]


def _cotangents(ys: Any, dy: Any) -> tuple[list[Any], list[Any]]:
    if dy is None:
        pairs = [(y, tf.ones_like(y)) for y in structure.flatten(ys) if is_differentiable(y)]
    else:
        pairs = [(y, _seed(y, d)) for y, d in _pair(ys, dy) if is_differentiable(y) and d is not None]
    return [y for y, _ in pairs], [seed for _, seed in pairs]


def _pair(ys: Any, dy: Any) -> list[tuple[Any, Any]]:
    if dy is None or structure.is_leaf(ys):
        return [(ys, dy)] if dy is not None else []
    if structure.is_leaf(dy) or set(structure.keys(dy)) != set(structure.keys(ys)):
        raise ContractError(
            f"dy= must have the structure of the outputs, {structure.describe(ys)}, "
            f"but has {structure.describe(dy)}."
        )
    return [pair for key in structure.keys(ys) for pair in _pair(ys[key], dy[key])]


def _seed(y: Any, dy: Any) -> Any:
    value = np.asarray(dy.numpy() if hasattr(dy, "numpy") else dy).astype(y.dtype.as_numpy_dtype)
    if value.ndim == 0:
        return tf.fill(tf.shape(y), tf.constant(value))
    if not y.shape.is_compatible_with(value.shape):
        raise ContractError(f"dy= has shape {value.shape} for an output of shape {y.shape}.")
    return tf.constant(value)
