"""The integrations beside harmonypy, scanorama and bbknn, on the same PCs and after compilation."""

import argparse
import resource
import subprocess
import tracemalloc
import warnings
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
from common import many_cells, timed

import cellferry as cf


def harmony(adata):
    import harmonypy

    return harmonypy.run_harmony(adata.obsm["X_pca"], adata.obs, "batch", verbose=False).Z_corr


def scanorama(adata):
    import scanorama

    rows = adata.obs.groupby("batch", observed=True).indices.values()
    return scanorama.assemble([adata.obsm["X_pca"][own] for own in rows], verbose=0, batch_size=5000)


def bbknn(adata, umap=False):
    import bbknn
    import scanpy as sc

    bbknn.bbknn(adata, "batch", n_pcs=30)
    if umap:
        sc.tl.umap(adata)


TRANSMORPH = """
import sys, time, anndata, numpy as np
from transmorph.models import MNNCorrection
points, batch = np.load(sys.argv[1]).values()
for step in (10, 1):  # the first run compiles
    parts = [anndata.AnnData(points[batch == b][::step]) for b in np.unique(batch)]
    start = time.perf_counter()
    MNNCorrection(verbose=False).transform(parts, reference=parts[0])
print(time.perf_counter() - start)
"""


def transmorph_seconds(adata, python):
    """transmorph 0.2.8 needs its own Python 3.9, numpy 1.23, numba 0.57 and pynndescent 0.5.10."""
    with TemporaryDirectory() as folder:
        np.savez(path := f"{folder}/cells.npz", adata.obsm["X_pca"], adata.obs["batch"].cat.codes)
        return float(subprocess.check_output([python, "-c", TRANSMORPH, path], cwd=folder).split()[-1])


def ours(function, **options):
    return partial(function, batch_key="batch", use_rep="X_pca", **options)


METHODS = {
    "coarse": ours(cf.tl.transport_correct, refine=False),
    "transport": ours(cf.tl.transport_correct),
    "mnn": ours(cf.tl.mnn_correct),
    "graph": ours(cf.tl.embed_mnn, layout=None),
    "embed": ours(cf.tl.embed_mnn),
    "harmony": harmony,
    "scanorama": scanorama,
    "bbknn": bbknn,
    "bbknn+umap": partial(bbknn, umap=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    parser.add_argument("--sizes", nargs="+", default=["20000x4", "100000x10"], help="cells x batches")
    parser.add_argument("--memory", action="store_true", help="also the peak of the arrays allocated")
    parser.add_argument("--transmorph", metavar="PYTHON", help="also time its MNNCorrection, in this interpreter")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.methods:
        METHODS[name](many_cells(4200, 2))
    for size in args.sizes:
        adata = many_cells(*map(int, size.split("x")))
        for name in args.methods:
            print(f"{size} {name}: {timed(partial(METHODS[name], adata))[0]:.3f} s", end="")
            print(f", process peak so far {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB", end="")
            if args.memory:
                tracemalloc.start()
                METHODS[name](adata)
                print(f", {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB", end="")
                tracemalloc.stop()
            print(flush=True)
        if args.transmorph:
            print(f"{size} transmorph: {transmorph_seconds(adata, args.transmorph):.3f} s", flush=True)
