"""Probabilities of labels, from a coupling or from a joint embedding, and who has no good match."""

import numpy as np
from scipy import sparse

from ..ot import Coupling, PointCloud, SparseCoupling
from ..ot._coupling import from_rows
from ..ot._neighbors import cheapest, not_itself
from ..ot._reordered import inverse
from ..ot._types import Array, Device
from ._batches import canonical_order
from ._matching import matched_shares

_LEAST_MASS = 0.1  # of what a well-matched cell sends
_FEW, _NEIGHBORS, _STEPS = 5, 15, 16
_FAR, _REMOTE, _SPACED_CELLS = 1.05, 2, 1000
# How many times the odds of an unlabelled neighbour exceed chance in a group that is alone.
_ALONE = 9
_SMALLEST_RATIO = 0.1  # below it, a few unlabelled neighbours would already count as many


def through_coupling(coupling: Coupling, labels: Array) -> tuple[Array, Array]:
    """Each source's shares of its mass by the targets' labels (-1 for none), and whether it sends them enough."""
    known = np.flatnonzero(labels >= 0)
    members = sparse.csr_matrix((np.ones(len(known)), (known, labels[known])), (len(labels), labels.max() + 1))
    shares = np.maximum(coupling.barycenters(members), 0)
    totals = shares.sum(1, keepdims=True)
    probabilities = np.divide(shares, totals, out=np.full_like(shares, 1 / shares.shape[1]), where=totals > 0)
    return probabilities, matched_shares(coupling.marginals[0] * totals[:, 0]) >= _LEAST_MASS


def through_embedding(query: Array, known: Array, labels: Array, k: int, device: Device) -> tuple[Array, Array]:
    """The votes of each query cell's `k` nearest labelled cells, and whether it lies among such cells at all."""
    rows, columns = canonical_order(query), canonical_order(known)
    query, known, labels = query[rows], known[columns], labels[columns]
    indices, distances = _nearest(PointCloud(query, known), max(k, _NEIGHBORS), device)
    # The nearest count most, so that a rare type is not outvoted on its own ground.
    gaps = distances[:, :k] ** 2 - distances[:, :1] ** 2
    weights = np.exp(-3 * gaps / (gaps[:, -1:] + 1e-300))
    probabilities, _ = through_coupling(SparseCoupling(from_rows(indices[:, :k], weights, len(known))), labels)
    strange = _strangers(query, known, indices, distances, device) | _remote(known, indices, distances, device)
    return probabilities[inverse(rows)], ~strange[inverse(rows)]


def _remote(known: Array, indices: Array, distances: Array, device: Device) -> Array:
    """Cells that are too few to form a group, but far beyond the spacing of labelled cells, there and anywhere."""
    if len(distinct := known[_distinct(known)]) <= _FEW:
        return np.zeros(len(indices), bool)
    gaps = distances[:, :_FEW].mean(1)
    widest = np.quantile(_spacings(distinct[:: 1 + len(distinct) // _SPACED_CELLS], distinct, device), 0.99)
    if (far := gaps > _REMOTE * widest).any():
        far[far] = gaps[far] > _REMOTE * _spacings_around(indices[far], known, distinct, device)
    return far


def _strangers(query: Array, known: Array, indices: Array, distances: Array, device: Device) -> Array:
    """Cells in a group with no labelled cells, which is also farther from them than they are from one another.

    Either sign alone misleads: the first where a type is merely rarer among the labelled, the second where the query
    is noisier. Both are read where a walk from neighbour to neighbour ends. It climbs to the dense core of a cell's
    group, so the thin fringe of a known type does not pass for a new one.
    """
    none = np.zeros(len(query), bool)
    if min(len(known), len(sample := _distinct(query))) <= _FEW:
        return none
    # A far larger query would outnumber the labelled cells everywhere.
    sample = sample[np.linspace(0, len(sample) - 1, min(len(sample), len(known))).astype(int)]
    k = min(_NEIGHBORS, len(sample) - 1)
    near, gaps = _nearest(PointCloud(query[sample], query[sample]).banning(not_itself(len(sample))), k, device)
    step = from_rows(near[:, :_FEW], np.full((len(sample), _FEW), 1 / _FEW), len(sample))

    def at_core(values: Array) -> Array:
        for _ in range(_STEPS):
            values = step @ values
        return values

    # Of the k nearest cells of either kind, the share that is unlabelled.
    own = at_core(np.mean(gaps < distances[sample, :k][:, ::-1], axis=1))
    alone = own > (1 - own) * _ALONE * max(len(sample) / len(known), _SMALLEST_RATIO)
    if not alone.any():
        return none
    excess, rows = np.zeros(len(sample)), sample[alone]
    excess[alone] = distances[rows, :_FEW].mean(1) - _FAR * _spacings_around(indices[rows], known, known, device)
    if not (strange := alone & (at_core(excess) > 0)).any():
        return none
    return strange[_nearest(PointCloud(query, query[sample]), 1, device)[0][:, 0]]


def _distinct(points: Array) -> Array:
    """One row for each run of copies, which would pass for a dense group. The points are in canonical order."""
    return np.flatnonzero(np.append(True, (points[1:] != points[:-1]).any(1)))


def _spacings(points: Array, among: Array, device: Device) -> Array:
    """The mean distance from each to its few nearest others."""
    return _nearest(PointCloud(points, among), _FEW + 1, device)[1][:, 1:].mean(1)


def _spacings_around(indices: Array, known: Array, among: Array, device: Device) -> Array:
    """The mean of that over each query cell's few nearest labelled cells."""
    used, places = np.unique(indices[:, :_FEW], return_inverse=True)
    return _spacings(known[used], among, device)[places.reshape(-1, _FEW)].mean(1)


def _nearest(cloud: PointCloud, k: int, device: Device) -> tuple[Array, Array]:
    indices, costs = cheapest(cloud, min(k, cloud.shape[1]), device, roughly=True)
    return indices, np.sqrt(costs)
