"""`py_func`, with the results that the op had in a TF1 graph."""

from __future__ import annotations

import contextlib
import uuid
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from tfgrad2 import routes
from tfgrad2._op import guard
from tfgrad2._tf import callbacks, graph_state, tape, tensors
from tfgrad2._tf.autograph import unconverted
from tfgrad2.compat.named_gradients import Gradient, as_rule, require_gradient
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.overrides import self_check
from tfgrad2.overrides.hooks import EagerOp, current, record, stand_in, state, tags, using
from tfgrad2.overrides.rules import in_rule

#: The error of the `PyFunc` op for each exception of its function.
_STATUSES = (
    ((ValueError, TypeError), tf.errors.InvalidArgumentError),
    (StopIteration, tf.errors.OutOfRangeError),
    (MemoryError, tf.errors.ResourceExhaustedError),
    (NotImplementedError, tf.errors.UnimplementedError),
    (Exception, tf.errors.UnknownError),
)


@unconverted
def py_func(
    func: Callable[..., Any],
    inp: Sequence[Any],
    Tout: Any,
    stateful: bool = True,
    name: str | None = None,
    grad: Gradient | None = None,
    *,
    grad_func: Gradient | None = None,
) -> Any:
    """`tf.py_func` with a gradient, in every mode.

    >>> def square(x):
    ...     grad = lambda op, dy: 2 * op.inputs[0] * dy
    ...     return tfgrad2.compat.py_func(np.square, [x], [tf.float32], grad=grad)[0]
    >>> y, (dx,) = tfgrad2.testing.run(square, [3.0, 4.0], mode="eager")
    >>> y.tolist(), dx.tolist()
    ([9.0, 16.0], [6.0, 8.0])

    Args:
        func: NumPy code. It gets private, writable arrays, and returns one value of each dtype in `Tout`.
        inp: A list or tuple of tensors.
        Tout: A dtype, for one tensor; or a list or tuple of dtypes, for a list of tensors. If it is empty,
            the result is `[]`; for a stateful call in a graph, the op itself, which has to be run.
        stateful: False lets TensorFlow fold, share and prune calls.
        name: A name for the op.
        grad: TensorFlow code `grad(op, *dys)`. Without it, the call takes the `"PyFunc"` rule of an
            enclosing scope (`"PyFuncStateless"` if not `stateful`), or else has no gradient.
        grad_func: Another name for `grad`.

    Returns:
        A tensor or a list of tensors, as `Tout` says. In a graph their shapes are unknown.

    Raises:
        tf.errors.InvalidArgumentError: The results of `func` differ from `Tout` in number or dtype.
        tf.errors.OpError: `func` has raised an exception. The subclass is the one that TF1 gave.
    """
    if grad is not None and grad_func is not None:
        raise ContractError("py_func got both grad= and grad_func=, which are the same argument. Pass one.")
    gradient = grad_func if grad is None else grad
    if gradient is not None:
        require_gradient(gradient, "py_func(grad=...)")
        self_check.require_working_hooks()
    if not callable(func):
        raise ContractError(f"py_func takes a NumPy function first, but got {func!r}.")
    if tf.is_tensor(inp) or not isinstance(inp, Sequence):
        raise ContractError(f"py_func takes a list of inputs, but got a {type(inp).__name__}. Pass [x].")
    is_list = isinstance(Tout, (list, tuple))
    callback = _Callback(func, [tf.as_dtype(dtype).base_dtype for dtype in (Tout if is_list else [Tout])])
    inputs = [tf.convert_to_tensor(x) for x in inp]
    rule = None if gradient is None else as_rule(gradient)
    op, rule = (_run if tf.executing_eagerly() else _build)(callback, inputs, bool(stateful), name, rule)
    if not op.outputs:
        return op if stateful and not tf.executing_eagerly() else []
    if rule is not None and inputs:
        record(op, rule)
    outputs = list(op.outputs)
    if rule is None and in_rule.get():
        outputs = _warning_if_differentiated(callback.label, outputs, inputs)
    return outputs if is_list else outputs[0]


def _warning_if_differentiated(label: str, outputs: list[Any], inputs: list[Any]) -> list[Any]:
    """Warn when a second derivative passes a rule's callback that has no gradient, and so loses a term."""

    def warn(*cotangents: Any) -> Any:
        if any(np.any(cotangent) for cotangent in cotangents):
            state.warn(
                f"A second derivative has lost a term: a gradient calls py_func({label}), which has no "
                "gradient of its own. Give it a grad=, or use tfgrad2.with_gradient."
            )
        return np.float32(0)

    def backward(linked: list[Any], results: list[Any], dys: list[Any], _: Any) -> list[Any]:
        if not graph_state.is_function(graph_state.current()) or tf.executing_eagerly():
            warn(*(map(tensors.dense, dys, results) if tf.executing_eagerly() else [True]))
            return [None] * len(linked)
        # A function's second derivative may be traced although nobody asks for it, so only its run can tell.
        zero = py_func(warn, list(map(tensors.dense, dys, results)), tf.float32, stateful=False)
        return [tf.zeros_like(x) + tf.cast(tf.reshape(zero, ()), x.dtype) for x in linked]

    sources = list(filter(tensors.is_differentiable, inputs))
    if not sources or not tape.could_differentiate():
        return outputs
    return guard.on_floats(
        lambda floats: routes.attach_within_backward(label, floats, sources, backward), outputs
    )


