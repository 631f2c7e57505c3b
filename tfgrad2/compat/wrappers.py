"""The decorators and op classes that TF1 libraries built on the `py_func` idiom."""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow as tf

from tfgrad2._base.scopes import suspended
from tfgrad2._base.user_functions import named_after, tf_fn
from tfgrad2._tf import tape
from tfgrad2._tf.autograph import unconverted
from tfgrad2._tf.tensors import is_differentiable, node_name
from tfgrad2.compat.callback import py_func
from tfgrad2.compat.named_gradients import Gradient, as_rule, require_gradient
from tfgrad2.core import with_gradient
from tfgrad2.errors import ContractError, UnsupportedError
from tfgrad2.op import Op
from tfgrad2.overrides.hooks import EagerOp, behind_custom_gradient
from tfgrad2.overrides.rules import Rule
from tfgrad2.routes import attach

Function = Callable[..., Any]


@unconverted
def use_gradient(grad_f: Gradient) -> Callable[[Function], Function]:
    """Give a TensorFlow function another gradient. It puts no Python in the graph.

    >>> @tfgrad2.compat.use_gradient(lambda op, dy: dy * op.outputs[0])
    ... def rounded(x):
    ...     return tf.round(x)
    >>> tfgrad2.testing.run(rounded, [2.4], mode="eager")[1][0].tolist()
    [2.0]

    Args:
        grad_f: TensorFlow code `grad_f(op, *dys)`, with one gradient per positional argument of the function.
            As in TF1, nothing else that the function reads gets a gradient through it.

    Returns:
        A decorator for a function of tensors.

    Raises:
        ContractError: `grad_f` is no function, or a call passes a tensor by keyword.
    """
    require_gradient(grad_f, "use_gradient")
    rule = as_rule(grad_f)

    @unconverted
    def decorate(function: Function) -> Function:
        name = op_name(function)

        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            _refuse_tensors(name, tf.nest.flatten(keywords), "in a keyword", "Pass it by position.")
            inputs = [tf.convert_to_tensor(x) for x in arguments]
            with behind_custom_gradient(repr(name)):
                result = function(*arguments, **keywords)
            forward = tf_fn(functools.partial(function, **keywords) if keywords else function)
            outputs = with_rule(rule, "PyFunc", name, inputs, tf.nest.flatten(result), forward)
            return tf.nest.pack_sequence_as(result, outputs)

        return unconverted(named_after(function, wrapped))

    return decorate


def with_rule(
    rule: Rule, op_type: str, name: str, inputs: list[Any], results: list[Any], forward: Any = None
) -> list[Any]:
    """Copies of `results` whose only gradient is `rule`, which sees them as the outputs of one op."""

    def backward(inputs: Any, outputs: Any, dys: Any, _: Any = None) -> list[Any]:
        return rule(EagerOp(op_type, name, inputs, outputs, callback=forward), *dys)

    def gradient(op: Op, *dys: Any) -> list[Any]:
        return backward(op.inputs[: -len(dys)], op.outputs, dys) + [None] * len(dys)

    with tape.stop_recording(), suspended():
        outputs = [tf.stop_gradient(y) for y in results]
    if tape.have_tangents(inputs):  # This op transposes its gradient for forward mode, if that is linear.
        link = with_gradient(tf_fn(lambda *xs: xs[len(inputs) :]), tf_fn(gradient), name=name)
        return tf.nest.flatten(link(*inputs, *outputs))
    return attach(name, outputs, inputs, backward, asks_purpose=True)


@unconverted
def make_tf_fun(
    return_type: Any, gradient: Gradient | None = None, stateful: bool = True
) -> Callable[[Function], Function]:
    """Make a NumPy method take and return tensors.

    >>> class Spring:
    ...     stiffness = np.float32(3.0)
    ...
    ...     @tfgrad2.compat.make_tf_fun(tf.float32, gradient=lambda op, dy: 3.0 * dy)
    ...     def force(self, x):
    ...         return self.stiffness * x
    >>> Spring().force(tf.constant(2.0)).numpy().item()
    6.0

    Args:
        return_type: As `Tout` of `py_func`.
        gradient: TensorFlow code `gradient(op, *dys)`. `op.inputs` does not hold `self`.
        stateful: As for `py_func`.

    Returns:
        A decorator for a method.

    Raises:
        ContractError: `gradient` is no function, or a call passes a tensor by keyword or as `self`.
    """
    if gradient is not None:
        require_gradient(gradient, "make_tf_fun(gradient=...)")

    @unconverted
    def decorate(method: Function) -> Function:
        name = op_name(method)

        def wrapped(self: Any, *inputs: Any, **keywords: Any) -> Any:
            _refuse_tensors(name, [self], "as `self`", "For a plain function, use tfgrad2.compat.py_func.")
            _refuse_tensors(name, tf.nest.flatten(keywords), "in a keyword", "Pass it by position.")
            bound = functools.update_wrapper(functools.partial(method, self, **keywords), method)
            return py_func(bound, inputs, return_type, stateful, name, gradient)

        return unconverted(named_after(method, wrapped))

    return decorate


