import logging

import anndata as ad
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import cellferry as cf
from cellferry._anndata.cells import Cells
from cellferry._anndata.plans import Plan, as_slots
from cellferry._anndata.results import Slots, write
from cellferry.ot._kernel import GROUP, RowRule, Tiles
from cellferry.ot._tiled_cost import TiledCost


def grouped(n, rng):
    return rng.permutation(n) % (n // GROUP + 1 + rng.integers(3))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from(["sqeuclidean", "euclidean"]), st.booleans())
def test_the_tiled_kernel_is_the_dense_one_times_the_weights(n, m, metric, banned):
    rng = np.random.default_rng(n * m)
    whole = cf.ot.PointCloud(rng.normal(size=(n, 5)), rng.normal(size=(m, 5)), metric)
    whole = whole.within_labels(rng.integers(-1, 2, n), rng.integers(-1, 2, m)) if banned else whole
    rows, columns = grouped(n, rng), grouped(m, rng)
    weights = rng.uniform(1, 9, shape := (rows.max() + 1, columns.max() + 1)) * (rng.random(shape) < 0.6)
    tiled = TiledCost(whole, Tiles(rows, columns, sparse.csr_matrix(weights)))
    matrix = np.exp(-whole.to_dense() / 4) * weights[rows][:, columns]
    for cost, entries in ((tiled, matrix), (tiled.T, matrix.T), (tiled.take(slice(0, n, 3)), matrix[::3])):
        kernel, log_v, a = cost.kernel(4.0), rng.normal(size=cost.shape[1]), rng.random(cost.shape[0])
        scaled = entries * np.exp(log_v)
        shares = scaled / (scaled.sum(1, keepdims=True) + 1e-300)
        close = {"rel": 1e-3, "abs": 1e-5}
        log_rows, log_columns = kernel.sweep(log_v, RowRule(np.log(a)))
        assert np.exp(log_rows) == pytest.approx(scaled.sum(1), **close)
        assert np.exp(log_columns) == pytest.approx(a @ shares, **close)
        u, v = (rng.normal(size=(size, 35)) for size in cost.shape)
        assert np.allclose(kernel.average(log_v, v), shares @ v, atol=1e-3)
        assert np.allclose(kernel.spread(log_v, u), shares.T @ u, atol=1e-3)
        assert np.allclose(kernel.shares(log_v), shares, atol=1e-4)
        found, logs = kernel.strongest(log_v, 1)
        assert np.exp(logs[:, 0]) == pytest.approx(scaled.max(1), **close)
        assert np.column_stack([scaled, 0 * a])[np.arange(len(a)), found[:, 0]] == pytest.approx(scaled.max(1), **close)


@pytest.fixture(scope="module")
def cells():
    """Real cells of two conditions, drawn with noise, and their types."""
    adata = cf.datasets.kang()
    cf.tl.transport_correct(adata, "condition", refine=False)
    rng, types = np.random.default_rng(0), adata.obs["cell_type"].cat.codes.to_numpy()
    drawn = [
        rng.choice(np.flatnonzero(adata.obs["condition"] == name), size)
        for name, size in (("control", 13_000), ("stimulated", 12_000))
    ]
    return [(adata.obsm["transport_input"][i] + rng.normal(size=(len(i), 30)), types[i]) for i in drawn]


def sampled_and_full(monkeypatch, *points, **options):
    full = cf.ot.solve(*points, **options)
    monkeypatch.setattr(cf.settings, "near_linear_above", 10**6)
    return cf.ot.solve(*points, **options), full


@pytest.mark.parametrize("options", [{}, {"epsilon": 0.02, "rho": (0.3, 5)}, {"mass": 0.8}])
def test_it_is_close_to_the_full_plan_and_says_how_close(cells, monkeypatch, caplog, options):
    (x, source_types), (y, target_types) = cells
    with caplog.at_level(logging.INFO, "cellferry"):
        plans = near, full = sampled_and_full(monkeypatch, x, y, **options)
    assert "near-linear" in caplog.text
    assert near.converged
    assert near.convergence.pairs_kept < 0.35
    assert near.convergence.neglected_mass < 0.02
    tables = [np.eye(10)[source_types].T @ plan.pull(np.eye(10)[target_types]) for plan in plans]
    assert np.abs(tables[0] - tables[1]).sum() / 2 < 0.01 * tables[1].sum()
    for found, true in ([p.barycenters(y) - x for p in plans], [p.T.barycenters(x) - y for p in plans]):
        error = ((found - true) ** 2).mean(0).sum() / true.var(0).sum()
        assert error < min(0.05, 3 * near.convergence.sampling_error)
    assert near.cost == pytest.approx(full.cost, rel=0.01)
    assert near.push(np.ones(len(x))) == pytest.approx(near.marginals[1], rel=1e-3, abs=1e-12)
    assert np.abs(near.transport(x[:99]) - full.transport(x[:99])).mean() < 0.05 * x.std()


def test_a_rare_label_keeps_its_partners_and_the_plan_is_stored_whole(cells, monkeypatch, tmp_path):
    (x, _), (y, _) = cells
    rare = [np.arange(len(side)) < 3 for side in (x, y)]
    cost = cf.ot.PointCloud(x, y).within_labels(*(1 * side for side in rare))
    near, _ = sampled_and_full(monkeypatch, cost=cost, rho=1)
    assert near.convergence.pairs_kept < 0.35
    assert near.barycenters(rare[1]) == pytest.approx(1.0 * rare[0])

    adata, rows = ad.AnnData(shape=(len(x) + len(y), 0)), np.arange(len(x) + len(y))
    record, obsm = as_slots([Plan("a", "b", rows[: len(x)], rows[len(x) :], near)], Slots("big"), len(rows))
    write(Cells.of(adata), Slots("big"), "test", record, obsm=obsm)
    adata[::-1].copy().write_h5ad(tmp_path / "a.h5ad")
    stored = cf.get.coupling(ad.read_h5ad(tmp_path / "a.h5ad"), "big", "a", "b")
    assert stored.convergence == near.convergence
    assert np.allclose(stored.barycenters(y[::-1])[::-1], near.barycenters(y), atol=1e-3)


def test_a_plan_too_sharp_to_sample_is_solved_in_full(monkeypatch):
    x, y = np.random.default_rng(0).normal(size=(2, 6000, 30))
    near, full = sampled_and_full(monkeypatch, x, y, epsilon=0.02)
    assert near.convergence.pairs_kept == 1
    assert np.abs(near.barycenters(y) - full.barycenters(y)).mean() < 0.01
