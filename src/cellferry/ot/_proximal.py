"""Two slower alternatives to Sinkhorn that take small steps from a plan, and so allow epsilon = 0.

Both multiply a power of the plan by a power of the kernel, so every iterate is a bᵀ exp(f + g - C / blur) with a
falling blur. They therefore run on the same kernels as Sinkhorn, and store no plan.
"""

from dataclasses import replace
from typing import Literal

import numpy as np

from ._coupling import Convergence
from ._entropic import EntropicCoupling
from ._kernel import RowRule
from ._problem import Problem
from ._sinkhorn import precision_for, swept
from ._types import Array

_PROXIMITY = 0.1  # of the cost's scale
_INEXACT = 0.02


def proximal(
    problem: Problem,
    method: Literal["mm", "ibpp"],
    tol: float,
    max_iter: int,
    floor: float,
    start: EntropicCoupling | None,
) -> EntropicCoupling:
    """Solve by majorise-minimise (Chapel et al. 2021) or the inexact Bregman proximal point (Xie et al. 2020).

    With epsilon = 0 the steps are unregularised until the blur that is left is `floor`.
    """
    (log_a, log_b), goal = problem.log_weights, problem.epsilon or floor
    cost, dtype = problem.cost.stored_if_faster(), precision_for(replace(problem, epsilon=goal), tol)
    pull = sum(problem.rho) if method == "mm" else _PROXIMITY * problem.scale
    f, gain = np.zeros(len(log_a)), 0.0
    g = v = correction = np.zeros(len(log_b))
    rows, columns = log_a + np.log(problem.b.sum()), log_b + np.log(problem.a.sum())
    if start is not None:
        (f, g), (rows, columns), gain = start.scaled_potentials, start.log_marginals, 1 / start.epsilon
        v = g * goal / (pull + goal)
    trace: list[float] = []
    while len(trace) < max_iter and not (trace and trace[-1] <= tol):
        # A proximal step that is far from solved gets more sweeps: moving on from it can oscillate for ever.
        if method == "mm" or np.exp(columns - np.logaddexp.reduce(columns)) @ np.abs(correction) <= _INEXACT:
            epsilon = problem.epsilon or (goal if gain * goal > 1 - 1e-9 else 0.0)
            kept, gain = pull / (pull + epsilon), (pull * gain + 1) / (pull + epsilon)
            gain, centre = gain if problem.epsilon else min(gain, 1 / goal), (kept * f, kept * (g + correction))
            current, kernel = (
                replace(problem, cost=cost, epsilon=1 / gain),
                cost.kernel(1 / gain, dtype, problem.device),
            )
        if method == "mm":
            steps = [rho / (pull + epsilon) for rho in problem.rho]
            offset, g = centre[0] - steps[0] * _excess(rows, log_a), centre[1] - steps[1] * _excess(columns, log_b)
            rule = RowRule(log_a + offset, 0.0)
        else:
            steps = [1 / (1 + (pull + epsilon) / rho) for rho in problem.rho]
            offset, g = (1 - steps[0]) * centre[0], centre[1] + v
            rule = RowRule(log_a + offset, steps[0])
        log_rows, change, log_sums = swept(current, kernel, g, rule)
        f = offset + change
        rows, columns = log_a + f + log_rows, log_b + g + log_sums
        if method == "ibpp":  # its plan includes this update of the columns' scaling, which follows the sweep
            correction = -steps[1] * (_excess(columns, log_b) - v) - v
            v = v + correction
        trace.append(max(abs(gain * goal - 1), _imbalance(current, (f, g), (rows, columns))))
    report = Convergence(trace[-1] <= tol, len(trace), trace[-1], tol, tuple(trace))
    return EntropicCoupling(replace(problem, epsilon=1 / gain), (f, g), (rows, columns), dtype, report)


def _excess(log_masses: Array, log_weights: Array) -> Array:
    return np.where(log_masses > -np.inf, log_masses - log_weights, 0)


def _imbalance(problem: Problem, potentials: tuple[Array, Array], log_marginals: tuple[Array, Array]) -> float:
    """How far the marginals are from those that the potentials call for, whatever constant f lends to g."""
    sides = zip(potentials, log_marginals, problem.log_weights, problem.rho, strict=True)
    gaps = [_excess(masses, weights) + problem.epsilon / rho * own for own, masses, weights, rho in sides]
    shares = [np.exp(masses - np.logaddexp.reduce(masses)) for masses in log_marginals]
    slopes = np.array([1 / problem.rho[0], -1 / problem.rho[1]])
    lent = slopes @ [share @ gap for share, gap in zip(shares, gaps, strict=True)] / (slopes @ slopes or 1)
    return float(
        sum(share @ np.abs(gap - lent * slope) for share, gap, slope in zip(shares, gaps, slopes, strict=True))
    )
