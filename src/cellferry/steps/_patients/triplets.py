"""The triplet hinge loss on transport distances, and its gradient by the ground metric."""

import numpy as np

from ..._settings import settings
from ...ot._many import Clouds, Plans
from ...ot._types import Array

_PANEL = 64  # samples that are all compared with each other


class TripletLoss:
    """The mean of max(0, W(anchor, same class) - W(anchor, other class) + margin), with every class weighing the same.

    Many samples are dealt into panels, and triplets are formed within them, so the work is linear in the samples.
    """

    def __init__(self, clouds: Clouds, labels: Array, margin: float) -> None:
        self._points, self._margin = clouds.points, margin
        panels = _panels(labels)
        keys = [np.minimum.outer(panel, panel) * len(labels) + np.maximum.outer(panel, panel) for panel in panels]
        distinct = np.unique(np.concatenate([table[np.triu_indices(len(table), 1)] for table in keys]))
        pairs = np.column_stack(np.divmod(distinct, len(labels)))
        sizes = clouds.sizes[pairs]
        settings.require_memory(max(12.0 * sizes.sum(), 8.0 * sizes.prod(1).max()), "Training", "Lower max_cells")
        self._plans = Plans(clouds, pairs)
        # A panel's diagonal has no weight, so it may point at any pair.
        places = [np.searchsorted(distinct, table) % len(distinct) for table in keys]
        self._panels = [(place, *_shares(labels[panel])) for place, panel in zip(places, panels, strict=True)]

    def distances(self, projection: Array) -> Array:
        """Solve each pair once, starting from its last plan."""
        return self._plans.solve(self._points @ projection, root=True)

    def evaluate(self, projection: Array, distances: Array) -> tuple[float, Array]:
        """The loss and its gradient, given the distances that were last solved."""
        loss, slopes = 0.0, np.zeros(len(distances))
        for places, near, far in self._panels:
            table = distances[places]
            excess = table[:, :, None] - table[:, None, :] + self._margin
            active = (excess > 0) * near[:, :, None] * far[:, None, :]
            loss += np.vdot(active, excess)
            np.add.at(slopes, places, active.sum(2) - active.sum(1))
        gradient = self._points.T @ self._plans.gradient(self._points @ projection, slopes)
        return loss / len(self._panels), gradient / len(self._panels)


def _panels(labels: Array) -> list[Array]:
    """Each has its share of every class, and at least two samples of it, so those of a rare class serve in several."""
    count = -(-len(labels) // _PANEL)
    hands: list[list[Array]] = [[] for _ in range(count)]
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        for hand, dealt in zip(hands, np.array_split(np.arange(max(len(members), 2 * count)), count), strict=True):
            hand.append(_interleaved(members, count)[dealt % len(members)])
    return [np.unique(np.concatenate(hand)) for hand in hands]


def _interleaved(members: Array, count: int) -> Array:
    """Neighbours in the samples' order are alike, and belong in different panels."""
    return members[np.argsort(np.arange(len(members)) % count, kind="stable")]


def _shares(labels: Array) -> tuple[Array, Array]:
    """Anchors × samples: the weights as a partner of the same class, and of another. Their product is a triplet's."""
    same = labels[:, None] == labels
    sizes, n_classes = same.sum(1), len(np.unique(labels))
    near = (same & ~np.eye(len(labels), dtype=bool)) / np.maximum(sizes * (sizes - 1), 1)[:, None]
    return near / n_classes, ~same / sizes / max(n_classes - 1, 1)
