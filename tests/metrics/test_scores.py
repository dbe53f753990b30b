import tracemalloc

import numpy as np
import pytest
from helpers import neighbors, overlap
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import rankdata
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier

from cellferry.metrics import foscttm, label_transfer_accuracy, neighbors_kept


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_neighbors_kept_equals_brute_force(rng):
    before, batches = rng.normal(size=(300, 4)), rng.choice(3, 300, p=[0.5, 0.3, 0.2])
    after = (before + rng.normal(0, 0.3, before.shape))[:, :3] * 1e6
    expected = sum(np.mean(batches == b) * overlap(before[batches == b], after[batches == b]) for b in range(3))
    assert neighbors_kept(before, after, batches) == pytest.approx(expected)
    assert neighbors_kept(before, after, batches, max_cells=100) == pytest.approx(expected, abs=0.04)
    assert neighbors_kept(before, after) == pytest.approx(overlap(before, after))


def test_a_shift_of_each_batch_keeps_all_and_a_collapse_keeps_none(rng):
    before, batches = np.repeat(rng.normal(size=(200, 4)), 4, axis=0), np.repeat([0, 1], 400)
    assert neighbors_kept(before, before + 5 * batches[:, None], batches) == 1
    assert neighbors_kept(before, np.zeros((800, 2)), batches) < 0.08


def test_neighbors_kept_in_tiny_batches(rng):
    before, after = rng.normal(size=(2, 12, 3))
    expected = (neighbors(before[:9], 4)[:, :, None] == neighbors(after[:9], 4)[:, None]).any(2).mean()
    assert neighbors_kept(before, after, [0] * 9 + [1, 1, 2]) == pytest.approx(expected)
    with pytest.raises(ValueError, match="fewer than 3 cells"):
        neighbors_kept(before, after, np.arange(12) // 2)
    with pytest.raises(ValueError, match="12 and 11 rows"):
        neighbors_kept(before, after[1:])


@given(st.integers(2, 30).flatmap(lambda n: arrays(int, (2, n, 2), elements=st.integers(0, 3))), st.integers(-6, 6))
def test_foscttm_is_the_mean_rank_with_ties_halved_in_any_units(pair, power):
    squares = ((pair[0][:, None] - pair[1]) ** 2).sum(2)
    expected = np.mean([np.diag(rankdata(squares, axis=axis)) - 1 for axis in (0, 1)]) / (len(squares) - 1)
    assert foscttm(*pair * 10.0**power) == pytest.approx(expected)


def test_foscttm_at_its_ends(rng):
    x = rng.normal(size=(700, 3))
    assert foscttm(x, x) == 0
    assert foscttm(0 * x, 0 * x) == 0.5
    assert foscttm(x, rng.permutation(x)) == pytest.approx(0.5, abs=0.03)
    with pytest.raises(ValueError, match="same cells in one space"):
        foscttm(x, x[:, :2])
    with pytest.raises(ValueError, match="at least 2"):
        foscttm(x[:1], x[:1])


def test_foscttm_has_linear_memory_and_its_sample_no_bias(rng):
    x = rng.normal(size=(5000, 2))
    y = x + rng.normal(0, 0.5, x.shape)
    tracemalloc.start()
    whole = foscttm(x, y, max_cells=None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 5000**2 / 2
    assert np.mean([foscttm(x, y, max_cells=300, rng=seed) for seed in range(20)]) == pytest.approx(whole, rel=0.06)


@pytest.mark.parametrize("reference", [None, 1])
def test_label_transfer_equals_scikit_learn(rng, reference):
    labels, batches = (rng.random(400) < 0.25).astype(int), rng.integers(3, size=400)
    points, predicted = rng.normal(size=(400, 3)) + labels[:, None], np.full(400, -1)
    for batch in {0, 1, 2} - {reference}:
        voters = batches != batch if reference is None else batches == reference
        model = KNeighborsClassifier(15).fit(points[voters], labels[voters])
        predicted[batches == batch] = model.predict(points[batches == batch])
    truth, predicted = labels[predicted >= 0], predicted[predicted >= 0]
    plain, balanced = (
        label_transfer_accuracy(points * 1e-7, labels, batches, reference=reference, balanced=b) for b in (False, True)
    )
    assert plain == pytest.approx(np.mean(truth == predicted))
    assert balanced == pytest.approx(balanced_accuracy_score(truth, predicted))


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_the_nearest_voter_breaks_a_tie(names):
    labels = [names[0], names[1], names[0]]
    assert label_transfer_accuracy([0, 3, 1], labels, [0, 0, 1], reference=0, n_neighbors=2) == 1
    assert label_transfer_accuracy([0, 3, 2], labels, [0, 0, 1], reference=0, n_neighbors=2) == 0


def test_unlabelled_cells_and_private_types_are_not_scored():
    points, batches = [0, 10, 0.1, 0.11, 10.1, 50], [0, 0, 1, 0, 1, 1]
    assert label_transfer_accuracy(points, ["a", "b", "a", None, "b", "private"], batches, n_neighbors=1) == 1


def test_a_sample_never_misses_a_rare_type(rng):
    labels = np.repeat([0, 1], [3000, 4])
    points, batches = rng.normal(size=(3004, 2)), np.arange(3004) % 2
    assert label_transfer_accuracy(points, labels, batches, balanced=True, max_cells=20) == 0.5
    assert label_transfer_accuracy(points, labels, batches, max_cells=20) == pytest.approx(3000 / 3004)


def test_label_transfer_with_too_few_voters_or_none():
    points, batches = [0, 0.1, 0.2, 0.3], ["x", "y", "y", "y"]
    with pytest.warns(UserWarning, match="only 1 labelled cells"):
        assert label_transfer_accuracy(points, ["a"] * 4, batches) == 1
    with pytest.raises(ValueError, match="No label occurs in two batches"):
        label_transfer_accuracy(points, batches, batches)
    with pytest.raises(KeyError, match="'z' is not one of the batches"):
        label_transfer_accuracy(points, ["a"] * 4, batches, reference="z")
