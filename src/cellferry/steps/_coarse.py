"""The coarse stage: a factored coupling of all batches through shared hubs."""

import numpy as np

from .._log import progress
from ..ot import nearest_neighbors
from ..ot._hubs import hub_kernel, k_means, rebalance
from ..ot._kernel import Ban, Kernel
from ..ot._types import Array, Device
from ._batches import Batches
from ._hub_statistics import HubSummary
from ._sorted import SortedBatches, settling_shifts

_SHIFTING = 0.5, 0.3, 0.15  # the epsilons under which whole batches are moved
_APART = 0.5  # a batch that overlaps the others less than this needs a better start
_UNRELATED = 0.3  # a narrow one that overlaps them less than this even under a wide kernel may share no type
_TOUCHING = 0.1  # below this, a batch is out of a kernel's reach
_TWO_GROUPS = 0.78  # of the variance, which one cut explains; 0.64 for a Gaussian, 0.75 for an even spread
_ROUNDS = 7
_CELLS_PER_HUB = 30
_WIDEST = 0.1  # epsilon, for squared distances between unit vectors
_DAMPING = 0.4  # rho / (rho + epsilon) on the hubs' side; the cells' side is a constraint
# The mass at which a batch's offset at a hub is half believed, as a share of the mass expected of it...
_DOUBT_ALONG, _DOUBT_ACROSS = 0.2, 1.0
# ...plus this many cells.
_DOUBT_CELLS = 0.5


