"""Couplings along a time course, as a scanpy-style function."""

from typing import Any

from anndata import AnnData

from .._anndata.cells import copy_of
from .._anndata.priors import Forbidden
from .._anndata.spans import Pairs
from ..ot._solve import Rho
from ..ot._types import Array, Device
from ..pipelines._temporal import TemporalCoupling
from ..steps._temporal import Scale


def temporal_coupling(
    adata: AnnData,
    time_key: str,
    *,
    pairs: Pairs | None = None,
    condition_key: str | None = None,
    shared_until: Any = None,
    growth_key: str | None = None,
    growth_iters: int = TemporalCoupling.growth_iters,
    label_key: str | None = None,
    forbidden: Forbidden | None = None,
    clone_key: str | None = None,
    barcode_key: str | None = None,
    spatial_key: str | None = None,
    alpha: float = TemporalCoupling.alpha,
    use_rep: str | None = None,
    layer: str | None = None,
    mask_var: str | Array | None = None,
    n_pcs: int | None = None,
    epsilon: float = TemporalCoupling.epsilon,
    rho: Rho = TemporalCoupling.rho,
    floor: float = TemporalCoupling.floor,
    emphasis: float = TemporalCoupling.emphasis,
    scale: Scale = TemporalCoupling.scale,
    tol: float = TemporalCoupling.tol,
    max_iter: int | None = None,
    key_added: str | None = None,
    device: Device = TemporalCoupling.device,
    copy: bool = False,
) -> AnnData | None:
    """Couple the cells of each time to their likely descendants at the next, by unbalanced transport.

    Parameters
    ----------
    adata
        The cells of all times.
    time_key
        A column of obs: numbers, numbers as text, or an ordered categorical, whose steps then count as 1.
    pairs
        The (earlier, later) times to couple. By default, each time and the next.
    condition_key
        A column of obs. Each of its conditions is coupled by itself, along its own times.
    shared_until
        The last time before the conditions part: its cells and all earlier ones belong to every condition, whatever
        their label. By default a first time is shared if it has a label of its own, or none, and every
        condition has cells at the second.
    growth_key
        A column of prior growth, as a factor per unit of time, such as that of `growth_prior`.
    growth_iters
        How many solves to run. Each takes the growth learned by the one before as its prior.
    label_key, forbidden
        A column of labels, and the transitions between them that get no mass: (source, target) pairs, or a dict
        from a source to its targets.
    clone_key
        A column of clones, with NaN for none. Two clones that were each seen at both times are never joined.
    barcode_key, spatial_key
        Keys of obsm, whose distances within each time the plan should preserve (fused Gromov-Wasserstein).
        Barcodes are cells × sites: 0 for unedited, a positive number for each scar, and -1 or NaN for unread.
    alpha
        With those, their weight against expression, from 0 to 1.
    use_rep, layer, mask_var, n_pcs
        As in `transport_correct`. Without `use_rep`, each pair of times gets its own PCA.
    epsilon
        The blur, relative to the mean cost once the two times' means are aligned.
    rho
        The price of departing from the prior growth, and from an even mass for the later cells, relative to the
        mean cost. None is balanced. With barcodes or positions it counts double, or more if no mass would move.
    floor
        The least share of an even mass that a later cell receives, since each has an ancestor.
    emphasis
        How much more the main axes of variation count: each is stretched by its spread to this power.
    scale
        "median" makes `epsilon` and `rho` relative to the median cost, as in Waddington-OT.
    tol, max_iter
        As in `cellferry.ot.solve`.
    key_added
        Replaces "temporal" in the keys below.
    device
        "cpu", or "cuda" with the `gpu` extra.
    copy
        Leave `adata` as it is, and return a copy with the result.

    Returns
    -------
    None, or the copy. It writes:

    `obs["temporal_growth"]`
        The learned growth, as a factor per unit of time; NaN at the last time. The total is the prior's.
    `obsm["temporal_plan_terms"]`, `obsm["temporal_plan_factors"]`
        The plans, which the analyses and `cellferry.get.coupling` read.
    `uns["temporal"]`
        The parameters, the times, and how each solve went.
    """
    options = {name: value for name, value in locals().items() if name not in ("adata", "time_key", "copy")}
    adata = copy_of(adata) if copy else adata
    TemporalCoupling(**options).fit(adata, time_key)
    return adata if copy else None
