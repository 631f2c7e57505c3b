"""TF1 idioms that keep their shape and their numbers in every mode.

Each name behaves as its idiom did in a TF 1.15 graph. Gradients here are TensorFlow code, `grad(op, *dys)`.
"""

from tfgrad2.compat.callback import py_func
from tfgrad2.compat.defun import Defun
from tfgrad2.compat.named_gradients import RegisterGradient, gradient_override_map, register_to_random_name
from tfgrad2.compat.patching import patch
from tfgrad2.compat.wrappers import custom_op, make_tf_fun, use_gradient

__all__ = [
    "Defun",
    "RegisterGradient",
    "custom_op",
    "gradient_override_map",
    "make_tf_fun",
    "patch",
    "py_func",
    "register_to_random_name",
    "use_gradient",
]
