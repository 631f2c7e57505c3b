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
        self.export_name, self.identity = export_name, id(function)
        register(self, export_name, self.identity)

    def __reduce__(self) -> Any:
        return pickles.build, ("export.names", "Named", (self._function, self.export_name))


def unnamed(function: Any) -> Any:
    return function._function if isinstance(function, Named) else function


def find(export_name: str) -> Any:
    """The one live op of that name, for loading."""
    if is_shared(export_name):
        raise _shared_error(export_name, "Give each its own name, or delete the ones that are out of date.")
    for op, _ in _live(export_name):
        return op
    raise ContractError(
        f"No op with export_name={export_name!r} is defined in this process. Import the module that "
        "defines it, and keep a reference to the op, before you load a model that holds it."
    )


def is_shared(export_name: str) -> bool:
    """Whether several live ops have that name."""
    if _count(export_name) > 1:
        gc.collect()  # An op that was defined again may linger in a cycle.
    return _count(export_name) > 1


def check_newest(export_name: str, identity: object) -> None:
    """Refuse to save an op whose name a later op has taken, since a file would load as that one.

    The newest op may be saved although earlier ones live, as they do when a notebook cell runs again.
    """
    if _is_replaced(export_name, identity):
        gc.collect()
    if _is_replaced(export_name, identity):
        advice = "Only the newest can be saved. Build the model again with it, or give each its own name."
        raise _shared_error(export_name, advice)


def _is_replaced(export_name: str, identity: object) -> bool:
    return any(newest != identity for _, newest in _live(export_name)[-1:])


def _shared_error(export_name: str, advice: str) -> ContractError:
    return ContractError(
        f"{_count(export_name)} live ops share export_name={export_name!r}, so a file cannot tell which is "
        f"meant. {advice}"
    )


def _count(export_name: str) -> int:
    return len({identity for _, identity in _live(export_name)})


def _live(export_name: str) -> list[tuple[Any, object]]:
    """Each op of that name with its identity, oldest first."""
    with _lock:
        return [(op, identity) for op, (name, identity) in _names.items() if name == export_name]
