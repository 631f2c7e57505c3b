"""The cost of `override_gradients`: in a scope, for opening one, and after one has closed.

Run `python benchmarks/overrides.py` on an otherwise idle machine.
"""

import contextlib
import multiprocessing

import tensorflow as tf
from timing import compare

import tfgrad2

tf.compat.v1.enable_eager_execution()


def small_ops():
    x = tf.ones(16)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.nn.relu(x * x + x)
    return tape.gradient(y, x)


def open_a_scope():
    with tfgrad2.guided_backprop():
        tf.nn.relu(1.0)


def many_small_ops():
    for _ in range(100):
        small_ops()


def after_a_scope():
    """A scope cannot be unopened, so two processes take turns, of which only one has had a scope."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(1) as never, spawn.Pool(1, open_a_scope) as after:
        turns = {"never": lambda: never.apply(many_small_ops), "after": lambda: after.apply(many_small_ops)}
        seconds = compare(turns, rounds=201)
    print(f"small eager ops after a scope has closed: {seconds['after'] / seconds['never']:.2f}x")
    seconds = compare({"scope": open_a_scope, "op": lambda: tf.nn.relu(1.0)})
    print(f"opening and closing a scope: {1e6 * (seconds['scope'] - seconds['op']):.0f} microseconds")


def gradient_under(label, model, scopes):
    """The time of a gradient for one image under each scope, as a ratio to that under none."""
    image = tf.random.uniform((1, 224, 224, 3))

    def saliency(image):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(image)
            score = model(image, training=False)[0, 0]
        return tape.gradient(score, image)

    def timed(function, scope):
        def call():
            with scope():
                function(image).numpy()

        return call

    scopes = {"no scope": contextlib.nullcontext, **scopes}
    for mode, function in ("eager", saliency), ("tf.function", tf.function(saliency)):
        seconds = compare({name: timed(function, scope) for name, scope in scopes.items()})
        plain = seconds.pop("no scope")
        print(f"{label} gradient, {mode}: {1e3 * plain:.0f} ms")
        for name, value in seconds.items():
            print(f"  {value / plain:.2f}x under {name}")


def efficientnet():
    def rule(op, dy):
        return op.default_gradient(tf.nn.relu(dy))

    scopes = {'a rule for "silu"': lambda: tfgrad2.override_gradients({"silu": rule}, strict=True)}
    gradient_under("EfficientNetB0", tf.keras.applications.EfficientNetB0(weights=None), scopes)


def resnet50():
    model = tf.keras.applications.ResNet50(weights=None)
    last_stage = [layer for layer in model.layers if layer.name.startswith(("conv5", "res5", "activation_4"))]
    scopes = {
        "guided_backprop()": tfgrad2.guided_backprop,
        "guided_backprop(within=model)": lambda: tfgrad2.guided_backprop(within=model),
        f"guided_backprop(within={len(last_stage)} layers)": lambda: tfgrad2.guided_backprop(
            within=last_stage
        ),
    }
    gradient_under("ResNet50", model, scopes)


if __name__ == "__main__":
    after_a_scope()
    resnet50()
    efficientnet()
