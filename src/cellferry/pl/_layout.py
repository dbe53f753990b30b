"""Where cells go on the page."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from .._log import info
from ..metrics._sampling import sample_size
from ..metrics._stored import Stored
from ..ot import nearest_neighbors
from ..ot._checks import require_choice
from ..ot._coupling import from_rows
from ..ot._types import Array
from ..steps._fuzzy import fuzzy_union, memberships
from ..steps._layouts import first_layout, umap_layout

type Basis = str | tuple[str, str]
type Components = tuple[int, int]
FIRST_TWO = 1, 2
_NEIGHBORS, _EPOCHS, _MIN_DIST = 15, 200, 0.5
_FITTED_CELLS, _CHECKED_EDGES = 50_000, 5000


@dataclass(frozen=True)
class Layout:
    """Two coordinates for each cell; they are NaN for a cell outside the sample."""

    xy: Array
    name: str


def layout(
    stored: Stored, *, after: bool, basis: Basis, components: Components, order: Array, max_cells: int | None, seed: int
) -> Layout:
    """The cells before or after. A UMAP that must be computed takes the first `max_cells` of `order`."""
    count, is_own = sample_size(len(order), max_cells), isinstance(basis, tuple | list) and len(basis) == 2
    if not is_own:
        require_choice(basis, ("umap", "pca"), "basis, unless it is a pair of keys of obsm,")
    key = basis[after] if is_own else stored.slots.points if after else stored.slots.start
    points = stored.points(key)
    chosen, suffix = _chosen(components, points.shape[1], basis)
    if is_own or points.shape[1] <= 2:
        return Layout(plane(points, chosen), key + suffix)
    # A 3-D result is an embedding already, and a handful of cells have no neighbourhoods.
    if basis == "pca" or points.shape[1] == 3 or count <= _NEIGHBORS:
        return Layout(_principal_plane(points, order[:_FITTED_CELLS], chosen), "PCA" + suffix)
    if stored.adata is not None and _has_umap_of(stored.adata, key):
        info(f"using obsm['X_umap'] for obsm[{key!r}]")
        return Layout(plane(stored.points("X_umap")), "UMAP")
    rows, xy = np.sort(order[:count]), np.full((len(points), 2), np.nan)
    xy[rows] = _umap(points[rows], seed)
    return Layout(xy, "UMAP" if count == len(points) else f"UMAP of {count:,} of {len(points):,} cells")


def layout_of(points: Array, basis: str, rng: np.random.Generator) -> tuple[Array, str]:
    """Two coordinates for each of these points, and what they are."""
    if points.shape[1] <= 2:
        return plane(points), ""
    if basis == "pca" or len(points) <= _NEIGHBORS:
        return _principal_plane(points, slice(None, None, 1 + len(points) // _FITTED_CELLS)), "PCA"
    return _umap(points, int(rng.integers(2**31))), "UMAP"


def _chosen(components: Components, count: int, basis: Basis) -> tuple[Components, str]:
    """The components counted from 0, and what the caption says of them."""
    if np.array_equal(components, FIRST_TWO):
        return (0, 1), ""
    if basis == "umap":
        raise ValueError('components chooses among PCs or your own coordinates, so pass basis="pca" or keys of obsm.')
    if np.shape(components) != (2,) or len({*components} & {*range(1, count + 1)}) != 2:
        raise ValueError(f"components must be two different numbers from 1 to {count}, not {components!r}.")
    first, second = map(int, components)
    return (first - 1, second - 1), f", components {first} and {second}"


def plane(points: Array, chosen: Components = (0, 1)) -> Array:
    """Two of the coordinates; points on a line get a second of zeros."""
    return points[:, chosen] if points.shape[1] > 1 else np.pad(points, ((0, 0), (0, 1)))


def _principal_plane(points: Array, fitted: Any, chosen: Components = (0, 1)) -> Array:
    sample = points[fitted].astype(float)
    axes = np.linalg.eigh(np.cov(sample.T, bias=True))[1][:, ::-1][:, chosen]
    axes *= np.sign(axes[np.abs(axes).argmax(0), [0, 1]])  # so that before and after face the same way
    return points @ axes.astype(points.dtype) - sample.mean(0) @ axes


def _has_umap_of(adata: Any, key: str) -> bool:
    """scanpy records what its graph was built from, but not whether the UMAP is newer: so its edges must be short."""
    built_from = adata.uns.get("neighbors", {}).get("params", {}).get("use_rep")
    if built_from != key or "X_umap" not in adata.obsm or "connectivities" not in adata.obsp:
        return False
    xy, graph = np.asarray(adata.obsm["X_umap"]), sparse.csr_matrix(adata.obsp["connectivities"])
    if not graph.nnz:
        return False
    rng = np.random.default_rng(0)
    edges = rng.integers(graph.nnz, size=_CHECKED_EDGES)
    starts, ends = xy[np.searchsorted(graph.indptr, edges, "right") - 1], xy[graph.indices[edges]]
    lengths, chance = (np.linalg.norm(starts - other, axis=1) for other in (ends, rng.permutation(ends)))
    return bool(np.quantile(lengths, 0.9) < np.median(chance) / 4)


def _umap(points: Array, seed: int) -> Array:
    centred = points - points.mean(0)
    return _cached_umap((centred / (np.abs(centred).mean() or 1)).astype(np.float32).tobytes(), len(points), seed)


@lru_cache(maxsize=4)
def _cached_umap(data: bytes, n: int, seed: int) -> Array:
    """Takes the points as bytes so that the next plot of the same cells finds it in the cache."""
    info(f"computing a UMAP of {n} cells; basis='pca' is quicker")
    points, rng = np.frombuffer(data, np.float32).reshape(n, -1), np.random.default_rng(seed)
    indices, distances = nearest_neighbors(points, k=_NEIGHBORS - 1)
    graph = fuzzy_union(memberships(from_rows(indices, distances, n), np.zeros(n, int)).astype(np.float32))
    return umap_layout(graph, first_layout(points, 2, rng), _MIN_DIST, rng, most_epochs=_EPOCHS)
