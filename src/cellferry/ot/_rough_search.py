"""Most of each point's nearest neighbours, in near-linear time.

The queries are cut into k-means regions. Each region looks only at the points that are near its centre, and at those
to which no other centre is nearer, since a rare type may be far from all of them.
"""

import numpy as np

from ._hubs import hub_kernel, k_means
from ._kernel import Ban
from ._threads import blocks, run_all, serial_blas
from ._types import Array, Device

_FEWEST_CANDIDATES = {"cpu": 1600, "cuda": 75_000}
_CANDIDATES_PER_MEMBER = 5
_FEWEST_MEMBERS = 64
_OVERHEAD = 4000  # what finding its candidates costs a query, in candidates
# Half of a point's distance to its own centre is forgiven. With none, noisy points are never candidates; with all,
# a region that the other set lacks gets the wrong ones.
_FORGIVEN = 0.5
_SAMPLED_CANDIDATES = 128


def pays_to_be_rough(n: int, m: int, device: Device, care: float = 1) -> bool:
    """Whether `rough_neighbors` is quicker than the exact search, for `n` queries among `m` points."""
    count = _n_candidates(m, device, care)
    return m > 2 * count + _OVERHEAD and n > count


def rough_neighbors(x: Array, y: Array, k: int, bans: tuple[Ban, ...], device: Device, care: float = 1) -> Array:
    """For each of `x`, most of its `k` nearest allowed points in `y`; -1 pads a short list.

    The points are centred, of order 1 and in float32. `care` multiplies the candidates.
    """
    (n, m), indices = (len(x), len(y)), np.empty((len(x), k), np.int32)

    def search(rows: Array, columns: Array) -> None:
        centre = x[rows[:: 1 + len(rows) // 64]].mean(0)
        sides = x.take(rows, 0), y.take(columns, 0)
        for side in sides:
            side -= centre
        kernel = hub_kernel(*sides, 1.0, device, tuple(ban.take(rows, columns) for ban in bans))
        indices[rows] = np.append(columns, -1)[kernel.strongest(np.zeros(len(columns)), k)[0]]

    if not pays_to_be_rough(n, m, device, care):
        search(np.arange(n), np.arange(m))
        return indices
    count = _n_candidates(m, device, care)
    n_regions = min(_CANDIDATES_PER_MEMBER * max(n, m) // count, n // _FEWEST_MEMBERS)
    centres = k_means(x, n_regions, np.random.default_rng(0))
    homes, closeness = _homes(y, centres, device)
    residents = _members(homes, len(centres))
    members = residents if x is y else _members(_homes(x, centres, device)[0], len(centres))
    handicaps = ((1 - _FORGIVEN) * np.einsum("jd,jd->j", y, y) + _FORGIVEN * closeness).astype(np.float32) / 2
    step = max(count // _SAMPLED_CANDIDATES, 1)

    def search_regions(regions: slice) -> None:
        for scores, rows, own in zip(centres[regions] @ y.T, members[regions], residents[regions], strict=True):
            if len(rows):
                scores -= handicaps
                chosen = scores >= np.partition(scores[::step], -count // step)[-count // step]
                chosen[own] = True
                search(rows, np.flatnonzero(chosen))

    with serial_blas():
        run_all(search_regions, blocks(len(centres), int(np.clip(len(centres) // 16, 4, 16))))
    return indices


def _n_candidates(m: int, device: Device, care: float) -> int:
    return int(care * max(_FEWEST_CANDIDATES[device], 4 * np.sqrt(m)))


def _homes(points: Array, centres: Array, device: Device) -> tuple[Array, Array]:
    """Each point's nearest centre, and its squared norm less its squared distance to that."""
    nearest, closeness = hub_kernel(points, centres, 1.0, device).strongest(np.zeros(len(centres)), 1)
    return nearest[:, 0], closeness[:, 0]


def _members(homes: Array, count: int) -> list[Array]:
    order = np.argsort(homes.astype(np.uint16), kind="stable")  # numpy's radix sort takes 16 bits
    return np.split(order, np.cumsum(np.bincount(homes, minlength=count))[:-1])
