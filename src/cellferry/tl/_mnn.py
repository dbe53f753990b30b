"""Integration by matched neighbours, as scanpy-style functions."""

from typing import Any

from .._anndata.cells import Data, Keys
from ..ot._types import Array, Device, Seed
from ..pipelines import EmbedMNN, MNNCorrection
from ..steps._embedding import GraphLayout
from ..steps._matching import MatchingLike
from ._run import run_pipeline


def mnn_correct(
    adata: Data,
    batch_key: Keys = None,
    *,
    reference: Any = None,
    matching: str | MatchingLike = MNNCorrection.matching,
    k: int | None = None,
    metric: str | None = None,
    n_neighbors: int = MNNCorrection.n_neighbors,
    smoothing: int = MNNCorrection.smoothing,
    prealign: bool = MNNCorrection.prealign,
    label_key: str | None = None,
    write_genes: bool = False,
    use_rep: str | None = None,
    layer: str | None = None,
    mask_var: str | Array | None = None,
    n_pcs: int | None = None,
    key_added: str | None = None,
    rng: Seed = MNNCorrection.rng,
    device: Device = MNNCorrection.device,
    copy: bool = False,
) -> Data | None:
    """Move each batch onto a reference, by the vectors from its cells to their mutual nearest neighbours.

    Batches join the reference one by one, so a batch needs to share types only with one that came before.
    The parameters not listed here are those of `transport_correct`.

    Parameters
    ----------
    reference
        The batch that does not move; by default the largest.
    matching
        "mnn" (mutual neighbours), "bbknn" (each cell's nearest), a transport matching ("exact", "entropic",
        "unbalanced", "partial"), a matching from `cellferry.steps`, or a function of two arrays.
    k
        Neighbours sought in the other batch: 20 for "mnn" and 5 for "bbknn". `embed_mnn` seeks fewer
        in each of four or more batches.
    metric
        Of the matching: one of `cellferry.ot`'s, or for neighbours any that pynndescent knows.
    n_neighbors
        Of the graph within each batch, along which a cell with no match finds the nearest one that has.
    smoothing
        How many times the vectors are averaged over that graph.
    prealign
        First align the batches as `transport_correct` does, and drop the matches that are still far apart.
        With `prealign=False, smoothing=0`, this is the textbook method.

    Returns
    -------
    None, or the copy. It writes `obsm["X_mnn"]`, `obsm["mnn_input"]`, `obs["mnn_matched"]`,
    `obsp["mnn_coupling"]`, `uns["mnn"]` and, with `write_genes=True`, `layers["mnn"]`.
    """
    return run_pipeline(MNNCorrection, **locals())


def embed_mnn(
    adata: Data,
    batch_key: Keys = None,
    *,
    matching: str | MatchingLike = EmbedMNN.matching,
    k: int | None = None,
    metric: str | None = None,
    n_neighbors: int = EmbedMNN.n_neighbors,
    layout: GraphLayout = EmbedMNN.layout,
    n_components: int = EmbedMNN.n_components,
    min_dist: float = EmbedMNN.min_dist,
    prealign: bool = EmbedMNN.prealign,
    label_key: str | None = None,
    use_rep: str | None = None,
    layer: str | None = None,
    mask_var: str | Array | None = None,
    n_pcs: int | None = None,
    key_added: str | None = None,
    rng: Seed = EmbedMNN.rng,
    device: Device = EmbedMNN.device,
    copy: bool = False,
) -> Data | None:
    """Build one neighbour graph over all batches, and embed it in two or three dimensions.

    The graph has each cell's neighbours within its batch and its matches in the others, weighted as in UMAP:
    its strongest match in each other batch has weight 1. The parameters not listed here are those of
    `mnn_correct`.

    Parameters
    ----------
    matching
        "auto" is "mnn" for up to six batches, and "bbknn" for more.
    n_neighbors
        Edges from each cell within its batch.
    layout
        "umap", or "mde" with the `mde` extra. None builds only the graph, and gives the leading PCs as a sketch.
    n_components
        2 or 3.
    min_dist
        How tightly UMAP packs the cells, from 0 to 1.

    Returns
    -------
    None, or the copy. It writes `obsm["X_embed_mnn"]`, `obsm["embed_mnn_input"]`, `obs["embed_mnn_matched"]`,
    `obsp["embed_mnn_coupling"]` and `uns["embed_mnn"]`; and for one AnnData a graph that `scanpy.tl.leiden`,
    `umap` and `paga` read with `use="obsp.embed_mnn_connectivities"`.
    """
    return run_pipeline(EmbedMNN, **locals())
