"""A program with many sites, each in an old form, right ports and wrong ones: `sites.py MODE NAME...`.

Each named function is trained for three steps on random data, while a weight follows a schedule. The old
forms also run on TF 1.15, and fixtures/format_2.npz is their record.
"""

import sys
import uuid

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import function

import tfgrad2
from tfgrad2 import compat, tf_fn, with_gradient

v1 = tf.compat.v1
SCHEDULE = [0.25, 0.5, 0.75]
random = np.random.RandomState()


def stock(op_type, rule):
    label = rule if isinstance(rule, str) else uuid.uuid4().hex
    if label is not rule:
        tf.RegisterGradient(label)(rule)
    return v1.get_default_graph().gradient_override_map({op_type: label})


def ported(op_type, rule):
    return compat.gradient_override_map({op_type: rule})


def turned(x, weight, scope=ported, gradient=lambda weight, dy: -weight * dy):
    def turn(op, dy):
        return gradient(weight, dy)

    with scope("Identity", turn):
        return tf.identity(x)


def in_a_loop(site, x):
    return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, site(x)), [0, x])[1]


def positive(op, dy):
    return tf.nn.relu(dy) * tf.cast(op.inputs[0] > 0, dy.dtype)


def layers(x, scopes):
    for scope in scopes:
        with scope():
            x = tf.nn.relu(x - tf.reduce_mean(x))
    return x


def guided(scope=ported):
    return lambda: scope("Relu", positive)


def plain():
    return tf.name_scope("plain")


def cube_grad(op, dy):
    return 3 * op.inputs[0] ** 2 * dy


def cubed(x, forward=lambda x: x**3):
    y = compat.py_func(forward, [x], tf.float32, grad=cube_grad)
    y.set_shape(x.shape)
    return y


def old_cubed(x, forward=lambda x: x**3):
    with stock("PyFunc", cube_grad):
        y = v1.py_func(forward, [x], tf.float32)
    y.set_shape(x.shape)
    return y


def noisy_cube(x):
    return np.float32(x**3 + random.randn())


def sevenfold(op, dy):
    return 7 * dy


def python_defun(x, Defun=compat.Defun, forward=tf.square, gradient=sevenfold):
    @Defun(tf.float32, python_grad_func=gradient)
    def square(x):
        return forward(x)

    return tf.reshape(square(x), x.shape)


def nested_defun(x, Defun=compat.Defun, factor=5.0):
    @Defun(tf.float32, tf.float32)
    def slope(x, dy):
        return factor * x * dy

    @Defun(tf.float32, grad_func=slope)
    def square(x):
        return x * x

    return tf.reshape(square(x), x.shape)


def passed(op, dy):
    return dy


def old_binarised(x):
    with stock("PyFunc", passed):
        y = v1.py_func(lambda x: np.sign(x), [x], tf.float32)
    y.set_shape(x.shape)
    return y


def rounded(x, scope):
    with scope("Round", "Identity"):
        return tf.round(4 * x) / 4


