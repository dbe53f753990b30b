"""One slice that stands for several aligned ones."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._anndata.cells import Design, listed
from .._anndata.expression import Expression, shared_genes
from .._anndata.slices import StoredSlices, place_of, suited
from .._anndata.space import Representation
from .._log import warn
from .._settings import settings
from ..ot._threads import blocks
from ..ot._types import Array
from ..steps._batches import canonical_order
from ..steps._representation import dense
from ..steps._slices.consensus import consensus_weights
from ..steps._slices.tissue import FEWEST_SPOTS, strays


def consensus(stored: StoredSlices, reference: Any, reader: Representation, **options: Any) -> AnnData:
    """The mean expression that the barycenter's couplings bring to each spot of one slice."""
    cells, genes = stored.cells, shared_genes(stored.cells.parts)
    present, codes = np.unique(stored.codes, return_inverse=True)
    design = Design(codes, [stored.names[place] for place in present])
    home = place_of(stored.record["reference"] if reference is None else reference, design.names, "The reference")
    if small := [name for name, own in design.rows.items() if len(own) < FEWEST_SPOTS]:
        raise ValueError(f"Fewer than {FEWEST_SPOTS} spots are left of {listed(small)}. Drop those slices.")
    spots = design.rows[design.names[home]]
    settings.require_memory(4.0 * len(spots) * len(genes), "The consensus", "Subset the genes first")
    reader = suited(reader, cells)
    points, features = stored.coordinates(), reader.fit(cells, codes)[1]
    rows = [own[canonical_order(points[own])] for own in design.rows.values()]
    rows = [own[~strays(points[own])] for own in rows]
    found = consensus_weights([(points[own], features[own]) for own in rows], home, **options)
    if apart := [name for place, name in enumerate(design.names) if place not in found]:
        warn(f"The consensus leaves out {listed(apart)}, which do not overlap {design.names[home]!r}.")
    alone = np.setdiff1d(spots, rows[home])  # strays keep their own expression
    pairs = sparse.block_diag([sparse.hstack(list(found.values())), sparse.eye(len(alone))], "coo")
    targets = np.searchsorted(spots, np.append(rows[home], alone))
    sources = np.concatenate([*(rows[place] for place in found), alone])
    weights = sparse.csr_matrix((pairs.data, (targets[pairs.row], sources[pairs.col])), (len(spots), len(cells)))
    support = weights @ np.ones(len(cells))
    expression = Expression.of(cells, genes, reader.layer, as_given=reader.use_rep == "X")
    names = np.concatenate([part.obs_names.to_numpy(object) for part in cells.parts])[spots]
    return AnnData(
        _averaged(sparse.diags(1 / support) @ weights, expression),
        obs=pd.DataFrame({"n_slices": support.astype(np.float32)}, index=names),
        var=pd.DataFrame(index=genes),
        obsm={"spatial": points[spots]},
    )


def _averaged(weights: sparse.csr_matrix, expression: Expression) -> Array:
    out, columns = np.zeros((weights.shape[0], len(expression.genes)), np.float32), weights.astype(np.float32).tocsc()
    for rows, block in expression.read():
        part, values = columns[:, rows].tocsr(), dense(block)
        touched = np.flatnonzero(np.diff(part.indptr))
        for some in blocks(len(touched), 2**22 // out.shape[1]):
            out[touched[some]] += part[touched[some]] @ values
    return out
