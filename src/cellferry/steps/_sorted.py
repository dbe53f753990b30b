"""Batches sorted to one type. They differ from the rest mostly by composition, which no hub can tell from an effect."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from ..ot._hubs import hub_kernel
from ..ot._kernel import Ban
from ..ot._neighbors import not_itself
from ..ot._types import Array
from ._batches import Batches
from ._neighborhoods import ramp

_NARROW, _SMALL, _GRAINY = 0.7, 0.2, 1.25
_HANDFUL, _MOST_HANDFULS, _MOST_BATCHES = 64, 8, 8
_MOST_OTHERS, _MOST_CELLS = 8192, 256
_NEIGHBORS, _STEPS = 30, 8
# A shift's doubt is its length, in radii of the other batches, times the difference in shape where it lands.
_DOUBTFUL, _IMPLAUSIBLE = (0.08, 0.2), 0.35


@dataclass(frozen=True)
class SortedBatches:
    """Which batches look like one type."""

    narrow: Array
    """They vary much less than the others, for lack of types and not merely of noise or of range."""
    sliding: Array
    """They are also too small to hold hubs on their type, and would slide toward whichever type is densest. So they
    take no part in the local corrections, and are moved whole by `settling_shifts`."""

    @classmethod
    def of(cls, points: Array, batches: Batches) -> Self:
        """From the cells' coordinates, in the order of `batches`."""
        clouds = [points[own] for own in batches.slices]
        variances = np.array([cloud[:: 1 + len(cloud) // 2000].var(0).sum() for cloud in clouds])
        sizes, n = batches.sizes, len(points)
        narrow = variances < _NARROW * (variances @ sizes - variances * sizes) / (n - sizes)
        wide = np.flatnonzero(~narrow)
        wide = wide[np.argsort(-sizes[wide], kind="stable")[:_MOST_BATCHES]]
        usual = cache(lambda count: np.average([_grain(clouds[other], count) for other in wide], weights=sizes[wide]))
        for batch in np.flatnonzero(narrow & (sizes >= _HANDFUL // 4)):
            count = _HANDFUL if sizes[batch] >= _HANDFUL else _HANDFUL // 4
            narrow[batch] = _grain(clouds[batch], count) > _GRAINY * usual(count)
        return cls(narrow, narrow & (sizes < _SMALL * n))


def _grain(cloud: Array, count: int) -> float:
    """The squared gap to the nearest among `count` cells, over the variance. It is high in a single type."""
    count = min(count, len(cloud))
    order = np.random.default_rng(0).permutation(len(cloud))[: count * min(len(cloud) // count, _MOST_HANDFULS)]
    handfuls = (cloud[order] - cloud[order].mean(0)).reshape(-1, count, cloud.shape[1])
    norms = (handfuls**2).sum(2)
    squares = norms[:, :, None] + norms[:, None] - 2 * handfuls @ handfuls.swapaxes(1, 2)
    return float(np.sort(squares, axis=2)[..., min(1, count - 1)].mean() / (norms.mean() + 1e-12))


def settling_shifts(points: Array, batches: Batches, moving: Array, fixed: Array) -> tuple[Array, Array]:
    """A shift for each `moving` batch, after which it lies among the `fixed` ones as their own cells do; and how sure
    it is, from 0 to 1, that the batch has landed on its own type.

    Any cell is drawn toward the mean of its neighbours, which lies where cells are denser. Only the pull beyond what
    those neighbours feel themselves counts, so a batch with no effect stays where it is. So does one that would go
    far to land on cells of another shape, unless labels vouch for them: the others lack its type.
    """
    shifts, sure = np.zeros((len(moving), points.shape[1]), np.float32), np.zeros(len(moving), np.float32)
    if not moving.any() or not fixed.any():
        return shifts, sure
    others = np.flatnonzero(fixed[batches.codes])
    others = others[:: 1 + len(others) // _MOST_OTHERS]
    known, labels = points[others], batches.labels

    def means(values: Array, cells: Array, at: Array, *bans: Ban) -> tuple[Array, Array, Array]:
        """The cells that have neighbours, the mean over those, and the neighbours."""
        bans += () if labels is None else (Ban(labels[cells], labels[others], equal=False),)
        found = hub_kernel(at, known, 1.0, "cpu", bans).strongest(np.zeros(len(known)), _NEIGHBORS)[0]
        found = found[places := np.flatnonzero(found[:, 0] >= 0)]
        padded = np.pad(values, ((0, 1), (0, 0)))
        return places, sum(padded[column] for column in found.T) / (found >= 0).sum(1, keepdims=True), found

    unpulled, radius = known.copy(), np.sqrt(known.var(0).sum()) + 1e-12
    places, centres, _ = means(known, others, known, not_itself(len(known)))
    unpulled[places] += known[places] - centres
    for batch in np.flatnonzero(moving):
        cells = np.arange(batches.bounds[batch], batches.bounds[batch + 1], 1 + batches.sizes[batch] // _MOST_CELLS)
        for _ in range(_STEPS):
            places, targets, found = means(unpulled, cells, points[cells] + shifts[batch])
            shifts[batch] = (targets - points[cells[places]]).sum(0) / max(len(targets), 1)
        landing, visits = np.unique(others[found[found >= 0]], return_counts=True)
        if len(landing):
            vouched = labels is not None and min(np.mean(labels[at] >= 0) for at in (cells, landing)) > 0.5
            unlike = 0 if vouched else _unlikeness(points[cells], points[landing], visits)
            doubt = np.linalg.norm(shifts[batch]) / radius * unlike
            shifts[batch] *= doubt < _IMPLAUSIBLE
            sure[batch] = 1 - ramp(doubt, *_DOUBTFUL)
    return shifts, sure


def _unlikeness(x: Array, y: Array, weights: Array) -> float:
    """From 0, if two clouds vary along the same axes as far as their sizes can tell, to about 1 for unrelated axes."""
    (a, noise_a), (b, noise_b) = _shape(x, np.ones(len(x))), _shape(y, weights)
    return float((np.sum((a - b) ** 2) - noise_a - noise_b) / (np.sum(a**2) + np.sum(b**2) + 1e-12))


def _shape(cloud: Array, weights: Array) -> tuple[Array, float]:
    """How a covariance of trace 1 differs from a sphere's, and the squared error that sampling leaves in it."""
    weights = weights / weights.sum()
    cloud = cloud - weights @ cloud
    norms = (cloud**2).sum(1)
    trace = weights @ norms + 1e-12
    shape = (cloud.T * weights) @ cloud / trace - np.eye(cloud.shape[1]) / cloud.shape[1]
    return shape, float(np.sum((weights * norms / trace) ** 2))
