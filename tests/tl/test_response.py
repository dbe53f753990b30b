import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import state_of
from scipy import sparse
from treatments import as_adata, effects, gaussians, trial, types, unexplained

import cellferry as cf
from cellferry.steps._response import networks


def predict(train, unseen, **options):
    options = {"control": "control", "sample_key": "patient", "method": "factored", "copy": True} | options
    return cf.tl.predict_response(train, unseen, "condition", **options)


def from_points(x, y, new, **options):
    return predict(as_adata(x, y), as_adata(new), sample_key=None, use_rep="X_pca", **options)


@pytest.fixture
def train():
    return trial()


@pytest.fixture
def unseen():
    return trial(1, conditions=["control"], seed=5)


def test_each_cell_gets_its_types_response(train, unseen):
    before = state_of(train), unseen.X.copy()
    cf.tl.predict_response(train, unseen, "condition", control="control", sample_key="patient", write_genes=True)
    truth = effects(unseen.obs["type"], ["drug"] * unseen.n_obs)
    assert np.abs(unseen.layers["response"] - unseen.X - truth).max() < 0.5
    np.testing.assert_allclose(unseen.obs["response_size"], np.linalg.norm(truth, axis=1), atol=0.4)
    np.testing.assert_array_equal(
        unseen.obsm["response_vector"], unseen.obsm["X_response"] - unseen.obsm["response_input"]
    )
    assert state_of(train) == before[0]
    np.testing.assert_array_equal(unseen.X, before[1])


@pytest.mark.parametrize("options", [{}, {"mask_var": np.arange(60) > 1}], ids=["in the PCA", "outside it"])
def test_genes_are_ranked_in_each_type(train, unseen, options):
    result = predict(train, unseen, write_genes=True, **options)
    table = cf.tl.rank_response_genes(result, "type")
    assert table.query("rank == 1")["gene"].tolist() == ["g1", "g0", "g0"]
    means = (
        pd.DataFrame(result.layers["response"] - result.X, columns=result.var_names)
        .groupby(result.obs["type"].to_numpy())
        .mean()
    )
    np.testing.assert_allclose(
        table.pivot(index="group", columns="gene", values="change")[means.columns], means, atol=1e-4
    )
    assert cf.tl.rank_response_genes(result[::2], n_genes=1)[["group", "gene", "n_cells"]].values.tolist() == [
        ["all", "g0", 45]
    ]


def test_several_treatments(unseen):
    train = trial(conditions=["control", "drug", "a/b"])
    result = predict(train, unseen)
    tops = [cf.tl.rank_response_genes(result, key=key).loc[0] for key in ("response_drug", "response_a_b")]
    assert [(top["gene"], round(top["change"])) for top in tops] == [("g0", 2), ("g2", -2)]
    np.testing.assert_array_equal(
        predict(train, unseen, treated="drug").obsm["X_response"], result.obsm["X_response_drug"]
    )
    assert "X_response_drug" in predict(train, unseen, treated=["drug"]).obsm


def test_treated_cells_stay(train):
    cf.tl.predict_response(train, train, "condition", control="control", method="gaussian", write_genes=True)
    treated = (train.obs["condition"] == "drug").to_numpy()
    np.testing.assert_array_equal(train.obs["response_size"].isna(), treated)
    np.testing.assert_array_equal(train.layers["response"][treated], train.X[treated])
    assert not train.obsm["response_vector"][treated].any()


def test_pairing_keeps_a_patients_offset_out_of_the_response():
    rng = np.random.default_rng(0)
    patient, treated = np.repeat([0, 1, 0, 1], [300, 60, 60, 300]), np.arange(720) >= 360
    points = rng.normal(size=(720, 3)) + np.column_stack([3 * patient, 2 * treated, 0 * patient])
    train = as_adata(points[~treated], points[treated])
    train.obs["patient"] = patient
    moves = [
        predict(train, train, use_rep="X_pca", sample_key=key).obsm["response_vector"][:360].mean(0)
        for key in ("patient", None)
    ]
    np.testing.assert_allclose(moves[0], [0, 2, 0], atol=0.3)
    assert moves[1][0] > 0.6


def test_unpaired_patients_are_pooled(train, unseen):
    split = train[(train.obs["patient"] == "p0") == (train.obs["condition"] == "drug")]
    with pytest.warns(UserWarning, match="pooled"):
        pooled = predict(split, unseen)
    np.testing.assert_array_equal(pooled.obsm["X_response"], predict(split, unseen, sample_key=None).obsm["X_response"])
    mixed = train[(train.obs["patient"] == "p2") | train.obs_names.isin(split.obs_names)]
    assert predict(mixed, unseen).uns["response"]["n_samples"] == 2


