"""Labels as integers, in the order in which scanpy lists them."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from .._log import warn
from ..ot._checks import require_choice
from ..ot._coupling import safe_inverse
from ..ot._types import Array
from .cells import distinct_names, listed

Normalize = Literal["rows", "columns", "all"] | None
# The axis that is summed, and what the values then are.
_NORMS: dict[Normalize, tuple[int | None, str]] = {
    "rows": (1, "share of the row's mass (rows sum to 1)"),
    "columns": (0, "share of the column's mass (columns sum to 1)"),
    "all": (None, "share of all mass (the table sums to 1)"),
    None: (None, "mass"),
}


@dataclass(frozen=True)
class Groups:
    """Each cell's group, with -1 where it is missing. Unused categories keep their place, as their colours do."""

    codes: Array
    names: list[str]

    @classmethod
    def of(cls, values: Any, n: int, name: str) -> Self:
        """Check that there is one value for each of `n` cells."""
        if isinstance(values, str) or np.ndim(values) != 1 or len(values) != n:
            given = f"is the text {values!r}" if isinstance(values, str) else f"has shape {np.shape(values)}"
            raise ValueError(f"{name} must have one value for each of the {n} cells, but {given}.")
        column = pd.Series(values)
        if isinstance(column.dtype, pd.CategoricalDtype):
            return cls(column.cat.codes.to_numpy(int), distinct_names(column.cat.categories, name))
        numeric = pd.api.types.is_numeric_dtype(column)
        codes, found = pd.factorize(column, sort=numeric)
        groups = cls(codes, distinct_names(found, name))
        return groups if numeric else groups.sorted()

    @classmethod
    def of_batches(cls, values: Any, n: int) -> Self:
        """Batches, which every cell must have."""
        groups = cls.of(values, n, "batches")
        if missing := np.count_nonzero(groups.codes < 0):
            raise ValueError(f"batches is missing (NaN) for {missing} cells. Label them or drop them.")
        return groups

    @property
    def sizes(self) -> Array:
        """Cells in each group."""
        return np.bincount(self.codes + 1, minlength=len(self.names) + 1)[1:]

    def sorted(self) -> Self:
        """With "b2" before "b10"."""
        keys = [[int(run) if i % 2 else run for i, run in enumerate(re.split("([0-9]+)", name))] for name in self.names]
        return self._keeping(sorted(range(len(keys)), key=keys.__getitem__))

    def shown(self, rows: Any = slice(None)) -> Self:
        """The groups that these cells have, and last a group "NA" for those with none."""
        part = type(self)(self.codes[rows], self.names)
        return part._keeping(np.flatnonzero(part.sizes).tolist()).completed()

    def completed(self) -> Self:
        """With a last group "NA", if some cells have none."""
        if not (missing := self.codes < 0).any():
            return self
        name = "NA" if "NA" not in self.names else "NA (missing)"
        return type(self)(np.where(missing, len(self.names), self.codes), [*self.names, name])

    def _keeping(self, order: list[int]) -> Self:
        places = np.full(len(self.names) + 1, -1)
        places[order] = np.arange(len(order))
        return type(self)(places[self.codes], [self.names[group] for group in order])


def normalized(masses: pd.DataFrame, normalize: Normalize) -> pd.DataFrame:
    """A table of the mass between groups, as shares."""
    require_choice(normalize, tuple(_NORMS), "normalize")
    (axis, meaning), table = _NORMS[normalize], masses.copy()
    totals = table.to_numpy().sum(axis, keepdims=True)
    if axis is not None and not totals.all():
        empty = table.axes[1 - axis][totals.ravel() == 0]
        warn(f"The {normalize} {listed(empty)} have no mass, so they are 0 and do not sum to 1.")
    table = table if normalize is None else table * np.broadcast_to(safe_inverse(totals), table.shape)
    table.attrs["values"] = meaning
    return table
