"""What a plan's rows say beyond their means: how spread each is, and random pairs."""

import numpy as np
from scipy import sparse
from scipy.special import entr

from ._coupling import Coupling, safe_inverse
from ._entropic import EntropicCoupling
from ._reordered import Reordered, inverse
from ._sparse_cost import with_data
from ._threads import blocks, run_all
from ._tiled_cost import TiledCost
from ._types import Array

_BLOCK_PAIRS, _RUN = 2**24, 256


def row_entropies(coupling: Coupling) -> Array:
    """The Shannon entropy, in nats, of each row's shares; NaN for an empty row. The plan is entropic or sparse."""
    if isinstance(coupling, Reordered):
        return row_entropies(coupling.plan)[coupling.rows]
    masses = coupling.marginals[0]
    if isinstance(coupling, EntropicCoupling):
        # The log of a share is log_u + log_v - C / epsilon - log(the row's sum), so its mean needs only means.
        problem, log_v = coupling.problem, coupling.log_v
        costs = problem.cost.row_means(problem.epsilon, log_v, coupling.dtype, problem.device)
        entropies = costs / problem.epsilon - coupling.barycenters(log_v) - coupling.log_u + coupling.log_marginals[0]
    else:
        matrix = coupling.to_sparse()
        shares = matrix.data * np.repeat(safe_inverse(masses), np.diff(matrix.indptr))
        entropies = with_data(matrix, entr(shares)) @ np.ones(coupling.shape[1])
    return np.where(masses > 0, np.maximum(entropies, 0), np.nan)


def draw_pairs(coupling: Coupling, share: float, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Rows and columns of `count` pairs, which stand for the population `share` of the way from source to target.

    A pair's chance is P[i, j] / (rows[i] ** (1 - share) * columns[j] ** share), with the plan's own marginals. So at
    0 every source is equally likely and at 1 every target, and growth or loss builds up in between.
    """
    if isinstance(coupling, Reordered):
        rows, columns = draw_pairs(coupling.plan, share, count, rng)
        return inverse(coupling.rows)[rows], inverse(coupling.columns)[columns]
    sent, received = (masses / masses.max() for masses in coupling.marginals)
    boost = np.where(received > 0, np.maximum(received, 1e-20) ** -share, 0)
    ends = np.cumsum(coupling.barycenters(boost) * sent**share)
    # Evenly spaced draws leave less noise than independent ones.
    rows = np.searchsorted(ends, (np.arange(count) + 1 - rng.random(count)) / count * ends[-1])
    levels = 1 - rng.random((2, count))
    if not isinstance(coupling, EntropicCoupling):
        matrix = coupling.to_sparse()
        parts = blocks(count, max(1, _BLOCK_PAIRS // coupling.shape[1]))
        return rows, np.concatenate([_drawn(matrix[rows[part]].toarray() * boost, levels[:, part]) for part in parts])
    problem, log_v = coupling.problem, coupling.log_v + np.log(boost + 1e-300)
    if isinstance(problem.cost, TiledCost):
        return rows, _drawn_on_tiles(problem.cost, problem.epsilon, log_v, rows, levels)

    def partners(part: slice) -> Array:
        kernel = problem.cost.take(rows[part]).kernel(problem.epsilon, coupling.dtype, problem.device)
        return _drawn(kernel.shares(log_v), levels[:, part])

    return rows, np.concatenate(run_all(partners, blocks(count, max(64, _BLOCK_PAIRS // coupling.shape[1]))))


def _drawn_on_tiles(cost: TiledCost, epsilon: float, log_v: Array, rows: Array, levels: Array) -> Array:
    """A column for each row, from its own tiles, so that a draw takes no longer among more cells."""
    tiles, drawn = cost.tiles, np.empty(len(rows), int)
    m, groups = len(log_v), tiles.rows[rows]
    members = sparse.csr_matrix((np.ones(m), (tiles.columns, np.arange(m))), (tiles.weights.shape[1], m))
    order = np.argsort(groups, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        kept = slice(*tiles.weights.indptr[groups[own[0]] :][:2])
        reached = members[tiles.weights.indices[kept]]
        columns, weights = reached.indices, np.repeat(tiles.weights.data[kept], np.diff(reached.indptr))
        logs = log_v[columns] + np.log(weights) - cost.whole.take(rows[own], columns).to_dense() / epsilon
        drawn[own] = columns[_drawn(np.exp(logs - logs.max(1, keepdims=True)), levels[:, own])]
    return drawn


def _drawn(chances: Array, levels: Array) -> Array:
    """A column for each row. A run of columns is drawn first, since a running sum over them all is slow."""

    def first_above(values: Array, level: Array) -> Array:
        sums = np.cumsum(values, axis=1, dtype=float)
        return (sums < (level * sums[:, -1])[:, None]).sum(1)

    m = chances.shape[1]
    starts = _RUN * first_above(np.add.reduceat(chances, np.arange(0, m, _RUN), axis=1), levels[0])
    columns = starts[:, None] + np.arange(_RUN)
    return starts + first_above(np.take_along_axis(chances, columns % m, 1) * (columns < m), levels[1])
