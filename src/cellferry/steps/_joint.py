"""One embedding for two matched modalities."""

import numpy as np

from ..ot import Coupling
from ..ot._types import Array

_DIMS = 10
_RIDGE = 1e-3
_SHARPENING = 4


def joint_embedding(coupling: Coupling, x: Array, y: Array) -> tuple[Array, Array]:
    """The combinations of each side's descriptors that correlate most under the coupling.

    Both sides are treated alike and keep their spread, whereas barycentric projection shrinks one of them.
    Each axis is weighted by a power of its correlation, so that the weakly matched ones count for little.
    """
    total = coupling.marginals[0].sum()
    x, y = (_whitened(values, masses / total) for values, masses in zip((x, y), coupling.marginals, strict=True))
    left, correlations, right = np.linalg.svd(x.T @ coupling.pull(y) / total, full_matrices=False)
    left, right = left[:, :_DIMS], right[:_DIMS].T
    weights = (correlations[:_DIMS] / (correlations[0] or 1)) ** _SHARPENING
    own, other = x @ left * weights, y @ right * weights
    signs = np.where((own**3).sum(0) < 0, -1, 1)  # the decomposition leaves them to chance
    return (own * signs).astype(np.float32), (other * signs).astype(np.float32)


def _whitened(values: Array, weights: Array) -> Array:
    centred = values - weights @ values
    variances, axes = np.linalg.eigh((centred.T * weights) @ centred)
    return centred @ (axes / np.sqrt(np.abs(variances) + _RIDGE * variances[-1] + 1e-300))
