"""Finds where the descent should begin, since it ends in the nearest of many local minima."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ..._log import progress
from ..._settings import settings
from .._coupling import Convergence, Coupling, SparseCoupling
from .._entropic import EntropicCoupling
from .._low_rank_coupling import LowRankCoupling
from .._sinkhorn import sinkhorn
from .._sparse_cost import with_data
from .coupling import Lifted
from .descent import Iterate, Method, descend, step
from .problem import GromovProblem

_HOTTEST, _COOLING, _COLDEST = 0.5, 0.6, 0.005
_ROUGH = Method(tol=0.02, max_iter=30, max_inner_iter=50)
_SAMPLE = 2000


def independent(problem: GromovProblem) -> Iterate:
    """The plan a bᵀ, which prefers no pair."""
    a, b = problem.base.a, problem.base.b
    return lend(problem, LowRankCoupling((a / a.sum())[:, None], (b / b.sum())[:, None], np.nan, Convergence()))


def anchored(problem: GromovProblem, count: int, rng: np.random.Generator) -> Iterate:
    """A plan of a few random pairs: points then match by their distances to the two ends of each."""
    a, b = problem.base.a, problem.base.b
    ends = [rng.choice(len(w), count, p=w / w.sum()) for w in (a, b)]
    return lend(problem, SparseCoupling(sparse.csr_matrix((np.ones(count), ends), (len(a), len(b)))))


def lend(problem: GromovProblem, plan: Coupling) -> Iterate:
    """Any plan as a start, at a mass of 1. Its cost is never needed."""
    summary = problem.summarize(plan, priced=False)
    return Iterate(None, summary.scaled(1 / summary.mass))


def anneal(problem: GromovProblem, start: Iterate) -> Iterate:
    """Cool from a blur at which only the largest structures match, so that finer ones follow them."""
    epsilon = _HOTTEST
    while epsilon > problem.base.epsilon:
        # The mass is settled later: under a large blur it says nothing of the final one.
        plan, summary = step(problem.at(epsilon), start, _ROUGH, _ROUGH.tol)
        assert isinstance(plan, EntropicCoupling)
        # The cost changes so much that Sinkhorn's own guess is better, except at the level of an unbalanced potential.
        g = None if problem.base.is_balanced else plan.potentials[1]
        start, epsilon = Iterate(None, summary.scaled(1 / summary.mass), g), epsilon * _COOLING
    return start


def search(problem: GromovProblem, n_starts: int, rng: np.random.Generator, *, coarse: bool) -> Iterate:
    """The best of several rough descents: an annealed one, a plain one, and the rest from random pairs.

    A `coarse` search looks only at a sample of the points.
    """
    base, shape = problem.base, problem.base.cost.shape
    if not problem.quadratic_weight:
        return independent(problem)
    easy = replace(problem, divergence="kl").at(max(base.epsilon, _COLDEST))
    if sampled := coarse and max(shape) > _SAMPLE:
        rows, columns = (np.sort(rng.permutation(np.flatnonzero(w))[:_SAMPLE]) for w in (base.a, base.b))
        easy = easy.take(rows, columns)
    starts = [anneal(easy, independent(easy))]
    # A symmetric shape gives the annealing no reason to leave the independent plan.
    if easy.quadratic_weight * starts[0].summary.distortion(starts[0].summary) > 0.99:
        n_starts = max(n_starts, 6)
    if n_starts == 1 and not sampled:
        return starts[0]
    starts += [independent(easy), *(anchored(easy, 1 + (k + 2) % 4, rng) for k in range(n_starts - 2))][: n_starts - 1]
    ends = (descend(easy, start, _ROUGH) for start in progress(starts, "Starts"))
    best = min(ends, key=lambda end: end.history[-1].total)
    return lend(problem, Lifted(best.plan, rows, columns, shape) if sampled else best.plan)


def approach(
    problem: GromovProblem, method: Method, n_starts: int, rng: np.random.Generator, *, coarse: bool
) -> Iterate:
    """A start as near the end as cheap steps can get: on sketches of stored geometries, where those are close."""
    if problem.support is not None or not problem.quadratic_weight:
        return search(problem, n_starts, rng, coarse=coarse)
    rough = replace(problem, x=problem.x.sketch(), y=problem.y.sketch(), divergence="kl")
    if rough.x is problem.x and rough.y is problem.y:
        return search(problem, n_starts, rng, coarse=coarse)
    start = search(rough, n_starts, rng, coarse=coarse)
    if coarse or problem.divergence != "kl" or not problem.base.epsilon:
        return lend(problem, descend(rough.at(max(problem.base.epsilon, _COLDEST)), start, _ROUGH).plan)
    end = descend(rough, start, replace(method, solver="sinkhorn", tol=max(method.tol, 1e-3)))
    return Iterate(end.plan, replace(problem.summarize(end.plan), sharpness=end.summary.sharpness))


def restricted(problem: GromovProblem, start: Iterate, n_partners: int) -> GromovProblem:
    """The problem on the pairs that are heaviest, in their row or their column, in a rough plan around `start`."""
    n, m = problem.base.cost.shape
    settings.require_memory(
        100.0 * n_partners * (n + m), f"A plan with {n_partners} partners a point", "Lower n_partners"
    )
    # As sharp as the support is narrow: the partners of a blurred plan would crowd on a few popular points.
    linear, _ = problem.at(min(problem.base.epsilon or _COLDEST, _COLDEST)).around(start.summary, penalized=False)
    sketch = sinkhorn(linear, tol=0.03, max_iter=30)
    halves = [plan.to_sparse(n_partners) for plan in (sketch, sketch.T)]
    forward, backward = (with_data(half, np.ones(half.nnz)) for half in halves)
    support = (forward + backward.T).tocsr()
    support.sort_indices()
    costs = problem.base.cost.entries(np.repeat(np.arange(n), np.diff(support.indptr)), support.indices)
    return replace(problem, support=with_data(support, costs))
