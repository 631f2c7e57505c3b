"""What fixtures/pickles_2.pkl holds, as ba5dc85 wrote it: for each name, a pickle of its own."""

import numpy as np
import tensorflow as tf

import tfgrad2
from tests.saving.pickled import cube, fivefold, rounded

MATRIX = np.array([[1.0, 2.0], [0.0, 3.0]])


def residual(z, x):
    return z**3 - x**6


def jacobian(x):
    return np.diag(3 * x**2)


def saving(x):
    return x**3, 3 * x**2


def from_saved(op, dy):
    return op.saved * dy


def exported():
    options = {"saves": True, "in_axes": 0, "compute_dtype": "float32", "stateful": False, "shape": "()->()"}
    return tfgrad2.with_gradient(saving, from_saved, jvp=from_saved, export_name="tests.pickled_2", **options)


def forward(function):
    """The `op.forward` of an op, which goes to workers."""
    kept = []
    op = tfgrad2.with_gradient(function, lambda op, dy: kept.append(op.forward) or dy)
    tfgrad2.testing.run(op, np.ones(2), mode="eager")
    return kept[0]


#: For each name, how to make a function of one tensor, and its gradient at [1, 2].
FUNCTIONS = {
    "options": (exported, [3, 12]),
    "implicit": (lambda: tfgrad2.implicit(np.square, residual), [2, 4]),
    "linear": (lambda: tfgrad2.linear(MATRIX), [1, 5]),
    "adjoint": (lambda: tfgrad2.linear(MATRIX).adjoint, [3, 3]),
    "from_jacobian": (lambda: tfgrad2.with_gradient(cube, tfgrad2.from_jacobian(jacobian)), [3, 12]),
    "differences": (lambda: tfgrad2.with_gradient(cube, tfgrad2.finite_difference(wrt=0)), [3, 12]),
    "straight_through": (lambda: tfgrad2.straight_through(rounded, (0, 1.5), export_name="tests.st"), [1, 0]),
    "reverse_gradient": (lambda: tfgrad2.reverse_gradient, [-1, -1]),
}

#: For each name, how to make a scope, and the gradient of `-relu(x)` in it.
SCOPES = {
    "rule": (lambda: tfgrad2.override_gradients({"Relu": fivefold}, strict=True), [-5, -5]),
    "name": (lambda: tfgrad2.override_gradients({"Neg": "Identity"}), [1, 1]),
    "guided_backprop": (lambda: tfgrad2.guided_backprop(), [0, 0]),
    "deconvnet": (lambda: tfgrad2.deconvnet(), [0, 0]),
}

#: For each name, how to make a function of arrays, and its value at [1, 2].
FORWARDS = {
    "numpy_forward": (lambda: forward(cube), [1, 8]),
    "tf_fn_forward": (lambda: forward(tfgrad2.tf_fn(cube)), [1, 8]),
}


def negated_relu(x):
    return -tf.nn.relu(x)
