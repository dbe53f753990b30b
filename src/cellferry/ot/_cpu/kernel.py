"""Feeds the compiled loops: packing, padding and tasks for the threads."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from .._kernel import Kernel, Layout, RowRule
from .._threads import for_numba, run_all
from .._types import Array
from . import loops
from .loops import STRIP, Operands, Scratch
from .simd import TILE_ROWS, tile_width

_LOG2 = np.log(2)
_FORMS = {"product": loops.PRODUCT, "root": loops.ROOT, "matrix": loops.MATRIX}
_PAIRS_PER_TASK = 2**18
_MOST_TASKS = 64
_NARROW = 6  # values that fill less of a tile than one part in this many are averaged one by one


def _round_up(n: int, multiple: int) -> int:
    return n + -n % multiple


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that start on a cache line: a vector that straddles two costs double."""
    size = prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


class CpuKernel(Kernel):
    """The kernel as threaded, vectorised loops that store no matrix."""

    def __init__(self, layout: Layout, epsilon: float) -> None:
        self.dtype = layout.left.dtype
        self._layout, self._epsilon = layout, epsilon
        self._n, self._m, self._width = len(layout.rows), len(layout.columns), tile_width(self.dtype)
        self._length = _round_up(self._m, self._width)
        self._depth = 0 if layout.form == "matrix" else layout.left.shape[1]
        self._spare: list[Scratch] = []

    def sweep(self, log_v: Array, rule: RowRule) -> tuple[Array, Array]:
        operands, row_terms = self._operands(log_v)
        tasks, log_rows = self._tasks(), np.empty(self._n)
        sums, scales = aligned((len(tasks), self._length), self.dtype), np.empty(len(tasks))
        update = row_terms / _LOG2, rule.log_a / _LOG2, float(rule.damping), float(rule.ceiling / _LOG2)
        self._run(loops.sweep, operands, tasks, 0, *update, log_rows, sums, scales)
        total = np.einsum("t,tj->j", np.exp2(scales - scales.max()).astype(self.dtype), sums[:, : self._m])
        log_columns = np.log(total, out=np.full(self._m, -np.inf), where=total > 2.0**-30, dtype=float)
        return log_rows * _LOG2, log_columns + scales.max() * _LOG2

    def average(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        operands, _ = self._operands(log_v, bounds)
        p = values.shape[-1]
        is_narrow = p * _NARROW <= self._width
        padded = aligned(
            (len(operands.columns), self._length, p if is_narrow else _round_up(p, self._width)), self.dtype
        )
        if is_narrow:
            for own, tiles in zip(np.broadcast_to(values, (len(padded), self._m, p)), padded, strict=True):
                loops.lay_in_tiles(for_numba(own, self.dtype), tiles.reshape(-1, p, self._width))
        else:
            padded[:, : self._m, :p] = values
        out = np.empty((self._n, p), self.dtype)
        self._run(loops.average, operands, self._tasks(bounds), padded.shape[2], padded, out)
        return out

    def spread(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        operands, _ = self._operands(log_v, bounds)
        p = values.shape[1]
        shape = self._length // self._width, p, self._width
        # Each task has its own sums, which take memory, and time to add up.
        tasks = self._tasks(bounds, most=min(max(2**23 // prod(shape), 2), max(self._n // (32 * p), 4), _MOST_TASKS))
        sums = aligned((len(tasks), *shape), self.dtype)
        self._run(loops.spread, operands, tasks, shape[1], for_numba(values, self.dtype), sums)
        firsts = np.searchsorted(tasks[:, 2], np.arange(len(operands.columns) + 1))
        tiles = np.stack([sums[start:stop].sum(0) for start, stop in pairwise(firsts)])
        out = tiles.swapaxes(2, 3).reshape(len(tiles), self._length, p)[:, : self._m]
        return out[0] if bounds is None else out

    def shares(self, log_v: Array) -> Array:
        out = np.empty((self._n, self._m), self.dtype)
        self._run(loops.shares, self._operands(log_v)[0], self._tasks(), 0, out)
        return out

    def strongest(self, log_v: Array, k: int) -> tuple[Array, Array]:
        operands, row_terms = self._operands(log_v)
        indices, exponents = np.full((self._n, k), -1, np.int32), np.full((self._n, k), -np.inf, self.dtype)
        self._run(loops.strongest, operands, self._tasks(), 3 * _round_up(2 * k, self._width), indices, exponents)
        return indices, exponents * _LOG2 + row_terms[:, None]

    @cached_property
    def _fixed(self) -> Operands:
        layout, depth = self._layout, self._depth
        right = aligned((self._length // self._width, depth, self._width), self.dtype)
        loops.lay_in_tiles(for_numba(layout.right, self.dtype), right)
        row_codes = np.empty((len(layout.bans), self._n), np.int32)
        column_codes = np.full((len(layout.bans), self._length), -1, np.int32)
        for place, ban in enumerate(layout.bans):
            row_codes[place], column_codes[place, : self._m] = ban.rows, ban.columns
        equal = np.array([ban.equal for ban in layout.bans], bool)
        gain, left = float(layout.unit / self._epsilon / _LOG2), for_numba(layout.left, self.dtype)
        return Operands(_FORMS[layout.form], gain, left, right, left[:0], row_codes, column_codes, equal)

    def _operands(self, log_v: Array, bounds: Array | None = None) -> tuple[Operands, Array]:
        """The loops' inputs, and what each row's logarithms lack."""
        terms = log_v - self._layout.columns / self._epsilon
        # Rounding is relative, so the terms are taken from their peak before they lose precision.
        peak = max(terms.max(), -1e300)
        columns = aligned((1 if bounds is None else len(bounds) - 1, self._length), self.dtype)
        columns[:, : self._m], columns[:, self._m :] = (terms - peak) / _LOG2, -np.inf
        return self._fixed._replace(columns=columns), peak - self._layout.rows / self._epsilon

    def _tasks(self, bounds: Array | None = None, most: int = _MOST_TASKS) -> Array:
        """Runs of rows. They depend on the sizes alone, so sums are identical on any number of threads."""
        count = min(max(self._n * self._m // _PAIRS_PER_TASK, 1), most)
        size = _round_up(-(-self._n // count), STRIP) or 1
        groups = pairwise([0, self._n] if bounds is None else bounds.tolist())
        runs = [(i, min(i + size, stop), g) for g, (start, stop) in enumerate(groups) for i in range(start, stop, size)]
        return np.array(runs, np.int64).reshape(-1, 3)

    def _run(self, loop: Callable[..., None], operands: Operands, tasks: Array, wide: int, *arrays: Any) -> None:
        if self._spare and self._spare[0].block.shape[1] != wide:
            self._spare = []

        def run(task: int) -> None:
            try:
                scratch = self._spare.pop()
            except IndexError:
                scratch = self._scratch(wide, self._length)
            loop(operands, scratch, tasks, task, *arrays)
            self._spare.append(scratch)

        run_all(run, range(len(tasks)))

    def _scratch(self, wide: int, length: int) -> Scratch:
        # An odd number of cache lines per row keeps the rows out of each other's cache sets.
        line = 64 // self.dtype.itemsize
        stride = (_round_up(length + TILE_ROWS, line) // line | 1) * line
        return Scratch(
            strip=aligned((STRIP, stride), self.dtype),
            packed=np.zeros((self._depth, STRIP), self.dtype),
            zeros=np.zeros((1, stride), self.dtype),
            weights=np.zeros(STRIP, self.dtype),
            log_sums=np.zeros(STRIP),
            block=aligned((STRIP, wide), self.dtype),
            columns=np.empty(wide, np.int32),
        )
