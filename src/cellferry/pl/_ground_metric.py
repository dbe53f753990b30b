"""A learned ground metric: its space, its genes and its training."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._anndata.cells import Cells, Data, Keys, as_keys
from .._anndata.groups import Groups
from .._anndata.results import Slots
from .._anndata.space import Representation
from ..metrics._stored import Stored
from ..ot._checks import require_count
from ..ot._types import Array
from ..pipelines import GroundMetric
from ..tl import rank_metric_genes
from ._colors import Categories, of_column, of_labels, palette_for
from ._figure import LITERAL, finish, panels, shortened, widen_for_keys
from ._scatter import scatter, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def ground_metric(
    adata: Data,
    *,
    color: Keys = None,
    key: str = GroundMetric.default_key,
    size: float | None = None,
    ax: Axes | Array | None = None,
    show: bool | None = None,
) -> Array | None:
    """Draw the cells on the two strongest axes of a learned metric. With one axis, they are spread out at random.

    Parameters
    ----------
    adata
        What `learn_ground_metric` or `apply_ground_metric` wrote to.
    color
        Columns of obs, a panel each; by default the labels that were learned from.
    key
        The `key_added` of that call.
    size, ax, show
        As in `integration`.

    Returns
    -------
    The axes, unless the figure is shown.
    """
    keys = as_keys(color) or [GroundMetric.load(adata, key).record["params"]["label_key"]]
    stored, rng = Stored(Cells.of(adata), Slots.of(key), []), np.random.default_rng(0)
    points = Representation(stored.slots.points).fit(stored.cells, np.empty(0))[1]
    flat = not points[:, 1:2].any()
    xy = np.column_stack([points[:, 0], rng.random(len(points))]) if flat else points[:, :2]
    rows, colorings = visible(xy, rng.permutation(len(xy))), [of_column(stored, name) for name in keys]
    axes = panels(ax, (1, len(keys)), (4.2, 4))
    for panel, colors in zip(axes[0], colorings, strict=True):
        colors.explain(panel, scatter(panel, xy, rows, colors, size, "learned axis 1"))
        panel.set_ylabel("" if flat else "learned axis 2", fontsize=9)
    if ax is None:
        for column in range(len(keys)):
            widen_for_keys(axes[:, [column]])
    return finish(axes[0], show)


def metric_genes(
    adata: Data,
    *,
    n_genes: int = 20,
    key: str = GroundMetric.default_key,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw the `n_genes` heaviest genes of `cellferry.tl.rank_metric_genes`, coloured by the class they point to.

    The other parameters and the result are as in `ground_metric`.
    """
    require_count(n_genes, "n_genes")
    table, stored = rank_metric_genes(adata, key=key).head(n_genes), Stored(Cells.of(adata), Slots.of(key), [])
    label_key, classes = (
        GroundMetric.load(adata, key).record["params"]["label_key"],
        list(table["toward"].cat.categories),
    )
    palette = palette_for(None, len(classes))
    if label_key in stored.cells.parts[0].obs:  # the same colours as in the other plots
        known = of_labels(stored, label_key)
        for code, name in enumerate(classes):
            palette[code] = known.palette[known.groups.names.index(name) if name in known.groups.names else -1]
    colors = Categories("toward", Groups(table["toward"].cat.codes.to_numpy(int), classes), palette)
    panel, places = panels(ax, (1, 1), (4, 0.9 + 0.2 * max(len(table), 6)))[0, 0], np.arange(len(table))
    panel.barh(places, table["share"], color=colors.style(places)["c"])
    panel.set_yticks(places, [shortened(str(name)) for name in table.index], fontsize=9, **LITERAL)
    panel.set(ylim=(len(table) - 0.4, -0.6), xlabel="share of the metric")
    panel.grid(False)
    colors.explain(panel, panel.patches[0])
    if ax is None:
        widen_for_keys(np.array([[panel]]))
    return finish(panel, show)


def training_curve(
    adata: Data, *, key: str = GroundMetric.default_key, ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Draw the loss on the training samples after each step, without and with the penalty.

    The parameters and the result are as in `ground_metric`.
    """
    record, panel = GroundMetric.load(adata, key).record, panels(ax, (1, 1), (4.5, 3.2))[0, 0]
    panel.plot(record["loss"], marker=".", label="triplet loss")
    panel.plot(record["loss"] + record["penalty"], linestyle="--", label="with the penalty")
    panel.set(xlabel="step", ylabel="loss on the training samples")
    panel.locator_params("x", integer=True)
    panel.legend(frameon=False)
    return finish(panel, show)
