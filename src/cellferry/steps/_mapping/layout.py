"""Whether the cells can give a tissue its layout. The loss cannot tell: a plan fits separate types to any shape."""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import cKDTree

from ...ot._coupling import safe_inverse
from ...ot._types import Array

_NEIGHBORS = 10
_STEPS = np.linspace(0.05, 0.95, 31)  # quantiles, without the tails, where cells are always sparse
_LEAST_SMOOTHNESS, _WIDEST_GAP = 0.6, 0.25


class Layout(NamedTuple):
    """De novo reconstruction needs cells that form one continuous sheet. NaN where the genes place them instead."""

    smoothness: float = np.nan
    """The share of the variance of the cells' states that their neighbours in the tissue predict."""
    state_gap: float = np.nan
    """The most that 3% of the cells span of either leading axis of their states: 0.03 if they are spread evenly."""

    @classmethod
    def of(cls, states: Array, positions: Array) -> Self:
        """From a sample of the cells, and where the plan puts them."""
        centred = states - states.mean(0)
        near = cKDTree(positions).query(positions, np.arange(2, min(_NEIGHBORS + 1, len(states)) + 1))[1]
        unexplained = np.square(centred - centred[near].mean(1)).sum() / (np.square(centred).sum() or 1)
        along = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
        steps = np.diff(np.quantile(along, _STEPS, axis=0), axis=0)
        return cls(float(1 - unexplained), float(np.max(steps * safe_inverse(steps.sum(0)))))

    @property
    def is_open(self) -> bool:
        """Whether the states do not lie flat, or fall into groups that could be arranged in any way."""
        return self.smoothness < _LEAST_SMOOTHNESS or self.state_gap > _WIDEST_GAP
