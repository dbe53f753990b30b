"""Finds where one slice lies on another, and decides on its units and its handedness."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ..._log import subject
from ...ot._coupling import Convergence
from ...ot._threads import run_all
from ...ot._types import Array
from .levels import Levels
from .picture import Picture
from .refine import Fit, Freedom, refined, standard_error, with_knots
from .search import promising_poses
from .tissue import Tissue
from .transform import Transform, affine, is_mirrored, moved, scale_of

Kind = Literal["rigid", "affine", "nonrigid"]
_SCALES = 1.25 ** np.arange(-3, 4)  # around the ratio of the slices' sizes
_MOST_UNEQUAL = 6  # in size, at a scale that is worth trying
_LIKE_SIZE = 1.15  # beyond it, one pitch could be the row and column numbers of two different arrays
_FINALISTS, _HOPELESS = 4, 0.4  # how many to refine, and below what share of the best score only one
_LEVELS: tuple[int, ...] = 20, 40, 100  # pixels across the smaller slice; poses are compared at the first
_SEARCHED = 0.55  # times as many pixels serve to find them
_AS_GOOD, _RIVAL = 0.85, 0.9  # shares of the best score
_DIFFERENT = 0.25  # poses put the tissue this share of its size apart
_EXPLAINED, _SLIDE, _SLIDES = 0.3, 0.05, 5  # a share of the levels' difference, one of the size, and a count
_SAME_MISFIT = 1.15
_TOL = 0.01  # pixels
_CLEAR, _FADED = 0.8, 0.75  # a correlation, and a share of that on the coarsest pixels
# Unrelated slices can score up to the first or, with few spots, the second over the root of their number.
_CHANCE = 0.5, 6
_FAINT = 0.3  # from here to the first, a score counts if it is twice that of the other handedness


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
    """Whether a quite different pose fits about as well, as on a symmetric tissue or a plain gradient."""
    mirror_fits_better: bool
    """Though it was not allowed."""


def register(first: Tissue, second: Tissue, patterns: Array, allowed: Allowed) -> Registration:
    """Lay the first tissue on the second."""
    moving, fixed = (Picture.of(tissue, patterns) for tissue in (first, second))
    known, guesses = _scales(first, second, fixed.size / moving.size, allowed.rescale)
    n_spots = min(len(first.points), len(second.points))
    levels, hands = _LEVELS, _finalists(moving, fixed, known, guesses, _LEVELS[0])
    # Tissue made only of small structures, such as glands, is blank on coarse pixels. Finer ones need a known scale.
    near = {name: scale for name, scale in known.items() if _unequal(scale * moving.size, fixed.size) < 2}
    detail = min(picture.size / picture.grain for picture in (moving, fixed))
    if max(map(_best, hands)) < _CHANCE[0] and near and detail > 1.5 * _LEVELS[0]:
        finer = _finalists(moving, fixed, near, [], _LEVELS[1])
        if max(map(_best, finer)) > _chance(finer, n_spots):
            levels, hands = _LEVELS[1:], finer
    (upright, mirrored), chance = hands, _chance(hands, n_spots)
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
    fit = _sharpened(moving, fixed, chosen.transform, linear, levels, allowed.max_iter)
    if slid := _along_gradients((first, second), patterns, (moving, fixed), fit, levels[0]):
        fit, ambiguous = slid, True
    if allowed.transform == "nonrigid":
        bent = _sharpened(moving, fixed, with_knots(fit.transform, moving), "nonrigid", levels, allowed.max_iter)
        fit = replace(bent, error=fit.error)
    return Registration(
        fit,
        Convergence(fit.step < _TOL, fit.n_iter, fit.step, _TOL),
        units if linear != "affine" else "fitted",
        bool(max(chosen.score, fit.score) < chance),
        ambiguous,
        bool(mirror_wins) and not allowed.allow_reflection,
    )


def _along_gradients(
    tissues: tuple[Tissue, Tissue], patterns: Array, pictures: tuple[Picture, Picture], start: Fit, across: int
) -> Fit | None:
    """On a plain gradient patterns fit at any shift, and the search takes the largest overlap. None if it is not one.

    Otherwise the pose at which the slices' levels agree or, if they differ mostly by a batch effect, `start`.
    """
    fit, size = start, pictures[1].size
    found = before = Levels.of(*tissues, patterns, fit.transform)
    # Faint patterns fit about as badly anywhere, so there the levels must speak for themselves.
    if np.linalg.norm(before.shift) < _SLIDE * size or (start.correlation < _CLEAR and before.explained < _CLEAR):
        return None
    for _ in range(_SLIDES):
        shifted = Transform(affine(np.eye(2), target=found.shift) @ fit.transform.matrix)
        fit = refined(*_at_level(*pictures, shifted, across), shifted, "rigid", _TOL, 3)
        found = Levels.of(*tissues, patterns, fit.transform)
        if found.misfit > _SAME_MISFIT * before.misfit:
            return None
    if np.linalg.norm(found.shift) > np.linalg.norm(before.shift) / 2:  # the patterns drew it back
        return None
    return replace(start, transform=fit.transform) if before.explained > _EXPLAINED else start


def _chance(hands: list[list[tuple[str, Fit]]], n_spots: int) -> float:
    """The score that unrelated slices could reach."""
    return max(np.clip(2 * min(map(_best, hands)), _FAINT, _CHANCE[0]), _CHANCE[1] / np.sqrt(n_spots))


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
    if moving.pitch and fixed.pitch:
        if abs(np.log(ratio := fixed.pitch / moving.pitch)) > 0.02:
            known["spacing"] = ratio
        elif not rescale and _unequal(sizes, 1) < _LIKE_SIZE:
            return known, []  # two of one array, in one unit
    # A small piece is far off in size, but its cells may be as dense.
    if _SCALES[-1] < _unequal(by_density := fixed.spacing / moving.spacing, sizes) < _MOST_UNEQUAL:
        guesses.append(by_density)
    known = {name: scale for name, scale in known.items() if _unequal(scale, sizes) < _MOST_UNEQUAL}
    return ({}, guesses + list(known.values())) if rescale else (known, guesses)


def _unequal(first: float, second: float) -> float:
    return max(first / second, second / first)


def _finalists(
    moving: Picture, fixed: Picture, known: dict[str, float], guesses: list[float], across: int
) -> list[list[tuple[str, Fit]]]:
    """For each handedness, the most promising poses at each known scale and at any, refined coarsely."""

    def polish(start: tuple[str, Array]) -> tuple[str, Fit]:
        units, transform = start[0], Transform(start[1])
        freedom: Freedom = "rigid" if units in known else "similar"
        for _ in range(1 if units in known else 2):  # the pixels must follow the scale
            fit = refined(*_at_level(moving, fixed, transform, across), transform, freedom, 5 * _TOL, 6)
            transform = fit.transform
        return units, fit

    found = run_all(
        lambda scale: promising_poses(moving, fixed, scale, _SEARCHED * across), [*known.values(), *guesses]
    )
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


def _sharpened(
    moving: Picture, fixed: Picture, transform: Transform, freedom: Freedom, levels: tuple[int, ...], max_iter: int
) -> Fit:
    """Refine on finer and finer pixels, down to the spacing of the spots, or until noise fills them."""
    fits: list[Fit] = []
    error = 1.0
    for across in levels:
        pictures = _at_level(moving, fixed, transform, across)
        fit = refined(*pictures, transform, freedom, _TOL, max_iter)
        if fits and fit.correlation < _FADED * fits[0].correlation:
            break
        # On noisy pixels a fit ends on a chance peak, whose sharpness would pass for precision.
        if freedom != "nonrigid" and (not fits or fit.correlation > _CLEAR):
            error = min(error, standard_error(*pictures, fit.transform, freedom))
        fits.append(fit)
        transform = fit.transform
        if min(picture.size / picture.pixel for picture in pictures) < 0.9 * across:
            break
    return replace(fits[-1], error=error)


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
