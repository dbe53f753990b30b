"""Transitions between labels, with their uncertainty."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import stdtrit

from .._anndata.course import TEMPORAL, Course
from .._anndata.transitions import NORMS, Normalize, Transitions
from ..ot._types import Seed
from ..steps._significance import adjusted, welch

_N_BOOT = 50


def transition_table(
    adata: AnnData,
    label_key: str,
    source: Any = None,
    target: Any = None,
    *,
    target_label_key: str | None = None,
    normalize: Normalize = "rows",
    condition: Any = None,
    key: str = TEMPORAL,
) -> pd.DataFrame:
    """Where the cells of each label at one time (a row) go among the labels at a later time (the columns).

    Parameters
    ----------
    adata
        A time course, after `temporal_coupling`.
    label_key, target_label_key
        Columns of labels. By default the later cells use `label_key` too. Cells with NaN form the group "NA".
    source, target
        The two times, with any number between them. By default, the first and the last.
    normalize
        What sums to 1: each of the "rows" (descendants), each of the "columns" (ancestors), or "all".
    condition, key
        As in `ancestors`.

    Returns
    -------
    A table whose axes are named. `attrs["values"]` says how it was normalised.
    """
    course = Course.of(adata, key, condition)
    return Transitions.of(course, course.span(source, target), label_key, target_label_key).table(normalize)


def transition_flows(
    adata: AnnData,
    label_key: str,
    source: Any = None,
    target: Any = None,
    *,
    target_label_key: str | None = None,
    normalize: Normalize = "rows",
    sample_key: str | None = None,
    n_boot: int | None = None,
    level: float = 0.95,
    condition: Any = None,
    key: str = TEMPORAL,
    rng: Seed = 0,
) -> pd.DataFrame:
    """All transitions in one tidy table, with bootstrap intervals if `sample_key` or `n_boot` is given.

    Parameters
    ----------
    adata, label_key, target_label_key, normalize, condition, key
        As in `transition_table`.
    source, target
        One span of time. By default, every pair of times that was coupled.
    sample_key
        A column of replicates, which are resampled whole. A source time with only one is held fixed.
    n_boot
        The number of resamples: by default 50 with `sample_key`, and otherwise none. With no more replicates than
        that, the result is exact and needs no draws. Without `sample_key` cells are resampled, which shows only the
        noise of sampling cells.
    level, rng
        The intervals' confidence, and the seed.

    Returns
    -------
    A row for each pair of labels: `source_time`, `target_time`, `source`, `target`, `share`, and with resamples its
    interval from `low` to `high`. That is NaN for a label that only one replicate has.
    """
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level}.")
    n_boot = _N_BOOT if n_boot is None and sample_key is not None else n_boot
    course, parts = Course.of(adata, key, condition), []
    for span in course.pairs if source is None and target is None else [course.span(source, target)]:
        transitions = Transitions.of(course, span, label_key, target_label_key)
        flows = transitions.with_errors(normalize, sample_key, n_boot, rng) if n_boot else transitions.tidy(normalize)
        if n_boot:
            margin = stdtrit(flows.pop("freedom"), (1 + level) / 2) * flows.pop("error")
            flows = flows.assign(low=(flows["share"] - margin).clip(0, 1), high=(flows["share"] + margin).clip(0, 1))
        flows = flows.reset_index()
        for place, name in enumerate(("source_time", "target_time")):
            flows.insert(place, name, course.times.labels(np.full(len(flows), span[place])))
        parts.append(flows)
    table = pd.concat(parts, ignore_index=True)
    table.attrs["values"] = NORMS[normalize][1]
    return table


def compare_transitions(
    adata: AnnData,
    label_key: str,
    source: Any = None,
    target: Any = None,
    *,
    conditions: tuple[Any, Any],
    sample_key: str,
    target_label_key: str | None = None,
    normalize: Normalize = "rows",
    n_boot: int = _N_BOOT,
    key: str = TEMPORAL,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Test which transitions differ between two conditions, with replicates as the units.

    `conditions` names the reference and then the other, from the `condition_key` of `temporal_coupling`. The rest is
    as in `transition_table` and `transition_flows`.

    Returns
    -------
    A row for each `source` and `target` label: the `reference_share`, the other's `share`, their `difference`, the
    `pval` of Welch's test on the bootstrap errors, and the Benjamini-Hochberg `pval_adj`. The last two are NaN for a
    label that fewer than two replicates of a condition have.
    """
    if isinstance(conditions, str) or len(conditions) != 2 or conditions[0] == conditions[1]:
        raise ValueError(f"conditions must be two different conditions, the reference first, not {conditions!r}.")
    span, sides = Course.of(adata, key, conditions[0]).span(source, target), []
    for condition in conditions:
        transitions = Transitions.of(Course.of(adata, key, condition), span, label_key, target_label_key)
        sides.append(transitions.with_errors(normalize, sample_key, n_boot, rng))
    first, second = (_completed(side, sides[0].index.union(sides[1].index, sort=False), normalize) for side in sides)
    difference = second["share"] - first["share"]
    pvals = welch(difference.to_numpy(), *(np.stack([first[name], second[name]]) for name in ("error", "freedom")))
    table = pd.DataFrame({"reference_share": first["share"], "share": second["share"], "difference": difference})
    return table.assign(pval=pvals, pval_adj=adjusted(pvals)).reset_index()


def _completed(flows: pd.DataFrame, pairs: pd.MultiIndex, normalize: Normalize) -> pd.DataFrame:
    """With the labels that only the other condition has. Their share is 0, or undefined if they are the divisor."""
    absent = pairs[~pairs.isin(flows.index)]
    if normalize != "all":
        divisor = "source" if normalize == "rows" else "target"
        absent = absent[absent.get_level_values(divisor).isin(flows.index.get_level_values(divisor))]
    flows = flows.reindex(pairs)
    flows.loc[pairs.isin(absent)] = 0.0, 0.0, flows["freedom"].max()
    return flows
