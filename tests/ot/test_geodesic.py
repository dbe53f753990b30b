"""Distances along graphs, against shapes whose geodesics are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist

import cellferry as cf
from cellferry.ot import geodesic_cost, geodesic_distances, landmark_mds, mesh_graph, neighbor_graph


def arc(angles):
    return np.column_stack([np.cos(angles), np.sin(angles)])


def test_the_geodesic_cost_follows_an_arc():
    own, other = np.linspace(0, 5.5, 120), np.linspace(0.01, 5.4, 100)
    cost = geodesic_cost(arc(own), arc(other), n_neighbors=6)
    np.testing.assert_allclose(np.sqrt(cost.to_dense()), np.abs(own[:, None] - other), atol=0.01)
    assert np.all(np.diff(cf.ot.solve(cost=cost, epsilon=0).barycenters(other)) > -1e-9)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_geodesics_are_finite_and_no_shorter_than_straight_lines(seed, k):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(40, 3)) + 50 * rng.normal(size=(4, 3))[rng.integers(4, size=40)]
    points[1] = points[0]
    paths, lines = geodesic_distances(neighbor_graph(points, n_neighbors=k)), cdist(points, points)
    assert paths[0, 1] < 1e-100
    assert np.all(paths >= lines - 1e-9)
    np.testing.assert_allclose(paths, paths.T)


def test_nodes_without_a_path_are_as_far_as_the_farthest():
    graph = sparse.csr_matrix(([1.0, 2.0], ([0, 1], [1, 2])), (4, 4))
    assert geodesic_distances(graph)[0].tolist() == [0, 1, 3, 3]


def test_landmarks_embed_a_path_exactly():
    places = np.cumsum(np.random.default_rng(0).random(200))
    points = landmark_mds(sparse.diags(np.diff(places), 1), n_landmarks=5)
    assert points.shape == (200, 1)
    np.testing.assert_allclose(cdist(points, points), np.abs(places[:, None] - places), atol=1e-8)


def test_a_rolled_mesh_is_unrolled_and_matched_to_the_flat_one():
    rng = np.random.default_rng(0)
    flat = np.indices((30, 14)).reshape(2, -1).T / 6 + 0.03 * rng.normal(size=(420, 2))
    faces = Delaunay(flat).simplices
    faces = faces[np.ptp(flat[faces], axis=1).max(1) < 0.4]
    points = landmark_mds(mesh_graph(np.column_stack([arc(flat[:, 0]), flat[:, 1]]), faces), n_components=2)
    assert np.corrcoef(cdist(points, points).ravel(), cdist(flat, flat).ravel())[0, 1] > 0.995
    genes = (flat > 1.5) + 0.5 * rng.normal(size=(2, 420, 2))
    plan = cf.ot.solve_gromov(points, flat, features=genes, alpha=0.95, rho=1, n_partners=30, epsilon=0.003)
    assert np.median(np.linalg.norm(plan.barycenters(flat) - flat, axis=1)) < 0.15


@pytest.mark.parametrize("graph", [np.ones((3, 3)), sparse.eye(3, 4), -sparse.eye(3), np.nan * sparse.eye(3)])
def test_a_bad_graph_is_refused(graph):
    with pytest.raises(ValueError, match="graph"):
        landmark_mds(graph)


def test_bad_faces_and_large_tables_are_refused(small_budget):
    with pytest.raises(ValueError, match="faces"):
        mesh_graph(np.eye(3), [[0, 1, 3]])
    with pytest.raises(cf.MemoryBudgetError, match="landmark_mds"):
        geodesic_cost(arc(np.arange(200)), arc(np.arange(200)))


def test_unreachable_nodes_are_far_from_a_source_in_a_small_part():
    graph = sparse.block_diag([neighbor_graph(np.arange(40.0)), neighbor_graph(np.arange(3.0) / 100)])
    np.testing.assert_allclose(geodesic_distances(graph, [41]), geodesic_distances(graph)[[41]])


def test_sources_may_be_a_mask():
    graph = neighbor_graph(np.arange(40.0))
    np.testing.assert_array_equal(geodesic_distances(graph, np.arange(40) > 37), geodesic_distances(graph, [38, 39]))


def test_stray_nodes_do_not_use_up_the_landmarks():
    points = np.random.default_rng(0).random((300, 2))
    with pytest.warns(UserWarning, match="120 nodes"):
        placed = landmark_mds(sparse.block_diag([sparse.csr_matrix((120, 120)), neighbor_graph(points)]))
    assert np.isfinite(placed).all()
    assert np.abs(cdist(placed[120:], placed[120:]) - cdist(points, points)).mean() < 0.05
