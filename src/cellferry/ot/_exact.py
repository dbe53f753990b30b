"""Exact transport by the network simplex, run on a growing set of pairs so that memory stays linear."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from ._coupling import Convergence, SparseCoupling
from ._problem import Problem
from ._simplex import DENSE_SIDE, improve, improve_on_arcs, plant, plant_on_arcs
from ._sinkhorn import sinkhorn
from ._threads import blocks, for_numba, serial_blas
from ._types import Array

_ALL_PAIRS_UP_TO = 2**20
_FIRST_PARTNERS, _NEW_PARTNERS = 12, 4
_NO_MASS = 1e-14
_SLACK = 1e-9  # of the plan's typical cost, which a few huge costs cannot inflate


def network_simplex(problem: Problem, max_iter: int) -> SparseCoupling:
    """The exact plan. A small problem is solved on all its pairs at once."""
    cost, (n, m) = problem.cost, problem.cost.shape
    a, b = problem.a, problem.b
    if problem.mass is not None:  # what stays behind goes to a spare column, and comes from a spare row
        a, b = np.append(a, b.sum() - problem.mass), np.append(b, a.sum() - problem.mass)
    a, b = np.maximum(a, 1e-100), np.maximum(b, 1e-100)  # the tree needs positive weights
    solver = _on_all_pairs if n * m <= _ALL_PAIRS_UP_TO and max(n, m) <= DENSE_SIDE else _on_growing_pairs
    # A modest fine on forbidden pairs rounds best and nearly always does. Only a sure one proves that there is no plan.
    for sure in (False, True):
        basis, optimal = solver(problem, a, b, max_iter, _sure_fine(problem) if sure else 0.0)
        used = basis.flow > _NO_MASS
        order = np.argsort(pairs := basis.pairs()[used])
        (rows, columns), masses = np.divmod(pairs[order], len(b)), basis.flow[used][order]
        costs = _costs(problem, rows, columns)
        if not optimal or (stuck := masses[costs == np.inf].sum()) <= 1e-9:
            break
    else:
        raise ValueError(
            f"No plan meets the marginals: {100 * stuck:.3g}% of the mass could only use forbidden pairs. "
            "Move only part of it with mass=, or change the weights."
        )
    missed = (
        np.abs(np.bincount(rows, masses, len(a)) - a).sum() + np.abs(np.bincount(columns, masses, len(b)) - b).sum()
    )
    kept = (rows < n) & (columns < m) & (costs < np.inf)
    masses = masses[kept] * problem.total
    matrix = sparse.csr_matrix((masses, columns[kept], np.searchsorted(rows[kept], np.arange(n + 1))), cost.shape)
    return SparseCoupling(
        matrix, float(masses @ costs[kept]), Convergence(optimal, 0 if optimal else max_iter, float(missed))
    )


class _Basis(NamedTuple):
    """A tree of pairs, as `_tree` describes it."""

    n: int
    parent: Array
    flow: Array
    potential: Array

    @classmethod
    def empty(cls, n: int, m: int) -> Self:
        return cls(n, np.empty(n + m, np.uint32), np.empty(n + m), np.empty(n + m))

    def copy(self) -> Self:
        return type(self)(self.n, self.parent.copy(), self.flow.copy(), self.potential.copy())

    def pairs(self) -> Array:
        """Each node's pair with its parent, as row * width + column. The root's has no flow and no meaning."""
        nodes = np.arange(len(self.parent))
        rows, columns = np.minimum(nodes, self.parent), np.maximum(nodes, self.parent) - self.n
        return rows % self.n * (len(nodes) - self.n) + columns


def _on_all_pairs(problem: Problem, a: Array, b: Array, max_iter: int, fine: float) -> tuple[_Basis, bool]:
    costs = problem.cost.to_dense()
    if problem.mass is not None:
        costs = np.pad(costs, (0, 1))
        costs[-1, -1] = np.inf
    prices, basis = for_numba(_prices(problem, costs, fine), float), _Basis.empty(len(a), len(b))
    plant(prices, np.concatenate([a, b]), *basis[1:])
    return _simplex(basis, prices, None, max_iter)


@serial_blas()
def _on_growing_pairs(problem: Problem, a: Array, b: Array, max_iter: int, fine: float) -> tuple[_Basis, bool]:
    """Solve on likely pairs, add those that the duals show to be cheaper, and repeat until there are none."""
    n, pairs, basis = len(a), _likely_pairs(problem, len(b)), _Basis.empty(len(a), len(b))
    plant_on_arcs(n, *_nodes(pairs, n, len(b)), np.concatenate([a, b]), basis.parent, basis.flow)
    pairs = _distinct(pairs, basis.pairs())
    while True:
        prices = _prices(problem, _costs(problem, *np.divmod(pairs, len(b))), fine)
        basis, optimal = _simplex(basis, prices, pairs, max_iter)
        if not optimal:
            return basis, False
        used = np.abs(_costs(problem, *np.divmod(basis.pairs()[basis.flow > _NO_MASS], len(b)))) / problem.scale
        slack = _SLACK * min(np.median(used[used > 0]) if used.any() else 1, 1)
        grown = _distinct(pairs, _cheaper_pairs(problem, basis.potential[:n], -basis.potential[n:], slack))
        if len(grown) == len(pairs):
            return basis, True
        pairs = grown


def _simplex(basis: _Basis, prices: Array, pairs: Array | None, max_iter: int) -> tuple[_Basis, bool]:
    """The best tree under a matrix of prices, or under those of some sorted pairs, and whether it was reached.

    The simplex rounds relative to the dearest pair. If the plan is far cheaper, cap the prices and go on.
    """

    def own(tree: _Basis, values: Array) -> Array:
        return values.ravel()[tree.pairs() if pairs is None else np.searchsorted(pairs, tree.pairs())]

    def dearest(tree: _Basis) -> float:
        return float(np.abs(own(tree, prices)[tree.flow > _NO_MASS]).max())

    def solved(tree: _Basis, values: Array) -> bool:
        n, parent, flow, potential = tree
        if pairs is None:
            return improve(values, parent, flow, potential, int(max_iter))
        mixed = np.random.default_rng(0).permutation(len(pairs))  # so that a block of arcs spans many rows
        arcs = (*_nodes(pairs[mixed], n, len(parent) - n), values[mixed])
        return improve_on_arcs(n, arcs, parent, flow, own(tree, values), potential, int(max_iter))

    optimal = solved(basis, prices)
    if optimal and 0 < (cap := 1e3 * dearest(basis)) < 1e-3 * prices.max():
        finer = basis.copy()
        if solved(finer, np.minimum(prices, cap)) and dearest(finer) < cap:
            return finer, True
    return basis, optimal


def _nodes(pairs: Array, n: int, width: int) -> tuple[Array, Array]:
    return (pairs // width).astype(np.uint32), (pairs % width + n).astype(np.uint32)


def _costs(problem: Problem, i: Array, j: Array) -> Array:
    """The costs of pairs that may include the spare row and column."""
    n, m = problem.cost.shape
    real, costs = (i < n) & (j < m), np.where((i == n) & (j == m), np.inf, 0.0)
    costs[real] = problem.cost.entries(i[real], j[real])
    return costs


def _prices(problem: Problem, costs: Array, fine: float) -> Array:
    """Costs as the simplex needs them: of order 1, and finite. Without a `fine` on forbidden pairs, one is guessed."""
    costs /= problem.scale
    if (forbidden := costs == np.inf).any():
        costs[forbidden] = fine or _detour(_largest(costs), min(*problem.cost.shape, 1000))
    return costs


def _sure_fine(problem: Problem) -> float:
    """Dearer than any way round along allowed pairs."""
    n, m = problem.cost.shape
    largest = max(_largest(problem.cost.take(rows).to_dense()) for rows in blocks(n, 2**20 // m))
    return _detour(largest / problem.scale, min(n, m) + 1)


def _detour(largest: float, length: int) -> float:
    return 2 * (largest + 1) * length + 1


def _largest(costs: Array) -> float:
    return float(np.abs(costs[costs < np.inf]).max(initial=0))


def _distinct(*keys: Array) -> Array:
    ordered = np.sort(np.concatenate(keys))
    return ordered[np.diff(ordered, prepend=-1) > 0]


def _likely_pairs(problem: Problem, width: int) -> Array:
    """The heavy pairs of a sharp entropic plan, heaviest first, and then those of the spare row and column."""
    n, m = problem.cost.shape
    sketch = sinkhorn(replace(problem, epsilon=0.003 * problem.scale), tol=0.02, max_iter=40)
    forward, backward = (plan.to_sparse(_FIRST_PARTNERS).tocoo() for plan in (sketch, sketch.T))
    rows, columns = np.append(forward.row, backward.col).astype(np.int64), np.append(forward.col, backward.row)
    heavy = (rows * width + columns)[np.argsort(-np.append(forward.data, backward.data), kind="stable")]
    return heavy if width == m else np.concatenate([heavy, np.arange(n) * width + m, n * width + np.arange(m)])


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
