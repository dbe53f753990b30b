"""Trains the neural maps. Every random draw is numpy's, so torch's seed and settings are left alone."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from ..._log import progress, warn
from ...ot import ConvergenceWarning
from ...ot._types import Array, Device
from .base import Sample
from .discrepancy import misfits
from .networks import (
    ConvexMap,
    MongeGapMap,
    NeuralMap,
    convex_start,
    plain,
    plain_start,
    potential,
    potential_gradient,
)

_CHECK_EVERY, _LAST_CHECKS, _VALIDATION_CELLS = 50, 3, 2000
_MOMENTUM, _MEMORY, _AVERAGING = 0.5, 0.9, 0.01
type Draw = Callable[[], tuple[torch.Tensor, torch.Tensor]]


class _Weights:
    """A network's weights in one vector, with Adam. torch's optimisers take longer than so small a network's step."""

    def __init__(self, start: list[Array], learning_rate: float, device: Device) -> None:
        self._shapes, self._sizes = [part.shape for part in start], [part.size for part in start]
        flat = np.concatenate([part.ravel() for part in start])
        self._flat = torch.tensor(flat, dtype=torch.float32, device=device)
        self._mean, self._square = torch.zeros_like(self._flat), torch.zeros_like(self._flat)
        self._average, self._rate, self._steps = self._flat.clone(), learning_rate, 0
        self.fixed = self._parts(self._flat)
        """Views that follow the updates, and take no gradient."""
        self.free = [part.detach().requires_grad_() for part in self.fixed]

    def descend(self, loss: torch.Tensor) -> None:
        """One step on a loss that was computed from `free`."""
        slope = torch.cat([part.reshape(-1) for part in torch.autograd.grad(loss, self.free)])
        self._steps += 1
        self._mean.lerp_(slope, 1 - _MOMENTUM)
        self._square.lerp_(slope * slope, 1 - _MEMORY)
        rate = self._rate * (1 - _MEMORY**self._steps) ** 0.5 / (1 - _MOMENTUM**self._steps)
        self._flat.addcdiv_(self._mean, self._square.sqrt() + 1e-8, value=-rate)
        self._average.lerp_(self._flat, _AVERAGING)

    def averaged(self) -> list[Array]:
        """A running mean over the last steps, which is steadier than any of them."""
        return [part.cpu().numpy().copy() for part in self._parts(self._average)]

    def _parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [part.view(shape) for part, shape in zip(flat.split(self._sizes), self._shapes, strict=True)]


def train(
    options: NeuralMap, training: Sequence[Sample], validation: Sample, rng: np.random.Generator, device: Device
) -> tuple[list[Array], Array]:
    """The weights that did best on the validation cells, and the error at each check."""
    d, validation = validation.x.shape[1], validation.thinned(_VALIDATION_CELLS)
    with torch.inference_mode(False), torch.enable_grad():
        if isinstance(options, ConvexMap):
            draw = _batches([Sample.pooled(training)], options.batch_size, rng, device)
            apply, steps = potential_gradient, _dual_steps(options, draw, d, rng, device)
        else:
            assert isinstance(options, MongeGapMap)
            draw = _batches(training, options.batch_size, rng, device)
            apply, steps = plain, _gap_steps(options, draw, d, rng, device)
        errors: list[float] = []
        for step, weights in zip(progress(range(options.max_iter + 1), "Training"), steps, strict=False):
            if step % _CHECK_EVERY and step < options.max_iter:
                continue
            current = weights.averaged()
            if not np.isfinite(moved := apply(current, validation.x)).all():
                raise ValueError(f"Training diverged by step {step}. Lower learning_rate.")
            errors.append(misfits([moved], validation)[0])
            if errors[-1] == min(errors):
                best, best_step = current, step
            elif step - best_step >= options.patience:
                break
    # The last steps brought a tenth of the whole gain.
    if (
        best_step == options.max_iter
        and errors[-min(len(errors), _LAST_CHECKS)] - errors[-1] > 0.1 * (errors[0] - errors[-1]) > 0
    ):
        warn(f"The network was still improving after {step} steps. Raise max_iter.", ConvergenceWarning)
    return best, np.array(errors)


def _batches(samples: Sequence[Sample], size: int, rng: np.random.Generator, device: Device) -> Draw:
    """Draws control and treated cells of one patient, by their weights."""
    sides = [
        [(torch.tensor(p, dtype=torch.float32, device=device), np.cumsum(w)[:-1]) for p, w in ((s.x, s.a), (s.y, s.b))]
        for s in samples
    ]
    shares = np.array([sample.size for sample in samples])

    def draw() -> tuple[torch.Tensor, torch.Tensor]:
        chosen = sides[rng.choice(len(sides), p=shares / shares.sum())]
        x, y = (points[np.searchsorted(bounds, rng.random(size))] for points, bounds in chosen)
        return x, y

    return draw


def _dual_steps(options: ConvexMap, draw: Draw, d: int, rng: np.random.Generator, device: Device) -> Iterator[_Weights]:
    """min over f of E f(x) + E f*(y), where f*(y) = max over g of ⟨g(y), y⟩ - f(g(y))."""
    f = _Weights(convex_start(d, options.hidden, rng), options.learning_rate, device)
    g = _Weights(plain_start(d, options.hidden, rng), options.learning_rate, device)
    while True:
        yield f
        for _ in range(options.n_inner):
            y = draw()[1]
            origins = plain(g.free, y)
            slope = potential_gradient(f.fixed, origins.detach()) - y
            g.descend((slope * origins).sum() / len(y))
        x, y = draw()
        values = potential(f.free, torch.cat([x, plain(g.fixed, y)]))
        f.descend(values[: len(x)].mean() - values[len(x) :].mean())


def _gap_steps(
    options: MongeGapMap, draw: Draw, d: int, rng: np.random.Generator, device: Device
) -> Iterator[_Weights]:
    """The energy distance to the treated cells, plus what the best pairing of the same cells would save."""
    network = _Weights(plain_start(d, options.hidden, rng), options.learning_rate, device)
    while True:
        yield network
        x, y = draw()
        moved = plain(network.free, x)
        energy = 2 * torch.cdist(moved, y).mean() - torch.cdist(moved, moved).sum() / (len(x) * (len(x) - 1))
        partners = linear_sum_assignment((torch.cdist(moved.detach(), x) ** 2).cpu().numpy())[1]
        gap = 2 * (moved * (x[partners] - x)).sum() / len(x)
        network.descend(energy / d**0.5 + options.gap_weight * gap / d)
