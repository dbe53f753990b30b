"""The default correction: coarse transport through hubs, then fine transport through anchor cells."""

from dataclasses import dataclass

import numpy as np

from .._settings import settings
from ..ot._checks import require_count
from ..ot._threads import serial_blas
from ..ot._types import Device, Seed
from ._anchors import Anchors
from ._batches import Batches, Integration, standardized
from ._coarse import align_through_hubs
from ._neighborhoods import NeighborhoodProbe, local_coupling, neighbors_of


@dataclass(frozen=True)
class HubTransport:
    """Moves each cell by its batch's offset at the hubs that it is transported to.

    Parameters
    ----------
    refine
        Follow the coarse stage with the fine one, which also evens out the batches' noise.
    n_hubs
        Hubs of the coarse stage; at most one for 30 cells.
    n_anchors
        Cells that serve as the hubs of the fine stage.
    min_kept
        The fine stage stops short where it would leave cells a smaller share of their neighbours than this.
    rng
        Seeds the hubs and the anchors.
    device
        "cpu" or "cuda".
    """

    refine: bool = True
    n_hubs: int = 64
    n_anchors: int = 1024
    min_kept: float = 0.91
    rng: Seed = 0
    device: Device = "cpu"

    def __call__(self, batches: Batches) -> Integration:
        """Correct the batches."""
        require_count(self.n_hubs, "n_hubs")
        require_count(self.n_anchors, "n_anchors")
        settings.require_memory(
            24.0 * len(batches.sizes) * min(self.n_anchors, len(batches.rows)) * (batches.points.shape[1] + 32),
            f"Correcting {len(batches.sizes)} batches in {batches.points.shape[1]} dimensions",
            "Use fewer batches or dimensions",
        )
        with serial_blas():
            return self._correct(batches, np.random.default_rng(self.rng))

    def _correct(self, batches: Batches, rng: np.random.Generator) -> Integration:
        start, radius = standardized(batches.clouds)
        points, shifts = align_through_hubs(start, batches, self.n_hubs, rng, self.device)
        # Fewer anchors are enough to tell who is matched.
        anchors = Anchors(points, batches, self.n_anchors // (1 if self.refine else 4), rng, self.device)
        probe = NeighborhoodProbe(start, batches, rng)
        neighbors = neighbors_of(points, self.device)
        share, company = anchors.mixing(points, neighbors)
        # A small group with no counterpart has made its own offsets, which only drag it toward another type.
        alone = np.flatnonzero(company < 1)
        points[alone] += (1 - company[alone, None]) * (start[alone] - shifts[batches.codes[alone]] - points[alone])
        if self.refine:
            points = probe.restrain(points, anchors.refine(points, share, company), self.min_kept)
            neighbors = neighbors_of(points, self.device)
            share, company = anchors.mixing(points, neighbors)
        matched = np.minimum(share, company)
        coupling = local_coupling(points, neighbors, batches, matched, anchors.epsilon, self.device)
        details = {"neighbors_kept": probe.kept(points), "bandwidth": float(np.sqrt(anchors.epsilon) * radius)}
        corrected = batches.points + (points - start) * batches.points.dtype.type(radius)
        return Integration(corrected, matched * (np.diff(coupling.indptr) > 0), coupling, details)
