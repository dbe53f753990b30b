"""Spatial mapping where it is hard: few genes, absent types, pooled spots, and a tissue from another assay.

FOLDER holds bdtnp.h5ad, osmfish_cortex.h5ad, kang_ifnb.h5ad, pbmc_3p5p.h5ad and pancreas_wang_xin.h5ad.
"""

import argparse
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from mapping import correlation
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

import cellferry as cf


def halves(adata, rng):
    order, cut = rng.permutation(adata.n_obs), adata.n_obs * 11 // 20
    return adata[order[:cut]].copy(), adata[order[cut:]].copy()


def placed(tissue, rng):
    """Dissociated cells as a tissue: each type gets a territory."""
    kinds = pd.factorize(tissue.obs["cell_type"])[0]
    tissue.obsm["spatial"] = rng.uniform(0, 10, (kinds.max() + 1, 2))[kinds] + rng.normal(size=(len(kinds), 2))
    return tissue


def variable_genes(adata, n, counts=False):
    logged = adata.copy()
    if counts:
        sc.pp.normalize_total(logged)
        sc.pp.log1p(logged)
    seen = np.asarray((logged.X > 0).mean(0)).ravel() > 0.05
    return adata.var_names[seen][np.argsort(-logged[:, seen].to_df().var().to_numpy())[:n]]


def resampled(tissue, rng):
    """Poisson draws, with a random efficiency for each gene."""
    levels = tissue.to_df().to_numpy() * rng.lognormal(0, 0.5, tissue.n_vars)
    return ad.AnnData(rng.poisson(levels).astype(np.float32), tissue.obs, tissue.var[[]], obsm=dict(tissue.obsm))


def few_genes(embryo, n, rng):
    cells, tissue = halves(embryo[:, rng.permutation(embryo.n_vars)], rng)
    shown, places = tissue[:, :n].copy(), cells.obsm.pop("spatial")
    cf.tl.spatial_map(cells, shown)
    imputed = cf.tl.impute_genes(cells, shown, cells.var_names[n:]).X
    error = np.linalg.norm(cells.obsm["X_spatial"] - places, axis=1).mean()
    return {"r": correlation(imputed, tissue.X[:, n:]), "offset": error / cdist(places, tissue.obsm["spatial"]).mean()}


def flags(cells, tissue, removed):
    tissue = tissue[~tissue.obs["cell_type"].isin(removed)].copy()
    absent = cf.tl.spatial_map(cells, tissue, copy=True)[0].obs["mapping_status"] == "absent"
    lacking = ~cells.obs["cell_type"].isin(tissue.obs["cell_type"])
    return {"absent flagged": absent[lacking].mean(), "others flagged": absent[~lacking].mean()}


def pooled(cells, tissue, rng):
    """Spots of about seven cells. The scores are overlaps with the true proportions."""
    places = tissue.obsm["spatial"]
    centres = rng.permutation(np.unique(places, axis=0))[: len(places) // 7]
    members = np.eye(len(centres))[cKDTree(centres).query(places)[1]].T
    truth = pd.DataFrame(members, columns=tissue.obs_names) @ pd.get_dummies(tissue.obs["cell_type"]).astype(float)
    truth = truth.div(truth.sum(axis=1), axis=0)
    spots = ad.AnnData((members @ tissue.X).astype(np.float32), var=tissue.var, obsm={"spatial": centres})
    cf.tl.spatial_map(cells := cells.copy(), spots)
    found = cf.tl.spot_proportions(cells, spots, "cell_type").reindex(columns=truth.columns).fillna(0).to_numpy()
    guesses = {"overlap": found, "the tissue's mean": truth.mean().to_numpy()}
    return {name: np.minimum(guess, truth.to_numpy()).sum(1).mean() for name, guess in guesses.items()}


def right_type(cells, tissue):
    cells, tissue = cf.tl.spatial_map(cells, tissue.copy(), copy=True)
    cf.tl.map_labels(cells, tissue, "cell_type")
    return {"right type": np.mean(tissue.obs["transferred"].astype(str) == tissue.obs["cell_type"].astype(str))}


def resampled_cases(kang, cortex, rng):
    cells, tissue = halves(kang[kang.obs["condition"] == "control"], rng)
    for n in (300, 40):
        panel = resampled(placed(tissue[:, variable_genes(cells, n, counts=True)].copy(), rng), rng)
        yield f"blood, {n} genes, without B cells and DCs", flags(cells, panel, ["B", "B Activated", "DC"])
    panel = resampled(placed(tissue[:, variable_genes(cells, 600, counts=True)].copy(), rng), rng)
    yield "blood, 600 genes, pooled", pooled(cells, panel, rng)
    cells, tissue = halves(cortex, rng)
    panel = resampled(tissue[:, rng.permutation(tissue.n_vars)[:20]], rng)
    removed = rng.permutation(cortex.obs["cell_type"].cat.categories)[:4]
    yield "osmFISH, 20 genes, without four types", flags(cells, panel, removed)
    yield "osmFISH, 20 genes, pooled", pooled(cells, panel, rng)


def across_assays(name, adata, assay, families, rng):
    """Subtypes are merged. Each of `families` is a tissue alone, and the first is also removed from one."""
    adata = adata.copy()
    adata.obs["cell_type"] = adata.obs["cell_type"].astype(str).str.split("_").str[0].astype("category")
    cells, own = adata[adata.obs["batch"] != assay].copy(), adata[adata.obs["batch"] == assay]
    for n in (30, 200):
        tissue = placed(own[:, variable_genes(cells, n)].copy(), rng)
        yield f"{name}, {n} genes, all types", right_type(cells, tissue)
        for family in families:
            yield f"{name}, {n} genes, only {family}", right_type(cells, tissue[tissue.obs["cell_type"] == family])
        yield f"{name}, {n} genes, without {families[0]}", flags(cells, tissue, families[:1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    embryo, cortex, kang, blood, pancreas = (
        ad.read_h5ad(args.folder / f"{name}.h5ad")
        for name in ("bdtnp", "osmfish_cortex", "kang_ifnb", "pbmc_3p5p", "pancreas_wang_xin")
    )
    scores = []
    for rng in map(np.random.default_rng, range(args.seeds)):
        cases = [(f"fly embryo, {n} genes", few_genes(embryo, n, rng)) for n in (8, 4, 2, 1)]
        cases += resampled_cases(kang, cortex, rng)
        cases += across_assays("10x blood", blood, "5p", ["B", "T", "Mono"], rng)
        cases += across_assays("pancreas", pancreas, "xin", ["beta", "alpha"], rng)
        scores += [(case, score, value) for case, values in cases for score, value in values.items()]
    table = pd.DataFrame(scores, columns=["case", "score", "value"]).groupby(["case", "score"], sort=False)["value"]
    print(table.agg(["mean", "min", "max"]).round(3).to_string())
