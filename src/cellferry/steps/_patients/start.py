"""Where learning starts: a cautious linear discriminant of the samples' means. Few patients support little more."""

import numpy as np

from ...ot._many import Clouds
from ...ot._types import Array

_POOLINGS = (0.6, 0.1, 1e-2, 1e-4)
"""How far the covariance within classes may be drawn toward a multiple of the identity; the first is the rule."""
_FOLDS = 5
_TINY = 1e-9


def first_projection(clouds: Clouds, labels: Array, rank: int) -> Array:
    """For standardised cells. The metric stays Euclidean as far as chance could explain the gaps between classes."""
    means, sizes, varying = clouds.means, np.bincount(labels), clouds.points.any(0)
    fit = _Discriminant(means, labels)
    pooling = _pooling(means, labels)
    directions = fit.directions(pooling)
    seen = np.vdot(directions, fit.offsets.T)
    by_chance = (fit.variances / fit.pooled(pooling)).sum() * (1 - 1 / len(sizes)) * (1 / sizes).sum()
    metric, doubt = np.diag(varying / varying.sum()), 1.0
    if seen > by_chance + _TINY:
        doubt = (by_chance / seen) ** 2
        metric = doubt * metric + (1 - doubt) * directions @ directions.T / np.vdot(directions, directions)
    # Of the Euclidean part, a low rank keeps the directions in which the classes' spreads differ most.
    spreads = np.zeros((len(sizes), *metric.shape))
    for k, label in enumerate(labels):
        centred = clouds[k] - means[k]
        spreads[label] += centred.T @ centred / (len(centred) * sizes[label])
    contrast = sum(gap @ gap for gap in spreads - spreads.mean(0)) + fit.offsets.T @ fit.offsets
    values, axes = np.linalg.eigh(metric + 1e-3 * doubt / len(metric) * contrast / (np.trace(contrast) + _TINY))
    return (axes * np.sqrt(np.abs(values)))[:, -min(rank, int(varying.sum())) :]


class _Discriminant:
    def __init__(self, means: Array, labels: Array) -> None:
        self.classes, labels = np.unique(labels, return_inverse=True)
        self.centres = np.array([means[labels == code].mean(0) for code in range(len(self.classes))])
        self.offsets, residuals = self.centres - self.centres.mean(0), means - self.centres[labels]
        self.variances, self._axes = np.linalg.eigh(residuals.T @ residuals / max(len(labels) - len(self.classes), 1))

    def pooled(self, pooling: float) -> Array:
        return (1 - pooling) * self.variances + pooling * self.variances.mean() + _TINY

    def directions(self, pooling: float) -> Array:
        """Dimensions × classes."""
        return self._axes / self.pooled(pooling) @ (self.offsets @ self._axes).T


def _pooling(means: Array, labels: Array) -> float:
    """Pool less only where held-out samples clearly gain, as when the classes differ along a very quiet direction."""
    if not labels.any() or np.bincount(labels).min() < 3:
        return _POOLINGS[0]
    margins, folds = [], np.empty(len(labels), int)
    for label in np.unique(labels):
        folds[labels == label] = np.arange(np.count_nonzero(labels == label)) % _FOLDS
    for fold in np.unique(folds):
        fit, own = _Discriminant(means[folds != fold], labels[folds != fold]), labels[folds == fold, None]
        gaps = means[folds == fold, None] - fit.centres
        distances = np.array([np.linalg.norm(gaps @ fit.directions(pooling), axis=2) for pooling in _POOLINGS])
        near = distances[:, own == fit.classes]
        far = np.where(own == fit.classes, np.inf, distances).min(2)
        margins.append((far - near) / (far + near + _TINY))
    gains = np.hstack(margins)
    gains = gains - gains[0]
    return _POOLINGS[np.argmax(gains.mean(1) - 3 * gains.std(1) / np.sqrt(len(labels)))]
