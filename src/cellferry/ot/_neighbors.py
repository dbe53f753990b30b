"""Nearest neighbours on the transport kernel."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._checks import require_count
from ._costs import PointCloud
from ._kernel import Ban
from ._rough_search import pays_to_be_rough, rough_neighbors
from ._threads import blocks, run_all
from ._types import Array, Device, Metric

_SPARE = 1
_CARE = 2.5
_MOST_BLOCKS, _FEWEST_ROWS = 64, 1250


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


def cheapest(cloud: PointCloud, k: int, device: Device = "cpu", *, roughly: bool = False) -> tuple[Array, Array]:
    """Each row's `k` cheapest allowed columns and their exact costs, padded with -1 and inf.

    `roughly` lets a large search take near-linear time, and miss about one neighbour in a hundred.
    """
    (n, m), guesses = cloud.shape, None
    if roughly and pays_to_be_rough(n, m, device, _CARE):
        x, y = (((side - cloud.placed[1].mean(0)) / cloud.unit**0.5).astype(np.float32) for side in cloud.placed)
        guesses = rough_neighbors(x, y, k + _SPARE, cloud.bans, device, _CARE)
    indices, costs = np.empty((n, k), np.int32), np.empty((n, k))

    def search(rows: Array, dtype: Any) -> Array:
        return cloud.take(rows).kernel(cloud.unit, dtype, device).strongest(np.zeros(m), k + _SPARE)[0]

    def priced(rows: Array, found: Array) -> tuple[Array, Array]:
        prices = cloud.entries(np.repeat(rows, k + _SPARE), np.maximum(found, 0).ravel()).reshape(found.shape)
        prices[found < 0] = np.inf
        shuffled = np.flatnonzero((prices[:, 1:] < prices[:, :-1]).any(1))
        order = np.argsort(prices[shuffled], axis=1, kind="stable")
        found[shuffled], prices[shuffled] = (np.take_along_axis(both[shuffled], order, 1) for both in (found, prices))
        return found, prices

    def fill(part: slice) -> None:
        rows = np.arange(part.start, part.stop)
        found, prices = priced(rows, search(rows, np.float32) if guesses is None else guesses[part])
        # Where the spare candidates are within float32's rounding of the k-th, a closer point may have been missed.
        lengths = np.einsum("id,id->i", cloud.left[part], cloud.left[part])
        sizes = np.abs(cloud.rows[part]) + cloud.unit * lengths + abs(cloud.columns.min()) + prices[:, k - 1]
        again = prices[:, -1] < prices[:, k - 1] + 2e-6 * sizes
        if guesses is not None:
            again |= found[:, k - 1] < 0
        if again.any():
            found[again], prices[again] = priced(rows[again], search(rows[again], np.float64))
        indices[part], costs[part] = found[:, :k], prices[:, :k]

    # Blocks put the checks on the threads too. A GPU wants all rows at once.
    run_all(fill, blocks(n, n if device == "cuda" else max(-(-n // _MOST_BLOCKS), _FEWEST_ROWS)))
    return indices, costs
