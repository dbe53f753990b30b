"""A trajectory: its cells on an embedding, and its genes over time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData

from .. import tl
from .._anndata.cells import as_keys, lookup
from .._anndata.course import TEMPORAL, Course, labels_of
from .._anndata.plans import known_as
from .._anndata.space import dense_checked
from ..ot._types import Array
from ..tl._trajectories import trajectory_weights
from ._colors import Scale, label_colors
from ._figure import LITERAL, finish, legend, panels, shortened, widen_for_keys
from ._layout import plane
from ._scatter import scatter, visible

_COLUMNS, _MOST_PANELS = 4, 48


def trajectory(
    adata: AnnData,
    group: Any,
    label_key: str | None = None,
    *,
    time: Any = None,
    basis: str = "umap",
    condition: Any = None,
    key: str = TEMPORAL,
    size: float | None = None,
    ax: Any = None,
    show: bool | None = None,
) -> Array | None:
    """Draw some cells, their ancestors and their descendants on an embedding, with a panel for each time.

    The cells of other times are pale grey.

    Parameters
    ----------
    adata, group, label_key, time, condition, key
        As in `cellferry.tl.ancestors`.
    basis
        A key of obsm, with or without its `X_`.
    size, ax, show
        As in `integration`. `ax` needs one Axes for each time.

    Returns
    -------
    The axes, unless the figure is shown.
    """
    from matplotlib.colors import LinearSegmentedColormap

    cmap = LinearSegmentedColormap.from_list("weight", ["0.65", "darkorange", "darkred"]).with_extremes(bad="0.9")
    course, name = Course.of(adata, key, condition), f"X_{basis}" if f"X_{basis}" in adata.obsm else basis
    xy = plane(dense_checked(lookup(adata.obsm, name, "obsm"), f"obsm[{name!r}]"))
    start, chosen = course.select(group, label_key, time)
    weights, codes = trajectory_weights(course, start, chosen), course.codes
    times = np.unique(codes[np.isfinite(weights)])
    axes = _grid(ax, len(times), (2.6, 2.7))
    for panel, place in zip(axes, times, strict=True):
        rows = np.flatnonzero((codes == place) & np.isfinite(weights))
        values = np.full(len(xy), np.nan)
        values[rows] = weights[rows] / weights[rows].max()
        colors = Scale("weight, over the largest at its time", values, (0, 1))
        order = np.argsort(np.nan_to_num(values, nan=-1), kind="stable")
        dots = scatter(panel, xy, visible(xy, order), colors, size, name.removeprefix("X_"))
        dots.set_cmap(cmap)
        role = "the cells" if place == start else "ancestors" if place < start else "descendants"
        panel.set_title(f"{role} at {shortened(course.times.names[place])}", fontsize=10, **LITERAL)
    last = axes[min(len(axes), _COLUMNS) - 1 if ax is None else -1]
    colors.explain(last, dots)
    if ax is None:
        widen_for_keys(np.array([[last]]))
    return finish(axes, show)


def gene_trends(
    adata: AnnData,
    group: Any,
    label_key: str | None = None,
    *,
    genes: str | Sequence[str],
    time: Any = None,
    layer: str | None = None,
    condition: Any = None,
    key: str = TEMPORAL,
    ax: Any = None,
    show: bool | None = None,
) -> Array | None:
    """Draw `cellferry.tl.gene_trends`, whose parameters these are, with a panel for each gene.

    Several labels get a line each. A band is two standard errors of the weighted mean. `ax` and `show` are as in
    `integration`.
    """
    from matplotlib.lines import Line2D

    course, genes = Course.of(adata, key, condition), list(dict.fromkeys(as_keys(genes)))
    options: dict[str, Any] = {"genes": genes, "time": time, "layer": layer, "condition": condition, "key": key}
    groups = [group] if label_key is None else as_keys(group)
    trends = [tl.gene_trends(adata, own, label_key, **options) for own in groups]
    names, colors = [], ["C0"]
    if label_key is not None:
        known = list(labels_of(adata, label_key).categories)
        names = [known_as(label, known) for label in groups]
        colors = list(label_colors(adata, label_key).palette[[known.index(name) for name in names]])
    axes, times = _grid(ax, len(genes), (2.8, 2.4)), course.times
    for panel, gene in zip(axes, genes, strict=True):
        for trend, color in zip(trends, colors, strict=True):
            own = trend[trend["gene"] == gene]
            x = own["time"] if times.are_numbers else times.values[own["time"].cat.codes]
            margin = 2 * own["std"] / np.sqrt(own["n_cells"])
            panel.fill_between(x, own["mean"] - margin, own["mean"] + margin, color=color, alpha=0.2, linewidth=0)
            panel.plot(x, own["mean"], "o-", color=color, markersize=3)
        if not times.are_numbers:
            panel.set_xticks(times.values, map(shortened, times.names), **LITERAL)
        panel.set_title(shortened(gene), fontsize=10, **LITERAL)
        panel.set_xlabel(course.params["time_key"], fontsize=9, **LITERAL)
        panel.tick_params(labelsize=8)
    axes[0].set_ylabel("mean expression", fontsize=9)
    last = axes[min(len(axes), _COLUMNS) - 1 if ax is None else -1]
    if label_key is not None:
        legend(last, label_key, names, [Line2D([], [], color=color) for color in colors])
    if ax is None:
        widen_for_keys(np.array([[last]]))
    return finish(axes, show)


def _grid(ax: Any, count: int, size: tuple[float, float]) -> Array:
    """`count` panels: the user's, or new ones in rows."""
    if ax is not None:
        return panels(ax, (1, count), size)[0]
    if count > _MOST_PANELS:
        raise ValueError(f"That would be {count} panels, and at most {_MOST_PANELS} fit a figure.")
    axes = panels(None, (-(-count // _COLUMNS), min(count, _COLUMNS)), size).ravel()
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]
