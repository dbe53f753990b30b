"""What the levels of expression say about a pose. Pictures leave them out, as they may be a batch effect."""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from ...ot._types import Array
from .tissue import OVERLAPPING, Tissue
from .transform import Transform, scale_of

_PROBES = 1000
_FLAT = 0.02  # a slope with less of the summed squares moves nothing


class Levels(NamedTuple):
    """The difference between two slices' mean features where they overlap, read as a shift along their gradients."""

    shift: Array
    """In the fixed slice's coordinates."""
    explained: float
    """The share of the difference that the shift would remove. A batch effect points elsewhere."""
    misfit: float
    """The mean squared difference between the patterns at one place, levels aside."""

    @classmethod
    def of(cls, moving: Tissue, fixed: Tissue, patterns: Array, transform: Transform) -> Self:
        """Measure on some of the moving slice's spots."""
        rows = np.arange(0, len(moving.points), 1 + len(moving.points) // _PROBES)
        gaps, partners = KDTree(fixed.points, balanced_tree=False).query(transform(moving.points[rows]))
        near = gaps <= OVERLAPPING * max(moving.spacing * scale_of(transform.matrix), fixed.spacing)
        if np.count_nonzero(near) < 10:
            return cls(np.zeros(2), 0.0, np.inf)
        own, other = moving.surroundings[rows[near]], fixed.surroundings[partners[near]]
        places = fixed.points[partners[near]]
        slopes = np.linalg.lstsq((places - places.mean(0)) / fixed.spacing, (own + other) / 2)[0]
        difference, squares = (own - other).mean(0) + moving.level - fixed.level, slopes @ slopes.T
        steps = np.linalg.pinv(squares, _FLAT, hermitian=True) @ slopes @ difference
        explained = steps @ squares @ steps / (difference @ difference or 1)
        return cls(steps * fixed.spacing, float(explained), float(((own - other) @ patterns).var(0).sum()))
