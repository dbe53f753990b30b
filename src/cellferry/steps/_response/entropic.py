"""Maps that are read from entropic couplings, one within each patient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...ot import Coupling, PointCloud
from ...ot._checks import require_count, require_positive
from ...ot._solve import pose, solve_problem
from ...ot._threads import blocks
from ...ot._types import Array, Device
from .base import FittedMap, Hubs, Sample, TransportMap, smoother, spread, summary
from .gaussian import Affine, gaussian_map, moments, stretch_between

# A map averages over hundreds of cells, so a finer solve does not change it.
_TOL = 5e-3
_PRIOR_CELLS_PER_DIMENSION = 2
_ONE_HUB = 15  # cells for each effective dimension; with so few, the Gaussian map does best
_REACH = 1.5
_ANCHORS, _FEWEST_ANCHORS = 1000, 250


@dataclass(frozen=True)
class Smoothed(FittedMap):
    """An affine map, plus the mean displacement of the anchors near the cell."""

    affine: Affine
    anchors: Array
    log_weights: Array
    displacements: Array
    blur: float

    def move(self, points: Array, device: Device) -> Array:
        kernel = smoother(points, self.anchors, self.blur, device)
        return self.affine.move(points) + kernel.average(self.log_weights, self.displacements)


@dataclass(frozen=True)
class EntropicMap(TransportMap):
    """The Gaussian map, plus what remains of each cell's entropic displacement.

    An entropic coupling draws cells toward the mean. The coupling of the control cells with themselves draws them
    in just as much, so the difference between the two keeps the spread.
    """

    epsilon: float = 0.1
    """The blur, relative to the mean cost: of the couplings, and of the average that carries them to new cells."""

    def estimate(self, samples: Sequence[Sample], rng: np.random.Generator, device: Device) -> Smoothed:
        pooled = Sample.pooled(samples)
        affine, parts = gaussian_map(pooled), []
        for sample in samples:
            anchors, weights = _anchors(sample, len(samples))
            moved = replace(sample, x=affine.move(sample.x))
            own, cross = _couplings(affine.move(anchors), weights, moved, self.epsilon, device)
            shifts = cross.barycenters(moved.y - affine.target) - own.barycenters(moved.x - affine.target)
            parts.append((anchors, np.log(weights * sample.size), shifts))
        anchors, log_weights, shifts = map(np.concatenate, zip(*parts, strict=True))
        return Smoothed(affine, anchors, log_weights, shifts, self.epsilon * spread(pooled.x, pooled.a))


@dataclass(frozen=True)
class LocallyAffine(FittedMap):
    """Each hub has an affine map, and a cell follows those of the hubs near it."""

    hubs: Hubs
    sources: Array
    targets: Array
    stretches: Array
    reaches: Array
    """How far from its source each stretch holds. Further out, its noise would grow with the distance."""

    def move(self, points: Array, device: Device) -> Array:
        shares = self.hubs.shares(points)
        moved, (count, d) = points + shares @ (self.targets - self.sources), self.sources.shape
        centre, unit = self.sources.mean(0), np.sqrt(self.hubs.blur)
        points, sources = (points - centre) / unit, (self.sources - centre) / unit
        squares = np.einsum("id,id->i", points, points)[:, None] - 2 * points @ sources.T + (sources**2).sum(1)
        shares *= self.reaches / np.maximum(np.sqrt(np.abs(squares)) * unit, self.reaches)
        changes = self.stretches - np.eye(d)
        moved -= shares @ np.einsum("kd,kde->ke", unit * sources, changes)
        # One product applies every hub's stretch.
        offsets, weights, stacked = (part.astype(np.float32) for part in (points, shares, np.hstack(list(changes))))
        for rows in blocks(len(points), 256):
            moved[rows] += unit * (weights[rows, None] @ (offsets[rows] @ stacked).reshape(-1, count, d))[:, 0]
        return moved


@dataclass(frozen=True)
class FactoredMap(TransportMap):
    """Transport through hubs, which averages out the noise of single cells.

    A hub is a soft cluster of control cells. The couplings carry it to a cluster of treated cells, and the hub's
    map is the Gaussian one between the two. So each type gets its own shift and its own change in spread.
    """

    n_hubs: int = 20
    """The most hubs. Few cells get fewer."""
    epsilon: float = 0.05
    """The blur of the couplings, relative to the mean cost."""

    def estimate(self, samples: Sequence[Sample], rng: np.random.Generator, device: Device) -> LocallyAffine:
        require_count(self.n_hubs, "n_hubs")
        pooled = Sample.pooled(samples)
        hubs, carried = Hubs.of(pooled.x, pooled.a, min(self.n_hubs, _supported_hubs(pooled)), rng), []
        for sample in samples:
            # Both clusters have passed through a coupling, so they are equally blurred.
            anchors, weights = _anchors(sample, len(samples))
            shares, plans = (
                hubs.shares(anchors) * sample.size,
                _couplings(anchors, weights, sample, self.epsilon, device),
            )
            carried.append([plan.push(shares) + 1e-12 for plan in plans])
        members = [np.concatenate(side) for side in zip(*carried, strict=True)]
        sizes, prior = members[0].sum(0), _PRIOR_CELLS_PER_DIMENSION * pooled.x.shape[1]
        means, covariances = [], []
        for points, weights in zip((pooled.x, pooled.y), members, strict=True):
            # Most cells are all but absent from a hub.
            kept = ((points[rows := hub > 1e-3 * hub.mean()], hub[rows]) for hub in np.ascontiguousarray(weights.T))
            mean, covariance = map(np.stack, zip(*(moments(*hub) for hub in kept), strict=True))
            scatter = covariance * sizes[:, None, None]
            means.append(mean)
            covariances.append(scatter + prior * scatter.sum(0) / sizes.sum())  # a small hub borrows from the rest
        stretches = stretch_between(covariances[0], covariances[1], sizes.sum())
        radii = np.sqrt(np.trace(covariances[0], axis1=1, axis2=2) / (sizes + prior))
        return LocallyAffine(hubs, means[0], means[1], stretches, _REACH * radii + 1e-300)


def _supported_hubs(sample: Sample) -> int:
    """Distinct types hold their variance in few dimensions, and so get more hubs than one diffuse cloud."""
    covariance = moments((sample.x - sample.x[0]) / np.sqrt(spread(sample.x, sample.a)), sample.a)[1]
    dimensions = max(1, np.trace(covariance) ** 2 / (np.vdot(covariance, covariance) + 1e-300))
    return max(1, round((sample.size / (_ONE_HUB * dimensions)) ** 2))


def _anchors(sample: Sample, n_samples: int) -> tuple[Array, Array]:
    """Weighted control cells that stand for all of them, so that time is linear in the cells."""
    return summary(sample.x, sample.a, max(_ANCHORS // n_samples, _FEWEST_ANCHORS))[:2]


def _couplings(anchors: Array, weights: Array, sample: Sample, epsilon: float, device: Device) -> list[Coupling]:
    """From the anchors to all control cells and to all treated cells, at one blur. The anchors' noise is in both."""
    require_positive(epsilon, "epsilon")
    scale = (spread(sample.x, sample.a) + spread(sample.y, sample.b)) / 2  # the mean cost, once the means agree
    problems = (
        pose(
            PointCloud(anchors - weights @ anchors, p - w @ p), weights, w, epsilon=epsilon, scale=scale, device=device
        )
        for p, w in ((sample.x, sample.a), (sample.y, sample.b))
    )
    return [solve_problem(problem, _TOL) for problem in problems]
