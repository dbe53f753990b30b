"""Improves a pose by Gauss-Newton steps on the difference of two pictures where both have tissue."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from ...ot._types import Array
from .picture import Picture, blurred
from .search import evidence
from .transform import Transform, affine, rotation, scale_of

Freedom = Literal["rigid", "similar", "affine", "nonrigid"]
_SMOOTHING = 0.8  # pixels
_STRETCH = 1.5  # noise in the slopes makes plain steps too short
_PIXELS_PER_SAMPLE = 12  # smoothing makes about this many share their noise
_OUTLINE = 10.0  # enough to settle what expression leaves open, such as a shift along stripes
_EDGE_SLOPE = 0.3  # of the smoothed cover, a pixel
# Displacements as coefficients of (1, x, y) × 2: two shifts, a turn, a growth and two shears.
_MOTIONS = np.array(
    [
        [1, 0, 0, 0, 0, 0],
        [0, 1, 0, 0, 0, 0],
        [0, 0, 0, 1, -1, 0],
        [0, 0, 1, 0, 0, 1],
        [0, 0, 1, 0, 0, -1],
        [0, 0, 0, 1, 1, 0],
    ]
).T
_N_MOTIONS = {"rigid": 3, "similar": 4, "affine": 6}
_SLIP = 0.03  # the share of its best score that a pose may lose
_KNOTS = 64
_WARP = 0.05  # the expected displacement, as a share of the slice's size


@dataclass(frozen=True)
class Fit:
    """A pose, and how well it fits."""

    transform: Transform
    score: float
    correlation: float
    step: float
    """How far the last step moved the tissue, in pixels."""
    n_iter: int


@dataclass(frozen=True)
class _Comparison:
    """Two pictures over their overlap, as a weighted least-squares problem in each pixel's displacement."""

    places: Array
    stiffness: Array
    """Pixels × (2 × 2): the curvature of the misfit."""
    force: Array
    """Pixels × 2: its downhill slope."""
    score: float
    correlation: float

    @classmethod
    def of(cls, moving: Picture, fixed: Picture, transform: Transform) -> Self | None:
        """None where they hardly overlap."""
        own, other = moving.values, fixed.at(transform(moving.places)).reshape(moving.values.shape)
        cover = own[..., 0] * other[..., 0]
        pixels = np.flatnonzero(cover[1:-1] > 0.05) + cover.shape[1]
        if len(pixels) < 6:
            return None
        weights = cover.ravel()[pixels]
        area = weights.sum()
        values, slopes = _smoothed(own, other, pixels)
        # Edges pull only where both slices have one that faces the same way, so a cut through one pulls on nothing.
        edges = _OUTLINE * np.clip(slopes[..., 0].prod(2).sum(1) / _EDGE_SLOPE**2, 0, 1)
        patterns = values[..., 1:]
        patterns -= np.tensordot(weights / area, patterns, 1)
        spreads = np.sqrt(np.tensordot(weights / area, patterns**2, 1) + 1e-4)
        patterns /= spreads
        slopes[..., 1:] /= spreads
        correlations = weights @ patterns.prod(1) / area
        trust = np.maximum(correlations, 0) / (1.02 - correlations**2)
        gaps, slopes = values[:, 0] - values[:, 1], (slopes[:, :, 0] + slopes[:, :, 1]) / 2
        misfit = gaps[:, 1:] ** 2 @ trust
        # A fold or a tear fits far worse than the rest, and must not steer the pose.
        weights = weights / (1 + misfit / (3 * weights @ misfit / area + 1e-9))
        pulls = slopes * np.column_stack([edges, weights[:, None] * trust])[:, None]
        to_slice = np.linalg.inv(moving.frame[:2, :2])
        stiffness = np.einsum("pac,pbc->pab", pulls, slopes).reshape(-1, 4) @ np.kron(to_slice, to_slice)
        force = np.einsum("pac,pc->pa", pulls, gaps) @ to_slice
        overlap = area * moving.pixel**2 * scale_of(transform.matrix) / np.sqrt(moving.area * fixed.area)
        score = np.average(evidence(correlations, overlap), weights=spreads.mean(0))
        correlation = np.average(correlations, weights=spreads.prod(0))
        return cls(moving.places[pixels], stiffness, force, float(score), float(correlation))

    def normal_equations(self, basis: Array) -> tuple[Array, Array]:
        """For displacements `basis @ coefficients`, with those (functions × 2) flattened."""
        weighted = (self.stiffness.reshape(-1, 4, 1) * basis[:, None]).reshape(len(basis), -1)
        count = basis.shape[1]
        curvature = (basis.T @ weighted).reshape(count, 2, 2, count).transpose(0, 1, 3, 2).reshape(2 * count, -1)
        return curvature / _PIXELS_PER_SAMPLE, (basis.T @ self.force).ravel() / _PIXELS_PER_SAMPLE


