import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import state_of
from scipy import sparse, stats
from time_courses import at, by_rows, course, unit

import cellferry as cf
from cellferry.ot._rows import draw_pairs, row_entropies
from cellferry.steps._significance import adjusted


@pytest.fixture(scope="module")
def adata():
    return cf.tl.temporal_coupling(course(), "day", copy=True)


@pytest.fixture(scope="module")
def plans(adata):
    return [unit(cf.get.coupling(adata, "temporal", day, day + 1)) for day in (0, 1)]


def members(adata, day):
    return pd.get_dummies(at(adata, day).obs["type"].astype(str)).astype(float)


def test_ancestors_and_descendants_are_products_of_the_plans(adata, plans):
    day, before = adata.obs["day"], state_of(adata)
    found = cf.tl.ancestors(adata, "A", "type", time=2)
    np.testing.assert_allclose(found[day == 0], unit(plans[0] @ plans[1] @ members(adata, 2)["A"].values), atol=1e-6)
    np.testing.assert_allclose(found.groupby(day).sum(), 1)
    assert found[(day == 0) & (adata.obs["type"] == "P")].sum() > 0.99
    found = cf.tl.descendants(adata, at(adata, 1).obs_names[:2])
    np.testing.assert_allclose(found[day == 2], unit(plans[1][:2].sum(0)), atol=1e-6)
    assert found[day == 0].isna().all()
    mask = adata.obs_names.to_series().isin(at(adata, 1).obs_names[:2])
    assert cf.tl.descendants(adata, mask[::-1]).equals(found)
    assert state_of(adata) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: cf.tl.ancestors(a, "A", "type"), "several times: '1', '2'"),
        (lambda a: cf.tl.ancestors(a, "A", "type", time=0), "no coupled cells at time '0'"),
        (lambda a: cf.tl.ancestors(a, [], "type"), "no coupled cells"),
        (lambda a: cf.tl.ancestors(a, np.zeros(a.n_obs, bool)), "no coupled cells"),
        (lambda a: cf.tl.ancestors(a, "X", "type"), "'X' not found"),
        (lambda a: cf.tl.ancestors(a, "A"), "pass label_key"),
        (lambda a: cf.tl.ancestors(a, "P", "type", time=0), "No plan ends"),
        (lambda a: cf.tl.fate_probabilities(a, "type", time=5), "no cells at time 5"),
        (lambda a: cf.tl.transition_table(a, "type", 2, 1), "must be earlier"),
        (lambda a: cf.tl.transition_table(a, "type", condition="wt"), "no condition"),
        (lambda a: cf.tl.transition_flows(a, "type", sample_key="day"), "one sample"),
        (lambda a: cf.tl.gene_trends(a, "A", "type", time=2, genes=["nope"]), "lacks 'nope'"),
        (lambda a: cf.tl.driver_genes(a, [*"ABQ"], "type", time=2), "the same for all"),
        (lambda a: cf.tl.interpolate_time(a, 3), "within a coupled pair"),
    ],
)
def test_mistakes_are_named(adata, call, message):
    with pytest.raises((ValueError, KeyError), match=message):
        call(adata)


def test_fates_and_tables_are_products_of_the_plans(adata, plans):
    masses = plans[0] @ plans[1] @ members(adata, 2).values
    fates = cf.tl.fate_probabilities(adata, "type")
    np.testing.assert_allclose(fates[adata.obs["day"] == 0], by_rows(masses), atol=1e-5)
    np.testing.assert_array_equal(fates[adata.obs["day"] == 2], members(adata, 2))
    table = members(adata, 0).values.T @ masses
    for normalize, expected in (("rows", by_rows(table)), ("columns", by_rows(table.T).T), ("all", unit(table))):
        np.testing.assert_allclose(cf.tl.transition_table(adata, "type", normalize=normalize), expected, atol=1e-5)


def test_a_split_of_70_to_30_reads_so_with_any_labels():
    adata = course([{"P": 200, "Q": 100}, {"A": 140, "B": 60, "Q": 100}])
    adata.obs["origin"] = adata.obs["type"].map({"P": "stem"}).astype(object)
    cf.tl.temporal_coupling(adata, "day")
    table = cf.tl.transition_table(adata, "origin", target_label_key="type")
    np.testing.assert_allclose(table.loc[["stem", "NA"]], [[0.7, 0.3, 0], [0, 0, 1]], atol=0.03)
    assert (table.index.name, table.columns.name) == ("source: origin at 0", "target: type at 1")
    assert "rows sum to 1" in table.attrs["values"]


