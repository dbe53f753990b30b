"""Learns a ground metric under which samples of one class are close (GGML), from a discriminant start."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from ..._log import progress
from ..._settings import settings
from ...ot._checks import require_choice, require_count, require_positive
from ...ot._coupling import safe_inverse
from ...ot._many import Clouds
from ...ot._threads import serial_blas
from ...ot._types import Array
from .._batches import canonical_order
from .start import first_projection
from .triplets import TripletLoss

Penalty = Literal["frobenius", "l1", "nuclear"]
_SOLVED = 0.01
_FENCE = 2  # times the range of all but the outer thousandths of the cells


class Learned(NamedTuple):
    """A fitted metric."""

    projection: Array
    """Input dimensions × learned ones."""
    scales: Array
    """The standard deviation of each input dimension."""
    loss: Array
    """At the start, and after each step."""
    penalty: Array


@dataclass(frozen=True)
class MetricLearner:
    """The options are those of `cellferry.tl.learn_ground_metric`."""

    rank: int = 5
    margin: float = 0.5
    penalty: Penalty = "frobenius"
    strength: float = 0.01
    learning_rate: float = 0.15
    max_iter: int = 30
    min_gain: float = 0.5
    max_cells: int | None = 200

    def __post_init__(self) -> None:
        require_count(self.rank, "rank")
        require_choice(self.penalty, get_args(Penalty), "penalty")
        require_count(self.max_iter, "max_iter", 0)
        require_positive(self.margin, "margin")
        if not 0 < self.learning_rate <= 100:
            raise ValueError(f"learning_rate must be above 0 and at most 100, not {self.learning_rate}.")
        if not (self.strength >= 0 and np.isfinite(self.strength + self.margin)):
            raise ValueError("strength and margin must be finite, and strength not negative.")
        if not 0 <= self.min_gain < 1:
            raise ValueError(f"min_gain must be at least 0 and below 1, not {self.min_gain}.")
        if self.max_cells is not None:
            require_count(self.max_cells, "max_cells")

    def fit(self, clouds: Clouds, labels: Array) -> Learned:
        """Learn from samples and their classes."""
        depth = clouds.points.shape[1]
        needed = 8.0 * depth**2 * (2 * len(np.unique(labels)) + 6)
        settings.require_memory(needed, f"A metric on {depth} dimensions", "Leave use_rep out to use PCs")
        with serial_blas():
            clouds, scales = standardized(_fenced(clouds))
            if not scales.any():
                raise ValueError("All cells have the same coordinates, so there is no metric to learn.")
            order = canonical_order(clouds.means)
            clouds, labels = in_canonical_order(clouds.take(order)), np.unique(labels, return_inverse=True)[1][order]
            loss = TripletLoss(clouds.thinned(self.max_cells), labels, self.margin)
            projection, curve = self._descend(loss, first_projection(clouds, labels, self.rank))
        # Turning the learned space changes no distance. These axes are the metric's own, strongest first.
        axes, lengths, _ = np.linalg.svd(projection, full_matrices=False)
        axes *= lengths * np.sign(axes[np.abs(axes).argmax(0), np.arange(len(lengths))])
        return Learned(axes * safe_inverse(scales)[:, None], scales, *np.transpose(curve))

    def _descend(self, loss: TripletLoss, start: Array) -> tuple[Array, list[tuple[float, float]]]:
        """Proximal gradient steps of a fixed size, stopped early.

        A difference that the start missed pays step after step. Fitting the samples' noise pays less each time.
        """
        distances = loss.distances(start)
        unit = distances.mean() or 1.0
        best = start / unit
        value, gradient = loss.evaluate(best, distances / unit)
        step, price = self.learning_rate * np.vdot(best, best), self.strength / self._norm(best)
        curve = [(value, self.strength)]
        for _ in progress(range(self.max_iter), "Learning the ground metric"):
            if self.min_gain and self.penalty == "frobenius" and curve[-1][0] < _SOLVED * self.margin:
                break  # the penalty alone would only shrink the whole
            trial = self._shrunk(best - step * gradient, step * price)
            value, slope = loss.evaluate(trial, loss.distances(trial))
            if trial.any() and value + price * self._norm(trial) < sum(curve[-1]):
                best, gradient = trial, slope
                curve.append((value, price * self._norm(trial)))
            else:
                step /= 2
                curve.append(curve[-1])
            gains = -np.diff(np.sum(curve, axis=1))
            if gains[-1] < self.min_gain * gains.max():
                break
        return best, curve

    def _norm(self, projection: Array) -> float:
        if self.penalty == "l1":
            return float(np.abs(projection).sum())
        return float(np.linalg.norm(projection, "nuc" if self.penalty == "nuclear" else "fro"))

    def _shrunk(self, projection: Array, by: float) -> Array:
        """The penalty's proximal map, which sets entries (L1) or whole axes (nuclear) to exactly zero."""
        if self.penalty == "l1":
            return np.sign(projection) * np.maximum(np.abs(projection) - by, 0)
        if self.penalty == "frobenius":
            return projection * max(1 - by / self._norm(projection), 0)
        left, lengths, right = np.linalg.svd(projection, full_matrices=False)
        return left * np.maximum(lengths - by, 0) @ right


def _fenced(clouds: Clouds) -> Clouds:
    """With wild values pulled in, or one cell could set a dimension's scale and the start."""
    points, skipped = clouds.points, 1 + len(clouds.points) // 1000
    low, high = np.partition(points, [skipped, -1 - skipped], axis=0)[[skipped, -1 - skipped]]
    reach = np.where(high > low, _FENCE * (high - low), np.inf)
    return clouds.at(np.clip(points, low - reach, high + reach))


def standardized(clouds: Clouds) -> tuple[Clouds, Array]:
    """Each dimension at mean 0 and standard deviation 1; and the deviations, which are 0 for a constant one."""
    points = clouds.points - clouds.points[0]
    points -= points.mean(0)
    scales = points.std(0)
    return clouds.at(points * safe_inverse(scales)), scales


def in_canonical_order(clouds: Clouds) -> Clouds:
    """Each cloud's cells sorted along one direction, so that thinning takes a stratified sample in any row order."""
    return Clouds.of([clouds[k][canonical_order(clouds[k])] for k in range(len(clouds))])
