"""UMAP's edge weights (McInnes et al. 2018), taken batch by batch."""

import math

import numpy as np
from numba import njit
from scipy import sparse

from ..ot._sparse_cost import with_data
from ..ot._threads import blocks, for_numba, run_all
from ..ot._types import Array


@njit(cache=True, nogil=True, error_model="numpy")
def _weigh(starts: Array, distances: Array, out: Array) -> None:
    for run in range(len(starts) - 1):
        first, stop = starts[run], starts[run + 1]
        nearest, rate = np.inf, 0.0
        for k in range(first, stop):
            nearest = min(nearest, distances[k])
        for _ in range(16):  # Newton's method, which cannot overshoot on this convex sum
            excess, slope = -math.log2(stop - first + 1), 0.0
            for k in range(first, stop):
                out[k] = math.exp(-rate * (distances[k] - nearest))
                excess, slope = excess + out[k], slope + out[k] * (distances[k] - nearest)
            if excess < 1e-4 or slope == 0:
                break
            rate += excess / slope


def memberships(distances: sparse.csr_matrix, codes: Array) -> sparse.csr_matrix:
    """exp(-(d - ρ) / σ) for each cell's k edges into each batch, with ρ the shortest and a sum of log2(k + 1).

    So a cell's strongest edge into every batch has weight 1. As in UMAP, the + 1 is the cell itself.
    """
    distances = distances.sorted_indices()
    opens = np.append(np.diff(codes[distances.indices], prepend=-1) != 0, True)
    opens[distances.indptr] = True
    starts, data, out = np.flatnonzero(opens), for_numba(distances.data, float), np.empty(distances.nnz)
    run_all(lambda part: _weigh(starts[part.start : part.stop + 1], data, out), blocks(len(starts) - 1, 2**14))
    return with_data(distances, out)


def fuzzy_union(weights: sparse.csr_matrix) -> sparse.csr_matrix:
    """The chance that an edge exists in either direction."""
    with np.errstate(divide="ignore"):
        absent = with_data(weights, np.log1p(-weights.data))
    absent = absent + absent.T
    return with_data(absent, -np.expm1(absent.data))
