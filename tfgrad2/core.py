"""`with_gradient`: check the arguments, work out the outputs, run the forward, and attach the gradient.

A call goes from here to `arguments`, `plan`, `numpy_call` with its `kernel`, and `routes`. It comes back by
`routes`, `backward` and `numpy_call`. A `tf_fn` takes `tensor_call` in the place of `numpy_call`.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import types
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, overload

import tensorflow as tf

from tfgrad2 import routes
from tfgrad2._base import structure
from tfgrad2._base.scopes import suspended
from tfgrad2._base.user_functions import F, portable
from tfgrad2._op import arguments, batches, guard, numpy_call, tensor_call
from tfgrad2._op.backward import backward
from tfgrad2._op.definition import DefinedOp, Definition, define
from tfgrad2._op.export import stored
from tfgrad2._op.plan import Plan, PlanCache
from tfgrad2._tf.autograph import signature_for_reader, unconverted
from tfgrad2._tf.tensors import is_eager
from tfgrad2.errors import ContractError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tfgrad2._op.hints import Derivative, OpOptions, TypedOp

Function = Callable[..., Any]


@overload
def with_gradient(fwd: F, grad: Derivative, **options: Unpack[OpOptions]) -> TypedOp[F]: ...


@overload
def with_gradient(*, grad: Derivative, **options: Unpack[OpOptions]) -> Callable[[F], TypedOp[F]]: ...


def with_gradient(
    fwd: Function | None = None,
    grad: Function | None = None,
    *,
    shape: Any = None,
    dtype: Any = None,
    compute_dtype: Any = None,
    saves: bool = False,
    in_axes: Any = None,
    vectorized: bool = False,
    jvp: Function | None = None,
    stateful: bool = True,
    name: str | None = None,
    export_name: str | None = None,
) -> Any:
    """Make a TensorFlow op from a function and its gradient, with the same numbers in every mode.

    >>> square = tfgrad2.with_gradient(np.square, lambda op, dy: 2 * op.inputs[0] * dy)
    >>> x = tf.Variable([1.0, 2.0])
    >>> with tf.GradientTape() as tape:
    ...     y = square(x)
    >>> tape.gradient(y, x).numpy().tolist()
    [2.0, 4.0]

    `@with_gradient(grad=...)` is the decorator form. The op's positional arguments are its inputs, and its
    keywords are static values. `fwd`, `grad` and `jvp` are NumPy code unless `tf_fn` marks them. What
    they take as plain numbers from anywhere but the positional arguments is a constant.

    Args:
        fwd: `fwd(*inputs, **keywords)` returns the outputs.
        grad: `grad(op, *dys)` gets an `Op` and one `dy` per output: the gradient of the loss for that output.
            It returns the gradient of the loss for each positional argument.
        shape: The outputs' shapes: a literal, a signature such as `"(n)->()"`, a function of the inputs'
            shapes, or a helper from `tfgrad2.shapes`. By default, the broadcast shape of the inputs.
        dtype: The output's dtype, or a tuple or dict for several outputs. By default, that of the floating
            or complex inputs.
        compute_dtype: A floating dtype in which NumPy code gets its floating arguments, such as float32 for
            SciPy under mixed precision. Its results are cast back.
        saves: Whether `fwd` returns `(outputs, saved)`, where `saved` becomes `op.saved`.
        in_axes: For code that handles one example: the axis of each input to map over, or None to share it.
        vectorized: Whether the NumPy code accepts extra leading dimensions, so that one call serves a batch.
        jvp: `jvp(op, *tangents)` returns one tangent per output, for forward mode.
        stateful: False lets TensorFlow fold, share, prune and overlap calls.
        name: A label for graphs and messages. By default, the name of `fwd`.
        export_name: The name under which SavedModels and Keras files store the op.

    Returns:
        The op: a function of tensors with the name, docstring and signature of `fwd`. Without `fwd`, a
        decorator that makes one.

    Raises:
        ContractError: An argument is not of the kind described. The op raises it too, for an input, output
            or gradient that does not fit.
    """
    if grad is None:
        raise ContractError(
            "with_gradient needs grad: write with_gradient(fwd, grad) or @with_gradient(grad=grad)."
        )
    given = {"shape": shape, "dtype": dtype, "saves": saves, "in_axes": in_axes, "vectorized": vectorized}
    given.update(jvp=jvp, stateful=stateful, name=name, export_name=export_name, compute_dtype=compute_dtype)
    return functools.partial(CustomOp, grad=grad, given=given) if fwd is None else CustomOp(fwd, grad, given)


def keras_layers() -> Any:
    """`tfgrad2.keras`'s entry points for ops. It builds on this module, so it is imported late."""
    return importlib.import_module("tfgrad2.keras.entry_points")


class KerasFunction:
    """A callable that Keras stores as itself, not by its name, when it is an activation, loss or metric."""

    STORED_NAME = "tfgrad2>Function"
    _has_config = True

    def __init_subclass__(cls) -> None:
        cls.__name__ = cls.STORED_NAME  # Old Keras ignores a registered name. Pickles use `__qualname__`.

    @property
    def get_config(self) -> Callable[[], dict[str, Any]]:
        if not self._has_config:  # Keras looks for the attribute, and without it stores the name.
            raise AttributeError("get_config")
        return functools.partial(keras_layers().config_of, self)


