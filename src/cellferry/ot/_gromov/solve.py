"""The front door to Gromov-Wasserstein transport."""

from dataclasses import replace
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from ..._log import warn
from .._checks import require_choice, require_count, require_positive
from .._costs import Cost, FactoredCost
from .._coupling import Coupling, SparseCoupling
from .._low_rank import check_rank, warn_if_collapsed
from .._low_rank_coupling import LowRankCoupling
from .._sinkhorn import precision_for
from .._solve import TOL, Rho, as_cost, pose
from .._sparse_cost import SparseCost
from .._threads import serial_blas
from .._types import Device, Seed
from .coupling import GromovCoupling
from .descent import Descent, Method, Solver, descend
from .geometry import Geometry, GeometryMetric, as_geometry
from .problem import Divergence, GromovProblem, Regularization
from .search import approach, lend, restricted
from .squared import require_room

EPSILON = 0.02
ALPHA = 0.5
MAX_ITER = 500
_SHARPEST_FOR_FLOAT32 = 1e-3
_SAMPLED_ABOVE = 10_000  # points on each side, past which the start is found on a sample


def solve_gromov(
    x: ArrayLike | Geometry,
    y: ArrayLike | Geometry,
    *,
    features: tuple[ArrayLike, ArrayLike] | None = None,
    cost: ArrayLike | Cost | None = None,
    alpha: float | None = None,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    metric: GeometryMetric = "sqeuclidean",
    rescale: bool = True,
    epsilon: float = EPSILON,
    rho: Rho = None,
    divergence: Divergence = "kl",
    regularization: Regularization = "joint",
    solver: Solver | None = None,
    rank: int | None = None,
    n_partners: int | None = None,
    n_starts: int = 1,
    init: Coupling | ArrayLike | None = None,
    tol: float = TOL,
    max_iter: int = MAX_ITER,
    max_inner_iter: int | None = None,
    rng: Seed = 0,
    device: Device = "cpu",
) -> GromovCoupling:
    """Match two sets of points by the distances within each, and by any features that they share.

    Minimises (1 - α) ⟨C, P⟩ + α Σ (Dx[i, k] - Dy[j, l])² P[i, j] P[k, l] + ε/2 Div(P ⊗ P | a bᵀ ⊗ a bᵀ)
    + ρ₁/2 Div(P 1 ⊗ P 1 | a ⊗ a) + ρ₂/2 Div(Pᵀ 1 ⊗ Pᵀ 1 | b ⊗ b). For a balanced plan the blur is ε KL(P | a bᵀ).

    Parameters
    ----------
    x, y
        Points, in spaces that need not be the same; square matrices with `metric="precomputed"`; or `Geometry` objects.
    features
        Both sets' shared features, as points × features. C is their squared Euclidean distance.
    cost
        In place of `features`, C as in `solve`. With a `SparseCost`, only its pairs carry mass.
    alpha
        The weight of the geometries, from 0 (linear transport) to 1. By default 0.5, or 1 without C.
    a, b
        The points' weights; uniform by default. Scaling both scales the plan and changes nothing else.
    metric
        The distance within a set: "sqeuclidean", "cosine" or "correlation", which are never stored; or "euclidean",
        "geodesic" (on the neighbour graph) or "precomputed".
    rescale
        Divide each geometry by its root mean square and C by its mean, so that units do not matter.
    epsilon, rho
        As in `solve`, relative to the mean cost: the first two terms at the independent plan.
    divergence
        Div, as "kl" or "l2". The latter needs a rho for both sides, and gives a sparse plan.
    regularization
        "independent" blurs each of the two plans of an unbalanced solve by itself, in place of their product.
    solver
        For the linear problems: "sinkhorn" (or the network simplex, at epsilon 0), "mm" (majorise-minimise; needs a
        rho for both sides) or "ibpp" (inexact Bregman proximal point). By default the fastest that applies.
    rank
        Restrict the plan to this rank. With unstored geometries and `features`, time is linear in the points.
    n_partners
        Solve coarse to fine: first on a sample, and then on this many likely partners a point. The plan is sparse.
    n_starts
        How many starts to try: an annealed one, the independent plan, and the rest at random.
    init
        In place of those, a coupling or matrix to start from.
    tol
        The share of the mass that may still move in a step, and the error allowed in the marginals.
    max_iter, max_inner_iter
        The limits on outer steps, and on the iterations of each linear solve. Reaching the first warns.
    rng
        The seed of the random starts and samples.
    device
        "cpu", or "cuda" with the `gpu` extra.
    """
    for name, count in (("n_starts", n_starts), ("max_iter", max_iter)):
        require_count(count, name)
    for name, optional in (("n_partners", n_partners), ("max_inner_iter", max_inner_iter)):
        require_count(1 if optional is None else optional, name)
    require_positive(tol, "tol")
    if features is not None and (cost is not None or len(features) != 2):
        raise TypeError("Pass either features, as a pair of arrays, or cost.")
    first, second = (None, None) if features is None else features
    linear = None if features is None and cost is None else as_cost(first, second, "sqeuclidean", cost)
    with serial_blas():
        geometries = as_geometry(x, metric, "x", device), as_geometry(y, metric, "y", device)
        problem = pose_gromov(
            *geometries, linear, alpha, a, b, rescale=rescale, epsilon=epsilon, rho=rho, device=device
        )
        problem, method = _with_method(
            problem, divergence, regularization, solver, Method(tol, max_iter, max_inner_iter, rank=rank)
        )
        if n_partners is not None and (rank is not None or problem.support is not None):
            raise ValueError("n_partners chooses a sparse support, so it goes with neither rank nor a SparseCost.")
        if divergence == "l2" and n_partners is None and problem.support is None:
            require_room(problem.base.cost.shape)
        if init is None:
            is_large = problem.base.cost.is_dense and min(problem.base.cost.shape) > _SAMPLED_ABOVE
            coarse = n_partners is not None or rank is not None or is_large
            start = approach(problem, method, n_starts, np.random.default_rng(rng), coarse=coarse)
        else:
            start = lend(problem, _as_plan(init, problem))
        if n_partners is not None:
            problem = restricted(problem, start, n_partners)
        return finish(problem, descend(problem, start, method))


