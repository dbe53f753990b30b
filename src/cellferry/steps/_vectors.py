"""Correction by vectors from each cell to its matches, as in Haghverdi et al. 2018."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra

from .._log import info
from ..ot import SparseCoupling, nearest_neighbors
from ..ot._checks import require_count
from ..ot._coupling import from_rows
from ..ot._threads import serial_blas
from ..ot._types import Array, Device, Seed
from ._batches import Batches, Integration
from ._linking import Linker, matched_share
from ._matching import MatchingLike, as_matching, warn_of_unmatched
from ._neighbor_matchings import MutualNeighbors

_DEFER_BELOW = 0.05


@dataclass(frozen=True)
class CorrectionVectors:
    """Moves each cell by the vector to the mean of its matches among the cells corrected so far.

    A cell with no match takes the vector of the nearest matched cell along its batch's neighbour graph.

    Parameters
    ----------
    matching
        Finds the matches.
    n_neighbors
        Of the graph within each batch.
    smoothing
        How many times the vectors are averaged over that graph. With 0, a matched cell lands on its matches' mean.
    prealign
        First align the batches by transport through hubs, and drop the matches that are still far apart.
        Without it, a batch effect as large as the gaps between types makes wrong matches.
    """

    matching: MatchingLike = MutualNeighbors()
    n_neighbors: int = 15
    smoothing: int = 2
    prealign: bool = True
    rng: Seed = 0
    device: Device = "cpu"

    def __call__(self, batches: Batches) -> Integration:
        """Correct the batches onto the reference, or else onto the largest."""
        require_count(self.n_neighbors, "n_neighbors")
        require_count(self.smoothing, "smoothing", least=0)
        batches = replace(batches, reference=batches.home())
        info(f"the reference is {batches.names[batches.home()]!r}")
        with serial_blas():
            linker = Linker(batches, self.n_neighbors, self.prealign, self.rng, self.device)
            points, links = self._merge(linker)
        corrected = (points * linker.unit + linker.centre).astype(batches.points.dtype)
        corrected[linker.groups[0]] = batches.clouds[batches.home()]
        matched, coupling = matched_share(links, linker)
        warn_of_unmatched(batches, links)
        return Integration(corrected, matched, coupling, {"reference": batches.names[batches.home()]})

    def _merge(self, linker: Linker) -> tuple[Array, sparse.csr_matrix]:
        """Add the groups to the reference one by one."""
        points, (merged, *waiting) = linker.aligned.copy(), linker.groups
        found, patience = [], len(waiting) - 1
        while waiting:
            cells = waiting.pop(0)
            (links,) = linker.link(as_matching(self.matching), [(cells, merged)], points)
            # A batch may share its types only with one that is still to come.
            if len(np.unique(links.row)) < _DEFER_BELOW * len(cells) and waiting and patience > 0:
                waiting, patience = [*waiting, cells], patience - 1
                continue
            points[cells] += self._vectors(linker, cells, SparseCoupling(links.tocsr()[cells]), points)
            merged, patience = np.concatenate([merged, cells]), len(waiting) - 1
            found.append(links)
        return points, sum(links.tocsr() for links in found)

    def _vectors(self, linker: Linker, cells: Array, matches: SparseCoupling, points: Array) -> Array:
        indices, distances = (values[cells] for values in linker.within)
        local = np.where(indices < 0, -1, np.searchsorted(cells, indices))
        is_matched = matches.marginals[0] > 0
        vectors = (matches.barycenters(points) - points[cells]) * is_matched[:, None]
        graph = from_rows(local, distances + 1e-12, len(cells))
        vectors = vectors[nearest_matched(graph, is_matched, linker.start[cells], linker.batches.codes[cells])]
        if self.smoothing:
            local = np.column_stack([np.arange(len(cells)), local])
            mean = SparseCoupling(from_rows(local, np.ones(local.shape), len(cells)))
            for _ in range(self.smoothing):
                vectors = mean.barycenters(vectors)
        return vectors


def nearest_matched(graph: sparse.csr_matrix, is_matched: Array, points: Array, codes: Array) -> Array:
    """For each cell, the matched cell that is nearest along the graph; itself, if its batch has none.

    A part of the graph with no matched cell is entered by the shortest straight step from the rest of its batch.
    """
    guides = np.arange(len(points))
    if not is_matched.any():
        return guides
    _, _, sources = dijkstra(graph, False, np.flatnonzero(is_matched), return_predecessors=True, min_only=True)
    reached = sources >= 0
    guides[reached] = sources[reached]
    parts = connected_components(graph, directed=False)[1]
    for batch in np.intersect1d(codes[~reached], codes[reached]):
        lost, known = (np.flatnonzero((codes == batch) & side) for side in (~reached, reached))
        nearest, gaps = (values[:, 0] for values in nearest_neighbors(points[lost], points[known], k=1))
        order = np.lexsort((gaps, parts[lost]))
        _, firsts, owners = np.unique(parts[lost][order], return_index=True, return_inverse=True)
        guides[lost[order]] = guides[known[nearest[order][firsts][owners]]]
    return guides
