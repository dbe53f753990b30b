"""Times LISI against scib-metrics and harmonypy, or the scores and plots at a million cells.

python benchmarks/metrics.py lisi [--cells 20000]
python benchmarks/metrics.py scale [--cells 1000000]
"""

import argparse
import io
import time

import anndata as ad
import numpy as np
import pandas as pd

import cellferry as cf


def simulated(n, n_batches=4, n_types=12):
    """30 PCs of falling variance, with types and a shift for each batch."""
    rng, spread = np.random.default_rng(0), 0.93 ** np.arange(30)
    batches, types = rng.integers(n_batches, size=n), rng.integers(n_types, size=n)
    points = rng.normal(0, 2, (n_types, 30))[types] + rng.normal(0, 0.3, (n_batches, 30))[batches]
    obs = pd.DataFrame({"batch": batches, "type": types}, index=np.arange(n).astype(str)).astype("category")
    return ad.AnnData(obs=obs, obsm={"X_pca": ((points + rng.normal(size=(n, 30))) * spread).astype(np.float32)})


def timed(job, *args, **options):
    start = time.perf_counter()
    result = job(*args, **options)
    return time.perf_counter() - start, result


def lisi(n):
    """Every cell's LISI from its coordinates, the search included; the best of two runs, so without compilation."""
    import harmonypy
    import scib_metrics
    from scib_metrics.nearest_neighbors import NeighborsResults, pynndescent
    from sklearn.neighbors import NearestNeighbors

    adata = simulated(n)
    points, batches = adata.obsm["X_pca"], adata.obs["batch"].to_numpy()

    def exact_graph():
        distances, indices = NearestNeighbors(n_neighbors=90, n_jobs=-1).fit(points).kneighbors(points)
        return NeighborsResults(indices, distances)

    jobs = {
        "cellferry": lambda: cf.metrics.lisi(points, batches),
        "scib-metrics, pynndescent": lambda: scib_metrics.lisi_knn(pynndescent(points, 90, n_jobs=-1), batches),
        "scib-metrics, exact search": lambda: scib_metrics.lisi_knn(exact_graph(), batches),
        "harmonypy": lambda: harmonypy.compute_lisi(points, adata.obs, ["batch"])[:, 0],
    }
    runs = {name: [timed(job) for _ in range(2)] for name, job in jobs.items()}
    best = {name: min(seconds for seconds, _ in results) for name, results in runs.items()}
    for name, seconds in best.items():
        gap = np.median(np.abs(np.asarray(runs[name][0][1]) - runs["cellferry"][0][1]))
        print(f"{name:28}{seconds:7.2f} s{seconds / best['cellferry']:6.1f}×   median difference {gap:.0e}")


def scale(n):
    """One run of each, at its defaults. A plot's time includes saving it as a PNG."""
    from matplotlib import pyplot as plt

    adata = simulated(n)
    cf.tl.transport_correct(adata, "batch", use_rep="X_pca")
    before, after = adata.obsm["transport_input"], adata.obsm["X_transport"]

    def saved(plot, *args, **options):
        plot(adata, *args, show=False, **options)
        plt.savefig(io.BytesIO(), format="png")
        plt.close()

    jobs = {
        "batch_lisi": lambda: cf.metrics.batch_lisi(after, adata.obs["batch"]),
        "foscttm": lambda: cf.metrics.foscttm(before, after),
        "before_after": lambda: cf.metrics.before_after(adata, label_key="type"),
        "pl.integration, PCA": lambda: saved(cf.pl.integration, label_key="type", basis="pca"),
        "pl.integration, UMAP": lambda: saved(cf.pl.integration, label_key="type"),
        "pl.matches, PCA": lambda: saved(cf.pl.matches, basis="pca"),
        "pl.coupling": lambda: saved(cf.pl.coupling, "type"),
    }
    for name, job in jobs.items():
        print(f"{name:28}{timed(job)[0]:7.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["lisi", "scale"])
    parser.add_argument("--cells", type=int)
    arguments = parser.parse_args()
    benchmark, cells = {"lisi": (lisi, 20_000), "scale": (scale, 1_000_000)}[arguments.what]
    benchmark(arguments.cells or cells)
