"""The coarse stage: a factored coupling of all batches through shared hubs."""

import numpy as np

from .._log import progress
from ..ot._hubs import hub_kernel, k_means, rebalance
from ..ot._kernel import Ban, Kernel
from ..ot._types import Array, Device
from ._batches import Batches
from ._hub_statistics import HubSummary

_SHIFTING = 0.5, 0.3, 0.15  # the epsilons under which whole batches are moved
_APART = 0.5  # a batch that overlaps the others less than this needs a better start
_ROUNDS = 7
_CELLS_PER_HUB = 30
_WIDEST = 0.1  # epsilon, for squared distances between unit vectors
_DAMPING = 0.4  # rho / (rho + epsilon) on the hubs' side; the cells' side is a constraint
# The mass at which a batch's offset at a hub is half believed, as a share of the mass expected of it...
_DOUBT_ALONG, _DOUBT_ACROSS = 0.2, 1.0
# ...plus this many cells.
_DOUBT_CELLS = 0.5


def align_through_hubs(start: Array, batches: Batches, n_hubs: int, rng: np.random.Generator, device: Device) -> Array:
    """Alternate transport to the hubs with moving each cell by its batch's offsets there."""
    count = int(np.clip(len(start) // _CELLS_PER_HUB, 1, n_hubs))
    hubs = _Hubs(start, start, batches, count, rng, device)
    if hubs.overlaps().min() < _APART:
        hubs.shift_batches()
    if (overlaps := hubs.overlaps()).min() < _APART:
        # The batch effect may dwarf the types. If so, batches with equal means fit each other far better.
        centred = _Hubs(start, _centred(start, batches), batches, count, rng, device)
        centred.shift_batches()
        if batches.sizes @ (1 - centred.overlaps()) < batches.sizes @ (1 - overlaps) / 2:
            hubs = centred
    return hubs.offset_cells()


class _Hubs:
    """Hubs on the unit sphere, which follow the cells as those are corrected."""

    def __init__(
        self, start: Array, guess: Array, batches: Batches, count: int, rng: np.random.Generator, device: Device
    ) -> None:
        self._start, self._batches, self._device = start, batches, device
        self._directions, self._count, self._rng = _directions(guess), count, rng
        self._hubs, self._bans = _first_hubs(self._directions, batches.labels, count, rng)
        self._values = np.ones((len(start), 2 * start.shape[1] + 1), np.float32)
        self._values[:, : start.shape[1]] = start

    def shift_batches(self) -> None:
        """Move whole batches, under ever narrower kernels."""
        batches = self._batches
        for epsilon in _SHIFTING:
            summary, _ = self._transport(epsilon, np.zeros(len(self._hubs)))
            shifts = summary.global_shifts(_doubt(summary, _DOUBT_ALONG))
            self._directions = _directions(self._start - np.repeat(shifts, batches.sizes, axis=0))
            self._hubs, self._bans = _first_hubs(self._directions, batches.labels, self._count, self._rng)

    def overlaps(self) -> Array:
        """How far each batch shares its hubs with others: 0 for not at all, 1 for an even mix."""
        sizes, ones = self._batches.sizes, np.ones((len(self._start), 1), np.float32)
        masses = self._kernel(_WIDEST).spread(np.zeros(len(self._hubs)), ones, self._batches.bounds)[..., 0]
        own = (masses**2 / (masses.sum(0) + 1e-12)).sum(1) / sizes
        return np.minimum((1 - own) / (1 - sizes / sizes.sum()), 1)

    def offset_cells(self) -> Array:
        """The corrected cells."""
        batches, start = self._batches, self._start
        log_v = np.zeros((len(batches.sizes), len(self._hubs)))
        epsilon = _epsilon(self._directions[:: 1 + len(start) // 4096], self._hubs)
        for _ in progress(range(_ROUNDS), "Aligning through hubs"):
            # Offsets are applied through a wide kernel, so that neighbours move alike.
            smooth = self._kernel(_WIDEST)
            summary, self._hubs = self._transport(epsilon, log_v)
            points = start - smooth.average(np.zeros(len(self._hubs)), _offsets(summary, batches), batches.bounds)
            log_v = rebalance(log_v, summary.masses + 1e-3, summary.expected + 1e-3, _DAMPING)
            self._directions = _directions(points)
        if batches.reference is None:
            return points
        # The reference stays where it is, and the others follow it there.
        offsets = _offsets(summary, batches)
        return start - smooth.average(np.zeros(len(self._hubs)), offsets - offsets[batches.reference], batches.bounds)

    def _kernel(self, epsilon: float) -> Kernel:
        return hub_kernel(self._directions, self._hubs, epsilon, self._device, self._bans)

    def _transport(self, epsilon: float, log_v: Array) -> tuple[HubSummary, Array]:
        """What the hubs receive, and where they should go."""
        d = self._start.shape[1]
        self._values[:, d:-1] = self._directions
        sums = self._kernel(epsilon).spread(log_v, self._values, self._batches.bounds)
        return HubSummary.of(sums[..., :d], sums[..., -1], self._batches.sizes), _directions(sums[..., d:-1].sum(0))


def _centred(points: Array, batches: Batches) -> Array:
    """Each batch moved to the common mean, unless it is much narrower than the others, as a sorted type would be."""
    means = np.stack([points[own].mean(0) for own in batches.slices])
    variances = np.array([points[own].var(0).sum() for own in batches.slices])
    means[variances < 0.5 * np.average(variances, weights=batches.sizes)] = 0
    return points - np.repeat(means, batches.sizes, axis=0)


def _doubt(summary: HubSummary, share: float) -> Array:
    return share * summary.expected + np.float32(_DOUBT_CELLS)


def _directions(points: Array) -> Array:
    """Depth and noise change a cell's length more than its direction."""
    return points / (np.sqrt(np.einsum("id,id->i", points, points))[:, None] + np.float32(1e-12))


def _epsilon(directions: Array, hubs: Array) -> float:
    """Narrower where the hubs fit the cells closely, as with few markers: there, types lie closer together too."""
    misfit = 2 - 2 * (directions @ hubs.T).max(1).mean()
    return float(np.clip(2 * misfit**2, _WIDEST / 10, _WIDEST))


def _first_hubs(
    directions: Array, labels: Array | None, count: int, rng: np.random.Generator
) -> tuple[Array, tuple[Ban, ...]]:
    if labels is None:
        return _directions(k_means(directions, count, rng)), ()
    kinds, first, sizes = np.unique(labels, return_index=True, return_counts=True)
    order = np.argsort(first)  # not by name
    found = [k_means(directions[labels == kinds[t]], max(1, count * sizes[t] // len(labels)), rng) for t in order]
    return _directions(np.concatenate(found)), (label_ban(labels, np.repeat(kinds[order], [*map(len, found)])),)


def label_ban(labels: Array, hub_labels: Array) -> Ban:
    """A labelled cell may use only the hubs of its type, or two types could meet at an unlabelled one."""
    return Ban(labels, np.where(hub_labels < 0, labels.max() + 1, hub_labels), equal=False)


def _offsets(summary: HubSummary, batches: Batches) -> Array:
    """A global shift for each batch, plus local offsets.

    Types differ more in how strongly a batch effect hits them than in its direction. So a local offset is
    readily believed along the global shifts, and doubted across them, where it may be another type.
    """
    lenient, strict = _doubt(summary, _DOUBT_ALONG), _doubt(summary, _DOUBT_ACROSS)
    shifts = summary.global_shifts(lenient)
    along = (shifts.T * batches.sizes) @ shifts
    along = (along / (np.linalg.eigvalsh(along)[-1] + 1e-30)).astype(np.float32)
    offsets = summary.offsets(strict, shifts)
    offsets += (summary.offsets(lenient, shifts) - offsets) @ along + shifts[:, None]
    return offsets
