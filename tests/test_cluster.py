"""A real cluster of worker processes, on loopback."""

import os

import anndata as ad
import numpy as np
import pytest
from anndata.experimental import read_lazy
from distributed import Client, LocalCluster
from helpers import blobs

import cellferry as cf
from cellferry._anndata import source
from cellferry._workers import solve_each
from cellferry.cli import main

FOUR_BATCHES = ((60, 50, 40), (50, 50, 50), (40, 50, 60), (45, 45, 45))


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options, silence_logs=50) as running:
        yield running


def tasks_done(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_problems_run_on_the_workers_in_order(cluster):
    with Client(cluster):
        done = solve_each(lambda problem: (problem, os.getpid()), [(i, [i]) for i in range(9)], "")
    assert [problem for problem, _ in done] == [(i, [i]) for i in range(9)]
    assert os.getpid() not in {process for _, process in done}
    assert solve_each(lambda _: os.getpid(), [0], "") == [os.getpid()]


def test_a_lazy_pca_and_the_batches_give_the_result_of_one_process(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_VALUES", 4000)
    expected = cf.tl.transport_correct(blobs(FOUR_BATCHES), "batch", matching="unbalanced", copy=True)
    blobs(FOUR_BATCHES).write_zarr(tmp_path / "in.zarr")
    for adata in (read_lazy(tmp_path / "in.zarr"), blobs(FOUR_BATCHES)):
        with Client(cluster) as client:
            before = tasks_done(client)
            cf.tl.transport_correct(adata, "batch", matching="unbalanced")
            assert tasks_done(client) - before > 3 + 2
        np.testing.assert_allclose(adata.obsm["X_transport"], expected.obsm["X_transport"], atol=1e-4)


def test_warnings_errors_and_limits_cross_over(cluster, monkeypatch):
    def short(x, y):
        return cf.ot.solve(x, y, max_iter=1)

    with Client(cluster):
        with pytest.warns(cf.ot.ConvergenceWarning, match="Matching 'b1' to 'b0': Sinkhorn did not converge"):
            cf.tl.transport_correct(blobs(), "batch", matching=short)
        monkeypatch.setattr(cf.settings, "memory_budget", 200_000)
        with pytest.raises(cf.MemoryBudgetError, match="dense 270 × 300 plan"):
            cf.tl.transport_correct(blobs(), "batch", matching=lambda x, y: cf.ot.solve(x, y).to_dense())


def test_the_command_takes_a_scheduler(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blobs(FOUR_BATCHES).write_h5ad("in.h5ad")
    options = ["--batch-key", "batch", "--write-genes", "--lazy", "--scheduler", cluster.scheduler_address]
    with Client(cluster, set_as_default=False) as watcher:
        before = tasks_done(watcher)
    assert main(["correct", "in.h5ad", "-o", "out.h5ad", *options]) == 0
    with Client(cluster, set_as_default=False) as watcher:
        assert tasks_done(watcher) > before
    expected = cf.tl.transport_correct(blobs(FOUR_BATCHES), "batch", write_genes=True, copy=True)
    np.testing.assert_allclose(ad.read_h5ad("out.h5ad").layers["transport"], expected.layers["transport"], atol=1e-3)


def test_a_worker_that_dies_midway_changes_nothing(cluster, tmp_path):
    fuse, here = tmp_path / "fuse", os.getpid()
    fuse.touch()

    def dying(x, y):
        if os.getpid() != here and len(x) == 135 and fuse.exists():
            fuse.unlink()
            os._exit(1)
        return cf.ot.solve(x, y)

    expected = cf.tl.transport_correct(blobs(FOUR_BATCHES), "batch", matching=dying, copy=True)
    with Client(cluster):
        found = cf.tl.transport_correct(blobs(FOUR_BATCHES), "batch", matching=dying, copy=True)
    assert not fuse.exists()
    np.testing.assert_allclose(found.obsm["X_transport"], expected.obsm["X_transport"], atol=1e-4)
