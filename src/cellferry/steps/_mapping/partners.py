"""From the plan between samples to one between all cells and spots, on each one's likeliest partners."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...ot import SparseCost, SparseCoupling
from ...ot._coupling import from_rows, safe_inverse
from ...ot._gromov.coupling import Lifted
from ...ot._gromov.search import lend
from ...ot._problem import Problem
from ...ot._sinkhorn import sinkhorn
from ...ot._sparse_cost import with_data
from ...ot._types import Array, Device
from .._batches import standardized
from .._neighborhoods import neighbors_of, ramp
from .section import Fit, Section

_TOL, _MAX_ITER = 1e-3, 2000
_NOISE_PER_MISFIT = 0.135
_EM_STEPS = 6
_SCARCE = 0.0, 0.3  # a kind's share of the other side, over its share of its own
_FITTING = 0.85, 1.05  # the cost to the best partner, over what that partner's matches usually cost
_REMOTE = 2.0, 4.0  # the same cost, over the plan's mean
_LEAST_WEIGHT = 1e-4


class SectionPlan(NamedTuple):
    """A plan of mass 1, and for each cell and spot, from 0 to 1, whether the other side has its like."""

    coupling: SparseCoupling
    cells_matched: Array
    spots_matched: Array


def extend(section: Section, fit: Fit, sampled: tuple[Array, Array], pooling: sparse.csr_matrix, k: int) -> SectionPlan:
    """Solve on the `k` likeliest partners of every cell and spot, with the geometries' term as the samples left it."""
    problem = section.pose(fit.comparison, fit.epsilon)
    n, m = problem.base.cost.shape
    linear = problem.around(lend(problem, Lifted(fit.plan, *sampled, (n, m))).summary, penalized=False)[0]
    support, g = _likeliest(linear, fit, sampled, k)
    pairs = np.repeat(np.arange(n, dtype=np.int32), np.diff(support.indptr)), support.indices
    matched = np.ones(n), np.ones(m)
    if problem.linear_weight and (misfit := _misfit(section, fit, sampled)) > 0:
        costs = with_data(support, problem.base.cost.entries(*pairs) / misfit)
        spots = fit.comparison.points(section.cells.values[:1], section.spots.values)[1]
        matched = (
            _presence(costs, pooling, linear.b),
            _presence(costs.T.tocsr(), pooling_of(spots, section.device), linear.a),
        )
        del costs
    weights = linear.a if linear.rho[0] == np.inf else linear.a * np.maximum(matched[0] ** 2, _LEAST_WEIGHT)
    cost = SparseCost(with_data(support, linear.cost.entries(*pairs)))
    plan = sinkhorn(replace(linear, cost=cost, a=weights / weights.sum()), _TOL, _MAX_ITER, g)
    # In logarithms, so that a cell which sends almost nothing still says where it would go.
    matrix = plan.kernel.sparse_shares(plan.log_v)[0]  # type: ignore[attr-defined]
    sent = np.exp(np.maximum(plan.log_marginals[0] - plan.log_marginals[0].max(), -100))
    matrix.data *= np.repeat(sent / sent.sum(), np.diff(matrix.indptr))
    np.maximum(matrix.data, 1e-200, out=matrix.data)
    return SectionPlan(SparseCoupling(matrix, convergence=plan.convergence), *matched)


def pooling_of(points: Array, device: Device) -> sparse.csr_matrix:
    """Takes the mean over each point and its neighbours."""
    near = np.column_stack([np.arange(len(points)), neighbors_of(standardized([points])[0], device)])
    return from_rows(near, np.broadcast_to(1 / np.count_nonzero(near >= 0, axis=1)[:, None], near.shape), len(points))


def _likeliest(linear: Problem, fit: Fit, sampled: tuple[Array, Array], k: int) -> tuple[sparse.csr_matrix, Array]:
    """The pairs that are heaviest in their row or their column, and the spots' potential."""
    epsilon, sides, potentials = linear.epsilon, (linear.cost, linear.cost.T), []
    for side in (0, 1):
        # A point's potential is its best answer to the other side's sample.
        kernel = sides[side].take(columns=sampled[1 - side]).kernel(epsilon, device=linear.device)
        logs = fit.plan.problem.log_weights[1 - side] + fit.plan.potentials[1 - side] / epsilon
        potentials.append(-linear.damping[side] * kernel.log_sums(logs, sides[side].shape[0]))
    lists = []
    for side, cost in enumerate(sides):
        logs = linear.log_weights[1 - side] + potentials[1 - side]
        found = cost.kernel(epsilon, device=linear.device).strongest(logs, min(k, len(logs)))[0]
        lists.append(from_rows(found, np.ones(found.shape, bool), len(logs)))
    support = (lists[0] + lists[1].T).tocsr()
    support.sort_indices()
    return support, epsilon * potentials[1]


def _misfit(section: Section, fit: Fit, sampled: tuple[Array, Array]) -> float:
    """The scale of the genes' cost between a cell and a spot of the same kind."""
    problem = section.take(*sampled).pose(fit.comparison, fit.epsilon)
    summary = problem.summarize(fit.plan)
    return _NOISE_PER_MISFIT * summary.linear / summary.mass


def _presence(costs: sparse.csr_matrix, pooling: sparse.csr_matrix, weights: Array) -> Array:
    """From 0 to 1, whether the columns hold each row's kind: if they need it to be explained, or it fits some well.

    For the first, they are taken for a mixture of the rows, whose weights are fitted by EM and shared among neighbours.
    The second keeps a kind that is merely scarce.
    """
    likeness, abundance = with_data(costs, np.exp(-np.minimum(costs.data, 500))), np.ones(costs.shape[0])
    for _ in range(_EM_STEPS):
        needed = abundance * (likeness @ (weights * safe_inverse(likeness.T @ abundance)))
        abundance = pooling @ (pooling @ needed) * len(needed)
    partners, ones = with_data(costs, np.sqrt(likeness.data)), np.ones(len(abundance))
    usual = (with_data(costs, partners.data * costs.data).T @ ones) / (partners.T @ ones)
    closest = np.minimum.reduceat(costs.data / (usual + 1e-9)[costs.indices], costs.indptr[:-1])
    present = np.maximum(ramp(abundance, *_SCARCE), 1 - ramp(pooling @ (pooling @ np.minimum(closest, 3)), *_FITTING))
    # Where each side has a kind of its own, the one is needed to explain the other, however badly.
    cheapest = _NOISE_PER_MISFIT * np.minimum.reduceat(costs.data, costs.indptr[:-1])
    return np.minimum(present, 1 - ramp(pooling @ np.minimum(cheapest, 2 * _REMOTE[1]), *_REMOTE))
