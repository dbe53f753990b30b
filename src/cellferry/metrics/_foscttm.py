"""How close known pairs end up."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from ..ot._checks import as_points
from ..ot._threads import blocks, run_all
from ..ot._types import Seed
from ._sampling import MAX_CELLS, sample_size, shuffled

_BLOCK_PAIRS = 2**18
_TIE = 1e-10  # so that rounding, which changes with the units, cannot decide a tie


def foscttm(x: ArrayLike, y: ArrayLike, *, max_cells: int | None = MAX_CELLS, rng: Seed = 0) -> float:
    """The fraction of samples closer than the true match, averaged over both directions: 0 is perfect, 0.5 chance.

    A tie counts half, so points that have all collapsed to one score 0.5.

    Parameters
    ----------
    x, y
        The same cells in the same order and one space, as measured in two ways.
    max_cells, rng
        Use a sample of this many cells. The score is a mean over pairs of cells, so this has no bias.
    """
    x, y = as_points(x, "x"), as_points(y, "y")
    if x.shape != y.shape:
        raise ValueError(f"x and y must be the same cells in one space, but have shapes {x.shape} and {y.shape}.")
    if (n := sample_size(len(x), max_cells)) < 2:
        raise ValueError("FOSCTTM needs at least 2 cells.")
    rows = shuffled(x + y, rng)[:n]
    x, y = x[rows], y[rows]
    true = np.square(x - y).sum(1)
    limits = true * (1 - _TIE), true * (1 + _TIE)

    def halves(part: slice) -> int:
        squares = cdist(x[part], y, "sqeuclidean")
        np.fill_diagonal(squares[:, part], np.inf)
        sides = [(limits[0][part, None], limits[1][part, None]), limits]
        return sum(int(np.count_nonzero(squares < low) + np.count_nonzero(squares <= high)) for low, high in sides)

    return sum(run_all(halves, blocks(n, _BLOCK_PAIRS // n))) / (4 * n * (n - 1))
