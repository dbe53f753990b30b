"""Slice alignment beside moscot, PASTE2 and PASTE, and its memory on large slices.

    python benchmarks/slices.py layers.h5ad [--small other.h5ad] [--recover tissue.h5ad ...]

A file holds counts, obs["slice"] and obsm["spatial"]; its first two slices are aligned. With obs["cell_type"], the
agreement is the share of a plan's mass that joins spots of one label. Needs moscot, paste2 and paste-bio.
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import time
import warnings

import anndata as ad
import numpy as np
from scipy import sparse

import cellferry as cf


def turned(points, degrees):
    angle = np.radians(degrees)
    return points @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def first_pair(path):
    adata = ad.read_h5ad(path)
    pair = [adata[adata.obs["slice"] == name].copy() for name in sorted(set(adata.obs["slice"]))[:2]]
    for part, degrees in zip(pair, (0, 100), strict=True):
        part.obsm["spatial"] = turned(np.asarray(part.obsm["spatial"], float), degrees)
    return pair


# Each imports what it needs, and returns the function to time.
def cellferry():
    align, coupling = cf.tl.align_slices, cf.get.coupling

    def run(pair):
        align(pair)
        return coupling(pair, "slices", 0, 1).to_dense()

    return run


def moscot():
    import scanpy as sc
    from moscot.problems.space import AlignmentProblem

    def run(pair):
        adata = ad.concat(pair, label="batch", index_unique="-")
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        return np.asarray(AlignmentProblem(adata).prepare("batch").solve()["0", "1"].solution.transport_matrix)

    return run


def paste2():
    from paste2.PASTE2 import partial_pairwise_align

    return lambda pair: partial_pairwise_align(*pair, s=0.7, dissimilarity="pca", verbose=False)


def paste():
    import ot
    from paste import pairwise_align

    def conditional_gradient(a, b, cost, reg, f, df, start, search, **options):
        # PASTE's line search predates the gradient that POT now passes to it.
        return original(a, b, cost, reg, f, df, start, lambda *args, **more: search(*args[:5], **more), **options)

    original, ot.optim.cg = ot.optim.cg, conditional_gradient
    return lambda pair: pairwise_align(*pair, gpu_verbose=False)


def timed_alignment(tool, path, pipe):
    warnings.simplefilter("ignore")
    run, pair = tool(), first_pair(path)
    pipe.send("ready")
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        plan = run(pair)
    seconds, quality = time.perf_counter() - start, ""
    if "cell_type" in pair[0].obs:
        same = np.equal.outer(*(part.obs["cell_type"].to_numpy(str) for part in pair))
        quality = f", agreement {plan[same].sum() / plan.sum():.3f}"
    pipe.send((seconds, quality))


def large_alignment(n, pipe):
    """Simulated cells with sparse counts of 300 genes, each a wave across the tissue. The slices overlap by 80%."""
    rng = np.random.default_rng(0)
    waves, phases, pair = rng.normal(0, 6, (2, 300)), rng.uniform(0, 7, 300), []
    for shift in (0, 0.2):
        truth = rng.random((n, 2)) + np.array([shift, 0])
        counts = [rng.poisson(0.2 * np.exp(np.sin(part @ waves + phases))) for part in np.array_split(truth, 100)]
        counts = sparse.vstack([sparse.csr_matrix(part, dtype=np.float32) for part in counts])
        pair.append(ad.AnnData(counts, obsm={"spatial": turned(truth, 500 * shift) * (1 + 5000 * shift)}))
    align = cf.tl.align_slices
    pipe.send("ready")
    start = time.perf_counter()
    align(pair)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    error = np.linalg.norm(pair[1].obsm["spatial_aligned"] - truth, axis=1).mean()
    pipe.send((seconds, f", peak {peak:.2f} GiB for the whole process (goal 2), error {error:.2%} of the width"))


def recovery(path):
    """Split a slice into random halves, three times, and move one. Errors are shares of the slice's radius."""
    adata = ad.read_h5ad(path)
    adata = adata[adata.obs["slice"] == min(adata.obs["slice"].astype(str))] if "slice" in adata.obs else adata
    truth = np.asarray(adata.obsm["spatial"], float)
    truth = truth - truth.mean(0)
    truth /= np.sqrt(truth.var(0).sum())
    cases = {
        "turned": (truth, 1, {}),
        "other units": (1000 * truth, 1, {}),
        "cropped": (truth, 0.7, {}),
        "both": (1000 * truth, 0.7, {}),
        "mirrored": (truth * [1, -1], 1, {"allow_reflection": True}),
        "sheared": (truth @ [[1.25, 0.2], [0, 0.85]], 1, {"transform": "affine"}),
        "bent": (truth + 0.15 * np.sin(1.5 * truth[:, ::-1] + 1), 1, {"transform": "nonrigid"}),
    }
    errors = {name: [] for name in cases}
    for rng in map(np.random.default_rng, range(3)):
        half, degrees = rng.random(len(truth)) < 0.5, rng.uniform(0, 360)
        rank = turned(truth, rng.uniform(0, 360))[:, 0].argsort().argsort() / len(truth)
        for name, (points, kept, options) in cases.items():
            fixed, moving = ~half & (rank < kept), half & (rank >= 1 - kept)
            pair = [adata[fixed].copy(), adata[moving].copy()]
            pair[0].obsm["spatial"], pair[1].obsm["spatial"] = truth[fixed], turned(points[moving], degrees)
            cf.tl.align_slices(pair, **options)
            errors[name].append(np.linalg.norm(pair[1].obsm["spatial_aligned"] - truth[moving], axis=1).mean())
    print(f"{path}: " + ", ".join(f"{name} {np.mean(values):.1%}" for name, values in errors.items()), flush=True)


def in_fresh_process(function, *args, limit=None):
    """The seconds that a first call takes and a note on its result, or the limit if it was stopped there."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=function, args=(*args, sender))
    process.start()
    sender.close()
    receiver.recv()
    result = receiver.recv() if receiver.poll(limit) else (limit, ", stopped: the ratio is a lower bound")
    process.kill()
    process.join()
    return result


def compare(path, peers):
    own, note = min(in_fresh_process(timed_alignment, cellferry, path) for _ in range(2))  # the first may compile
    print(f"{path}\n  cellferry {own:.2f} s{note}", flush=True)
    for tool, goal, limit in peers:
        seconds, note = in_fresh_process(timed_alignment, tool, path, limit=limit)
        print(f"  {tool.__name__} {seconds:.2f} s, {seconds / own:.1f}× (goal {goal}×){note}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers")
    parser.add_argument("--small", help="slices of a few hundred spots")
    parser.add_argument("--recover", nargs="*", default=[], help="files on which to recover known transforms")
    parser.add_argument("--cells", type=int, default=200_000)
    parser.add_argument("--limit", type=float, default=45, help="seconds for moscot and for PASTE2")
    args = parser.parse_args()
    compare(args.layers, [(moscot, 10, args.limit), (paste2, 30, args.limit), (paste, 2, args.limit / 4)])
    if args.small:
        compare(args.small, [(paste2, 2, args.limit / 4), (paste, 2, args.limit / 4)])
    seconds, note = in_fresh_process(large_alignment, args.cells)
    print(f"two slices of {args.cells} cells: {seconds:.1f} s{note}")
    for path in args.recover:
        recovery(path)
