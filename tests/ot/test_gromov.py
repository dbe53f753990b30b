"""Gromov-Wasserstein solvers against POT, the fugw package and brute force."""

import numpy as np
import ot
import pytest
from helpers import weights
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import kl_div

import cellferry as cf
from cellferry.ot import ConvergenceWarning, PointCloud, SparseCost, solve_gromov

RAW = {"metric": "precomputed", "rescale": False}


def mixture(n, d=4, seed=0):
    centres = 2 * np.random.default_rng(0).normal(size=(4, d))
    rng = np.random.default_rng(seed + 1)
    return centres[rng.choice(4, n, p=[0.4, 0.3, 0.2, 0.1])] + rng.normal(size=(n, d))


def rotation(d, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(d, d)))[0]


def problem(n=30, m=36, seed=0):
    """Two geometries and a cost, each with a largest entry of 1."""
    x, y = mixture(n, seed=seed), mixture(m, seed=seed + 50)
    matrices = cdist(x, x), cdist(y, y), cdist(x[:, :2], y[:, :2], "sqeuclidean")
    return [matrix / matrix.max() for matrix in matrices]


def independent(dx, dy):
    return np.full((len(dx), len(dy)), 1 / len(dx) / len(dy))


def terms(plan, dx, dy, cost, a, b, alpha, epsilon, rho, divergence="kl", regularization="joint"):
    """The documented loss, from the four-way tensors. Epsilon and rho are in the data's units."""

    def between(p, q):
        return kl_div(p, q).sum() if divergence == "kl" else ((p - q) ** 2).sum() / 2 / (q**2).sum()

    def paired(p, q):
        return between(np.multiply.outer(p, p), np.multiply.outer(q, q))

    gaps = (dx[:, None, :, None] - dy[None, :, None, :]) ** 2
    blur = paired(plan, np.outer(a, b)) if regularization == "joint" else 2 * between(plan, np.outer(a, b))
    sides = [0 if r is None else r / 2 * paired(plan.sum(k), w) for r, k, w in zip(rho, (1, 0), (a, b), strict=True)]
    quadratic = np.einsum("ijkl,ij,kl", gaps, plan, plan)
    return np.array([(1 - alpha) * (cost * plan).sum(), alpha * quadratic, *sides, epsilon / 2 * blur])


def reported(loss):
    return np.array([loss.linear, loss.quadratic, loss.source_marginal, loss.target_marginal, loss.regularization])


FORMS = [
    {},
    {"epsilon": 0},
    {"solver": "ibpp"},
    {"rho": (2.0, 1.0)},
    {"rho": (2.0, None)},
    {"rho": (2.0, 1.0), "regularization": "independent"},
    {"rho": (2.0, 1.0), "solver": "mm"},
    {"rho": (2.0, 1.0), "solver": "ibpp"},
    {"rho": (2.0, 1.0), "epsilon": 0},
    {"rho": (2.0, 1.0), "epsilon": 0, "solver": "mm"},
    {"rho": (2.0, 1.0), "divergence": "l2"},
    {"rho": (2.0, 1.0), "divergence": "l2", "regularization": "independent"},
    {"rho": (2.0, 1.0), "divergence": "l2", "epsilon": 0},
    {"rho": (2.0, 1.0), "n_partners": 4},
]


@pytest.mark.parametrize("options", FORMS, ids=str)
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_every_term_of_the_loss_equals_brute_force(options, metric):
    x, y, a, b = mixture(9), mixture(11, 3, seed=1), weights(9), weights(11, 1)
    features, options = (x[:, :2], y[:, :2]), {"epsilon": 0.05} | options
    plan = solve_gromov(x, y, features=features, a=a, b=b, alpha=0.3, metric=metric, rescale=False, **options)
    fixed = cdist(x, x, metric), cdist(y, y, metric), cdist(*features, "sqeuclidean"), a, b, 0.3
    unit = terms(np.outer(a, b), *fixed, 0, (None, None)).sum()
    rho = [None if side is None else side * unit for side in options.get("rho", (None, None))]
    kinds = {name: options[name] for name in ("divergence", "regularization") if name in options}
    truth = terms(plan.to_dense(), *fixed, options["epsilon"] * unit, rho, **kinds)
    assert plan.mean_cost == pytest.approx(unit)
    np.testing.assert_allclose(reported(plan.loss), truth, atol=2e-5 * unit)
    assert plan.cost == pytest.approx(truth[:2].sum(), rel=1e-4)
    assert plan.T.loss.source_marginal == plan.loss.target_marginal


