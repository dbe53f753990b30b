"""Scores a learned metric on patients that took no part in learning it, or in choosing its options."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.special import entr

from ...ot._many import Clouds
from ...ot._types import Array
from .distances import SampleDistance
from .learning import MetricLearner

_SLICES = 16


@dataclass(frozen=True)
class Cohort:
    """Samples in canonical order, with the codes of their classes and of their patients."""

    clouds: Clouds
    labels: Array
    patients: Array

    def take(self, chosen: Array) -> Self:
        """Some of the samples."""
        return type(self)(self.clouds.take(chosen), self.labels[chosen], self.patients[chosen])

    def folds(self, count: int, rng: np.random.Generator) -> list[Array]:
        """Masks of held-out samples. Whole patients are dealt out, class by class, so each fold has its share."""
        _, first, codes = np.unique(self.patients, return_index=True, return_inverse=True)
        rarest = np.full(len(first), np.inf)
        # A patient with several labels is dealt with the rarest. Classes go by first sample, so names cannot matter.
        _, leader, classes, sizes = np.unique(self.labels, return_index=True, return_inverse=True, return_counts=True)
        np.minimum.at(rarest, codes, (sizes * len(codes) + leader)[classes])
        dealt = np.empty(len(first), int)
        dealt[np.lexsort((rng.random(len(codes))[first], rarest))] = np.arange(len(first)) % count
        return [dealt[codes] == fold for fold in range(min(count, len(first)))]

    def permuted(self, rng: np.random.Generator) -> Self:
        """The labels as chance might have given them, with the design kept.

        If every patient has one label, patients swap labels. Otherwise those with equally many samples swap their
        lists of labels, and each list is shuffled, which in a paired design is the usual swap within pairs.
        """
        members = [np.flatnonzero(self.patients == patient) for patient in dict.fromkeys(self.patients)]
        labels, sizes = self.labels.copy(), np.array([len(own) for own in members])
        mixed = any(np.ptp(labels[own]) for own in members)
        for size in np.unique(sizes * mixed):
            alike = np.flatnonzero(sizes * mixed == size)
            for taker, giver in zip(alike, rng.permutation(alike), strict=True):
                labels[members[taker]] = np.resize(rng.permutation(self.labels[members[giver]]), sizes[taker])
        return type(self)(self.clouds, labels, self.patients)


class Verdict(NamedTuple):
    """What a metric made of one fold."""

    guesses: Array
    """The class of each held-out sample, by the vote of its nearest training samples."""
    agreement: tuple[float, float, float]
    """ARI, NMI and VI between the held-out samples' classes and their clusters."""
    chosen: int = 0
    """Which of the learners was used."""


@dataclass(frozen=True)
class Fold:
    """One fit and its test."""

    cohort: Cohort
    held_out: Array
    learners: tuple[MetricLearner, ...]
    n_folds: int
    n_neighbors: int
    seed: int


def learn_and_judge(fold: Fold) -> Verdict:
    """Of several learners, the best is found by cross-validation among the training patients."""
    training, chosen = fold.cohort.take(np.flatnonzero(~fold.held_out)), 0
    if len(fold.learners) > 1:
        inner, scores = training.folds(fold.n_folds, np.random.default_rng(fold.seed)), []
        for learner in fold.learners:
            verdicts = [learn_and_judge(Fold(training, mask, (learner,), 0, fold.n_neighbors, 0)) for mask in inner]
            scores.append(balanced_accuracy(training.labels, pooled(verdicts, inner)))
        chosen = int(np.argmax(scores))
    learner = fold.learners[chosen]
    clouds = fold.cohort.clouds.thinned(learner.max_cells)
    clouds = clouds.at(clouds.points @ learner.fit(training.clouds, training.labels).projection)
    distances = needed_distances(clouds, fold.held_out, fold.n_neighbors)
    return judge(distances, fold.cohort.labels, fold.held_out, fold.n_neighbors)._replace(chosen=chosen)


