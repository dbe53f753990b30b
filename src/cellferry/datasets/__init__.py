"""Real data to try things on."""

from pathlib import Path

from anndata import AnnData, read_h5ad

__all__ = ["kang"]


def kang() -> AnnData:
    """3,000 blood cells by 1,500 variable genes, as raw counts, from Kang et al. 2018 (GEO GSE96583).

    `obs["condition"]` is "control" or "stimulated" (with interferon-β), which shifts every type, the monocytes
    most. `obs["cell_type"]` has the types, and `obs["total_counts"]` the totals over all genes.
    """
    return read_h5ad(Path(__file__).with_name("kang_small.h5ad"))
