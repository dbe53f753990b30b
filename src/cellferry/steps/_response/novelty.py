"""How unlike the training cells a cell is."""

from collections.abc import Iterator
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
_DISCOUNT, _SHALLOW = 0.99, 0.1
# In standard deviations. The 99th percentile would be set by the doublets and stray types that all real data have.
_LIMIT, _LIMIT_WITH_GENES = 2.5, 3.0


@dataclass(frozen=True)
class Profiles(Storable):
    """How surprising each gene is in each hub. A new type's markers lie outside PCs that were found without it."""

    hubs: Hubs
    surprises: Array
    """Genes × hubs."""
    usual: Array
    """Each hub's mean surprise."""
    slope: float = 0.0
    """How that rises with the log of the number of genes that a cell expresses."""
    discount: float = 0.0
    """The share of a cell's lowest level, that of one molecule, which is taken off all of its levels."""
    shallow: float = 1.0
    """How few genes a shallow training cell expresses. Below that the slope stops, and a cell's noise grows."""

    def terms(self, points: Array, levels: Any) -> tuple[Array, Array]:
        """Each cell's mean surprise under the hubs near it, and what `usual` and `slope` multiply."""
        counts, weights = np.diff(levels.indptr), levels
        if self.discount:
            lowest = np.minimum.reduceat(levels.data, levels.indptr[:-1][counts > 0])
            data = levels.data - np.repeat(lowest * np.float32(self.discount), counts[counts > 0])
            weights = sparse.csr_matrix((data, levels.indices, levels.indptr), levels.shape)
        shares, totals = self.hubs.shares(points), weights @ np.ones(levels.shape[1], np.float32)
        sums = (weights @ self.surprises * shares).sum(1)
        means = np.divide(sums, totals, out=np.full(len(sums), self.surprises.max(), float), where=totals > 0)
        return means, np.column_stack([shares, np.log1p(np.maximum(counts, self.shallow))])

    def calibrated(self, points: Array, levels: Any) -> Self:
        """With what is usual for these cells. A hub that has few of them leans toward the mean."""
        own = replace(self, shallow=max(float(np.quantile(np.diff(levels.indptr), _SHALLOW)), 1))
        means, design = own.terms(points, levels)
        design[:, -1] -= (depth := design[:, -1].mean())
        fit = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ (means - means.mean()))
        return replace(own, usual=fit[:-1] + means.mean() - fit[-1] * depth, slope=float(fit[-1]))

    def excess(self, points: Array, levels: Any) -> Array:
        """How much more surprising than usual these cells are."""
        means, design = self.terms(points, levels)
        trust = np.sqrt(np.clip(np.diff(levels.indptr), 1, self.shallow) / self.shallow)
        return (means - design @ np.append(self.usual, self.slope)) * trust


def _profiles(points: Array, levels: Any, rng: np.random.Generator) -> tuple[Profiles, ...]:
    """From every other cell. The rest show what is usual, since a cell vouches for its own genes."""
    hubs = Hubs.of(points, np.full(len(points), 1 / len(points)), _HUBS, rng)
    shares = hubs.shares(points[::2])
    shares = np.column_stack([shares + _PRIOR_CELLS / len(shares), np.ones(len(shares))])
    means = levels[::2].T @ (shares / shares.sum(0))
    means += _FLOOR * means.mean() or 1
    surprises, unset = np.log(means.sum(0) / means).astype(np.float32), np.empty(0)
    # A stray molecule says little, but many of a rare gene mark a type. So do genes that other hubs have more of.
    rare = Profiles(hubs, surprises[:, :-1].copy(), unset, discount=_DISCOUNT)
    foreign = Profiles(hubs, surprises[:, :-1] - surprises[:, -1:], unset)
    return tuple(profile.calibrated(points[1::2], levels[1::2]) for profile in (rare, foreign))


@dataclass(frozen=True)
class Novelty(Storable):
    """The sum of standardised signs of a new kind of cell: its distance, and the excess of each of the `Profiles`.

    The distance is that to the nearest training cells, over the root of the distance that those have to theirs. So a
    cell near a compact type is judged more strictly than one near a diffuse type. Without the root, a few stray
    training cells would vouch for everything around them.
    """

    reference: Array
    reaches: Array
    profiles: tuple[Profiles, ...]
    """None where only the coordinates count."""
    weights: Array
    offset: float
    floors: Array | float = -np.inf
    """A sign counts only above its median, so that an ordinary one cannot hide another."""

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
        signs = _log_ratios(distances, reaches[neighbors])[:, None]
        profiles: tuple[Profiles, ...] = ()
        if read is not None:
            order = np.argsort(rows)
            levels = sparse.vstack([part for _, part in _levels(read, rows[order])], "csr")[np.argsort(order)]
            profiles = _profiles(reference, levels, rng)
            signs = np.column_stack([signs[1::2], *(part.excess(reference[1::2], levels[1::2]) for part in profiles)])
        floors = np.median(signs, axis=0) if profiles else -np.inf
        weights, signs = 1 / _deviation(signs), np.maximum(signs, floors)
        weights /= (_LIMIT_WITH_GENES if profiles else _LIMIT) * _deviation(signs @ weights)
        return cls(reference, reaches, profiles, weights, float(np.median(signs @ weights)), floors)

    def scores(self, points: Array, rows: Array, read: Blocks | None, device: Device) -> Array:
        """For these rows, in ascending order: 0 for a typical training cell, and above 1 for a novel one."""
        signs, k = np.empty((len(rows), len(self.weights))), min(_NEIGHBORS, len(self.reference))
        for run in blocks(len(rows), BLOCK):
            neighbors, distances = nearest_neighbors(points[rows[run]], self.reference, k=k, device=device)
            signs[run, 0] = _log_ratios(distances, self.reaches[neighbors])
        if read is not None and self.profiles:
            for run, levels in _levels(read, rows):
                signs[run, 1:] = np.transpose([part.excess(points[rows[run]], levels) for part in self.profiles])
        return np.maximum(signs, self.floors) @ self.weights - self.offset


def _log_ratios(distances: Array, reaches: Array) -> Array:
    return np.log((distances.mean(1, dtype=float) + 1e-300) / np.sqrt(np.median(reaches, 1)))


def _deviation(values: Array) -> Array:
    """The standard deviation of each column, read from its upper shoulder so that the tail does not count."""
    middle, upper = np.quantile(values, [0.5, 0.84], axis=0)
    return np.maximum(upper - middle, 1e-3)


def _levels(read: Blocks, rows: Array) -> Iterator[tuple[slice, Any]]:
    """Runs of these ascending rows, and their positive values as a CSR matrix."""
    for run, block in read():
        if len(chosen := rows[own := slice(*np.searchsorted(rows, [run.start, run.stop]))]):
            levels = sparse.csr_matrix(block[chosen - run.start], dtype=np.float32)
            np.maximum(levels.data, 0, out=levels.data)
            levels.eliminate_zeros()
            yield own, levels
