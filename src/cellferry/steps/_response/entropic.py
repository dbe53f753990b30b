"""Maps that are read from entropic couplings, one within each patient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...ot import Coupling, PointCloud
from ...ot._checks import require_count, require_positive
from ...ot._solve import pose, solve_problem
from ...ot._types import Array, Device
from .base import FittedMap, Hubs, Sample, TransportMap, smoother, spread
from .gaussian import Affine, gaussian_map, moments, stretch_between

# A map averages over hundreds of cells, so a finer solve does not change it.
_TOL = 5e-3
_PRIOR_CELLS_PER_DIMENSION = 2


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
        affine, displacements = gaussian_map(pooled), []
        for sample in samples:
            moved = affine.move(sample.x)
            own, cross = _couplings(replace(sample, x=moved), self.epsilon, device)
            displacements.append(cross.barycenters(sample.y - affine.target) - own.barycenters(moved - affine.target))
        return Smoothed(
            affine,
            pooled.x,
            np.log(pooled.a + 1e-300),
            np.concatenate(displacements),
            self.epsilon * spread(pooled.x, pooled.a),
        )


@dataclass(frozen=True)
class LocallyAffine(FittedMap):
    """Each hub has an affine map, and a cell follows those of the hubs near it."""

    hubs: Hubs
    sources: Array
    targets: Array
    stretches: Array

    def move(self, points: Array, device: Device) -> Array:
        shares, centre = self.hubs.shares(points), self.sources.mean(0)
        moved = shares @ (self.targets - np.einsum("kd,kde->ke", self.sources - centre, self.stretches))
        centred = points - centre
        for share, stretch in zip(shares.T, self.stretches, strict=True):
            moved += share[:, None] * (centred @ stretch)
        return moved


@dataclass(frozen=True)
class FactoredMap(TransportMap):
    """Transport through hubs, which averages out the noise of single cells.

    A hub is a soft cluster of control cells. The couplings carry it to a cluster of treated cells, and the hub's
    map is the Gaussian one between the two. So each type gets its own shift and its own change in spread.
    """

    n_hubs: int = 20
    epsilon: float = 0.05
    """The blur of the couplings, relative to the mean cost."""

    def estimate(self, samples: Sequence[Sample], rng: np.random.Generator, device: Device) -> LocallyAffine:
        require_count(self.n_hubs, "n_hubs")
        pooled = Sample.pooled(samples)
        hubs, carried = Hubs.of(pooled.x, pooled.a, self.n_hubs, rng), []
        for sample in samples:
            # Both clusters have passed through a coupling, so they are equally blurred.
            shares = hubs.shares(sample.x) * sample.size
            carried.append([plan.push(shares) + 1e-12 for plan in _couplings(sample, self.epsilon, device)])
        members = [np.concatenate(side) for side in zip(*carried, strict=True)]
        sizes, prior = members[0].sum(0), _PRIOR_CELLS_PER_DIMENSION * pooled.x.shape[1]
        means, covariances = [], []
        for points, weights in zip((pooled.x, pooled.y), members, strict=True):
            mean, covariance = map(np.stack, zip(*(moments(points, hub) for hub in weights.T), strict=True))
            scatter = covariance * sizes[:, None, None]
            means.append(mean)
            covariances.append(scatter + prior * scatter.sum(0) / sizes.sum())  # a small hub borrows from the rest
        stretches = np.stack([stretch_between(a, b, sizes.sum()) for a, b in zip(*covariances, strict=True)])
        return LocallyAffine(hubs, means[0], means[1], stretches)


def _couplings(sample: Sample, epsilon: float, device: Device) -> tuple[Coupling, Coupling]:
    """Of the control cells with themselves and with the treated cells, at one blur."""
    require_positive(epsilon, "epsilon")
    # A shift changes no plan, so it must not count toward the mean cost.
    x, y = sample.x - sample.a @ sample.x, sample.y - sample.b @ sample.y
    cross = pose(PointCloud(x, y), sample.a, sample.b, epsilon=epsilon, device=device)
    return solve_problem(replace(cross, cost=PointCloud(x, x), b=cross.a), _TOL), solve_problem(cross, _TOL)
