"""Carries the cells' genes to the spots."""

import numpy as np
from numba import njit
from scipy import sparse
from scipy.spatial import cKDTree

from ...ot._threads import blocks, for_numba, run_all
from ...ot._types import Array


class Averager:
    """Multiplies spots × cells shares by dense genes. Its time goes to fetching each spot's cells from memory."""

    def __init__(self, shares: sparse.csr_matrix, coordinates: Array) -> None:
        self._rows = for_numba(shares.indptr, np.int64), for_numba(shares.indices, np.int32), shares.data
        # Spots that lie close share cells, which then stay in the cache.
        self._order = for_numba(cKDTree(coordinates).indices, np.int64)

    def fill(self, out: Array, start: int, values: Array) -> None:
        """Write the spots' means of cells × genes into the columns of `out` from `start`."""
        values, parts = for_numba(values, np.float32), blocks(len(out), 1024)
        run_all(lambda part: _fill(*self._rows, self._order[part], values, out, start), parts)


@njit(cache=True, nogil=True, fastmath={"contract"})
def _fill(starts: Array, cells: Array, shares: Array, spots: Array, values: Array, out: Array, start: int) -> None:
    total = np.empty(values.shape[1], np.float32)
    for spot in spots:
        total[:] = 0
        for k in range(starts[spot], starts[spot + 1]):
            row, share = values[cells[k]], shares[k]
            for gene in range(len(total)):
                total[gene] += share * row[gene]
        for gene in range(len(total)):
            out[spot, start + gene] = total[gene]
