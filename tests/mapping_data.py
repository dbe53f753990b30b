"""Cells and tissues whose true places are known."""

import anndata as ad
import numpy as np
import pandas as pd


def _adata(x, prefix, xy, **obs):
    names = [f"{prefix}{i}" for i in range(len(x))]
    adata = ad.AnnData(x.astype(np.float32), obs=pd.DataFrame(obs, index=names))
    adata.var_names = [f"Gene{j}" for j in range(x.shape[1])]
    adata.obsm["spatial" if prefix == "s" else "truth"] = xy
    return adata


def gradients(n=400, m=300, shared=15, genes=45, dims=2, noise=0.3, seed=0):
    """Genes that vary smoothly over a 2 × 1 (× 1) box. Also returns the tissue's values of all genes, without noise."""
    rng = np.random.default_rng(seed)
    waves, phases = rng.normal(0, 2, (dims, genes)), rng.uniform(0, 6.3, genes)
    xy = rng.random((n + m, dims)) * [2, 1, 1][:dims]
    clean = 2.5 + np.sin(xy @ waves + phases)
    x = np.maximum(clean + rng.normal(0, noise, clean.shape), 0)
    return _adata(x[:n], "c", xy[:n]), _adata(x[n:, :shared], "s", xy[n:]), clean[n:]


def islands(in_cells=(80, 80, 80), in_tissue=(70, 70, 70), shared=20, genes=60, seed=0):
    """Types with these sizes; type t lies around (3 t, 0)."""
    rng = np.random.default_rng(seed)
    centres, sides = rng.normal(3, 0.9, (len(in_cells), genes)), []
    for prefix, sizes, width in (("c", in_cells, genes), ("s", in_tissue, shared)):
        kind = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
        x = np.maximum(centres[kind] + rng.normal(0, 0.4, (len(kind), genes)), 0)
        xy = np.column_stack([3.0 * kind, 0 * kind]) + rng.normal(0, 0.4, (len(kind), 2))
        sides.append(_adata(x[:, :width], prefix, xy, type=pd.Categorical([f"t{t}" for t in kind])))
    return tuple(sides)


def error(cells):
    """The mean distance of the cells from their true places."""
    return np.linalg.norm(cells.obsm["X_spatial"] - cells.obsm["truth"], axis=1).mean()


def correlations(first, second):
    return np.array([np.corrcoef(a, b)[0, 1] for a, b in zip(first.T, second.T, strict=True)])
