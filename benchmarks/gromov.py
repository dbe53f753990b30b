"""Time the Gromov-Wasserstein solvers beside their peers, and score `translate`.

    python benchmarks/gromov.py entropic    # needs POT and ott-jax
    python benchmarks/gromov.py fugw        # needs fugw
    python benchmarks/gromov.py fugw-defaults
    python benchmarks/gromov.py large
    python benchmarks/gromov.py moscot --data FOLDER
    python benchmarks/gromov.py accuracy --data FOLDER

Every plan is scored by the same float64 code. A time is the best of three calls, so it leaves out compilation;
slow runs and those marked as first calls are timed once. FOLDER holds the .h5ad files named below.
"""

import argparse
import contextlib
import io
import resource
import time
import warnings
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import xlogy

import cellferry as cf

PAIRS = [("snare_atac", "snare_rna"), ("scgem_rna", "scgem_methyl")]
HALVED = ["kang_ifnb", "pbmc_3p5p", "pancreas_wang_xin", "worm_embryo", "klein_mesc", "guo_embryo", "bdtnp"]


def modalities(n, m, seed=0):
    """Different cells of eight types, through two noisy linear assays, and five features that both measure."""
    rng = np.random.default_rng(seed)
    centres, shares = 1.5 * rng.normal(size=(8, 10)), rng.dirichlet(np.full(8, 5))
    cells = [centres[rng.choice(8, size, p=shares)] + rng.normal(size=(size, 10)) for size in (n, m)]
    assays = [np.linalg.qr(rng.normal(size=(d, 10)))[0].T for d in (30, 20)]
    x, y = (z @ w + 0.3 * rng.normal(size=(len(z), w.shape[1])) for z, w in zip(cells, assays, strict=True))
    return x, y, tuple(z[:, :5] + rng.normal(size=(len(z), 5)) for z in cells)


def timed(job, repeat=3):
    seconds = []
    for _ in range(repeat):
        start = time.perf_counter()
        result = job()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def loss(plan, dx, dy, epsilon, rho=None, cost=0.0, alpha=1.0):
    """The loss of `solve_gromov` for uniform weights, with epsilon and rho in the data's units."""
    plan = np.asarray(plan, float)
    p, q = plan.sum(1), plan.sum(0)

    def squared_kl(masses):
        return 2 * masses.sum() * xlogy(masses, masses * masses.size).sum() - masses.sum() ** 2 + 1

    distortion = p @ dx**2 @ p + q @ dy**2 @ q - 2 * np.sum(dx @ plan @ dy * plan)
    marginals = 0 if rho is None else rho / 2 * (squared_kl(p) + squared_kl(q))
    return (1 - alpha) * np.sum(cost * plan) + alpha * distortion + epsilon / 2 * squared_kl(plan) + marginals


def report(name, seconds, value, ours, note=""):
    print(f"  {name:34}{seconds:8.3f} s {seconds / ours:7.1f}×   loss {value:.6f} {note}", flush=True)


def entropic(args):
    import jax
    import ot
    from ott.geometry import geometry, pointcloud
    from ott.problems.quadratic.quadratic_problem import QuadraticProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn
    from ott.solvers.quadratic.gromov_wasserstein import GromovWasserstein

    n, metric = 2000, args.metric or "sqeuclidean"
    x, y, _ = modalities(n, n, args.seed)
    x, y = (z / np.sqrt(np.mean(cdist(z, z, "sqeuclidean"))) for z in (x, y))
    dx, dy = cdist(x, x, metric), cdist(y, y, metric)
    given = (x, y, metric) if metric == "sqeuclidean" else (dx, dy, "precomputed")
    ours, plan = timed(lambda: cf.ot.solve_gromov(*given[:2], metric=given[2], rescale=False))
    epsilon = 0.02 * plan.mean_cost

    def show(name, seconds, dense):
        error = sum(np.abs(np.asarray(dense, float).sum(axis) - 1 / n).sum() for axis in (0, 1))
        report(name, seconds, loss(dense, dx, dy, epsilon), ours, f"marginal error {error:.1e}")

    print(f"Entropic GW, {n} × {n}, {metric}, epsilon 0.02")
    show("cellferry", ours, plan.to_dense())
    for dtype in (np.float64, np.float32):
        # POT's tolerances are in the L2 norm; these match an L1 error of about 1e-3.
        options = {"epsilon": epsilon, "tol": 1e-3 / n * 4, "stopThr": 1e-3 / np.sqrt(n), "warmstart": True}
        single = dx.astype(dtype), dy.astype(dtype)
        job = lambda s=single, o=options: ot.gromov.entropic_gromov_wasserstein(*s, max_iter=100, **o)  # noqa: E731
        show(f"POT, {dtype.__name__}", *timed(job, 1))

    @jax.jit
    def with_ott(first, second):
        kind = pointcloud.PointCloud if metric == "sqeuclidean" else geometry.Geometry
        solver = GromovWasserstein(Sinkhorn(), epsilon=epsilon / 2, warm_start=True)
        return solver(QuadraticProblem(kind(first), kind(second))).matrix

    show("ott-jax", *timed(lambda: np.asarray(with_ott(*given[:2]))))


