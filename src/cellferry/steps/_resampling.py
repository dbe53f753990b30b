"""The uncertainty of a table of transitions."""

from dataclasses import dataclass

import numpy as np

from ..ot import Coupling
from ..ot._coupling import safe_inverse
from ..ot._sensitivity import sensitivities
from ..ot._threads import serial_blas
from ..ot._types import Array


@dataclass(frozen=True)
class Chain:
    """Plans that lead from one time to another. Each counts as having a unit of mass for each of its earlier cells."""

    plans: list[Coupling]
    replicates: list[Array]
    """For each time on the way, its cells' replicates."""
    labels: tuple[Array, Array]
    """Of the first time's cells, and of the last's."""

    def linearized(self, shape: tuple[int, int], changes: Array) -> Array:
        """The mass between the labels, then its slope for each column of changes in the replicates' log weights."""
        scales = [plan.shape[0] / plan.marginals[0].sum() for plan in self.plans]
        origins, fates = np.eye(shape[0])[self.labels[0]], [np.eye(shape[1])[self.labels[1]]]
        for plan, scale in zip(self.plans[::-1], scales[::-1], strict=True):
            fates.insert(0, scale * plan.pull(fates[0]))
        table, slopes = origins.T @ fates[0], np.zeros((changes.shape[1], *shape))
        arriving = earlier = changes[self.replicates[0]]
        for plan, scale, replicates, fate in zip(self.plans, scales, self.replicates[1:], fates, strict=False):
            later = changes[replicates]
            sent, received = sensitivities(plan, earlier, later)
            # A cell sends per unit of its weight, since the mass that arrives holds that weight already.
            slopes += _tables(origins, arriving + sent - earlier + earlier.mean(0), fate)
            origins, earlier, arriving = scale * plan.push(origins), later, received
        return np.concatenate([[table], slopes + _tables(origins, arriving, fates[-1])])


def _tables(origins: Array, factors: Array, fates: Array) -> Array:
    """For each column of `factors`, the table if the mass through each cell of one time is multiplied by its own."""
    return np.stack([(origins * factor[:, None]).T @ fates for factor in factors.T])


def bootstrap_errors(
    chains: list[Chain], shape: tuple[int, int], axis: int | None, n_boot: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The standard errors of a table that sums to 1 along `axis`, and their degrees of freedom; NaN for one replicate.

    This is the multiplier bootstrap: replicates get random weights, which the plans follow to first order.
    """
    present = np.unique(np.concatenate([own for chain in chains for own in chain.replicates]))
    # The variance over all possible draws is the sum of the squares of the replicates' own effects.
    is_exact = len(present) <= n_boot
    changes = np.zeros((present[-1] + 1, min(len(present), n_boot)), np.float32)
    changes[present] = np.eye(len(present)) if is_exact else rng.choice([-1, 1], (len(present), n_boot)) / n_boot**0.5
    with serial_blas():
        table, *slopes = np.sum([chain.linearized(shape, changes) for chain in chains], axis=0)
    scales = safe_inverse(table.sum(axis, keepdims=True))
    variances = sum((scales * (slope - table * scales * slope.sum(axis, keepdims=True))) ** 2 for slope in slopes)
    # A share rests on the replicates that have the label by whose mass it is divided.
    sources, targets = _count(chains, 0, shape[0] if axis == 1 else 1), _count(chains, -1, shape[1] if axis == 0 else 1)
    if not np.ptp(np.concatenate([chain.replicates[0] for chain in chains])):
        sources = np.full(1, np.inf)  # a single starting sample is held fixed
    count = np.broadcast_to(np.minimum(sources[:, None], targets), shape)
    count = np.where(count > 1, count, np.nan)
    return np.sqrt(variances * count / (count - 1)), 1 / (1 / (count - 1) + (0 if is_exact else 1 / n_boot))


def _count(chains: list[Chain], end: int, width: int) -> Array:
    """The replicates that have each of `width` labels at one end; with a width of 1, any label."""
    pairs = np.concatenate([chain.replicates[end] * width + chain.labels[end].astype(int) % width for chain in chains])
    return np.bincount(np.unique(pairs) % width, minlength=width)
