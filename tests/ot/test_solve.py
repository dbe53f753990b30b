import itertools
import pickle
import tracemalloc

import numpy as np
import ot as pot
import pytest
from helpers import clouds, weights
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import cellferry as cf
from cellferry.ot import ConvergenceWarning, solve

X, Y = clouds()
A, B = weights(60), weights(45, 1)


def relative_cost(metric="sqeuclidean"):
    matrix = cdist(X, Y, metric)
    return matrix / (A @ matrix @ B)


def l1(plan, truth):
    return np.abs(plan.to_dense() - truth).sum()


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine", "correlation"])
@pytest.mark.parametrize("epsilon", [0.5, 0.02])
def test_balanced_equals_pot(metric, epsilon):
    truth = pot.sinkhorn(A, B, relative_cost(metric), epsilon, numItermax=10**5, stopThr=1e-13)
    plan = solve(X, Y, a=A, b=B, metric=metric, epsilon=epsilon, tol=1e-10)
    assert l1(plan, truth) < 1e-7
    assert plan.cost == pytest.approx((truth * cdist(X, Y, metric)).sum())
    assert l1(solve(X, Y, a=A, b=B, metric=metric, epsilon=epsilon), truth) < 0.01
    assert l1(solve(cost=cdist(X, Y, metric), a=A, b=B, epsilon=epsilon, tol=1e-10), truth) < 1e-7


@pytest.mark.parametrize("rho", [(1, 1), (0.05, 5), (np.inf, 0.1), (0.1, np.inf), (0.005, 0.005)])
def test_unbalanced_equals_pot(rho):
    truth = pot.sinkhorn_unbalanced(A, B, relative_cost(), 0.05, rho, reg_type="kl", numItermax=10**5, stopThr=1e-13)
    assert l1(solve(X, Y, a=A, b=B, rho=rho, tol=1e-10), truth) < 1e-6 * truth.sum()


@pytest.mark.parametrize("mass", [0.2, 0.7, 0.99])
def test_partial_equals_pot(mass):
    truth = pot.partial.entropic_partial_wasserstein(
        np.full(60, 1 / 60),
        np.full(45, 1 / 45),
        cdist(X, Y) / cdist(X, Y).mean(),
        0.05,
        m=mass,
        numItermax=20000,
        stopThr=1e-14,
    )
    plan = solve(X, Y, metric="euclidean", mass=mass, tol=1e-9)
    assert l1(plan, truth) < 1e-5
    assert l1(plan.T, truth.T) < 1e-5


@pytest.mark.parametrize("n", [40, 700])
@pytest.mark.parametrize("mass", [None, 0.6])
@pytest.mark.parametrize("scale", [1, 1e-6])
def test_exact_equals_pot(n, mass, scale):
    x, y = clouds(n, n + 7)
    a, b = weights(n), weights(n + 7, 1)
    matrix = cdist(x, y, "sqeuclidean")
    truth = pot.emd2(a, b, matrix, 10**7) if mass is None else pot.partial.partial_wasserstein2(a, b, matrix, m=mass)
    plan = solve(x * scale, y * scale, a=a, b=b, epsilon=0, mass=mass)
    assert plan.cost / scale**2 == pytest.approx(truth, rel=1e-7)
    assert plan.marginals[0].sum() == pytest.approx(mass or 1)
    assert (plan.marginals[0] <= a + 1e-12).all()
    assert (plan.marginals[1] <= b + 1e-12).all()


@given(n=st.integers(1, 6), seed=st.integers(0, 100))
def test_exact_equals_brute_force(n, seed):
    x, y = clouds(n, n, 2, seed)
    best = min(((x - y[list(order)]) ** 2).sum() / n for order in itertools.permutations(range(n)))
    assert cf.ot.transport_distance(x, y) == pytest.approx(np.sqrt(best))


@pytest.mark.parametrize("shape", [(30, 30), (20, 35), (35, 20), (450, 400), (420, 420)])
def test_assignment_equals_scipy(shape):
    x, y = clouds(*shape)
    np.testing.assert_array_equal(cf.ot.assign(x, y), linear_sum_assignment(cdist(x, y, "sqeuclidean")))


