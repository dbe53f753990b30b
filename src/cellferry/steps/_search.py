"""Neighbour search for the matchings: on the transport kernel, or by pynndescent for the metrics that it lacks."""

from typing import get_args

import numpy as np

from ..ot import PointCloud
from ..ot._kernel import Ban
from ..ot._neighbors import cheapest
from ..ot._types import Array, Device, Metric


def search(
    x: Array, y: Array, k: int, metric: str, bans: tuple[Ban, ...] = (), device: Device = "cpu"
) -> tuple[Array, Array]:
    """The `k` nearest allowed points of `y` to each of `x`, and their distances; padded with -1 and inf."""
    if metric in get_args(Metric):
        cloud = PointCloud(x, y, "sqeuclidean" if metric == "euclidean" else metric)  # type: ignore[arg-type]
        indices, costs = cheapest(cloud.banning(*bans), k, device, roughly=True)
        return indices, np.sqrt(costs) if metric == "euclidean" else costs
    return _descend(x, y, k, metric, bans)


def _descend(x: Array, y: Array, k: int, metric: str, bans: tuple[Ban, ...]) -> tuple[Array, Array]:
    """pynndescent knows no bans, so it finds spare candidates, and the forbidden ones are dropped."""
    from pynndescent import NNDescent  # compiles for seconds

    wanted = min(len(y), k * (2 if bans else 1) + 1)
    index = NNDescent(y, metric, n_neighbors=min(30, len(y)), random_state=0)
    found, distances = index.query(x, wanted, epsilon=0.15)
    distances = np.where(found < 0, np.inf, distances)
    for ban in bans:
        distances[ban.covers(np.arange(len(x))[:, None], found)] = np.inf
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    padding = (0, 0), (0, k - order.shape[1])
    distances = np.pad(np.take_along_axis(distances, order, 1), padding, constant_values=np.inf)
    return np.where(distances < np.inf, np.pad(np.take_along_axis(found, order, 1), padding), -1), distances
