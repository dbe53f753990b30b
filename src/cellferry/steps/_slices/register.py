"""Finds where one slice lies on another, and decides on its units and its handedness."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..._log import subject
from ...ot._coupling import Convergence
from ...ot._threads import run_all
from ...ot._types import Array
from .picture import Picture
from .refine import Fit, Freedom, refined, with_knots
from .search import promising_poses
from .tissue import Tissue
from .transform import Transform, is_mirrored, moved, scale_of

Kind = Literal["rigid", "affine", "nonrigid"]
_SCALES = 1.25 ** np.arange(-3, 4)  # around the ratio of the slices' sizes
_MOST_UNEQUAL = 6  # in size, at a scale that is worth trying
_FINALISTS, _HOPELESS = 4, 0.4  # how many to refine, and below what share of the best score only one
_LEVELS = 20, 40, 100  # pixels across the smaller slice; poses are compared at the first
_AS_GOOD, _RIVAL = 0.85, 0.9  # shares of the best score
_DIFFERENT = 0.25  # poses put the tissue this share of its size apart
_TOL = 0.01  # pixels
# Unrelated slices can score up to the first or, with few spots, the second over the root of their number.
_CHANCE = 0.5, 6


@dataclass(frozen=True)
class Allowed:
    """What a fit may do; the fields are options of `tl.align_slices`."""

    transform: Kind
    rescale: bool | None
    allow_reflection: bool
    max_iter: int


@dataclass(frozen=True)
class Registration:
    """The map from one slice's coordinates to another's, and how far to trust it."""

    fit: Fit
    convergence: Convergence
    units: str
    """What set the scale: "same", "spacing" or "fitted"."""
    weak: bool
    """Whether unrelated slices could fit as well."""
    ambiguous: bool
    """Whether a quite different pose fits about as well."""
    mirror_fits_better: bool
    """Though it was not allowed."""


def register(first: Tissue, second: Tissue, patterns: Array, allowed: Allowed) -> Registration:
    """Lay the first tissue on the second."""
    moving, fixed = (Picture.of(tissue, patterns) for tissue in (first, second))
    known, guesses = _scales(first, second, fixed.size / moving.size, allowed.rescale)
    upright, mirrored = _finalists(moving, fixed, known, guesses)
    chance = max(_CHANCE[0], _CHANCE[1] / np.sqrt(min(len(first.points), len(second.points))))
    # Much tissue is nearly symmetric, so a slice is only turned over on clear evidence.
    mirror_wins = _best(mirrored) > chance and _best(upright) < _AS_GOOD * _best(mirrored)
    fits = mirrored if mirror_wins and allowed.allow_reflection else upright
    # A free scale always fits a little better, so one that has a reason stands unless it fits clearly worse.
    good = [(units, fit) for units, fit in fits if fit.score >= _best(fits) - (1 - _AS_GOOD) * abs(_best(fits))]
    units, chosen = max(good, key=lambda entry: (entry[0] in known, entry[1].score))
    rivals = [
        fit
        for _, fit in (upright + mirrored if allowed.allow_reflection else upright)
        if _differ(moving, fit.transform.matrix, chosen.transform.matrix)
    ]
    ambiguous = any(fit.score > _RIVAL * chosen.score for fit in rivals)
    linear: Freedom = "affine" if allowed.transform != "rigid" else "rigid" if units in known else "similar"
    fit = _sharpened(moving, fixed, chosen.transform, linear, allowed.max_iter)
    if allowed.transform == "nonrigid":
        fit = _sharpened(moving, fixed, with_knots(fit.transform, moving), "nonrigid", allowed.max_iter)
    return Registration(
        fit,
        Convergence(fit.step < _TOL, fit.n_iter, fit.step, _TOL),
        units if linear != "affine" else "fitted",
        bool(max(chosen.score, fit.score) < chance),
        ambiguous,
        bool(mirror_wins) and not allowed.allow_reflection,
    )


def _scales(moving: Tissue, fixed: Tissue, sizes: float, rescale: bool | None) -> tuple[dict[str, float], list[float]]:
    """Scales that have a reason, which are the same units and the same array of spots; and starts for a free one."""
    if rescale is False:
        if (ratio := _unequal(sizes, 1)) > 2 * _MOST_UNEQUAL:
            raise ValueError(
                f"{subject.get()}One is {ratio:.0f} times as wide as the other. If their units differ, leave out "
                "rescale=False; if not, crop the larger to the region around the smaller."
            )
        return {"same": 1.0}, []
    known, guesses = {"same": 1.0}, list(sizes * _SCALES)
    if moving.pitch and fixed.pitch and abs(np.log(ratio := fixed.pitch / moving.pitch)) > 0.02:
        known["spacing"] = ratio
    # A small piece is far off in size, but its cells may be as dense.
    if _SCALES[-1] < _unequal(by_density := fixed.spacing / moving.spacing, sizes) < _MOST_UNEQUAL:
        guesses.append(by_density)
    known = {name: scale for name, scale in known.items() if _unequal(scale, sizes) < _MOST_UNEQUAL}
    return ({}, guesses + list(known.values())) if rescale else (known, guesses)


def _unequal(first: float, second: float) -> float:
    return max(first / second, second / first)


def _finalists(
    moving: Picture, fixed: Picture, known: dict[str, float], guesses: list[float]
) -> list[list[tuple[str, Fit]]]:
    """For each handedness, the most promising poses at each known scale and at any, refined coarsely."""

    def polish(start: tuple[str, Array]) -> tuple[str, Fit]:
        units, transform = start[0], Transform(start[1])
        freedom: Freedom = "rigid" if units in known else "similar"
        for _ in range(1 if units in known else 2):  # the pixels must follow the scale
            fit = refined(*_at_level(moving, fixed, transform, _LEVELS[0]), transform, freedom, 5 * _TOL, 6)
            transform = fit.transform
        return units, fit

    found = run_all(lambda scale: promising_poses(moving, fixed, scale), [*known.values(), *guesses])
    groups = dict(zip(known, found, strict=False))
    if guesses:
        groups["fitted"] = [pose for poses in found for pose in poses]
    hopeless = _HOPELESS * max(score for poses in found for score, _ in poses)
    starts: list[list[tuple[str, Array]]] = [[], []]
    for units, poses in groups.items():
        kept: list[list[Array]] = [[], []]
        for score, matrix in sorted(poses, key=lambda pose: -pose[0]):
            hand = kept[is_mirrored(matrix)]
            if hand and score < hopeless:
                continue
            if len(hand) < _FINALISTS and all(_differ(moving, matrix, other) for other in hand):
                hand.append(matrix)
                starts[is_mirrored(matrix)].append((units, matrix))
    return [run_all(polish, hand) for hand in starts]


def _sharpened(moving: Picture, fixed: Picture, transform: Transform, freedom: Freedom, max_iter: int) -> Fit:
    """Refine on finer and finer pixels, down to the spacing of the spots."""
    for across in _LEVELS:
        pictures = _at_level(moving, fixed, transform, across)
        fit = refined(*pictures, transform, freedom, _TOL, max_iter)
        transform = fit.transform
        if min(picture.size / picture.pixel for picture in pictures) < 0.9 * across:
            break
    return fit


def _at_level(moving: Picture, fixed: Picture, transform: Transform, across: int) -> tuple[Picture, Picture]:
    """Both pictures with pixels of one true size, no finer than either has detail."""
    scale = scale_of(transform.matrix)
    pixel = max(min(moving.size * scale, fixed.size) / across, moving.grain * scale, fixed.grain)
    return moving.resized(pixel / scale), fixed.resized(pixel)


def _best(fits: list[tuple[str, Fit]]) -> float:
    return max(fit.score for _, fit in fits)


def _differ(moving: Picture, first: Array, second: Array) -> bool:
    places = moving.outline[:: 1 + len(moving.outline) // 100]
    gap = np.linalg.norm(moved(places, first - second), axis=1).mean()
    return bool(gap > _DIFFERENT * moving.size * scale_of(first))
