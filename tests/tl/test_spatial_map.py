import tracemalloc

import anndata as ad
import numpy as np
import ot as pot
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mapping_data import correlations, error, gradients, islands
from scipy import sparse
from scipy.optimize import minimize
from sklearn.neighbors import KNeighborsRegressor

import cellferry as cf
from cellferry.ot._costs import FactoredCost
from cellferry.steps._mapping.partners import _cheapest
from cellferry.steps._mapping.places import places


def plan_of(cells, tissue):
    return cf.get.coupling([cells, tissue], "mapping", "cells", "tissue").to_dense()


@pytest.mark.parametrize("dims", [2, 3])
def test_beats_nearest_neighbours_at_genes_and_positions(dims):
    cells, tissue, clean = gradients(dims=dims)
    cf.tl.spatial_map(cells, tissue)
    shown = cells.X[:, :15]
    genes = KNeighborsRegressor(15).fit(shown, cells.X[:, 15:]).predict(tissue.X)
    positions = KNeighborsRegressor(15).fit(tissue.X, tissue.obsm["spatial"]).predict(shown)
    imputed = cf.tl.impute_genes(cells, tissue, cells.var_names[15:]).X
    assert correlations(imputed, clean[:, 15:]).mean() > correlations(genes, clean[:, 15:]).mean()
    assert error(cells) < np.linalg.norm(positions - cells.obsm["truth"], axis=1).mean()
    assert 0.5 < error(cells) / cells.obs["mapping_spread"].mean() < 1.5
    assert (cells.obs["mapping_status"] == "placed").mean() > 0.95
    assert not cells.uns["mapping"]["orientation_open"]


def test_balanced_plan_meets_its_marginals_and_resembles_pots():
    cells, tissue, _ = gradients(n=40, m=30)
    cf.tl.spatial_map(cells, tissue, alpha=0, rho=None, epsilon=0.1)
    plan = plan_of(cells, tissue)
    np.testing.assert_allclose(plan.sum(1), 1 / 40, rtol=0.02)
    np.testing.assert_allclose(plan.sum(0), 1 / 30, rtol=0.02)
    cost = pot.dist(cells.X[:, :15], tissue.X).astype(float)
    assert np.corrcoef(plan.ravel(), pot.sinkhorn([], [], cost / cost.mean(), 0.1).ravel())[0, 1] > 0.9


@pytest.mark.parametrize("assay", ["counts", "intensities", "scaled"])
def test_tissue_from_another_assay(assay):
    cells, tissue, _ = gradients(noise=0.15)
    rng = np.random.default_rng(1)
    levels = np.expm1(tissue.X) * rng.lognormal(0, 0.7, 15)
    depths = rng.lognormal(0, 0.4, (300, 1))
    tissue.X = {
        "counts": rng.poisson(levels * depths),
        "intensities": levels * depths * 731.3,
        "scaled": (tissue.X - tissue.X.mean(0)) / tissue.X.std(0),
    }[assay]
    cells.X = sparse.csr_matrix(rng.poisson(np.expm1(cells.X) * rng.lognormal(0, 0.4, (400, 1))))
    cf.tl.spatial_map(cells, tissue)
    assert error(cells) < 0.13


def test_spots_that_mix_cells_get_their_proportions():
    cells, _ = islands(genes=120)
    rng, kinds = np.random.default_rng(0), cells.obs["type"].cat.codes.to_numpy()
    cells.X = rng.poisson(np.expm1(cells.X))
    xy = np.indices((15, 10)).reshape(2, -1).T
    odds = np.exp(-((xy[:, :1] - [0, 7, 14]) ** 2) / 30)[:, kinds]
    members = np.stack([rng.choice(len(kinds), 8, p=row / row.sum()) for row in odds])
    tissue = ad.AnnData(rng.binomial(cells.X[members].sum(1), 0.2), var=cells.var, obsm={"spatial": xy})
    cf.tl.spatial_map(cells, tissue)
    shares, truth = cf.tl.spot_proportions(cells, tissue, "type"), np.eye(3)[kinds[members]].mean(1)
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    assert correlations(shares.to_numpy(), truth).min() > 0.9
    plain = cf.tl.spot_proportions(cells, tissue, "type", deconvolve=False).to_numpy()
    assert np.abs(shares.to_numpy() - truth).mean() < min(0.13, 0.85 * np.abs(plain - truth).mean())
    assert (cells.obs["mapping_status"] != "absent").all()


