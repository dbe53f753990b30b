"""Arithmetic on listed pairs of points."""

import numpy as np
from numba import njit

from ._threads import blocks, for_numba, run_all
from ._types import Array


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _squared_distances(x: Array, y: Array, i: Array, j: Array, out: Array) -> None:
    for pair in range(len(out)):
        total, row, column = 0.0, np.uintp(i[pair]), np.uintp(j[pair])
        for k in range(x.shape[1]):
            total += (x[row, k] - y[column, k]) ** 2
        out[pair] = total


def squared_distances(x: Array, y: Array, i: Array, j: Array) -> Array:
    """|x[i] - y[j]|², from differences, so exact even for close points. Indices must be in range."""
    x, y = for_numba(x, np.result_type(x, y)), for_numba(y, np.result_type(x, y))
    i, j = for_numba(i, np.int32), for_numba(j, np.int32)
    out = np.empty(len(i))
    run_all(lambda part: _squared_distances(x, y, i[part], j[part], out[part]), blocks(len(i), 2**16))
    return out
