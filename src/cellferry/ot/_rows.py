"""What push and pull cannot give of a plan: its rows' entropies, random pairs, and its form under other weights."""

from dataclasses import replace

import numpy as np
from scipy.special import entr

from ._coupling import Coupling, SparseCoupling, safe_inverse
from ._entropic import EntropicCoupling
from ._gromov.coupling import GromovCoupling
from ._reordered import Reordered, inverse
from ._solve import solve_problem
from ._sparse_cost import with_data
from ._threads import blocks, run_all
from ._types import Array

_BLOCK_PAIRS = 2**21


def row_entropies(coupling: Coupling) -> Array:
    """The Shannon entropy, in nats, of each row's shares; NaN for an empty row. The plan is entropic or sparse."""
    if isinstance(coupling, Reordered):
        return row_entropies(coupling.plan)[coupling.rows]
    masses = coupling.marginals[0]
    if isinstance(coupling, EntropicCoupling):
        # The log of a share is log_u + log_v - C / epsilon - log(the row's sum), so its mean needs only means.
        problem, log_v = coupling.problem, coupling._log_v
        costs = problem.cost.row_means(problem.epsilon, log_v, coupling._dtype, problem.device)
        log_u = problem.log_weights[0] + coupling._potentials[0]
        entropies = costs / problem.epsilon - coupling.barycenters(log_v) - log_u + coupling.log_marginals[0]
    else:
        matrix = coupling.to_sparse()
        shares = matrix.data * np.repeat(safe_inverse(masses), np.diff(matrix.indptr))
        entropies = with_data(matrix, entr(shares)) @ np.ones(coupling.shape[1])
    return np.where(masses > 0, np.maximum(entropies, 0), np.nan)


def draw_pairs(coupling: Coupling, share: float, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Rows and columns of `count` pairs, which stand for the population `share` of the way from source to target.

    A pair's chance is P[i, j] / (rows[i] ** (1 - share) * columns[j] ** share), with the plan's own marginals. So at
    0 every source is equally likely and at 1 every target, and growth or loss builds up in between.
    """
    if isinstance(coupling, Reordered):
        rows, columns = draw_pairs(coupling.plan, share, count, rng)
        return inverse(coupling.rows)[rows], inverse(coupling.columns)[columns]
    plan = coupling.plan if isinstance(coupling, GromovCoupling) else coupling
    sent, received = (masses / masses.max() for masses in plan.marginals)
    boost = safe_inverse(np.where(received > 0, np.maximum(received, 1e-20), 0)) ** share
    ends = np.cumsum(plan.barycenters(boost) * sent**share)
    # Evenly spaced draws leave less noise than independent ones.
    rows = np.searchsorted(ends, (np.arange(count) + 1 - rng.random(count)) / count * ends[-1])
    levels = 1 - rng.random(count)
    matrix = None if isinstance(plan, EntropicCoupling) else plan.to_sparse()

    def partners(part: slice) -> Array:
        if isinstance(plan, EntropicCoupling):
            kernel = plan.problem.cost.take(rows[part]).kernel(plan.epsilon, plan._dtype, plan.problem.device)
            chances = kernel.shares(plan._log_v + np.log(np.maximum(boost, 1e-300)))
        else:
            chances = matrix[rows[part]].toarray() * boost  # type: ignore[index]
        sums = np.cumsum(chances, axis=1, out=chances)
        return (sums < (levels[part] * sums[:, -1]).astype(sums.dtype)[:, None]).sum(1)

    return rows, np.concatenate(run_all(partners, blocks(count, max(64, _BLOCK_PAIRS // plan.shape[1]))))


def reweighted(coupling: Coupling, rows: Array, columns: Array) -> Coupling:
    """The plan, up to a factor, had each point counted this many times. One that is not entropic is only scaled."""
    if isinstance(coupling, Reordered):
        solved = reweighted(coupling.plan, rows[inverse(coupling.rows)], columns[inverse(coupling.columns)])
        return Reordered(solved, coupling.rows, coupling.columns)
    if not isinstance(coupling, EntropicCoupling):
        return SparseCoupling(coupling.to_sparse().multiply(rows[:, None]).multiply(columns))
    problem = coupling.problem
    a, b = (old * new * (old.sum() / (old @ new)) for old, new in ((problem.a, rows), (problem.b, columns)))
    return solve_problem(replace(problem, a=a, b=b), g=coupling.potentials[1])
