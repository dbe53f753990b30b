"""Spatial mapping, as a scanpy-style function."""

from collections.abc import Sequence
from typing import Literal

from anndata import AnnData

from .._anndata.cells import copy_of
from ..ot._solve import Rho
from ..ot._types import Device, Seed
from ..pipelines import SpatialMapping


def spatial_map(
    cells: AnnData,
    tissue: AnnData,
    *,
    spatial_key: str = SpatialMapping.spatial_key,
    slice_key: str | None = None,
    density_key: str | None = None,
    genes: Sequence[str] | None = None,
    layer: str | tuple[str | None, str | None] | None = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    alpha: float | None = None,
    epsilon: float | None = None,
    rho: Rho | Literal["auto"] = SpatialMapping.rho,
    n_partners: int = SpatialMapping.n_partners,
    tune: bool = False,
    key_added: str | None = None,
    rng: Seed = SpatialMapping.rng,
    device: Device = SpatialMapping.device,
    copy: bool = False,
) -> tuple[AnnData, AnnData] | None:
    """Put dissociated cells back in a tissue, by fused, unbalanced Gromov-Wasserstein transport.

    Cells go to spots that resemble them in the shared genes, and cells that resemble each other go to spots that lie
    close together. The two may come from different assays. A tissue with few genes or none is reconstructed de novo.

    Parameters
    ----------
    cells, tissue
        The dissociated cells, and the spots (or cells) whose positions are known.
    spatial_key
        The tissue's 2D or 3D coordinates, in `obsm`.
    slice_key
        A column of the tissue's `obs` that names its sections. Each is mapped by itself, in its own frame.
    density_key
        A column of the tissue's `obs` with each spot's number of cells. Spots then receive mass in that proportion.
    genes
        The shared genes to map by. By default all, or of more than 1,000 those that vary most.
    layer
        Read this in place of X; a tuple gives the cells and the tissue each its own.
    use_rep, n_pcs
        The cells' coordinates in `obsm` that say which resemble each other. By default PCs of their genes.
    alpha
        The weight of the geometries against the genes: 1 / (1 + the shared genes, up to 50). At 1 no gene is read
        from the tissue.
    epsilon
        The blur, relative to the mean cost. By default it follows how well the cells fit.
    rho
        The price of missing a marginal, as in `cellferry.ot.solve`. By default 0.1, rising to 2 with `alpha`.
    n_partners
        How many likeliest partners each cell and each spot keeps.
    tune
        Choose whichever of `alpha` and `epsilon` is not given by `metrics.held_out_genes`. It takes up to 45 mappings.
    key_added
        Replaces "mapping" in the keys below, and "spatial" in "X_spatial".
    rng
        The seed.
    device
        "cpu", or "cuda" with the `gpu` extra.
    copy
        Leave the inputs as they are, and return copies of both with the result.

    Returns
    -------
    None, or the copies. It writes to `cells`:

    `obsm["X_spatial"]`
        Each cell's position, in the tissue's coordinates.
    `obs["mapping_status"]`
        "placed"; "two places" if it fits two distant ones; or "absent" if the tissue lacks its kind.
    `obs["mapping_spread"]`
        The uncertainty: the mean distance from the position to the cell's spots.
    `obsm["mapping_alternative"]`
        The second of two places, and otherwise NaN.
    `obs["mapping_slice"]`
        With `slice_key`, the section that the position is in.

    And to both:

    `obs["mapping_matched"]`
        From 0 to 1, whether the other side has anything like this cell or spot.
    `obsm["mapping_plan_terms"]`, `obsm["mapping_plan_entries"]`
        The plan, for `impute_genes`, `spot_proportions`, `map_labels` and `get.coupling`.
    `uns["mapping"]`
        The parameters, the `genes` used, and a table of `sections`. For a de novo reconstruction, whether symmetry
        leaves the `orientation_open`, and whether the cells leave the whole `layout_open`, so that it may have failed.
    """
    options = {name: value for name, value in locals().items() if name not in ("cells", "tissue", "copy")}
    if copy:
        cells, tissue = copy_of(cells), copy_of(tissue)
    SpatialMapping(**options).fit(cells, tissue)
    return (cells, tissue) if copy else None
