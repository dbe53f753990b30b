import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import state_of
from scipy import sparse

import cellferry as cf
from cellferry.tl import apply_ground_metric, learn_ground_metric, rank_metric_genes

KEYS = "sample", "condition"


@pytest.fixture
def toy():
    return cf.datasets.ggml_toy(n_samples=6, n_cells=24, n_dims=4)


def cohort(values, sample):
    obs = pd.DataFrame({"sample": [f"s{s}" for s in sample], "condition": np.where(sample % 2, "ill", "well")})
    adata = ad.AnnData(values, obs.rename(index=str))
    adata.var_names = [f"g{j}" for j in range(adata.n_vars)]
    return adata


def counts(seed=0):
    """g0 rises in the ill and g1 in the well."""
    rng, sample = np.random.default_rng(seed), np.arange(600) % 12
    rates = np.exp(rng.normal(2, 0.15, (12, 80)))
    rates[1::2, 0] *= 6
    rates[::2, 1] *= 6
    return cohort(sparse.csr_matrix(rng.poisson(rates[sample])), sample)


def test_what_is_written(toy):
    before = state_of(toy)
    result = learn_ground_metric(toy, *KEYS, rank=2, max_iter=7, min_gain=0, copy=True)
    record = result.uns["ggml"]
    assert state_of(toy) == before
    assert record["projection"].shape == (4, 2)
    np.testing.assert_allclose(result.obsm["X_ggml"], toy.X @ record["projection"], rtol=1e-5)
    assert len(record["loss"]) == 8
    assert (np.diff(record["loss"] + record["penalty"]) <= 0).all()


def test_no_steps_are_taken_where_the_start_leaves_no_loss():
    sample = np.arange(240) % 8
    adata = cohort(np.random.default_rng(0).normal(size=(240, 3)) + np.outer(sample % 2, [30, 0, 0]), sample)
    learn_ground_metric(adata, *KEYS)
    assert adata.uns["ggml"]["loss"].tolist() == [0]


def test_training_finds_what_the_means_cannot_show():
    rng, sample = np.random.default_rng(0), np.arange(1800) % 36
    values = rng.normal(size=(1800, 10))
    values[sample % 2 == 1, 0] *= 2.2
    values = (values + rng.normal(0, 0.5, (36, 10))[sample]) @ np.linalg.qr(rng.normal(size=(10, 10)))[0]
    start, trained = (
        cf.metrics.held_out_patients(cohort(values, sample), *KEYS, n_repeats=1, **options).summary["accuracy"]
        for options in ({"max_iter": 0}, {})
    )
    assert trained["learned"] > max(0.9, start["learned"] + 0.05, trained["euclidean"] + 0.05)


def test_units_row_order_and_names_do_not_matter(toy):
    other = toy[::-1].copy()
    other.X = other.X.astype(float) * [1e-6, 1e6, 1, 3] + 5
    other.obs = other.obs.astype(str).map(lambda name: name[::-1])
    for adata in (toy, other):
        learn_ground_metric(adata, *KEYS, max_cells=15)
    first, second = (adata.obsm["X_ggml"] - adata.obsm["X_ggml"].mean(0) for adata in (toy, other))
    np.testing.assert_allclose(first, second[::-1], atol=1e-3)


def test_constant_features_and_one_cell_samples(toy):
    toy.X[:, 2] = 0.1
    toy = toy[23:].copy()
    learn_ground_metric(toy, *KEYS)
    assert np.isfinite(toy.obsm["X_ggml"]).all()
    assert rank_metric_genes(toy).loc["noise2", "weight"] == 0


def test_penalties_drop_features_or_axes():
    adata, found = counts(), {}
    for penalty in ("frobenius", "l1", "nuclear"):
        learn_ground_metric(adata, *KEYS, n_pcs=10, penalty=penalty, strength=0.3, max_cells=20)
        projection = adata.uns["ggml"]["projection"]
        found[penalty] = np.count_nonzero(np.abs(projection).max(1) > 1e-12), np.linalg.matrix_rank(projection, 1e-9)
    assert found["l1"][0] < found["frobenius"][0] == 10
    assert found["nuclear"][1] < found["frobenius"][1]


