"""A cost on listed pairs only, and its kernel."""

from typing import Any

import numpy as np
from numba import njit
from scipy import sparse

from ._checks import require_finite
from ._costs import ALL, Cost, Index
from ._kernel import Ban, Kernel, RowRule
from ._threads import blocks, for_numba, run_all
from ._types import Array, Device


class SparseCost(Cost):
    """Costs on the stored entries of a sparse matrix, explicit zeros included. All other pairs are forbidden."""

    is_dense = False

    def __init__(self, matrix: Any) -> None:
        self.matrix = sparse.csr_matrix(matrix, dtype=float)
        require_finite(self.matrix.data, "A sparse cost")
        self.shape = self.matrix.shape

    def kernel(self, epsilon: float, dtype: Any = np.float32, device: Device = "cpu") -> Kernel:
        return SparseKernel(self.matrix, epsilon)

    def banning(self, *bans: Ban) -> SparseCost:
        if not bans:
            return self
        pairs = self.matrix.tocoo()
        kept = ~np.any([ban.covers(pairs.row, pairs.col) for ban in bans], axis=0)
        return SparseCost(sparse.coo_matrix((pairs.data[kept], (pairs.row[kept], pairs.col[kept])), self.shape))

    def _entries(self, i: Array, j: Array) -> Array:
        places = np.asarray(with_data(self.matrix, np.arange(1, self.matrix.nnz + 1))[i, j]).ravel()
        return np.append(np.inf, self.matrix.data)[places]

    def mean(self, a: Array, b: Array) -> float:
        weight = a @ (with_data(self.matrix, np.ones(self.matrix.nnz)) @ b)
        return float(a @ (with_data(self.matrix, np.abs(self.matrix.data)) @ b) / weight) if weight else 0.0

    def row_means(self, epsilon: float, log_v: Array, dtype: Any, device: Device) -> Array:
        shares, _ = SparseKernel(self.matrix, epsilon).sparse_shares(log_v)
        return with_data(shares, shares.data * self.matrix.data) @ np.ones(self.shape[1])

    def block(self, rows: slice) -> Array:
        pairs = self.matrix[rows].tocoo()
        values = np.full(pairs.shape, np.inf)
        values[pairs.row, pairs.col] = pairs.data
        return values

    def _part(self, rows: Index, columns: Index) -> Cost:
        part = self.matrix[rows]
        return SparseCost(part if columns is ALL else part[:, columns])

    def _transposed(self) -> Cost:
        return SparseCost(self.matrix.T)


def with_data(matrix: sparse.csr_matrix, data: Array) -> sparse.csr_matrix:
    """Other values on the same entries."""
    return sparse.csr_matrix((data, matrix.indices, matrix.indptr), matrix.shape)


class SparseKernel(Kernel):
    """Always float64 and on the CPU: its time goes to memory access, not arithmetic."""

    dtype = np.dtype(float)

    def __init__(self, matrix: sparse.csr_matrix, epsilon: float) -> None:
        self._matrix, self._gain = matrix, 1 / epsilon

    def sparse_shares(self, log_v: Array) -> tuple[sparse.csr_matrix, Array]:
        """In numpy, whose exp is vectorised, and which spares a small problem the start-up of numba."""
        matrix = self._matrix
        data, log_rows = np.empty(matrix.nnz), np.full(matrix.shape[0], -np.inf)

        def run(rows: slice) -> None:
            starts = matrix.indptr[rows.start : rows.stop + 1]
            entries, filled = slice(starts[0], starts[-1]), np.flatnonzero(counts := np.diff(starts))
            firsts, counts = starts[filled] - starts[0], counts[filled]
            out = np.multiply(matrix.data[entries], -self._gain, out=data[entries])
            out += log_v.take(matrix.indices[entries])
            tops = np.maximum.reduceat(out, firsts)
            out -= np.repeat(np.maximum(tops, -1e300), counts)
            totals = np.maximum(np.add.reduceat(np.exp(out, out=out), firsts), 1)
            out *= np.repeat(1 / totals, counts)
            log_rows[rows][filled] = tops + np.log(totals)

        run_all(run, blocks(len(log_rows), 2**16 * len(log_rows) // (matrix.nnz + 1)))
        return with_data(matrix, data), log_rows

    def sweep(self, log_v: Array, rule: RowRule) -> tuple[Array, Array]:
        shares, log_rows = self.sparse_shares(log_v)
        log_mass = rule.log_a + rule.potential(log_rows) + log_rows
        scale = max(log_mass.max(), -1e300)
        total = shares.T @ np.exp(log_mass - scale)
        return log_rows, np.log(total, out=np.full(len(total), -np.inf), where=total > 1e-250) + scale

    def average(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        return self.sparse_shares(log_v)[0] @ values

    def spread(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        return self.sparse_shares(log_v)[0].T @ values

    def shares(self, log_v: Array) -> Array:
        return self.sparse_shares(log_v)[0].toarray()

    def strongest(self, log_v: Array, k: int) -> tuple[Array, Array]:
        matrix = self._matrix
        logs = log_v[matrix.indices] - self._gain * matrix.data
        rows, ranks, order = ranked_in_rows(matrix.indptr, logs, k)
        indices, out = np.full((matrix.shape[0], k), -1, np.int32), np.full((matrix.shape[0], k), -np.inf)
        indices[rows, ranks], out[rows, ranks] = matrix.indices[order], logs[order]
        return indices, out


@njit(cache=True, nogil=True)
def _order_in_rows(starts: Array, values: Array, order: Array) -> None:
    for i in range(len(starts) - 1):
        for k in range(starts[i], starts[i + 1]):
            place = k
            while place > starts[i] and values[order[place - 1]] < values[k]:
                order[place] = order[place - 1]
                place -= 1
            order[place] = k


def ranked_in_rows(starts: Array, values: Array, k: int) -> tuple[Array, Array, Array]:
    """The row, the rank and the position in `values` of each CSR row's k largest values."""
    counts = np.diff(starts)
    rows = np.repeat(np.arange(len(counts)), counts)
    order = np.empty(len(values), np.int64)
    if counts.max(initial=0) <= 256:
        starts, values = starts.astype(np.int64), for_numba(values, float)
        run_all(
            lambda part: _order_in_rows(starts[part.start : part.stop + 1], values, order), blocks(len(counts), 2**13)
        )
    else:
        order = np.lexsort((-values, rows))
    ranks = np.arange(len(rows)) - starts[rows]
    kept = ranks < k
    return (rows, ranks, order) if kept.all() else (rows[kept], ranks[kept], order[kept])