def _op_type(stateful: bool) -> str:
    return "PyFunc" if stateful else "PyFuncStateless"


def _run(
    callback: _Callback, inputs: list[Any], stateful: bool, name: str | None, rule: Any
) -> tuple[Any, Any]:
    """Eagerly no op runs: each new callback would leave a kernel in TensorFlow's cache for good."""
    op_type = _op_type(stateful)
    rules = current()
    scoped = rules and stand_in(rules, op_type)
    with using(None):
        try:
            arrays = callback.checked(callback.func(*[x.numpy() for x in inputs]))
        except Exception as error:
            raise _as_op_error(error) from error
        for problem in filter(None, map(_unsupported, arrays)):
            raise tf.errors.InternalError(None, None, f"{problem}, returned by {callback.label}.")
        outputs = [tf.convert_to_tensor(array, dtype) for array, dtype in zip(arrays, callback.dtypes)]
    attrs = ("Tin", [x.dtype for x in inputs], "Tout", callback.dtypes, "token", "")
    op = EagerOp(op_type, (name or op_type).rstrip("/"), inputs, outputs, attrs, callback.func)
    return op, rule or scoped


def _as_op_error(error: Exception) -> Exception:
    """TF1's error for an exception. It has the exception's class too, which eager callers may catch."""
    kind = next(kind for causes, kind in _STATUSES if isinstance(error, causes))
    arguments = None, None, f"{type(error).__name__}: {error}"
    if not isinstance(error, (StopIteration, tf.errors.OpError)):  # The first would end the caller's loop.
        with contextlib.suppress(TypeError):  # Not every class can be a base, or do without its arguments.
            both = type(kind.__name__, (kind, type(error)), {"__module__": kind.__module__})(*arguments)
            vars(both).update({**vars(error), **vars(both)})
            return both
    return kind(*arguments)


def _build(
    callback: _Callback, inputs: list[Any], stateful: bool, name: str | None, rule: Any
) -> tuple[Any, Any]:
    """A real `PyFunc` op, so that any enclosing map applies to it, a stock one included."""
    if graph_state.in_xla():
        raise UnsupportedError(
            f"{callback.label} is Python code, which XLA cannot compile. Use jit_compile=False."
        )
    # TensorFlow's own tokens are numbers, so a saved graph would run whatever another process has there.
    token, function = f"py_func {callback.label!r} of another process ({uuid.uuid4().hex})", callback.in_graph
    graph_state.keep_alive(function)
    callbacks.register(token, function)
    op = callbacks.build(token, inputs, callback.dtypes, stateful, name or _op_type(stateful))
    if rule is not None:
        tags.tag_op(op, rule)
    return op, tags.gradient_of(op)


@dataclass(frozen=True)
class _Callback:
    func: Callable[..., Any]
    dtypes: list[tf.DType]

    @property
    def label(self) -> str:
        return getattr(self.func, "__name__", "func")

    def in_graph(self, *values: Any) -> list[Any]:
        # A graph hands over its own buffers, which other ops may still read.
        return self.checked(self.func(*[v.copy() if isinstance(v, np.ndarray) else v for v in values]))

    def checked(self, result: Any) -> list[Any]:
        """The results as new arrays: TensorFlow may adopt a buffer that `func` goes on to reuse.

        An array that no tensor can hold is let through, since the op has an error of its own for that.
        """
        values = [] if result is None else result if isinstance(result, (list, tuple)) else [result]
        if len(values) != len(self.dtypes):
            raise ContractError(
                f"{self.label} returns {len(values)} values, but expects to see {len(self.dtypes)} values, "
                "one for each dtype in Tout. A list counts as several values, an array as one."
            )
        arrays = [_as_array(value) for value in values]
        if any(map(_unsupported, arrays)):
            return arrays
        for index, (array, dtype) in enumerate(zip(arrays, self.dtypes)):
            if not _has_dtype(array, dtype):
                found = "string" if array.dtype == object else array.dtype.name
                raise ContractError(
                    f"{index}-th value returned by {self.label} is {found}, but expects {dtype.name}. "
                    "Convert it with astype(), or change Tout."
                )
        return arrays


def _as_array(value: Any) -> Any:
    array = np.array(value, order="C")
    # NumPy's own string dtypes drop trailing null bytes.
    return np.array(value, dtype=object) if array.dtype.kind in "SU" else array


def _has_dtype(array: Any, dtype: tf.DType) -> bool:
    return array.dtype == (object if dtype == tf.string else dtype.as_numpy_dtype)


def _unsupported(array: Any) -> str | None:
    """Why no tensor can hold an array, in the words of the op; None if one can."""
    if array.dtype == object:
        odd = [type(item).__name__ for item in array.flat if not isinstance(item, (bytes, str))]
        return f"Unsupported object type {odd[0]}" if odd else None
    if array.dtype.kind in "biufc" and array.dtype not in (np.longdouble, np.clongdouble):
        return None
    try:
        tf.as_dtype(array.dtype)  # Such as bfloat16, and the quantised types.
    except (TypeError, KeyError):
        return f"Unsupported numpy data type {array.dtype}"
    return None
