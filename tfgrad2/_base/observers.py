"""The two points at which `tfgrad2 record` and `compare` see a gradient being computed.

Each observer is None except while those commands run a program. It gets flat lists, with None for an absent
`dy` or gradient. It calls `compute()` once for the gradients, and returns them with their values unchanged.
"""

from __future__ import annotations

from typing import Any, Callable

#: `of_rules(rule, op, dys, compute)`, for the backward pass of an op under an `overrides.rules.Rule`.
of_rules: Callable[..., list[Any]] | None = None

#: `of_ops(call, fwd, grad, inputs, outputs, dys, compute)`, for the backward pass of a `with_gradient`
#: op. `call(*inputs)` applies the op again, with the same keywords, to other flat inputs.
of_ops: Callable[..., list[Any]] | None = None