def test_small_epsilon_approaches_the_exact_plan():
    x, y = clouds(300, 350, 10)
    plan = solve(x, y, epsilon=1e-3)
    assert np.abs(plan.to_dense().sum(0) - 1 / 350).sum() < 1.2e-3
    assert plan.cost == pytest.approx(solve(x, y, epsilon=0).cost, rel=0.01)


@pytest.mark.parametrize("options", [{}, {"rho": 0.5}])
def test_large_clustered_problem_equals_pot_in_few_sweeps(options):
    rng = np.random.default_rng(3)
    centres = rng.normal(size=(6, 10)) * 3
    x, y = (centres[rng.choice(6, 1600, p=weights(6, seed))] + rng.normal(size=(1600, 10)) for seed in (0, 1))
    matrix, even = cdist(x, y, "sqeuclidean"), np.full(1600, 1 / 1600)
    truth = pot.sinkhorn_unbalanced(even, even, matrix / matrix.mean(), 0.05, options.get("rho", np.inf), reg_type="kl")
    plan = solve(x, y, **options)
    assert l1(plan, truth) < 0.01
    assert plan.convergence.n_iter <= 30


@pytest.mark.parametrize("options", [{}, {"rho": 0.1}, {"mass": 0.5}, {"epsilon": 0}, {"metric": "euclidean"}])
@given(power=st.integers(-25, 25), offset=st.sampled_from([0, 1e4]))
def test_units_and_origin_do_not_matter(options, power, offset):
    moved = solve((X + offset) * 10.0**power, (Y + offset) * 10.0**power, **options)
    assert l1(moved, solve(X, Y, **options).to_dense()) < 3e-3


@given(seed=st.integers(0, 1000), epsilon=st.sampled_from([1, 0.05, 0.005]), n=st.integers(1, 70), m=st.integers(1, 70))
def test_marginals_hold_for_any_shape_and_weights(seed, epsilon, n, m):
    rng = np.random.default_rng(seed)
    a, b = rng.random(n) ** 4, rng.random(m) ** 4
    a[1::5], b[1::7] = 0, 0
    a, b = a / a.sum(), b / b.sum()
    dense = solve(*clouds(n, m, 3, seed), a=a, b=b, epsilon=epsilon).to_dense()
    assert np.abs(dense.sum(1) - a).sum() + np.abs(dense.sum(0) - b).sum() < 1.1e-3
    assert not dense[a == 0].any()
    assert not dense[:, b == 0].any()


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("options", [{}, {"rho": 0.01}, {"epsilon": 1e-3}, {"mass": 0.9}])
def test_a_far_outlier_gives_finite_rows(side, options):
    points = list(clouds(200, 200))
    points[side][0] += 1000
    plan = solve(*points, **options)
    for coupling, targets in ((plan, points[1]), (plan.T, points[0])):
        assert np.isfinite(coupling.to_dense()).all()
        np.testing.assert_allclose(coupling.barycenters(np.ones(200)), 1, rtol=1e-5)
        assert np.isfinite(coupling.barycenters(targets)).all()


def test_identical_points_give_the_independent_plan():
    np.testing.assert_allclose(solve(np.ones((4, 2)), np.ones((5, 2))).to_dense(), 1 / 20, rtol=1e-5)


def test_scaling_the_weights_scales_the_plan():
    x, y = clouds(96, 96, 2)
    assert l1(solve(x, y, a=np.ones(96), b=np.ones(96), rho=0.5), 96 * solve(x, y, rho=0.5).to_dense()) < 1e-4


def test_wide_points_give_the_plan_of_their_matrix():
    x, y = clouds(40, 50, 200)
    plan = solve(sparse.csr_matrix(x), y, tol=1e-8)
    assert l1(plan, solve(cost=cdist(x, y, "sqeuclidean"), tol=1e-8).to_dense()) < 1e-6
    np.testing.assert_allclose(plan.transport(x), plan.barycenters(y), atol=1e-8)


