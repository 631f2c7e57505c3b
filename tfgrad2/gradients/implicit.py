"""`implicit`: the gradient of a solver's result, from the equation that it satisfies.

With `residual(z, x) = 0` and `A` its Jacobian for `z`, a cotangent `dz` gives `dx = -vjp_x(u)`, where
`A^T u = dz`. That linear solve is an op too. Its result is again the root of an equation, so the same
rule differentiates it, to any order.
"""

from __future__ import annotations

import functools
import numbers
from typing import TYPE_CHECKING, Any, Callable

import numpy as np
import tensorflow as tf
from typing_extensions import Literal

from tfgrad2 import shapes
from tfgrad2._base import structure
from tfgrad2._base.user_functions import named_after, signature_of, tf_fn, unmarked
from tfgrad2._op.call import defaults
from tfgrad2._op.on_arrays import OnArrays
from tfgrad2._tf.autograph import unconverted
from tfgrad2.core import CustomOp
from tfgrad2.errors import ContractError
from tfgrad2.gradients import solvers
from tfgrad2.gradients.derived_op import DerivedOp, helper_names
from tfgrad2.gradients.equation import Equation, pack, record, unpack
from tfgrad2.gradients.keywords import accepted_by
from tfgrad2.gradients.numeric.layout import epsilon
from tfgrad2.op import Op
from tfgrad2.shapes import rules

if TYPE_CHECKING:
    from tfgrad2._op.hints import AxesOption, DTypeOption, ShapeOption


def implicit(
    solve: Callable[..., Any],
    residual: Callable[..., Any],
    *,
    linear_solver: Literal["dense", "cg", "gmres"] = "dense",
    tolerance: float | np.number | None = None,
    shape: ShapeOption = None,
    dtype: DTypeOption = None,
    in_axes: AxesOption = None,
    name: str | None = None,
    export_name: str | None = None,
) -> CustomOp:
    """An op that runs a solver, and has derivatives of every order by the implicit function theorem.

    >>> root = tfgrad2.implicit(np.cbrt, lambda z, x: z**3 - x)
    >>> z, (dx,) = tfgrad2.testing.run(root, np.float64(8), mode="graph")
    >>> float(z), round(1 / float(dx), 9)
    (2.0, 12.0)

    Args:
        solve: NumPy code `solve(*inputs, **keywords)` that returns `z`. It runs once per call.
        residual: TensorFlow code `residual(z, *inputs, **keywords)`, shaped like `z` and zero at the
            solution. It gets those of the keywords that it names.
        linear_solver: "dense" forms the Jacobian of `residual` for `z`. "cg", for a symmetric definite
            one, and "gmres" form no matrix.
        tolerance: The largest magnitude that an element of the residual may have. By default, what a
            relative change of 1e-4 (3e-4 in float32) in `z` or an input would cause.
        shape: The shape of `z`, as for `with_gradient`.
        dtype: The dtype of `z`, likewise.
        in_axes: For functions that handle one example, the axes to map over, likewise.
        name: A label for graphs and messages. By default, the name of `solve`.
        export_name: The name under which SavedModels and Keras files store the op. Its linear solve takes
            this name with ".linear_solve" appended.
    """
    for role, function in {"solve(*inputs)": solve, "residual(z, *inputs)": residual}.items():
        if not callable(function):
            raise ContractError(f"implicit needs a function {role}, but got {function!r}.")
    if linear_solver not in ("dense", "cg", "gmres"):
        raise ContractError(
            f"implicit: linear_solver= must be 'dense', 'cg' or 'gmres', but is {linear_solver!r}."
        )
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
        raise ContractError(f"implicit: tolerance= must be None or a number from 0 up, but is {tolerance!r}.")
    given = {"shape": shape, "dtype": dtype, "in_axes": in_axes, "name": name, "export_name": export_name}
    return _ImplicitOp("implicit", solve, residual, linear_solver=linear_solver, tolerance=tolerance, **given)


