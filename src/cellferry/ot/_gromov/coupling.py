"""The result of a Gromov-Wasserstein solve, and a coarse one as the start of a finer."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from .._coupling import Convergence, Coupling
from .._types import Array
from .problem import GromovLoss


class GromovCoupling(Coupling):
    """A plan with its loss. `barycenters` carries the targets' features to the sources, and `T.barycenters` back.

    Attributes
    ----------
    plan
        The implicit, sparse or low-rank plan underneath, for weights that total 1.
    history
        The loss after each outer step.
    bound
        The two-plan loss that the descent minimises. It equals `loss` where the two plans agree.
    mean_cost
        The `cost` of the independent plan: the unit of epsilon and rho.
    """

    def __init__(
        self,
        plan: Coupling,
        history: tuple[GromovLoss, ...],
        bound: GromovLoss,
        mean_cost: float,
        total: float,
        convergence: Convergence,
    ) -> None:
        self.plan, self.history, self.bound, self.mean_cost = plan, history, bound, mean_cost
        self.shape, self.convergence, self.total = plan.shape, convergence, total

    @property
    def loss(self) -> GromovLoss:
        """The loss of this plan, term by term, for weights that total 1."""
        return self.history[-1]

    @cached_property
    def marginals(self) -> tuple[Array, Array]:
        return self.total * self.plan.marginals[0], self.total * self.plan.marginals[1]

    @property
    def cost(self) -> float:
        """The linear and quadratic terms of the loss together."""
        return self.loss.linear + self.loss.quadratic

    @cached_property
    def T(self) -> GromovCoupling:
        bound, *history = (
            replace(loss, source_marginal=loss.target_marginal, target_marginal=loss.source_marginal)
            for loss in (self.bound, *self.history)
        )
        return GromovCoupling(self.plan.T, tuple(history), bound, self.mean_cost, self.total, self.convergence)

    def to_sparse(self, k: int | None = None) -> sparse.csr_matrix:
        return self.plan.to_sparse(k) * self.total

    def _barycenters(self, values: Array) -> Array:
        return self.plan._barycenters(values)

    def _push(self, values: Array) -> Array:
        return self.total * self.plan._push(values)

    def _dense(self) -> Array:
        return self.total * self.plan._dense()

    def _heaviest(self, k: int) -> tuple[Array, Array]:
        columns, masses = self.plan._heaviest(k)
        return columns, self.total * masses


class Lifted(Coupling):
    """A plan between samples as one between all the points, of which the others get no mass."""

    def __init__(self, plan: Coupling, rows: Array, columns: Array, shape: tuple[int, int]) -> None:
        self._plan, self._rows, self._columns = plan, rows, columns
        self.shape, self.convergence = shape, plan.convergence

    @cached_property
    def marginals(self) -> tuple[Array, Array]:
        return self._padded(self._plan.marginals[0]), self.T._padded(self._plan.marginals[1])

    @property
    def cost(self) -> float:
        return self._plan.cost

    @cached_property
    def T(self) -> Lifted:
        return Lifted(self._plan.T, self._columns, self._rows, (self.shape[1], self.shape[0]))

    def _barycenters(self, values: Array) -> Array:
        return self._padded(self._plan._barycenters(values[self._columns]))

    def _push(self, values: Array) -> Array:
        return self.T._padded(self._plan._push(values[self._rows]))

    def _dense(self) -> Array:
        return self._padded(self.T._padded(self._plan._dense().T).T)

    def _heaviest(self, k: int) -> tuple[Array, Array]:
        columns, masses = self._plan._heaviest(k)
        return self._padded(np.append(self._columns, -1)[columns], -1), self._padded(masses)

    def _padded(self, values: Array, filler: int = 0) -> Array:
        padded = np.full((self.shape[0], *values.shape[1:]), filler, values.dtype)
        padded[self._rows] = values
        return padded
