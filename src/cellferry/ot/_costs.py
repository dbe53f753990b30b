"""Costs as operators: solvers call these few methods, and never ask which kind they hold."""

from abc import ABC, abstractmethod
from copy import copy
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from .._settings import settings
from ._checks import as_dense, as_points, require_choice
from ._devices import kernel_on
from ._kernel import Ban, Kernel, Layout
from ._pairs import squared_distances
from ._threads import blocks, run_all
from ._types import Array, Device, Metric

type Index = slice | Array
ALL = slice(None)
_BLOCK_PAIRS = 2**20
# Beyond this many factors, reading a stored cost is faster than computing it again.
_STORE_ABOVE_DEPTH = 64


class Cost(ABC):
    """The price of moving each source point (a row) to each target point (a column)."""

    shape: tuple[int, int]
    bans: tuple[Ban, ...] = ()
    is_dense: bool = True
    """Whether most pairs are allowed, so that a sample of the points resembles the whole."""
    rounding: float = 3e-7
    """The error of a float32 evaluation, relative to the mean."""

    @abstractmethod
    def kernel(self, epsilon: float, dtype: Any = np.float32, device: Device = "cpu") -> Kernel:
        """exp(-C / epsilon) as an operator; `epsilon` is in the cost's units."""

    @abstractmethod
    def _entries(self, i: Array, j: Array) -> Array:
        """Some pairs, bans aside."""

    @abstractmethod
    def block(self, rows: slice) -> Array:
        """Some rows, bans aside."""

    @abstractmethod
    def _part(self, rows: Index, columns: Index) -> Cost: ...

    @abstractmethod
    def _transposed(self) -> Cost: ...

    @cached_property
    def T(self) -> Cost:
        """The same cost, from the targets to the sources."""
        return self._transposed().banning(*(Ban(ban.columns, ban.rows, ban.equal) for ban in self.bans))

    def take(self, rows: Index = ALL, columns: Index = ALL) -> Cost:
        """The cost between some of the points."""
        return self._part(rows, columns).banning(*(ban.take(rows, columns) for ban in self.bans))

    def banning(self, *bans: Ban) -> Self:
        """This cost with more pairs forbidden."""
        banned = copy(self)
        banned.__dict__.pop("T", None)
        banned.bans = (*self.bans, *bans)
        return banned

    def within_labels(self, source: ArrayLike, target: ArrayLike) -> Self:
        """Forbid pairs whose integer labels differ. A point with a negative label stays free."""
        rows, columns = np.asarray(source), np.asarray(target)
        are_integers = rows.dtype.kind in "iu" and columns.dtype.kind in "iu"
        if not are_integers or (rows.shape, columns.shape) != (self.shape[:1], self.shape[1:]):
            raise ValueError(f"Labels must be integer vectors of lengths {self.shape[0]} and {self.shape[1]}.")
        codes = np.unique(np.concatenate([rows, columns]), return_inverse=True)[1]
        rows, columns = np.where(rows < 0, -1, codes[: len(rows)]), np.where(columns < 0, -1, codes[len(rows) :])
        return self.banning(Ban(rows, columns, equal=False))

    def entries(self, i: Array, j: Array) -> Array:
        """The costs of the pairs (i[k], j[k]), infinite where forbidden."""
        values = self._entries(i, j)
        for ban in self.bans:
            values[ban.covers(i, j)] = np.inf
        return values

    def to_dense(self) -> Array:
        """The matrix, infinite where a pair is forbidden."""
        n, m = self.shape
        settings.require_memory(8.0 * n * m, f"A dense {n} × {m} cost", "Use fewer points")
        values = np.array(self.block(ALL), float)
        for ban in self.bans:
            values[ban.covers(np.arange(n)[:, None], np.arange(m))] = np.inf
        return values

    def stored_if_faster(self) -> Cost:
        """The form of this cost that is quickest to read many times."""
        return self

    def mean(self, a: Array, b: Array) -> float:
        """The weighted mean size of the finite costs, bans aside: the unit of epsilon and rho."""

        def sums(rows: slice) -> tuple[float, float]:
            values = np.abs(self.block(rows))
            if np.isfinite(total := a[rows] @ values @ b):
                return total, a[rows].sum() * b.sum()
            finite = np.isfinite(values)
            return a[rows] @ np.where(finite, values, 0) @ b, a[rows] @ finite @ b

        with np.errstate(invalid="ignore"):
            total, weight = np.sum([sums(rows) for rows in self.row_blocks()], axis=0)
        return float(total / weight) if weight else 0.0

    def row_means(self, epsilon: float, log_v: Array, dtype: Any, device: Device) -> Array:
        """Each row's mean cost under the kernel's shares."""

        def means(rows: slice) -> Array:
            shares = self.take(rows).kernel(epsilon, dtype, device).shares(log_v)
            return np.einsum("ij,ij->i", shares, np.where(shares > 0, self.block(rows), 0))

        return np.concatenate(run_all(means, self.row_blocks()))

    def row_blocks(self) -> list[slice]:
        """Runs of rows whose `block` is small."""
        return blocks(self.shape[0], max(64, _BLOCK_PAIRS // self.shape[1]))


class FactoredCost(Cost):
    """C = rows[:, None] + columns - unit * left @ right.T, with factors of order 1.

    With `root`, the last term is + unit * sqrt(left @ right.T).
    """

    def __init__(
        self,
        left: Array,
        right: Array,
        rows: Array | None = None,
        columns: Array | None = None,
        *,
        unit: float = 1.0,
        root: bool = False,
    ) -> None:
        self.shape = len(left), len(right)
        self.left, self.right, self.unit, self.root = left, right, unit, root
        self.rows = np.zeros(len(left)) if rows is None else rows
        self.columns = np.zeros(len(right)) if columns is None else columns
        if root:  # a root magnifies the rounding of small distances
            self.rounding = 1e-5

    def kernel(self, epsilon: float, dtype: Any = np.float32, device: Device = "cpu") -> Kernel:
        return kernel_on(device, self.layout(dtype), epsilon)

    def layout(self, dtype: Any) -> Layout:
        """This cost as a device computes it."""
        left, right = self.left.astype(dtype, copy=False), self.right.astype(dtype, copy=False)
        return Layout("root" if self.root else "product", left, right, self.unit, self.rows, self.columns, self.bans)

    def _entries(self, i: Array, j: Array) -> Array:
        def values(part: slice) -> Array:
            products = np.einsum("kd,kd->k", self.left.take(i[part], 0), self.right.take(j[part], 0), dtype=float)
            return self.rows.take(i[part]) + self.columns.take(j[part]) + self._core(products)

        return np.concatenate([np.empty(0), *run_all(values, blocks(len(i), 2**17 // (self.left.shape[1] + 8)))])

    def stored_if_faster(self) -> Cost:
        # The float64 matrix, its float32 copy, and the same for its transpose.
        if self.left.shape[1] <= _STORE_ABOVE_DEPTH or 24.0 * self.shape[0] * self.shape[1] > settings.memory_budget:
            return self
        return MatrixCost(self.block(ALL)).banning(*self.bans)

    def mean(self, a: Array, b: Array) -> float:
        if self.root:
            return super().mean(a, b)
        a, b = a / a.sum(), b / b.sum()
        return abs(float(a @ self.rows + b @ self.columns - self.unit * (a @ self.left) @ (b @ self.right)))

    def row_means(self, epsilon: float, log_v: Array, dtype: Any, device: Device) -> Array:
        if self.root:
            return super().row_means(epsilon, log_v, dtype, device)
        offset = self.columns.mean()
        values = np.column_stack([self.right, (self.columns - offset) / self.unit])
        means = self.kernel(epsilon, dtype, device).average(log_v, values).astype(float)
        return self.rows + offset + self.unit * (means[:, -1] - np.einsum("id,id->i", self.left, means[:, :-1]))

    def _core(self, products: Array) -> Array:
        if self.root:
            np.sqrt(np.abs(products, out=products), out=products)
        products *= self.unit if self.root else -self.unit
        return products

    def block(self, rows: slice) -> Array:
        values = self._core(self.left[rows].astype(float, copy=False) @ self.right.T)
        values += self.rows[rows, None]
        values += self.columns
        return values

    def _part(self, rows: Index, columns: Index) -> Cost:
        terms = self.left[rows], self.right[columns], self.rows[rows], self.columns[columns]
        return FactoredCost(*terms, unit=self.unit, root=self.root)

    def _transposed(self) -> Cost:
        return FactoredCost(self.right, self.left, self.columns, self.rows, unit=self.unit, root=self.root)


class PointCloud(FactoredCost):
    """The cost between two sets of points, which is never stored.

    `metric` is "sqeuclidean", "euclidean", "cosine" (1 - cosine) or "correlation" (1 - Pearson's r).
    """

    def __init__(self, x: ArrayLike, y: ArrayLike, metric: Metric = "sqeuclidean") -> None:
        require_choice(metric, get_args(Metric), "metric")
        self.x, self.y, self.metric = as_points(x, "x"), as_points(y, "y"), metric
        if self.x.shape[1] != self.y.shape[1]:
            raise ValueError(f"x has {self.x.shape[1]} dimensions and y has {self.y.shape[1]}; they must be equal.")
        p, q = self.placed = on_sphere(self.x, metric, "x"), on_sphere(self.y, metric, "y")
        # Only the product is rounded to float32, and centring each side makes it as small as it can be.
        centre = q.mean(0)
        shift = np.zeros_like(centre) if metric == "euclidean" else p.mean(0) - centre
        p, q = p - (centre + shift), q - centre
        pp, qq = np.einsum("id,id->i", p, p), np.einsum("jd,jd->j", q, q)
        spread = float(pp.mean() + qq.mean()) or float(shift @ shift) or 1.0
        if metric == "euclidean":
            radius = np.sqrt(spread)
            left = np.column_stack([p * (-2 / radius), pp / spread, np.ones(len(p))])
            right = np.column_stack([q / radius, np.ones(len(q)), qq / spread])
            super().__init__(left, right, unit=radius, root=True)
        else:
            rows, columns = pp + 2 * (p @ shift) + shift @ shift, qq - 2 * (q @ shift)
            p /= np.sqrt(spread)
            q /= np.sqrt(spread)
            super().__init__(p, q, rows, columns, unit=2 * spread)

    def _entries(self, i: Array, j: Array) -> Array:
        squares = squared_distances(*self.placed, i, j)
        return np.sqrt(squares) if self.root else squares

    def row_means(self, epsilon: float, log_v: Array, dtype: Any, device: Device) -> Array:
        return np.maximum(super().row_means(epsilon, log_v, dtype, device), 0)

    def _transposed(self) -> Cost:
        flipped = copy(self)
        flipped.x, flipped.y, flipped.placed, flipped.bans = self.y, self.x, self.placed[::-1], ()
        flipped.__dict__.update(vars(super()._transposed()))
        return flipped


def on_sphere(points: Array, metric: Metric, name: str) -> Array:
    """For the angular metrics, points whose squared distances are those metrics; otherwise the points."""
    if metric in ("sqeuclidean", "euclidean"):
        return points
    if metric == "correlation":
        points = points - points[:, :1]  # a constant row must become exactly zero
        points -= points.mean(1, keepdims=True)
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    if not lengths.all():
        kind = "all zero" if metric == "cosine" else "constant"
        raise ValueError(
            f"The {metric} metric is undefined for the {np.sum(lengths == 0)} rows of {name} that are {kind}."
        )
    return points / (lengths * np.sqrt(2))


class MatrixCost(Cost):
    """A given matrix of costs. An entry of +inf forbids its pair. The matrix is not copied, so leave it unchanged."""

    def __init__(self, matrix: ArrayLike) -> None:
        if hasattr(matrix, "nnz"):
            raise TypeError("A sparse cost is ambiguous. Pass a dense one, or SparseCost to forbid the missing pairs.")
        self.matrix = (
            matrix if isinstance(matrix, np.ndarray) and matrix.dtype == np.float32 else as_dense(matrix, "cost")
        )
        self.matrix = np.asarray(self.matrix)
        if self.matrix.ndim != 2 or not self.matrix.size:
            raise ValueError(f"A cost matrix must be a non-empty 2-D array, but has shape {self.matrix.shape}.")
        lowest = self.matrix.min()
        if not lowest > -np.inf:
            raise ValueError("The cost matrix has NaN or -inf.")
        self.shape = self.matrix.shape[0], self.matrix.shape[1]
        self._cores: dict[np.dtype, tuple[Array, float]] = {}

    def kernel(self, epsilon: float, dtype: Any = np.float32, device: Device = "cpu") -> Kernel:
        (n, m), dtype = self.shape, np.dtype(dtype)
        if dtype not in self._cores:
            self._cores[dtype] = self._core(dtype)
        core, unit = self._cores[dtype]
        return kernel_on(
            device, Layout("matrix", core, core[:0, :0], unit, np.zeros(n), np.zeros(m), self.bans), epsilon
        )

    def _entries(self, i: Array, j: Array) -> Array:
        return self.matrix[i, j].astype(float)

    def _core(self, dtype: np.dtype) -> tuple[Array, float]:
        if self.matrix.dtype == dtype:
            return np.ascontiguousarray(self.matrix), 1.0
        sample = self.matrix[:: 1 + len(self.matrix) // 64]
        unit = float(np.max(np.abs(sample), where=sample < np.inf, initial=0)) or 1.0
        core = np.empty(self.shape, dtype)
        with np.errstate(over="ignore"):
            np.multiply(self.matrix, 1 / unit, out=core, casting="same_kind")
        return core, unit

    def block(self, rows: slice) -> Array:
        return self.matrix[rows]

    def _part(self, rows: Index, columns: Index) -> Cost:
        listed = isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray)
        index: Any = (np.asarray(rows)[:, None], columns) if listed else (rows, columns)
        return MatrixCost(self.matrix[index])

    def _transposed(self) -> Cost:
        return MatrixCost(self.matrix.T)
