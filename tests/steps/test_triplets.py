from itertools import permutations

import numpy as np
import ot as pot
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import entropy
from sklearn import metrics

from cellferry.ot._many import Clouds
from cellferry.steps._patients.triplets import TripletLoss, _panels
from cellferry.steps._patients.validation import Cohort, agreement, needed_distances

LABELS = np.array([0, 1, 0, 2, 1, 0, 2])


def problem(seed):
    rng = np.random.default_rng(seed)
    clouds = Clouds.of([rng.normal(rng.normal(size=4), size=(n, 4)) for n in rng.integers(1, 15, len(LABELS))])
    return clouds, TripletLoss(clouds, LABELS, 0.5), rng.normal(size=(4, 2))


@given(st.integers(0, 999), st.integers(1, 14))
def test_pruning_keeps_the_nearest_samples_and_all_held_out_pairs(seed, k):
    rng, held = np.random.default_rng(seed), np.arange(15) % 4 == 0
    clouds = Clouds.of([rng.normal(rng.normal(size=2), size=(n, 2)) for n in rng.integers(1, 25, 15)])
    truth = np.array([[pot.emd2([], [], cdist(clouds[i], clouds[j])) for j in range(15)] for i in np.flatnonzero(held)])
    found = needed_distances(clouds, held, k)[held]
    np.testing.assert_allclose(np.sort(found[:, ~held])[:, :k], np.sort(truth[:, ~held])[:, :k])
    np.testing.assert_allclose(np.triu(found[:, held], 1), np.triu(truth[:, held], 1))
    assert k > 2 or np.isinf(found[:, ~held]).mean() > 0.3


def test_the_loss_equals_brute_force():
    clouds, loss, projection = problem(0)
    w = [[pot.emd2([], [], cdist(clouds[i] @ projection, clouds[j] @ projection)) for j in range(7)] for i in range(7)]
    hinges = {}
    for i, j, k in permutations(range(7), 3):
        if LABELS[i] == LABELS[j] != LABELS[k]:
            hinges.setdefault((LABELS[i], LABELS[k]), []).append(max(w[i][j] - w[i][k] + 0.5, 0))
    truth = np.mean([np.mean(values) for values in hinges.values()])
    assert loss.evaluate(projection, loss.distances(projection))[0] == pytest.approx(truth)


@given(seed=st.integers(0, 1000))
def test_the_gradient_equals_finite_differences(seed):
    _, loss, projection = problem(seed)

    def at(point):
        return loss.evaluate(point, loss.distances(point))

    steps = 1e-7 * np.eye(8).reshape(8, 4, 2)
    numeric = [(at(projection + step)[0] - at(projection - step)[0]) / 2e-7 for step in steps]
    np.testing.assert_allclose(at(projection)[1].ravel(), numeric, atol=1e-6)


def test_panels_cover_all_samples_and_hold_every_class():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [300, 40, 3]))
    panels = _panels(labels)
    assert set(np.concatenate(panels)) == set(range(343))
    assert all(len(panel) < 70 and np.bincount(labels[panel], minlength=3).min() >= 2 for panel in panels)


@given(seed=st.integers(0, 1000))
def test_agreement_equals_scikit_learn(seed):
    a, b = np.random.default_rng(seed).integers(0, 3, (2, 20))
    vi = entropy(np.bincount(a)) + entropy(np.bincount(b)) - 2 * metrics.mutual_info_score(a, b)
    truth = metrics.adjusted_rand_score(a, b), metrics.normalized_mutual_info_score(a, b), vi
    assert agreement(a, b) == pytest.approx(truth)


@given(seed=st.integers(0, 1000))
def test_permutations_keep_the_design(seed):
    rng, patients = np.random.default_rng(seed), np.arange(12) // 2
    assert (Cohort(None, np.arange(12) % 2, patients).permuted(rng).labels.reshape(6, 2).sum(1) == 1).all()
    whole = Cohort(None, patients % 2, patients).permuted(rng).labels.reshape(6, 2)
    assert sorted(whole.sum(1)) == [0, 0, 0, 2, 2, 2]
