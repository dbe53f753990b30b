"""What can be compared between modalities that share no features: the shape of each, in a few ways."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from ..ot import FactoredGeometry
from ..ot._coupling import safe_inverse
from ..ot._hubs import k_means
from ..ot._threads import blocks, run_all
from ..ot._types import Array
from ._batches import canonical_order, standardized

_SAMPLE = 1200
_REACH = 0.2  # the share of the cells over which closeness falls by a factor of e
_FACTORS = 48
_FEW_AXES, _AXES = 5, 100
_CROWD = 0.15  # the squared radius within which cells crowd each other, as a share of the mean squared distance


@dataclass(frozen=True)
class Groups:
    """A few dozen small clusters that stand for a modality while matchings are tried."""

    codes: Array
    """Each cell's group."""
    weights: Array
    views: Array
    """Views × groups × groups: mean distances between the groups' cells."""

    @classmethod
    def of(cls, points: Array, sample: Array, views: list[Array], count: int, rng: np.random.Generator) -> Self:
        """Cluster the points into at most `count` groups, given the distances within a sample of them."""
        points = standardized([points])[0]
        centres = points[sample] if len(sample) <= count else k_means(points[sample], count, rng)
        centres = centres[np.unique(distances(points[sample], centres).argmin(1))]
        codes = np.concatenate([distances(points[rows], centres).argmin(1) for rows in blocks(len(points), 2**14)])
        members = np.eye(len(centres), dtype=np.float32)[codes[sample]].T
        members /= np.maximum(members.sum(1, keepdims=True), 1)
        weights = np.maximum(np.bincount(codes, minlength=len(centres)), 1e-3)
        return cls(
            codes, weights / weights.sum(), np.stack([members @ view @ members.T for view in views]).astype(float)
        )

    def evened(self) -> Self:
        """With weights under which every region counts alike, however many cells it has."""
        squares, weights = self.views[-1] ** 2, self.weights
        for _ in range(2):
            crowds = np.exp(-squares / (_CROWD * (weights @ squares @ weights) + 1e-300)) @ self.weights
            weights = self.weights / np.maximum(crowds, 0.05 * (self.weights @ crowds))
            weights /= weights.sum()
        return replace(self, weights=weights)

    def overlap(self, other: "Groups") -> Array:
        """The share of each of these groups' cells that is in each of the other's."""
        counts = np.zeros((len(self.weights), len(other.weights)))
        np.add.at(counts, (self.codes, other.codes), 1)
        return counts * safe_inverse(self.sizes)[:, None]

    @cached_property
    def sizes(self) -> Array:
        """Cells in each group."""
        return np.bincount(self.codes, minlength=len(self.weights))

    def means(self, values: Array) -> Array:
        """Each group's mean of the cells' values."""
        sums = np.column_stack([np.bincount(self.codes, column, len(self.weights)) for column in values.T])
        return sums * safe_inverse(self.sizes)[:, None]


