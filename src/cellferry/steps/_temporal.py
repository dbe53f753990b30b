"""Transport from one time to the next."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from scipy import sparse

from .._log import subject, warn
from ..ot import Coupling, EntropicCoupling, PointCloud, solve_gromov
from ..ot._adjusted import floored
from ..ot._checks import require_choice, require_count, require_positive
from ..ot._costs import FactoredCost
from ..ot._gromov.solve import ALPHA, MAX_ITER
from ..ot._kernel import Ban
from ..ot._reordered import Reordered, inverse
from ..ot._solve import TOL, Rho, as_rhos, pose, solve_problem
from ..ot._threads import run_all, serial_blas
from ..ot._types import Array, Device
from ._batches import canonical_order, standardized
from ._representation import PrincipalAxes

Scale = Literal["mean", "median"]
_MEDIAN_PAIRS = 2**17
# A cell may leave next to no descendants, but needs a trace of them for "where do they go?" to have an answer.
_SOURCE_FLOOR = 0.01
_MOST_DOUBLINGS = 12
_COMMONEST_SCARS, _BARCODE_DIMS = 2000, 30


@dataclass(frozen=True)
class Interval:
    """The cells at two times."""

    name: str
    x: Array
    y: Array
    log_growth: Array
    """The prior on each earlier cell's number of descendants."""
    bans: tuple[Ban, ...] = ()
    structures: tuple[Array, Array] | None = None
    """Positions or barcodes, whose distances within each time the plan should preserve."""


@dataclass(frozen=True)
class TemporalTransport:
    """Couples two times. The options are those of `cellferry.tl.temporal_coupling`."""

    epsilon: float = 0.01
    rho: Rho = (0.25, 0.6)
    floor: float = 0.1
    emphasis: float = 0.35
    scale: Scale = "mean"
    alpha: float = ALPHA
    growth_iters: int = 1
    tol: float = TOL
    max_iter: int | None = None
    device: Device = "cpu"

    def __post_init__(self) -> None:
        require_positive(self.epsilon, "epsilon")
        require_choice(self.scale, get_args(Scale), "scale")
        require_count(self.growth_iters, "growth_iters")
        for name, value, most in (("floor", self.floor, 0.5), ("emphasis", self.emphasis, 1), ("alpha", self.alpha, 1)):
            if not 0 <= value <= most:
                raise ValueError(f"{name} must be from 0 to {most}, not {value}.")

    def couple(self, interval: Interval) -> Reordered:
        """The plan from the earlier cells to the later."""
        token = subject.set(f"{interval.name}: ")
        try:
            with serial_blas():
                return self._couple(interval)
        finally:
            subject.reset(token)

    def _couple(self, interval: Interval) -> Reordered:
        rows, columns = canonical_order(interval.x), canonical_order(interval.y)
        cost, epsilon, unit = self._cost(interval, rows, columns)
        structures = interval.structures
        growth = np.exp(np.maximum(interval.log_growth[rows] - interval.log_growth.max(), -30))
        for _ in range(self.growth_iters):
            # The blur also draws the rows to their weights; this power leaves that to rho alone.
            a = growth ** (1 / (1 + epsilon / as_rhos(self.rho)[0]))
            options: dict[str, Any] = {"a": a / a.sum(), "epsilon": epsilon, "device": self.device}
            if structures is None or not self.alpha:
                plan = solve_problem(pose(cost, rho=self.rho, scale=unit, **options), self.tol, self.max_iter)
            else:
                plan = self._fused(structures[0][rows], structures[1][columns], cost, options)
            if not plan.marginals[0].any():
                raise ValueError(f"{interval.name}: no mass can move, since every pair of cells is forbidden.")
            if isinstance(plan, EntropicCoupling):
                report = plan.convergence
                plan = floored(plan, (self.floor * _SOURCE_FLOOR, self.floor), self.tol, self.max_iter)
                plan.convergence = report if plan.converged else plan.convergence
            growth = plan.marginals[0]
        return Reordered(plan, inverse(rows), inverse(columns))

    def _cost(self, interval: Interval, rows: Array, columns: Array) -> tuple[FactoredCost, float, float]:
        """The cost, epsilon in the unit of rho, and that unit. Of the points, only float32 factors outlive this."""
        x, y = interval.x[rows], interval.y[columns]
        if self.scale == "mean":  # unlike a median, it must be guarded from outliers
            x, y = np.split(standardized([x, y])[0], [len(x)])
        x, y = _emphasized(x, y, self.emphasis)
        cloud = PointCloud(x, y)
        del x, y
        if self.scale == "median":
            spread = unit = _median_cost(cloud) or 1.0
        else:
            # A shift of a whole time changes no balanced plan, so it must not blur one.
            unit = cloud.mean(np.ones(len(rows)), np.ones(len(columns))) or 1.0
            spread = max(float(cloud.x.var(0).sum() + cloud.y.var(0).sum()), 1e-4 * unit)
        factors = cloud.left.astype(np.float32), cloud.right.astype(np.float32)
        cost = FactoredCost(*factors, cloud.rows, cloud.columns, unit=cloud.unit)
        return cost.banning(*(ban.take(rows, columns) for ban in interval.bans)), self.epsilon * spread / unit, unit

    def _fused(self, x: Array, y: Array, cost: FactoredCost, options: dict[str, Any]) -> Coupling:
        """Here the penalties shrink with the mass that moves, so long moves lose all of it unless rho is raised."""
        options = options | {"tol": self.tol, "max_iter": MAX_ITER if self.max_iter is None else self.max_iter}
        first, second = as_rhos(self.rho)
        for factor in 2.0 ** np.arange(1, _MOST_DOUBLINGS + 1):
            try:
                fused = solve_gromov(
                    x, y, cost=cost, alpha=self.alpha, rho=(factor * first, factor * second), **options
                )
            except ValueError as error:
                if "lost all its mass" not in str(error):
                    raise
                continue
            if factor > 2:
                warn(f"rho counts {factor:g} times, since with less the fused plan lost all its mass.")
            # From here on it is the plan of its last linear problem.
            fused.plan.convergence = fused.convergence
            return fused.plan
        raise ValueError(f"{subject.get()}no mass can move, since rho is tiny or every pair of cells is forbidden.")


