"""List the op types that a function runs, by layer."""

from __future__ import annotations

from typing import Any, Callable, Dict, Optional, Tuple

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2.errors import ContractError
from tfgrad2.overrides.scope import Listing


class OpList(Dict[Optional[str], Tuple[str, ...]]):
    """A dict from the names of layers to op types, which prints as a table."""

    def __init__(self, found: dict[str | None, tuple[str, ...]], classes: dict[str | None, str]) -> None:
        super().__init__(found)
        self._classes = classes

    def __repr__(self) -> str:
        rows = [("layer", "class", "op types")]
        for name, op_types in self.items():
            rows.append(
                ("(none)" if name is None else name, self._classes.get(name, ""), ", ".join(op_types))
            )
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{name:{first}}  {kind:{second}}  {op_types}" for name, kind, op_types in rows)


def list_ops(fn: Callable[..., Any], *inputs: Any) -> OpList:
    """Call `fn(*inputs)`, and list the keys that a rule could be given for, by Keras layer.

    An activation of several ops is listed by its key, followed by the ops inside it. Left out are the ops
    that no rule can reach: constants, reads of variables, control flow, ops with only integer or bool
    results, and the insides of custom gradients.

    >>> tfgrad2.testing.list_ops(lambda x: tf.nn.relu(tf.square(x)), [1.0, 2.0])
    layer   class  op types
    (none)         Square, Relu

    Args:
        fn: A Keras model, or any function of tensors.
        *inputs: Its arguments. Arrays and numbers become tensors, as in `run`.

    Returns:
        A dict from the name of each innermost layer, or `None` outside every layer, to a tuple of op types.
        Both are in the order in which they first ran. It prints as a table.

    Raises:
        ContractError: `fn` is not callable.
    """
    if not callable(fn):
        raise ContractError(f"list_ops takes a model or a function first, but got {fn!r}.")
    leaves = structure.flatten(inputs, structure.is_input_leaf)
    tensors = [x if x is None or tf.is_tensor(x) else tf.convert_to_tensor(x) for x in leaves]
    arguments = structure.unflatten(inputs, tensors, structure.is_input_leaf)
    listing = Listing()
    with listing:
        fn(*arguments)
    found: dict[str | None, tuple[str, ...]] = {}
    classes: dict[str | None, str] = {}
    for layer, op_type in listing.ops():
        name = None if layer is None else layer.name
        if op_type not in found.setdefault(name, ()):
            found[name] += (op_type,)
        if layer is not None and layer.kind is not None:
            classes[name] = layer.kind.__name__
    return OpList(found, classes)
