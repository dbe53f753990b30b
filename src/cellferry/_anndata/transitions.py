"""The mass between the labels of two times."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

import numpy as np
import pandas as pd

from ..ot._checks import require_choice, require_count
from ..ot._types import Array, Seed
from ..steps._resampling import Chain, bootstrap_errors
from .cells import Cells
from .course import Course, labels_of
from .groups import normalized

Normalize = Literal["rows", "columns", "all"]
NORMS: dict[str, tuple[int | None, str]] = {
    "rows": (1, "share of the source's descendants (rows sum to 1)"),
    "columns": (0, "share of the target's ancestors (columns sum to 1)"),
    "all": (None, "share of all mass (the table sums to 1)"),
}
"""The axis that is summed, and what the values then are."""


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
        require_choice(normalize, tuple(NORMS), "normalize")
        table = normalized(self.totals(), normalize)
        table.attrs["values"] = NORMS[normalize][1]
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
            sources, targets = (
                labels.codes[track.rows(time)] for labels, time in zip(self.labels, self.span, strict=True)
            )
            plans = [track.plan(pair).coupling for pair in pairwise(route)]
            chains.append(Chain(plans, [replicates[track.rows(time)] for time in route], (sources, targets)))
        shape = len(self.labels[0].categories), len(self.labels[1].categories)
        errors, freedom = bootstrap_errors(chains, shape, NORMS[normalize][0], n_boot, np.random.default_rng(rng))
        return flows.assign(error=errors.ravel(), freedom=freedom.ravel())
