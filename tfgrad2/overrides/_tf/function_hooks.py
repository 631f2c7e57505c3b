"""Override ops in traced functions, and leave the traces that outlive the scope untouched.

A call in a scope goes to a twin of the function: a copy that is traced or tagged for one set of rules.
"""

from __future__ import annotations

import collections
import copy
import functools
import re
import threading
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Hashable

import tensorflow as tf

from tfgrad2._tf import graph_state
from tfgrad2.overrides._tf import eager, origin, stored
from tfgrad2.overrides._tf.patches import HookedCall, PrivateModule, find, hook
from tfgrad2.overrides._tf.state import BUILDING, Lifetime, Notes, Override, Rules, using, warn

def_function = PrivateModule("eager.def_function", "Function")
wrap_function = PrivateModule("eager.wrap_function", "VariableHolder")
loading = PrivateModule("saved_model.function_deserialization", "RestoredFunction")

KEPT_TWINS = 8
_KEPT_LAYERS = 256
_RANDOM = re.compile(r"Random|Multinomial|(Parameterized)?TruncatedNormal|\w+CandidateSampler")
_lock = threading.Lock()

Make = Callable[[Any, Rules], Any]
Snapshots = Dict[Override, Any]


@dataclass(eq=False)
class _Twin:
    """A copy of a function for a call from `layer`, and its notes, whose paths start at that call."""

    function: Any
    layer: str | None
    notes: Notes = field(default_factory=Notes)
    ruled: set[str] = field(default_factory=set)
    names_its_caller: bool = False
    is_random: bool = False

    def learn(self, rules: Rules, notes: Notes) -> None:
        """Take in the notes of a new trace, made under `rules`."""
        if not notes:
            return
        relative = [note._replace(path=note.path[len(rules.path) :]) for note in notes]
        keys = {key for table in rules.tables for key, rule in table.gradients.items() if rule is not None}
        ruled = [note for note in relative if note.keyed and note.subject in keys]
        with _lock:  # Other threads may be reading the old ones.
            self.notes = Notes(dict.fromkeys([*self.notes, *relative]))
            self.ruled = self.ruled | {note.subject for note in ruled}
        self.names_its_caller |= any(not note.path for note in ruled)
        self.is_random |= any(_RANDOM.match(note.subject) for note in notes)


class _Family:
    """The twins for one set of rules: one, or one for each calling layer if that is an `op.layer`.

    A trace holds the Python values that its rules read as constants, so it serves only while they last.
    """

    def __init__(self, rules: Rules, snapshots: Snapshots) -> None:
        self.rules = Rules(rules.tables, rules.path, Notes(), {}, Lifetime())
        self.snapshots = snapshots
        self.fingerprint = _fingerprint(rules, snapshots)
        self.twins: dict[str | None, _Twin] = {}
        #: For each rule, the values that change as the function is called, such as a log that the rule keeps.
        self.written: dict[Override, set[Any]] = collections.defaultdict(set)

    def is_stale(self, now: Snapshots) -> bool:
        """Whether a rule that the function uses would now read other values."""
        ruled = set().union(*(twin.ruled for twin in list(self.twins.values())))
        used = {table.gradients.get(key) for table in self.rules.tables for key in ruled}
        return any(
            now[rule].changes(self.snapshots[rule], self.written[rule]) for rule in now if rule in used
        )

    def take_in_writes(self, before: Snapshots) -> None:
        """After a call, note the changes that it has made. They are no reason to trace again."""
        for rule, snapshot in before.items():
            if snapshot.can_change and rule in self.snapshots:
                self.written[rule] = self.written[rule] | rule.snapshot().changes(snapshot)


class _Families(collections.OrderedDict):  # type: ignore[type-arg]
    """The twins of one function, which holds them; the least recently used rules come first."""

    def __init__(self) -> None:
        super().__init__()
        self.made: collections.Counter[frozenset[str]] = collections.Counter()

    def __reduce__(self) -> Any:
        return _Families, ()  # A copy or a pickle of the function starts without any.

    def of(self, rules: Rules, now: Snapshots) -> _Family:
        key = rules.key()
        family = self.get(key)
        if family is None or family.is_stale(now):
            stale = self.pop(key, None)
            key, family = self._equivalent(key, rules, now)
            if stale is not None and not family.twins:
                family.written = stale.written
        with _lock:
            family = self.setdefault(key, family)
            self.move_to_end(key)
            dropped = self.popitem(last=False) if len(self) > KEPT_TWINS else None
        del dropped  # Its finalisers run outside the lock.
        return family

    def _equivalent(self, key: Hashable, rules: Rules, now: Snapshots) -> tuple[Hashable, _Family]:
        """The entry whose rules still have the same code and captured values as `rules`; else a new one."""
        new = _Family(rules, now)
        with _lock:
            entries = list(self.items())
        for other, old in entries:
            if old.fingerprint == new.fingerprint:
                present = _snapshots(old.rules)
                if _fingerprint(old.rules, present) == old.fingerprint and not old.is_stale(present):
                    return other, old
        self.made[_op_types(rules)] += 1
        return key, new