def test_a_direct_plan_is_preferred_and_a_gap_is_an_error():
    adata = cf.tl.temporal_coupling(course(), "day", pairs=[(0, 1), (1, 2), (0, 2)], copy=True)
    direct = members(adata, 0).values.T @ unit(cf.get.coupling(adata, "temporal", 0, 2)) @ members(adata, 2).values
    np.testing.assert_allclose(cf.tl.transition_table(adata, "type"), by_rows(direct), atol=1e-5)
    cf.tl.temporal_coupling(adata, "day", pairs=[(1, 2)])
    with pytest.raises(ValueError, match="No chain"):
        cf.tl.transition_table(adata, "type", 0, 2)


def test_flows_cover_all_times_with_binomial_intervals(adata):
    flows = cf.tl.transition_flows(adata, "type")
    assert flows.groupby(["source_time", "target_time"]).size().to_dict() == {(0, 1): 8, (1, 2): 12}
    np.testing.assert_allclose(flows["share"][:8], cf.tl.transition_table(adata, "type", 0, 1).to_numpy().ravel())
    split = cf.tl.temporal_coupling(course([{"P": 300}, {"P": 200}, {"A": 140, "B": 60}]), "day", copy=True)
    row = cf.tl.transition_flows(split, "type", 0, 2, n_boot=200).iloc[0]
    assert row["high"] - row["low"] == pytest.approx(2 * 1.96 * np.sqrt(0.7 * 0.3 / 200), rel=0.15)


@pytest.mark.parametrize("rho", [0.5, None])
def test_errors_are_those_of_solving_again_with_each_replicate_a_little_heavier(rho):
    adata = course(centres={"P": (0, 0, 0), "A": (1, 1, 0), "B": (1, -1, 0), "Q": (0, 0, 1)})
    adata.obs["mouse"] = np.digitize(adata.X[:, 1] + np.sin(np.arange(adata.n_obs)), [-0.5, 0.5])
    cf.tl.temporal_coupling(adata, "day", epsilon=0.1, rho=rho, floor=0, emphasis=0, use_rep="X_pca", tol=1e-4)
    days = [at(adata, day) for day in range(3)]

    def table(weights):
        own = [weights[cells.obs["mouse"]] for cells in days]
        masses = members(adata, 0).to_numpy().T * own[0]
        for x, y, a, b in zip(days, days[1:], own, own[1:], strict=False):
            cost = ((x.X[:, None] - y.X) ** 2).sum(2, dtype=float)
            epsilon = 0.1 * (x.X.var(0).sum() + y.X.var(0).sum())
            damping = 1 if rho is None else 1 / (1 + epsilon / (rho * cost.mean()))
            kernel, v = np.exp(-cost / epsilon), unit(b)
            for _ in range(300):
                u = unit(a) / (kernel @ v) ** damping
                v = unit(b) / (u @ kernel) ** damping
            masses = masses @ ((u / a)[:, None] * kernel * v)
        return by_rows(masses @ members(adata, 2).to_numpy())

    slopes = [(table(1 + 1e-4 * heavier) - table(np.ones(3))) / 1e-4 for heavier in np.eye(3)]
    flows = cf.tl.transition_flows(adata, "type", 0, 2, sample_key="mouse")
    np.testing.assert_allclose(flows["share"], table(np.ones(3)).ravel(), atol=1e-3)
    errors = np.sqrt(np.square(slopes).sum(0) * 3 / 2).ravel()
    np.testing.assert_allclose(flows["high"], np.minimum(flows["share"] + stats.t.ppf(0.975, 2) * errors, 1), rtol=0.02)


def replicates(shift, seed):
    """Four samples in each of two conditions, whose share of fate A varies from sample to sample."""
    rng, parts = np.random.default_rng(seed), []
    for sample in range(8):
        n = rng.binomial(100, 0.5 + shift * (sample >= 4) + rng.normal(0, 0.05))
        sizes = [{"P": 40}, {"A": n, "B": 100 - n}]
        parts.append(course(sizes, 8 * seed + sample, arm="mutant" if sample >= 4 else "wt", mouse=f"m{sample}"))
    return cf.tl.temporal_coupling(ad.concat(parts), "day", condition_key="arm", copy=True)


def test_replicate_intervals_cover_and_comparisons_hold_their_level():
    def pval(adata):
        table = cf.tl.compare_transitions(adata, "type", conditions=("wt", "mutant"), sample_key="mouse")
        return table["pval"][0]

    null = [replicates(0, seed) for seed in range(24)]
    flows = [cf.tl.transition_flows(adata, "type", sample_key="mouse", condition="wt").iloc[0] for adata in null]
    assert np.mean([row["low"] < 0.5 < row["high"] for row in flows]) >= 0.85
    pvals = np.array([pval(adata) for adata in null])
    assert (pvals < 0.05).mean() <= 0.14
    assert 0.3 < np.median(pvals) < 0.7
    assert np.median([pval(replicates(0.2, seed)) for seed in range(7)]) < 0.02