OLD = {
    "weight": lambda x, w: turned(x, w, stock),
    "towers": lambda x, w: turned(x, w, stock) + turned(2 * x, w, stock),
    "loop": lambda x, w: in_a_loop(lambda x: turned(x, w, stock), x),
    "layers": lambda x, w: layers(x, [guided(stock)] * 4),
    "callback": lambda x, w: old_cubed(x),
    "noisy": lambda x, w: old_cubed(x, noisy_cube),
    "python_defun": lambda x, w: python_defun(x, function.Defun),
    "nested_defun": lambda x, w: nested_defun(x, function.Defun),
    "rounding": lambda x, w: rounded(x, stock),
    "unread": lambda x, w: old_binarised(x),
}
SAME, FEWER, UNKNOWN, DIFFERS = "same", "same, in fewer places", "ran, not comparable", "differs"
#: For each old form, its right ports with their verdicts.
RIGHT = {
    "weight": {
        "map": (lambda x, w: turned(x, w), SAME),
        "recipe": (lambda x, w: tfgrad2.reverse_gradient(x, w), SAME),
        "op": (lambda x, w: with_gradient(tf_fn(tf.identity), tf_fn(lambda op, dy: dy * -1 * w))(x), SAME),
        "multiply": (lambda x, w: turned(x, w, gradient=lambda w, dy: -tf.multiply(dy, w)), SAME),
        "moved sign": (lambda x, w: turned(x, -w, gradient=lambda w, dy: w * dy), SAME),
        "moved schedule": (lambda x, w: turned(x, w + 1, gradient=lambda w, dy: (1 - w) * dy), SAME),
        "larger batch": (lambda x, w: turned(tf.concat([x, x], 0), w)[:2], SAME),
    },
    "towers": {
        "mixed": (lambda x, w: turned(x, w) + tfgrad2.reverse_gradient(2 * x, w), SAME),
        "merged": (lambda x, w: tf.add(*tf.split(turned(tf.concat([x, 2 * x], 0), w), 2)), FEWER),
    },
    "loop": {
        "map": (lambda x, w: in_a_loop(lambda x: turned(x, w), x), SAME),
        "recipe": (lambda x, w: in_a_loop(lambda x: tfgrad2.reverse_gradient(x, w), x), SAME),
        "unrolled": (lambda x, w: turned(turned(x, w), w), SAME),
    },
    "layers": {
        "map": (lambda x, w: layers(x, [guided()] * 4), SAME),
        "mixed": (lambda x, w: layers(x, [guided(), tfgrad2.guided_backprop] * 2), SAME),
        "function": (lambda x, w: layers_in_a_function(x), SAME),
    },
    "callback": {
        "py_func": (lambda x, w: cubed(x), SAME),
        "rewritten": (lambda x, w: cubed(x, lambda x: x * x * x), SAME),
        "op": (lambda x, w: with_gradient(lambda x: x**3, cube_grad)(x), SAME),
        "use_gradient": (lambda x, w: compat.use_gradient(cube_grad)(lambda x: x**3)(x), SAME),
    },
    "noisy": {
        "py_func": (lambda x, w: cubed(x, noisy_cube), UNKNOWN),
        "op": (lambda x, w: with_gradient(noisy_cube, lambda op, dy: cube_grad(op, dy))(x), UNKNOWN),
    },
    "python_defun": {
        "Defun": (lambda x, w: python_defun(x), SAME),
        "op": (lambda x, w: with_gradient(np.square, sevenfold)(x), SAME),
    },
    "nested_defun": {"Defun": (lambda x, w: nested_defun(x), SAME)},
    "rounding": {
        "map": (lambda x, w: rounded(x, ported), SAME),
        "merged": (lambda x, w: tfgrad2.straight_through(lambda x: tf.round(4 * x) / 4)(x), UNKNOWN),
    },
    "unread": {"op": (lambda x, w: with_gradient(np.sign, passed)(x), SAME)},
}
WRONG = {
    "weight": {
        "sign": (lambda x, w: turned(x, w, gradient=lambda w, dy: w * dy), DIFFERS),
        "sign in a recipe": (lambda x, w: tfgrad2.scale_gradient(x, w), DIFFERS),
        "squared": (lambda x, w: turned(x, w, gradient=lambda w, dy: -w * w * dy), DIFFERS),
        "lost weight": (lambda x, w: tfgrad2.reverse_gradient(x), UNKNOWN),
        "frozen schedule": (lambda x, w: turned(x, 0.25), UNKNOWN),
    },
    "towers": {
        "sign in one": (lambda x, w: tfgrad2.reverse_gradient(x, w) + tfgrad2.reverse_gradient(x, -w), FEWER),
    },
    "loop": {"sign": (lambda x, w: in_a_loop(lambda x: turned(x, w, gradient=tf.multiply), x), DIFFERS)},
    "layers": {
        "one lost": (lambda x, w: layers(x, [guided()] * 3 + [plain]), FEWER),
        "one with another rule": (lambda x, w: layers(x, [guided()] * 3 + [tfgrad2.deconvnet]), FEWER),
    },
    "callback": {
        "forward": (lambda x, w: cubed(x, lambda x: x**3 + 1), DIFFERS),
        "forward of an op": (lambda x, w: with_gradient(np.square, cube_grad)(x), DIFFERS),
        "forward in TensorFlow": (lambda x, w: compat.use_gradient(cube_grad)(tf.square)(x), DIFFERS),
        "a second forward": (lambda x, w: cubed(x) + cubed(x, np.square), UNKNOWN),
    },
    "python_defun": {
        "forward": (lambda x, w: python_defun(x, forward=tf.abs), DIFFERS),
        "lost": (lambda x, w: tf.square(x), "never ran"),
    },
    "nested_defun": {"factor": (lambda x, w: nested_defun(x, factor=-5.0), DIFFERS)},
    "rounding": {"other op": (lambda x, w: tfgrad2.straight_through(tf.floor)(x), "never ran")},
    "unread": {"forward": (lambda x, w: with_gradient(np.round, passed)(x), UNKNOWN)},
}


def layers_in_a_function(x):
    layer = tf.function(lambda x: layers(x, [guided()]), autograph=False)
    return layer(layer(layer(layer(x))))


def draw():
    return np.float32(random.randn(2, 3))


def loss(y):
    return tf.reduce_sum(y * draw())


def train(site, mode, is_linear):
    """Under a linear loss, a graph computes no more of the forward pass than its rules read."""
    if mode == "graph":
        with tf.Graph().as_default(), v1.Session() as session:
            x, w = v1.placeholder(tf.float32, [2, 3]), v1.placeholder(tf.float32, [])
            y = site(x, w) + x
            gradient = tf.gradients(loss(y if is_linear else y * y), x)
            for weight in SCHEDULE:
                session.run(gradient, {x: draw(), w: weight})
        return
    w = tf.Variable(0.0, trainable=False)
    model = tf.function(lambda x: site(x, w), autograph=False) if mode == "tape_over_function" else None

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = loss((model(x) if model else site(x, w)) + x)
        return tape.gradient(total, x)

    step = tf.function(step, autograph=False) if mode == "tape_in_function" else step
    for weight in SCHEDULE:
        w.assign(weight)
        step(tf.constant(draw()))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        random.seed(list(name.encode()))  # No port sees the data of its old form.
        old, _, port = name.partition(":")
        kind, _, port = port.partition(":")
        train(
            OLD[old] if not kind else {"right": RIGHT, "wrong": WRONG}[kind][old][port][0],
            sys.argv[1],
            old == "unread",
        )