def test_unseen_patients_after_a_reload(tmp_path):
    seen, new = counts(), counts(1)[:, ::-1].copy()
    model = cf.GroundMetric(max_cells=20).fit(seen, *KEYS)
    seen.write_h5ad(tmp_path / "seen.h5ad")
    apply_ground_metric(new, loaded := ad.read_h5ad(tmp_path / "seen.h5ad"))
    again = apply_ground_metric(counts(), loaded, copy=True)
    np.testing.assert_allclose(again.obsm["X_ggml"], seen.obsm["X_ggml"], atol=1e-5)
    distances = cf.tl.sample_distances({"seen": loaded, "new": new}, "sample", use_rep="X_ggml")
    pd.testing.assert_frame_equal(distances, model.distances({"seen": seen, "new": new}, "sample"), atol=1e-5)
    nearest = distances.filter(like="new", axis=0).filter(like="seen").idxmin(axis=1)
    assert all(int(a[-1]) % 2 == int(b[-1]) % 2 for a, b in nearest.items())


def with_pcs(adata, name, count):
    sc.pp.log1p(adata)
    sc.pp.pca(adata, n_comps=count, **({} if name == "X_pca" else {"out": f"obsm.{name}"}))
    return adata


@pytest.mark.parametrize("use_rep", [None, "X_pca", "pca"])
def test_genes_are_ranked_through_pca_whatever_the_rotation(use_rep):
    adata = counts()
    if use_rep:
        with_pcs(adata, use_rep, 10)
    learn_ground_metric(adata, *KEYS, use_rep=use_rep, max_cells=20)
    table = rank_metric_genes(adata)
    assert table["toward"].head(2).to_dict() == {"g0": "ill", "g1": "well"}
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]
    for name in ("projection", "class_means"):
        adata.uns["ggml"][name] = adata.uns["ggml"][name] @ turn
    pd.testing.assert_frame_equal(rank_metric_genes(adata), table)


@pytest.mark.parametrize("use_rep", ["X_pca", "pca"])
def test_pcs_of_another_pca_are_refused(use_rep):
    seen, new = (with_pcs(counts(seed), use_rep, 5) for seed in (0, 1))
    learn_ground_metric(seen, *KEYS, use_rep=use_rep, max_cells=10)
    apply_ground_metric(seen[:50].copy(), seen)
    with pytest.raises(ValueError, match="separate PCAs"):
        apply_ground_metric(new, seen)


def test_unlabelled_samples_are_placed_but_not_learned_from(toy):
    without = learn_ground_metric(toy[48:].copy(), *KEYS, copy=True)
    toy.obs["condition"] = [None] * 24 + ["Unknown"] * 24 + list(toy.obs["condition"][48:])
    learn_ground_metric(toy, *KEYS)
    np.testing.assert_allclose(toy.obsm["X_ggml"][48:], without.obsm["X_ggml"], atol=1e-6)


@pytest.mark.parametrize("function", [learn_ground_metric, cf.metrics.held_out_patients])
@pytest.mark.parametrize(
    ("rows", "label", "message"),
    [
        (slice(30, 31), "acute", "sample 's1' has more than one value.*'control', 'acute'"),
        (slice(30, 31), None, "sample 's1' has more than one value.*NaN"),
        (slice(24), "rare", "only one of 'rare'"),
        (slice(None), "acute", "two classes.*only 'acute'"),
    ],
)
def test_bad_labels_are_named(toy, function, rows, label, message):
    labels = toy.obs["condition"].to_numpy(object)
    labels[rows] = label
    toy.obs["condition"] = labels
    before = state_of(toy)
    with pytest.raises(ValueError, match=message):
        function(toy, *KEYS)
    assert state_of(toy) == before


@pytest.mark.parametrize(
    "options", [{"rank": 0}, {"margin": -1}, {"penalty": "l2"}, {"strength": np.nan}, {"device": "tpu"}]
)
def test_bad_options_are_named(toy, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        learn_ground_metric(toy, *KEYS, **options)
