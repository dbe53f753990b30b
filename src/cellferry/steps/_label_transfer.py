"""Probabilities of labels, from a coupling or from a joint embedding, and who has no good match."""

import numpy as np
from scipy import sparse

from ..ot import Coupling, SparseCoupling, nearest_neighbors
from ..ot._coupling import from_rows
from ..ot._types import Array, Device
from ._batches import canonical_order, standardized
from ._matching import matched_shares
from ._neighborhoods import has_company, neighbors_of

_LEAST_MASS = 0.1  # of what a well-matched cell sends
_FEW = 5
_FAR = 1.1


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
    indices, distances = nearest_neighbors(query, known, k=min(k, len(known)), device=device)
    # The nearest count most, so that a rare type is not outvoted on its own ground.
    gaps = distances**2 - distances[:, :1] ** 2
    weights = np.exp(-3 * gaps / (gaps[:, -1:] + 1e-300))
    probabilities, _ = through_coupling(SparseCoupling(from_rows(indices, weights, len(known))), labels)
    return probabilities, ~_strangers(query, known, indices[:, :_FEW], distances[:, :_FEW], device)


def _strangers(query: Array, known: Array, indices: Array, distances: Array, device: Device) -> Array:
    """Cells in a group with no labelled cells, which is also farther from them than they are from one another.

    Either sign alone misleads: the first where a type is merely rarer among the labelled, the second where
    the query is noisier.
    """
    if len(known) <= _FEW or len(query) <= _FEW:
        return np.zeros(len(query), bool)
    used, places = np.unique(indices, return_inverse=True)
    spacing = nearest_neighbors(known[used], known, k=_FEW + 1, device=device)[1][:, 1:].mean(1)
    spacing = spacing[places.reshape(indices.shape)].mean(1)
    # A far larger query would outnumber the labelled cells everywhere.
    order = canonical_order(query)
    sample = order[np.linspace(0, len(query) - 1, min(len(query), len(known))).astype(int)]
    points, _ = standardized([query[sample], known])
    company = has_company(neighbors_of(points, device), np.repeat([0, 1], [len(sample), len(known)]))
    near = nearest_neighbors(query, query[sample], k=min(2 * _FEW, len(sample)), device=device)[0]
    far = distances.mean(1)[sample][near].mean(1) > _FAR * spacing[sample][near].mean(1)
    return far & (company[near].mean(1) < 0.5)
