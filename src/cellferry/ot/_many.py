"""Exact transport between many pairs of weighted clouds, with no Python in the loop."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from ._simplex import improve, pivots_in_a_call, plant
from ._threads import for_numba, run_all
from ._tree import compiled
from ._types import Array

_TASK = 2**21  # pairs of points that a thread takes at a time
_SETUP = 2**9  # what a problem costs besides, in the same unit


@dataclass(frozen=True)
class Clouds:
    """Cloud k is the points from bounds[k] up to bounds[k + 1], whose positive weights count relative to their sum."""

    points: Array
    weights: Array
    bounds: Array

    @classmethod
    def of(cls, clouds: list[Array], weights: list[Array] | None = None) -> Self:
        """From an array for each cloud."""
        points, bounds = for_numba(np.concatenate(clouds), float), np.cumsum([0, *map(len, clouds)], dtype=np.int64)
        return cls(points, np.ones(len(points)) if weights is None else np.concatenate(weights, dtype=float), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, k: int) -> Array:
        return self.points[self.bounds[k] : self.bounds[k + 1]]

    def weights_of(self, k: int) -> Array:
        """One cloud's weights."""
        return self.weights[self.bounds[k] : self.bounds[k + 1]]

    @cached_property
    def sizes(self) -> Array:
        """Points in each cloud."""
        return np.diff(self.bounds)

    @property
    def means(self) -> Array:
        """Clouds × dimensions, weights aside."""
        return np.add.reduceat(self.points, self.bounds[:-1]) / self.sizes[:, None]

    def take(self, chosen: Array) -> Self:
        """Some of the clouds."""
        return self.of([self[k] for k in chosen], [self.weights_of(k) for k in chosen])

    def at(self, points: Array) -> Self:
        """The same clouds, with their points in other places."""
        return replace(self, points=points)

    def thinned(self, most: int | None) -> Self:
        """At most so many points of each cloud, evenly spaced in its order."""
        if most is None or most >= self.sizes.max():
            return self
        kept = [(2 * np.arange(min(n, most)) + 1) * n // (2 * min(n, most)) for n in self.sizes]
        return self.of([self[k][i] for k, i in enumerate(kept)], [self.weights_of(k)[i] for k, i in enumerate(kept)])

    def tasks(self, pairs: Array, scale: int = 1) -> list[slice]:
        """Runs of these pairs of clouds that are each worth `scale` calls."""
        work = np.cumsum(self.sizes[pairs].prod(1) + _SETUP) // (scale * _TASK)
        return [slice(*ends) for ends in pairwise([*np.flatnonzero(np.diff(work, prepend=-1)), len(pairs)])]


def exact_costs(clouds: Clouds, pairs: Array, *, root: bool) -> Array:
    """The cost of each pair's plan per unit of mass, under the squared Euclidean distance or its `root`."""
    unit = np.abs(clouds.points).max() or 1.0  # so that no square overflows
    points = np.divide(clouds.points, unit, order="F")  # as `solve` reads them

    def solved(task: slice) -> Array:
        return Plans(clouds, pairs[task]).solve(points, root=root)

    return np.concatenate([np.empty(0), *run_all(solved, clouds.tasks(pairs))]) * unit ** (2 - root)


class Plans:
    """The plans of some pairs of clouds. When the points move, each solve starts from the last."""

    def __init__(self, clouds: Clouds, pairs: Array) -> None:
        self._clouds, self._pairs = clouds, for_numba(pairs, np.int64)
        self._starts = np.cumsum(np.append(0, clouds.sizes[pairs].sum(1)), dtype=np.int64)
        self._parent, self._flow = np.empty(self._starts[-1], np.uint32), np.empty(self._starts[-1])
        self._tasks, self._planted = clouds.tasks(pairs), np.zeros(len(pairs), bool)

    def solve(self, points: Array, *, root: bool) -> Array:
        """As `exact_costs`, with the clouds' points at these places."""
        clouds, across, costs = self._clouds, for_numba(points.T, float), np.full(len(self._pairs), -1.0)

        def job(task: slice) -> None:
            trees = self._starts[task], self._parent, self._flow, self._planted[task]
            while (costs[task] < 0).any():
                _solve(across, clouds.weights, clouds.bounds, self._pairs[task], *trees, root, costs[task])

        run_all(job, self._tasks)
        return costs

    def gradient(self, points: Array, factors: Array) -> Array:
        """Of `factors` @ `solve(points, root=True)`, just solved. The plans can be held fixed (Danskin's theorem)."""
        points, out = for_numba(points, float), np.zeros(points.shape)
        _pull(points, self._clouds.bounds, self._pairs, self._starts, self._parent, self._flow, factors, out)
        return out


@compiled
def _fill(across: Array, first: int, second: int, root: bool, costs: Array) -> None:
    """The costs between two runs of points, which are given as dimensions × points."""
    (n, m), depth = costs.shape, len(across)
    for i in range(n):
        row = costs[i]
        for j in range(m):
            row[j] = 0.0
        for k in range(0, depth - 3, 4):
            x0, x1, x2, x3 = (
                across[k, first + i],
                across[k + 1, first + i],
                across[k + 2, first + i],
                across[k + 3, first + i],
            )
            y0, y1, y2, y3 = across[k, second:], across[k + 1, second:], across[k + 2, second:], across[k + 3, second:]
            for j in range(m):
                row[j] += ((x0 - y0[j]) ** 2 + (x1 - y1[j]) ** 2) + ((x2 - y2[j]) ** 2 + (x3 - y3[j]) ** 2)
        for k in range(depth - depth % 4, depth):
            x0, y0 = across[k, first + i], across[k, second:]
            for j in range(m):
                row[j] += (x0 - y0[j]) ** 2
        if root:
            for j in range(m):
                row[j] = np.sqrt(row[j])


@compiled
def _solve(
    across: Array,
    weights: Array,
    bounds: Array,
    pairs: Array,
    starts: Array,
    parents: Array,
    flows: Array,
    planted: Array,
    root: bool,
    out: Array,
) -> None:
    """Work on the pairs whose cost in `out` is still negative. A long one takes several calls."""
    for p in range(len(pairs)):
        if not out[p] < 0:
            continue
        first, second = bounds[pairs[p, 0]], bounds[pairs[p, 1]]
        n, m = bounds[pairs[p, 0] + 1] - first, bounds[pairs[p, 1] + 1] - second
        parent, flow = parents[starts[p] : starts[p] + n + m], flows[starts[p] : starts[p] + n + m]
        costs, potential, masses, sent, taken = np.empty((n, m)), np.empty(n + m), np.empty(n + m), 0.0, 0.0
        _fill(across, first, second, root, costs)
        if not planted[p]:
            for i in range(n):
                sent += weights[first + i]
            for j in range(m):
                taken += weights[second + j]
            for node in range(n + m):  # whole weights stay whole, so flows are exact
                masses[node] = weights[first + node] * taken if node < n else weights[second + node - n] * sent
            plant(costs, masses, parent, flow, potential)
            planted[p] = True
        if not improve(costs, parent, flow, potential, pivots_in_a_call(n + m)):
            return
        cost = mass = 0.0
        for node in range(n + m):
            cost += flow[node] * (costs[node, parent[node] - n] if node < n else costs[parent[node] % n, node - n])
            mass += flow[node]
        out[p] = cost / mass


@compiled
def _pull(
    points: Array,
    bounds: Array,
    pairs: Array,
    starts: Array,
    parents: Array,
    flows: Array,
    factors: Array,
    out: Array,
) -> None:
    for p in range(len(pairs)):
        first, second = bounds[pairs[p, 0]], bounds[pairs[p, 1]]
        n, mass = bounds[pairs[p, 0] + 1] - first, 0.0
        parent, flow = parents[starts[p] : starts[p + 1]], flows[starts[p] : starts[p + 1]]
        for node in range(len(flow)):
            mass += flow[node]
        for node in range(len(flow)):
            if flow[node] * factors[p] == 0:
                continue
            i, j, squared = first + min(node, parent[node]), second + max(node, parent[node]) - n, 0.0
            for k in range(points.shape[1]):
                squared += (points[i, k] - points[j, k]) ** 2
            force = factors[p] * flow[node] / mass / np.sqrt(squared) if squared else 0.0
            for k in range(points.shape[1]):
                change = force * (points[i, k] - points[j, k])
                out[i, k] += change
                out[j, k] -= change