@pytest.mark.parametrize("options", [form for form in FORMS if None not in form.get("rho", [None])][:-1], ids=str)
def test_a_general_optimizer_cannot_improve_an_unbalanced_plan(options):
    dx, dy, cost = problem(5, 6)
    options = {"epsilon": 0.1} | options
    plan = solve_gromov(dx, dy, cost=cost, **RAW, **options)
    unit, kinds = plan.mean_cost, {name: options[name] for name in ("divergence", "regularization") if name in options}
    fixed = dx, dy, cost, np.full(5, 1 / 5), np.full(6, 1 / 6), 0.5, options["epsilon"] * unit, (2 * unit, unit)
    start = plan.to_dense().ravel() + 1e-9
    best = minimize(lambda p: terms(p.reshape(5, 6), *fixed, **kinds).sum(), start, bounds=[(1e-12, 1)] * 30)
    assert plan.loss.total - best.fun < 1e-3 * unit


@pytest.mark.parametrize("alpha", [0.4, 1])
def test_entropic_plans_equal_pots(alpha):
    dx, dy, cost = problem()
    plan = solve_gromov(dx, dy, cost=cost, alpha=alpha, epsilon=0.1, init=independent(dx, dy), tol=1e-7, **RAW)
    truth = ot.gromov.entropic_fused_gromov_wasserstein(cost, dx, dy, alpha=alpha, epsilon=0.1 * plan.mean_cost)
    assert np.abs(plan.to_dense() - truth).sum() < 1e-4


@pytest.mark.parametrize("alpha", [0.4, 1])
def test_exact_plans_equal_pots(alpha):
    dx, dy, cost = problem()
    plan = solve_gromov(dx, dy, cost=cost, alpha=alpha, epsilon=0, init=independent(dx, dy), **RAW)
    truth, log = ot.gromov.fused_gromov_wasserstein(cost, dx, dy, alpha=alpha, log=True)
    np.testing.assert_allclose(plan.to_dense(), truth, atol=1e-9)
    assert plan.cost == pytest.approx(log["fgw_dist"], rel=1e-4)
    assert plan.to_sparse().nnz < 30 + 36


@pytest.mark.parametrize("solver", ["sinkhorn", "mm", "ibpp"])
@pytest.mark.parametrize("regularization", ["joint", "independent"])
def test_unbalanced_plans_equal_pots(solver, regularization):
    dx, dy, cost = problem()
    options = {"epsilon": 0.2, "rho": (4, 2), "solver": solver, "regularization": regularization, "tol": 1e-5}
    plan = solve_gromov(dx, dy, cost=cost, **options, **RAW)
    unit = plan.mean_cost  # POT's quadratic term has weight 1, and its linear term is counted once for each plan
    truth, _ = ot.gromov.fused_unbalanced_across_spaces_divergence(
        dx, dy, reg_marginals=(4 * unit, 2 * unit), epsilon=0.2 * unit, reg_type=regularization, alpha=0.5,
        M_samp=cost, M_feat=cost, unbalanced_solver="sinkhorn", max_iter=200, tol=1e-8, tol_ot=1e-9,
    )  # fmt: skip
    assert np.abs(plan.to_dense() - truth).sum() < 2e-3


@pytest.mark.parametrize("divergence", ["kl", "l2"])
def test_unbalanced_plans_equal_those_of_fugw(divergence):
    mappings = pytest.importorskip("fugw.mappings")
    (dx, dy, _), features = problem(), (mixture(30)[:, :2] / 10, mixture(36, seed=50)[:, :2] / 10)
    plan = solve_gromov(dx, dy, features=features, epsilon=0.05, rho=2, divergence=divergence, tol=1e-4, **RAW)
    half = plan.mean_cost / 2
    n, m = (1, 1) if divergence == "kl" else (30**2, 36**2)
    model = mappings.FUGW(rho=(2 * half * n, 2 * half * m), eps=0.05 * half * n * m, divergence=divergence)
    model.fit(features[0].T, features[1].T, dx, dy, solver="sinkhorn" if divergence == "kl" else "mm", device="cpu")
    assert np.abs(plan.to_dense() - model.pi.numpy()).sum() < 0.01
    assert plan.bound.total == pytest.approx(model.loss["total"][-1], rel=1e-3)


