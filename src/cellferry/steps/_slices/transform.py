"""Maps of the plane."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.distance import cdist

from ...ot._threads import blocks
from ...ot._types import Array


@dataclass(frozen=True)
class Transform:
    """p ↦ matrix (p + Σ shifts[k] exp(-|p - knots[k]|² / 2 width²)), with a 3 × 3 matrix that acts on (x, y, 1)."""

    matrix: Array
    knots: Array = field(default_factory=lambda: np.empty((0, 2)))
    shifts: Array = field(default_factory=lambda: np.empty((0, 2)))
    width: float = 1.0

    def __call__(self, points: Array) -> Array:
        if len(self.knots):
            parts = [self.bumps(points[rows]) @ self.shifts for rows in blocks(len(points), 2**14)]
            points = points + np.concatenate([np.empty((0, 2)), *parts])
        return moved(points, self.matrix)

    def bumps(self, points: Array) -> Array:
        """Points × knots."""
        return np.exp(cdist(points, self.knots, "sqeuclidean") / (-2 * self.width**2))


def moved(points: Array, matrix: Array) -> Array:
    """Points under a 3 × 3 matrix, or under each of a stack of them."""
    return points @ np.swapaxes(matrix[..., :2, :2], -1, -2) + matrix[..., None, :2, 2]


def affine(linear: Array, source: Array | float = 0.0, target: Array | float = 0.0) -> Array:
    """The 3 × 3 matrix with this linear part that takes the point `source` to `target`."""
    matrix = np.eye(3)
    matrix[:2, :2], matrix[:2, 2] = linear, target - (linear * source).sum(1)
    return matrix


def rotation(angle: float) -> Array:
    """From the first axis toward the second, in radians."""
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def scale_of(matrix: Array) -> float:
    """The factor by which lengths grow, on average."""
    return float(np.sqrt(abs(np.linalg.det(matrix[:2, :2]))))


def is_mirrored(matrix: Array) -> bool:
    """Whether it turns the slice over."""
    return bool(np.linalg.det(matrix[:2, :2]) < 0)


def degrees_of(matrix: Array) -> float:
    """The angle of the nearest rotation. A mirrored slice first has its second axis negated."""
    (a, b), (c, d) = matrix[:2, :2] * [1, -1 if is_mirrored(matrix) else 1]
    return float(np.degrees(np.arctan2(c - b, a + d)))
