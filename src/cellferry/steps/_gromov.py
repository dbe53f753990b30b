"""Gromov-Wasserstein as a matching that tunes itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._log import info, warn
from ..ot import Cost, Coupling, FactoredGeometry, GromovCoupling, LowRankCoupling, PointCloud
from ..ot._checks import require_count, require_positive
from ..ot._gromov.coupling import Lifted
from ..ot._gromov.descent import Method, descend
from ..ot._gromov.problem import GromovProblem
from ..ot._gromov.search import lend
from ..ot._gromov.solve import ALPHA, MAX_ITER, finish, no_cost, pose_gromov
from ..ot._solve import Rho, as_rhos, solve_entropic
from ..ot._threads import serial_blas
from ..ot._types import Array, Device, Seed
from ._hypotheses import AMBIGUOUS_BELOW, Hints, Hypotheses, hypotheses
from ._matching import Matching, Pair
from ._shapes import Shape
from ._transport import given_cost

GROMOV_PRESETS: dict[str, dict[str, Any]] = {"gw": {"alpha": 1.0}, "fgw": {"alpha": ALPHA}}
_CHANCE = 2.0  # the squared log of a change in the mass of a group that is noise, times its cells
_SAMPLE = 3000
_BLUNTEST, _SHARPEST, _BLUR_PER_MISFIT = 0.23, 0.004, 0.3
_COOLING = 0.75
_ROUGH = Method(tol=0.02, max_iter=10, max_inner_iter=100)
_NO_FIT_ABOVE = 0.7


@dataclass(frozen=True)
class GromovMatch:
    """A matching, and what was chosen and measured on the way to it."""

    coupling: GromovCoupling
    geometries: tuple[FactoredGeometry, FactoredGeometry]
    stability: Array
    """For each source cell, from 0 if a matching that fits as well sends it elsewhere, to 1."""
    details: dict[str, Any]


@dataclass(frozen=True)
class Gromov(Matching):
    """Matches two sets of cells by their shapes, and with `alpha` below 1 by shared features or a `cost` too.

    It tries `n_starts` matchings between small groups of cells, and refines the best with
    `cellferry.ot.solve_gromov`, whose parameters the others are. Without `epsilon`, the blur follows the misfit.
    """

    alpha: float = 1.0
    epsilon: float | None = None
    rho: Rho = 1.0
    cost: Mapping[str, ArrayLike] | None = field(default=None, repr=False)
    n_starts: int = 256
    tol: float = 5e-3
    max_iter: int = MAX_ITER
    rng: Seed = 0
    device: Device = "cpu"

    @property
    def needs_shared_space(self) -> bool:
        return False

    @property
    def needs_shared_features(self) -> bool:
        return self.alpha < 1 and self.cost is None

    def match(self, pair: Pair) -> Coupling:
        return self.explain(pair).coupling

    def explain(self, pair: Pair) -> GromovMatch:
        """The matching, with its diagnostics."""
        self._check()
        held = [side == np.inf for side in as_rhos(self.rho)]
        if pair.labels is not None:
            _require_room(*pair.labels, self.tol if all(held) else 1)
        rng, (cost, hints) = np.random.default_rng(self.rng), self._linear(pair)
        with serial_blas():
            shapes = Shape(pair.x, rng), Shape(pair.y, rng)
            chosen = hypotheses(*shapes, hints, self.n_starts, rng)
            start = chosen.start()
            weights = list(map(_weights, start.marginals, chosen.plans[0].shape, strict=True))
            x, y = (shape.geometry(own, rigid=chosen.rigid) for shape, own in zip(shapes, weights, strict=True))
            a, b = (None if is_held else own for own, is_held in zip(weights, held, strict=True))
            options: dict[str, Any] = {"epsilon": _BLUNTEST, "rho": self.rho, "device": self.device}
            problem = pose_gromov(x, y, cost.banning(*pair.bans), self.alpha, a, b, **options)
            labels = pair.labels or (np.full(len(pair.x), -1), np.full(len(pair.y), -1))
            samples = map(_sample, shapes, labels, (problem.base.a, problem.base.b), strict=True)
            problem, coupling = self._refined(problem, start, *samples)
        gap, moved = chosen.rival
        details = {
            "geometry": "distances" if chosen.rigid else "ranks",
            "epsilon": problem.base.epsilon,
            "distortion": chosen.fit,
            "rival_gap": gap,
            "ambiguous": gap < AMBIGUOUS_BELOW,
            "converged": coupling.converged,
        }
        _report(chosen, details)
        return GromovMatch(coupling, (x, y), 1 - moved * 0.5 ** ((gap / AMBIGUOUS_BELOW) ** 2), details)

    def _check(self) -> None:
        require_count(self.n_starts, "n_starts")
        require_count(self.max_iter, "max_iter")
        require_positive(self.tol, "tol")
        if self.epsilon is not None:
            require_positive(self.epsilon, "epsilon")
        if not 0 < self.alpha <= 1:
            raise ValueError(f"alpha must be in (0, 1], not {self.alpha}. For 0, use a transport matching.")
        if self.alpha == 1 and self.cost is not None:
            raise ValueError("At alpha=1 only the shapes count, so cost would be ignored. Use matching='fgw'.")

    def _linear(self, pair: Pair) -> tuple[Cost, Hints]:
        hints = Hints(pair.labels, weight=(1 - self.alpha) / self.alpha)
        if self.alpha == 1:
            return no_cost((len(pair.x), len(pair.y))), hints
        if self.cost is not None:
            cost = given_cost(self.cost, pair)
            matrix = cost.to_dense()
            return cost, replace(
                hints, matrix=np.minimum(matrix, 2 * np.abs(matrix).max(where=matrix < np.inf, initial=0))
            )
        cloud = PointCloud(*(pair.features or (pair.x, pair.y)))
        return cloud, replace(hints, features=(cloud.x, cloud.y))

    def _refined(
        self, problem: GromovProblem, start: LowRankCoupling, *samples: tuple[Array, Array]
    ) -> tuple[GromovProblem, GromovCoupling]:
        """On a sample of the cells, cool until the blur is in proportion to the misfit that remains.

        The sample settles how the two geometries lie on each other, so all the cells need only one linear solve.
        """
        (rows, a), (columns, b) = samples
        small = problem.take(rows, columns)
        small = replace(small, base=replace(small.base, a=a, b=b))
        current = lend(small, LowRankCoupling(start.q[rows], start.r[columns], np.nan, start.convergence))
        epsilon = max(self.epsilon or 0, _BLUNTEST)
        while True:
            end = descend(small.at(epsilon), current, _ROUGH)
            current, mass = end.iterate, end.summary.mass
            misfit = (end.history[-1].linear / mass + end.history[-1].quadratic / mass**2) / problem.unit
            wanted = self.epsilon or max(_BLUR_PER_MISFIT * misfit, _SHARPEST)
            if wanted > _COOLING * epsilon:
                break
            epsilon *= _COOLING  # fixed steps, so that rounding in the input cannot nudge the result
        problem, shape = problem.at(self.epsilon or epsilon), problem.base.cost.shape
        method = Method(self.tol, self.max_iter)
        if is_sampled := small.base.cost.shape != shape:
            end = descend(small.at(problem.base.epsilon), lend(small, end.plan), method)
        current = lend(problem, Lifted(end.plan, rows, columns, shape))
        if not is_sampled:
            return problem, finish(problem, descend(problem, current, method))
        linear, _ = problem.around(current.summary, penalized=False)
        plan = solve_entropic(linear, self.tol, None, may_sample=True)
        thinning = {
            name: getattr(plan.convergence, name) for name in ("pairs_kept", "neglected_mass", "sampling_error")
        }
        return problem, finish(problem, end._replace(plan=plan, convergence=replace(end.convergence, **thinning)))


def _sample(shape: Shape, labels: Array, weights: Array) -> tuple[Array, Array]:
    """Some cells, and their weights. Each label keeps its total, or a balanced matching would have no solution."""
    _, firsts, codes = np.unique(labels[shape.shuffled], return_index=True, return_inverse=True)
    places, weights = np.union1d(firsts, np.arange(min(len(codes), _SAMPLE))), weights[shape.shuffled]
    own, kept = codes[places], weights[places]
    return shape.shuffled[places], kept * (np.bincount(codes, weights) / np.bincount(own, kept))[own]


def _require_room(own: Array, other: Array, allowed: float) -> None:
    """Refuse labels that forbid every pair, or leave more than a share `allowed` of the cells without a place."""
    if min(own.min(), other.min()) >= 0 and not len(np.intersect1d(own, other)):
        raise ValueError("The two sides have no label in common and no unlabelled cell, so nothing may be matched.")
    count = max(own.max(), other.max()) + 2
    sent, room = (np.bincount(side + 1, minlength=count) / len(side) for side in (own, other))
    if (excess := np.maximum(sent[1:] - room[1:], 0).sum() - room[0]) > allowed + 1e-9:
        raise ValueError(
            f"The labelled types have different shares on the two sides, so {excess:.0%} of the cells have no place "
            "in a balanced matching. Pass a finite rho."
        )


def _weights(masses: Array, n_groups: int) -> Array:
    """The masses that the groups' matching gave the cells, less what chance alone would explain."""
    logs = np.log(np.maximum(masses * len(masses), 1e-3))
    chance = _CHANCE * n_groups / len(masses)
    weights = np.exp(logs * (1 - chance / np.maximum(logs**2, chance)))
    return weights / weights.sum()


def _report(chosen: Hypotheses, details: dict[str, Any]) -> None:
    gap, moved = chosen.rival
    info(f"matched by {details['geometry']} at epsilon {details['epsilon']:.2g}, with a distortion of {chosen.fit:.2f}")
    if chosen.fit > _NO_FIT_ABOVE:
        warn(f"The two shapes have little in common (distortion {chosen.fit:.2f}), so the matching may mean nothing.")
    if details["ambiguous"]:
        warn(
            f"Two different matchings fit about equally well: one that is only {gap:.1%} worse sends "
            f"{np.mean(moved > 0.25):.0%} of the cells elsewhere. Known labels or shared features would settle it."
        )