@pytest.mark.parametrize("epsilon", [0, 0.05])
def test_alpha_runs_from_linear_transport_to_gromov_wasserstein(epsilon):
    x, y, features = mixture(40), mixture(50, 3), (mixture(40, 2, seed=1), mixture(50, 2, seed=2))
    ends = [solve_gromov(x, y, features=features, alpha=alpha, epsilon=epsilon, tol=1e-6) for alpha in (0, 1)]
    truths = cf.ot.solve(*features, epsilon=epsilon, tol=1e-6), solve_gromov(x, y, epsilon=epsilon, tol=1e-6)
    for end, truth in zip(ends, truths, strict=True):
        assert np.abs(end.to_dense() - truth.to_dense()).sum() < 1e-4


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine", "geodesic"])
@pytest.mark.parametrize("options", [{"epsilon": 0}, {"epsilon": 0.002}, {"epsilon": 0.002, "rho": 1}], ids=str)
def test_a_rotated_copy_is_recovered(metric, options):
    x, order = mixture(120, 6), np.random.default_rng(0).permutation(120)
    plan = solve_gromov(x[order], 1000 * x @ rotation(6), metric=metric, n_starts=8, **options)
    assert np.mean(plan.to_dense().argmax(1) == order) > 0.97


@pytest.mark.parametrize("turns", [1, 2])
def test_features_settle_the_symmetry_of_a_grid(turns):
    grid = np.indices((9, 9)).reshape(2, -1).T - 4.0
    genes = np.column_stack([grid[:, 0] > 1, (grid[:, 1] > 2) & (grid[:, 0] < 0)]) * 1.0
    turned = 1000 * grid @ np.linalg.matrix_power(np.array([[0, 1], [-1, 0]]), turns)
    plan = solve_gromov(grid, turned, features=(genes, genes), epsilon=0.005)
    assert np.array_equal(plan.to_dense().argmax(1), np.arange(81))


def test_a_symmetric_shape_does_not_stay_at_the_independent_plan():
    angles = np.arange(60) * 2 * np.pi / 60
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    plan = solve_gromov(circle, circle @ rotation(2))
    assert plan.cost < 0.05 * plan.mean_cost
    with pytest.warns(UserWarning, match="no better than the independent"):
        solve_gromov(circle, circle, epsilon=50)


def test_factors_and_matrices_give_one_plan():
    x, y = mixture(300), mixture(280, 20)
    dx, dy = cdist(x, x, "sqeuclidean"), cdist(y, y, "sqeuclidean")
    truth = solve_gromov(x, y, tol=1e-4).to_dense()
    stored, points = cf.ot.MatrixGeometry, cf.ot.FactoredGeometry.of_points
    for sides in ((dx, dy), (stored(dx), stored(dy)), (stored(dx), points(y)), (points(x), stored(dy))):
        assert np.abs(solve_gromov(*sides, metric="precomputed", tol=1e-4).to_dense() - truth).sum() < 5e-3


@pytest.mark.parametrize("epsilon", [1e-1, 1e-2, 1e-3, 1e-4])
def test_integer_distances_give_the_true_cost_of_the_plan(epsilon):
    dx, dy = (np.rint(cdist(z, z)).astype(int) for z in (mixture(267), mixture(250, seed=1)))
    plan = solve_gromov(dx, dy, epsilon=epsilon, **RAW)
    dense = plan.to_dense()
    p, q = dense.sum(1), dense.sum(0)
    assert plan.cost == pytest.approx(p @ dx**2 @ p + q @ dy**2 @ q - 2 * np.sum(dx @ dense @ dy * dense), rel=1e-4)
    assert np.abs(q - 1 / 250).sum() < 2e-3


