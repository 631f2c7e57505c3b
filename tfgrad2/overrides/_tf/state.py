"""The rules in force in this thread and asyncio task, and the notes that the hooks take for them.

This module is on the path of every eager op, and uses nothing of TensorFlow.
"""

from __future__ import annotations

import asyncio
import sys
import threading
import warnings
from typing import Any, Callable, Dict, Hashable, Iterable, Mapping, NamedTuple, Tuple

from typing_extensions import Protocol

from tfgrad2._base.frames import LIBRARIES, module_of
from tfgrad2._base.scopes import OWN_GRADIENT as OWN_GRADIENT
from tfgrad2._base.scopes import innermost
from tfgrad2.errors import OverrideWarning

#: `gradient(op, *dys)`, as in `tf.RegisterGradient`.
Gradient = Callable[..., Any]


# Events that are noted in the place of an op type.
LAYER = "<a layer ran>"
BUILDING = "<a Keras model was built>"
BACKWARD = "<a backward pass ran>"
TAPE = "<a tape was opened>"
UNSEEN = "<ops will only show when the graph runs>"
STORED_GRADIENTS = "<a backward pass was imported>"
RECTIFIER = "<a rectifier that is made of other ops ran>"
STORED = "<a concrete function, a loaded one or a GraphDef ran>"
UNCLEAR_NAME = "<a stored name scope may be a layer's second call>"

#: The keys of the activations that are several ops, by each of their names.
ACTIVATIONS = {
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "hard_silu": "hard_silu",
    "hard_swish": "hard_silu",
}


class LayerKey(str):
    """The key of a layer class. As a string it is what messages call it, and never an op type."""

    kind: type

    def __new__(cls, kind: type) -> LayerKey:
        key = super().__new__(cls, f"the layer class {kind.__name__}")
        key.kind = kind
        return key

    def __reduce__(self) -> Any:
        return LayerKey, (self.kind,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerKey) and other.kind is self.kind

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.kind)


class Override(Protocol):
    """What the hooks need of a rule. Equal rules share traces."""

    @property
    def name(self) -> str | None:
        """The registered name by which the user gave it."""

    @property
    def rule(self) -> Gradient | str:
        """The function, or a name that always stands for the same one."""

    @property
    def tolerant(self) -> bool:
        """Whether it comes from `compat`, and so must reach just the ops that it reached in TF1."""

    def __call__(self, op: Any, *dys: Any) -> Any: ...

    def in_layer(self, layer: str | None) -> Override: ...

    def snapshot(self) -> Any: ...


class LayerId(NamedTuple):
    """A running Keras layer. One in a stored function has only a name."""

    name: str
    address: int | None
    kind: type | None = None


#: The layers that are running, outermost first.
Path = Tuple[LayerId, ...]


class Note(NamedTuple):
    """An op or an event in a scope.

    Attributes:
        path: Where it happened.
        subject: The op type, or one of the events above.
        keyed: Whether a scope had a key for it there.
        obstacle: Why its rule cannot run, and what to do about it. For an activation that has no key, the op
            types inside it that got a rule.
        discrete: Whether it only handles bool and integer tensors, so that nobody expects a gradient.
    """

    path: Path
    subject: str
    keyed: bool = False
    obstacle: str | None = None
    discrete: bool = False


class Notes(Dict[Note, None]):
    """A set of notes that keeps their order."""

    def add(self, note: Note) -> None:
        self[note] = None

    def extend(self, notes: Iterable[Note]) -> None:
        self.update(dict.fromkeys(notes))


class Within:
    """The layers, layer classes and names of layers to which a scope is confined."""

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = tuple(members)
        self._names = frozenset(member for member in self.members if isinstance(member, str))
        self._classes = tuple(member for member in self.members if isinstance(member, type))
        layers = [member for member in self.members if not isinstance(member, (str, type))]
        self.stored_names = self._names.union(layer.name for layer in layers)
        ids = [LayerId(layer.name, id(layer), type(layer)) for layer in layers]
        self._ids = frozenset([*ids, *(LayerId(name, None) for name in self.stored_names)])
        self.key = self._names, self._ids, self._classes

    def covers(self, path: Path) -> bool:
        if not self._ids.isdisjoint(path):
            return True
        if self._classes and any(layer.kind and issubclass(layer.kind, self._classes) for layer in path):
            return True
        return bool(self._names) and not self._names.isdisjoint([layer.name for layer in path])


