"""A slice as a small image, so that fitting costs the same for any number of cells."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from ...ot._types import Array
from .tissue import Tissue, strays
from .transform import affine, moved

_MOST_PIXELS = 200**2
_BLUR = 0.55  # in pixels, or in spot spacings where those are larger


@dataclass(frozen=True)
class Picture:
    """Patterns of expression on a grid."""

    values: Array
    """Rows × columns × channels. The first is the cover by tissue, from 0 to 1; the others are multiplied by it."""
    frame: Array
    """The 3 × 3 matrix from (row, column) to the slice's coordinates."""
    pixel: float
    grain: float
    """The size of the finest detail."""

    @classmethod
    def of(cls, tissue: Tissue, patterns: Array) -> Self:
        """Draw the slice along its own principal axes, which makes its given rotation and units irrelevant."""
        near = ~strays(tissue.points)
        points, values = tissue.points[near], tissue.features[near] @ patterns
        centre = points.mean(0)
        axis = np.linalg.eigh(np.cov(points.T))[1][:, 1]
        axis *= np.copysign(1, (((points - centre) @ axis) ** 3).sum())
        axes = np.array([axis, [-axis[1], axis[0]]])
        local = (points - centre) @ axes.T
        pixel = max(0.6 * tissue.spacing, np.sqrt(np.ptp(local, axis=0).prod() / _MOST_PIXELS))
        grain = max(tissue.spacing, pixel)
        corner = local.min(0) - 2 * grain
        rows, columns = np.ceil((local.max(0) + 2 * grain - corner) / pixel).astype(int) + 1
        spread = _bilinear((local - corner) / pixel, (rows, columns)).T
        sums = (spread @ np.column_stack([np.ones(len(values)), np.clip(values, -5, 5)])).reshape(rows, columns, -1)
        sums = blurred(sums.astype(np.float32), _BLUR * grain / pixel)
        density = sums[..., :1]
        full = np.quantile(spread.T @ density.ravel(), 0.25).astype(np.float32)
        return cls(sums / np.maximum(density, full), affine(pixel * axes.T, -corner / pixel, centre), pixel, grain)

    @cached_property
    def area(self) -> float:
        """Of the tissue."""
        return self.pixel**2 * float(self.values[..., 0].sum(dtype=float))

    @property
    def size(self) -> float:
        """The root of the area, but no less than a thin or scattered tissue needs to be seen whole."""
        rows, columns = self.values.shape[:2]
        return float(max(np.sqrt(self.area), self.pixel * np.hypot(rows, columns) / 3.4))

    @cached_property
    def places(self) -> Array:
        """The pixels' coordinates, row by row."""
        return moved(np.indices(self.values.shape[:2]).reshape(2, -1).T, self.frame)

    @cached_property
    def outline(self) -> Array:
        """The coordinates of the pixels that hold tissue."""
        cover = self.values[..., 0].ravel()
        return self.places[cover > 0.3 * cover.max()]

    def resized(self, pixel: float) -> Self:
        """The same with larger pixels."""
        step = pixel / self.pixel
        blur = max(0.5, _BLUR * np.sqrt(max(pixel**2 - self.grain**2, 0)) / self.pixel)
        margin = 0.5 * step
        frame = self.frame @ affine(step * np.eye(2), target=-margin)
        return type(self)(blurred(self.values, blur, step, margin), frame, pixel, max(pixel, self.grain))

    def at(self, points: Array) -> Array:
        """The channels at these coordinates; 0 off the picture."""
        weights = _bilinear(moved(points, np.linalg.inv(self.frame)), self.values.shape[:2])
        return weights @ self.values.reshape(weights.shape[1], -1)


def blurred(values: Array, sigma: float, step: float = 1.0, margin: float = 0.0) -> Array:
    """A Gaussian blur of the first two axes, read every `step` pixels, to `margin` beyond the edges."""

    def weights(length: int) -> Array:
        offsets = np.arange(-margin, length - 1 + margin + step / 2, step)[:, None] - np.arange(length)
        squares = (offsets / sigma) ** 2
        return (np.exp(-squares / 2) * (squares < 25) / (np.sqrt(2 * np.pi) * sigma)).astype(np.float32)

    rows, columns, channels = values.shape
    return weights(columns) @ (weights(rows) @ values.reshape(rows, -1)).reshape(-1, columns, channels)


def _bilinear(places: Array, shape: tuple[int, ...]) -> sparse.csr_matrix:
    """Places × pixels: the weights of the four pixels around each place."""
    (rows, columns), (row, column) = shape, places.T
    inside = (row >= 0) & (row < rows - 1) & (column >= 0) & (column < columns - 1)
    row, column = row * inside, column * inside
    top, left = row.astype(np.int32), column.astype(np.int32)
    down, right = row - top, column - left
    up = inside - down
    weights = np.stack([up * (1 - right), up * right, down * (1 - right), down * right], 1, dtype=np.float32)
    pixels = (top * columns + left)[:, None] + np.array([0, 1, columns, columns + 1], np.int32)
    starts = np.arange(0, weights.size + 1, 4, dtype=np.int32)
    return sparse.csr_matrix((weights.ravel(), pixels.ravel(), starts), (len(places), rows * columns))
