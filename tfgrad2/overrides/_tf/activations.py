"""Find the activations that are made of several ops, however a model calls them.

Every form of each ends in one function: `tf.nn.gelu`, the custom gradient inside `tf.nn.silu`, and
`hard_silu` in Keras 3's backend. Layers hold references to these, so their code is patched, not their names.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any, Callable

import tensorflow as tf

from tfgrad2._tf import patcher
from tfgrad2._tf.tensors import is_differentiable
from tfgrad2.overrides._tf import link, origin, patches
from tfgrad2.overrides._tf.patches import HookedCall
from tfgrad2.overrides._tf.state import BUILDING, Notes, Rules, using

_KERAS_3 = ("keras.src.backend.tensorflow.ops.nn", "keras.src.backend.tensorflow.nn")
_unseen = {"gelu": ("tensorflow.python.ops.nn_ops",), "hard_silu": _KERAS_3}


def hook_imported() -> None:
    """Hook the activations whose modules have been imported since the last call."""
    with patcher.lock:
        for name, modules in list(_unseen.items()):
            function = next(filter(None, (getattr(sys.modules.get(m), name, None) for m in modules)), None)
            if function is not None:
                wrap = functools.partial(patches.intercept, handler=functools.partial(_call_activation, name))
                patches.FOR_ACTIVATIONS.add(patcher.BodyPatch(inspect.unwrap(function), wrap))
                del _unseen[name]


def _call_activation(name: str, rules: Rules, call: HookedCall) -> Any:
    first = call.original.__code__.co_varnames[0]

    def function(x: Any) -> Any:
        return call.with_argument(0, first, x).proceed()

    def arguments() -> dict[str, Any]:
        bound = inspect.signature(call.original).bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        return dict(list(bound.arguments.items())[1:])

    if name not in rules.gradients:
        return without_key(rules, name, call.proceed)
    return with_key(rules, name, arguments, function, call.argument(0, first))


def with_key(
    rules: Rules,
    name: str,
    arguments: Callable[[], dict[str, Any]],
    function: Callable[..., Any],
    x: Any,
    *others: Any,
) -> Any:
    """`function(x, *others)` as one op. No rule reaches the ops inside it."""
    rule, is_building = rules.gradients[name], origin.is_building_a_model()
    rules.note(BUILDING) if is_building else rules.note(name, True)
    with using(None):
        x = tf.convert_to_tensor(x) if link.is_variable(x) else x
        if rule is None or is_building or not (isinstance(x, tf.Tensor) and is_differentiable(x)):
            return function(x, *others)
    op = link.WholeOp(name, name, arguments=arguments)
    return link.around_function(rule.in_layer(rules.layer), op, function, x, *others)


def without_key(rules: Rules, name: str, run: Callable[[], Any]) -> Any:
    """Run an activation that has no key. Its note holds the op types inside it that got a rule."""
    if not rules.sees_activations or origin.is_building_a_model():
        return run()
    inside = Notes()
    with using(rules.noting_in(inside)):
        result = run()
    ruled = sorted(
        {note.subject for note in inside if rules.gradients.get(note.subject) and not note.obstacle}
    )
    rules.note(name, False, " and ".join(ruled) or None)
    rules.notes.extend(inside)
    return result
