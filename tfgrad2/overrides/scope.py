"""The `override_gradients` scope."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping as MappingType
from typing import Any, Callable, Iterable, Iterator, Mapping, TypeVar, Union, cast

import tensorflow as tf
from typing_extensions import Protocol

from tfgrad2._tf.autograph import unconverted
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.overrides import self_check
from tfgrad2.overrides._tf import activations, eager, layers, link, op_tables, origin, state
from tfgrad2.overrides._tf.entering import Block, Entry, decorated
from tfgrad2.overrides._tf.state import ACTIVATIONS, LayerId, LayerKey, Notes, Rules, Table, Within
from tfgrad2.overrides.report import Policy, report
from tfgrad2.overrides.rules import Rule, RuleFunction, suggest

F = TypeVar("F", bound=Callable[..., Any])


class KerasLayer(Protocol):
    """A layer of any Keras, for type checkers."""

    @property
    def name(self) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


#: A key is a string or a layer class. A mapping is invariant in its keys, so a union would refuse most dicts.
RuleMapping = Mapping[Any, Union[RuleFunction, str, None]]
Layers = Union[KerasLayer, type, str, Iterable[Union[KerasLayer, type, str]]]

# Which of these a program holds, if any, depends on the mode.
_PLUMBING = re.compile(
    r"(Ref)?(Switch|Merge|Enter|Exit|NextIteration)|(Stateless)?(If|While|Case)|(Stateful)?PartitionedCall"
    r"|ReadVariableOp|Tensor(Array|List)\w*"
)


@unconverted
class Scope(Block):
    """A set of rules. One object can be entered many times, nested, and from several threads at once.

    `tolerant` is TF1's behaviour: unknown op types are ignored, a gradient's name need not be registered
    until the gradient is taken, in a TF1 graph a scope in which nothing matches is normal, and Keras models
    that are built in the scope keep its rules.
    """

    # Released pickles lack these.
    _within: tuple[Any, ...] | None = None
    _unknown: tuple[str, ...] = ()
    _rectifiers = False

    def __init__(
        self,
        rules: RuleMapping,
        *,
        strict: bool = False,
        tolerant: bool = False,
        within: Layers | None = None,
        rectifiers: bool = False,
    ) -> None:
        if not isinstance(rules, MappingType):
            raise ContractError(
                f"Expected a dict from op types to rules, such as {{'Relu': rule}}, got {rules!r}."
            )
        self._gradients: dict[str, Rule | None] = {}
        for key, rule in rules.items():
            if tolerant and isinstance(key, str) and not op_tables.is_op_type(key):
                self._unknown += (key,)
                continue
            checked = _key(key, tolerant)
            if not (rule is None or isinstance(rule, str) or callable(rule)):
                raise ContractError(
                    f"The rule for {checked} must be a function rule(op, *dys), the name of a gradient, or "
                    f"None, but is {rule!r}."
                )
            wrapped = None if rule is None else Rule(rule)
            if self._gradients.setdefault(checked, wrapped) != wrapped:
                raise ContractError(f"{checked!r} has two names, and each was given a rule. Keep one.")
        self._strict, self._tolerant, self._rectifiers = strict, tolerant, rectifiers
        self._within = None if within is None else _members(within)

    def _bind(self, rule: Rule) -> Rule:
        """The rule as it stands when the scope opens."""
        return rule.bound(self._tolerant)

    def _entry(self) -> Entry | None:
        if not (self._gradients or self._unknown):
            return None
        self_check.require_working_hooks()
        for key in self._gradients:
            _check_reachable(key)
        gradients = {key: rule and self._bind(rule) for key, rule in self._gradients.items()}
        policy = Policy(self._strict, self._tolerant, False, self._rectifiers, self._unknown)
        within = None if self._within is None else Within(self._within)
        return _Opening(Table(gradients, within, sees_activations=self._rectifiers), policy)

    def __call__(self, function: F) -> F:
        return decorated(self, function)


def _key(key: object, tolerant: bool) -> str:
    """A key as the hooks know it."""
    if layers.is_layer_class(key) and not tolerant:
        return LayerKey(cast(type, key))
    if not isinstance(key, str):
        others = "" if tolerant else ", activations such as 'silu', or layer classes"
        hint = " For one layer, give its class, and the layer as within=." if layers.base_names(key) else ""
        raise ContractError(
            f"The keys of override_gradients are op types such as 'Relu'{others}, but one is {key!r}."
            + ("" if tolerant else hint)
        )
    if key not in ACTIVATIONS and not op_tables.is_op_type(key):
        hint = suggest(key, [*op_tables.op_types(), *ACTIVATIONS])
        if layers.is_layer_class(getattr(tf.keras.layers, key, None)):
            hint = f" For that layer, the key is its class, tf.keras.layers.{key}."
        elif key[:1].islower():
            hint += " The activations that are keys are 'gelu', 'silu' and 'hard_silu'."
        raise ContractError(
            f"TensorFlow has no op of type {key!r}.{hint} tfgrad2.testing.list_ops shows the keys of a model."
        )
    return ACTIVATIONS.get(key, key)


def _check_reachable(key: str) -> None:
    # Eager tf.stop_gradient hides its op from every tape.
    if _PLUMBING.fullmatch(key) or (key == "StopGradient" and op_tables.eager_is_enabled()):
        raise UnsupportedError(
            f"The gradient of {key} cannot be overridden, because tapes do not see that op in every mode. "
            "Wrap the code in tfgrad2.with_gradient instead."
        )


def _members(within: Any) -> tuple[Any, ...]:
    is_one = isinstance(within, (str, bytes)) or layers.base_names(within) or not isinstance(within, Iterable)
    members = (within,) if is_one else tuple(within)
    for member in members:
        if not (
            isinstance(member, str) or layers.is_layer_class(member) or "Layer" in layers.base_names(member)
        ):
            raise ContractError(
                f"within= takes a Keras layer, a layer's name or class, or a list of these, "
                f"but got {member!r}."
            )
    # An input layer is never called, yet `model.layers` lists it.
    members = tuple(member for member in members if "InputLayer" not in layers.base_names(member))
    if not members:
        raise ContractError("within= holds no layer that runs, so the rules would reach no op.")
    return members


class _Opening(Entry):
    """One use of a scope, from its opening to its report."""

    def __init__(self, table: Table, policy: Policy) -> None:
        self._table, self._policy = table, policy
        self.notes = Notes()

    def rules_inside(self, outer: Rules | None) -> Rules:
        layers.hook_imported()
        if self._table.sees_activations:
            activations.hook_imported()
        if self._table.layer_keys:
            link.hook_records()
        path = layers.running() if outer is None else outer.path
        if self._policy.tolerant and not self._policy.partial and self._table.construction is None:
            self._table = Table(self._table.gradients, self._table.within, layers.Construction(path))
        stock = {
            key: name for key, name in op_tables.stock_overrides().items() if key in self._table.gradients
        }
        if outer is None:
            return Rules((self._table,), path, self.notes, stock, self)
        return Rules((*outer.tables, self._table), path, self.notes, {**outer.stock, **stock}, self)

    def leave(self) -> None:
        if self.is_open and self.outer is not None:
            self.outer.notes.extend(self.notes)
        super().leave()

    def finish(self) -> None:
        policy = self._policy
        if self._table.construction is not None and self._keep_in_new_models():
            policy = dataclasses.replace(policy, partial=True)
        if not origin.is_building_a_model():  # Else the scope is in a layer, and is judged when that runs.
            report(self._table, list(self.notes), policy)

    def _keep_in_new_models(self) -> bool:
        """Give the rules to the Keras models that were built in the scope, and say if there were any."""
        keepers, lost = self._table.construction.outcome()
        for layer, within in keepers:
            kept = _Kept(
                Table(self._table.gradients, None if within is None else Within(within)), self._policy
            )
            layers.decorate_call(layer, functools.partial(decorated, kept))
        if lost:
            state.warn(
                f"{', '.join(map(repr, lost))} did not keep the rules of gradient_override_map: only "
                "layers and models that are created in the scope do. Use tfgrad2.keras.with_overrides on "
                "the finished model."
            )
        return bool(lost) or any(within != [] for _, within in keepers)


@unconverted
class _Kept(Block):
    """The rules that a layer keeps from the scope in which it was built."""

    def __init__(self, table: Table, policy: Policy) -> None:
        self._table, self._policy = table, dataclasses.replace(policy, partial=True)

    def _entry(self) -> Entry:
        return _Opening(self._table, self._policy)


@unconverted
class Listing(Block):
    """A scope without rules, which only takes notes."""

    def __init__(self) -> None:
        self._opening = _Opening(Table({}, sees_activations=True), Policy(partial=True))

    def _entry(self) -> Entry:
        self_check.require_working_hooks()
        return self._opening

    def ops(self) -> Iterator[tuple[LayerId | None, str]]:
        """Each key that would have matched, with its innermost layer."""
        for note in self._opening.notes:
            is_op = op_tables.is_op_type(note.subject) and not _PLUMBING.fullmatch(note.subject)
            if note.subject in ACTIVATIONS or (
                is_op and not note.discrete and op_tables.has_inputs(note.subject)
            ):
                yield note.path[-1] if note.path else None, note.subject


@unconverted
def override_gradients(rules: RuleMapping, *, strict: bool = False, within: Layers | None = None) -> Scope:
    """Replace the gradients of built-in ops, activations or layers, as a context manager or a decorator.

    The scope covers the forward ops that run or are built inside it, wherever the gradient is taken later.

    >>> x = tf.constant([0.3, 1.6])
    >>> with tf.GradientTape() as tape, tfgrad2.override_gradients({"Round": lambda op, dy: 2 * dy}):
    ...     tape.watch(x)
    ...     y = tf.round(x)
    >>> tape.gradient(y, x).numpy().tolist()
    [2.0, 2.0]

    Args:
        rules: A dict. Each key is an op type, as in `tf.raw_ops`; the activation `"gelu"`, `"silu"` or
            `"hard_silu"`; or a Keras layer class. Each value is TensorFlow code `rule(op, *dys)` that returns
            one gradient per input, the name of a registered gradient or of a built-in op, or None for the
            op's own gradient. `op` is an `OverriddenOp`.
        strict: Raise `ContractError` on leaving the scope if a key's rule could run nowhere.
        within: A Keras layer, a layer's name or class, or a list of these. The rules then reach only what
            runs during the calls of those layers.

    Returns:
        The scope. It can be entered many times, nested, and from several threads.

    Raises:
        ContractError: A key or a gradient's name is unknown.
        UnsupportedError: A rule cannot be applied to an op that it matches.
    """
    return Scope(rules, strict=strict, within=within)


def innermost_rule(op_type: str) -> Rule | None:
    """The rule in force for code that stands in for an op of this type, which then counts as matched."""
    rules = state.current()
    if rules is None or op_type not in rules.gradients:
        return None
    return cast("Rule | None", eager.stand_in(rules, op_type))
