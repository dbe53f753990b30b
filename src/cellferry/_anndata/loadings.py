"""The genes behind scanpy's `X_pca`. PCs that were found in each object apart have that same name, but other axes."""

import numpy as np
from anndata import AnnData

from ..ot._types import Array
from .cells import Cells
from .source import in_memory


def loadings_of(cells: Cells, use_rep: str | None, n_pcs: int) -> dict[str, Array]:
    """The `genes` that the first PCs read and their `loadings`, which all objects must share; empty if unknown."""
    found = next(filter(None, (_own(part, n_pcs) for part in cells.parts if use_rep == "X_pca")), {})
    require_same_pca(found, cells)
    return found


def require_same_pca(known: dict[str, Array], cells: Cells) -> None:
    """Refuse cells whose own loadings differ from these."""
    if "loadings" not in known:
        return
    loadings = known["loadings"].reshape(len(known["genes"]), -1)
    for own in filter(None, (_own(part, loadings.shape[1]) for part in cells.parts)):
        _, old, new = np.intersect1d(known["genes"].astype(str), own["genes"].astype(str), return_indices=True)
        if not np.allclose(loadings[old], own["loadings"][new], atol=1e-4):
            raise ValueError(
                "obsm['X_pca'] comes from separate PCAs, since varm['PCs'] differs. Leave use_rep out, or compute one "
                "PCA and then split the cells. If the coordinates do share their axes, delete varm['PCs']."
            )


def _own(part: AnnData, n_pcs: int) -> dict[str, Array]:
    if "PCs" not in part.varm or part.varm["PCs"].shape[1] < n_pcs:
        return {}
    loadings = in_memory(part.varm["PCs"])[:, :n_pcs]
    used = np.nan_to_num(loadings).any(1)
    return {"genes": part.var_names[used].to_numpy(object), "loadings": loadings[used]}
