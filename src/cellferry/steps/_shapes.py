"""What can be compared between modalities that share no features: the shape of each, in a few ways.

Where the centre lies, and which directions vary most, depends on how many cells each type has. So every view is a
function of weights, and two modalities are compared under the weights at which a matching makes their types agree.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from ..ot import FactoredGeometry, nearest_neighbors
from ..ot._coupling import safe_inverse
from ..ot._hubs import k_means
from ..ot._types import Array
from ._batches import canonical_order, standardized
from ._closeness import closeness

_SAMPLE, _LANDMARKS = 4096, 1024
_FEW_AXES, _AXES = 5, 40
_FEWEST_GROUPS, _CELLS_A_GROUP = 24, 4
_RIDGE = 0.01
_EMPHASIS = 0.25, 0.2, 0.4, 0.15  # on whitened distances, whitened directions, products and counted directions
_CROWD = 0.15  # the squared radius within which cells crowd each other, as a share of the mean squared distance


@dataclass(frozen=True)
class _Moments:
    """The means and covariances of groups of points. Weights are starts × groups."""

    means: Array
    covariances: Array

    @classmethod
    def of(cls, points: Array, codes: Array) -> Self:
        members = [points[codes == code].astype(float) for code in range(codes.max() + 1)]
        means = np.array([own.mean(0) for own in members])
        return cls(means, np.array([(own - m).T @ (own - m) / len(own) for own, m in zip(members, means, strict=True)]))

    def products(self, weights: Array, *, whitened: bool = False) -> tuple[Array, Array]:
        """About the centre: the mean product of two groups' points, and the mean square of each group's.

        Whitening lets the variation within a type count beside the far larger gaps between types.
        """
        centred, metric = self.means - (weights @ self.means)[:, None], np.eye(self.means.shape[1])[None]
        if whitened:
            total = (centred.transpose(0, 2, 1) * weights[:, None]) @ centred
            total += np.tensordot(weights, self.covariances, 1)
            metric = np.linalg.inv(total + metric * _RIDGE * (np.linalg.norm(total, axis=(1, 2), keepdims=True) + 1e-9))
        products = centred @ metric @ centred.transpose(0, 2, 1)
        squares = np.einsum("sii->si", products) + np.tensordot(metric, self.covariances, ((1, 2), (1, 2)))
        return products.astype(np.float32), squares.astype(np.float32)


@dataclass(frozen=True)
class Groups:
    """A few dozen small clusters that stand for a modality while matchings are tried."""

    codes: Array
    """Each cell's group."""
    levels: _Moments
    """Of the cells' values, whereas `profiles` is of their rows at unit length."""
    profiles: _Moments | None = None
    """None where only the plain distances are compared."""

    def views(self, weights: Array) -> Array:
        """Views × starts × groups × groups, each with a mean of 0. Their variances add up to 1/2."""
        views = [_distances(*self.levels.products(weights, whitened=self.profiles is not None))]
        if self.profiles is not None:
            views += [
                _chords(*self.profiles.products(weights, whitened=True)),
                self.profiles.products(weights)[0],
                np.tile(self.gaps, (len(weights), 1, 1)),  # as counted, since abundance is some evidence too
            ]
        rows, columns = weights[:, None].astype(np.float32), weights[:, :, None].astype(np.float32)
        for view, share in zip(views, (1,) if self.profiles is None else _EMPHASIS, strict=True):
            view -= rows @ view @ columns
            view /= np.maximum(np.sqrt(2 / share * (rows @ view**2 @ columns)), 1e-4)
        return np.stack(views)

    @cached_property
    def sizes(self) -> Array:
        """Cells in each group."""
        return np.bincount(self.codes)

    @cached_property
    def weights(self) -> Array:
        """Each group's share of the cells."""
        return self.sizes / len(self.codes)

    @cached_property
    def gaps(self) -> Array:
        """The distances between the groups' cells."""
        if self.profiles is None:
            return _distances(*self.levels.products(self.weights[None]))[0]
        return _chords(*self.profiles.products(self.weights[None]))[0]

    @cached_property
    def evened(self) -> Array:
        """Weights under which every region counts alike, however many cells it has."""
        squares, weights = self.gaps**2, self.weights
        for _ in range(2):
            crowds = np.exp(-squares / (_CROWD * (weights @ squares @ weights) + 1e-300)) @ self.weights
            weights = self.weights / np.maximum(crowds, 0.05 * (self.weights @ crowds))
            weights /= weights.sum()
        return weights

    def with_outliers_at(self, share: float) -> Array:
        """`evened`, but the groups at the far end of the shape together have this share of the weight."""
        products = self.levels.products(self.evened[None])[0][0]
        along = products[products.diagonal().argmax()]
        is_far = along > (along.max() + along.min()) / 2
        weights = self.evened * np.where(is_far, share, 1 - share) / np.bincount(is_far, self.evened)[is_far * 1]
        return weights / weights.sum()

    def means(self, values: Any) -> Any:
        """Each group's mean of the cells' values."""
        return sparse.csr_matrix((1 / self.sizes[self.codes], (self.codes, np.arange(len(self.codes))))) @ values

    def overlap(self, other: Self) -> Array:
        """The share of each of these groups' cells that is in each of the other's."""
        return self.means(sparse.eye(len(other.sizes), format="csr")[other.codes]).toarray().astype(np.float32)


