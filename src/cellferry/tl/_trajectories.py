"""Where cells come from and where they go."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.course import TEMPORAL, Course, labels_of
from .._log import warn
from ..ot._coupling import safe_inverse
from ..ot._rows import row_entropies
from ..ot._types import Array


def ancestors(
    adata: AnnData,
    group: Any,
    label_key: str | None = None,
    *,
    time: Any = None,
    condition: Any = None,
    key: str = TEMPORAL,
) -> pd.Series:
    """The likely ancestors of some cells, at every earlier time.

    Parameters
    ----------
    adata
        A time course, after `temporal_coupling`.
    group, label_key
        One or more labels of the column `label_key`; or without it, `obs_names` or a mask of cells.
    time
        The time of those cells, if they lie at several.
    condition
        Use only this condition. By default all count, each through its own plans.
    key
        The stored result.

    Returns
    -------
    A weight for each cell. They sum to 1 at the group's time and at each earlier one, and are NaN at the others.
    """
    course = Course.of(adata, key, condition)
    weights = trajectory_weights(course, *course.select(group, label_key, time), directions=(False,))
    return pd.Series(weights, adata.obs_names, name="ancestors")


def descendants(
    adata: AnnData,
    group: Any,
    label_key: str | None = None,
    *,
    time: Any = None,
    condition: Any = None,
    key: str = TEMPORAL,
) -> pd.Series:
    """The likely descendants of some cells, at every later time. All is as in `ancestors`, with time reversed."""
    course = Course.of(adata, key, condition)
    weights = trajectory_weights(course, *course.select(group, label_key, time), directions=(True,))
    return pd.Series(weights, adata.obs_names, name="descendants")


def trajectory_weights(
    course: Course, start: int, chosen: Array, directions: tuple[bool, ...] = (False, True)
) -> Array:
    """The chosen cells, with their descendants (True) or ancestors (False), scaled to 1 at each time."""
    weights, codes = np.full(len(chosen), np.nan), course.codes
    for forward in directions:
        weights = np.fmax(weights, course.carried(chosen, start, forward))
    known = np.flatnonzero(np.isfinite(weights))
    if len(directions) == 1 and (codes[known] == start).all():
        side = "starts" if directions[0] else "ends"
        raise ValueError(f"No plan {side} at time {course.times.names[start]!r}, where these cells are.")
    totals = np.bincount(codes[known], weights[known])[codes[known]]
    if not totals.all():
        warn("At some times no mass joins any cell to this group, so the weights there are NaN.")
    weights[known] = np.where(totals > 0, weights[known] * safe_inverse(totals), np.nan)
    return weights


def fate_probabilities(
    adata: AnnData, label_key: str, *, time: Any = None, condition: Any = None, key: str = TEMPORAL
) -> pd.DataFrame:
    """For each cell, the share of its descendants at `time` (by default the last) that has each label.

    `condition` and `key` are as in `ancestors`.

    Returns
    -------
    Cells × the labels found at that time. A row sums to 1; it is NaN for a later cell, or one with no descendants.
    """
    course, labels = Course.of(adata, key, condition), labels_of(adata, label_key)
    codes = course.codes
    end = int(codes.max()) if time is None else course.times.index(time)
    present = np.unique(labels.codes[codes == end])
    masses = masses_of(course, end, labels.codes[:, None] == present)
    totals = masses.sum(1, keepdims=True)
    fates = np.where(totals > 0, masses * safe_inverse(totals), np.nan)
    columns = pd.Index(labels.categories[present], name=f"{label_key} at {course.times.names[end]}")
    return pd.DataFrame(fates, adata.obs_names, columns)


def masses_of(course: Course, end: int, values: Array) -> Array:
    """Values of the cells at the time `end`, pulled back to each earlier time."""
    if not any(track.routes(end, forward=False) for track in course.at(end)):
        raise ValueError(f"No plan ends at time {course.times.names[end]!r}, so no cell has a fate there.")
    return course.carried(values, end, forward=False)


def transition_entropy(
    adata: AnnData, *, forward: bool = True, condition: Any = None, key: str = TEMPORAL
) -> pd.Series:
    """How spread each cell's descendants at the next time are; or if not `forward`, its ancestors at the one before.

    `condition` and `key` are as in `ancestors`. A cell that several conditions share gets its mean over them.

    Returns
    -------
    The Shannon entropy in nats, whose exponential is an effective number of cells. It grows with `epsilon` and with
    the cells sampled, so compare it only within a time. It is NaN where there is no such time.
    """
    sums, counts = np.zeros((2, adata.n_obs))
    for track in Course.of(adata, key, condition).tracks:
        longest_first = sorted(track.places, key=lambda pair: pair[0] - pair[1])
        for pair in {pair[0 if forward else 1]: pair for pair in longest_first}.values():
            plan = track.plan(pair)
            rows, coupling = (plan.rows, plan.coupling) if forward else (plan.columns, plan.coupling.T)
            sums[rows] += row_entropies(coupling)
            counts[rows] += 1
    entropies = sums / np.where(counts > 0, counts, np.nan)
    return pd.Series(entropies, adata.obs_names, name="entropy")
