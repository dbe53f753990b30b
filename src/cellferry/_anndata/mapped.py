"""Reads a stored spatial mapping back."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from anndata import AnnData
from scipy import sparse

from ..ot import SparseCoupling
from ..ot._coupling import safe_inverse
from ..ot._sparse_cost import with_data
from ..ot._types import Array
from .cells import Cells, Design, lookup
from .gene_names import paired_among
from .panel import Panel, whole_expression
from .plans import StoredPlans
from .results import Slots

TOOL = "SpatialMapping"
KEY = "mapping"  # not "spatial": scanpy and squidpy keep images in uns["spatial"]
ABSENT_BELOW = 0.5


def positions_key(slots: Slots) -> str:
    """In obsm: where the cells were put."""
    return "X_spatial" if slots.name == KEY else slots.points


@dataclass(frozen=True)
class Mapped:
    """Cells and a tissue that were mapped together, and their plan in their present order."""

    cells: AnnData
    tissue: AnnData
    slots: Slots
    record: dict[str, Any]
    coupling: SparseCoupling

    @classmethod
    def of(cls, cells: AnnData, tissue: AnnData, key: str) -> Self:
        """Check that both hold the same result, each in its role."""
        stored = StoredPlans.of([cells, tissue], key)
        if stored.record["tool"] != TOOL:
            raise ValueError(f"The result {key!r} is one of {stored.record['tool']}, not of spatial_map.")
        if [stored.slots.record(part)["role"] for part in (cells, tissue)] != ["cells", "tissue"]:
            raise ValueError("Pass the cells first and the tissue second, as to spatial_map.")
        coupling = stored[0].coupling
        assert isinstance(coupling, SparseCoupling)
        return cls(cells, tissue, stored.slots, stored.record, coupling)

    def layer(self, role: str) -> str | None:
        """Which of the "cells" or of the "tissue" was read."""
        return self.record["layers"].get(role)

    def panel(self) -> Panel:
        """The genes that the mapping used, read again."""
        columns = paired_among(self.cells, self.tissue, self.record["genes"])
        own, other = (
            whole_expression(self.cells, self.layer("cells")),
            whole_expression(self.tissue, self.layer("tissue")),
        )
        return Panel.of(own, other, *columns)

    def sections(self) -> dict[str, Array]:
        """Each section's rows in the tissue."""
        return Design.of(Cells.of(self.tissue), self.record["params"].get("slice_key")).rows

    def shares(self, to: str, dtype: Any = float) -> sparse.csr_matrix:
        """For each row of the "cells" or of the "tissue", the shares of its mass by the other side's rows."""
        plan = self.coupling if to == "cells" else self.coupling.T
        scales = np.repeat(safe_inverse(plan.marginals[0]), np.diff(plan.matrix.indptr))
        shares = plan.matrix.data * scales
        shares[shares < 1e-15] = 0  # in float32 their products would be subnormal, and slow
        return with_data(plan.matrix, shares.astype(dtype, copy=False))

    def is_matched(self, adata: AnnData) -> Array:
        """Whether the other side has the like of each of this side's rows."""
        return np.asarray(lookup(adata.obs, self.slots.matched, "obs")) >= ABSENT_BELOW
