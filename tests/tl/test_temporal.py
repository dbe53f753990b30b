import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import run_python, state_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from time_courses import at, course, unit

import cellferry as cf

WADDINGTON = {"epsilon": 0.05, "rho": (1, 50), "scale": "median", "emphasis": 0, "floor": 0, "tol": 1e-4}


def plan_of(adata, source=0, target=1, **options):
    fitted = cf.tl.temporal_coupling(adata, "day", copy=True, **options)
    return unit(cf.get.coupling(fitted, "temporal", source, target))


def table_of(adata, *span, **options):
    return cf.tl.transition_table(cf.tl.temporal_coupling(adata, "day", copy=True, **options), "type", *span)


def waddington(x, y, growth):
    """Plain scaling iterations on the published objective."""
    cost = cdist(x, y, "sqeuclidean")
    kernel, u, v = np.exp(-cost / np.median(cost) / 0.05) / cost.size, np.ones(len(x)), np.ones(len(y))
    for _ in range(3000):
        u = (growth / len(x) / (kernel @ v)) ** (1 / 1.05)
        v = (growth.mean() / len(y) / (kernel.T @ u)) ** (50 / 50.05)
    return u[:, None] * kernel * v * len(x)


@pytest.mark.parametrize("growth_iters", [1, 3])
def test_waddington_parameters_give_its_plan(growth_iters):
    adata = course()
    adata.obs["rate"] = np.random.default_rng(0).uniform(0.5, 2, adata.n_obs)
    growth = at(adata, 0).obs["rate"].to_numpy() ** 2
    for _ in range(growth_iters):
        expected = waddington(at(adata, 0).X, at(adata, 2).X, growth)
        growth = expected.sum(1)
    plan = plan_of(adata, 0, 2, pairs=[(0, 2)], growth_key="rate", growth_iters=growth_iters, **WADDINGTON)
    assert np.abs(plan - unit(expected)).sum() < 1e-3


def test_the_median_of_many_pairs_is_near_exact():
    from cellferry.steps._temporal import _median_cost

    x, y = np.random.default_rng(0).exponential(size=(2, 1500, 4))
    assert _median_cost(cf.ot.PointCloud(x, y)) == pytest.approx(np.median(cdist(x, y, "sqeuclidean")), rel=3e-4)


def test_types_match_when_their_shares_change():
    apart = dict(zip("AQZ", 8 * np.eye(3), strict=True))
    table = table_of(course([{"A": 160, "Q": 20, "Z": 20}, {"A": 20, "Q": 20, "Z": 160}], centres=apart))
    assert np.diag(table).min() > 0.85  # a balanced plan gives 0.125


@pytest.mark.parametrize("shift", [3, 300])
def test_branches_survive_a_shift_of_the_last_time(shift):
    adata = course([{"P": 90}, {"A": 50, "B": 40}, {"A": 50, "B": 40}])
    adata.X[adata.obs["day"] == 2] += shift * np.array([1, 0.3, 1, 0, 1, 0], np.float32)
    assert np.diag(table_of(adata, 1, 2)).min() > 0.95


def test_every_later_cell_has_an_ancestor():
    adata = course([{"P": 300}, {"P": 280, "Z": 20}])
    received, starved = (plan_of(adata, **options).sum(0) * 300 for options in ({}, {"floor": 0}))
    assert starved.min() < 0.01
    assert received.min() >= 0.1


@pytest.mark.parametrize("day", [0, 1])
def test_an_outlier_changes_little_and_has_answers(day):
    adata = course()
    expected, outlier = table_of(adata, 0, 1), at(adata, day).obs_names[0]
    adata.X[adata.obs_names.get_loc(outlier)] += 1000
    cf.tl.temporal_coupling(adata, "day")
    np.testing.assert_allclose(cf.tl.transition_table(adata, "type", 0, 1), expected, atol=0.05)
    assert np.isfinite(cf.tl.descendants(adata, outlier)[adata.obs["day"] == 2]).all()
    assert np.isfinite(cf.tl.fate_probabilities(adata, "type")).all(axis=None)


