"""Random programs of ops and scopes, against the same programs in native ops.

Each op's gradient is wrong on purpose, so that a dropped one shows. Its native twin has the same value, and
that wrong gradient as its true one, to every order.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tfgrad2
from tests.contract.ops import gradient_of
from tests.support import TF, assert_close
from tfgrad2 import tf_fn, with_gradient
from tfgrad2.testing import MODES, run

pytestmark = pytest.mark.load

X = np.array([[0.3, -0.7], [0.9, 0.4]])


def twin(value, surrogate):
    """The numbers of `value`, with the derivatives of `surrogate`."""
    return lambda x: tf.stop_gradient(value(x) - surrogate(x)) + surrogate(x)


def thrice_cos(op, dy):
    return 3 * tf.cos(op.inputs[0]) * dy


def by_a_tape(op, dy):
    with tf.GradientTape() as tape:
        tape.watch(op.inputs[0])
        y = 3 * tf.sin(op.inputs[0])
    return tape.gradient(y, op.inputs[0], dy)


def in_numpy(op, seed):
    return 3 * np.cos(op.inputs[0]) * seed


def in_a_scope(x):
    with tfgrad2.override_gradients({"Atan": thrice_cos}):
        return tf.atan(x)


def only_if_needed(op, dy):
    """Half of the slope for each input, and no gradient where `needs_gradient` says that none is wanted."""
    cos = tf.cos if tf.is_tensor(dy) else np.cos
    return [1.5 * cos(x) * dy if needed else None for x, needed in zip(op.inputs, op.needs_gradient)]


def with_a_constant(op):
    """The op's three inputs are `x`, a constant and `x` again."""
    return lambda x: op(x, tf.constant(X), tf.identity(x))


def first_sinh(x, *_):
    return np.sinh(x)


wrong_sinh = twin(tf.sinh, lambda x: 3 * tf.sin(x))
saving = with_gradient(lambda x: (np.sinh(x), 3 * np.cos(x)), lambda op, dy: op.saved * dy, saves=True)
#: Ours, its twin, and the derivatives that it has.
LEAVES = {
    "numpy": (with_gradient(np.sinh, in_numpy, jvp=in_numpy), wrong_sinh, "first jacobian forward"),
    "saves": (saving, wrong_sinh, "first jacobian"),
    "mixed": (with_gradient(np.sinh, tf_fn(thrice_cos)), wrong_sinh, "first jacobian second forward hvp"),
    "taped": (
        with_gradient(tf_fn(tf.sinh), tf_fn(by_a_tape)),
        wrong_sinh,
        "first jacobian second forward hvp",
    ),
    "needs": (with_a_constant(with_gradient(first_sinh, only_if_needed)), wrong_sinh, "first jacobian"),
    "needs_tf": (
        with_a_constant(with_gradient(first_sinh, tf_fn(only_if_needed))),
        wrong_sinh,
        "first jacobian second forward hvp",
    ),
    "in_axes": (with_gradient(np.sinh, in_numpy, in_axes=0), wrong_sinh, "first jacobian"),
    "reversal": (
        tfgrad2.reverse_gradient,
        twin(tf.identity, tf.negative),
        "first jacobian second forward hvp",
    ),
    "scope": (in_a_scope, twin(tf.atan, lambda x: 3 * tf.sin(x)), "first jacobian second"),
}
#: Ways to build a function from one or two others.
CONSTRUCTS = {
    "chain": lambda f, g: lambda x: f(0.5 * g(x)),
    "product": lambda f, g: lambda x: f(x) * g(x),
    "cond": lambda f, g: lambda x: tf.cond(tf.reduce_sum(x) > 0.1, lambda: f(x), lambda: g(x)),
    "loop": lambda f, _: (
        lambda x: tf.while_loop(
            lambda i, y: i < 2, lambda i, y: (i + 1, tf.reshape(0.5 * f(y), x.shape)), (0, x)
        )[1]
    ),
    "map_fn": lambda f, _: lambda x: tf.map_fn(f, tf.stack([x, -x]))[1],
    "vectorized_map": lambda f, _: lambda x: tf.vectorized_map(f, tf.stack([x, -x]))[1],
    "function": lambda f, _: lambda x: tf.function(lambda t: f(t), autograph=False)(x),
}
#: Before 2.1, vectorized_map runs the stateful ops of its pattern, and has no second derivative of its loop.
UNMAPPED = ("function", "scope") if TF < (2, 1) else ()
#: What TensorFlow says when forward mode meets a tensor that a traced `cond` has kept for its gradient.
KEPT_IN_A_COND = "variant"
#: Forward mode traces a function for each op, which is too slow for every release.
FORWARD = [pytest.param(name, marks=pytest.mark.once) for name in ("forward", "hvp") if TF >= (2, 1)]


def jacobian_of(fn):
    def jacobian(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
        return tape.jacobian(y, x)

    return jacobian


def tangent_of(fn):
    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.constant(X[::-1])) as accumulator:
            y = fn(x)
        return accumulator.jvp(y, unconnected_gradients="zero")

    return tangent


