"""What steps take and what they give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse

from ..ot._reordered import inverse
from ..ot._types import Array


@dataclass(frozen=True)
class Batches:
    """Cells grouped by batch, in an order that depends only on their coordinates.

    So neither the order of the input's rows nor the names of its batches can change a result.
    Steps number the cells in this order, batch after batch.
    """

    clouds: tuple[Array, ...]
    """Each batch's cells × dimensions."""
    names: tuple[str, ...]
    rows: Array
    """Each cell's row in the input."""
    labels: Array | None = None
    """Known types as integers, with -1 for unknown."""
    reference: int | None = None
    """The batch that must not move."""
    shared_space: bool = True
    """Whether all batches have the same features."""
    features: Array | None = None
    """Where they do not, the cells' coordinates in any that they share."""

    def home(self) -> int:
        """The reference, or else the largest batch."""
        return int(self.sizes.argmax()) if self.reference is None else self.reference

    def ranks(self, batch: int) -> Array:
        """Where each of a batch's cells stands among them in the input."""
        return self.rows[self.slices[batch]].argsort().argsort()

    @classmethod
    def of(
        cls, clouds: dict[str, Array], rows: dict[str, Array], labels: Array | None = None, reference: str | None = None
    ) -> Self:
        """Order named batches, given each one's rows in the input; `labels` is in the input's order."""
        keys = {name: _order_keys(x) for name, x in clouds.items()}
        names = tuple(sorted(clouds, key=lambda name: keys[name].min()))
        orders = {name: np.argsort(keys[name], kind="stable") for name in names}
        ordered = np.concatenate([rows[name][orders[name]] for name in names])
        return cls(
            tuple(clouds[name].take(orders[name], axis=0) for name in names),
            names,
            ordered,
            None if labels is None else labels[ordered],
            None if reference is None else names.index(reference),
        )

    @cached_property
    def sizes(self) -> Array:
        """Cells in each batch."""
        return np.array([len(cloud) for cloud in self.clouds])

    @cached_property
    def bounds(self) -> Array:
        """Batch g is cells bounds[g]:bounds[g + 1]."""
        return np.cumsum([0, *self.sizes])

    @cached_property
    def slices(self) -> list[slice]:
        """Each batch's cells."""
        return [slice(start, stop) for start, stop in pairwise(self.bounds)]

    @cached_property
    def codes(self) -> Array:
        """Each cell's batch."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def points(self) -> Array:
        """All cells × dimensions, where the batches share a space."""
        return np.concatenate(self.clouds)

    @cached_property
    def places(self) -> Array:
        """Each input row's cell: indexing a result with this restores the input's order."""
        return inverse(self.rows)

    def graph_in_input_order(self, graph: sparse.csr_matrix) -> sparse.csr_matrix:
        """A cells × cells matrix with its rows and columns in the input's order."""
        rows = self.rows.astype(graph.indices.dtype)
        for _ in range(2):  # a transposition sorts by counting, which is quicker than sorting each row
            graph = sparse.csc_matrix((graph.data, rows.take(graph.indices), graph.indptr), graph.shape).tocsr()
        return graph


@dataclass(frozen=True)
class Integration:
    """The outcome of a last step, in the order of its `Batches`."""

    points: Array
    """Corrected or embedded coordinates."""
    matched: Array | None = None
    """How well each cell is matched in other batches, from 0 to 1."""
    coupling: sparse.csr_matrix | None = None
    """Cells × cells: row i holds the partners of cell i."""
    details: dict[str, Any] = field(default_factory=dict)
    """What was chosen or measured along the way, as scalars."""
    carry: Callable[[Array], Array] | None = None
    """Applies the same correction to other values of the cells, such as a block of genes."""
    graph: tuple[sparse.csr_matrix, sparse.csr_matrix] | None = None
    """The connectivities and distances of a joint neighbour graph."""


def canonical_order(points: Array) -> Array:
    """An order of the points that depends only on their coordinates."""
    return np.argsort(_order_keys(points), kind="stable")


def _order_keys(points: Array) -> Array:
    return np.einsum("id,d->i", points, np.sin(np.arange(1, points.shape[1] + 1)))


def standardized(clouds: Sequence[Array]) -> tuple[Array, float]:
    """The batches' cells in float32, with mean 0 and a typical norm of 1; and the factor taken out.

    Cells far from the rest of their batch are drawn in, so that no outlier can steer a mean.
    """
    sizes = [len(cloud) for cloud in clouds]
    centres = np.stack([np.median(cloud[:: 1 + len(cloud) // 512], axis=0) for cloud in clouds])
    within = np.concatenate([cloud - centre for cloud, centre in zip(clouds, centres, strict=True)])
    centres = centres - centres.mean(0)
    largest = max(within.max(), -within.min(), np.abs(centres).max()) or 1
    points = np.divide(within, largest, out=within).astype(np.float32, copy=False)
    norms = _norms(points)
    limit = 3 * np.quantile(norms[norms > 0], 0.95) if norms.any() else np.inf
    points[norms > limit] *= limit / norms[norms > limit, None]
    points += np.repeat((centres / largest).astype(np.float32), sizes, axis=0)
    points -= points.mean(0, dtype=float).astype(np.float32)
    points /= (typical := np.median(_norms(points)) or np.float32(1))
    return points, float(largest) * float(typical)


def _norms(points: Array) -> Array:
    return np.sqrt(np.einsum("id,id->i", points, points))
