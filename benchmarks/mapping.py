"""Spatial mapping beside moscot, and its memory at 100,000 cells onto 50,000 spots.

    python benchmarks/mapping.py bdtnp.h5ad osmfish_cortex.h5ad --moscot-python /path/to/python

Each file has coordinates in obsm["spatial"]. 55% of its cells lose their positions, and the rest all but 20 genes.
Every run is a process of its own. Times leave out imports and cover mapping, positions and imputation.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anndata as ad
import numpy as np
from scipy import sparse
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

SHOWN = 20


def split(path, seed):
    """Cells, tissue, and the tissue's hidden genes."""
    import scanpy as sc

    adata = ad.read_h5ad(path)
    adata = adata[np.random.default_rng(seed).permutation(adata.n_obs)].copy()
    if sparse.issparse(adata.X):
        sc.pp.normalize_total(adata, target_sum=1e4 if adata.n_vars > 500 else None)
        sc.pp.log1p(adata)
    if "slice" in adata.obs:
        adata = adata[adata.obs["slice"] == min(adata.obs["slice"])].copy()
    if adata.n_vars > 200:
        sc.pp.filter_genes(adata, min_cells=adata.n_obs // 5)
        sc.pp.highly_variable_genes(adata, n_top_genes=200, subset=True)
    order, half = np.random.default_rng(seed).permutation(adata.n_vars), adata.n_obs * 11 // 20
    x = sparse.csr_matrix(adata.X).toarray()[:, order]
    xy = np.asarray(adata.obsm["spatial"], float)
    return {"cells": x[:half], "places": xy[:half], "spots": x[half:], "xy": xy[half:]}


def as_anndata(data):
    cells, tissue = ad.AnnData(data["cells"]), ad.AnnData(data["spots"][:, :SHOWN], obsm={"spatial": data["xy"]})
    for adata, prefix in ((cells, "cell"), (tissue, "spot")):
        adata.var_names = [f"gene{j}" for j in range(adata.n_vars)]
        adata.obs_names = [f"{prefix}{i}" for i in range(adata.n_obs)]
    return cells, tissue


def cellferry():
    import cellferry as cf

    def run(cells, tissue, spatial_map=cf.tl.spatial_map):
        spatial_map(cells, tissue)
        return cf.tl.impute_genes(cells, tissue, cells.var_names[SHOWN:]).X, cells.obsm["X_spatial"]

    return run


def moscot():
    import scanpy as sc
    from moscot.problems.space import MappingProblem

    def run(cells, tissue):
        sc.pp.pca(cells, n_comps=30)
        problem = MappingProblem(cells, tissue).prepare(sc_attr={"attr": "obsm", "key": "X_pca"}).solve()
        plan = np.asarray(next(iter(problem.solutions.values())).transport_matrix)
        return (plan / plan.sum(1)[:, None]) @ cells.X[:, SHOWN:], (plan / plan.sum(0)).T @ tissue.obsm["spatial"]

    return run


def neighbors():
    def run(cells, tissue):
        shown = cells.X[:, :SHOWN]
        genes = cells.X[cKDTree(shown).query(tissue.X, 15)[1], SHOWN:].mean(1)
        return genes, tissue.obsm["spatial"][cKDTree(tissue.X).query(shown, 15)[1]].mean(1)

    return run


def correlation(guess, truth):
    return float(np.median(np.nan_to_num([np.corrcoef(a, b)[0, 1] for a, b in zip(guess.T, truth.T, strict=True)])))


def score(method, path):
    data, run = dict(np.load(path)), {"cellferry": cellferry, "moscot": moscot, "neighbors": neighbors}[method]()
    inputs, start = as_anndata(data), time.perf_counter()
    genes, positions = run(*inputs)
    seconds = time.perf_counter() - start
    offset = np.linalg.norm(positions - data["places"], axis=1).mean() / cdist(data["places"], data["xy"]).mean()
    return {"seconds": seconds, "pearson": correlation(genes, data["spots"][:, SHOWN:]), "offset": float(offset)}


def resident(field):
    """GiB, on Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 2**20


def large(n, shared):
    """Simulated counts of 3,000 genes that follow smooth patterns, in n cells and n / 2 spots."""
    import cellferry as cf

    n, shared, rng = int(n), int(shared), np.random.default_rng(0)
    waves, loadings = rng.normal(0, 6, (2, 24)), rng.normal(0, 0.3, (24, 3000)).astype(np.float32)

    def levels(xy, genes):
        return np.exp(np.sin(xy @ waves + np.arange(24)).astype(np.float32) @ loadings[:, genes] - 1.8)

    def counts(xy, genes):
        parts = (rng.poisson(levels(part, genes)).astype(np.float32) for part in np.array_split(xy, 50))
        adata = ad.AnnData(sparse.vstack([sparse.csr_matrix(part) for part in parts]))
        adata.var_names = [f"gene{j}" for j in range(adata.n_vars)]
        return adata

    places, xy = rng.random((n, 2)), rng.random((n // 2, 2))
    cells, tissue = counts(places, slice(None)), counts(xy, slice(shared))
    tissue.obsm["spatial"], spatial_map = xy, cf.tl.spatial_map
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's high-water mark
    before, start = resident("VmRSS"), time.perf_counter()
    spatial_map(cells, tissue)
    mapped = time.perf_counter()
    imputed = cf.tl.impute_genes(cells, tissue).X
    return {
        "map": mapped - start,
        "impute": time.perf_counter() - mapped,
        "gib": resident("VmHWM") - before,
        "output": imputed.nbytes / 2**30,
        "pearson": correlation(imputed[:, -100:], levels(xy, slice(-100, None))),
        "error": float(np.linalg.norm(cells.obsm["X_spatial"] - places, axis=1).mean()),
    }


def apart(python, limit, *arguments):
    """The result of a job in a new process, or None at the time limit."""
    command = [python, __file__, "--job", *map(str, arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return None
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def compare(path, seed, moscot_python, limit):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "split.npz"), **split(path, seed))
        apart(sys.executable, None, "cellferry", file)  # fills numba's cache on disk
        runs = {"cellferry": sys.executable, "neighbors": sys.executable, "moscot": moscot_python}
        results = {name: apart(python, limit, name, file) for name, python in runs.items() if python}
    for name, result in results.items():
        line = f"stopped at {limit} s"
        if result is not None:
            line = "{seconds:6.2f} s  hidden genes r {pearson:.3f}  position offset {offset:.3f}".format(**result)
        if name == "moscot":
            ratio = (limit if result is None else result["seconds"]) / results["cellferry"]["seconds"]
            line += f"  {'about ' if result is None else ''}{ratio:.0f}× cellferry's time (goal 10×)"
        print(f"{Path(path).stem:16} {name:10} {line}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--moscot-python", help="an interpreter that has moscot")
    parser.add_argument("--limit", type=float, default=50, help="seconds for a peer")
    parser.add_argument("--seed", type=int, default=0, help="of the split")
    parser.add_argument("--cells", type=int, default=100_000, help="of the large run; 0 skips it")
    parser.add_argument("--shared", type=int, default=300, help="genes in the large tissue")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(large(*args.job[1:]) if args.job[0] == "large" else score(*args.job)))
        sys.exit()
    for path in args.paths:
        compare(path, args.seed, args.moscot_python, args.limit)
    if args.cells:
        print(
            f"{args.cells:,} cells onto {args.cells // 2:,} spots:",
            "mapping {map:.1f} s, imputing 3,000 genes {impute:.1f} s, {gib:.2f} GiB beyond the input, of which the "
            "output is {output:.2f} (goal: 4 beyond both); r {pearson:.3f}, position error {error:.3f} of the "
            "width".format(**apart(sys.executable, None, "large", args.cells, args.shared)),
        )
