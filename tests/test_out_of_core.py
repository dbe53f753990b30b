import os
import signal
import subprocess
import sys
import time
import tracemalloc

import anndata as ad
import numpy as np
import pytest
from anndata.experimental import read_lazy
from helpers import blobs, state_of
from scipy import sparse

import cellferry as cf
from cellferry._anndata import source
from cellferry.cli import main


def counts():
    adata = blobs()
    adata.X = sparse.csr_matrix(np.random.default_rng(0).poisson(np.exp(adata.X - adata.X.mean())).astype(np.int32))
    adata.layers["spare"], adata.raw = adata.X * 2, adata
    return adata


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(source, "_BLOCK_VALUES", 4000)


@pytest.mark.parametrize("tool", ["transport", "mnn"])
@pytest.mark.parametrize("form", ["backed", "backed dense", "zarr", "zarr dense", "zarr csc"])
def test_a_file_gives_what_memory_gives(monkeypatch, form, tool):
    expected, stored, correct = counts(), counts(), getattr(cf.tl, f"{tool}_correct")
    correct(expected, "batch", write_genes=True)
    stored.X = stored.X.toarray() if "dense" in form else stored.X.tocsc() if "csc" in form else stored.X
    if "zarr" in form:
        stored.write_zarr("in.zarr")
        adata = read_lazy("in.zarr")
    else:
        stored.write_h5ad("in.h5ad")
        adata = ad.read_h5ad("in.h5ad", backed="r")
        monkeypatch.setattr(source, "settings", type(cf.settings)(memory_budget=1000))
    correct(adata, "batch", write_genes=True)
    np.testing.assert_allclose(adata.obsm[f"X_{tool}"], expected.obsm[f"X_{tool}"], atol=1e-3)
    np.testing.assert_allclose(adata.layers[tool].compute(), expected.layers[tool], atol=1e-3)


@pytest.mark.parametrize(("given", "wanted"), [("in.h5ad", "in.h5ad"), ("in.h5ad", "a.zarr"), ("in.zarr", "a.h5ad")])
def test_the_command_streams_and_loses_nothing(given, wanted):
    expected = counts()
    (expected.write_zarr if "zarr" in given else expected.write_h5ad)(given)
    assert main(["correct", given, "-o", wanted, "--batch-key", "batch", "--write-genes", "--lazy"]) == 0
    found = (ad.read_zarr if "zarr" in wanted else ad.read_h5ad)(wanted)
    cf.tl.transport_correct(expected, "batch", write_genes=True)
    np.testing.assert_allclose(found.layers["transport"], expected.layers["transport"], atol=1e-3)
    for matrix, truth in ((found.X, expected.X), (found.raw.X, expected.X), (found.layers["spare"], 2 * expected.X)):
        assert (matrix != truth).nnz == 0
    assert found.obs.columns.equals(expected.obs.columns)


def test_the_matrix_is_never_whole_in_memory(monkeypatch):
    import dask

    rng, (n, genes) = np.random.default_rng(0), (12_000, 3000)
    obs = {"batch": rng.choice(["a", "b"], n)}
    ad.AnnData(rng.random((n, genes), np.float32), obs=obs, var={"few": np.arange(genes) < 99}).write_h5ad("in.h5ad")
    monkeypatch.setattr(source, "_BLOCK_VALUES", 2**19)
    monkeypatch.setattr(cf.settings, "memory_budget", 10**7)
    cf.tl.transport_correct(blobs(), "batch", refine=False)  # compiling takes memory too
    tracemalloc.start()
    adata = ad.read_h5ad("in.h5ad", backed="r")
    cf.tl.transport_correct(adata, "batch", mask_var="few", refine=False, write_genes=True)
    with dask.config.set(scheduler="synchronous"):
        assert adata.layers["transport"].mean().compute() == pytest.approx(0.5, abs=0.01)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * n * genes / 3


def test_what_cannot_stream_is_refused_before_the_work(small_budget):
    counts().write_h5ad("in.h5ad")
    adata = ad.read_h5ad("in.h5ad", backed="r")
    with pytest.raises(cf.MemoryBudgetError, match=r"corrected genes needs .* GiB.*Subset the genes"):
        cf.tl.transport_correct(adata, "batch", matching="exact", write_genes=True)
    by_columns = counts()
    by_columns.X = by_columns.X.tocsc()
    by_columns.write_h5ad("csc.h5ad")
    with pytest.raises(cf.MemoryBudgetError, match="Store it as CSR"):
        cf.tl.transport_correct(ad.read_h5ad("csc.h5ad", backed="r"), "batch")


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize("solver", [["--matching", "entropic", "--epsilon", "1e-5"], ["--matching", "exact"]])
def test_ctrl_c_stops_a_long_solve_and_leaves_the_output(solver):
    rng = np.random.default_rng(0)
    for name, n in (("warm.h5ad", 6000), ("in.h5ad", 44_000)):
        ad.AnnData(rng.normal(size=(n, 20)), obs={"batch": np.arange(n) % 2}).write_h5ad(name)
    options = ["-o", "out.h5ad", "--batch-key", "batch", *solver]
    assert main(["correct", "warm.h5ad", *options[:6]]) == 0
    before = ad.read_h5ad("out.h5ad")
    # A background job inherits an ignored SIGINT.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += "import sys; from cellferry.cli import main; sys.exit(main())"
    with subprocess.Popen(
        [sys.executable, "-c", code, "correct", "in.h5ad", *options], stderr=subprocess.PIPE
    ) as child:
        child.stderr.readline()
        time.sleep(1.5)
        child.send_signal(signal.SIGINT)
        assert child.wait(20) == 130
    assert sorted(os.listdir()) == ["in.h5ad", "out.h5ad", "warm.h5ad"]
    assert state_of(ad.read_h5ad("out.h5ad")) == state_of(before)


def test_an_interrupted_call_leaves_the_anndata():
    def interrupted(x, y):
        raise KeyboardInterrupt

    adata = blobs()
    before = state_of(adata)
    with pytest.raises(KeyboardInterrupt):
        cf.tl.transport_correct(adata, "batch", matching=interrupted, write_genes=True)
    assert state_of(adata) == before


def test_blocks_of_a_sparse_matrix_with_repeated_entries_are_summed_and_the_matrix_is_left_alone(monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_VALUES", 40)
    rng = np.random.default_rng(0)
    matrix = sparse.csr_matrix((rng.integers(1, 9, 300), rng.integers(8, size=300), np.arange(51) * 6), (50, 8))
    indices, truth = matrix.indices.copy(), matrix.toarray()[:, [1, 4, 5]]
    blocks = [block.toarray() for _, block in source.Source(matrix, np.array([1, 4, 5])).read()]
    assert len(blocks) > 8
    np.testing.assert_array_equal(np.concatenate(blocks), truth)
    np.testing.assert_array_equal(matrix.indices, indices)
    assert matrix.data.flags.writeable