def test_a_fate_that_one_condition_lacks_is_compared():
    parts = [
        course([{"P": 30}, {"A": 20 + s, "B": 20} if s < 3 else {"A": 40}], s, arm=int(s < 3), mouse=s)
        for s in range(6)
    ]
    adata = cf.tl.temporal_coupling(ad.concat(parts), "day", condition_key="arm", copy=True)
    row = cf.tl.compare_transitions(adata, "type", conditions=(1, 0), sample_key="mouse").set_index("target").loc["B"]
    assert row["share"] == 0
    assert row["difference"] < -0.4
    assert row["pval_adj"] < 0.01


@pytest.mark.parametrize("method", ["bh", "by"])
def test_adjusted_p_values_are_scipys(method):
    pvals = np.random.default_rng(0).random(50) ** 4
    found = adjusted(np.append(np.nan, pvals), dependent=method == "by")
    np.testing.assert_allclose(found, [np.nan, *stats.false_discovery_control(pvals, method=method)])


def test_entropy_is_that_of_the_dense_rows(adata, plans):
    for forward, day, plan in ((True, 0, plans[0]), (False, 2, plans[1].T)):
        found = cf.tl.transition_entropy(adata, forward=forward)
        np.testing.assert_allclose(found[adata.obs["day"] == day], stats.entropy(plan, axis=1), atol=1e-3)
        assert found[adata.obs["day"] == 2 - day].isna().all()
    np.testing.assert_allclose(row_entropies(cf.ot.SparseCoupling(plans[0])), stats.entropy(plans[0], axis=1))


@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize("implicit", [True, False])
def test_pairs_are_drawn_as_the_formula_says(share, implicit):
    rng = np.random.default_rng(0)
    coupling = cf.ot.solve(rng.normal(size=(5, 2)), rng.normal(size=(4, 2)), epsilon=0.3, rho=0.5)
    plan, counts = coupling.to_dense(), np.zeros((5, 4))
    np.add.at(counts, draw_pairs(coupling if implicit else cf.ot.SparseCoupling(plan), share, 50_000, rng), 1)
    expected = plan / plan.sum(1, keepdims=True) ** (1 - share) / plan.sum(0) ** share
    np.testing.assert_allclose(unit(counts), unit(expected), atol=0.005)


def test_sampled_plans_serve_every_analysis(monkeypatch):
    sizes = [{"P": 4000, "Q": 2000}, {"A": 2800, "B": 1200, "Q": 1980, "Z": 20}]
    whole = cf.tl.temporal_coupling(course(sizes), "day", epsilon=0.05, copy=True)
    monkeypatch.setattr(cf.settings, "near_linear_above", 0)
    tiled = cf.tl.temporal_coupling(whole, "day", epsilon=0.05, copy=True)
    plan = cf.get.coupling(tiled, "temporal", 0, 1)
    assert plan.convergence.pairs_kept < 0.5
    assert plan.marginals[1].min() >= 0.1 * plan.marginals[1].mean()
    flows = cf.tl.transition_flows(tiled, "type", n_boot=10)
    np.testing.assert_allclose(flows["share"], cf.tl.transition_flows(whole, "type")["share"], atol=0.01)
    assert (flows["high"] - flows["low"]).max() < 0.08
    assert (cf.tl.transition_entropy(tiled) - cf.tl.transition_entropy(whole)).abs().mean() < 0.1
    kinds = tiled.obs["type"][cf.tl.interpolate_time(tiled, 1).obs["target_cell"]].value_counts()
    np.testing.assert_allclose(kinds[[*"ABQ"]], [2800, 1200, 1980], rtol=0.08)


def test_interpolated_cells_lie_between_their_pairs(adata):
    new = cf.tl.interpolate_time(adata, 1.25, n_cells=300, genes=["g2", "g0"])
    earlier, later = adata[new.obs["source_cell"].to_numpy()], adata[new.obs["target_cell"].to_numpy()]
    assert (set(earlier.obs["day"]), set(later.obs["day"]), set(new.obs["day"])) == ({1}, {2}, {1.25})
    np.testing.assert_allclose(new.obsm["X_pca"], 0.75 * earlier.X + 0.25 * later.X, atol=1e-5)
    np.testing.assert_allclose(new.X, new.obsm["X_pca"][:, [2, 0]], atol=1e-5)
    assert np.mean((earlier.obs["type"] == "Q").to_numpy() == (later.obs["type"] == "Q").to_numpy()) > 0.98


