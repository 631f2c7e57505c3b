"""What a gradient function is told about the call that it differentiates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Mapping


@dataclass(frozen=True, eq=False)
class Op:
    """One call of a `with_gradient` op, as `grad` and `jvp` see it.

    Values are NumPy arrays, or tensors in a `tf_fn`.

    >>> def grad(op, dy):
    ...     (x,) = op.inputs
    ...     return op.kwargs["n"] * op.outputs[0] / x * dy
    >>> power = tfgrad2.with_gradient(lambda x, n=2: x**n, grad)

    Attributes:
        inputs: The positional arguments, each with its structure.
        outputs: One entry per output; a dict of outputs is one entry.
        kwargs: The keywords of the call, with the defaults of `fwd`.
        saved: What `fwd` returned beside its outputs under `saves=True`, else None.
        name: The op's label.
        instance: The `self` of a method, else None.
        forward: `forward(*inputs)` runs `fwd` again with the same keywords, and returns its outputs
            as the call does, uncast. It pickles when `fwd` does.
    """

    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    saved: Any
    name: str
    instance: Any
    forward: Callable[..., Any]
