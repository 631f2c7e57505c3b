"""Solve `A x = b` for the real Jacobian `A` of a residual, given as a matrix or by its products."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from tfgrad2.errors import ContractError
from tfgrad2.gradients.implicit.equation import fixed_vector, solver_accuracy

Array = Any
Product = Callable[[Array], Array]
Solve = Callable[[Array], Array]

_MOST_PRODUCTS = 50_000
# GMRES restarts after this many vectors, or after as many as fit in 32 MiB if that is more.
_LEAST_BASIS, _BASIS_ELEMENTS = 50, 2**22
# A root that is worse than this, relative to the largest singular value, frees no further directions.
_WORST_ROOT = 1e-6
_SMOOTH = "The solution must depend smoothly on the inputs."
_FREE = "If z has a free direction that the loss ignores, pass linear_solver='lstsq'."


def dense(name: str, matrix: Array, epsilon: float) -> Solve:
    """Invert `matrix`, which is overwritten, once for all right-hand sides."""
    _check_finite(name, matrix)
    # Scaling the rows and the columns keeps mixed units from looking like a singular matrix.
    rows = np.abs(matrix).max(axis=1)
    matrix /= np.where(rows > 0, rows, 1.0)[:, None]
    columns = np.abs(matrix).max(axis=0)
    matrix /= np.where(columns > 0, columns, 1.0)
    try:
        inverse = np.linalg.inv(matrix)
        condition = np.linalg.norm(matrix, 1) * np.linalg.norm(inverse, 1)
    except np.linalg.LinAlgError:
        condition = np.inf
    if not condition * epsilon < 1:
        raise ContractError(
            f"{name}: the Jacobian of residual for z is singular in this dtype (condition number "
            f"{condition:.1g}), so z has no gradient here. {_SMOOTH} {_FREE}"
        )

    def solve(b: Array) -> Array:
        x = inverse @ (b / rows)
        return (x + inverse @ (b / rows - matrix @ x)) / columns  # One step of iterative refinement.

    return solve


def least_squares(name: str, matrix: Array, epsilon: float, root_error: float, transposed: bool) -> Solve:
    """Apply the pseudo-inverse of a matrix that may be singular.

    Args:
        name: The op's label.
        matrix: The Jacobian, or its transpose.
        epsilon: The rounding of its elements.
        root_error: The norm of the residual over that of `z`. A direction that is free at the exact root
            has a singular value of about this size.
        transposed: Whether a right-hand side is the gradient of a loss for `z`, which must then be zero
            along the free directions.
    """
    _check_finite(name, matrix)
    left, values, right = np.linalg.svd(matrix)
    accuracy = max(epsilon, len(values) * 1e-16, min(root_error / (values[0] or 1.0), _WORST_ROOT))
    rank = int(np.sum(values > 8 * accuracy * values[0]))

    def solve(b: Array) -> Array:
        parts = left.T @ b
        share = _norm(parts[rank:]) / _norm(parts)
        if transposed and share > 4 * accuracy**0.5:
            raise ContractError(
                f"{name}: the loss depends on a direction of z that residual leaves free ({share:.1g} of its "
                "gradient points that way), so linear_solver='lstsq' cannot differentiate it. Remove that "
                "direction from the loss, as in z - mean(z), or fix it in residual. Forward mode and a "
                "Jacobian of z itself ask for every direction."
            )
        return right[:rank].T @ (parts[:rank] / values[:rank])

    return solve


def verified(name: str, solve: Solve, product: Product, epsilon: float, transposed: bool) -> Solve:
    """The user's `solve`, with each answer put back into the equation."""

    def solve_and_verify(b: Array) -> Array:
        x, scale = solve(b), np.abs(b).max()
        if not np.isfinite(x).all():
            raise ContractError(f"{name}: linear_solver returned values that are not finite.")
        error = _norm(product(x / scale) - b / scale) / _norm(b / scale)
        allowed = solver_accuracy(epsilon)
        if not error <= allowed:  # A direct solver, too, leaves about epsilon * |A| * |x|.
            underflow = float(np.finfo(np.float32 if epsilon > 1e-10 else float).tiny) * b.size**0.5
            rounding = (8 * epsilon * _norm(x) + underflow) * _matrix_norm(product, b.size)
            allowed += (rounding + underflow) / _norm(b)
        if not error <= allowed:
            equation = "J^H u = b" if transposed else "J u = b"
            raise ContractError(
                f"{name}: linear_solver(op, b, transposed={transposed}) did not solve {equation}, where J is "
                f"the Jacobian of residual for z: it left a relative residual of {error:.2g}, and "
                f"{allowed:.2g} is allowed. Check that it transposes, that its matrix has the sign and scale "
                "of residual and belongs to the final z, and that it converges. If it is right, run "
                "check_gradient on each op in residual: a wrong adjoint gives a wrong J."
            )
        return x

    return solve_and_verify


