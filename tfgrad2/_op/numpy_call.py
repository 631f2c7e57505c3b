"""Calling NumPy code on tensors: through `tf.numpy_function`, or directly on the eager fast path."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2 import routes
from tfgrad2._base import structure
from tfgrad2._op import arrays, batches, guard, saved
from tfgrad2._op.export import stored
from tfgrad2._op.kernel import Kernel, kernel_of
from tfgrad2._op.plan import Plan
from tfgrad2._tf import callbacks, graph_state, tape, vectorize
from tfgrad2._tf.tensors import FAST_PATH, node_name, static_shape
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.routes import v2
from tfgrad2.shapes import dims
from tfgrad2.shapes.dims import Shape, Spec
from tfgrad2.shapes.rules import Unprobed

#: What `shapes.probe()` tries for an unknown dimension.
_PROBE_SIZES = (8, 12)


def declare_outputs(plan: Plan, dtypes: list[Any]) -> None:
    """Complete the plan from `shape=` and `dtype=`. `dtypes` are those that have a say in the default."""
    declared = plan.declared_outputs()
    specs = [
        spec if spec.dtype is not None else type(spec)(spec.shape, _default_dtype(plan, dtypes))
        for spec in structure.flatten(declared)
    ]
    plan.set_outputs(structure.unflatten(declared, specs))
    if not tf.executing_eagerly() and any(isinstance(spec, Unprobed) for spec in specs):
        pairs = zip(specs, _probe(plan))
        specs = [Spec(shape, spec.dtype) if isinstance(spec, Unprobed) else spec for spec, shape in pairs]
        plan.set_outputs(structure.unflatten(declared, specs))


def forward(plan: Plan, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """The outputs, and a list with the saved object if there is one: as a handle, or eagerly in a box."""
    if not plan.definition.saves:
        return _run(kernel_of(plan, "fwd"), inputs), []
    if not tape.could_differentiate():  # Then what is saved needs no protection.
        plan = plan.skipping(tuple(range(len(inputs))))
    *outputs, kept = _run(kernel_of(plan, "fwd"), inputs)
    return outputs, [_eager_handle(kept) if plan.definition.saves_handle and tf.executing_eagerly() else kept]


def derivative(plan: Plan, role: str, operands: list[Any], refusal: Exception | None = None) -> list[Any]:
    """Run "grad" or "jvp". In a graph, `refusal` becomes the callback's own gradient."""
    if plan.compiled:
        raise _xla_error(plan.name, role)
    return _run(kernel_of(plan, role), operands, refusal)


def _run(kernel: Kernel, operands: Sequence[Any], refusal: Exception | None = None) -> list[Any]:
    """The kernel's results as tensors. In eager code a saved object stays in its box, in and out."""
    if not tf.executing_eagerly():
        if graph_state.in_xla():
            raise _xla_error(kernel.plan.name, kernel.role)
        return _build(kernel, [_handle(t) if isinstance(t, np.ndarray) else t for t in operands], refusal)
    api = FAST_PATH.api if v2.fast_path else None
    if api is None:
        return _run_publicly(kernel, operands)
    found = kernel(*[t if type(t) is np.ndarray else api.buffer(t) for t in operands])
    end = kernel.object_result or len(found)
    return [*map(api.adopt, found[:end]), *found[end:]]


def _xla_error(name: str, role: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name}: {role} runs as Python code, which XLA cannot compile. Use jit_compile=False; for Keras 3, "
        "which turns XLA on by itself when it sees a GPU, that is model.compile(..., jit_compile=False). Or "
        "write fwd and grad in TensorFlow and mark them with tfgrad2.tf_fn."
    )


def _run_publicly(kernel: Kernel, operands: Sequence[Any]) -> list[Any]:
    # Eager tf.numpy_function drops the trailing zeros of a scalar string, and on 2.2 fails on bfloat16.
    goes_round = [type(t) is np.ndarray or t.dtype in (tf.string, tf.bfloat16) for t in operands]
    others, tensors = structure.partition(operands, goes_round)
    others = [t if type(t) is np.ndarray else t.numpy() for t in others]
    end, kept = kernel.object_result or len(kernel.result_dtypes), []

    def callback(*values: Any) -> list[Any]:
        found = kernel(*structure.combine(goes_round, others, values))
        kept.extend(found[end:])
        return found[:end]

    dtypes = list(map(tf.as_dtype, kernel.result_dtypes[:end]))
    return v2.call_numpy(callback, tensors, dtypes, node_name(kernel.plan.name)) + kept


def _handle(boxes: Any) -> Any:
    """What an eager forward saved, for a backward pass that is traced, as that of a Jacobian is."""
    issued = saved.issue(boxes)
    graph_state.keep_alive(issued)
    return tf.constant(issued.copy())


def _eager_handle(boxes: Any) -> Any:
    """The handle of what an eager forward saved. The object lives as long as this very tensor."""
    issued = saved.issue(boxes)
    handle = tf.constant(issued.copy())
    # Not as an attribute: on Python 3.11, TensorFlow 2.15 never frees those of an eager tensor.
    weakref.finalize(handle, [issued].clear).atexit = False
    return handle


