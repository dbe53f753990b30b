"""Distances between samples, as a scanpy-style function."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd
from scipy import sparse

from .._anndata.cells import Cells, Data, Design, Keys, listed
from .._anndata.samples import Samples
from .._anndata.space import Representation, dense_checked
from ..ot._checks import require_count
from ..ot._many import Clouds
from ..ot._types import Array, Device, Metric, Seed
from ..steps._patients.distances import CostFunction, Method, SampleDistance
from ..steps._patients.learning import in_canonical_order


def sample_distances(
    adata: Data,
    sample_key: Keys = None,
    *,
    method: Method = SampleDistance.method,
    metric: Metric | Array | CostFunction | pd.DataFrame = SampleDistance.metric,
    composition_key: str | None = None,
    use_rep: str | None = None,
    layer: str | None = None,
    mask_var: str | Array | None = None,
    n_pcs: int | None = None,
    max_cells: int | None = None,
    epsilon: float = SampleDistance.epsilon,
    n_hubs: int = SampleDistance.n_hubs,
    rng: Seed = SampleDistance.rng,
    device: Device = SampleDistance.device,
) -> pd.DataFrame:
    """Measure how far the cells of each sample must move to become those of each other sample.

    Samples may have any number of cells, and each has a mass of 1.

    Parameters
    ----------
    adata
        An AnnData, or a list or dict of them.
    sample_key
        The column of obs that names the samples, or several. Without it, each AnnData is a sample.
    method
        "exact"; "entropic", the debiased Sinkhorn divergence; or "factored", through `n_hubs` hubs. The last two
        leave out much of the sampling noise, which makes small samples look far from all others.
    metric
        The cost between cells. "euclidean" gives the distance W₁, and "sqeuclidean" W₂ (the root of the cost);
        "cosine" and "correlation" are the other names. An array of dimensions × k is a projection, after which
        the cost is Euclidean. A function takes two arrays of cells and returns their matrix of costs, which must
        be symmetric. With `composition_key`, a DataFrame gives the costs between types.
    composition_key
        A column of cell types. A sample is then its shares of the types, each at its mean over all samples.
    use_rep, layer, mask_var, n_pcs
        As in `transport_correct`. `use_rep="X_ggml"` gives the distances under a learned metric.
    max_cells
        Thin larger samples to this many cells. By default all cells are used.
    epsilon
        The blur of "entropic", relative to the mean cost among all cells.
    n_hubs, rng
        The number of hubs of "factored", and their seed.
    device
        "cpu", or "cuda" with the `gpu` extra. Exact plans between samples of up to 3,000 cells stay on the CPU.

    Returns
    -------
    Samples × samples, symmetric and 0 on the diagonal. Nothing is written.
    """
    cells = Cells.of(adata)
    samples = Samples.of(cells, sample_key)
    if len(samples.names) < 2:
        raise ValueError(f"There is only one sample, {listed(samples.names)}. Pass a sample_key that tells them apart.")
    if max_cells is not None:
        require_count(max_cells, "max_cells")
    types = None if composition_key is None else _types(cells, composition_key)
    if isinstance(metric, pd.DataFrame):
        if types is None:
            raise ValueError("A DataFrame as metric gives the costs between cell types, so it needs composition_key.")
        metric, points = _Table.of(metric, pd.Index(types.names)), types.codes[:, None].astype(float)
    else:
        points = Representation(use_rep, layer, mask_var, n_pcs).fit(cells, np.zeros(len(cells), int))[1]
        if not isinstance(metric, str) and not callable(metric):
            if len(projection := dense_checked(metric, "metric")) != points.shape[1]:
                raise ValueError(
                    f"As a projection, metric must have a row for each of the {points.shape[1]} dimensions."
                )
            metric, points = "euclidean", points @ projection
    distance = SampleDistance(method, cast("Metric | CostFunction", metric), epsilon, n_hubs, rng, device)
    if types is None:
        clouds = in_canonical_order(samples.clouds(points)).thinned(max_cells)
    else:
        clouds = _compositions(samples, types, points)
    return pd.DataFrame(distance.matrix(clouds), samples.names, samples.names)


def _types(cells: Cells, key: str) -> Design:
    """Unlike samples, types are the same in every AnnData."""
    codes, names = cells.column(key)
    if missing := np.count_nonzero(codes < 0):
        raise ValueError(f"obs[{key!r}] is missing (NaN) for {missing} cells. Label them or drop them.")
    return Design(codes, names)


def _compositions(samples: Samples, types: Design, points: Array) -> Clouds:
    centres = np.array([points[rows].mean(0, dtype=float) for rows in types.rows.values()])
    counts = sparse.csr_matrix((np.ones(len(points)), (samples.codes, types.codes)))
    return Clouds(centres[counts.indices], counts.data, counts.indptr.astype(np.int64))


@dataclass(frozen=True)
class _Table:
    """Costs between types, as a function of points that hold the types' codes."""

    costs: Array

    @classmethod
    def of(cls, table: pd.DataFrame, names: pd.Index) -> _Table:
        table = table.rename(index=str, columns=str)
        if len(missing := names.difference(table.index.intersection(table.columns))):
            raise KeyError(f"metric needs a row and a column for every type, but lacks {listed(missing)}.")
        costs = dense_checked(table.loc[names, names], "metric")
        if costs.shape != (len(names),) * 2 or not np.allclose(costs, costs.T) or costs.diagonal().any():
            raise ValueError("metric must list each type once, be symmetric, and be 0 on its diagonal.")
        return cls(costs)

    def __call__(self, x: Array, y: Array) -> Array:
        return self.costs[x.astype(int), y.astype(int).T]
