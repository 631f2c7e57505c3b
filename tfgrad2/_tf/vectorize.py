"""Hooks into pfor, the rewriter behind `tf.vectorized_map`, `jacobian` and `batch_jacobian`.

Stock pfor runs a callback in a `while_loop`, or fails on it (1.15, 2.0), and drops a custom gradient.
"""

from __future__ import annotations

import sys
import threading
from typing import Any, Callable, List, NamedTuple, Sequence

import tensorflow as tf

from tfgrad2._base import structure
from tfgrad2._tf import gradient_entries, graph_state, walks
from tfgrad2._tf.autograph import unconverted
from tfgrad2._tf.extras import Extra, code_of, find
from tfgrad2._tf.version import VERSION


class Batch(NamedTuple):
    """The inputs of one op for all iterations: a stacked tensor has a first axis of length `size`."""

    tensors: list[Any]
    stacked: list[bool]
    size: Any
    loop_ops: Any  # The ops of one iteration, which are only a pattern and must never run.


#: From a batch to an op's outputs, and whether they are stacked.
Converter = Callable[[Batch], "tuple[List[Any], bool]"]

_finders: set[Callable[[Any], Converter | None]] = set()
_installing = threading.Lock()


def _look_up() -> dict[str, Any]:
    return {
        "module": find("ops.parallel_for.pfor:"),
        "converters": find("ops.parallel_for.pfor:_pfor_converter_registry"),
        "is_stateful": find("ops.parallel_for.pfor:_is_stateful_pfor_op"),
        "wrap": find("ops.parallel_for.pfor:wrap"),
        "pfor": find("ops.parallel_for.control_flow_ops:pfor"),
        "tracing": code_of("framework.func_graph:func_graph_from_py_func"),
        "building": code_of("ops.parallel_for.control_flow_ops:_pfor_impl"),
        "converting": code_of("ops.parallel_for.pfor:PFor._convert_helper"),
    }


def _prove(api: Any) -> bool:
    """Both ways of converting must be asked, also about an op without a stacked input."""
    seen: list[Any] = []

    def convert(batch: Batch) -> tuple[list[Any], bool]:
        seen.append((batch.stacked, _in_pattern(api), len(batch.loop_ops) > 0))
        return batch.tensors, batch.stacked[0]

    def find_trial(op: Any) -> Converter | None:
        return convert if op.graph is graph else None

    @unconverted
    def row(i: Any) -> Any:
        seen.append(_in_pattern(api))
        negated = tf.negative(tf.gather(x, i))
        _set_converter(api, graph_state.producer(negated, "Neg"), convert)
        return negated + tf.identity_n([tf.gather(x, 0)])[0]

    _install(api)
    with tf.Graph().as_default() as graph:
        x = tf.constant([1.0, 2.0])
        _finders.add(find_trial)
        try:
            api.pfor(row, 2)
        finally:
            _finders.discard(find_trial)
    return seen[0] and sorted(seen[1:]) == [([False], False, True), ([True], False, True)]


_CONVERTERS = Extra(
    "support for vectorized_map",
    "tf.vectorized_map refuses ops, and the Jacobian of a NumPy op needs experimental_use_pfor=False",
    _look_up,
    _prove,
)


def is_on() -> bool:
    return _CONVERTERS.api is not None and gradient_entries.REGISTRY.api is not None


def has_fallback() -> bool:
    """Whether pfor runs an op that it cannot convert in a loop."""
    return VERSION >= (2, 3)


def refuse(op: Any, label: str) -> None:
    """Have pfor raise on an op that it would convert wrongly, or not at all, while the extra is off."""

    def raise_error(_: Any) -> None:
        raise _CONVERTERS.error(f"{label}: tf.vectorized_map, or a Jacobian with experimental_use_pfor=True,")

    op.pfor_converter = raise_error


def _convert(api: Any, converter: Converter, given: Any) -> list[Any]:
    tensors, stacked = [i.t for i in given.inputs], [i.is_stacked for i in given.inputs]
    size = tf.get_static_value(given.pfor.loop_len_vector)
    size = given.pfor.loop_len_vector[0] if size is None else int(size[0])
    outputs, are_stacked = converter(Batch(tensors, stacked, size, given.pfor.pfor_ops))
    passed_on = [api.wrap(t, s) for t, s in zip(tensors, stacked)][len(outputs) : len(given.op.outputs)]
    return [api.wrap(output, are_stacked) for output in outputs] + passed_on


def _set_converter(api: Any, op: Any, converter: Converter) -> None:
    op.pfor_converter = op._tfgrad2_converter = lambda given: _convert(api, converter, given)


