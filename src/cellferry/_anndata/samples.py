"""The samples that cells come from, and what is known of each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from .._log import info
from ..ot._many import Clouds
from ..ot._types import Array
from .cells import UNKNOWN, Cells, Design, Keys, as_keys, listed


@dataclass(frozen=True)
class Samples:
    """They are listed in the order of a categorical column, or else by name."""

    cells: Cells
    codes: Array
    """Each cell's sample."""
    names: pd.Index

    @classmethod
    def of(cls, cells: Cells, sample_key: Keys) -> Self:
        """Read and check the columns."""
        (codes, names), keys = cells.groups(sample_key), as_keys(sample_key)
        if len(names) == len(codes) > 2:
            raise ValueError(f"Every cell has its own value of {listed(keys)}, so that is no sample key.")
        single = len(keys) == len(cells.parts) == 1
        if single:  # a lazy obs gives xarray, which keeps the categories in its dtype
            column = cells.parts[0].obs[keys[0]]
            ranks = pd.Categorical(np.asarray(column), getattr(column.dtype, "categories", None)).codes
        else:
            ranks = np.argsort(np.argsort(names))[codes]
        order = np.argsort(ranks[np.unique(codes, return_index=True)[1]])
        return cls(cells, np.argsort(order)[codes], pd.Index(names, name=keys[0] if single else None)[order])

    @cached_property
    def rows(self) -> list[Array]:
        """Each sample's cells."""
        return list(Design(self.codes, list(self.names)).rows.values())

    def clouds(self, points: Array) -> Clouds:
        """The samples' cells at these coordinates."""
        return Clouds.of([points[rows] for rows in self.rows])

    def column(self, key: str) -> tuple[Array, list[str]]:
        """A column of obs that has one value a sample, as codes (-1 where it is missing) and their names."""
        codes, names = self.cells.column(key)
        own = codes[[rows[0] for rows in self.rows]]
        if len(torn := np.unique(self.codes[codes != own[self.codes]])):
            found = [[*names, "NaN"][code] for code in np.unique(codes[self.rows[torn[0]]])]
            others = f" The same goes for {listed(self.names[torn[1:]])}." if len(torn) > 1 else ""
            raise ValueError(
                f"The sample {self.names[torn[0]]!r} has more than one value of obs[{key!r}]: {listed(found)}.{others} "
                "To split samples by that column, add it to sample_key."
            )
        return own, names

    def classes(self, label_key: str) -> tuple[Array, list[str]]:
        """Labels to learn from, as `column` gives them but sorted. "unknown" counts as missing."""
        codes, found = self.column(label_key)
        names = sorted(name for name in found if name.lower() != UNKNOWN)
        codes = np.append(pd.Index(names).get_indexer(found), -1)[codes]
        if len(names) < 2:
            raise ValueError(f"Learning needs at least two classes, but obs[{label_key!r}] has only {listed(names)}.")
        if lone := [name for code, name in enumerate(names) if np.count_nonzero(codes == code) == 1]:
            raise ValueError(
                f"Every class needs at least two samples, but in obs[{label_key!r}] there is only one of "
                f"{listed(lone)}. Merge it with another class, or set its label to NaN."
            )
        if (codes < 0).any():
            info(f"not learning from {listed(self.names[codes < 0])}, which have no label")
        return codes, names
