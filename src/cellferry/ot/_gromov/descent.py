"""The outer loop: fix one plan, solve the linear problem around it for the other, and swap."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ..._log import progress
from .._coupling import Convergence, Coupling, SparseCoupling
from .._entropic import EntropicCoupling
from .._exact import network_simplex
from .._low_rank import low_rank, sharpness
from .._low_rank_coupling import LowRankCoupling
from .._problem import Problem
from .._proximal import proximal
from .._sinkhorn import sinkhorn
from .._solve import SIMPLEX_PIVOTS, SINKHORN_ITERATIONS, require_partners
from .._types import Array
from .problem import GromovLoss, GromovProblem, Summary
from .squared import solve_squared

Solver = Literal["sinkhorn", "mm", "ibpp"]
_ROUGHEST = 0.03
_LOW_RANK_STEPS = 20
_SQUARED_STEPS = 20_000
_PATIENCE = 20
_LIGHTEST = 1e-6


@dataclass(frozen=True)
class Method:
    """How the linear problems are solved, and when the loop stops."""

    tol: float
    max_iter: int
    max_inner_iter: int | None = None
    solver: Solver = "sinkhorn"
    rank: int | None = None

    def is_exact(self, problem: GromovProblem) -> bool:
        """Whether the linear problems go to the network simplex."""
        return not problem.base.epsilon and self.solver == "sinkhorn" and self.rank is None


class Iterate(NamedTuple):
    """A plan, and what the loop knows of it."""

    plan: Coupling | None
    """None for a start, which only lends its geometry."""
    summary: Summary
    g: Array | None = None
    """For a start, a guess at the targets' potential."""


class Descent(NamedTuple):
    """Where the loop ended."""

    plan: Coupling
    summary: Summary
    history: tuple[GromovLoss, ...]
    bound: GromovLoss
    """The loss of the last two plans together."""
    convergence: Convergence

    @property
    def iterate(self) -> Iterate:
        """As the start of another loop."""
        return Iterate(self.plan, self.summary)


def descend(problem: GromovProblem, start: Iterate, method: Method) -> Descent:
    """Alternate until a step moves at most `tol` of the mass, with its linear problem solved to `tol` too."""
    (plan, fixed, g), balanced = start, problem.base.is_balanced
    exact, before, change, share = method.is_exact(problem), None, float(plan is None), 1.0
    history, trace = [], []
    for _ in progress(range(method.max_iter), "Gromov-Wasserstein"):
        # Early linear problems are soon replaced, so they need only rough solutions.
        tol = float(np.clip(0.1 * change, method.tol / 2, max(_ROUGHEST, method.tol / 2)))
        new, summary = step(problem, Iterate(plan, fixed, g), method, tol)
        if exact and isinstance(plan, SparseCoupling):
            new, summary = _line_search(problem, plan, fixed, new, summary)
        change = problem.change(fixed, summary)
        # Two different plans can minimise the lower bound, so an unbalanced descent may end on either.
        returned = np.inf if balanced or before is None else problem.change(before, summary)
        if balanced and isinstance(plan, EntropicCoupling):
            # Where the loss bends up, a full step overshoots; this one is safe by Pinsker's inequality.
            cushion = plan.epsilon * change**2 + 1e-30
            share = cushion / (cushion + 2 * max(problem.bend(fixed, summary), 0))
        history.append(problem.loss(summary, summary))
        trace.append(max(min(change, returned), new.convergence.residual))
        bound = problem.loss(summary if plan is None else fixed, summary)
        plan, before, fixed = new, fixed, summary if share == 1 else fixed.toward(summary, share)
        # A plan that stays equally far short of its marginals cannot reach them, however often it is solved.
        stalled = (
            change <= max(method.tol, new.convergence.residual)
            and len(trace) > _PATIENCE
            and trace[-1] > 0.99 * trace[-_PATIENCE] > 0.9 * trace[-1]
        )
        if trace[-1] <= method.tol or (stalled and method.solver == "sinkhorn"):
            break
    converged = trace[-1] <= method.tol and not (exact and not new.converged)
    return Descent(
        new, summary, tuple(history), bound, Convergence(converged, len(trace), trace[-1], method.tol, tuple(trace))
    )


