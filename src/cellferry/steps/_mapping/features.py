"""The shared genes as cells and spots are compared on them: denoised, in the cells' units, and weighed."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.spatial import cKDTree

from ...ot import nearest_neighbors
from ...ot._coupling import from_rows, safe_inverse
from ...ot._threads import blocks
from ...ot._types import Array, Device
from .._representation import Blocks, PrincipalAxes, dense

_MOST_FEATURES = 50
_RINGS = 6, 24  # neighbouring spots: the adjacent ones, and a wider patch
_RIDGE = 0.01
_CONSTANT = 1e-6  # a spread of this share of the values is rounding
_SHRINK = 0.5  # what the context cannot predict is noise in part, and in part what this gene alone knows
_QUIETEST, _LEAST_VARIANCE = 0.02, 0.05  # shares of a feature's variance


def as_features(cells: Any, spots: Any) -> tuple[Array, Array]:
    """The genes themselves or, if they are many, the cells' principal components of them."""
    if cells.shape[1] <= _MOST_FEATURES:
        return np.asarray(dense(cells), float), np.asarray(dense(spots), float)
    axes = PrincipalAxes.fit(_reader(cells), cells.shape, _MOST_FEATURES)
    return axes.project(_reader(cells)).astype(float), axes.project(_reader(spots)).astype(float)


def _reader(values: Any) -> Blocks:
    return lambda: ((rows, values[rows]) for rows in blocks(values.shape[0], 2**23 // values.shape[1]))


@dataclass(frozen=True)
class Denoised:
    """One side's features, each drawn toward what its context predicts."""

    values: Array
    noise: Array
    """Each feature's variance that the context does not explain."""

    @classmethod
    def of(cls, values: Array, context: Array) -> Self:
        """A feature's context is the other features, and the columns of `context`."""
        (n, k), spreads = values.shape, values.std(0)
        values = np.where(spreads > _CONSTANT * np.abs(values).max(0), values, 0)
        joined = standard(np.hstack([values, context]))
        # With few rows for its columns, a regression would explain the noise too.
        ridge = _RIDGE + joined.shape[1] / n
        precision = np.linalg.inv(joined.T @ joined / n + ridge * np.eye(joined.shape[1]))[:, :k]
        residuals = joined @ (precision * (spreads / np.diag(precision)))
        return cls(values - _SHRINK * residuals, residuals.var(0))

    def take(self, rows: Array) -> Self:
        """Some rows."""
        return replace(self, values=self.values[rows])

    @classmethod
    def of_spots(cls, values: Array, coordinates: Array) -> Self:
        """The context is the means of the spots around."""
        m = len(values)
        near = cKDTree(coordinates).query(coordinates, np.arange(2, min(_RINGS[-1] + 1, m) + 1))[1]
        rings = [from_rows(near[:, :k], np.ones(near[:, :k].shape), m) for k in _RINGS]
        return cls.of(values, np.hstack([ring @ values for ring in rings]))


@dataclass(frozen=True)
class Comparison:
    """Samples of both sides, and for each feature the straight line that takes the tissue's units to the cells'."""

    cells: Denoised
    spots: Denoised
    gains: Array
    offsets: Array

    @classmethod
    def of(cls, cells: Denoised, spots: Denoised, device: Device) -> Self:
        """Start from equal units or from equal means and spreads, whichever lays the spots nearer to cells.

        The first suits a tissue that has only some of the cells' types, and the second a tissue from another assay.
        """
        k = len(cells.noise)
        given = cls(cells, spots, 1.0 * (spots.values.var(0) > 0), np.zeros(k))
        matched = given.calibrated(np.ones(len(cells.values)), np.ones(len(spots.values)))
        return min(matched, given, key=lambda start: start._remoteness(device)) if k else given

    def calibrated(self, cell_masses: Array, spot_masses: Array) -> Self:
        """With equal means and spreads under these masses, so that types which one side lacks do not count."""
        own_mean, own = _moments(self.cells.values, cell_masses)
        mean, other = _moments(self.spots.values, spot_masses)
        if (gains := own * safe_inverse(other)).any():
            # Halfway to the typical gain: the marker of a type that the tissue lacks is noise there, not a weak signal.
            gains = np.sqrt(gains * np.median(gains[gains > 0]))
        return replace(self, gains=gains, offsets=own_mean - gains * mean)

    def points(self, cells: Array, spots: Array) -> tuple[Array, Array]:
        """Features of any cells and spots in one space, where a noisy feature counts less."""
        variances = self.cells.values.var(0)
        noise = self.cells.noise + self.gains**2 * self.spots.noise + _QUIETEST * variances
        weights = (self.gains > 0) * np.sqrt(np.sqrt(variances) * safe_inverse(noise))
        return cells * weights, (spots * self.gains + self.offsets) * weights

    def _remoteness(self, device: Device) -> float:
        """A spot's distance to the nearest cell, over that to the nearest other spot."""
        spots = self.spots.values * self.gains + self.offsets
        across, within = (nearest_neighbors(spots, other, k=1, device=device)[1] for other in (self.cells.values, None))
        return float(across.mean() / (within.mean() + 1e-300))


def standard(values: Array) -> Array:
    """Columns of mean 0 and spread 1, or of zeros."""
    centred = values - values.mean(0)
    spreads = centred.std(0)
    return centred * safe_inverse(spreads * (spreads > _CONSTANT * np.abs(values).max(0)))


def _moments(values: Array, masses: Array) -> tuple[Array, Array]:
    mean = np.average(values, 0, masses)
    return mean, np.sqrt(np.average((values - mean) ** 2, 0, masses) + _LEAST_VARIANCE * values.var(0))
