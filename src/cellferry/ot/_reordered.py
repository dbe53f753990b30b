"""A coupling with its points in another order."""

from functools import cached_property

import numpy as np
from scipy import sparse

from ._coupling import Coupling, SparseCoupling
from ._types import Array


class Reordered(Coupling):
    """Row i is row `rows[i]` of `plan`, and likewise the columns."""

    def __init__(self, plan: Coupling, rows: Array, columns: Array) -> None:
        self.plan, self.rows, self.columns = plan, rows, columns
        self.shape, self.convergence = plan.shape, plan.convergence
        self._row_places, self._column_places = inverse(rows), inverse(columns)

    @classmethod
    def of(cls, plan: Coupling, rows: Array, columns: Array) -> Coupling:
        """The same, without a wrapper where none is needed."""
        if all((np.diff(order) > 0).all() for order in (rows, columns)):
            return plan
        if isinstance(plan, SparseCoupling):
            return SparseCoupling(plan.matrix[rows][:, columns], plan.cost, plan.convergence)
        return cls(plan, rows, columns)

    @cached_property
    def marginals(self) -> tuple[Array, Array]:
        return self.plan.marginals[0][self.rows], self.plan.marginals[1][self.columns]

    @property
    def cost(self) -> float:
        return self.plan.cost

    @cached_property
    def T(self) -> Reordered:
        return Reordered(self.plan.T, self.columns, self.rows)

    def to_sparse(self, k: int | None = None) -> sparse.csr_matrix:
        return self.plan.to_sparse(k)[self.rows][:, self.columns].sorted_indices()

    def _barycenters(self, values: Array) -> Array:
        return self.plan._barycenters(values[self._column_places])[self.rows]

    def _push(self, values: Array) -> Array:
        return self.plan._push(values[self._row_places])[self.columns]

    def _dense(self) -> Array:
        return self.plan._dense()[np.ix_(self.rows, self.columns)]

    def _heaviest(self, k: int) -> tuple[Array, Array]:
        columns, masses = self.plan._heaviest(k)
        return np.append(self._column_places, -1)[columns[self.rows]], masses[self.rows]


def inverse(order: Array) -> Array:
    """The permutation that undoes `order`."""
    places = np.empty(len(order), np.intp)
    places[order] = np.arange(len(order))
    return places