def test_gene_trends_are_weighted_moments_of_normalised_counts(adata):
    counted = adata.copy()
    counts = np.random.default_rng(0).poisson(np.exp(adata.X / 3)) + np.eye(6, dtype=int)[0]
    counted.layers["counts"] = sparse.csr_matrix(counts)
    logged = np.log1p(counts / counts.sum(1, keepdims=True) * np.median(counts.sum(1)))
    trends = cf.tl.gene_trends(counted, "A", "type", time=1, genes="g1", layer="counts").set_index("time")
    weights = cf.tl.ancestors(adata, "A", "type", time=1).fillna(cf.tl.descendants(adata, "A", "type", time=1))
    for day in range(3):
        values, own = logged[adata.obs["day"] == day, 1], weights[adata.obs["day"] == day]
        expected = np.average(values, weights=own), np.sqrt(np.cov(values, aweights=own, bias=True))
        np.testing.assert_allclose(trends.loc[day, ["mean", "std"]].astype(float), expected, rtol=1e-4)


def test_drivers_are_found_and_the_false_discovery_rate_holds():
    """The fate is rare and the null genes are sparse, which defeats the textbook test of a correlation."""
    base, rng = course([{"A": 15, "Q": 285}, {"A": 15, "Q": 285}, {"A": 15, "Q": 285}]), np.random.default_rng(0)
    nulls = rng.poisson(np.geomspace(0.005, 2, 2000), (base.n_obs, 2000))
    drivers = rng.poisson(np.where(base.obs["type"] == "A", 4, 0.3)[:, None], (base.n_obs, 20))
    clock = base.obs["day"].to_numpy()[:, None] + rng.random((base.n_obs, 1))
    x = sparse.csr_matrix(np.log1p(np.hstack([drivers, clock, np.zeros((base.n_obs, 1)), nulls])))
    adata = cf.tl.temporal_coupling(ad.AnnData(x, base.obs, obsm=base.obsm), "day", use_rep="X_pca", copy=True)
    table = cf.tl.driver_genes(adata, "A", "type", time=2)
    found = table.index[table["pval_adj"] < 0.05].astype(int)
    assert set(range(20)) <= set(found)
    assert len(found) <= 22
    assert 20 not in found
    assert np.isnan(table.loc["21", "pval"])
    first = (adata.obs["day"] == 0).to_numpy()
    expected = stats.pearsonr(x[first, 0].toarray().ravel(), cf.tl.fate_probabilities(adata, "type")["A"][first])[0]
    assert cf.tl.driver_genes(adata, "A", "type", time=2, source=0).loc["0", "correlation"] == pytest.approx(expected)


def test_cellrank_gets_sparse_rows_that_sum_to_one(adata, plans):
    before = state_of(adata), adata.obs["day"].dtype
    arguments = cf.get.cellrank_couplings(adata, n_partners=5)
    coupling, top = arguments["couplings"][0, 1], np.sort(by_rows(plans[0]))[:, -5:]
    assert coupling.X.nnz == 5 * coupling.n_obs
    np.testing.assert_allclose(np.sort(coupling.X.toarray())[:, -5:], by_rows(top), atol=1e-4)
    np.testing.assert_allclose(coupling.obs["mass_kept"], top.sum(1), atol=1e-4)
    assert np.shares_memory(arguments["adata"].X, adata.X)
    assert (state_of(adata), adata.obs["day"].dtype) == before
    with pytest.raises(ValueError, match="each time coupled to the next"):
        cf.get.cellrank_couplings(cf.tl.temporal_coupling(adata, "day", pairs=[(0, 2)], copy=True))


def test_the_real_cellrank_takes_them():
    cellrank = pytest.importorskip("cellrank")
    adata = ad.concat([course(arm="wt"), course(seed=1, arm="ko")])
    adata.obs["day"] = adata.obs["day"].map({0: "2", 1: "10", 2: "11"})
    cf.tl.temporal_coupling(adata, "day", condition_key="arm")
    kernel = cellrank.kernels.RealTimeKernel(**cf.get.cellrank_couplings(adata))
    matrix = kernel.compute_transition_matrix(self_transitions="diagonal").transition_matrix
    fates = cf.tl.fate_probabilities(adata, "type", time=10)
    found = matrix @ pd.get_dummies(adata.obs["type"])[fates.columns].to_numpy(float)
    first = (adata.obs["day"] == "2").to_numpy()
    np.testing.assert_allclose(found[first], fates[first], atol=1e-4)
