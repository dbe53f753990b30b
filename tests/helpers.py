"""Data with known truth, and scores that do not use the code under test."""

import subprocess
import sys

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.neighbors import NearestNeighbors


def clouds(n=60, m=45, d=5, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)), rng.normal(size=(m, d)) * 1.2 + 0.5


def weights(n, seed=0):
    return np.random.default_rng(seed).dirichlet(np.full(n, 5.0))


def blobs(sizes=((100, 100, 100), (90, 90, 90)), genes=80, shift=0.35, seed=0):
    """Log-like values with sizes[batch][type] cells, shuffled. A fourth type lies near the first."""
    rng = np.random.default_rng(seed)
    centres, shifts = rng.normal(0, 0.6, (4, genes)), rng.normal(0, shift, (len(sizes), genes))
    centres[3] = centres[0] + 0.6 * centres[3]
    pairs = [(batch, kind) for batch, row in enumerate(sizes) for kind, n in enumerate(row) for _ in range(n)]
    batch, kind = rng.permutation(pairs).T
    state = np.outer(rng.normal(size=len(kind)), rng.normal(0, 0.1, genes))
    x = 3 + centres[kind] + shifts[batch] + state + rng.normal(0, 0.25, (len(kind), genes))
    obs = {"batch": pd.Categorical([f"b{b}" for b in batch]), "type": pd.Categorical([f"t{t}" for t in kind])}
    adata = ad.AnnData(x.astype(np.float32), obs=pd.DataFrame(obs, index=[f"c{i}" for i in range(len(x))]))
    adata.var_names = [f"g{j}" for j in range(genes)]
    return adata


def neighbors(points, k=15):
    return NearestNeighbors(n_neighbors=k).fit(points).kneighbors(return_distance=False)


def same_share(points, labels, k=15):
    """For each cell, the share of its neighbours with its own label."""
    codes = pd.factorize(np.asarray(labels))[0]
    return (codes[neighbors(points, k)] == codes[:, None]).mean(1)


def overlap(first, second):
    return (neighbors(first)[:, :, None] == neighbors(second)[:, None]).any(2).mean()


def assert_integrated(points, obs, mixed=0.7):
    """Types are apart, and within them the batches are about as mixed as their sizes allow."""
    assert np.isfinite(points).all()
    assert same_share(points, obs["type"]).mean() > 0.97
    own = obs.groupby(["type", "batch"], observed=True).transform("size") / obs.groupby(
        "type", observed=True
    ).transform("size")
    assert 1 - same_share(points, obs["batch"]).mean() > mixed * (1 - own.mean())


def state_of(adata):
    """Enough of an AnnData to tell whether a call changed it."""
    x = adata.X.toarray() if sparse.issparse(adata.X) else np.asarray(adata.X)
    slots = [list(getattr(adata, name).keys()) for name in ("obs", "var", "obsm", "obsp", "layers", "uns")]
    return x.tobytes(), slots


def run_python(code, **options):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
