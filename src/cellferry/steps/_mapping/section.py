"""Fused, unbalanced Gromov-Wasserstein transport between samples of the cells and of one section's spots."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial import cKDTree

from ...ot import Convergence, Coupling, EntropicCoupling, FactoredGeometry, PointCloud, SparseCoupling
from ...ot._coupling import from_rows, safe_inverse
from ...ot._gromov.problem import GromovProblem
from ...ot._gromov.search import independent, lend
from ...ot._gromov.solve import no_cost, pose_gromov
from ...ot._sinkhorn import sinkhorn
from ...ot._solve import Rho, as_rhos
from ...ot._types import Array, Device
from .features import Comparison, Denoised
from .profiles import Profiles

_HOTTEST, _WARM, _COOLING, _SHARPEST = 0.2, 0.05, 0.6, 0.003
_BLUR_PER_MISFIT, _BLUR_PER_DISTORTION = 0.27, 0.15
_ROUGH, _FINE, _ROUGH_ROUNDS = (0.02, 30), (0.002, 60), 20  # Sinkhorn's tolerance and iterations
_SETTLED, _MOST_ROUNDS = 0.01, 60
_STABLE_RHO = 0.1
_MIXED, _FEWEST_TO_JUDGE = 2.2, 5
_TO_BEAT_GIVEN, _TO_BEAT_FITTED = 0.97, 0.985  # shares of a fit's price
_USUAL_MISMATCH = 0.5  # between assays
_SEARCH_FROM = 0.1  # the alpha from which the shapes can hold a plan in a wrong orientation
_ELSEWHERE = 0.3  # the mean move, in radii of the section, that makes a plan another one
OPEN_BELOW = 0.1


@dataclass(frozen=True)
class Section:
    """What is known of the cells and of one section's spots, and the weights of the problem's terms."""

    cells: Denoised
    spots: Denoised
    geodesics: Array
    """Coordinates of the cells, whose distances should resemble those between their places."""
    coordinates: Array
    density: Array
    alpha: float
    epsilon: float | None
    rho: Rho
    device: Device

    def take(self, rows: Array, columns: Array) -> Self:
        """Some cells and spots, which stand for all."""
        return replace(
            self,
            cells=self.cells.take(rows),
            spots=self.spots.take(columns),
            geodesics=self.geodesics[rows],
            coordinates=self.coordinates[columns],
            density=self.density[columns],
        )

    def pose(self, comparison: Comparison, epsilon: float) -> GromovProblem:
        """The problem, with the genes compared in this way."""
        own, other = self.cells.values, self.spots.values
        cost = PointCloud(*comparison.points(own, other)) if own.shape[1] else no_cost((len(own), len(other)))
        options: dict[str, Any] = {"epsilon": epsilon, "rho": self.rho, "device": self.device}
        return pose_gromov(*self._geometries, cost, self.alpha, None, self.density / self.density.sum(), **options)

    @cached_property
    def _geometries(self) -> tuple[FactoredGeometry, FactoredGeometry]:
        return FactoredGeometry.of_points(self.geodesics), FactoredGeometry.of_points(self.coordinates)


class Fit(NamedTuple):
    """A plan on the samples, and what was learned with it."""

    plan: EntropicCoupling
    comparison: Comparison
    focus: float
    epsilon: float
    misfit: float
    """The mean cost of the genes, before its weight."""
    loss: float
    """The genes' misfit plus the distortion, as a share of those of the independent plan."""
    convergence: Convergence


def best_fit(sample: Section, profiles: Profiles) -> tuple[Fit, float]:
    """The best plan, and by what share the best one in another orientation is worse: inf if none was found."""
    fits = [_in_best_units(sample, profiles)]
    if sample.alpha >= _SEARCH_FROM:
        fits += [_settle(sample, fits[0].comparison, fits[0].focus, start) for start in _orientations(sample)]
    best, *others = sorted(fits, key=lambda fit: fit.loss)
    xy = sample.coordinates - sample.coordinates.mean(0)
    places, reach = best.plan.barycenters(xy), _ELSEWHERE * np.sqrt(xy.var(0).sum())
    rivals = (fit for fit in others if np.linalg.norm(fit.plan.barycenters(xy) - places, axis=1).mean() > reach)
    return best, next((fit.loss / max(best.loss, 1e-12) - 1 for fit in rivals), np.inf)