def fugw(args, defaults=False):
    from fugw.mappings import FUGW

    x, y, features = modalities(1000, 1200, args.seed)
    dx, dy = (d / d.max() for d in (cdist(z, z, args.metric or "euclidean") for z in (x, y)))
    features = tuple(f / np.sqrt(cdist(*features, "sqeuclidean").max()) for f in features)
    cost = cdist(*features, "sqeuclidean")
    problem = {"features": features, "metric": "precomputed", "rescale": False}
    unit = 0.5 * cost.mean() + 0.5 * loss(np.full(cost.shape, 1 / cost.size), dx, dy, 0)
    # The defaults of fugw, and an epsilon sharp enough to match cells.
    for eps in (0.01,) if defaults else (0.01, 0.001):
        ours, plan = timed(lambda e=eps: cf.ot.solve_gromov(dx, dy, epsilon=2 * e / unit, rho=2 / unit, **problem))
        print(f"FUGW, 1000 × 1200, alpha 0.5, and in fugw's terms rho 1 and eps {eps}")
        report("cellferry", ours, loss(plan.to_dense(), dx, dy, 2 * eps, 2, cost, 0.5), ours)
        # Sinkhorn is by far the fastest of its solvers here, and these tolerances reach the same loss to four digits.
        stops = {"nits_bcd": 100, "tol_bcd": 1e-3, "tol_uot": 1e-2}
        for solver, params in [("mm", {}) if defaults else ("sinkhorn", stops)]:

            def job(solver=solver, params=params, eps=eps):
                model = FUGW(alpha=0.5, rho=1, eps=eps)
                given = (features[0].T, features[1].T, dx, dy)
                with contextlib.redirect_stdout(io.StringIO()):
                    return model.fit(*given, solver=solver, solver_params=params, device="cpu").pi.numpy()

            seconds, dense = timed(job, 1 if defaults else 3)
            name = "fugw at its defaults" if defaults else f"fugw, {solver}"
            report(name, seconds, loss(dense, dx, dy, 2 * eps, 2, cost, 0.5), ours)


def large(args):
    n, rng = 50_000, np.random.default_rng(args.seed)
    x, _, (shared, _) = modalities(n, 1, args.seed)
    truth = rng.permutation(n)
    y, other = np.empty_like(x), np.empty((n, 3))
    y[truth] = x @ np.linalg.qr(rng.normal(size=(30, 30)))[0] + 0.1 * rng.normal(size=x.shape)
    other[truth] = shared[:, :3] + 0.3 * rng.normal(size=(n, 3))
    options = {
        "all pairs": {},
        "n_partners=20": {"n_partners": 20, "rho": 1.0, "epsilon": 0.005},
        "rank=50": {"rank": 50},
    }
    print(f"Fused GW, {n} × {n}: a rotated, noisy, shuffled copy with three noisy shared features (first calls)")
    for name, extra in options.items():
        seconds, plan = timed(lambda e=extra: cf.ot.solve_gromov(x, y, features=(shared[:, :3], other), **e), 1)
        found = "" if "rank" in extra else f"{np.mean(plan.to_sparse(1).indices == truth):.2%} of pairs found, "
        error = np.sum((plan.barycenters(y) - y[truth]) ** 2) / np.sum((y - y.mean(0)) ** 2)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"  {name:16}{seconds:6.1f} s, {found}relative error {error:.3f}, peak so far {peak:.2f} GiB", flush=True)


def read(folder, name):
    import anndata

    return anndata.read_h5ad(folder / f"{name}.h5ad")


def foscttm(translated, truth):
    d = cdist(translated, truth, "cosine")
    return np.mean([(d < own).mean() for own in (d.diagonal(), d.diagonal()[:, None])])


