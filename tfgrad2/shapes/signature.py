"""Gufunc signatures such as "(m,k),(k,n)->(m,n)": the parser, and inference from them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Sequence, Tuple, Union

from tfgrad2.errors import ContractError
from tfgrad2.shapes import dims
from tfgrad2.shapes.dims import Shape

Core = Tuple[Union[str, int], ...]

_DIMENSION = r"\s*(?:[^\W\d]\w*|[0-9]{1,18})\s*"
_CORE = rf"\s*\((?:\s*|{_DIMENSION}(?:,{_DIMENSION})*(?:,\s*)?)\)\s*"
_SIDE = re.compile(rf"{_CORE}(?:,{_CORE})*")


@dataclass(frozen=True)
class Signature:
    text: str
    inputs: tuple[Core, ...]
    outputs: tuple[Core, ...]

    def infer(self, shapes: Sequence[Shape]) -> list[Shape]:
        if len(shapes) != len(self.inputs):
            raise ContractError(f"{self.text!r} is for {len(self.inputs)} input tensors, not {len(shapes)}")
        sizes = self.bind(self.inputs, shapes, "input")
        loop = dims.broadcast([dims.split(shape, len(core))[0] for core, shape in zip(self.inputs, shapes)])
        if loop is None:
            return [None] * len(self.outputs)
        return [
            loop + tuple(d if isinstance(d, int) else sizes.get(d) for d in core) for core in self.outputs
        ]

    def bind(self, cores: Sequence[Core], shapes: Sequence[Shape], side: str) -> dict[str, int]:
        """The size that the shapes give to each name, which must be the same wherever the name stands."""
        sizes: dict[str, int] = {}
        for index, (core, shape) in enumerate(zip(cores, shapes)):
            if shape is not None and len(shape) < len(core):
                raise ContractError(
                    f"{self.text!r} needs at least {len(core)} dimensions in {side} {index}, of shape {shape}"
                )
            for name, size in zip(core, dims.split(shape, len(core))[1]):
                if size is None:
                    continue
                expected = name if isinstance(name, int) else sizes.setdefault(name, size)
                if size != expected:
                    raise ContractError(
                        f"{self.text!r} needs size {expected} for its dimension {name!r}, "
                        f"but {side} {index}, of shape {shape}, has {size} there"
                    )
        return sizes


def parse(text: str) -> Signature:
    sides = text.split("->")
    if len(sides) != 2 or not all(_SIDE.fullmatch(side) for side in sides):
        raise ContractError(
            f"shape={text!r} is not a signature. Write each input's and each output's last dimensions in "
            "parentheses, as names or integers: '(m,k),(k,n)->(m,n)' or '(n)->(),(3)'"
        )
    inputs, outputs = (tuple(_core(group) for group in re.findall(r"\((.*?)\)", s, re.DOTALL)) for s in sides)
    return Signature(text, inputs, outputs)


def _core(group: str) -> Core:
    return tuple(int(d) if d[0] in "0123456789" else d for d in re.findall(r"\w+", group))