class Table:
    """The rules of one open scope.

    Attributes:
        gradients: By op type, activation or `LayerKey`. None asks for the op's own gradient.
        within: None if they apply everywhere.
        construction: A `layers.Construction`, if Keras models that are built in the scope keep its rules.
        sees_activations: Whether the scope needs to know when an activation of several ops runs.
        layer_keys: The keys that are layer classes.
    """

    def __init__(
        self,
        gradients: Mapping[str, Override | None],
        within: Within | None = None,
        construction: Any = None,
        sees_activations: bool = False,
    ) -> None:
        self.gradients, self.within, self.construction = gradients, within, construction
        self.sees_activations = sees_activations or not ACTIVATIONS.keys().isdisjoint(gradients)
        self.layer_keys = [key for key in gradients if isinstance(key, LayerKey)]

    def covers(self, path: Path) -> bool:
        return self.within is None or self.within.covers(path)


def current_task() -> Any:
    return None if asyncio._get_running_loop() is None else asyncio.current_task()


class Lifetime:
    """When and for whom some rules hold. A context variable alone would pass them on to new tasks."""

    is_open = False
    thread: int | None = None
    task: Any = None
    outer: Rules | None = None

    def holds_here(self) -> bool:
        if not self.is_open or self.thread != threading.get_ident():
            return False
        return self.task is None or self.task is current_task()


class Rules:
    """The open scopes at one point of the forward pass. An instance never changes.

    Attributes:
        tables: The scopes, outermost first.
        path: The layers that are running.
        gradients: The tables that cover `path`, merged so that the innermost wins.
        notes: Collects what the innermost scope reports on when it closes.
        stock: The entries of `Graph.gradient_override_map` that lie outside these rules, and so lose.
    """

    __slots__ = ("gradients", "lifetime", "notes", "path", "stock", "tables")

    def __init__(
        self,
        tables: tuple[Table, ...],
        path: Path,
        notes: Notes,
        stock: Mapping[str, str],
        lifetime: Lifetime,
    ) -> None:
        self.tables, self.path, self.notes, self.stock, self.lifetime = tables, path, notes, stock, lifetime
        self.gradients: dict[str, Override | None] = {}
        for table in tables:
            if table.covers(path):
                if table.layer_keys:
                    self._drop_subclasses(tuple(key.kind for key in table.layer_keys))
                self.gradients.update(table.gradients)

    def _drop_subclasses(self, classes: tuple[type, ...]) -> None:
        """An inner scope's key for a class also beats an outer scope's for one of its subclasses."""
        for key in list(self.gradients):
            if isinstance(key, LayerKey) and issubclass(key.kind, classes):
                del self.gradients[key]

    @property
    def sees_activations(self) -> bool:
        return any(table.sees_activations for table in self.tables)

    @property
    def layer(self) -> str | None:
        return self.path[-1].name if self.path else None

    def entering(self, *layers: LayerId) -> Rules:
        return Rules(self.tables, self.path + layers, self.notes, self.stock, self.lifetime)

    def noting_in(self, notes: Notes) -> Rules:
        return Rules(self.tables, self.path, notes, self.stock, self.lifetime)

    def note(
        self, subject: str, keyed: bool = False, obstacle: str | None = None, discrete: bool = False
    ) -> None:
        self.notes[Note(self.path, subject, keyed, obstacle, discrete)] = None

    def key(self, identify: Callable[[Override], object] = lambda rule: rule) -> Hashable:
        """Equal for rules that give the same gradients, here and in any layer that is called from here."""

        def frozen(gradients: Mapping[str, Override | None]) -> Hashable:
            return frozenset((op_type, rule and identify(rule)) for op_type, rule in gradients.items())

        waiting = [not table.covers(self.path) for table in self.tables]
        rest = zip(self.tables, waiting) if any(waiting) else ()
        return (
            frozen(self.gradients),
            self.sees_activations,
            tuple(
                (frozen(table.gradients), waits and table.within and table.within.key)
                for table, waits in rest
            ),
        )


def current() -> Rules | None:
    """The rules in force, or None outside every scope."""
    rules: Rules | None = innermost.get()
    while rules is not None and not rules.lifetime.holds_here():
        rules = rules.lifetime.outer
    return rules


class using:
    """A context with other rules of the open scopes in force, or with None."""

    __slots__ = ("_previous", "_rules")

    def __init__(self, rules: Rules | None) -> None:
        self._rules = rules

    def __enter__(self) -> None:
        self._previous = innermost.get()
        innermost.set(self._rules)

    def __exit__(self, *exception: object) -> None:
        innermost.set(self._previous)


def warn(message: str) -> None:
    """Give an `OverrideWarning` at the nearest line of the user's code."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and module_of(frame).partition(".")[0] in (*LIBRARIES, "tfgrad2", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OverrideWarning, stacklevel=level)
