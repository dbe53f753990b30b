"""From the plan between samples to one between all cells and spots, on each one's likeliest partners."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from scipy import sparse

from ...ot import SparseCost, SparseCoupling
from ...ot._costs import FactoredCost
from ...ot._coupling import from_rows, safe_inverse
from ...ot._gromov.coupling import Lifted
from ...ot._gromov.search import lend
from ...ot._problem import Problem
from ...ot._rough_search import rough_neighbors
from ...ot._sinkhorn import sinkhorn
from ...ot._sparse_cost import SparseKernel, with_data
from ...ot._types import Array, Device
from .presence import Kinds, across_batches, presence
from .section import Fit, Section

_TOL, _MAX_ITER = 1e-3, 2000
_LEAST_WEIGHT = 1e-4
_SCARCEST, _BY_CHANCE = 0.01, 2  # abundances
_PARTNERS_PER_CARE = 24


class SectionPlan(NamedTuple):
    """A plan of mass 1, and for each cell and spot, from 0 to 1, whether the other side has its like."""

    coupling: SparseCoupling
    cells_matched: Array
    spots_matched: Array


def extend(section: Section, fit: Fit, sampled: tuple[Array, Array], kinds: Kinds, k: int) -> SectionPlan:
    """Solve on the `k` likeliest partners of every cell and spot, with the geometries' term as the samples left it."""
    problem = section.pose(fit.comparison, fit.epsilon)
    n, m = problem.base.cost.shape
    linear = problem.around(lend(problem, Lifted(fit.plan, *sampled, (n, m))).summary, penalized=False)[0]
    support, g = _likeliest(linear, fit, sampled, k)
    pairs = np.repeat(np.arange(n, dtype=np.int32), np.diff(support.indptr)), support.indices
    matched, weights = (np.ones(n), np.ones(m)), linear.a
    if problem.linear_weight and fit.misfit > 0:
        costs = with_data(support, problem.base.cost.entries(*pairs) / fit.misfit)
        spots = Kinds.of(fit.comparison.points(section.cells.values[:1], section.spots.values)[1], section.device)
        present, abundance = presence(costs, kinds, linear.b)
        matched = across_batches(present, costs, kinds, section.device), presence(costs.T.tocsr(), spots, linear.a)[0]
        del costs
        if linear.rho[0] < np.inf:  # a kind sends what the tissue holds of it, and not its share of the cells
            held = np.maximum(abundance, _SCARCEST) / np.clip(abundance, 1, _BY_CHANCE)
            weights = weights * np.maximum(present**2 * held, _LEAST_WEIGHT)
    cost = SparseCost(with_data(support, linear.cost.entries(*pairs)))
    plan = sinkhorn(replace(linear, cost=cost, a=weights / weights.sum()), _TOL, _MAX_ITER, g)
    # In logarithms, so that a cell which sends almost nothing still says where it would go.
    matrix = SparseKernel(cost.matrix, linear.epsilon).sparse_shares(plan.log_v)[0]
    sent = np.exp(np.maximum(plan.log_marginals[0] - plan.log_marginals[0].max(), -100))
    matrix.data *= np.repeat(sent / sent.sum(), np.diff(matrix.indptr))
    np.maximum(matrix.data, 1e-200, out=matrix.data)
    return SectionPlan(SparseCoupling(matrix, convergence=plan.convergence), *matched)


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
        found = _cheapest(cast(FactoredCost, cost), epsilon * logs, min(k, len(logs)), linear.device)
        lists.append(from_rows(found, np.ones(found.shape, bool), len(logs)))
    support = (lists[0] + lists[1].T).tocsr()
    support.sort_indices()
    return support, epsilon * potentials[1]


def _cheapest(cost: FactoredCost, rewards: Array, k: int, device: Device) -> Array:
    """Most of each row's `k` cheapest columns after `rewards`, as nearest neighbours in one more dimension."""
    centre = cost.left.mean(0)
    left, right = cost.left - centre, cost.right - cost.right.mean(0)
    balance = np.sqrt(right.std(0) * safe_inverse(left.std(0)))
    left, right = left * balance, right * safe_inverse(balance)
    heights = 2 * ((cost.columns - rewards) / cost.unit - cost.right @ centre) - np.einsum("jd,jd->j", right, right)
    x = np.column_stack([left, np.zeros(len(left))]).astype(np.float32)
    y = np.column_stack([right, np.sqrt(heights - heights.min())]).astype(np.float32)
    return rough_neighbors(x, y, k, (), device, max(k / _PARTNERS_PER_CARE, 1))