def needed_distances(clouds: Clouds, held_out: Array, n_neighbors: int) -> Array:
    """Exact among the held-out samples, and to each one's nearest others. Most of the rest stay infinite."""
    distances, rows = np.full((len(clouds),) * 2, np.inf), np.flatnonzero(held_out)
    bounds = np.where(held_out, np.inf, _lower_bounds(clouds, rows))
    k = min(n_neighbors, int(np.count_nonzero(~held_out)))
    wanted = held_out & (rows[:, None] < np.arange(len(clouds)))
    wanted |= bounds <= np.sort(bounds, axis=1)[:, [k - 1]]
    for _ in range(2):  # the likeliest neighbours, and then all that could be nearer than those
        i, j = np.nonzero(wanted)
        distances[rows[i], j] = SampleDistance().between(clouds, np.column_stack([rows[i], j]))
        farthest = np.sort(distances[rows][:, ~held_out], axis=1)[:, [k - 1]]
        wanted = (bounds <= farthest * (1 + 1e-9)) & np.isinf(distances[rows])
    return distances


def _lower_bounds(clouds: Clouds, rows: Array) -> Array:
    """A plan moves mass along each axis at least as far as the means of equal slices of the sorted cells differ."""
    slices = np.empty((len(clouds), _SLICES, clouds.points.shape[1]))
    for k, size in enumerate(clouds.sizes):
        slices[k] = np.sort(clouds[k], axis=0).repeat(_SLICES, axis=0).reshape(_SLICES, size, -1).mean(1)
    return np.array([np.linalg.norm(np.abs(slices - slices[row]).mean(1), axis=1) for row in rows])


def judge(distances: Array, labels: Array, held_out: Array, n_neighbors: int) -> Verdict:
    """Reads only the rows of the held-out samples."""
    known, truth = labels[~held_out], labels[held_out]
    k = min(n_neighbors, 2 * np.unique(known, return_counts=True)[1].min() - 1)  # the smallest class can still win
    votes = known[np.argsort(distances[held_out][:, ~held_out], axis=1, kind="stable")[:, :k]]
    support = (votes[:, :, None] == votes[:, None, :]).sum(2)
    guesses = votes[np.arange(len(votes)), support.argmax(1)]  # in a tie, the nearest
    if not 1 < (n_classes := len(np.unique(truth))) < len(truth):  # any metric would get a perfect score
        return Verdict(guesses, (np.nan, np.nan, np.nan))
    condensed = distances[held_out][:, held_out][np.triu_indices(len(truth), 1)]
    return Verdict(guesses, agreement(truth, cut_tree(linkage(condensed, "complete"), n_classes)[:, 0]))


def pooled(verdicts: list[Verdict], masks: list[Array]) -> Array:
    """Each sample's guess, from the fold that held it out."""
    guesses = np.empty(len(masks[0]), int)
    for verdict, mask in zip(verdicts, masks, strict=True):
        guesses[mask] = verdict.guesses
    return guesses


def balanced_accuracy(labels: Array, guesses: Array) -> float:
    """The mean over classes of the share guessed right."""
    return float(np.mean([np.mean(guesses[labels == label] == label) for label in np.unique(labels)]))


def agreement(labels: Array, clusters: Array) -> tuple[float, float, float]:
    """The adjusted Rand index, the mutual information over the mean entropy, and the variation of information."""
    table = np.zeros((labels.max() + 1, clusters.max() + 1))
    np.add.at(table, (labels, clusters), 1)
    parts = table, table.sum(1), table.sum(0)
    both, rows, columns = ((counts * (counts - 1)).sum() for counts in parts)
    joint, first, second = (entr(counts / len(labels)).sum() for counts in parts)
    expected = rows * columns / (len(labels) * (len(labels) - 1))
    rand = (both - expected) / ((rows + columns) / 2 - expected)
    return float(rand), float(2 - 2 * joint / (first + second)), float(max(2 * joint - first - second, 0))
