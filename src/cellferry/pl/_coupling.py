"""A coupling summed by groups, as a heatmap."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike

from ..metrics._coupling_table import GroupMasses, Normalize
from ..ot import Coupling
from ._figure import LITERAL, finish, panels, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NUMBERED, _MOST_TICKS = 16, 70


def coupling(
    data: AnnData | Coupling,
    label_key: str | None = None,
    *,
    target_label_key: str | None = None,
    labels: ArrayLike | None = None,
    target_labels: ArrayLike | None = None,
    key: str = "transport",
    source: Any = None,
    target: Any = None,
    normalize: Normalize = "rows",
    cmap: Any = "Blues",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw where the mass of each group of source cells (a row) goes among the groups of target cells.

    A group that is hardly matched still sums to 1, so the right side gives each row's mass per cell,
    over the mean of all source cells.

    Parameters
    ----------
    data, label_key, target_label_key, labels, target_labels, key, source, target, normalize
        As in `cellferry.metrics.coupling_table`, which returns the numbers.
    cmap
        A matplotlib colour map.
    ax, show
        As in `integration`.

    Returns
    -------
    The axes, unless the figure is shown.
    """
    masses = GroupMasses.of(data, (label_key, target_label_key), (labels, target_labels), key, source, target)
    table = masses.normalized(normalize)
    values, numbered = table.to_numpy(), max(table.shape) <= _MOST_NUMBERED
    square, font = (0.42, 9) if numbered else (0.14, 7.5)
    height, width = (max(square * min(n, _MOST_TICKS), 2.8) for n in table.shape)
    panel = panels(ax, (1, 1), (width, height))[0, 0]
    image = panel.imshow(values, cmap, aspect="auto", interpolation="nearest", vmin=0, vmax=values.max() or 1)
    panel.grid(False)
    rows, columns = (np.arange(0, n, -(-n // _MOST_TICKS)) for n in table.shape)
    text = {"fontsize": font, **LITERAL}
    panel.set_yticks(rows, map(shortened, table.index[rows]), **text)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if numbered else {"rotation": 90}
    panel.set_xticks(columns, map(shortened, table.columns[columns]), **slant, **text)
    panel.set_ylabel(table.index.name, fontsize=10, **LITERAL)
    panel.set_xlabel(table.columns.name, fontsize=10, **LITERAL)
    sent = masses.table.to_numpy().sum(1)
    per_cell = sent / masses.sizes * masses.sizes.sum() / (sent.sum() or 1)
    right = panel.secondary_yaxis("right")
    right.set_yticks(rows, [f"{share:.2f}" for share in per_cell[rows]], color="0.35", **text)
    right.set_ylabel("mass per cell (the mean is 1)", color="0.35", fontsize=9)
    right.tick_params(length=0)
    bar = panel.figure.colorbar(image, ax=panel, aspect=7 * height, pad=0.04)
    bar.set_label(table.attrs["values"], fontsize=9)
    bar.ax.tick_params(labelsize=9)
    if numbered:
        _write_values(panel, image, shares=normalize is not None)
    if ax is None:
        outer = panel.get_tightbbox()
        margins = np.array([outer.width - panel.bbox.width, outer.height - panel.bbox.height]) / panel.figure.dpi
        panel.figure.set_size_inches(margins + np.array([width + 1.1, height + 0.1]))
    return finish(panel, show)


def _write_values(ax: Axes, image: Any, *, shares: bool) -> None:
    """Those that are not next to nothing, in black or white, whichever shows."""
    values = np.asarray(image.get_array())
    light = image.to_rgba(values)[..., :3] @ [0.299, 0.587, 0.114] > 0.5
    spec, whole = (".2f", 1) if shares else (".2g", values.max())
    for row, column in np.argwhere(values > 0.005 * whole):
        color = "black" if light[row, column] else "white"
        ax.text(column, row, format(values[row, column], spec), color=color, ha="center", va="center", fontsize=8)
