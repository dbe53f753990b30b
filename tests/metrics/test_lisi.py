import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.neighbors import NearestNeighbors

import cellferry as cf


def sample(n=300, groups=3, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(n) % groups)
    return rng.normal(size=(n, 5)) + 0.7 * labels[:, None], labels


def brute_force(points, labels, perplexity):
    values = []
    for row in cdist(points, points):
        near = np.argsort(row)[1 : 3 * perplexity]
        beta = brentq(lambda b, d=row[near]: entropy(softmax(-b * d)) - np.log(perplexity), 0, 1e5)
        values.append(1 / np.sum(np.bincount(labels[near], softmax(-beta * row[near])) ** 2))
    return np.array(values)


@pytest.mark.parametrize(("n", "perplexity", "effective"), [(300, 30, 30), (300, 4, 4), (20, 30, 6)])
def test_equals_brute_force(n, perplexity, effective):
    points, labels = sample(n)
    found = cf.metrics.lisi(points, labels, perplexity=perplexity)
    np.testing.assert_allclose(found, brute_force(points, labels, effective), rtol=1e-4)


def test_equals_scib_metrics():
    scib = pytest.importorskip("scib_metrics")
    points, labels = sample(500)
    distances, indices = NearestNeighbors(n_neighbors=90).fit(points).kneighbors(points)
    graph = scib.nearest_neighbors.NeighborsResults(indices, distances)
    np.testing.assert_allclose(cf.metrics.lisi(points, labels), scib.lisi_knn(graph, labels), rtol=1e-3)
    assert cf.metrics.batch_lisi(points, labels) == pytest.approx(scib.ilisi_knn(graph, labels), abs=1e-4)
    assert cf.metrics.label_lisi(points, labels) == pytest.approx(scib.clisi_knn(graph, labels), abs=1e-4)


def test_separate_groups():
    points, labels = sample()
    points += 100 * labels[:, None]
    np.testing.assert_allclose(cf.metrics.lisi(points, labels), 1)
    assert cf.metrics.batch_lisi(points, labels) == pytest.approx(0)
    assert cf.metrics.label_lisi(points, labels) == pytest.approx(1)


@pytest.mark.parametrize("points", [np.eye(60), np.ones((60, 3))], ids=["equidistant", "identical"])
def test_equal_distances_give_equal_weights(points):
    expected = 59**2 / (19**2 + 20**2 + 20**2)
    np.testing.assert_allclose(cf.metrics.lisi(points, np.arange(60) % 3), expected)


def test_duplicates_do_not_favour_the_first_batch():
    assert cf.metrics.batch_lisi(np.zeros((1000, 2)), np.repeat(["a", "b"], 500)) > 0.9


def test_a_far_outlier_has_its_own_bandwidth():
    points, labels = sample()
    points[0] += 1000
    np.testing.assert_allclose(cf.metrics.lisi(points, labels), brute_force(points, labels, 30), rtol=1e-4)


def test_unlabelled_cells_and_unused_categories_play_no_part():
    points, labels = sample()
    known = np.arange(300) % 4 > 0
    column = pd.Categorical.from_codes(np.where(known, labels, -1), list("abcde"))
    found = cf.metrics.lisi(points, column)
    assert np.isnan(found[~known]).all()
    np.testing.assert_allclose(found[known], brute_force(points[known], labels[known], 30), rtol=1e-4)
    assert cf.metrics.label_lisi(points, column) == pytest.approx((3 - np.nanmedian(found)) / 2)


def test_a_sample_is_scored_against_all_cells():
    points, labels = sample()
    some, other = (cf.metrics.lisi(points, labels, max_cells=40, rng=seed) for seed in (0, 1))
    scored = ~np.isnan(some)
    assert scored.sum() == 40
    assert (scored != ~np.isnan(other)).any()
    np.testing.assert_allclose(some[scored], cf.metrics.lisi(points, labels)[scored])


@given(st.integers(2, 150), st.integers(1, 4), st.integers(-9, 9), st.integers(0, 99))
def test_bounded_and_free_of_units_order_and_names(n, groups, power, seed):
    points, labels = sample(n, groups, seed)
    order = np.random.default_rng(seed).permutation(n)
    found = cf.metrics.lisi(points, labels, max_cells=50)
    assert 1 - 1e-9 <= np.nanmin(found) <= np.nanmax(found) <= groups + 1e-9
    again = cf.metrics.lisi(points[order] * 10.0**power, [f"x{9 - label}" for label in labels[order]], max_cells=50)
    np.testing.assert_allclose(again, found[order], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batches": [0, 1]}, "one value for each of the 6 cells"),
        ({"batches": "sample"}, "is the text 'sample'"),
        ({"batches": [0, 1, 0, 1, None, None]}, r"missing \(NaN\) for 2 cells"),
        ({"batches": [0] * 6}, "at least 2 different batches"),
        ({"points": np.full((6, 2), np.nan)}, "12 NaN"),
        ({"perplexity": 0}, "perplexity must be"),
        ({"max_cells": 0}, "max_cells must be"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        cf.metrics.batch_lisi(**{"points": np.eye(6), "batches": [0, 1] * 3} | change)
