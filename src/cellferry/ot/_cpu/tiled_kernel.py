"""The kernel of a cost that keeps only some tiles of its pairs."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from .._kernel import GROUP, Kernel, Layout, RowRule, Tiles
from .._threads import run_all
from .._types import Array
from . import tiled_loops
from .kernel import CpuKernel, aligned
from .loops import STRIP, Operands
from .tiled_loops import Gathered, Support

_MOST_TASKS = 16


class TiledKernel(Kernel):
    """Puts the points in the order of their groups, with each group of columns padded to full width."""

    def __init__(self, layout: Layout, tiles: Tiles, epsilon: float) -> None:
        self.dtype, self._epsilon = layout.left.dtype, epsilon
        self._rows, by_group = np.argsort(tiles.rows, kind="stable"), np.argsort(tiles.columns, kind="stable")
        self._row_places, self._column_places = np.empty_like(self._rows), np.empty_like(by_group)
        self._row_places[self._rows] = np.arange(len(self._rows))
        groups = tiles.columns[by_group]
        self._column_places[by_group] = GROUP * groups + np.arange(len(groups)) - np.searchsorted(groups, groups)
        self._columns = np.full(GROUP * tiles.weights.shape[1], -1)
        self._columns[self._column_places] = np.arange(len(by_group))
        ordered = layout.take(self._rows, self._columns)
        ordered.columns[self._columns < 0] = np.inf
        used, bounds = np.unique(tiles.rows[self._rows], return_index=True)
        weights = tiles.weights[used]
        lists = np.append(bounds, len(self._rows)), weights.indptr.astype(np.int64), weights.indices.astype(np.int32)
        self._ordered = _InGroups(ordered, epsilon, Support(*lists, np.log2(weights.data).astype(self.dtype)))

    def sweep(self, log_v: Array, rule: RowRule) -> tuple[Array, Array]:
        log_rows, log_columns = self._ordered.sweep(log_v[self._columns], rule._replace(log_a=rule.log_a[self._rows]))
        return log_rows[self._row_places], log_columns[self._column_places]

    def average(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        return self._ordered.average(log_v[self._columns], values[self._columns])[self._row_places]

    def spread(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        return self._ordered.spread(log_v[self._columns], values[self._rows])[self._column_places]

    def strongest(self, log_v: Array, k: int) -> tuple[Array, Array]:
        columns, logs = self._ordered.strongest(log_v[self._columns], k)
        return np.append(self._columns, -1).astype(np.int32)[columns[self._row_places]], logs[self._row_places]

    def shares(self, log_v: Array) -> Array:
        layout, support = self._ordered.layout, self._ordered.support
        shares = np.zeros((len(self._rows), len(log_v) + 1), self.dtype)  # the last column takes the padding
        for (start, stop), (first, last) in zip(pairwise(support.bounds), pairwise(support.starts), strict=True):
            if last > first:
                places = (GROUP * support.groups[first:last, None] + np.arange(GROUP)).ravel()
                columns, weights = self._columns[places], np.repeat(support.log_weights[first:last], GROUP)
                kernel = CpuKernel(layout.take(slice(start, stop), places), self._epsilon)
                shares[np.ix_(self._rows[start:stop], columns)] = kernel.shares(log_v[columns] + weights * np.log(2))
        return shares[:, :-1]


class _InGroups(CpuKernel):
    """Runs each loop's tiled twin."""

    def __init__(self, layout: Layout, epsilon: float, support: Support) -> None:
        super().__init__(layout, epsilon)
        self.layout, self.support = layout, support

    def _tasks(self, bounds: Array | None = None, most: int = _MOST_TASKS) -> Array:
        """Runs of groups with equally many tiles."""
        starts = self.support.starts
        cuts = np.searchsorted(starts, np.linspace(0, starts[-1], min(most, _MOST_TASKS) + 1)[1:-1])
        return np.array([(*ends, 0) for ends in pairwise([0, *cuts, len(starts) - 1])], np.int64)

    def _run(self, loop: Callable[..., None], operands: Operands, tasks: Array, wide: int, *arrays: Any) -> None:
        longest = GROUP * int(np.diff(self.support.starts).max()) + STRIP

        def run(task: int) -> None:
            buffers = (aligned((longest * size,), self.dtype) for size in (self._depth, 1, max(wide, 1)))
            right, columns, values = buffers
            codes = np.empty(longest * len(operands.bans_equal), np.int32)
            local = Gathered(right, columns, codes, values, np.zeros((1, 3), np.int64))
            twin = getattr(tiled_loops, loop.__name__)
            twin(operands, self.support, self._scratch(wide, longest), local, tasks, task, *arrays)

        run_all(run, range(len(tasks)))
