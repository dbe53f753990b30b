"""Several groups of points, coupled through hubs that they share."""

import numpy as np

from ._costs import FactoredCost
from ._kernel import Ban, Kernel
from ._threads import serial_blas
from ._types import Array, Device


def hub_kernel(points: Array, hubs: Array, epsilon: float, device: Device, bans: tuple[Ban, ...] = ()) -> Kernel:
    """The kernel of the squared distances, for centred points of order 1.

    It leaves out the points' own norms, on which their shares do not depend.
    """
    cost = FactoredCost(points, hubs, columns=np.einsum("kd,kd->k", hubs, hubs, dtype=float), unit=2.0)
    return cost.banning(*bans).kernel(epsilon, np.float32, device)


def rebalance(log_v: Array, masses: Array, wanted: Array, damping: float | Array = 1.0) -> Array:
    """Sinkhorn's update of the hubs' scalings, from the masses they receive toward those they should."""
    # Rather than ask an empty hub for an endless scaling, ask for a large one.
    floor = 1e-6 * wanted + 1e-30
    return damping * (log_v + np.log((wanted + floor) / (masses + floor)))


def k_means(points: Array, k: int, rng: np.random.Generator, rounds: int = 4) -> Array:
    """Up to `k` centres for centred points of order 1: k-means++ and a few Lloyd steps, on a sample."""
    size = max(4096, 8 * k)
    sample = np.asarray(
        points[rng.choice(len(points), size, replace=False)] if len(points) > size else points, np.float32
    )
    norms = np.einsum("id,id->i", sample, sample)
    chosen, gaps = [rng.integers(len(sample))], np.full(len(sample), np.inf)
    with serial_blas():
        for _ in range(k - 1):
            gaps = np.minimum(gaps, norms + norms[chosen[-1]] - 2 * (sample @ sample[chosen[-1]]))
            cumulative = np.cumsum(np.where(gaps > 1e-5 * norms, gaps, 0))
            if not cumulative[-1]:  # fewer distinct points than centres
                break
            chosen.append(np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right"))
    centres: Array = sample[chosen]
    counted = np.column_stack([sample, np.ones(len(sample), np.float32)])
    for _ in range(rounds):
        sums = hub_kernel(sample, centres, 1e-3 * norms.mean() + 1e-12, "cpu").spread(np.zeros(len(centres)), counted)
        centres = sums[sums[:, -1] > 1e-3, :-1] / sums[sums[:, -1] > 1e-3, -1:]
    return centres
