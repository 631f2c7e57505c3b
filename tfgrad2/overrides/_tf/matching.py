"""Match each forward op with its rule, and note whether that rule can run."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import tensorflow as tf

from tfgrad2.overrides._tf import origin
from tfgrad2.overrides._tf.state import (
    BACKWARD,
    BUILDING,
    OWN_GRADIENT,
    RECTIFIER,
    TAPE,
    Notes,
    Override,
    Rules,
    current,
    using,
)

_WRAP = "Wrap the steps from float to float in tfgrad2.straight_through or tfgrad2.with_gradient"
_DISCRETE_OUTPUTS = f"its result is a bool or integer tensor, which carries no gradient. {_WRAP}"
_DISCRETE_INPUTS = f"it has only bool or integer inputs, which take no gradient. {_WRAP}"
_CAST = "its result is cast to a bool or integer tensor, through which no gradient comes back. " + _WRAP
IN_CUSTOM_GRADIENT = (
    "it lies inside {}, which has a custom gradient. Write that function with plain ops, or give it the "
    "gradient that you want with tfgrad2.with_gradient"
)

THRESHOLD = (
    "Keras computes a ReLU that has a threshold from a comparison, without a Relu op. Write the activation "
    "with tf.nn.relu, or give it a gradient with tfgrad2.with_gradient"
)
_BY_EXP = (
    "this Keras computes such a softmax from Exp, without a Softmax op. Use tf.nn.softmax as the activation"
)
_BY_ELU = "this Keras computes selu from Elu, without a Selu op. Use tf.nn.selu as the activation"
_MIRRORED = "Keras computes a leaky or parametric ReLU from relu(-x), where the rule sees the signs reversed"
_MAXIMUM = "maximum(x, 0) is a Maximum op. Write tf.nn.relu(x)"
_RELUS = ("relu", "static_call")

#: For an op that betrays a Keras activation made of other ops: the functions and layers that do it, the key
#: that a user would expect to match, and what to note.
_COMPOSED = {
    "Greater": ((*_RELUS, "threshold", "ThresholdedReLU"), "Relu", "Relu", THRESHOLD),
    "Elu": (("selu",), "Selu", "Selu", _BY_ELU),
    "Exp": (("softmax", "Softmax"), "Softmax", "Softmax", _BY_EXP),
    "Neg": ((*_RELUS, "PReLU"), "Relu", RECTIFIER, _MIRRORED),
}
_RECTIFIERS = frozenset({"Relu", "Relu6", "LeakyRelu", "Elu", "Selu"})
_FOLLOWED = frozenset({*_COMPOSED, "Cast", "Maximum", "Reshape", "Transpose"})
_CARRIERS = frozenset(
    dtype.as_datatype_enum
    for dtype in (
        *(tf.bfloat16, tf.float16, tf.float32, tf.float64),
        *(tf.complex64, tf.complex128, tf.resource, tf.variant),
    )
)


class Source(NamedTuple):
    """Marks a tensor as the result of an op that has a rule."""

    op_type: str
    tolerant: bool


#: By the tensor's id. On Python 3.11, some releases never free the attributes of an eager tensor.
_sources: dict[int, tuple[Source, Any]] = {}


def source_of(tensor: Any) -> Source | None:
    return _sources.get(id(tensor), (None,))[0]


def mark(tensor: Any, source: Source) -> None:
    key, forget = id(tensor), _sources.pop
    _sources[key] = source, weakref.ref(tensor, lambda _: forget(key, None))


def carry_gradients(dtypes: Iterable[Any]) -> bool:
    for dtype in dtypes:  # noqa: SIM110
        if dtype.as_datatype_enum % 100 in _CARRIERS:  # A reference dtype is its base plus 100.
            return True
    return False


def match(rules: Rules, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> Override | None:
    """Note an op that has just run or been built, and return its rule, if it has one."""
    is_plain = op_type not in rules.gradients and op_type not in _FOLLOWED
    if is_plain and (rules.path, op_type, False, None, False) in rules.notes:  # Noted already.
        return None
    if origin.is_building_a_model():
        rules.note(BUILDING)
    else:
        note_op(rules, op_type, (x.dtype for x in inputs), (y.dtype for y in outputs))
        if op_type in _FOLLOWED and inputs and outputs:
            _follow(rules, op_type, inputs, outputs[0])
    rule = rules.gradients.get(op_type)
    if rule is None:
        return None
    for output in outputs:
        mark(output, Source(op_type, rule.tolerant))
    return rule.in_layer(rules.layer)


def note_op(rules: Rules, op_type: str, inputs: Iterable[Any], outputs: Iterable[Any]) -> None:
    """Note an op, given the dtypes of its tensors."""
    gives = carry_gradients(outputs)
    if rules.gradients.get(op_type) is None:
        keyed = op_type in rules.gradients
        rules.note(op_type, keyed, None, not (gives or keyed))
        return
    takes = carry_gradients(inputs)
    obstacle = None if gives and takes else _DISCRETE_INPUTS if gives else _DISCRETE_OUTPUTS
    rules.note(op_type, True, obstacle, not (gives or takes))


def _follow(rules: Rules, op_type: str, inputs: Sequence[Any], output: Any) -> None:
    """Note what an op reveals about another op's rule."""
    source = source_of(inputs[0])
    if op_type in _COMPOSED:
        functions, key, subject, obstacle = _COMPOSED[op_type]
        if rules.gradients.get(key) is not None and not origin.keras_callers().isdisjoint(functions):
            rules.note(subject, True, obstacle)
    elif op_type == "Maximum":
        if _is_rectifier(rules, inputs, output):
            rules.note(RECTIFIER, True, _MAXIMUM)
    elif op_type == "Cast":
        if source is not None and carry_gradients([inputs[0].dtype]) and not carry_gradients([output.dtype]):
            rules.note(source.op_type, True, _CAST)
    elif source is not None and source.op_type == "Softmax":
        mark(output, source)  # tf.nn.softmax moves its axis to the end and back.


def _is_rectifier(rules: Rules, inputs: Sequence[Any], output: Any) -> bool:
    """Whether the user has written `maximum(x, 0)` among rules for rectifiers, and given it no key."""
    if (
        "Maximum" in rules.gradients
        or _RECTIFIERS.isdisjoint(rules.gradients)
        or not output.dtype.is_floating
    ):
        return False
    is_zero = any(x.shape.rank == 0 and tf.get_static_value(x) == 0 for x in inputs)
    return is_zero and origin.called_by_user_as("maximum")


@contextlib.contextmanager
def behind_custom_gradient(label: str) -> Iterator[None]:
    """A context for the forward pass of a function whose custom gradient hides the ops inside it."""
    rules = current()
    notes = Notes()
    with using(rules and rules.noting_in(notes)):
        yield
    if rules is None:
        return
    if any(note.subject in (TAPE, BACKWARD) for note in notes):  # The function differentiates them itself.
        rules.notes.extend(notes)
        return
    rules.note(OWN_GRADIENT)
    for note in notes:
        if note.subject.startswith("<") or (note.keyed and rules.gradients.get(note.subject, True) is None):
            rules.notes.add(note)
        elif note.keyed:
            rules.notes.add(note._replace(obstacle=IN_CUSTOM_GRADIENT.format(label)))
