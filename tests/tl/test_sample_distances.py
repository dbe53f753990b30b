from functools import partial

import numpy as np
import ot as pot
import pandas as pd
import pytest
from helpers import blobs, state_of
from scipy import sparse
from scipy.spatial.distance import cdist

import cellferry as cf
from cellferry.steps._patients import distances as step
from cellferry.tl import sample_distances


@pytest.fixture
def adata():
    return blobs(((20, 5, 9), (3, 30, 0), (1, 0, 0), (9, 9, 9)), genes=7)


def by_pot(adata, cost):
    clouds = [adata.X[adata.obs["batch"] == name].astype(float) for name in adata.obs["batch"].cat.categories]
    return np.array([[pot.emd2([], [], cost(x, y)) for y in clouds] for x in clouds])


@pytest.mark.parametrize("stored", [0, 30, 10**6])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "correlation"])
def test_named_metrics_equal_pot_with_samples_of_any_size(adata, metric, stored, monkeypatch):
    monkeypatch.setattr(step, "DENSE_SIDE", stored)
    before, found = state_of(adata), sample_distances(adata, "batch", metric=metric)
    truth = by_pot(adata, partial(cdist, metric=metric))
    np.testing.assert_allclose(found ** (1 + (metric == "sqeuclidean")), truth, atol=1e-7)
    assert list(found.index) == list(found.columns) == ["b0", "b1", "b2", "b3"]
    assert state_of(adata) == before


def test_given_metrics(adata):
    projection, blocks = np.random.default_rng(0).normal(size=(7, 2)), partial(cdist, metric="cityblock")
    np.testing.assert_allclose(sample_distances(adata, "batch", metric=blocks), by_pot(adata, blocks))
    truth = by_pot(adata, lambda x, y: cdist(x @ projection, y @ projection))
    np.testing.assert_allclose(sample_distances(adata, "batch", metric=projection), truth, atol=1e-6)


def test_entropic_is_the_sinkhorn_divergence(adata):
    epsilon = 0.05 * cdist(adata.X, adata.X).mean()
    clouds = [adata.X[adata.obs["batch"] == name].astype(float) for name in ("b0", "b1")]
    value = [[pot.solve(cdist(x, y), reg=epsilon, max_iter=10**4).value for y in clouds] for x in clouds]
    found = sample_distances(adata, "batch", method="entropic").loc["b0", "b1"]
    assert found == pytest.approx(value[0][1] - np.trace(value) / 2, rel=2e-3)


@pytest.mark.parametrize("method", ["exact", "entropic", "factored"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_a_shift_costs_its_length(adata, method, metric):
    moved = adata.copy()
    moved.X += 20
    found = sample_distances({"a": adata, "b": moved, "one": adata[:1].copy()}, method=method, metric=metric)
    assert found.loc["a", "b"] == pytest.approx(20 * np.sqrt(7), rel=0.05)
    assert np.isfinite(found.to_numpy()).all()


def test_compositions(adata):
    shares = pd.crosstab(adata.obs["batch"], adata.obs["type"], normalize="index").to_numpy()
    centres = adata.to_df().groupby(adata.obs["type"], observed=True).mean()
    truth = [[pot.emd2(a.copy(), b.copy(), cdist(centres, centres)) for b in shares] for a in shares]
    np.testing.assert_allclose(sample_distances(adata, "batch", composition_key="type"), truth, atol=1e-5)
    unit = pd.DataFrame(1 - np.eye(3), ["t2", "t0", "t1"], ["t2", "t0", "t1"])
    found = sample_distances(adata, "batch", composition_key="type", metric=unit)
    np.testing.assert_allclose(found, cdist(shares, shares, "cityblock") / 2, atol=1e-9)


@pytest.mark.parametrize("options", [{"max_cells": 10}, {"method": "factored", "n_hubs": 3}])
def test_row_order_storage_and_units_do_not_matter(adata, options):
    other = adata[::-1].copy()
    other.X, other.obs["batch"] = sparse.csc_matrix(other.X * 2.0**-30), other.obs["batch"].astype(str)
    expected = sample_distances(adata, "batch", **options)
    np.testing.assert_allclose(sample_distances(other, "batch", **options) * 2.0**30, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_key": None}, "only one sample"),
        ({"method": "sliced"}, "method must be"),
        ({"metric": "ggml"}, "metric must be"),
        ({"metric": np.eye(3)}, "7 dimensions"),
        ({"metric": lambda x, y: np.ones((2, 2))}, "must return"),
        ({"metric": cdist, "method": "factored"}, "named metric"),
        ({"metric": pd.DataFrame([[0]])}, "composition_key"),
        ({"metric": pd.DataFrame([[0]], ["t0"], ["t0"]), "composition_key": "type"}, "lacks 't1', 't2'"),
    ],
)
def test_bad_arguments_are_named(adata, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        sample_distances(adata, **{"sample_key": "batch"} | options)


def test_too_many_samples_are_refused(small_budget):
    with pytest.raises(cf.MemoryBudgetError, match="90 samples"):
        sample_distances(cf.datasets.ggml_toy(n_samples=30, n_cells=3), "sample")
