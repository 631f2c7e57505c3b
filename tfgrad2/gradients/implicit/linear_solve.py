"""The op that solves with the Jacobian of a residual. It is its own gradient, which gives every order."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

import numpy as np
import tensorflow as tf

from tfgrad2 import shapes
from tfgrad2._base import structure
from tfgrad2._base.user_functions import accepted_by, defaults, signature_of, tf_fn
from tfgrad2._op import arrays, saved
from tfgrad2.core import CustomOp
from tfgrad2.errors import ContractError
from tfgrad2.gradients.implicit import solvers
from tfgrad2.gradients.implicit.diagnosis import Diagnosis, numpy_term
from tfgrad2.gradients.implicit.equation import (
    Equation,
    leaves_like,
    pack,
    packed,
    rounding_of,
    running_eagerly,
    to_tensors,
    unpack,
    vjp,
)
from tfgrad2.gradients.numeric.layout import Array
from tfgrad2.op import Op


@dataclass(frozen=True, eq=False)
class Problem:
    """What the user gave to `implicit`, as both of its ops need it."""

    name: str
    solve: Callable[..., Any]
    residual: Callable[..., Any]
    linear_solver: Any
    tolerance: float | None
    saves: bool
    has_aux: bool
    diagnosis: Diagnosis = field(default_factory=Diagnosis)

    def defaults(self, inputs: tuple[Any, ...]) -> dict[str, Any]:
        """The defaults of those parameters of `solve` that the inputs leave open."""
        return defaults(signature_of(self.solve), len(inputs))

    def equation(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any]) -> Equation:
        accepted = accepted_by(self.residual, {**self.defaults(inputs), **keywords})
        return Equation(self.name, self.residual, accepted, self.tolerance)


class LinearSolve:
    """Solves with the Jacobian of a residual for `z`, or with its transpose.

    Its op is `op(b, z, inputs, *extras, transposed=, keywords=, needed=, sampled=)`, where `b` and the result
    are packed. `extras` are for the user's own solver: the op's outputs, then the handle of what `solve`
    saved. With `sampled=True` the last is the result of `Diagnosis.sample_trace`.
    SavedModels hold such calls, so an argument can only be added, with a default.
    """

    def __init__(self, problem: Problem, names: dict[str, Any], identity: str) -> None:
        self._problem = problem
        given = {"shape": shapes.like(0), "dtype": np.float64, "vectorized": True, **names}
        self._op = CustomOp(self._solve_rows, tf_fn(self._grad), given, identity)

    def adjoint(self, op: Op, dz: Any, z: Any, sample: Any) -> Any:
        """The packed `u` for which `J^T u = dz`, at the call of the implicit op that `op` describes."""
        problem = self._problem
        # Only what has to is passed on, since a SavedModel cannot hold every keyword.
        extras, keywords = [], accepted_by(problem.residual, op.kwargs)
        if callable(problem.linear_solver):
            extras, keywords = [op.outputs, op.saved][: 1 + problem.saves], dict(op.kwargs)
        own = problem.defaults(op.inputs)
        keywords = {key: value for key, value in keywords.items() if key not in own or value is not own[key]}
        needed = structure.flatten(op.needs_gradient)
        b, sampled = pack(structure.flatten(dz)), sample is not None
        point = [z, op.inputs, *extras, *[sample] * sampled]
        return self._op(b, *point, transposed=True, keywords=keywords, needed=needed, sampled=sampled)

    def _grad(self, op: Op, du: Any) -> Any:
        """`M u = b` gives `db = w`, where `M^T w = du`; and for the rest, the gradient of `-w . M u`."""
        (_, z, inputs, *extras), (u,) = op.inputs, op.outputs
        transposed, needed = op.kwargs["transposed"], op.needs_gradient[1:3]
        w = self._op(du, z, inputs, *extras, **{**op.kwargs, "transposed": not transposed})
        rest = (None, None)
        if any(structure.flatten(needed)):
            left, right = (u, w) if transposed else (w, u)
            equation = self._problem.equation(inputs, op.kwargs["keywords"])
            _, pull_back = vjp(lambda point: [equation.transposed_product(*point)(left)], (z, inputs), needed)
            rest = structure.unflatten((z, inputs), pull_back([-right]))
        return (w, *rest, *[None] * len(extras))

    def _solve_rows(
        self,
        b: Array,
        *point: Any,
        transposed: bool,
        keywords: Any,
        needed: Any = None,
        sampled: bool = False,
    ) -> Array:
        """Solve for each row of `b`. The rows of a Jacobian have the same point, and share the work."""
        # Zeros solve a `b` of zeros. One that overflowed gives NaN, which loss scaling looks for.
        is_finite = np.isfinite(b).all(axis=-1)
        u = np.where(is_finite[..., None], np.zeros_like(b), np.nan)
        latest: list[Any] = []
        for row in np.ndindex(b.shape[:-1]):
            if not (is_finite[row] and b[row].any()):
                continue
            leaves = [x[(*row, ...)] for x in structure.flatten(point)]
            with running_eagerly():
                if not latest or not all(map(np.array_equal, leaves, latest)):
                    latest, values = leaves, structure.unflatten(point, leaves)
                    *values, sample = values if sampled else (*values, None)
                    system = _System(self._problem, transposed, keywords, *values)
                    system.diagnose(needed, sample)
                u[row] = system.solve(b[row])
        return u


class _System:
    """The linear system at one point, which is given as arrays. It runs eagerly, on packed arrays."""

    def __init__(self, problem: Problem, transposed: bool, keywords: Any, *values: Any) -> None:
        self._problem, self._transposed, self._keywords, self._values = problem, transposed, keywords, values
        self._z, self._inputs = to_tensors(values[:2])
        self._equation = problem.equation(self._inputs, keywords)
        self._no_input = [False] * len(structure.flatten(self._inputs))
        self._solve: solvers.Solve | None = None

    def diagnose(self, needed: Any, sample: Any) -> None:
        diagnosis = self._problem.diagnosis
        diagnosis.warn_of_numpy_term(self._equation, self._z, self._inputs, needed or self._no_input)
        if sample is not None:
            diagnosis.warn_of_changed_trace(self._equation, self._z, self._inputs, needed, sample)

    def solve(self, b: Array) -> Array:
        try:
            self._solve = self._solve or self._prepare()
            return self._solve(b)
        except ContractError:
            # A Jacobian that lacks a term looks singular, or unlike the matrix of the user's solver.
            cause = numpy_term(self._equation, self._z, self._inputs, self._no_input)
            if cause is None:
                raise
        raise ContractError(cause)

    def _prepare(self) -> solvers.Solve:
        name, method, transposed = self._problem.name, self._problem.linear_solver, self._transposed
        z, inputs, rounding = self._z, self._inputs, rounding_of(self._z)
        root = packed(structure.flatten(z))
        forms_matrix = method in ("dense", "lstsq")
        if transposed or forms_matrix:
            on_tensors = self._equation.transposed_product(z, inputs, persistent=True)
        else:
            on_tensors = self._equation.product(z, inputs)

        def product(vector: Array) -> Array:
            return on_tensors(tf.constant(vector)).numpy()

        if callable(method):
            return solvers.verified(name, self._call_users_solver, product, rounding, transposed)
        if not forms_matrix:
            return solvers.iterative(name, product, root.size, rounding, method)
        rows = np.array([product(np.eye(1, root.size, row)[0]) for row in range(root.size)])
        matrix = rows.T if transposed else rows
        if method == "dense":
            return solvers.dense(name, matrix, rounding)
        root_error = np.linalg.norm(packed(self._equation(z, inputs))) / (np.linalg.norm(root) or 1.0)
        return solvers.least_squares(name, matrix, rounding, float(root_error), transposed)

    def _call_users_solver(self, b: Array) -> Array:
        problem, like = self._problem, structure.flatten(self._z)
        _, inputs, outputs, *handle = self._values
        # Arrays of its own, since LAPACK's overwrite_b=True is natural here.
        parts = structure.unflatten(self._z, [np.array(part) for part in unpack(tf.constant(b), like)])
        keywords = {**problem.defaults(inputs), **self._keywords}
        with saved.opened(handle[0], problem.name) if handle else contextlib.nullcontext() as value:
            forward = functools.partial(_outputs_of, problem, self._keywords)
            op = Op(inputs, outputs, keywords, value, problem.name, None, forward)
            returned = problem.linear_solver(op, parts, self._transposed)
        try:
            return packed(list(map(self._checked, leaves_like(self._z, returned), like)))
        except LookupError:
            raise ContractError(
                f"{problem.name}: linear_solver must return {structure.describe(self._z)}, like z, but "
                f"returned {structure.describe(returned)}. Of SciPy's pair (u, info), return u."
            ) from None

    def _checked(self, u: Any, z: Any) -> Any:
        """One array of the user's answer, in double precision."""
        if u is None or not structure.is_input_leaf(u):
            raise LookupError
        u, shape = np.asarray(u), tuple(z.shape.as_list())
        wide = np.dtype(np.complex128 if z.dtype.is_complex else np.float64)
        if u.shape != shape or not arrays.can_cast(u.dtype, wide):
            raise ContractError(
                f"{self._problem.name}: linear_solver must return an array like z, {z.dtype.name} of shape "
                f"{shape}, but returned {u.dtype.name} of shape {u.shape}."
            )
        return arrays.cast(u, wide)


def _outputs_of(problem: Problem, keywords: Mapping[str, Any], *inputs: Any) -> Any:
    """`op.forward` for the user's linear solver."""
    result = problem.solve(*inputs, **keywords)
    return result[0] if problem.saves else result
