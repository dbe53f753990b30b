"""Exact nearest neighbours among very many cells, without a look at the regions that are too far to hold any."""

import numpy as np

from ..ot import PointCloud
from ..ot._hubs import k_means
from ..ot._kernel import Ban
from ..ot._neighbors import cheapest
from ..ot._threads import blocks, run_all, serial_blas
from ..ot._types import Array

# Each region that a cell visits has a fixed price, so they are few.
_ROOT_PER_REGION, _FEWEST_REGIONS = 40, 6
_BLOCK_CELLS = 2**14


def nearest(x: Array, y: Array, k: int, *bans: Ban) -> tuple[Array, Array]:
    """For each of `x`, its `k` nearest allowed points of `y` and their squared distances, padded with -1 and inf."""
    if (count := int(len(y) ** 0.5 / _ROOT_PER_REGION)) < _FEWEST_REGIONS:
        return cheapest(PointCloud(x, y).banning(*bans), k)
    homes, regions, gaps = _regions(x, y, count)
    indices, costs = np.full((len(x), k), -1), np.full((len(x), k), np.inf)

    def search(rows: Array, columns: Array) -> tuple[Array, Array]:
        cloud = PointCloud(x[rows], y.take(columns, 0)).banning(*(ban.take(rows, columns) for ban in bans))
        found, prices = cheapest(cloud, k)
        return np.append(columns, -1)[found], prices

    for region, columns in enumerate(regions):
        if len(rows := np.flatnonzero(homes == region)) and len(columns):
            indices[rows], costs[rows] = search(rows, columns)
    for region, columns in enumerate(regions):
        if len(rows := np.flatnonzero((homes != region) & (gaps[:, region] ** 2 <= costs[:, -1]))) and len(columns):
            found, prices = search(rows, columns)
            found, prices = np.hstack([indices[rows], found]), np.hstack([costs[rows], prices])
            best = np.argsort(prices, axis=1, kind="stable")[:, :k]
            indices[rows], costs[rows] = np.take_along_axis(found, best, 1), np.take_along_axis(prices, best, 1)
    return indices, costs


def _regions(x: Array, y: Array, count: int) -> tuple[Array, list[Array], Array]:
    """The k-means region of each of `x`, the points of `y` in each, and for `x` × regions a bound on their distance."""
    sample = y[:: 1 + len(y) // 4096]
    middle, unit = sample.mean(0, dtype=float), np.sqrt(sample.var(0, dtype=float).sum()) or 1
    centres = unit * k_means((sample - middle) / unit, count, np.random.default_rng(0)).astype(float)

    def scores(points: Array) -> Array:
        """Highest for the nearest centre. A difference of two is a position along the line between their centres."""
        return (points - middle) @ centres.T - (centres**2).sum(1) / 2

    def margins(part: slice) -> tuple[Array, Array]:
        own = scores(y[part])
        codes = own.argmax(1)
        own = own.max(1, keepdims=True) - own
        return codes, np.stack([own[codes == code].min(0, initial=np.inf) for code in range(len(centres))], axis=1)

    with serial_blas():
        codes, least = zip(*run_all(margins, blocks(len(y), _BLOCK_CELLS)), strict=True)
        own = scores(x)
    homes, every = own.argmax(1), np.concatenate(codes)
    lengths = np.linalg.norm(centres[:, None] - centres, axis=2) + 1e-9 * unit
    gaps = (own.max(1, keepdims=True) - own + np.min(least, axis=0)[homes]) / lengths[homes]
    return homes, [np.flatnonzero(every == code) for code in range(len(centres))], gaps
