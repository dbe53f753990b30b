"""A plan held as two thin factors."""

from functools import cached_property

import numpy as np

from ._costs import FactoredCost
from ._coupling import Convergence, Coupling, safe_inverse
from ._types import Array


class LowRankCoupling(Coupling):
    """P = Q diag(1 / weights) Rᵀ, where the columns of Q and of R both sum to the hubs' weights."""

    def __init__(self, q: Array, r: Array, cost: float, convergence: Convergence) -> None:
        self.q, self.r, self._cost, self.convergence = q, r, cost, convergence
        self.shape = len(q), len(r)
        self.weights: Array = np.sqrt(q.sum(0) * r.sum(0))
        self._into_targets = r * safe_inverse(self.weights)

    @cached_property
    def marginals(self) -> tuple[Array, Array]:
        return self.q @ self._into_targets.sum(0), self._into_targets @ self.q.sum(0)

    @property
    def cost(self) -> float:
        return self._cost

    @cached_property
    def T(self) -> LowRankCoupling:
        return LowRankCoupling(self.r, self.q, self._cost, self.convergence)

    def _barycenters(self, values: Array) -> Array:
        return (self.q * safe_inverse(self.marginals[0])[:, None]) @ (self._into_targets.T @ values)

    def _push(self, values: Array) -> Array:
        return self._into_targets @ (self.q.T @ values)

    def _dense(self) -> Array:
        return self.q @ self._into_targets.T

    def _heaviest(self, k: int) -> tuple[Array, Array]:
        kernel = FactoredCost(self.q, self._into_targets).kernel(1.0, np.float64)
        columns, masses = kernel.strongest(np.zeros(self.shape[1]), k)  # its exponents are the entries
        return np.where(masses > 0, columns, -1), masses
