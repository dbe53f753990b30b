"""A fused, perhaps unbalanced Gromov-Wasserstein problem: its loss, and the linear problem around a plan."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from ..._settings import settings
from .._costs import Cost, FactoredCost, MatrixCost
from .._coupling import Coupling, SparseCoupling
from .._entropic import EntropicCoupling
from .._problem import Problem
from .._sparse_cost import SparseCost, with_data
from .._threads import blocks
from .._types import Array
from .geometry import FactoredGeometry, Geometry, carried

Divergence = Literal["kl", "l2"]
Regularization = Literal["joint", "independent"]


@dataclass(frozen=True)
class GromovLoss:
    """The terms of the loss, each with its weight, so that they add up to `total`."""

    linear: float
    quadratic: float
    source_marginal: float
    target_marginal: float
    regularization: float

    @property
    def total(self) -> float:
        """What the solver minimises."""
        return sum(getattr(self, term.name) for term in fields(self))


@dataclass(frozen=True)
class Summary:
    """All that the loss needs of a plan P. Every field but `sharpness` is linear in P."""

    rows: Array
    columns: Array
    row_squares: Array
    """(Dx * Dx) @ rows."""
    column_squares: Array
    seen: Array
    """P times the basis of a factored geometry, or P itself."""
    image: Array
    """Dx P Dy, in the same basis."""
    linear: float
    """⟨C, P⟩."""
    sharpness: float = 0.0
    """Σ P log(P / a bᵀ), or for the L2 divergence Σ P², in units of that of a bᵀ."""
    overlap: float = 1.0
    """For the L2 divergence, ⟨P, a bᵀ⟩ in the same units."""

    @cached_property
    def mass(self) -> float:
        return float(self.rows.sum())

    def scaled(self, factor: float) -> Summary:
        """The summary of factor * P, to serve as a start."""
        return Summary(*(getattr(self, part.name) * float(factor) for part in fields(self)))

    def toward(self, other: Summary, share: float) -> Summary:
        """The summary of a mix of two plans."""
        pairs = [(getattr(self, part.name), getattr(other, part.name)) for part in fields(self)]
        return Summary(*(own + share * (theirs - own) for own, theirs in pairs))

    def distortion(self, other: Summary) -> float:
        """Σ (Dx[i, k] - Dy[j, l])² P[i, j] Q[k, l]."""
        cross = np.einsum("ij,ij->i", self.image, other.seen).sum(dtype=float)
        return float(self.row_squares @ other.rows + self.column_squares @ other.columns - 2 * cross)


@dataclass(frozen=True)
class GromovProblem:
    """The problem in units of its mean cost, which is the loss of the independent plan."""

    x: Geometry
    y: Geometry
    base: Problem
    """The weights, epsilon and rho, and the cost between the two sets, with the pairs that it forbids."""
    linear_weight: float
    quadratic_weight: float
    unit: float = 1.0
    """The mean cost in the units that the user sees."""
    total: float = 1.0
    """What the plan is scaled by at the end."""
    divergence: Divergence = "kl"
    regularization: Regularization = "joint"
    support: sparse.csr_matrix | None = None
    """If only some pairs may carry mass, their costs."""
    dtype: Any = np.float32
    slack: float = 0.0
    """An error in the linear costs that is too small to matter."""

    def at(self, epsilon: float) -> GromovProblem:
        """The same problem with another blur."""
        return replace(self, base=replace(self.base, epsilon=epsilon))

    def take(self, rows: Array, columns: Array) -> GromovProblem:
        """The problem between samples of the points, which stand for all."""
        a, b = self.base.a, self.base.b
        a, b = a[rows] * a.sum() / a[rows].sum(), b[columns] * b.sum() / b[columns].sum()
        base = replace(self.base, cost=self.base.cost.take(rows, columns), a=a, b=b)
        return replace(self, x=self.x.take(rows), y=self.y.take(columns), base=base)

    def summarize(self, plan: Coupling, near: Summary | None = None, *, priced: bool = True) -> Summary:
        """One pass over a plan. Unless it is `priced`, its cost counts as 0.

        With stored geometries, only the change from a `near` plan is carried, which takes far fewer directions.
        """
        (rows, columns), cost, linear = plan.marginals, self.base.cost, 0.0
        priced = priced and self.linear_weight > 0
        on_factors = priced and self._cost_is_factored and not isinstance(plan, SparseCoupling)
        pulled = None
        if self._side == "y":
            basis, core = self._factors
            pulled = plan.pull(np.column_stack([basis, cost.right]) if on_factors else basis)  # type: ignore[attr-defined]
            seen, pulled = pulled[:, : len(core)], pulled[:, len(core) :]
            image = self.x.apply(seen) @ core
        elif self._side == "x":
            basis, core = self._factors
            seen = plan.push(basis)
            image = self.y.apply(seen) @ core
        else:
            seen = self._dense(plan)
            error = self.slack / (4 * self.quadratic_weight or 1)
            image = carried(self.x, seen if near is None else seen - near.seen, self.y, error)
            image += 0 if near is None else near.image
        if on_factors:
            assert isinstance(cost, FactoredCost)
            products = np.einsum("id,id", cost.left, plan.pull(cost.right) if pulled is None else pulled)
            linear = cost.rows @ rows + cost.columns @ columns - cost.unit * products
        elif priced and isinstance(plan, SparseCoupling):
            pairs = plan.matrix.tocoo()
            costs = cost.entries(pairs.row, pairs.col)
            linear = pairs.data @ np.where(costs < np.inf, costs, 0)
        elif priced:
            dense = seen if self._side is None else self._dense(plan)
            linear = np.einsum("ij,ij->i", self._finite_cost, dense).sum(dtype=float) / self.linear_weight
        squares = self.x.apply_squared(rows), self.y.apply_squared(columns)
        return Summary(rows, columns, *squares, seen, image, float(linear))

    def change(self, old: Summary, new: Summary) -> float:
        """The share of the mass that moved, as far as the geometries can tell."""
        moved = float(sum(np.abs(new.seen[rows] - old.seen[rows]).sum() for rows in _strips(new.seen)))
        if self._side is None:
            return moved / new.mass
        return moved / ((new.columns if self._side == "y" else new.rows) @ np.abs(self._factors[0]).sum(1) or 1)

    def bend(self, old: Summary, new: Summary) -> float:
        """The loss's curvature from one plan to the other. It is never positive for Euclidean geometries."""
        cross = sum(np.vdot(new.image[i] - old.image[i], new.seen[i] - old.seen[i]) for i in _strips(new.seen))
        rows = (new.row_squares - old.row_squares) @ (new.rows - old.rows)
        columns = (new.column_squares - old.column_squares) @ (new.columns - old.columns)
        return self.quadratic_weight * float(rows + columns - 2 * cross)

    def price(self, fixed: Summary, plan: Summary) -> float:
        """⟨K, P⟩ for the linear cost K around `fixed`, less the part that all pairs share."""
        return self.linear_weight * plan.linear + 2 * self.quadratic_weight * fixed.distortion(plan)

    def around(self, fixed: Summary, *, penalized: bool = True) -> tuple[Problem, float]:
        """The linear problem for one plan while the other is `fixed`, and the part of its cost that all pairs share.

        Without `penalized`, `fixed` only lends its geometry, and its own divergences are ignored.
        """
        base, joint = self.base, self.regularization == "joint"
        if base.is_balanced or not penalized or self.divergence == "l2":
            return replace(base, cost=self._linearized(fixed, 0.0)), 0.0
        sides = zip((fixed.rows, fixed.columns), (base.a, base.b), base.rho, strict=True)
        shift = sum(rho * _information(masses, weights) for masses, weights, rho in sides if rho < np.inf)
        shift += joint * base.epsilon * fixed.sharpness
        rho, epsilon = (base.rho[0] * fixed.mass, base.rho[1] * fixed.mass), base.epsilon * fixed.mass**joint
        return replace(base, cost=self._linearized(fixed, shift), rho=rho, epsilon=epsilon), shift

    def loss(self, p: Summary, q: Summary) -> GromovLoss:
        """The loss of two plans, which bounds from below that of one; pass the same twice for its own."""
        base, kl = self.base, self.divergence == "kl"

        def paired(first: tuple[float, float], second: tuple[float, float], total: float) -> float:
            """The divergence of a product of two measures, each given by its sharpness and its mass or overlap."""
            if kl:
                return first[0] * second[1] + second[0] * first[1] - first[1] * second[1] + total**2
            return (first[0] * second[0] + 1) / 2 - first[1] * second[1]

        def moments(masses: Array, weights: Array) -> tuple[float, float]:
            if kl:
                return _information(masses, weights), masses.sum()
            return masses @ masses / (weights @ weights), masses @ weights / (weights @ weights)

        sides = zip((p.rows, p.columns), (q.rows, q.columns), (base.a, base.b), base.rho, strict=True)
        marginals = [
            rho / 2 * paired(moments(first, w), moments(second, w), w.sum()) if rho < np.inf else 0.0
            for first, second, w, rho in sides
        ]
        first, second = ((plan.sharpness, plan.mass if kl else plan.overlap) for plan in (p, q))
        reference = (0.0, 1.0) if kl else (1.0, 1.0)
        joint = self.regularization == "joint"
        blur = paired(first, second, 1) if joint else paired(first, reference, 1) + paired(second, reference, 1)
        # Rounding can take these sums of non-negative terms just below zero.
        terms = [
            max(term, 0) for term in (self.quadratic_weight * p.distortion(q), *marginals, base.epsilon / 2 * blur)
        ]
        linear = self.linear_weight * (p.linear + q.linear) / 2
        return GromovLoss(*(float(self.unit * term) for term in (0 if -1e-6 < linear < 0 else linear, *terms)))

    def stored(self, plan: Coupling) -> Coupling:
        """An entropic plan on a sparse support as a sparse matrix; any other as it is."""
        is_implicit = self.support is not None and isinstance(plan, EntropicCoupling)
        return SparseCoupling(plan.to_sparse()) if is_implicit else plan

    def _dense(self, plan: Coupling) -> Array:
        matrix = plan.rounded() if isinstance(plan, EntropicCoupling) else plan.to_dense()
        matrix = matrix.astype(self.dtype, copy=False)
        np.maximum(matrix, 1e-25, out=matrix)  # smaller products would be subnormal, and slow
        return matrix

    def _linearized(self, fixed: Summary, shift: float) -> Cost:
        """The gradient of the first two terms of the loss, plus `shift`."""
        gain, cost = 2 * self.quadratic_weight, self.base.cost
        rows, columns = gain * fixed.row_squares + shift, gain * fixed.column_squares
        if self._side is None:
            matrix = fixed.image * self.dtype(-2 * gain)
            matrix += rows.astype(self.dtype)[:, None]
            matrix += columns.astype(self.dtype)
            quadratic: Cost = MatrixCost(matrix)
        else:
            left, right = (fixed.image, self._factors[0]) if self._side == "y" else (self._factors[0], fixed.image)
            quadratic = _centred(2 * gain * left, right, rows, columns)
        if self.support is not None:
            return SparseCost(
                with_data(self.support, self.linear_weight * self.support.data + quadratic.entries(*self._pairs))
            )
        if isinstance(quadratic, FactoredCost) and self._cost_is_factored:
            assert isinstance(cost, FactoredCost)
            weight = self.linear_weight
            left, right = (
                np.hstack([quadratic.left, weight * cost.unit * cost.left]),
                np.hstack([quadratic.right, cost.right]),
            )
            fused = FactoredCost(
                left, right, quadratic.rows + weight * cost.rows, quadratic.columns + weight * cost.columns
            )
            return (fused if weight else quadratic).banning(*cost.bans)
        if self._side is not None:
            matrix = quadratic.to_dense().astype(self.dtype, copy=False)
        if self.linear_weight or not self._cost_is_factored:
            matrix += self._dense_cost
        return MatrixCost(matrix).banning(*cost.bans)

    @cached_property
    def _side(self) -> Literal["x", "y"] | None:
        """Whose basis the plan is seen in: the narrower one."""
        widths = [len(side.core) if isinstance(side, FactoredGeometry) else np.inf for side in (self.x, self.y)]
        if min(widths) == np.inf:
            n, m = self.base.cost.shape
            settings.require_memory(32.0 * n * m, f"A dense {n} × {m} problem", "Pass points in place of matrices")
            return None
        return "x" if widths[0] < widths[1] - 8 else "y"

    @cached_property
    def _factors(self) -> tuple[Array, Array]:
        geometry = self.y if self._side == "y" else self.x
        assert isinstance(geometry, FactoredGeometry)
        sizes = np.sqrt(np.mean(geometry.basis**2, axis=0))
        sizes[sizes == 0] = 1
        return geometry.basis / sizes, geometry.core * sizes * sizes[:, None]

    @property
    def _cost_is_factored(self) -> bool:
        return isinstance(self.base.cost, FactoredCost) and not (self.base.cost.root and self.linear_weight)

    @cached_property
    def _dense_cost(self) -> Array:
        cost, weight = self.base.cost, self.linear_weight
        if not weight:
            return np.where(cost.to_dense() < np.inf, 0, np.inf).astype(self.dtype)
        if isinstance(cost, FactoredCost) and not cost.root:  # as one product, which is several times quicker
            left = weight * np.column_stack([-cost.unit * cost.left, cost.rows, np.ones(cost.shape[0])])
            right = np.column_stack([cost.right, np.ones(cost.shape[1]), cost.columns])
            balance = np.sqrt((np.abs(left).max(0) + 1e-300) / (np.abs(right).max(0) + 1e-300)).clip(1e-30, 1e30)
            return (left / balance).astype(self.dtype) @ (right * balance).astype(self.dtype).T
        return np.multiply(cost.to_dense(), weight, out=np.empty(cost.shape, self.dtype), casting="same_kind")

    @cached_property
    def _finite_cost(self) -> Array:
        return np.where(self._dense_cost < np.inf, self._dense_cost, 0)

    @cached_property
    def _pairs(self) -> tuple[Array, Array]:
        assert self.support is not None
        return np.repeat(np.arange(self.support.shape[0]), np.diff(self.support.indptr)), self.support.indices


def _strips(matrix: Array) -> list[slice]:
    """Runs of rows that stay in cache."""
    return blocks(len(matrix), 2**16 // matrix.shape[1])


def _information(masses: Array, weights: Array) -> float:
    return float(xlogy(masses, masses / np.maximum(weights, 1e-300)).sum())


def _centred(left: Array, right: Array, rows: Array, columns: Array) -> FactoredCost:
    """rows + columns - left @ right.T, with all that can be moved out of the product, which is rounded to float32."""
    left_mean, right_mean = left.mean(0), right.mean(0)
    rows, right = rows - left @ right_mean, right - right_mean
    return FactoredCost(left - left_mean, right, rows, columns - right @ left_mean)
