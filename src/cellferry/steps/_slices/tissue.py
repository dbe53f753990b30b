"""One slice's spots, and the expression patterns that two slices are compared on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from ..._log import subject
from ...ot._coupling import safe_inverse
from ...ot._types import Array

_NEIGHBORS = 12
FEWEST_SPOTS = _NEIGHBORS + 2
OVERLAPPING = 1.5
"""A spot lies on the other slice if that is within this many spacings."""
_MOST_FEATURES, _PATTERNS = 50, 12
_LIKE_GAIN = np.log(1.5)


@dataclass(frozen=True)
class Tissue:
    """Spots or cells in a plane."""

    points: Array
    features: Array
    """Centred."""
    level: Array
    """The mean that they lost."""
    surroundings: Array
    """The mean features of each spot's neighbours."""
    spacing: float
    """The side of the square that a typical spot has to itself."""
    pitch: float | None
    """The distance between adjacent spots, if they lie on a lattice."""

    @classmethod
    def of(cls, points: Array, features: Array) -> Self:
        """Measure the slice. At least `FEWEST_SPOTS` of its positions must be distinct."""
        # Rows at one position would hide the spacing, so they are one site.
        sites, site, counts = np.unique(points @ [1, 1j], return_inverse=True, return_counts=True)
        sites = np.column_stack([sites.real, sites.imag])
        distances, neighbors = KDTree(sites).query(sites, range(2, _NEIGHBORS + 3))
        # Weights fall to 0 at the last neighbour, so that ties on a lattice decide nothing.
        weights = 1.000001 - (distances / distances[:, -1:]) ** 2
        weights /= weights.sum(1, keepdims=True)
        starts = np.arange(0, weights.size + 1, weights.shape[1])
        averaging = sparse.csr_matrix((weights.ravel(), neighbors.ravel(), starts), (len(sites), len(sites)))
        pooling = sparse.csr_matrix((1 / counts[site], (site, np.arange(len(site)))))
        features = _tamed(features)
        features -= (level := features.mean(0))
        surroundings = (averaging @ (pooling @ features))[site]
        spacing = np.sqrt(np.pi * np.median((distances[:, 3:8] ** 2).mean(1)) / 6)
        return cls(points, features, level, surroundings, float(spacing), _pitch(distances))

    def scaled(self, factors: Array) -> Self:
        """The same with each feature multiplied by its factor."""
        return replace(self, **{name: getattr(self, name) * factors for name in ("features", "level", "surroundings")})


def unequal_gains(first: Tissue, second: Tissue, overlapping: tuple[Array, Array]) -> Array | None:
    """Each feature's spread in the first over that in the second, where they overlap; None if most are alike."""
    own, other = (side.features[rows].std(0) for side, rows in zip((first, second), overlapping, strict=True))
    weights = own * other
    varies = np.minimum(own / (own.max() or 1), other / (other.max() or 1)) > 1e-6
    gains = np.divide(own, other, out=np.ones(len(own)), where=varies)
    return gains if weights @ np.log(gains) ** 2 > _LIKE_GAIN**2 * weights.sum() else None


def _tamed(features: Array) -> Array:
    """A few extreme spots, such as specks of dye, are drawn in, or they would set every mean and spread."""
    features = features - (median := np.median(features, axis=0).astype(float))
    norms = np.linalg.norm(features, axis=1)
    if limit := 2 * np.quantile(norms, 0.99):
        features *= limit / np.maximum(norms, limit)[:, None]
    return features + median


def strays(points: Array) -> Array:
    """Which spots lie so far from the rest that they must not set the slice's extent."""
    radii = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    return radii > 2 * np.quantile(radii, 0.95)


def _pitch(distances: Array) -> float | None:
    """From each site's distances to its neighbours. The nearest alone would be too short where spots are jittered."""
    low, typical, high = np.quantile(distances[:, 0], [0.15, 0.4, 0.65])
    return float(np.median(distances[distances < 1.3 * typical])) if high - low < 0.15 * typical else None


def spatial_patterns(first: Tissue, second: Tissue) -> Array:
    """The combinations of features that neighbours share most, as features × patterns.

    They are uncorrelated, and each one's variance is its spatial autocorrelation. So one strong contrast cannot drown
    the fine ones that fix a position, and noise counts for little.
    """
    own, other = (side.features.T @ side.features / len(side.points) for side in (first, second))
    if (own * other).sum() <= 1e-10 * ((own + other) ** 2).sum():
        raise ValueError(
            f"{subject.get()}No gene or feature varies in both slices, so they have no shared genes to align by."
        )
    shared = np.sum([side.features.T @ side.surroundings / len(side.points) for side in (first, second)], 0)
    variances, axes = (part[..., -_MOST_FEATURES:] for part in np.linalg.eigh((own + other) / 2))
    white = axes * np.sqrt(safe_inverse(variances * (variances > 1e-8 * variances[-1])))
    strengths, turn = np.linalg.eigh(white.T @ (shared + shared.T) @ white / 4)
    return (white @ turn * np.sqrt(np.maximum(strengths, 1e-3)))[:, ::-1][:, :_PATTERNS]
