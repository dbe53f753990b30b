"""A coupling summed by groups of cells."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .. import get
from .._anndata.groups import Groups, Normalize, normalized
from .._log import warn
from ..ot import Coupling, SparseCoupling
from ..ot._types import Array
from ..steps._tables import summed
from ._stored import Stored

type Sides = tuple[Any, Any]


def coupling_table(
    data: AnnData | Coupling,
    label_key: str | None = None,
    *,
    target_label_key: str | None = None,
    labels: ArrayLike | None = None,
    target_labels: ArrayLike | None = None,
    key: str = "transport",
    source: Any = None,
    target: Any = None,
    normalize: Normalize = "rows",
) -> pd.DataFrame:
    """Where the mass of each group of source cells (a row) goes among the groups of target cells (the columns).

    Parameters
    ----------
    data
        An AnnData with a stored result, or any `Coupling`. No cells × cells array is formed.
    label_key, target_label_key
        For an AnnData, the columns of `obs` that group the sources and the targets. By default the targets use
        `label_key` too. Cells with NaN form the group "NA".
    labels, target_labels
        For a `Coupling`, the same as a value for each cell.
    key
        The stored result.
    source, target
        The batches on each side. By default, all: every cell against its partners in other batches.
    normalize
        What sums to 1: each of the "rows", each of the "columns", "all", or None for the mass itself.
        A group with no mass stays 0, with a warning.

    Returns
    -------
    A table whose axes are named. `attrs["values"]` says how it was normalised.
    """
    return GroupMasses.of(data, (label_key, target_label_key), (labels, target_labels), key, source, target).normalized(
        normalize
    )


@dataclass(frozen=True)
class GroupMasses:
    """The mass between groups, and how many cells each source group has."""

    table: pd.DataFrame
    sizes: Array

    @classmethod
    def of(cls, data: AnnData | Coupling, keys: Sides, labels: Sides, key: str, source: Any, target: Any) -> Self:
        """From the arguments of `coupling_table`."""
        if not isinstance(data, AnnData | Coupling):
            raise TypeError(f"Expected an AnnData or a Coupling, but got {type(data).__name__}.")
        (first, second), unused = (keys, labels) if isinstance(data, AnnData) else (labels, (*keys, source, target))
        sides = first, first if second is None else second
        if isinstance(data, AnnData):
            if not all(isinstance(side, str) for side in sides) or any(value is not None for value in unused):
                raise TypeError("With an AnnData, pass label_key, the name of a column of obs, and not labels.")
            stored = Stored.of(data, key)
            masks = stored.members(source, "The source"), stored.members(target, "The target")
            rows, columns = (stored.groups(side).shown(mask) for side, mask in zip(sides, masks, strict=True))
            coupling = _pooled(stored, *masks) if None in (source, target) else get.coupling(data, key, source, target)
            titles = [side if b is None else f"{side} in {b}" for side, b in zip(sides, (source, target), strict=True)]
        else:
            if first is None or any(value is not None for value in unused):
                raise TypeError("With a Coupling, pass labels= and target_labels=; it has no columns and no batches.")
            coupling, rows = data, Groups.of(sides[0], data.shape[0], "labels").shown()
            columns = Groups.of(sides[1], data.shape[1], "target_labels").shown()
            titles = [getattr(side, "name", None) or "labels" for side in sides]
        masses = summed(coupling, rows.codes, columns.codes)
        index = pd.Index(rows.names, name=f"source: {titles[0]}")
        return cls(pd.DataFrame(masses, index, pd.Index(columns.names, name=f"target: {titles[1]}")), rows.sizes)

    def normalized(self, normalize: Normalize) -> pd.DataFrame:
        """The table as shares."""
        return normalized(self.table, normalize)


def _pooled(stored: Stored, rows: Array, columns: Array) -> Coupling:
    if (kept := stored.slots.record(stored.adata).get("coupling_mass_kept", 1)) < 0.999:
        warn(f"The stored copy of this coupling holds as little as {kept:.0%} of its mass. Name a source and a target.")
    return SparseCoupling(stored.graph()[rows][:, columns].astype(float) / np.count_nonzero(rows))
