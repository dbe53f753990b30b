"""The whole alignment of one slice to another, as a problem that a worker can take."""

from dataclasses import dataclass

import numpy as np

from ..._log import subject
from ...ot import SparseCoupling
from ...ot._threads import run_all, serial_blas
from ...ot._types import Array, Device
from .partners import Candidates, couple, matched_share
from .register import Allowed, Registration, register
from .tissue import Tissue, spatial_patterns, unequal_gains
from .transform import scale_of


@dataclass(frozen=True)
class SlicePair:
    """The coordinates and features of a slice that moves, and of one that stays."""

    title: str
    moving: tuple[Array, Array]
    fixed: tuple[Array, Array]
    allowed: Allowed
    alpha: float
    epsilon: float
    rho: float
    device: Device


@dataclass(frozen=True)
class AlignedPair:
    """The coupling and the matched shares have the moving slice first."""

    registration: Registration
    coupling: SparseCoupling
    matched: tuple[Array, Array]
    overlap: float
    """The share of the moving slice's spots that lie on the fixed one."""
    spacing: float
    """Of the fixed slice's spots."""


def align_pair(pair: SlicePair) -> AlignedPair:
    """Find the transform, and then the coupling."""
    token = subject.set(pair.title)
    try:
        with serial_blas():
            return _aligned(pair)
    finally:
        subject.reset(token)


def _aligned(pair: SlicePair) -> AlignedPair:
    moving, fixed = run_all(lambda side: Tissue.of(*side), (pair.moving, pair.fixed))
    patterns, registration, candidates = _laid(moving, fixed, pair)
    # Only the overlap tells a brighter stain from a different region, so gains need a first pose.
    if (gains := unequal_gains(moving, fixed, candidates.overlapping)) is not None:
        moving, fixed = moving.scaled(gains**-0.5), fixed.scaled(gains**0.5)
        patterns, registration, candidates = _laid(moving, fixed, pair)
    coupling = couple(
        candidates, (moving, fixed), patterns, alpha=pair.alpha, epsilon=pair.epsilon, rho=pair.rho, device=pair.device
    )
    sent, received = map(matched_share, coupling.marginals, candidates.overlapping, strict=True)
    overlap = float(np.mean(candidates.overlapping[0]))
    return AlignedPair(registration, coupling, (sent, received), overlap, fixed.spacing)


def _laid(moving: Tissue, fixed: Tissue, pair: SlicePair) -> tuple[Array, Registration, Candidates]:
    patterns = spatial_patterns(moving, fixed)
    registration = register(moving, fixed, patterns, pair.allowed)
    transform = registration.fit.transform
    spacing = max(moving.spacing * scale_of(transform.matrix), fixed.spacing)
    return patterns, registration, Candidates.of(transform(moving.points), fixed.points, spacing, pair.device)
