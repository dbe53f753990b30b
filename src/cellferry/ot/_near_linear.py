"""Entropic transport in near-linear time, on a sample of the pairs.

A rough solve tells how much each two regions exchange. Where that is much, all tiles between them are kept; where mass
is spread thin, a few stand for the rest. How many is settled on points whose rows are computed in full, so a sharp
plan costs more tiles and not more error.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numba import njit
from scipy import sparse

from .._log import info
from .._settings import settings
from ._costs import Cost, FactoredCost
from ._entropic import EntropicCoupling
from ._kernel import GROUP, Tiles
from ._problem import Problem
from ._regions import Regions
from ._sinkhorn import roughly, sinkhorn
from ._threads import blocks, run_all, serial_blas
from ._tiled_cost import TiledCost
from ._types import Array

# The last of the error sits in a few choosy points, and is dear to remove. So past many partners, more is allowed.
_ERROR, _DEAR_ERROR = 0.025, 0.045
_FEWEST_PARTNERS, _MANY_PARTNERS = 1536, 12_000
# With more of the pairs than this, their gathering and the further iterations cost what is saved.
_MOST_PAIRS = 0.3
_MOST_BAN_CODES = 256
_COARSE_POINTS = 8
_CHECKED_POINTS = 512
# Under 1, so that a region which the sample has underrated still gets tiles.
_TEMPERING = 0.7


def is_large(problem: Problem) -> bool:
    """Whether a sample of the pairs may pay. A GPU takes them all."""
    cost, (n, m) = problem.cost, problem.cost.shape
    return (
        isinstance(cost, FactoredCost)
        and cost.is_dense
        and problem.device == "cpu"
        and n * m > settings.near_linear_above
        and _MOST_PAIRS * min(n, m) > _FEWEST_PARTNERS
        and sum(len(np.unique(codes)) for ban in cost.bans for codes in ban[:2]) <= _MOST_BAN_CODES
    )


def near_linear(problem: Problem, tol: float, max_iter: int, start: Array | None = None) -> EntropicCoupling:
    """`sinkhorn`, on as few tiles as keep the barycentres right; on all pairs, where that is as quick."""
    with serial_blas():
        tiled, g, report = _thinned(problem)
    g = g if start is None else start
    if tiled is None:
        info("the plan is too sharp to be sampled at this size, so it is solved on all pairs")
        return sinkhorn(problem, tol, max_iter, g)
    info(
        f"near-linear transport on {report['pairs_kept']:.1%} of the pairs: it neglects "
        f"{report['neglected_mass']:.2%} of the mass, and adds {report['sampling_error']:.1%} noise to displacements"
    )
    coupling = sinkhorn(replace(problem, cost=tiled), tol, max_iter, g)
    coupling.convergence = replace(coupling.convergence, **report)
    return coupling


def _thinned(problem: Problem) -> tuple[Cost | None, Array, dict[str, Any]]:
    """The tiled cost if there is one that pays, a start for g, and what the tiles lose."""
    rng, epsilon, cost, (n, m) = np.random.default_rng(0), problem.epsilon, problem.cost, problem.cost.shape
    sources, targets = Regions.of(cost, rng), Regions.of(cost.T, rng)
    rows, a = sources.weighted_sample(_COARSE_POINTS, problem.a)
    columns, b = targets.weighted_sample(_COARSE_POINTS, problem.b)
    coarse = roughly(replace(problem, cost=cost.take(rows, columns), a=a, b=b), 0.005)
    g = problem.best_g(cost.T.take(columns=rows).kernel(epsilon).log_sums(np.log(a) + coarse.f, m))
    f = problem.row_rule.potential(cost.take(columns=columns).kernel(epsilon).log_sums(np.log(b) + coarse.g, n))
    forward = _View(cost, sources, targets, problem.log_weights[1] + g, epsilon, rng.choice(n, _CHECKED_POINTS))
    backward = _View(cost.T, targets, sources, problem.log_weights[0] + f, epsilon, rng.choice(m, _CHECKED_POINTS))
    importance = np.maximum(forward.typical_shares(), backward.typical_shares().T) ** _TEMPERING + 1e-30
    phases, pairs = rng.random(importance.shape), _FEWEST_PARTNERS * max(n, m) * 1.0
    while pairs < _MOST_PAIRS * n * m:
        chances = _chances(importance, np.outer(sources.sizes, targets.sizes), pairs)
        chances[sources.is_stray], chances[:, targets.is_stray] = 1, 1
        tiled = TiledCost(cost, Tiles(sources.groups, targets.groups, _drawn(chances, phases, sources, targets)))
        allowed = _ERROR if pairs < _MANY_PARTNERS * max(n, m) else _DEAR_ERROR
        error = forward.error(tiled)
        if error <= allowed and (error := max(error, backward.error(tiled.T))) <= allowed:
            kept = float(sources.sizes @ chances @ targets.sizes) / (n * m)
            report = {"pairs_kept": kept, "neglected_mass": forward.neglected(tiled.tiles), "sampling_error": error}
            return tiled, epsilon * g, report
        # The error falls faster than 1 / pairs as regions fill up.
        strict, lax = (pairs * np.clip((error / level) ** 0.7, 1.15, 3) for level in (_ERROR, _DEAR_ERROR))
        pairs = min(strict, max(lax, _MANY_PARTNERS * max(n, m)))
    return None, epsilon * g, {}


@dataclass(frozen=True)
class _View:
    """The rough plan from one side, whose points `checked` get their full rows."""

    cost: Cost
    sources: Regions
    targets: Regions
    log_v: Array
    epsilon: float
    checked: Array

    def typical_shares(self) -> Array:
        """For each two regions, the root mean square of the share of a row's mass that one column takes."""
        columns, stands_for = self.targets.sample(GROUP), self.targets.sizes / GROUP
        log_v = self.log_v[columns] + np.repeat(np.log(stands_for), GROUP)
        cost = self.cost.take(self.sources.sample(GROUP), columns)

        def squares(rows: slice) -> Array:
            shares = cost.take(rows).kernel(self.epsilon).shares(log_v).reshape(-1, GROUP, len(columns))
            return np.einsum("aij,aij->aj", shares, shares).reshape(len(shares), -1, GROUP).sum(2, dtype=float)

        return np.sqrt(np.concatenate(run_all(squares, blocks(cost.shape[0], 12 * GROUP)))) / GROUP / stands_for

    def error(self, tiled: Cost) -> float:
        """The variance that the tiles add to the displacements, over their own."""
        missed = ((self._barycenters(tiled) - self._true_barycenters) ** 2).sum(1).mean()
        return float(missed / ((self._true_barycenters - self.sources.points[self.checked]).var(0).sum() + 1e-30))

    def neglected(self, tiles: Tiles) -> float:
        """The share of the mass that goes between regions with no tile."""
        drawn = tiles.weights.tocoo()
        ends = (np.repeat(np.arange(len(side.sizes)), side.n_groups) for side in (self.sources, self.targets))
        bare = np.ones((len(self.sources.sizes), len(self.targets.sizes)), bool)
        bare[next(ends)[drawn.row], next(ends)[drawn.col]] = False
        rows = self.checked[:: max(1, _CHECKED_POINTS * len(self.log_v) // 2**26)]
        shares = self.cost.take(rows).kernel(self.epsilon).shares(self.log_v)
        return float(shares.sum(where=bare[self.sources.codes[rows]][:, self.targets.codes], dtype=float) / len(rows))

    @cached_property
    def _true_barycenters(self) -> Array:
        return self._barycenters(self.cost)

    def _barycenters(self, cost: Cost) -> Array:
        return cost.take(self.checked).kernel(self.epsilon).average(self.log_v, self.targets.points)


def _chances(importance: Array, sizes: Array, pairs: float) -> Array:
    """Chances in proportion to the importance, up to 1, that keep this many pairs."""
    from scipy.optimize import brentq  # slow to import

    gain = brentq(lambda log: np.vdot(np.minimum(importance * np.exp(log), 1), sizes) - pairs, -30, 70, xtol=0.01)
    return np.minimum(importance * np.exp(gain), 1)


def _drawn(chances: Array, phases: Array, sources: Regions, targets: Regions) -> sparse.csr_matrix:
    shape = sources.n_groups.sum(), targets.n_groups.sum()
    starts, room = np.zeros(shape[0] + 1, np.int64), int(sources.n_groups @ np.ceil(chances * targets.n_groups).sum(1))
    groups, weights = np.empty(room, np.int32), np.empty(room, np.float32)
    _draw(chances, phases, sources.n_groups, targets.n_groups, starts, groups, weights)
    return sparse.csr_matrix((weights[: starts[-1]].copy(), groups[: starts[-1]].copy(), starts), shape)


@njit(cache=True, nogil=True, error_model="numpy")
def _draw(
    chances: Array, phases: Array, n_rows: Array, n_columns: Array, starts: Array, groups: Array, weights: Array
) -> None:
    """Tiles at even steps along each row, from starts a golden ratio apart, so that the columns fare evenly too."""
    count = row = 0
    for a in range(len(n_rows)):
        for u in range(n_rows[a]):
            first = 0
            for b in range(len(n_columns)):
                chance, at = chances[a, b], phases[a, b] + u * 0.6180339887498949
                at -= np.floor(at)
                while at < chance * n_columns[b]:
                    groups[count], weights[count] = first + min(int(at / chance), n_columns[b] - 1), 1 / chance
                    count, at = count + 1, at + 1
                first += n_columns[b]
            row += 1
            starts[row] = count
