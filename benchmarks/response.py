"""Time the response maps beside ott-jax, and score them.

    python benchmarks/response.py speed --data FOLDER      # needs ott-jax, flax, optax and torch
    python benchmarks/response.py accuracy --data FOLDER   # the neural maps need torch

FOLDER holds kang_ifnb.h5ad and, for `accuracy`, emt_a549.h5ad and hipc_tcell_flow.h5ad. An error is the energy distance
to the treated cells, summed over patients and types, over the same for no change. Between Gaussians it is the share of
variance that is unexplained.
"""

import argparse
import contextlib
import io
import time
import tracemalloc
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from common import timed

import cellferry as cf

METHODS = ["factored", "gaussian", "entropic", "blended", "convex", "monge_gap"]


def as_adata(*sides):
    labels = np.repeat(["control", "treated"][: len(sides)], [len(side) for side in sides])
    obs = pd.DataFrame({"condition": pd.Categorical(labels)}, index=np.arange(len(labels)).astype(str))
    return ad.AnnData(obs=obs, obsm={"X_pca": np.concatenate(sides)})


def predict(x, y, new, **options):
    unseen = as_adata(new)
    cf.tl.predict_response(as_adata(x, y), unseen, "condition", control="control", use_rep="X_pca", **options)
    return unseen.obsm["X_response"]


def gaussians(n, d=30):
    """Control cells, treated cells, new cells, and the score of a prediction for those."""
    rng = np.random.default_rng(0)
    first, second = (np.linalg.qr(rng.normal(size=(d, d)))[0] for _ in range(2))
    stretch, shift = first * np.geomspace(0.5, 2, d) @ first.T, rng.normal(0, 2, d)
    x, y, new = rng.normal(size=(3, n, d)) @ (second * np.geomspace(0.7, 1.5, d)).T
    truth = new @ stretch + shift
    clouds = (points.astype(np.float32) for points in (x, y @ stretch + shift, new))
    return *clouds, lambda moved: ((moved - truth) ** 2).sum(1).mean() / truth.var(0).sum()


def kang_pcs(counts):
    """All cells, as 30 PCs."""
    adata = cf.tl.predict_response(counts, counts, "condition", control="control", method="gaussian", copy=True)
    return ad.AnnData(obs=adata.obs.copy(), obsm={"X_pca": adata.obsm["response_input"]})


def donors(adata):
    """As `gaussians`: half of the donors to fit on, and the rest to score."""
    points, obs = adata.obsm["X_pca"], adata.obs
    seen, control = (
        obs["patient"].isin(sorted(set(obs["patient"]))[::2]).to_numpy(),
        (obs["condition"] == "control").to_numpy(),
    )
    names = (obs["patient"].astype(str) + obs["cell_type"].astype(str)).to_numpy()
    new = points[~seen & control]
    groups = [(names[~seen & control] == name, points[~control & (names == name)]) for name in set(names[~seen])]
    groups = [(rows, treated) for rows, treated in groups if min(rows.sum(), len(treated)) >= 20]

    def total(moved):
        return sum(cf.metrics.energy_distance(moved[rows], treated) for rows, treated in groups)

    return points[seen & control], points[seen & ~control], new, lambda moved: total(moved) / total(new)


def entropic(name, x, y, new, score):
    import jax
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    def ours():
        return cf.steps.EntropicMap().fit(cf.steps.Sample.of(x, y)).transport(new)

    compiled = jax.jit(lambda x, y, new: linear.solve(PointCloud(x, y)).to_dual_potentials().transport(new))
    print(f"Entropic map, {name}: fit on {len(x)} and {len(y)} cells, predict {len(new)}")
    for call, repeats in (("first call", 1), ("again", 3)):
        (own, moved), (peer, theirs) = timed(ours, repeats), timed(lambda: np.asarray(compiled(x, y, new)), repeats)
        print(
            f"  {call}: {own:.3f} s (error {score(moved):.3f}), ott-jax {peer:.2f} s (error {score(theirs):.3f}): "
            f"{peer / own:.1f} times (goal 10)"
        )
    for method in ("entropic", "factored"):
        own, moved = timed(lambda method=method: predict(x, y, new, method=method))
        print(f"  all of predict_response, {method}: {own:.3f} s (error {score(moved):.3f}): {peer / own:.1f} times")


