"""Distances along a graph: of nearest neighbours, of a mesh, or any other."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csgraph

from .._log import warn
from .._settings import settings
from ._checks import as_points, require_count, require_finite
from ._costs import MatrixCost, PointCloud
from ._kernel import Ban
from ._neighbors import cheapest, nearest_neighbors
from ._pairs import squared_distances
from ._types import Array, Device

N_NEIGHBORS = 15
_BRIDGES = 5


def neighbor_graph(points: ArrayLike, *, n_neighbors: int = N_NEIGHBORS, device: Device = "cpu") -> sparse.csr_matrix:
    """The symmetric graph of nearest neighbours, with Euclidean lengths.

    Parts that it would leave apart are joined by their shortest links, so every distance along it is finite.
    """
    points = as_points(points, "points")
    require_count(n_neighbors, "n_neighbors")
    n, k = len(points), min(n_neighbors, len(points) - 1)
    if not k:
        return sparse.csr_matrix((1, 1))
    i, j = np.repeat(np.arange(n), k), nearest_neighbors(points, k=k, device=device)[0].ravel()
    while True:
        graph = _linked(points, i, j)
        count, parts = csgraph.connected_components(graph, directed=False)
        if count == 1:
            return graph
        partners, gaps = cheapest(PointCloud(points, points).banning(Ban(parts, parts, equal=True)), 1, device)
        order = np.lexsort((gaps[:, 0], parts))
        ends = order[np.arange(n) - np.searchsorted(parts[order], parts[order]) < _BRIDGES]
        i, j = np.append(i, ends), np.append(j, partners[ends, 0])


def mesh_graph(vertices: ArrayLike, faces: ArrayLike) -> sparse.csr_matrix:
    """The edges of a mesh with their lengths. `faces` lists each polygon's vertices in turn."""
    vertices, faces = as_points(vertices, "vertices"), np.asarray(faces)
    if (
        faces.ndim != 2
        or faces.dtype.kind not in "iu"
        or not faces.size
        or not 0 <= faces.min() <= faces.max() < len(vertices)
    ):
        raise ValueError(f"faces must be a 2-D array of vertex numbers from 0 to {len(vertices) - 1}.")
    return _linked(vertices, faces.ravel(), np.roll(faces, 1, axis=1).ravel())


def geodesic_distances(graph: Any, sources: ArrayLike | None = None) -> Array:
    """Shortest paths from `sources` (all nodes) to every node, along the edges of a sparse matrix of lengths.

    Nodes with no path between them count as far apart as the farthest that have one; with `sources`, that is estimated.
    """
    graph = _as_graph(graph)
    if sources is not None and (mask := np.asarray(sources)).dtype == bool:
        if mask.shape != graph.shape[:1]:
            raise ValueError(f"As a mask, sources must have {graph.shape[0]} entries, but has shape {mask.shape}.")
        sources = np.flatnonzero(mask)
    n, count = graph.shape[0], graph.shape[0] if sources is None else np.size(sources)
    settings.require_memory(8.0 * count * n, f"A table of {count} × {n} paths", "Embed the graph with landmark_mds")
    paths = csgraph.dijkstra(graph, indices=sources)
    return _capped(paths, _diameter(graph) if sources is not None and np.isinf(paths).any() else 0)


def geodesic_cost(x: ArrayLike, y: ArrayLike, *, n_neighbors: int = N_NEIGHBORS, device: Device = "cpu") -> MatrixCost:
    """The squared length of the shortest path from each of `x` to each of `y`, on their joint neighbour graph."""
    cloud = PointCloud(x, y)
    n, m = cloud.shape
    settings.require_memory(8.0 * n * (n + m), f"A geodesic {n} × {m} cost", "Solve on the points of landmark_mds")
    graph = neighbor_graph(np.concatenate([cloud.x, cloud.y]), n_neighbors=n_neighbors, device=device)
    return MatrixCost(geodesic_distances(graph, np.arange(n))[:, n:] ** 2)


def landmark_mds(graph: Any, *, n_components: int = 10, n_landmarks: int = 100) -> Array:
    """Points whose Euclidean distances approximate the geodesics of `graph`, in time linear in its edges.

    Each landmark is the node farthest from those before it. They are placed by classical scaling, and all other
    nodes by their distances to them. There are fewer than `n_components` columns if fewer suffice.
    """
    graph = _as_graph(graph)
    require_count(n_components, "n_components")
    require_count(n_landmarks, "n_landmarks")
    n, count = graph.shape[0], min(n_landmarks, graph.shape[0])
    settings.require_memory(8.0 * count * n, f"A table of {count} × {n} paths", "Lower n_landmarks")
    parts = csgraph.connected_components(graph, directed=False)[1]
    sizes = np.bincount(parts)[parts]
    # Stray nodes are the farthest of all, and would use up the landmarks.
    eligible = sizes >= min(n / count, sizes.max())
    if stray := np.count_nonzero(~eligible):
        warn(f"{stray} nodes are in parts of the graph too small for a landmark, so their coordinates mean nothing.")
    paths, landmarks, gaps = np.empty((count, n)), [], csgraph.dijkstra(graph, indices=eligible.argmax())
    for row in paths:
        landmarks.append(int(np.where(eligible, gaps, -1).argmax()))
        row[:] = csgraph.dijkstra(graph, indices=landmarks[-1])
        gaps = np.minimum(gaps, row) if len(landmarks) > 1 else row
    squares = _capped(paths) ** 2
    squares -= squares[:, landmarks].mean(1, keepdims=True)
    squares -= squares.mean(0)
    values, axes = np.linalg.eigh(-squares[:, landmarks] / 2)
    kept = np.flatnonzero(values > 1e-9 * values[-1])[::-1][:n_components]
    return squares.T @ (axes[:, kept] / (-2 * np.sqrt(values[kept]))) if len(kept) else np.zeros((n, 1))


def _linked(points: Array, i: Array, j: Array) -> sparse.csr_matrix:
    n = len(points)
    graph = sparse.csr_matrix((np.ones(2 * len(i)), (np.append(i, j), np.append(j, i))), (n, n))
    lengths = np.sqrt(squared_distances(points, points, np.repeat(np.arange(n), np.diff(graph.indptr)), graph.indices))
    graph.data = np.maximum(lengths, 1e-300)  # scipy would drop the edge between two equal points
    return graph


def _as_graph(graph: Any) -> sparse.csr_matrix:
    """Edges in both directions; one that is listed twice takes the greater length."""
    if not sparse.issparse(graph) or graph.shape[0] != graph.shape[1] or not graph.shape[0]:
        raise ValueError("A graph must be a square sparse matrix of edge lengths, such as obsp['distances'].")
    graph = sparse.csr_matrix(graph, dtype=float, copy=True)
    require_finite(graph.data, "The graph")
    if graph.data.min(initial=0) < 0:
        raise ValueError("The graph has edges of negative length.")
    graph.data = np.maximum(graph.data, 1e-300)
    return graph.maximum(graph.T)


def _diameter(graph: sparse.csr_matrix) -> float:
    """The longest path from the far end of any part, which is at least half the longest of all."""
    parts = csgraph.connected_components(graph, directed=False)[1]
    gaps = np.zeros(len(parts))
    for _ in range(2):
        order = np.argsort(-gaps)
        gaps = csgraph.dijkstra(graph, indices=order[np.unique(parts[order], return_index=True)[1]], min_only=True)
    return float(gaps.max())


def _capped(paths: Array, least: float = 0) -> Array:
    return np.minimum(paths, paths.max(where=paths < np.inf, initial=least), out=paths)
