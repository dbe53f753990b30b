"""A geometry of ranks, which no change of scale alters."""

import numpy as np
from numba import njit

from ..ot import FactoredGeometry
from ..ot._gromov.geometry import leading_axes
from ..ot._threads import blocks, run_all
from ..ot._types import Array

_REACH = 0.2  # the share of the cells over which closeness falls by a factor of e
_FACTORS = 48
_BINS = 256


def closeness(points: Array, landmarks: Array, weights: Array) -> FactoredGeometry:
    """How each of two points ranks the other among its neighbours, less the mean, as its leading eigenvectors.

    Only distances to the `landmarks` are taken, and ranks are read from histograms, so time is linear in the points.
    """
    shares = weights[landmarks] / weights[landmarks].sum()
    points = (points * (_BINS / 2 / np.linalg.norm(points[landmarks], axis=1).max())).astype(np.float32)
    norms, marks = np.einsum("id,id->i", points, points), points[landmarks]

    def binned(rows: slice | Array) -> Array:
        squares = points[rows] @ (-2 * marks.T)
        squares += norms[rows, None]
        squares += norms[landmarks]
        return np.sqrt(np.clip(squares, 0, (_BINS - 1) ** 2, out=squares), out=squares).astype(np.uint8)

    def fading(bins: Array) -> Array:
        return np.exp(_ranks(bins, shares) / np.float32(-_REACH))

    theirs = fading(binned(landmarks))

    def close(rows: slice | Array) -> Array:
        return _looked_up(bins := binned(rows), fading(bins), theirs)

    among = close(landmarks)
    among -= (mean := float(shares @ among @ shares))
    values, axes = leading_axes(among.__matmul__, len(among), _FACTORS + 16, np.float32, rounds=3)
    values, axes = values[:_FACTORS], axes[:, :_FACTORS]
    projection = (axes / values * np.sqrt(len(among))).astype(np.float32)
    basis = np.concatenate(run_all(lambda rows: close(rows) @ projection, blocks(len(points), 256)))
    return FactoredGeometry(basis - mean * projection.sum(0), np.diag(values / len(among)))


@njit(cache=True, nogil=True)
def _ranks(bins: Array, shares: Array) -> Array:
    """For each row, the share of the landmarks up to the middle of each bin."""
    ranks = np.zeros((len(bins), _BINS), np.float32)
    for i in range(len(bins)):
        for j in range(len(shares)):
            ranks[i, bins[i, j]] += shares[j]
        below = 0.0
        for k in range(_BINS):
            ranks[i, k], below = below + ranks[i, k] / 2, below + ranks[i, k]
    return ranks


@njit(cache=True, nogil=True)
def _looked_up(bins: Array, own: Array, theirs: Array) -> Array:
    out = np.empty(bins.shape, np.float32)
    for i in range(len(bins)):
        for j in range(len(theirs)):
            out[i, j] = own[i, bins[i, j]] + theirs[j, bins[i, j]]
    return out
