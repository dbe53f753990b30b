"""A column of obs as points in time."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from ..ot._types import Array
from .cells import Cells, listed
from .plans import known_as


@dataclass(frozen=True)
class Times:
    """The sampled times, earliest first. Elsewhere a time is its place in this list."""

    names: list[str]
    values: Array
    """The times as numbers; 0, 1, 2, ... for ordered labels."""
    are_numbers: bool

    @classmethod
    def read(cls, cells: Cells, key: str) -> tuple[Self, Array]:
        """The times of a column, and each cell's."""
        codes, names = cells.groups(key)
        column, where = cells.parts[0].obs[key], f"obs[{key!r}]"
        if (dtype := column.to_numpy().dtype).kind == "f":  # "3" and "0.1", not "3.0" and "0.10000000149011612"
            names = [str(dtype.type(name)).removesuffix(".0") for name in names]
        values = pd.to_numeric(pd.Series(names), errors="coerce").to_numpy(float)
        are_numbers = bool(np.isfinite(values).all())
        fix = (
            f"Give numbers, as in adata.{where} = adata.{where}.map({{'day 1': 1, ...}}), or the order, as in "
            f"adata.{where} = pd.Categorical(adata.{where}, categories=[earliest, ..., latest], ordered=True)."
        )
        if len(names) < 2:
            raise ValueError(f"{where} has only one time, {names[0]!r}. A time course needs at least two.")
        if getattr(column.dtype, "ordered", False):
            ranks = np.empty(len(names))
            ranks[codes] = column.cat.codes
            if are_numbers and (np.diff(values[np.argsort(ranks)]) < 0).any():
                given = listed(np.array(names)[np.argsort(ranks)])
                raise ValueError(f"The order of the categories of {where}, {given}, is not that of the numbers. {fix}")
            values = values if are_numbers else ranks
        elif not are_numbers:
            raise ValueError(f"The order of the times in {where} is ambiguous: {listed(sorted(names))}. {fix}")
        if len(set(values)) < len(values):
            raise ValueError(f"{where} spells one time in two ways: {listed(sorted(names))}. Convert it to numbers.")
        if len(names) > max(2, len(codes) / 2):
            raise ValueError(f"{where} has {len(names)} times for {len(codes)} cells. Bin it, for example by pd.cut.")
        order = np.argsort(values)
        return cls([names[time] for time in order], values[order], are_numbers), np.argsort(order)[codes]

    def index(self, time: Any) -> int:
        """The place of a time that the user names."""
        if (name := known_as(time, self.names)) not in self.names:
            raise KeyError(f"There are no cells at time {time!r}. The times are {listed(self.names)}.")
        return self.names.index(name)

    def labels(self, places: Any) -> Any:
        """Times as tables show them: numbers, or ordered labels."""
        return self.values[places] if self.are_numbers else pd.Categorical.from_codes(places, self.names, ordered=True)

    def to_uns(self) -> dict[str, Any]:
        """As types that h5ad and zarr hold."""
        return {"names": np.array(self.names, object), "values": self.values, "are_numbers": self.are_numbers}

    @classmethod
    def from_uns(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `to_uns`."""
        return cls([str(name) for name in fields["names"]], fields["values"], bool(fields["are_numbers"]))
