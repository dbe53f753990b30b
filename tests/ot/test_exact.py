from itertools import combinations

import numpy as np
import ot as pot
import pytest
from helpers import clouds, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment, linprog
from scipy.spatial.distance import cdist

from cellferry.ot import ConvergenceWarning, _exact, _many, assign, solve
from cellferry.ot._many import Clouds, Plans, exact_costs

sizes, seeds = st.integers(1, 40), st.integers(0, 10**6)


@pytest.fixture(params=["all pairs", "growing pairs"])
def path(request, monkeypatch):
    monkeypatch.setattr(_exact, "_ALL_PAIRS_UP_TO", np.inf if request.param == "all pairs" else 0)


def awkward_weights(rng, n, kind):
    """Even ones and whole ones tie; the others span many orders, with zeros."""
    weights = [np.ones(n), rng.integers(0, 4, n), rng.random(n) ** 12 * (rng.random(n) < 0.8)][kind].astype(float)
    weights[rng.integers(n)] = 1
    return weights / weights.sum()


@settings(max_examples=80)
@given(n=sizes, m=sizes, seed=seeds, kind=st.integers(0, 2), levels=st.sampled_from([1, 2, 5, 10**9]))
def test_ties_negative_costs_and_degenerate_weights_equal_pot(path, n, m, seed, kind, levels):
    rng = np.random.default_rng(seed)
    a, b, cost = awkward_weights(rng, n, kind), awkward_weights(rng, m, kind), rng.integers(0, levels, (n, m)) / levels
    plan = solve(cost=cost - seed % 2, a=a, b=b, epsilon=0)
    assert plan.cost + seed % 2 == pytest.approx(pot.emd2(a, b, cost), abs=1e-9)
    np.testing.assert_allclose(np.concatenate(plan.marginals), np.concatenate([a, b]), atol=1e-12)


@given(n=st.integers(2, 12), m=st.integers(2, 12), seed=seeds, mass=st.sampled_from([None, 0.6]))
def test_forbidden_pairs_equal_a_linear_program(path, n, m, seed, mass):
    rng = np.random.default_rng(seed)
    cost, allowed = rng.random((n, m)), rng.random((n, m)) < 0.6
    sums = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
    limits, bounds = np.repeat([1 / n, 1 / m], [n, m]), [(0, 1.0 * free) for free in allowed.ravel()]
    truth = linprog(cost.ravel(), sums, limits, np.ones((1, n * m)), [mass or 1], bounds)
    options = {"cost": np.where(allowed, cost, np.inf), "epsilon": 0, "mass": mass}
    if truth.success:
        assert solve(**options).cost == pytest.approx(truth.fun, abs=1e-8)
    else:
        with pytest.raises(ValueError, match="forbidden"):
            solve(**options)


@pytest.mark.parametrize("shape", [(450, 450), (430, 520)])
def test_larger_problems_equal_pot(path, shape):
    x, y = clouds(*shape)
    assert solve(x, y, epsilon=0).cost == pytest.approx(pot.emd2([], [], cdist(x, y, "sqeuclidean")), rel=1e-9)
    with pytest.warns(ConvergenceWarning, match="simplex"):
        assert not solve(x, y, epsilon=0, max_iter=5).converged


def test_huge_costs_between_groups_leave_the_small_ones_exact(path):
    rng, group = np.random.default_rng(0), np.arange(300) % 3
    cost = np.where(group[:, None] == group, rng.random((300, 300)), 1e13)
    assert cost[assign(cost=cost)].sum() == pytest.approx(cost[linear_sum_assignment(cost)].sum(), rel=1e-9)


def test_one_dear_pair_that_is_the_only_way_is_found(path):
    rng, group = np.random.default_rng(0), np.arange(1100) // 550
    cost = np.where(group[:, None] == group, rng.random((1100, 1100)), np.inf)
    cost[7, 900] = 1e9
    a, b = np.ones((2, 1100))
    a[3] = b[1000] = 1.5
    assert solve(cost=cost, a=a, b=b, epsilon=0).to_sparse()[7, 900] == pytest.approx(0.5)


def test_a_long_solve_hands_back_to_python_and_goes_on(monkeypatch):
    """That is when Ctrl-C is heard."""
    calls, compiled = [], _many._solve
    monkeypatch.setattr(_many, "_solve", lambda *given: calls.append(1) or compiled(*given))
    x, y = clouds(40, 14_000)
    found = exact_costs(Clouds.of([x, y]), np.array([[0, 1]]), root=False)
    assert len(calls) > 1
    assert found[0] == pytest.approx(solve(x, y, epsilon=0).cost, rel=1e-9)


def test_a_small_sample_against_a_huge_one_starts_from_an_entropic_plan(monkeypatch):
    """On all pairs it would take minutes."""
    monkeypatch.delattr(_exact, "improve")
    x, y = np.random.default_rng(0).normal(size=30_000), np.arange(10.0)
    assert solve(x, y, epsilon=0).cost == pytest.approx(pot.emd2_1d(x, y), rel=1e-9)


@given(seed=seeds, depth=st.integers(1, 9), root=st.booleans(), grid=st.booleans())
def test_many_pairs_equal_pot_cold_and_warm(seed, depth, root, grid):
    rng = np.random.default_rng(seed)
    parts = [rng.normal(size=(n, depth)).round(0 if grid else 9) for n in (1, 20, 20, *rng.integers(1, 50, 2))]
    many = Clouds.of(parts, [rng.integers(1, 4, len(part)) for part in parts])
    pairs = np.array([(1, 1), *combinations(range(5), 2)])

    def truth(mapping):
        shares = [many.weights_of(k) / many.weights_of(k).sum() for k in range(5)]
        costs = [cdist(parts[i] @ mapping, parts[j] @ mapping) ** (2 - root) for i, j in pairs]
        return [pot.emd2(shares[i], shares[j], cost) for (i, j), cost in zip(pairs, costs, strict=True)]

    np.testing.assert_allclose(exact_costs(many, pairs, root=root), truth(np.eye(depth)), atol=1e-9)
    plans = Plans(many, pairs)
    for mapping in rng.normal(size=(3, depth, 3)):
        np.testing.assert_allclose(plans.solve(many.points @ mapping, root=root), truth(mapping), atol=1e-9)


def test_pot_is_not_imported():
    code = "import sys, cellferry as cf; cf.ot.solve([0, 1], [2, 3], epsilon=0); print('ot' in sys.modules)"
    assert run_python(code).strip() == "False"
