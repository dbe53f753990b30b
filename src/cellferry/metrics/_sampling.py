"""Which cells are scored, and their neighbours among all cells."""

import numpy as np

from ..ot._checks import require_count
from ..ot._types import Array, Seed
from ..steps._batches import canonical_order
from ._search import nearest

MAX_CELLS = 10_000


def shuffled(points: Array, rng: Seed) -> Array:
    """The rows in a random order that depends on their coordinates, not on where they stand.

    Its first rows are the sample. It also breaks ties, which would otherwise favour the batch that comes first.
    """
    order = canonical_order(points)
    return np.random.default_rng(rng).permutation(order)


def sample_size(n: int, max_cells: int | None) -> int:
    """How many of `n` cells to use."""
    if max_cells is None:
        return n
    require_count(max_cells, "max_cells")
    return min(n, max_cells)


def neighbors_of_first(points: Array, count: int, k: int) -> tuple[Array, Array]:
    """For each of the first `count` points, the `k` nearest of all the others, and their distances."""
    indices, squares = nearest(points[:count], points, k + 1)
    others = indices != np.arange(count)[:, None]
    others[others.all(1), -1] = False  # among many duplicates, a point may not have found itself
    return indices[others].reshape(count, k), np.sqrt(squares[others]).reshape(count, k)
