"""The fine stage: transport at the resolution of single cells, which serve as the hubs."""

import numpy as np

from .._log import progress
from ..ot._costs import ALL
from ..ot._hubs import hub_kernel, rebalance
from ..ot._kernel import Ban, Kernel, RowRule
from ..ot._types import Array, Device
from ._batches import Batches
from ._coarse import label_ban
from ._hub_statistics import HubSummary
from ._neighborhoods import has_company, ramp

_ROUNDS = 3
_BALANCING_STEPS, _DAMPING, _CELLS_PER_ANCHOR = 3, 0.9, 6
_REACH, _BLUR = 64, 0.35
_DOUBT_SHARE, _DOUBT_CELLS = 0.2, 0.2
# Cells start to move at the first level of mixing, and move fully from the second.
_GATE = 0.35, 0.85
# A lone group has counterparts that are not yet mixed with it, if this share of the other batches' cells at its
# anchors is alone too, or if its own batch's mixed cells there are under this share of what they should be.
_ALONE_TOO, _SERVED = (0.2, 0.45), (0.1, 0.3)


class Anchors:
    """Unbalanced entropic transport from all cells to a sample of them.

    Every anchor takes an even mass. That keeps the cells of a less noisy batch, which are near to
    everything, from attracting more than their share.
    """

    def __init__(self, points: Array, batches: Batches, count: int, rng: np.random.Generator, device: Device) -> None:
        n = len(points)
        self._batches, self._device, self._cells = batches, device, np.sort(rng.permutation(n)[: max(count, 2)])
        self._bans: tuple[Ban, ...] = (Ban(np.arange(n), self._cells, equal=True),)
        if batches.labels is not None:
            self._bans += (label_ban(points, batches.labels, points[self._cells], batches.labels[self._cells]),)
        anchors, reach = points[self._cells], int(np.clip(len(self._cells) // 8, 1, _REACH))
        logs = hub_kernel(anchors, anchors, 1.0, "cpu").strongest(np.zeros(len(anchors)), reach + 1)[1]
        self.epsilon = _bandwidth(-logs)
        self._log_v = np.zeros(len(self._cells))

    def mixing(self, points: Array, neighbors: Array) -> tuple[Array, Array]:
        """Two measures, from 0 to 1, of how far each cell is among other batches.

        The first is their share at its anchors, over their share of all cells. The second is low in a group
        of one batch whose anchors belong to a type that is mixed without it.
        """
        batches, kernel, ones = self._batches, self._kernel(points), np.ones(len(points), np.float32)
        self._log_v = self._balance(points, ones, self._log_v, 1 if self._log_v.any() else _BALANCING_STEPS)
        company = has_company(neighbors, batches.codes)
        masses = kernel.spread(self._log_v, np.column_stack([ones, company]), batches.bounds)
        own, mixed = np.moveaxis(masses / (masses[..., :1].sum(0) + 1e-12), 2, 0)
        even = (batches.sizes / len(points))[:, None]
        at_anchors = np.stack([(1 - own) / (1 - even), (mixed.sum(0) - mixed) / (1 - even), mixed / even], axis=2)
        share, others_mixed, own_mixed = kernel.average(self._log_v, at_anchors, batches.bounds).T
        alone_too, served = (share - others_mixed) / (share + 1e-3), own_mixed / (share + 1e-3)
        awaited = np.maximum(ramp(alone_too, *_ALONE_TOO), 1 - ramp(served, *_SERVED))
        return np.clip(share, 0, 1), np.maximum(company, awaited)

    def refine(self, points: Array, share: Array, company: Array, sliding: Array) -> Array:
        """Give the batches one mean and one spread around each anchor: the transport map between Gaussians.

        A cell among its own batch alone may be of a type that the others lack. It neither moves nor counts.
        Nor does a `sliding` batch, whose local means differ from the others' by composition.
        """
        batches, d = self._batches, points.shape[1]
        gate = (np.minimum(ramp(share, *_GATE), company) * ~sliding[batches.codes]).astype(np.float32)
        log_v = self._log_v + np.log(gate[self._cells] + 1e-6)
        values = np.empty((len(points), d + 2), np.float32)
        for _ in progress(range(_ROUNDS), "Refining through anchors"):
            kernel = self._kernel(points)
            log_v = self._balance(points, gate, log_v, 1)
            np.multiply(points, gate[:, None], out=values[:, :d])
            values[:, d], values[:, -1] = np.einsum("id,id->i", values[:, :d], points), gate
            sums = kernel.spread(log_v, values, batches.bounds)
            summary = HubSummary.of(sums[..., :d], sums[..., -1], batches.sizes)
            moves = kernel.average(log_v, self._maps(summary, sums[..., d]), batches.bounds)
            points = points + gate[:, None] * (moves[:, -1:] * points - moves[:, :-1])
        return points

    def _maps(self, summary: HubSummary, squared_norms: Array) -> Array:
        """For each batch and anchor, (shift, stretch) such that a cell x moves by stretch * x - shift."""
        doubt = _DOUBT_SHARE * summary.expected + np.float32(_DOUBT_CELLS)
        offsets, spreads = summary.offsets(doubt), summary.spreads(squared_norms, doubt)
        if (reference := self._batches.reference) is None:
            wanted = (summary.masses * spreads).sum(0) / (summary.masses.sum(0) + np.float32(1e-12))
        else:
            offsets, wanted = offsets - offsets[reference], spreads[reference]
        stretches = np.clip(wanted / spreads, 0.5, 2)[..., None] - 1
        return np.concatenate([offsets + stretches * summary.means, stretches], axis=2)

    def _kernel(self, points: Array, rows: slice = ALL) -> Kernel:
        bans = tuple(ban.take(rows, ALL) for ban in self._bans)
        return hub_kernel(points[rows], points[self._cells], self.epsilon, self._device, bans)

    def _balance(self, points: Array, weights: Array, log_v: Array, steps: int) -> Array:
        """A sample of the cells sets the anchors' scalings, with less noise than the draw of the anchors has."""
        rows = slice(None, None, max(len(points) // (_CELLS_PER_ANCHOR * len(self._cells)), 1))
        kernel, rule = self._kernel(points, rows), RowRule(np.log(weights[rows] + 1e-6, dtype=float))
        log_weights = np.log(weights[self._cells] + 1e-6)
        wanted = np.exp(log_weights) * len(rule.log_a) / len(self._cells)
        for _ in range(steps):
            masses = np.exp(kernel.sweep(log_v, rule)[1])
            log_v = log_weights + rebalance(log_v - log_weights, masses + 1e-3 * wanted, wanted, _DAMPING)
        return log_v


def _bandwidth(costs: Array) -> float:
    """An epsilon that spreads a cell over a few dozen anchors, from each anchor's sorted costs to its nearest.

    It comes from the gap between near and farther anchors, not from their distance, which in many
    dimensions is mostly noise that all of them share.
    """
    gaps = costs[:, -1] - costs[:, 1 : 2 + costs.shape[1] // 4].mean(1)
    return _BLUR * float(np.median(gaps[gaps > 1e-5])) if (gaps > 1e-5).any() else 1.0
