"""A coupling summed by groups of cells."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import get
from .._anndata.groups import Groups, Normalize, normalized
from .._log import warn
from ..ot import Coupling, SparseCoupling
from ..ot._types import Array
from ..steps._tables import summed
from ._stored import Stored


def coupling_table(
    data: AnnData | Coupling,
    labels: Any,
    target_labels: Any = None,
    *,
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
    labels, target_labels
        The groups of the sources and of the targets: columns of `obs`, or for a `Coupling` a value for each cell.
        By default the targets use `labels` too. Cells with NaN form the group "NA".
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
    return GroupMasses.of(data, labels, target_labels, key, source, target).normalized(normalize)


@dataclass(frozen=True)
class GroupMasses:
    """The mass between groups, and how many cells each source group has."""

    table: pd.DataFrame
    sizes: Array

    @classmethod
    def of(cls, data: AnnData | Coupling, labels: Any, target_labels: Any, key: str, source: Any, target: Any) -> Self:
        """From the arguments of `coupling_table`."""
        sides = labels, labels if target_labels is None else target_labels
        if isinstance(data, AnnData):
            if not all(isinstance(side, str) for side in sides):
                raise TypeError("With an AnnData, labels and target_labels must be names of columns of obs.")
            stored = Stored.of(data, key)
            masks = stored.members(source, "The source"), stored.members(target, "The target")
            rows, columns = (stored.groups(side).shown(mask) for side, mask in zip(sides, masks, strict=True))
            coupling = _pooled(stored, *masks) if None in (source, target) else get.coupling(data, key, source, target)
            titles = [side if b is None else f"{side} in {b}" for side, b in zip(sides, (source, target), strict=True)]
        elif isinstance(data, Coupling):
            if source is not None or target is not None:
                raise TypeError("source and target choose batches of an AnnData; a Coupling has only its two sides.")
            coupling, rows = data, Groups.of(sides[0], data.shape[0], "labels").shown()
            columns = Groups.of(sides[1], data.shape[1], "target_labels").shown()
            titles = [getattr(side, "name", None) or "labels" for side in sides]
        else:
            raise TypeError(f"Expected an AnnData or a Coupling, but got {type(data).__name__}.")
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