def neural_dual(x, y, new, score, budget, tuned):
    """ott-jax's error, seconds and steps, from the first step on. Batches have 256 cells, in standard units."""
    import jax
    import optax
    from ott.neural.methods.neuraldual import W2NeuralDual
    from ott.neural.networks.icnn import ICNN
    from ott.neural.networks.potentials import PotentialMLP

    rng, unit, d = np.random.default_rng(0), x.std(0).mean(), x.shape[1]
    sides = [(side - side.mean(0)) / unit for side in (x, y)]
    trace, start = [], time.perf_counter()

    def batches(side):
        while True:
            yield side[rng.integers(len(side), size=256)]

    def check(step, potentials):
        nonlocal start
        jax.block_until_ready(solver.state_f.params)  # or steps would queue up, and run while the clock is stopped
        if (spent := time.perf_counter() - start) >= min(trace[-1][1] + budget / 10 if trace else 0, budget):
            gradient = solver.state_f.potential_gradient_fn(solver.state_f.params)
            moved = np.asarray(gradient((new - x.mean(0)) / unit)) * unit + y.mean(0)
            trace.append((score(moved), spent, step + 1))
            start = time.perf_counter() - spent  # scoring is not timed
            if spent >= budget:
                raise TimeoutError

    options = {}
    if tuned:
        options = {
            "neural_f": ICNN(d, [64, 64], init_fn=jax.nn.initializers.normal(0.01), gaussian_map_samples=sides),
            "neural_g": PotentialMLP([64, 64], is_potential=False),
            "optimizer_f": optax.adam(3e-4, b1=0.5, b2=0.9),
            "optimizer_g": optax.adam(1e-3, b1=0.5, b2=0.9),
            "conjugate_solver": None,
            "amortization_loss": "objective",
            "num_inner_iters": 10,
            "back_and_forth": False,
        }
    solver, loaders = W2NeuralDual(d, **options), [batches(side) for side in sides]
    with contextlib.suppress(TimeoutError), contextlib.redirect_stderr(io.StringIO()):
        solver(*loaders, *loaders, callback=check)
    return trace


def neural(name, x, y, new, score, budget):
    import torch  # noqa: F401  neither side's import is timed

    own, fitted = timed(lambda: cf.steps.ConvexMap().fit(cf.steps.Sample.of(x, y)), 1)
    error = score(fitted.transport(new))
    print(f"Convex network, {name}: error {error:.3f} in {own:.1f} s. ott-jax's neural dual gets {budget:g} s")
    for tuned, setting in enumerate(("at its defaults", "set up much as ours is")):
        trace = neural_dual(x, y, new, score, budget, tuned)
        best = min(trace)[0]
        _, spent, step = next(entry for entry in trace if entry[0] <= 1.02 * best)
        verdict = f"{spent / own:.1f} times" if error <= best else "NOT REACHED"
        print(
            f"  {setting}: at best {best:.3f}; within 2% of that after {step} steps and {spent:.0f} s "
            f"({trace[0][1]:.0f} s to compile): {verdict} (goal 2)"
        )


def million(x, y, sizes):
    model = cf.ResponsePrediction(use_rep="X_pca").fit(as_adata(x, y), "condition", control="control")
    for n in sizes:
        unseen = as_adata(np.resize(x, (n, x.shape[1])))
        tracemalloc.start()
        seconds, _ = timed(lambda unseen=unseen: model.predict(unseen), 1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"Predicting {n} cells: {seconds:.1f} s, peak {peak / 2**20:.0f} MiB, {peak / n:.0f} bytes a cell")


def speed(counts, scale, budget):
    real = donors(kang_pcs(counts))
    entropic("Kang", *real)
    entropic("few Gaussians", *gaussians(400))
    entropic("Gaussians", *gaussians(int(8000 * scale)))
    neural("Kang", *real, budget)
    million(*real[:2], [int(n * scale) for n in (250_000, 1_000_000)])


