"""P-values."""

import numpy as np

from ..ot._coupling import safe_inverse
from ..ot._types import Array

# A plan's rounding must not pass for a difference.
_RESOLUTION = 1e-3


def welch(differences: Array, errors: Array, freedom: Array) -> Array:
    """Two-sided, for differences between two shares, whose `errors` and degrees of `freedom` each have two rows."""
    from scipy.special import stdtr

    total = (errors**2).sum(0)
    inverse_freedom = ((errors**2 * safe_inverse(total)) ** 2 / freedom).sum(0)
    return 2 * stdtr(1 / np.maximum(inverse_freedom, 1e-3), -np.abs(differences) / np.sqrt(total + _RESOLUTION**2))


def adjusted(pvals: Array, method: str = "bh") -> Array:
    """Benjamini and Hochberg's adjustment, or Yekutieli's ("by"), over the tests that could be made."""
    from scipy.stats import false_discovery_control

    out, tested = np.full(len(pvals), np.nan), np.isfinite(pvals)
    out[tested] = false_discovery_control(pvals[tested], method=method)
    return out
