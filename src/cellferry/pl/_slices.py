"""Slices on top of one another, before and after their alignment."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._anndata.cells import Data, Keys, as_keys
from .._anndata.groups import Groups
from .._anndata.slices import KEY, StoredSlices
from ..metrics._stored import Stored
from ..ot._types import Array, Seed
from ._colors import Categories, of_column, of_labels, palette_for
from ._figure import finish, panels, widen_for_keys
from ._scatter import scatter, visible

_PANEL = 3.6, 3.5


def slices(
    adata: Data,
    key: str = KEY,
    *,
    color: Keys = None,
    size: float | None = None,
    rng: Seed = 0,
    ax: Any = None,
    show: bool | None = None,
) -> Array | None:
    """Overlay the slices before and after their alignment, side by side.

    The second coordinate points down, as in an image and in squidpy's plots.

    Parameters
    ----------
    adata
        What was aligned, or some of its slices.
    key
        The alignment: "slices", or a `key_added`.
    color
        Columns of `obs`, each drawn in a row below the one that is coloured by slice.
    size
        The area of a dot, in points².
    rng
        The seed, for the order of drawing.
    ax
        Axes to draw on, one for each panel.
    show
        Show the figure. By default, `scanpy.settings.autoshow`.

    Returns
    -------
    The axes, as rows × 2, unless the figure is shown.
    """
    stored = StoredSlices.of(adata, key)
    columns = Stored(stored.cells, stored.slots, as_keys(stored.record["params"].get("slice_key")))
    rows = [_of_slices(stored, columns), *(replace(of_column(columns, name), title=name) for name in as_keys(color))]
    stages = {"before": stored.coordinates(aligned=False), "after": stored.coordinates()}
    order = np.random.default_rng(rng).permutation(len(stored.cells))
    axes = panels(ax, (len(rows), 2), _PANEL)
    for (title, xy), column in zip(stages.items(), axes.T, strict=True):
        column[0].set_title(title)
        spots = visible(xy, order)
        for panel, colors in zip(column, rows, strict=True):
            dots = scatter(panel, xy, spots, colors, size, "")
            panel.set_aspect("equal", adjustable="datalim")
            panel.yaxis.set_inverted(True)
            if title == "after":
                colors.explain(panel, dots)
    if ax is None:
        widen_for_keys(axes)
    return finish(axes, show)


def _of_slices(stored: StoredSlices, columns: Stored) -> Categories:
    """In the colours that scanpy gives the slice key, where there is one."""
    adata, key = columns.adata, stored.record["params"].get("slice_key")
    if adata is not None and key in adata.obs and isinstance(adata.obs[key].dtype, pd.CategoricalDtype):
        return of_labels(columns, key)
    return Categories("slice", Groups(stored.codes, stored.names), palette_for(None, len(stored.names)))
