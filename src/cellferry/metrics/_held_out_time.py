"""How well a time that was left out is rebuilt from its neighbours."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.course import one_adata
from .._anndata.spans import Span
from .._anndata.times import Times
from .._log import warn
from ..ot._checks import require_count
from ..ot._rows import draw_pairs
from ..ot._types import Seed
from ..pipelines._temporal import TemporalCoupling
from ._sampling import shuffled
from ._two_sample import energy_distances


def held_out_time(
    adata: AnnData, time_key: str, *, max_cells: int = 2000, rng: Seed = 0, **options: Any
) -> pd.DataFrame:
    """Hide each inner time in turn, rebuild it from a coupling of its neighbours, and compare with the hidden cells.

    It needs no earlier call, and writes nothing. All times are placed in one representation, so that the distances
    can be compared.

    Parameters
    ----------
    adata, time_key
        As in `cellferry.tl.temporal_coupling`.
    max_cells, rng
        How many cells of each population are compared, and the seed. The couplings use all cells.
    options
        Those of `temporal_coupling`, except for `pairs`.

    Returns
    -------
    For each hidden `time` (and `condition`), the energy distance from its cells to those interpolated by `transport`,
    to those interpolated between `random` pairs, and to the `earlier` and the `later` sample. `error` is the first
    over the second: below 1, the coupling knows something. It is NaN where random pairs already fit.
    """
    require_count(max_cells, "max_cells", 2)
    if "pairs" in options:
        raise TypeError("held_out_time chooses its own pairs: the neighbours of each inner time.")
    cells, model, rng = one_adata(adata), TemporalCoupling(**options), np.random.default_rng(rng)
    times, codes = Times.read(cells, time_key)
    steps = [(a, b) for a, b in pairwise(model.spans(cells, times, codes)) if a.condition == b.condition]
    if not steps:
        raise ValueError("To hold a time out, there must be at least three, within a condition if there are any.")
    if not times.are_numbers:
        warn(f"obs[{time_key!r}] holds labels, so the times count as evenly spaced. Give numbers if they are not.")
    points = model.representation.fit(cells, np.zeros(len(cells), int))[1]
    spans = [Span(a.source, b.target, a.condition, a.rows, b.columns) for a, b in steps]
    plans, distances = model.solve(times, spans, model.intervals(cells, times, spans, points.__getitem__)), []
    for (step, _), span, plan in zip(steps, spans, plans, strict=True):
        start, middle, end = times.values[[span.source, step.target, span.target]]
        share = (middle - start) / (end - start)
        hidden, earlier, later = (
            points[rows][shuffled(points[rows], rng)[:max_cells]] for rows in (step.columns, span.rows, span.columns)
        )
        rows, columns = draw_pairs(plan.coupling, share, max_cells, rng)
        coupled = (1 - share) * points[plan.rows[rows]] + share * points[plan.columns[columns]]
        evenly = [rng.permutation(np.resize(side, (max_cells, side.shape[1]))) for side in (earlier, later)]
        guesses = coupled, (1 - share) * evenly[0] + share * evenly[1], earlier, later
        distances.append(energy_distances(guesses, hidden))
    table = pd.DataFrame(distances, columns=["transport", "random", "earlier", "later"])
    table.insert(0, "time", times.labels([step.target for step, _ in steps]))
    if model.condition_key is not None:
        table.insert(0, "condition", [span.condition for span in spans])
    return table.assign(error=table["transport"] / table["random"].where(table["random"] > 0))
