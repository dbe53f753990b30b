"""What each cell's own neighbours say about a correction, at a finer grain than any hub."""

import numpy as np
from numba import njit
from scipy import sparse

from ..ot import SparseCost
from ..ot._coupling import from_rows
from ..ot._hubs import hub_kernel
from ..ot._kernel import Ban
from ..ot._neighbors import not_itself
from ..ot._pairs import squared_distances
from ..ot._rough_search import rough_neighbors
from ..ot._sinkhorn import sinkhorn
from ..ot._solve import pose
from ..ot._types import Array, Device
from ._batches import Batches, standardized

NEIGHBORS = 15
_FEWEST_PARTNERS = 3
# How many times the odds of an own-batch neighbour exceed chance for a cell that is alone, and one that is not.
_ALONE = 10, 3
_SMALLEST_SHARE = 0.1  # below it, one or two own-batch neighbours would already count as many
_MIXING_SAMPLE, _PROBED_CELLS = 4000, 600


def ramp(values: Array, low: float | Array, high: float | Array) -> Array:
    """0 up to `low`, rising to 1 at `high`."""
    return np.clip((values - low) / (high - low), 0, 1)


def neighbors_of(points: Array, device: Device) -> Array:
    """Each cell's nearest cells of any batch; -1 pads a short list."""
    return rough_neighbors(points, points, NEIGHBORS, (not_itself(len(points)),), device)


@njit(cache=True, nogil=True)
def _pooled_counts(neighbors: Array, codes: Array, counts: Array) -> Array:
    """Each cell's links in its own batch, and in any. They are noisy, so they are pooled over its own batch's.

    A link counts at both ends, since the cells of a less noisy batch choose only each other, but are chosen by all.
    """
    for i in range(len(neighbors)):
        for j in neighbors[i]:
            if j >= 0:
                for end in (i, np.int64(j)):
                    counts[0, end, 0] += codes[j] == codes[i]
                    counts[0, end, 1] += 1
    for level in range(1, len(counts)):
        for i in range(len(neighbors)):
            own, every = counts[level - 1, i, 0], counts[level - 1, i, 1]
            for place in range(neighbors.shape[1]):
                j = neighbors[i, place]
                is_own = (j >= 0) & (codes[j] == codes[i])
                own, every = own + is_own * counts[level - 1, j, 0], every + is_own * counts[level - 1, j, 1]
            counts[level, i, 0], counts[level, i, 1] = own, every
    return counts[-1]


def has_company(neighbors: Array, codes: Array) -> Array:
    """From 0, for a cell in a group of its own batch alone, to 1. It sees types too rare to have a hub."""
    n = len(neighbors)
    own_counts, all_counts = _pooled_counts(neighbors, codes, np.zeros((3, n, 2), np.int32)).T
    share = np.maximum((np.bincount(codes) - 1) / (n - 1), _SMALLEST_SHARE)[codes]
    alone, mixed = (odds * share / (odds * share + 1 - share) for odds in _ALONE)
    return 1 - ramp(own_counts / np.maximum(all_counts, 1), mixed, alone)


def local_coupling(
    points: Array, neighbors: Array, batches: Batches, matched: Array, epsilon: float, device: Device
) -> sparse.csr_matrix:
    """Entropic transport from each cell to its neighbours in other batches. A row sums to its `matched`."""
    n, codes, cells = len(points), batches.codes, np.arange(len(points))
    bans = [Ban(codes, codes, equal=True)]
    if batches.labels is not None:
        bans.append(Ban(batches.labels, batches.labels, equal=False))
    for ban in bans:
        neighbors = np.where(ban.covers(cells[:, None], neighbors), -1, neighbors)
    # In a batch that outnumbers the rest, even a well-mixed cell must look farther.
    if (lacking := (np.count_nonzero(neighbors >= 0, axis=1) < _FEWEST_PARTNERS) & (matched > 0)).any():
        own_bans = tuple(ban.take(lacking, slice(None)) for ban in bans)
        farther = rough_neighbors(points[lacking], points, _FEWEST_PARTNERS, own_bans, device)
        neighbors[lacking, :_FEWEST_PARTNERS] = farther
        neighbors[lacking, _FEWEST_PARTNERS:] = -1
    neighbors[matched == 0] = -1
    costs = from_rows(neighbors, np.zeros(neighbors.shape), n)
    if not costs.nnz:
        return costs
    costs.data = squared_distances(points, points, np.repeat(cells, np.diff(costs.indptr)), costs.indices)
    # What a cell would receive if every batch spread its mass evenly over all the others.
    sent = batches.sizes / (n - batches.sizes)
    capacity = (sent.sum() - sent)[codes] * (matched + 1e-3)
    sending = matched * (np.diff(costs.indptr) > 0)
    problem = pose(SparseCost(costs), sending, capacity, epsilon=1, rho=(None, 1), scale=epsilon)
    return sinkhorn(problem, tol=0.05, max_iter=20, g=np.zeros(n)).to_sparse()


def mixing(points: Array, codes: Array) -> float:
    """The share of neighbours from other batches over what an even mix would give, on a sample: 0 is apart."""
    kept = np.random.default_rng(0).permutation(len(points))[:_MIXING_SAMPLE]
    (points, _), codes, n = standardized([points[kept]]), codes[kept], len(kept)
    cells = np.arange(min(n, _PROBED_CELLS))
    kernel = hub_kernel(points[cells], points, 1.0, "cpu", (not_itself(n).take(cells, slice(None)),))
    neighbors = kernel.strongest(np.zeros(n), min(NEIGHBORS, n - 1))[0]
    expected = np.mean((n - np.bincount(codes)[codes[cells]]) / (n - 1))
    return float(np.mean(codes[neighbors] != codes[cells, None]) / (expected or 1))
