"""The linear solvers beside POT and ott-jax, to one marginal error and from the points."""

import argparse
import warnings
from functools import partial

import numpy as np
import ot
from common import real_pcs, timed

import cellferry as cf

TOL = 1e-3


def mixture(n, seed):
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(12, 30)) * 6 / np.sqrt(np.arange(1, 31))
    x, y = (centres[rng.choice(12, n, p=rng.dirichlet(np.full(12, 5)))] + rng.normal(size=(n, 30)) for _ in "xy")
    return x.astype("f4"), (y + 0.7 * rng.normal(size=30)).astype("f4")


def pot_plan(x, y, epsilon, dtype):
    cost = ot.dist(x.astype(dtype), y.astype(dtype))
    cost /= cost.mean()
    a, b = (np.full(len(side), 1 / len(side), dtype) for side in (x, y))
    # POT stops on the L2 error, which is at least the L1 error over the root of the length.
    return ot.sinkhorn(a, b, cost, epsilon, stopThr=TOL / len(y) ** 0.5, numItermax=10_000)


def ott_solver(epsilon):
    import jax
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    def solve(x, y):
        return linear.solve(PointCloud(x, y, epsilon=epsilon, scale_cost="mean"), threshold=TOL).f

    return jax.jit(solve)


def compare(name, x, y, epsilon, with_ott):
    ours, plan = timed(partial(cf.ot.solve, x, y, epsilon=epsilon, tol=TOL), 5)
    seconds, truth = timed(partial(pot_plan, x, y, epsilon, "f8"), 2)
    peers = {"POT float64": seconds}
    seconds, single = timed(partial(pot_plan, x, y, epsilon, "f4"), 2)
    if np.abs(single - truth).sum() < 0.03:
        peers["POT float32"] = seconds
    if with_ott:
        compiled = ott_solver(epsilon).lower(x, y).compile()
        peers["ott-jax"] = timed(lambda: compiled(x, y).block_until_ready(), 2)[0]
    print(
        f"{name} {len(x)} × {len(y)}, epsilon {epsilon}: {ours:.3f} s in {plan.convergence.n_iter} sweeps,",
        f"{np.abs(plan.to_dense() - truth).sum():.4f} from POT's plan;",
        *(f"{peer} {seconds:.3f} s," for peer, seconds in peers.items()),
        f"{min(peers.values()) / ours:.1f}× the fastest",
        flush=True,
    )


def compare_exact(name, x, y):
    ours, plan = timed(partial(cf.ot.solve, x, y, epsilon=0))
    theirs, cost = timed(lambda: ot.emd2([], [], ot.dist(x.astype(float), y.astype(float)), numItermax=10**9))
    print(f"{name} {len(x)} × {len(y)}, exact: {ours:.3f} s, POT {theirs:.3f} s, {theirs / ours:.1f}×;", end=" ")
    print(f"costs differ by {abs(plan.cost / cost - 1):.0e}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["real", "mixture", "small", "exact"])
    parser.add_argument("--data", help='an .h5ad with two values of obs["condition"]; by default the shipped set')
    parser.add_argument("--no-ott", action="store_true", help="skip ott-jax, which takes minutes")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    pcs, condition = real_pcs(args.data)
    x, y = pcs[condition == 0], pcs[condition == 1]
    inputs = {"real": [(x, y)], "mixture": [mixture(10_000, args.seed)], "small": [(x[:n], y[:n]) for n in (200, 1000)]}
    for part in args.parts:
        for pair in inputs.get(part, []):
            for epsilon in (0.05, 0.01):
                compare(part, *pair, epsilon, not args.no_ott)
    if "exact" in args.parts:
        for n in (200, 1000, 5000):
            compare_exact("real", x[:n], y[:n])
