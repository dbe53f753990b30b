"""What the neighbour-based last steps share: a rough alignment, graphs within batches, and links across them."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from .._log import progress
from .._workers import stream
from ..ot import SparseCoupling
from ..ot._coupling import safe_inverse
from ..ot._neighbors import not_itself
from ..ot._pairs import squared_distances
from ..ot._types import Array, Device, Seed
from ._batches import Batches
from ._matching import Matching, Pair, match_named
from ._search import search
from ._two_stage import HubTransport

MOST_GROUPS = 6
_MIN_KEPT = 0.85
# A match is believed up to this many times its cells' distances to their own batches' neighbours.
_REACH = 1.25
_LEAST_MIXING = 0.1  # a cell below it is of a type that the other batches lack


class Linker:
    """Finds matches among groups of batches. Beyond a few batches, several share a group, so time stays flat.

    `start` is the input in standard units, and `aligned` is where the cells are for matching.
    """

    def __init__(self, batches: Batches, n_neighbors: int, prealign: bool, rng: Seed, device: Device) -> None:
        self.batches, self._prealigned, self._device = batches, prealign, device
        self.centre = batches.points.mean(0, dtype=float)
        self.start = batches.points - self.centre
        self.unit = float(np.median(np.abs(self.start[:: 1 + len(self.start) // 1000]))) or 1.0
        self.start /= self.unit
        self.aligned, self.mixing = self.start, np.ones(len(self.start))
        if prealign and len(batches.sizes) > 1:
            # Among many cells, the matches supply the finest detail.
            n_anchors = HubTransport.n_anchors // (1 if len(self.start) <= 5000 else 2)
            moved, self.mixing = HubTransport(n_anchors=n_anchors, min_kept=_MIN_KEPT, rng=rng, device=device).align(
                batches
            )
            self.aligned = (moved - self.centre) / self.unit
        self.groups = _groups(batches)
        self.within = self._within(n_neighbors)

    def link(self, matching: Matching, pairs: list[tuple[Array, Array]], points: Array) -> Iterator[sparse.coo_matrix]:
        """For each pair of sources and targets, their matches at `points`, as a matrix over all cells."""
        jobs = ((partial(match_named, matching), self._named(*pair, points)) for pair in pairs)
        for pair, coupling in zip(pairs, progress(stream(jobs), "Matching batches", len(pairs)), strict=True):
            yield self._believed(coupling.to_sparse().tocoo(), *pair, points)

    def _named(self, sources: Array, targets: Array, points: Array) -> tuple[tuple[str, str], Pair]:
        batches, labels = self.batches, self.batches.labels
        pair = Pair(points[sources], points[targets], None if labels is None else (labels[sources], labels[targets]))
        source, target = (
            ", ".join(batches.names[b] for b in np.unique(batches.codes[side])) for side in (sources, targets)
        )
        return (source, target), pair

    def _believed(self, found: sparse.coo_matrix, sources: Array, targets: Array, points: Array) -> sparse.coo_matrix:
        i, j, kept = sources[found.row], targets[found.col], found.data > 0
        if self._prealigned:  # any two batches have nearest pairs, even if they share no type
            kept &= squared_distances(points, points, i, j) <= (_REACH * np.maximum(self.radii[i], self.radii[j])) ** 2
            kept &= np.minimum(self.mixing[i], self.mixing[j]) >= _LEAST_MIXING
        # Relative to the heaviest, so that groups of any size compare.
        return sparse.coo_matrix(
            (found.data[kept] / (found.data.max(initial=0) or 1), (i[kept], j[kept])), (len(points),) * 2
        )

    @cached_property
    def radii(self) -> Array:
        """Each cell's mean distance to its neighbours; a typical one if it has none."""
        indices, distances = self.within
        counts = (indices >= 0).sum(1)
        radii = np.where(indices >= 0, distances, 0).sum(1) / np.maximum(counts, 1)
        return np.where(radii > 0, radii, np.median(radii[radii > 0]) if radii.any() else np.inf)

    def _within(self, k: int) -> tuple[Array, Array]:
        """Each cell's neighbours in its own batch, before any correction. A small batch lists fewer."""
        batches, n = self.batches, len(self.start)
        indices, distances = np.empty((n, k), np.int32), np.empty((n, k))
        for own in progress(batches.slices, "Finding neighbours"):
            points = self.start[own]
            found, distances[own] = search(points, points, k, "euclidean", (not_itself(len(points)),), self._device)
            indices[own] = np.where(found < 0, -1, found + own.start)
        # In a small batch, the k-th neighbour is of another type.
        beyond = np.arange(k) >= batches.sizes[batches.codes, None] // 6
        indices[beyond], distances[beyond] = -1, np.inf
        return indices, distances


def _groups(batches: Batches) -> list[Array]:
    """Cells of up to MOST_GROUPS groups of like size, the reference alone and first."""
    members: list[list[int]] = [] if batches.reference is None else [[batches.reference]]
    fixed = len(members)
    for batch in np.argsort(-batches.sizes, kind="stable"):
        if batch == batches.reference:
            continue
        if len(members) < MOST_GROUPS:
            members.append([batch])
        else:
            min(members[fixed:], key=lambda group: batches.sizes[group].sum()).append(batch)
    return [np.flatnonzero(np.isin(batches.codes, group)) for group in members]


def matched_share(links: sparse.csr_matrix, linker: Linker) -> tuple[Array, sparse.csr_matrix]:
    """How well each cell is matched, and the links in both directions with rows that sum to that.

    Whether one cell has a match is noisy, so its own batch's neighbours have a say.
    """
    both = SparseCoupling(links + links.T)
    has_match, indices = np.append(both.marginals[0] > 0, False), linker.within[0]
    matched = (has_match[:-1] + has_match[indices].sum(1)) / (1 + (indices >= 0).sum(1))
    matched = np.minimum(matched, linker.mixing)
    return matched, sparse.diags(matched * safe_inverse(both.marginals[0])).tocsr() @ both.matrix
