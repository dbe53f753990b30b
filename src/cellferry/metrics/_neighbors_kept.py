"""How much of each batch's own structure a correction keeps."""

import numpy as np
from numpy.typing import ArrayLike

from .._anndata.groups import Groups
from ..ot._checks import as_points, require_count
from ..ot._types import Seed
from ._sampling import MAX_CELLS, neighbors_of_first, sample_size, shuffled


def neighbors_kept(
    before: ArrayLike,
    after: ArrayLike,
    batches: ArrayLike | None = None,
    *,
    n_neighbors: int = 15,
    max_cells: int | None = MAX_CELLS,
    rng: Seed = 0,
) -> float:
    """The share of a cell's nearest cells within its batch that are still so afterwards, averaged over cells.

    Parameters
    ----------
    before, after
        The same cells, in any two spaces.
    batches
        Each cell's batch. By default they are all one.
    n_neighbors
        In a small batch it is lowered to half the other cells, or all would be kept whatever happened.
        Batches of one or two cells are left out.
    max_cells, rng
        Score a sample of this many cells, against all.
    """
    require_count(n_neighbors, "n_neighbors")
    before, after = as_points(before, "before"), as_points(after, "after")
    if len(before) != len(after):
        raise ValueError(f"before and after must hold the same cells, but have {len(before)} and {len(after)} rows.")
    groups = Groups.of_batches(np.zeros(len(before), int) if batches is None else batches, len(before))
    order = shuffled(before, rng)
    order = order[groups.sizes[groups.codes[order]] > 2]
    if not len(order):
        raise ValueError("Every batch has fewer than 3 cells, so there are no neighbours to keep.")
    codes, count, kept = groups.codes[order], sample_size(len(order), max_cells), 0.0
    for batch, sampled in zip(*np.unique(codes[:count], return_counts=True), strict=True):
        rows = order[codes == batch]
        size = min(n_neighbors, (len(rows) - 1) // 2)
        both = np.sort(np.hstack([neighbors_of_first(x.take(rows, 0), sampled, size)[0] for x in (before, after)]))
        kept += np.count_nonzero(both[:, 1:] == both[:, :-1]) / size
    return float(kept / count)
