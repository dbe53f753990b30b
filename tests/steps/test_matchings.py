import numpy as np
import pytest
from helpers import clouds
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist

from cellferry.steps import BalancedNeighbors, MutualNeighbors, Pair
from cellferry.steps._fuzzy import memberships
from cellferry.steps._transport import feasible_weights
from cellferry.steps._vectors import nearest_matched


def nearest(distances, k):
    return (distances.argsort(1).argsort(1) < k) & np.isfinite(distances)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@given(n=st.integers(1, 90), m=st.integers(1, 90), k=st.integers(1, 30), labelled=st.booleans())
def test_equal_brute_force(metric, n, m, k, labelled):
    x, y = clouds(n, m, 4, k)
    distances, labels = cdist(x, y, metric), None
    if labelled:
        a, b = labels = np.arange(n) % 4 - 1, np.arange(m) % 3
        distances[(a[:, None] != b) & (a[:, None] >= 0)] = np.inf
    forward = nearest(distances, k)
    for kind, truth in ((BalancedNeighbors, forward), (MutualNeighbors, forward & nearest(distances.T, k).T)):
        coupling = kind(k, metric).match(Pair(x, y, labels))
        np.testing.assert_allclose(coupling.to_dense(), truth / max(truth.sum(), 1))
        assert coupling.cost == pytest.approx(distances[truth].sum() / max(truth.sum(), 1))


def test_pynndescent_serves_other_metrics():
    x, y = clouds(300, 400)
    distances = cdist(x, y, "cityblock")
    coupling = BalancedNeighbors(5, "manhattan")(x, y)
    assert (coupling.to_dense() > 0)[nearest(distances, 5)].mean() > 0.98
    assert coupling.cost == pytest.approx(distances[nearest(distances, 5)].mean(), rel=0.01)


@given(seed=st.integers(0, 500))
def test_weights_are_umaps_within_each_batch(seed):
    rng = np.random.default_rng(seed)
    distances, codes = (
        sparse.random(30, 30, 0.6, "csr", rng=rng) * 10.0 ** rng.integers(-6, 6),
        np.repeat([0, 1, 2], 10),
    )
    weights, dense = memberships(distances, codes).toarray(), distances.toarray()
    for row, batch in np.ndindex(30, 3):
        if len(edges := np.flatnonzero((dense[row] > 0) & (codes == batch))):
            w, gaps = weights[row, edges], dense[row, edges] - dense[row, edges].min()
            assert w[gaps.argmin()] == 1
            assert w.sum() == pytest.approx(np.log2(len(edges) + 1), abs=1e-3)
            np.testing.assert_allclose(w, w.min() ** (gaps / (gaps.max() or 1)), atol=1e-9)


def test_an_unmatched_cell_follows_the_graph_not_the_straight_line():
    turn = np.linspace(0, 1.9 * np.pi, 100)  # a ring with a gap: its ends are close, but far along the graph
    points = np.vstack([np.column_stack([np.cos(turn), np.sin(turn)]), [[-2, 0], [-2.05, 0]], [[5, 5]]])
    distances = cdist(points, points)
    graph, codes = sparse.csr_matrix(distances * (distances < 0.1)), np.append(np.zeros(102, int), 1)
    guides = nearest_matched(graph, np.isin(np.arange(103), [0, 61]), points, codes)
    np.testing.assert_array_equal(guides[:100], np.array([0, 61])[shortest_path(graph)[:100, [0, 61]].argmin(1)])
    assert guides[99] == 61
    assert list(guides[100:]) == [61, 61, 102]  # an island; and a batch with no match


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=20), st.lists(st.integers(-1, 3), min_size=1, max_size=20))
def test_weights_under_labels_are_those_of_an_allowed_plan(source, target):
    source, target = np.array(source), np.array(target)
    allowed = (source[:, None] == target) | (source[:, None] < 0) | (target < 0)
    plan = allowed / np.maximum(allowed.sum(1, keepdims=True), 1) / len(source)
    a, b = feasible_weights(source, target)
    np.testing.assert_allclose(a, plan.sum(1))
    np.testing.assert_allclose(b, plan.sum(0))
