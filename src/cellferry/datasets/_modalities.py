"""The same cells, measured in two ways."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ._cache import fetch
from ._tidy import numbered, tidy


def snare_rna() -> AnnData:
    """1,047 cells by 10 PCs of their RNA, from the SNARE-seq mixture of four cell lines (GEO GSE126074).

    `obs["cell_type"]` is "BJ", "GM", "H1" or "K562". `snare_atac` has the same cells in the same order.
    """
    return _snare("snare_rna", "PC")


def snare_atac() -> AnnData:
    """The cells of `snare_rna` by 19 cisTopic topics of their open chromatin (GEO GSE126074).

    The values are not proportions, and the cells' totals differ widely. SCOT, the source, scales each row to length 1.
    """
    return _snare("snare_atac", "topic")


def _snare(name: str, feature: str) -> AnnData:
    values_file, cells_file = fetch(name)
    values, cells = np.load(values_file), pd.read_csv(cells_file, sep="\t", index_col="Barcode")
    return tidy(
        values,
        cells["CellType"].to_frame("cell_type"),
        numbered(feature, values.shape[1]),
        study="SNARE-seq, doi:10.1038/s41587-019-0290-0, GEO GSE126074, as reduced in the SCOT repository.",
        labels="From the expression side. The source does not say who made them.",
    )
