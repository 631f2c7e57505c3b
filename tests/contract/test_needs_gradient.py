"""`op.needs_gradient`. Each gradient here trusts it, so a wrong False shows as a wrong number."""

import numpy as np
import pytest
import tensorflow as tf

from tests.contract.ops import X, each_language, gradient_of, languages
from tests.support import TF, assert_close
from tfgrad2 import Op, tf_fn, with_gradient
from tfgrad2.testing import run

W = np.array([3.0, 5.0], np.float32)
traced_or_not = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])


def product(seen, fwd_is=lambda f: f, grad_is=lambda f: f, **options):
    def grad(op, dy):
        seen.append(op.needs_gradient)
        (a, b), (needs_a, needs_b) = op.inputs, op.needs_gradient
        return b * dy if needs_a else None, a * dy if needs_b else None

    return with_gradient(fwd_is(lambda a, b: a * b), grad_is(grad), **options)


@languages
@traced_or_not
def test_an_input_that_the_tape_does_not_watch_needs_none(wrap, fwd_is, grad_is):
    seen = []
    op, x = product(seen, fwd_is, grad_is), tf.constant(X)
    assert_close(wrap(gradient_of(lambda x: op(x, W)))(x), W)
    assert_close(wrap(gradient_of(lambda x: op(W, x)))(x), W)
    assert_close(wrap(gradient_of(lambda x: op(x, x)))(x), 2 * X)
    assert seen == [(True, False), (False, True), (True, True)]


@each_language
def test_it_is_shaped_like_the_inputs_and_false_for_integers(mode, code):
    seen = []
    op = with_gradient(
        lambda pair, n: pair["a"] + pair["b"][0],
        code(lambda op, dy: seen.append(op.needs_gradient) or ({"a": dy, "b": [dy]}, None)),
    )
    run(lambda a, b: op({"a": a, "b": [b]}, 3), X, W, mode=mode)
    assert seen == [({"a": True, "b": [True]}, False)]


@each_language
@traced_or_not
def test_each_of_two_tapes_gets_what_it_watches(wrap, code):
    seen = []
    op = product(seen, grad_is=code)

    def both(x, w):
        with tf.GradientTape() as outer:
            outer.watch(w)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = op(x, w)
        return inner.gradient(y, x), outer.gradient(y, w)

    assert_close(wrap(both)(tf.constant(X), tf.constant(W)), [W, X])
    assert sorted(seen) == [(False, True), (True, False)]


def test_an_outer_tape_differentiates_a_gradient_that_skipped_its_input(mode):
    op = product([], grad_is=tf_fn)
    _, (dw,) = run(lambda w: gradient_of(lambda x: op(x, w) ** 2)(tf.constant(X)), W, mode=mode)
    assert_close(dw, 4 * X * W)


@traced_or_not
def test_a_watch_after_the_call_counts(wrap):
    op = product([])

    def late(x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(x, w)
            tape.watch(w)
        return tape.gradient(y, w)

    assert_close(wrap(late)(tf.constant(X), tf.constant(W)), X)


@each_language
def test_tf_gradients_and_a_tape_over_the_function_ask_for_more_than_the_tape_inside(code):
    op, x, w = product([], grad_is=code), tf.constant(X), tf.constant(W)

    @tf.function
    def taped(x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(x, w)
        return y, tf.stop_gradient(tf.gradients(y, w)[0])

    assert_close(taped(x, w)[1], X)
    assert_close(gradient_of(lambda w: taped(x, w)[0])(w), X)


@traced_or_not
@pytest.mark.parametrize("options", [{}, {"in_axes": 0}], ids=["plain", "in_axes"])
def test_a_jacobian_skips_too(wrap, options):
    seen = []
    op = product(seen, **options)

    def jacobian(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(W, x)
        return tape.jacobian(y, x)

    assert_close(wrap(jacobian)(tf.constant(X)), np.diag(W))
    assert set(seen) == {(False, True)}


@pytest.mark.skipif(TF < (2, 1), reason="tf.autodiff.ForwardAccumulator is new in 2.1")
@traced_or_not
def test_forward_mode_gets_the_input_that_a_tape_skips(wrap):
    op = product([], grad_is=tf_fn)

    def both(x, w):
        with tf.autodiff.ForwardAccumulator(w, tf.ones(2)) as accumulator:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = op(x, w)
            dx = tape.gradient(y, x)
        return accumulator.jvp(y), accumulator.jvp(dx)

    assert_close(wrap(both)(tf.constant(X), tf.constant(W)), [X, [1, 1]])


@pytest.mark.skipif(TF < (2, 7), reason="a SavedModel holds custom gradients from 2.7")
@pytest.mark.once
def test_a_loaded_model_skips_only_in_the_backward_pass_that_it_holds(tmp_path):
    seen = []
    op, module, specs = product(seen, export_name="tests.needs"), tf.Module(), [tf.TensorSpec([2])] * 2
    module.f = tf.function(lambda x, w: op(x, w), specs)
    module.dx = tf.function(lambda x, w: gradient_of(lambda x: op(x, w))(x), specs)
    tf.saved_model.save(module, str(tmp_path))
    loaded, x, w = tf.saved_model.load(str(tmp_path)), tf.constant(X), tf.constant(W)
    assert_close([loaded.dx(x, w), gradient_of(lambda w: loaded.f(x, w))(w)], [W, X])
    assert seen == [(True, False), (True, True)]


@pytest.mark.once
def test_an_op_that_is_made_by_hand_needs_its_floating_inputs():
    op = Op((X, {"n": np.arange(2), "z": tf.constant(1j)}), (X,), {}, None, "by hand", None, np.square)
    assert op.needs_gradient == (True, {"n": False, "z": True})
