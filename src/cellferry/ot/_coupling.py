"""The one interface of every transport plan and matching."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from .._log import warn
from .._settings import settings
from ._checks import require_count, require_finite
from ._sparse_cost import ranked_in_rows, with_data
from ._threads import blocks
from ._types import Array


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached its tolerance."""


@dataclass(frozen=True)
class Convergence:
    """How a solve ended."""

    converged: bool = True
    n_iter: int = 0
    residual: float = 0.0
    tol: float = 0.0
    trace: tuple[float, ...] = ()
    """The residual after each iteration."""
    pairs_kept: float = 1.0
    """The share of the pairs that a near-linear solve sampled."""
    neglected_mass: float = 0.0
    """The share of the full plan's mass for which it has no pair, estimated on sampled rows."""
    sampling_error: float = 0.0
    """The variance that it adds to barycentric displacements, over their own, estimated likewise."""

    def warn_if_short(self, loop: str, remedy: str) -> None:
        """Never let an unconverged solve pass for an answer."""
        if not self.converged:
            warn(
                f"{loop} did not converge: the residual is {self.residual:.2g} after {self.n_iter} iterations, "
                f"against a tolerance of {self.tol:.2g}. {remedy}",
                ConvergenceWarning,
            )


class Coupling(ABC):
    """A matrix P of the mass that goes from each source point (a row) to each target point (a column).

    It may be implicit, sparse or factored; only `to_dense` ever forms it.
    """

    shape: tuple[int, int]
    convergence: Convergence

    @property
    def converged(self) -> bool:
        """Whether the solver reached its tolerance."""
        return self.convergence.converged

    @property
    @abstractmethod
    def marginals(self) -> tuple[Array, Array]:
        """Row sums and column sums."""

    @property
    @abstractmethod
    def cost(self) -> float:
        """⟨C, P⟩, in the data's units."""

    @property
    @abstractmethod
    def T(self) -> Coupling:
        """The coupling from the targets to the sources."""

    def pull(self, values: ArrayLike) -> Array:
        """P @ values, for a vector or a matrix (dense or sparse) with a row per target."""
        means = self.barycenters(values)
        means *= self.marginals[0].reshape(-1, *[1] * (means.ndim - 1))
        return means

    def push(self, values: ArrayLike) -> Array:
        """P.T @ values, for a vector or a matrix (dense or sparse) with a row per source."""
        return by_columns(self._push, values, self.shape[0], self.shape[1])

    def barycenters(self, values: ArrayLike) -> Array:
        """Each source's mean of its targets' values: `pull` over the row sums. A row with no match gives 0."""
        return by_columns(self._barycenters, values, self.shape[1], self.shape[0])

    def to_dense(self) -> Array:
        """P as an array."""
        n, m = self.shape
        settings.require_memory(8.0 * n * m, f"A dense {n} × {m} plan", "Use pull, push or to_sparse")
        return self._dense()

    def to_sparse(self, k: int | None = None) -> sparse.csr_matrix:
        """The `k` heaviest entries of each row, unscaled: its sum tells how much mass was kept.

        By default a sparse coupling is returned whole, and any other keeps 30 a row.
        """
        k = 30 if k is None else k
        require_count(k, "k")
        k = min(k, self.shape[1])
        settings.require_memory(24.0 * k * self.shape[0], f"A plan with {k} entries a row", "Lower k")
        columns, masses = self._heaviest(k)
        plan = from_rows(columns, masses, self.shape[1])
        plan.sort_indices()
        return plan

    def __repr__(self) -> str:
        state = "converged" if self.converged else f"not converged, residual {self.convergence.residual:.2g}"
        return f"{type(self).__name__}({self.shape[0]} × {self.shape[1]}, mass {self.marginals[0].sum():.3g}, {state})"

    @abstractmethod
    def _barycenters(self, values: Array) -> Array: ...

    @abstractmethod
    def _push(self, values: Array) -> Array: ...

    @abstractmethod
    def _dense(self) -> Array: ...

    @abstractmethod
    def _heaviest(self, k: int) -> tuple[Array, Array]:
        """Columns (-1 for none) and masses, rows × k."""


