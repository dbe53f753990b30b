"""The optimal map between two Gaussians, which is affine."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ot._types import Array, Device
from .base import FittedMap, Sample, TransportMap


@dataclass(frozen=True)
class Affine(FittedMap):
    """x ↦ (x - source) stretch + target."""

    source: Array
    target: Array
    stretch: Array

    def move(self, points: Array, device: Device = "cpu") -> Array:
        return (points - self.source) @ self.stretch + self.target


@dataclass(frozen=True)
class GaussianMap(TransportMap):
    """Matches the mean and the covariance, in closed form. All cells get the same shift and stretch."""

    def estimate(self, samples: Sequence[Sample], rng: np.random.Generator, device: Device) -> Affine:
        return gaussian_map(Sample.pooled(samples))


def gaussian_map(sample: Sample) -> Affine:
    """The map between the Gaussians that fit the two sides."""
    (source, before), (target, after) = moments(sample.x, sample.a), moments(sample.y, sample.b)
    return Affine(source, target, stretch_between(before, after, sample.size))


def moments(points: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted mean and covariance."""
    weights = weights / weights.sum()
    mean = weights @ points
    scaled = (points - mean) * np.sqrt(weights)[:, None]
    return mean, scaled.T @ scaled


def stretch_between(before: Array, after: Array, n_cells: float) -> Array:
    """The symmetric A with A before A = after, for a matrix or a stack. Few cells draw it toward the identity."""
    d = before.shape[-1]
    unit = np.einsum("...ii->...", before + after)[..., None, None] / (2 * d) + 1e-300
    ridge = np.eye(d) * ((d / n_cells) ** 2 + 1e-6)
    lower = np.linalg.cholesky(before / unit + ridge)
    inverse = np.linalg.inv(lower)
    return inverse.mT @ root(lower.mT @ (after / unit + ridge) @ lower) @ inverse


def root(matrix: Array) -> Array:
    """The square root of a positive definite matrix, or of each in a stack."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(np.maximum(values, 1e-16 * values[..., -1:]))[..., None, :] @ vectors.mT
