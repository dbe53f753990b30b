"""Samples, drawn from their distances."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from .._anndata.cells import Cells, Data, Keys, as_keys, listed
from .._anndata.results import Slots
from .._anndata.samples import Samples
from .._anndata.space import dense_checked
from ..metrics._stored import Stored
from ..ot._types import Array
from ._colors import Categories, Scale, of_column
from ._figure import LITERAL, finish, panels, shortened, widen_for_keys

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMES = 60


def sample_distances(
    distances: pd.DataFrame,
    adata: Data | None = None,
    *,
    color: str | None = None,
    sample_key: Keys = None,
    cmap: Any = "viridis_r",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw the distances between samples as a heatmap, ordered by average-linkage clustering.

    Parameters
    ----------
    distances
        From `cellferry.tl.sample_distances`.
    adata, color
        The cells, and a column of their obs with one value a sample, which is drawn as a strip.
    sample_key
        The columns that name the samples; by default the name of the index of `distances`.
    cmap
        A matplotlib colour map.
    ax, show
        As in `integration`.

    Returns
    -------
    The axes, unless the figure is shown.
    """
    values, (colors, rows) = _checked(distances), _colors(distances, adata, color, sample_key)
    count = len(values)
    apart = values[np.triu_indices(count, 1)]
    tree = hierarchy.dendrogram(hierarchy.linkage(apart, "average"), no_plot=True)
    order, side = tree["leaves"], np.clip(0.13 * min(count, _MOST_NAMES), 4, 7)
    panel = panels(ax, (1, 1), (side + 0.6, side + 1.4))[0, 0]
    # The diagonal's zeros would take most of the colour scale.
    image = panel.imshow(values[np.ix_(order, order)], cmap, interpolation="nearest", vmin=apart.min())
    named = np.arange(count * (count <= _MOST_NAMES))
    panel.set_yticks(named, [shortened(str(name)) for name in distances.index[order][named]], fontsize=7, **LITERAL)
    panel.set_xticks([])
    panel.grid(False)
    panel.figure.colorbar(image, cax=panel.inset_axes((0.25, -0.05, 0.5, 0.025)), location="bottom", label="distance")
    top = panel.inset_axes((0, 1.01 if colors is None else 1.05, 1, 0.14), xlim=(0, 10 * count))
    top.plot(np.transpose(tree["icoord"]), np.transpose(tree["dcoord"]), color="0.25", linewidth=0.7)
    top.set_axis_off()
    if colors is not None:
        strip, style = panel.inset_axes((0, 1.01, 1, 0.035)), colors.style(rows[order])
        marks = strip.imshow(style["c"][None], style.get("cmap"), aspect="auto", clim=style.get("clim"))
        marks.set_interpolation("nearest")
        strip.set_axis_off()
        colors.explain(panel, marks)
    if ax is None:
        widen_for_keys(np.array([[panel]]))
    return finish(panel, show)


def samples(
    distances: pd.DataFrame,
    adata: Data | None = None,
    *,
    color: str | None = None,
    sample_key: Keys = None,
    annotate: bool = False,
    size: float = 45,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw each sample as a dot, placed by classical multidimensional scaling of the distances.

    Parameters
    ----------
    distances, adata, color, sample_key
        As in `sample_distances`.
    annotate
        Write the samples' names.
    size, ax, show
        As in `integration`.

    Returns
    -------
    The axes, unless the figure is shown.
    """
    squares, (colors, rows) = _checked(distances) ** 2, _colors(distances, adata, color, sample_key)
    spreads, axes = np.linalg.eigh((squares.mean(0) + squares.mean(1)[:, None] - squares.mean() - squares) / 2)
    spreads, axes = np.maximum(spreads[::-1], 0), axes[:, :-3:-1]
    xy = axes * np.sqrt(spreads[:2]) * np.sign(axes[np.abs(axes).argmax(0), [0, 1]])
    shares = spreads / (spreads.sum() or 1)
    panel = panels(ax, (1, 1), (4.2, 4))[0, 0]
    dots = panel.scatter(*xy.T, size, linewidths=0, **({} if colors is None else colors.style(rows)))
    panel.set(xlabel=f"MDS 1 ({shares[0]:.0%})", ylabel=f"MDS 2 ({shares[1]:.0%})", xticks=[], yticks=[])
    panel.set_aspect("equal", "datalim")
    for name, place in zip(distances.index, xy, strict=True) if annotate else ():
        panel.annotate(shortened(str(name)), place, (4, 3), textcoords="offset points", fontsize=7, **LITERAL)
    if colors is not None:
        colors.explain(panel, dots)
    if ax is None:
        widen_for_keys(np.array([[panel]]))
    return finish(panel, show)


def _checked(distances: pd.DataFrame) -> Array:
    if not isinstance(distances, pd.DataFrame) or len(distances) < 2 or not distances.index.equals(distances.columns):
        raise ValueError(
            "distances must be a DataFrame of samples × samples, as cellferry.tl.sample_distances returns."
        )
    return dense_checked(distances.to_numpy(), "distances")


def _colors(
    distances: pd.DataFrame, adata: Data | None, color: str | None, sample_key: Keys
) -> tuple[Categories | Scale | None, Array]:
    """The cells' colours, and a cell that stands for each sample."""
    if color is None:
        return None, np.empty(0, int)
    if adata is None:
        raise ValueError(f"color={color!r} is a column of obs, so pass the AnnData too.")
    keys = as_keys(distances.index.name if sample_key is None else sample_key)
    found = Samples.of(Cells.of(adata), keys)
    places = found.names.get_indexer(distances.index.astype(str))
    if places.min() < 0:
        raise KeyError(f"The cells have no samples {listed(distances.index[places < 0])}. Pass the right sample_key.")
    found.column(color)  # refuses a column that varies within a sample
    return of_column(Stored(found.cells, Slots("samples"), keys), color), np.array([found.rows[k][0] for k in places])
