"""The front door to linear transport."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._checks import as_marginals, require_count, require_finite, require_positive
from ._costs import Cost, MatrixCost, PointCloud
from ._coupling import Coupling
from ._devices import require_device
from ._entropic import EntropicCoupling
from ._exact import network_simplex
from ._low_rank import solve_low_rank
from ._near_linear import is_large, near_linear
from ._problem import Problem
from ._sinkhorn import sinkhorn
from ._threads import serial_blas
from ._types import Array, Device, Metric

type Rho = float | tuple[float | None, float | None] | None
EPSILON = 0.05
TOL = 1e-3
SINKHORN_ITERATIONS = 2000
SIMPLEX_PIVOTS = 10**9


def solve(
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    metric: Metric = "sqeuclidean",
    cost: ArrayLike | Cost | None = None,
    epsilon: float = EPSILON,
    rho: Rho = None,
    mass: float | None = None,
    rank: int | None = None,
    tol: float = TOL,
    max_iter: int | None = None,
    init: EntropicCoupling | ArrayLike | None = None,
    device: Device = "cpu",
) -> Coupling:
    """Find the cheapest way to move the points `x` onto the points `y`.

    Minimises ⟨C, P⟩ + ε KL(P | a bᵀ) + ρ₁ KL(P 1 | a) + ρ₂ KL(Pᵀ 1 | b), where KL includes the mass terms.

    Parameters
    ----------
    x, y
        Source and target points, as points × dimensions.
    a, b
        Their weights; uniform by default. Scaling both scales the plan and changes nothing else.
    metric
        The cost between points: "sqeuclidean", "euclidean", "cosine" or "correlation".
    cost
        In place of `x` and `y`, a `Cost` or a matrix, in which +inf forbids a pair.
    epsilon
        The blur, relative to the mean cost. 0 gives the exact, sparse plan.
    rho
        The price of missing a marginal, relative to the mean cost; a pair gives each side its own.
        None or inf makes it a constraint.
    mass
        Partial transport: the share of the (lighter side's) mass to move, with no point above its weight.
    rank
        Restrict the plan to this rank. For every metric but "euclidean", time is then linear in the points.
    tol
        The L1 error allowed in the marginals, as a share of the plan's mass.
    max_iter
        The limit on Sinkhorn iterations (2000) or on simplex pivots (10⁹). Reaching it warns.
    init
        A warm start: an entropic coupling to the same targets, or their potential.
    device
        "cpu", or "cuda" with the `gpu` extra.

    Returns
    -------
    An `EntropicCoupling`, a `SparseCoupling` where `epsilon` is 0, or a `LowRankCoupling` with `rank`.
    """
    if rank is not None:
        if init is not None:
            raise ValueError("A low-rank solve finds its own start, so it takes no init.")
        problem = pose(
            as_cost(x, y, metric, cost), a, b, epsilon=epsilon, rho=rho, mass=mass, device=device, stepwise=True
        )
        return solve_low_rank(problem, rank, tol, SINKHORN_ITERATIONS if max_iter is None else max_iter)
    problem = pose(as_cost(x, y, metric, cost), a, b, epsilon=epsilon, rho=rho, mass=mass, device=device)
    return solve_problem(problem, tol, max_iter, _warm_start(init, problem))


def assign(
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    metric: Metric = "sqeuclidean",
    cost: ArrayLike | Cost | None = None,
) -> tuple[Array, Array]:
    """The cheapest one-to-one pairing, as rows (ascending) and their columns. The smaller side is used whole."""
    cost = as_cost(x, y, metric, cost)
    plan = solve(cost=cost, a=np.ones(cost.shape[0]), b=np.ones(cost.shape[1]), epsilon=0, mass=1).to_sparse().tocoo()
    return plan.row[plan.data > 0.5].astype(int), plan.col[plan.data > 0.5].astype(int)


def transport_distance(x: ArrayLike, y: ArrayLike, *, metric: Metric = "sqeuclidean", **options: Any) -> float:
    """The Wasserstein distance: W₂ (the root of the exact cost) for "sqeuclidean", and the exact cost otherwise.

    It is per unit of mass moved, so the scale of the weights does not matter.
    `options` go to `solve`; with an `epsilon`, the cost is that of the entropic plan.
    """
    plan = solve(x, y, metric=metric, **{"epsilon": 0, **options})
    cost = plan.cost / plan.marginals[0].sum()
    return float(np.sqrt(cost)) if metric == "sqeuclidean" else cost


def sinkhorn_divergence(
    x: ArrayLike,
    y: ArrayLike,
    *,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    metric: Metric = "sqeuclidean",
    epsilon: float = EPSILON,
    tol: float = TOL,
    max_iter: int | None = None,
    device: Device = "cpu",
) -> float:
    """OT(x, y) - (OT(x, x) + OT(y, y)) / 2, in the cost's units: zero for equal clouds, and otherwise positive.

    OT is the balanced objective of `solve`, entropy included. All three terms share one ε, relative to the
    mean cost between `x` and `y`.
    """
    if not epsilon > 0:
        raise ValueError("The Sinkhorn divergence needs epsilon > 0; transport_distance gives the exact value.")
    cross = pose(PointCloud(x, y, metric), a, b, epsilon=epsilon, device=device)
    own = [replace(cross, cost=PointCloud(p, p, metric), a=w, b=w) for p, w in ((x, cross.a), (y, cross.b))]
    values = [solve_entropic(problem, tol, max_iter).objective for problem in (cross, *own)]
    return max(values[0] - (values[1] + values[2]) / 2, 0.0)


def as_cost(x: ArrayLike | None, y: ArrayLike | None, metric: Metric, cost: ArrayLike | Cost | None) -> Cost:
    """The cost that the arguments describe."""
    if cost is None and x is not None and y is not None:
        return PointCloud(x, y, metric)
    if cost is None or x is not None or y is not None:
        raise TypeError("Pass either the points x and y, or cost=.")
    if metric != "sqeuclidean":
        raise TypeError("metric applies to the points x and y, not to cost=.")
    # A coupling reads its cost again later, so it must not share it with the caller.
    return cost if isinstance(cost, Cost) else MatrixCost(cost if hasattr(cost, "nnz") else np.array(cost))


def pose(
    cost: Cost,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    epsilon: float,
    rho: Rho = None,
    mass: float | None = None,
    scale: float | None = None,
    device: Device = "cpu",
    stepwise: bool = False,
) -> Problem:
    """Check the arguments of `solve`, and turn them from shares of `scale` (the mean cost) into the cost's units.

    A `stepwise` solver multiplies its plan by small steps, and so can do without epsilon where rho is set.
    """
    require_device(device)
    rhos = as_rhos(rho)
    if epsilon != 0 and not 1e-9 <= epsilon < np.inf:
        raise ValueError(f"epsilon must be 0, for the exact plan, or finite and at least 1e-9, not {epsilon}.")
    if mass is not None and not 0 < mass <= 1:
        raise ValueError(f"mass is the share to move, so must be in (0, 1], not {mass}.")
    if min(rhos) < np.inf and (mass is not None or (epsilon == 0 and not stepwise)):
        raise ValueError(
            "rho needs epsilon > 0 and no mass. For an exact plan that leaves mass behind, use mass alone."
        )
    a, b = as_marginals(a, b, cost.shape)
    equal_totals = np.isclose(a.sum(), b.sum(), rtol=1e-5, atol=0)
    if mass is None and min(rhos) == np.inf and not equal_totals:
        raise ValueError(
            f"Balanced transport needs equal totals, but a sums to {a.sum():.6g} and b to {b.sum():.6g}. "
            "Normalise them, or pass rho or mass."
        )
    total = float(np.sqrt(a.sum()) * np.sqrt(b.sum()))
    a, b = (a / a.sum(), b / b.sum()) if equal_totals else (a / total, b / total)
    moved = None if mass is None or (mass == 1 and equal_totals) else mass * float(min(a.sum(), b.sum()))
    with serial_blas():
        scale = scale or cost.mean(a, b) or 1.0
    return Problem(cost, a, b, epsilon * scale, scale, (rhos[0] * scale, rhos[1] * scale), moved, total, device)


def as_rhos(rho: Rho) -> tuple[float, float]:
    """One positive rho for each side."""
    sides = [np.inf if side is None else float(side) for side in (rho if np.iterable(rho) else (rho, rho))]
    if len(sides) != 2 or not all(side > 0 for side in sides):
        raise ValueError(f"rho must be a positive number, None, or a pair of them, not {rho!r}.")
    return sides[0], sides[1]


def solve_problem(problem: Problem, tol: float = TOL, max_iter: int | None = None, g: Array | None = None) -> Coupling:
    """Solve a posed problem, and warn if the solver falls short."""
    if problem.epsilon:
        return solve_entropic(problem, tol, max_iter, g, may_sample=True)
    max_iter = SIMPLEX_PIVOTS if max_iter is None else max_iter
    require_count(max_iter, "max_iter")
    exact = network_simplex(problem, max_iter)
    exact.convergence.warn_if_short("The network simplex", "The plan is not optimal: raise max_iter.")
    return exact


def solve_entropic(
    problem: Problem, tol: float, max_iter: int | None, g: Array | None = None, *, may_sample: bool = False
) -> EntropicCoupling:
    """`solve_problem`, for epsilon > 0; on all of the cost's pairs, unless it `may_sample`."""
    max_iter = SINKHORN_ITERATIONS if max_iter is None else max_iter
    require_count(max_iter, "max_iter")
    require_positive(tol, "tol")
    coupling = (near_linear if may_sample and is_large(problem) else sinkhorn)(problem, tol, max_iter, g)
    require_partners(coupling)
    if (
        problem.mass
        and coupling.converged
        and (moved := np.exp(coupling.log_marginals[0]).sum()) < problem.mass * (1 - 10 * tol)
    ):
        raise ValueError(f"Forbidden pairs let only {moved / problem.mass:.0%} of the mass asked for move. Lower mass.")
    coupling.convergence.warn_if_short(
        "Sinkhorn", "Raise max_iter, epsilon or tol. If forbidden pairs put the marginals out of reach, pass rho."
    )
    return coupling


def require_partners(coupling: EntropicCoupling) -> None:
    """Refuse a plan in which a point that must move has nowhere to go."""
    problem = coupling.problem
    for side, masses, weights, rho in zip(
        ("source", "target"), coupling.log_marginals, (problem.a, problem.b), problem.rho, strict=True
    ):
        stranded = np.count_nonzero((masses == -np.inf) & (weights > 0))
        if stranded and rho == np.inf and problem.mass is None:
            raise ValueError(
                f"Every pair is forbidden to {stranded} {side} points. Give them no weight, or pass rho or mass."
            )


def _warm_start(init: EntropicCoupling | ArrayLike | None, problem: Problem) -> Array | None:
    if init is None:
        return None
    if isinstance(init, Coupling) and not isinstance(init, EntropicCoupling):
        raise TypeError("Only an entropic coupling can be a warm start.")
    g = init.potentials[1] if isinstance(init, EntropicCoupling) else np.asarray(init, float)
    if g.shape != problem.b.shape:
        raise ValueError(f"init must have a potential for each of the {len(problem.b)} targets, not shape {g.shape}.")
    require_finite(g, "init")
    return g
