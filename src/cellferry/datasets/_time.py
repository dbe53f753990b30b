"""Time courses."""

import warnings

import numpy as np
import pandas as pd
from anndata import AnnData, OldFormatWarning, read_h5ad

from ._cache import fetch
from ._tidy import UNSTATED, cells_by_genes, numbered, read_r, tidy

_WORM_COLUMNS = {
    "cell.type": "cell_type",
    "lineage": "lineage",
    "embryo.time.bin": "time_bin",
    "embryo.time": "embryo_time",
    "time.point": "collection_time",
    "batch": "batch",
}


def worm_embryo() -> AnnData:
    """1,805 neurons and their precursors by 10,000 genes, as raw counts, from the C. elegans embryos in Monocle 3.

    `obs["time"]` is the lower edge of `obs["time_bin"]`, the bin of a cell's `obs["embryo_time"]`. The source does not
    say how that was found, so it may depend on expression. In `obs["lineage"]`, a daughter's name extends its
    parent's. There are also `obs["collection_time"]`, `obs["cell_type"]`, `obs["batch"]` and `var["symbol"]`.
    """
    matrix, cells, genes = map(read_r, fetch("worm_embryo"))
    obs = pd.DataFrame({new: cells.listData[old] for old, new in _WORM_COLUMNS.items()}, index=cells.rownames)
    obs.insert(0, "time", obs["time_bin"].astype(str).str.extract(r"(\d+)", expand=False).astype(float))
    adata = tidy(
        cells_by_genes(matrix),
        obs,
        genes.rownames,
        study='The "worm_embryo" subset in the R package monocle3, which calls the full data "packer_embryo".',
        labels=UNSTATED,
    )
    adata.var["symbol"] = [str(symbol) for symbol in genes.listData["gene_short_name"]]
    return adata


def guo_embryo() -> AnnData:
    """437 cells by 48 genes, as transformed qPCR values, from mouse embryos of 1 to 64 cells (Guo et al. 2010).

    `obs["cell_stage"]` is the embryo's number of cells, and `obs["time"]` its log₂: the rounds of division.
    `obs["cell_type"]` is the stage, and from 32 cells on also the lineage: inner cell mass (ICM), trophectoderm (TE),
    epiblast (EPI) or primitive endoderm (PE).

    The source's values fall as expression rises, as cycle thresholds do: Cdx2 is lowest in TE. Their sign is reversed.
    """
    values = pd.read_csv(*fetch("guo_embryo"), index_col=0)
    stages = np.array([int(label.split()[0]) for label in values.index])
    types = pd.Categorical(values.index, values.index.unique())
    obs = pd.DataFrame(
        {"time": np.log2(stages), "cell_stage": stages, "cell_type": types}, numbered("cell_", len(values), first=0)
    )
    return tidy(
        -values,
        obs,
        values.columns,
        study="Guo et al. 2010, PubMed 20412781, as shipped with GrandPrix.",
        labels=UNSTATED,
    )


def weinreb_clones() -> AnnData:
    """781 barcoded blood progenitors by 2,481 genes, normalised but not logged, from the tests of CoSpar.

    The file appears to be a sample of Weinreb et al. 2020. `obs["time"]` is 2, 4 or 6, and cells with the same
    `obs["clone"]` descend from one cell. There are also `obs["cell_type"]`, `obsm["X_pca"]` and a layout,
    `obsm["X_emb"]`.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OldFormatWarning)
        source = read_h5ad(*fetch("weinreb_clones"))
    obs = pd.DataFrame({"time": source.obs["time_info"].astype(float), "cell_type": source.obs["state_info"]})
    obs["clone"] = [f"clone_{column}" for column in source.obsm["X_clone"].toarray().argmax(1)]
    adata = tidy(
        source.X,
        obs,
        source.var_names,
        study="CoSpar's test data. The file names no study; the code points to Weinreb et al. 2020, Science 367.",
        labels=UNSTATED,
    )
    adata.obsm = {key: source.obsm[key] for key in ("X_pca", "X_emb")}
    return adata