def _snapshots(rules: Rules) -> Snapshots:
    found = {rule for table in rules.tables for rule in table.gradients.values() if rule is not None}
    return {rule: rule.snapshot() for rule in found}


def _fingerprint(rules: Rules, snapshots: Snapshots) -> Hashable:
    """Equal for rules with the same code and values. One with hidden state only equals itself."""
    return rules.key(lambda rule: snapshots[rule].fingerprint() or rule)


def _op_types(rules: Rules) -> frozenset[str]:
    return frozenset(key for table in rules.tables for key in table.gradients)


def _call_twin(rules: Rules, call: HookedCall, make: Make, traces: bool) -> Any:
    """Call a twin, which gets its overrides from `make`, or, if it `traces`, from the call."""
    function = call.args[0]
    notes = Notes()
    families = vars(function).get("_tfgrad2_twins")
    if families is None:
        families = vars(function).setdefault("_tfgrad2_twins", _Families())
    before = _snapshots(rules)
    family = families.of(rules, before)
    twins, inner = family.twins, rules.noting_in(notes)
    twin = twins.get(rules.layer) or next((t for t in list(twins.values()) if not t.names_its_caller), None)
    is_new = twin is None
    if twin is None:
        with using(None):
            twin = _Twin(make(function, inner), rules.layer)
        twin.learn(rules, notes)
        if len(twins) >= _KEPT_LAYERS:
            twins.clear()
        twin = twins.setdefault(rules.layer, twin)
    if not tf.executing_eagerly():
        graph_state.keep_alive(twin)
    try:
        result = call.with_argument(0, "self", twin.function).proceed_under(inner if traces else None)
    finally:
        twin.learn(rules, notes)
        family.take_in_writes(before)
        if twin.names_its_caller and twin.layer != rules.layer:  # A shared twin has just been traced anew.
            twins.pop(twin.layer, None)
    if origin.is_building_a_model():
        rules.note(BUILDING)
    elif rules.path:
        rules.notes.extend(note._replace(path=rules.path + note.path) for note in twin.notes)
    else:
        rules.notes.extend(twin.notes)
    eager.refuse_forward_mode(result, twin.ruled)
    if is_new and twin.is_random:
        _warn_of_repeated_draws(function, families.made[_op_types(rules)] >= 3, len(twins) > 1)
    return result


def _warn_of_repeated_draws(function: Any, for_each_step: bool, for_each_layer: bool) -> None:
    name = getattr(function, "__name__", None) or getattr(function, "name", "")
    effect = "With a seed, every new trace repeats the same draws, such as one dropout mask."
    if for_each_step:
        warn(
            f"The function {name!r} has random ops, and is traced again and again because the rules keep "
            f"changing. {effect} Make the rule once, and keep the values that change in a tf.Variable."
        )
    elif for_each_layer:
        warn(
            f"The function {name!r} has random ops, and is traced again for each layer that calls it in a "
            f"scope. {effect} Move the random ops, or the overridden ones, out of that function."
        )


@hook("eager.def_function:Function.__call__")
def _call_function(rules: Rules, call: HookedCall) -> Any:
    return _call_twin(rules, call, _untraced_function, traces=True)


def _untraced_function(function: Any, rules: Rules) -> Any:
    python_function = function._python_function
    if isinstance(function, loading.RestoredFunction):
        return loading.RestoredFunction(
            python_function, function._name, function.function_spec, function.concrete_functions
        )
    if hasattr(function, "_clone"):
        return function._clone(python_function)
    twin = copy.copy(function)  # Up to 2.0.
    twin._created_variables = twin._stateful_fn = twin._stateless_fn = twin._tfgrad2_twins = None
    return twin


@hook("eager.function:Function.__call__", required=False)
def _call_defun(rules: Rules, call: HookedCall) -> Any:
    """Serves `defun`, the older decorator, on which Keras and `tf.function` are built up to 2.10."""
    if call.calling_module == def_function.Function.__module__ or not _has_defun():
        return call.proceed()
    return _call_twin(rules, call, _untraced_defun, traces=True)


@functools.lru_cache(maxsize=None)
def _has_defun() -> bool:
    return find("eager.function:defun") is not None


def _untraced_defun(function: Any, rules: Rules) -> Any:
    twin = copy.copy(function)
    twin._function_cache = type(function._function_cache)()
    twin._tfgrad2_twins = None
    return twin


@hook("framework.func_graph:func_graph_from_py_func")
def _trace(rules: Rules, call: HookedCall) -> Any:
    if isinstance(call.argument(1, "python_func"), wrap_function.VariableHolder):
        return call.proceed_under(None)  # Like any concrete function, it takes the rules of each call.
    graph = call.proceed()
    graph._tfgrad2_overridden = True
    return graph


@hook("eager.function:ConcreteFunction._call_flat")
def _call_concrete(rules: Rules, call: HookedCall) -> Any:
    if hasattr(call.args[0].graph, "_tfgrad2_overridden"):
        return call.proceed_under(None)
    return _call_twin(rules, call, stored.override_function, traces=False)
