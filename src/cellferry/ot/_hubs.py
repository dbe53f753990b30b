"""Several groups of points, coupled through hubs that they share."""

import numpy as np
from numba import njit

from ._costs import FactoredCost
from ._kernel import Ban, Kernel
from ._threads import for_numba
from ._types import Array, Device


def hub_kernel(points: Array, hubs: Array, epsilon: float, device: Device, bans: tuple[Ban, ...] = ()) -> Kernel:
    """The kernel of the squared distances, for centred points of order 1.

    It leaves out the points' own norms, on which their shares do not depend.
    """
    cost = FactoredCost(points, hubs, columns=np.einsum("kd,kd->k", hubs, hubs, dtype=float), unit=2.0)
    return cost.banning(*bans).kernel(epsilon, np.float32, device)


def rebalance(log_v: Array, masses: Array, wanted: Array, damping: float = 1.0) -> Array:
    """Sinkhorn's update of the hubs' scalings, from the masses they receive toward those they should."""
    # Rather than ask an empty hub for an endless scaling, ask for a large one.
    floor = 1e-6 * wanted + 1e-30
    return damping * (log_v + np.log((wanted + floor) / (masses + floor)))


@njit(cache=True, nogil=True)
def _seed(columns: Array, norms: Array, draws: Array, chosen: Array, gaps: Array) -> int:
    """k-means++ from chosen[0], on dimensions × points. Returns how many it chose: copies count once."""
    n = len(norms)
    for count in range(1, len(chosen)):
        for i in range(n):
            gaps[1, i] = 0
        for k in range(len(columns)):
            last = columns[k, chosen[count - 1]]
            for i in range(n):
                gaps[1, i] += (columns[k, i] - last) * (columns[k, i] - last)
        total = 0.0
        for i in range(n):
            gap = gaps[1, i] if count == 1 else min(gaps[0, i], gaps[1, i])
            gaps[0, i] = gap if gap > 1e-5 * norms[i] else 0
            total += gaps[0, i]
        if not total:
            return count
        level, passed, i = draws[count - 1] * total, np.float64(gaps[0, 0]), 0
        while passed <= level and i < n - 1:
            i += 1
            passed += gaps[0, i]
        chosen[count] = i
    return len(chosen)


def k_means(points: Array, k: int, rng: np.random.Generator, rounds: int = 4) -> Array:
    """Up to `k` centres for centred points of order 1: k-means++ and a few Lloyd steps, on a sample."""
    size = max(4096, 8 * k)
    sample = np.asarray(
        points[rng.choice(len(points), size, replace=False)] if len(points) > size else points, np.float32
    )
    norms = np.einsum("id,id->i", sample, sample)
    chosen, gaps = np.full(max(k, 1), rng.integers(len(sample))), np.empty((2, len(sample)), np.float32)
    found = _seed(for_numba(sample.T, np.float32), norms, rng.random(len(chosen) - 1), chosen, gaps)
    centres: Array = sample[chosen[:found]]
    counted = np.column_stack([sample, np.ones(len(sample), np.float32)])
    for _ in range(rounds):
        sums = hub_kernel(sample, centres, 1e-3 * norms.mean() + 1e-12, "cpu").spread(np.zeros(len(centres)), counted)
        centres = sums[sums[:, -1] > 1e-3, :-1] / sums[sums[:, -1] > 1e-3, -1:]
    return centres
