"""The inner solver for the L2 divergence, whose plans have exact zeros."""

import numpy as np
from numba import njit
from scipy import sparse

from ..._settings import settings
from .._coupling import Convergence, SparseCoupling
from .._problem import Problem
from .._sparse_cost import SparseCost
from .._types import Array
from .problem import Summary

_FLOOR = 1e-8  # of a pair's independent mass: at zero it could never grow again


def require_room(shape: tuple[int, int]) -> None:
    """Refuse, before any work, a problem whose pairs cannot all be listed."""
    settings.require_memory(64.0 * shape[0] * shape[1], "A dense plan for the L2 divergence", "Pass n_partners")


def solve_squared(
    problem: Problem, fixed: Summary | None, joint: bool, tol: float, max_iter: int, start: SparseCoupling | None
) -> SparseCoupling:
    """Minimise the cost plus the squared errors that remain once the other plan is `fixed`, by majorise-minimise."""
    a, b = problem.a, problem.b
    sides = (a, b) if fixed is None else (fixed.rows, fixed.columns)
    sharpness, overlap = (fixed.sharpness, fixed.overlap) if fixed is not None and joint else (1.0, 1.0)
    # Each divergence is relative to its reference's squared norm, so that rho and epsilon do not depend on the size.
    norms, epsilon = (a @ a, b @ b), problem.epsilon / (a @ a * (b @ b))
    stiffness = [rho * (side @ side) / norm**2 for rho, side, norm in zip(problem.rho, sides, norms, strict=True)]
    draw = [
        rho * (side @ w) / norm**2 * w for rho, side, w, norm in zip(problem.rho, sides, (a, b), norms, strict=True)
    ]
    if isinstance(problem.cost, SparseCost):
        pairs = problem.cost.matrix.tocoo()
        i, j, costs = pairs.row, pairs.col, pairs.data
    else:
        (i, j), costs = np.divmod(np.arange(len(a) * len(b)), len(b)), problem.cost.to_dense().ravel()
    gains = draw[0][i] + draw[1][j] + epsilon * overlap * a[i] * b[j] - costs
    alive = (gains > 0) & (a[i] > 0) & (b[j] > 0)
    i, j, gains = i[alive].astype(np.int32), j[alive].astype(np.int32), gains[alive]
    floors = _FLOOR * a[i] * b[j]
    masses = (
        floors / _FLOOR if start is None or not len(i) else np.maximum(np.asarray(start.matrix[i, j]).ravel(), floors)
    )
    weights = np.array([*stiffness, epsilon * sharpness])
    # Convergence is slow, so a small step proves less here than in Sinkhorn.
    n_iter, residual = _multiply(i, j, gains, floors, masses, weights, len(a), len(b), tol / 10, max_iter)
    used = masses > floors
    plan = sparse.csr_matrix((masses[used], (i[used], j[used])), problem.cost.shape)
    return SparseCoupling(plan, convergence=Convergence(10 * residual <= tol, n_iter, 10 * residual, tol))


@njit(cache=True, nogil=True, error_model="numpy")
def _multiply(
    i: Array,
    j: Array,
    gains: Array,
    floors: Array,
    masses: Array,
    weights: Array,
    n: int,
    m: int,
    tol: float,
    most: int,
) -> tuple[int, float]:
    """At the optimum no mass is multiplied by more than 1, and all but the vanishing ones by exactly 1."""
    for step in range(most):
        rows, columns = np.zeros(n), np.zeros(m)
        for k in range(len(masses)):
            rows[i[k]] += masses[k]
            columns[j[k]] += masses[k]
        moved, fastest = 0.0, 0.0
        for k in range(len(masses)):
            ratio = gains[k] / (weights[0] * rows[i[k]] + weights[1] * columns[j[k]] + weights[2] * masses[k])
            moved += masses[k] * abs(ratio - 1)
            fastest = max(fastest, ratio - 1)
            masses[k] = max(masses[k] * ratio, floors[k])
        residual = max(moved / max(rows.sum(), 1e-300), fastest / 10)
        if residual <= tol:
            return step + 1, residual
    return most, residual