def test_types_that_one_side_lacks_are_flagged_and_unknown():
    cells, tissue = islands((80, 80, 80, 0), (70, 70, 0, 70))
    cf.tl.spatial_map(cells, tissue)
    assert ((cells.obs["mapping_status"] == "absent") == (cells.obs["type"] == "t2")).all()
    shared = (tissue.obs["type"] != "t3").to_numpy()
    shares = cf.tl.spot_proportions(cells, tissue, "type")["t2"]
    assert shares[shared].max() < 1e-3
    assert (shares.notna() == shared).all()
    for to, adata, lone in (("tissue", tissue, "t3"), ("cells", cells, "t2")):
        cf.tl.map_labels(cells, tissue, "type", to=to)
        assert list(adata.obs["transferred"]) == ["unknown" if kind == lone else kind for kind in adata.obs["type"]]
        np.testing.assert_allclose(adata.obsm["transferred_probabilities"].sum(1), 1, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:The shared genes")
@pytest.mark.parametrize(
    ("sizes", "shift"),
    [(((240, 30, 30), (30, 30, 240)), 1), (((60,) * 4, (150, 0, 0, 0)), 0), (((200, 200, 8),) * 2, 1)],
)
def test_shares_of_the_types_may_differ(sizes, shift):
    cells, tissue = islands(*sizes)
    tissue.X += shift * np.random.default_rng(0).uniform(0, 3, 20).astype(np.float32)
    cf.tl.spatial_map(cells, tissue)
    assert (
        cf.tl.spot_proportions(cells, tissue, "type").idxmax(axis=1) == tissue.obs["type"].astype(str)
    ).mean() > 0.98
    assert ((cells.obs["mapping_status"] == "absent") != cells.obs["type"].isin(tissue.obs["type"])).mean() > 0.98


@pytest.mark.filterwarnings("ignore:The shared genes")
@pytest.mark.parametrize("seed", range(4))
def test_a_tissue_of_one_type_is_not_shifted_onto_a_commoner_one(seed):
    cells, tissue = islands((60, 60, 200), (150, 0, 0), seed=seed)
    tissue.X += np.random.default_rng(0).normal(0, 0.3, 20).astype(np.float32)
    cf.tl.spatial_map(cells, tissue)
    assert ((cells.obs["mapping_status"] != "absent") == (cells.obs["type"] == "t0")).mean() > 0.98


@pytest.mark.parametrize("gain", [0.4, 1, 3])
def test_a_centred_tissue_is_not_drawn_to_the_dimmest_type(gain):
    cells, tissue = islands()
    cells.X[cells.obs["type"] == "t0"] *= 0.3
    tissue.X[tissue.obs["type"] == "t0"] *= 0.3
    tissue.X = gain * (tissue.X - tissue.X.mean(0))
    cf.tl.spatial_map(cells, tissue)
    assert (cf.tl.spot_proportions(cells, tissue, "type").idxmax(axis=1) == tissue.obs["type"].astype(str)).all()


def test_a_corrected_embedding_keeps_a_batch_of_cells_from_being_absent():
    cells, tissue = islands((160, 160, 160), (70, 70, 0))
    cells.obsm["X_corrected"] = cells.X.copy()
    cells.X[::2] += np.random.default_rng(0).normal(0, 0.5, 60).astype(np.float32)
    cf.tl.spatial_map(cells, tissue, use_rep="X_corrected")
    assert ((cells.obs["mapping_status"] == "absent") == (cells.obs["type"] == "t2")).mean() > 0.98


@pytest.mark.parametrize("seed", range(2))
def test_an_uncorrected_batch_of_cells_is_not_absent_but_its_absent_type_is(seed):
    cells, tissue = islands((160, 160, 160), (70, 70, 0), seed=seed)
    cells.X[::2] += np.random.default_rng(seed).normal(0, 0.5, 60).astype(np.float32)
    cf.tl.spatial_map(cells, tissue)
    assert ((cells.obs["mapping_status"] == "absent") == (cells.obs["type"] == "t2")).mean() > 0.97


def test_names_that_do_not_mean_the_same_genes_warn():
    cells, tissue, _ = gradients(shared=30)
    tissue.X = np.roll(tissue.X, 7, axis=1)
    with pytest.warns(UserWarning, match="do not vary together"):
        cf.tl.spatial_map(cells, tissue)


def test_a_wild_cell_and_spot_leave_the_rest_alone():
    cells, tissue, _ = gradients()
    cells.X, tissue.X = cells.X - 3, tissue.X - 3
    clean = error(cf.tl.spatial_map(cells, tissue, copy=True)[0])
    cells.X[0] = tissue.X[0] = 1000
    cf.tl.spatial_map(cells, tissue)
    assert error(cells[1:]) < 1.1 * clean


@pytest.mark.parametrize("stray", [0, 1e4])
def test_a_type_in_two_places_is_put_in_one_and_reported(stray):
    cells, tissue = islands(in_tissue=(120, 60, 60))
    tissue.obsm["spatial"][np.argmax(tissue.obs["type"] == "t1")] += stray
    tissue.obsm["spatial"][np.flatnonzero(tissue.obs["type"] == "t0")[::2], 0] += 9
    cf.tl.spatial_map(cells, tissue)
    twofold, status = (cells.obs["type"] == "t0").to_numpy(), cells.obs["mapping_status"]
    assert (status[twofold] == "two places").mean() > 0.85
    assert (status[~twofold] == "placed").all()
    both = np.sort([cells.obsm[key][status == "two places", 0] for key in ("X_spatial", "mapping_alternative")], axis=0)
    np.testing.assert_allclose(both.T - [0, 9], 0, atol=0.7)
    assert (
        cells.obs["mapping_spread"][twofold].median() > 4 * cells.obs["mapping_spread"][cells.obs["type"] == "t2"].max()
    )


@given(st.integers(0, 10**6), st.sampled_from([2, 3]), st.sampled_from([1e-4, 1, 1e6]))
def test_position_is_the_geometric_median(seed, dims, unit):
    rng = np.random.default_rng(seed)
    xy, weights = rng.normal(size=(60, dims)), rng.dirichlet(np.full(60, 3.0))
    found = places(sparse.csr_matrix(weights), (xy + 50) * unit)
    best = minimize(lambda point: weights @ np.linalg.norm(xy - point, axis=1), xy.mean(0))
    assert found.spreads[0] / unit == pytest.approx(best.fun, rel=2e-3)
    np.testing.assert_allclose(found.positions[0] / unit - 50, best.x, atol=0.06)


def test_sections_in_any_row_order_equal_those_mapped_alone():
    cells, tissue = islands(in_tissue=(90, 90, 90))
    tissue.obs["section"] = np.where((tissue.obs["type"] == "t2") | (np.arange(270) % 2), "b/2", "a")
    second = (tissue.obs["section"] == "b/2").to_numpy()
    tissue.X[second] = 1.5 * tissue.X[second] + 1
    tissue.obsm["spatial"][second] += 100
    cf.tl.spatial_map(cells, tissue, slice_key="section")
    imputed = cf.tl.impute_genes(cells, tissue)
    assert list(imputed.obs_names) == list(tissue.obs_names)
    for rows in (second, ~second):
        alone = cf.tl.spatial_map(cells, tissue[rows], copy=True)
        np.testing.assert_allclose(imputed.X[rows], cf.tl.impute_genes(*alone).X, rtol=1e-4)
        assert "mapping_slice" not in alone[0].obs
    assert (cells.obs["mapping_slice"][cells.obs["type"] == "t2"] == "b/2").all()
    assert (cells.obs["mapping_status"] != "absent").all()
    assert ((cells.obsm["X_spatial"][:, 1] > 50) == (cells.obs["mapping_slice"] == "b/2")).all()


def test_spots_receive_mass_by_their_density():
    cells, tissue, clean = gradients()
    tissue.obs["nuclei"] = density = np.random.default_rng(0).integers(0, 5, 300)
    cf.tl.spatial_map(cells, tissue, density_key="nuclei")
    assert np.abs(plan_of(cells, tissue).sum(0) - density / density.sum()).sum() < 0.005
    empty = density == 0
    assert np.median(correlations(cf.tl.impute_genes(cells, tissue).X[empty], clean[empty])) > 0.8


def test_de_novo_recovers_the_layout_up_to_symmetry_and_says_so():
    cells, _, _ = gradients(n=500, noise=0.1)
    tissue = ad.AnnData(obs=pd.DataFrame(index=map(str, range(288))))
    tissue.obsm["spatial"] = (np.indices((24, 12)).reshape(2, -1).T + 0.5) / 12
    with pytest.warns(UserWarning, match="orientation open"):
        cf.tl.spatial_map(cells, tissue)
    assert cells.uns["mapping"]["orientation_open"]
    assert not cells.uns["mapping"]["layout_open"]
    assert np.abs(correlations(cells.obsm["X_spatial"], cells.obsm["truth"])).min() > 0.9


@pytest.mark.parametrize("sizes", [(100,) * 4, (400,)], ids=["separate types", "noise"])
def test_de_novo_says_when_the_cells_hold_no_layout(sizes):
    cells, tissue = islands(sizes, sizes)
    with pytest.warns(UserWarning, match="positions may be arbitrary"):
        cf.tl.spatial_map(cells, tissue, alpha=1)
    assert cells.uns["mapping"]["layout_open"]


@pytest.mark.filterwarnings("ignore:Symmetry")
@pytest.mark.parametrize("n_markers", [1, 2])
def test_each_marker_fixes_an_axis(n_markers):
    cells, tissue, _ = gradients(n=500, shared=n_markers, noise=0.1)
    cells.X[:, :2], tissue.X[:] = cells.obsm["truth"] + 0.01, tissue.obsm["spatial"][:, :n_markers] + 0.01
    cf.tl.spatial_map(cells, tissue)
    assert cells.uns["mapping"]["orientation_open"] == (n_markers == 1)
    assert correlations(cells.obsm["X_spatial"], cells.obsm["truth"])[:n_markers].min() > 0.9


def test_points_outside_the_samples_are_mapped_as_well():
    cells, tissue, _ = gradients(n=3500, m=2500)
    cf.tl.spatial_map(cells, tissue, n_partners=20)
    assert error(cells) < 0.09
    assert cells.obsm["mapping_plan_entries"].nnz <= 20 * 6000


def test_the_rough_search_finds_the_cheapest_partners_of_many_points():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2000, 4)) * [9, 1, 1, 0] + 3, rng.normal(size=(6000, 4)) * [0.1, 1, 1, 1] - 1
    cost = FactoredCost(left, right, rng.normal(size=2000), (right**2).sum(1) + 2 * right @ left.mean(0), unit=2.0)
    rewards = rng.normal(size=6000)
    found, truth = (
        _cheapest(cost, rewards, 8, "cpu")[::10],
        np.argsort(cost.take(slice(0, None, 10)).to_dense() - rewards),
    )
    assert np.mean([np.isin(best[:8], own) for best, own in zip(truth, found, strict=True)]) > 0.95


