"""How unlike the training cells a cell is."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ...ot import nearest_neighbors
from ...ot._threads import blocks
from ...ot._types import Array, Device
from .base import BLOCK, Storable, evenly

_NEIGHBORS, _REFERENCE_CELLS = 5, 5000
_QUANTILE = 0.99


@dataclass(frozen=True)
class Novelty(Storable):
    """A cell's distance to its nearest training cells, over the root of the distance that those have to theirs.

    So a cell near a compact type is judged more strictly than one near a diffuse type. Without the root, a few
    stray training cells would vouch for everything around them.
    """

    reference: Array
    reaches: Array
    limit: float
    """The ratio that one training cell in a hundred exceeds."""

    @classmethod
    def of(cls, points: Array, device: Device) -> Self:
        """From the control cells that a map was fitted on."""
        # Copies of a cell would make its neighbourhood seem infinitely dense.
        points = points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
        points = points[evenly(len(points), _REFERENCE_CELLS)]
        if len(points) == 1:
            return cls(points, np.ones(1), 1e-6 * float(np.abs(points).max() or 1))
        neighbors, distances = nearest_neighbors(points, k=min(_NEIGHBORS, len(points) - 1), device=device)
        reaches = distances.mean(1)
        return cls(points, reaches, float(np.quantile(reaches / np.sqrt(np.median(reaches[neighbors], 1)), _QUANTILE)))

    def scores(self, points: Array, device: Device) -> Array:
        """Above 1 for a cell that is further out than 99% of the training cells."""
        scores, k = np.empty(len(points)), min(_NEIGHBORS, len(self.reference))
        for rows in blocks(len(points), BLOCK):
            neighbors, distances = nearest_neighbors(points[rows], self.reference, k=k, device=device)
            scores[rows] = distances.mean(1) / np.sqrt(np.median(self.reaches[neighbors], 1)) / self.limit
        return scores
