"""Distances between two sets of cells. Pairs are taken a block at a time, so memory is linear in the cells."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from ..ot._checks import require_positive
from ..ot._types import Array
from ..steps._response.base import Sample, spread
from ..steps._response.discrepancy import discrepancies

_WIDTHS = 0.25, 1.0, 4.0


def energy_distance(x: ArrayLike, y: ArrayLike) -> float:
    """2 E‖X - Y‖ - E‖X - X'‖ - E‖Y - Y'‖, in the data's units.

    The estimate is unbiased: 0 on average for two samples of one distribution, and so at times negative.
    """
    sample = _checked(x, y)
    return energy_distances([sample.x], sample.y)[0]


def energy_distances(guesses: Iterable[Array], truth: Array) -> list[float]:
    """That of each guess from the truth."""
    return discrepancies(list(guesses), truth)[:, 0].tolist()


def mmd(x: ArrayLike, y: ArrayLike, *, bandwidth: float | None = None) -> float:
    """The unbiased squared maximum mean discrepancy, under the kernel exp(-‖x - y‖² / (2 bandwidth²)).

    By default it is the mean over three bandwidths: a half, one and two times the root mean squared distance of `y`
    from its centre. Pass the observed cells as `y`, so that all predictions are judged by the same kernels.
    """
    sample = _checked(x, y)
    if bandwidth is None:
        return float(energy_and_mmd([sample.x], sample.y)[0, 1])
    require_positive(bandwidth, "bandwidth")
    return float(discrepancies([sample.x], sample.y, [2 * bandwidth**2])[0, 1])


def energy_and_mmd(guesses: list[Array], truth: Array) -> Array:
    """Both scores of each guess, at their defaults."""
    scale = spread(truth, np.full(len(truth), 1 / len(truth)))
    scores = discrepancies(guesses, truth, [width * scale for width in _WIDTHS])
    return np.column_stack([scores[:, 0], scores[:, 1:].mean(1)])


def _checked(x: ArrayLike, y: ArrayLike) -> Sample:
    sample = Sample.of(x, y)
    if min(len(sample.x), len(sample.y)) < 2:
        raise ValueError("x and y must each have at least 2 points.")
    return sample