def test_imputation_is_the_plans_mean_in_any_blocks(monkeypatch):
    cells, tissue, _ = gradients(n=120, m=90)
    tissue.uns["spatial"] = {"library": {"scalefactors": {"spot_diameter_fullres": 1.0}}}
    model = cf.SpatialMapping().fit(cells, tissue)
    plan = model.coupling_.to_dense()
    np.testing.assert_array_equal(plan, plan_of(cells, tissue))
    monkeypatch.setattr("cellferry.tl._mapped._BLOCK_VALUES", 240)
    imputed = cf.tl.impute_genes(cells, tissue, ["Gene40", "gene3", "Gene20"])
    np.testing.assert_allclose(imputed.X, (plan / plan.sum(0)).T @ cells.X[:, [40, 3, 20]], rtol=1e-5)
    assert list(imputed.var_names) == ["Gene40", "gene3", "Gene20"]
    assert imputed.uns["spatial"] == tissue.uns["spatial"]
    np.testing.assert_array_equal(imputed.obsm["spatial"], tissue.obsm["spatial"])


def test_held_out_genes_rank_settings_beside_neighbours():
    cells, tissue, _ = gradients(n=200, m=150)
    table = cf.metrics.held_out_genes(cells, tissue, epsilon=[None, 2], n_folds=3)
    assert list(table["method"]) == ["mapping", "nearest neighbors", "mapping"]
    assert table["epsilon"][2] == 2
    assert "mapping" not in cells.uns


