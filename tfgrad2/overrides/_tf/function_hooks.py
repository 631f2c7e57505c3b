"""Override ops in traced functions, and leave the traces that outlive the scope untouched.

A call in a scope goes to a copy of the function, which is traced or tagged for one set of rules.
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

KEPT_TRACES = 8
_KEPT_LAYERS = 256
_RANDOM = re.compile(r"Random|Multinomial|(Parameterized)?TruncatedNormal|\w+CandidateSampler")
_lock = threading.Lock()

Make = Callable[[Any, Rules], Any]
Snapshots = Dict[Override, Any]


@dataclass(eq=False)
class _Retraced:
    """A copy of a function for a call from `layer`, and its notes, whose paths start at that call."""

    function: Any
    layer: str | None
    notes: Notes = field(default_factory=Notes)
    ruled: set[str] = field(default_factory=set)
    depends_on_layer: bool = False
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
        self.depends_on_layer |= any(not note.path for note in ruled)
        self.is_random |= any(_RANDOM.match(note.subject) for note in notes)


class _Copies:
    """The copies for one set of rules: one, or one for each calling layer if that is an `op.layer`.

    A trace holds the Python values that its rules read as constants, so it serves only while they last.
    """

    def __init__(self, rules: Rules, snapshots: Snapshots) -> None:
        self.rules = Rules(rules.tables, rules.path, Notes(), {}, Lifetime())
        self.snapshots = snapshots
        self.fingerprint = _fingerprint(rules, snapshots)
        self.by_layer: dict[str | None, _Retraced] = {}
        #: For each rule, the values that change as the function is called, such as a log that the rule keeps.
        self.written: dict[Override, set[Any]] = collections.defaultdict(set)

    def is_stale(self, now: Snapshots) -> bool:
        """Whether a rule that the function uses would now read other values."""
        ruled = set().union(*(retraced.ruled for retraced in list(self.by_layer.values())))
        used = {table.gradients.get(key) for table in self.rules.tables for key in ruled}
        return any(
            now[rule].changes(self.snapshots[rule], self.written[rule]) for rule in now if rule in used
        )

    def take_in_writes(self, before: Snapshots) -> None:
        """After a call, note the changes that it has made. They are no reason to trace again."""
        for rule, snapshot in before.items():
            if snapshot.can_change and rule in self.snapshots:
                self.written[rule] = self.written[rule] | rule.snapshot().changes(snapshot)


class _Cache(collections.OrderedDict):  # type: ignore[type-arg]
    """The copies of one function, which holds them; the least recently used rules come first."""

    def __init__(self) -> None:
        super().__init__()
        self.made: collections.Counter[frozenset[str]] = collections.Counter()

    def __reduce__(self) -> Any:
        return _Cache, ()  # A copy or a pickle of the function starts without any.

    def of(self, rules: Rules, now: Snapshots) -> _Copies:
        key = rules.key()
        copies = self.get(key)
        if copies is None or copies.is_stale(now):
            stale = self.pop(key, None)
            key, copies = self._equivalent(key, rules, now)
            if stale is not None and not copies.by_layer:
                copies.written = stale.written
        with _lock:
            copies = self.setdefault(key, copies)
            self.move_to_end(key)
            dropped = self.popitem(last=False) if len(self) > KEPT_TRACES else None
        del dropped  # Its finalisers run outside the lock.
        return copies

    def _equivalent(self, key: Hashable, rules: Rules, now: Snapshots) -> tuple[Hashable, _Copies]:
        """The entry whose rules still have the same code and captured values as `rules`; else a new one."""
        new = _Copies(rules, now)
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


def _call_copy(rules: Rules, call: HookedCall, make: Make, traces: bool) -> Any:
    """Call a copy, which gets its overrides from `make`, or, if it `traces`, from the call."""
    function = call.args[0]
    notes = Notes()
    cache = vars(function).get("_tfgrad2_copies")
    if cache is None:
        cache = vars(function).setdefault("_tfgrad2_copies", _Cache())
    before = _snapshots(rules)
    copies = cache.of(rules, before)
    by_layer, inner = copies.by_layer, rules.noting_in(notes)
    retraced = by_layer.get(rules.layer) or next(
        (t for t in list(by_layer.values()) if not t.depends_on_layer), None
    )
    is_new = retraced is None
    if retraced is None:
        with using(None):
            retraced = _Retraced(make(function, inner), rules.layer)
        retraced.learn(rules, notes)
        if len(by_layer) >= _KEPT_LAYERS:
            by_layer.clear()
        retraced = by_layer.setdefault(rules.layer, retraced)
    if not tf.executing_eagerly():
        graph_state.keep_alive(retraced)
    try:
        result = call.with_argument(0, "self", retraced.function).proceed_under(inner if traces else None)
    finally:
        retraced.learn(rules, notes)
        copies.take_in_writes(before)
        if (
            retraced.depends_on_layer and retraced.layer != rules.layer
        ):  # A shared copy has just been traced anew.
            by_layer.pop(retraced.layer, None)
    if origin.is_building_a_model():
        rules.note(BUILDING)
    elif rules.path:
        rules.notes.extend(note._replace(path=rules.path + note.path) for note in retraced.notes)
    else:
        rules.notes.extend(retraced.notes)
    eager.refuse_forward_mode(result, retraced.ruled)
    if is_new and retraced.is_random:
        _warn_of_repeated_draws(function, cache.made[_op_types(rules)] >= 3, len(by_layer) > 1)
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
    return _call_copy(rules, call, _untraced_function, traces=True)


def _untraced_function(function: Any, rules: Rules) -> Any:
    python_function = function._python_function
    if isinstance(function, loading.RestoredFunction):
        return loading.RestoredFunction(
            python_function, function._name, function.function_spec, function.concrete_functions
        )
    if hasattr(function, "_clone"):
        return function._clone(python_function)
    retraced = copy.copy(function)  # Up to 2.0.
    retraced._created_variables = retraced._stateful_fn = retraced._stateless_fn = (
        retraced._tfgrad2_copies
    ) = None
    return retraced


@hook("eager.function:Function.__call__", required=False)
def _call_defun(rules: Rules, call: HookedCall) -> Any:
    """Serves `defun`, the older decorator, on which Keras and `tf.function` are built up to 2.10."""
    if call.calling_module == def_function.Function.__module__ or not _has_defun():
        return call.proceed()
    return _call_copy(rules, call, _untraced_defun, traces=True)


@functools.lru_cache(maxsize=None)
def _has_defun() -> bool:
    return find("eager.function:defun") is not None


def _untraced_defun(function: Any, rules: Rules) -> Any:
    retraced = copy.copy(function)
    retraced._function_cache = type(function._function_cache)()
    retraced._tfgrad2_copies = None
    return retraced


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
    return _call_copy(rules, call, stored.override_function, traces=False)