@pytest.mark.parametrize("epsilon", [0, 0.05])
@pytest.mark.parametrize("n", [60, 600])
def test_forbidden_pairs_get_no_mass(epsilon, n):
    x, y = clouds(n, n)
    rows, columns = np.arange(n) % 3 - 1, np.arange(n)[::-1] % 3 - 1
    dense = solve(cost=cf.ot.PointCloud(x, y).within_labels(rows, columns), epsilon=epsilon).to_dense()
    assert dense[np.ix_(rows == 0, columns == 1)].sum() == dense[np.ix_(rows == 1, columns == 0)].sum() == 0
    assert dense[np.ix_(rows == -1, columns == 1)].sum() > 0
    assert np.abs(dense.sum(0) - 1 / n).sum() < 1.1e-3


@pytest.mark.parametrize("epsilon", [0, 0.05])
def test_a_point_with_no_allowed_pair_is_an_error_unless_it_may_stay(epsilon):
    matrix = cdist(X, Y)
    matrix[3] = np.inf
    with pytest.raises(ValueError, match="forbidden"):
        solve(cost=matrix, epsilon=epsilon)
    plan = solve(cost=matrix, epsilon=epsilon, mass=0.8)
    assert plan.marginals[0][3] == 0
    assert np.isfinite(plan.cost)


def test_a_warm_start_saves_the_work():
    first = solve(X, Y, epsilon=0.005)
    assert solve(X, Y, epsilon=0.005, init=first).convergence.n_iter == 1 < first.convergence.n_iter


