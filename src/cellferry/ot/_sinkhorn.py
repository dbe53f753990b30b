"""The Sinkhorn loop: one for balanced, unbalanced and partial transport, on any cost and device."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._log import progress
from ._acceleration import Anderson, CoarseNewton, sample_rows
from ._coupling import Convergence
from ._entropic import EntropicCoupling
from ._kernel import Kernel, RowRule
from ._problem import Problem
from ._threads import serial_blas
from ._types import Array

_ROUGH_ITERATIONS = 50
_SAMPLE = 512


class _Iterate(NamedTuple):
    g: Array
    f: Array
    log_marginals: tuple[Array, Array]
    step: Array
    """Sinkhorn's own change to g."""
    residual: float
    dual: float


def sinkhorn(problem: Problem, tol: float, max_iter: int, g: Array | None = None) -> EntropicCoupling:
    """Solve until one more update would move at most `tol` of the mass. `g` is a start, in the cost's units."""
    given = problem
    problem = replace(problem, cost=problem.cost.stored_if_faster())
    with serial_blas():
        start = _first_guess(problem) if g is None else g
        dtype = precision_for(problem, tol)
        best, trace = _ascend(problem, start / problem.epsilon, tol, max_iter, dtype)
    report = Convergence(best.residual <= tol, len(trace), best.residual, tol, tuple(trace))
    return EntropicCoupling(given, (best.f, best.g), best.log_marginals, dtype, report)


def precision_for(problem: Problem, tol: float) -> Any:
    """float32, which is twice as fast, unless its rounding could reach `tol`."""
    return np.float32 if tol >= problem.cost.rounding * (problem.scale / problem.epsilon + 10) else np.float64


def _first_guess(problem: Problem) -> Array:
    """g from a rough solution of an easier problem: one with a larger epsilon, or with fewer points."""
    (n, m), sharpness = problem.cost.shape, problem.scale / problem.epsilon
    if sharpness <= 110 and min(n, m) >= 3 * _SAMPLE and problem.cost.is_dense:
        rows, a = sample_rows(problem.cost, problem.a, max(_SAMPLE, n // 8), problem)
        columns, b = sample_rows(problem.cost.take(rows).T, problem.b, max(_SAMPLE, m // 8), problem)
        f = roughly(replace(problem, cost=problem.cost.take(rows, columns), a=a, b=b), 0.005).f
        kernel = problem.cost.take(rows).T.kernel(problem.epsilon, device=problem.device)
        return problem.epsilon * problem.best_g(kernel.log_sums(np.log(a + 1e-300) + f, m))
    if sharpness <= 25:
        return np.zeros(m)
    easier = replace(problem, epsilon=3 * problem.epsilon)
    return easier.epsilon * roughly(easier, 0.03).g


def roughly(problem: Problem, tol: float) -> _Iterate:
    """A few iterations, for a start."""
    start = _first_guess(problem) / problem.epsilon
    return _ascend(problem, start, tol, _ROUGH_ITERATIONS, precision_for(problem, tol))[0]


def _ascend(problem: Problem, g: Array, tol: float, max_iter: int, dtype: Any) -> tuple[_Iterate, list[float]]:
    """Climb the dual. A bold step that loses ground is taken back, so this converges wherever Sinkhorn does."""
    kernel = problem.cost.kernel(problem.epsilon, dtype, problem.device)
    noise = np.finfo(kernel.dtype).eps * (problem.scale / problem.epsilon + 10) * 0.05
    current = _evaluate(problem, kernel, g)
    trace = [current.residual]
    anderson, newton, reach = Anderson(np.sqrt(problem.b)), CoarseNewton(problem), 4.0
    for _ in progress(range(max_iter - 1), "Sinkhorn"):
        if current.residual <= tol:
            break
        if newton.refresh(current.f, current.g, current.log_marginals[0], len(trace)):
            anderson.forget()
        plain = current.g + current.step
        extra = anderson.propose(current.g + newton.stretch(current.step), current.step) - plain
        length = np.abs(extra).max()
        trial = _evaluate(problem, kernel, plain + np.clip(extra, -reach, reach))
        if trial.dual >= current.dual - noise or reach < 1e-3:
            current, reach = trial, min(max(2 * reach, 1e-2), 64) if length > reach else reach
        else:
            anderson.forget()
            reach = min(reach, length) / 4
        trace.append(current.residual)
    return current, trace


def swept(problem: Problem, kernel: Kernel, g: Array, rule: RowRule) -> tuple[Array, Array, Array]:
    """One pass: log(K v), the rows' potential by `rule`, and log(Kᵀ u), exact even where it underflows."""
    log_a, log_b = rule.log_a, problem.log_weights[1]
    log_rows, log_columns = kernel.sweep(log_b + g, rule)
    f = rule.potential(log_rows)
    log_sums = log_columns - log_b - g
    if len(starved := np.flatnonzero(log_columns == -np.inf)):
        reverse = problem.cost.T.take(starved).kernel(problem.epsilon, kernel.dtype, problem.device)
        log_sums[starved] = reverse.log_sums(log_a + f, len(starved))
    return log_rows, f, log_sums


def _evaluate(problem: Problem, kernel: Kernel, g: Array) -> _Iterate:
    log_a, log_b = problem.log_weights
    log_rows, f, log_sums = swept(problem, kernel, g, problem.row_rule)
    log_columns = log_sums + log_b + g
    step = problem.best_g(log_sums) - g
    peak = max(log_columns.max(), -1e300)
    columns = np.exp(log_columns - peak)
    moved = np.abs(np.exp(np.minimum(log_columns + step - peak, 300)) - columns).sum()
    dual = problem.dual(f, g, columns.sum() * np.exp(min(peak, 300)))
    residual = float(moved / max(columns.sum(), 1))
    return _Iterate(g, f, (log_a + f + log_rows, log_columns), step, residual, dual)