@given(st.sampled_from([1e-6, 1, 1e6]), st.integers(0, 99))
def test_units_and_row_order_change_nothing(factor, seed):
    adata = course(seed=seed)[:120].copy()
    other = adata[::-1].copy()
    other.X = other.X * np.float32(factor)
    assert np.abs(plan_of(other, use_rep="X")[::-1, ::-1] - plan_of(adata, use_rep="X")).sum() < 1e-3


@pytest.mark.parametrize("sizes", [(1, 1), (1, 50), (50, 1), (2, 3), (3, 2000)])
def test_tiny_and_unequal_times(sizes):
    adata = course([{"P": sizes[0]}, {"A": sizes[1]}], dims=60)
    cf.tl.temporal_coupling(adata, "day")
    assert cf.get.coupling(adata, "temporal", 0, 1).converged
    assert cf.tl.transition_table(adata, "type").to_numpy() == pytest.approx(1)
    assert np.isfinite(cf.tl.interpolate_time(adata, 0.5).X).all()


def test_each_pair_gets_its_own_pca_from_any_kind_of_matrix(tmp_path):
    adata = course()
    loadings = np.random.default_rng(0).normal(0, 0.12, (6, 80))
    counts = np.random.default_rng(1).poisson(3 * np.exp(adata.X @ loadings))
    adata = ad.AnnData(counts, adata.obs)
    expected = plan_of(adata[adata.obs["day"] < 2])
    ad.AnnData(sparse.csr_matrix(counts), adata.obs).write_h5ad(tmp_path / "a.h5ad")
    backed = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    for other in (adata[:], ad.AnnData(sparse.csc_matrix(counts), adata.obs), backed):
        cf.tl.temporal_coupling(other, "day")
        assert np.abs(unit(cf.get.coupling(other, "temporal", 0, 1)) - expected).sum() < 1e-3
    assert not adata.uns


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (["2", "10", "30"], object),
        (["2", "10", "30"], "category"),
        ([0.1, 0.2, 0.7], np.float32),
        ([-1, 0, 5], "Int64"),
        (["naive", "8h/$", "1d"], pd.CategoricalDtype(["naive", "unused", "8h/$", "1d"], ordered=True)),
    ],
)
def test_kinds_of_time(values, dtype):
    adata = course()
    expected = plan_of(adata, 1, 2)
    adata.obs["day"] = adata.obs["day"].map(dict(enumerate(values))).astype(dtype)
    as_stored = [next(iter(adata.obs["day"][adata.obs["day"] == value])) for value in values]
    np.testing.assert_allclose(plan_of(adata, *values[1:]), expected)
    np.testing.assert_allclose(plan_of(adata, *as_stored[1:]), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda day: day * 0, "only one time"),
        (lambda day: day.where(day > 0), "missing .* 90 cells"),
        (lambda day: "d" + day.astype(str), "ambiguous.*ordered=True"),
        (lambda day: (day * 5).astype(str).astype("category").cat.as_ordered(), "not that of the numbers"),
        (lambda day: day.map({0: "0", 1: "1", 2: "1.0"}), "two ways"),
        (lambda day: day + np.linspace(0, 0.5, len(day)), "Bin it"),
    ],
)
def test_unclear_times_are_refused(change, message):
    adata = course()
    adata.obs["day"] = change(adata.obs["day"])
    with pytest.raises(ValueError, match=message):
        cf.tl.temporal_coupling(adata, "day")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": [(0, 7)]}, "no cells at time 7"),
        ({"pairs": [(1, 0)]}, "earlier, later"),
        ({"pairs": (0, 1)}, "list of pairs"),
        ({"condition_key": "day"}, "no pair of times"),
        ({"growth_key": "day"}, "positive factor.* 90 cells"),
        ({"growth_key": "temporal_growth"}, "overwrite"),
        ({"forbidden": [("A", "P")]}, "both or neither"),
        ({"forbidden": [("A", "X")], "label_key": "type"}, "'X' not found"),
        ({"forbidden": {"P": [*"PABQ"], "Q": [*"PABQ"]}, "label_key": "type"}, "forbidden"),
        ({"epsilon": 0}, "epsilon"),
        ({"floor": 2}, "floor"),
    ],
)
def test_a_failed_call_says_why_and_changes_nothing(options, message):
    adata = course()
    before = state_of(adata)
    with pytest.raises((ValueError, KeyError), match=message):
        cf.tl.temporal_coupling(adata, "day", **options)
    assert state_of(adata) == before


