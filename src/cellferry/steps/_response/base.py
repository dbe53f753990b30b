"""What maps are fitted on, and the interface that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from ...ot._checks import as_points, as_weights
from ...ot._hubs import hub_kernel, k_means
from ...ot._kernel import Kernel
from ...ot._threads import blocks, serial_blas
from ...ot._types import Array, Device, Seed

BLOCK = 2**15
"""Cells predicted at a time."""


@dataclass(frozen=True)
class Sample:
    """The control cells `x` and treated cells `y` of one patient, with weights `a` and `b` that each sum to 1."""

    x: Array
    y: Array
    a: Array
    b: Array

    @classmethod
    def of(cls, x: ArrayLike, y: ArrayLike, a: ArrayLike | None = None, b: ArrayLike | None = None) -> Self:
        """Check the cells. Weights are uniform by default."""
        x, y = as_points(x, "x"), as_points(y, "y")
        if x.shape[1] != y.shape[1]:
            raise ValueError(f"x has {x.shape[1]} dimensions and y has {y.shape[1]}; they must be equal.")
        a = np.ones(len(x)) if a is None else as_weights(a, len(x), "a")
        b = np.ones(len(y)) if b is None else as_weights(b, len(y), "b")
        return cls(x, y, a / a.sum(), b / b.sum())

    @classmethod
    def pooled(cls, samples: Sequence[Sample]) -> Self:
        """All the cells. A patient weighs the same on both sides, so that differences between patients cancel."""
        parts = [(s.x, s.y, s.a * s.size, s.b * s.size) for s in samples]
        return cls.of(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def size(self) -> float:
        """The harmonic mean of the two numbers of cells, to which the precision of a difference is proportional."""
        return 2 / (1 / len(self.x) + 1 / len(self.y))

    def take(self, rows: Array, columns: Array) -> Sample:
        """Some control cells and some treated ones."""
        return Sample.of(self.x[rows], self.y[columns], self.a[rows] + 1e-300, self.b[columns] + 1e-300)

    def thinned(self, count: int) -> Sample:
        """At most `count` cells of each side."""
        return self.take(evenly(len(self.x), count), evenly(len(self.y), count))

    def split(self, fold: int, n_folds: int) -> tuple[Sample, Sample]:
        """All but every `n_folds`-th cell, and those cells."""
        rows, columns = (np.arange(len(side)) % n_folds == fold for side in (self.x, self.y))
        return self.take(~rows, ~columns), self.take(rows, columns)


def evenly(n: int, count: int) -> Array:
    """Up to `count` of `n` places, evenly spaced. Of cells in canonical order, that is a stratified sample."""
    count = min(n, count)
    return (2 * np.arange(count) + 1) * n // (2 * count)


def spread(points: Array, weights: Array) -> float:
    """The mean squared distance between two of the points, or 1 where they are all equal."""
    centred = points - points[0]
    centred -= weights @ centred
    return 2 * float(weights @ np.einsum("id,id->i", centred, centred)) or 1.0


def smoother(points: Array, anchors: Array, blur: float, device: Device) -> Kernel:
    """exp(-|point - anchor|² / blur), in any units."""
    centre, unit = anchors.mean(0, dtype=float), np.sqrt(blur)
    return hub_kernel((points - centre) / unit, (anchors - centre) / unit, 1.0, device)


def summary(points: Array, weights: Array, count: int) -> tuple[Array, Array, Array]:
    """Up to `count` of the points, the weight of those nearest to each, and each point's place among them."""
    if len(points) <= count:
        return points, weights + 1e-300, np.arange(len(points))
    chosen = points[evenly(len(points), count)]
    nearest = smoother(points, chosen, spread(points, weights), "cpu").strongest(np.zeros(count), 1)[0][:, 0]
    used, nearest = np.unique(nearest, return_inverse=True)
    return chosen[used], np.bincount(nearest, weights) + 1e-300, nearest


class Storable:
    """A dataclass that turns into nested dicts of arrays, numbers and text, which h5ad and zarr hold, and back."""

    _kinds: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Storable._kinds[cls.__name__] = cls

    def to_arrays(self: Any) -> dict[str, Any]:
        """The fields, and the name of the class under "kind"."""
        parts = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {"kind": type(self).__name__} | {name: _packed(part) for name, part in parts if part is not None}

    @staticmethod
    def from_arrays(stored: Any) -> Any:
        """The inverse of `to_arrays`."""
        if not isinstance(stored, dict):
            return stored
        parts = {name: Storable.from_arrays(value) for name, value in stored.items()}
        if "kind" not in parts:
            return tuple(parts[str(place)] for place in range(len(parts)))
        if (kind := parts.pop("kind")) not in Storable._kinds:
            raise ValueError(f"The stored map is a {kind}. Import the module that defines that class, then try again.")
        return Storable._kinds[kind](**parts)


def _packed(value: Any) -> Any:
    if isinstance(value, tuple):
        return {str(place): _packed(item) for place, item in enumerate(value)}
    return value.to_arrays() if isinstance(value, Storable) else value


@dataclass(frozen=True)
class Hubs(Storable):
    """Soft clusters of cells."""

    centres: Array
    blur: float

    @classmethod
    def of(cls, points: Array, weights: Array, count: int, rng: np.random.Generator) -> Self:
        """By k-means. They overlap enough that what is blended over them is smooth."""
        centre, scale = weights @ points, spread(points, weights)
        return cls(k_means((points - centre) / np.sqrt(scale), count, rng, 8) * np.sqrt(scale) + centre, 0.07 * scale)

    def shares(self, points: Array) -> Array:
        """Points × hubs; each row sums to 1."""
        shares = smoother(points, self.centres, self.blur, "cpu").shares(np.zeros(len(self.centres))).astype(float)
        return shares / shares.sum(1, keepdims=True)


class FittedMap(Storable, ABC):
    """A map from control cells to treated ones. Subclasses are dataclasses of arrays, and need no torch."""

    def transport(self, points: ArrayLike, device: Device = "cpu") -> Array:
        """Where points land, whether or not the fit has seen them. Memory is linear in the points."""
        points = np.asarray(points)
        with serial_blas():
            moved = [self.move(as_points(points[rows], "points"), device) for rows in blocks(len(points), BLOCK)]
        return np.concatenate(moved)

    @abstractmethod
    def move(self, points: Array, device: Device) -> Array:
        """`transport` for one block of checked points."""


class TransportMap(ABC):
    """A way to estimate a map. Subclasses are frozen dataclasses of options."""

    def fit(self, samples: Sample | Sequence[Sample], *, rng: Seed = 0, device: Device = "cpu") -> FittedMap:
        """Learn one map from the cells of one patient or several."""
        with serial_blas():
            return self.estimate(
                [samples] if isinstance(samples, Sample) else samples, np.random.default_rng(rng), device
            )

    @abstractmethod
    def estimate(self, samples: Sequence[Sample], rng: np.random.Generator, device: Device) -> FittedMap:
        """`fit`, with its arguments in one form."""
