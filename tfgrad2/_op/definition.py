"""An op's definition: the arguments of `with_gradient`, checked so that a bad one fails where it is given."""

from __future__ import annotations

import contextlib
import inspect
import threading
import uuid
from dataclasses import dataclass, field
from typing import Any, Callable

import numpy as np

from tfgrad2._base import structure
from tfgrad2._base.user_functions import Wrapper, is_tf_fn, signature_of, unmarked
from tfgrad2._op import arrays
from tfgrad2.errors import ContractError
from tfgrad2.op import DerivedGradient
from tfgrad2.shapes import rules

_DEFAULTS = {
    **dict.fromkeys(("shape", "dtype", "compute_dtype", "in_axes", "jvp", "name", "export_name")),
    **{"saves": False, "vectorized": False, "stateful": True, "saves_handle": False},
}


@dataclass(frozen=True, eq=False)
class Definition:
    """The arguments of `with_gradient`, checked and parsed."""

    name: str
    fwd: Callable[..., Any]
    grad: Callable[..., Any]
    jvp: Callable[..., Any] | None
    signature: inspect.Signature | None
    shape: rules.ShapeRule | None  # None for a tf_fn forward without shape=.
    dtypes: Any
    compute_dtype: Any
    saves: bool
    #: For tfgrad2's own ops: a tf_fn grad stays in the graph, and its `op.saved` is the object's handle.
    saves_handle: bool
    in_axes: Any
    vectorized: bool
    stateful: bool
    export_name: str | None
    lock: Any  # Keeps the calls of a stateful op apart. Re-entrant, so that an op can call itself eagerly.
    #: Those of "fwd", "grad" and "jvp" that run outside the graph, as kernels.
    callbacks: frozenset[str]
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)  # Shared with unpickled copies.
    writes: arrays.WriteRecord = field(default_factory=arrays.WriteRecord)

    @property
    def saves_object(self) -> bool:
        """Whether `saved` is a Python object, which only a callback can see."""
        return self.saves and not is_tf_fn(self.fwd)

    @property
    def has_forward_mode(self) -> bool:
        return self.jvp is not None or "grad" not in self.callbacks

    @property
    def roles(self) -> tuple[str, ...]:
        return ("fwd", "grad") if self.jvp is None else ("fwd", "grad", "jvp")

    @property
    def has_callback(self) -> bool:
        return bool(self.callbacks)


class DefinedOp(Wrapper):
    """The base of the callables that `with_gradient` returns."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(unmarked(definition.fwd))
        vars(self).setdefault("__name__", definition.name)
        self._definition = definition


def definition_of(function: Any) -> Definition | None:
    """That of an op, or of a method that is one."""
    op = function.__func__ if inspect.ismethod(function) else function
    return op._definition if isinstance(op, DefinedOp) else None


def define(fwd: Any, grad: Any, given: dict[str, Any]) -> Definition:
    options = {**_DEFAULTS, **given}
    name = options["name"] or _name_of(unmarked(fwd))
    try:
        options["jvp"] = _jvp(grad, options["jvp"])
        _check(fwd, grad, **options)
        shape = None if options["shape"] is None and is_tf_fn(fwd) else rules.parse(options["shape"])
        dtypes = rules.parse_dtypes(options["dtype"])
        compute_dtype = _compute_dtype(options["compute_dtype"], (fwd, grad, options["jvp"] or fwd))
    except ContractError as error:
        raise ContractError(f"{name}: {error}.") from None
    return Definition(
        name=name,
        fwd=fwd,
        grad=grad,
        signature=signature_of(unmarked(fwd)),
        shape=shape,
        dtypes=dtypes,
        saves_handle=options["saves_handle"],
        compute_dtype=compute_dtype,
        callbacks=_callbacks(fwd, grad, options),
        lock=threading.RLock() if options["stateful"] else None,
        **{key: options[key] for key in ("jvp", "saves", "in_axes", "vectorized", "stateful", "export_name")},
    )


def _callbacks(fwd: Any, grad: Any, options: dict[str, Any]) -> frozenset[str]:
    # A graph cannot know the structure of what a NumPy fwd will save, so a tf_fn that reads it runs eagerly
    # inside a callback.
    reads_object = options["saves"] and not is_tf_fn(fwd) and not options["saves_handle"]
    given = {"fwd": fwd, "grad": grad, "jvp": options["jvp"]}.items()
    return frozenset(role for role, f in given if f is not None and (reads_object or not is_tf_fn(f)))


def _jvp(grad: Any, jvp: Any) -> Any:
    if isinstance(jvp, DerivedGradient) and jvp.jvp is None:
        raise ContractError("jvp= was given a gradient that has no forward mode. Use finite_difference()")
    source = grad if jvp is None else jvp
    return source.jvp if isinstance(source, DerivedGradient) else jvp


def _compute_dtype(dtype: Any, functions: tuple[Any, ...]) -> Any:
    if dtype is None:
        return None
    if all(map(is_tf_fn, functions)):
        raise ContractError("compute_dtype= is for NumPy code, and this op has none. Cast inside the tf_fn")
    with contextlib.suppress(ContractError):
        parsed = rules.parse_dtypes(dtype)
        if isinstance(parsed, np.dtype) and arrays.kind(parsed) == "floating":
            return parsed
    raise ContractError(f"compute_dtype= must be a floating dtype, such as np.float32, but got {dtype!r}")


def _check(fwd: Any, grad: Any, jvp: Any, in_axes: Any, **options: Any) -> None:
    forms = {"fwd": "fwd(*inputs)", "grad": "grad(op, *dys)", "jvp": "jvp(op, *tangents)"}
    for role, function in {"fwd": fwd, "grad": grad, **({} if jvp is None else {"jvp": jvp})}.items():
        if not callable(function):
            raise ContractError(f"{role} must be a function {forms[role]}, but got {function!r}")
        signature = None if role == "fwd" else signature_of(unmarked(function))
        if signature is not None and not _takes_two(signature):
            raise ContractError(f"{role} is called as {forms[role]}, but it takes {signature}")
    for key in ("saves", "vectorized", "stateful"):
        if not isinstance(options[key], (bool, np.bool_)):
            raise ContractError(f"{key}= must be True or False, but got {options[key]!r}")
    for key in ("name", "export_name"):
        if options[key] is not None and not (isinstance(options[key], str) and options[key]):
            raise ContractError(f"{key}= must be a string that is not empty, but got {options[key]!r}")
    axes = [axis for axis in structure.flatten(in_axes) if axis is not None]
    if in_axes is not None and not (axes and all(map(rules.is_integer, axes))):
        raise ContractError(
            f"in_axes= must hold integers and Nones, and at least one integer, but got {in_axes!r}"
        )


def _takes_two(signature: inspect.Signature) -> bool:
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    positional = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    return positional >= 2 or inspect.Parameter.VAR_POSITIONAL in kinds


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # A functools.partial.
    return getattr(function, "__name__", type(function).__name__)
