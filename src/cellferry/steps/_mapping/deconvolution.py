"""Splits spots that mix cells into types, since a plan leans to the type that a spot is most like."""

from typing import Any

import numpy as np

from ...ot._coupling import safe_inverse
from ...ot._threads import blocks, run_all, serial_blas
from ...ot._types import Array
from .._representation import dense, sums_by_code

_STEPS = 40
_OPENING = 0.1  # of the start is the section's mean, since EM cannot raise a share from zero
_TRACE = 1e-4  # a type with less of the section is not opened
_PRIOR = 3  # the plan's shares weigh as much as this many detected genes


def deconvolved(shares: Array, cells: Any, labels: Array, spots: Any) -> Array:
    """Refine the plan's spots × types `shares` by EM, with each spot's counts a mixture of the types' mean profiles.

    `cells` and `spots` hold the shared genes on a linear scale, and `labels` has -1 for none.
    """
    count = shares.shape[1] + 1
    profiles = (
        sums_by_code(cells, labels + 1, count) * safe_inverse(np.bincount(labels + 1, minlength=count))[:, None]
    )[1:]
    # Each assay detects each gene at its own rate, which the plan's account of the whole section reveals.
    typical = shares.mean(0)
    rates = (typical @ profiles) * safe_inverse(spots.T @ np.ones(len(shares)))
    rates, profiles = rates.astype(np.float32), (profiles / (profiles.sum(1).mean() or 1)).astype(np.float32)
    sizes, out = np.maximum(profiles.sum(1), 1e-3), np.empty_like(shares)

    def refine(rows: slice) -> None:
        counts = dense(spots[rows]) * rates
        counts /= counts.sum(1, keepdims=True) + np.float32(1e-30)
        prior = shares[rows] * _PRIOR / (1 + np.count_nonzero(counts, axis=1))[:, None]
        mix = (1 - _OPENING) * shares[rows] + _OPENING * typical * (typical > _TRACE)
        for _ in range(_STEPS):
            expected = np.maximum(mix, 1e-12).astype(np.float32) @ profiles + np.float32(1e-12)
            mix = mix * ((counts / expected) @ profiles.T) / sizes + prior
            mix /= mix.sum(1, keepdims=True)
        out[rows] = mix

    with serial_blas():
        run_all(refine, blocks(len(shares), 2**17 // len(rates)))
    return out
