"""P-values."""

import numpy as np
from scipy.special import stdtr

from ..ot._coupling import safe_inverse
from ..ot._types import Array

# A plan's rounding must not pass for a difference.
_RESOLUTION = 1e-3


def welch(differences: Array, errors: Array, freedom: Array) -> Array:
    """Two-sided, for differences between two shares, whose `errors` and degrees of `freedom` each have two rows."""
    total = (errors**2).sum(0)
    inverse_freedom = ((errors**2 * safe_inverse(total)) ** 2 / freedom).sum(0)
    return 2 * stdtr(1 / np.maximum(inverse_freedom, 1e-3), -np.abs(differences) / np.sqrt(total + _RESOLUTION**2))


def adjusted(pvals: Array, *, dependent: bool = False) -> Array:
    """Benjamini and Hochberg's adjustment, or Yekutieli's for `dependent` tests, over those that could be made.

    scipy.stats has it too, but takes ten times as long to import as a small analysis takes to run.
    """
    order = np.argsort(pvals)[: np.count_nonzero(np.isfinite(pvals))]
    ranks, out = np.arange(1, len(order) + 1), np.full(len(pvals), np.nan)
    scaled = pvals[order] * len(order) / ranks * ((1 / ranks).sum() if dependent else 1)
    out[order] = np.minimum(np.minimum.accumulate(scaled[::-1])[::-1], 1)
    return out
