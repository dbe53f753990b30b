"""Populations between the sampled times."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._anndata.cells import listed
from .._anndata.course import TEMPORAL, Course
from .._anndata.expression import Expression
from .._anndata.source import in_memory
from .._settings import settings
from ..ot._checks import require_count
from ..ot._rows import draw_pairs
from ..ot._types import Array, Seed
from ._time_genes import Genes, expression_of

_MOST_CELLS = 10_000


def interpolate_time(
    adata: AnnData,
    time: float,
    *,
    n_cells: int | None = None,
    genes: Genes = None,
    layer: str | None = None,
    condition: Any = None,
    key: str = TEMPORAL,
    rng: Seed = 0,
) -> AnnData:
    """The population at a time between two samples: pairs drawn from their plan, each placed on the line between.

    Parameters
    ----------
    adata, genes, layer, key
        As in `gene_trends`.
    time
        A number. Ordered labels count as 0, 1, 2, and so on.
    n_cells
        How many cells to draw. By default as many as the two samples have on average, up to 10,000.
    condition
        Which condition, if several were coupled.
    rng
        The seed.

    Returns
    -------
    New cells, with X (on the log scale, if it held counts), and each entry of obsm that is the `use_rep` or starts
    with `X_`. `obs` has their time, and the names of the `source_cell` and `target_cell` that each lies between.
    """
    course = Course.of(adata, key, condition)
    if len(course.tracks) > 1:
        raise ValueError(f"Choose a condition: {listed(track.condition for track in course.tracks)}.")
    track, values = course.tracks[0], course.times.values
    around = [(s, t) for s, t in track.places if isinstance(time, Real) and values[s] <= time <= values[t]]
    if not around:
        spans = listed(f"{values[s]:g} to {values[t]:g}" for s, t in track.places)
        raise ValueError(f"time must be a number within a coupled pair of times ({spans}), not {time!r}.")
    source, target = min(around, key=lambda pair: values[pair[1]] - values[pair[0]])
    plan, share = track.plan((source, target)), float((time - values[source]) / (values[target] - values[source]))
    count = min(sum(plan.coupling.shape) // 2, _MOST_CELLS) if n_cells is None else n_cells
    require_count(count, "n_cells")
    rows, columns = draw_pairs(plan.coupling, share, count, np.random.default_rng(rng))
    rows, columns = plan.rows[rows], plan.columns[columns]
    obs = {
        course.params["time_key"]: time,
        "source_cell": adata.obs_names[rows],
        "target_cell": adata.obs_names[columns],
    }
    new = AnnData(obs=pd.DataFrame(obs, index=[f"{time:g}-{cell}" for cell in range(count)]))
    if adata.n_vars and (adata.X is not None or layer is not None):
        expression = expression_of(adata, genes, layer)
        new = AnnData(_mixed(expression, rows, columns, share), new.obs, pd.DataFrame(index=expression.genes))
    for name in adata.obsm:
        if name.startswith("X_") or name == course.params.get("use_rep"):
            points = in_memory(adata.obsm[name])
            new.obsm[name] = (1 - share) * points[rows] + share * points[columns]
    return new


def _mixed(expression: Expression, rows: Array, columns: Array, share: float) -> Any:
    """Reads only the cells that were drawn, and keeps sparse values sparse."""
    used, parts = np.union1d(rows, columns), []
    for run, block in expression.read():
        if not sparse.issparse(block):
            settings.require_memory(16.0 * len(rows) * block.shape[1], "The new cells", "Lower n_cells or name genes")
        parts.append(block[used[(used >= run.start) & (used < run.stop)] - run.start].astype(np.float32))
    values = sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
    return (1 - share) * values[np.searchsorted(used, rows)] + share * values[np.searchsorted(used, columns)]
