"""Translation between modalities, as a scanpy-style function."""

from collections.abc import Mapping
from typing import Any

from anndata import AnnData

from .._anndata.cells import copy_of, lookup
from ..ot._solve import Rho
from ..ot._types import Array, Device, Seed
from ..pipelines import Translation
from ..pipelines._translation import Either, Names


def translate(
    source: AnnData | str,
    target: AnnData | str,
    *,
    mdata: Any = None,
    shared: Names | Mapping[str, str] = False,
    label_key: str | None = None,
    impute: Names = False,
    joint: bool = False,
    use_rep: Either[str | None] = None,
    layer: Either[str | None] = None,
    mask_var: Either[str | Array | None] = None,
    n_pcs: Either[int | None] = None,
    alpha: float | None = None,
    epsilon: float | None = None,
    rho: Rho = Translation.rho,
    n_starts: int = Translation.n_starts,
    tol: float = Translation.tol,
    max_iter: int = Translation.max_iter,
    key_added: str | None = None,
    rng: Seed = Translation.rng,
    device: Device = Translation.device,
    copy: bool = False,
) -> Any:
    """Place the cells of one modality among those of another, by Gromov-Wasserstein transport.

    The two need share no cells and no features. It tunes itself without labels, and warns where two different
    matchings fit about equally well.

    Parameters
    ----------
    source, target
        Two AnnData objects, or the names of two modalities of `mdata`.
    mdata
        A MuData.
    shared
        Features that both measure: their names, a dict from the source's names to the target's, or True for all
        common `var_names`. Each pair should rise and fall together; their units may differ.
    label_key
        A column of known types in both. Different types are never matched, and cells with NaN stay free.
    impute
        Also estimate the target's features for the source's cells: True for all of them, or their names.
    joint
        Also embed both modalities in one space. Only this writes to `target`.
    use_rep, layer, mask_var, n_pcs
        As in `transport_correct`; a tuple gives the source and the target each its own.
    alpha
        With `shared`, the weight of the shapes against those features (0.5).
    epsilon
        The blur, relative to the mean cost. By default it follows how well the shapes fit.
    rho, tol, max_iter
        As in `cellferry.ot.solve_gromov`. `rho=None` makes every cell send and receive the same mass.
    n_starts
        How many starts to try.
    key_added
        Replaces "translated" in the keys below.
    rng
        The seed.
    device
        "cpu", or "cuda" with the `gpu` extra.
    copy
        Leave the input as it is, and return a copy with the result: of `mdata` if that is given, or else of
        `source`, or with `joint` of both as a tuple.

    Returns
    -------
    None, or the copy. It writes to `source`:

    `obsm["X_translated"]`
        The cells in the target's representation: its PCs, its `use_rep`, or its features with `use_rep="X"`.
    `obs["translated_matched"]`
        From 0 to 1, the share of its mass that a cell sends: low if it has no counterparts in the target.
    `obs["translated_stability"]`
        From 0, where a matching that fits as well sends the cell elsewhere, to 1.
    `obsm["translated_imputed"]`
        With `impute`, cells × `uns["translated"]["imputed_features"]`; on the log scale if the target holds counts.
    `obsm["X_translated_joint"]`
        With `joint`, also in `target`.
    `uns["translated"]`
        The parameters, the `epsilon` and `geometry` chosen, the `distortion`, and whether the matching is `ambiguous`.
    `obsm["translated_plan_terms"]`, `obsm["translated_plan_factors"]`
        With `uns["translated"]`, the coupling, which
        `cellferry.get.coupling([source, target], "translated", "source", "target")` reads.
    """
    options = {name: value for name, value in locals().items() if name not in ("source", "target", "mdata", "copy")}
    if mdata is not None:
        if not hasattr(mdata, "mod") or not isinstance(source, str) or not isinstance(target, str):
            raise TypeError("mdata must be a MuData, and source and target the names of two of its modalities.")
        mdata = mdata.copy() if copy else mdata
        Translation(**options).fit(lookup(mdata.mod, source, "mdata"), lookup(mdata.mod, target, "mdata"))
        return mdata if copy else None
    if not isinstance(source, AnnData) or not isinstance(target, AnnData):
        raise TypeError("source and target must be AnnData objects, or with mdata= the names of two modalities.")
    source, target = copy_of(source) if copy else source, copy_of(target) if copy and joint else target
    Translation(**options).fit(source, target)
    return None if not copy else (source, target) if joint else source
