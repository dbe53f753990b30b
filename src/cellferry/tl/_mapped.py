"""What a spatial mapping carries between the cells and the tissue: genes, proportions and labels."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._anndata.cells import as_keys
from .._anndata.coordinates import read_coordinates
from .._anndata.gene_names import find_genes
from .._anndata.mapped import KEY, Mapped
from .._anndata.panel import FEWEST_FOR_TOTALS, stacked, unlogged, whole_expression
from .._log import info, progress
from .._settings import settings
from ..ot import SparseCoupling
from ..ot._checks import require_choice
from ..ot._threads import blocks
from ..steps._label_transfer import through_coupling
from ..steps._mapping.deconvolution import deconvolved
from ..steps._mapping.imputation import Averager
from ..steps._representation import dense
from ._labels import known_labels, transfer_labels

_BLOCK_VALUES = 2**26


def impute_genes(
    cells: AnnData,
    tissue: AnnData,
    genes: Sequence[str] | str | None = None,
    *,
    key: str = KEY,
    layer: str | None = None,
) -> AnnData:
    """Estimate the cells' genes at the tissue's spots: each spot gets the mean of the cells mapped to it.

    Parameters
    ----------
    cells, tissue
        After `spatial_map`.
    genes
        Any of the cells' genes; by default all.
    key
        The key of the mapping.
    layer
        The cells' layer to read; by default what the mapping read. Counts are normalised, and log1p is taken.

    Returns
    -------
    An AnnData of spots × genes, with the tissue's `obs`, coordinates and images, ready for spatial plots.
    """
    mapped = Mapped.of(cells, tissue, key)
    names = [str(gene) for gene in as_keys(genes)]
    columns = np.arange(cells.n_vars) if genes is None else find_genes(cells, names, "cells")
    settings.require_memory(4.0 * tissue.n_obs * len(columns), "The imputed expression", "Name fewer genes")
    expression = whole_expression(cells, mapped.layer("cells") if layer is None else layer)
    spatial_key, var = mapped.record["params"]["spatial_key"], _frame(cells.var).iloc[columns]
    coordinates, imputed = read_coordinates(tissue, spatial_key), np.empty((tissue.n_obs, len(columns)), np.float32)
    averager = Averager(mapped.shares("tissue", np.float32), coordinates)
    for some in progress(blocks(len(columns), _BLOCK_VALUES // cells.n_obs), "Imputing"):
        averager.fill(imputed, some.start, dense(stacked(expression.select(columns[some]))))
    return AnnData(
        imputed,
        obs=_frame(tissue.obs),
        var=var if genes is None else var.set_axis(names),
        obsm={spatial_key: coordinates},
        uns={
            name: deepcopy(value) for name, value in tissue.uns.items() if name == "spatial" or name.endswith("_colors")
        },
    )


def spot_proportions(
    cells: AnnData, tissue: AnnData, label_key: str, *, deconvolve: bool = True, key: str = KEY
) -> pd.DataFrame:
    """Estimate what share of each spot each type of cell makes up.

    Parameters
    ----------
    cells, tissue
        After `spatial_map`.
    label_key
        The cells' column of types. Cells with NaN or "unknown" there are left out.
    deconvolve
        Refine the plan's shares, so that each spot's genes are a mixture of the types' means. That needs 10 shared
        genes, not scaled to negative values. False gives the plan's own shares.
    key
        The key of the mapping.

    Returns
    -------
    Spots × types. Each row sums to 1, or is NaN if no labelled cell is like that spot.
    """
    labels, names = known_labels(cells, label_key)
    mapped = Mapped.of(cells, tissue, key)
    shares = through_coupling(mapped.coupling.T, labels)[0]
    known = mapped.is_matched(tissue) & (mapped.coupling.T.barycenters(labels >= 0) > 0)
    if deconvolve and len(mapped.record["genes"]) >= FEWEST_FOR_TOTALS:
        own, other = mapped.panel().values()
        if min(own.min(), other.min()) >= 0:
            own, other = unlogged(own), unlogged(other)
            for rows in filter(len, (rows[known[rows]] for rows in mapped.sections().values())):
                shares[rows] = deconvolved(shares[rows], own, labels, other[rows])
        else:
            info("the genes are scaled to negative values, so the proportions are the plan's, without deconvolution")
    shares[~known] = np.nan
    return pd.DataFrame(shares, tissue.obs_names.copy(), pd.Index(names, name=label_key))


def map_labels(
    cells: AnnData,
    tissue: AnnData,
    label_key: str,
    *,
    to: Literal["tissue", "cells"] = "tissue",
    key: str = KEY,
    min_probability: float = 0.5,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Give spots the cells' labels, or cells the tissue's. One whose kind the other side lacks is "unknown".

    Parameters
    ----------
    cells, tissue
        After `spatial_map`.
    label_key
        The column of known labels, on the side that gives them.
    to
        The side that gets them.
    key
        The key of the mapping.
    min_probability, key_added, copy
        As in `transfer_labels`.

    Returns
    -------
    None, or a copy of the side that gets the labels. It writes there what `transfer_labels` does:
    `obs["transferred"]`, `obs["transferred_probability"]` and `obsm["transferred_probabilities"]`.
    """
    require_choice(to, ("tissue", "cells"), "to")
    mapped = Mapped.of(cells, tissue, key)
    asked, labeled = (tissue, cells) if to == "tissue" else (cells, tissue)
    coupling = SparseCoupling(sparse.diags(1.0 * mapped.is_matched(asked)) @ mapped.shares(to))
    return transfer_labels(
        asked,
        label_key,
        labeled=labeled,
        coupling=coupling,
        min_probability=min_probability,
        key_added=key_added,
        copy=copy,
    )


def _frame(table: pd.DataFrame) -> pd.DataFrame:
    return table.to_memory() if hasattr(table, "to_memory") else table.copy()  # a lazy AnnData has no DataFrames