@settings(phases=[Phase.generate])
@given(st.integers(0, 1000), st.sampled_from([1e-6, 1e6]), st.sampled_from([None, 0.9]), st.floats(0.1, 1))
def test_units_order_and_total_weight_change_nothing(seed, unit, rho, alpha):
    x, y, order = mixture(24, seed=seed), mixture(20, 3, seed), np.random.default_rng(seed).permutation(24)
    options = {"rho": rho, "alpha": alpha, "epsilon": 0.1, "tol": 1e-5}
    plan = solve_gromov(x, y, features=(x[:, :2], y[:, :2]), **options)
    features = unit * x[order, :2], unit * y[:, :2]
    other = solve_gromov(x[order] / unit, y + 100, features=features, a=np.full(24, 4), **options)
    assert np.abs(other.to_dense() / 96 - plan.to_dense()[order]).sum() < 5e-3


@pytest.mark.filterwarnings("ignore:The plan fits no better")
@settings(phases=[Phase.generate])
@given(st.integers(0, 1000), st.integers(1, 12), st.integers(1, 12), st.sampled_from([0, 0.05]), st.booleans())
def test_any_symmetric_matrices_give_a_feasible_plan_and_a_loss_that_is_not_negative(seed, n, m, epsilon, signed):
    rng = np.random.default_rng(seed)
    dx, dy = ((half := rng.random((k, k)) - signed / 2) + half.T for k in (n, m))
    plan = solve_gromov(dx, dy, metric="precomputed", epsilon=epsilon, max_iter=3000)
    assert (reported(plan.loss) >= 0).all()
    assert np.abs(plan.to_dense().sum(0) - 1 / m).sum() + np.abs(plan.to_dense().sum(1) - 1 / n).sum() < 2e-3


def test_features_are_carried_both_ways():
    x, y = mixture(40), mixture(50, 3)
    plan = solve_gromov(x, y, rho=1)
    dense = plan.to_dense()
    np.testing.assert_allclose(plan.barycenters(y), dense @ y / dense.sum(1)[:, None], atol=1e-4)
    np.testing.assert_allclose(plan.T.barycenters(x), dense.T @ x / dense.sum(0)[:, None], atol=1e-4)
    np.testing.assert_allclose(plan.push(x), dense.T @ x, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"rho": 1}, {"rho": 1, "divergence": "l2"}, {"epsilon": 0}], ids=str)
def test_a_sparse_cost_equals_forbidding_the_other_pairs(options):
    dx, dy, cost = problem()
    allowed = np.random.default_rng(0).random(cost.shape) < 0.5
    listed = SparseCost(sparse.csr_matrix(np.where(allowed, cost, 0)))
    plans = [
        solve_gromov(dx, dy, cost=c, **options, **RAW).to_dense() for c in (listed, np.where(allowed, cost, np.inf))
    ]
    assert not plans[0][~allowed].any()
    assert np.abs(plans[0] - plans[1]).sum() < 0.02


@pytest.mark.parametrize("options", [{}, {"n_partners": 10}, {"n_partners": 10, "rho": 1}], ids=str)
def test_a_planted_correspondence_is_found_without_a_square_matrix(options, monkeypatch):
    n, rng = 3200, np.random.default_rng(0)
    monkeypatch.setattr(cf.settings, "memory_budget", 3 * n * n)
    x, order = mixture(n, 15), rng.permutation(n)
    # A sample holds few true pairs, so it can only find the axes that the features or the spread single out.
    x = x * 0.85 ** np.arange(15) if options else x
    k = 8 if options else 2
    features = x[order, :k] + 0.1 * rng.normal(size=(n, k)), x[:, :k]
    plan = solve_gromov(x[order], x @ rotation(15), features=features, epsilon=0.01, **options)
    assert np.mean(plan.to_sparse(1).indices == order) > 0.98
    assert "n_partners" not in options or plan.to_sparse().nnz <= 20 * n


