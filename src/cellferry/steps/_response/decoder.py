"""Carries a response from the reduced space to the genes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from ...ot._threads import blocks
from ...ot._types import Array
from .._representation import Blocks, dense
from .base import BLOCK, Hubs, Sample, Storable, spread
from .cohort import Cohort

_HUBS = 20
_PRIOR_CELLS = 3


@dataclass(frozen=True)
class GeneDecoder(Storable):
    """Each gene's regression on the coordinates, plus a level for each hub of each condition.

    The levels hold what the coordinates miss, such as a gene outside the PCA that responds in one type.
    """

    before: Hubs
    after: Hubs
    loadings: Array
    """Features × genes: the coordinates, the treatment itself, the treated hubs and the control hubs."""
    peaks: Array
    """Each gene's highest value in the training cells, and at least 0."""

    @classmethod
    def fit(cls, cohort: Cohort, read: Blocks, n_cells: int, rng: np.random.Generator) -> Self:
        """By weighted least squares, in one pass over the genes."""
        cells = Sample.pooled(cohort.samples)
        hubs = Hubs.of(cells.x, cells.a, _HUBS, rng), Hubs.of(cells.y, cells.b, _HUBS, rng)
        (n, d), m, centre = cells.x.shape, len(cells.y), cells.a @ cells.x
        unit, (before, after) = np.sqrt(spread(cells.x, cells.a)), (hubs[0].shares(cells.x), hubs[1].shares(cells.y))
        design = np.block(
            [
                [(cells.x - centre) / unit, np.zeros((n, 1 + after.shape[1])), before, np.ones((n, 1))],
                [(cells.y - centre) / unit, np.ones((m, 1)), after, np.zeros((m, before.shape[1])), np.ones((m, 1))],
            ]
        )
        weighted = design * (np.concatenate([cells.a, cells.b]) * cells.size)[:, None]
        ridge = np.full(design.shape[1], 1e-9 * cells.size)
        ridge[d + 1 : -1] = _PRIOR_CELLS
        solver = np.linalg.solve(design.T @ weighted + np.diag(ridge), weighted.T)[:-1]
        solver[:d] /= unit
        places, sums, peaks = np.full(n_cells, -1), 0, np.zeros(1)
        places[np.concatenate(cohort.rows)] = np.arange(n + m)
        for rows, block in read():
            if len(used := np.flatnonzero(places[rows] >= 0)):
                values = block[used]
                sums = sums + solver[:, places[rows][used]] @ values
                peaks = np.maximum(peaks, np.ravel(dense(values.max(axis=0))))
        return cls(*hubs, np.asarray(sums, np.float32), peaks.astype(np.float32))

    def features(self, start: Array, end: Array) -> Array:
        """Cells × features, whose product with `loadings` is each cell's change in each gene."""
        return np.column_stack([end - start, np.ones(len(start)), self.after.shares(end), -self.before.shares(start)])

    def mean_changes(self, start: Array, end: Array, codes: Array, n_groups: int) -> Array:
        """Groups × genes. Cells with a negative code are left out."""
        means = averaging(codes, n_groups).tocsc()
        parts = (means[:, rows] @ self.features(start[rows], end[rows]) for rows in blocks(len(start), BLOCK))
        return sum(parts) @ self.loadings


def averaging(codes: Array, n_groups: int) -> Any:
    """The sparse matrix, groups × cells, that takes the mean of each group. A negative code is in none."""
    rows = np.flatnonzero(codes >= 0)
    weights = 1 / np.bincount(codes[rows], minlength=n_groups)[codes[rows]]
    return sparse.csr_matrix((weights, (codes[rows], rows)), (n_groups, len(codes)))


def gene_means(read: Blocks, codes: Array, n_groups: int) -> Array:
    """Groups × genes, in one pass."""
    means = averaging(codes, n_groups).tocsc()
    return np.asarray(sum(dense(means[:, rows] @ block) for rows, block in read()))
