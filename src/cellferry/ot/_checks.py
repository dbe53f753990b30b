"""Turns arguments into checked arrays, or says what is wrong with them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from .._settings import settings
from ._types import Array


def as_dense(values: Any, name: str) -> Array:
    """A float64 array."""
    if sparse.issparse(values):
        settings.require_memory(8 * np.prod(values.shape, dtype=float), f"A dense {name}", "Reduce it by PCA first")
        values = values.toarray()
    return np.asarray(values, float)


def as_points(values: ArrayLike, name: str) -> Array:
    """Finite points × dimensions, in float64; a vector is points on a line."""
    points = as_dense(values, name)
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or not points.size:
        raise ValueError(f"{name} must be a non-empty array of points × dimensions, but has shape {points.shape}.")
    require_finite(points, name)
    # A coupling reads its points again later, so it must not share them with the caller.
    return np.array(points, order="C") if points is values or points.base is not None else np.ascontiguousarray(points)


def require_finite(values: Array, name: str) -> None:
    """Refuse NaN and infinity."""
    if not np.isfinite(values).all():
        raise ValueError(
            f"{name} must be finite, but has {np.isnan(values).sum()} NaN and {np.isinf(values).sum()} inf."
        )


def as_weights(values: ArrayLike, length: int, name: str) -> Array:
    """One non-negative weight per point."""
    weights = np.array(values, float)
    if weights.shape != (length,):
        raise ValueError(f"{name} must have one weight for each of {length} points, but has shape {weights.shape}.")
    require_finite(weights, name)
    if weights.min() < 0 or not weights.any():
        raise ValueError(f"The weights {name} must be non-negative and not all zero.")
    return weights


def as_marginals(a: ArrayLike | None, b: ArrayLike | None, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Both sides' weights. A missing side is uniform, with the other's total, or 1."""
    rows = None if a is None else as_weights(a, shape[0], "a")
    columns = None if b is None else as_weights(b, shape[1], "b")
    total = next((weights.sum() for weights in (rows, columns) if weights is not None), 1.0)
    return (
        np.full(shape[0], total / shape[0]) if rows is None else rows,
        np.full(shape[1], total / shape[1]) if columns is None else columns,
    )


def require_count(value: Any, name: str, least: int = 1) -> None:
    """Refuse all but integers from `least` on."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


def require_choice(value: Any, choices: tuple[Any, ...], name: str) -> None:
    """Refuse an unknown option."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require_positive(value: float, name: str) -> None:
    """Refuse zero, negative numbers and NaN."""
    if not value > 0:
        raise ValueError(f"{name} must be positive, not {value}.")
