"""Where a plan puts each cell, how surely, and whether it names two places."""

from typing import NamedTuple

import numpy as np
from numba import njit
from scipy import sparse

from ...ot._threads import blocks, for_numba, run_all
from ...ot._types import Array

_STEPS = 12
_SOFTENING = 0.03  # of the cell's spread; without it a median would stick to single spots
_LEAST_SHARE = 0.2
_APART = 5.0  # in standard deviations within a place; the two halves of an even stripe are 3.5 apart
_STRAY = 2  # times as far out as 99% of the spots
_DISTANT = 0.5  # in radii of the section


class Places(NamedTuple):
    """For each cell, in the tissue's units."""

    positions: Array
    spreads: Array
    """The mean distance from the position to the cell's spots."""
    alternatives: Array
    """The second place, or NaN."""


def without_strays(coordinates: Array) -> Array:
    """With stray spots drawn in to the section's edge, since a single one could set its size and its shape."""
    offsets = coordinates - np.median(coordinates, axis=0)
    distances = np.linalg.norm(offsets, axis=1, keepdims=True)
    edge = np.quantile(distances, 0.99, method="lower") or distances.max()
    return coordinates - offsets * np.where(distances > _STRAY * edge, 1 - edge / np.maximum(distances, edge), 0)


def places(plan: sparse.csr_matrix, coordinates: Array) -> Places:
    """The geometric median of each row's spots or, where they form two distant groups, of the heavier one."""
    body = without_strays(coordinates)
    centre, radius = body.mean(0), np.sqrt(body.var(0).sum())
    points = np.zeros((len(coordinates), 3))
    points[:, : len(centre)] = (coordinates - centre) / radius
    starts, spots, masses = for_numba(plan.indptr, np.int64), for_numba(plan.indices, np.int32), plan.data
    out = np.full((plan.shape[0], 7), np.nan)
    run_all(
        lambda rows: _place(starts[rows.start : rows.stop + 1], spots, masses, points, out[rows]),
        blocks(len(out), 1024),
    )
    first, second = (out[:, start : start + len(centre)] * radius + centre for start in (0, 3))
    return Places(first, out[:, 6] * radius, second)


@njit(cache=True, nogil=True, error_model="numpy")
def _place(starts: Array, spots: Array, masses: Array, points: Array, out: Array) -> None:
    for i in range(len(out)):
        xyz, weights = points[spots[starts[i] : starts[i + 1]]], masses[starts[i] : starts[i + 1]].copy()
        weights /= weights.sum()
        second = _second_place(xyz, weights)
        _median(xyz, weights - second, out[i, :3])
        if second.sum() > 0:
            _median(xyz, second, out[i, 3:6])
        out[i, 6] = 0
        for k in range(len(xyz)):
            out[i, 6] += weights[k] * _distance(xyz, k, out[i])


@njit(cache=True, nogil=True, error_model="numpy", inline="always")
def _distance(xyz: Array, k: int, point: Array) -> float:
    return np.sqrt((xyz[k, 0] - point[0]) ** 2 + (xyz[k, 1] - point[1]) ** 2 + (xyz[k, 2] - point[2]) ** 2)


@njit(cache=True, nogil=True, error_model="numpy")
def _mean(xyz: Array, weights: Array, out: Array) -> None:
    x = y = z = total = 0.0
    for k in range(len(xyz)):
        x, y, z = x + weights[k] * xyz[k, 0], y + weights[k] * xyz[k, 1], z + weights[k] * xyz[k, 2]
        total += weights[k]
    out[0], out[1], out[2] = x / total, y / total, z / total


@njit(cache=True, nogil=True, error_model="numpy")
def _median(xyz: Array, weights: Array, out: Array) -> None:
    """Weiszfeld's iteration, from the mean."""
    _mean(xyz, weights, out)
    pulls, floor = np.empty(len(xyz)), 1e-12
    for k in range(len(xyz)):
        floor += _SOFTENING * weights[k] * _distance(xyz, k, out)
    for _ in range(_STEPS):
        for k in range(len(xyz)):
            pulls[k] = weights[k] / (_distance(xyz, k, out) + floor)
        _mean(xyz, pulls, out)


@njit(cache=True, nogil=True, error_model="numpy")
def _second_place(xyz: Array, weights: Array) -> Array:
    """The weights of the lighter half of the best cut across the longest axis, or zeros if the halves are not apart."""
    centre, axis, along = np.empty(3), np.array([0.8, 0.5, 0.33]), np.empty(len(xyz))
    _mean(xyz, weights, centre)
    for _ in range(_STEPS):
        x = y = z = 0.0
        for k in range(len(xyz)):
            dx, dy, dz = xyz[k, 0] - centre[0], xyz[k, 1] - centre[1], xyz[k, 2] - centre[2]
            along[k] = dx * axis[0] + dy * axis[1] + dz * axis[2]
            x, y, z = x + weights[k] * along[k] * dx, y + weights[k] * along[k] * dy, z + weights[k] * along[k] * dz
        length = np.sqrt(x * x + y * y + z * z) + 1e-300
        axis[0], axis[1], axis[2] = x / length, y / length, z / length
    cut = share = gap = 0.0
    for _ in range(3):
        share = moment = 0.0
        for k in range(len(xyz)):
            if along[k] > cut:
                share, moment = share + weights[k], moment + weights[k] * along[k]
        side, gap = cut, moment / (share * (1 - share))
        cut = (0.5 - share) * gap
    within, second = length - share * (1 - share) * gap**2, np.zeros(len(xyz))
    if min(share, 1 - share) >= _LEAST_SHARE and gap > _DISTANT and gap**2 > _APART**2 * within:
        for k in range(len(xyz)):
            second[k] = weights[k] * ((along[k] > side) == (share < 0.5))
    return second
