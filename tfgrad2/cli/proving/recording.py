"""Samples of gradients, and the file that holds them. migration_guide/proof.md specifies the format."""

from __future__ import annotations

import hashlib
import json
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Hashable, Iterator, Mapping, Sequence

import numpy as np

from tfgrad2.cli.launch import CommandError
from tfgrad2.cli.terminal import counted

VERSION = 2
#: The most that the samples of a file hold, and the most that is read from one, in bytes.
SAMPLE_BYTES = 16 * 2**20
FILE_BYTES = 2 * SAMPLE_BYTES
_DTYPE = re.compile(r"bool|string|resource|variant|(b?float|complex|q?u?int)\d\w*")


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, with TensorFlow's name for its dtype. `array` is None if the program did not compute it."""

    dtype: str
    shape: tuple[int, ...]
    array: Any


@dataclass(frozen=True)
class Forward:
    """What is known of the forward function of a callback or a Defun. The fields are those of `Sample`."""

    obstacle: str | None
    data: frozenset[str]


@dataclass(frozen=True, eq=False)
class Sample:
    """One run of a rule.

    Attributes:
        gradients: By the index of the input, for those that the program used. None is no gradient.
        obstacle: Why the rule's result does not follow from these values alone, or None.
        data: Digests of the arrays and computed numbers that the rule reads besides these values.
        cropped: Whether the values are corners of larger ones, so that outputs do not follow from inputs.
        reads: The tensors and variables that the rule took from outside its op.
        sources: A key for each of `reads`, which means nothing to another process and is not stored.
        forward: None, unless the op has a forward function and both its inputs and its outputs are known.
    """

    op_name: str
    attributes: Mapping[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    dys: Sequence[Value | None]
    gradients: Mapping[int, Value | None]
    obstacle: str | None = None
    data: frozenset[str] = frozenset()
    cropped: bool = False
    reads: Sequence[Value] = ()
    sources: Sequence[Hashable] = ()
    forward: Forward | None = None

    def values(self) -> Iterator[Value]:
        everything = (*self.inputs, *self.outputs, *self.dys, *self.gradients.values(), *self.reads)
        return (value for value in everything if value is not None)

    @property
    def has_inputs(self) -> bool:
        return all(value.array is not None for value in self.inputs)

    @property
    def has_outputs(self) -> bool:
        return all(value.array is not None for value in self.outputs)

    @property
    def shows_forward(self) -> bool:
        """Whether its outputs are what the op computes from its inputs."""
        return self.forward is not None or (self.has_inputs and self.has_outputs and not self.cropped)

    @property
    def nbytes(self) -> int:
        return sum(value.array.nbytes for value in self.values() if value.array is not None)


@dataclass(frozen=True, eq=False)
class RecordedRule:
    """One function, or one built-in gradient, as the rule for one op type.

    Attributes:
        reach: How many ops it ran for in each kind of backward pass, largest first. None if that is unknown.
    """

    op_type: str
    name: str
    scopes: Sequence[str]
    samples: Sequence[Sample]
    reach: Sequence[int] | None = None

    @property
    def title(self) -> str:
        more = f" and {len(self.scopes) - 1} more" if len(self.scopes) > 1 else ""
        return f"{self.op_type} -> {self.name}" + (f" ({self.scopes[0]}{more})" if self.scopes else "")

    @property
    def summary(self) -> str:
        return counted(len(self.samples), "sample") + (
            f", for {reach_text(self.reach)}" if self.reach else ""
        )


def reach_text(reach: Sequence[int]) -> str:
    """As "8 ops", or "8 and 4 ops" for two kinds of backward pass."""
    return " and ".join([*map(str, reach[:-1]), counted(reach[-1], "op")])


def digest(array: Any) -> str:
    return hashlib.sha256(f"{array.dtype.str}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]


def write(path: Path, rules: Sequence[RecordedRule], tensorflow: str) -> None:
    """Replace the file in one step, so that an interrupt leaves the old one or the new."""
    arrays: dict[str, Any] = {}

    def value(tensor: Value | None) -> Any:
        if tensor is None:
            return None
        key = None if tensor.array is None else f"array_{digest(tensor.array)}"
        if key is not None:
            arrays[key] = tensor.array
        return {"dtype": tensor.dtype, "shape": tensor.shape, "array": key}

    def sample(one: Sample) -> Any:
        lists = {field: [*map(value, getattr(one, field))] for field in ("inputs", "outputs", "dys", "reads")}
        gradients = {index: value(gradient) for index, gradient in one.gradients.items()}
        forward = one.forward and {**vars(one.forward), "data": sorted(one.forward.data)}
        fields = {**vars(one), **lists, "gradients": gradients, "data": sorted(one.data), "forward": forward}
        del fields["sources"]
        return fields

    entries = [{**vars(rule), "samples": [*map(sample, rule.samples)]} for rule in rules]
    manifest = np.frombuffer(json.dumps({"tensorflow": tensorflow, "rules": entries}).encode(), np.uint8)
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with partial.open("wb") as file:
            np.savez_compressed(file, version=VERSION, manifest=manifest, **arrays)
        partial.replace(path)
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if partial.exists():
            partial.unlink()


def read(path: Path) -> list[RecordedRule]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        with file:
            return _read(path, file)
    except CommandError:
        raise
    except Exception:  # zipfile, zlib, NumPy and json have a dozen ways to say so.
        raise CommandError(
            f"{path} is damaged, or is not a file of `tfgrad2 record`. It has to be the .npz file itself, "
            "byte for byte: not an archive of it, a Git LFS pointer or a copy made as text."
        ) from None


def _read(path: Path, file: Any) -> list[RecordedRule]:
    size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    if size > FILE_BYTES:
        raise CommandError(
            f"{path} holds more than the {FILE_BYTES >> 20} MiB that `tfgrad2 record` may write."
        )
    file.seek(0)
    archive = np.load(file, allow_pickle=False)
    version = int(archive["version"])
    if version > VERSION:
        raise CommandError(
            f"{path} has format version {version}, which is newer than this tfgrad2 reads. Upgrade tfgrad2."
        )

    def value(entry: Any) -> Value:
        array = None if entry["array"] is None else archive[entry["array"]]
        shape = tuple(map(int, entry["shape"]))
        _require(_DTYPE.fullmatch(entry["dtype"]) and (array is None or array.dtype.kind in "biufcS"))
        return Value(entry["dtype"], shape, None if array is None else array.reshape(shape))

    def value_or_none(entry: Any) -> Value | None:
        return None if entry is None else value(entry)

    def sample(entry: Any) -> Sample:
        entry = {"reads": [], "forward": None, **entry} if version == 1 else entry
        inputs, forward = [*map(value, entry["inputs"])], entry["forward"]
        found = Sample(
            _checked(entry["op_name"], str),
            _checked(entry["attributes"], dict),
            inputs,
            [*map(value, entry["outputs"])],
            [*map(value_or_none, entry["dys"])],
            {range(len(inputs))[int(index)]: value_or_none(g) for index, g in entry["gradients"].items()},
            _text_or_none(entry["obstacle"]),
            frozenset(entry["data"]),
            _checked(entry["cropped"], bool),
            reads=[*map(value, entry["reads"])],
            forward=forward and Forward(_text_or_none(forward["obstacle"]), frozenset(forward["data"])),
        )
        needed = [] if found.obstacle else [*found.gradients.values(), *found.reads]
        _require(
            len(found.dys) == len(found.outputs) and all(v is None or v.array is not None for v in needed)
        )
        return found

    rules = [
        RecordedRule(
            _checked(entry["op_type"], str),
            _checked(entry["name"], str),
            [_checked(scope, str) for scope in entry["scopes"]],
            [*map(sample, entry["samples"])],
            None if version == 1 else entry["reach"] and [_checked(count, int) for count in entry["reach"]],
        )
        for entry in json.loads(archive["manifest"].tobytes())["rules"]
    ]
    _require(version >= 1 and rules)
    return rules


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("record writes no such file")


def _text_or_none(value: Any) -> str | None:
    return None if value is None else _checked(value, str)


def _checked(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value