def test_a_short_solve_names_its_pair():
    with pytest.warns(cf.ot.ConvergenceWarning, match="Time 0 → 1: .*residual.*max_iter"):
        cf.tl.temporal_coupling(course(), "day", pairs=[(0, 1)], max_iter=1, tol=1e-6)


def test_conditions_are_coupled_apart_along_their_own_times():
    first, second = course(arm="wt"), course(seed=1, arm="k/o")
    second = second[second.obs["day"] != 1]
    adata = ad.concat([first, second])
    cf.tl.temporal_coupling(adata, "day", condition_key="arm")
    np.testing.assert_allclose(unit(cf.get.coupling(adata, "temporal", 0, 1, condition="wt")), plan_of(first))
    np.testing.assert_allclose(unit(cf.get.coupling(adata, "temporal", 0, 2, condition="k/o")), plan_of(second, 0, 2))
    np.testing.assert_allclose(cf.tl.transition_table(adata, "type", condition="k/o"), table_of(second))
    assert np.isfinite(cf.tl.fate_probabilities(adata, "type")).all(axis=None)


def test_growth_is_learned_and_a_balanced_plan_keeps_its_prior():
    adata = course([{"A": 100, "Q": 100}, {"A": 160, "Q": 40}])
    adata.obs["day"] *= 2
    errors = []
    for growth_iters in (1, 5):
        cf.tl.temporal_coupling(adata, "day", growth_iters=growth_iters)
        growth = (at(adata, 0).obs["temporal_growth"] ** 2).groupby(adata.obs["type"], observed=True).mean()
        errors.append(np.abs(growth - [1.6, 0.4]).max())
    assert errors[1] < 0.03 < errors[0] < 0.25
    assert at(adata, 2).obs["temporal_growth"].isna().all()
    adata.obs["rate"] = np.where(adata.obs["type"] == "A", 1.5, 0.9)
    cf.tl.temporal_coupling(adata, "day", growth_key="rate", rho=None)
    np.testing.assert_allclose(at(adata, 0).obs["temporal_growth"], at(adata, 0).obs["rate"], rtol=1e-3)


def test_daily_rates_on_a_clock_of_minutes_warn():
    adata = course([{"P": 100}, {"P": 100}], rate=np.random.default_rng(0).uniform(0.5, 2, 200))
    adata.obs["day"] *= 1440
    with pytest.warns(UserWarning, match="per unit of time"):
        cf.tl.temporal_coupling(adata, "day", growth_key="rate")


def test_forbidden_transitions_get_no_mass():
    near = {"P": (0, 0, 0), "A": (1.5, 0, 0), "Z": (0, 2, 0)}
    adata = course([{"P": 30, "A": 70}, {"P": 70, "A": 30}], centres=near)
    assert table_of(adata).loc["A", "P"] > 0.2
    assert table_of(adata, label_key="type", forbidden={"A": "P"}).loc["A", "P"] == 0
    adata = course([{"P": 30, "A": 7}, {"P": 40}], centres=near)
    with pytest.warns(UserWarning, match="7 earlier and 0 later cells have no possible partner"):
        cf.tl.temporal_coupling(adata, "day", label_key="type", forbidden=[("A", "P")])
    assert cf.tl.fate_probabilities(adata, "type")["P"].isna().equals(adata.obs["type"] == "A")


def hidden_lineages():
    """Three lineages whose expression differs too little to follow them."""
    faint = {"A": (0, 0, 0), "B": (0.7, 0, 0), "Q": (0, 0.7, 0)}
    return course([{"A": 70, "B": 40, "Q": 20}] * 2, centres=faint)


def test_clones_bind_their_cells():
    adata = hidden_lineages()
    adata.obs["clone"] = adata.obs["type"].astype(object)
    adata.obs.loc[adata.obs_names[:5], "clone"] = [None, None, None, "alone", "too"]
    assert np.diag(table_of(adata)).mean() < 0.6
    assert np.diag(table_of(adata, clone_key="clone")).min() > 0.9


