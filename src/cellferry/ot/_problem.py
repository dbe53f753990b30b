"""A linear transport problem, and what its constraints mean for the dual."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ._costs import Cost
from ._kernel import RowRule
from ._types import Array, Device


@dataclass(frozen=True)
class Problem:
    """min ⟨C, P⟩ + epsilon KL(P | a bᵀ) + rho[0] KL(P 1 | a) + rho[1] KL(Pᵀ 1 | b), in the cost's units.

    An infinite rho is a constraint. With `mass`, the marginals are only bounded by a and b, and P sums to it.
    The totals of a and b multiply to 1, and the plan is scaled by `total` afterwards.
    Potentials are in units of epsilon: P = a bᵀ exp(f + g - C / epsilon).
    """

    cost: Cost
    a: Array
    b: Array
    epsilon: float
    scale: float
    """The typical size of the cost."""
    rho: tuple[float, float] = (np.inf, np.inf)
    mass: float | None = None
    total: float = 1.0
    device: Device = "cpu"
    newton_after: int = 0
    """Iterations before Newton's step may be built. A rough solve of a mild problem ends sooner without it."""

    @cached_property
    def log_weights(self) -> tuple[Array, Array]:
        """A zero weight counts as a vanishing one, which keeps its potential finite."""
        return np.log(np.maximum(self.a, 1e-300)), np.log(np.maximum(self.b, 1e-300))

    @property
    def is_balanced(self) -> bool:
        """Whether both marginals are constraints."""
        return self.mass is None and min(self.rho) == np.inf

    @property
    def damping(self) -> tuple[float, float]:
        """How far each side's potential goes toward meeting its marginal."""
        return 1 / (1 + self.epsilon / self.rho[0]), 1 / (1 + self.epsilon / self.rho[1])

    @property
    def row_rule(self) -> RowRule:
        """The best f for a given g."""
        return RowRule(self.log_weights[0], self.damping[0], np.inf if self.mass is None else 0.0)

    def best_g(self, log_sums: Array) -> Array:
        """The best g for a given f, from log(Kᵀ (a exp f))."""
        ceiling = np.inf if self.mass is None else self._price(log_sums, self.mass)
        best = RowRule(self.log_weights[1], self.damping[1], ceiling).potential(log_sums)
        return best if self.mass is None else np.where(log_sums > -np.inf, best, ceiling)

    def responses(self, f: Array, g: Array) -> tuple[Array, Array]:
        """How fully each potential answers a change in the other side's: not at all once at its ceiling."""
        if self.mass is None:
            return np.full(len(f), self.damping[0]), np.full(len(g), self.damping[1])
        return 1.0 * (f < 0), 1.0 * (g < g.max() - 0.01)

    def dual(self, f: Array, g: Array, plan_mass: float) -> float:
        """The dual objective over epsilon, up to a constant."""
        value = -plan_mass if self.mass is None else -plan_mass - (self.b.sum() - self.mass) * g.max()
        for weights, potential, rho in zip((self.a, self.b), (f, g), self.rho, strict=True):
            if rho < np.inf:
                potential = -rho / self.epsilon * np.expm1(np.minimum(-self.epsilon / rho * potential, 300))
            value += np.einsum("i,i", weights, potential)
        return float(value)

    def _price(self, log_sums: Array, mass: float) -> float:
        """The ceiling on g at which the columns, none above its weight, take `mass` in all."""
        order = np.argsort(-log_sums)[: np.count_nonzero(log_sums > -np.inf)]
        ranked, weights = log_sums[order], self.b[order]
        # If the first k columns are full, the rest share what is left. Each k gives a lower bound.
        left = mass - (np.cumsum(weights) - weights)
        rest = np.logaddexp.accumulate((self.log_weights[1][order] + ranked)[::-1])[::-1]
        return float(np.max(np.log(left[left > 0]) - rest[left > 0], initial=-1e300))
