import numpy as np
import pytest
from helpers import clouds, neighbors
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from cellferry.ot import nearest_neighbors
from cellferry.ot._neighbors import not_itself, rough_neighbors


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
    found = rough_neighbors(points, 15, (not_itself(20_000),))
    assert (found[:, :, None] == neighbors(points)[:, None]).any(2).mean() > 0.9