def pinned(name: str, handle: Any) -> Any:
    """A handle whose object survives the way from a function or a loop to its backward pass.

    That way may lead through a GPU. The pin joins the forward graph only now, so inference never runs it.
    """
    is_elsewhere = handle.graph is not graph_state.current() and graph_state.is_function(handle.graph)
    if not is_elsewhere or graph_state.traced_for_saving() or not graph_state.may_leave_host(handle):
        return handle
    with handle.graph.as_default(), handle.graph.colocate_with(None, ignore_existing=True):
        (pin,) = _add(name, "pin", saved.Pins(name), [handle], [handle.dtype], stateful=False).outputs
    pin.set_shape(handle.shape)
    return pin


def _build(kernel: Kernel, operands: list[Any], refusal: Exception | None) -> list[Any]:
    plan, definition = kernel.plan, kernel.plan.definition
    shapes = batches.result_shapes(kernel, [static_shape(t) for t in operands], kernel.maps)
    dtypes = [
        tf.as_dtype(saved.HANDLE if i == kernel.object_result else d)
        for i, d in enumerate(kernel.result_dtypes)
    ]
    # Constant folding would keep a handle's number, and drop its object.
    stateful = (definition.stateful or kernel.object_result is not None) and not vectorize.in_pattern()
    if definition.export_name is not None and stored.obstacle(plan) is None:
        graph_state.keep_alive(kernel)
        described = [*operands, tf.constant(stored.describe(kernel))]
        name = f"{node_name(plan.name)}_{kernel.role}"
        op = callbacks.build(stored.token(definition.export_name), described, dtypes, stateful, name)
    else:
        function = kernel.with_handles if definition.saves_object else kernel.__call__
        op = _add(plan.name, kernel.role, function, operands, dtypes, stateful)
    if vectorize.is_on():
        vectorize.convert_op(op, functools.partial(_vectorized, kernel, len(operands), refusal))
    elif not vectorize.has_fallback():
        vectorize.refuse(op, plan.name)
    for result, shape in zip(op.outputs, shapes):
        result.set_shape(shape)
    if refusal is not None:
        guard.refuse_on_op(plan.name, refusal, op)
    return list(op.outputs)


def _add(
    label: str,
    role: str,
    function: Callable[..., Any],
    operands: list[Any],
    dtypes: list[Any],
    stateful: bool,
) -> Any:
    """Add a callback to the current graph, and return its op."""
    call_numpy = routes.current().call_numpy if stateful else callbacks.stateless
    token = f"tfgrad2 op {label!r} of another process, which needs an export_name="
    return callbacks.add(call_numpy, function, operands, dtypes, f"{node_name(label)}_{role}", token)


def _vectorized(
    kernel: Kernel, count: int, refusal: Exception | None, batch: vectorize.Batch
) -> tuple[list[Any], bool]:
    operands, stacked = batch.tensors[:count], batch.stacked[:count]
    if not any(stacked):
        if kernel.role != "fwd" or not kernel.plan.definition.stateful:
            return _build(kernel, operands, refusal), False
        # Each iteration makes its own call, which may draw random numbers. A spare operand tells how many.
        operands, stacked = [*operands, tf.zeros([batch.size])], [*stacked, True]
    return _build(kernel.mapped(stacked), operands, refusal), True


def _default_dtype(plan: Plan, dtypes: list[Any]) -> Any:
    found = list(dict.fromkeys(filter(arrays.is_differentiable, dtypes))) or dtypes[:1]
    if len(found) != 1:
        reason = f"the inputs mix {' and '.join(d.name for d in found)}" if found else "there are no inputs"
        raise ContractError(f"{plan.name}: {reason}, so the output's dtype is open. Pass dtype=.")
    return found[0]


def _probe(plan: Plan) -> list[Shape]:
    inputs = structure.flatten(plan.inputs)
    if any(spec.shape is None for spec in inputs):
        return [None] * len(structure.flatten(plan.outputs))
    trials = []
    for size in _PROBE_SIZES[: 1 if all(dims.is_known(spec.shape) for spec in inputs) else None]:
        dummies = [_dummy(tuple(size if d is None else d for d in spec.shape), spec.dtype) for spec in inputs]
        try:
            with np.errstate(all="ignore"):
                trials.append([array.shape for array in Kernel(plan, "fwd")(*dummies)])
        except Exception as error:
            raise ContractError(
                f"{plan.name}: shapes.probe() ran fwd on dummy inputs of the shapes "
                f"{dims.show_all([d.shape for d in dummies])}, and it raised {error!r}. "
                "Declare shape= another way."
            ) from error
    return [
        tuple(m if m == n else None for m, n in zip(a, b)) if len(a) == len(b) else None
        for a, b in zip(trials[0], trials[-1])
    ]


def _dummy(shape: tuple[int, ...], dtype: Any) -> Any:
    if arrays.is_differentiable(dtype):  # Positive, and not singular as a matrix.
        return arrays.cast(np.asarray(np.random.RandomState(0).uniform(0.1, 0.9, shape)), dtype)
    return np.full(shape, b"", object) if dtype.kind == "O" else np.zeros(shape, dtype)
