"""All that an op knows of `override_gradients`: whether a scope is open, and how to keep it out."""

from __future__ import annotations

import contextvars
from typing import Any

#: What `suspended` notes in the open scope, whose report then explains why a rule did not match.
OWN_GRADIENT = "<code with a custom gradient ran>"

#: The `Rules` of the innermost open scope, or None.
innermost: contextvars.ContextVar[Any] = contextvars.ContextVar("tfgrad2.rules", default=None)


class suspended:
    """A context for code that brings its own gradient. No open scope reaches its ops."""

    __slots__ = ("_rules",)

    def __enter__(self) -> None:
        rules = self._rules = innermost.get()
        if rules is not None:
            rules.note(OWN_GRADIENT)
            innermost.set(None)

    def __exit__(self, *exception: object) -> None:
        if self._rules is not None:
            innermost.set(self._rules)
