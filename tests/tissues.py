"""Simulated slices whose true positions are known."""

import anndata as ad
import numpy as np
import pandas as pd


def turned(points, degrees):
    angle = np.radians(degrees)
    return points @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def grid(side):
    return np.indices((side, side)).reshape(2, -1).T / (side - 1)


def scattered(n, seed, shift=0.0):
    return np.random.default_rng(seed).random((n, 2)) + np.array([shift, 0])


def expression(truth):
    """Twenty genes, each a wave across the tissue."""
    rng = np.random.default_rng(0)
    return np.sin(truth @ rng.normal(0, 5, (2, 20)) + rng.uniform(0, 7, 20))


def section(truth, given=None, seed=0, noise=0.3):
    """A slice whose spots truly lie at `truth`, and were recorded at `given`."""
    x = expression(truth) + np.random.default_rng([seed, len(truth)]).normal(0, noise, (len(truth), 20))
    return ad.AnnData(
        x,
        obs=pd.DataFrame(index=[f"s{seed}-{i}" for i in range(len(truth))]),
        var=pd.DataFrame(index=[f"Gene{j}" for j in range(20)]),
        obsm={"spatial": truth.copy() if given is None else given, "truth": truth},
    )


def series(labels=("a", "b", "c"), n=400):
    """Slices in one shuffled AnnData, each turned and shifted further than the last. The first is as it truly lies."""
    truths = [scattered(n + 30 * k, k, 0.15 * k) for k in range(len(labels))]
    parts = [section(truth, turned(truth, 100 * k) + 5 * k, k) for k, truth in enumerate(truths)]
    adata = ad.concat(parts)
    adata.obs["slice"] = np.repeat(labels, [len(truth) for truth in truths])
    return adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()


def error(adata, key="spatial_aligned"):
    """The mean distance from the true positions, in a tissue of width 1."""
    return np.linalg.norm(adata.obsm[key][:, :2] - adata.obsm["truth"], axis=1).mean()