def align_through_hubs(
    start: Array, batches: Batches, kinds: SortedBatches, n_hubs: int, rng: np.random.Generator, device: Device
) -> tuple[Array, Array, Array]:
    """Alternate transport to the hubs with moving each cell by its batch's offsets there.

    Returns the corrected cells, the part of the correction that is one shift for each batch, and how surely each
    sorted batch has settled on its type.
    """
    count = int(np.clip(len(start) // _CELLS_PER_HUB, 1, n_hubs))
    hubs = _Hubs(start, start, batches, kinds, count, rng, device)
    if hubs.overlaps().min() >= _APART:
        return hubs.offset_cells()
    overlaps = hubs.shift_batches()
    if overlaps.min() < _APART and _has_types(guess := _centred(start, batches, kinds.narrow)):
        # The batch effect may dwarf the types. If so, batches with equal means fit each other far better.
        centred = _Hubs(start, guess, batches, kinds, count, rng, device)
        if batches.sizes @ (1 - centred.shift_batches()) < batches.sizes @ (1 - overlaps) / 2:
            hubs = centred
    return hubs.offset_cells()


class _Hubs:
    """Hubs on the unit sphere, which follow the cells as those are corrected."""

    def __init__(
        self,
        start: Array,
        guess: Array,
        batches: Batches,
        kinds: SortedBatches,
        count: int,
        rng: np.random.Generator,
        device: Device,
    ) -> None:
        self._start, self._batches, self._kinds, self._device = start, batches, kinds, device
        self._count, self._rng = count, rng
        self._related = np.ones(len(batches.sizes), bool)
        self._restart(guess)
        self._values = np.column_stack([start, np.ones(len(start), np.float32)])

    def shift_batches(self) -> Array:
        """Move whole batches, under ever narrower kernels, and return their overlaps."""
        batches = self._batches
        # From the faintest contact, a batch would creep onto types that are not its own.
        self._related = self.overlaps(_SHIFTING[0]) >= _TOUCHING
        for epsilon in _SHIFTING:
            summary = self._transport(epsilon, np.zeros(len(self._hubs))).of_batches(self._related)
            shifts = summary.global_shifts(_doubt(summary, _DOUBT_ALONG))
            shifts[self._kinds.narrow] = 0  # a wide kernel would draw them to the largest type, not the nearest
            self._restart(points := self._start - np.repeat(shifts, batches.sizes, axis=0))
        apart = self._kinds.narrow & (self.overlaps() < _TOUCHING)
        if apart.any():
            shifts, _ = settling_shifts(points, batches, apart & self._may_share_types(), ~apart)
            self._restart(points + np.repeat(shifts, batches.sizes, axis=0))
        return self.overlaps()

    def _restart(self, points: Array) -> None:
        self._directions = _directions(points)
        self._hubs, self._bans = _first_hubs(self._directions, self._batches.labels, self._count, self._rng)

    def overlaps(self, epsilon: float = _WIDEST) -> Array:
        """How far each batch shares its hubs with others: 0 for not at all, 1 for an even mix."""
        return self._transport(epsilon, np.zeros(len(self._hubs))).overlaps()

    def offset_cells(self) -> tuple[Array, Array, Array]:
        """As `align_through_hubs`, from the present hubs."""
        batches, start = self._batches, self._start
        log_v = np.zeros((len(batches.sizes), len(self._hubs)))
        epsilon = _epsilon(self._directions[:: 1 + len(start) // 4096], self._hubs)
        sliding = self._kinds.sliding
        settling = sliding & self._may_share_types() if sliding.any() else sliding
        for later in progress(range(_ROUNDS)[::-1], "Aligning through hubs"):
            summary = self._transport(epsilon, log_v)
            offsets, shifts = _offsets(summary.of_batches(self._related & ~sliding), batches)
            if not later and batches.reference is not None:
                offsets, shifts = offsets - offsets[batches.reference], shifts - shifts[batches.reference]
            # Offsets are applied through a wide kernel, so that neighbours move alike.
            points = self._kernel(_WIDEST).average(np.zeros(len(self._hubs)), offsets, batches.bounds)
            np.subtract(start, points, out=points)
            log_v = rebalance(log_v, summary.masses + 1e-3, summary.expected + 1e-3, _DAMPING)
            self._directions = _directions(points)
            self._hubs = _directions(np.einsum("bk,bkd->kd", summary.masses, summary.means - offsets))
        moves, settled = settling_shifts(points, batches, settling, ~sliding)
        if moves.any():
            moves -= 0 if batches.reference is None else moves[batches.reference].copy()
            points, shifts = points + np.repeat(moves, batches.sizes, axis=0), shifts - moves
        return points, shifts, settled

    def _may_share_types(self) -> Array:
        return self.overlaps(_SHIFTING[0]) > _UNRELATED

    def _kernel(self, epsilon: float) -> Kernel:
        return hub_kernel(self._directions, self._hubs, epsilon, self._device, self._bans)

    def _transport(self, epsilon: float, log_v: Array) -> HubSummary:
        sums = self._kernel(epsilon).spread(log_v, self._values, self._batches.bounds)
        return HubSummary.of(sums[..., :-1], sums[..., -1], self._batches.sizes)


def _centred(points: Array, batches: Batches, narrow: Array) -> Array:
    means = np.stack([points[own].mean(0) for own in batches.slices])
    return points - np.repeat(means * ~narrow[:, None], batches.sizes, axis=0)


def _has_types(points: Array) -> bool:
    """Whether the cells fall into clear groups along a leading axis.

    Without them, batches fit once they are centred whether or not they hold the same type.
    """
    sample = points[:: 1 + len(points) // 4096].astype(float)
    sample -= sample.mean(0)
    along = np.sort(sample @ np.linalg.eigh(sample.T @ sample)[1][:, -3:], axis=0)
    n, sizes = len(along), np.arange(1, len(along))[:, None]
    explained = np.cumsum(along, axis=0)[:-1] ** 2 * n / (sizes * (n - sizes))
    return bool((explained.max(0) > _TWO_GROUPS * (along**2).sum(0)).any())


def _doubt(summary: HubSummary, share: float) -> Array:
    return share * summary.expected + np.float32(_DOUBT_CELLS)


def _directions(points: Array) -> Array:
    """Depth and noise change a cell's length more than its direction."""
    return points * (1 / (np.sqrt(np.einsum("id,id->i", points, points)) + np.float32(1e-12)))[:, None]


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
    hubs = _directions(np.concatenate(found))
    return hubs, (label_ban(directions, labels, hubs, np.repeat(kinds[order], [*map(len, found)])),)


def label_ban(points: Array, labels: Array, hubs: Array, hub_labels: Array) -> Ban:
    """A labelled cell may use only the hubs of its type.

    An unlabelled hub takes the type of the nearest labelled cell, or two types could meet at it.
    """
    known, hub_labels = np.flatnonzero(labels >= 0), hub_labels.copy()
    if len(known) and (unlabelled := hub_labels < 0).any():
        hub_labels[unlabelled] = labels[known[nearest_neighbors(hubs[unlabelled], points[known], k=1)[0][:, 0]]]
    return Ban(labels, hub_labels, equal=False)


def _offsets(summary: HubSummary, batches: Batches) -> tuple[Array, Array]:
    """A global shift for each batch plus local offsets, and the shifts alone.

    Types differ more in how strongly a batch effect hits them than in its direction. So a local offset is
    readily believed along the global shifts, and doubted across them, where it may be another type.
    """
    lenient, strict = _doubt(summary, _DOUBT_ALONG), _doubt(summary, _DOUBT_ACROSS)
    shifts = summary.global_shifts(lenient)
    along = (shifts.T * batches.sizes) @ shifts
    along = (along / (np.linalg.eigvalsh(along)[-1] + 1e-30)).astype(np.float32)
    offsets = summary.offsets(strict, shifts)
    offsets += (summary.offsets(lenient, shifts) - offsets) @ along + shifts[:, None]
    return offsets, shifts