def test_held_out_genes_are_unseen():
    cells, tissue, _ = gradients(n=200, m=150)
    rng = np.random.default_rng(0)
    cells.X[:, 0], tissue.X[:, 0], tissue.X[:, 1] = rng.normal(5, 2, 200), rng.normal(5, 2, 150), 1.5
    scores = cf.metrics.held_out_genes(cells, tissue, per_gene=True, n_folds=3).set_index("gene")["pearson"]
    assert scores["Gene0"].abs().max() < 0.25
    assert "Gene1" not in scores
    assert scores.drop("Gene0").median() > 0.6


def test_held_out_genes_of_a_sample_are_near_those_of_all_in_any_row_order(monkeypatch):
    cells, tissue, _ = gradients(n=400, m=300)
    whole = cf.metrics.held_out_genes(cells, tissue, n_folds=2)["pearson"]
    for name, size in (("_MOST_CELLS", 250), ("_MOST_SPOTS", 200), ("_FEWEST_SPOTS", 5)):
        monkeypatch.setattr(f"cellferry.steps._mapping.validation.{name}", size)
    sampled = cf.metrics.held_out_genes(cells, tissue, n_folds=2)["pearson"]
    assert 0 < np.abs(sampled - whole).max() < 0.04
    np.testing.assert_allclose(
        cf.metrics.held_out_genes(cells[::-1], tissue[::-1], n_folds=2)["pearson"], sampled, atol=1e-4
    )