class Shape:
    """One modality's cells. Every draw follows their coordinates, and not the order of the rows."""

    def __init__(self, points: Array, rng: np.random.Generator) -> None:
        self.points = np.asarray(points, float)
        self.shuffled = canonical_order(self.points)[rng.permutation(len(points))]
        sample = self._sample = self.shuffled[:_SAMPLE]
        # A cell's depth does not change a row of unit length. One or two features leave too little of such rows.
        self._rng, self._is_flat = rng, self.points.shape[1] <= 2
        self._plain, self._levels = _principal(self.points, sample)
        self._profiles = self._levels if self._is_flat else _principal(_unit(self.points), sample)[1]
        self._directions = self._profiles if self._is_flat else _unit(self._profiles)

    def groups(self, count: int, *, rigid: bool) -> Groups:
        """At most `count` clusters."""
        sample, points = self._sample, self._plain if rigid else self._directions
        count = min(count, max(len(sample) // _CELLS_A_GROUP, _FEWEST_GROUPS))
        centres = points[sample] if len(sample) <= count else k_means(points[sample], count, self._rng)
        used, sampled = np.unique(nearest_neighbors(points[sample], centres, k=1)[0][:, 0], return_inverse=True)
        codes = nearest_neighbors(points, centres[used], k=1)[0][:, 0]
        codes[sample] = sampled  # so that no tie can leave a group without a sampled cell
        spaces = [self._plain] if rigid else [self._levels, self._profiles]
        return Groups(codes, *(_Moments.of(space[sample], sampled) for space in spaces))

    def geometry(self, weights: Array, *, rigid: bool) -> FactoredGeometry:
        """Of all the cells: their squared distances, or how they rank each other under these weights."""
        if rigid or not self._plain.any():
            return FactoredGeometry.of_points(self.points)
        centred = self._profiles - weights @ self._profiles
        return closeness(centred if self._is_flat else _unit(centred), self.shuffled[:_LANDMARKS], weights)


def _principal(points: Array, sample: Array) -> tuple[Array, Array]:
    """The leading scores; and the same with axes damped that vary no more than the typical one, as noise does."""
    centred = points - points[sample].mean(0)
    _, spreads, axes = np.linalg.svd(centred[sample[:_LANDMARKS]], full_matrices=False)
    kept = np.flatnonzero(spreads > 1e-6 * spreads[0])[:_AXES]
    if not len(kept):
        return np.zeros((len(points), 1)), np.zeros((len(points), 1))
    noise, scores = np.median(spreads[kept]) if len(kept) > _FEW_AXES else 0.0, centred @ axes[kept].T
    return standardized([scores])[0], standardized([scores / (1 + (noise / spreads[kept]) ** 2)])[0]


def _distances(products: Array, squares: Array) -> Array:
    return np.sqrt(np.maximum(squares[:, None] + squares[:, :, None] - 2 * products, 0))


def _chords(products: Array, squares: Array) -> Array:
    """The distances between directions."""
    lengths = np.sqrt(squares + np.float32(1e-12))
    return np.sqrt(np.maximum(2 - 2 * products / (lengths[:, None] * lengths[:, :, None]), 0))


def _unit(points: Array) -> Array:
    return points * safe_inverse(np.linalg.norm(points, axis=1, keepdims=True))
