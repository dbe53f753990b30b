"""The distances within one set of points, as an operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg
from scipy.spatial.distance import cdist

from ..._settings import settings
from .._checks import as_dense, as_points, require_choice, require_finite
from .._costs import on_sphere
from .._geodesic import geodesic_distances, neighbor_graph
from .._threads import blocks, run_all
from .._types import Array, Device

GeometryMetric = Literal["sqeuclidean", "euclidean", "cosine", "correlation", "geodesic", "precomputed"]
_SKETCH_FROM, _ROUGH_RANK, _EXACT_RANK = 512, 46, 64
_FIRST_PROBES, _PROBES = 32, 6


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

    def sketch(self) -> Geometry:
        """A close copy that is quicker to apply, if there is one."""
        return self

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
        self._matrix, self._factor = _symmetric(matrix, name), 1.0
        self._derived: dict[str, Array] = {}  # shared with scaled copies

    def __len__(self) -> int:
        return len(self._matrix)

    def apply(self, values: Array) -> Array:
        if values.dtype == np.float32 and "single" not in self._derived:
            self._derived["single"] = self._matrix.astype(np.float32)
        product = matmul(self._derived["single"] if values.dtype == np.float32 else self._matrix, values)
        product *= self._factor
        return product

    def apply_squared(self, weights: Array) -> Array:
        if "squares" not in self._derived:
            self._derived["squares"] = np.square(self._matrix)
        return self._factor**2 * (self._derived["squares"] @ weights)

    def take(self, points: Array) -> MatrixGeometry:
        part = copy(self)
        part._matrix, part._derived = self._matrix[np.ix_(points, points)], {}
        return part

    def scaled(self, factor: float) -> MatrixGeometry:
        other = copy(self)
        other._factor *= float(factor)
        return other

    def to_dense(self) -> Array:
        return self._matrix * self._factor

    def sketch(self) -> Geometry:
        if len(self) < _SKETCH_FROM:
            return self
        approximation, share = self._leading(_ROUGH_RANK, np.float32, rounds=2)
        return approximation if share > 0.995 else self

    def factored_if_exact(self) -> Geometry:
        """The same matrix as factors, if its rank is low, as that of squared Euclidean distances is."""
        if len(self) < 4 * _EXACT_RANK:
            return self
        step = len(self) // (_EXACT_RANK + 8)
        spectrum = np.sort(np.abs(np.linalg.eigvalsh(self._matrix[::step, ::step])))
        if spectrum[-_EXACT_RANK] > 1e-6 * spectrum[-1]:
            return self
        factored, share = self._leading(_EXACT_RANK, np.float64, rounds=1)
        return factored if share > 1 - 1e-11 else self

    def _leading(self, rank: int, dtype: Any, rounds: int) -> tuple[Geometry, float]:
        """The leading eigenvectors by random projection, and the share of the sum of squares that they hold."""
        values, axes = leading_axes(self.apply, len(self), rank, dtype, rounds)
        if not len(values):
            return self, 0.0
        factored = FactoredGeometry(axes * np.sqrt(len(self)), np.diag(values / len(self)))
        return factored, float(values @ values / self.apply_squared(np.ones(len(self))).sum())


def leading_axes(apply: Callable[[Array], Array], n: int, rank: int, dtype: Any, rounds: int) -> tuple[Array, Array]:
    """Up to `rank` eigenvalues of a symmetric operator, largest in size first, and their vectors."""
    span = np.random.default_rng(0).standard_normal((n, min(n, rank)), dtype)
    for _ in range(rounds):
        span = orthonormal(apply(span))
    values, axes = np.linalg.eigh((span.T @ apply(span)).astype(float))
    sizes = np.abs(values)
    kept = np.argsort(-sizes)[: np.count_nonzero(sizes > max(1e-7, 50 * np.finfo(dtype).eps) * sizes.max())]
    return values[kept], span @ axes[:, kept]


def matmul(left: Array, right: Array) -> Array:
    """left @ right on the package's own threads."""
    out = np.empty((len(left), *right.shape[1:]), np.result_type(left, right))
    run_all(lambda rows: np.matmul(left[rows], right, out=out[rows]), blocks(len(left), max(300, len(left) // 8 + 1)))
    return out


def orthonormal(columns: Array) -> Array:
    """A basis of their span."""
    return linalg.qr(columns, mode="economic", check_finite=False)[0]


def carried(x: Geometry, plan: Array, y: Geometry, error: float) -> Array:
    """Dx P Dy, to a root mean square `error`.

    Three smoothing operators in a row leave little but a few directions, which random projections find at a
    fraction of the price. Further projections measure what they miss, and while it is too much they double.
    """
    rng, images = np.random.default_rng(0), np.empty((len(x), 0), plan.dtype)
    while min(plan.shape) >= _SKETCH_FROM and images.shape[1] < min(plan.shape) / 20:
        probes = rng.standard_normal((len(y), max(_FIRST_PROBES, images.shape[1])), plan.dtype)
        images = np.hstack([images, x.apply(matmul(plan, y.apply(probes)))])
        span, spare = orthonormal(images[:, :-_PROBES]), images[:, -_PROBES:]
        if np.sum((spare - span @ (span.T @ spare)) ** 2, dtype=float) <= error**2 * plan.size * _PROBES:
            return matmul(span, y.apply(matmul(plan.T, x.apply(span))).T)
    return x.apply(y.apply(plan.T).T)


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
    if not np.isfinite(size := np.abs([matrix.max(), matrix.min()]).max()):
        require_finite(matrix, name)
    # Tiles, because reading a large matrix by columns is slow.
    tiles = [(i, j) for i in blocks(len(matrix), 128) for j in blocks(i.stop, 128)]
    gap = max(np.abs(matrix[i, j] - matrix[j, i].T).max() for i, j in tiles)
    if gap > 1e-5 * size:
        raise ValueError(f"{name} must be symmetric, but differs from its transpose by up to {gap:.3g}.")
    return matrix
