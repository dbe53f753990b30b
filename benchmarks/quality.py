"""How well real batches are integrated. Each file needs obs["batch"] and obs["cell_type"]."""

import argparse
import logging
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scib_metrics as sm
from integration import METHODS
from scib_metrics.nearest_neighbors import NeighborsResults
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.neighbors import NearestNeighbors

import cellferry as cf

KEYS = {"coarse": "X_transport", "transport": "X_transport", "mnn": "X_mnn", "embed": "X_embed_mnn", "harmony": None}


def integrate(method, points, batch):
    adata = ad.AnnData(obs=pd.DataFrame({"batch": batch.astype(str)}), obsm={"X_pca": points})
    returned = METHODS[method](adata)
    return np.asarray(adata.obsm[KEYS[method]] if KEYS[method] else returned)


def scib(before, after, batch, kind):
    """scib-metrics' default panel: 0.6 of the mean for biology, and 0.4 of that for mixing."""
    after = (after / after.std()).astype(np.float32)
    distances, indices = NearestNeighbors(n_neighbors=90).fit(after).kneighbors(after)
    near, middle, far = (NeighborsResults(indices[:, :k], distances[:, :k]) for k in (15, 50, 90))
    clusters = KMeans(kind.max() + 1, n_init=10, random_state=0).fit_predict(after)
    biology = [score(kind, clusters) for score in (normalized_mutual_info_score, adjusted_rand_score)]
    biology += [sm.isolated_labels(after, kind, batch), sm.silhouette_label(after, kind), sm.clisi_knn(far, kind)]
    mixing = [sm.bras(after, kind, batch), sm.ilisi_knn(far, batch), sm.kbet_per_label(middle, batch, kind)]
    mixing += [sm.graph_connectivity(near, kind), sm.pcr_comparison(before, after, batch, categorical=True)]
    return 0.6 * np.mean(biology) + 0.4 * np.nanmean(mixing)


def purity(method, points, batch, kind):
    """With each of the four commonest types left in one batch: its purity after, over that in its batch before."""

    def own_share(points, own):
        return own[cf.ot.nearest_neighbors(points)[0][own]].mean()

    shares = []
    for private in np.argsort(-np.bincount(kind))[:4]:
        home = batch == np.bincount(batch[kind == private]).argmax()
        rows = home | (kind != private)
        after = own_share(integrate(method, points[rows], batch[rows]), kind[rows] == private)
        shares.append(min(1, after / own_share(points[home], kind[home] == private)))
    return np.mean(shares)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--methods", nargs="+", choices=KEYS, default=["harmony", "transport", "mnn"])
    parser.add_argument("--seed", type=int, default=1, help="draws up to 4,000 cells of each file")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for path in args.files:
        adata = ad.read_h5ad(path)
        adata = adata[np.random.default_rng(args.seed).permutation(adata.n_obs)[:4000]].copy()
        cf.tl.transport_correct(adata, "batch", refine=False)
        points = adata.obsm["transport_input"]
        batch, kind = (pd.factorize(adata.obs[column])[0] for column in ("batch", "cell_type"))
        for method in args.methods:
            after = integrate(method, points, batch)
            print(
                f"{path.stem} {method}: scIB {scib(points, after, batch, kind):.3f},",
                f"kept {cf.metrics.neighbors_kept(points, after, batch):.2f},",
                f"purity {purity(method, points, batch, kind):.2f}",
                flush=True,
            )
