"""Links under `tf.vectorized_map`, which would drop their gradients as it drops all custom ones."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._base.scopes import suspended
from tfgrad2._tf import gradient_entries, vectorize, walks
from tfgrad2._tf.purpose import Purpose
from tfgrad2.errors import UnsupportedError
from tfgrad2.routes import v1
from tfgrad2.routes.link import Link


def watch() -> None:
    """From now on, pfor converts links here."""
    vectorize.convert_identities(_find_converter)


def _find_converter(op: Any) -> vectorize.Converter | None:
    outputs = gradient_entries.link_outputs(op)
    if outputs is None:
        return None

    def stored_backward(*_: Any) -> list[Any]:
        raise UnsupportedError(
            f"{op.name}: a loaded op has no gradient under tf.vectorized_map. Use tf.map_fn."
        )

    link = gradient_entries.assigned(op) or Link(op.name, stored_backward, outputs, len(op.inputs) - outputs)
    return functools.partial(_convert, link)


def _convert(link: Link, batch: vectorize.Batch) -> tuple[list[Any], bool]:
    """The link of a whole batch, whose gradient is the vectorised gradient of one example."""
    count, end = link.outputs, link.outputs + link.inputs
    if not any(batch.stacked):
        return replace(link).build(v1, batch.tensors), False
    stacked = batch.stacked[count:end]

    def backward(
        inputs: list[Any], outputs: list[Any], dys: list[Any], why: Purpose, **skipped: Any
    ) -> list[Any]:
        has_dy = [dy is not None for dy in dys]
        seeds = [tf.convert_to_tensor(dy) for dy in dys if dy is not None]
        has_gradient: list[bool] = []

        def example(row: list[Any]) -> list[Any]:
            is_older, example_dys = walks.mark(), structure.combine(has_dy, row[end:])
            found = link.backward(row[: link.inputs], row[link.inputs : end], example_dys, why, **skipped)
            has_gradient[:] = [g is not None for g in found]
            found = [tf.convert_to_tensor(g) for g in found if g is not None]
            if vectorize.reads_iteration(batch, found, is_older, row):
                raise UnsupportedError(
                    f"{link.label}: under tf.vectorized_map, grad cannot close over a tensor of the mapped "
                    "function. Pass that tensor to the op as a positional argument."
                )
            return found

        flags = stacked + [True] * (count + len(seeds))
        rows = vectorize.map_stacked(example, inputs + outputs + seeds, flags)
        gradients = structure.combine(has_gradient, rows)
        return [g if g is None or own else tf.reduce_sum(g, 0) for g, own in zip(gradients, stacked)]

    with suspended():
        raw = [t if s else _repeated(t, batch.size) for t, s in zip(batch.tensors[:count], batch.stacked)]
        whole = replace(link, backward=link.backward if link.any_shape else backward)
        return whole.build(v1, raw + batch.tensors[count:]), True


def _repeated(tensor: Any, times: Any) -> Any:
    return tf.tile(tensor[None], tf.concat([[times], tf.ones([tf.rank(tensor)], tf.int32)], 0))
