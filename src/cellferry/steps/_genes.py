"""Carries a correction from the reduced space back to the genes."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from ..ot._types import Array
from ._batches import Batches
from ._representation import Blocks, sums_by_code


@dataclass(frozen=True)
class GeneShifts:
    """Each gene moves as its regression on the coordinates predicts.

    Its batch means that the coordinates do not explain are then evened out too.
    """

    slopes: Array
    """Dimensions × genes."""
    unexplained: Array
    """Batches × genes."""

    @classmethod
    def fit(cls, read: Blocks, batches: Batches) -> Self:
        """From one pass over the genes, whose cells are in the input's order."""
        centred = batches.points - batches.points.mean(0, dtype=float)
        products: Any = 0
        sums: Any = 0
        job = partial(_moments, len(batches.sizes))
        for _, (more_products, more_sums) in read(job, centred[batches.places], batches.codes[batches.places]):
            products, sums = products + more_products, sums + more_sums
        slopes = np.linalg.pinv(centred.T @ centred, rcond=1e-10, hermitian=True) @ products
        unexplained = (sums - np.add.reduceat(centred, batches.bounds[:-1]) @ slopes) / batches.sizes[:, None]
        level = (
            batches.sizes @ unexplained / len(centred) if batches.reference is None else unexplained[batches.reference]
        )
        return cls(slopes.astype(np.float32), (unexplained - level).astype(np.float32))

    def __call__(self, genes: Array, moves: Array, codes: Array) -> Array:
        """Correct the genes of some cells in place, given their moves in the reduced space and their batches."""
        genes += moves.astype(np.float32) @ self.slopes
        genes -= self.unexplained[codes]
        return genes


def _moments(n_batches: int, genes: Any, centred: Array, codes: Array) -> tuple[Array, Array]:
    return centred.T @ genes, sums_by_code(genes, codes, n_batches)
