"""Batches sorted to one type. They differ from the rest mostly by composition, which no hub can tell from an effect."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..ot._hubs import hub_kernel
from ..ot._kernel import Ban
from ..ot._neighbors import not_itself
from ..ot._types import Array
from ._batches import Batches

_NARROW, _SMALL = 0.7, 0.2
_MOST_OTHERS, _MOST_CELLS = 8192, 256
_NEIGHBORS, _STEPS = 30, 8


@dataclass(frozen=True)
class SortedBatches:
    """Which batches look like one type."""

    narrow: Array
    """They vary much less than the others."""
    sliding: Array
    """They are also too small to hold hubs on their type, and would slide toward whichever type is densest. So they
    take no part in the local corrections, and are moved whole by `settling_shifts`."""

    @classmethod
    def of(cls, points: Array, batches: Batches) -> Self:
        """From the cells' coordinates, in the order of `batches`."""
        variances = np.array([points[own][:: 1 + len(points[own]) // 2000].var(0).sum() for own in batches.slices])
        sizes, n = batches.sizes, len(points)
        narrow = variances < _NARROW * (variances @ sizes - variances * sizes) / (n - sizes)
        return cls(narrow, narrow & (sizes < _SMALL * n))


def settling_shifts(points: Array, batches: Batches, moving: Array, fixed: Array) -> Array:
    """A shift for each `moving` batch, after which it lies among the `fixed` ones as their own cells do.

    Any cell is drawn toward the mean of its neighbours, which lies where cells are denser. Only the pull beyond what
    those neighbours feel themselves counts, so a batch with no effect stays where it is.
    """
    shifts = np.zeros((len(batches.sizes), points.shape[1]), np.float32)
    if not moving.any() or not fixed.any():
        return shifts
    others = np.flatnonzero(fixed[batches.codes])
    others = others[:: 1 + len(others) // _MOST_OTHERS]
    known = points[others]

    def means(values: Array, cells: Array, at: Array, *bans: Ban) -> tuple[Array, Array]:
        """Over each cell's neighbours, for the cells that have any; and those cells."""
        bans += () if batches.labels is None else (Ban(batches.labels[cells], batches.labels[others], equal=False),)
        found = hub_kernel(at, known, 1.0, "cpu", bans).strongest(np.zeros(len(known)), _NEIGHBORS)[0]
        counts = np.count_nonzero(found >= 0, axis=1)
        padded = np.pad(values, ((0, 1), (0, 0)))
        return sum(padded[column] for column in found[counts > 0].T) / counts[counts > 0, None], counts > 0

    unpulled = known.copy()
    centres, has_neighbors = means(known, others, known, not_itself(len(known)))
    unpulled[has_neighbors] += known[has_neighbors] - centres
    for batch in np.flatnonzero(moving):
        cells = np.arange(batches.bounds[batch], batches.bounds[batch + 1], 1 + batches.sizes[batch] // _MOST_CELLS)
        for _ in range(_STEPS):
            targets, has_neighbors = means(unpulled, cells, points[cells] + shifts[batch])
            shifts[batch] = (targets - points[cells[has_neighbors]]).sum(0) / max(len(targets), 1)
    return shifts
