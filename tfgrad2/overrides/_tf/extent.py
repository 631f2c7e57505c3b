"""Suspend rules in backward passes, and carry them into replica threads, callbacks and custom gradients."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable

import tensorflow as tf

from tfgrad2._base.frames import module_of
from tfgrad2._tf.version import VERSION
from tfgrad2.overrides._tf import activations, matching
from tfgrad2.overrides._tf.entering import carry
from tfgrad2.overrides._tf.patches import HookedCall, hook
from tfgrad2.overrides._tf.state import BACKWARD, TAPE, UNSEEN, Rules, using

_SWISH_OPS = ("Sigmoid", "Mul")


@hook("eager.imperative_grad:imperative_grad")
@hook("eager.backprop:GradientTape.jacobian")
@hook("eager.backprop:GradientTape.batch_jacobian")
@hook("ops.gradients_util:_GradientsHelper")
def _backward_pass(rules: Rules, call: HookedCall) -> Any:
    rules.note(BACKWARD)
    return call.proceed_under(None)


@hook("eager.backprop:GradientTape._push_tape", required=False)
def _open_tape(rules: Rules, call: HookedCall) -> Any:
    if not module_of(call.caller.f_back).endswith(".custom_gradient"):  # Up to 2.1 it opens one for itself.
        rules.note(TAPE)
    return call.proceed()


@hook("eager.lift_to_graph:lift_to_graph")
@hook("ops.parallel_for.pfor:PFor.convert")
@hook("eager.def_function:Function.experimental_get_compiler_ir", required=False)
def _copy_ops(rules: Rules, call: HookedCall) -> Any:
    return call.proceed_under(None)


@hook("eager.def_function:Function.get_concrete_function")
def _get_concrete_function(rules: Rules, call: HookedCall) -> Any:
    """Trace a concrete function without rules, since each call brings its own. A dataset is never called."""
    if call.calling_module.startswith("tensorflow.python.data."):
        return call.proceed()
    return call.proceed_under(None)


@hook("eager.def_function:Function._get_concrete_function_garbage_collected", required=False)
def _get_signature(rules: Rules, call: HookedCall) -> Any:
    """Trace without rules for `tf.saved_model.save`, which bypasses `get_concrete_function`."""
    if call.caller.f_code.co_name == "get_concrete_function":
        return call.proceed()
    return call.proceed_under(None)


@hook(
    "distribute.mirrored_run:_MirroredReplicaThread.__init__",
    "distribute.mirrored_strategy:_MirroredReplicaThread.__init__",
)
def _replica_thread(rules: Rules, call: HookedCall) -> None:
    call.proceed()
    replica = call.args[0]
    replica.main_fn = carry(rules, replica.main_fn)


@hook("ops.script_ops:EagerFunc.__init__")
def _py_function(rules: Rules, call: HookedCall) -> None:
    """The body of a `tf.py_function` runs under a tape of its own, when and where the op runs."""
    if not tf.executing_eagerly():
        rules.note(UNSEEN)
    call.with_argument(1, "func", carry(rules, call.argument(1, "func"))).proceed()


@hook("ops.custom_gradient:_eager_mode_decorator")
@hook("ops.custom_gradient:_graph_mode_decorator")
def _custom_gradient(rules: Rules, call: HookedCall) -> Any:
    function = call.args[0]
    name = getattr(function, "__qualname__", "")
    if (getattr(function, "__module__", None) or "").startswith("tensorflow.python.ops."):
        if name == "recompute_grad.<locals>.inner":
            return call.with_argument(0, "f", _recompute_under(rules, function)).proceed()
        args, kwargs = (
            call.args[1:] if call.original.__code__.co_argcount == 3 else (call.args[1:], call.kwargs)
        )
        if name.startswith("tanh.") and rules.gradients.get("Tanh") is not None:
            # From 2.22, float64 tf.tanh hides its op behind a custom gradient, which would beat the rule.
            return function(*args)[0]
        if name.partition(".")[0] == "swish":
            own = functools.partial(_with_own_gradient, call)
            return _swish(rules, tf.custom_gradient(function), own, *args, **kwargs)
    return _with_own_gradient(call)


def _with_own_gradient(call: HookedCall) -> Any:
    with matching.behind_custom_gradient(repr(getattr(call.args[0], "__name__", call.args[0]))):
        return call.proceed()


def _swish(rules: Rules, stock: Any, as_it_is: Callable[[], Any], features: Any, *beta: Any) -> Any:
    """Swish as one op if it has a key, else opened up for the rules of its ops, else `as_it_is()`."""
    if "silu" in rules.gradients:
        return activations.with_key(rules, "silu", lambda: dict(zip(["beta"], beta)), stock, features, *beta)
    run = functools.partial(_plain_swish, features, *beta) if _reaches_swish(rules) else as_it_is
    return activations.without_key(rules, "silu", run)


if VERSION == (2, 0):

    @hook("framework.function:_OverloadedFunction.__call__")
    def _call_defun(rules: Rules, call: HookedCall) -> Any:
        """On 2.0, swish is a `function.Defun`."""
        if call.args[0]._func_name != "swish":
            return call.proceed()

        def as_it_is() -> Any:
            ruled = list(filter(rules.gradients.get, _SWISH_OPS))
            for op_type in ruled:
                rules.note(op_type, True, matching.IN_CUSTOM_GRADIENT.format("'swish'"))
            with using(None):  # The Defun itself fails under an eager tape.
                return _plain_swish(*call.args[1:], **call.kwargs) if ruled else call.proceed()

        return _swish(rules, _plain_swish, as_it_is, *call.args[1:], **call.kwargs)


def _reaches_swish(rules: Rules) -> bool:
    """Whether to open swish up for a rule. TF1 did not, so a rule from `compat` only gets a warning."""
    if any(not table.gradients for table in rules.tables):  # A listing shows the ops that a rule could reach.
        return True
    return any(rule is not None and not rule.tolerant for rule in map(rules.gradients.get, _SWISH_OPS))


def _plain_swish(features: Any, beta: Any = None) -> Any:
    features = tf.convert_to_tensor(features)
    with using(None):  # Only some releases have this product, so no rule applies to it.
        scaled = features if beta is None else beta * features
    return features * tf.sigmoid(scaled)


def _recompute_under(rules: Rules, inner: Any) -> Any:
    """`tf.recompute_grad`'s closure, changed to run the user's `f` under `rules` in the backward pass too."""
    carried = carry(rules, inner.__closure__[inner.__code__.co_freevars.index("f")].cell_contents)
    (cell,) = (lambda: carried).__closure__  # type: ignore[misc]
    cells = tuple(
        cell if name == "f" else old for name, old in zip(inner.__code__.co_freevars, inner.__closure__)
    )
    return types.FunctionType(inner.__code__, inner.__globals__, inner.__name__, inner.__defaults__, cells)
