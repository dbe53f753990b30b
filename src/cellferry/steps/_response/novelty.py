"""How unlike the training cells a cell is."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from ...ot import nearest_neighbors
from ...ot._threads import blocks
from ...ot._types import Array, Device
from .._representation import Blocks
from .base import BLOCK, Hubs, Storable, evenly

_NEIGHBORS, _REFERENCE_CELLS = 10, 5000
_HUBS, _PRIOR_CELLS, _FLOOR = 20, 10, 0.02
# In standard deviations. The 99th percentile would be set by the doublets and stray types that all real data have.
_LIMIT = 2.5


@dataclass(frozen=True)
class Profiles(Storable):
    """Which genes the cells of each hub express. A new type's markers lie outside PCs that were found without it."""

    hubs: Hubs
    surprises: Array
    """Genes × hubs: minus the log of the gene's share in the hub's expression."""
    usual: Array
    """Each hub's mean `excess`, before this is subtracted."""

    @classmethod
    def of(cls, points: Array, rows: Array, read: Blocks, rng: np.random.Generator) -> Self:
        """From every other of these rows. The rest show what is usual, since a cell vouches for its own genes."""
        hubs = Hubs.of(points[rows].astype(float), np.full(len(rows), 1 / len(rows)), _HUBS, rng)
        fitted, others = np.sort(rows[::2]), rows[1::2]
        shares = hubs.shares(points[fitted]) + _PRIOR_CELLS / len(fitted)
        sums: Any = 0
        for run, block in read():
            own = slice(*np.searchsorted(fitted, [run.start, run.stop]))
            sums = sums + _positive(block[fitted[own] - run.start]).T @ shares[own]
        means = sums / shares.sum(0)
        means += _FLOOR * means.mean() or 1
        raw = cls(hubs, np.log(means.sum(0) / means).astype(np.float32), np.zeros(len(hubs.centres)))
        excess, shares = raw.excess(points, others, read), hubs.shares(points[others]) + 1e-3 / len(others)
        return replace(raw, usual=excess @ shares / shares.sum(0))

    def excess(self, points: Array, rows: Array, read: Blocks) -> Array:
        """How much the cross-entropy of these rows' genes exceeds the usual one of the hubs near them."""
        values, wanted = np.zeros(len(points)), np.zeros(len(points), bool)
        wanted[rows] = True
        for run, block in read():
            if len(own := np.flatnonzero(wanted[run])):
                levels = _positive(block[own])
                totals = levels @ np.ones((levels.shape[1], 1))
                entropies = np.where(totals > 0, levels @ self.surprises / (totals + 1e-300), self.surprises.max())
                values[run][own] = ((entropies - self.usual) * self.hubs.shares(points[run][own])).sum(1)
        return values[rows]


@dataclass(frozen=True)
class Novelty(Storable):
    """The sum of two standardised signs of a new kind of cell: its distance, and the `Profiles`' excess.

    The distance is that to the nearest training cells, over the root of the distance that those have to theirs. So a
    cell near a compact type is judged more strictly than one near a diffuse type. Without the root, a few stray
    training cells would vouch for everything around them.
    """

    reference: Array
    reaches: Array
    profiles: tuple[Profiles, ...]
    """One, or none where only the coordinates count."""
    weights: Array
    offset: float

    @classmethod
    def of(cls, points: Array, rows: Array, read: Blocks | None, rng: np.random.Generator, device: Device) -> Self:
        """From the rows of the control cells that a map was fitted on. `read` gives the genes of all `points`."""
        # Copies of a cell would make its neighbourhood seem infinitely dense.
        rows = rows[np.sort(np.unique(points[rows], axis=0, return_index=True)[1])]
        rows = rows[evenly(len(rows), _REFERENCE_CELLS)]
        reference = points[rows].astype(float)
        if len(rows) == 1:
            return cls(reference, np.ones(1), (), np.ones(1), float(np.log(1e-6 * (np.abs(reference).max() or 1))))
        neighbors, distances = nearest_neighbors(reference, k=min(_NEIGHBORS, len(rows) - 1), device=device)
        reaches = distances.mean(1)
        signs, profiles = _log_ratios(distances, reaches[neighbors])[:, None], []
        if read is not None:
            profiles = [Profiles.of(points, rows, read, rng)]
            signs = np.column_stack([signs[1::2], profiles[0].excess(points, rows[1::2], read)])
        weights = 1 / _deviation(signs)
        weights /= _LIMIT * _deviation(signs @ weights)
        return cls(reference, reaches, tuple(profiles), weights, float(np.median(signs @ weights)))

    def scores(self, points: Array, rows: Array, read: Blocks | None, device: Device) -> Array:
        """For these rows: 0 for a typical training cell, and above 1 for a novel one."""
        ratios, k = np.empty(len(rows)), min(_NEIGHBORS, len(self.reference))
        for run in blocks(len(rows), BLOCK):
            neighbors, distances = nearest_neighbors(points[rows[run]], self.reference, k=k, device=device)
            ratios[run] = _log_ratios(distances, self.reaches[neighbors])
        excess = [] if read is None else [part.excess(points, rows, read) for part in self.profiles]
        return np.column_stack([ratios, *excess]) @ self.weights - self.offset


def _log_ratios(distances: Array, reaches: Array) -> Array:
    return np.log((distances.mean(1, dtype=float) + 1e-300) / np.sqrt(np.median(reaches, 1)))


def _deviation(values: Array) -> Array:
    """The standard deviation of each column, read from its upper shoulder so that the tail does not count."""
    middle, upper = np.quantile(values, [0.5, 0.84], axis=0)
    return np.maximum(upper - middle, 1e-3)


def _positive(block: Any) -> Any:
    return block.maximum(0) if sparse.issparse(block) else np.maximum(block, 0)
