"""The default correction: coarse transport through hubs, then fine transport through anchor cells."""

from dataclasses import dataclass

import numpy as np

from .._settings import settings
from ..ot._checks import require_count
from ..ot._threads import serial_blas
from ..ot._types import Array, Device, Seed
from ._anchors import Anchors
from ._batches import Batches, Integration, standardized
from ._coarse import align_through_hubs
from ._matching import warn_of_unmatched
from ._neighborhoods import local_coupling, neighbors_of
from ._restraint import Restraint
from ._sorted import SortedBatches

_ENOUGH_TO_SCORE = 256  # anchors that tell who is matched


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
        The share of their own batch's neighbours that the fine stage leaves to the cells.
    rng
        Seeds the hubs and the anchors.
    device
        "cpu" or "cuda".
    """

    refine: bool = True
    n_hubs: int = 64
    n_anchors: int = 640
    min_kept: float = 0.91
    rng: Seed = 0
    device: Device = "cpu"

    def __call__(self, batches: Batches) -> Integration:
        """Correct the batches, and find each cell's partners."""
        with serial_blas():
            run = _Run(self, batches, search_again=True)
            coupling = local_coupling(run.points, run.neighbors, batches, run.matched, run.anchors.epsilon, self.device)
        warn_of_unmatched(batches, coupling)
        details = {
            "neighbors_kept": run.restraint.kept(run.points),
            "bandwidth": float(run.anchors.epsilon**0.5 * run.radius),
        }
        return Integration(run.corrected(), run.matched * (np.diff(coupling.indptr) > 0), coupling, details)

    def align(self, batches: Batches) -> tuple[Array, Array]:
        """Only the corrected coordinates and the matched scores."""
        with serial_blas():
            run = _Run(self, batches, search_again=False)
        return run.corrected(), run.matched


class _Run:
    """One correction, in standard units. The coarse stage's neighbours do for the scores, but not for partners."""

    def __init__(self, options: HubTransport, batches: Batches, *, search_again: bool) -> None:
        require_count(options.n_hubs, "n_hubs")
        require_count(options.n_anchors, "n_anchors")
        n, d = batches.points.shape
        settings.require_memory(
            24.0 * len(batches.sizes) * min(options.n_anchors, n) * (d + 32),
            f"Correcting {len(batches.sizes)} batches in {d} dimensions",
            "Use fewer batches or dimensions",
        )
        self._batches, rng = batches, np.random.default_rng(options.rng)
        start, self.radius = standardized(batches.clouds)
        kinds = SortedBatches.of(start, batches)
        points, shifts, settled = align_through_hubs(start, batches, kinds, options.n_hubs, rng, options.device)
        self._start, self.points = start, points
        n_anchors = options.n_anchors if options.refine else min(options.n_anchors, _ENOUGH_TO_SCORE)
        self.anchors = Anchors(points, batches, n_anchors, rng, options.device)
        self.restraint = Restraint(start, batches, rng, options.device)
        self.neighbors = neighbors_of(points, options.device)
        share, company = self.anchors.mixing(points, self.neighbors)
        # A small group with no counterpart has made its own offsets, which only drag it toward another type.
        alone = np.flatnonzero(company < 1)
        points[alone] += (1 - company[alone, None]) * (start[alone] - shifts[batches.codes[alone]] - points[alone])
        if options.refine:
            self.points = self.restraint.apply(
                points, self.anchors.refine(points, share, company, kinds.sliding), options.min_kept
            )
            if search_again:
                self.neighbors = neighbors_of(self.points, options.device)
            share, company = self.anchors.mixing(self.points, self.neighbors)
        # A sorted batch is many times its share of the cells where its type is, which does not make it alone.
        self.matched: Array = np.minimum(share, np.maximum(company, settled[batches.codes]))

    def corrected(self) -> Array:
        """In the input's units."""
        given = self._batches.points
        return given + (self.points - self._start) * given.dtype.type(self.radius)
