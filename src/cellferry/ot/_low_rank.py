"""Couplings of low rank (Scetbon et al. 2021), by mirror descent on their factors.

For P = Q diag(1 / g) Rᵀ the blur is epsilon (KL(Q | a gᵀ) + KL(R | b gᵀ)) / 2, which bounds epsilon KL(P | a bᵀ).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from .._log import progress, warn
from .._settings import settings
from ._acceleration import Anderson
from ._checks import require_count, require_positive
from ._costs import Cost, FactoredCost, MatrixCost
from ._coupling import Convergence, safe_inverse
from ._hubs import k_means
from ._low_rank_coupling import LowRankCoupling
from ._problem import Problem
from ._sinkhorn import sinkhorn
from ._threads import serial_blas
from ._types import Array

_SAMPLE = 512
_SCALINGS = 200
_COLLAPSED_BELOW = 0.05
type Sides = tuple[Array, Array]


class _State(NamedTuple):
    factors: Sides
    gradients: Sides
    """Each point's mean cost to each hub's points on the other side."""
    cost: float
    objective: float


def solve_low_rank(problem: Problem, rank: int, tol: float, max_iter: int) -> LowRankCoupling:
    """Solve a posed problem, and warn if the solver falls short or the plan has collapsed."""
    check_rank(problem, rank)
    require_count(max_iter, "max_iter")
    require_positive(tol, "tol")
    plan, total = low_rank(problem, rank, tol, max_iter), problem.total
    plan.convergence.warn_if_short("The low-rank descent", "Raise max_iter, epsilon or tol.")
    warn_if_collapsed(plan)
    return LowRankCoupling(plan.q * total, plan.r * total, plan.cost * total, plan.convergence)


def check_rank(problem: Problem, rank: int) -> None:
    """Refuse what a low-rank plan cannot do."""
    require_count(rank, "rank")
    if problem.mass is not None or problem.cost.bans or not problem.cost.is_dense:
        raise ValueError("A low-rank plan puts mass on every pair, so rank goes with neither mass nor forbidden pairs.")
    settings.require_memory(48.0 * rank * sum(problem.cost.shape), f"A plan of rank {rank}", "Lower rank")


def low_rank(
    problem: Problem, rank: int, tol: float, max_iter: int, start: LowRankCoupling | None = None
) -> LowRankCoupling:
    """Descend until a step moves at most `tol` of the mass. The plan is not scaled by `problem.total`."""
    with serial_blas():
        state = _evaluate(problem, _first_factors(problem, rank) if start is None else (start.q, start.r))
        # Only differences between hubs steer a point, and they may be far smaller than the cost.
        contrast = max(_contrast(state), 1e-6 * problem.scale)
        inertia, duals, trace, settled = contrast, np.zeros((2, state.factors[0].shape[1])), [], False
        for _ in progress(range(max_iter), "Low rank"):
            factors, proposed, error = _step(problem, state, inertia, duals, tol)
            trial = _evaluate(problem, factors)
            moved = sum(np.abs(new - old).sum() for new, old in zip(factors, state.factors, strict=True))
            # A cautious step is short even far from the optimum.
            trace.append(max(moved / (2 * factors[0].sum()) * max(inertia / (0.3 * contrast), 1), error))
            if trial.objective <= state.objective + 0.1 * tol * contrast or not settled:
                state, duals, inertia = trial, proposed, max(0.7 * inertia, 0.1 * contrast)
                settled = error <= tol  # until the factors agree on the hubs' weights, objectives do not compare
                if trace[-1] <= tol:
                    break
            else:
                inertia *= 3
    report = Convergence(trace[-1] <= tol, len(trace), trace[-1], tol, tuple(trace))
    return LowRankCoupling(*state.factors, state.cost, report)


def sharpness(plan: LowRankCoupling, a: Array, b: Array) -> float:
    """What stands in for Σ P log(P / a bᵀ)."""
    shares = plan.weights / (plan.weights.sum() or 1)
    sides = ((plan.q, a * b.sum()), (plan.r, b * a.sum()))
    return (
        sum(
            float(xlogy(f, f).sum() - xlogy(f.sum(1), w + 1e-300).sum() - xlogy(f.sum(0), shares).sum())
            for f, w in sides
        )
        / 2
    )


def warn_if_collapsed(plan: LowRankCoupling) -> None:
    """A plan that has lost all structure still meets its marginals, and would pass for an answer."""
    grams = [(f.T * safe_inverse(f.sum(1))) @ f * safe_inverse(plan.weights) for f in (plan.q, plan.r)]
    dependence = np.trace(grams[0] @ grams[1]) - 1  # χ² over the mass: a plan of k separate blocks has k - 1
    if dependence < _COLLAPSED_BELOW and min(plan.shape) > 1:
        warn(
            f"The low-rank plan has collapsed toward independence (dependence {max(dependence, 0):.2g}): every source "
            "has nearly the same targets. Lower epsilon, or raise rank."
        )


def _times(cost: Cost, q: Array, r: Array) -> Sides:
    """C @ r and C.T @ q."""
    if isinstance(cost, FactoredCost) and not cost.root:
        return (
            np.outer(cost.rows, r.sum(0)) + (cost.columns @ r) - cost.left @ (cost.unit * (cost.right.T @ r)),
            np.outer(cost.columns, q.sum(0)) + (cost.rows @ q) - cost.right @ (cost.unit * (cost.left.T @ q)),
        )
    forward, backward = np.empty(q.shape), np.zeros(r.shape)
    for rows in cost.row_blocks():
        if (values := cost.block(rows)).max() == np.inf:
            raise ValueError("A low-rank plan puts mass on every pair, so the cost must be finite.")
        forward[rows] = values @ r
        backward += values.T @ q[rows]
    return forward, backward


def _evaluate(problem: Problem, factors: Sides) -> _State:
    (q, r), weights = factors, (problem.a, problem.b)
    gradients = _times(problem.cost, q * safe_inverse(q.sum(0)), r * safe_inverse(r.sum(0)))
    cost = objective = float(np.einsum("ik,ik", q, gradients[0]))
    if problem.epsilon:
        objective += problem.epsilon * (sharpness(LowRankCoupling(q, r, cost, Convergence()), *weights) - q.sum())
    for factor, wanted, rho in zip(factors, weights, problem.rho, strict=True):
        if rho < np.inf:
            masses = factor.sum(1)
            objective += rho * (xlogy(masses, masses / (wanted + 1e-300)) - masses).sum()
    return _State(factors, gradients, cost, objective)


def _contrast(state: _State) -> float:
    """How much dearer a point's average hub is than its own."""
    q, gradient = state.factors[0], state.gradients[0]
    return float(q.sum(1) @ gradient @ q.sum(0) / q.sum() - state.cost) / q.sum()


