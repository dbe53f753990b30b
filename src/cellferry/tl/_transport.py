"""Batch correction by optimal transport, as scanpy-style functions."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from .._anndata.cells import Data, Keys, copy_of
from ..ot._solve import Rho
from ..ot._types import Array, Device, Metric, Seed
from ..pipelines import TransportCorrection
from ..steps import HubTransport
from ..steps._matching import MatchingLike
from ._run import run_pipeline


def transport_correct(
    adata: Data,
    batch_key: Keys = None,
    *,
    refine: bool = TransportCorrection.refine,
    reference: Any = None,
    label_key: str | None = None,
    write_genes: bool = False,
    use_rep: str | None = None,
    layer: str | None = None,
    mask_var: str | Array | None = None,
    n_pcs: int | None = None,
    matching: str | MatchingLike | HubTransport = TransportCorrection.matching,
    metric: Metric | None = None,
    cost: Mapping[Any, ArrayLike] | None = None,
    epsilon: float | None = None,
    rho: Rho = None,
    mass: float | None = None,
    alpha: float | None = None,
    key_added: str | None = None,
    rng: Seed = TransportCorrection.rng,
    device: Device = TransportCorrection.device,
    copy: bool = False,
) -> Data | None:
    """Remove batch effects by optimal transport. Types that only one batch has stay apart, and are flagged.

    Parameters
    ----------
    adata
        One AnnData, or a list or dict of them whose genes may differ.
    batch_key
        The column of `obs` with the batches, or several, whose combinations are the batches.
        A list or dict needs none.
    refine
        Follow the coarse stage with the fine one, which mixes better and takes about twice the time.
    reference
        A batch that does not move. Without one, the batches meet in the middle.
    label_key
        A column of known types. Different types are never matched, and cells with NaN stay free.
    write_genes
        Also correct the genes, into a dense layer on the log scale.
    use_rep
        A key of `obsm`, or "X" for the features as they are. By default, the PCs of `X` or `layer`:
        counts are normalised and logged first, and 50 features or fewer are used without PCA.
    layer
        Read this layer in place of `X`.
    mask_var
        The genes for the PCA, as a column of `var` or a mask. By default `var["highly_variable"]`
        if it exists, or else the 2000 that vary most within batches.
    n_pcs
        How many PCs (30), or how many columns of `use_rep` (all).
    matching
        "hubs" is the two-stage method. "exact", "entropic", "unbalanced" and "partial" are the textbook one:
        transport to the reference (or the largest batch), then barycentric projection. So is a matching from
        `cellferry.steps`, or a function of two arrays that returns a coupling. "gw" matches by the
        batches' shapes alone, so separate AnnData objects need no shared genes; "fgw" adds those that they share.
    metric, epsilon, rho, mass
        For the textbook method, as in `cellferry.ot.solve`.
    alpha
        For "fgw", the weight of the shapes against the shared genes, as in `cellferry.ot.solve_gromov`.
    cost
        For the textbook method, in place of `metric`: a dict from each batch to a matrix of its cells ×
        the reference's. Separate AnnData objects then need no shared genes.
    key_added
        Replaces "transport" in the keys below.
    rng
        The seed.
    device
        "cpu", or "cuda" with the `gpu` extra.
    copy
        Return a copy with the result, and leave `adata` as it is.

    Returns
    -------
    None, or the copy. It writes:

    `obsm["X_transport"]`
        The corrected coordinates; pass `use="obsm.X_transport"` to `scanpy.pp.neighbors`.
    `obsm["transport_input"]`
        The coordinates before correction.
    `obs["transport_matched"]`
        From 0, for a cell with no counterpart in other batches, to 1.
    `obsp["transport_coupling"]`
        Each cell's partners in other batches (for one AnnData).
    `layers["transport"]`
        The corrected genes, with `write_genes=True`.
    `uns["transport"]`
        The parameters, the mixing before and after, and what `transport_map` needs.
    """
    return run_pipeline(TransportCorrection, **locals())


def transport_map(
    adata: Data,
    corrected: Data,
    batch_key: Keys = None,
    *,
    key: str = TransportCorrection.default_key,
    layer: str | None = None,
    rng: Seed = TransportCorrection.rng,
    device: Device = TransportCorrection.device,
    copy: bool = False,
) -> Data | None:
    """Map new cells onto the space of an earlier `transport_correct`, whose cells do not move.

    Parameters
    ----------
    adata
        The new cells. If the earlier call had `use_rep`, they need that key too, in the same space.
    corrected
        What the earlier call wrote to, also after it was saved and read again.
    batch_key
        The batches among the new cells, if there are several.
    key
        The earlier call's `key_added`.
    layer, rng, device, copy
        As in `transport_correct`.

    Returns
    -------
    None, or the copy. It writes `obsm["X_transport"]`, `obsm["transport_input"]`, `obs["transport_matched"]`
    and `uns["transport"]`.
    """
    adata = copy_of(adata) if copy else adata
    model = TransportCorrection.load(corrected, key)
    model.rng, model.device = rng, device
    model.transform(adata, batch_key, layer=layer)
    return adata if copy else None
