"""Chooses among maps, or blends them, by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ..._workers import solve_each
from ...ot._checks import require_count
from ...ot._types import Array, Device
from .base import FittedMap, Sample, TransportMap
from .discrepancy import misfits
from .entropic import EntropicMap, FactoredMap
from .gaussian import GaussianMap

_TRAINING_CELLS, _SCORED_CELLS = 3000, 500


@dataclass(frozen=True)
class Blend(FittedMap):
    """The mean of several maps."""

    maps: tuple[FittedMap, ...]
    candidates: Array
    """The sets of maps that were tried, by name."""
    errors: Array
    """Their squared MMD on held-out cells, as folds × candidates."""
    chosen: int

    def move(self, points: Array, device: Device) -> Array:
        return np.mean([part.move(points, device) for part in self.maps], axis=0)


@dataclass(frozen=True)
class BlendedMap(TransportMap):
    """The map, or the mean of several, that best predicts held-out patients; with one patient, held-out cells.

    The first of `maps` stands unless another choice does better in every fold.
    """

    maps: Sequence[TransportMap] = (FactoredMap(), EntropicMap(), GaussianMap())
    n_folds: int = 3

    def estimate(self, samples: Sequence[Sample], rng: np.random.Generator, device: Device) -> Blend:
        require_count(self.n_folds, "n_folds", 2)
        if not self.maps or not all(isinstance(part, TransportMap) for part in self.maps):
            raise TypeError(f"maps must list one or more maps, such as GaussianMap(), not {self.maps!r}.")
        places = range(len(self.maps))
        sets = [list(chosen) for size in places for chosen in combinations(places, size + 1)]
        seed = int(rng.integers(2**31))
        folds = [_Fold(self.maps, sets, *split, seed, device) for split in self._splits(samples)]
        errors = np.array(solve_each(_errors, folds, "Cross-validation"))
        # Patients differ more than good maps do, so a gain counts only if every fold shows it.
        best = np.where((errors <= errors[:, :1]).all(0), errors.mean(0), np.inf).argmin()
        return Blend(
            tuple(self.maps[place].fit(samples, rng=seed, device=device) for place in sets[best]),
            np.array([" + ".join(type(self.maps[place]).__name__ for place in chosen) for chosen in sets], object),
            errors,
            int(best),
        )

    def _splits(self, samples: Sequence[Sample]) -> list[tuple[list[Sample], list[Sample]]]:
        samples = [sample.thinned(max(_TRAINING_CELLS // len(samples), _SCORED_CELLS)) for sample in samples]
        if len(samples) == 1:
            parts = (samples[0].split(fold, self.n_folds) for fold in range(self.n_folds))
            return [([training], [held]) for training, held in parts]
        count = min(self.n_folds, len(samples))
        return [
            ([s for i, s in enumerate(samples) if i % count != fold], samples[fold::count]) for fold in range(count)
        ]


@dataclass(frozen=True)
class _Fold:
    maps: Sequence[TransportMap]
    sets: list[list[int]]
    training: list[Sample]
    held: list[Sample]
    seed: int
    device: Device


def _errors(fold: _Fold) -> Array:
    fitted = [part.fit(fold.training, rng=fold.seed, device=fold.device) for part in fold.maps]
    held, errors = [sample.thinned(_SCORED_CELLS) for sample in fold.held], []
    for sample in held:
        moved = np.stack([part.transport(sample.x, fold.device) for part in fitted])
        errors.append(misfits([moved[chosen].mean(0) for chosen in fold.sets], sample))
    return np.average(errors, axis=0, weights=[sample.size for sample in held])
