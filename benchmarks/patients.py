"""Distances between samples against a loop over POT, and ground metric learning against ggml-ot.

    python patients.py distances learning --kidney KIDNEY.h5ad --melanoma MELANOMA.h5ad --kang KANG.h5ad
    python patients.py quality --kidney ... --melanoma ... --kang ...

Each file has obs["sample"] and obs["condition"]. "learning" needs ggml-ot. The loop over POT is timed on a random
part of the pairs and scaled up.
"""

import argparse
import time

import anndata as ad
import numpy as np
import ot
import pandas as pd
from common import real_pcs, timed
from scipy.spatial.distance import cdist
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier

import cellferry as cf

KEYS = "sample", "condition"


def compare_distances(name, adata, n_checked):
    ours, found = timed(lambda: cf.tl.sample_distances(adata, "sample", use_rep="X").to_numpy(), repeats=1)
    clouds = [adata.X[rows].astype(float) for rows in adata.obs.groupby("sample", observed=True).indices.values()]
    pairs = np.random.default_rng(0).permutation(np.column_stack(np.triu_indices(len(clouds), 1)))
    some = pairs[:n_checked]
    loop, truth = timed(
        lambda: [ot.emd2([], [], cdist(clouds[i], clouds[j]), numItermax=10**9) for i, j in some], repeats=1
    )
    loop *= len(pairs) / len(some)
    error = np.abs(found[tuple(some.T)] / truth - 1).max()
    print(
        f"{name}, {len(pairs)} pairs: cellferry {ours:.1f} s, POT {loop:.1f} s (from {len(some)} pairs), "
        f"{loop / ours:.1f}x; largest relative difference {error:.0e}",
        flush=True,
    )


def large_samples(path, n_samples, n_cells):
    """Real cells' PCs with a little noise. Each sample draws from one condition, in its own proportions."""
    (pcs, condition), rng, clouds = real_pcs(path), np.random.default_rng(0), []
    for k in range(n_samples):
        own = pcs[condition == k % 2]
        odds = np.exp(own[:, :5] / own[:, :5].std(0) @ rng.normal(0, 0.2, 5))
        chosen = rng.choice(own, n_cells, p=odds / odds.sum())
        clouds.append(chosen + rng.normal(0, 0.3, chosen.shape))
    obs = pd.DataFrame({"sample": pd.Categorical(np.arange(n_samples).repeat(n_cells))}).rename(index=str)
    return ad.AnnData(np.concatenate(clouds), obs)


def cohort(adata, seed, n_cells=150):
    """Up to 31 random samples a class, of those with 40 cells or more, cut to `n_cells` and standardised."""
    obs = adata.obs[list(KEYS)].astype(str).reset_index(drop=True).sample(frac=1, random_state=seed)
    obs = obs[obs.groupby("sample")["sample"].transform("size") >= 40]
    chosen = obs.drop_duplicates("sample").groupby("condition").head(31)["sample"]
    obs = obs[obs["sample"].isin(chosen)].groupby("sample").head(n_cells)
    # Melanoma's samples are named as "Pre_P1", and Kang's as "101_control".
    obs["patient"] = obs["sample"].str.replace(r"^(?:Pre|Post)_([^_]+).*|^(\d+)_.*", r"\1\2", regex=True)
    x = adata.X[obs.index]
    return ad.AnnData((x - x.mean(0)) / x.std(0), obs.rename(index=str))


def accuracy(train, test, projection):
    both = ad.concat([train, test])
    distances = cf.tl.sample_distances(both, "sample", use_rep="X", metric=projection)
    known, truth = (part.obs.groupby("sample", observed=True)["condition"].first() for part in (train, test))
    vote = KNeighborsClassifier(5, metric="precomputed").fit(np.zeros((len(known),) * 2), known)
    return balanced_accuracy_score(truth, vote.predict(distances.loc[truth.index, known.index].to_numpy()))


def compare_learning(name, adata, epochs, n_cells):
    """Both sides get the same cells: ggml-ot needs samples of one size."""
    import ggml_ot

    adata = cohort(adata, 0, n_cells)
    adata = adata[adata.obs.groupby("sample")["sample"].transform("size") == n_cells]
    held_out = pd.factorize(adata.obs["patient"])[0] % 3 == 0
    train, test = adata[~held_out].copy(), adata[held_out].copy()
    stepped = timed(lambda: cf.GroundMetric(use_rep="X", max_iter=epochs, min_gain=0).fit(train, *KEYS))[0]
    ours, model = timed(lambda: cf.GroundMetric(use_rep="X").fit(train, *KEYS))
    dataset = ggml_ot.from_anndata(train.copy(), *KEYS, n_cells=n_cells)
    start = time.perf_counter()
    theirs = np.asarray(ggml_ot.train(dataset, max_iter=epochs, plot_iter=0, return_dataset=False)).T
    peer = time.perf_counter() - start
    print(
        f"{name}, {train.obs['sample'].nunique()} samples of {n_cells}: an epoch, cellferry {stepped / epochs:.4f} s, "
        f"ggml-ot {peer / epochs:.2f} s, {peer / stepped:.0f}x; a fit, {ours:.2f} s and {peer:.1f} s, "
        f"{peer / ours:.0f}x; accuracy on this one split {accuracy(train, test, model.record['projection']):.2f} "
        f"and {accuracy(train, test, theirs):.2f}",
        flush=True,
    )


def report_quality(name, adata, repeats):
    options = {"patient_key": "patient", "n_repeats": 1, "use_rep": "X"}
    runs = [cf.metrics.held_out_patients(cohort(adata, s), *KEYS, rng=s, **options).scores for s in range(repeats)]
    scores = pd.concat(runs).drop(columns="repeat").query("metric != 'euclidean'")
    print(name, scores.groupby("metric").agg(["mean", "sem"]).round(3).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["distances", "learning", "quality"])
    for data in ("kidney", "melanoma", "kang"):
        parser.add_argument(f"--{data}", required=True)
    parser.add_argument("--samples", type=int, default=30, help="of 2,000 cells; the time of a pair is the same at 100")
    parser.add_argument("--epochs", type=int, default=30, help="30 is ggml-ot's default")
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    kidney, melanoma = ad.read_h5ad(args.kidney), ad.read_h5ad(args.melanoma)
    cf.tl.learn_ground_metric(cf.datasets.ggml_toy(), *KEYS)  # compiles
    if "distances" in args.parts:
        scaled = ad.AnnData((kidney.X - kidney.X.mean(0)) / kidney.X.std(0), kidney.obs)
        compare_distances("kidney", scaled, 30_000)
        compare_distances("2,000 cells a sample", large_samples(args.kang, args.samples, 2000), 20)
    if "learning" in args.parts:
        compare_learning("melanoma", melanoma, args.epochs, 150)
        compare_learning("kidney", kidney, args.epochs, 40)
    if "quality" in args.parts:
        kang = ad.AnnData(real_pcs(args.kang)[0], ad.read_h5ad(args.kang, backed="r").obs)
        for title, cells in (("melanoma", melanoma), ("kidney", kidney), ("Kang", kang)):
            report_quality(title, cells, args.repeats)