def _in_best_units(sample: Section, profiles: Profiles) -> Fit:
    """Of several ways to find the tissue's units, the first that no later one clearly beats."""
    given = Comparison.as_given(sample.cells, sample.spots)
    if not len(given.gains):
        return _settle(sample, given, 0)
    # Masses that gather on the best fits, as under a low rho, would draw the units after them until the plan collapsed.
    focus = min(sum(as_rhos(sample.rho)) / (2 * _STABLE_RHO), 1)
    even = np.ones(len(sample.geodesics)), np.ones(len(sample.density))
    plain = _settle(sample, given.calibrated(*even), focus)
    remoteness, mismatch = plain.comparison.remoteness(sample.device), profiles.mismatch(*plain.plan.marginals)
    if len(given.gains) < _FEWEST_TO_JUDGE or (remoteness < _MIXED and mismatch < _USUAL_MISMATCH):
        return plain
    # Units that are free to move can fit a tissue of one or two types to the wrong ones as closely as to the right
    # ones. So fixed units compete, the given ones first, and a fit pays for the efficiencies that it needs.
    fits = [_settle(sample, given, 0), plain]
    if profiles.are_logs:
        guessed = given.calibrated(profiles.composition(), even[1])
        fits += [_settle(sample, guessed, power) for power in (focus, 0)]
    best, limit = plain, np.inf
    for fit in fits:
        price = fit.comparison.remoteness(sample.device) * (1 + profiles.mismatch(*fit.plan.marginals))
        if price < limit and (fit is plain or fit.convergence.converged):
            best, limit = fit, price * (_TO_BEAT_GIVEN if fit is fits[0] else _TO_BEAT_FITTED)
    return best


def _settle(section: Section, comparison: Comparison, focus: float, start: Coupling | None = None) -> Fit:
    """Alternate between the plan, the tissue's units and the blur, until the plan and the blur stay.

    The units are fitted under the plan's marginals to the power `focus`; at 0 they are kept. The plan is held at a
    mass of 1 in the quadratic term, which a low rho would otherwise empty.
    """
    epsilon, g = max(_HOTTEST if start is None else _WARM, section.epsilon or 0), None
    trace: list[float] = []
    while True:
        problem = section.pose(comparison, epsilon)
        before = (independent(problem) if start is None else lend(problem, start)).summary
        # The errors of rough solves could keep a plan moving for ever.
        care = _ROUGH if len(trace) < _ROUGH_ROUNDS else _FINE
        start = plan = sinkhorn(problem.around(before, penalized=False)[0], *care, g)
        after = problem.summarize(plan)
        after, g = after.scaled(1 / after.mass), plan.potentials[1]
        misfit, distortion = problem.linear_weight * after.linear, problem.quadratic_weight * after.distortion(after)
        blur = _BLUR_PER_MISFIT * misfit + _BLUR_PER_DISTORTION * section.alpha * distortion
        wanted = section.epsilon or max(blur, _SHARPEST)
        trace.append(max(problem.change(before, after), abs(wanted / epsilon - 1) / 2))
        if trace[-1] <= _SETTLED or len(trace) == _MOST_ROUNDS:
            report = Convergence(trace[-1] <= _SETTLED, len(trace), trace[-1], _SETTLED, tuple(trace))
            return Fit(plan, comparison, focus, section.epsilon or epsilon, after.linear, misfit + distortion, report)
        if focus:
            comparison = comparison.calibrated(after.rows**focus, after.columns**focus)
        epsilon = max(wanted, _COOLING * epsilon)


def _orientations(section: Section) -> list[SparseCoupling]:
    """Plans that lay the cells' longest axes along the section's, in every direction."""
    own, other = _whitened(section.geodesics), _whitened(section.coordinates)
    d = min(own.shape[1], other.shape[1])
    if not d:
        return []
    tree, turned = cKDTree(other[:, :d]), [own[:, :d] * signs for signs in product((1, -1), repeat=d)]
    nearest = [tree.query(points)[1][:, None] for points in turned]
    return [SparseCoupling(from_rows(spots, np.ones(spots.shape), len(other))) for spots in nearest]


def _whitened(points: Array) -> Array:
    axes, spreads, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    return axes[:, spreads * safe_inverse(spreads[:1]) > 1e-3] * np.sqrt(len(points))
