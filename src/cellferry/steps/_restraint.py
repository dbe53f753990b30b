"""Keeps a correction from tearing cells away from their own batch's neighbours."""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numba import njit

from ..ot._hubs import hub_kernel
from ..ot._kernel import Ban
from ..ot._pairs import squared_distances
from ..ot._threads import run_all
from ..ot._types import Array, Device
from ._batches import Batches
from ._neighborhoods import NEIGHBORS, neighbors_of

_PROBED_CELLS, _PROBED_NEIGHBORS = 1000, 48
_MOST_STEPS = 8
# A cell's springs pull in different directions, so it can go several times as far as their mean asks.
_LONGEST_STRIDE = 2.5


class Restraint:
    """Follows a sample of the moving cells, to tell what share of their own batch's neighbours they keep."""

    def __init__(self, start: Array, batches: Batches, rng: np.random.Generator, device: Device) -> None:
        self._start, self._device = start, device
        is_followed = (batches.sizes > 2 * NEIGHBORS) & (np.arange(len(batches.sizes)) != batches.reference)
        self._followed = [batches.slices[batch] for batch in np.flatnonzero(is_followed)]
        self._cells = np.sort(rng.permutation(np.flatnonzero(is_followed[batches.codes]))[:_PROBED_CELLS])
        self._near = np.empty((len(self._cells), _PROBED_NEIGHBORS), int)
        for own in self._followed:
            probed = slice(*np.searchsorted(self._cells, [own.start, own.stop]))
            if len(cells := self._cells[probed]):
                itself = Ban(cells, np.arange(own.start, own.stop), equal=True)
                kernel = hub_kernel(start[cells], start[own], 1.0, "cpu", (itself,))
                found = kernel.strongest(np.zeros(own.stop - own.start), _PROBED_NEIGHBORS)[0]
                self._near[probed] = np.where(found < 0, -1, found + own.start)

    def kept(self, points: Array) -> float:
        """The share kept at these new positions."""
        if not len(self._cells):
            return 1.0
        cells, near = np.repeat(self._cells, _PROBED_NEIGHBORS), np.maximum(self._near, 0).ravel()
        squares = squared_distances(points, points, cells, near).reshape(self._near.shape)
        squares[self._near < 0] = np.inf
        return float(np.mean(squares[:, :NEIGHBORS] <= np.sort(squares, axis=1)[:, NEIGHBORS - 1, None]))

    def apply(self, safe: Array, bold: Array, floor: float) -> Array:
        """Positions near `bold` that keep `floor` of the neighbours.

        Restoring the neighbourhoods' shapes costs the least mixing. If that is not enough, the cells go part of the
        way back to `safe`; where that has already spent the floor, a little more is allowed.
        """
        if (kept := self.kept(bold)) >= floor:
            return bold
        springs = [_Springs.of(self._start, own, self._device) for own in self._followed]
        for _ in range(_MOST_STEPS):
            relaxed = _relaxed(bold, springs)
            if (now := self.kept(relaxed)) >= floor:
                return relaxed
            if now <= kept:
                break
            bold, kept = relaxed, now
        floor, move = min(floor, self.kept(safe) - 0.01), bold - safe
        shares = np.linspace(1, 0, 21, dtype=np.float32)
        fits = bisect_left(shares, True, hi=len(shares) - 1, key=lambda share: self.kept(safe + share * move) >= floor)
        return safe + shares[fits] * move


class _Springs(NamedTuple):
    """From each cell of one batch to its neighbours there, before any correction."""

    cells: slice
    ends: Array
    lengths: Array

    @classmethod
    def of(cls, start: Array, cells: slice, device: Device) -> _Springs:
        ends = neighbors_of(points := start[cells], device)
        squares = squared_distances(points, points, np.repeat(np.arange(len(ends)), NEIGHBORS), ends.ravel())
        return cls(cells, ends, np.sqrt(squares, dtype=np.float32).reshape(ends.shape))


def _relaxed(points: Array, springs: list[_Springs]) -> Array:
    moved, stride = points.copy(), min(_LONGEST_STRIDE, float(points.shape[1]))

    def relax(batch: _Springs) -> None:
        own = points[batch.cells]
        forces, counts = np.zeros_like(own), np.zeros(len(own), np.float32)
        _pull(own, batch.ends, batch.lengths, np.empty(NEIGHBORS, np.float32), forces, counts)
        forces *= (stride / counts)[:, None]
        moved[batch.cells] += forces

    run_all(relax, springs)
    return moved


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def _pull(points: Array, ends: Array, lengths: Array, now: Array, forces: Array, counts: Array) -> None:
    """Each cell's springs want their old lengths up to one factor, so a neighbourhood may turn and swell freely."""
    for i in range(len(ends)):
        total_now, total_before = np.float32(0), np.float32(1e-12)
        for place in range(ends.shape[1]):
            j, square = np.uintp(ends[i, place]), np.float32(0)
            for k in range(points.shape[1]):
                square += (points[j, k] - points[i, k]) * (points[j, k] - points[i, k])
            now[place] = math.sqrt(square) + 1e-9
            total_now, total_before = total_now + now[place], total_before + lengths[i, place]
        for place in range(ends.shape[1]):
            j = np.uintp(ends[i, place])
            strain = np.float32(1) - lengths[i, place] * total_now / (total_before * now[place])
            for k in range(points.shape[1]):
                force = strain * (points[j, k] - points[i, k])
                forces[i, k] += force
                forces[j, k] -= force
            counts[i] += 1
            counts[j] += 1