@unconverted
class _ImplicitOp(DerivedOp):
    def _define(self, identity: str, *args: Any, **given: Any) -> None:
        solve, residual = args[0], unmarked(args[1])
        method, tolerance = given.pop("linear_solver"), given.pop("tolerance")
        inner = getattr(solve, "func", solve)
        name = given["name"] = given["name"] or getattr(inner, "__name__", type(inner).__name__)
        names = helper_names(name, given["export_name"], "linear_solve")
        linear_solve = _LinearSolve(name, residual, method, names, f"{identity}.linear_solve").op

        # `op.outputs` looks the same for one array and for a tuple of one.
        is_tuple = isinstance(given["dtype"], (tuple, list)) or (
            isinstance(given["shape"], (tuple, list))
            and isinstance(rules.parse(given["shape"]), rules.Several)
        )

        def grad(op: Op, *dzs: Any) -> Any:
            z = op.outputs if len(op.outputs) > 1 or is_tuple else op.outputs[0]
            keywords = accepted_by(residual, op.kwargs)
            u = linear_solve(pack(structure.flatten(dzs)), z, op.inputs, transposed=True, keywords=keywords)
            pull_back = record(functools.partial(Equation(name, residual, keywords), z), op.inputs)
            return structure.unflatten(op.inputs, pull_back(unpack(-u, structure.flatten(z))))

        # This op checks and casts the solver's result, so that `residual` gets what the gradient will.
        declared = {"shape": given["shape"], "dtype": given["dtype"], "name": name, "stateful": False}
        unchecked = CustomOp(solve, tf_fn(grad), declared)

        def checked(*inputs: Any, **keywords: Any) -> Any:
            z = unchecked(*inputs, **keywords)
            keywords = accepted_by(residual, {**defaults(signature_of(solve), len(inputs)), **keywords})
            Equation(name, residual, keywords).check_root(z, inputs, tolerance)
            return z

        def fwd(*inputs: Any, **keywords: Any) -> Any:
            return OnArrays(checked)(*inputs, **keywords)

        CustomOp.__init__(self, named_after(solve, fwd), tf_fn(grad), given, identity)


class _LinearSolve:
    """Solves with the Jacobian of a residual for `z`, or with its transpose.

    Attributes:
        op: `op(b, z, inputs, transposed=, keywords=)` returns the solution. Both it and `b` are packed.
    """

    def __init__(
        self, name: str, residual: Callable[..., Any], method: str, names: dict[str, Any], identity: str
    ) -> None:
        self._equation, self._method = functools.partial(Equation, name, residual), method
        given = {"shape": shapes.like(0), "dtype": np.float64, "vectorized": True, **names}
        self.op = CustomOp(self._solve_all, tf_fn(self._grad), given, identity)

    def _solve_all(self, b: Any, z: Any, inputs: Any, *, transposed: bool, keywords: Any) -> Any:
        """Solve for each row of `b`. The rows of a Jacobian have the same point, and share the work."""
        # Zeros solve a `b` of zeros. One that overflowed gives NaN, which loss scaling looks for.
        is_finite = np.isfinite(b).all(axis=-1)
        u = np.where(is_finite[..., None], np.zeros_like(b), np.nan)
        latest: list[Any] = []
        for row in np.ndindex(b.shape[:-1]):
            if not (is_finite[row] and b[row].any()):
                continue
            point = [x[(*row, ...)] for x in structure.flatten((z, inputs))]
            if not latest or not all(map(np.array_equal, point, latest)):
                prepare = OnArrays(functools.partial(self._prepare, self._equation(keywords), transposed))
                latest, solve = point, prepare(*structure.unflatten((z, inputs), point))
            u[row] = OnArrays(functools.partial(solve, b[row]))()
        return u

    def _prepare(self, equation: Equation, transposed: bool, z: Any, inputs: Any) -> solvers.Solve:
        leaves = structure.flatten(z)
        rounding = max(epsilon(np.dtype(leaf.dtype.as_numpy_dtype)) for leaf in leaves)
        size = int(tf.size(pack(leaves)))
        if transposed or self._method == "dense":
            on_tensors = equation.transposed_product(z, inputs, persistent=True)
        else:
            on_tensors = equation.product(z, inputs)

        def product(vector: Any) -> Any:
            return on_tensors(tf.constant(vector)).numpy()

        if self._method != "dense":
            return solvers.iterative(equation.name, product, size, rounding, self._method)
        rows = np.array([product(np.eye(1, size, row)[0]) for row in range(size)])
        return solvers.dense(equation.name, rows.T if transposed else rows, rounding)

    def _grad(self, op: Op, du: Any) -> Any:
        """`M u = b` gives `db = w`, where `M^T w = du`; and for the rest, the gradient of `-w . M u`."""
        (_, z, inputs), (u,) = op.inputs, op.outputs
        transposed, keywords = op.kwargs["transposed"], op.kwargs["keywords"]
        w = self.op(du, z, inputs, transposed=not transposed, keywords=keywords)
        left, right = (u, w) if transposed else (w, u)
        equation = self._equation(keywords)
        pull_back = record(lambda point: [equation.transposed_product(*point)(left)], (z, inputs))
        return (w, *structure.unflatten((z, inputs), pull_back([-right])))
