"""Times every tool, score, plot and command on a simulation that no default was tuned to.

Each job runs in a new process, so a first call pays for imports and for loading the compiled kernels.
"""

import argparse
import inspect
import multiprocessing
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

import cellferry as cf

GENES, FACTORS, TYPES = 300, 12, 6


def simulated(n, seed=7):
    """Counts of cells in a banded tissue, with effects of batch, time and treatment."""
    rng = np.random.default_rng(seed)
    xy = rng.random((n, 2)) * [3, 2]
    waves = np.sin(xy @ rng.normal(0, 2, (2, FACTORS)) + rng.normal(size=FACTORS))
    sample = rng.integers(12, size=n)
    columns = {"type": (2 * xy[:, 0]).astype(int), "batch": sample % 4, "day": sample % 3, "treated": sample // 6}
    state = waves + rng.normal(0, 0.3, (n, FACTORS))
    for size, codes in zip((1, 0.2, 0.3, 0.3), columns.values(), strict=True):
        state += rng.normal(0, size, (TYPES, FACTORS))[codes]
    rates = np.exp(state.astype("f4") @ rng.normal(0, 0.25, (FACTORS, GENES)).astype("f4") - 1)
    columns |= {"sample": sample, "slice": rng.integers(2, size=n), "mouse": rng.integers(4, size=n)}
    obs = pd.DataFrame({name: pd.Categorical(codes.astype(str)) for name, codes in columns.items()})
    obs.index = obs.index.astype(str)
    var = pd.DataFrame(index=[f"g{j}" for j in range(GENES)])
    return ad.AnnData(sparse.csr_matrix(rng.poisson(rates).astype("f4")), obs, var, obsm={"spatial": xy})


def integration(a):
    points = partial(a.obsm.get, "X_transport")
    yield partial(cf.tl.transport_correct, a, "batch")
    yield partial(cf.tl.transport_map, ad.AnnData(a.X[::4], var=a.var), a)
    yield partial(cf.tl.mnn_correct, a, "batch")
    yield partial(cf.tl.embed_mnn, a, "batch")
    a.obs["known"] = a.obs["type"].where(a.obs["batch"] == "0")
    yield partial(cf.tl.transfer_labels, a, "known", use_rep="X_transport")
    yield partial(cf.get.coupling, a, "transport", "0", "1")
    yield partial(cf.metrics.before_after, a, label_key="type")
    yield partial(cf.metrics.coupling_table, a, "type")
    yield from (partial(score, points(), a.obs["type"]) for score in (cf.metrics.lisi, cf.metrics.label_lisi))
    yield partial(cf.metrics.batch_lisi, points(), a.obs["batch"])
    yield partial(cf.metrics.neighbors_kept, a.obsm["transport_input"], points(), a.obs["batch"])
    yield partial(cf.metrics.label_transfer_accuracy, points(), a.obs["type"], a.obs["batch"])
    yield partial(cf.pl.integration, a, label_key="type")
    yield partial(cf.pl.coupling, a, "type")
    yield partial(cf.pl.matches, a)


def modalities(a):
    source, target = a[: a.n_obs // 2, :150].copy(), a[: a.n_obs // 2, 150:].copy()
    yield partial(cf.tl.translate, source, target)
    yield partial(cf.metrics.foscttm, source.obsm["X_translated"], source.obsm["X_translated"] + 0.1)


def times(a):
    genes, group = list(a.var_names[:6]), {"group": "1", "label_key": "type", "time": 2}
    yield partial(cf.tl.growth_prior, a, proliferation=genes[:3], apoptosis=genes[3:])
    yield partial(cf.tl.temporal_coupling, a, "day")
    yield from (partial(tool, a, **group) for tool in (cf.tl.ancestors, cf.tl.driver_genes, cf.tl.gene_trends))
    yield partial(cf.tl.descendants, a, "1", "type", time=0)
    by_type = cf.tl.fate_probabilities, cf.tl.transition_table, cf.tl.transition_flows, cf.pl.sankey, cf.pl.transitions
    yield from (partial(tool, a, "type") for tool in by_type)
    yield from (partial(tool, a) for tool in (cf.tl.transition_entropy, cf.get.cellrank_couplings))
    yield partial(cf.tl.interpolate_time, a, 0.5)
    yield partial(cf.metrics.held_out_time, a, "day")
    yield partial(cf.pl.trajectory, a, basis="spatial", **group)
    yield partial(cf.pl.gene_trends, a, genes=genes, **group)
    cf.tl.temporal_coupling(a, "day", condition_key="treated", pairs=[(0, 1)])
    yield partial(cf.tl.compare_transitions, a, "type", 0, 1, conditions=("0", "1"), sample_key="sample")


def space(a):
    both = cells, _ = a[: 2 * a.n_obs // 3].copy(), a[2 * a.n_obs // 3 :, :40].copy()
    yield from (partial(tool, *both) for tool in (cf.tl.spatial_map, cf.tl.impute_genes, cf.metrics.held_out_genes))
    yield from (partial(tool, *both, "type") for tool in (cf.tl.spot_proportions, cf.tl.map_labels, cf.pl.mapped_cells))
    yield partial(cf.pl.imputed_genes, *both, list(cells.var_names[:3]))


def slices(a):
    yield partial(cf.tl.align_slices, a, "slice")
    yield partial(cf.tl.transform_points, a, a.obsm["spatial"], "1")
    yield from (partial(tool, a) for tool in (cf.tl.stack_slices, cf.tl.consensus_slice, cf.pl.slices))


def patients(a):
    a.obs["sample"] = a.obs["sample"].astype(str) + "_" + (np.arange(a.n_obs) % (1 + a.n_obs // 12_000)).astype(str)
    yield partial(cf.tl.learn_ground_metric, a, "sample", "treated")
    yield partial(cf.tl.apply_ground_metric, ad.AnnData(a.X, var=a.var), a)
    yield partial(cf.tl.sample_distances, a, "sample", use_rep="X_ggml", max_cells=250)
    yield partial(cf.metrics.held_out_patients, a, "sample", "treated", n_repeats=1)
    tools = cf.tl.rank_metric_genes, cf.pl.ground_metric, cf.pl.metric_genes, cf.pl.training_curve
    yield from (partial(tool, a) for tool in tools)
    distances = cf.tl.sample_distances(a, "sample", use_rep="X_ggml", max_cells=50)
    yield from (partial(plot, distances, a, color="treated") for plot in (cf.pl.sample_distances, cf.pl.samples))


def responses(a):
    train, unseen = (a[(a.obs["mouse"] == "0") == held].copy() for held in (False, True))
    yield partial(cf.tl.predict_response, train, unseen, "treated", control="0", sample_key="mouse", write_genes=True)
    yield partial(cf.tl.apply_response, ad.AnnData(a.X, var=a.var), unseen)
    yield from (partial(tool, unseen) for tool in (cf.tl.rank_response_genes, cf.pl.response, cf.pl.response_genes))
    yield partial(cf.metrics.held_out_response, a, "treated", control="0", sample_key="mouse", label_key="type")
    pair = unseen.obsm["response_input"], unseen.obsm["X_response"]
    yield from (partial(score, *pair) for score in (cf.metrics.energy_distance, cf.metrics.mmd))


def commands(a):
    options = {"correct": "--batch-key batch", "temporal": "--time-key day", "align": "--slice-key slice"}
    with TemporaryDirectory() as folder:
        a.write_h5ad(f"{folder}/in.h5ad")
        a[: a.n_obs // 3, :40].copy().write_h5ad(f"{folder}/tissue.h5ad")
        for name, more in (options | {"map": "tissue.h5ad"}).items():
            line = [Path(sys.executable).with_name("cellferry"), name, "in.h5ad", *more.split(), "-o", "out.h5ad", "-q"]
            call = partial(subprocess.run, line, cwd=folder, check=True, capture_output=True)
            call.name = f"cellferry {name}"
            yield call


JOBS = {job.__name__: job for job in (integration, modalities, times, space, slices, patients, responses, commands)}


def seconds(call):
    start = time.perf_counter()
    if call.func.__module__.startswith("cellferry.pl"):
        import matplotlib.pyplot as plt

        call(show=False)
        plt.gcf().canvas.draw()
        plt.close("all")
    else:
        call()
    return time.perf_counter() - start


def run(job, n, device):
    """A call of over three seconds is not repeated, unless devices are compared."""
    warnings.simplefilter("ignore")
    for call in JOBS[job](simulated(n)):
        if device:
            if "device" not in inspect.signature(call.func).parameters:
                continue
            call.keywords["device"] = device
        home = next(
            (part for part in ("tl", "pl", "metrics", "get") if call.func in vars(getattr(cf, part)).values()), ""
        )
        first = seconds(call)
        later = f"{seconds(call):.3f}" if first < 3 or device else ""
        print(f"| {getattr(call, 'name', f'{home}.{call.func.__name__}')} | {n} | {first:.3f} | {later} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--cells", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--device", choices=["cpu", "cuda"], help="time only the calls that take a device, on this one")
    args = parser.parse_args()
    for size in args.cells:
        for name in args.jobs:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(run, name, size, args.device).result()
