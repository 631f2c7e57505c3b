"""The `op` that a rule receives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence, Tuple

from tfgrad2.errors import ContractError
from tfgrad2.overrides._tf import op_tables


class _Tensors(Tuple[Any, ...]):
    """A tuple that also joins lists. TF1 gave lists, so gradients say `op.outputs + [dy]`."""

    def __add__(self, other: Any) -> _Tensors:
        return _Tensors((*self, *other))

    def __radd__(self, other: Any) -> _Tensors:
        return _Tensors((*other, *self))

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Tensors(found) if isinstance(index, slice) else found


class OverriddenOp:
    """The forward op, as a rule sees it. In a graph it also has the other attributes of `tf.Operation`.

    >>> def halved(op: tfgrad2.OverriddenOp, dy: tf.Tensor) -> tf.Tensor:
    ...     return op.default_gradient(dy) / 2
    >>> with tfgrad2.override_gradients({"Square": halved}):
    ...     tfgrad2.testing.run(tf.square, 3.0, mode="eager")[1][0].item()
    3.0

    Attributes:
        type: The op type, such as `"Relu"`; the activation, such as `"silu"`; or the layer's class name.
        name: Its name in the graph. Eagerly, the name that it was given, or its type. For a layer, its name.
        instance: The layer, if the key is a layer class. Else None.
        layer: The name of the innermost Keras layer that ran it, or None.
        inputs: A tuple of tensors.
        outputs: A tuple of tensors.
    """

    def __init__(self, op: Any, layer: str | None = None) -> None:
        self._op = op
        self.type: str = op.type
        self.name: str = op.name
        self.layer: str | None = layer
        self.instance: Any = getattr(op, "instance", None)
        self.inputs: tuple[Any, ...] = _Tensors(op.inputs)
        self.outputs: tuple[Any, ...] = _Tensors(op.outputs)

    def get_attr(self, name: str) -> Any:
        """An attribute of the op, in the form that `tf.Operation.get_attr` gives.

        Args:
            name: Such as `"strides"`. For an activation, an argument, such as GELU's `"approximate"`.

        Raises:
            ValueError: The op has no such attribute.
        """
        return self._op.get_attr(name)

    def default_gradient(self, *dys: Any) -> Any:
        """The gradient that the op has without the rule.

        Args:
            *dys: The upstream gradient of each output.

        Returns:
            A tensor for an op with one input, else a tuple with one entry per input.

        Raises:
            ContractError: There is not one `dy` per output.
            UnsupportedError: TensorFlow has no gradient for this op type.
        """
        if len(dys) != len(self.outputs):
            raise ContractError(
                f"default_gradient of {self.type} takes one dy per output, {len(self.outputs)}, "
                f"but got {len(dys)}."
            )
        gradients = as_list(op_tables.own_gradient(self._op, *dys))
        return gradients[0] if len(gradients) == 1 else tuple(gradients)

    if not TYPE_CHECKING:  # A visible __getattr__ would make type checkers accept every misspelt name.

        def __getattr__(self, name: str) -> Any:
            if name == "_op":
                raise AttributeError(name)
            return getattr(self._op, name)

    def __repr__(self) -> str:
        return f"<{self.type} op {self.name!r}>"


def as_list(gradients: Any) -> Sequence[Any]:
    return gradients if isinstance(gradients, (list, tuple)) else [gradients]
