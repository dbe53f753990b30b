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
    cells: Any,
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
    cells, label_key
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
    weights = trajectory_weights(course, *course.select(cells, label_key, time), directions=(False,))
    return pd.Series(weights, adata.obs_names, name="ancestors")


def descendants(
    adata: AnnData,
    cells: Any,
    label_key: str | None = None,
    *,
    time: Any = None,
    condition: Any = None,
    key: str = TEMPORAL,
) -> pd.Series:
    """The likely descendants of some cells, at every later time. All is as in `ancestors`, with time reversed."""
    course = Course.of(adata, key, condition)
    weights = trajectory_weights(course, *course.select(cells, label_key, time), directions=(True,))
    return pd.Series(weights, adata.obs_names, name="descendants")


def trajectory_weights(
    course: Course, start: int, chosen: Array, directions: tuple[bool, ...] = (False, True)
) -> Array:
    """The chosen cells, with their descendants (True) or ancestors (False), scaled to 1 at each time."""
    weights, codes = np.full(len(chosen), np.nan), course.codes
    for track in course.at(start):
        weights[track.rows(start)] = own = chosen[track.rows(start)].astype(float)
        for forward in directions:
            for time, values in track.spread(own, start, forward):
                weights[track.rows(time)] = values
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
    fates = fates_of(course, end, labels.codes[:, None] == present)
    columns = pd.Index(labels.categories[present], name=f"{label_key} at {course.times.names[end]}")
    return pd.DataFrame(fates, adata.obs_names, columns)


def fates_of(course: Course, end: int, groups: Array) -> Array:
    """Cells × groups, from masks of cells that between them cover the time `end`."""
    fates, reached = np.full(groups.shape, np.nan), False
    for track in course.at(end):
        fates[track.rows(end)] = own = groups[track.rows(end)]
        for time, values in track.spread(own, end, forward=False):
            totals, reached = values.sum(1, keepdims=True), True
            fates[track.rows(time)] = np.where(totals > 0, values * safe_inverse(totals), np.nan)
    if not reached:
        raise ValueError(f"No plan ends at time {course.times.names[end]!r}, so no cell has a fate there.")
    return fates


def transition_entropy(adata: AnnData, *, forward: bool = True, key: str = TEMPORAL) -> pd.Series:
    """How spread each cell's descendants at the next time are; or if not `forward`, its ancestors at the one before.

    Returns
    -------
    The Shannon entropy in nats, whose exponential is an effective number of cells. It grows with `epsilon` and with
    the cells sampled, so compare it only within a time. It is NaN where there is no such time.
    """
    entropies = np.full(adata.n_obs, np.nan)
    for track in Course.of(adata, key).tracks:
        for pair in sorted(track.places, key=lambda pair: pair[0] - pair[1]):  # the shortest pair has the last word
            plan = track.plan(pair)
            rows, coupling = (plan.rows, plan.coupling) if forward else (plan.columns, plan.coupling.T)
            entropies[rows] = row_entropies(coupling)
    return pd.Series(entropies, adata.obs_names, name="entropy")
