"""Low-rank couplings, linear and quadratic."""

import numpy as np
import ot
import pytest
from helpers import clouds, weights
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import cellferry as cf
from cellferry.ot import ConvergenceWarning, solve, solve_gromov

CENTRES = np.array([[0.0], [9], [22]]) * np.ones(10) / np.sqrt(10) + np.eye(3, 10) * 5


def types(sizes, seed):
    labels = np.repeat(np.arange(3), sizes)
    return CENTRES[labels] + np.random.default_rng(seed).normal(size=(len(labels), 10)), np.eye(3)[labels]


def fates(plan, own, other):
    table = own.T @ plan.pull(other)
    return np.diag(table) / table.sum(1)


@pytest.mark.parametrize("rho", [None, 1])
@pytest.mark.parametrize("form", ["linear", "gromov", "fused"])
def test_types_keep_their_own_fates(form, rho):
    (x, own), (y, other) = types([100] * 3, 0), types([90] * 3, 1)
    features = (x[:, :2], y[:, :2]) if form == "fused" else None
    plan = (
        solve(x, y, rank=10, rho=rho)
        if form == "linear"
        else solve_gromov(x, y[:, ::-1], features=features, rank=10, rho=rho)
    )
    assert fates(plan, own, other).min() > 0.9
    assert np.linalg.matrix_rank(plan.to_dense()) <= 10


def test_an_unbalanced_plan_matches_types_of_unequal_size():
    (x, own), (y, other) = types([240, 30, 30], 0), types([30, 30, 240], 1)
    assert fates(solve(x, y, rank=10, rho=0.05, epsilon=0.005), own, other).min() > 0.9


@given(st.integers(0, 1000), st.integers(2, 8), st.sampled_from(["sqeuclidean", "euclidean", "cosine"]))
def test_the_plan_is_feasible_and_its_cost_lies_between_the_exact_and_the_independent(seed, rank, metric):
    (x, y), a, b = clouds(40, 30, seed=seed), 3 * weights(40, seed), 3 * weights(30, seed + 1)
    plan, cost = solve(x, y, a=a, b=b, rank=rank, epsilon=0, metric=metric), cdist(x, y, metric)
    dense = plan.to_dense()
    assert np.abs(dense.sum(1) - a).sum() + np.abs(dense.sum(0) - b).sum() < 6e-3
    assert plan.cost == pytest.approx(np.sum(dense * cost), rel=2e-3)
    assert ot.emd2(a, b, cost) * 0.999 < plan.cost < a @ cost @ b / 3


def test_the_cost_is_as_low_as_pots_and_falls_with_the_rank():
    x, y = (points / 20 for points in (types([60] * 3, 0)[0], types([50, 60, 70], 1)[0]))
    costs = [solve(x, y, rank=rank, epsilon=0).cost for rank in (5, 10, 40)]
    q, r, g = ot.lowrank_sinkhorn(x, y, rank=10, rescale_cost=False, numItermax=300, warn=False)
    assert costs[2] < costs[1] < costs[0]
    assert costs[1] <= 1.01 * np.sum((q / g) @ r.T * cdist(x, y, "sqeuclidean"))


def test_the_quadratic_cost_is_that_of_the_plan():
    x, y = types([10] * 3, 0)[0], types([8] * 3, 1)[0]
    plan = solve_gromov(x, y, rank=4, rescale=False, rho=2)
    gaps = (cdist(x, x, "sqeuclidean")[:, None, :, None] - cdist(y, y, "sqeuclidean")[None, :, None, :]) ** 2
    assert plan.cost == pytest.approx(np.einsum("ijkl,ij,kl", gaps, plan.to_dense(), plan.to_dense()), rel=1e-6)


def test_no_square_array_is_needed(monkeypatch):
    (x, own), (y, other) = types([4000] * 3, 0), types([4000] * 3, 1)
    monkeypatch.setattr(cf.settings, "memory_budget", 2e7)
    assert fates(solve_gromov(x, y, features=(x[:, :2], y[:, :2]), rank=3), own, other).min() > 0.9


def test_a_collapsed_or_unconverged_plan_warns():
    x, y = clouds()
    for solver in (solve, solve_gromov):
        with pytest.warns(UserWarning, match="collapsed toward independence"):
            solver(x, y, rank=5, epsilon=10)
    with pytest.warns(ConvergenceWarning, match="low-rank"):
        solve(x, y, rank=5, epsilon=0, max_iter=1)


@pytest.mark.parametrize("options", [{"rank": 0}, {"rank": 2.5}, {"rank": 2, "mass": 0.5}, {"rank": 2, "init": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="rank"):
        solve(*clouds(), **options)
