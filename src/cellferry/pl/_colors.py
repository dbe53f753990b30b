"""What colour each cell gets, and the key that explains it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.course import labels_of
from .._anndata.groups import Groups
from ..metrics._stored import Stored
from ..ot._types import Array
from ._figure import LITERAL, legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection

_MISSING = "lightgray"
_MOST_ENTRIES = 72


@dataclass(frozen=True)
class Categories:
    """A colour for each group."""

    title: str
    groups: Groups
    palette: Array
    """RGBA for each group, and last for the cells with none."""

    def only(self, mask: Array) -> Categories:
        """The same colours, for a legend of some of the cells."""
        return replace(self, groups=Groups(self.groups.codes[mask], self.groups.names))

    def style(self, rows: Array) -> dict[str, Any]:
        """What `scatter` needs for these cells."""
        return {"c": self.palette[self.groups.codes[rows]]}

    def explain(self, ax: Axes, dots: PathCollection, more: dict[str, Any] | None = None) -> None:
        """A legend of the groups that have cells, or of the largest where they are too many; then `more` entries."""
        from matplotlib.lines import Line2D

        sizes, names = self.groups.sizes, self.groups.shown().names
        present = np.flatnonzero(np.append(sizes, np.count_nonzero(self.groups.codes < 0)))
        entries = list(zip(names, self.palette[present], strict=True))
        if len(entries) > _MOST_ENTRIES:
            largest = np.sort(np.argsort(-sizes[sizes > 0], kind="stable")[: _MOST_ENTRIES - 1])
            entries = [*(entries[i] for i in largest), (f"and {len(entries) - len(largest)} more", "none")]
        handles = [Line2D([], [], color=color, marker="o", linestyle="", markeredgewidth=0) for _, color in entries]
        more = more or {}
        legend(ax, self.title, [*(name for name, _ in entries), *more], [*handles, *more.values()])


@dataclass(frozen=True)
class Scale:
    """Colours for numbers."""

    title: str
    values: Array
    limits: tuple[float, float]

    def style(self, rows: Array) -> dict[str, Any]:
        """What `scatter` needs for these cells."""
        from matplotlib import colormaps, rcParams

        cmap = colormaps.get_cmap(rcParams["image.cmap"]).with_extremes(bad=_MISSING)
        return {"c": self.values[rows], "cmap": cmap, "clim": self.limits, "plotnonfinite": True}

    def explain(self, ax: Axes, dots: PathCollection) -> None:
        """A colour bar, which takes no room from the axes."""
        bar = ax.figure.colorbar(dots, cax=ax.inset_axes((1.05, 0.15, 0.04, 0.7)))
        bar.set_label(self.title, fontsize=10, **LITERAL)
        bar.ax.tick_params(labelsize=9)


def of_batches(stored: Stored) -> Categories:
    """The batches' colours."""
    if stored.adata is not None and len(stored.batch_keys) == 1:
        return of_labels(stored, stored.batch_keys[0])
    return Categories("batch", stored.batches, palette_for(None, len(stored.batches.names)))


def of_labels(stored: Stored, key: str) -> Categories:
    """The colours of a column of labels."""
    groups, given = stored.groups(key), None if stored.adata is None else stored.adata.uns.get(f"{key}_colors")
    return Categories(key, groups, palette_for(given, len(groups.names)))


def of_column(stored: Stored, key: str) -> Categories | Scale:
    """The colours of any column."""
    column = stored.column(key)
    if key in stored.batch_keys or pd.api.types.is_bool_dtype(column) or not pd.api.types.is_numeric_dtype(column):
        return of_labels(stored, key)
    values = column.to_numpy(float, na_value=np.nan)
    finite = values[np.isfinite(values)]
    if key == stored.slots.matched:
        return Scale("matched in other batches", values, (0, 1))
    return Scale(key, values, (finite.min(), finite.max()) if len(finite) else (0, 1))


def label_colors(adata: AnnData, label_key: str) -> Categories:
    """scanpy's colours for the labels of `labels_of`."""
    labels = labels_of(adata, label_key)
    named = len(labels.categories) - pd.isna(np.asarray(adata.obs[label_key])).any()
    palette = palette_for(adata.uns.get(f"{label_key}_colors"), named)
    return Categories(label_key, Groups(labels.codes.astype(int), list(labels.categories)), palette)


def palette_for(given: Any, count: int) -> Array:
    """The stored colours if they serve, or else those that scanpy would choose."""
    from matplotlib import colors, rcParams

    if given is None or len(given) < count or not all(map(colors.is_color_like, given)):
        given = rcParams["axes.prop_cycle"].by_key().get("color", [])
    if len(given) < count:
        from scanpy.plotting import palettes  # slow to import

        given = next(
            (own for own in (palettes.default_20, palettes.default_28) if len(own) >= count), palettes.default_102
        )
    return colors.to_rgba_array([*(given[group % len(given)] for group in range(count)), _MISSING])