def _norm(vector: Array) -> float:
    """The Euclidean norm, also where the squares would overflow or underflow."""
    scale = np.abs(vector).max(initial=0.0)
    return float(scale * np.sqrt(np.square(vector / scale).sum()) if 0 < scale < np.inf else scale)


def _matrix_norm(product: Product, size: int) -> float:
    """A lower bound that is near the 2-norm, from three steps of the power method."""
    vector, norms = fixed_vector(size), [0.0]
    for _ in range(3):
        vector = product(vector / (_norm(vector) or 1.0))
        norms.append(_norm(vector))
    return max(filter(np.isfinite, norms))


def iterative(name: str, product: Product, size: int, epsilon: float, method: str) -> Solve:
    """Conjugate gradients or restarted GMRES, in memory proportional to `size`."""
    cycle = _conjugate_gradients if method == "cg" else _gmres
    # Rounding in the products may stop the iteration between these two.
    goal, enough = max(1e-12, 4 * epsilon), max(1e-7, 2 * epsilon**0.5)

    def iterate(b: Array, goal: float, enough: float) -> Array:
        x, residual, norm, budget = np.zeros(size), b, 1.0, min(20 * size + 200, _MOST_PRODUCTS)
        while norm > goal and budget > 0:
            with np.errstate(all="ignore"):
                step, used = cycle(product, residual / norm, goal / norm, budget)
            budget, trial = budget - used, x + norm * step
            residual = b - product(trial)  # The one that a cycle updates drifts from the truth.
            before, norm = norm, float(np.linalg.norm(residual))
            x, norm = (trial, norm) if norm < before else (x, before)
            if norm > (0.5 if norm <= enough or method == "cg" else 0.9999) * before:
                break
        if norm > enough:
            symmetry = " It must also be symmetric and definite; if not, use 'gmres'." * (method == "cg")
            raise ContractError(
                f"{name}: linear_solver={method!r} did not converge: its relative residual stopped at "
                f"{norm:.1g}. The Jacobian of residual for z is singular, or so ill-conditioned that it "
                f"needs float64, 'dense' or a solver of your own.{symmetry}"
            )
        return x

    # A singular system still converges for some right-hand sides, but not for a random one.
    random = np.random.RandomState(0).standard_normal(size)
    random /= np.linalg.norm(random)
    _check_finite(name, product(random))
    iterate(random, *[max(enough, 1e-3 * size**-0.5)] * 2)

    def solve(b: Array) -> Array:
        scale = np.abs(b).max()
        scale *= np.linalg.norm(b / scale)
        return scale * iterate(b / scale, goal, enough)

    return solve


def _check_finite(name: str, array: Array) -> None:
    if not np.isfinite(array).all():
        raise ContractError(
            f"{name}: the Jacobian of residual for z is not finite at the solution. {_SMOOTH}"
        )


def _conjugate_gradients(product: Product, b: Array, goal: float, budget: int) -> tuple[Array, int]:
    """An approximate solution for a `b` of norm 1, and the number of products that it took."""
    x, residual, direction, square, used = np.zeros_like(b), b.copy(), b, 1.0, 0
    while used < budget and goal**2 < square < 1e16:
        image, used = product(direction), used + 1
        length = square / (direction @ image)
        if not np.isfinite(length):
            break
        x += length * direction
        residual -= length * image
        before, square = square, residual @ residual
        direction = residual + square / before * direction
    return x, used


def _gmres(product: Product, b: Array, goal: float, budget: int) -> tuple[Array, int]:
    """Likewise, from one cycle of GMRES."""
    count = min(b.size, budget, max(_LEAST_BASIS, _BASIS_ELEMENTS // b.size))
    basis, hessenberg = np.zeros((count + 1, b.size)), np.zeros((count + 1, count))
    # The left null vector of the Hessenberg matrix; the least residual is 1 over its norm.
    null = np.zeros(count + 1)
    basis[0], null[0] = b, 1.0
    for used in range(1, count + 1):
        vector, column = product(basis[used - 1]), hessenberg[:, used - 1]
        for _ in range(2):  # Gram-Schmidt needs a second pass to stay orthogonal.
            overlaps = basis[:used] @ vector
            vector = vector - overlaps @ basis[:used]
            column[:used] += overlaps
        column[used] = np.linalg.norm(vector)
        null[used] = -(null[:used] @ column[:used]) / column[used]
        if not np.linalg.norm(null) * goal < 1 or column[used] <= 1e-14 * np.abs(column).max():
            break
        basis[used] = vector / column[used]
    weights = np.linalg.lstsq(hessenberg[: used + 1, :used], np.eye(1, used + 1)[0], rcond=None)[0]
    return weights @ basis[:used], used
