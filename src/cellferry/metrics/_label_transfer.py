"""Whether a cell's neighbours in other batches are of its own type."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._anndata.cells import batch_name
from .._anndata.groups import Groups
from .._log import warn
from ..ot._checks import as_points, require_count
from ..ot._kernel import Ban
from ..ot._types import Array, Seed
from ._sampling import MAX_CELLS, sample_size, shuffled
from ._search import nearest

VOTERS = 15


def label_transfer_accuracy(
    points: ArrayLike,
    labels: ArrayLike,
    batches: ArrayLike,
    *,
    reference: Any = None,
    balanced: bool = False,
    n_neighbors: int = VOTERS,
    max_cells: int | None = MAX_CELLS,
    rng: Seed = 0,
) -> float:
    """The share of cells whose label wins the vote of their `n_neighbors` nearest cells in other batches.

    Cells with NaN neither vote nor are scored. A cell whose label no voter has cannot be right, and is not scored.

    Parameters
    ----------
    points
        Cells × dimensions.
    labels, batches
        Each cell's type and batch.
    reference
        The one batch that votes, for all the others. By default each batch is predicted from the rest.
    balanced
        Average over the types, so that rare ones count as much as common ones.
    n_neighbors
        The number of voters. The nearest of them breaks a tie.
    max_cells, rng
        Score a sample of about this many cells, of every type, against all.
    """
    points = as_points(points, "points")
    types, groups = Groups.of(labels, len(points), "labels"), Groups.of_batches(batches, len(points))
    if (scores := accuracies(points, types, groups, reference, n_neighbors, max_cells, rng)) is None:
        where = "two batches" if reference is None else "both the reference and another batch"
        raise ValueError(f"No label occurs in {where}, so none can be transferred.")
    return scores[bool(balanced)]


def accuracies(
    points: Array, types: Groups, batches: Groups, reference: Any, n_neighbors: int, max_cells: int | None, rng: Seed
) -> tuple[float, float] | None:
    """The plain and the balanced accuracy, or None if no cell can be scored."""
    require_count(n_neighbors, "n_neighbors")
    order = shuffled(points, rng)
    voters = cells = order[types.codes[order] >= 0]
    if reference is not None:
        home = batches.names.index(batch_name(reference, batches.shown().names, "The reference"))
        voters = cells[batches.codes[cells] == home]
    votes = np.zeros((len(batches.names), len(types.names)), int)
    np.add.at(votes, (batches.codes[voters], types.codes[voters]), 1)
    available = votes.sum(0) - votes
    cells = cells[available[batches.codes[cells], types.codes[cells]] > 0]
    if not len(cells):
        return None
    if (fewest := available.sum(1)[batches.codes[cells]].min()) < n_neighbors:
        warn(
            f"Some cells have only {fewest} labelled cells to take a label from. Lower n_neighbors from {n_neighbors}."
        )
    present, sizes = np.unique(types.codes[cells], return_counts=True)
    # Half the sample is shared evenly among the types, so that a rare one is never missed.
    count = sample_size(len(cells), max_cells)
    quotas = sizes if count == len(cells) else np.ceil(count * (sizes / len(cells) + 1 / len(sizes)) / 2).astype(int)
    by_type = np.split(cells[np.argsort(types.codes[cells], kind="stable")], np.cumsum(sizes)[:-1])
    cells = np.concatenate([rows[:quota] for rows, quota in zip(by_type, quotas, strict=True)])
    own_batch = Ban(batches.codes[cells], batches.codes[voters], equal=True)
    found, _ = nearest(points[cells], points.take(voters, 0), min(n_neighbors, len(voters)), own_batch)
    truth = types.codes[cells]
    right = _winners(np.append(types.codes[voters], -1)[found]) == truth
    recalls = np.bincount(truth, right)[present] / np.bincount(truth)[present]
    return float(np.average(recalls, weights=sizes)), float(recalls.mean())


def _winners(ballots: Array) -> Array:
    """Each row's commonest value other than -1; of several, the one that comes first."""
    support = sum(ballots == column[:, None] for column in ballots.T) * (ballots >= 0)
    return ballots[np.arange(len(ballots)), support.argmax(1)]
