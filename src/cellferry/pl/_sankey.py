"""Transitions between labels: all times as a Sankey diagram, or two as a heatmap."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.course import TEMPORAL, Course, labels_of
from .._anndata.transitions import Normalize, Transitions
from ..ot import SparseCoupling
from ..ot._types import Array
from ..steps._tables import shares
from ._colors import label_colors
from ._coupling import coupling
from ._figure import LITERAL, finish, panels, shortened, widen_for_keys

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAR, _ALL_GAPS = 0.07, 0.12


def sankey(
    adata: AnnData,
    label_key: str,
    *,
    times: Any = None,
    min_share: float = 0.02,
    condition: Any = None,
    key: str = TEMPORAL,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw the labels' shares of the cells at each time, and the flows between them.

    A ribbon's left end is a share of its source's descendants, and its right end a share of its target's ancestors.
    So it widens where a lineage grows.

    Parameters
    ----------
    adata, label_key, condition, key
        As in `cellferry.tl.transition_table`.
    times
        The times to show; by default all.
    min_share
        Leave out a ribbon that is less than this share at both of its ends.
    ax, show
        As in `integration`.

    Returns
    -------
    The axes, unless the figure is shown.
    """
    from matplotlib.collections import PolyCollection

    course, labels = Course.of(adata, key, condition), labels_of(adata, label_key)
    codes, count = course.codes, len(labels.categories)
    shown = np.unique(codes[codes >= 0] if times is None else [course.times.index(time) for time in times]).tolist()
    if len(shown) < 2:
        raise ValueError(f"A Sankey diagram needs at least two times, not {times!r}.")
    colors = label_colors(adata, label_key).only(np.isin(codes, shown))
    heights = [shares(np.bincount(labels.codes[codes == time], minlength=count), 0) for time in shown]
    tops = [_stacked(own) for own in heights]
    ribbons, fills = [], []
    for place, span in enumerate(pairwise(shown)):
        table = Transitions.of(course, span, label_key, None).totals()
        masses = table.reindex(index=labels.categories, columns=labels.categories, fill_value=0).to_numpy()
        forward, backward = shares(masses, 1), shares(masses, 0)
        left, right = forward * heights[place][:, None], backward * heights[place + 1]
        starts, ends = tops[place][:, None] + left.cumsum(1) - left, tops[place + 1] + right.cumsum(0) - right
        for i, j in np.argwhere((np.maximum(forward, backward) >= min_share) & (masses > 0)):
            ribbons.append(_ribbon(place, (starts[i, j], ends[i, j]), (left[i, j], right[i, j])))
            fills.append(colors.palette[i])
    axes = panels(ax, (1, 1), (max(1.2 * len(shown), 4.5), 4.2))
    panel = axes[0, 0]
    drawn = panel.add_collection(PolyCollection(ribbons, facecolors=fills, alpha=0.45, linewidths=0))
    for place, (top, own) in enumerate(zip(tops, heights, strict=True)):
        panel.bar(place, own[own > 0], 2 * _BAR, top[own > 0], color=colors.palette[:count][own > 0], linewidth=0)
    panel.set_xticks(range(len(shown)), [shortened(course.times.names[time]) for time in shown], **LITERAL)
    panel.set_xlabel(course.params["time_key"], **LITERAL)
    panel.set(yticks=[], xlim=(-2 * _BAR, len(shown) - 1 + 2 * _BAR), ylim=(1.01 + _ALL_GAPS, -0.01), frame_on=False)
    panel.tick_params(length=0)
    panel.grid(False)
    colors.explain(panel, drawn)
    if ax is None:
        widen_for_keys(axes)
    return finish(panel, show)


def _stacked(heights: Array) -> Array:
    """The top of each bar, with gaps between those that are there."""
    gaps = int(np.count_nonzero(heights)) - 1
    padded = heights + (heights > 0) * _ALL_GAPS / max(gaps, 1)
    return padded.cumsum() - padded + (0 if gaps else _ALL_GAPS / 2)


def _ribbon(place: int, tops: tuple[float, float], widths: tuple[float, float]) -> Array:
    along = np.linspace(0, 1, 30)
    x, eased = place + _BAR + along * (1 - 2 * _BAR), along**2 * (3 - 2 * along)
    top, width = (ends[0] + eased * (ends[1] - ends[0]) for ends in (tops, widths))
    return np.column_stack([np.append(x, x[::-1]), np.append(top, (top + width)[::-1])])


def transitions(
    adata: AnnData,
    label_key: str,
    source: Any = None,
    target: Any = None,
    *,
    target_label_key: str | None = None,
    normalize: Normalize = "rows",
    condition: Any = None,
    key: str = TEMPORAL,
    cmap: Any = "Blues",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw `cellferry.tl.transition_table`, whose parameters these are, as a heatmap.

    The right side gives each row's descendants per cell, over the mean. `cmap`, `ax` and `show` are as in `coupling`.
    """
    course = Course.of(adata, key, condition)
    found = Transitions.of(course, course.span(source, target), label_key, target_label_key)
    sources, targets = found.labels
    rows = pd.Series(sources[found.rows], name=found.titles[0])
    columns = pd.Series(pd.Categorical(targets.categories, targets.categories), name=found.titles[1])
    return coupling(
        SparseCoupling(found.masses),
        labels=rows,
        target_labels=columns,
        normalize=normalize,
        cmap=cmap,
        ax=ax,
        show=show,
    )
