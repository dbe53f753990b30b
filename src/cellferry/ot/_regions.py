"""One side of a large problem, cut into regions of points that behave alike."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ._costs import Cost, FactoredCost
from ._hubs import hub_kernel, k_means
from ._kernel import GROUP
from ._types import Array


@dataclass(frozen=True)
class Regions:
    """About √n regions of a cost's rows. Points under different bans never share one."""

    points: Array
    """The rows' factors, centred, with each dimension scaled as it is among the columns."""
    codes: Array
    order: Array
    """The points by region, in random order within each."""
    is_stray: Array
    """Marks the regions of the points that are far from every centre, and so have no typical member."""

    @classmethod
    def of(cls, cost: Cost, rng: np.random.Generator) -> Self:
        """Cluster the rows of a factored cost."""
        assert isinstance(cost, FactoredCost)
        n, count = cost.shape[0], int(np.sqrt(cost.shape[0]))
        own, other = (side[:: 1 + len(side) // 8192].std(0) + 1e-12 for side in (cost.left, cost.right))
        points = np.subtract(cost.left, cost.left.mean(0), dtype=np.float32)
        points *= np.sqrt(other / own / (own @ other))
        centres = k_means(points, count, rng)
        nearest, closeness = hub_kernel(points, centres, 1.0, "cpu").strongest(np.zeros(len(centres)), 1)
        strays = np.argpartition(closeness[:, 0] - np.einsum("id,id->i", points, points), count // 2)[: count // 2]
        nearest[strays] = len(centres)
        codes = np.unique(nearest[:, 0], return_inverse=True)[1]
        for ban in cost.bans:
            codes = np.unique(codes * (ban.rows.max() + 2) + np.maximum(ban.rows, -1), return_inverse=True)[1]
        order = rng.permutation(n)
        is_stray = np.bincount(codes[strays], minlength=codes.max() + 1) > 0
        return cls(points, codes, order[np.argsort(codes[order], kind="stable")], is_stray)

    @cached_property
    def sizes(self) -> Array:
        """The points in each region."""
        return np.bincount(self.codes)

    @cached_property
    def starts(self) -> Array:
        """Where each region begins in `order`."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def n_groups(self) -> Array:
        """The groups in each region."""
        return -(-self.sizes // GROUP)

    @cached_property
    def groups(self) -> Array:
        """Each point's group: a random part of its region."""
        codes, groups = self.codes[self.order], np.empty(len(self.order), np.int64)
        ranks = np.arange(len(codes)) - self.starts[codes]
        groups[self.order] = (np.cumsum(self.n_groups) - self.n_groups)[codes] + ranks % self.n_groups[codes]
        return groups

    def sample(self, each: int) -> Array:
        """`each` points of every region in turn; a small region repeats its own."""
        return self.order[self.starts[:, None] + np.arange(each) % self.sizes[:, None]].ravel()

    def weighted_sample(self, each: int, weights: Array) -> tuple[Array, Array]:
        """The same, with weights that give each region its exact mass."""
        points = self.sample(each)
        own = weights[points].reshape(-1, each) + 1e-100
        return points, (own * (np.bincount(self.codes, weights) / own.sum(1))[:, None]).ravel() + 1e-100
