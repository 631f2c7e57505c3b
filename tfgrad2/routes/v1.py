"""The route of `tf.compat.v1` graphs: `gradient_override_map`."""

from __future__ import annotations

from typing import Any

from tfgrad2.routes.link import Backward, Link, tag


def attach(
    label: str, outputs: list[Any], inputs: list[Any], backward: Backward, closed: list[Any]
) -> list[Any]:
    return tag(Link(label, backward, len(outputs), len(inputs)), outputs + inputs + closed)
