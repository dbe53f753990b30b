"""Nearest neighbours as matchings."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ..ot import SparseCoupling
from ..ot._checks import as_points, require_count
from ..ot._coupling import from_rows
from ..ot._kernel import Ban
from ..ot._types import Array, Device
from ._matching import Matching, Pair
from ._search import search

_IN_ALL = 10


@dataclass(frozen=True)
class BalancedNeighbors(Matching):
    """Matches every cell to its `k` nearest in the other batch, however far they are, as BBKNN does.

    By default a cell gets 10 matches in all, and at least 3 in each batch.
    `metric` is one of `cellferry.ot`'s, or any that pynndescent knows. All matches have equal mass,
    and the coupling's cost is their mean distance.
    """

    one_way: ClassVar[bool] = True

    k: int | None = None
    metric: str = "euclidean"
    device: Device = "cpu"

    def among(self, n_others: int) -> "BalancedNeighbors":
        return self if self.k is not None else replace(self, k=max(3, _IN_ALL // max(n_others, 1)))

    def match(self, pair: Pair) -> SparseCoupling:
        require_count(k := _IN_ALL if self.k is None else self.k, "k")
        x, y = as_points(pair.x, "x"), as_points(pair.y, "y")
        return _coupling(*search(x, y, min(k, len(y)), self.metric, pair.bans, self.device), len(y))


@dataclass(frozen=True)
class MutualNeighbors(Matching):
    """Matches two cells if each is among the other's `k` nearest in its batch. See `BalancedNeighbors`."""

    k: int = 20
    metric: str = "euclidean"
    device: Device = "cpu"

    def match(self, pair: Pair) -> SparseCoupling:
        require_count(self.k, "k")
        x, y = as_points(pair.x, "x"), as_points(pair.y, "y")
        forward, distances = search(x, y, min(self.k, len(y)), self.metric, pair.bans, self.device)
        # Only a target that some source chose can be in a mutual pair.
        chosen = np.flatnonzero(np.bincount(forward.ravel() + 1, minlength=len(y) + 1)[1:])
        if not len(chosen):
            return _coupling(forward, distances, len(y))
        bans = tuple(Ban(ban.columns[chosen], ban.rows, ban.equal) for ban in pair.bans)
        backward: Array = np.full((len(y), min(self.k, len(x))), -1, np.int32)
        backward[chosen] = search(y[chosen], x, backward.shape[1], self.metric, bans, self.device)[0]
        sources = np.arange(len(x), dtype=np.int32)[:, None]
        mutual = np.column_stack([(backward.take(targets, axis=0) == sources).any(1) for targets in forward.T])
        return _coupling(np.where(mutual, forward, -1), distances, len(y))


def _coupling(targets: Array, distances: Array, n_targets: int) -> SparseCoupling:
    count = int(np.count_nonzero(targets >= 0)) or 1
    matrix = from_rows(targets, np.full(targets.shape, 1 / count), n_targets)
    return SparseCoupling(matrix, float(distances[targets >= 0].sum() / count))
