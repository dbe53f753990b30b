"""Transport from one time to the next."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from scipy import sparse

from .._log import subject
from ..ot import Coupling, EntropicCoupling, PointCloud, solve_gromov
from ..ot._adjusted import floored
from ..ot._checks import require_choice, require_count, require_positive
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
        x, y = interval.x[rows], interval.y[columns]
        if self.scale == "mean":  # unlike a median, it must be guarded from outliers
            x, y = np.split(standardized([x, y])[0], [len(x)])
        cost = PointCloud(*_emphasized(x, y, self.emphasis))
        if self.scale == "median":
            units = (_median_cost(cost) or 1.0,) * 2
        else:
            # A shift of a whole time changes no balanced plan, so it must not blur one.
            mean = cost.mean(np.ones(len(x)), np.ones(len(y))) or 1.0
            units = max(float(cost.x.var(0).sum() + cost.y.var(0).sum()), 1e-4 * mean), mean
        cost = cost.banning(*(ban.take(rows, columns) for ban in interval.bans))
        structures = interval.structures and (interval.structures[0][rows], interval.structures[1][columns])
        growth = np.exp(np.maximum(interval.log_growth[rows] - interval.log_growth.max(), -30))
        for _ in range(self.growth_iters):
            plan = self._solve(cost, growth, units, structures)
            if not plan.marginals[0].any():
                raise ValueError(f"{interval.name}: no mass can move, since every pair of cells is forbidden.")
            if isinstance(plan, EntropicCoupling):
                report = plan.convergence
                plan = floored(plan, (self.floor * _SOURCE_FLOOR, self.floor), self.tol, self.max_iter)
                plan.convergence = report if plan.converged else plan.convergence
            growth = plan.marginals[0]
        return Reordered(plan, inverse(rows), inverse(columns))

    def _solve(
        self, cost: PointCloud, growth: Array, units: tuple[float, float], structures: tuple[Array, Array] | None
    ) -> Coupling:
        """`units` are those of epsilon and of rho."""
        epsilon = self.epsilon * units[0] / units[1]
        # The blur also draws the rows to their weights; this power leaves that to rho alone.
        a = growth ** (1 / (1 + epsilon / as_rhos(self.rho)[0]))
        options: dict[str, Any] = {"a": a / a.sum(), "epsilon": epsilon, "device": self.device}
        if structures is None:
            return solve_problem(pose(cost, rho=self.rho, scale=units[1], **options), self.tol, self.max_iter)
        # Here the penalties shrink with the mass that moves, and all of it is lost unless they sum to e / 2 or more.
        first, second = (2 * side for side in as_rhos(self.rho))
        options |= {"tol": self.tol, "max_iter": MAX_ITER if self.max_iter is None else self.max_iter}
        fused = solve_gromov(*structures, cost=cost, alpha=self.alpha, rho=(first, second), **options)
        # From here on it is the plan of its last linear problem.
        fused.plan.convergence = fused.convergence
        return fused.plan


def _median_cost(cost: PointCloud) -> float:
    """That of a sample of pairs, corrected by counting how many of all the pairs lie below it."""
    n, m = cost.shape
    if n * m <= _MEDIAN_PAIRS:
        return float(np.median(cost.to_dense()))
    rng = np.random.default_rng(0)
    sample = cost.entries(rng.integers(n, size=_MEDIAN_PAIRS), rng.integers(m, size=_MEDIAN_PAIRS))
    guess = np.median(sample)
    below = sum(run_all(lambda rows: np.count_nonzero(cost._values(rows) < guess), cost._row_blocks()))
    return float(np.quantile(sample, np.clip(np.mean(sample < guess) + 0.5 - below / (n * m), 0, 1)))


def _emphasized(x: Array, y: Array, power: float) -> tuple[Array, Array]:
    """Stretch each principal axis of the variation within the times by its standard deviation to this power.

    The leading axes tell lineages apart, and the many trailing ones are mostly noise.
    """
    if not power or min(len(x), len(y)) < 2:
        return x, y
    variances, axes = np.linalg.eigh(sum(np.atleast_2d(np.cov(side.T)) for side in (x, y)))
    stretch = axes * np.clip(variances / (variances[-1] or 1), 1e-3, 1) ** (power / 2)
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
