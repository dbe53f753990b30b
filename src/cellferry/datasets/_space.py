"""Expression with positions."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ._cache import fetch
from ._tidy import numbered, tidy


def drosophila_embryo() -> AnnData:
    """3,039 positions by 84 genes measured in situ, from the Berkeley Drosophila Transcription Network Project.

    It is one side of a stage 6 embryo. `obsm["spatial"]` is the side view (x, z), and `obsm["spatial_3d"]` is
    (x, y, z).
    """
    genes, geometry = (pd.read_csv(file, sep=r"\s+") for file in fetch("drosophila_embryo"))
    adata = tidy(
        genes,
        pd.DataFrame(index=numbered("cell_", len(genes), first=0)),
        genes.columns,
        study="Berkeley Drosophila Transcription Network Project, as shipped in novoSpaRc.",
        labels="There are none.",
    )
    positions = geometry.to_numpy()[: len(genes)]  # the rest is the other side
    adata.obsm["spatial"], adata.obsm["spatial_3d"] = positions[:, [0, 2]], positions.copy()
    return adata


def breast_slices() -> AnnData:
    """1,031 spots by 6,397 genes, as raw counts, from four slices of a breast tumour (Ståhl et al. 2016).

    `obs["slice"]` is "1" to "4", and `obsm["spatial"]` has each slice in its own frame. The genes are those that all
    four have.
    """
    files = fetch("breast_slices")
    slices = {str(number): pd.read_csv(file, index_col=0) for number, file in enumerate(files[::2], 1)}
    counts = pd.concat(slices, join="inner")
    adata = tidy(
        sparse.csr_matrix(counts.to_numpy()),
        pd.DataFrame({"slice": counts.index.get_level_values(0)}, index=counts.index.map("_".join)),
        counts.columns,
        study="Ståhl et al. 2016, Science 353:78, doi:10.1126/science.aaf2403, as shipped with PASTE.",
        labels="There are none.",
    )
    adata.obsm["spatial"] = np.concatenate([np.loadtxt(file, delimiter=",") for file in files[1::2]])
    return adata