def test_tuning_takes_the_best_setting():
    cells, tissue, _ = gradients(n=100, m=80)
    cf.tl.spatial_map(cells, tissue, tune=True, alpha=0.05)
    record = cells.uns["mapping"]
    tried = record["tuning"].query("method == 'mapping'")
    assert len(tried) == 3
    assert record["sections"]["epsilon"][0] == tried["epsilon"][tried["pearson"].idxmax()]


def test_imputing_many_sparse_genes_takes_little_more_than_the_result(monkeypatch):
    cells, tissue = gradients(6000, 1500, genes=20)[:2]
    cf.tl.spatial_map(cells, tissue)
    wide = ad.AnnData(
        sparse.random(6000, 3000, 0.02, "csr", np.float32, rng=0), cells.obs, obsm=cells.obsm, uns=cells.uns
    )
    monkeypatch.setattr("cellferry.tl._mapped._BLOCK_VALUES", 2**20)
    tracemalloc.start()
    imputed = cf.tl.impute_genes(wide, tissue)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert imputed.shape == (1500, 3000)
    assert peak < 4 * 6000 * 3000  # the cells' genes, were they dense


def _lone_type(seed):
    """Counts of four types, and a tissue of the rarest from another assay."""
    rng = np.random.default_rng(seed)
    rates = rng.lognormal(0.5, 0.5, 30) * np.where(
        np.arange(30) // 4 == np.arange(4)[:, None], 2, 0.1 + 0.9 * (np.arange(30) > 15)
    )
    kinds = np.repeat(np.arange(4), (40, 300, 100, 100))
    cells = ad.AnnData(rng.poisson(rates[kinds]), {"type": pd.Categorical(kinds)})
    counts = rng.poisson(rates[0] * rng.lognormal(0, 0.8, 30), (150, 30))
    return cells, ad.AnnData(counts, obsm={"spatial": rng.random((150, 2))})


@pytest.mark.filterwarnings("ignore:The shared genes")
@pytest.mark.parametrize("seed", range(2))
def test_a_lone_rare_type_is_known_by_its_markers_in_another_assay(seed):
    cells, tissue = _lone_type(seed)
    cf.tl.spatial_map(cells, tissue)
    assert cf.tl.spot_proportions(cells, tissue, "type", deconvolve=False)["0"].mean() > 0.9


@pytest.mark.filterwarnings("ignore:The shared genes")
@pytest.mark.parametrize("change", ["centred tissue", "scaled tissue", "scaled cells", "scaled both"])
def test_centring_and_scanpys_scaling_are_undone(change):
    sides = cells, tissue = _lone_type(0)
    for side, name in zip(sides, ("cells", "tissue"), strict=True):
        side.X = np.log1p(side.X)
        if name in change or "both" in change:
            mean, std = side.X.mean(0), side.X.std(0)
            side.X -= mean
            if "scaled" in change:
                side.X /= np.where(std > 0, std, 1)
                side.var["mean"], side.var["std"] = mean, std
    plain = _lone_type(0)
    for side in plain:
        side.X = np.log1p(side.X)
    for pair in (sides, plain):
        cf.tl.spatial_map(*pair)
    found, wanted = (cf.tl.spot_proportions(*pair, "type") for pair in ((cells, tissue), plain))
    assert found["0"].mean() > 0.8
    assert found.mean().to_numpy() == pytest.approx(wanted.mean().to_numpy(), abs=0.05)


@pytest.mark.parametrize("seed", range(2))
def test_cells_beyond_the_cut_edge_of_a_striped_tissue_do_not_pass_for_a_batch(seed):
    cells, tissue, _ = gradients(900, 900, noise=0.1, seed=seed)
    for side, xy in ((cells, cells.obsm["truth"]), (tissue, tissue.obsm["spatial"])):
        side.X[:, :4] = 4 + 2 * np.sin(6.3 * xy[:, [0, 0, 1, 1]] * [1, 1, 0.5, 0.5] + [0, 1.6, 0, 1.6])
        side.X[:, 4:8] = 2 * xy[:, :1]
    cf.tl.spatial_map(cells, tissue[tissue.obsm["spatial"][:, 1] < 0.5].copy())
    absent, y = cells.obs["mapping_status"] == "absent", cells.obsm["truth"][:, 1]
    assert absent[y > 0.7].mean() > 0.95
    assert not absent[y < 0.5].any()
