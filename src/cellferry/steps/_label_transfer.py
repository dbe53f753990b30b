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
_FAR = 1.05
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
    return probabilities[inverse(rows)], ~_strangers(query, known, indices, distances, device)[inverse(rows)]


def _strangers(query: Array, known: Array, indices: Array, distances: Array, device: Device) -> Array:
    """Cells in a group with no labelled cells, which is also farther from them than they are from one another.

    Either sign alone misleads: the first where a type is merely rarer among the labelled, the second where the query
    is noisier. Both are read where a walk from neighbour to neighbour ends. It climbs to the dense core of a cell's
    group, so the thin fringe of a known type does not pass for a new one.
    """
    none = np.zeros(len(query), bool)
    if min(len(known), len(query)) <= _FEW:
        return none
    # A far larger query would outnumber the labelled cells everywhere.
    sample = np.linspace(0, len(query) - 1, min(len(query), len(known))).astype(int)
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
    used, places = np.unique(indices[sample[alone], :_FEW], return_inverse=True)
    spacings = _nearest(PointCloud(known[used], known), _FEW + 1, device)[1][:, 1:].mean(1)
    excess = np.zeros(len(sample))
    excess[alone] = np.mean(distances[sample[alone], :_FEW] - _FAR * spacings[places.reshape(-1, _FEW)], axis=1)
    if not (strange := alone & (at_core(excess) > 0)).any():
        return none
    return strange[_nearest(PointCloud(query, query[sample]), 1, device)[0][:, 0]]


def _nearest(cloud: PointCloud, k: int, device: Device) -> tuple[Array, Array]:
    indices, costs = cheapest(cloud, min(k, cloud.shape[1]), device, roughly=True)
    return indices, np.sqrt(costs)
