"""The rules in force on this thread."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

#: `gradient(op, *dys)`, as in `tf.RegisterGradient`. It is hashable, and equal ones share traces.
Gradient = Callable[..., Any]

#: Stand in `Rules.seen` for code whose ops only show when a graph runs, and for an imported backward pass.
UNSEEN = "<unseen>"
STORED_GRADIENTS = "<stored gradients>"


@dataclass(frozen=True, eq=False)
class Rules:
    """The open scopes of one thread, merged so that the innermost wins.

    Attributes:
        gradients: By op type. None asks for the op's own gradient.
        seen: Collects the type of each forward op that the rules could have reached.
        stock: The entries of `Graph.gradient_override_map` that lie outside these rules, and so lose.
    """

    gradients: Mapping[str, Gradient | None]
    seen: set[str] = field(default_factory=set)
    stock: Mapping[str, str] = field(default_factory=dict)

    @property
    def key(self) -> frozenset[tuple[str, Gradient | None]]:
        """Equal for rules that give the same gradients."""
        return frozenset(self.gradients.items())


class _Thread(threading.local):
    rules: Rules | None = None


thread = _Thread()


class suspended:
    """A context in which no scope that this thread has open reaches any op."""

    __slots__ = ("_rules",)

    def __enter__(self) -> None:
        self._rules = thread.rules
        thread.rules = None

    def __exit__(self, *exception: object) -> None:
        thread.rules = self._rules
