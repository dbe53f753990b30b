import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from time_courses import at, course, unit

import cellferry as cf
from cellferry.ot._rows import draw_pairs

START = {"P": 60, "Q": 30}


def forked(trunk=1, label="start"):
    """One sample at each time of the trunk, and then three mice in each arm, which favour different fates."""
    parts = [course([START] * trunk, arm=label, mouse="first")]
    for mouse in range(6):
        later = {"A": 30, "B": 10 + mouse, "Q": 20} if mouse < 3 else {"A": 5 + mouse, "B": 30, "Q": 20}
        arm = "wt" if mouse < 3 else "ko"
        parts.append(course([{}] * trunk + [later], mouse + 1, arm=arm, mouse=f"m{mouse}"))
    return ad.concat(parts)


def alone(adata, arm, trunk=1):
    return cf.tl.temporal_coupling(adata[(adata.obs["arm"] == arm) | (adata.obs["day"] < trunk)], "day", copy=True)


@pytest.mark.parametrize(
    ("trunk", "label", "until"), [(1, "start", None), (1, None, None), (1, "wt", 0), (2, "dox", "1")]
)
def test_conditions_share_their_start(trunk, label, until, tmp_path):
    adata = forked(trunk, label)
    adata.obs["arm"] = adata.obs["arm"].astype("category")
    cf.tl.temporal_coupling(adata, "day", condition_key="arm", shared_until=until)
    adata[::-1].copy().write_h5ad(tmp_path / "a.h5ad")
    adata = ad.read_h5ad(tmp_path / "a.h5ad")
    arms, first = {arm: alone(adata, arm, trunk) for arm in ("wt", "ko")}, at(adata, 0).obs_names
    for arm, own in arms.items():
        found = cf.tl.transition_table(adata, "type", condition=arm)
        np.testing.assert_allclose(found, cf.tl.transition_table(own, "type"), atol=1e-4)
    for read in (lambda a: a.obs["temporal_growth"], cf.tl.transition_entropy):
        np.testing.assert_allclose(read(adata)[first], sum(read(own)[first] for own in arms.values()) / 2, rtol=1e-3)
    fates = [cf.tl.fate_probabilities(own, "type").loc[first] for own in arms.values()]
    np.testing.assert_allclose(cf.tl.fate_probabilities(adata, "type").loc[first], sum(fates) / 2, atol=0.05)
    only = (adata.obs["type"] == "A") & (adata.obs["arm"] == "ko")
    np.testing.assert_allclose(
        cf.tl.ancestors(adata, only)[first], cf.tl.ancestors(arms["ko"], "A", "type")[first], atol=1e-5
    )
    for coupling in cf.get.cellrank_couplings(adata)["couplings"].values():
        np.testing.assert_allclose(coupling.X.sum(1), 1)


def test_conditions_with_one_starting_sample_are_compared_and_its_cells_count_once():
    adata = cf.tl.temporal_coupling(forked(), "day", condition_key="arm", copy=True)
    table = cf.tl.compare_transitions(adata, "type", conditions=("wt", "ko"), sample_key="mouse")
    table = table.set_index(["source", "target"])
    assert table.loc[("P", "B"), "pval"] < 0.01
    assert table.loc[("Q", "Q"), "pval"] > 0.3
    assert cf.tl.driver_genes(adata, "Q", "type", time=1)["score"].abs().max() < np.sqrt(90)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition_key": "arm"}, "pass their last time as shared_until"),
        ({"shared_until": 0}, "needs condition_key"),
        ({"condition_key": "arm", "shared_until": 2}, "earlier than the last"),
    ],
)
def test_an_unclear_start_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cf.tl.temporal_coupling(forked(2, None), "day", **options)


