"""Neural maps. The networks use only operators that numpy and torch share, so a trained one predicts without torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np

from ...ot._checks import require_count, require_positive
from ...ot._devices import require_device
from ...ot._types import Array, Device
from .base import FittedMap, Sample, TransportMap, spread
from .gaussian import Affine, gaussian_map, root

_VALIDATION_FOLDS = 5


def _squareplus(values: Any) -> tuple[Any, Any]:
    """A smooth, convex and rising ReLU, and its slope."""
    root = (values * values + 0.1) ** 0.5
    height = (values + root) / 2
    return height, height / root


def plain_start(d: int, hidden: Sequence[int], rng: np.random.Generator) -> list[Array]:
    """The weights of a plain network that is the identity."""
    weights = [np.eye(d)]
    for before, after in pairwise([d, *hidden]):
        weights += [rng.normal(0, before**-0.5, (before, after)), rng.normal(0, 0.5, after)]
    return [*weights, np.zeros((hidden[-1], d)), np.zeros(d)]


def plain(weights: Sequence[Any], x: Any) -> Any:
    """A linear map plus a multilayer perceptron."""
    values = x
    for matrix, bias in zip(weights[1:-2:2], weights[2:-2:2], strict=True):
        values = _squareplus(values @ matrix + bias)[0]
    return x @ weights[0] + values @ weights[-2] + weights[-1]


def convex_start(d: int, hidden: Sequence[int], rng: np.random.Generator) -> list[Array]:
    """The weights of an input-convex network that is close to |x|² / 2, whose gradient is the identity."""
    weights = [np.eye(d), np.zeros(d)]
    for width, following in pairwise([*hidden, 1]):
        onward = rng.uniform(0, 1 / width, (width, following))
        weights += [rng.normal(0, d**-0.5, (d, width)), rng.normal(0, 0.5, width), onward]
    return weights


def _convex_layers(weights: Sequence[Any], x: Any) -> tuple[Any, list[Any]]:
    """The last layer's output, and each layer's slopes. Weights between layers count by size, which keeps it convex."""
    carried, slopes = 0, []
    for entry, bias, onward in zip(weights[2::3], weights[3::3], weights[4::3], strict=True):
        height, slope = _squareplus(x @ entry + bias + carried)
        carried = height @ abs(onward)
        slopes.append(slope)
    return carried, slopes


def potential(weights: Sequence[Any], x: Any) -> Any:
    """A convex function of each row: a quadratic plus an input-convex network."""
    return ((x @ weights[0]) ** 2).sum(1) / 2 + x @ weights[1] + _convex_layers(weights, x)[0][:, 0]


def potential_gradient(weights: Sequence[Any], x: Any) -> Any:
    """The gradient of `potential` at each row, which is an optimal map."""
    total, back = x @ weights[0] @ weights[0].T + weights[1], None
    layers = zip(weights[2::3], weights[4::3], _convex_layers(weights, x)[1], strict=True)
    for entry, onward, slope in reversed(list(layers)):
        back = slope * (abs(onward).T if back is None else back @ abs(onward).T)
        total = total + back @ entry.T
    return total


@dataclass(frozen=True)
class Network(FittedMap):
    """A trained network, between two affine changes of coordinates."""

    convex: bool
    enter: Affine
    weights: tuple[Array, ...]
    leave: Affine
    errors: Array
    """The squared MMD on the validation cells at each check. The weights are those of the lowest."""

    def move(self, points: Array, device: Device) -> Array:
        return self.leave.move((potential_gradient if self.convex else plain)(self.weights, self.enter.move(points)))


@dataclass(frozen=True)
class NeuralMap(TransportMap):
    """The options of both networks. Training starts at the Gaussian map, and holds out a fifth of the cells."""

    hidden: Sequence[int] = (64, 64)
    """The widths of the layers."""
    learning_rate: float = 2e-3
    batch_size: int = 256
    max_iter: int = 2000
    patience: int = 400
    """Stop after this many steps without a gain on the held-out cells."""

    def __post_init__(self) -> None:
        if not np.iterable(self.hidden) or not len(self.hidden):
            raise ValueError(f"hidden must list the widths of one or more layers, not {self.hidden!r}.")
        for width in self.hidden:
            require_count(width, "Each width in hidden")
        require_positive(self.learning_rate, "learning_rate")
        require_count(self.batch_size, "batch_size", 2)
        require_count(self.max_iter, "max_iter")
        require_count(self.patience, "patience")
        if find_spec("torch") is None:
            raise ImportError('Training a neural map needs torch: pip install "cellferry[neural]".')

    def estimate(self, samples: Sequence[Sample], rng: np.random.Generator, device: Device) -> Network:
        from .training import train

        require_device(device)
        training, validation = zip(*(sample.split(0, _VALIDATION_FOLDS) for sample in samples), strict=True)
        pooled = Sample.pooled(training)
        gaussian = gaussian_map(pooled)
        # With half of the stretch applied to each side, the Gaussian map is the identity. Inner products between
        # the sides keep their order, and so optimal maps stay optimal.
        inverse = np.linalg.inv(half := root(gaussian.stretch))
        unit, origin = np.sqrt(spread(pooled.x @ half, pooled.a) / (2 * len(half))), np.zeros(len(half))
        enter, back = Affine(gaussian.source, origin, half / unit), Affine(gaussian.target, origin, inverse / unit)
        *framed, held = (
            Sample(enter.move(s.x), back.move(s.y), s.a, s.b) for s in (*training, Sample.pooled(validation))
        )
        weights, errors = train(self, framed, held, rng, device)
        leave = Affine(origin, gaussian.target, half * unit)
        return Network(isinstance(self, ConvexMap), enter, tuple(weights), leave, errors)


@dataclass(frozen=True)
class ConvexMap(NeuralMap):
    """The gradient of an input-convex network, trained on the dual problem as in CellOT. Needs the `neural` extra."""

    n_inner: int = 2
    """Steps of the network that inverts the map, for each step of the map."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self.n_inner, "n_inner")


@dataclass(frozen=True)
class MongeGapMap(NeuralMap):
    """A plain network that matches the treated cells, and pays for any detour. Needs the `neural` extra."""

    gap_weight: float = 1.0
    """The weight of the Monge gap against the energy distance."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.gap_weight >= 0:
            raise ValueError(f"gap_weight must not be negative, but is {self.gap_weight}.")
