"""Near-linear transport beside the full solve and moscot's low-rank one; and a file far larger than a memory cap.

Each timing has a process of its own, so that its peak of memory is its own.
"""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import numpy as np
from common import real_pcs

import cellferry as cf

# The problem that moscot solves: balanced, on the points as they are.
PLAIN = {"rho": None, "emphasis": 0}
MOSCOT = """
import sys, time, anndata, numpy as np
from moscot.problems.time import TemporalProblem
adata = anndata.read_h5ad(sys.argv[1])
adata.obs["time"] = adata.obs["time"].astype("category")
start = time.perf_counter()
problem = TemporalProblem(adata).prepare("time", joint_attr="X_pca")
streamed = {"batch_size": 1024} if adata.n_obs > 40_000 else {}
output = problem.solve(rank=int(sys.argv[2]), **streamed)[0, 1].solution._output
np.savez(sys.argv[3], q=output.q, r=output.r, seconds=time.perf_counter() - start)
"""


def two_times(n, seed=0):
    """The shipped set's two conditions as times. A cell is a real one, half smoothed, with noise as in its vicinity."""
    (pcs, condition), kinds = real_pcs(), cf.datasets.kang().obs["cell_type"].cat.codes.to_numpy()
    rng, points, types = np.random.default_rng(seed), np.empty((2, n, 30), np.float32), []
    for side in (0, 1):
        own = pcs[condition == side]
        near = own[cf.ot.nearest_neighbors(own)[0]]
        drawn = rng.integers(len(own), size=n)
        points[side] = rng.standard_normal((n, 30), np.float32) * np.sqrt(near.var(1).mean(0))
        points[side] += ((own + near.mean(1)) / 2)[drawn]
        types.append(kinds[condition == side][drawn])
    obs = {"time": np.repeat([0, 1], n), "type": np.concatenate(types)}
    return ad.AnnData(obs=obs, obsm={"X_pca": points.reshape(-1, 30)})


def coupled(adata, full=False, **options):
    cf.settings.near_linear_above = np.inf if full else type(cf.settings)().near_linear_above
    start = time.perf_counter()
    cf.tl.temporal_coupling(adata, "time", use_rep="X_pca", **options)
    return time.perf_counter() - start, cf.get.coupling(adata, "temporal", 0, 1)


def distance(plan, truth, adata):
    (x, y), (before, after) = np.split(adata.obsm["X_pca"], 2), np.split(np.eye(10)[adata.obs["type"]], 2)
    tables = [before.T @ each.pull(after) / each.marginals[0].sum() for each in (plan, truth)]
    found, true = (each.barycenters(y) - x for each in (plan, truth))
    r2 = 1 - ((found - true) ** 2).mean(0).sum() / true.var(0).sum()
    return f"tables within {np.abs(tables[0] - tables[1]).sum() / 2:.4f}, R² {r2:.3f}"


def peak():
    return f"{int(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0]) / 2**20:.2f} GiB"


def accuracy(n):
    adata = two_times(n)
    (seconds, plan), (full_seconds, truth) = coupled(adata), coupled(adata, full=True)
    return f"{n}: {seconds:.2f} s against {full_seconds:.2f} s in full; {distance(plan, truth, adata)}"


def growth(n):
    coupled(two_times(31_000))
    seconds, plan = coupled(adata := two_times(n))
    start = time.perf_counter()
    plan.pull(adata.obs["type"].to_numpy()[n:])
    pulled, kept = time.perf_counter() - start, plan.convergence.pairs_kept
    return f"{n}: {seconds:.1f} s, {peak()}, {kept:.2%} of the pairs; a pull takes {pulled:.1f} s"


def low_rank(n, python, rank):
    adata = two_times(n)
    (seconds, plan), (_, truth) = coupled(adata, **PLAIN), coupled(adata, full=True, **PLAIN)
    with TemporaryDirectory() as folder:
        ad.AnnData(adata.obsm["X_pca"], adata.obs[["time"]], obsm={"X_pca": adata.obsm["X_pca"]}).write_h5ad(
            f"{folder}/in.h5ad"
        )
        subprocess.run([python, "-c", MOSCOT, f"{folder}/in.h5ad", str(rank), f"{folder}/out.npz"], check=True)
        q, r, theirs = np.load(f"{folder}/out.npz").values()
    other = cf.ot.LowRankCoupling(q.astype(float), r.astype(float), np.nan, cf.ot.Convergence())
    return (
        f"{n}: {seconds:.1f} s, {distance(plan, truth, adata)}\n"
        f"moscot, rank {rank}: {theirs:.1f} s, {distance(other, truth, adata)}"
    )


def capped(gibibytes):
    """Correct the genes of a dense zarr store three times the size of a hard cap on the process's data."""
    import dask.array as da

    real, width = cf.datasets.kang(), 6000
    n = int(3 * gibibytes * 2**30 / 4 / width) + 1
    drawn, counts = np.random.default_rng(0).integers(real.n_obs, size=n), np.tile(real.X.toarray(), 4).astype("f4")
    rows = da.from_array(drawn, chunks=1000)[:, None]
    matrix = rows.map_blocks(lambda own: counts[own[:, 0]], chunks=(rows.chunks[0], (width,)), dtype="f4")
    with TemporaryDirectory() as folder:
        adata = ad.AnnData(matrix, obs={"batch": real.obs["condition"].to_numpy()[drawn]})
        adata.write_zarr(f"{folder}/in.zarr", chunks=(1000, width))
        command = [
            Path(sys.executable).with_name("cellferry"),
            "correct",
            f"{folder}/in.zarr",
            "-o",
            f"{folder}/out.zarr",
        ]
        limit, start = int(gibibytes * 2**30), time.perf_counter()
        subprocess.run(
            [*command, "--batch-key", "batch", "--write-genes", "--lazy", "-q"],
            check=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
        )
        seconds = time.perf_counter() - start
    return f"{n} × {width}, {matrix.nbytes / 2**30:.1f} GiB, under a cap of {gibibytes}: {seconds:.0f} s"


def alone(job, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        print(process.submit(job, *arguments).result(), flush=True)


warnings.simplefilter("ignore")
if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", type=int, nargs="+", default=[], metavar="CELLS")
    parser.add_argument("--growth", type=int, nargs="+", default=[], metavar="CELLS")
    parser.add_argument("--moscot", metavar="PYTHON", help="an interpreter that has it")
    parser.add_argument("--moscot-cells", type=int, default=100_000)
    parser.add_argument("--rank", type=int, default=50)
    parser.add_argument("--cap", type=float, metavar="GIB")
    args = parser.parse_args()
    for job, sizes in ((accuracy, args.accuracy), (growth, args.growth)):
        for size in sizes:
            alone(job, size)
    if args.moscot:
        alone(low_rank, args.moscot_cells, args.moscot, args.rank)
    if args.cap:
        alone(capped, args.cap)
