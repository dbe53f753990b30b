"""Cells in several batches."""

from pathlib import Path

from anndata import AnnData, read_h5ad

from ._cache import fetch
from ._tidy import UNSTATED, cells_by_genes, numbered, read_r, tidy

_COLUMNS = {"dataset": "batch", "donor": "batch", "nGene": "n_genes", "nUMI": "total_counts"}


def kang() -> AnnData:
    """3,000 blood cells by 1,500 variable genes, as raw counts, from Kang et al. 2018 (GEO GSE96583).

    `obs["condition"]` is "control" or "stimulated" (with interferon-β), which shifts every type, the monocytes
    most. `obs["cell_type"]` has the types, and `obs["total_counts"]` the totals over all genes.
    """
    return read_h5ad(Path(__file__).with_name("kang_small.h5ad"))


def cell_lines() -> AnnData:
    """9,478 Jurkat and 293T cells by 20 scaled PCs, from 10x Genomics by way of the Harmony package.

    `obs["batch"]` is "jurkat" or "t293", which hold one line each, or "half", which holds both. `obs["cell_type"]`
    is the line.
    """
    source = read_r(*fetch("cell_lines"))
    return tidy(
        source["scaled_pcs"],
        source["meta_data"].set_index("cell_id").rename(columns=_COLUMNS),
        numbered("PC", 20),
        study="10x Genomics, as shipped in the R package harmony, which names no publication.",
        labels=UNSTATED,
    )


def pbmc() -> AnnData:
    """1,200 blood cells by 1,767 genes, as log(1 + counts per 10,000), from 10x Genomics by way of Symphony.

    `obs["batch"]` is the chemistry: "3pv1", "3pv2" or "5p". `obs["cell_type"]` and `obs["cell_type_broad"]` have the
    types from the Symphony paper (Kang et al., doi:10.1038/s41467-021-25957-x).
    """
    matrix, cells = map(read_r, fetch("pbmc"))
    return tidy(
        cells_by_genes(matrix),
        cells.set_index("cell_id").rename(columns=_COLUMNS),
        matrix.Dimnames[0],
        study="10x Genomics, as used in the Symphony paper: Kang et al., doi:10.1038/s41467-021-25957-x.",
        labels="Assigned in the Symphony paper.",
    )
