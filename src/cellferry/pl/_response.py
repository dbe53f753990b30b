"""Control, predicted and observed cells, on an embedding and gene by gene."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from anndata import AnnData

from .._anndata.cells import Keys, as_keys, listed
from .._anndata.conditions import among
from .._anndata.groups import Groups
from .._anndata.results import Slots
from ..metrics._sampling import MAX_CELLS, sample_size
from ..metrics._stored import Stored
from ..ot._checks import require_choice, require_count
from ..ot._types import Array, Seed
from ..pipelines import ResponsePrediction
from ..pipelines._response_model import Prediction
from ..steps._representation import dense
from . import _colors
from ._figure import LITERAL, finish, legend, panels, shortened, widen_for_keys
from ._layout import layout_of
from ._scatter import scatter, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STAGES = {"control": "#8c8c8c", "predicted": "#d55e00", "observed": "#0072b2"}
_BACKDROP = "#e6e6e6"
_GENES_PER_ROW = 3


def response(
    adata: AnnData,
    key: str = ResponsePrediction.default_key,
    *,
    color: Keys = None,
    basis: str = "pca",
    max_cells: int | None = MAX_CELLS,
    size: float | None = None,
    rng: Seed = 0,
    ax: Any = None,
    show: bool | None = None,
) -> Array | None:
    """Draw the control cells, their prediction and the observed treated cells, side by side in one embedding.

    Parameters
    ----------
    adata
        What `predict_response` wrote to. If it has no cells of the treatment, the third column is left out.
    key
        The result.
    color
        Columns of `obs`, one a row, such as the types, "response_size" or "response_novel".
    basis
        "pca", or "umap". A UMAP is laid out from all three sets together, and can hide a small miss.
    max_cells
        Draw a sample of this many cells.
    size, rng, ax, show
        As in `integration`.

    Returns
    -------
    The axes, as rows × columns, unless the figure is shown.
    """
    require_choice(basis, ("pca", "umap"), "basis")
    stored, generator = Prediction.of(adata, key), np.random.default_rng(rng)
    order = generator.permutation(adata.n_obs)
    stages = {name: rows[: sample_size(len(rows), max_cells)] for name, rows in _stages(stored, order).items()}
    colors = [_colors.of_column(Stored(stored.cells, Slots.of(key), []), name) for name in as_keys(color)]
    shape = len(colors) or 1, len(stages)
    given = None if ax is None else panels(ax, shape, (3.2, 3.2))
    points = np.concatenate(
        [(stored.end if name == "predicted" else stored.start)[rows] for name, rows in stages.items()]
    )
    everything, caption = layout_of(points, basis, generator)
    places = np.split(everything, np.cumsum([len(rows) for rows in stages.values()])[:-1])
    axes, backdrop = panels(given, shape, (3.2, 3.2)), visible(everything, np.arange(len(points)))
    for (name, rows), place, column in zip(stages.items(), places, axes.T, strict=True):
        column[0].set_title(name)
        xy = np.full((adata.n_obs, 2), np.nan)
        xy[rows] = place
        for panel, style in zip(column, colors or [_plain(_STAGES[name], adata.n_obs)], strict=True):
            # The same backdrop gives every panel the same limits.
            area = scatter(panel, everything, backdrop, _plain(_BACKDROP, len(points)), size, "").get_sizes()[0]
            dots = scatter(panel, xy, visible(xy, rows), style, area, caption if panel is column[-1] else "")
            if colors and name == list(stages)[-1]:
                style.explain(panel, dots)
    if ax is None:
        widen_for_keys(axes)
    return finish(axes, show)


def response_genes(
    adata: AnnData,
    genes: Keys = None,
    *,
    key: str = ResponsePrediction.default_key,
    label_key: str | None = None,
    n_genes: int = 6,
    max_cells: int | None = MAX_CELLS,
    rng: Seed = 0,
    ax: Any = None,
    show: bool | None = None,
) -> Array | None:
    """Draw each gene's control, predicted and observed values as violins, with a dot at the mean.

    Parameters
    ----------
    adata
        What `predict_response` wrote to. It needs no layer of predicted genes.
    genes
        Their names. By default, the `n_genes` with the largest predicted change.
    key
        The result.
    label_key
        A column of types, each of which gets its own violins.
    max_cells
        Draw a sample of this many cells of each condition.
    rng, ax, show
        As in `integration`.

    Returns
    -------
    The axes, one for each gene, unless the figure is shown.
    """
    from matplotlib.patches import Patch

    stored, generator = Prediction.of(adata, key), np.random.default_rng(rng)
    known, order = stored.model.require_genes(), generator.permutation(adata.n_obs)
    stages = {name: rows[: sample_size(len(rows), max_cells)] for name, rows in _stages(stored, order).items()}
    start, end = stored.start[stages["control"]], stored.end[stages["control"]]
    if genes is None:
        require_count(n_genes, "n_genes")
        changes = known.decoder.mean_changes(start, end, np.zeros(len(start), int), 1)[0]
        columns = np.argsort(-np.abs(changes), kind="stable")[:n_genes]
    else:
        columns = known.names.get_indexer_for(as_keys(genes))
        if not len(columns) or columns.min() < 0:
            unknown = [gene for gene in as_keys(genes) if gene not in known.names]
            raise KeyError(f"genes must name genes of the training cells, which lack {listed(unknown)}.")
    expression = known.expression(stored.cells, stored.model.details["params"].get("layer")).select(columns)
    measured = np.concatenate([dense(block) for _, block in expression.read()])
    values = {name: measured[rows] for name, rows in stages.items()}
    values["predicted"] = known.predicted(values["control"], start, end, columns)
    groups = Groups(np.zeros(adata.n_obs, int), [""])
    if label_key is not None:
        groups = Stored(stored.cells, stored.slots, []).groups(label_key).shown()
    width = 1 if len(groups.names) > 2 else min(_GENES_PER_ROW, len(columns))
    shape = (-(-len(columns) // width), width) if ax is None else (len(columns), 1)
    grid = panels(ax, shape, (1.6 + 0.75 * len(groups.names), 1.9))
    axes = grid.ravel()[: len(columns)]
    for place, panel in enumerate(axes):
        _violins(panel, {name: (values[name][:, place], groups.codes[rows]) for name, rows in stages.items()})
        panel.set_ylabel(shortened(str(known.names[columns[place]])), **LITERAL)
        names = [shortened(name) if place >= len(axes) - width or ax is not None else "" for name in groups.names]
        panel.set_xticks(range(len(names)), names, rotation=30, ha="right", rotation_mode="anchor", **LITERAL)
        panel.set_xlim(-0.5, len(names) - 0.5)
        panel.tick_params(bottom=label_key is not None)
    legend(grid[0, -1], "", list(stages), [Patch(color=_STAGES[name]) for name in stages])
    if ax is None:
        widen_for_keys(grid)
    for spare in grid.ravel()[len(columns) :]:
        spare.remove()
    return finish(axes, show)


def _stages(stored: Prediction, order: Array) -> dict[str, Array]:
    """The rows of each set of cells that there is, in this order."""
    observed = among(stored.model.conditions(stored.cells), [stored.model.details["treatment"]]) & ~stored.moved
    masks = zip(_STAGES, (stored.moved, stored.moved, observed), strict=True)
    return {name: order[mask[order]] for name, mask in masks if mask.any()}


def _plain(color: str, n: int) -> _colors.Categories:
    return _colors.Categories("", Groups(np.zeros(n, int), [""]), _colors.palette_for([color], 1))


def _violins(ax: Axes, stages: dict[str, tuple[Array, Array]]) -> None:
    """For each stage, one gene's values and each cell's group."""
    step = 0.84 / len(stages)
    for place, (name, (values, codes)) in enumerate(stages.items()):
        for code in np.unique(codes):
            own, position = values[codes == code].astype(float), code + (place - (len(stages) - 1) / 2) * step
            if np.ptp(own):
                parts: Any = ax.violinplot(own, [position], widths=step * 0.95, showextrema=False)
                parts["bodies"][0].set(facecolor=_STAGES[name], alpha=0.85, linewidth=0)
            ax.plot(position, own.mean(), "o", markersize=3.5, color="white", markeredgecolor="black")
    ax.spines[["top", "right"]].set_visible(False)
