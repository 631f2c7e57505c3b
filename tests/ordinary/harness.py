"""Run a program for a few training steps, and fail on a wrong number, a warning or an extra trace."""

import contextlib
import logging
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf

from tests.support import assert_close

STEPS = 3
X = np.array([1.0, 2.0])

_FOLDER = str(Path(__file__).parent)
_DEPRECATIONS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)


def check(program, x, *, mode, gradient, value=None, rtol=1e-6, atol=0.0, traces_itself=False):
    """Run `program(x)` and the gradient of its sum `STEPS` times, with one function or graph for all steps.

    Args:
        program: A function from one tensor to one tensor.
        x: The input of every step.
        mode: The `mode` fixture, or "eager" for a program that only makes sense there.
        gradient: The right gradient, or a function from the step's index to it.
        value: Likewise the right output, if it is to be compared.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        traces_itself: Whether the program has a `tf.function` of its own, which the first eager step traces.
    """
    must_stay_eager = mode == "eager" and not traces_itself
    with _no_warning():
        step = _prepare(program, np.asarray(x), mode)
        with _no_tracing_of_the_program() if must_stay_eager else contextlib.nullcontext():
            found = [step()]
        with _no_new_graph():
            found += [step() for _ in range(STEPS - 1)]
    for index, results in enumerate(found):
        for actual, expected in zip(results, (value, gradient)):
            if expected is not None:
                assert_close(actual, expected(index) if callable(expected) else expected, rtol, atol)


def slope(function):
    """The gradient of `function`'s sum as a program, so that `check` takes a second derivative."""
    return lambda x: _taped(function, x)[1]


def _taped(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return y, tape.gradient(y, x)


def _traced(function):
    return tf.function(lambda x: function(x), autograph=False)


def _prepare(program, x, mode):
    """A function that runs one step, and returns the output and the gradient as arrays."""
    if mode == "graph":
        v1 = tf.compat.v1
        fed, session = v1.placeholder(x.dtype, x.shape), v1.get_default_session()
        y = program(fed)
        fetches = [y, tf.convert_to_tensor(tf.gradients(y, fed)[0])]
        session.run(v1.global_variables_initializer())
        return lambda: session.run(fetches, {fed: x})
    forward = _traced(program) if mode == "tape_over_function" else program

    def both(x):
        return _taped(forward, x)

    step = _traced(both) if mode == "tape_in_function" else both
    return lambda: [np.array(tf.convert_to_tensor(result)) for result in step(tf.constant(x))]


@contextlib.contextmanager
def _no_warning():
    """Neither from `warnings` nor in TensorFlow's log. Other libraries' deprecations do not count."""
    logged = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: logged.append(record.getMessage())
    tf.get_logger().addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    finally:
        tf.get_logger().removeHandler(handler)
    found = [str(w.message) for w in caught if not issubclass(w.category, (*_DEPRECATIONS, ResourceWarning))]
    # TensorFlow's note on retracing counts across tests, by code object. `_no_new_graph` is exact.
    found += [message for message in logged if "deprecated" not in message and "retracing" not in message]
    assert not found, f"the program got warnings: {found}"


@contextlib.contextmanager
def _no_new_graph():
    with mock.patch.object(tf.Graph, "__init__", autospec=True, side_effect=tf.Graph.__init__) as made:
        yield
    assert not made.call_count, f"steps after the first traced {made.call_count} graphs"


@contextlib.contextmanager
def _no_tracing_of_the_program():
    """A first step may build graphs, as an extra does to prove itself, but none from this folder's code."""
    traced, previous = set(), sys.getprofile()

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(_FOLDER) and not tf.executing_eagerly():
            traced.add(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(previous)
    assert not traced, f"an eager step traced {sorted(traced)}"
