"""Tries every rotation, mirror image and shift of one picture on another, at one scale."""

import numpy as np
from scipy import fft

from ...ot._types import Array
from .picture import Picture
from .transform import affine, moved, rotation

_FEWEST_ANGLES, _CHANNELS = 24, 8
_PEAKS = 3


def promising_poses(moving: Picture, fixed: Picture, scale: float, across: float) -> list[tuple[float, Array]]:
    """Scores and matrices of the best few poses of each handedness, with `across` pixels across the smaller."""
    if moving.size * scale > fixed.size:  # the smaller is the cheaper to turn
        return [(score, np.linalg.inv(matrix)) for score, matrix in promising_poses(fixed, moving, 1 / scale, across)]
    pixel = moving.size / across
    moving, fixed = moving.resized(pixel), fixed.resized(pixel * scale)
    centre = moving.outline.mean(0)
    reach = int(np.ceil(np.quantile(np.linalg.norm(moving.outline - centre, axis=1), 0.98) / pixel))
    side, n_angles = 2 * reach + 1, max(_FEWEST_ANGLES, 4 * (3 * reach // 4))  # a pixel's error at the rim
    turns = [rotation(2 * np.pi * k / n_angles) * [1, hand] for hand in (1, -1) for k in range(n_angles)]
    frames = np.stack([affine(moving.frame[:2, :2] @ turn, reach, centre) for turn in turns])
    places = moved(np.indices((side, side)).reshape(2, -1).T, frames)
    views = moving.at(places.reshape(-1, 2)).reshape(len(turns), side, side, -1)
    scores = _scores(views, fixed.values)
    scores, shifts = scores.reshape(len(turns), -1).max(1), _best_shifts(scores, fixed.values.shape[:2], side)
    circles = scores.reshape(2, n_angles)
    peaks = np.where((circles >= np.roll(circles, 1, 1)) & (circles >= np.roll(circles, -1, 1)), circles, -np.inf)
    ranked = np.argsort(-peaks, axis=1, kind="stable")[:, :_PEAKS]
    return [
        (float(scores[k]), fixed.frame @ affine(np.eye(2), target=shifts[k]) @ np.linalg.inv(frames[k]))
        for k in np.append(ranked[0], ranked[1] + n_angles).tolist()
        if peaks.flat[k] > -np.inf
    ]


def _scores(views: Array, image: Array) -> Array:
    """Views × shifts: the overlap times the evidence of the correlation within it. Its sums are all convolutions."""
    # Shifts that wrap around overlap by a corner at most, so little padding is needed.
    shape = [
        fft.next_fast_len(max(length + 3 * views.shape[1] // 5, views.shape[1]), True) for length in image.shape[:2]
    ]
    own, other = fft.rfft2(_moments(views), shape).conj(), fft.rfft2(_moments(image[None]), shape)
    products = (own[1:-1] * other[1:-1]).sum(0, keepdims=True)
    first, second, both = (fft.irfft2(part, shape) for part in (own * other[0], own[0] * other[1:], products))
    area = np.maximum(first[0], 1e-3)

    def centred(total: Array, left: Array, right: Array) -> Array:
        return total - np.einsum("c...,c...->...", left, right) / area

    spreads = centred(first[-1], first[1:-1], first[1:-1]), centred(second[-1], second[:-1], second[:-1])
    covariance = centred(both[0], first[1:-1], second[:-1])
    correlation = covariance / np.sqrt(np.maximum(spreads[0], 1e-2) * np.maximum(spreads[1], 1e-2))
    return evidence(correlation, area / np.sqrt(views[0, ..., 0].sum() * image[..., 0].sum()))


def evidence(correlation: Array, overlap: Array | float) -> Array:
    """How strongly a correlation over this share of the tissue speaks for a pose."""
    return -np.log(1.02 - np.minimum(correlation, 1)) * overlap**0.5


def _moments(images: Array) -> Array:
    """The cover, the patterns and their sum of squares, as channels × images × rows × columns."""
    channels = np.moveaxis(images[..., : 1 + _CHANNELS], -1, 0)
    return np.concatenate([channels, (channels[1:] ** 2).sum(0, keepdims=True) / np.maximum(channels[0], 1e-6)])


def _best_shifts(scores: Array, shape: tuple[int, ...], side: int) -> Array:
    """Where each view's corner lies in the image. A shift that puts its centre far past the end has wrapped around."""
    period = np.array(scores.shape[1:])
    shifts = np.column_stack(np.unravel_index(scores.reshape(len(scores), -1).argmax(1), period))
    return shifts - period * (shifts + side / 2 > (period + shape) / 2)
