"""Draws cells as dots, however many they are."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..ot._types import Array
from ._colors import Categories, Scale
from ._figure import LITERAL

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection

_GRID = 300
_THIN_ABOVE = 50_000


def visible(xy: Array, order: Array) -> Array:
    """The cells to draw, in `order`.

    Of very many, it is one for each square of a grid as fine as the dots: those under it would not show, and
    unlike a sample, this keeps every small island.
    """
    rows = order[np.isfinite(xy[:, 0])[order]]
    if len(rows) <= _THIN_ABOVE:
        return rows
    x, y = (((v - v.min()) / (np.ptp(v) or 1) * (_GRID - 1)).astype(int) for v in (xy[rows, 0], xy[rows, 1]))
    top = np.full(_GRID**2, -1)
    np.maximum.at(top, x * _GRID + y, np.arange(len(rows)))
    return rows[np.sort(top[top >= 0])]


def scatter(
    ax: Axes, xy: Array, rows: Array, colors: Categories | Scale, size: float | None, caption: str
) -> PathCollection:
    """Dots on axes without ticks."""
    if size is None:
        size = float(np.clip(15_000 / np.count_nonzero(np.isfinite(xy[:, 0])), 2, 30))
    elif not isinstance(size, int | float | np.number) or not 0 < size < np.inf:
        raise ValueError(f"size must be a positive number, not {size!r}.")
    dots = ax.scatter(xy[rows, 0], xy[rows, 1], size, linewidths=0, rasterized=True, **colors.style(rows))
    ax.set(xticks=[], yticks=[])
    ax.set_xlabel(caption, fontsize=9, **LITERAL)
    return dots
