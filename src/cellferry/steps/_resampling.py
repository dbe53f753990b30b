"""The uncertainty of a table of transitions."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from .._workers import solve_each
from ..ot import Coupling
from ..ot._adjusted import reweighted
from ..ot._coupling import safe_inverse
from ..ot._types import Array


@dataclass(frozen=True)
class Chain:
    """Plans that lead from one time to another."""

    plans: list[Coupling]
    replicates: list[Array]
    """For each time on the way, its cells' replicates."""
    sources: Array
    targets: Array
    """The labels of the first time's cells, and of the last's."""


@dataclass(frozen=True)
class Bootstrap:
    """Gives the replicates exponential weights, with which no label ever vanishes, and solves every plan again."""

    chains: list[Chain]
    shape: tuple[int, int]
    axis: tuple[int, ...]
    """Along which the table sums to 1."""

    def errors(self, n_boot: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """The standard error of each share, and its degrees of freedom; both are NaN with a single replicate."""
        tables = solve_each(self._resampled, rng.integers(2**62, size=n_boot).tolist(), "Bootstrap")
        # A share rests on the replicates that have the label by whose mass it is divided.
        sources = self._count([chain.sources for chain in self.chains], 0, by_label=self.axis == (-1,))
        targets = self._count([chain.targets for chain in self.chains], -1, by_label=self.axis == (-2,))
        if not np.ptp(np.concatenate([chain.replicates[0] for chain in self.chains])):
            sources = np.full(1, np.inf)  # a single starting sample is held fixed
        count = np.broadcast_to(np.minimum(sources[:, None], targets), self.shape)
        count = np.where(count > 1, count, np.nan)
        # The weights' variance falls short of a sample mean's by this factor.
        variances = np.var(tables, axis=0, ddof=1) * (count + 1) / (count - 1)
        return np.sqrt(variances), 1 / (1 / (count - 1) + 1 / (n_boot - 1))

    def _resampled(self, seed: int) -> Array:
        count = 1 + max(replicates.max() for chain in self.chains for replicates in chain.replicates)
        draws, table = np.random.default_rng(seed).standard_exponential(count), np.zeros(self.shape)
        for chain in self.chains:
            weights = [draws[replicates] for replicates in chain.replicates]
            values = indicator(chain.targets, self.shape[1])
            for plan, (earlier, later) in zip(chain.plans[::-1], [*pairwise(weights)][::-1], strict=True):
                solved = reweighted(plan, earlier, later)
                # Per unit of weight, since the plan before holds these cells' weights too.
                values = solved.pull(values) * (earlier.sum() / solved.marginals[0].sum() / earlier)[:, None]
            table += indicator(chain.sources, self.shape[0]).T @ (values * weights[0][:, None])
        return shares(table, self.axis)

    def _count(self, labels: list[Array], end: int, *, by_label: bool) -> Array:
        replicates = np.concatenate([chain.replicates[end] for chain in self.chains])
        own, width = (np.concatenate(labels), self.shape[end]) if by_label else (0, 1)
        return np.bincount(np.unique(replicates * width + own) % width, minlength=width)


def indicator(labels: Array, count: int) -> sparse.csr_matrix:
    """Cells × labels."""
    return sparse.csr_matrix((np.ones(len(labels)), labels, np.arange(len(labels) + 1)), (len(labels), count))


def shares(tables: Array, axis: tuple[int, ...]) -> Array:
    """Tables that sum to 1 along these axes, or stay 0."""
    return tables * safe_inverse(tables.sum(axis, keepdims=True))
