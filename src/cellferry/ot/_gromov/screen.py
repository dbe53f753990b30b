"""Dozens of descents at once on a tiny problem, where the outer loop would spend its time in Python."""

from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from .._threads import blocks, run_all
from .._types import Array

_STEPS, _BALANCED_STEPS, _SCALINGS = 24, 4, 8
_WARM_FROM = 10
_HOTTEST, _COOLING = 0.15, 0.9  # a hotter start would herd the descents into a few basins
_PAIRS_A_TASK = 75_000


@dataclass(frozen=True)
class Screened:
    """The ends of the descents, best first. Each plan has a mass of 1."""

    plans: Array
    losses: Array
    distortions: Array
    """The quadratic term alone, as a share of that of the independent plan."""


def random_starts(a: Array, b: Array, count: int, rng: np.random.Generator) -> Array:
    """The independent plan, and then plans of two random pairs each."""
    starts = np.zeros((count, len(a), len(b)))
    for _ in range(2):
        starts[np.arange(count), *(rng.choice(len(w), count, p=w / w.sum()) for w in (a, b))] += 0.5
    starts[0] = np.outer(a, b)
    return starts


def screen(
    views: tuple[Array, Array],
    weights: tuple[Array, Array],
    cost: Array,
    starts: Array,
    *,
    emphasis: Array,
    epsilon: float,
    rho: float,
    anneal: bool,
) -> Screened:
    """Minimise ⟨cost, P⟩ + distortion + epsilon KL(P | a bᵀ) + rho KL of each marginal, over plans of mass 1.

    Each side has several geometries, as views × points × points, and the distortion is their mean by `emphasis`.
    Each is standardised first, so that its distortion is 1 less the correlation of the matched distances.
    """
    x, y = (_standardized(side, w, emphasis).astype(np.float32) for side, w in zip(views, weights, strict=True))
    a, b, cost = (values.astype(np.float32) for values in (*weights, cost))
    squares = (x**2).sum(0), (y**2).sum(0)

    def distortion(plans: Array) -> Array:
        own = (plans.sum(2) @ squares[0])[:, :, None] + (plans.sum(1) @ squares[1])[:, None]
        return own - 2 * sum(left @ plans @ right for left, right in zip(x, y, strict=True))

    def descend(plans: Array) -> Array:
        v = np.ones((len(plans), len(b), 1), np.float32)
        for step in range(0 if anneal else _WARM_FROM, _STEPS):
            blur = max(epsilon, _HOTTEST * _COOLING**step)
            # Until a start has spread over both sets, relaxed marginals would let it match only a corner of them.
            damping = 1 if step < _BALANCED_STEPS else rho / (rho + blur)
            costs = (2 * distortion(plans) + cost) / np.float32(blur)
            lowest = costs.min(2, keepdims=True)
            kernel = np.exp(np.maximum(lowest - costs, -40)) * b
            wanted = a[:, None] * np.exp((damping - 1) * (lowest - lowest.min(1, keepdims=True)))
            for _ in range(_SCALINGS):
                v = (kernel.transpose(0, 2, 1) @ (wanted / (kernel @ v) ** damping) / b[:, None]) ** -damping
                v = v / v.max(1, keepdims=True) + np.float32(1e-12)
            plans = wanted / (kernel @ v) ** damping * kernel * v.transpose(0, 2, 1)
            plans /= plans.sum((1, 2), keepdims=True)
            np.maximum(plans, 1e-15, out=plans)  # smaller products would be subnormal, and slow
        return plans

    parts = blocks(len(starts), max(1, _PAIRS_A_TASK // cost.size))
    plans = np.concatenate(run_all(lambda part: descend(starts[part].astype(np.float32)), parts))
    distortions = (distortion(plans) * plans).sum((1, 2), dtype=float)
    losses = distortions + (cost * plans + epsilon * xlogy(plans, plans / np.outer(a, b))).sum((1, 2), dtype=float)
    for masses, w in ((plans.sum(2), a), (plans.sum(1), b)):
        losses += rho * xlogy(masses, masses / w).sum(1)
    order = np.argsort(losses, kind="stable")
    return Screened(plans[order].astype(float), losses[order], np.maximum(distortions[order], 0))


def _standardized(views: Array, weights: Array, emphasis: Array) -> Array:
    centred = views - (views @ weights @ weights)[:, None, None]
    spreads = np.sqrt(2 / emphasis * (centred**2 @ weights @ weights))
    return centred / np.maximum(spreads, 1e-9 * np.abs(views).max((1, 2)) + 1e-300)[:, None, None]