def two_groups(path, key, control, treated):
    """Two groups as if they were conditions, in random halves."""
    adata, rng = ad.read_h5ad(path), np.random.default_rng(0)
    adata = adata[rng.permutation(np.flatnonzero(adata.obs[key].isin([control, treated])))[:6000]].copy()
    adata.obs["condition"] = np.where(adata.obs[key] == control, "control", "treated")
    adata.obs["half"] = np.arange(adata.n_obs) % 2
    return adata


def accuracy(counts, folder, methods):
    kang, rng = kang_pcs(counts), np.random.default_rng(0)
    groups = pd.factorize(kang.obs["condition"].astype(str) + kang.obs["cell_type"].astype(str))[0]
    thinned = kang[rng.random(kang.n_obs) < rng.choice([0.25, 0.5, 1], groups.max() + 1)[groups]].copy()
    by_donor = {"sample_key": "patient", "label_key": "cell_type", "n_folds": 2, "use_rep": "X_pca"}
    cases = {
        "donors": (kang, by_donor),
        "thinned": (thinned, by_donor),
        "types": (kang, by_donor | {"hold_out": "cell_type", "n_folds": 3}),
        "emt": (two_groups(folder / "emt_a549.h5ad", "time", 0, 3), {"hold_out": "half"}),
        "flow": (
            two_groups(folder / "hipc_tcell_flow.h5ad", "batch", "Yale", "Nhlbi"),
            {"hold_out": "half", "label_key": "cell_type"},
        ),
    }
    table, (x, y, new, score) = {}, gaussians(1500)
    for name, options in {**{method: {"method": method} for method in methods}, "rho=None": {"rho": None}}.items():
        table[name] = {"gaussians": score(predict(x, y, new, **options))}
        for case, (adata, split) in cases.items():
            scores = cf.metrics.held_out_response(adata, "condition", control="control", **split, **options)
            sums = scores.groupby("prediction")["energy_distance"].sum()
            table[name][case] = sums["map"] / sums["no change"]
            table.setdefault("mean shift", {})[case] = sums["mean shift"] / sums["no change"]
    table["mean shift"]["gaussians"] = score(new + y.mean(0) - x.mean(0))
    print(pd.DataFrame(table).T.round(3).to_string())


def genes_and_flags(counts):
    scores = cf.metrics.held_out_response(
        counts, "condition", control="control", sample_key="patient", label_key="cell_type", n_folds=2
    )
    print(scores.groupby("prediction")["gene_correlation"].mean().round(3).to_string())
    obs, shared = counts.obs, kang_pcs(counts)
    hidden = {
        "donors": obs["patient"].isin(sorted(set(obs["patient"]))[::2]),
        "myeloid cells": obs["cell_type"].isin(["CD14 Mono", "CD16 Mono", "DC"]),
        "B cells": obs["cell_type"].isin(["B", "B Activated"]),
        "NK cells": obs["cell_type"] == "NK",
    }
    for name, rows in hidden.items():
        shares = []
        for adata, use_rep in ((counts, None), (shared, "X_pca")):
            unseen = adata[rows & (obs["condition"] == "control")].copy()
            cf.tl.predict_response(adata[~rows], unseen, "condition", control="control", use_rep=use_rep)
            shares.append(unseen.obs["response_novel"].mean())
        print(
            f"Flagged among held-out {name}: {shares[0]:.0%} in the training cells' PCs, {shares[1]:.0%} in all cells'"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "accuracy"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scale", type=float, default=1, help="of the made-up inputs")
    parser.add_argument("--budget", type=float, default=40, help="seconds for ott-jax's neural dual")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    kang = ad.read_h5ad(args.data / "kang_ifnb.h5ad")
    if args.part == "speed":
        speed(kang, args.scale, args.budget)
    else:
        accuracy(kang, args.data, args.methods)
        genes_and_flags(kang)