def _step(problem: Problem, state: _State, inertia: float, duals: Array, tol: float) -> tuple[Sides, Array, float]:
    """One mirror step: the factors, the hubs' dual prices, and the error left in the hubs' weights."""
    blur, weights = problem.epsilon / 2, (problem.a, problem.b)
    temperature, hubs = inertia + blur, np.sqrt(state.factors[0].sum(0) * state.factors[1].sum(0)) + 1e-300
    hub_costs = np.einsum("ik,ik->k", state.factors[0], state.gradients[0]) / hubs
    # The hubs' weights also divide the plan, which returns half of each hub's cost to either side.
    offsets = blur * np.log(hubs / hubs.sum()) + hub_costs / 2
    kernels, log_targets, dampings = [], [], [1 / (1 + temperature / rho) for rho in problem.rho]
    for side, (factor, gradient) in enumerate(zip(state.factors, state.gradients, strict=True)):
        logs = np.log(factor + 1e-300)
        logs *= inertia
        logs += offsets + duals[side]
        logs -= gradient
        peaks = logs.max(1)
        logs -= peaks[:, None]
        kernels.append(np.exp(np.maximum(logs / temperature, -200, out=logs), out=logs))
        log_weights = problem.log_weights[side]
        peaks = (peaks + blur * (log_weights + np.log(weights[1 - side].sum()))) / temperature
        log_targets.append(dampings[side] * log_weights + (1 - dampings[side]) * peaks)
    prior = np.log(hubs) - duals.sum(0) / temperature
    log_v, anderson, last = np.zeros(duals.shape), Anderson(np.tile(np.sqrt(hubs), 2), memory=8), np.inf
    for _ in range(_SCALINGS):
        v = np.exp(log_v)
        u = [np.exp(t) / (k @ own) ** d for t, k, own, d in zip(log_targets, kernels, v, dampings, strict=True)]
        received = np.log(np.stack([own @ k for own, k in zip(u, kernels, strict=True)]) + 1e-300)
        masses, agreed = np.exp(received + log_v), (prior + received.sum(0)) / 3
        error = float(np.abs(masses - np.exp(agreed)).sum() / masses.sum())
        if error <= tol / 10:
            break
        if error > last:
            anderson.forget()
        plain, last = (agreed - received).ravel(), error
        bold = np.clip(anderson.propose(plain, plain - log_v.ravel()) - plain, -2, 2)
        log_v = np.clip(plain + bold, -100, 100).reshape(duals.shape)
    q, r = (k * own[:, None] * scaling for k, own, scaling in zip(kernels, u, v, strict=True))
    return (q, r), duals + temperature * np.log(v), error