def test_changed_shares_are_no_response_unless_asked():
    x, y, new, truth = types(3, (400, 200, 200), (200, 200, 400))
    errors = [
        unexplained(from_points(x, y, new, **options).obsm["X_response"], truth) for options in ({}, {"rho": None})
    ]
    assert errors[0] < 0.03 < 0.2 < errors[1]


def test_an_outlier_steers_nothing():
    x, y, new, truth = gaussians(4, n=500)
    x[0], y[0], new[0] = 1000, -1000, 1e4
    result = from_points(x, y, new)
    assert unexplained(result.obsm["X_response"][1:], truth[1:]) < 0.05
    assert np.isfinite(result.obsm["X_response"]).all()
    assert result.obs["response_novel"].iloc[0]


def test_a_new_type_is_flagged(train):
    result = predict(train, trial(1, conditions=["control"], n_types=4, seed=5))
    shares = result.obs.groupby(result.obs["type"] == "t3")["response_novel"].mean()
    assert shares[True] == 1
    assert shares[False] < 0.05
    with pytest.warns(UserWarning, match="extrapolated"):
        predict(train, result[result.obs["type"] == "t3"])


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_matrix])
def test_a_new_type_is_flagged_by_genes_outside_the_pca(store, tmp_path):
    rng = np.random.default_rng(0)
    train, unseen = trial(size=60), trial(2, conditions=["control"], seed=5)
    new = np.arange(unseen.n_obs) % 3 == 0
    for adata in (train, unseen):
        means = 5 * np.exp(adata.X)
        means[:, 50:] = 0.01 if adata is train else np.where(new, 20, 0.01)[:, None]
        adata.X = store(np.log1p(rng.poisson(means)))
    result = predict(train, unseen, mask_var=np.arange(60) < 50, n_pcs=10)
    assert result.obs["response_novel"][new].mean() > 0.95
    assert result.obs["response_novel"][~new].mean() < 0.05
    result[:1].copy().write_zarr(tmp_path / "map.zarr")
    again = cf.tl.apply_response(unseen[::-7, ::-1], ad.read_zarr(tmp_path / "map.zarr"), copy=True)
    np.testing.assert_allclose(again.obs["response_novelty"], result.obs["response_novelty"][::-7], atol=1e-3)


def test_cells_of_an_unknown_condition_are_not_taken_for_controls(train, unseen):
    unseen.obs["condition"] = np.resize(np.array(["control", "other drug", None], object), unseen.n_obs)
    with pytest.warns(UserWarning, match="no condition 'other drug'"):
        result = predict(train, unseen)
    np.testing.assert_array_equal(result.obs["response_size"].isna(), unseen.obs["condition"] == "other drug")
    unseen.obs["condition"] = "Drug"
    with pytest.raises(ValueError, match="No cell is 'control'"):
        predict(train, unseen)


def test_a_dose_may_be_an_integer_in_one_object_and_a_float_in_the_other(train):
    unseen = train.copy()
    train.obs["condition"] = (train.obs["condition"] == "drug") * 10
    unseen.obs["condition"] = train.obs["condition"].astype(float)
    np.testing.assert_array_equal(
        predict(train, unseen, control=0).obs["response_size"].isna(), train.obs["condition"] > 0
    )


def test_few_cells_get_the_gaussian_map():
    x, y, new, _ = gaussians(30, n=100)
    factored, gaussian = (from_points(x, y, new, method=name).obsm["X_response"] for name in ("factored", "gaussian"))
    assert unexplained(factored, gaussian) < 0.01


def test_order_names_and_storage_do_not_matter(train, unseen):
    expected = predict(train, unseen, method="blended", write_genes=True)
    other = train[::-1].copy()
    other.obs["patient"] = other.obs["patient"].map({"p0": 9, "p1": 1, "p2": 5}).astype(int)
    other.obs["condition"] = (other.obs["condition"] == "drug") * 0.5
    other.X = sparse.csc_matrix(other.X)
    dosed = unseen[::-1, ::-1].copy()
    dosed.obs["condition"] = 0
    result = predict(other, dosed, method="blended", write_genes=True, control=0)[::-1, ::-1]
    np.testing.assert_allclose(result.obsm["X_response"], expected.obsm["X_response"], atol=1e-3)
    np.testing.assert_allclose(result.layers["response"], expected.layers["response"], atol=1e-3)
    parts = [train[train.obs["condition"] == name] for name in ("drug", "control")]
    result = predict(parts, unseen, method="blended", write_genes=True)
    np.testing.assert_allclose(result.layers["response"], expected.layers["response"], atol=0.05)


