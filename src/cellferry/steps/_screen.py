"""Dozens of Gromov-Wasserstein descents at once on a tiny problem, where one by one they would be all Python.

Plans are starts × sources × targets, each of mass 1. A side has several geometries, as views × starts × points ×
points, with one start standing for all if they are the same.
"""

from collections.abc import Iterable
from functools import reduce
from operator import iadd

import numpy as np

from ..ot._types import Array

_SCALINGS = 6


def random_starts(a: Array, b: Array, count: int, rng: np.random.Generator) -> Array:
    """The independent plan, and then plans of two random pairs each."""
    starts = np.zeros((count, len(a), len(b)), np.float32)
    for _ in range(2):
        starts[np.arange(count), *(rng.choice(len(w), count, p=w / w.sum()) for w in (a, b))] += 0.5
    starts[0] = np.outer(a, b)
    return starts


def distortions(x: Array, y: Array, plans: Array) -> Array:
    """Σ (x[i, k] - y[j, l])² P[i, j] P[k, l] over the views, as a share of that of the independent plan."""
    rows, columns = plans.sum(2, keepdims=True), plans.sum(1)[:, :, None]
    apart = sum(((side**2).sum(0) @ w * w).sum((1, 2)) for side, w in ((x, rows), (y, columns)))
    return np.maximum(1 - 2 * (_carried(x, y, plans) * plans).sum((1, 2), dtype=float) / (apart + 1e-30), 0)


def descended(
    x: Array, y: Array, weights: tuple[Array, Array], cost: Array, plans: Array, steps: Iterable[tuple[float, float]]
) -> Array:
    """Lower ⟨cost, P⟩ + distortion + epsilon KL(P | a bᵀ) + rho KL of each marginal. A step is (epsilon, rho)."""
    a, b, cost = (values.astype(np.float32) for values in (*weights, cost))
    squares, v = ((x**2).sum(0), (y**2).sum(0)), np.ones((len(plans), len(b), 1), np.float32)
    for epsilon, rho in steps:
        damping, kernel = 1 / (1 + epsilon / rho), _carried(x, y, plans)
        kernel -= (plans.sum(1)[:, None] @ squares[1]) / 2 + cost / 4
        kernel *= 4 / epsilon
        highest = kernel.max(2, keepdims=True)
        kernel -= highest
        np.exp(np.maximum(kernel, -30, out=kernel), out=kernel)
        highest -= squares[0] @ plans.sum(2, keepdims=True) * (2 / epsilon)
        wanted = a[:, None] * np.exp((1 - damping) * (highest - highest.max(1, keepdims=True)))
        for _ in range(_SCALINGS):
            v = (kernel.transpose(0, 2, 1) @ (wanted / (kernel @ (v * b[:, None])) ** damping)) ** -damping
            v = v / v.max(1, keepdims=True) + np.float32(1e-12)
        kernel *= v.transpose(0, 2, 1) * b
        rows = kernel.sum(2, keepdims=True)
        sent = wanted * rows ** (1 - damping)
        kernel *= sent / sent.sum(1, keepdims=True) / rows
        plans = np.maximum(kernel, 1e-15, out=kernel)  # smaller products would be subnormal, and slow
    return plans


def _carried(x: Array, y: Array, plans: Array) -> Array:
    return reduce(iadd, (left @ plans @ right for left, right in zip(x, y, strict=True)))
