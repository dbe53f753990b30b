"""Transitions between labels, with their uncertainty."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.cells import Cells
from .._anndata.course import TEMPORAL, Course, labels_of
from .._anndata.groups import normalized
from ..ot._checks import require_choice, require_count
from ..ot._coupling import safe_inverse
from ..ot._types import Array, Seed
from ..steps._resampling import Bootstrap, Chain

Normalize = Literal["rows", "columns", "all"]
_NORMS: dict[str, tuple[tuple[int, ...], str]] = {
    "rows": ((-1,), "share of the source's descendants (rows sum to 1)"),
    "columns": ((-2,), "share of the target's ancestors (columns sum to 1)"),
    "all": ((-2, -1), "share of all mass (the table sums to 1)"),
}
_N_BOOT = 50
_RESOLUTION = 1e-3


@dataclass(frozen=True)
class Transitions:
    """The mass from each cell of one time to each label of a later one."""

    course: Course
    span: tuple[int, int]
    labels: tuple[pd.Categorical, pd.Categorical]
    """Of all cells, with only the categories that each time has."""
    titles: tuple[str, str]
    rows: Array
    masses: Array

    @classmethod
    def of(cls, course: Course, span: tuple[int, int], label_key: str, target_label_key: str | None) -> Self:
        """Chain the plans."""
        keys, tracks, labels = (label_key, target_label_key or label_key), course.between(*span), []
        for key, time in zip(keys, span, strict=True):
            own = labels_of(course.adata, key)
            present = np.unique(np.concatenate([own.codes[track.rows(time)] for track in tracks]))
            labels.append(own.set_categories(own.categories[present]))
        first, second = (f"{key} at {course.times.names[time]}" for key, time in zip(keys, span, strict=True))
        rows = np.concatenate([track.rows(span[0]) for track in tracks])
        masses = np.concatenate([track.masses(labels[1], *span) for track in tracks])
        return cls(course, span, (labels[0], labels[1]), (first, second), rows, masses)

    def totals(self) -> pd.DataFrame:
        """Summed over each source label."""
        sources, targets = self.labels
        masses = pd.DataFrame(self.masses).groupby(sources.codes[self.rows]).sum().to_numpy()
        index = pd.Index(sources.categories, name=f"source: {self.titles[0]}")
        return pd.DataFrame(masses, index, pd.Index(targets.categories, name=f"target: {self.titles[1]}"))

    def table(self, normalize: Normalize) -> pd.DataFrame:
        """As shares."""
        require_choice(normalize, tuple(_NORMS), "normalize")
        table = normalized(self.totals(), normalize)
        table.attrs["values"] = _NORMS[normalize][1]
        return table

    def tidy(self, normalize: Normalize) -> pd.DataFrame:
        """A row for each pair of labels."""
        table = self.table(normalize)
        pairs = pd.MultiIndex.from_product(table.axes, names=["source", "target"])
        return pd.DataFrame({"share": table.to_numpy().ravel()}, pairs)

    def with_errors(self, normalize: Normalize, sample_key: str | None, n_boot: int, rng: Seed) -> pd.DataFrame:
        """The same, with each share's standard error and its degrees of freedom."""
        require_count(n_boot, "n_boot", 10)
        flows, adata, tracks = self.tidy(normalize), self.course.adata, self.course.between(*self.span)
        # Numbered by name, so that the order of the rows changes no draw.
        codes, names = (
            (np.arange(adata.n_obs), adata.obs_names) if sample_key is None else Cells.of(adata).groups(sample_key)
        )
        replicates = np.asarray(names, str).argsort(kind="stable").argsort()[codes]
        # One sample at the start is the population that is followed, so only the later ones need replicates.
        if sample_key is not None and not np.ptp(np.concatenate([replicates[t.rows(self.span[1])] for t in tracks])):
            raise ValueError(
                f"obs[{sample_key!r}] has one sample at time {self.course.times.names[self.span[1]]!r}. "
                "Resampling needs at least two at the target time, in each condition that is compared."
            )
        chains = []
        for track in tracks:
            route = track.route(*self.span)
            ends = (labels.codes[track.rows(time)] for labels, time in zip(self.labels, self.span, strict=True))
            plans = [track.plan(pair).coupling for pair in pairwise(route)]
            chains.append(Chain(plans, [replicates[track.rows(time)] for time in route], *ends))
        shape = len(self.labels[0].categories), len(self.labels[1].categories)
        errors, freedom = Bootstrap(chains, shape, _NORMS[normalize][0]).errors(n_boot, np.random.default_rng(rng))
        return flows.assign(error=errors.ravel(), freedom=freedom.ravel())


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
        The number of resamples, each of which solves the plans again: by default 50 with `sample_key`, and otherwise
        none. Without `sample_key` cells are resampled, which shows only the noise of sampling cells.
    level, rng
        The intervals' confidence, and the seed.

    Returns
    -------
    A row for each pair of labels: `source_time`, `target_time`, `source`, `target`, `share`, and with resamples its
    interval from `low` to `high`. That is NaN for a label that only one replicate has.
    """
    from scipy.special import stdtrit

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
    table.attrs["values"] = _NORMS[normalize][1]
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
    from scipy.special import stdtr

    if isinstance(conditions, str) or len(conditions) != 2 or conditions[0] == conditions[1]:
        raise ValueError(f"conditions must be two different conditions, the reference first, not {conditions!r}.")
    span, sides = Course.of(adata, key, conditions[0]).span(source, target), []
    for condition in conditions:
        transitions = Transitions.of(Course.of(adata, key, condition), span, label_key, target_label_key)
        sides.append(transitions.with_errors(normalize, sample_key, n_boot, rng))
    first, second = (_completed(side, sides[0].index.union(sides[1].index, sort=False), normalize) for side in sides)
    variances = [side["error"].to_numpy() ** 2 for side in (first, second)]
    total, difference = variances[0] + variances[1], second["share"] - first["share"]
    parts = [
        (own * safe_inverse(total)) ** 2 / side["freedom"] for own, side in zip(variances, (first, second), strict=True)
    ]
    # A plan's rounding must not pass for a difference.
    pvals = 2 * stdtr(1 / np.maximum(sum(parts), 1e-3), -np.abs(difference) / np.sqrt(total + _RESOLUTION**2))
    table = pd.DataFrame({"reference_share": first["share"], "share": second["share"], "difference": difference})
    return table.assign(pval=pvals, pval_adj=adjusted(np.asarray(pvals))).reset_index()


def _completed(flows: pd.DataFrame, pairs: pd.MultiIndex, normalize: Normalize) -> pd.DataFrame:
    """With the labels that only the other condition has. Their share is 0, or undefined if they are the divisor."""
    absent = pairs[~pairs.isin(flows.index)]
    if normalize != "all":
        divisor = "source" if normalize == "rows" else "target"
        absent = absent[absent.get_level_values(divisor).isin(flows.index.get_level_values(divisor))]
    flows = flows.reindex(pairs)
    flows.loc[pairs.isin(absent)] = 0.0, 0.0, flows["freedom"].max()
    return flows


def adjusted(pvals: Array, method: str = "bh") -> Array:
    """Benjamini and Hochberg's adjustment, or Yekutieli's ("by"), over the tests that could be made."""
    from scipy.stats import false_discovery_control

    out, tested = np.full(len(pvals), np.nan), np.isfinite(pvals)
    out[tested] = false_discovery_control(pvals[tested], method=method)
    return out
