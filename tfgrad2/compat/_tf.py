"""The private side of TF1's `function.Defun`."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from tfgrad2._tf import patcher


def stock_defun(*input_types: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return patcher.private("framework.function:Defun")(*input_types, **kwargs)


def defun_classes() -> list[type]:
    """What the stock decorator returns, with and without input types."""
    return [
        patcher.private(f"framework.function:{name}") for name in ("_DefinedFunction", "_OverloadedFunction")
    ]


class DefunParts(NamedTuple):
    """What a stock Defun was made from. `input_types` is None if each call decides them."""

    func: Callable[..., Any]
    input_types: Sequence[Any] | None
    grad_func: Any
    python_grad_func: Any
    shape_func: Any


def parts_of(defun: Any) -> DefunParts:
    return DefunParts(
        defun._func,
        getattr(defun, "_input_types", None),
        defun._grad_func,
        defun._python_grad_func,
        getattr(defun, "_shape_func", None) or defun._extra_kwargs.get("shape_func"),
    )