def test_stopping_early_is_loud():
    with pytest.warns(ConvergenceWarning, match=r"residual is .* after 2 iterations.*Raise max_iter") as caught:
        plan = solve(X, Y, epsilon=0.005, tol=1e-9, max_iter=2)
    assert caught[0].filename == __file__
    assert not plan.converged
    assert plan.convergence.trace[-1] == pytest.approx(np.abs(plan.marginals[1] - 1 / 45).sum())
    with pytest.warns(ConvergenceWarning, match=r"simplex.*max_iter"):
        assert not solve(X, Y, epsilon=0, max_iter=5).converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.full((3, 5), np.nan)}, "NaN"),
        ({"x": np.ones((3, 4))}, "dimensions"),
        ({"x": np.ones((0, 5))}, "non-empty"),
        ({"x": np.zeros((3, 5)), "metric": "cosine"}, "all zero"),
        ({"x": np.full((3, 5), 0.1), "metric": "correlation"}, "constant"),
        ({"a": -A}, "non-negative"),
        ({"a": B}, "one weight for each"),
        ({"a": A, "b": 2 * B}, "equal totals"),
        ({"epsilon": -1}, "epsilon"),
        ({"rho": 0}, "rho"),
        ({"rho": 1, "epsilon": 0}, "rho needs"),
        ({"mass": 2}, "share"),
        ({"metric": "manhattan"}, "metric must be one of"),
        ({"device": "tpu"}, "device"),
        ({"cost": np.ones((2, 2))}, "either"),
        ({"init": np.zeros(3)}, "init"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(**{"x": X, "y": Y} | options)


def test_memory_is_linear_from_solve_to_export():
    x, y = clouds(12_000, 12_000, 10)
    solve(X, Y).to_sparse()
    tracemalloc.start()
    plan = solve(x, y)
    exported, pulled = plan.to_sparse(), plan.pull(y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # the plan would take 1150e6
    assert exported.nnz == 30 * 12_000
    np.testing.assert_allclose(pulled.sum(0), y.mean(0), atol=0.01)


def test_a_dense_plan_past_the_budget_is_refused(small_budget):
    with pytest.raises(cf.MemoryBudgetError, match=r"300 × 300 plan.*to_sparse"):
        solve(*clouds(300, 300)).to_dense()


COUPLINGS = {
    "balanced": lambda: solve(X, Y, a=A, b=B),
    "unbalanced": lambda: solve(X, Y, rho=(0.1, 1), metric="euclidean"),
    "partial": lambda: solve(X, Y, mass=0.5),
    "exact": lambda: solve(X, Y, epsilon=0, mass=0.7),
    "factored": lambda: cf.ot.solve_factored(X, Y, n_hubs=4, a=A, b=B),
}


@pytest.mark.parametrize("kind", COUPLINGS)
def test_every_coupling_acts_as_its_matrix(kind):
    plan = pickle.loads(pickle.dumps(COUPLINGS[kind]()))
    dense, close = plan.to_dense(), {"rtol": 1e-4, "atol": 1e-7}
    assert plan.shape == dense.shape == (60, 45)
    assert plan.converged
    np.testing.assert_allclose(plan.marginals[0], dense.sum(1), **close)
    np.testing.assert_allclose(plan.marginals[1], dense.sum(0), **close)
    np.testing.assert_allclose(plan.pull(Y[:, 0]), dense @ Y[:, 0], **close)
    np.testing.assert_allclose(plan.push(X * 1e60) / 1e60, dense.T @ X, **close)
    genes = sparse.random(45, 300, 0.1, "csr", rng=0)
    np.testing.assert_allclose(plan.pull(genes), dense @ genes, **close)
    np.testing.assert_allclose(plan.T.to_dense(), dense.T, **close)
    np.testing.assert_allclose(plan.to_sparse(45).toarray(), dense, **close)
    np.testing.assert_allclose(np.sort(plan.to_sparse(3).toarray())[:, -3:], np.sort(dense)[:, -3:], **close)
    metric = "euclidean" if kind == "unbalanced" else "sqeuclidean"
    assert plan.cost == pytest.approx((dense * cdist(X, Y, metric)).sum(), rel=2e-3)
    with pytest.raises(ValueError, match="45 rows"):
        plan.pull(X)


def test_sinkhorn_divergence():
    assert cf.ot.sinkhorn_divergence(X, X) == pytest.approx(0, abs=1e-5)
    # A pure shift costs its squared length at any epsilon.
    assert cf.ot.sinkhorn_divergence(X, X + 2, epsilon=0.3) == pytest.approx(4 * 5, rel=1e-4)
    epsilon = 0.1 * cdist(X, Y, "sqeuclidean").mean()
    values = [pot.solve_sample(p, q, reg=epsilon, max_iter=10**5).value for p, q in ((X, Y), (X, X), (Y, Y))]
    assert cf.ot.sinkhorn_divergence(X, Y, epsilon=0.1) == pytest.approx(values[0] - sum(values[1:]) / 2, rel=1e-4)


def test_the_entropic_map_has_the_gaussian_closed_form():
    from scipy.stats import norm

    x = norm.ppf((np.arange(2000) + 0.5) / 2000)
    plan = solve(x, 2 * x + 3, tol=1e-5)
    slope = np.sqrt(4 + plan.epsilon**2 / 16) - plan.epsilon / 4
    unseen = np.linspace(-1.5, 1.5, 7)
    np.testing.assert_allclose(plan.transport(unseen)[:, 0], slope * unseen + 3, atol=0.005)


@pytest.mark.parametrize("huge", [1e9, 1e12])
@pytest.mark.parametrize("n", [200, 500])
def test_huge_costs_do_not_blunt_the_exact_solver(huge, n):
    rng = np.random.default_rng(0)
    matrix = np.where(rng.random((n, n)) < 0.3, huge, rng.random((n, n)))
    assert matrix[cf.ot.assign(cost=matrix)].sum() == pytest.approx(matrix[linear_sum_assignment(matrix)].sum())


def test_a_plan_does_not_change_with_its_inputs():
    y, matrix = Y.copy(), cdist(X, Y).astype("f4")
    plans = solve(X, y), solve(cost=matrix)
    y += 5
    matrix *= 9
    assert l1(plans[0].T, solve(X, Y).to_dense().T) < 1e-4
    assert l1(plans[1], solve(X, Y, metric="euclidean").to_dense()) < 1e-3


def test_a_mass_out_of_reach_is_an_error():
    matrix = np.full((10, 10), np.inf)
    matrix[0, 0] = matrix[1, 1] = 1
    with pytest.raises(ValueError, match="only 40% of the mass"):
        solve(cost=matrix, mass=0.5)


def test_a_distance_ignores_the_scale_of_the_weights():
    assert cf.ot.transport_distance(X, Y, a=np.ones(60)) == pytest.approx(cf.ot.transport_distance(X, Y))
