"""The exported ops and the model that the tests and the stored fixture share.

`python -m tests.saving.models FOLDER` writes the fixture. A released format's fixture is never written again.
"""

import sys

import numpy as np
import tensorflow as tf

from tfgrad2 import tf_fn, with_gradient


def define(prefix):
    def power_grad(op, dy):
        n = op.kwargs["n"]
        return n * op.inputs[0] ** (n - 1) * dy

    def dot_grad(op, d_dot, _):
        return {"x": op.saved["w"] * d_dot}, op.saved["x"] * d_dot

    return {
        "power": with_gradient(lambda x, n=2: x**n, power_grad, export_name=f"{prefix}.power"),
        "dot": with_gradient(
            lambda d, w, scale: ((scale[0] * d["x"] @ w, len(w)), {"x": d["x"], "w": w}),
            dot_grad,
            shape=(),
            dtype=(None, np.int32),
            saves=True,
            in_axes=(0, None),
            export_name=f"{prefix}.dot",
        ),
        "halve": with_gradient(
            tf_fn(lambda x: (x / 2, x)),
            lambda op, dy: op.saved * dy,
            saves=True,
            export_name=f"{prefix}.halve",
        ),
    }


def module_of(**functions):
    """A module with a `tf.function` of a vector for each keyword."""
    module = tf.Module()
    for name, function in functions.items():
        setattr(module, name, tf.function(function, [tf.TensorSpec([None])]))
    return module


def model(ops):
    return module_of(
        cube=lambda x: ops["power"](x, n=3),
        dot=lambda x: ops["dot"](
            {"x": x[:, None] * [1.0, 10.0]}, [1.0, 2.0], scale=(np.float32(2), "unused")
        )[0],
        halve=lambda x: ops["halve"](x),
    )


#: Each function's value and gradient at [1, 2].
EXPECTED = {"cube": [[1, 8], [3, 12]], "dot": [[42, 84], [21, 21]], "halve": [[0.5, 1], [1, 2]]}


def value_and_gradient(function):
    x = tf.constant([1.0, 2.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return [y.numpy().tolist(), tf.convert_to_tensor(tape.gradient(y, x)).numpy().tolist()]


if __name__ == "__main__":
    tf.saved_model.save(model(define("fixture")), sys.argv[1])
