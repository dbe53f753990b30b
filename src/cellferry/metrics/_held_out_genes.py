"""Cross-validation of a spatial mapping."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..pipelines import SpatialMapping
from ..pipelines._mapping_scores import N_FOLDS, summarized


def held_out_genes(
    cells: AnnData,
    tissue: AnnData,
    *,
    alpha: float | Sequence[float | None] | None = None,
    epsilon: float | Sequence[float | None] | None = None,
    n_folds: int = N_FOLDS,
    per_gene: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Hide each fold of the shared genes in turn, map by the rest, and correlate the imputed genes with the measured.

    Nearest-neighbour regression on the same folds is the baseline. Neither AnnData is changed. Larger inputs are scored
    on a sample of 10,000 cells and 5,000 spots.

    Parameters
    ----------
    cells, tissue
        As for `tl.spatial_map`, which need not have run.
    alpha, epsilon
        One value or several, of which every combination is scored. None is the default of `tl.spatial_map`.
    n_folds
        Each takes one mapping for each combination.
    per_gene
        Return a row for each setting and gene instead, with its `pearson`.
    options
        Other options of `tl.spatial_map`.

    Returns
    -------
    A row for each setting and one for the baseline, best first: the `method`, the `alpha` and `epsilon` used, the
    mean `pearson` and the `median_pearson` over genes, and the share of genes for which it `beats_neighbors`.
    """
    grid: list[Any] = list(product(*(values if np.iterable(values) else [values] for values in (alpha, epsilon))))
    if not grid:
        raise ValueError("alpha and epsilon each need at least one value.")
    scores = SpatialMapping(**options).cross_validate(cells, tissue, grid, n_folds)
    return scores.drop(columns="setting").reset_index(drop=True) if per_gene else summarized(scores)