def pose_gromov(
    x: Geometry,
    y: Geometry,
    cost: Cost | None = None,
    alpha: float | None = None,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    rescale: bool = True,
    epsilon: float,
    rho: Rho = None,
    device: Device = "cpu",
) -> GromovProblem:
    """Check the arguments of `solve_gromov`, and put the problem in units of its mean cost."""
    shape, alpha = (len(x), len(y)), (1.0 if cost is None else ALPHA) if alpha is None else alpha
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be between 0 and 1, not {alpha}.")
    if cost is None and alpha < 1:
        raise ValueError(f"alpha={alpha} weighs the geometries against shared features, so it needs features or cost.")
    cost = no_cost(shape) if cost is None else cost
    if cost.shape != shape:
        raise ValueError(f"The geometries have {shape} points, but the features or cost have {cost.shape}.")
    base = pose(cost, a, b, epsilon=epsilon, rho=rho, scale=1.0, device=device, stepwise=True)
    p, q = base.a / base.a.sum(), base.b / base.b.sum()
    sizes, mean = [x.size(p), y.size(q)], cost.mean(p, q)
    largest = max(sizes) or 1.0
    x, y = (side.scaled(1 / (size or 1 if rescale else largest)) for side, size in zip((x, y), sizes, strict=True))
    linear, quadratic = ((1 - alpha) / (mean or 1), alpha) if rescale else (1 - alpha, alpha * largest**2)
    squares = sum(size > 0 for size in sizes) if rescale else sum((size / largest) ** 2 for size in sizes)
    distortion = squares - 2 * (p @ x.apply(p)) * (q @ y.apply(q))
    unit = linear * mean + quadratic * distortion * (distortion > 1e-12) or 1.0
    support = cost.matrix if isinstance(cost, SparseCost) else None
    return GromovProblem(
        x, y, replace(base, total=1.0), linear / unit, quadratic / unit, float(unit), base.total, support=support
    )


def no_cost(shape: tuple[int, int]) -> Cost:
    """A cost of zero, which can still forbid pairs."""
    return FactoredCost(np.zeros((shape[0], 1)), np.zeros((shape[1], 1)))


def finish(problem: GromovProblem, descent: Descent) -> GromovCoupling:
    """The end of a descent as a coupling. Warns if it is not to be trusted."""
    plan = problem.stored(descent.plan)
    inner = descent.plan.convergence
    remedy = "Raise max_iter, epsilon or tol."
    if not inner.converged and inner.residual > descent.convergence.tol:
        remedy = (
            "Its last linear solve fell short: raise max_inner_iter or epsilon. "
            "If few pairs are allowed, the marginals may be out of reach: allow more, or pass rho."
        )
    descent.convergence.warn_if_short("The outer Gromov-Wasserstein loop", remedy)
    loss, mass = descent.history[-1], descent.summary.mass
    if isinstance(plan, LowRankCoupling):
        warn_if_collapsed(plan)
    elif not problem.linear_weight and loss.quadratic > 0.99 * problem.unit * mass**2 and min(plan.shape) > 1:
        warn(
            "The plan fits no better than the independent one, so it matches nothing. Lower epsilon, or raise n_starts."
        )
    return GromovCoupling(plan, descent.history, descent.bound, problem.unit, problem.total, descent.convergence)


def _with_method(
    problem: GromovProblem,
    divergence: Divergence,
    regularization: Regularization,
    solver: Solver | None,
    method: Method,
) -> tuple[GromovProblem, Method]:
    require_choice(divergence, get_args(Divergence), "divergence")
    require_choice(regularization, get_args(Regularization), "regularization")
    require_choice(solver, (None, *get_args(Solver)), "solver")
    base = problem.base
    if method.rank is not None:
        check_rank(base, method.rank)
        if solver is not None or divergence != "kl":
            raise ValueError("A low-rank plan has its own solver, for the KL divergence only.")
    if divergence == "l2" and solver not in (None, "mm"):
        raise ValueError(f"The L2 divergence is solved by solver='mm' only, not {solver!r}.")
    if (divergence == "l2" or solver == "mm") and max(base.rho) == np.inf:
        raise ValueError("solver='mm' and divergence='l2' cannot hold a marginal exactly. Pass a rho for both sides.")
    needs_steps = not base.epsilon and not base.is_balanced
    if needs_steps and solver == "sinkhorn":
        raise ValueError("Sinkhorn needs epsilon > 0 where rho is set. Use solver='ibpp' or 'mm'.")
    solver = solver or ("mm" if divergence == "l2" else "ibpp" if needs_steps else "sinkhorn")
    dtype = precision_for(replace(base, epsilon=base.epsilon or _SHARPEST_FOR_FLOAT32), method.tol)
    problem = replace(
        problem, divergence=divergence, regularization=regularization, dtype=dtype, slack=method.tol * base.epsilon
    )
    return problem, replace(method, solver=solver)


def _as_plan(init: Coupling | ArrayLike, problem: GromovProblem) -> Coupling:
    plan = init if isinstance(init, Coupling) else SparseCoupling(init)
    if plan.shape != problem.base.cost.shape or not plan.marginals[0].any():
        raise ValueError(
            f"init must be a plan of shape {problem.base.cost.shape} with some mass, but has shape {plan.shape}."
        )
    return plan