def _smoothed(own: Array, other: Array, pixels: Array) -> tuple[Array, Array]:
    """Two images' channels at some pixels, as pixels × image × channel; and their slopes along each axis."""
    covers = own[..., :1], other[..., :1]
    # Patterns are averaged over the same tissue in both, or else a cut edge would shift those of one.
    sums = np.concatenate([covers[0], own[..., 1:] * covers[1], covers[1], other[..., 1:] * covers[0]], 2)
    means = blurred(sums, _SMOOTHING).reshape(-1, 2, own.shape[2])
    means[..., 1:] /= blurred(covers[0] * covers[1], _SMOOTHING).reshape(-1, 1, 1) + 1e-6
    slopes = [(means[pixels + step] - means[pixels - step]) / 2 for step in (own.shape[1], 1)]
    return means[pixels], np.stack(slopes, 1)


def refined(moving: Picture, fixed: Picture, start: Transform, freedom: Freedom, tol: float, max_iter: int) -> Fit:
    """Step until the tissue moves by less than `tol` pixels."""
    transform = start
    fit = best = Fit(start, 0.0, 0.0, 0.0, 0)
    for n_iter in range(1, max_iter + 1):
        comparison = _Comparison.of(moving, fixed, transform)
        # Steps see only the overlap, so on weak patterns the slices could slide apart.
        if comparison is None or comparison.score < (1 - _SLIP) * best.score:
            return best
        if comparison.score > best.score:
            best = Fit(transform, comparison.score, comparison.correlation, 0.0, n_iter)
        before = transform(comparison.places)
        if freedom == "nonrigid":
            transform = _bent(transform, comparison, moving.size)
        else:
            transform = _shifted(transform, comparison, moving.size, _N_MOTIONS[freedom])
        step = np.sqrt(((transform(comparison.places) - before) ** 2).sum(1).mean()) / fixed.pixel
        fit = Fit(transform, comparison.score, comparison.correlation, float(step), n_iter)
        if step < tol:
            break
    return fit


def _shifted(transform: Transform, comparison: _Comparison, size: float, n_motions: int) -> Transform:
    centre, motions = comparison.places.mean(0), _MOTIONS[:, :n_motions]
    basis = np.column_stack([np.full(len(comparison.places), size), comparison.places - centre])
    curvature, force = comparison.normal_equations(basis)
    # The damping keeps a motion that nothing determines where it started.
    amounts = np.linalg.solve(motions.T @ curvature @ motions + 100 * np.eye(n_motions), motions.T @ force)
    x, y, turn, growth, stretch, shear = np.pad(_STRETCH * amounts, (0, 6 - n_motions))
    linear = np.exp(growth) * rotation(turn) @ np.array([[1 + stretch, shear], [shear, 1 - stretch]])
    return replace(transform, matrix=transform.matrix @ affine(linear, centre, centre + size * np.array([x, y])))


def with_knots(transform: Transform, moving: Picture) -> Transform:
    """The same map, with knots spread evenly over the tissue."""
    places = moving.outline
    gaps, chosen = np.full(len(places), np.inf), []
    for _ in range(min(_KNOTS, len(places))):
        chosen.append(gaps.argmax())
        gaps = np.minimum(gaps, np.linalg.norm(places - places[chosen[-1]], axis=1))
    return Transform(transform.matrix, places[chosen], np.zeros((len(chosen), 2)), moving.size / 4)


def _bent(transform: Transform, comparison: _Comparison, size: float) -> Transform:
    """A step toward the most likely warp under a Gaussian process prior."""
    curvature, force = comparison.normal_equations(transform.bumps(comparison.places))
    kernel = transform.bumps(transform.knots) + 1e-4 * np.eye(len(transform.knots))
    prior = np.kron(kernel, np.eye(2)) / (_WARP * size) ** 2
    step = np.linalg.solve(curvature + prior, force - prior @ transform.shifts.ravel())
    return replace(transform, shifts=transform.shifts + step.reshape(-1, 2))
