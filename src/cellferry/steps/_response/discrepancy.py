"""The maximum mean discrepancy, on the fused kernel."""

from collections.abc import Sequence

import numpy as np

from ...ot import PointCloud
from ...ot._types import Array
from .base import Sample, spread

# Narrow enough to see types. The energy distance is ruled by their shares, which are noisy in held-out cells.
_BANDWIDTH = 0.25


def misfits(predictions: Sequence[Array], sample: Sample) -> Array:
    """The squared MMD from each prediction for the control cells to the treated cells."""
    blur = _BANDWIDTH * spread(sample.y, sample.b)
    return np.array([squared_mmd(Sample(moved, sample.y, sample.a, sample.b), blur) for moved in predictions])


def squared_mmd(sample: Sample, blur: float) -> float:
    """Under the kernel exp(-|x - y|² / blur). Each cell's pair with itself is left out, which removes the bias."""

    def mean(x: Array, y: Array, a: Array, b: Array) -> float:
        return float(a @ np.exp(PointCloud(x, y).kernel(blur, np.float64).log_sums(np.log(b + 1e-300), len(x))))

    sides = (sample.x, sample.a), (sample.y, sample.b)
    within = sum((mean(points, points, w, w) - w @ w) / max(1 - w @ w, 1e-9) for points, w in sides)
    return float(within - 2 * mean(sample.x, sample.y, sample.a, sample.b))