@pytest.mark.parametrize("method", ["blended", "entropic"])
def test_a_stored_map_predicts_after_a_reload(train, unseen, tmp_path, method):
    for adata in (train, unseen):
        adata.layers["logged"], adata.X = adata.X, adata.X * 0
    first = predict(train, unseen, method=method, write_genes=True, layer="logged", key_added="drug")
    first[:3].copy().write_h5ad(tmp_path / "map.h5ad")
    unseen.write_h5ad(tmp_path / "new.h5ad")
    stored, new = (ad.read_h5ad(tmp_path / name, backed="r") for name in ("map.h5ad", "new.h5ad"))
    cf.tl.apply_response(new, stored, key="drug", write_genes=True)
    np.testing.assert_array_equal(new.obsm["X_drug"], first.obsm["X_drug"])
    np.testing.assert_array_equal(new.layers["drug"], first.layers["drug"])
    np.testing.assert_array_equal(new.obs["drug_novelty"], first.obs["drug_novelty"])
    cf.tl.apply_response(first, stored, key="drug")
    assert "drug" not in first.layers
    first.write_h5ad(tmp_path / "again.h5ad")


def test_the_pipeline_fits_once_and_predicts_often(train, unseen):
    model = cf.ResponsePrediction(sample_key="patient", method=cf.steps.FactoredMap())
    with pytest.raises(ValueError, match="fit first"):
        model.predict(unseen)
    model.fit(train, "condition", control="control").predict(view := unseen[:1])
    np.testing.assert_allclose(view.obsm["X_response"], predict(train, unseen).obsm["X_response"][:1], atol=1e-5)
    assert "X_response" not in unseen.obsm


def test_interferon_genes_lead_from_raw_counts():
    adata = cf.datasets.kang()
    result = predict(adata[::2], adata[1::2], sample_key=None)
    assert "ISG15" in set(cf.tl.rank_response_genes(result, n_genes=3)["gene"])
    control, points = (result.obs["condition"] == "control").to_numpy(), result.obsm["X_response"]
    distances = [
        cf.metrics.energy_distance(v[control], points[~control]) for v in (points, result.obsm["response_input"])
    ]
    assert distances[0] < 0.02 * distances[1]


def test_genes_from_counts_stay_within_what_was_measured():
    adata = cf.datasets.kang()
    hidden = (adata.obs["cell_type"] == "CD16 Mono").to_numpy()
    result = predict(adata[~hidden], adata[hidden], sample_key=None, write_genes=True)
    assert 0 == result.layers["response"].min() < result.layers["response"].max() < np.log1p(1e4)
    means = result[:, "CXCL10"].to_df("response").groupby(result.obs["condition"], observed=True).mean()["CXCL10"]
    assert means["control"] == pytest.approx(means["stimulated"], rel=0.2)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_matrix])
def test_a_repressed_gene_keeps_its_zeros_and_falls_to_the_right_mean(store):
    train = trial(size=100)
    on = np.random.default_rng(0).random(train.n_obs) < 0.3
    values = np.abs(train.X)
    values[:, 5] = on * np.where(train.obs["condition"] == "drug", 0.5, 2)
    train.X = store(values)
    result = predict(train, train, write_genes=True, mask_var=np.arange(60) != 5)
    control = (train.obs["condition"] == "control").to_numpy()
    predicted = result.layers["response"][:, 5]
    assert not predicted[~on].any()
    assert predicted[control].mean() == pytest.approx(0.15, abs=0.05)  # stopping at 0 would give 0.46


def test_a_few_stray_molecules_do_not_silence_a_gene_in_cells_that_are_rich_in_it():
    train = trial(size=20)
    train.X = np.abs(train.X)
    control = (train.obs["condition"] == "control").to_numpy()
    train.X[:, 5] = 2 * control * (np.random.default_rng(0).random(train.n_obs) < 0.05)
    rich = train[control].copy()
    rich.X[:, 5] = 2
    assert predict(train, rich, write_genes=True, mask_var=np.arange(60) != 5).layers["response"][:, 5].mean() > 1.2


def test_shallower_cells_of_known_types_are_not_novel():
    adata = cf.datasets.kang()
    shallow = adata[::4].copy()
    shallow.X.data[:] = np.random.default_rng(0).binomial(shallow.X.data.astype(int), 0.2)
    flags = predict(adata[np.arange(adata.n_obs) % 4 > 0], shallow, sample_key=None).obs
    assert flags.query("condition == 'control'")["response_novel"].mean() < 0.08


