"""Lines between matched cells."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from ..metrics._sampling import MAX_CELLS, sample_size
from ..metrics._stored import Stored
from ..ot._checks import require_count
from ..ot._types import Array, Seed
from . import _colors
from ._figure import finish, panels, widen_for_keys
from ._layout import FIRST_TWO, Basis, Components, layout
from ._scatter import scatter, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLAIN, _WRONG = (0.0, 0.0, 0.0, 0.55), (0.85, 0.0, 0.1, 0.9)


def matches(
    adata: AnnData,
    key: str = "transport",
    *,
    source: Any = None,
    target: Any = None,
    label_key: str | None = None,
    n_matches: int = 200,
    split: bool = False,
    basis: Basis = "umap",
    components: Components = FIRST_TWO,
    max_cells: int | None = MAX_CELLS,
    size: float | None = None,
    rng: Seed = 0,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw a sample of the matches as lines between the cells, where they lay before the integration.

    Parameters
    ----------
    adata
        The AnnData with the stored result.
    source, target
        Draw only the matches of one batch, or only two batches and the matches between them.
    label_key
        A column of types. A match between two different ones is red.
    n_matches
        How many lines. A match's chance to be drawn follows its mass.
    split
        Draw the integrated layout instead, once for each batch, side by side. This also happens when the
        batches had no shared space.
    key, basis, components, max_cells, size, rng, ax, show
        As in `integration`.

    Returns
    -------
    The axes, unless the figure is shown.
    """
    from matplotlib.collections import LineCollection
    from matplotlib.lines import Line2D

    require_count(n_matches, "n_matches")
    stored, generator = Stored.of(adata, key), np.random.default_rng(rng)
    types = None if label_key is None else stored.groups(label_key).codes
    sides = stored.members(source, "The source"), stored.members(target, "The target")
    seed, order = int(generator.integers(2**31)), generator.permutation(len(stored.cells))
    pairs, total = _sample(stored, *sides, n_matches, generator)
    drawn = sides[0] | sides[1]
    # A UMAP of a sample must hold both ends of every line.
    ends = np.isin(order, pairs)
    count = max(sample_size(len(order), max_cells), int(ends.sum()))
    split, first = split or not stored.has_start, np.concatenate([order[ends], order[~ends]])
    place = layout(stored, after=split, basis=basis, components=components, order=first, max_cells=count, seed=seed)
    xy, (n_rows, n_columns) = _tiled(place.xy, stored.batches.codes, drawn) if split else (place.xy, (1, 1))
    axes = panels(ax, (1, 1), (5.5 * (n_columns / n_rows) ** 0.7, 5.2))
    panel, colors = axes[0, 0], _colors.of_batches(stored)
    caption = f"{place.name}, {'after, with the batches side by side' if split else 'before'}"
    cells = visible(xy, order[drawn[order]])
    dots = scatter(panel, xy, cells, colors, size, caption)
    dots.set_alpha(float(np.clip(3000 / len(cells), 0.2, 0.6)))  # faded, or the lines would be lost among them
    tips = np.unique(pairs)
    panel.scatter(*xy[tips].T, 12, edgecolors="black", linewidths=0.3, zorder=3, **colors.style(tips))
    wrong, keys = np.zeros(len(pairs), bool), {"match": _PLAIN}
    if types is not None:
        wrong = (types[pairs[:, 0]] != types[pairs[:, 1]]) & (types[pairs] >= 0).all(1)
        keys[f"match across {label_key}"] = _WRONG
    on_top = np.argsort(wrong, kind="stable")
    shades = np.where(wrong[on_top, None], _WRONG, _PLAIN)
    panel.add_collection(LineCollection(list(xy[pairs[on_top]]), colors=shades, linewidths=0.6, zorder=2))
    panel.set_title(f"{len(pairs):,} of {total:,} matches")
    lines = {name: Line2D([], [], color=shade, linewidth=1) for name, shade in keys.items()}
    colors.only(drawn).explain(panel, dots, lines)
    if ax is None:
        widen_for_keys(axes)
    return finish(panel, show)


def _sample(stored: Stored, one: Array, other: Array, count: int, rng: np.random.Generator) -> tuple[Array, int]:
    """Pairs of matched cells with an end in each mask, and how many there are to choose from."""
    graph = stored.graph()
    graph = sparse.triu(graph + graph.T, 1, "coo")  # either cell may list the other
    rows, columns = graph.row, graph.col
    edges = np.flatnonzero(((one[rows] & other[columns]) | (other[rows] & one[columns])) & (graph.data > 0))
    if not (total := len(edges)):
        raise ValueError(f"The result {stored.slots.name!r} has no matches between these batches.")
    if total > count:
        edges = edges[np.argpartition(rng.exponential(size=total) / graph.data[edges], count)[:count]]
    return np.column_stack([rows[edges], columns[edges]]), total


def _tiled(xy: Array, batches: Array, drawn: Array) -> tuple[Array, tuple[int, int]]:
    """Each batch that is drawn moved to its own tile, and the shape of the grid."""
    present = np.unique(batches[drawn])
    width = int(np.ceil(np.sqrt(len(present))))
    row, column = np.divmod(np.searchsorted(present, batches), width)
    span = np.nanmax(xy, 0) - np.nanmin(xy, 0)
    return xy + 1.3 * np.where(span > 0, span, 1) * np.column_stack([column, -row]), (-(-len(present) // width), width)
