"""Puts dissociated cells back in a tissue."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._anndata.cells import Cells, listed
from .._anndata.mapped import ABSENT_BELOW, KEY, TOOL, positions_key
from .._anndata.plans import Plan, as_slots
from .._anndata.results import Slots, require_writable, write
from .._log import info, warn
from ..ot import Convergence, SparseCoupling
from ..ot._solve import Rho
from ..ot._types import Device, Seed
from ..steps._mapping.layout import Layout
from ..steps._mapping.mapping import Mapper, SectionMap
from ..steps._mapping.places import places
from ..steps._mapping.section import OPEN_BELOW
from ._mapping_inputs import MappingInputs
from ._mapping_scores import N_FOLDS, gene_scores, tuned
from ._params import params_of

STATUSES = ["placed", "two places", "absent"]
_UNRELATED_BELOW = 0.25


@dataclass(kw_only=True)
class SpatialMapping:
    """Couples dissociated cells to the spots of a tissue. The options are those of `cellferry.tl.spatial_map`.

    >>> coupling = SpatialMapping(slice_key="section").fit(cells, tissue).coupling_
    """

    default_key: ClassVar[str] = KEY

    spatial_key: str = "spatial"
    slice_key: str | None = None
    density_key: str | None = None
    genes: Sequence[str] | None = None
    layer: str | tuple[str | None, str | None] | None = None
    use_rep: str | None = None
    n_pcs: int | None = None
    alpha: float | None = None
    epsilon: float | None = None
    rho: Rho | Literal["auto"] = Mapper.rho
    n_partners: int = Mapper.n_partners
    tune: bool = False
    key_added: str | None = None
    rng: Seed = Mapper.rng
    device: Device = Mapper.device
    coupling_: SparseCoupling | None = field(default=None, init=False, repr=False, compare=False)
    """After `fit`, cells × spots in the inputs' order, with a mass of 1."""

    def fit(self, cells: AnnData, tissue: AnnData) -> Self:
        """Map the cells, and write the result into both objects."""
        both, slots = Cells.of([cells, tissue]), Slots.of(KEY if self.key_added is None else self.key_added)
        if slots.name == "spatial":
            raise ValueError("scanpy and squidpy keep images in uns['spatial'], so key_added must be another name.")
        if self.use_rep == positions_key(slots):
            raise ValueError(f"The result {slots.name!r} would overwrite its own input. Pass another key_added.")
        require_writable(both, slots, TOOL)
        # CELLxGENE keeps measured coordinates in X_spatial, and unlike an embedding they cannot be computed again.
        positions = positions_key(slots)
        if positions in cells.obsm and slots.name not in cells.uns and f"{slots.name}_alternative" not in cells.obsm:
            raise ValueError(f"The cells' obsm[{positions!r}] is not from a mapping. Rename it, or pass key_added.")
        mapper, inputs = self._mapper(), self._inputs(cells, tissue)
        record: dict[str, Any] = {}
        if self.tune:
            mapper, record["tuning"] = tuned(mapper, inputs)
        maps = inputs.map(mapper)
        record["sections"] = _report(maps, inputs.section_names)
        coupling = _joined(maps, tissue.n_obs)
        plans, stored = as_slots(
            [Plan("cells", "tissue", np.arange(cells.n_obs), np.arange(cells.n_obs, len(both)), coupling)],
            slots,
            len(both),
        )
        record |= plans | {
            "params": params_of(self, layer=None),
            "layers": {side: name for side, name in zip(("cells", "tissue"), inputs.layers, strict=True) if name},
            "genes": cells.var_names[inputs.panel.columns].to_numpy(object),
        }
        record |= {flag: bool(record["sections"][flag].any()) for flag in ("orientation_open", "layout_open")}
        spots_matched = np.empty(tissue.n_obs, np.float32)
        for one in maps:
            spots_matched[one.spots] = one.plan.spots_matched
        entries: list[Any] = [self._of_cells(maps, inputs, slots), ({slots.matched: spots_matched}, {})]
        for role, part, rows, (obs, obsm) in zip(("cells", "tissue"), both.parts, both.slices, entries, strict=True):
            obsm = obsm | {key: values[rows] for key, values in stored.items()}
            write(Cells.of(part), slots, TOOL, record | {"role": role}, obs=obs, obsm=obsm)
        self.coupling_ = coupling
        return self

    def cross_validate(
        self,
        cells: AnnData,
        tissue: AnnData,
        settings: Sequence[tuple[float | None, float | None]],
        n_folds: int = N_FOLDS,
    ) -> pd.DataFrame:
        """Correlations on held-out shared genes, for each pair of alpha and epsilon, and for nearest neighbours."""
        mapper, inputs = self._mapper(), self._inputs(cells, tissue)
        return gene_scores(
            inputs, [replace(mapper, alpha=alpha, epsilon=epsilon) for alpha, epsilon in settings], n_folds
        )

    def _mapper(self) -> Mapper:
        return Mapper(**{option.name: getattr(self, option.name) for option in fields(Mapper)})

    def _inputs(self, cells: AnnData, tissue: AnnData) -> MappingInputs:
        names = "spatial_key", "slice_key", "density_key", "genes", "layer", "use_rep", "n_pcs"
        return MappingInputs.of(cells, tissue, self._mapper(), **{name: getattr(self, name) for name in names})

    def _of_cells(
        self, maps: list[SectionMap], inputs: MappingInputs, slots: Slots
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Entries of obs and obsm. A cell is placed in the section to which it sends the largest share of its mass."""
        homes = np.argmax([one.plan.coupling.marginals[0] for one in maps], axis=0)
        matched = np.max([one.plan.cells_matched for one in maps], axis=0)
        first, second = np.empty((2, len(homes), inputs.tissue.coordinates.shape[1]))
        spreads = np.empty(len(homes))
        for section, one in enumerate(maps):
            rows = homes == section
            first[rows], spreads[rows], second[rows] = places(
                one.plan.coupling.matrix[rows], inputs.tissue.coordinates[one.spots]
            )
        codes = np.where(matched < ABSENT_BELOW, 2, np.isfinite(second[:, 0]))
        info("placed {} cells; {} more fit two places, and {} are absent".format(*np.bincount(codes, minlength=3)))
        obs = {
            f"{slots.name}_status": pd.Categorical.from_codes(codes, STATUSES),
            slots.matched: matched.astype(np.float32),
            f"{slots.name}_spread": spreads,
        }
        if self.slice_key is not None:
            obs[f"{slots.name}_slice"] = pd.Categorical.from_codes(homes, inputs.section_names)
        return obs, {positions_key(slots): first, f"{slots.name}_alternative": second}


def _joined(maps: list[SectionMap], n_spots: int) -> SparseCoupling:
    """One plan, in which each section has its share of the spots."""
    matrix = sparse.hstack([one.plan.coupling.matrix * (len(one.spots) / n_spots) for one in maps], format="csr")
    matrix.indices[:] = np.concatenate([one.spots for one in maps])[matrix.indices]
    matrix.has_sorted_indices = False
    matrix.sort_indices()
    reports: list[Convergence] = [report for one in maps for report in (one.plan.coupling.convergence, one.convergence)]
    return SparseCoupling(matrix, convergence=min(reports, key=lambda report: report.converged))


def _report(maps: list[SectionMap], names: list[str]) -> pd.DataFrame:
    """What was chosen for each section. Warns of what is not to be trusted."""
    for one, name in zip(maps, names, strict=True):
        where = f" onto section {name!r}" if len(maps) > 1 else ""
        one.convergence.warn_if_short(f"The mapping{where}", "Lower alpha, or raise epsilon.")
        one.plan.coupling.convergence.warn_if_short(f"Sinkhorn{where}", "Raise n_partners or epsilon, or lower rho.")
    table = pd.DataFrame(
        {"slice": names}
        | {
            name: [getattr(one, name) for one in maps]
            for name in ("alpha", "epsilon", "loss", "agreement", "rival_gap")
        }
        | {"orientation_open": [one.rival_gap < OPEN_BELOW for one in maps]}
        | {name: [getattr(one.layout, name) for one in maps] for name in Layout._fields}
        | {"layout_open": [one.layout.is_open for one in maps]}
        | {"converged": [one.convergence.converged and one.plan.coupling.converged for one in maps]}
    )
    for flags, message in (
        (
            table["agreement"] < _UNRELATED_BELOW,
            "The shared genes do not vary together in {} as they do among the cells, so the mapping may be wrong. "
            "Check that the names mean the same genes, and that the tissue holds several of the cells' types.",
        ),
        (
            table["layout_open"],
            "The cells do not vary smoothly enough to lay out {} by its shape: they fall into separate types, or "
            "differ in more ways than it has axes. The positions may be arbitrary. Measure more genes in the tissue.",
        ),
        (
            table["orientation_open"] & ~table["layout_open"],
            "Symmetry leaves the orientation open: the cells fit {} about as well mirrored or turned. "
            "A marker gene that varies along each axis would settle it.",
        ),
    ):
        if flags.any():
            warn(message.format(f"the sections {listed(table['slice'][flags])}" if len(maps) > 1 else "the tissue"))
    return table
