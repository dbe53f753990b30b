"""Figures, text and legends, by scanpy's conventions."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from ..ot._types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A label such as "$x^$" is a name, not a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST_NAME = 48
_LEGEND_ROWS = 18


def shortened(name: str) -> str:
    """Cut from the middle, since long names often differ only at the end."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def panels(ax: Any, shape: tuple[int, int], size: tuple[float, float]) -> Array:
    """The user's axes in this shape, or a new figure whose panels are `size` inches."""
    from matplotlib import pyplot as plt

    if ax is None:
        figsize = size[0] * shape[1], size[1] * shape[0]
        return plt.subplots(*shape, figsize=figsize, layout="constrained", squeeze=False)[1]
    axes = np.asarray(ax, object)
    if axes.size != shape[0] * shape[1] or not all(isinstance(one, plt.Axes) for one in axes.flat):
        raise ValueError(f"ax must be {shape[0]} × {shape[1]} matplotlib Axes for this plot, but got {ax!r}.")
    return axes.reshape(shape)


def widen_for_keys(axes: Array) -> None:
    """Grow a new figure by what stands to the right of its panels, so that they keep their size."""
    figure = axes.flat[0].figure
    extra = max(ax.get_tightbbox().x1 - ax.bbox.x1 for ax in axes[:, -1])
    figure.set_figwidth(figure.get_figwidth() + extra / figure.dpi)


def legend(ax: Axes, title: str, names: list[str], handles: list[Any]) -> None:
    """A legend to the right of the axes, in as many columns as keep it no taller than they are."""
    box = ax.legend(
        handles,
        ["name"] * len(names),  # matplotlib drops a name that begins with "_"
        title=title,
        loc="center left",
        bbox_to_anchor=(1.01, 0.5),
        ncols=-(-len(names) // _LEGEND_ROWS),
        frameon=False,
        alignment="left",
        fontsize=9 if len(names) <= 12 else 7.5,
        title_fontsize=10,
        labelspacing=0.35,
        handlelength=1.2,
        handletextpad=0.4,
        columnspacing=0.8,
    )
    box.get_title().set(**LITERAL)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=shortened(name), **LITERAL)


def finish[T](axes: T, show: bool | None) -> T | None:
    """Show the figure, or else return its axes."""
    from matplotlib import pyplot as plt

    if show is None:  # scanpy is slow to import, and until someone has, its setting is the default
        show = "scanpy" not in sys.modules or sys.modules["scanpy"].settings.autoshow
    if not show:
        return axes
    plt.show()
    return None