def _first_factors(problem: Problem, rank: int) -> Sides:
    """Hubs from an entropic plan between samples: clusters of its rows, and where each cluster goes.

    The draw is fixed, like that of Sinkhorn's first guess.
    """
    rng, (n, m) = np.random.default_rng(0), problem.cost.shape
    size = max(_SAMPLE, 4 * rank)
    rows, columns = (rng.permutation(np.flatnonzero(w))[:size] for w in (problem.a, problem.b))
    a, b = (w[kept] * w.sum() / w[kept].sum() for w, kept in ((problem.a, rows), (problem.b, columns)))
    cost = problem.cost.take(rows, columns)
    profiles = _times(cost, np.zeros((len(rows), len(columns))), np.eye(len(columns)))[0]
    profiles -= profiles.mean(0)
    profiles -= profiles.mean(1, keepdims=True)
    spread = profiles.std() or problem.scale
    profiles /= spread * np.sqrt(len(columns))
    centres = k_means(profiles, rank, rng, rounds=10)
    members = np.eye(len(centres))[((centres**2).sum(1) - 2 * profiles @ centres.T).argmin(1)]
    members = members[:, members.any(0)]
    plan = sinkhorn(replace(problem, cost=cost, a=a, b=b, epsilon=0.05 * spread, total=1.0), 0.01, 200)
    q, r = np.zeros((n, members.shape[1])), np.zeros((m, members.shape[1]))
    sent = plan.marginals[0] + 1e-6 * a
    q[rows], r[columns] = members * sent[:, None], plan.push(members) + 1e-6 * np.outer(b, a @ members)
    # Every point then joins the hubs by its costs to the sample alone.
    shares, joined = q.sum(0) / q.sum(), []
    balanced = replace(problem, b=shares, epsilon=0.1 * spread, rho=(np.inf, np.inf), total=1.0)
    for costs, weights in zip(_evaluate(problem, (q, r)).gradients, (problem.a, problem.b), strict=True):
        weights = weights / weights.sum()
        side = sinkhorn(replace(balanced, cost=MatrixCost(costs), a=weights), 0.01, 100)
        joined.append(0.99 * side.to_dense() + 0.01 * np.outer(weights, shares))
    return joined[0], joined[1]
