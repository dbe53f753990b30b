"""Plans solved again after a small change, from their own potentials and on their own tiles."""

from dataclasses import replace

import numpy as np

from ._costs import Cost, FactoredCost
from ._coupling import safe_inverse
from ._entropic import EntropicCoupling
from ._solve import solve_entropic
from ._tiled_cost import TiledCost
from ._types import Array

_FLOOR_ROUNDS = 20
# The other side gives way to a starved cluster only in part, so a lift aims above the floor.
_HEADROOM = 1.5


def floored(plan: EntropicCoupling, floors: tuple[float, float], tol: float, max_iter: int | None) -> EntropicCoupling:
    """Make starved points cheaper, to all partners alike, until each has its side's floor: a share of its due mass."""
    for _ in range(_FLOOR_ROUNDS):
        problem = plan.problem
        rebates = [
            _lack(masses / masses.sum() * safe_inverse(weights / weights.sum()), floor) * (rho + problem.epsilon)
            if rho < np.inf
            else np.zeros(len(masses))
            for masses, weights, floor, rho in zip(
                plan.marginals, (problem.a, problem.b), floors, problem.rho, strict=True
            )
        ]
        if not any(side.any() for side in rebates):
            break
        g = plan.potentials[1] - problem.damping[1] * rebates[1]
        plan = solve_entropic(replace(problem, cost=_rebated(problem.cost, *rebates)), tol, max_iter, g)
    return plan


def _lack(shares: Array, floor: float) -> Array:
    """The log of each point's lift, or zeros once none is starved. A point with no partner is past help."""
    if not ((shares > 0) & (shares < floor)).any():
        return np.zeros(len(shares))
    return np.log(np.maximum(_HEADROOM * floor * safe_inverse(shares), 1))


def _rebated(cost: Cost, rows: Array, columns: Array) -> Cost:
    if isinstance(cost, TiledCost):
        return TiledCost(_rebated(cost.whole, rows, columns), cost.tiles)
    assert isinstance(cost, FactoredCost)
    offsets = cost.rows - rows, cost.columns - columns
    return FactoredCost(cost.left, cost.right, *offsets, unit=cost.unit, root=cost.root).banning(*cost.bans)