def test_labels_that_are_pure_luck_have_no_drivers():
    """Few later cells descend from many similar ones, which all inherit the luck of their labels."""
    calls = 0
    for seed in range(5):
        adata = course([{"P": 600, "Q": 600}, {"P": 30, "Q": 30}], seed)
        adata.obs["coin"] = np.random.default_rng(seed).integers(2, size=adata.n_obs)
        cf.tl.temporal_coupling(adata, "day")
        calls += (cf.tl.driver_genes(adata, 1, "coin", time=1)["pval_adj"] < 0.01).sum()
    assert calls <= 1


def test_the_false_discovery_rate_holds_where_the_null_genes_are_in_the_pca():
    true, false = 0, 0
    for seed in range(4):
        rng, day = np.random.default_rng(seed), np.repeat([0, 1, 2], 600)
        fate, means = rng.random(1800) < 0.4, np.tile(np.exp(rng.normal(-0.5, 1, 1000)), (1800, 1))
        means[:, :50] *= np.exp((fate[:, None] == (np.arange(50) < 25)) * (day[:, None] + 1) / 3)
        adata = ad.AnnData(np.log1p(rng.poisson(means)), pd.DataFrame({"day": day, "fate": fate}).rename(index=str))
        cf.tl.temporal_coupling(adata, "day")
        found = cf.tl.driver_genes(adata, "True", "fate", time=2).query("pval_adj < 0.05").index.astype(int)
        true, false = true + (found < 50).sum(), false + (found >= 50).sum()
    assert true > 150
    assert false < 0.05 * (true + false)


def test_a_fused_plan_with_only_long_moves_keeps_its_mass():
    adata = course([{"A": 60}, {"Z": 70}])
    adata.obsm["xy"] = adata.X[:, 3:5].copy()
    with pytest.warns(UserWarning, match="rho counts"):
        cf.tl.temporal_coupling(adata, "day", spatial_key="xy", rho=0.05)
    assert unit(cf.get.coupling(adata, "temporal", 0, 1)).sum(0).min() >= 0.1 / 70


def test_a_fused_term_of_no_weight_changes_nothing():
    adata = course()
    adata.obsm["xy"] = adata.X[:, 3:5].copy()
    fits = (cf.tl.temporal_coupling(adata, "day", copy=True, **own) for own in ({}, {"spatial_key": "xy", "alpha": 0}))
    pd.testing.assert_frame_equal(*(cf.tl.transition_table(fit, "type") for fit in fits))


def test_a_sampled_plan_takes_little_memory_and_draws_only_its_own_pairs(monkeypatch):
    monkeypatch.setattr(cf.settings, "near_linear_above", 0)
    monkeypatch.setattr("cellferry.ot._near_linear._CHECKED_POINTS", 64)  # their memory has a fixed limit
    adata = course([{"P": 5000, "Q": 3000}, {"A": 3500, "B": 1500, "Q": 3000}], dims=30)
    options = {"use_rep": "X_pca", "epsilon": 0.05, "label_key": "type", "forbidden": {"Q": "B"}}
    cf.tl.temporal_coupling(adata, "day", **options)
    tracemalloc.start()
    cf.tl.temporal_coupling(adata, "day", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * adata.X.nbytes
    plan = cf.get.coupling(adata, "temporal", 0, 1)
    rows, columns = draw_pairs(plan, 0, 20_000, np.random.default_rng(0))
    tiles, later = plan.plan.problem.cost.tiles, at(adata, 1).X
    assert np.asarray(tiles.weights[tiles.rows[plan.rows[rows]], tiles.columns[plan.columns[columns]]]).all()
    residuals = later[columns] - plan.barycenters(later)[rows]
    assert np.abs(residuals.mean(0)).max() < 0.05
    assert np.abs(residuals.T @ at(adata, 0).X[rows] / len(rows))[3:, 3:].max() < 0.02


def test_labels_come_in_the_order_of_the_other_tables():
    adata = course()
    adata.obs["cluster"] = adata.obs["type"].map({"A": "c10", "B": "c2"}).astype(object)
    cf.tl.temporal_coupling(adata, "day")
    assert list(cf.tl.transition_table(adata, "cluster")) == ["c2", "c10", "NA"]
