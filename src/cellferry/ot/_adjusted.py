"""Plans solved again after a small change, from their own potentials and on their own tiles."""

from dataclasses import replace

import numpy as np

from ._costs import Cost, FactoredCost
from ._coupling import Coupling, SparseCoupling, safe_inverse
from ._entropic import EntropicCoupling
from ._reordered import Reordered, inverse
from ._solve import TOL, solve_entropic
from ._tiled_cost import TiledCost
from ._types import Array

_FLOOR_ROUNDS = 20
# The other side gives way to a starved cluster only in part, so a lift aims above the floor.
_HEADROOM = 1.5


def reweighted(coupling: Coupling, rows: Array, columns: Array) -> Coupling:
    """The plan, up to a factor, had each point counted this many times. One that is not entropic is only scaled."""
    if isinstance(coupling, Reordered):
        solved = reweighted(coupling.plan, rows[inverse(coupling.rows)], columns[inverse(coupling.columns)])
        return Reordered(solved, coupling.rows, coupling.columns)
    if not isinstance(coupling, EntropicCoupling):
        return SparseCoupling(coupling.to_sparse().multiply(rows[:, None]).multiply(columns))
    problem = coupling.problem
    a, b = (old * new * (old.sum() / (old @ new)) for old, new in ((problem.a, rows), (problem.b, columns)))
    return solve_entropic(replace(problem, a=a, b=b), TOL, None, coupling.potentials[1])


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
