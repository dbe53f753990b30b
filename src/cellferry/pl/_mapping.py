"""Plots of a spatial mapping, on the tissue."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata.cells import as_keys, batch_name, listed
from .._anndata.coordinates import read_coordinates
from .._anndata.gene_names import find_genes, paired_genes
from .._anndata.mapped import KEY, Mapped
from .._anndata.panel import stacked, whole_expression
from ..ot._types import Array
from ..steps._representation import dense
from ..tl import impute_genes, spot_proportions
from ..tl._labels import known_labels
from ._colors import Scale
from ._figure import LITERAL, finish, panels, shortened
from ._scatter import scatter, visible

_COLUMNS, _MOST_PANELS = 4, 48
_WIDTH = 3.4


def imputed_genes(
    cells: AnnData,
    tissue: AnnData,
    genes: Sequence[str] | str,
    *,
    key: str = KEY,
    slices: Any = None,
    size: float | None = None,
    ax: Any = None,
    show: bool | None = None,
) -> Array | None:
    """Draw genes on the tissue: a column for each, as measured above and as imputed below.

    A gene that the mapping used is marked as fitted, since its correlation flatters the result.

    Parameters
    ----------
    cells, tissue
        After `tl.spatial_map`.
    genes
        Any of the cells' genes. If the tissue has none of them, there is only the lower row.
    key
        The key of the mapping.
    slices
        The section to draw, or a list of them; by default all, side by side.
    size, ax, show
        As in `integration`.

    Returns
    -------
    The axes, unless the figure is shown.
    """
    mapped, names = Mapped.of(cells, tissue, key), _few(as_keys(genes))
    columns, guesses = find_genes(cells, names, "cells"), np.asarray(impute_genes(cells, tissue, names, key=key).X)
    partners = dict(zip(*paired_genes(cells, tissue), strict=True)) if len(mapped.record["genes"]) else {}
    measured = {}
    if both := [column for column in columns if column in partners]:
        expression = whole_expression(tissue, mapped.layer("tissue")).select(np.array([partners[c] for c in both]))
        measured = dict(zip(both, dense(stacked(expression)).T, strict=True))
    xy = _layout(mapped, slices)
    axes, shown = _panels(ax, (1 + bool(measured), len(names)), xy), np.isfinite(xy[:, 0])
    for panel, name, column, guess in zip(axes.T, names, columns, guesses.T, strict=True):
        caption = "imputed"
        if (truth := measured.get(column)) is not None:
            _draw(panel[0], xy, truth, size, "measured")
            if np.ptp(truth[shown]) and np.ptp(guess[shown]):
                use = "fitted" if cells.var_names[column] in list(mapped.record["genes"]) else "held out"
                caption = f"imputed, r = {np.corrcoef(truth[shown], guess[shown])[0, 1]:.2f} ({use})"
        elif measured:
            panel[0].text(0.5, 0.5, "not measured", ha="center", color="gray", transform=panel[0].transAxes)
            panel[0].set_axis_off()
        _draw(panel[-1], xy, guess, size, caption)
        panel[0].set_title(shortened(name), **LITERAL)
    return finish(axes, show)


def mapped_cells(
    cells: AnnData,
    tissue: AnnData,
    label_key: str,
    *,
    groups: Any = None,
    key: str = KEY,
    slices: Any = None,
    size: float | None = None,
    ax: Any = None,
    show: bool | None = None,
) -> Array | None:
    """Draw where each type of cell maps: its share of every spot, and how many of its cells the tissue lacks.

    Parameters
    ----------
    cells, tissue
        After `tl.spatial_map`.
    label_key
        The cells' column of types.
    groups
        The type to draw, or a list of them; by default all.
    key, slices, size, ax, show
        As in `imputed_genes`.

    Returns
    -------
    The axes, unless the figure is shown.
    """
    mapped, (labels, known) = Mapped.of(cells, tissue, key), known_labels(cells, label_key)
    names = _few(known if groups is None else [str(group) for group in as_keys(groups)])
    if unknown := [name for name in names if name not in known]:
        raise KeyError(f"obs[{label_key!r}] lacks {listed(unknown)}; it has {listed(known)}.")
    shares, xy, is_matched = (
        spot_proportions(cells, tissue, label_key, deconvolve=False, key=key),
        _layout(mapped, slices),
        mapped.is_matched(cells),
    )
    width = min(len(names), _COLUMNS)
    axes = _panels(ax, (-(-len(names) // width), width) if ax is None else (1, len(names)), xy)
    for panel, name in zip(axes.flat, names, strict=False):
        present, values = is_matched[labels == known.index(name)], shares[name].to_numpy()
        caption = f"{len(present):,} cells" + ("" if present.all() else f", {1 - present.mean():.0%} absent")
        # A scale of its own would make an absent type look as strong as any.
        _draw(panel, xy, values, size, caption, "share of spot", (0, np.nanmax(np.append(values, 0.25))))
        panel.set_title(shortened(name), **LITERAL)
    for panel in axes.flat[len(names) :]:
        panel.set_axis_off()
    return finish(axes, show)


def _few(names: list[str]) -> list[str]:
    if not 0 < len(names) <= _MOST_PANELS:
        raise ValueError(f"This plot draws 1 to {_MOST_PANELS} genes or groups, not {len(names)}. Name those to draw.")
    return names


def _layout(mapped: Mapped, slices: Any) -> Array:
    """The first two coordinates, with the sections side by side and NaN for those left out."""
    params = mapped.record["params"]
    points = read_coordinates(mapped.tissue, params["spatial_key"])[:, :2]
    if slices is not None and "slice_key" not in params:
        raise ValueError("slices names sections, but the mapping had no slice_key.")
    rows = mapped.sections()
    names = (
        sorted(rows) if slices is None else [batch_name(name, list(rows), "The section") for name in as_keys(slices)]
    )
    span = 1.1 * np.max([np.ptp(points[rows[name]], axis=0) for name in names], axis=0)
    xy, width = np.full(points.shape, np.nan), np.ceil(np.sqrt(len(names)))
    for place, name in enumerate(names):
        own = points[rows[name]]
        xy[rows[name]] = own - own.min(0) + span * divmod(place, width)[::-1]
    return xy


def _panels(ax: Any, shape: tuple[int, int], xy: Array) -> Array:
    wide, high = np.nanmax(xy, 0)
    return panels(ax, shape, (_WIDTH, 0.7 + 0.75 * _WIDTH * float(np.clip(high / (wide or 1), 0.35, 1.6))))


def _draw(
    ax: Any, xy: Array, values: Array, size: float | None, caption: str, title: str = "", limits: Any = None
) -> None:
    """With the first coordinate to the right and the second downward, as in an image."""
    shown = np.isfinite(xy[:, 0])
    colors = Scale(title, values, tuple(np.quantile(values[shown], [0.01, 0.99])) if limits is None else limits)
    colors.explain(ax, scatter(ax, xy, visible(xy, np.argsort(values, kind="stable")), colors, size, caption))
    ax.set_aspect("equal", "datalim")
    ax.yaxis.set_inverted(True)
