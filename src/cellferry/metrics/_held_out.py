"""Cross-validation of a learned ground metric, by patient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from .._anndata.cells import Cells, Data, Keys, listed
from .._anndata.samples import Samples
from .._workers import solve_each
from ..ot._checks import require_count
from ..ot._types import Array, Seed
from ..pipelines import GroundMetric
from ..steps._batches import canonical_order
from ..steps._patients.distances import SampleDistance
from ..steps._patients.learning import MetricLearner, in_canonical_order, standardized
from ..steps._patients.validation import Cohort, Fold, Verdict, balanced_accuracy, judge, learn_and_judge, pooled

_SCORES = ["accuracy", "ari", "nmi", "vi"]


@dataclass(frozen=True)
class HeldOut:
    """The result of `held_out_patients`."""

    scores: pd.DataFrame
    """A row for each metric and repeat."""
    predictions: pd.DataFrame
    """A row for each sample and repeat: its fold, its label, and the guess of each metric."""
    chosen: pd.DataFrame
    """A row for each repeat and fold: the options that the search chose."""
    null: Array
    """The learned metric's mean accuracy under each permutation of the labels."""
    p_value: float
    """How often chance does as well as the learned metric; NaN without permutations."""

    @property
    def summary(self) -> pd.DataFrame:
        """Each metric's mean scores."""
        return self.scores.groupby("metric", sort=False)[_SCORES].mean()

    def __repr__(self) -> str:
        test = f"\np = {self.p_value:.3g}, from {len(self.null)} permutations" if len(self.null) else ""
        return f"{self.summary.round(3)}{test}"


def held_out_patients(
    adata: Data,
    sample_key: Keys,
    label_key: str,
    *,
    patient_key: str | None = None,
    search: Mapping[str, Sequence[Any]] | None = None,
    n_folds: int = 3,
    n_repeats: int = 3,
    n_neighbors: int = 5,
    n_permutations: int = 0,
    rng: Seed = 0,
    **options: Any,
) -> HeldOut:
    """Learn a ground metric on some patients and score it on the others, beside two metrics that learn nothing.

    Those are "euclidean", on the coordinates as they are, and "standardized", with each at unit variance.

    Parameters
    ----------
    adata, sample_key, label_key
        As in `cellferry.tl.learn_ground_metric`. Nothing is written.
    patient_key
        A column that names each sample's patient. One patient's samples are always held out together.
    search
        Values to try for options of the learning, as in `{"rank": [2, 5], "margin": [0.2, 1]}`. Each fold chooses
        by a cross-validation of its own training patients, so the scores stay honest.
    n_folds, n_repeats
        The patients are split into this many folds, this many times.
    n_neighbors
        How many training samples vote; fewer where a class is too small to win such a vote.
    n_permutations
        How often to do it all again with shuffled labels, for a p-value.
    rng
        The seed of the splits and the permutations.
    **options
        Those of `cellferry.GroundMetric`. `max_cells` also thins the samples that are scored.

    Returns
    -------
    A `HeldOut`, which prints its mean scores. `accuracy` is that of the vote, averaged over classes. `ari`, `nmi` and
    `vi` (lower is better) compare the classes with a complete-linkage clustering of each fold's held-out samples.
    """
    require_count(n_folds, "n_folds", 2)
    require_count(n_repeats, "n_repeats")
    require_count(n_neighbors, "n_neighbors")
    require_count(n_permutations, "n_permutations", 0)
    model, candidates = GroundMetric(**options), _candidates(search or {})
    learners = tuple(replace(model.learner, **candidate) for candidate in candidates)
    samples = Samples.of(Cells.of(adata), sample_key)
    labels, classes = samples.classes(label_key)
    patients = _patients(samples, patient_key, labels, classes, 3 if search else 2)
    clouds = samples.clouds(model.representation.fit(samples.cells, np.zeros(len(samples.codes), int))[1])
    scaled, scales = standardized(clouds)
    order = canonical_order(scaled.means)
    order, generator = order[labels[order] >= 0], np.random.default_rng(rng)
    cohort = Cohort(in_canonical_order(scaled.take(order)), labels[order], patients[order])

    cohorts = [cohort, *(cohort.permuted(generator) for _ in range(n_permutations))]
    splits = [(own, own.folds(n_folds, generator)) for own in cohorts for _ in range(n_repeats)]
    seed = int(generator.integers(2**32))
    folds = [Fold(own, mask, learners, n_folds, n_neighbors, seed) for own, masks in splits for mask in masks]
    solved = iter(solve_each(learn_and_judge, folds, "Folds"))
    learned = [[next(solved) for _ in masks] for _, masks in splits]
    accuracies = [
        balanced_accuracy(own.labels, pooled(v, masks)) for (own, masks), v in zip(splits, learned, strict=True)
    ]
    observed, *null = np.reshape(accuracies, (-1, n_repeats)).mean(1)

    repeats, thinned = [masks for _, masks in splits[:n_repeats]], cohort.clouds.thinned(model.max_cells)
    verdicts = {"learned": learned[:n_repeats]}
    for name, factors in (("euclidean", scales), ("standardized", 1)):
        matrix = SampleDistance().matrix(thinned.at(thinned.points * factors))
        verdicts[name] = [[judge(matrix, cohort.labels, mask, n_neighbors) for mask in masks] for masks in repeats]
    chosen = [
        {"repeat": repeat, "fold": fold, **candidates[verdict.chosen]}
        for repeat, row in enumerate(verdicts["learned"])
        for fold, verdict in enumerate(row)
    ]
    scores, predictions = _tables(verdicts, repeats, cohort.labels, np.array(classes, object), samples.names[order])
    p_value = (1 + np.count_nonzero(np.array(null) >= observed - 1e-12)) / (1 + len(null)) if null else np.nan
    return HeldOut(scores, predictions, pd.DataFrame(chosen), np.array(null), p_value)