class Shape:
    """One modality's cells. Every draw follows their coordinates, and not the order of the rows."""

    def __init__(self, points: Array, rng: np.random.Generator) -> None:
        self.points, self._rng = np.asarray(points, float), rng
        self.shuffled = canonical_order(self.points)[rng.permutation(len(points))]
        self._sample = self.shuffled[:_SAMPLE]

    def relative(self, count: int) -> Groups:
        """Groups under views that survive a change of assay: the cells' ranks and directions."""
        views = [self._closeness, self._plain_distances, self._angles]
        return Groups.of(self._directions, self._sample, views, count, self._rng)

    def rigid(self, count: int) -> Groups:
        """Groups under the plain distances."""
        return Groups.of(self.points, self._sample, [self._plain_distances], count, self._rng)

    def plain_geometry(self) -> FactoredGeometry:
        """The squared distances between all cells."""
        return FactoredGeometry.of_points(self.points)

    def rank_geometry(self) -> FactoredGeometry:
        """The closeness of all cells, less its mean, from the leading eigenvectors of that in the sample."""
        centred, n = self._closeness - self._closeness.mean(), len(self._sample)
        span = np.random.default_rng(0).normal(size=(n, min(n, _FACTORS + 16))).astype(np.float32)
        for _ in range(3):
            span = linalg.qr(centred @ span, mode="economic")[0]
        values, axes = np.linalg.eigh((span.T @ centred @ span).astype(float))
        kept = np.argsort(-np.abs(values))[:_FACTORS]
        kept = kept[np.abs(values[kept]) > 1e-5 * np.abs(values).max()]
        if not len(kept):
            return self.plain_geometry()
        projection = (span @ axes[:, kept] / values[kept] * np.sqrt(n)).astype(np.float32)
        basis, others = np.empty((len(self.points), len(kept))), self.shuffled[_SAMPLE:]
        basis[self._sample] = centred @ projection
        if len(others):
            sampled, mean = self._directions[self._sample], self._closeness.mean()
            ladders = np.sort(self._angles, axis=1)

            def extend(rows: slice) -> None:
                gaps = distances(self._directions[others[rows]], sampled)
                theirs = np.stack([np.searchsorted(*pair) for pair in zip(ladders, gaps.T, strict=True)], axis=1)
                basis[others[rows]] = (_fading(_ranks(gaps), n) + _fading(theirs, n) - mean) @ projection

            run_all(extend, blocks(len(others), 4096))
        return FactoredGeometry(basis, np.diag(values[kept] / n))

    @cached_property
    def _profiles(self) -> Array:
        """Rows of unit length, which a cell's depth does not change. One or two features leave too little of them."""
        return _unit(self.points) if self.points.shape[1] > 2 else self.points

    @cached_property
    def _directions(self) -> Array:
        centred = self._profiles - self._profiles.mean(0)
        if self.points.shape[1] <= 2:
            return standardized([centred])[0]
        # Axes that vary no more than the typical one are mostly noise, and are damped.
        _, spreads, axes = np.linalg.svd(centred[self._sample], full_matrices=False)
        kept = np.flatnonzero(spreads > 1e-6 * spreads[0])[:_AXES]
        noise = np.median(spreads[kept]) if len(kept) > _FEW_AXES else 0.0
        return _unit(centred @ (axes[kept].T / (1 + (noise / spreads[kept]) ** 2))) if len(kept) else centred[:, :1]

    @cached_property
    def _closeness(self) -> Array:
        """By how each of two cells ranks the other among its neighbours, which no change of scale alters."""
        fading = _fading(_ranks(self._angles), len(self._sample))
        return fading + fading.T

    @cached_property
    def _angles(self) -> Array:
        return distances(self._directions[self._sample], self._directions[self._sample])

    @cached_property
    def _plain_distances(self) -> Array:
        sampled = standardized([self.points[self._sample]])[0]
        return distances(sampled, sampled)


def distances(x: Array, y: Array) -> Array:
    """Euclidean distances, as float32."""
    x, y = (np.asarray(points - y.mean(0), float) for points in (x, y))
    squares = x @ (-2 * y.T)
    squares += np.einsum("id,id->i", x, x)[:, None]
    squares += np.einsum("jd,jd->j", y, y)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares).astype(np.float32)


def _unit(points: Array) -> Array:
    return points * safe_inverse(np.linalg.norm(points, axis=1, keepdims=True))


def _ranks(gaps: Array) -> Array:
    """How many entries of its row are smaller than each."""
    order = np.argsort(gaps, axis=1)
    ordered = np.take_along_axis(gaps, order, 1)
    rises = np.diff(ordered, axis=1, prepend=np.float32(-1)) > 1e-6
    ranks = np.empty(gaps.shape, np.int32)
    np.put_along_axis(ranks, order, np.maximum.accumulate(rises * np.arange(gaps.shape[1], dtype=np.int32), axis=1), 1)
    return ranks


def _fading(ranks: Array, n: int) -> Array:
    return np.exp(-np.arange(n + 1, dtype=np.float32) / np.float32(_REACH * n))[ranks]
