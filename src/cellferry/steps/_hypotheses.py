"""Chooses, among the many ways to lay one shape onto another, the one that fits best."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import rel_entr

from ..ot import Convergence, LowRankCoupling
from ..ot._threads import blocks, run_all
from ..ot._types import Array
from ._screen import descended, distortions, random_starts
from ._shapes import Groups, Shape

type Sides = tuple[Groups, Groups]
type Weights = tuple[Array, Array]
_FEW, _MANY = 40, 96
_HOTTEST, _SEARCH_RHO = 0.15, 0.5  # a hotter start would herd the descents into a few basins
_STEPS, _BALANCED_STEPS, _STARTS_A_TASK = 12, 4, 32
_FINALISTS, _ROUNDS, _STEPS_A_ROUND = 6, 3, 3
_SLIGHT_CHANGE = 0.1
# Real pairs of modalities distort their plain distances by more; copies of one shape by less.
_RIGID_BELOW = 0.02
_LABEL_PRICE, _AGREEMENT = 2.0, 0.25
_SMALLEST_MISFIT = 0.06  # the gaps between closer fits are noise
_ALIKE, _DIFFERENT = 0.05, 0.1
AMBIGUOUS_BELOW = 0.05


class _Tuning(NamedTuple):
    rough: float
    """The blur of the search, and `fine` that of the finalists."""
    fine: float
    rho: float
    price: float
    """Of changing the shares. It grows as a logarithm: once they differ at all, they may differ widely."""


_RELATIVE, _RIGID = _Tuning(0.08, 0.08, 0.3, 0.02), _Tuning(0.025, 0.01, 0.06, 0.006)


@dataclass(frozen=True)
class Hints:
    """What is known beyond the shapes."""

    labels: tuple[Array, Array] | None = None
    features: tuple[Array, Array] | None = None
    """Points whose squared distances are the linear cost."""
    matrix: Array | None = None
    """Or that cost itself."""
    weight: float = 0.0
    """Of that cost, against 1 for the shapes."""

    def between(self, x: Groups, y: Groups) -> Array:
        """What the hints charge for matching two groups."""
        cost = np.zeros((len(x.weights), len(y.weights)))
        if self.features is not None:
            cost += cdist(x.means(self.features[0]), y.means(self.features[1]), "sqeuclidean")
        elif self.matrix is not None:
            cost += x.means(y.means(self.matrix.T).T)
        cost *= self.weight / (x.weights @ np.abs(cost) @ y.weights or 1)
        if self.labels is not None:
            kinds = np.intersect1d(*self.labels)
            if len(kinds := kinds[kinds >= 0]):
                own, other = (
                    side.means(known[:, None] == kinds) for side, known in zip((x, y), self.labels, strict=True)
                )
                known = np.outer(own.sum(1), other.sum(1))
                # A few known cells speak for their whole group, so they count for more than their number.
                clash = np.divide(known - own @ other.T, known, out=np.zeros(known.shape), where=known > 0)
                cost += _LABEL_PRICE * np.where(known > 0, clash - _AGREEMENT * (1 - clash), 0)
        return cost


@dataclass(frozen=True)
class Hypotheses:
    """Matchings between the groups of two shapes, best first."""

    groups: Sides
    plans: Array
    losses: Array
    fit: float
    """The distortion of the best."""

    @property
    def rigid(self) -> bool:
        """Whether the plain distances were compared."""
        return self.groups[0].profiles is None

    def start(self) -> LowRankCoupling:
        """The best matching, between the cells. Sources that have counterparts, however few, all send the same."""
        (x, y), sent = self.groups, self.plans[0].sum(1)
        kept = np.minimum(2 * sent / np.minimum(x.weights, x.evened), 1)
        plan = self.plans[0] * (x.weights * kept / sent)[:, None]
        own = np.eye(len(plan))[x.codes] * (plan.sum(1) / x.sizes)
        return LowRankCoupling(own, (plan / y.sizes).T[y.codes], np.nan, Convergence())

    @cached_property
    def rival(self) -> tuple[float, Array]:
        """The best matching that differs: how much worse it fits, and how far it moves each source cell."""
        (_, *others), codes = _distinct(self.groups, self.plans, 2, _DIFFERENT), self.groups[0].codes
        if not others:
            return np.inf, np.zeros(len(codes))
        gap = (self.losses[others[0]] - self.losses[0]) / max(self.fit, _SMALLEST_MISFIT)
        return float(gap), _moved(self.groups[1], self.plans[others[0]], self.plans[0])[codes]


def hypotheses(x: Shape, y: Shape, hints: Hints, n_starts: int, rng: np.random.Generator) -> Hypotheses:
    """Compare the views that survive a change of assay, unless the plain distances themselves agree."""
    # Where those agree at all, the right matching has a wide basin.
    plain = x.groups(_FEW, rigid=True), y.groups(_FEW, rigid=True)
    evened = plain[0].evened, plain[1].evened
    guesses = _guesses(*plain)[:3]
    starts = np.concatenate([_finalists(plain, guess, hints, 1 + n_starts // 10, _RIGID, rng) for guess in guesses])
    rigid = _ranked(plain, evened, hints, starts, _RIGID)
    # Noise in the hints distorts a matching, so whether the shapes agree is judged without them.
    if _ranked(plain, evened, Hints(), rigid.plans[:1].astype(np.float32), _RIGID).fit < _RIGID_BELOW:
        return rigid
    coarse, fine = ((x.groups(count, rigid=False), y.groups(count, rigid=False)) for count in (_FEW, _MANY))
    guesses = [(coarse[0].weights, coarse[1].weights), *_guesses(*coarse)]
    starts = np.concatenate(
        [_finalists(coarse, guess, hints, (n_starts + 4) // 5, _RELATIVE, rng) for guess in guesses]
    )
    # Coarse groups misjudge a close race.
    starts = starts[_distinct(coarse, starts, len(starts), _ALIKE)]
    starts = coarse[0].overlap(fine[0]).T @ starts @ coarse[1].overlap(fine[1])
    return _ranked(fine, (fine[0].weights, fine[1].weights), hints, starts, _RELATIVE)


def _guesses(x: Groups, y: Groups) -> list[Weights]:
    """Weights under which the two sides' shares may agree. A distant type bends a whole shape, so it is varied most."""
    without, half = ([side.with_outliers_at(share) for side in (x, y)] for share in (1e-3, 0.5))
    return [(x.evened, y.evened), (without[0], y.evened), (x.evened, without[1]), (half[0], half[1])]