def step(problem: GromovProblem, current: Iterate, method: Method, tol: float) -> tuple[Coupling, Summary]:
    """The best plan while the other is `current`."""
    (last, fixed, _), base = current, problem.base
    linear, shift = problem.around(fixed, penalized=last is not None)
    plan = _solve_linear(problem, linear, current, method, tol)
    if isinstance(plan, EntropicCoupling):
        require_partners(plan)
    mass = float(plan.marginals[0].sum())
    if not base.is_balanced:
        if not mass > 0 or np.sqrt(mass * fixed.mass) < _LIGHTEST:
            raise ValueError(
                "The plan lost all its mass: at this rho, leaving every point unmatched costs less than the linear "
                "term of any match. Raise rho or alpha."
            )
        # Only the product of the two masses matters to the quadratic terms, and the bound holds them equal.
        plan = _scaled(plan, np.sqrt(fixed.mass / mass))
    summary = problem.summarize(problem.stored(plan), None if last is None else fixed)
    if isinstance(plan, EntropicCoupling):
        f, g = plan.potentials
        paid = problem.price(fixed, summary) + shift * summary.mass
        return plan, replace(summary, sharpness=(f @ summary.rows + g @ summary.columns - paid) / plan.epsilon)
    if isinstance(plan, LowRankCoupling):
        return plan, replace(summary, sharpness=sharpness(plan, base.a, base.b))
    if problem.divergence == "l2":
        assert isinstance(plan, SparseCoupling)
        norm, masses = base.a @ base.a * (base.b @ base.b), plan.matrix.data
        return plan, replace(summary, sharpness=masses @ masses / norm, overlap=base.a @ plan.pull(base.b) / norm)
    return plan, summary


def _solve_linear(problem: GromovProblem, linear: Problem, current: Iterate, method: Method, tol: float) -> Coupling:
    last, limit = current.plan, method.max_inner_iter
    if method.rank is not None:
        factors = last if isinstance(last, LowRankCoupling) else None
        return low_rank(linear, method.rank, tol, limit or _LOW_RANK_STEPS, factors)
    if problem.divergence == "l2":
        earlier = last if isinstance(last, SparseCoupling) else None
        fixed, joint = None if last is None else current.summary, problem.regularization == "joint"
        return solve_squared(linear, fixed, joint, tol, limit or _SQUARED_STEPS, earlier)
    if method.is_exact(problem):
        return network_simplex(linear, limit or SIMPLEX_PIVOTS)
    warm = last if isinstance(last, EntropicCoupling) else None
    limit = limit or SINKHORN_ITERATIONS
    if method.solver != "sinkhorn":
        return proximal(linear, method.solver, tol, limit, method.tol, warm)
    g = current.g if warm is None else warm.potentials[1]
    return sinkhorn(linear, tol, limit, None if g is None else _levelled(linear, g))


def _levelled(problem: Problem, g: Array) -> Array:
    """g plus the best constant (Séjourné et al. 2022). Each step shifts the cost, which Sinkhorn is slow to follow."""
    if max(problem.rho) == np.inf:
        return g
    (log_a, log_b), (first, second), epsilon = problem.log_weights, problem.rho, problem.epsilon
    log_rows = problem.cost.kernel(epsilon, device=problem.device).log_sums(log_b + g / epsilon, len(log_a))
    sent = np.logaddexp.reduce(log_a + (1 - problem.damping[0]) * log_rows)
    excess = np.logaddexp.reduce(log_b - g / second) - sent
    return g + excess / (1 / (first + epsilon) + 1 / second) if np.isfinite(excess) else g


def _line_search(
    problem: GromovProblem, plan: SparseCoupling, fixed: Summary, vertex: Coupling, summary: Summary
) -> tuple[Coupling, Summary]:
    """Frank-Wolfe's step. Along the segment to the new vertex the loss is a parabola."""
    slope = problem.price(fixed, summary) - problem.price(fixed, fixed)
    bend = problem.bend(fixed, summary)
    share = min(max(-slope / (2 * bend), 0), 1) if bend > 0 else float(slope + bend < -1e-12)
    if share == 1:
        return vertex, summary
    mixed = (1 - share) * plan.matrix + share * vertex.to_sparse()
    return SparseCoupling(mixed, convergence=vertex.convergence), fixed.toward(summary, share)


def _scaled(plan: Coupling, factor: float) -> Coupling:
    if isinstance(plan, EntropicCoupling):
        (f, g), (rows, columns), log = plan.scaled_potentials, plan.log_marginals, np.log(factor)
        return EntropicCoupling(plan.problem, (f + log, g), (rows + log, columns + log), plan.dtype, plan.convergence)
    if isinstance(plan, LowRankCoupling):
        return LowRankCoupling(plan.q * factor, plan.r * factor, np.nan, plan.convergence)
    return SparseCoupling(plan.to_sparse() * factor, convergence=plan.convergence)
