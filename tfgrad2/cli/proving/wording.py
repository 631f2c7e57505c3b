"""How a sample and a difference are shown."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfgrad2.cli.proving.equality import Difference
from tfgrad2.cli.proving.recording import Sample

_SHOWN = 9  # Of a larger array, the worst element is shown.


def difference(sample: Sample, where: str, found: Difference) -> str:
    """`where` names the port's code."""
    at = None
    if found.worst is None:
        change = f"had shape {found.recorded.shape}, and {where} gives shape {found.found.shape}"
    else:
        at = None if found.recorded.size <= _SHOWN else (found.recorded.shape, found.worst)
        change = f"was {text(found.recorded, at)}, and {where} gives {text(found.found, at)}"
    return (
        f"for {values(sample, at, with_dys=not found.tensor.startswith('output'))}, {found.tensor} {change}"
    )


def values(sample: Sample, at: Any = None, with_dys: bool = True) -> str:
    named = [(f"input {index}", value) for index, value in enumerate(sample.inputs)]
    if with_dys:
        named += [(f"dy {i}" if len(sample.dys) > 1 else "dy", dy) for i, dy in enumerate(sample.dys) if dy]
        named += [("a value read", value) for value in sample.reads]
    return ", ".join(f"{name} = {text(value.array, at)}" for name, value in named if value.array is not None)


def text(array: Any, at: Any = None) -> str:
    """`at` is a shape and an index. Of an array of that shape, only this element is shown."""
    if at is not None and array.shape == at[0]:
        return f"{text(array[(*at[1], ...)])} at {[*map(int, at[1])]}"
    if array.size > _SHOWN:
        return f"an array of shape {array.shape}"
    formats: Any = {"float_kind": "{:.7g}".format}
    return " ".join(np.array2string(array, separator=", ", formatter=formats).split())
