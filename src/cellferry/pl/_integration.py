"""The cells before and after an integration."""

from typing import Any

import numpy as np

from .._anndata.cells import Data, Keys, as_keys
from ..metrics._sampling import MAX_CELLS
from ..metrics._stored import Stored
from ..ot._types import Array, Seed
from . import _colors
from ._figure import finish, panels, widen_for_keys
from ._layout import FIRST_TWO, Basis, Components, layout
from ._scatter import scatter, visible

_PANEL = 3.4, 3.3


def integration(
    adata: Data,
    key: str = "transport",
    *,
    label_key: str | None = None,
    color: Keys = None,
    batch_key: Keys = None,
    basis: Basis = "umap",
    components: Components = FIRST_TWO,
    show_before: bool = True,
    max_cells: int | None = MAX_CELLS,
    size: float | None = None,
    rng: Seed = 0,
    ax: Any = None,
    show: bool | None = None,
) -> Array | None:
    """Draw the cells before and after an integration, side by side: by batch, by label and by matched score.

    Parameters
    ----------
    adata
        What was integrated: one AnnData, or the list or dict of them.
    key
        The result: "transport", "mnn", "embed_mnn", or a `key_added`.
    label_key
        A column of types, for the second row.
    color
        Columns of `obs` to draw, one a row, in place of the batches and the matched score.
    batch_key
        The batches, if not those that were integrated.
    basis
        "umap", the quicker "pca", or a pair of keys of `obsm` with your own layouts before and after.
        `obsm["X_umap"]` is reused if scanpy made it from these coordinates. Coordinates in 2-D are drawn as they
        are, and in 3-D by PCA.
    components
        Which two PCs, or columns of your own layouts, counted from 1.
    show_before
        False leaves out the first column, as happens when the batches had no shared space.
    max_cells
        A new UMAP is of a sample of this many cells. Other layouts show all.
    size
        The area of a dot, in points².
    rng
        The seed, for the sample, the UMAP and the order of drawing.
    ax
        Axes to draw on, one for each panel.
    show
        Show the figure. By default, `scanpy.settings.autoshow`.

    Returns
    -------
    The axes, as rows × columns, unless the figure is shown.
    """
    stored, generator = Stored.of(adata, key, batch_key), np.random.default_rng(rng)
    rows: list[_colors.Categories | _colors.Scale] = [_colors.of_column(stored, name) for name in as_keys(color)]
    rows = rows or [_colors.of_batches(stored), _colors.of_column(stored, stored.slots.matched)]
    if label_key is not None:
        rows.insert(1, _colors.of_labels(stored, label_key))
    stages = (False, True) if show_before and (stored.has_start or not isinstance(basis, str)) else (True,)
    shape = len(rows), len(stages)
    given = None if ax is None else panels(ax, shape, _PANEL)
    seed, order = int(generator.integers(2**31)), generator.permutation(len(stored.cells))
    layouts = [
        layout(stored, after=after, basis=basis, components=components, order=order, max_cells=max_cells, seed=seed)
        for after in stages
    ]
    axes = panels(given, shape, _PANEL)
    for after, place, column in zip(stages, layouts, axes.T, strict=True):
        cells = visible(place.xy, order)
        column[0].set_title("after" if after else "before")
        for panel, colors in zip(column, rows, strict=True):
            dots = scatter(panel, place.xy, cells, colors, size, place.name if panel is column[-1] else "")
            if after:
                colors.explain(panel, dots)
    if ax is None:
        widen_for_keys(axes)
    return finish(axes, show)