def convert_op(op: Any, converter: Converter) -> None:
    """Vectorise one op with `converter`."""
    _set_converter(_CONVERTERS.api, op, converter)


def convert_identities(find_converter: Callable[[Any], Converter | None]) -> None:
    """From now on, vectorise each `IdentityN` for which there is a converter; others as before.

    This goes by op type, since the body of a `cond` or a loop may be rebuilt from its serialised form.
    """
    if is_on():
        _finders.add(find_converter)


def _converter_of(op: Any) -> Converter | None:
    return next(filter(None, (find_converter(op) for find_converter in list(_finders))), None)


def _install(api: Any) -> None:
    with _installing:
        if hasattr(api.module, "_tfgrad2_installed"):
            return
        stock = api.converters["IdentityN"]

        def convert(given: Any) -> Any:
            converter = _converter_of(given.op)
            return stock(given) if converter is None else _convert(api, converter, given)

        # pfor asks no converter about a stateless op without a stacked input. It copies it, and tapes then
        # use the stock gradient.
        def needs_converter(op: Any) -> bool:
            if hasattr(op, "_tfgrad2_converter") or api.is_stateful(op):
                return True
            return getattr(op, "type", None) == "IdentityN" and _converter_of(op) is not None

        api.converters["IdentityN"], api.module._is_stateful_pfor_op = convert, needs_converter
        api.module._tfgrad2_installed = True


def in_pattern() -> bool:
    """Whether ops made now are those of pfor's one iteration, which it rewrites and then leaves in the graph.

    A `tf.function` runs every stateful op in it, these too. On 1.15 and 2.0 that fails.
    """
    return is_on() and _in_pattern(_CONVERTERS.api)


def _in_pattern(api: Any) -> bool:
    frame: Any = sys._getframe(1)
    depth = 0
    while frame and frame.f_code is not api.tracing:
        depth += (frame.f_code is api.building) - (frame.f_code is api.converting)
        if depth > 0:
            return True
        frame = frame.f_back
    return False


def is_reliable() -> bool:
    """Whether pfor can take any code here. It fails in TF1 control flow."""
    return is_on() and has_fallback() and not graph_state.in_v1_control_flow()


def map_stacked(function: Callable[[list[Any]], Any], tensors: Sequence[Any], stacked: Sequence[bool]) -> Any:
    """Apply `function` to each row of the stacked tensors, vectorised, and stack what it returns.

    Unlike `tf.vectorized_map`, this gathers no rows. A gather would copy the handles of saved objects, fail
    on an empty batch, and on 1.15 need a known rank.
    """
    whole, shared = structure.partition(tensors, stacked)
    size = tf.compat.dimension_value(whole[0].shape[0]) if whole[0].shape.rank else None
    samples = list(map(_first_row, whole))

    def stand_in(sample: Any, tensor: Any) -> Any:
        row = tf.raw_ops.Identity(input=sample)
        convert_op(graph_state.producer(row, "Identity"), lambda _: ([tensor], True))
        return row

    @unconverted
    def row(_: Any) -> Any:
        return function(structure.combine(stacked, map(stand_in, samples, whole), shared))

    # tf.gradients colocates the ops that it builds, and pfor on 2.1 cannot convert a colocated op.
    with graph_state.current().colocate_with(None, ignore_existing=True):
        return _CONVERTERS.api.pfor(row, tf.shape(whole[0])[0] if size is None else size)


def _first_row(tensor: Any) -> Any:
    """What the pattern computes on, if TensorFlow runs a stateful op of it. An empty batch gives zeros."""
    spare = tf.zeros(tf.concat([[1], tf.shape(tensor)[1:]], 0), tensor.dtype)
    row = tf.stop_gradient(tf.concat([tensor[:1], spare], 0)[0])
    row.set_shape(tensor.shape[1:])
    return row


def reads_iteration(batch: Batch, results: Sequence[Any], is_older: Any, stops: Sequence[Any]) -> bool:
    """Whether ops built since a `walks.mark` use a tensor that pfor has replaced."""
    outside = {id(inner): outer for outer, inner in getattr(graph_state.current(), "captures", ())}
    sources = [outside.get(id(t), t) for t in walks.walk_back(results, is_older, stops, every_op=True)]
    replaced = {id(op) for op in batch.loop_ops if op.inputs and op.type != "ReadVariableOp"}
    given = {id(tensor) for tensor in stops}
    return any(id(t) not in given and id(getattr(t, "op", None)) in replaced for t in sources)
