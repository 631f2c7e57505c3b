"""`implicit`: the gradient of a solver's result, from the equation that it satisfies.

With `residual(z, x) = 0` and `J` its Jacobian for `z`, a cotangent `dz` gives `dx = -vjp_x(u)`, where
`J^T u = dz`. That linear solve is an op too. Its result is again the root of an equation, so the same
rule differentiates it, to any order.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
from typing import TYPE_CHECKING, Any, Callable

import numpy as np
from typing_extensions import Literal

from tfgrad2._base.user_functions import is_tf_fn, named_after, signature_of, tf_fn, unmarked
from tfgrad2._tf.autograph import unconverted
from tfgrad2.core import CustomOp
from tfgrad2.errors import ContractError
from tfgrad2.gradients.derived_op import DerivedOp, helper_names
from tfgrad2.gradients.implicit.linear_solve import LinearSolve, Problem
from tfgrad2.gradients.implicit.passes import Passes
from tfgrad2.op import Op

if TYPE_CHECKING:
    from tfgrad2._op.hints import AxesOption, DTypeOption, ShapeOption

_METHODS = ("dense", "cg", "gmres", "lstsq")


def implicit(
    solve: Callable[..., Any],
    residual: Callable[..., Any],
    *,
    linear_solver: Literal["dense", "cg", "gmres", "lstsq"] | Callable[[Op, Any, bool], Any] = "dense",
    tolerance: float | np.number | None = None,
    saves: bool = False,
    has_aux: bool = False,
    shape: ShapeOption = None,
    dtype: DTypeOption = None,
    compute_dtype: DTypeOption = None,
    in_axes: AxesOption = None,
    name: str | None = None,
    export_name: str | None = None,
) -> CustomOp:
    """Make an op that runs a solver, and has derivatives of every order by the implicit function theorem.

    >>> root = tfgrad2.implicit(np.cbrt, lambda z, x: z**3 - x)
    >>> x = tf.Variable(np.float64(8))
    >>> with tf.GradientTape() as tape:
    ...     z = root(x)
    >>> float(z), round(1 / float(tape.gradient(z, x)), 9)
    (2.0, 12.0)

    Args:
        solve: NumPy code `solve(*inputs, **keywords)` that returns `z`: an array, or a tuple or dict of
            arrays. It runs once per call.
        residual: TensorFlow code `residual(z, *inputs, **keywords)`, shaped like `z` and zero at the
            solution. It gets those of the keywords that it names.
        linear_solver: How a backward pass solves with `J`, the Jacobian of `residual` for `z`. "dense" forms
            `J`, and so does "lstsq", for a singular one. "cg", for a symmetric definite one, and "gmres" form
            no matrix. Or NumPy code `linear_solver(op, b, transposed)` that returns the `u`, shaped like
            `z`, for which `J u = b`, or `J^H u = b` if `transposed`. `op` is the `Op` of the forward call,
            so it can reuse factors in `op.saved`. A product with `J` verifies each answer.
        tolerance: The largest magnitude that an element of the residual may have. By default, what a
            relative change of 1e-4 (3e-4 in float32) in `z` or an input would cause.
        saves: Whether `solve` returns `(outputs, saved)`, where `saved` becomes `op.saved` for your
            `linear_solver`.
        has_aux: Whether the outputs of `solve` are a tuple whose last entry, such as an iteration count, is
            no part of `z`. The op returns it, and no gradient flows through it.
        shape: The shapes of the outputs, as for `with_gradient`.
        dtype: Their dtypes, likewise.
        compute_dtype: A floating dtype in which `solve`, `residual` and the linear solve run. The outputs
            and gradients are cast back.
        in_axes: For functions that handle one example, the axes to map over, as for `with_gradient`.
        name: A label for graphs and messages. By default, the name of `solve`.
        export_name: The name under which SavedModels and Keras files store the op. Its linear solve takes
            this name with ".linear_solve" appended.

    Returns:
        An op like those of `with_gradient`, which takes the arguments of `solve`.

    Raises:
        ContractError: If an argument is invalid. The op raises it if `z` is no root of `residual`, and its
            backward pass if the linear system is singular or was not solved.
    """
    for role, function in {"solve(*inputs)": solve, "residual(z, *inputs)": residual}.items():
        if not callable(function):
            raise ContractError(f"implicit needs a function {role}, but got {function!r}.")
    _check_linear_solver(linear_solver)
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
        raise ContractError(f"implicit: tolerance= must be None or a number from 0 up, but is {tolerance!r}.")
    given: dict[str, Any] = {"saves": saves, "has_aux": has_aux}
    for key, flag in given.items():
        if not isinstance(flag, (bool, np.bool_)):
            raise ContractError(f"implicit: {key}= must be True or False, but is {flag!r}.")
    given.update(linear_solver=linear_solver, tolerance=tolerance, shape=shape, dtype=dtype, in_axes=in_axes)
    given.update(compute_dtype=compute_dtype, name=name, export_name=export_name)
    return _ImplicitOp("implicit", solve, residual, **given)


def _check_linear_solver(solver: Any) -> None:
    if isinstance(solver, str) and solver in _METHODS:
        return
    with contextlib.suppress(TypeError):
        if callable(solver) and not is_tf_fn(solver):
            signature = signature_of(solver)
            if signature is not None:
                signature.bind("op", "b", "transposed")
            return
    raise ContractError(
        f"implicit: linear_solver= must be {', '.join(map(repr, _METHODS))} or NumPy code "
        f"linear_solver(op, b, transposed), but is {solver!r}."
    )


@unconverted
class _ImplicitOp(DerivedOp):
    def _define(self, identity: str, *args: Any, **given: Any) -> None:
        solve, residual = args
        inner = getattr(solve, "func", solve)
        name = given["name"] = given["name"] or getattr(inner, "__name__", type(inner).__name__)
        options = [given.pop(key) for key in ("linear_solver", "tolerance", "saves", "has_aux")]
        problem = Problem(name, solve, unmarked(residual), *options)
        names = helper_names(name, given["export_name"], "linear_solve")
        declared = {
            "shape": given["shape"],
            "dtype": given["dtype"],
            "compute_dtype": given.pop("compute_dtype"),
        }
        self._passes = Passes(problem, declared, LinearSolve(problem, names, f"{identity}.linear_solve"))
        given.update(saves=problem.saves, saves_handle=problem.saves)
        fwd = named_after(solve, functools.partial(self._passes.fwd))
        CustomOp.__init__(self, fwd, tf_fn(self._passes.grad), given, identity)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._passes.call(super().__call__, args, keywords)