def _finalists(
    groups: Sides, weights: Weights, hints: Hints, n_starts: int, tuning: _Tuning, rng: np.random.Generator
) -> Array:
    """The best distinct ends of annealed descents, on the shapes as they look under these weights."""
    x, y = (side.views(own[None]) for side, own in zip(groups, weights, strict=True))
    starts, cost = random_starts(*weights, n_starts, rng), hints.between(*groups)
    # Until a start has spread over both sets, relaxed marginals would let it match only a corner of them.
    blurs = np.geomspace(_HOTTEST, tuning.rough, _STEPS).tolist()
    steps = [(blur, np.inf if step < _BALANCED_STEPS else _SEARCH_RHO) for step, blur in enumerate(blurs)]
    parts = blocks(n_starts, _STARTS_A_TASK)
    plans = np.concatenate(run_all(lambda part: descended(x, y, weights, cost, starts[part], steps), parts))
    plans = plans[np.argsort(distortions(x, y, plans) + (cost * plans).sum((1, 2)), kind="stable")]
    return plans[_distinct(groups, plans, _FINALISTS, _ALIKE)]


def _ranked(groups: Sides, weights: Weights, hints: Hints, starts: Array, tuning: _Tuning) -> Hypotheses:
    """Judge each matching on the shapes as they look once it has made the two sides' shares of the types agree."""
    cost = hints.between(*groups)
    # Strong hints would otherwise draw all the mass to the few groups that they favour most.
    steps = [(tuning.fine, tuning.rho + float(np.abs(cost).mean()))] * _STEPS_A_ROUND

    def settled(part: slice) -> tuple[Array, Array]:
        plans = starts[part]
        for _ in range(_ROUNDS):
            plans = descended(groups[0].views(plans.sum(2)), groups[1].views(plans.sum(1)), weights, cost, plans, steps)
        return plans, distortions(groups[0].views(plans.sum(2)), groups[1].views(plans.sum(1)), plans)

    plans, fits = map(np.concatenate, zip(*run_all(settled, blocks(len(starts), _FINALISTS)), strict=True))
    changes = rel_entr(plans.sum(2), weights[0]).sum(1) + rel_entr(plans.sum(1), weights[1]).sum(1)
    losses = fits + (cost * plans).sum((1, 2)) + tuning.price * np.log1p(changes / _SLIGHT_CHANGE)
    order = np.argsort(losses, kind="stable")
    return Hypotheses(groups, plans[order].astype(float), losses[order], float(fits[order[0]]))


def _moved(targets: Groups, first: Array, second: Array) -> Array:
    """How far apart two plans send each group, from 0 to 1: the energy distance over the mean distance."""
    gaps = first / first.sum(-1, keepdims=True) - second / second.sum(-1, keepdims=True)
    mean = targets.weights @ targets.gaps @ targets.weights
    return np.clip(-((gaps @ targets.gaps) * gaps).sum(-1) / (mean or 1), 0, 1)


def _distinct(groups: Sides, plans: Array, count: int, apart: float) -> list[int]:
    """The first plans that each move the cells, on average, at least `apart` from every earlier one."""
    kept: list[int] = []
    left = np.arange(len(plans))
    while len(left) and len(kept) < count:
        kept.append(left[0])
        left = left[_moved(groups[1], plans[left], plans[left[0]]) @ groups[0].weights > apart]
    return kept
