"""Nearest neighbours on the transport kernel."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._checks import require_count
from ._costs import PointCloud
from ._hubs import hub_kernel, k_means
from ._kernel import Ban
from ._threads import run_all
from ._types import Array, Device, Metric

_SPARE = 1
_EXACT_UP_TO = {"cpu": 8_000, "cuda": 300_000}
_REGIONS_SEARCHED = 4


def nearest_neighbors(
    x: ArrayLike, y: ArrayLike | None = None, *, k: int = 15, metric: Metric = "euclidean", device: Device = "cpu"
) -> tuple[Array, Array]:
    """For each point of `x`, its exact `k` nearest in `y`, or among the other points of `x`.

    Returns their indices and distances, as points × k and nearest first. Memory is linear in the points.
    """
    require_count(k, "k")
    cloud = PointCloud(x, x if y is None else y, "sqeuclidean" if metric == "euclidean" else metric)
    if k > (available := cloud.shape[1] - (y is None)):
        raise ValueError(f"k is {k}, but there are only {available} points to choose from.")
    indices, costs = cheapest(cloud.banning(not_itself(cloud.shape[0])) if y is None else cloud, k, device)
    return indices, np.sqrt(costs) if metric == "euclidean" else costs


def not_itself(n: int) -> Ban:
    """Forbids a point to pair with itself."""
    return Ban(np.arange(n), np.arange(n), equal=True)


def cheapest(cloud: PointCloud, k: int, device: Device = "cpu") -> tuple[Array, Array]:
    """Each row's `k` cheapest allowed columns and their exact costs, padded with -1 and inf."""

    def search(rows: Array, dtype: Any) -> tuple[Array, Array]:
        kernel = cloud.take(rows).kernel(cloud.unit, dtype, device)
        found, _ = kernel.strongest(np.zeros(cloud.shape[1]), k + _SPARE)
        costs = cloud.entries(np.repeat(rows, k + _SPARE), np.maximum(found, 0).ravel()).reshape(found.shape)
        costs[found < 0] = np.inf
        shuffled = np.flatnonzero((costs[:, 1:] < costs[:, :-1]).any(1))
        order = np.argsort(costs[shuffled], axis=1, kind="stable")
        found[shuffled], costs[shuffled] = (np.take_along_axis(values[shuffled], order, 1) for values in (found, costs))
        return found, costs

    indices, costs = search(np.arange(cloud.shape[0]), np.float32)
    # Where the spare candidates are within float32's rounding of the k-th, a closer point may have been missed.
    sizes = np.abs(cloud.rows) + cloud.unit * (cloud.left**2).sum(1) + abs(cloud.columns.min()) + costs[:, k - 1]
    if len(doubtful := np.flatnonzero(costs[:, -1] < costs[:, k - 1] + 2e-6 * sizes)):
        indices[doubtful], costs[doubtful] = search(doubtful, np.float64)
    return indices[:, :k], costs[:, :k]


def rough_neighbors(
    points: Array, k: int, bans: tuple[Ban, ...], device: Device = "cpu", wanted: Array | None = None
) -> Array:
    """Most of each point's `k` nearest allowed points, in near-linear time; -1 pads a short list.

    The points are centred and of order 1. Each looks only at the points that count its k-means region among
    their nearest few. With `wanted`, a mask, the other points get empty lists.
    """
    n = len(points)

    def search(rows: Array, columns: Array) -> Array:
        centre = points[rows[:: 1 + len(rows) // 64]].mean(0)
        local = tuple(ban.take(rows, columns) for ban in bans)
        kernel = hub_kernel(points.take(rows, 0) - centre, points.take(columns, 0) - centre, 1.0, device, local)
        return np.append(columns, -1)[kernel.strongest(np.zeros(len(columns)), k)[0]]

    def fill(rows: Array, columns: Array) -> None:
        if len(rows := rows if wanted is None else rows[wanted[rows]]):
            indices[rows] = search(rows, columns)

    indices = np.full((n, k), -1, np.int32)
    if n * (n if wanted is None else np.count_nonzero(wanted)) <= _EXACT_UP_TO[device] ** 2:
        fill(np.arange(n), np.arange(n))
        return indices
    size = max(_EXACT_UP_TO[device] // 20, int(0.75 * np.sqrt(n)))
    centres = k_means(points, n // size, np.random.default_rng(0))
    regions = hub_kernel(points, centres, 1.0, device).strongest(np.zeros(len(centres)), _REGIONS_SEARCHED)[0]
    residents, visitors = _members(regions[:, :1], len(centres)), _members(regions, len(centres))
    run_all(lambda region: fill(residents[region], visitors[region]), range(len(centres)))
    return indices


def _members(regions: Array, count: int) -> list[Array]:
    """For each region, the rows that list it."""
    flat = (regions.ravel() + 1).astype(np.uint16)  # for numpy's radix sort; 0 is the padding
    rows = np.argsort(flat, kind="stable") // regions.shape[1]
    return np.split(rows, np.cumsum(np.bincount(flat, minlength=count + 1))[:-1])[1:]