def _median_cost(cost: PointCloud) -> float:
    """That of a sample of pairs, corrected by counting how many of all the pairs lie below it."""
    n, m = cost.shape
    if n * m <= _MEDIAN_PAIRS:
        return float(np.median(cost.to_dense()))
    rng = np.random.default_rng(0)
    sample = cost.entries(rng.integers(n, size=_MEDIAN_PAIRS), rng.integers(m, size=_MEDIAN_PAIRS))
    guess = np.median(sample)
    below = sum(run_all(lambda rows: np.count_nonzero(cost.block(rows) < guess), cost.row_blocks()))
    return float(np.quantile(sample, np.clip(np.mean(sample < guess) + 0.5 - below / (n * m), 0, 1)))


def _emphasized(x: Array, y: Array, power: float) -> tuple[Array, Array]:
    """Stretch each principal axis of the variation within the times by its standard deviation to this power.

    The leading axes tell lineages apart, and the many trailing ones are mostly noise.
    """
    if not power or min(len(x), len(y)) < 2:
        return x, y
    variances, axes = np.linalg.eigh(sum(np.atleast_2d(np.cov(side.T)) for side in (x, y)))
    stretch = axes * np.clip(variances / (variances[-1] or 1), 1e-3, 1) ** (power / 2)
    stretch = stretch.astype(np.result_type(x, np.float32))
    return x @ stretch, y @ stretch


def barcode_points(barcodes: Array) -> Array:
    """Points whose squared distances count, over the sites, 1 for a scar in one cell and 2 for different scars.

    0 is an unedited site. One that was not read (negative or NaN) counts as the mean of the cells where it was.
    """
    known = barcodes >= 0
    cells, sites = np.nonzero(barcodes > 0)
    scars, columns = np.unique(np.column_stack([sites, barcodes[cells, sites]]), axis=0, return_inverse=True)
    if not len(scars):
        return np.zeros((len(barcodes), 1))
    has = sparse.csr_matrix((np.ones(len(cells)), (cells, columns.ravel())), (len(barcodes), len(scars)))
    site_of = scars[:, 0].astype(int)
    means = sparse.csr_matrix((has.sum(0).A1 / known.sum(0)[site_of], (site_of, np.arange(len(scars)))))
    filled = has + sparse.csr_matrix(~known[:, : means.shape[0]], dtype=float) @ means
    # The commonest scars hold the tree's main branches.
    filled = filled[:, np.argsort(-has.sum(0).A1, kind="stable")[:_COMMONEST_SCARS]]

    def read(job: Any = None, *per_cell: Array, costly: bool = False) -> list[tuple[slice, Any]]:
        return [(slice(None), job(filled))]

    return PrincipalAxes.fit(read, filled.shape, _BARCODE_DIMS).project(read)
