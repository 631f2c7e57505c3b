"""What a gradient function is told about the call that it differentiates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Mapping, NoReturn

from tfgrad2._base import structure
from tfgrad2.errors import ContractError


@dataclass(frozen=True, eq=False)
class Op:
    """One call of a `with_gradient` op, as `grad` and `jvp` see it.

    Values are read-only NumPy arrays, or tensors in a `tf_fn`.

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
        needs_gradient: A bool for each tensor of `inputs`, in their structure. It is False for an input that
            is not floating or complex, or that the tape of this backward pass does not watch. `grad` may
            return None for those.
    """

    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    saved: Any
    name: str
    instance: Any
    forward: Callable[..., Any]
    needs_gradient: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if not self.needs_gradient:  # An Op that is made by hand, as in the test of a gradient.
            object.__setattr__(self, "needs_gradient", structure.map_leaves(_is_float, self.inputs))

    def _not_a_value(self, *_: Any) -> NoReturn:
        raise ContractError(f"{self.name}: grad's first argument is the op, not an input. Use op.inputs[0].")

    # The slip of those who come from JAX or autograd: `lambda x, dy: 2 * x * dy`.
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _not_a_value
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __rmatmul__ = _not_a_value


def _is_float(value: Any) -> bool:
    name = getattr(getattr(value, "dtype", None), "name", type(value).__name__)
    return "float" in name or "complex" in name


class DerivedGradient:
    """The base of a `grad` that tfgrad2 derives, which can serve more than single backward passes."""

    #: `jvp(op, *tangents)`, as a method of a subclass that has forward mode.
    jvp: Any = None

    def __call__(self, op: Op, *dys: Any) -> Any:
        raise NotImplementedError

    def for_rows(self) -> Callable[..., Any]:
        """A `grad` for the rows of one Jacobian, which may share work: its calls differ only in `dys`."""
        return self
