"""Optimal transport as a matching."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..ot import Cost, Coupling, MatrixCost, PointCloud, SparseCoupling, solve
from ..ot._solve import TOL, Rho
from ..ot._types import Array, Device, Metric
from ._matching import Matching, Pair

PRESETS: dict[str, dict[str, Any]] = {
    "exact": {"epsilon": 0.0},
    "entropic": {"epsilon": 0.01},
    "unbalanced": {"epsilon": 0.01, "rho": 0.1},
    "partial": {"epsilon": 0.0, "mass": 0.8},
}


@dataclass(frozen=True)
class Transport(Matching):
    """Matches two batches by `cellferry.ot.solve`, whose parameters these are.

    `cost` replaces the metric: for each batch's name, a matrix of its cells × the reference's, both in the
    input's order.
    """

    epsilon: float = PRESETS["entropic"]["epsilon"]
    rho: Rho = None
    mass: float | None = None
    metric: Metric = "sqeuclidean"
    cost: Mapping[str, ArrayLike] | None = field(default=None, repr=False)
    tol: float = TOL
    max_iter: int | None = None
    device: Device = "cpu"

    @property
    def needs_shared_space(self) -> bool:
        return self.cost is None

    def match(self, pair: Pair) -> Coupling:
        cost = self._cost(pair).banning(*pair.bans)
        a, b = (None, None) if pair.labels is None else feasible_weights(*pair.labels)
        if a is not None and not a.any():
            return SparseCoupling(cost.shape)
        options = {name: getattr(self, name) for name in ("epsilon", "rho", "mass", "tol", "max_iter", "device")}
        return solve(cost=cost, a=a, b=b, **options)

    def _cost(self, pair: Pair) -> Cost:
        if self.cost is None:
            return PointCloud(pair.x, pair.y, self.metric)
        return given_cost(self.cost, pair)


def given_cost(costs: Mapping[str, ArrayLike], pair: Pair) -> Cost:
    """The user's matrix for a batch, in the order of the pair."""
    if pair.ranks is None:
        raise ValueError("A cost matrix relates a batch to the reference, so it needs TransportCorrection.")
    matrices = {str(name): matrix for name, matrix in costs.items()}
    if pair.source not in matrices:
        raise KeyError(f"cost has no matrix for batch {pair.source!r}, only for {list(matrices)}.")
    cost = MatrixCost(matrices[pair.source])
    if cost.shape != (len(pair.x), len(pair.y)):
        raise ValueError(
            f"The cost of batch {pair.source!r} has shape {cost.shape}, but must be its {len(pair.x)} cells "
            f"× the reference's {len(pair.y)}."
        )
    return cost.take(*pair.ranks)


def feasible_weights(source: Array, target: Array) -> tuple[Array, Array]:
    """Marginals that labels cannot put out of reach: each source spreads an even mass over its allowed targets."""
    kinds = max(source.max(), target.max()) + 2
    sources, targets = np.bincount(source + 1, minlength=kinds), np.bincount(target + 1, minlength=kinds)
    partners = np.append(len(target), targets[1:] + targets[0])
    each = np.divide(sources, partners, out=np.zeros(kinds), where=partners > 0)
    received = np.append(each.sum(), each[1:] + each[0])
    return (partners[source + 1] > 0) / len(source), received[target + 1] / len(source)