def from_rows(columns: Array, values: Array, n_columns: int) -> sparse.csr_matrix:
    """A sparse matrix from rows × k lists of columns, in which -1 stands for none."""
    n, k = columns.shape
    listed = np.flatnonzero(columns >= 0)
    starts = np.concatenate([[0], np.cumsum(np.bincount(listed // max(k, 1), minlength=n))])
    return sparse.csr_matrix((values.take(listed), columns.take(listed), starts), (n, n_columns))


def safe_inverse(values: Array) -> Array:
    """1 / values, and 0 for 0."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 1e-300)


def by_columns(apply: Callable[[Array], Array], values: Any, n_in: int, n_out: int) -> Array:
    """Apply a linear map to a few dense columns at a time."""
    values = values if sparse.issparse(values) else np.asarray(values)
    if values.ndim not in (1, 2) or values.shape[0] != n_in:
        raise ValueError(f"Expected a vector or matrix of values with {n_in} rows, but got shape {values.shape}.")
    matrix = values.reshape(n_in, -1) if values.ndim == 1 else values
    matrix = matrix.tocsc() if sparse.issparse(matrix) else matrix
    settings.require_memory(8.0 * n_out * matrix.shape[1], "The result", "Pass fewer columns at a time")
    out = np.empty((n_out, matrix.shape[1]))
    for part in blocks(matrix.shape[1], 256):
        block = np.asarray(matrix[:, part].toarray() if sparse.issparse(matrix) else matrix[:, part], float)
        require_finite(block, "values")
        # Kernels work in float32, whose range is narrow.
        scales = np.abs(block).max(0)
        np.multiply(apply(block * safe_inverse(scales)), scales, out=out[:, part])
    return out.reshape(n_out, *values.shape[1:])


class SparseCoupling(Coupling):
    """A coupling held as a sparse matrix. `cost` is NaN where none is known."""

    def __init__(self, matrix: Any, cost: float = np.nan, convergence: Convergence | None = None) -> None:
        self.matrix = sparse.csr_matrix(matrix, dtype=float)
        require_finite(self.matrix.data, "A coupling")
        if self.matrix.data.min(initial=0) < 0:
            raise ValueError("A coupling cannot have negative entries.")
        self.shape, self._cost, self.convergence = self.matrix.shape, cost, convergence or Convergence()

    @cached_property
    def marginals(self) -> tuple[Array, Array]:
        return self.matrix @ np.ones(self.shape[1]), self.matrix.T @ np.ones(self.shape[0])

    @property
    def cost(self) -> float:
        return self._cost

    @cached_property
    def T(self) -> SparseCoupling:
        return SparseCoupling(self.matrix.T, self._cost, self.convergence)

    def to_sparse(self, k: int | None = None) -> sparse.csr_matrix:
        return self.matrix.copy() if k is None else super().to_sparse(k)

    def _barycenters(self, values: Array) -> Array:
        inverse = np.repeat(safe_inverse(self.marginals[0]), np.diff(self.matrix.indptr))
        return with_data(self.matrix, self.matrix.data * inverse) @ values

    def _push(self, values: Array) -> Array:
        return self.matrix.T @ values

    def _dense(self) -> Array:
        return self.matrix.toarray()

    def _heaviest(self, k: int) -> tuple[Array, Array]:
        rows, ranks, order = ranked_in_rows(self.matrix.indptr, self.matrix.data, k)
        columns, masses = np.full((self.shape[0], k), -1), np.zeros((self.shape[0], k))
        columns[rows, ranks], masses[rows, ranks] = self.matrix.indices[order], self.matrix.data[order]
        return columns, masses