def test_b_cells_are_flagged_in_pcs_that_were_found_without_them():
    adata = cf.datasets.kang()
    is_b, later = adata.obs["cell_type"].isin(["B", "B Activated"]).to_numpy(), np.arange(adata.n_obs) % 4 == 0
    with pytest.warns(UserWarning, match="extrapolated"):
        flags = predict(
            adata[~is_b & ~later], adata[is_b | (later & (np.arange(adata.n_obs) % 12 == 0))], sample_key=None
        ).obs
    shares = (
        flags.query("condition == 'control'").groupby(flags["cell_type"].str.startswith("B"))["response_novel"].mean()
    )
    assert shares[True] > 0.75
    assert shares[False] < 0.08


@pytest.mark.parametrize("method", ["factored", "entropic"])
def test_memory_is_linear(method):
    x, y, _, _ = gaussians(4, n=1000)
    model = cf.ResponsePrediction(method=method, use_rep="X_pca").fit(as_adata(x, y), "condition", control="control")
    many = as_adata(np.tile(x, (100, 1)))
    tracemalloc.start()
    model.predict(many)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * many.n_obs  # a row of cells × training cells would take 4,000 bytes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"control": "ctrl"}, KeyError, "Pass one of 'control', 'drug'"),
        ({"treated": ["drug", "Drug"]}, KeyError, "treated='Drug'"),
        ({"treated": "control"}, ValueError, "other than"),
        ({"sample_key": "donor"}, KeyError, "donor"),
        ({"method": "neural"}, ValueError, "'convex'"),
        ({"rho": 0}, ValueError, "rho"),
        ({"max_cells": 2}, ValueError, "max_cells"),
        ({"device": "tpu"}, ValueError, "device"),
        ({"use_rep": "X_response"}, ValueError, "own input"),
    ],
)
def test_a_bad_call_says_why_and_changes_nothing(train, unseen, options, error, message):
    before = state_of(unseen)
    with pytest.raises(error, match=message):
        predict(train, unseen, copy=False, **options)
    assert state_of(unseen) == before


def test_bad_data_say_why(train, unseen):
    with pytest.raises(ValueError, match=r"differing genes: 'g59'.*Subset both"):
        predict(train, unseen[:, :-1])
    with pytest.raises(ValueError, match="differing genes"):
        cf.tl.apply_response(unseen[:, 1:].copy(), predict(train, unseen))
    with pytest.raises(ValueError, match="treated already"):
        predict(train, train[train.obs["condition"] == "drug"])
    with pytest.raises(ValueError, match="at least 10"):
        predict(train[:12], unseen)
    with pytest.raises(ValueError, match="no X"):
        cf.tl.rank_response_genes(from_points(*gaussians(2, n=50)[:3]))
    with pytest.raises(ValueError, match="write_genes=True"):
        from_points(*np.random.default_rng(0).normal(size=(3, 12, 1100)))


def test_cells_on_another_scale_are_refused():
    import scanpy as sc

    counts = cf.datasets.kang()[::6, :600].copy()

    def logged(total):
        adata = counts.copy()
        sc.pp.normalize_total(adata, target_sum=total)
        sc.pp.log1p(adata)
        return adata

    stored = predict(counts, counts, sample_key=None, method="gaussian")
    again = cf.tl.apply_response(logged(1e4), stored, copy=True)
    np.testing.assert_allclose(again.obsm["X_response"], stored.obsm["X_response"], atol=1e-3)
    with pytest.raises(ValueError, match="normalised to 500 counts, but the fitted cells to 10000"):
        cf.tl.apply_response(logged(500), stored)
    scaled = logged(1e4)
    scaled.X = sc.pp.scale(scaled.X.toarray())
    with pytest.raises(ValueError, match="hold counts, but the fitted cells were scaled"):
        predict(scaled, counts, sample_key=None, method="gaussian")


def test_separate_pcas_are_refused(train, unseen):
    import scanpy as sc

    sc.pp.pca(train, n_comps=5)
    assert predict(train, train[:50], use_rep="X_pca").obsm["X_response"].shape == (50, 5)
    sc.pp.pca(unseen, n_comps=5)
    with pytest.raises(ValueError, match="separate PCAs"):
        predict(train, unseen, use_rep="X_pca")


def test_a_layer_past_the_budget_is_refused(train, small_budget):
    with pytest.raises(cf.MemoryBudgetError, match="predicted genes"):
        predict(train, train, write_genes=True)


@pytest.mark.parametrize("method", ["convex", "monge_gap"])
def test_the_missing_extra_is_named(train, unseen, monkeypatch, method):
    monkeypatch.setattr(networks, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"cellferry\[neural\]"):
        predict(train, unseen, method=method)
