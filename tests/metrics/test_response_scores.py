import tracemalloc

import anndata as ad
import numpy as np
import pytest
from helpers import clouds, state_of
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist
from treatments import trial

import cellferry as cf


@given(st.integers(2, 40), st.integers(2, 40), st.sampled_from([1e-6, 1, 1e6]))
def test_distances_equal_brute_force(n, m, unit):
    x, y = (points * unit for points in clouds(n, m))

    def gap(kernel):
        return kernel(pdist(x)).mean() + kernel(pdist(y)).mean() - 2 * kernel(cdist(x, y)).mean()

    def gaussian(width):
        return gap(lambda distance: np.exp(-(distance**2) / (2 * width**2)))

    assert cf.metrics.energy_distance(x, y) == pytest.approx(gap(np.negative), abs=1e-6 * unit)
    assert cf.metrics.mmd(x, y, bandwidth=2 * unit) == pytest.approx(gaussian(2 * unit), abs=1e-7)
    widths = np.sqrt(y.var(0).sum()) * np.array([0.5, 1, 2])
    assert cf.metrics.mmd(x, y) == pytest.approx(np.mean([gaussian(width) for width in widths]), abs=1e-7)


@pytest.mark.parametrize("distance", [cf.metrics.energy_distance, lambda x, y: cf.metrics.mmd(x, y, bandwidth=2)])
def test_an_outliers_distance_does_not_round_the_rest_away(distance):
    x, y = np.random.default_rng(0).normal(size=(2, 600, 5))
    scores = [distance(x, np.vstack([y, np.full(5, far)])) for far in (1e2, 1e7)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)


def test_many_blocks_in_single_precision_equal_brute_force():
    x, y = (points + 1e3 for points in clouds(700, 530))
    x[:50] = y[:50]
    own, other, across = pdist(x), pdist(y), cdist(x, y)
    assert cf.metrics.energy_distance(x, y) == pytest.approx(2 * across.mean() - own.mean() - other.mean(), abs=1e-5)
    own, other, across = (np.exp(-(distances**2) / 2).mean() for distances in (own, other, across))
    assert cf.metrics.mmd(x, y, bandwidth=1) == pytest.approx(own + other - 2 * across, abs=1e-6)


@pytest.mark.parametrize("distance", [cf.metrics.energy_distance, cf.metrics.mmd])
def test_no_matrix_is_formed(distance):
    x, y = clouds(4000, 4000)
    distance(x[:9], y[:9])
    tracemalloc.start()
    distance(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 4000**2
    with pytest.raises(ValueError, match="at least 2"):
        distance(x[:1], y)


def score(adata, **options):
    return cf.metrics.held_out_response(adata, "condition", **{"control": "control", "method": "factored"} | options)


def test_held_out_patients():
    adata = trial(conditions=["control", "drug", "a/b"])
    before = state_of(adata)
    table = score(adata, sample_key="patient", label_key="type")
    assert len(table) == 2 * 3 * 3 * 3
    assert (table[["n_control", "n_treated"]] == 30).all(axis=None)
    means = (
        table.query("treatment == 'drug'").groupby("prediction")[["energy_distance", "mmd", "gene_correlation"]].mean()
    )
    for column in ("energy_distance", "mmd"):
        assert 5 * abs(means.loc["map", column]) < means.loc["mean shift", column] < means.loc["no change", column]
    assert means.loc["map", "gene_correlation"] > 0.95 > means.loc["mean shift", "gene_correlation"] > 0.7
    assert np.isnan(means.loc["no change", "gene_correlation"])
    assert state_of(adata) == before


def test_a_hidden_types_own_response_cannot_be_known():
    table = score(trial(), sample_key="patient", hold_out="type").query("prediction == 'map'").set_index("held_out")
    # Only g0 can be learned from the other types: r is at most 2 / sqrt(2² + 3²).
    assert 0.4 < table.loc["t0", "gene_correlation"] < 0.6


def test_hidden_treated_cells_reach_neither_the_pca_nor_the_map(monkeypatch):
    adata, fits, fit = trial(), [], cf.ResponsePrediction.fit

    def recorded(self, *args, **options):
        [model] = fit(self, *args, **options).models_.values()
        fits.append((model.space.to_uns(), model.map.to_arrays(), model.genes.decoder.to_arrays()))
        return self

    monkeypatch.setattr(cf.ResponsePrediction, "fit", recorded)
    for _ in range(2):
        score(adata, sample_key="patient", method="blended")
        adata.X[(adata.obs["patient"] == "p0") & (adata.obs["condition"] == "drug"), 7] += 9
    np.testing.assert_equal(fits[0], fits[3])
    assert not np.allclose(fits[1][0]["components"], fits[4][0]["components"])


def test_a_treatment_that_one_patient_had_does_not_stop_the_others():
    adata = trial(conditions=["control", "drug", "a/b"])
    adata = adata[(adata.obs["condition"] != "a/b") | (adata.obs["patient"] == "p0")]
    with pytest.warns(UserWarning, match="'a/b' is not scored on 'p0'"):
        table = score(adata, sample_key="patient")
    assert table["treatment"].tolist() == ["drug"] * 9


def test_backed_cells_in_fewer_folds(tmp_path):
    (adata := trial(4)).write_h5ad(tmp_path / "trial.h5ad")
    backed = ad.read_h5ad(tmp_path / "trial.h5ad", backed="r")
    tables = [score(data, sample_key="patient", n_folds=2, method="gaussian") for data in (adata, backed)]
    assert tables[0].equals(tables[1])
    assert tables[0]["held_out"].nunique() == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass sample_key"),
        ({"hold_out": "condition"}, "both conditions"),
        ({"hold_out": "type", "n_folds": 1}, "n_folds"),
    ],
)
def test_bad_splits_say_why(options, message):
    with pytest.raises(ValueError, match=message):
        score(trial(), **options)
