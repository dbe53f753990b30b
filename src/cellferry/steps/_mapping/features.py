"""The shared genes as cells and spots are compared on them: denoised, in the cells' units, and weighed."""

from collections.abc import Callable, Iterator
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
_FAR = 2.5  # in spacings of neighbours
_WILD = 3  # in ranges of the widest feature
_CONSTANT = 1e-6  # a spread of this share of the values is rounding
_SHRINK = 0.5  # what the context cannot predict is noise in part, and in part what this gene alone knows
_QUIETEST, _LEAST_VARIANCE = 0.02, 0.05  # shares of a feature's variance


def as_features(cells: Any, spots: Any) -> tuple[Array, Array]:
    """The genes themselves or, if they are many, the cells' principal components of them."""
    if cells.shape[1] > _MOST_FEATURES:
        axes = PrincipalAxes.fit(_reader(cells), cells.shape, _MOST_FEATURES)
        cells, spots = axes.project(_reader(cells)), axes.project(_reader(spots))
    return tamed(dense(cells)), tamed(dense(spots))


def tamed(values: Array) -> Array:
    """In float64, with wild values drawn in, so that no single row can steer a mean or a regression."""
    low, high = np.quantile(values.astype(float), [0.01, 0.99], axis=0) if values.size else (0, 0)
    reach = _WILD * np.max(high - low) or np.inf
    return np.clip(values.astype(float), low - reach, high + reach)


def _reader(values: Any) -> Blocks:
    def read(
        job: Callable[..., Any] | None = None, *per_cell: Array, costly: bool = False
    ) -> Iterator[tuple[slice, Any]]:
        for rows in blocks(values.shape[0], 2**23 // values.shape[1]):
            yield rows, values[rows] if job is None else job(values[rows], *(column[rows] for column in per_cell))

    return read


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
    def of_spots(cls, values: Array, coordinates: Array, rows: Array) -> Self:
        """Some spots, whose context is the means of all those around."""
        m = len(values)
        near = cKDTree(coordinates).query(coordinates[rows], np.arange(2, min(_RINGS[-1] + 1, m) + 1))[1]
        rings = [from_rows(near[:, :k], np.ones(near[:, :k].shape), m) for k in _RINGS]
        return cls.of(values[rows], np.hstack([ring @ values for ring in rings]))


@dataclass(frozen=True)
class Comparison:
    """Samples of both sides, and for each feature the straight line that takes the tissue's units to the cells'."""

    cells: Denoised
    spots: Denoised
    gains: Array
    offsets: Array

    @classmethod
    def as_given(cls, cells: Denoised, spots: Denoised) -> Self:
        """For a tissue in the cells' own units."""
        return cls(cells, spots, 1.0 * (spots.values.var(0) > 0), np.zeros(len(cells.noise)))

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

    def remoteness(self, device: Device) -> float:
        """How far spots are from cells, against how far each are from their own kind: 2 if the two mix."""
        cells, spots = self.cells.values, self.spots.values * self.gains + self.offsets
        nearest, across = nearest_neighbors(spots, cells, k=1, device=device)
        own, other = (nearest_neighbors(side, k=1, device=device)[1] for side in (cells, spots))
        # Capped, so that the spots of a type which the cells lack cannot outweigh a good fit of the rest.
        spacings = (within.mean() + 1e-300 for within in (own[nearest], other))
        return float(sum(np.minimum(across / spacing, _FAR).mean() for spacing in spacings))


def standard(values: Array) -> Array:
    """Columns of mean 0 and spread 1, or of zeros."""
    mean = values.mean(0)
    centred = values - mean
    spreads = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(values))
    centred *= safe_inverse(spreads * (spreads > _CONSTANT * np.abs(mean)))
    return centred


def _moments(values: Array, masses: Array) -> tuple[Array, Array]:
    mean = np.average(values, 0, masses)
    return mean, np.sqrt(np.average((values - mean) ** 2, 0, masses) + _LEAST_VARIANCE * values.var(0))
