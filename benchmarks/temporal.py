"""Time courses beside Waddington-OT and moscot, and the memory of every analysis.

    python benchmarks/temporal.py --wot path/to/python --moscot path/to/python

Each peer runs once at its defaults, in its own interpreter, with its imports untimed. cellferry runs at its own
defaults, and with that peer's parameters. The two times are the shipped control and stimulated cells, drawn with
noise; accuracy is the share of a cell's mass that reaches its own type.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

PEERS_PARAMETERS = {
    "wot": {"epsilon": 0.05, "rho": (1, 50), "scale": "median", "emphasis": 0, "floor": 0},
    "moscot": {"epsilon": 1e-3, "rho": None, "emphasis": 0},
}
PEER_MEMORY = 14 * 2**30


def two_times(n):
    from common import real_pcs

    import cellferry as cf

    (pcs, condition), rng = real_pcs(), np.random.default_rng(0)
    rows = np.concatenate([rng.choice(np.flatnonzero(condition == side), n) for side in (0, 1)])
    types = pd.factorize(cf.datasets.kang().obs["cell_type"])[0]
    return {"points": (pcs[rows] + rng.normal(size=(2 * n, 30))).astype(np.float32), "types": types[rows]}


def as_adata(points, types):
    obs = pd.DataFrame({"day": np.repeat([0.0, 1.0], len(points) // 2), "type": types})
    return ad.AnnData(points, obs.rename(index=str), obsm={"X_pca": points})


def accuracy(pull, types):
    earlier, later = np.split(np.eye(types.max() + 1)[types], 2)
    masses = np.asarray(pull(later))
    return np.mean((masses * earlier).sum(1) / masses.sum(1))


def run_peer(name, path):
    """In the peer's interpreter."""
    data = dict(np.load(path))
    adata = as_adata(**data)
    if name == "wot":
        import wot

        resource.setrlimit(resource.RLIMIT_AS, (PEER_MEMORY, PEER_MEMORY))
    else:
        from moscot.problems.time import TemporalProblem

        adata.obs["day"] = adata.obs["day"].astype("category")
    print("START", flush=True)
    start = time.perf_counter()
    if name == "wot":
        pull, converged = wot.ot.OTModel(adata, local_pca=0).compute_transport_map(0, 1).X.dot, True
    else:
        solution = TemporalProblem(adata).prepare("day", joint_attr="X_pca").solve()[0, 1].solution
        pull, converged = solution.pull, bool(solution.converged)
    print("RESULT", time.perf_counter() - start, accuracy(pull, data["types"]), converged, flush=True)


def time_peer(python, name, path, limit):
    """Seconds, which are a lower bound unless it finished, and what came of it."""
    with subprocess.Popen([python, __file__, "--run", name, path], stdout=-1, stderr=-1, text=True) as process:
        if not any(line.startswith("START") for line in process.stdout):
            raise RuntimeError(process.stderr.read())
        start = time.perf_counter()
        try:
            output, errors = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            process.kill()
            return ">", limit, "stopped"
    if "RESULT" not in output:
        return ">", time.perf_counter() - start, f"failed: {errors.strip().splitlines()[-1:]}"
    seconds, score, converged = output.split("RESULT")[1].split()[:3]
    return "", float(seconds), f"accuracy {float(score):.3f}" + ("" if converged == "True" else ", not converged")


def time_ours(data, **options):
    from common import timed

    import cellferry as cf

    adata = as_adata(**data)
    seconds, _ = timed(lambda: cf.tl.temporal_coupling(adata, "day", use_rep="X_pca", **options), repeats=2)
    plan = cf.get.coupling(adata, "temporal", 0, 1)
    return seconds, f"accuracy {accuracy(plan.pull, data['types']):.3f}" + ("" if plan.converged else ", not converged")


def speed(sizes, interpreters, longest, folder):
    for n in sizes:
        data, path = two_times(n), str(Path(folder) / "cells.npz")
        np.savez(path, **data)
        default = time_ours(data)
        for name, python in interpreters.items():
            # cellferry's epsilon is relative to the mean cost with the times' means aligned, and moscot's to the mean.
            x, y = np.split(data["points"], 2)
            factor = 1 + (name == "moscot") * ((x.mean(0) - y.mean(0)) ** 2).sum() / (x.var(0) + y.var(0)).sum()
            options = PEERS_PARAMETERS[name]
            equal = time_ours(data, **options | {"epsilon": options["epsilon"] * float(factor)})
            limit = min(longest, max(15, 12 * default[0], 12 * equal[0]))
            bound, seconds, outcome = time_peer(python, name, path, limit)
            print(f"{n:,} cells a time, {name}: {bound}{seconds:.2f} s, {outcome}")
            for title, (own, result) in (("at its defaults", default), (f"with {name}'s parameters", equal)):
                print(
                    f"    cellferry {title}: {own:.3f} s, {result}; {bound}{seconds / own:.0f}× (goal 10×)", flush=True
                )


def memory(n):
    """In a process of its own, since the peak is the process's."""
    import cellferry as cf

    adata = as_adata(**two_times(n))
    for name, call in {
        "temporal_coupling": lambda: cf.tl.temporal_coupling(adata, "day", use_rep="X_pca"),
        "ancestors": lambda: cf.tl.ancestors(adata, 0, "type", time=1),
        "descendants": lambda: cf.tl.descendants(adata, 0, "type", time=0),
        "fate_probabilities": lambda: cf.tl.fate_probabilities(adata, "type"),
        "transition_table": lambda: cf.tl.transition_table(adata, "type"),
        "gene_trends": lambda: cf.tl.gene_trends(adata, 0, "type", time=1),
        "driver_genes": lambda: cf.tl.driver_genes(adata, 0, "type", time=1),
        "transition_entropy": lambda: cf.tl.transition_entropy(adata),
        "interpolate_time": lambda: cf.tl.interpolate_time(adata, 0.5),
        "cellrank_couplings": lambda: cf.get.cellrank_couplings(adata),
        "transition_flows": lambda: cf.tl.transition_flows(adata, "type", n_boot=10),
    }.items():
        start = time.perf_counter()
        call()
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{n:,} cells a time, {name}: {seconds:.1f} s, peak so far {peak:.2f} GiB (goal 2)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wot", help="an interpreter that has wot")
    parser.add_argument("--moscot", help="an interpreter that has moscot")
    parser.add_argument("--sizes", type=int, nargs="*", default=[1000, 5000, 20_000], help="cells a time, for speed")
    parser.add_argument("--large", type=int, default=100_000, help="cells a time, for memory")
    parser.add_argument("--peer-limit", type=float, default=30, help="the most seconds that a peer may take")
    parser.add_argument("--limit", type=float, default=235, help="the most seconds in all")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    args, began = parser.parse_args(), time.perf_counter()
    if args.run:
        memory(int(args.run[1])) if args.run[0] == "memory" else run_peer(*args.run)
        sys.exit()
    peers = {name: getattr(args, name) for name in PEERS_PARAMETERS if getattr(args, name)}
    with tempfile.TemporaryDirectory() as folder:
        speed(args.sizes, peers, args.peer_limit, folder)
    try:
        left = args.limit - (time.perf_counter() - began)
        subprocess.run([sys.executable, __file__, "--run", "memory", str(args.large)], timeout=left, check=True)
    except subprocess.TimeoutExpired:
        print("Out of time. For the rest, pass --sizes with no value, and a higher --limit.")
