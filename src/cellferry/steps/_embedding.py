"""A joint graph of all batches, and its drawing."""

from dataclasses import dataclass
from itertools import combinations, permutations
from operator import call
from typing import Literal

import numpy as np
from scipy import sparse

from ..ot import SparseCost
from ..ot._checks import require_choice, require_count
from ..ot._coupling import from_rows
from ..ot._pairs import squared_distances
from ..ot._sparse_cost import with_data
from ..ot._threads import run_all, serial_blas
from ..ot._types import Device, Seed
from ._batches import Batches, Integration
from ._fuzzy import fuzzy_union, memberships
from ._layouts import first_layout, mde_layout, umap_layout
from ._linking import Linker, matched_share
from ._matching import MatchingLike, as_matching, warn_of_unmatched
from ._neighbor_matchings import MutualNeighbors

GraphLayout = Literal["umap", "mde"] | None
_THIN, _BORROW_FROM = 2, 5


@dataclass(frozen=True)
class JointEmbedding:
    """Joins the matches between batches and the neighbours within them in one graph, and draws it.

    Parameters
    ----------
    matching
        Finds the edges between batches.
    n_neighbors
        Edges from each cell within its batch.
    layout
        "umap", or "mde" with the `mde` extra. None builds only the graph, and gives the leading PCs as a sketch.
    n_components
        2 or 3.
    min_dist
        How tightly UMAP packs the cells, from 0 to 1.
    prealign
        As in `CorrectionVectors`.
    """

    matching: MatchingLike = MutualNeighbors()
    n_neighbors: int = 10
    layout: GraphLayout = "umap"
    n_components: int = 2
    min_dist: float = 0.7
    prealign: bool = True
    rng: Seed = 0
    device: Device = "cpu"

    def __call__(self, batches: Batches) -> Integration:
        """Embed the batches."""
        require_count(self.n_neighbors, "n_neighbors")
        require_choice(self.layout, ("umap", "mde", None), "layout")
        require_choice(self.n_components, (2, 3), "n_components")
        if not 0 <= self.min_dist <= 1:
            raise ValueError(f"min_dist must be from 0 to 1, not {self.min_dist}.")
        rng = np.random.default_rng(self.rng)
        with serial_blas():
            linker = Linker(batches, self.n_neighbors, self.prealign, rng, self.device)
            links = self._links(linker)
            connectivities, distances = _graph(linker, _reinforced(links, linker))
            points = first_layout(linker.aligned, self.n_components, rng)
        warn_of_unmatched(batches, links)
        if self.layout == "umap" and connectivities.nnz:
            points = umap_layout(connectivities, points, self.min_dist, rng)
        elif self.layout == "mde" and connectivities.nnz:
            points = mde_layout(connectivities, points, rng)
        return Integration(points, *matched_share(links, linker), graph=(connectivities, distances))

    def _links(self, linker: Linker) -> sparse.csr_matrix:
        """Row i holds the matches of cell i."""
        n, matching = len(linker.start), as_matching(self.matching).among(len(linker.groups) - 1)
        pairs = list((permutations if matching.one_way else combinations)(linker.groups, 2))
        found = [sparse.coo_matrix((n, n)), *linker.link(matching, pairs, linker.aligned)]
        found += [] if matching.one_way else [links.T for links in found]
        rows, columns, masses = (
            np.concatenate([getattr(part, name) for part in found]) for name in ("row", "col", "data")
        )
        return sparse.csr_matrix((masses, (rows, columns)), (n, n))


def _reinforced(links: sparse.csr_matrix, linker: Linker) -> sparse.csr_matrix:
    """A one-to-one matching is too thin to hold batches together, so then cells borrow their neighbours' matches."""
    n, labels = links.shape[0], linker.batches.labels
    if links.nnz >= _THIN * np.count_nonzero(np.diff(links.indptr)) * (len(linker.groups) - 1):
        return links
    near = linker.within[0][:, :_BORROW_FROM]
    borrowed = SparseCost(from_rows(near, np.full(near.shape, 0.1), n) @ links)
    return links + (borrowed if labels is None else borrowed.within_labels(labels, labels)).matrix


def _graph(linker: Linker, links: sparse.csr_matrix) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Connectivities, and distances in the input's units."""
    n, codes = links.shape[0], linker.batches.codes
    sources = np.repeat(np.arange(n), np.diff(links.indptr))
    # Sparse sums drop zeros, and copies of a cell are at distance zero.
    across = with_data(links, np.sqrt(squared_distances(linker.aligned, linker.aligned, sources, links.indices)) + 1e-9)
    within = from_rows(linker.within[0], linker.within[1] + 1e-9, n)
    # The strongest match is the heaviest or, of equally heavy ones, the nearest.
    weakness = with_data(links, across.data - 1e3 * np.log(links.data))
    near, matched = run_all(lambda edges: _single(memberships(edges, codes)), (within, weakness))
    weights, distances = run_all(
        call, (lambda: fuzzy_union(near + matched), lambda: _single(within + across, linker.unit))
    )
    return weights, distances


def _single(matrix: sparse.csr_matrix, factor: float = 1.0) -> sparse.csr_matrix:
    """In float32. `astype` would first sort the entries."""
    return with_data(matrix, (matrix.data * factor).astype(np.float32))
