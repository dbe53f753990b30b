"""The energy distance and the maximum mean discrepancy, from one pass over the pairs of cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ot._threads import blocks, run_all, serial_blas
from ...ot._types import Array
from .base import Sample, spread

# Narrow enough to see types. The energy distance is ruled by their shares, which are noisy in held-out cells.
_BANDWIDTH = 0.25
_ROWS, _COLUMNS = 256, 512  # two such blocks stay in cache


def misfits(predictions: Sequence[Array], sample: Sample) -> Array:
    """The squared MMD from each prediction for the control cells to the treated cells."""
    blur = _BANDWIDTH * spread(sample.y, sample.b)
    return discrepancies(predictions, sample.y, [blur], sample.a, sample.b)[:, 1]


def discrepancies(
    guesses: Sequence[Array], y: Array, blurs: Sequence[float] = (), a: Array | None = None, b: Array | None = None
) -> Array:
    """For each guess, its energy distance to `y`, and then its squared MMD under each exp(-|x - y|² / blur).

    Each cell's pair with itself is left out, which removes the bias. A single point has no spread.
    """
    b, rows = np.full(len(y), 1 / len(y)) if b is None else b, []
    with serial_blas():
        own = _kernel_means(y, y, b, b, blurs, within=True)
        for x in guesses:
            weights = np.full(len(x), 1 / len(x)) if a is None else a
            across = _kernel_means(x, y, weights, b, blurs, within=False)
            rows.append(own + _kernel_means(x, x, weights, weights, blurs, within=True) - 2 * across)
    return np.array(rows)


def _kernel_means(x: Array, y: Array, a: Array, b: Array, blurs: Sequence[float], *, within: bool) -> Array:
    """Of minus the distance, and of each Gaussian. `within` one set, only the pairs above the diagonal are needed."""
    centre = np.median(y[few := slice(None, None, 1 + len(y) // _ROWS)], axis=0)
    x, y = x - centre, y - centre
    unit = max(np.abs(x).max(), np.abs(y).max()) or 1.0
    x, y = x / unit, y / unit
    # Over many pairs, rounding averages out, but not that of an outlier which dwarfs the rest.
    is_rough = len(x) * len(y) > _ROWS**2 and np.median(np.abs(y[few]).max(1)) > 1e-3
    dtype: Any = np.float32 if is_rough else np.float64
    left = np.column_stack([-2 * x, np.einsum("id,id->i", x, x), np.ones(len(x))]).astype(dtype)
    right = np.column_stack([y, np.ones(len(y)), np.einsum("jd,jd->j", y, y)]).astype(dtype)
    rates, weights = [dtype(-min(unit**2 / blur, 1e30)) for blur in blurs], b.astype(dtype)

    def strip(rows: slice) -> Array:
        sums = np.zeros(1 + len(rates))
        for start in range(rows.start if within else 0, len(y), _COLUMNS):
            columns, diagonal = slice(start, start + _COLUMNS), within and start == rows.start
            squares, shares = left[rows] @ right[columns].T, weights[columns].copy()
            values = np.empty_like(np.abs(squares, out=squares))
            if diagonal:  # this square holds each pair twice
                shares[: len(squares)] /= 2
            for k in range(len(sums)):
                if k:
                    np.exp(np.multiply(squares, rates[k - 1], out=values), out=values)
                else:
                    np.sqrt(squares, out=values)
                if diagonal:
                    np.fill_diagonal(values, 0)
                sums[k] += a[rows] @ (values @ shares)
        return sums

    means = np.sum(run_all(strip, blocks(len(x), _ROWS)), axis=0)
    means[0] *= -unit
    return 2 * means / max(1 - a @ a, 1e-9) if within else means
