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
    error: float = 1.0
    """As `standard_error`, once that was taken."""


@dataclass(frozen=True)
class _Comparison:
    """Two pictures over their overlap, as a weighted least-squares problem in each pixel's displacement."""

    places: Array
    values: Array
    """Pixels × picture × channel: the cover, and then the standardised patterns."""
    slopes: Array
    """Pixels × axis × picture × channel, along the moving slice's coordinates."""
    weights: Array
    """Pixels × channel."""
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
        misfit = (patterns[:, 0] - patterns[:, 1]) ** 2 @ trust
        # A fold or a tear fits far worse than the rest, and must not steer the pose.
        weights = weights / (1 + misfit / (3 * weights @ misfit / area + 1e-9))
        weights = np.column_stack([edges, weights[:, None] * trust])
        slopes = (np.linalg.inv(moving.frame[:2, :2]).T @ slopes.reshape(len(pixels), 2, -1)).reshape(slopes.shape)
        overlap = area * moving.pixel**2 * scale_of(transform.matrix) / np.sqrt(moving.area * fixed.area)
        score = np.average(evidence(correlations, overlap), weights=spreads.mean(0))
        correlation = np.average(correlations, weights=spreads.prod(0))
        return cls(moving.places[pixels], values, slopes, weights, float(score), float(correlation))

    def normal_equations(self, basis: Array) -> tuple[Array, Array]:
        """For displacements `basis @ coefficients`, with those (functions × 2) flattened."""
        slopes = (self.slopes[:, :, 0] + self.slopes[:, :, 1]) / 2
        pulls = slopes * self.weights[:, None]
        stiffness = np.einsum("pac,pbc->pab", pulls, slopes)
        force = np.einsum("pac,pc->pa", pulls, self.values[:, 0] - self.values[:, 1])
        weighted = (stiffness.reshape(-1, 4, 1) * basis[:, None]).reshape(len(basis), -1)
        count = basis.shape[1]
        curvature = (basis.T @ weighted).reshape(count, 2, 2, count).transpose(0, 1, 3, 2).reshape(2 * count, -1)
        return curvature / _PIXELS_PER_SAMPLE, (basis.T @ force).ravel() / _PIXELS_PER_SAMPLE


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
    transform, probes = start, moving.outline[:: 1 + len(moving.outline) // 100]
    length, last = 1.0, np.zeros_like(probes)
    fit = best = Fit(start, 0.0, 0.0, 0.0, 0)
    for n_iter in range(1, max_iter + 1):
        comparison = _Comparison.of(moving, fixed, transform)
        # Steps see only the overlap, so on weak patterns the slices could slide apart.
        if comparison is None or comparison.score < (1 - _SLIP) * best.score:
            return best
        if comparison.score > best.score:
            best = Fit(transform, comparison.score, comparison.correlation, 0.0, n_iter)
        before = transform(probes)
        if freedom == "nonrigid":
            transform = _bent(transform, comparison, moving.size, length)
        else:
            transform = _shifted(transform, comparison, moving.size, _N_MOTIONS[freedom], length)
        move = (transform(probes) - before) / fixed.pixel
        # Pixels enter and leave the overlap, which can bounce a pose back and forth for ever.
        if np.vdot(move, last) < -0.7 * np.vdot(last, last):
            length /= 2
        step, last = np.sqrt((move**2).sum(1).mean()), move
        fit = Fit(transform, comparison.score, comparison.correlation, float(step), n_iter)
        if step < tol:
            break
    return fit


def _shifted(transform: Transform, comparison: _Comparison, size: float, n_motions: int, length: float) -> Transform:
    centre, motions = comparison.places.mean(0), _MOTIONS[:, :n_motions]
    basis = np.column_stack([np.full(len(comparison.places), size), comparison.places - centre])
    curvature, force = comparison.normal_equations(basis)
    # The damping keeps a motion that nothing determines where it started.
    amounts = np.linalg.solve(motions.T @ curvature @ motions + 100 * np.eye(n_motions), motions.T @ force)
    x, y, turn, growth, stretch, shear = np.pad(length * _STRETCH * amounts, (0, 6 - n_motions))
    linear = np.exp(growth) * rotation(turn) @ np.array([[1 + stretch, shear], [shear, 1 - stretch]])
    return replace(transform, matrix=transform.matrix @ affine(linear, centre, centre + size * np.array([x, y])))


def standard_error(moving: Picture, fixed: Picture, transform: Transform, freedom: Freedom) -> float:
    """How far noise is likely to have moved the slice, as a share of its root-mean-square radius, and at most 1.

    It is the sandwich estimate for the linear part of the transform.
    """
    if (found := _Comparison.of(moving, fixed, transform)) is None:
        return 1.0
    centre, radius = moving.outline.mean(0), np.sqrt(moving.outline.var(0).sum())

    def displacements(places: Array) -> Array:
        basis = np.column_stack([np.full(len(places), radius), places - centre])
        return np.tensordot(basis, _MOTIONS[:, : _N_MOTIONS[freedom]].reshape(3, 2, -1), 1)

    # Picture × channel × pixels × motion: how each motion changes each value.
    effects = np.einsum("pasc,pam->scpm", found.slopes, displacements(found.places), optimize=True)
    weights, (own, other) = found.weights.T[..., None], found.values.transpose(1, 2, 0)[..., None]
    # A change that a pattern's mean or gain would absorb, as a shift along a gradient is, tells nothing.
    for absorbed in (np.ones_like(own[1:]), own[1:] + other[1:]):
        weighted = weights[1:] * absorbed
        sizes = (weighted * absorbed).sum(1, keepdims=True) + 1e-12
        effects[:, 1:] -= absorbed * (weighted.swapaxes(1, 2) @ effects[:, 1:] / sizes)
    # The two pictures' noise is independent, so only slopes that they share survive in this product.
    shared = ((weights * effects[0]).swapaxes(1, 2) @ effects[1]).sum(0)
    curvatures, axes = np.linalg.eigh((shared + shared.T) / 2)
    if curvatures[0] <= 0:
        return 1.0
    steps = (weights * (own - other) * effects.mean(0)).sum(0) @ (axes / curvatures) @ axes.T
    motions = displacements(moving.outline).reshape(-1, len(axes))
    variance = _PIXELS_PER_SAMPLE * ((steps.T @ steps) * (motions.T @ motions)).sum() / len(moving.outline)
    return min(float(np.sqrt(variance) / radius), 1.0)


def with_knots(transform: Transform, moving: Picture) -> Transform:
    """The same map, with knots spread evenly over the tissue."""
    places = moving.outline
    gaps, chosen = np.full(len(places), np.inf), []
    for _ in range(min(_KNOTS, len(places))):
        chosen.append(gaps.argmax())
        gaps = np.minimum(gaps, np.linalg.norm(places - places[chosen[-1]], axis=1))
    return Transform(transform.matrix, places[chosen], np.zeros((len(chosen), 2)), moving.size / 4)


def _bent(transform: Transform, comparison: _Comparison, size: float, length: float) -> Transform:
    """A step toward the most likely warp under a Gaussian process prior."""
    curvature, force = comparison.normal_equations(transform.bumps(comparison.places))
    kernel = transform.bumps(transform.knots) + 1e-4 * np.eye(len(transform.knots))
    prior = np.kron(kernel, np.eye(2)) / (_WARP * size) ** 2
    step = np.linalg.solve(curvature + prior, force - prior @ transform.shifts.ravel())
    return replace(transform, shifts=transform.shifts + length * step.reshape(-1, 2))
