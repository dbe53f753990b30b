"""Nearest neighbours as matchings."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numba import njit

from ..ot import SparseCoupling
from ..ot._checks import as_points, require_count
from ..ot._coupling import from_rows
from ..ot._kernel import Ban
from ..ot._threads import for_numba
from ..ot._types import Array, Device
from ._matching import Matching, Pair
from ._search import search


@dataclass(frozen=True)
class _Neighbors(Matching):
    k: int | None = None
    metric: str = "euclidean"
    device: Device = "cpu"

    usual_k: ClassVar[int]

    def among(self, n_others: int) -> Matching:
        """With many batches, each needs to supply fewer matches."""
        return replace(self, k=self.k if self.k is not None else max(2 * self.usual_k // max(n_others, 2), 3))

    def _forward(self, pair: Pair) -> tuple[Array, Array, int]:
        require_count(k := self.usual_k if self.k is None else self.k, "k")
        return *search(pair.x, pair.y, min(k, len(pair.y)), self.metric, pair.bans, self.device), k


@dataclass(frozen=True)
class BalancedNeighbors(_Neighbors):
    """Matches every cell to its `k` nearest (5) in the other batch, however far they are, as BBKNN does.

    `metric` is one of `cellferry.ot`'s, or any that pynndescent knows. All matches have equal mass,
    and the coupling's cost is their mean distance.
    """

    one_way: ClassVar[bool] = True
    usual_k: ClassVar[int] = 5

    def match(self, pair: Pair) -> SparseCoupling:
        return _coupling(*self._forward(_checked(pair))[:2], len(pair.y))


@dataclass(frozen=True)
class MutualNeighbors(_Neighbors):
    """Matches two cells if each is among the other's `k` nearest (20) in its batch. See `BalancedNeighbors`."""

    usual_k: ClassVar[int] = 20

    def match(self, pair: Pair) -> SparseCoupling:
        pair = _checked(pair)
        forward, distances, k = self._forward(pair)
        n, m = len(pair.x), len(pair.y)
        # Only a target that some source chose can be in a mutual pair.
        chosen = np.flatnonzero(np.bincount(forward.ravel() + 1, minlength=m + 1)[1:])
        if not len(chosen):
            return _coupling(forward, distances, m)
        bans = tuple(Ban(ban.columns[chosen], ban.rows, ban.equal) for ban in pair.bans)
        backward: Array = np.full((m, min(k, n)), -1, np.int32)
        backward[chosen] = search(pair.y[chosen], pair.x, min(k, n), self.metric, bans, self.device)[0]
        _keep_mutual(forward := for_numba(forward, np.int32), backward)
        return _coupling(forward, distances, m)


@njit(cache=True, nogil=True)
def _keep_mutual(forward: Array, backward: Array) -> None:
    for i in range(forward.shape[0]):
        for place in range(forward.shape[1]):
            j, chosen_back = forward[i, place], False
            for other in range(backward.shape[1]):
                chosen_back |= backward[j, other] == i
            forward[i, place] = j if chosen_back else -1


def _checked(pair: Pair) -> Pair:
    return replace(pair, x=as_points(pair.x, "x"), y=as_points(pair.y, "y"))


def _coupling(targets: Array, distances: Array, n_targets: int) -> SparseCoupling:
    count = int(np.count_nonzero(targets >= 0)) or 1
    matrix = from_rows(targets, np.full(targets.shape, 1 / count), n_targets)
    return SparseCoupling(matrix, float(distances[targets >= 0].sum() / count))
