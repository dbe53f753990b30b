import numpy as np
import pytest
from helpers import clouds, neighbors
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from cellferry.ot import PointCloud, nearest_neighbors
from cellferry.ot._neighbors import cheapest, not_itself
from cellferry.ot._rough_search import rough_neighbors


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "correlation"])
@given(n=st.integers(1, 100), m=st.integers(1, 400), share=st.floats(0, 1))
def test_equals_brute_force(metric, n, m, share):
    (x, y), k = clouds(n, m, 6, n), max(1, int(share * m))
    indices, distances = nearest_neighbors(x, y, k=k, metric=metric)
    np.testing.assert_array_equal(indices, cdist(x, y, metric).argsort()[:, :k])
    np.testing.assert_allclose(distances, np.sort(cdist(x, y, metric))[:, :k], atol=1e-12)


def test_is_exact_where_float32_cannot_tell_the_points_apart():
    x = clouds(600, d=3)[0] * 1e-2 + np.repeat([[0], [1e3]], 300, axis=0)
    np.testing.assert_array_equal(nearest_neighbors(x, k=10)[0], cdist(x, x).argsort()[:, 1:11])


def test_a_copy_is_a_neighbour_but_the_point_itself_is_not():
    indices, distances = nearest_neighbors(np.zeros((30, 2)), k=29)
    assert (indices != np.arange(30)[:, None]).all()
    assert not distances.any()
    with pytest.raises(ValueError, match="only 29"):
        nearest_neighbors(np.zeros((30, 2)), k=30)


def test_the_rough_search_finds_most_neighbours():
    rng = np.random.default_rng(0)
    points = ((rng.normal(size=(20, 8))[rng.integers(20, size=20_000)] + rng.normal(size=(20_000, 8)) / 2) / 3).astype(
        "f4"
    )
    found = rough_neighbors(points, points, 15, (not_itself(20_000),), "cpu")
    assert (found[:, :, None] == neighbors(points)[:, None]).any(2).mean() > 0.9


@pytest.mark.parametrize("shift", [0, 3])
def test_a_rough_search_between_sets_serves_rare_types_and_leaves_no_list_short(shift):
    rng = np.random.default_rng(0)
    centres = 3 * rng.normal(size=(9, 20))
    kinds = [np.append(np.full(12, 8), rng.integers(8, size=n - 12)) for n in (5000, 14_000)]
    x, y = (centres[own] + rng.normal(size=(len(own), 20)) for own in kinds)
    y += shift
    labels = np.where(np.arange(5000) >= 4990, 0, -1), np.where(np.arange(14_000) % 1000, 1, 0)
    found, costs = cheapest(PointCloud(x, y).within_labels(*labels), 10, roughly=True)
    truth = cdist(x[:1000], y).argsort()[:, :10]
    hits = (found[:1000, :, None] == truth[:, None]).any(2)
    assert hits.mean() > 0.98
    assert hits[:12].mean() > 0.95
    assert (found >= 0).all()
    assert (labels[1][found[4990:]] == 0).all()
    np.testing.assert_allclose(costs, ((x[:, None] - y[found]) ** 2).sum(2))
