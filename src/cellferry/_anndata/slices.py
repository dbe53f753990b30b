"""Reads slices of tissue in their order, and an alignment of them that was stored."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from natsort import natsorted

from ..ot._types import Array
from ..steps._slices.tissue import FEWEST_SPOTS
from ..steps._slices.transform import Transform
from .cells import Cells, Data, Design, listed
from .coordinates import read_coordinates
from .expression import shared_genes
from .gene_names import require_like_names
from .panel import FEWEST_FOR_TOTALS
from .plans import StoredPlans, known_as
from .results import Slots
from .space import Representation

TOOL, KEY = "SliceAlignment", "slices"
_THIN = 0.2  # a section's depth over its width


def aligned_key(slots: Slots) -> str:
    """In obsm: the aligned coordinates."""
    return "spatial_aligned" if slots.name == KEY else f"{slots.name}_aligned"


def slice_column(slots: Slots) -> str:
    """In obs: each spot's slice, whichever way the slices were given."""
    return f"{slots.name}_slice"


def ordered_slices(cells: Cells, slice_key: str | None) -> Design:
    """The slices, numbered by object and then by label; never by the order of the rows."""
    if slice_key is not None and not isinstance(slice_key, str):
        raise TypeError(f"slice_key must name one column of obs, not {slice_key!r}.")
    design = Design.of(cells, slice_key)
    if len(design.names) < 2:
        raise ValueError("There is only one slice. Pass slice_key, or a list or dict of several AnnData objects.")
    if slice_key is None:
        return design
    order = []
    for part, rows in zip(cells.parts, cells.slices, strict=True):
        column = pd.Series(part.obs[slice_key])
        codes = dict(zip(column, design.codes[rows], strict=True))
        order += [codes[label] for label in _in_order(column) if label in codes]
    return Design(np.argsort(order)[design.codes], [design.names[code] for code in order])


def _in_order(column: pd.Series) -> list[Any]:
    """Categories that were put in an order keep it. Other labels are sorted as numbers, or with "s2" before "s10"."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        labels = list(column.cat.categories)
        if column.cat.ordered or labels not in (sorted(labels, key=str), natsorted(labels)):
            return labels
    labels = natsorted(column.unique())
    numbers = pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce")
    return labels if numbers.isna().any() else [labels[place] for place in numbers.argsort(kind="stable")]


def slice_coordinates(cells: Cells, design: Design, spatial_key: str) -> Array:
    """All spots' coordinates, once each slice is known to be a plane with enough of them."""
    parts = [read_coordinates(part, spatial_key) for part in cells.parts]
    width = max(part.shape[1] for part in parts)
    points = np.concatenate([np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])
    for name, rows in design.rows.items():
        where, own = f"obsm[{spatial_key!r}] of slice {name!r}", points[rows]
        if (count := len(pd.unique(own[:, 0] + 1j * own[:, 1]))) < FEWEST_SPOTS:
            raise ValueError(f"{where} has {count} distinct positions, and alignment needs {FEWEST_SPOTS}.")
        narrow, wide = np.linalg.eigvalsh(np.cov(own[:, :2].T))
        if narrow < 1e-12 * wide:
            raise ValueError(f"{where} lies on a line, which does not determine an alignment.")
        if own[:, 2:].var(0).sum() > _THIN**2 * wide:
            raise ValueError(f"{where} is a volume, but slices are aligned in a plane. Pass two of its columns.")
    return points


def suited(reader: Representation, cells: Cells) -> Representation:
    """How to read these slices' genes, once their names are known to be comparable."""
    if reader.use_rep in (None, "X"):
        n_shared = len(shared_genes(cells.parts))
        require_like_names([part.var_names.astype(str) for part in cells.parts], n_shared)
        if n_shared < FEWEST_FOR_TOTALS and reader.n_pcs is None:
            return Representation("X", reader.layer, reader.mask_var)
    return reader


def transforms_to_uns(names: list[str], parents: list[int], links: list[Transform]) -> dict[str, Any]:
    """Each slice's map to its parent, and the linear part of its whole map to the reference."""
    matrices = [
        np.linalg.multi_dot([np.eye(3), np.eye(3), *(links[step].matrix for step in _path(parents, place)[::-1])])
        for place in range(len(names))
    ]
    return {
        "names": np.array(names, object),
        "parents": np.array(parents),
        "matrices": np.stack(matrices),
        "links": {str(place): dict(vars(link)) for place, link in enumerate(links)},
    }


def to_reference(points: Array, place: int, transforms: dict[str, Any]) -> Array:
    """Points of one slice in the reference's frame. A third coordinate stays as it is."""
    out = points.copy()
    for step in _path(transforms["parents"], place):
        out[:, :2] = Transform(**transforms["links"][str(step)])(out[:, :2])
    return out


def _path(parents: Any, place: int) -> list[int]:
    """The slices whose links lead to the reference, which is its own parent."""
    path = []
    while parents[place] != place:
        path.append(place)
        place = parents[place]
    return path


def place_of(label: Any, names: list[str], role: str) -> int:
    """The number of the slice that a user names."""
    if (name := known_as(label, names)) not in names:
        raise KeyError(f"{role} {name!r} is not one of the slices, which are {listed(names)}.")
    return names.index(name)


class StoredSlices(StoredPlans):
    """An alignment, in the objects that hold it or any part of them."""

    @classmethod
    def of(cls, data: Data, key: str) -> Self:
        """Check that the result is one."""
        if (stored := super().of(data, key)).record["tool"] != TOOL:
            raise KeyError(f"The result {stored.slots.name!r} is not an alignment of slices. Run tl.align_slices.")
        return stored

    @property
    def names(self) -> list[str]:
        """All slices that were aligned, in order."""
        return list(self.record["names"])

    @cached_property
    def codes(self) -> Array:
        """Each spot's slice."""
        codes, found = self.cells.column(slice_column(self.slots))
        return np.array([place_of(name, self.names, "The label") for name in found])[codes]

    def coordinates(self, *, aligned: bool = True) -> Array:
        """Each spot's two coordinates."""
        key = aligned_key(self.slots) if aligned else self.record["params"]["spatial_key"]
        return np.concatenate([read_coordinates(part, key)[:, :2] for part in self.cells.parts])