def _candidates(search: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    known = [option.name for option in fields(MetricLearner)]
    for name, values in search.items():
        if name not in known:
            raise ValueError(f"search can vary {listed(known)}, but not {name!r}.")
        if np.ndim(values) != 1 or not len(values):
            raise ValueError(f"search needs a list of values for {name!r}, not {values!r}.")
    return [dict(zip(search, values, strict=True)) for values in product(*search.values())]


def _patients(samples: Samples, key: str | None, labels: Array, classes: list[str], fewest: int) -> Array:
    patients = np.arange(len(labels)) if key is None else samples.column(key)[0]
    if (missing := (patients < 0) & (labels >= 0)).any():
        raise ValueError(f"obs[{key!r}] is missing (NaN) for the samples {listed(samples.names[missing])}.")
    if few := [name for code, name in enumerate(classes) if len(np.unique(patients[labels == code])) < fewest]:
        purpose = "A search within cross-validation" if fewest > 2 else "Cross-validation"
        raise ValueError(f"{purpose} needs {fewest} patients of every class, but there are fewer of {listed(few)}.")
    return patients


def _tables(
    verdicts: dict[str, list[list[Verdict]]], repeats: list[list[Array]], labels: Array, classes: Array, names: pd.Index
) -> tuple[pd.DataFrame, pd.DataFrame]:
    scores, predictions = [], []
    for repeat, masks in enumerate(repeats):
        columns = {"sample": names, "repeat": repeat, "fold": np.argmax(masks, axis=0), "label": classes[labels]}
        for metric, own in verdicts.items():
            guesses = pooled(own[repeat], masks)
            clustering = pd.DataFrame([verdict.agreement for verdict in own[repeat]]).mean()
            scores.append((metric, repeat, balanced_accuracy(labels, guesses), *clustering))
            columns[metric] = classes[guesses]
        predictions.append(pd.DataFrame(columns).sort_values("sample"))
    return pd.DataFrame(scores, columns=["metric", "repeat", *_SCORES]), pd.concat(predictions, ignore_index=True)
