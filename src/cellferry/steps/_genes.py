"""Carries a correction from the reduced space back to the genes."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from ..ot._types import Array
from ._batches import Batches


def linear_carrier(batches: Batches, corrected: Array) -> Callable[[Array], Array]:
    """A function that corrects a block of genes, given as cells × genes.

    Each gene moves as its regression on the coordinates predicts. Its batch means that the coordinates
    do not explain are then evened out too.
    """
    centred = batches.points - batches.points.mean(0, dtype=float)
    inverse = np.linalg.pinv(centred.T @ centred, rcond=1e-10, hermitian=True)
    n, moves = len(centred), corrected - batches.points
    averaging = sparse.csr_matrix((1 / batches.sizes[batches.codes], np.arange(n), batches.bounds))
    centres = averaging @ centred

    def carry(genes: Array) -> Array:
        slopes = inverse @ (centred.T @ genes)
        unexplained = averaging @ genes - centres @ slopes
        unexplained -= batches.sizes @ unexplained / n if batches.reference is None else unexplained[batches.reference]
        return genes + moves @ slopes - unexplained[batches.codes]

    return carry
