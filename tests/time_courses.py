"""Time courses with known truth."""

import anndata as ad
import numpy as np
import pandas as pd

CENTRES = {"P": (0, 0, 0), "A": (5, 4, 0), "B": (5, -4, 0), "Q": (-2, 0, 9), "Z": (-9, 9, -9)}
BRANCHING = [{"P": 60, "Q": 30}, {"P": 30, "A": 20, "B": 15, "Q": 30}, {"A": 50, "B": 30, "Q": 30}]


def course(sizes=BRANCHING, seed=0, dims=6, centres=CENTRES, **columns):
    """sizes[time][type] cells, shuffled. P gives rise to A and B; Q and Z stand apart."""
    rng = np.random.default_rng(seed)
    cells = [(time, kind) for time, row in enumerate(sizes) for kind, n in row.items() for _ in range(n)]
    time, kind = zip(*(cells[i] for i in rng.permutation(len(cells))), strict=True)
    x = rng.normal(0, 0.7, (len(cells), dims))
    x[:, :3] += [centres[k] for k in kind]
    obs = pd.DataFrame({"day": time, "type": pd.Categorical(kind), **columns}, [f"s{seed}c{i}" for i in range(len(x))])
    var = pd.DataFrame(index=[f"g{j}" for j in range(dims)])
    return ad.AnnData(x.astype(np.float32), obs, var, obsm={"X_pca": x.astype(np.float32)})


def at(adata, day):
    return adata[adata.obs["day"] == day]


def unit(plan):
    plan = plan.to_dense() if hasattr(plan, "to_dense") else plan
    return plan / plan.sum()


def by_rows(plan):
    return plan / plan.sum(1, keepdims=True)
