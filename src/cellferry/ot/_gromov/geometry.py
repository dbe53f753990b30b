"""The distances within one set of points, as an operator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from ..._settings import settings
from .._checks import as_dense, as_points, require_choice, require_finite
from .._costs import on_sphere
from .._geodesic import geodesic_distances, neighbor_graph
from .._threads import blocks, run_all
from .._types import Array, Device

GeometryMetric = Literal["sqeuclidean", "euclidean", "cosine", "correlation", "geodesic", "precomputed"]
_SKETCH = 64


class Geometry(ABC):
    """A symmetric matrix D of distances, or of any other relation, between the points of one set."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def apply(self, values: Array) -> Array:
        """D @ values."""

    @abstractmethod
    def apply_squared(self, weights: Array) -> Array:
        """(D * D) @ weights."""

    @abstractmethod
    def take(self, points: Array) -> Geometry:
        """The geometry of some of the points."""

    @abstractmethod
    def scaled(self, factor: float) -> Geometry:
        """factor * D."""

    @abstractmethod
    def to_dense(self) -> Array:
        """D as an array."""

    def size(self, weights: Array) -> float:
        """The weighted root mean square of D."""
        return float(np.sqrt(abs(weights @ self.apply_squared(weights))) / weights.sum())


class FactoredGeometry(Geometry):
    """D = basis @ core @ basis.T, which is never formed. `core` is symmetric, and by default the identity."""

    def __init__(self, basis: ArrayLike, core: ArrayLike | None = None) -> None:
        self.basis = as_points(basis, "basis")
        self.core = np.eye(self.basis.shape[1]) if core is None else _symmetric(core, "core")
        if len(self.core) != self.basis.shape[1]:
            raise ValueError(f"basis has {self.basis.shape[1]} columns, but core has shape {self.core.shape}.")

    @classmethod
    def of_points(cls, points: Array) -> FactoredGeometry:
        """Squared Euclidean distances, whose rank is the dimension plus 2."""
        centred, d = points - points.mean(0), points.shape[1]
        norms = np.einsum("id,id->i", centred, centred)
        spread = norms.mean() or 1.0
        core = np.diag(np.append(np.full(d, -2.0), [0, 0]))
        core[d, d + 1] = core[d + 1, d] = 1
        return cls(np.column_stack([centred / np.sqrt(spread), norms / spread, np.ones(len(points))]), core * spread)

    def __len__(self) -> int:
        return len(self.basis)

    def apply(self, values: Array) -> Array:
        return self.basis @ (self.core @ (self.basis.T @ values))

    def apply_squared(self, weights: Array) -> Array:
        moments = self.core @ ((self.basis.T * weights) @ self.basis) @ self.core
        return np.einsum("id,id->i", self.basis @ moments, self.basis)

    def take(self, points: Array) -> FactoredGeometry:
        return FactoredGeometry(self.basis[points], self.core)

    def scaled(self, factor: float) -> FactoredGeometry:
        return FactoredGeometry(self.basis, self.core * factor)

    def to_dense(self) -> Array:
        _require_square(len(self))
        return self.basis @ self.core @ self.basis.T


class MatrixGeometry(Geometry):
    """A given symmetric matrix."""

    def __init__(self, matrix: ArrayLike, name: str = "A geometry") -> None:
        self.matrix = _symmetric(matrix, name)

    def __len__(self) -> int:
        return len(self.matrix)

    def apply(self, values: Array) -> Array:
        matrix = self._single if values.dtype == np.float32 else self.matrix
        out = np.empty((len(self), *values.shape[1:]), matrix.dtype)
        parts = blocks(len(self), max(256, len(self) // 8 + 1))
        run_all(lambda rows: np.matmul(matrix[rows], values, out=out[rows]), parts)
        return out

    def apply_squared(self, weights: Array) -> Array:
        return self._squares @ weights

    def take(self, points: Array) -> MatrixGeometry:
        return self._unchecked(self.matrix[np.ix_(points, points)])

    def scaled(self, factor: float) -> MatrixGeometry:
        return self._unchecked(self.matrix * factor)

    def to_dense(self) -> Array:
        return self.matrix.copy()

    def factored_if_exact(self) -> Geometry:
        """The same matrix as factors, if its rank is low, as that of squared Euclidean distances is."""
        if len(self) < 4 * _SKETCH:
            return self
        corner = self.matrix[:: len(self) // (2 * _SKETCH), :: len(self) // (2 * _SKETCH)]
        spectrum = np.sort(np.abs(np.linalg.eigvalsh(corner)))
        if spectrum[-_SKETCH] > 1e-6 * spectrum[-1]:
            return self
        span = np.linalg.qr(self.apply(np.random.default_rng(0).normal(size=(len(self), _SKETCH))))[0]
        values, axes = np.linalg.eigh(span.T @ self.apply(span))
        kept = np.abs(values) > 1e-7 * np.abs(values).max()
        if not values[kept] @ values[kept] > (1 - 1e-11) * np.einsum("ij,ij", self.matrix, self.matrix):
            return self
        return FactoredGeometry(span @ axes[:, kept] * np.sqrt(len(self)), np.diag(values[kept] / len(self)))

    @classmethod
    def _unchecked(cls, matrix: Array) -> MatrixGeometry:
        geometry = cls.__new__(cls)
        geometry.matrix = matrix
        return geometry

    @cached_property
    def _single(self) -> Array:
        return self.matrix.astype(np.float32)

    @cached_property
    def _squares(self) -> Array:
        return self.matrix**2


def as_geometry(values: ArrayLike | Geometry, metric: GeometryMetric, name: str, device: Device = "cpu") -> Geometry:
    """The geometry of points under `metric`, or of a matrix if that is "precomputed"."""
    require_choice(metric, get_args(GeometryMetric), "metric")
    if isinstance(values, Geometry):
        return values
    if metric == "precomputed":
        if hasattr(values, "nnz"):
            raise TypeError(f"{name} is sparse, which is ambiguous. For a graph, pass geodesic_distances({name}).")
        return MatrixGeometry(values, name).factored_if_exact()
    points = as_points(values, name)
    if metric not in ("euclidean", "geodesic"):
        return FactoredGeometry.of_points(on_sphere(points, metric, name))
    _require_square(len(points))
    if metric == "euclidean":
        return MatrixGeometry(cdist(points, points))
    return MatrixGeometry(geodesic_distances(neighbor_graph(points, device=device)))


def _require_square(n: int) -> None:
    # The matrix, its squares and a float32 copy.
    settings.require_memory(20.0 * n * n, f"A dense {n} × {n} geometry", "Pass points, such as those of landmark_mds")


def _symmetric(values: Any, name: str) -> Array:
    if len(shape := np.shape(values)) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(f"{name} must be a square matrix, but has shape {shape}.")
    _require_square(shape[0])
    matrix = np.ascontiguousarray(as_dense(values, name))
    require_finite(matrix, name)
    # Tiles, because reading a large matrix by columns is slow.
    tiles = [(i, j) for i in blocks(len(matrix), 256) for j in blocks(i.stop, 256)]
    gap = max(np.abs(matrix[i, j] - matrix[j, i].T).max() for i, j in tiles)
    if gap > 1e-5 * max(matrix.max(), -matrix.min()):
        raise ValueError(f"{name} must be symmetric, but differs from its transpose by up to {gap:.3g}.")
    return matrix