def evaluate(derivative, fn, mode):
    """`run` takes the last reverse derivative. The others are outputs, which it must not differentiate."""
    if derivative in ("first", "second"):
        (found,) = run(fn if derivative == "first" else dense(gradient_of(fn)), X, mode=mode)[1]
        return np.zeros_like(X) if found is None else found
    if mode == "tape_over_function":
        fn, mode = tf.function(lambda x, fn=fn: fn(x), autograph=False), "eager"
    taken = {
        "jacobian": jacobian_of,
        "forward": tangent_of,
        "hvp": lambda f: tangent_of(dense(gradient_of(f))),
    }
    return run(lambda: taken[derivative](fn)(tf.constant(X)), mode=mode)[0]


def dense(fn):
    return lambda x: tf.convert_to_tensor(fn(x))


def draw(source, derivative, depth, mapped=False):
    """A program's description, the program, and its twin."""
    if not depth:
        names = [name for name, leaf in LEAVES.items() if derivative in leaf[2].split()]
        name = source.choice([name for name in names if not (mapped and name in UNMAPPED)])
        return (name, *LEAVES[name][:2])
    name = source.choice([name for name in CONSTRUCTS if not (mapped and name in UNMAPPED)])
    mapped |= name == "vectorized_map"
    a, b = (draw(source, derivative, less, mapped) for less in (depth - 1, source.randrange(depth)))
    return f"{name}({a[0]}, {b[0]})", CONSTRUCTS[name](a[1], b[1]), CONSTRUCTS[name](a[2], b[2])


@pytest.mark.parametrize("derivative", ["first", "second", "jacobian", *FORWARD])
@pytest.mark.slow
def test_a_random_program_has_the_derivatives_of_its_native_twin(derivative, load):
    source, compared = random.Random(derivative), 0
    count = load(500) // (1 if derivative in ("first", "second") else 2)  # The others take longer to trace.
    for index in range(count):
        text, ours, native = draw(source, derivative, source.choice([1, 1, 2]))
        mode = MODES[index % len(MODES)]
        if (derivative, mode) == ("hvp", "eager") and "vectorized_map" in text:
            continue  # TensorFlow's limit, which a test below shows. Some twins escape it.
        try:
            # A trace that fails in map_fn spoils its thread's variable scope.
            with ThreadPoolExecutor(1) as thread:
                expected = thread.submit(evaluate, derivative, native, mode).result() + 0
        except Exception:  # TensorFlow cannot do this with its own ops.
            continue
        print(mode, text)
        try:
            found = evaluate(derivative, ours, mode)
        except tf.errors.OpError as error:
            # Forward mode over nested loops also runs the gradient's derivative for the inputs.
            if derivative == "forward" and "UnsupportedError" in error.message and "numpy" in text:
                continue
            raise
        except (TypeError, AssertionError) as error:
            # The limit of the next test, which a linear twin escapes, since its gradient needs no tensor.
            is_limit = KEPT_IN_A_COND in str(error) or (mode == "graph" and type(error) is AssertionError)
            if derivative == "hvp" and "cond" in text and is_limit:
                continue
            raise
        assert_close(found, expected, rtol=1e-9, atol=1e-12)
        compared += 1
    assert compared >= count // 3


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.skipif(TF < (2, 1), reason="tf.autodiff.ForwardAccumulator is new in 2.1")
@pytest.mark.parametrize("op", [lambda x: tf.sin(2 * x), tfgrad2.reverse_gradient], ids=["native", "ours"])
def test_tensorflow_has_no_hvp_over_a_function_whose_cond_keeps_a_tensor_for_its_gradient(op):
    program = CONSTRUCTS["chain"](CONSTRUCTS["cond"](op, op), tf.sin)
    for mode in ("tape_over_function", "tape_in_function"):
        with pytest.raises(TypeError, match=KEPT_IN_A_COND):
            evaluate("hvp", program, mode)
    with ThreadPoolExecutor(1) as thread, pytest.raises(AssertionError):
        thread.submit(evaluate, "hvp", program, "graph").result()
    assert np.isfinite(evaluate("hvp", program, "eager")).all()


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.skipif(TF < (2, 22), reason="the error is that of this release")
@pytest.mark.parametrize("op", [lambda x: tf.sin(x) * tf.cos(x), LEAVES["taped"][0]], ids=["native", "ours"])
def test_tensorflow_has_no_hvp_over_an_eager_vectorized_map(op):
    program = CONSTRUCTS["vectorized_map"](op, None)
    with ThreadPoolExecutor(1) as thread:  # The failed trace would spoil this thread.
        with pytest.raises(TypeError, match="InternalError"):
            thread.submit(evaluate, "hvp", program, "eager").result()
    assert np.isfinite(evaluate("hvp", program, "tape_in_function")).all()


def test_a_dropped_gradient_would_show():
    assert not np.allclose(evaluate("first", tf.sinh, "eager"), evaluate("first", wrong_sinh, "eager"))