@unconverted
class CustomOp(DefinedOp, KerasFunction):
    """What `with_gradient` returns: a function of tensors that looks like `fwd`."""

    def __init__(
        self, fwd: Function, grad: Function, given: dict[str, Any], identity: str | None = None
    ) -> None:
        definition = define(fwd, grad, given)
        super().__init__(definition if identity is None else replace(definition, identity=identity))
        self._given = given
        self._plans = PlanCache()
        self._owner: type | None = None
        parameters = definition.signature.parameters if definition.signature else ()
        self._takes_self = next(iter(parameters), None) in ("self", "cls")
        self._has_config = definition.export_name is not None and not self._takes_self
        if definition.export_name is not None:
            stored.serve(self, self._definition, definition.export_name)
            # A loaded model may hold this op although it is never called.
            routes.vectorized.watch()
            keras_layers().exported(self)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        plan = self._plans.find(args, keywords)
        if plan is not None:  # A call like an earlier one needs no more checks.
            with suspended():
                return _run(plan, list(args))
        bound, args = (args[:1], args[1:]) if args and self._is_instance(args[0]) else ((), args)
        if not all(map(is_eager, args)) and keras_layers().has_symbolic(args):
            op = types.MethodType(self, *bound) if bound else self
            return keras_layers().call_as_layer(op, args, keywords)
        definition = self._definition
        args, keywords = arguments.restore_keywords(definition, len(bound), args, keywords)
        keywords = arguments.capture_keywords(definition, len(bound) + len(args), keywords)
        return _apply(definition, bound, keywords, self._plans, definition.in_axes, *args)

    @property
    def __signature__(self) -> inspect.Signature:
        return signature_for_reader(vars(self)["__signature__"])

    @__signature__.setter
    def __signature__(self, signature: inspect.Signature) -> None:
        vars(self)["__signature__"] = signature

    def _is_instance(self, first: Any) -> bool:
        """Whether the first argument is a method's `self`. Under another decorator, only its name tells."""
        if self._owner is not None and isinstance(first, self._owner):
            return True
        return self._takes_self and not arguments.is_input(first)

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and isinstance(self._function, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> Any:
        definition = self._definition
        return (
            CustomOp,
            (portable(definition.fwd), definition.grad, self._given, definition.identity),
        )

    def __repr__(self) -> str:
        return f"<tfgrad2 op {self._definition.name!r}>"


def _apply(
    definition: Definition,
    bound: tuple[Any, ...],
    keywords: dict[str, Any],
    cache: PlanCache | None,
    in_axes: Any,
    *args: Any,
) -> Any:
    """Make tensors of the positional arguments, make the plan for them, and run it."""
    name, leaves = definition.name, structure.flatten(args, structure.is_input_leaf)
    with arguments.graph_of(leaves), suspended():
        xs, dtypes = arguments.to_tensors(name, args, leaves)
        inputs = structure.unflatten(args, map(arguments.spec, xs), structure.is_input_leaf)
        axes = None if in_axes is None else batches.axes_of(name, in_axes, inputs)
        if axes is not None:
            inputs = batches.one_example(name, inputs, axes)

        def make_plan(axes: tuple[int | None, ...] | None) -> Plan:
            apply = functools.partial(_apply, definition, bound, keywords, None)
            plan = Plan(definition, bound, keywords, inputs, axes, apply)
            if "fwd" in definition.callbacks:  # A tf_fn shows its outputs by running.
                numpy_call.declare_outputs(plan, dtypes)
            return plan

        if axes is not None and len(definition.callbacks) < len(definition.roles):
            # Only NumPy code can loop inside one callback.
            return batches.map_op(name, lambda example: _run(make_plan(None), example), xs, axes)
        plan = make_plan(axes)
        if cache is not None and "fwd" in definition.callbacks:
            cache.keep(args, plan)
        return _run(plan, xs)


def _run(plan: Plan, xs: list[Any]) -> Any:
    """Run `fwd`, and give the outputs their gradient and their structure."""
    definition, eager = plan.definition, tf.executing_eagerly()
    closed: list[Any] = []
    if "fwd" in definition.callbacks:
        ys, saved = numpy_call.forward(plan, xs)
    else:
        xs, ys, saved, closed = tensor_call.forward(plan, xs)
    if not eager and definition.callbacks:
        stored.check_saveable(plan)
    if plan.is_differentiable:
        boxes, saved = (saved, []) if saved and not tf.is_tensor(saved[0]) else ([], saved)
        ys = routes.attach(
            plan.name,
            ys,
            xs + saved,
            functools.partial(backward, plan, boxes),
            closed,
            asks_purpose=definition.has_forward_mode,
            takes_skipped=sum(plan.float_inputs) > 1,  # A tape that runs the op watches at least one.
        )
    if eager and closed:
        ys = guard.refuse_terms(plan.name, plan.closure_error(), ys, closed)
    return plan.build_outputs(ys)
