"""Hooks into pfor, the rewriter behind `tf.vectorized_map`, `jacobian` and `batch_jacobian`.

Stock pfor runs a callback in a `while_loop`, or fails on it (1.15, 2.0), and drops a custom gradient.
"""

from __future__ import annotations

import importlib
import sys
import threading
from typing import Any, Callable, List, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.python.ops.parallel_for import control_flow_ops

from tfgrad2._tf import graphs
from tfgrad2._tf.autograph import unconverted
from tfgrad2._tf.version import VERSION

# The package has a function of the same name.
pfor: Any = importlib.import_module("tensorflow.python.ops.parallel_for.pfor")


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


def _convert(converter: Converter, given: Any) -> list[Any]:
    tensors, stacked = [i.t for i in given.inputs], [i.is_stacked for i in given.inputs]
    size = tf.get_static_value(given.pfor.loop_len_vector)
    size = given.pfor.loop_len_vector[0] if size is None else int(size[0])
    outputs, are_stacked = converter(Batch(tensors, stacked, size, given.pfor.pfor_ops))
    passed_on = [pfor.wrap(t, s) for t, s in zip(tensors, stacked)][len(outputs) : len(given.op.outputs)]
    return [pfor.wrap(output, are_stacked) for output in outputs] + passed_on


def convert_op(op: Any, converter: Converter) -> None:
    """Vectorise one op with `converter`."""
    op.pfor_converter = op._tfgrad2_converter = lambda given: _convert(converter, given)
    _install()


def in_pattern() -> bool:
    """Whether ops made now are those of pfor's one iteration, which it rewrites and then leaves in the graph.

    A `tf.function` runs every stateful op in it, these too. On 1.15 and 2.0 that fails.
    """
    frame: Any = sys._getframe(1)
    depth = 0
    while frame and frame.f_code.co_name != "func_graph_from_py_func":
        depth += {"_pfor_impl": 1, "_convert_helper": -1}.get(frame.f_code.co_name, 0)
        if depth > 0:
            return True
        frame = frame.f_back
    return False


def convert_identities(find: Callable[[Any], Converter | None]) -> None:
    """From now on, vectorise each `IdentityN` for which `find` has a converter; others as before.

    This goes by op type, since the body of a `cond` or a loop may be rebuilt from its serialised form.
    """
    _finders.add(find)
    _install()


def _find(op: Any) -> Converter | None:
    return next(filter(None, (find(op) for find in _finders)), None)


def _install() -> None:
    with _installing:
        if hasattr(pfor, "_tfgrad2_installed"):
            return
        stock, is_stateful = pfor._pfor_converter_registry["IdentityN"], pfor._is_stateful_pfor_op

        def convert(given: Any) -> Any:
            converter = _find(given.op)
            return stock(given) if converter is None else _convert(converter, given)

        # pfor asks no converter about a stateless op without a stacked input. It copies it, and tapes then
        # use the stock gradient.
        def needs_converter(op: Any) -> bool:
            if hasattr(op, "_tfgrad2_converter") or is_stateful(op):
                return True
            return getattr(op, "type", None) == "IdentityN" and _find(op) is not None

        pfor._pfor_converter_registry["IdentityN"], pfor._is_stateful_pfor_op = convert, needs_converter
        pfor._tfgrad2_installed = True


def is_reliable() -> bool:
    """Whether pfor can take any code here. It has no fallback before 2.3, and fails in TF1 control flow."""
    return VERSION >= (2, 3) and graphs.current()._get_control_flow_context() is None


def map_stacked(function: Callable[[list[Any]], Any], tensors: Sequence[Any], stacked: Sequence[bool]) -> Any:
    """Apply `function` to each row of the stacked tensors, vectorised, and stack what it returns.

    Unlike `tf.vectorized_map`, this hands the tensors on without a copy, which saved objects rely on.
    """
    first = tensors[list(stacked).index(True)]
    size = tf.compat.dimension_value(first.shape[0]) if first.shape.rank else None

    @unconverted
    def row(i: Any) -> Any:
        return function([tf.gather(t, i) if s else t for t, s in zip(tensors, stacked)])

    # tf.gradients colocates the ops that it builds, and pfor on 2.1 cannot convert a colocated op.
    with graphs.current().colocate_with(None, ignore_existing=True):
        return control_flow_ops.pfor(row, tf.shape(first)[0] if size is None else size)


def reads_iteration(batch: Batch, results: Sequence[Any], since: int, stops: Sequence[Any]) -> bool:
    """Whether ops built after `since` use a tensor that pfor has replaced."""
    outside = {id(inner): outer for outer, inner in getattr(graphs.current(), "captures", ())}
    sources = [outside.get(id(t), t) for t in graphs.walk_back(results, since, stops, every_op=True)]
    replaced = {id(op) for op in batch.loop_ops if op.inputs and op.type != "ReadVariableOp"}
    given = {id(tensor) for tensor in stops}
    return any(id(t) not in given and id(getattr(t, "op", None)) in replaced for t in sources)