def test_positions_in_any_frame_and_barcodes_in_any_alphabet_help():
    adata, rng = hidden_lineages(), np.random.default_rng(0)
    kind, later = adata.obs["type"].cat.codes.to_numpy(), (adata.obs["day"] == 1).to_numpy()
    xy = np.array([[0, 0], [4, 0], [0, 9]])[kind] + rng.normal(0, 0.3, (adata.n_obs, 2))
    adata.obsm["xy"] = np.where(later[:, None], xy[:, ::-1] * 1000 + 50, xy)
    scars = np.array([[1, 1, 1, 0, 0, 0, 0, 0], [1, 1, 2, 3, 0, 0, 0, 0], [0, 4, 0, 0, 5, 5, 5, 5]])[kind]
    scars = np.where(later[:, None], scars[:, ::-1] * 7, scars)
    adata.obsm["scars"] = np.where(rng.random(scars.shape) < 0.05, -1, scars)
    for options in ({"spatial_key": "xy"}, {"barcode_key": "scars"}):
        assert np.diag(table_of(adata, **options)).mean() > 0.85


@pytest.mark.parametrize("sizes", [(1, 2), (60, 70)])
def test_a_fused_plan_keeps_its_mass_when_every_move_is_long(sizes):
    adata = course([{"A": sizes[0]}, {"Z": sizes[1]}])
    adata.obsm["xy"] = adata.X[:, 3:5].copy()
    assert plan_of(adata, spatial_key="xy").sum(0).min() >= 0.1 / sizes[1]


def test_wide_priors_are_stored_in_linear_memory():
    adata, rng = course(dims=50), np.random.default_rng(0)
    adata.obsm["scars"] = pd.DataFrame(rng.integers(-1, 9, (adata.n_obs, 20)), adata.obs_names).rename(columns=str)
    adata.obsm["xy"] = rng.random((adata.n_obs, 2))
    options = {"barcode_key": "scars", "spatial_key": "xy", "label_key": "type", "forbidden": [("A", "B")]}
    table = table_of(adata, 1, 2, **options)
    assert table.loc["A", "B"] == 0
    assert table.loc["Q", "Q"] > 0.9


def test_barcode_distances_count_scars():
    from cellferry.steps._temporal import barcode_points

    barcodes = np.random.default_rng(0).integers(0, 4, (40, 5))
    a, b = barcodes[:, None], barcodes[None]
    points = barcode_points(barcodes)
    expected = ((a != b) * ((a > 0).astype(int) + (b > 0))).sum(2)
    np.testing.assert_allclose(cdist(points, points, "sqeuclidean"), expected, atol=1e-3)


def test_everything_works_from_a_shuffled_file_in_a_new_process(tmp_path):
    adata = course()
    adata.obs["day"] = pd.Categorical.from_codes(adata.obs["day"], ["b", "a/1", "c"], ordered=True)
    cf.tl.temporal_coupling(adata, "day", label_key="type", forbidden={"A": ["P", "B"]})
    adata[np.random.default_rng(0).permutation(adata.n_obs)].copy().write_h5ad(tmp_path / "a.h5ad")
    calls = """[
        cf.tl.fate_probabilities(adata, "type").sort_index(),
        cf.tl.ancestors(adata, "A", "type", time="c").sort_index(),
        cf.tl.transition_flows(adata, "type", n_boot=10)[["share", "low"]],
        cf.tl.transition_entropy(adata).sort_index(),
        cf.tl.gene_trends(adata, "P", "type", time="b")["mean"], cf.tl.driver_genes(adata, "A", "type", time="c"),
        cf.tl.interpolate_time(adata, 0.5).X]"""
    path = str(tmp_path / "a.h5ad")
    read = f"import anndata, numpy, cellferry as cf; adata = anndata.read_h5ad({path!r})"
    run_python(f"{read}; numpy.savez({path!r}, *{calls})")
    for found, expected in zip(np.load(f"{path}.npz").values(), eval(calls), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    with pytest.raises(ValueError, match="not dropped"):
        cf.tl.transition_table(adata[5:], "type")
