"""Factored couplings (Forrow et al. 2019): transport through a few hubs, which averages out sampling noise."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ._checks import as_points, require_count
from ._costs import PointCloud
from ._coupling import Convergence, safe_inverse
from ._entropic import EntropicCoupling
from ._hubs import hub_kernel, k_means, rebalance
from ._low_rank_coupling import LowRankCoupling
from ._sinkhorn import sinkhorn
from ._solve import TOL, pose
from ._threads import serial_blas
from ._types import Array, Device, Seed

_BALANCING_STEPS, _BALANCED = 100, 0.01


class FactoredCoupling(LowRankCoupling):
    """A coupling through hubs. Each hub stands for a soft cluster of the sources, and one of the targets."""

    def __init__(
        self,
        sides: tuple[EntropicCoupling, EntropicCoupling],
        clouds: tuple[Array, Array],
        hubs: Array,
        report: Convergence,
    ) -> None:
        self.hubs, self._sides, self._clouds = hubs, sides, clouds
        q, r = (side.to_dense() for side in sides)
        means = [(plan * safe_inverse(plan.sum(0))).T @ cloud for plan, cloud in zip((q, r), clouds, strict=True)]
        self.shifts: Array = means[1] - means[0]
        """From each source cluster's mean to its target cluster's."""
        super().__init__(q, r, np.nan, report)
        scatter = sum(
            plan.sum(1) @ ((cloud - cloud.mean(0)) ** 2).sum(1) - plan.sum(0) @ ((mean - cloud.mean(0)) ** 2).sum(1)
            for plan, cloud, mean in zip((q, r), clouds, means, strict=True)
        )
        self._cost = self.squared_distance + max(float(scatter), 0)

    @property
    def squared_distance(self) -> float:
        """An estimate of the squared Wasserstein distance between the distributions behind the points.

        It counts only the clusters' shifts. `cost` adds the scatter within them, which is mostly sampling noise.
        """
        return float(self.weights @ (self.shifts**2).sum(1))

    @cached_property
    def T(self) -> FactoredCoupling:
        return FactoredCoupling(self._sides[::-1], self._clouds[::-1], self.hubs, self.convergence)

    def transport(self, points: ArrayLike) -> Array:
        """Move source points, seen or not, by their hubs' shifts. Variation within a cluster is kept."""
        points = as_points(points, "points")
        return points + self._sides[0].extend(points, self.shifts)


def solve_factored(
    x: ArrayLike,
    y: ArrayLike,
    *,
    n_hubs: int = 10,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    epsilon: float = 0.02,
    tol: float = TOL,
    max_iter: int = 500,
    rng: Seed = 0,
    device: Device = "cpu",
) -> FactoredCoupling:
    """Couple `x` and `y` through the `n_hubs` weighted points that are nearest to both in Wasserstein distance.

    The hubs and their weights are learned by alternating entropic transport with moving each hub to the
    mean of what it receives, until their scatter changes by less than `tol` / 10 of the total a round.
    `rng` seeds the first hubs; the other parameters are those of `solve`, except that `epsilon` is relative
    to the mean cost once the clouds' means are aligned.
    """
    cloud = PointCloud(x, y)
    require_count(n_hubs, "n_hubs")
    require_count(max_iter, "max_iter")
    if not epsilon > 0:
        raise ValueError(f"A factored coupling needs epsilon > 0, not {epsilon}.")
    problem = pose(cloud, a, b, epsilon=epsilon)
    clouds, weights = (cloud.x, cloud.y), (problem.a, problem.b)
    # A shift of either cloud changes no plan, so the hubs are found between the centred clouds.
    centres = [w @ points for w, points in zip(weights, clouds, strict=True)]
    pooled, masses = np.concatenate([cloud.x - centres[0], cloud.y - centres[1]]), np.concatenate(weights)
    radius = np.sqrt(masses @ (pooled**2).sum(1)) or 1.0
    bounds = np.cumsum([0, *cloud.shape])
    with serial_blas():
        found, hub_weights, report = _barycenter(
            pooled / radius, masses, bounds, n_hubs, epsilon, tol, max_iter, rng, device
        )
    hubs = found * radius + (centres[0] + centres[1]) / 2
    total = problem.total
    first, second = (
        sinkhorn(
            pose(
                PointCloud(points, hubs),
                w * total,
                hub_weights * total,
                epsilon=epsilon,
                scale=radius**2,
                device=device,
            ),
            tol,
            2000,
        )
        for points, w in zip(clouds, weights, strict=True)
    )
    report = next((part for part in (first.convergence, second.convergence) if not part.converged), report)
    report.warn_if_short("The factored coupling", "Raise max_iter, epsilon or tol.")
    return FactoredCoupling((first, second), clouds, hubs, report)


def _barycenter(
    points: Array,
    masses: Array,
    bounds: Array,
    n_hubs: int,
    epsilon: float,
    tol: float,
    max_iter: int,
    rng: Seed,
    device: Device,
) -> tuple[Array, Array, Convergence]:
    points = points.astype(np.float32)
    hubs = k_means(points[masses > 0], n_hubs, np.random.default_rng(rng))
    weighted = (np.column_stack([points, np.ones(len(points))]) * masses[:, None]).astype(np.float32)
    log_v, scatter, trace = np.zeros((2, len(hubs))), np.inf, []
    for _ in range(max_iter):
        kernel = hub_kernel(points, hubs, epsilon, device)
        for _ in range(_BALANCING_STEPS):
            sums = kernel.spread(log_v, weighted, bounds).astype(float)
            received = sums[..., -1] + 1e-12
            # The weights are free, and the best ones are the geometric mean of what the two sides send.
            log_v = rebalance(log_v, received, np.sqrt(received.prod(0)))
            log_v -= log_v.mean(0)
            if np.abs(received[0] - received[1]).sum() < _BALANCED:
                break
        hubs = ((sums[..., :-1].sum(0) + 2e-12 * hubs) / received.sum(0)[:, None]).astype(np.float32)
        previous, scatter = scatter, 1 - received.sum(0) @ (hubs**2).sum(1)
        trace.append(float(abs(previous - scatter)))
        if trace[-1] <= tol / 10:
            break
    report = Convergence(trace[-1] <= tol / 10, len(trace), trace[-1], tol / 10, tuple(trace))
    hub_weights = received.sum(0)
    used = hub_weights > 1e-9
    return hubs[used].astype(float), hub_weights[used] / hub_weights[used].sum(), report
