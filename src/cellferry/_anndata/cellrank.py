"""A time course in the form that CellRank takes."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._log import info
from ..ot._coupling import safe_inverse
from .course import TEMPORAL, Course


def cellrank_couplings(adata: AnnData, *, n_partners: int = 100, key: str = TEMPORAL) -> dict[str, Any]:
    """The arguments of CellRank's kernel: `RealTimeKernel(**cellrank_couplings(adata))`.

    CellRank needs a categorical time that sorts in order. So that `adata` stays as it is, the kernel gets a shallow
    copy with such a column, which shares X and the other matrices.

    Parameters
    ----------
    adata, key
        A time course after `temporal_coupling`, with each time coupled to the next, and the stored result.
    n_partners
        How many descendants each cell keeps, the heaviest first. Rows are scaled to sum to 1 again.

    Returns
    -------
    `adata`, `time_key`, and `couplings`: for each pair of times an AnnData of earlier by later cells, with a sparse X.
    Its `obs["mass_kept"]` is the share of each cell's mass that its partners held.
    """
    course = Course.of(adata, key)
    times, codes, time_key = course.times, course.codes, course.params["time_key"]
    steps = list(pairwise(range(len(times.names))))
    if codes.min() < 0 or any(not set(pairwise(track.times)) <= {*steps} & {*track.places} for track in course.tracks):
        raise ValueError("CellRank needs each time coupled to the next, with none skipped in any condition.")
    couplings = {}
    for source, target in steps:
        earlier, later = np.flatnonzero(codes == source), np.flatnonzero(codes == target)
        plans = [track.plan((source, target)) for track in course.tracks if (source, target) in track.places]
        matrix, (kept, counts) = sparse.csr_matrix((len(earlier), len(later))), np.zeros((2, len(earlier)))
        for plan in plans:
            counts[np.searchsorted(earlier, plan.rows)] += 1  # a shared cell is split evenly among the conditions
        for plan in plans:
            rows, columns = np.searchsorted(earlier, plan.rows), np.searchsorted(later, plan.columns)
            heaviest, lengths = plan.coupling.to_sparse(n_partners), np.zeros(len(earlier) + 1, int)
            sums, lengths[rows + 1] = heaviest.sum(1).A1, np.diff(heaviest.indptr)
            kept[rows] += sums * safe_inverse(plan.coupling.marginals[0]) / counts[rows]
            heaviest.data *= np.repeat(safe_inverse(sums) / counts[rows], lengths[rows + 1])
            matrix += sparse.csr_matrix((heaviest.data, columns[heaviest.indices], lengths.cumsum()), matrix.shape)
        if not kept.all():
            raise ValueError(
                f"{np.count_nonzero(kept == 0)} cells at time {times.names[source]!r} have no descendants, and "
                "CellRank would send them everywhere. Drop them, and run temporal_coupling again."
            )
        info(f"time {times.names[source]} → {times.names[target]}: the partners hold {kept.mean():.0%} of the mass")
        obs = pd.DataFrame({"mass_kept": np.minimum(kept, 1)}, adata.obs_names[earlier])
        coupling = AnnData(matrix, obs, pd.DataFrame(index=adata.obs_names[later]))
        couplings[float(times.values[source]), float(times.values[target])] = coupling
    shared = {name: dict(getattr(adata, name)) for name in ("uns", "obsm", "varm", "obsp")}
    layers = {name: layer for name, layer in adata.layers.items() if name is not None}
    copy = AnnData(adata.X, adata.obs.copy(), adata.var.copy(), layers=layers, raw=adata.raw, **shared)
    copy.obs[time_key] = pd.Categorical.from_codes(codes, times.values, ordered=True)
    return {"adata": copy, "time_key": time_key, "couplings": couplings}
