"""Inputs and a clock for the benchmarks."""

import time

import anndata as ad
import numpy as np
import pandas as pd

import cellferry as cf


def timed(function, repeats=3):
    """The shortest of several runs in seconds, and the result. A run of over five seconds is not repeated."""
    best = np.inf
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        best = min(best, time.perf_counter() - start)
        if best > 5:
            break
    return best, result


def real_pcs(path=None):
    """Thirty PCs of an AnnData with obs["condition"] (by default the shipped one), and that column's codes."""
    adata = cf.datasets.kang() if path is None else ad.read_h5ad(path)
    cf.tl.transport_correct(adata, "condition", refine=False)
    return adata.obsm["transport_input"], pd.factorize(adata.obs["condition"])[0]


def many_cells(n, n_batches, seed=0):
    """Real cells drawn with noise. Each batch has one of the two conditions' real shifts, and a random one."""
    pcs, condition = real_pcs()
    rng = np.random.default_rng(seed)
    batch = rng.integers(n_batches, size=n)
    sides = [rng.choice(np.flatnonzero(condition == side), n) for side in (0, 1)]
    points = pcs[np.where(batch % 2, *sides)] + rng.normal(size=(n, 30)) + rng.normal(0, 0.5, (n_batches, 30))[batch]
    obs = pd.DataFrame({"batch": pd.Categorical(batch.astype(str))}, index=np.arange(n).astype(str))
    return ad.AnnData(obs=obs, obsm={"X_pca": points.astype(np.float32)})
