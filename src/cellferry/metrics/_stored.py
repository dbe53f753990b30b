"""A stored integration, as the scores and the plots read it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._anndata.cells import Cells, Data, Design, Keys, as_keys, batch_name, lookup
from .._anndata.groups import Groups
from .._anndata.results import Slots
from .._anndata.space import Representation
from ..ot._types import Array


@dataclass(frozen=True)
class Stored:
    """The cells of one result."""

    cells: Cells
    slots: Slots
    batch_keys: list[str]

    @classmethod
    def of(cls, data: Data, key: str, batch_key: Keys = None) -> Self:
        """With `batch_key` nothing is read from uns, which `anndata.concat` drops."""
        cells, slots = Cells.of(data), Slots.of(key)
        keys = as_keys(slots.record(cells.parts[0])["params"].get("batch_key") if batch_key is None else batch_key)
        if not keys and len(cells.parts) == 1:
            raise ValueError(
                f"The result {slots.name!r} does not name a column of batches. "
                "Pass batch_key, or all the AnnData objects that were integrated."
            )
        return cls(cells, slots, keys)

    @property
    def adata(self) -> AnnData | None:
        """The AnnData, if there is only one."""
        return self.cells.parts[0] if len(self.cells.parts) == 1 else None

    @property
    def has_start(self) -> bool:
        """Whether the batches shared a space before."""
        return all(self.slots.start in part.obsm for part in self.cells.parts)

    @cached_property
    def batches(self) -> Groups:
        """Each cell's batch."""
        design = Design.of(self.cells, self.batch_keys)
        if self.adata is not None and len(self.batch_keys) == 1:
            return self.groups(self.batch_keys[0])
        return Groups(design.codes, design.names).sorted()

    def points(self, key: str) -> Array:
        """An entry of obsm."""
        return Representation(use_rep=key).fit(self.cells, self.batches.codes)[1]

    def column(self, key: str) -> pd.Series:
        """A column of obs. Of several objects, some may lack it."""
        if self.adata is not None or not any(key in part.obs for part in self.cells.parts):
            column = lookup(self.cells.parts[0].obs, key, "obs")
            return column if isinstance(column, pd.Series) else pd.Series(np.asarray(column))
        columns = [np.asarray(part.obs.get(key, np.full(part.n_obs, np.nan))) for part in self.cells.parts]
        return pd.Series(np.concatenate(columns, dtype=object)).infer_objects()

    def groups(self, key: str) -> Groups:
        """A column of obs, as labels."""
        return Groups.of(self.column(key), len(self.cells), f"obs[{key!r}]")

    def members(self, batch: Any, role: str) -> Array:
        """A mask of one batch's cells, or of all cells for None."""
        if batch is None:
            return np.ones(len(self.cells), bool)
        batches = self.batches.shown()
        return batches.codes == batches.names.index(batch_name(batch, batches.names, role))

    def graph(self) -> sparse.csr_matrix:
        """Cells × cells: row i holds the partners of cell i."""
        if self.adata is None:
            raise TypeError("A coupling is stored only when one AnnData holds all the batches.")
        return sparse.csr_matrix(lookup(self.adata.obsp, self.slots.coupling, "obsp"))
