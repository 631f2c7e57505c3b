"""`patch`: the stock TF1 idioms behave as those of `tfgrad2.compat`."""

from __future__ import annotations

import contextlib
import linecache
import sys
import threading
import warnings
from typing import Any, ContextManager, Iterable

import tensorflow as tf

from tfgrad2._base import v1_imports
from tfgrad2._base.frames import module_of
from tfgrad2._tf import stock
from tfgrad2._tf.autograph import unconverted
from tfgrad2.compat import _tf, defun
from tfgrad2.compat.callback import py_func
from tfgrad2.compat.named_gradients import RegisterGradient, gradient_override_map
from tfgrad2.errors import ContractError
from tfgrad2.overrides.rules import Rule
from tfgrad2.overrides.scope import innermost_rule

_lock = threading.RLock()
_in_force: list[_Patch] = []  # Also keeps alive a patch that the caller drops.
_replacements = contextlib.ExitStack()


@unconverted
def patch(v1: Iterable[str] = ()) -> ContextManager[None]:
    """Make stock `gradient_override_map`, `py_func`, `RegisterGradient` and `Defun` behave as those here.

    It is for code that you cannot edit, and holds for the whole process from the call on. As a context
    manager, it is undone when the block ends. TensorFlow's and Keras's own calls are unchanged.

    >>> def quantize(x):
    ...     with tf.compat.v1.get_default_graph().gradient_override_map({"Round": "Identity"}):
    ...         return tf.round(x)
    >>> with tfgrad2.compat.patch():
    ...     tfgrad2.testing.run(quantize, 0.5, mode="eager")[1][0].item()
    1.0

    Args:
        v1: The names of modules and packages, not yet imported, for which `import tensorflow` gives
            `tensorflow.compat.v1`.

    Returns:
        A context manager that undoes the patch. Without a `with` block, the patch stays.

    Raises:
        ContractError: An item of `v1` is no module name.
        UnsupportedError: This TensorFlow lacks a private name that the patch needs.
    """
    names = [v1] if isinstance(v1, str) or not isinstance(v1, Iterable) else list(v1)
    for name in names:
        if not v1_imports.is_module_name(name):
            raise ContractError(f"patch(v1=...) takes module names, such as ['lucid'], but got {name!r}.")
    _warn_of_imported(names)
    return _Patch(names)


@unconverted
class _Patch:
    """One call of `patch`. The idioms stay replaced until every such call is undone."""

    def __init__(self, v1: list[str]) -> None:
        self._imports = contextlib.ExitStack()
        with _lock:
            if not _in_force:
                _replacements.enter_context(_replace_idioms())
            _in_force.append(self)
            self._imports.enter_context(v1_imports.redirected(v1))

    def __enter__(self) -> None:
        if self not in _in_force:
            raise ContractError("This patch has been undone. Call patch() again for another block.")

    def __exit__(self, *exception: object) -> None:
        with _lock:
            self._imports.close()
            if self in _in_force:
                _in_force.remove(self)
            if not _in_force:
                _replacements.close()


def _warn_of_imported(names: list[str]) -> None:
    if not names or hasattr(tf, "placeholder"):
        return
    for module_name, module in list(sys.modules.items()):
        is_named = any(f"{module_name}.".startswith(f"{name}.") for name in names)
        if is_named and any(value is tf for value in getattr(module, "__dict__", {}).values()):
            message = f"{module_name} has imported TensorFlow already, and keeps TF2's names. Patch first."
            warnings.warn(message, stacklevel=3)
            return


def _replace_idioms() -> contextlib.ExitStack:
    """Replace all the stock idioms, or none if one replacement fails."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(stock.method_replaced(tf.Graph, "gradient_override_map", _override_map))
        undo.enter_context(stock.method_replaced(tf.RegisterGradient, "__call__", _register))
        undo.enter_context(stock.function_replaced(tf.compat.v1.py_func, _py_func))
        undo.enter_context(stock.function_replaced(tf.numpy_function, _numpy_function))
        undo.enter_context(stock.eager_graph_replaced(_graph_of))
        for defun_class in _tf.defun_classes():
            undo.enter_context(stock.method_replaced(defun_class, "__call__", _call_defun))
        return undo.pop_all()


def _override_map(original: Any, caller: Any, graph: Any, op_type_map: Any) -> Any:
    return gradient_override_map(op_type_map)


def _register(original: Any, caller: Any, registration: Any, f: Any) -> Any:
    return RegisterGradient(stock.name_to_register(registration))(f)


def _call_defun(original: Any, caller: Any, *args: Any, **kwargs: Any) -> Any:
    return defun.call(original, *args, **kwargs)


def _py_func(original: Any, caller: Any, *args: Any, **kwargs: Any) -> Any:
    return py_func(*args, **kwargs)


def _numpy_function(original: Any, caller: Any, *args: Any, **kwargs: Any) -> Any:
    """`py_func` where it is part of TF1 code. TF2 code may rely on what the stock function does eagerly."""
    is_decorator = len(args) < 2 and kwargs.get("inp") is None
    if is_decorator or not (v1_imports.is_chosen(caller.f_globals) or _is_in_the_idiom(caller)):
        return original(*args, **kwargs)
    if len(args) == 4 and not isinstance(args[3], bool):  # In TF1 the fourth argument is the name.
        return py_func(args[0], args[1], args[2], name=args[3], **kwargs)
    return py_func(*args, **kwargs)


def _is_in_the_idiom(caller: Any) -> bool:
    """Whether a scope for callbacks is open, or a rule is running."""
    if any(innermost_rule(op_type) is not None for op_type in ("PyFunc", "PyFuncStateless")):
        return True
    return any(module_of(frame) == Rule.__module__ for frame in stock.stack(caller))


def _graph_of(original: Any, caller: Any, tensor: Any) -> Any:
    """Give TF1 code a stand-in for `x.graph` of an eager tensor.

    `hasattr(x, "graph")` stays false, because programs use it to recognise eager tensors.
    """
    names, path = caller.f_code.co_names, caller.f_globals.get("__file__") or caller.f_code.co_filename
    if "graph" in names and (
        v1_imports.is_chosen(caller.f_globals)
        or "gradient_override_map" in names
        or any("gradient_override_map" in line for line in linecache.getlines(path))
    ):
        return _CurrentGraph()
    return original(tensor)


@unconverted
class _CurrentGraph:
    """Stands for an eager tensor's graph. Entering it leaves eager execution on."""

    def as_default(self) -> ContextManager[Any]:
        return contextlib.nullcontext(self)

    def gradient_override_map(self, op_type_map: Any) -> Any:
        return gradient_override_map(op_type_map)

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.compat.v1.get_default_graph(), name)
