"""The local inverse Simpson index (Korsunsky et al. 2019)."""

import numpy as np
from numpy.typing import ArrayLike

from .._anndata.groups import Groups
from ..ot._checks import as_points
from ..ot._threads import blocks, run_all
from ..ot._types import Array, Seed
from ._sampling import MAX_CELLS, neighbors_of_first, sample_size, shuffled

PERPLEXITY = 30
_BLOCK_CELLS = 512
_MOST_STEPS, _TOLERANCE = 60, 1e-6


def lisi(
    points: ArrayLike, labels: ArrayLike, *, perplexity: float = PERPLEXITY, max_cells: int | None = None, rng: Seed = 0
) -> Array:
    """For each cell, the effective number of labels among its neighbours: from 1 to the number of labels.

    Parameters
    ----------
    points
        Cells × dimensions.
    labels
        Batches or types. A cell with NaN is no one's neighbour, and gets NaN.
    perplexity
        The effective number of neighbours, at most a third of the cells.
    max_cells
        Score only this many cells, still against all; the rest get NaN. Without it, time is up to quadratic.
    rng
        The seed, for the sample and for ties.
    """
    points = as_points(points, "points")
    groups = Groups.of(labels, len(points), "labels")
    return Neighborhoods(points, groups.codes >= 0, perplexity, max_cells, rng).lisi(groups)


def batch_lisi(
    points: ArrayLike,
    batches: ArrayLike,
    *,
    perplexity: float = PERPLEXITY,
    max_cells: int | None = MAX_CELLS,
    rng: Seed = 0,
) -> float:
    """How well batches mix (iLISI): the median `lisi`, scaled to 0 for apart and 1 for all equally present.

    Batches that are many, or of unequal size, stay far below 1 even when perfectly mixed.
    """
    points = as_points(points, "points")
    groups = Groups.of_batches(batches, len(points))
    return Neighborhoods(points, groups.codes >= 0, perplexity, max_cells, rng).mixing(groups, "batches")


def label_lisi(
    points: ArrayLike,
    labels: ArrayLike,
    *,
    perplexity: float = PERPLEXITY,
    max_cells: int | None = MAX_CELLS,
    rng: Seed = 0,
) -> float:
    """How well types stay apart (cLISI): the median `lisi`, scaled to 1 for apart and 0 for all equally present."""
    points = as_points(points, "points")
    groups = Groups.of(labels, len(points), "labels")
    return 1 - Neighborhoods(points, groups.codes >= 0, perplexity, max_cells, rng).mixing(groups, "labels")


class Neighborhoods:
    """The weighted neighbours of a sample of the `known` cells, which serve any labels of those cells."""

    def __init__(self, points: Array, known: Array, perplexity: float, max_cells: int | None, rng: Seed) -> None:
        if not isinstance(perplexity, int | float | np.number) or not 1 <= perplexity < np.inf:
            raise ValueError(f"perplexity must be a number of at least 1, not {perplexity!r}.")
        order = shuffled(points, rng)
        order = order[known[order]]
        if len(order) < 2:
            raise ValueError(f"LISI needs at least 2 cells with a label, but there are {len(order)}.")
        perplexity = max(min(perplexity, len(order) // 3), 1)
        self._order, self._cells = order, order[: sample_size(len(order), max_cells)]
        # The published definition counts the cell itself among its 3 × perplexity neighbours.
        k = min(int(3 * perplexity), len(order)) - 1
        found, distances = neighbors_of_first(points.take(order, axis=0), len(self._cells), k)
        self._neighbors, self._blocks = order[found], blocks(len(found), _BLOCK_CELLS)
        self._weights = run_all(lambda part: _weights(distances[part], perplexity), self._blocks)

    def lisi(self, groups: Groups) -> Array:
        """Each cell's index, or NaN outside the sample."""
        values, width = np.full(len(groups.codes), np.nan), len(groups.names)
        for part, weights in zip(self._blocks, self._weights, strict=True):
            bins = groups.codes[self._neighbors[part]] + width * np.arange(len(weights))[:, None]
            shares = np.bincount(bins.ravel(), weights.ravel(), width * len(weights)).reshape(-1, width)
            values[self._cells[part]] = 1 / np.einsum("ig,ig->i", shares, shares)
        return values

    def mixing(self, groups: Groups, name: str) -> float:
        """The median index, from 0 for one group to 1 for all."""
        if (count := np.count_nonzero(groups.sizes)) < 2:
            raise ValueError(f"A scaled LISI needs at least 2 different {name}, but there is only one.")
        return float(np.clip((np.nanmedian(self.lisi(groups)) - 1) / (count - 1), 0, 1))

    def dealt(self, groups: Groups) -> Groups:
        """The same groups dealt out at random."""
        codes = groups.codes.copy()
        codes[self._order] = codes[np.roll(self._order, 1)]
        return Groups(codes, groups.names)


def _weights(distances: Array, perplexity: float) -> Array:
    """Rows proportional to exp(-beta * distance) with this perplexity, by bracketed Newton steps on log(beta)."""
    gaps = distances - distances[:, :1]
    gaps[gaps <= 1e-12 * distances] = 0
    # Where as many neighbours as the perplexity tie for nearest, the limit is an even share among them.
    weights = (gaps == 0) / np.count_nonzero(gaps == 0, axis=1, keepdims=True)
    rows = np.flatnonzero(gaps[:, int(np.ceil(perplexity)) - 1] > 0)
    gaps = gaps[rows] / gaps[rows, int(np.ceil(perplexity)) - 1, None]
    log_beta, low, high = np.full(len(rows), 1.3), np.full(len(rows), -np.inf), np.full(len(rows), np.inf)
    for _ in range(_MOST_STEPS):
        if not len(rows):
            break
        energies = np.minimum(gaps * np.exp(log_beta)[:, None], 100)
        shares = np.exp(-energies)
        totals = shares.sum(1)
        shares /= totals[:, None]
        weights[rows] = shares
        means = np.einsum("ik,ik->i", shares, energies)
        excess = np.log(totals / perplexity) + means
        slopes = np.einsum("ik,ik,ik->i", shares, energies, energies) - means**2
        low, high = np.where(excess > 0, log_beta, low), np.where(excess > 0, high, log_beta)
        log_beta = log_beta + np.clip(excess / np.maximum(slopes, 1e-12), -2, 2)
        log_beta = np.where((low < log_beta) & (log_beta < high), log_beta, (low + high) / 2)
        going = np.abs(excess) > _TOLERANCE
        rows, gaps, log_beta, low, high = (values[going] for values in (rows, gaps, log_beta, low, high))
    return weights
