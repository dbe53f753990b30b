"""The genes behind scanpy's PCs. PCs that were found in each object apart have the same name, but other axes."""

import numpy as np
from anndata import AnnData

from ..ot._types import Array
from .cells import Cells
from .source import in_memory


def loadings_of(cells: Cells, use_rep: str | None, n_pcs: int) -> dict[str, Array]:
    """The `genes` that the first PCs read and their `loadings`, which all objects must share; empty if unknown."""
    found = next(filter(None, (_own(part, use_rep, n_pcs) for part in cells.parts)), {})
    require_same_pca(found, cells, use_rep)
    return found


def require_same_pca(known: dict[str, Array], cells: Cells, use_rep: str | None) -> None:
    """Refuse cells whose own loadings differ from these."""
    if "loadings" not in known:
        return
    loadings = known["loadings"].reshape(len(known["genes"]), -1)
    for own in filter(None, (_own(part, use_rep, loadings.shape[1]) for part in cells.parts)):
        _, old, new = np.intersect1d(known["genes"].astype(str), own["genes"].astype(str), return_indices=True)
        if not np.allclose(loadings[old], own["loadings"][new], atol=1e-4):
            slot = f"varm[{_slot(use_rep)!r}]"
            raise ValueError(
                f"obsm[{use_rep!r}] comes from separate PCAs, since {slot} differs. Leave use_rep out, or compute one "
                f"PCA and then split the cells. If the coordinates do share their axes, delete {slot}."
            )


def _slot(use_rep: str | None) -> str | None:
    """scanpy puts the loadings under the name of the PCs, except at its default name."""
    return "PCs" if use_rep == "X_pca" else use_rep


def _own(part: AnnData, use_rep: str | None, n_pcs: int) -> dict[str, Array]:
    slot = _slot(use_rep)
    if slot not in part.varm or part.varm[slot].shape[1] < n_pcs:
        return {}
    loadings = in_memory(part.varm[slot])[:, :n_pcs]
    used = np.nan_to_num(loadings).any(1)
    return {"genes": part.var_names[used].to_numpy(object), "loadings": loadings[used]}
