"""Weights that give control and treated cells the same mix of types, without labels.

A map must put every cell somewhere. Where a type is commoner on one side, it would turn the surplus into another type.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...ot import MatrixCost
from ...ot._sinkhorn import sinkhorn
from ...ot._solve import pose
from ...ot._threads import serial_blas
from ...ot._types import Array
from .base import Sample, spread, summary
from .gaussian import gaussian_map

RHO = 0.35
_REPRESENTATIVES = 500
_EPSILON, _TOL, _ITERATIONS = 0.03, 5e-3, 200
_ROUNDS, _SETTLED = 3, 1e-3
# No pair costs more than this many rho. So a type that moves far keeps its weight and pairs with the treated cells
# that are left over, while shares may still differ by a factor of exp(3).
_CEILING = 3


class _Match(NamedTuple):
    a: Array
    b: Array
    shift: Array
    """The mean displacement over the pairs that lie under the ceiling."""
    gap: float
    """The mean distance to the nearest cell of the other side, which does not depend on the types' shares."""
    potential: Array


def evened(sample: Sample, rho: float) -> Sample:
    """The same cells, weighted by the marginals of an unbalanced coupling."""
    with serial_blas():
        (x, a, rows), (y, b, columns) = (
            summary(*side, _REPRESENTATIVES) for side in ((sample.x, sample.a), (sample.y, sample.b))
        )
        small = Sample(x, y, a, b)
        # The means differ by the response and by the mix of types. Either may dominate, so start from both.
        best = min((_aligned(small, shift, rho) for shift in (0 * x[0], b @ y - a @ x)), key=lambda match: match.gap)
        # Cells that spread out also leave a surplus, in the middle. If one stretch removes it, it is a response.
        stretched = _match(replace(small, x=gaussian_map(sample).move(x)), rho, best.potential)
        if 3 * _moved_mass(small, stretched) < _moved_mass(small, best):
            best = stretched
    return Sample.of(sample.x, sample.y, sample.a * (best.a / a)[rows], sample.b * (best.b / b)[columns])


def _aligned(sample: Sample, shift: Array, rho: float) -> _Match:
    scale, potential = spread(sample.x, sample.a), np.zeros(len(sample.y))
    for _ in range(_ROUNDS):
        match = _match(replace(sample, x=sample.x + shift), rho, potential)
        shift, potential = shift + match.shift, match.potential
        if match.shift @ match.shift < _SETTLED * scale:
            break
    return match


def _match(sample: Sample, rho: float, potential: Array) -> _Match:
    centre, unit = sample.b @ sample.y, np.sqrt(spread(sample.x, sample.a))
    x, y = (((side - centre) / unit).astype(np.float32) for side in (sample.x, sample.y))
    excess = -2 * x @ y.T
    excess += np.einsum("id,id->i", x, x)[:, None]
    excess += np.einsum("jd,jd->j", y, y)
    nearest = [np.maximum(excess.min(axis), 0) for axis in (1, 0)]
    excess -= np.median(nearest[0])  # what even close cells pay is noise, and says nothing of types
    cost = MatrixCost(np.clip(excess, -_CEILING * rho, _CEILING * rho))
    problem = pose(cost, sample.a, sample.b, epsilon=_EPSILON, rho=rho, scale=1.0)
    plan = sinkhorn(problem, _TOL, _ITERATIONS, potential)
    near = plan.rounded() * (excess < _CEILING * rho)
    sent, received = near.sum(1).astype(float), near.sum(0).astype(float)
    shift = received @ sample.y / received.sum() - sent @ sample.x / sent.sum()
    a, b = (marginal / marginal.sum() for marginal in plan.marginals)
    return _Match(a, b, shift, sum(np.sqrt(side).mean() for side in nearest), plan.potentials[1])


def _moved_mass(sample: Sample, match: _Match) -> float:
    return np.abs(match.a - sample.a).sum() + np.abs(match.b - sample.b).sum()
