"""What the shared genes say about the two sides as wholes, with no plan."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from ...ot._hubs import k_means
from ...ot._types import Array
from .._representation import sums_by_code
from .features import standard, tamed

_AGREEMENT_GENES = 10, 100
_KINDS, _MIXING_STEPS = 16, 200
_FEW = 0.1
_BACKGROUND = 0.02  # of a gene's mean


def agreement(cells: Array, spots: Array) -> float:
    """How alike the genes' correlations with each other are on the two sides: near 0 if they are not the same genes.

    It needs no plan, which with enough freedom fits anything. NaN where the genes are too few to tell.
    """
    own, other = tamed(cells), tamed(spots)
    genes = np.argsort(-own.var(0) * (other.var(0) > 0), kind="stable")[: _AGREEMENT_GENES[1]]
    if len(genes) < _AGREEMENT_GENES[0]:
        return np.nan
    sides = [standard(side[:, genes]) for side in (own, other)]
    first, second = standard(np.column_stack([(side.T @ side)[np.triu_indices(len(genes), 1)] for side in sides])).T
    return float(np.mean(first * second))


@dataclass(frozen=True)
class Profiles:
    """Samples of both sides on the linear scale, where an assay multiplies each gene by its efficiency.

    It cannot make a marker appear. So the tissue's mean tells its types before its units are known, even a lone one.
    """

    cells: Array
    spots: Array
    states: Array
    """Of the cells."""
    are_logs: bool
    """Whether the values were logarithms of amounts. Once centred, their means say nothing."""

    @classmethod
    def of(cls, cells: Array, spots: Array, states: Array) -> Self:
        """From the genes on the log scale."""
        own, other = (np.expm1(np.clip(tamed(side), 0, 50)) for side in (cells, spots))
        floor = _BACKGROUND * own.mean(0) + 1e-3
        return cls(
            own + floor, other + floor, states, all(np.sum(side < 0) <= _FEW * side.size for side in (cells, spots))
        )

    def mismatch(self, cell_masses: Array, spot_masses: Array) -> float:
        """The spread of the log efficiencies that would give both sides one mean under these masses."""
        return float(np.log((cell_masses @ self.cells) / (spot_masses @ self.spots)).std()) if self.are_logs else 1.0

    def composition(self) -> Array:
        """Masses of the cells, equal within each kind, under which the mismatch is least."""
        nearest = cdist(self.states, k_means(self.states, _KINDS, np.random.default_rng(0), 8)).argmin(1)
        _, kinds, sizes = np.unique(nearest, return_inverse=True, return_counts=True)
        means, wanted = sums_by_code(self.cells, kinds, len(sizes)) / sizes[:, None], self.spots.mean(0)
        shares = sizes / len(kinds)
        for _ in range(_MIXING_STEPS):  # until no kind's genes are too high or too low on average
            mean = shares @ means
            shares = shares * (means @ (np.sqrt(wanted / mean) / mean)) / (means @ (1 / mean))
        return (shares / sizes)[kinds]
