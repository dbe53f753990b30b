"""Couples the spots of two slices that lie in one frame."""

from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from ...ot import SparseCost, SparseCoupling, nearest_neighbors
from ...ot._gromov.barycenter import listed_squares
from ...ot._solve import pose, solve_problem
from ...ot._sparse_cost import with_data
from ...ot._threads import blocks, run_all
from ...ot._types import Array, Device
from .tissue import OVERLAPPING, Tissue

_CANDIDATES = 16
REACH = 3.0
"""In spot spacings: the distance that costs as much as a typical difference in expression between nearby spots."""
_NEGLIGIBLE = 1e-5


@dataclass(frozen=True)
class Candidates:
    """The pairs that may be matched: each spot with its nearest few on the other slice."""

    distances: sparse.csr_matrix
    """Squared, and in spot spacings."""
    overlapping: tuple[Array, Array]
    """Which spots of each slice lie on the other."""

    @classmethod
    def of(cls, first: Array, second: Array, spacing: float, device: Device) -> Self:
        """From both slices' coordinates, and the spacing of the coarser."""
        (forward, gaps), (backward, other_gaps) = _nearest(first, second, device), _nearest(second, first, device)
        support = (forward + backward.T).tocsr()
        support.sort_indices()
        limit = max(OVERLAPPING * spacing, gaps.min())
        distances = with_data(support, listed_squares(support, first, second) / spacing**2)
        return cls(distances, (gaps <= limit, other_gaps <= limit))

    @property
    def touch(self) -> bool:
        """Whether the slices overlap at all. If not, their closest spots stand in for the overlap."""
        return bool(self.distances.data.min() <= OVERLAPPING**2)

    def differences(self, first: Array, second: Array) -> Array:
        """The pairs' squared differences in some values, relative to their mean where the slices overlap."""
        pairs, (rows, columns) = self.distances, self.overlapping
        # Centring on the overlap removes a batch effect, whatever else either slice holds.
        squares = listed_squares(pairs, first - first[rows].mean(0), second - second[columns].mean(0))
        return squares / (squares[np.repeat(rows, np.diff(pairs.indptr)) & columns[pairs.indices]].mean() or 1)


def require_weights(alpha: float, epsilon: float, rho: float) -> None:
    """Refuse what no plan on a few candidates a spot can honour, such as exact marginals."""
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be between 0 and 1, not {alpha}.")
    for name, value in (("epsilon", epsilon), ("rho", rho)):
        if not isinstance(value, Real) or not 0 < value < np.inf:
            raise ValueError(f"{name} must be a positive, finite number, not {value!r}.")


def couple(
    candidates: Candidates,
    tissues: tuple[Tissue, Tissue],
    patterns: Array,
    *,
    alpha: float,
    epsilon: float,
    rho: float,
    device: Device,
) -> SparseCoupling:
    """Unbalanced transport on distance and expression, scaled to a mass of 1."""
    # A spot's own expression tells its type, and that of its surroundings, with less noise, its domain.
    differences = candidates.differences(*(tissue.features for tissue in tissues))
    differences += candidates.differences(*(tissue.surroundings @ patterns for tissue in tissues))
    costs = alpha / REACH**2 * candidates.distances.data + (1 - alpha) / 2 * differences
    a, b = (np.full(len(spots), 1 / spots.sum()) for spots in candidates.overlapping)
    cost = SparseCost(with_data(candidates.distances, costs))
    plan = solve_problem(pose(cost, a, b, epsilon=epsilon, rho=rho, scale=1.0, device=device))
    matrix = plan.to_sparse()
    matrix.data *= matrix.data > _NEGLIGIBLE * np.repeat(plan.marginals[0], np.diff(matrix.indptr))
    matrix.eliminate_zeros()
    return SparseCoupling(matrix / matrix.sum(), convergence=plan.convergence)


def matched_share(masses: Array, overlapping: Array) -> Array:
    """Each spot's mass as a share, from 0 to 1, of what a typical spot in the overlap has."""
    return np.minimum(masses / max(np.median(masses[overlapping]), 1e-300), 1)


def _nearest(points: Array, others: Array, device: Device) -> tuple[sparse.csr_matrix, Array]:
    """Each point's nearest others, and its distance to the first of them."""
    k = min(_CANDIDATES + 1, len(others))

    def pairs_of(distances: Array, found: Array) -> tuple[sparse.csr_matrix, Array]:
        # Of spots that tie for the last place on a lattice, rounding must not choose some. The nearest always stays.
        kept = distances < distances[:, -1:] * (1 - 1e-6)
        kept[:, 0] = True
        starts = np.cumsum(np.append(0, kept.sum(1)))
        pairs = sparse.csr_matrix((kept[kept], found[kept], starts), (len(found), len(others)))
        return pairs, distances[:, 0].copy()

    if device != "cpu":
        return pairs_of(*nearest_neighbors(points, others, k=k, device=device)[::-1])
    tree = KDTree(others)  # in a plane, far faster than the CPU's kernel
    parts = run_all(lambda rows: pairs_of(*tree.query(points[rows], k)), blocks(len(points), 2**11))
    pairs, gaps = zip(*parts, strict=True)
    return sparse.vstack(pairs, format="csr"), np.concatenate(gaps)
