"""The live ops of this process, by `export_name`."""

from __future__ import annotations

import gc
import threading
import weakref
from typing import Any, Callable

from tfgrad2._base import pickles
from tfgrad2._base.user_functions import Wrapper
from tfgrad2.errors import ContractError

#: The recipes, such as `reverse_gradient`, by the names under which Keras files store them.
recipes: dict[str, Callable[..., Any]] = {}

_lock = threading.Lock()
_names: weakref.WeakKeyDictionary[Any, tuple[str, object]] = weakref.WeakKeyDictionary()


def register(op: Any, export_name: str, identity: object) -> None:
    """Ops of one `identity` are copies of each other, and count as one."""
    with _lock:
        _names[op] = export_name, identity


class Named(Wrapper):
    """A plain function that is stored by name."""

    def __init__(self, function: Callable[..., Any], export_name: str) -> None:
        super().__init__(function)
        self.export_name = export_name
        register(self, export_name, id(function))

    def __reduce__(self) -> Any:
        return pickles.build, ("export.names", "Named", (self._function, self.export_name))


def unnamed(function: Any) -> Any:
    return function._function if isinstance(function, Named) else function


def find(export_name: str) -> Any:
    """The one live op of that name."""
    if len(_live(export_name)) > 1:
        gc.collect()  # An op that was defined again may linger in a cycle.
    found = _live(export_name)
    if not found:
        raise ContractError(
            f"No op with export_name={export_name!r} is defined in this process. Import the module that "
            "defines it, and keep a reference to the op, before you load a model that holds it."
        )
    if len(found) > 1:
        raise ContractError(
            f"{len(found)} live ops share export_name={export_name!r}, so a file cannot tell which is "
            "meant. Give each its own name, or delete the ones that are out of date."
        )
    return found[0]


def _live(export_name: str) -> list[Any]:
    with _lock:
        return list({identity: op for op, (name, identity) in _names.items() if name == export_name}.values())
