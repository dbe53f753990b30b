"""Carries a response from the reduced space to the genes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from ...ot._threads import blocks
from ...ot._types import Array
from .._representation import Blocks, sums_by_code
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
    detected: Array | None = None
    """Control hubs × genes: the share of cells that express the gene. None where values may be negative."""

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
        solver = np.linalg.inv(design.T @ weighted + np.diag(ridge))[:-1] @ weighted.T
        solver[:d] /= unit
        places, sums, seen, peaks = np.full(n_cells, -1), 0, 0, np.zeros(1)
        places[np.concatenate(cohort.rows)] = np.arange(n + m)
        solver, is_signed = solver.T.astype(np.float32, order="C"), False
        members = before.astype(np.float32)
        for rows, block in read():
            if len(used := np.flatnonzero(places[rows] >= 0)):
                values, own = block[used], places[rows][used]
                sums = sums + values.T @ solver[own]
                seen = seen + (values[own < n] > 0).T @ members[own[own < n]]
                peaks, is_signed = np.maximum(peaks, _column_peaks(values)), is_signed or values.min() < 0
        # Without the prior, the chance loss of a small hub's few stray molecules would silence a new type's markers.
        seen = (seen + _PRIOR_CELLS) / (before.sum(0) + _PRIOR_CELLS)
        loadings, detected = (np.ascontiguousarray(np.transpose(table), np.float32) for table in (sums, seen))
        return cls(*hubs, loadings, peaks.astype(np.float32), None if is_signed else detected)

    def features(self, start: Array, end: Array) -> Array:
        """Cells × features, whose product with `loadings` is each cell's change in each gene."""
        return np.column_stack([end - start, np.ones(len(start)), self.after.shares(end), -self.before.shares(start)])

    def changed(self, values: Array, start: Array, end: Array, columns: Any = slice(None)) -> Array:
        """Cells' own values of some genes, plus their change."""
        features = self.features(start, end).astype(np.float32)
        changes = features @ self.loadings[:, columns]
        if self.detected is None:
            return values + changes
        # A cell at zero cannot fall. Merely stopping there would raise the mean, so the others take its share.
        rates = -features[:, -len(self.detected) :] @ self.detected[:, columns]
        return np.maximum(values + np.minimum(changes, changes / np.minimum(rates, 1)), 0)

    def mean_changes(self, start: Array, end: Array, codes: Array, n_groups: int) -> Array:
        """Groups × genes, for cells that each have a group's code."""
        runs = blocks(len(start), BLOCK)
        sums = sum(sums_by_code(self.features(start[rows], end[rows]), codes[rows], n_groups) for rows in runs)
        return sums / np.bincount(codes, minlength=n_groups)[:, None] @ self.loadings


def _column_peaks(values: Any) -> Array:
    if not sparse.issparse(values):
        return values.max(0)
    peaks = np.zeros(values.shape[1], values.dtype)
    np.maximum.at(peaks, values.indices, values.data)  # scipy would first sort by column
    return peaks