@pytest.mark.parametrize("options", [{}, {"rho": 1}, {"epsilon": 0.2, "rho": 1}, {"epsilon": 0}, {"rank": 8}], ids=str)
def test_large_stored_geometries_end_where_exact_products_would(options, monkeypatch):
    x, y = mixture(520, 8), mixture(540, 8, seed=1)
    dx, dy = cdist(x, x), cdist(y, y)
    plan = solve_gromov(dx, dy, features=(x[:, :2], y[:, :2]), **options, **RAW)
    dense = plan.to_dense()
    p, q = dense.sum(1), dense.sum(0)
    distortion = p @ dx**2 @ p + q @ dy**2 @ q - 2 * np.sum(dx @ dense @ dy * dense)
    assert plan.loss.quadratic == pytest.approx(distortion / 2, abs=1e-4 * plan.mean_cost)
    monkeypatch.setattr("cellferry.ot._gromov.geometry._SKETCH_FROM", 1000)
    truth = solve_gromov(dx, dy, features=(x[:, :2], y[:, :2]), **options, **RAW)
    assert plan.loss.total < truth.loss.total + (0.02 if "rank" in options else 1e-3) * plan.mean_cost


def test_a_start_found_on_a_sample_ends_as_low(monkeypatch):
    x, y = mixture(400), mixture(420, seed=1)
    truth = solve_gromov(x, y, features=(x[:, :2], y[:, :2]))
    monkeypatch.setattr("cellferry.ot._gromov.solve._SAMPLED_ABOVE", 100)
    monkeypatch.setattr("cellferry.ot._gromov.search._SAMPLE", 100)
    assert solve_gromov(x, y, features=(x[:, :2], y[:, :2])).loss.total == pytest.approx(truth.loss.total, rel=1e-3)


def test_labels_are_never_crossed():
    x, y, own, other = mixture(40), mixture(40, seed=3), np.arange(40) % 2, np.arange(40) // 20
    plan = solve_gromov(x, y, cost=PointCloud(x, y).within_labels(own, other), alpha=1)
    assert not plan.to_dense()[own[:, None] != other].any()


def test_points_without_weight_get_no_mass():
    a = np.r_[np.zeros(5), np.ones(35)]
    for options in ({}, {"epsilon": 0}, {"rho": 1}, {"rho": 1, "solver": "mm"}, {"rho": 1, "divergence": "l2"}):
        plan, truth = (
            solve_gromov(x, mixture(30, 3), a=w, **options) for x, w in ((mixture(40), a), (mixture(40)[5:], a[5:]))
        )
        assert plan.marginals[0][:5].max() < 1e-12
        assert plan.loss.total == pytest.approx(truth.loss.total, rel=0.01)


def test_each_limit_warns_and_names_its_remedy():
    x, y = mixture(40), mixture(50, 3)
    with pytest.warns(ConvergenceWarning, match="outer Gromov-Wasserstein loop.* after 2 iterations.*Raise max_iter"):
        plan = solve_gromov(x, y, init=independent(x, y), max_iter=2)
    assert not plan.converged
    assert len(plan.convergence.trace) == len(plan.history) == 2
    with pytest.warns(ConvergenceWarning, match="max_inner_iter"):
        solve_gromov(x, y, epsilon=1e-3, max_iter=3, max_inner_iter=1)


DX, DY, COST = problem(6, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.triu(DX)}, "x must be symmetric"),
        ({"y": DY * np.nan}, "y must be finite"),
        ({"y": COST}, "square"),
        ({"x": sparse.csr_matrix(DX)}, "geodesic_distances"),
        ({"cost": COST.T}, "features or cost have"),
        ({"features": (DX, DY)}, "dimensions"),
        ({"features": (DX, DX), "cost": COST}, "either"),
        ({"a": np.ones(7)}, "one weight for each"),
        ({"alpha": 0.5}, "needs features or cost"),
        ({"cost": COST, "alpha": 2}, "between 0 and 1"),
        ({"solver": "mm"}, "rho for both"),
        ({"rho": 1, "divergence": "l2", "solver": "ibpp"}, "'mm' only"),
        ({"rho": 1, "epsilon": 0, "solver": "sinkhorn"}, "epsilon > 0"),
        ({"rank": 2, "n_partners": 2}, "neither rank"),
        ({"init": COST.T}, "init must be"),
        ({"tol": 0}, "tol must be positive"),
        ({"cost": COST + 1, "rho": 1e-3}, "Raise rho"),
        ({"cost": np.where(np.arange(6)[:, None] == 0, np.inf, COST)}, "forbidden"),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve_gromov(**{"x": DX, "y": DY, "metric": "precomputed"} | options)


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("options", [{"metric": "euclidean"}, {"metric": "geodesic"}, {"rho": 1, "divergence": "l2"}])
def test_dense_work_past_the_budget_is_refused(options):
    with pytest.raises(cf.MemoryBudgetError):
        solve_gromov(mixture(300), mixture(300), **options)