@unconverted
def custom_op(
    op: Any,
    stateful: bool = True,
    name: str | None = None,
    use_autodiff: bool = False,
    compile_only: bool = False,
    return_handle: bool = False,
) -> Function:
    """Make a function of tensors from an object with a NumPy forward and backward.

    >>> class Double:
    ...     input_descriptors = output_descriptors = [tf.TensorSpec(None, tf.float32)]
    ...
    ...     def forward(self, x):
    ...         return 2 * x
    ...
    ...     def backward(self, grads, inputs, outputs):
    ...         return [2 * grads[0]]
    >>> tfgrad2.testing.run(tfgrad2.compat.custom_op(Double()), [1.0], mode="eager")[1][0].tolist()
    [2.0]

    Args:
        op: Has `forward(*inputs)`, `backward(grads, inputs, outputs)`, and `input_descriptors` and
            `output_descriptors` whose items have a `dtype`.
        stateful: As for `py_func`.
        name: A name for the op.
        use_autodiff: `forward` is TensorFlow code. It is returned as it is, for TensorFlow to differentiate.
        compile_only: Not supported.
        return_handle: Not supported.

    Returns:
        A function from tensors to a list of tensors.

    Raises:
        ContractError: `op` lacks one of those attributes.
        UnsupportedError: `compile_only` or `return_handle` is true.
    """
    if compile_only or return_handle:
        raise UnsupportedError(
            f"custom_op({'compile_only' if compile_only else 'return_handle'}=True) is for ops compiled from "
            "C++. Load those with tf.load_op_library; their tf.RegisterGradient needs no change."
        )
    needed = (
        ["forward"] if use_autodiff else ["forward", "backward", "input_descriptors", "output_descriptors"]
    )
    missing = [attribute for attribute in needed if not hasattr(op, attribute)]
    if missing:
        raise ContractError(f"custom_op needs {', '.join(needed)}, but {op!r} lacks {', '.join(missing)}.")
    if use_autodiff:
        return op.forward

    def call(*inputs: Any) -> Any:
        dtypes = [tf.as_dtype(descriptor.dtype) for descriptor in op.input_descriptors]
        if len(inputs) != len(dtypes):
            raise ContractError(
                f"{type(op).__name__} has {len(dtypes)} input_descriptors, but got {len(inputs)} inputs."
            )
        tensors = [tf.convert_to_tensor(x, dtype_hint=dtype) for x, dtype in zip(inputs, dtypes)]
        Tout = [descriptor.dtype for descriptor in op.output_descriptors]
        return py_func(op.forward, tensors, Tout, stateful, name, gradient)

    def gradient(node: Any, *dys: Any) -> list[Any]:
        grads = [tf.zeros_like(y) if dy is None else dy for dy, y in zip(dys, node.outputs)]
        count, wanted = len(grads), [i for i, x in enumerate(node.inputs) if is_differentiable(x)]
        arity = len(node.inputs)

        def backward(*values: Any) -> list[Any]:
            result = op.backward(values[:count], values[count:-count], values[-count:])
            results = result if isinstance(result, (list, tuple)) else [result]
            if len(results) != arity:
                raise ContractError(
                    f"{type(op).__name__}.backward must return one gradient per input, {arity}, "
                    f"but returned {len(results)}."
                )
            return [results[i] for i in wanted]

        Tout = [op.input_descriptors[i].dtype for i in wanted]
        found = py_func(backward, [*grads, *node.inputs, *node.outputs], Tout, stateful) if wanted else []
        return [dict(zip(wanted, found)).get(i) for i in range(arity)]

    return unconverted(call)


def _refuse_tensors(name: str, values: list[Any], where: str, fix: str) -> None:
    if any(map(tf.is_tensor, values)):
        raise ContractError(f"{name} got a tensor {where}, where its gradient would be lost. {fix}")


def op_name(function: Function) -> str:
    return node_name(getattr(function, "__name__", "PyFunc"))
