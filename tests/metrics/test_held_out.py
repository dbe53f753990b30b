import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cellferry as cf
from cellferry.metrics import held_out_patients
from cellferry.steps._patients.learning import MetricLearner

KEYS = "sample", "condition"


def toy(**options):
    return cf.datasets.ggml_toy(**{"n_samples": 6, "n_cells": 12} | options)


@pytest.mark.parametrize(("seed", "angle"), [(0, 0), (1, 0), (2, 0.6)])
def test_the_toy_problem_is_solved_where_euclidean_transport_fails(seed, angle):
    adata = cf.datasets.ggml_toy(rng=seed)
    adata.X = adata.X @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    summary = held_out_patients(adata, *KEYS, n_repeats=1).summary
    assert list(summary.loc["learned"]) == pytest.approx([1, 1, 1, 0])
    assert (summary.loc[["euclidean", "standardized"], ["accuracy", "ari"]] < [0.7, 0.4]).all(axis=None)


def test_one_wild_cell_costs_at_most_its_own_sample():
    adata = cf.datasets.ggml_toy()
    adata.X[0] = 1e4 * adata.X.std(0)
    assert held_out_patients(adata, *KEYS, n_repeats=1).summary.loc["learned", "accuracy"] > 0.96


def test_lazy_input_gives_the_same_scores(tmp_path):
    pytest.importorskip("xarray")
    adata = toy(n_samples=3, n_dims=60)
    adata.write_zarr(tmp_path / "toy.zarr")
    lazy = ad.experimental.read_lazy(tmp_path / "toy.zarr")
    pd.testing.assert_frame_equal(*(held_out_patients(one, *KEYS, n_repeats=1).predictions for one in (adata, lazy)))


def test_repeated_samples_cannot_leak():
    """Each patient is sampled three times, and the labels mean nothing."""
    adata = toy(n_samples=20, n_dims=12)
    patient = adata.obs["sample"].cat.codes.to_numpy(int) // 3
    adata.X = adata.X / 50 + np.random.default_rng(0).normal(size=(20, 12))[patient]
    adata.obs["patient"], adata.obs["condition"] = patient, patient % 2
    leaky, honest = (held_out_patients(adata, *KEYS, patient_key=key, n_neighbors=1) for key in ("sample", None))
    assert leaky.summary["accuracy"].min() > 0.85
    assert honest.summary["accuracy"].max() < 0.72
    folds = honest.predictions.assign(patient=lambda table: table["sample"].str[1:].astype(int) // 3)
    assert (folds.groupby(["repeat", "patient"])["fold"].nunique() == 1).all()


@pytest.mark.parametrize("form", ["memory", "parts", "backed view"])
def test_held_out_cells_do_not_shape_the_pca(form, monkeypatch, tmp_path):
    """Each fold learns on what `learn_ground_metric` would see, given only its training patients."""
    adata, seen, fit = toy(n_samples=3, n_dims=60), [], MetricLearner.fit
    monkeypatch.setattr(MetricLearner, "fit", lambda *given: seen.append(given[1].points.std(0)) or fit(*given))
    adata.write_h5ad(tmp_path / "toy.h5ad")
    given, keys = adata, KEYS
    if form == "parts":
        given = {name: adata[rows] for name, rows in adata.obs.groupby("sample", observed=True).indices.items()}
        keys = None, "condition"
    elif form == "backed view":
        given = ad.read_h5ad(tmp_path / "toy.h5ad", backed="r")[:]
    folds = held_out_patients(given, *keys, n_repeats=1, n_pcs=4, max_iter=0).predictions
    training = adata[adata.obs["sample"].isin(folds.query("fold != 0")["sample"])].copy()
    cf.tl.learn_ground_metric(training, *KEYS, n_pcs=4, max_iter=0)
    assert seen[0] == pytest.approx(seen[-1], rel=1e-4)


def test_a_learned_space_is_refused():
    adata = toy()
    cf.tl.learn_ground_metric(adata, *KEYS, key_added="mine")
    with pytest.raises(ValueError, match="learned from labels"):
        held_out_patients(adata, *KEYS, use_rep="X_mine")


def test_two_columns_of_patients_are_ambiguous():
    adata = toy()
    adata.obs["Donor_ID"] = adata.obs["patient"] = adata.obs["sample"]
    with pytest.raises(ValueError, match="'Donor_ID', 'patient'"):
        held_out_patients(adata, *KEYS)


def test_a_search_sees_only_training_patients(monkeypatch):
    sizes, fit = [], MetricLearner.fit
    monkeypatch.setattr(MetricLearner, "fit", lambda *given: sizes.append(len(given[1])) or fit(*given))
    result = held_out_patients(toy(n_samples=9), *KEYS, search={"max_cells": [1, 12]}, n_repeats=1, max_iter=2)
    assert sizes == ([12] * 6 + [18]) * 3
    assert list(result.chosen["max_cells"]) == [12] * 3  # one cell cannot stand for three clusters


def test_the_permutation_test():
    adata, options = toy(), {"n_repeats": 1, "n_permutations": 19, "max_iter": 1}
    assert held_out_patients(adata, *KEYS, **options).p_value == 0.05
    adata.obs["condition"] = adata.obs["sample"].cat.codes % 2
    chance = held_out_patients(adata, *KEYS, **options)
    assert chance.p_value > 0.1
    assert chance.null.mean() == pytest.approx(0.5, abs=0.1)


def test_row_order_and_names_do_not_matter():
    adata = toy(n_dims=30)
    other = adata[::-1].copy()
    other.obs = other.obs.astype(str).map(lambda name: name[::-1])
    pd.testing.assert_frame_equal(*(held_out_patients(one, *KEYS, max_iter=2).scores for one in (adata, other)))


def test_the_smallest_cohort_gets_no_clustering_scores():
    summary = held_out_patients(toy(n_samples=2), *KEYS).summary
    assert summary["accuracy"].notna().all()
    assert summary["ari"].isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patient_key": "condition"}, "2 patients of every class.*'acute'"),
        ({"patient_key": "cluster"}, "more than one value"),
        ({"search": {"use_rep": ["X"]}}, "not 'use_rep'"),
        ({"search": {"rank": 2}}, "list of values"),
        ({"n_folds": 1}, "n_folds"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        held_out_patients(toy(), *KEYS, **options)
