"""All the scores of a stored integration, in one table."""

import numpy as np
import pandas as pd

from .._anndata.cells import Data, Keys
from .._anndata.groups import Groups
from .._log import warn
from ..ot._types import Array, Seed
from ._label_transfer import VOTERS, accuracies
from ._lisi import PERPLEXITY, Neighborhoods
from ._neighbors_kept import neighbors_kept
from ._sampling import MAX_CELLS
from ._stored import Stored


def before_after(
    adata: Data,
    key: str = "transport",
    *,
    label_key: str | None = None,
    batch_key: Keys = None,
    max_cells: int | None = MAX_CELLS,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Score a stored integration against its input. Every score is from 0 to 1, and higher is better.

    Parameters
    ----------
    adata
        What was integrated: one AnnData, or the list or dict of them. It is not changed.
    key
        The result: "transport", "mnn", "embed_mnn", or a `key_added`.
    label_key
        A column of known types, which may have NaN.
    batch_key
        The batches, if not those that were integrated.
    max_cells, rng
        Score a sample of this many cells, against all.

    Returns
    -------
    The columns "before" and "after". The rows are `batch_lisi`, `batch_lisi_shuffled` (the same with the batches
    dealt out at random) and `neighbors_kept`, and with `label_key` also `label_lisi`, `label_transfer` and
    `label_transfer_balanced`. If the batches had no shared space, there is only "after", and no `neighbors_kept`.
    """
    stored = Stored.of(adata, key, batch_key)
    types = None if label_key is None else stored.groups(label_key)
    spaces = {"after": stored.points(stored.slots.points)}
    if stored.has_start:
        spaces = {"before": stored.points(stored.slots.start)} | spaces
    table = pd.DataFrame({when: _scores(x, stored.batches, types, max_cells, rng) for when, x in spaces.items()})
    if stored.has_start:
        kept = neighbors_kept(spaces["before"], spaces["after"], stored.batches.codes, max_cells=max_cells, rng=rng)
        table.loc["neighbors_kept"] = 1.0, kept
    if types is not None and "label_transfer" not in table.index:
        warn(f"No value of obs[{label_key!r}] occurs in two batches, so label transfer was not scored.")
    return table


def _scores(points: Array, batches: Groups, types: Groups | None, max_cells: int | None, rng: Seed) -> dict[str, float]:
    near = Neighborhoods(points, np.ones(len(points), bool), PERPLEXITY, max_cells, rng)
    scores = {
        "batch_lisi": near.mixing(batches, "batches"),
        "batch_lisi_shuffled": near.mixing(near.dealt(batches), "batches"),
    }
    if types is None:
        return scores
    if not (known := types.codes >= 0).all():
        near = Neighborhoods(points, known, PERPLEXITY, max_cells, rng)
    scores["label_lisi"] = 1 - near.mixing(types, "labels")
    if transfer := accuracies(points, types, batches, None, VOTERS, max_cells, rng):
        scores["label_transfer"], scores["label_transfer_balanced"] = transfer
    return scores
