"""The cells of one AnnData or several, and their batches and labels."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from ..ot._types import Array
from ..steps import Batches

type Data = AnnData | Sequence[AnnData] | Mapping[Any, AnnData]
UNKNOWN = "unknown"
"""As a label, in any case, the same as none."""
type Keys = str | Sequence[str] | None


def listed(values: Any, most: int = 12) -> str:
    """Names for a message."""
    names = [repr(str(value)) for value in values]
    return (", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")) or "none"


def lookup(mapping: Any, key: Hashable, where: str) -> Any:
    """`mapping[key]`, or an error that lists the keys."""
    if key not in mapping:
        raise KeyError(f"{key!r} is not in {where}, which has {listed(mapping.keys())}.")
    return mapping[key]


def as_keys(keys: Keys) -> list[str]:
    """One key, several or none, as a list."""
    return [] if keys is None else [keys] if isinstance(keys, str) or not np.iterable(keys) else list(keys)


def copy_of(data: Data) -> Data:
    """A copy in memory, in the same kind of container."""
    copies = {name: part.to_memory(copy=True) if part.isbacked else part.copy() for name, part in _named(data).items()}
    return copies if isinstance(data, Mapping) else copies[0] if isinstance(data, AnnData) else list(copies.values())


def _named(data: Data) -> dict[Any, AnnData]:
    named = {0: data} if isinstance(data, AnnData) else dict(data) if isinstance(data, Mapping) else None
    if named is None and isinstance(data, list | tuple):
        named = dict(enumerate(data))
    if named is None or not all(isinstance(part, AnnData) for part in named.values()):
        raise TypeError(f"Expected an AnnData, or a list or dict of them, but got {type(data).__name__}.")
    return named


@dataclass(frozen=True)
class Cells:
    """Rows are numbered through the AnnData objects in turn."""

    parts: tuple[AnnData, ...]
    part_names: tuple[Any, ...]

    @classmethod
    def of(cls, data: Data) -> Self:
        """Check the container."""
        named = _named(data)
        if not named or not all(part.n_obs for part in named.values()):
            raise ValueError("The input is empty: every AnnData must have cells.")
        if len({id(part) for part in named.values()}) < len(named):
            raise ValueError("The same AnnData was passed twice, so it cannot hold both results. Pass a copy.")
        return cls(tuple(named.values()), tuple(named))

    def __len__(self) -> int:
        return self.slices[-1].stop

    @cached_property
    def slices(self) -> list[slice]:
        """Each object's rows."""
        return [slice(*ends) for ends in pairwise(np.cumsum([0, *(part.n_obs for part in self.parts)]).tolist())]

    def column(self, key: str, *, optional: bool = False) -> tuple[Array, list[str]]:
        """A column of obs as codes, with -1 where missing, and their names. An optional one may be absent from some."""
        optional = optional and any(key in part.obs for part in self.parts)
        columns = [
            pd.Series([None] * part.n_obs, dtype=object)
            if optional and key not in part.obs
            else as_series(lookup(part.obs, key, "obs"))
            for part in self.parts
        ]
        codes, values = pd.factorize(
            columns[0] if len(columns) == 1 else np.concatenate([c.astype(object) for c in columns])
        )
        return codes, distinct_names(values, f"obs[{key!r}]")

    def groups(self, keys: Keys) -> tuple[Array, list[str]]:
        """Codes and names of the batches: each combination of these columns, within each object."""
        factors = [self.column(key) for key in as_keys(keys)]
        for key, (codes, _) in zip(as_keys(keys), factors, strict=True):
            if missing := np.count_nonzero(codes < 0):
                raise ValueError(f"obs[{key!r}] is missing (NaN) for {missing} cells. Label them or drop them.")
        if len(self.parts) > 1 or not factors:
            codes = np.repeat(np.arange(len(self.parts)), [part.n_obs for part in self.parts])
            factors.insert(0, (codes, distinct_names(self.part_names, "the input")))
        codes, names = factors[0]
        for more, more_names in factors[1:]:
            codes, combinations = pd.factorize(codes * len(more_names) + more)
            joined = [f"{names[c // len(more_names)]}_{more_names[c % len(more_names)]}" for c in combinations]
            names = distinct_names(joined, f"the combinations of {listed(as_keys(keys))}")
        return codes, names


@dataclass(frozen=True)
class Design:
    """Which cell is in which batch, and what is known of its type."""

    codes: Array
    names: list[str]
    labels: Array | None = None
    reference: str | None = None

    @classmethod
    def of(cls, cells: Cells, batch_key: Keys, label_key: str | None = None, reference: Any = None) -> Self:
        """Read and check the columns."""
        codes, names = cells.groups(batch_key)
        if len(names) == len(codes) > 2:
            raise ValueError(f"Every cell has its own value of {listed(as_keys(batch_key))}, so that is no batch key.")
        labels = None
        if label_key is not None:
            labels, kinds = cells.column(label_key, optional=True)
            labels[np.isin(labels, [code for code, kind in enumerate(kinds) if kind.lower() == UNKNOWN])] = -1
        return cls(codes, names, labels, None if reference is None else batch_name(reference, names, "The reference"))

    @cached_property
    def rows(self) -> dict[str, Array]:
        """Each batch's rows."""
        order = np.argsort(self.codes, kind="stable")
        return dict(zip(self.names, np.split(order, np.cumsum(np.bincount(self.codes))[:-1]), strict=True))

    def batches(self, points: Array) -> Batches:
        """The cells at these coordinates, as steps take them."""
        clouds = {name: points.take(rows, axis=0) for name, rows in self.rows.items()}
        return Batches.of(clouds, self.rows, self.labels, self.reference)


def name_of(value: Any) -> str:
    """A label as text; for several columns, a tuple of them."""
    return "_".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def batch_name(value: Any, names: list[str], role: str) -> str:
    """The name of a batch that is given by its label, or by a tuple of them for several columns."""
    name = name_of(value)
    if name not in names:
        raise KeyError(f"{role} {name!r} is not one of the batches, which are {listed(names)}.")
    return name


def as_series(column: Any) -> pd.Series:
    return column if isinstance(column, pd.Series) else pd.Series(np.asarray(column))  # a lazy obs gives xarray


def distinct_names(values: Any, where: str) -> list[str]:
    names = pd.Index([str(value) for value in values])
    if names.has_duplicates:
        raise ValueError(f"Different values of {where} read the same as text: {listed(names[names.duplicated()])}.")
    return list(names)