def test_the_barycenter_of_copies_is_their_mean():
    x, rng = mixture(60), np.random.default_rng(0)
    genes, orders = 3 * rng.normal(size=(60, 6)), [np.arange(60), rng.permutation(60), rng.permutation(60)]
    noisy = genes + 0.3 * rng.normal(size=(3, 60, 6))
    spaces = [(s + 1) * x[order] @ rotation(4, s) for s, order in enumerate(orders)]
    features = [own[order] for own, order in zip(noisy, orders, strict=True)]
    for metric in ("sqeuclidean", "euclidean"):
        options = {"weights": [2, 1, 1], "epsilon": 0, "learn_geometry": True, "metric": metric}
        centre = cf.ot.gromov_barycenter(spaces, features, **options)
        np.testing.assert_allclose(centre.features, np.average(noisy, axis=0, weights=[2, 1, 1]), atol=1e-8)
        stretch = np.average(np.arange(1, 4) ** (2 if metric == "sqeuclidean" else 1), weights=[2, 1, 1])
        np.testing.assert_allclose(centre.geometry.to_dense(), stretch * cdist(x, x, metric), atol=1e-6)


def test_the_barycenter_descends_as_far_as_pots():
    spaces = [cdist(z, z) / 10 for z in (mixture(n, seed=n) for n in (20, 24, 28))]
    features = [mixture(n, seed=n)[:, :2] / 5 for n in (20, 24, 28)]
    options = {"epsilon": 0, "learn_geometry": True, **RAW}
    centre = cf.ot.gromov_barycenter(spaces, features, **options)
    values, geometry = ot.gromov.fgw_barycenters(20, features, spaces, init_C=spaces[0], init_X=features[0], alpha=0.5)
    pairs = zip(features, spaces, strict=True)
    theirs = np.mean([ot.gromov.fused_gromov_wasserstein2(ot.dist(f, values), d, geometry) for f, d in pairs])
    assert np.diff(centre.losses).max() < 1e-7
    assert centre.losses[-1] < 1.05 * theirs


def test_points_of_a_barycenter_that_no_sample_supports_are_finite_and_flagged():
    samples, template = [mixture(50, seed=s) for s in range(2)], np.vstack([mixture(45, seed=5), mixture(5) + 30])
    with pytest.warns(UserWarning, match="no mass"):
        centre = cf.ot.gromov_barycenter(samples, samples, template=(template, template), rho=0.2)
    assert np.isfinite(centre.features).all()
    assert centre.support[45:].min() < 0.01 < centre.support[:45].min()


def test_a_barycenter_checks_its_samples_and_takes_a_size():
    samples = [mixture(30, seed=s) for s in range(2)]
    assert cf.ot.gromov_barycenter(samples, samples, n_points=8, learn_geometry=True).features.shape == (8, 4)
    with pytest.raises(ValueError, match="Sample 1 has 30 points"):
        cf.ot.gromov_barycenter(samples, [samples[0], samples[1][:, :2]])
    with pytest.warns(ConvergenceWarning, match="barycenter"):
        cf.ot.gromov_barycenter(samples, samples, max_iter=1)


def test_a_barycenter_takes_the_weights_of_its_points_as_one_array():
    samples = [mixture(30, seed=s) for s in range(2)]
    given = cf.ot.gromov_barycenter(samples, samples, sample_weights=np.ones((2, 30)))
    np.testing.assert_allclose(given.features, cf.ot.gromov_barycenter(samples, samples).features)


def test_the_loop_gives_up_on_marginals_that_are_out_of_reach():
    own, other = np.repeat(np.arange(3), [60, 45, 30]), np.repeat(np.arange(3), [30, 45, 60])
    cost = np.where(own[:, None] == other, 1, np.inf)
    with pytest.warns(ConvergenceWarning, match="out of reach"):
        plan = solve_gromov(mixture(135), mixture(135, seed=1), cost=cost, max_iter=40, max_inner_iter=300)
    assert len(plan.history) < 40
