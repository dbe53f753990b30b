"""Exact transport by POT's network simplex, run on a growing set of pairs so that memory stays linear."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ._coupling import Convergence, SparseCoupling
from ._problem import Problem
from ._sinkhorn import sinkhorn
from ._threads import serial_blas
from ._types import Array

_ALL_PAIRS_UP_TO = 2**17
_FIRST_PARTNERS, _NEW_PARTNERS = 12, 4
_SLACK = 1e-9  # of the plan's typical cost, which a few huge costs cannot inflate


def network_simplex(problem: Problem, max_iter: int) -> SparseCoupling:
    """The exact plan. A small problem is solved on all its pairs at once."""
    cost, (n, m) = problem.cost, problem.cost.shape
    a, b = problem.a, problem.b
    if problem.mass is not None:  # what stays behind goes to a spare column, and comes from a spare row
        a, b = np.append(a, b.sum() - problem.mass), np.append(b, a.sum() - problem.mass)
    with serial_blas():
        plan, _, optimal = (_on_all_pairs if n * m <= _ALL_PAIRS_UP_TO else _on_growing_pairs)(problem, a, b, max_iter)
    used = plan.data > 1e-14
    rows, columns, masses = plan.row[used], plan.col[used], plan.data[used]
    missed = (
        np.abs(np.bincount(rows, masses, len(a)) - a).sum() + np.abs(np.bincount(columns, masses, len(b)) - b).sum()
    )
    costs = _costs(problem, rows, columns)
    if optimal and (stuck := masses[costs == np.inf].sum()) > 1e-9:
        raise ValueError(
            f"No plan meets the marginals: {stuck:.1%} of the mass could only use forbidden pairs. "
            "Move only part of it with mass=, or change the weights."
        )
    kept = (rows < n) & (columns < m) & (costs < np.inf)
    masses = masses[kept] * problem.total
    matrix = sparse.coo_matrix((masses, (rows[kept], columns[kept])), cost.shape)
    return SparseCoupling(
        matrix, float(masses @ costs[kept]), Convergence(optimal, 0 if optimal else max_iter, float(missed))
    )


class _Solution(NamedTuple):
    plan: sparse.coo_matrix
    duals: tuple[Array, Array]
    optimal: bool


def _on_all_pairs(problem: Problem, a: Array, b: Array, max_iter: int) -> _Solution:
    costs = problem.cost.to_dense()
    if problem.mass is not None:
        costs = np.pad(costs, (0, 1))
        costs[-1, -1] = np.inf
    return _simplex(a, b, _prices(problem, costs), None, max_iter)


def _on_growing_pairs(problem: Problem, a: Array, b: Array, max_iter: int) -> _Solution:
    """Solve on likely pairs, add those that the duals show to be cheaper, and repeat until there are none."""
    pairs, duals = _likely_pairs(problem, a, b), None
    while True:
        i, j = np.divmod(pairs, len(b))
        prices = sparse.coo_matrix((_prices(problem, _costs(problem, i, j)), (i, j)), (len(a), len(b)))
        solution = _simplex(a, b, prices, duals, max_iter)
        if not solution.optimal:
            return solution
        used = np.abs(_costs(problem, solution.plan.row, solution.plan.col)) / problem.scale
        slack = _SLACK * (np.median(used[used > 0]) if used.any() else 1)
        grown, duals = _distinct(pairs, _cheaper_pairs(problem, *solution.duals, min(slack, _SLACK))), solution.duals
        if len(grown) == len(pairs):
            return solution
        pairs = grown


def _simplex(a: Array, b: Array, prices: Any, duals: Any, max_iter: int) -> _Solution:
    """The simplex rounds relative to the dearest pair. If the plan is far cheaper, cap the prices and solve again."""
    solution, values = _pivot(a, b, prices, duals, max_iter), prices.data if sparse.issparse(prices) else prices
    if not solution.optimal or not 0 < (cap := 1e3 * _dearest(prices, solution)) < 1e-3 * values.max():
        return solution
    capped = np.minimum(values / cap, 1)
    capped = sparse.coo_matrix((capped, (prices.row, prices.col)), prices.shape) if sparse.issparse(prices) else capped
    plan, (u, v), optimal = finer = _pivot(a, b, capped, None, max_iter)
    return _Solution(plan, (u * cap, v * cap), optimal) if optimal and _dearest(capped, finer) < 1 else solution


def _dearest(prices: Any, solution: _Solution) -> float:
    plan, lookup = solution.plan, prices.tocsr() if sparse.issparse(prices) else prices
    return float(np.abs(lookup[plan.row[plan.data > 1e-14], plan.col[plan.data > 1e-14]]).max())


def _pivot(a: Array, b: Array, prices: Any, duals: Any, max_iter: int) -> _Solution:
    from ot.lp import emd  # imports torch and jax wherever they are installed

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the caller reports the outcome
        plan, log = emd(a, b, prices, numItermax=max_iter, log=True, potentials_init=duals)
    return _Solution(sparse.coo_matrix(plan), (log["u"], log["v"]), log["result_code"] == 1)


def _costs(problem: Problem, i: Array, j: Array) -> Array:
    """The costs of pairs that may include the spare row and column."""
    n, m = problem.cost.shape
    real, costs = (i < n) & (j < m), np.where((i == n) & (j == m), np.inf, 0.0)
    costs[real] = problem.cost.entries(i[real], j[real])
    return costs


def _prices(problem: Problem, costs: Array) -> Array:
    """Costs as the simplex needs them: finite and, since its tolerances are absolute, of order 1."""
    costs /= problem.scale
    if (forbidden := costs == np.inf).any():  # dearer than rerouting along allowed pairs
        costs[forbidden] = 2 * (np.abs(costs[~forbidden]).max(initial=0) + 1) * min(*problem.cost.shape, 1000) + 1
    return costs


def _distinct(*keys: Array) -> Array:
    ordered = np.sort(np.concatenate(keys))
    return ordered[np.diff(ordered, prepend=-1) > 0]


def _likely_pairs(problem: Problem, a: Array, b: Array) -> Array:
    """The heavy pairs of a sharp entropic plan, and enough others to make the problem feasible."""
    (n, m), width = problem.cost.shape, len(b)
    sketch = sinkhorn(replace(problem, epsilon=0.003 * problem.scale), tol=0.02, max_iter=40)
    forward, backward = (plan.to_sparse(_FIRST_PARTNERS).tocoo() for plan in (sketch, sketch.T))
    # Filling the columns in turn from the rows in turn; a spare column goes first, to avoid the spare row.
    turn = np.roll(np.arange(width), width - m)
    row_ends, column_ends = np.cumsum(a)[:-1], np.cumsum(b[turn])[:-1]
    is_row = np.argsort(np.concatenate([row_ends, column_ends]), kind="stable") < len(row_ends)
    staircase = np.cumsum(np.append(False, is_row)), turn[np.cumsum(np.append(False, ~is_row))]
    listed = [(forward.row, forward.col), (backward.col, backward.row), staircase]
    if problem.mass is not None:
        listed += [(np.arange(n), m), (n, np.arange(m))]
    return _distinct(*(np.asarray(i, np.int64) * width + j for i, j in listed))


def _cheaper_pairs(problem: Problem, u: Array, v: Array, slack: float) -> Array:
    """For each row and each column, the pairs of most negative reduced cost."""
    (n, m), found = problem.cost.shape, []
    for cost, own, other, strides in (
        (problem.cost, u[:n], v[:m], (len(v), 1)),
        (problem.cost.T, v[:m], u[:n], (1, len(v))),
    ):
        partners, logs = cost.kernel(problem.scale, np.float64, problem.device).strongest(other, _NEW_PARTNERS)
        points, ranks = np.nonzero(logs + own[:, None] > slack)
        found.append(points * strides[0] + partners[points, ranks].astype(np.int64) * strides[1])
        if not len(points):
            break
    return np.concatenate(found)
