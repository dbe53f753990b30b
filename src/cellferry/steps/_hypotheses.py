"""Chooses, among the many ways to lay one shape onto another, the one that fits best."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..ot import Convergence, LowRankCoupling
from ..ot._gromov.screen import Screened, random_starts, screen
from ..ot._types import Array
from ._shapes import Groups, Shape, distances

_EPSILON, _RIGID_EPSILON, _RHO = 0.08, 0.025, 0.5
# Real pairs of modalities distort their plain distances by 0.06 and more; copies of one shape by far less.
_RIGID_BELOW, _RIGID_ADVANTAGE = 0.03, 0.35
_FEW, _MANY, _FINALISTS = 48, 192, 10
_EMPHASIS = np.array([0.5, 0.2, 0.3])  # on ranks, plain distances and directions
_LABEL_PRICE, _AGREEMENT = 2.0, 0.25
_ALIKE, _DIFFERENT = 0.03, 0.1
AMBIGUOUS_BELOW = 0.1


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
            cost += distances(x.means(self.features[0]), y.means(self.features[1])) ** 2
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
class Hypothesis:
    """Matchings between the groups of two shapes, best first."""

    rigid: bool
    groups: tuple[Groups, Groups]
    found: Screened
    evened: bool = False
    """Whether the groups' weights ignore how many cells they have."""
    doubt: tuple[float, Array] | None = None
    """A rival that was ruled out only by the cells' abundances."""

    @property
    def fit(self) -> float:
        """The distortion of the best matching."""
        return float(self.found.distortions[0])

    @property
    def is_loose(self) -> bool:
        """Whether the plain distances were chosen for beating the ranks, without agreeing as copies of one shape do."""
        return self.rigid and self.fit > _RIGID_BELOW

    def start(self) -> LowRankCoupling:
        """The best matching, between the cells."""
        (x, y), plan = self.groups, self.found.plans[0]
        own = np.eye(len(plan))[x.codes] * (plan.sum(1) / np.maximum(x.sizes, 1))
        return LowRankCoupling(own, (plan / np.maximum(y.sizes, 1)).T[y.codes], np.nan, Convergence())

    def moved(self, first: Array, second: Array) -> Array:
        """How far apart two plans send each group, from 0 to 1: the energy distance over the mean distance."""
        y, view = self.groups[1], self.groups[1].views[-1]
        gaps = first / first.sum(-1, keepdims=True) - second / second.sum(-1, keepdims=True)
        return np.clip(-((gaps @ view) * gaps).sum(-1) / (y.weights @ view @ y.weights or 1), 0, 1)

    def distinct(self, count: int, apart: float) -> list[int]:
        """The best matchings that each move the cells, on average, at least `apart` from every better one."""
        plans, kept = self.found.plans, [0]
        for place in range(1, len(plans)):
            if len(kept) < count and (self.moved(plans[kept], plans[place]) @ self.groups[0].weights).min() > apart:
                kept.append(place)
        return kept

    @cached_property
    def rival(self) -> tuple[float, Array]:
        """The best matching that differs: how much worse it fits, and how far it moves each source cell."""
        if self.doubt is not None:
            return self.doubt
        (best, *others), found, codes = self.distinct(2, _DIFFERENT), self.found, self.groups[0].codes
        if not others:
            return np.inf, np.zeros(len(codes))
        gap = (found.losses[others[0]] - found.losses[best]) / max(self.fit, _RIGID_BELOW)
        return float(gap), self.moved(found.plans[others[0]], found.plans[best])[codes]


def best_hypothesis(x: Shape, y: Shape, hints: Hints, n_starts: int, rng: np.random.Generator) -> Hypothesis:
    """Compare ranks and directions, unless the plain distances themselves agree.

    Those do not depend on how many cells each type has, so abundances then only break ties.
    """

    def tried(groups: tuple[Groups, Groups], rigid: bool, starts: Array | None = None) -> Hypothesis:
        views, weights = (groups[0].views, groups[1].views), (groups[0].weights, groups[1].weights)
        # Where plain distances agree at all, the right matching has a wide basin.
        plans = random_starts(*weights, 1 + n_starts // 4 if rigid else n_starts, rng) if starts is None else starts
        options: dict[str, Any] = {
            "epsilon": _RIGID_EPSILON if rigid else _EPSILON,
            "rho": _RHO,
            "emphasis": np.ones(1) if rigid else _EMPHASIS,
        }
        return Hypothesis(
            rigid, groups, screen(views, weights, hints.between(*groups), plans, anneal=starts is None, **options)
        )

    coarse, plain = tried((x.relative(_FEW), y.relative(_FEW)), rigid=False), (x.rigid(_FEW), y.rigid(_FEW))
    even = tried((plain[0].evened(), plain[1].evened()), rigid=True)
    if even.fit < max(_RIGID_BELOW, _RIGID_ADVANTAGE * coarse.fit):
        counted = tried(plain, rigid=True)
        agree = even.moved(even.found.plans[0], counted.found.plans[0]) @ even.groups[0].weights < _ALIKE
        if agree or (even.rival[0] < AMBIGUOUS_BELOW and counted.fit < _RIGID_BELOW):
            return replace(counted, doubt=even.rival)
        return replace(even, evened=True)
    # Coarse groups misjudge a close race, so the finalists run again on finer ones.
    fine = x.relative(_MANY), y.relative(_MANY)
    into = [rough.overlap(exact) for rough, exact in zip(coarse.groups, fine, strict=True)]
    return tried(
        fine, rigid=False, starts=into[0].T @ coarse.found.plans[coarse.distinct(_FINALISTS, _ALIKE)] @ into[1]
    )
