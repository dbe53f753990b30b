"""Whether one side of a mapping holds the kinds that the other does."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from ...ot._coupling import from_rows, safe_inverse
from ...ot._sparse_cost import with_data
from ...ot._threads import blocks, run_all
from ...ot._types import Array, Device
from .._batches import standardized
from .._neighborhoods import neighbors_of, ramp

_NOISE = 0.135  # of the plan's mean cost
_EM_STEPS = 6
_SCARCE = 0.0, 0.3  # a kind's share of the other side, over its share of its own
_FITTING = 0.85, 1.05  # the cost to the best partner, over what that partner's matches usually cost
_REMOTE = 2.0, 4.0  # the same cost, over the plan's mean
_PROBES, _DOUBTED = 400, 0.9
_SURVEYED, _SHARED_NEIGHBORS, _WHOLE = 1500, 7, 0.9  # a fixed sample, or doublets would join any types
_PARALLEL = 0.5  # a cosine
_DISTINCT = 0.3  # a squared distance between two kinds, over the cells' variance
_KEPT = 0.5  # a batch changes the contrast between two kinds by less than this share of its square


@dataclass(frozen=True)
class Kinds:
    """Points and their neighbours, which stand for types without naming any."""

    points: Array
    pooling: sparse.csr_matrix
    """Takes the mean over each point and its neighbours."""

    @classmethod
    def of(cls, points: Array, device: Device) -> Self:
        """Search the neighbours."""
        points = standardized([points])[0]
        near = np.column_stack([np.arange(len(points)), neighbors_of(points, device)])
        shares = np.broadcast_to(1 / np.count_nonzero(near >= 0, axis=1)[:, None], near.shape)
        return cls(points, from_rows(near, shares, len(points)))

    def mean(self, values: Array) -> Array:
        """Over each point's kind: its neighbours and theirs."""
        return self.pooling @ (self.pooling @ values)


def presence(costs: sparse.csr_matrix, kinds: Kinds, weights: Array) -> tuple[Array, Array]:
    """From 0 to 1, whether the columns hold each row's kind; and its share of them over its share of the rows.

    They hold it if they need it to be explained: they are taken for a mixture of the rows, whose weights are fitted by
    EM and shared among neighbours. A kind that is merely scarce is kept because it fits some of them well.
    `costs` is relative to the plan's mean.
    """
    partners, firsts = _likeness(costs), costs.indptr[:-1]
    likeness, abundance = with_data(costs, partners.data**2), np.ones(costs.shape[0])
    usual = (with_data(costs, partners.data * costs.data).T @ abundance) / (partners.T @ abundance)
    for _ in range(_EM_STEPS):
        abundance = len(firsts) * kinds.mean(abundance * (likeness @ (weights * safe_inverse(likeness.T @ abundance))))
    closest = np.minimum.reduceat(costs.data / (usual + 1e-9)[costs.indices], firsts)
    present = np.maximum(ramp(abundance, *_SCARCE), 1 - ramp(kinds.mean(np.minimum(closest, 3)), *_FITTING))
    # Where each side has a kind of its own, the one is needed to explain the other, however badly.
    cheapest = kinds.pooling @ np.minimum(np.minimum.reduceat(costs.data, firsts), 2 * _REMOTE[1])
    return np.minimum(present, 1 - ramp(cheapest, *_REMOTE)), abundance


def across_batches(present: Array, costs: sparse.csr_matrix, kinds: Kinds, device: Device) -> Array:
    """The cells' presence, once those of a batch that is unlike the tissue count as their like in a better batch do.

    No labels are needed. An absent type lies beside one kind, but a batch lies beside several, in one direction.
    So does all that lies beyond the cut edge of a smooth tissue, but that is of one piece with the rest.
    """
    doubted, step = np.flatnonzero(present < 1), 1 + len(present) // _PROBES
    witnesses = np.flatnonzero(present < _DOUBTED)[::step]
    if not len(witnesses) or _is_one_piece(kinds.points, device):
        return present
    partners, trust = _likeness(costs), present**2 + 1e-6
    at_spots = (partners.T @ (kinds.points * trust[:, None])) / (partners.T @ trust)[:, None]
    # A cell's home is the state of the trusted cells that go to its spots.
    homes = kinds.mean((partners @ at_spots) / (partners @ np.ones(len(at_spots)))[:, None])
    states, variance = kinds.mean(kinds.points), kinds.points.var(0).sum()
    offsets = states - homes
    directions = offsets * safe_inverse(np.linalg.norm(offsets, axis=1))[:, None]
    probes, verdicts, gained = states[::step], kinds.mean(present)[::step], np.zeros(len(present))

    def judge(part: slice) -> None:
        rows = doubted[part]
        apart, changed = (cdist(values[rows], values[witnesses], "sqeuclidean") for values in (homes, offsets))
        cosines = directions[rows] @ directions[witnesses].T
        cosines *= apart > np.maximum(changed / _KEPT, _DISTINCT * variance)
        batch = directions[witnesses[cosines.argmax(1)]]
        shifts = batch * (offsets[rows] * batch).sum(1, keepdims=True)
        # Its like is the nearest to where the shift takes it, of those that lie at least halfway there.
        beyond = shifts @ probes.T < ((states[rows] - shifts / 2) * shifts).sum(1, keepdims=True)
        likes = np.where(beyond, cdist(states[rows] - shifts, probes, "sqeuclidean"), np.inf).argmin(1)
        gained[rows] = verdicts[likes] * (cosines.max(1) > _PARALLEL) * beyond.any(1)

    run_all(judge, blocks(len(doubted), 2**10))
    return np.maximum(present, kinds.pooling @ (gained * (1 - present)) / (kinds.pooling @ (1 - present) + 1e-9))


def _is_one_piece(points: Array, device: Device) -> bool:
    """Whether nearly all points are joined by chains of mutual neighbours that have many neighbours in common."""
    near = (Kinds.of(points[:: 1 + len(points) // _SURVEYED], device).pooling > 0).astype(np.int32)
    pieces = connected_components((near @ near.T).multiply(near.multiply(near.T)) >= _SHARED_NEIGHBORS)[1]
    return bool(np.bincount(pieces).max() > _WHOLE * len(pieces))


def _likeness(costs: sparse.csr_matrix) -> sparse.csr_matrix:
    """The root of each pair's likelihood."""
    return with_data(costs, np.exp(np.maximum(costs.data / (-2 * _NOISE), -250)))
