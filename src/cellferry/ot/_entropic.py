"""The plan of an entropic solve, held as its potentials."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ._costs import PointCloud
from ._coupling import Convergence, Coupling, by_columns
from ._kernel import Kernel
from ._problem import Problem
from ._sparse_cost import SparseKernel, with_data
from ._tiled_cost import TiledCost
from ._types import Array


class EntropicCoupling(Coupling):
    """P = a bᵀ exp((f + g - C) / epsilon), computed again in cache whenever it is applied.

    That is diag(u) K diag(v), times the problem's total. `scaled_potentials` are f and g over epsilon.
    """

    def __init__(
        self,
        problem: Problem,
        potentials: tuple[Array, Array],
        log_marginals: tuple[Array, Array],
        dtype: Any,
        convergence: Convergence,
    ) -> None:
        self.problem, self.shape, self.convergence = problem, problem.cost.shape, convergence
        self.scaled_potentials, self.log_marginals, self.dtype = potentials, log_marginals, dtype
        self.log_u, self.log_v = problem.log_weights[0] + potentials[0], problem.log_weights[1] + potentials[1]

    @property
    def epsilon(self) -> float:
        """The regularisation, in the cost's units."""
        return self.problem.epsilon

    @property
    def potentials(self) -> tuple[Array, Array]:
        """The dual potentials f and g, in the cost's units."""
        return self.epsilon * self.scaled_potentials[0], self.epsilon * self.scaled_potentials[1]

    @cached_property
    def marginals(self) -> tuple[Array, Array]:
        (rows, columns), problem = self.log_marginals, self.problem
        return np.exp(rows) * problem.total * (problem.a > 0), np.exp(columns) * problem.total * (problem.b > 0)

    @cached_property
    def cost(self) -> float:
        means = self.problem.cost.row_means(self.epsilon, self.log_v, self.dtype, self.problem.device)
        return float(self.marginals[0] @ means)

    @property
    def objective(self) -> float:
        """The value of the regularised problem, penalties included. Its error is of second order in `tol`."""
        problem, mass = self.problem, np.exp(self.log_marginals[0]).sum()
        return problem.total * self.epsilon * (problem.dual(*self.scaled_potentials, mass) + 1)

    @cached_property
    def T(self) -> EntropicCoupling:
        problem, (f, g), (rows, columns) = self.problem, self.scaled_potentials, self.log_marginals
        if problem.mass is not None:  # the columns' potential carries the price of the mass
            f, g = f + g.max(), g - g.max()
        flipped = replace(problem, cost=problem.cost.T, a=problem.b, b=problem.a, rho=(problem.rho[1], problem.rho[0]))
        return EntropicCoupling(flipped, (g, f), (columns, rows), self.dtype, self.convergence)

    def to_sparse(self, k: int | None = None) -> sparse.csr_matrix:
        if k is not None or not isinstance(self.kernel, SparseKernel):
            return super().to_sparse(k)
        shares, _ = self.kernel.sparse_shares(self.log_v)
        return with_data(shares, shares.data * np.repeat(self.marginals[0], np.diff(shares.indptr))).copy()

    def transport(self, points: ArrayLike) -> Array:
        """The entropic map: where source points land, whether or not the solve has seen them."""
        return self.extend(points, self._cloud().y)

    def extend(self, points: ArrayLike, values: ArrayLike) -> Array:
        """`barycenters(values)` for new source points."""
        cloud = self._cloud()
        new = PointCloud(points, cloud.y, cloud.metric)
        kernel = new.kernel(self.epsilon, self.dtype, self.problem.device)
        return by_columns(lambda block: kernel.average(self.log_v, block), values, self.shape[1], new.shape[0])

    def rounded(self) -> Array:
        """P as an array, in the precision that it was solved in."""
        shares = self.kernel.shares(self.log_v)
        shares *= self.marginals[0].astype(shares.dtype)[:, None]
        return shares

    def _cloud(self) -> PointCloud:
        cost = self.problem.cost.whole if isinstance(self.problem.cost, TiledCost) else self.problem.cost
        if not isinstance(cost, PointCloud) or cost.bans:
            raise ValueError("Only a coupling between point clouds, without labels, extends to new points.")
        return cost

    @cached_property
    def kernel(self) -> Kernel:
        """K, in the precision that the plan was solved in."""
        return self.problem.cost.kernel(self.epsilon, self.dtype, self.problem.device)

    def __getstate__(self) -> dict[str, Any]:
        """Without the kernel, whose buffers may be on a GPU."""
        return {name: value for name, value in self.__dict__.items() if name != "kernel"}

    def _barycenters(self, values: Array) -> Array:
        return self.kernel.average(self.log_v, values)

    def _push(self, values: Array) -> Array:
        heaviest = self.marginals[0].max() or 1.0
        weights = self.marginals[0] / heaviest
        weights[weights < 1e-15] = 0  # their products would be subnormal, and slow
        return heaviest * self.kernel.spread(self.log_v, values * weights[:, None]).astype(float)

    def _dense(self) -> Array:
        return self.kernel.shares(self.log_v) * self.marginals[0][:, None]

    def _heaviest(self, k: int) -> tuple[Array, Array]:
        columns, logs = self.kernel.strongest(self.log_v, k)
        masses = np.exp(logs + self.log_u[:, None]) * self.problem.total
        return np.where((self.problem.a[:, None] > 0) & (self.problem.b[columns] > 0), columns, -1), masses
