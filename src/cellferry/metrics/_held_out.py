"""Cross-validation of a learned ground metric, by patient."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from .._anndata.cells import Cells, Data, Keys, listed
from .._anndata.samples import Samples
from .._log import deferred, info, progress
from .._workers import stream
from ..ot._checks import require_count
from ..ot._types import Array, Seed
from ..pipelines import GroundMetric
from ..steps._batches import canonical_order
from ..steps._patients.distances import SampleDistance
from ..steps._patients.learning import MetricLearner, in_canonical_order, standardized
from ..steps._patients.validation import Cohort, Fold, Verdict, balanced_accuracy, judge, learn_and_judge, pooled

_SCORES = ["accuracy", "ari", "nmi", "vi"]
_PATIENT = re.compile(r"(patient|donor|subject|individual|participant)[ ._]?(id)?", re.IGNORECASE)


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
        A column that names each sample's patient. One patient's samples are always held out together. By default
        it is the column called patient, donor, subject, individual or participant (with or without "id"), if there is
        one. Pass the sample's column to treat all samples as independent.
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
        Those of `cellferry.GroundMetric`. `max_cells` also thins the samples that are scored. Without `use_rep`, each
        fold chooses its genes and fits its PCA on its training patients.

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
    _require_unlearned(samples.cells, model.use_rep)
    space, points = model.representation.fit(samples.cells, np.zeros(len(samples.codes), int))
    scaled, scales = standardized(samples.clouds(points))
    order = canonical_order(scaled.means)
    order, generator = order[labels[order] >= 0], np.random.default_rng(rng)
    cohort = Cohort(in_canonical_order(scaled.take(order)), labels[order], patients[order])

    def seen_in_training(own: Cohort, held_out: Array) -> Cohort:
        """The learner standardises for itself, so only a PCA could carry something over from the held-out cells."""
        if space.axes is None:
            return own
        placed = _placed(model, samples.cells, np.isin(samples.codes, order[~held_out]))
        return replace(own, clouds=in_canonical_order(samples.clouds(placed).take(order)))

    cohorts = [cohort, *(cohort.permuted(generator) for _ in range(n_permutations))]
    splits = [(own, own.folds(n_folds, generator)) for own in cohorts for _ in range(n_repeats)]
    seed = int(generator.integers(2**32))
    tests = [(own, mask) for own, masks in splits for mask in masks]
    folds = (Fold(seen_in_training(own, mask), mask, learners, n_folds, n_neighbors, seed) for own, mask in tests)
    solved = iter(list(progress(stream((learn_and_judge, fold) for fold in folds), "Folds", len(tests))))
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


def _require_unlearned(cells: Cells, use_rep: str | None) -> None:
    for part in cells.parts:
        record = part.uns.get(str(use_rep).removeprefix("X_"))
        if isinstance(record, Mapping) and record.get("tool") == GroundMetric.__name__:
            raise ValueError(
                f"obsm[{use_rep!r}] was learned from labels, so no patient would be held out of it. "
                "Pass the use_rep that it was learned from."
            )


def _placed(model: GroundMetric, cells: Cells, training: Array) -> Array:
    """All cells, in the space that a fit to the training cells alone would give."""
    # A view of a file cannot be indexed again.
    parts = [part.to_memory() if part.isbacked and part.is_view else part for part in cells.parts]
    seen = Cells.of(
        [part[training[rows]] for part, rows in zip(parts, cells.slices, strict=True) if training[rows].any()]
    )
    token = deferred.set([])  # the fit to all cells has said it already
    try:
        return model.representation.fit(seen, np.zeros(len(seen), int))[0].place(cells, model.layer)
    finally:
        deferred.reset(token)


def _patient_key(cells: Cells) -> str | None:
    """Forgetting patient_key would flatter the scores, so a column that plainly names patients is used."""
    found = sorted({key for part in cells.parts for key in part.obs.columns if _PATIENT.fullmatch(str(key))})
    if len(found) > 1:
        raise ValueError(f"Any of {listed(found)} could name the patients. Pass one as patient_key.")
    info(f"holding out by obs[{found[0]!r}]" if found else "no patient_key: taking each sample for another patient")
    return found[0] if found else None


def _patients(samples: Samples, key: str | None, labels: Array, classes: list[str], fewest: int) -> Array:
    key = _patient_key(samples.cells) if key is None else key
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