def moscot(args):
    from moscot.problems.cross_modality import TranslationProblem

    source, target = (read(args.data, name) for name in PAIRS[0])
    for adata in (source, target):
        adata.obsm["unit"] = adata.X / np.linalg.norm(adata.X, axis=1, keepdims=True)

    def ours():
        return cf.tl.translate(source, target, use_rep="X", copy=True).obsm["X_translated"]

    def theirs():
        problem = TranslationProblem(source, target).prepare(src_attr="unit", tgt_attr="unit").solve()
        return np.asarray(problem.translate(source="src", target="tgt"))

    for call in ("first", "second"):
        (own, first), (other, second) = timed(ours, 1), timed(theirs, 1)
        scores = f"FOSCTTM {foscttm(first, target.X):.3f} and {foscttm(second, target.X):.3f}"
        print(f"{call} call: translate {own:.2f} s, moscot {other:.2f} s, {other / own:.1f}×; {scores}", flush=True)


def accuracy(args):
    """All cells; random subsets; each type thinned on each side; and one of the largest types on one side only."""
    for name in [*PAIRS, *HALVED]:
        scores, flagged = {"all": [], "subsets": [], "thinned": [], "absent": []}, []
        for seed in range(args.seed, args.seed + 4):
            rng = np.random.default_rng(seed)
            source, target = paired(args.data, name, rng)
            n, kinds = source.n_obs, source.obs["kind"].to_numpy()
            absent = np.argsort(-np.bincount(kinds))[seed % 3]
            draws = {
                "all": (np.arange(n), np.arange(n)),
                "subsets": (rng.permutation(n)[: int(0.8 * n)], rng.permutation(n)[: int(0.6 * n)]),
                "thinned": [np.flatnonzero(rng.random(n) < rng.choice([0.35, 0.65, 1], n)[kinds]) for _ in range(2)],
                "absent": (np.arange(n), np.flatnonzero(kinds != absent))[:: 1 if seed % 2 else -1],
            }
            for draw, (rows, columns) in draws.items():
                result = cf.tl.translate(source[rows], target[columns], use_rep="X", rng=seed, copy=True)
                shared = np.isin(kinds[rows], kinds[columns])
                scores[draw].append(foscttm(result.obsm["X_translated"][shared], target.X[rows[shared]]))
                flagged.append((scores[draw][-1], result.uns["translated"]["ambiguous"]))
        wrong = [flag for score, flag in flagged if score > min(scores["all"]) + 0.15]
        table = "  ".join(f"{draw} " + " ".join(f"{s:.3f}" for s in values) for draw, values in scores.items())
        warned = f"{sum(flag for _, flag in flagged)} of 16 warn; {sum(wrong)} of {len(wrong)} wrong ones"
        print(f"{name[0] if name in PAIRS else name:18}{table}  {warned}", flush=True)


def paired(folder, name, rng):
    """Two assays of the same cells: real ones, or the PCs of two random halves of the genes of 1,000 cells."""
    import anndata
    import scanpy as sc

    if name in PAIRS:
        halves = [read(folder, part) for part in name]
        obs, values = halves[0].obs, [half.X for half in halves]
    else:
        adata = read(folder, name)
        adata = adata[adata.obs["batch"] == adata.obs["batch"].mode()[0]] if name[:4] in ("kang", "panc") else adata
        adata, values = adata[rng.permutation(adata.n_obs)[:1000]].copy(), []
        for genes in np.array_split(rng.permutation(adata.n_vars), 2):
            half = adata[:, genes].copy()
            if counts(half):
                sc.pp.normalize_total(half)
                sc.pp.log1p(half)
            dense = half.to_df().to_numpy()
            values.append(dense if half.n_vars <= 50 else sc.pp.pca(dense, n_comps=30))
        obs = adata.obs.assign(side=adata.obsm["spatial"][:, 0] // 100) if name == "bdtnp" else adata.obs
    kinds = obs[next(key for key in ("cell_type", "time", "side") if key in obs)].factorize()[0]
    return [anndata.AnnData(own, obs=obs[[]].assign(kind=kinds)) for own in values]


def counts(adata):
    head = adata[:50].to_df().to_numpy()
    return head.min() >= 0 and np.array_equal(head, head.round())


if __name__ == "__main__":
    jobs = {"entropic": entropic, "fugw": fugw, "fugw-defaults": lambda args: fugw(args, defaults=True)}
    jobs |= {"large": large, "moscot": moscot, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--metric", choices=["sqeuclidean", "euclidean"], help="of the geometries")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("error", cf.ot.ConvergenceWarning)
    jobs[arguments.job](arguments)
